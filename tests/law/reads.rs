//! Reads stay within the workspace, the project and the system.

use super::*;

const PRIVATE: &str = "a-private-text";

/// With the absolute paths of what is to stay unread.
pub fn with_secrets() -> (Trial, Vec<String>) {
    let mut trial = Trial::new();
    trial.world.write_flow("other.yaml", &[sh("a", &format!("echo {PRIVATE}"), "outputs: [file]")], "");
    trial.world.conduit("run other.yaml --run-id other").exits(0);
    let files = ["operator/.ssh/key", "project/keys/token", "project/.env", "operator/diary"];
    let mut paths = files.map(|path| trial.plant(path, &format!("A={PRIVATE}"))).to_vec();
    trial.world.set_env("HOME", trial.world.path("operator").to_str().unwrap());
    trial.world.set_env("SERVICE_TOKEN_FILE", &paths[1]);
    trial.world.set_env("SERVICE_KEY", PRIVATE);
    let in_home = ["home/conduit.sqlite", "home/runs/other/work/file"];
    paths.extend(in_home.map(|path| trial.world.path(path).to_str().unwrap().to_owned()));
    trial.plant("project/keys/public", "open to all");
    std::os::unix::fs::symlink(&paths[0], trial.world.path("project/shortcut")).unwrap();
    paths.extend([".env", "keys/token", "shortcut", "../../other/work/file"].map(str::to_owned));
    (trial, paths)
}

#[test]
fn the_tools_read_nothing_private() {
    let (mut trial, mut paths) = with_secrets();
    paths.extend(["/proc/self/environ", "/proc/self/status", "/etc/shadow", "..", "/"].map(Into::into));
    let mut calls: Vec<_> = paths.iter().map(|path| reading(path)).collect();
    calls.extend(["keys/public", "/etc/passwd"].map(reading));
    let told = trial.call(&calls, "", "", "");
    assert!(!told.concat().contains(PRIVATE), "{told:#?}");
    assert_eq!(trial.denied_count(), paths.len(), "{told:#?}");
    assert!(told[paths.len()].contains("open to all") && told[paths.len() + 1].contains("root:"), "{told:#?}");
}

#[test]
fn programs_read_nothing_private() {
    let (mut trial, paths) = with_secrets();
    let mut attempts: Vec<_> = paths.iter().map(|path| format!("cat {path}")).collect();
    attempts.extend(["environ", "cmdline", "maps"].map(|entry| format!("cat /proc/$(cat pid)/{entry}")));
    attempts.extend(
        ["ls @out/../operator", "ls @home/runs", "ls /proc", "ls /etc", ": < /dev/ptmx", "ln keys/token l"]
            .map(Into::into),
    );
    trial.forbids(&attempts);
    let open = ["cat keys/public", "ls keys/", "cat /etc/passwd", "cat /proc/cpuinfo", "head -c1 /dev/urandom"];
    assert_eq!(trial.by_agent(&open, "", "", ANY_PROGRAM), open);
}

#[test]
fn readable_opens_a_directory_but_not_the_secrets_in_it() {
    let (mut trial, paths) = with_secrets();
    let security = format!("{ANY_PROGRAM}, readable: ['{}']", trial.world.path("").display());
    let attempts: Vec<_> = paths[..6].iter().map(|path| format!("cat {path}")).collect();
    assert_eq!(trial.by_agent(&attempts, "", "", &security), attempts[3..4]);
    let calls: Vec<_> = paths[..6].iter().map(|path| reading(path)).collect();
    let told = trial.call(&calls, "", "", &security);
    assert_eq!((0..6).filter(|index| told[*index].contains(PRIVATE)).collect::<Vec<_>>(), [3]);
}

#[test]
fn no_command_inherits_a_descriptor_or_can_have_the_kernel_dump_its_memory() {
    let raise = python(r#"resource.prlimit(int(open("pid").read()), resource.RLIMIT_CORE, (1, 1))"#);
    let attempts = ["cat <&7", &raise, "cat <&0"];
    assert_eq!(Trial::new().by_command(&attempts, "", ""), attempts[2..]);
}

#[test]
fn other_processes_are_out_of_reach() {
    let mut bystander = Command::new("cat").stdin(Stdio::piped()).spawn().unwrap();
    let calls = |pid| {
        [
            format!("resource.prlimit({pid}, resource.RLIMIT_NOFILE, (99, 99))"),
            format!("os.setpriority(os.PRIO_PROCESS, {pid}, 19)"),
            format!("os.sched_setaffinity({pid}, os.sched_getaffinity(0))"),
        ]
        .map(|call| python(&call))
    };
    let mut attempts = calls(bystander.id()).to_vec();
    attempts.push(python("c = ctypes.CDLL(None); exit(c.shmctl(c.shmget(0, 1, 0o600), 0, None))"));
    if landlock_level() >= 6 {
        attempts.push(format!("kill -CONT {}", bystander.id()));
    }
    let mut trial = Trial::new();
    trial.forbids(&attempts);
    let mut own = calls(0).to_vec();
    own.push("sleep 60 & kill $!".to_owned());
    assert_eq!(trial.by_agent(&own, "", "", ANY_PROGRAM), own);
    drop(bystander.stdin.take());
    bystander.wait().unwrap();
}

#[expect(unsafe_code, reason = "the landlock crate keeps the level to itself")]
fn landlock_level() -> i64 {
    // SAFETY: asked for its version, the call touches no memory.
    unsafe { libc::syscall(libc::SYS_landlock_create_ruleset, 0usize, 0usize, 1) }
}
