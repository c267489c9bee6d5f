//! Statuses, and the pull request's comment.

use rustix::process::Signal;

use super::*;
use crate::support::trackers::{FakeTracker, Mishap};

const COMMENT: &str = "  egress: {type: pull_request}\n";

fn pending() -> String {
    builtin("pending", "commit_status", "status: pending, context: gate")
}

fn by_number(keys: &str) -> String {
    hook(&format!("run_key: [{{json_path: $.number}}], {keys}"))
}

fn await_statuses(scene: &Scene, sha: &str, states: &[&str]) {
    let found = wait_for("statuses", || Some(scene.forge.statuses(sha)).filter(|all| all.len() >= states.len()));
    assert_eq!(found, Vec::from_iter(states.iter().map(|state| format!("gate {state}"))));
}

#[test]
fn a_status_ends_with_its_pass() {
    let long = format!("status: success, context: gate, description: '🎉 {}'", "x".repeat(200));
    for (rest, code, state) in [
        (builtin("verdict", "commit_status", &long), 0, "success"),
        (sh("work", "exit 1", ""), 1, "failure"),
        (sh("work", "exit 1", "on_failure: hold"), 4, "error"),
        (sh("work", "true", ""), 0, "error"),
    ] {
        let scene = Scene::new();
        let (_, sha) = scene.pull_request(None);
        scene.flow(&[pending(), rest], "budgets: {per_card: {max_execution_attempts: 1}}");
        scene.run_on(scene.forge.event(1, "opened"), "").exits(code);
        await_statuses(&scene, &sha, &["pending", state]);
    }
}

#[test]
fn a_status_does_not_stay_pending_when_its_pass_is_superseded_or_killed_and_cancelled() {
    let scene = Scene::new();
    let (_, first) = scene.pull_request(None);
    scene.flow(&[pending(), work("mark began; await never")], &by_number("on_new_event: supersede"));
    let listener = scene.world.listen();
    let run = listener.deliver("1", scene.forge.event(1, "opened")).is_acknowledged();
    scene.world.await_marks(1);
    let second = scene.forge.repository.commit("feature", &[]);
    listener.deliver("2", scene.forge.event(1, "synchronize")).is_acknowledged();
    await_statuses(&scene, &first, &["pending", "error"]);
    await_statuses(&scene, &second, &["pending"]);
    scene.world.await_marks(2);
    signal(scene.world.kernel_pid(&run), Signal::KILL);
    scene.world.await_marks(3);
    scene.world.conduit(&format!("cancel --run {run}")).exits(0);
    wait_until("the last status", || scene.forge.statuses(&second).last().unwrap() == "gate error");
}

#[test]
fn a_run_has_one_comment_which_stays_text_and_up_to_date() {
    let scene = Scene::new();
    scene.pull_request(None);
    let github = &scene.forge.github;
    let report = sh("report", "echo \"@everyone <b>$CONDUIT_PASS</b>\"", "outputs: [r.md], deliver: {message: r.md}");
    scene.flow(&[report], &(by_number("") + COMMENT));
    scene.forge.upset("POST /comments$", Mishap::LoseAnswer);
    let listener = scene.world.listen();
    let pass = |number: usize| {
        let sha = scene.forge.repository.commit("feature", &[("n", &number.to_string())]);
        listener.deliver(&number.to_string(), scene.forge.event(1, "synchronize")).is_acknowledged();
        let text = format!("flow at {}: Done.\n\n@everyone <b>{number}</b>", &sha[..12]);
        wait_until(&text, || github.comments(1) == [text.clone()]);
    };
    pass(1);
    pass(2);
    let raw = github.desk().issue(1).comments[0].body.to_string();
    assert!(!raw.contains(" <b>") && !raw.contains("\\n@everyone"), "{raw}");
    assert_eq!(scene.forge.calls("POST /comments$").len(), 1);
    github.desk().change(1).comments.clear();
    pass(3);
}

#[test]
fn dev_writes_nothing_to_the_forge() {
    let scene = Scene::new();
    let (_, sha) = scene.pull_request(None);
    let acts = [builtin("handoff", "publish_handoff", ""), builtin("merge", "merge_pr", "")];
    scene.flow(&[&[pending(), checkout(), work("commit a a")], &acts[..]].concat(), &(hook("") + COMMENT));
    let listener = scene.world.serve("dev flow.yaml");
    listener.deliver("1", scene.forge.event(1, "opened")).is_acknowledged();
    listener.await_output("gate: pending");
    listener.await_output("Done.");
    assert_eq!((scene.forge.calls("").len(), scene.forge.repository.tip("feature")), (0, Some(sha)));
}

#[test]
fn dev_without_a_token_works_in_an_empty_repository() {
    let mut scene = Scene::new();
    scene.world.set_env("GITHUB_TOKEN", "");
    let stations =
        [checkout(), work("commit a a; git diff origin/HEAD...HEAD"), builtin("handoff", "publish_handoff", "")];
    scene.flow(&stations, &hook(""));
    let listener = scene.world.serve("dev flow.yaml");
    listener.deliver("1", serde_json::json!({})).is_acknowledged();
    scene.world.await_all_complete();
}

#[test]
fn a_status_does_not_stay_pending_when_crashes_halt_its_run() {
    let mut scene = Scene::new();
    scene.world.set_env("CONDUIT_REDRIVE_CAP", "1");
    let (_, sha) = scene.pull_request(None);
    scene.flow(&[pending(), work("mark began; await never")], &hook(""));
    let listener = scene.world.listen();
    let run = listener.deliver("1", scene.forge.event(1, "opened")).is_acknowledged();
    await_statuses(&scene, &sha, &["pending"]);
    scene.world.await_marks(1);
    signal(scene.world.kernel_pid(&run), Signal::KILL);
    wait_until("the last status", || scene.forge.statuses(&sha).last().unwrap() == "gate error");
    assert_eq!(scene.world.status(&run)["outcome"], "halted");
}
