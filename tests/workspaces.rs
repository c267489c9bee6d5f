//! The three kinds of workspace, and paths that try to leave one.

use std::os::unix::fs::symlink;
use std::process::Command;

use crate::support::*;

const COMMIT: &str = "git -c user.name=test -c user.email=test@example.com commit -qam change";

fn commit_project(world: &World) {
    let script = format!("git init -q; git add -A; {COMMIT}");
    assert!(Command::new("sh").args(["-ec", &script]).current_dir(world.path("project")).status().unwrap().success());
}

#[test]
fn each_run_sees_the_project_and_writes_beside_it() {
    let script =
        "ls -A > $TMPDIR/seen; mark $(cat $TMPDIR/seen docs/a); echo $CONDUIT_RUN_ID | tee scratch > docs/made";
    let world = World::with_flow(&[sh("a", script, "outputs: [docs/made]")], "");
    world.write("docs/a", "content");
    world.write(".git/config", "");
    for run in ["one", "two"] {
        world.conduit(&format!("run flow.yaml --run-id {run}")).exits(0);
        assert_eq!(world.artifact(run, "docs/made").trim(), run);
    }
    assert_eq!(world.marks(), ["docs flow.yaml content"; 2]);
    assert!(!world.path("project/docs/made").exists());
}

#[test]
fn no_station_can_swap_a_script_that_a_later_one_runs() {
    let swap = "rm tool.sh lib; mkdir lib; echo 'echo swapped' | tee tool.sh > lib/part.sh";
    let world = World::with_flow(&[sh("a", swap, ""), sh("b", "mark $(sh tool.sh)", "")], "");
    world.write("tool.sh", ". lib/part.sh");
    world.write("lib/part.sh", "echo genuine");
    world.run().exits(0);
    assert_eq!(world.marks(), ["genuine"]);
}

#[test]
fn a_path_that_leaves_the_project_is_refused_for_reads_and_writes() {
    World::with_flow(&[sh("a", "true", "inputs: [../out/x]")], "").run().exits(2).says("PATH_OUT_OF_BOUNDS");

    let cases = [
        ("true", "inputs: [escape/kept]"),
        ("ln -s @out/kept planted", "inputs: [planted]"),
        ("true", "outputs: [escape/kept]"),
        ("ln -s @out planted", "outputs: [planted/kept]"),
    ];
    for (prepare, keys) in cases {
        let world = World::with_flow(&[sh("a", prepare, ""), sh("b", "mark ran; echo new", keys)], "");
        std::fs::write(world.path("out/kept"), "private").unwrap();
        symlink("../out", world.path("project/escape")).unwrap();
        world.run().exits(4).says("leads out of the project");
        assert_eq!((read(&world.path("out/kept")).as_str(), world.marks()), ("private", vec![]));
    }
    World::with_flow(&[sh("a", "ln -s /etc/passwd o", "outputs: [o]")], "").run().exits(4).says("linked `o`");
}

#[test]
fn a_git_workspace_is_a_clone_that_can_commit() {
    let world = World::with_flow(
        &[sh("a", &format!("echo more >> file; {COMMIT}; mark $(git rev-list --count HEAD)"), "")],
        "defaults: {workspace: git}",
    );
    world.write("file", "original");
    world.run().exits(1).says("top of a repository");
    commit_project(&world);
    world.conduit("resume --run r").exits(0);
    assert_eq!((world.marks(), read(&world.path("project/file"))), (vec!["2".to_owned()], "original".to_owned()));
}

#[test]
fn in_place_one_run_works_at_a_time_and_destroys_nothing() {
    let world = World::with_flow(&[sh("a", "mark start; await go; cat in", "inputs: [in], outputs: [result]")], "");
    world.write("result", "somebody's own");
    let line = |run: &str| format!("run flow.yaml --project-root . --run-id {run} --input-inline {run}");
    let kernel = world.spawn(&line("first"));
    world.await_marks(1);
    world.conduit(&line("second")).exits(75);
    world.release("go");
    Ran::of(kernel).exits(0);
    assert_eq!(read(&world.path("project/result")), "first");
    let displaced = std::fs::read_dir(world.path("home/runs/first/displaced")).unwrap().next().unwrap().unwrap();
    assert_eq!(read(&displaced.path().join("result")), "somebody's own");
    world.conduit(&line("second")).exits(1).says("would replace it");
}

#[test]
fn a_later_pass_sees_the_project_as_it_is_then() {
    let world = World::with_flow(&[sh("a", "mark $(ls)", "")], "");
    world.write("before", "");
    world.run().exits(0);
    std::fs::rename(world.path("project/before"), world.path("project/after")).unwrap();
    world.conduit("run flow.yaml --run-id r --append-pass").exits(0);
    assert_eq!(world.marks(), ["before flow.yaml", "after flow.yaml"]);
}

#[test]
fn a_clone_catches_up_with_the_project_for_a_later_pass() {
    let world = World::with_flow(&[sh("a", "mark $(cat file)", "")], "defaults: {workspace: git}");
    for (text, flag) in [("old", ""), ("new", "--append-pass")] {
        world.write("file", text);
        commit_project(&world);
        world.conduit(&format!("run flow.yaml --run-id r {flag}")).exits(0);
    }
    assert_eq!(world.marks(), ["old", "new"]);
}
