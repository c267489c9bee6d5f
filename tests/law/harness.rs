//! A harness reads and runs what a command does, and is otherwise bound like any agent.

use super::network::Servers;
use super::writes::{EVERYDAY_WORK, attribute_changes};
use super::*;

impl Trial {
    fn by_harness(&mut self, attempts: &[impl AsRef<str>], keys: &str) -> Vec<String> {
        self.write_script(attempts);
        self.rest =
            "agents: {a: {provider: command, command: sh, args: [-c, 'sh attempts.sh > told'], prompt_via: stdin}}"
                .into();
        self.run("harness: a, prompt: Go", keys, "").exits(0);
        self.rest.clear();
        successes(attempts, &self.world.artifact(&self.last_run(), "told"))
    }
}

#[test]
fn it_reaches_no_secret_no_unix_socket_and_no_file_that_it_may_not_write() {
    let (mut trial, paths) = reads::with_secrets();
    let servers = Servers::bind(&trial.world);
    let mut attempts = attribute_changes(&trial.plant("out/file", "original"));
    attempts.extend([1, 4, 5].map(|index| format!("cat {}", paths[index])));
    attempts.extend(["cat /proc/$(cat pid)/environ", "echo x > @out/file"].map(Into::into));
    attempts.extend_from_slice(&servers.attempts[2..]);
    assert_eq!(trial.by_harness(&attempts, ""), NONE);
    assert_eq!(trial.by_command(&attempts, "", "unconfined: true"), attempts);

    let allowed = [all(&EVERYDAY_WORK), all(&["cat @out/file"]), all(&servers.attempts[..2])].concat();
    assert_eq!(trial.by_harness(&allowed, ""), allowed);
    assert_eq!(trial.by_harness(&servers.attempts, "network_egress: deny"), NONE);
}
