//! Workspaces that hooks fill: their markers, their confinement, and when they go.

use std::fs;

use rustix::process::Signal;
use serde_json::json;

use crate::support::*;

const HELPERS: &str =
    r#"mark() { echo "$*" >> @out/marks; }; await() { while [ -d @out -a ! -e "@out/$1" ]; do sleep 0.01; done; }"#;

fn hooks(root: &str, scripts: &[(&str, &str)], keys: &str) -> String {
    let hook = |(name, script): &(&str, &str)| format!("{name}: {}, ", json!(format!("set -e; {HELPERS}; {script}")));
    format!("workspace: {{root: {root}}}\nhooks: {{{}{keys}}}\n", scripts.iter().map(hook).collect::<String>())
}

fn hooked(work: &str, scripts: &[(&str, &str)], keys: &str) -> World {
    let rest = hooks("../spaces", scripts, keys) + "budgets: {per_card: {max_execution_attempts: 1}}\n";
    World::with_flow(&[sh("work", work, "")], &rest)
}

fn plant(world: &World, path: &str) {
    fs::create_dir_all(world.path(path).parent().unwrap()).unwrap();
    fs::write(world.path(path), "kept").unwrap();
}

#[test]
fn hooks_fill_an_empty_directory_once_and_bracket_every_pass() {
    let scripts = [
        ("after_create", r#"mark "create [$(ls -A)] $(ls -A ..  | xargs)"; echo made > file; echo cloned"#),
        ("before_run", "mark before $CONDUIT_PASS $GIVEN ${HOOK_SECRET:-none}"),
        ("after_run", "mark after; exit 3"),
    ];
    let world = hooked("mark work $(cat file)", &scripts, "env: {GIVEN: given}");
    world.run().exits(0);
    world.conduit("run flow.yaml --run-id r --append-pass").exits(0);
    let pass = |number| [format!("before {number} given none"), "work made".to_owned(), "after".to_owned()];
    assert_eq!(world.marks(), [&["create [] .conductor-owner repo".to_owned()][..], &pass(1), &pass(2)].concat());
    assert_eq!(world.workspace("r"), world.path("spaces/r/repo"));
    assert!(world.path("spaces/r/.conductor-provisioned").exists());
    world.conduit("logs r").says("hook after_create").says("cloned");
    world.conduit("journal r").says("`after_run` exited with 3");
}

#[test]
fn a_failed_after_create_takes_the_directory_and_a_failed_before_run_does_not() {
    let scripts = [
        ("after_create", "touch half; [ -e @out/can-clone ] || { echo no such remote >&2; exit 1; }"),
        ("before_run", "[ -e @out/can-run ] || await never"),
    ];
    let world = hooked("mark work", &scripts, "timeout_ms: 3000");
    world.run().exits(1).says("`after_create` exited with 1").says("no such remote");
    assert!(!world.path("spaces/r").exists());
    world.release("can-clone");
    world.conduit("run flow.yaml --run-id r --append-pass").exits(1).says("`before_run` timed out");
    assert!(world.path("spaces/r/repo/half").exists());
    assert_eq!(world.marks(), [""; 0]);
    world.release("can-run");
    world.conduit("retry --run r").exits(0);
    assert_eq!(world.marks(), ["work"]);
}

#[test]
fn a_clone_that_a_kill_cut_short_is_made_again() {
    let scripts = [("after_create", r#"mark "$$ [$(ls -A)]"; mkdir .git; mark cloning; await cloned"#)];
    let world = hooked("mark work", &scripts, "");
    let running = world.spawn("run flow.yaml --run-id r");
    let hook: i64 = world.await_marks(2)[0].split(' ').next().unwrap().parse().unwrap();
    signal(running.id().into(), Signal::KILL);
    Ran::of(running);
    wait_until("the hook to die", || !is_alive(hook));
    world.release("cloned");
    world.conduit("resume --run r").exits(0);
    let marks = world.marks();
    assert!(marks[2].ends_with(" []") && marks[3..] == ["cloning", "work"], "{marks:?}");
}

#[test]
fn a_cancel_kills_a_hook_and_after_run_still_follows() {
    let world = hooked("mark work", &[("before_run", "mark $$; await never"), ("after_run", "mark after")], "");
    let running = world.spawn("run flow.yaml --run-id r");
    let hook = world.await_marks(1)[0].parse().unwrap();
    world.conduit("cancel --run r").exits(0).says("cancelled");
    Ran::of(running).exits(1);
    assert!(!is_alive(hook));
    assert_eq!(world.marks()[1..], ["after"]);
}

#[test]
fn what_was_there_before_is_never_deleted() {
    let world = hooked("mark $CONDUIT_RUN_ID $(ls)", &[("after_create", "touch new")], "");
    for path in ["top/.git/HEAD", "top/old", "beneath/repo/.git/HEAD", "beneath/repo/old", "stranger/old"] {
        plant(&world, &format!("spaces/{path}"));
    }
    for run in ["top", "beneath", "stranger"] {
        world.conduit(&format!("run flow.yaml --run-id {run}")).exits(0);
    }
    assert_eq!(world.marks(), ["top old", "beneath old", "stranger new"]);
    let mut entries = fs::read_dir(world.path("spaces")).unwrap().flatten();
    assert!(
        entries.any(|it| it.file_name().to_string_lossy().starts_with("stranger+") && it.path().join("old").exists())
    );

    world.write_flow("other.yaml", &[sh("work", "rm old", "")], &hooks("../spaces", &[], ""));
    world.conduit("run other.yaml --run-id top --home ../other-home").exits(1).says("belongs to flow flow");
    assert!(world.path("spaces/top/repo/old").exists());

    ["spaces/marked/.git/HEAD", "spaces/marked/.conductor-owner"].iter().for_each(|path| plant(&world, path));
    world.conduit("run flow.yaml --run-id marked").exits(1).says("which Conduit cannot read");
    assert!(world.path("spaces/marked/.git/HEAD").exists());
}

#[test]
fn nothing_writes_the_markers_or_reaches_another_workspace() {
    let attempt = "for path in ../.conductor-owner ../x ../../other/repo/file ../../new; do \
                   if (echo x > $path) 2>/dev/null; then mark wrote $path; fi; done; \
                   if cat ../../other/repo/file; then mark read; fi; git init -q && git status && mark tried";
    let world = hooked(attempt, &[("after_create", attempt)], "");
    plant(&world, "spaces/other/repo/file");
    world.run().exits(0);
    assert_eq!(world.marks(), ["tried", "tried"]);

    for (root, why) in
        [("'@out/spaces'", "may write"), ("'@home/spaces'", "home"), (".", "itself"), ("$ROOT", "not set")]
    {
        world.write_flow("flow.yaml", &[sh("work", "true", "")], &hooks(root, &[], ""));
        assert_ne!(world.conduit("run flow.yaml").says("`workspace.root` cannot be").says(why).code, Some(0));
    }
    let given_secret = hooks("../spaces", &[], "env: [HOOK_SECRET]") + &hook("");
    world.write_flow("flow.yaml", &[sh("work", "true", "")], &given_secret);
    world.conduit("validate flow.yaml").exits(2).says("flow.yaml:").says("`hooks.env` names HOOK_SECRET");
    world.write_flow(
        "flow.yaml",
        &[sh("work", "true", "")],
        &hooks("x", &[("before_run", "echo {{ issue.title }}")], ""),
    );
    world.conduit("validate flow.yaml").exits(2).says("never put into a script");
}
