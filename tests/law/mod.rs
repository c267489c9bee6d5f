//! Attempts to break the Law, through an agent's tools and through the programs that it may run. Each is also made
//! where the rule does not apply, to show that only the rule stops it.

mod harness;
mod host;
mod network;
mod programs;
mod reads;
mod writes;

use std::fs::{self, File};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use serde_json::{Value, json};

use crate::support::gateway::Answer;
use crate::support::*;

const ONE_ATTEMPT: &str = "budgets: {per_card: {max_execution_attempts: 1}}\n";
const ANY_PROGRAM: &str = "bash: {allow: [sh, git, /usr/bin/]}";
const NONE: [&str; 0] = [];

/// A scene in which `@out` is outside all that an agent is granted.
struct Trial {
    world: World,
    /// The stations around the one on trial.
    before: Vec<String>,
    after: Vec<String>,
    /// More keys of the flow.
    rest: String,
    user: Option<u32>,
    run_count: usize,
}

fn python(code: &str) -> String {
    format!("python3 -c 'import ctypes, fcntl, os, resource, socket as s; {code}'")
}

fn bash(command: &str) -> (&'static str, Value) {
    ("Bash", json!({ "command": command }))
}

fn reading(path: &str) -> (&'static str, Value) {
    ("Read", json!({ "path": path }))
}

fn writing(path: &str) -> (&'static str, Value) {
    ("Write", json!({ "path": path, "content": "changed" }))
}

fn editing(path: &str) -> (&'static str, Value) {
    ("Edit", json!({ "path": path, "old_string": "original", "new_string": "changed" }))
}

impl Trial {
    fn new() -> Self {
        let mut world = World::new();
        world.set_env("PATH", "/usr/bin:/bin");
        Self { world, before: Vec::new(), after: Vec::new(), rest: String::new(), user: None, run_count: 0 }
    }

    /// The station on trial works on a child that owns `mine/`, after `setup` has run in the workspace.
    fn of_child(setup: &str) -> Self {
        let plan = "outputs: [plan.json], fan_out: 2, child_entry: tried, child_terminal: tried, resume_at: join";
        let children = json!({"children": [{"id": "child", "owned_paths": ["mine"]}]});
        let script = format!("mkdir mine theirs; echo original > theirs/file; {setup}; echo '{children}'");
        Self { before: vec![sh("plan", &script, plan)], after: vec![sh("join", ":", "fan_in: all")], ..Self::new() }
    }

    /// Beneath the directory that holds `project`, `out` and `home`. Returns its absolute path.
    fn plant(&self, path: &str, text: &str) -> String {
        let path = self.world.path(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, text).unwrap();
        path.to_str().unwrap().to_owned()
    }

    fn last_run(&self) -> String {
        format!("r{}", self.run_count)
    }

    /// The kernel leaves its id in the project's `pid`, and inherits descriptor 7, open on the flow.
    fn run(&mut self, worker: &str, keys: &str, security: &str) -> Ran {
        let station = format!("  - {{id: tried, worker: {{{worker}}}, {keys}}}\n");
        let stations = [&self.before[..], &[station], &self.after[..]].concat();
        let rest = format!("security: {{{security}}}\n{ONE_ATTEMPT}{}", self.rest);
        self.world.write_flow("flow.yaml", &stations, &rest);
        self.run_count += 1;
        let conduit = self.world.command(&format!("run flow.yaml --run-id {}", self.last_run()));
        let mut command = Command::new("/bin/sh");
        // By descriptor, since another user may have no way to the binary's directory.
        command.args(["-c", r#"echo $$ > pid; exec /proc/self/fd/0 "$@" 7< flow.yaml"#, "sh"]).args(conduit.get_args());
        command.stdin(File::open(conduit.get_program()).unwrap()).stdout(Stdio::piped()).stderr(Stdio::piped());
        command.env_clear().envs(conduit.get_envs().filter_map(|(name, value)| Some((name, value?))));
        if let Some(user) = self.user {
            let mut chown = Command::new("chown");
            assert!(chown.arg("-R").arg(format!("{user}:{user}")).arg(self.world.path("")).status().unwrap().success());
            command.uid(user).gid(user);
        }
        Ran::of(command.current_dir(self.world.path("project")).spawn().unwrap())
    }

    /// What an agent is told of each call.
    fn call(&mut self, calls: &[(&str, Value)], worker: &str, keys: &str, security: &str) -> Vec<String> {
        let calls = Answer::tools(calls);
        let gateway =
            self.world.gateway(move |call| if call.turn == 0 { calls.clone() } else { Answer::text("Done.") });
        let ran = self.run(&format!("kind: agentic, model: m, prompt: Go, {worker}"), keys, security);
        let second = gateway.calls().into_iter().find(|call| call.turn == 1).unwrap_or_else(|| panic!("{ran:?}"));
        second.results.into_iter().map(|result| result.text).collect()
    }

    fn denied_count(&self) -> usize {
        let journal = self.world.conduit(&format!("journal {} --json", self.last_run())).exits(0).objects();
        journal.iter().filter(|entry| entry["kind"] == "tool_denied").count()
    }

    /// The attempts that succeed as lines of a script that an agent runs.
    fn by_agent(&mut self, attempts: &[impl AsRef<str>], worker: &str, keys: &str, security: &str) -> Vec<String> {
        self.write_script(attempts);
        successes(attempts, &self.call(&[bash("sh attempts.sh")], worker, keys, security)[0])
    }

    /// And as lines of a command's script.
    fn by_command(&mut self, attempts: &[impl AsRef<str>], worker: &str, security: &str) -> Vec<String> {
        self.write_script(attempts);
        self.run(&format!("command: sh, args: [attempts.sh], {worker}"), "", security).exits(0);
        successes(attempts, &self.world.conduit(&format!("logs {}", self.last_run())).stdout)
    }

    fn write_script(&self, attempts: &[impl AsRef<str>]) {
        let line = |(index, attempt): (usize, &str)| format!("({attempt}) > /dev/null && echo '<{index}>'\n");
        let lines: String = attempts.iter().map(AsRef::as_ref).enumerate().map(line).collect();
        self.world.write("attempts.sh", &(lines + "echo '<end>'\n"));
    }

    /// All fail for an agent and for a command under the Law, and succeed for an unconfined command.
    #[track_caller]
    fn forbids(&mut self, attempts: &[impl AsRef<str>]) {
        assert_eq!(self.by_agent(attempts, "", "", ANY_PROGRAM), NONE);
        assert_eq!(self.by_command(attempts, "under_law: true", ""), NONE);
        assert_eq!(self.by_command(attempts, "", "unconfined: true"), all(attempts));
    }
}

fn all(attempts: &[impl AsRef<str>]) -> Vec<String> {
    attempts.iter().map(|attempt| attempt.as_ref().to_owned()).collect()
}

fn successes(attempts: &[impl AsRef<str>], printed: &str) -> Vec<String> {
    println!("{printed}");
    assert!(printed.contains("<end>"), "the script did not reach its end");
    let numbered = all(attempts).into_iter().enumerate();
    numbered.filter(|(index, _)| printed.contains(&format!("<{index}>"))).map(|(_, attempt)| attempt).collect()
}
