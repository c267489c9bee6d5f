//! The Law needs no root, takes root's powers away, and is never quietly left out.

use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter, SeccompRule,
};

use super::network::Servers;
use super::writes::{EVERYDAY_WORK, attribute_changes};
use super::*;

const NOBODY: u32 = 65534;

fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

/// Runs `work` on a thread to which the kernel seems to lack `call`, as it does to all that the thread starts.
fn without(call: i64, cases: Vec<SeccompRule>, work: impl FnOnce() + Send) {
    let (absent, arch) = (SeccompAction::Errno(libc::ENOSYS as u32), std::env::consts::ARCH.try_into().unwrap());
    let filter = SeccompFilter::new([(call, cases)].into(), SeccompAction::Allow, absent, arch).unwrap();
    std::thread::scope(|scope| {
        scope.spawn(|| {
            seccompiler::apply_filter(&BpfProgram::try_from(filter).unwrap()).unwrap();
            work();
        });
    });
}

#[test]
fn it_holds_for_an_ordinary_user() {
    let (mut trial, paths) = reads::with_secrets();
    trial.user = is_root().then_some(NOBODY);
    let servers = Servers::bind(&trial.world);
    let mut attempts = attribute_changes(&trial.plant("project/notes", "original"));
    attempts.extend(paths.iter().map(|path| format!("cat {path}")));
    attempts.extend(servers.attempts.iter().cloned().chain(["echo x > @out/new".to_owned()]));
    assert_eq!(trial.by_agent(&EVERYDAY_WORK, "", "", ANY_PROGRAM), EVERYDAY_WORK);
    trial.forbids(&attempts);
}

#[test]
fn root_has_no_more_power_than_any_owner() {
    if is_root() {
        Trial::new().forbids(&["touch a && chown 1 a", "touch b && chmod 0 b && cat b", &python("os.setuid(1)")]);
    }
}

#[test]
fn not_even_roots_plain_command_opens_a_file_by_its_handle() {
    let handle = r#"c = ctypes.CDLL(None); h = ctypes.create_string_buffer(b"\x80", 136); m = ctypes.c_int()"#;
    let open = r#"c.name_to_handle_at(-100, b"flow.yaml", h, ctypes.byref(m), 0x400); exit(c.open_by_handle_at(-100, h, 0) < 0)"#;
    let mut trial = Trial::new();
    // Only root can, and not in every container.
    let possible = trial.by_command(&[python(&format!("{handle}; {open}"))], "", "unconfined: true");
    assert_eq!(trial.by_command(&possible, "", ""), NONE);
}

#[test]
fn a_host_that_lacks_a_feature_is_refused_and_doctor_says_which() {
    let station = "  - {id: a, worker: {kind: agentic, model: m, prompt: Go}}\n".to_owned();
    for (call, lack) in
        [(libc::SYS_landlock_create_ruleset, "Landlock level 3"), (libc::SYS_seccomp, "seccomp filters")]
    {
        let mut world = World::with_flow(std::slice::from_ref(&station), "");
        let gateway = world.gateway(|_| Answer::text("Done."));
        without(call, Vec::new(), || {
            assert!(!world.run().exits(2).says(lack).stderr.contains("unconfined"));
            assert!(gateway.calls().is_empty());
            world.conduit("doctor flow.yaml").exits(1).says(lack);
        });
        world.conduit("run flow.yaml").exits(0);
    }
}

#[test]
fn without_a_listener_no_mode_changes_at_all() {
    let listens = libc::SECCOMP_FILTER_FLAG_NEW_LISTENER;
    let asks_for_one = SeccompCondition::new(1, SeccompCmpArgLen::Dword, SeccompCmpOp::MaskedEq(listens), listens);
    let mut trial = Trial::new();
    trial.plant("project/notes", "original");
    let attempts = ["echo x > own", "chmod 700 own", "chmod 700 notes"];
    without(libc::SYS_seccomp, vec![SeccompRule::new(vec![asks_for_one.unwrap()]).unwrap()], || {
        assert_eq!(trial.by_agent(&attempts, "", "", ANY_PROGRAM), attempts[..1]);
    });
    assert_eq!(trial.by_agent(&attempts, "", "", ANY_PROGRAM), attempts[..2]);
}
