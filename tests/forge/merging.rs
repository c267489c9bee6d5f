use serde_json::json;

use super::*;
use crate::support::trackers::{FakeTracker, Mishap, Reply};

/// A flow that checks out and merges, with a pull request 1 and its event.
fn merging(options: &str) -> (Scene, Value) {
    let scene = Scene::new();
    scene.pull_request(None);
    scene.flow(&[checkout(), builtin("merge", "merge_pr", options)], "");
    let event = scene.forge.event(1, "opened");
    (scene, event)
}

#[test]
fn a_later_pass_merges_what_the_handoff_published_and_nothing_newer() {
    for is_moved in [false, true] {
        let scene = Scene::new();
        let Scene { world, forge } = &scene;
        let stations = [checkout(), work("commit a a"), builtin("handoff", "publish_handoff", "")];
        scene.flow(&stations, "");
        world.run().exits(0);
        let published = forge.repository.tip("conduit/r").unwrap();
        if is_moved {
            forge.repository.commit("conduit/r", &[("b", "unverified")]);
        }
        scene.flow(&[checkout(), builtin("merge", "merge_pr", "method: merge, delete_branch: true")], "");
        world.conduit("run flow.yaml --run-id r --append-pass").exits(is_moved.into());
        assert_eq!(scene.pr()["outcome"], if is_moved { "head_moved" } else { "merged" });
        let merged = forge.pulls().remove(0).merged.map(|(head, method, _)| (head, method));
        assert_eq!(merged, (!is_moved).then(|| (published, "merge".to_owned())));
        assert_eq!(forge.repository.tip("conduit/r").is_some(), is_moved);
    }
}

#[test]
fn each_obstacle_is_named_and_no_merge_is_tried() {
    type Arrange = fn(&FakeForge);
    let cases: [(&str, Arrange); 11] = [
        ("draft", |forge| forge.change(1, |pull| pull.is_draft = true)),
        ("closed", |forge| forge.change(1, |pull| pull.is_closed = true)),
        ("changes_requested", |forge| forge.change(1, |pull| pull.review = Some("CHANGES_REQUESTED"))),
        ("review_required", |forge| forge.change(1, |pull| pull.review = Some("REVIEW_REQUIRED"))),
        ("conflict", |forge| _ = forge.repository.commit("main", &[("feature.txt", "other")])),
        ("base_changed", |forge| {
            forge.repository.commit("other", &[]);
            forge.change(1, |pull| pull.base = "other".to_owned());
        }),
        ("checks_failed", |forge| {
            forge.github.desk().page_rows = Some(1);
            forge.ledger().check_runs = vec![("lint", Some("skipped")), ("test", Some("timed_out"))];
        }),
        ("checks_failed", |forge| {
            let sha = forge.repository.tip("feature").unwrap();
            forge.ledger().statuses.push((sha, json!({"context": "ci", "state": "error"})));
        }),
        ("checks_failed", |forge| forge.ledger().check_suites = vec![Some("action_required")]),
        ("checks_failed", |forge| forge.ledger().check_suites = vec![None, Some("startup_failure")]),
        ("checks_pending", |forge| forge.ledger().check_runs = vec![("test", None)]),
    ];
    for (outcome, arrange) in cases {
        let (scene, event) = merging("wait_minutes: 0");
        arrange(&scene.forge);
        scene.run_on(event, "").exits(1).says(outcome);
        assert_eq!((&scene.pr()["outcome"], scene.forge.calls("PUT").len()), (&json!(outcome), 0));
    }
}

#[test]
fn edges_route_on_why_it_was_not_merged() {
    let (scene, event) = merging("");
    let stations = [checkout(), builtin("merge", "merge_pr", ""), sh("moved", "mark moved", "")];
    let edges =
        "entry: checkout\nedges: [{from: checkout, to: merge}, {from: merge, to: __end__}, {from: moved, to: __end__},
        {from: merge, to: moved, on_error: true, when: \"state.pr.outcome == 'head_moved'\"}]";
    scene.flow(&stations, edges);
    scene.forge.ledger().races_merge = true;
    scene.run_on(event, "").exits(0);
    let statuses = Vec::from_iter(scene.forge.calls("PUT").iter().map(|call| call.status));
    assert_eq!((scene.world.marks(), statuses), (vec!["moved".to_owned()], vec![409]));
}

#[test]
fn what_passes_is_waited_out_and_a_lost_answer_is_not_merged_twice() {
    let (scene, event) = merging("");
    scene.forge.change(1, |pull| (pull.computing, pull.review) = (2, Some("APPROVED")));
    let base_modified = Reply::saying(405, "Base branch was modified. Review and try the merge again.");
    scene.forge.upset("PUT", Mishap::Answer(base_modified));
    scene.forge.upset("PUT", Mishap::LoseAnswer);
    scene.run_on(event.clone(), "").exits(0);
    let pinned = json!({"sha": event["pull_request"]["head"]["sha"], "merge_method": "squash"});
    assert_eq!(Vec::from_iter(scene.forge.calls("PUT").into_iter().map(|call| call.body)), [pinned.clone(), pinned]);
    assert_eq!(scene.pr()["merge_sha"], scene.forge.repository.tip("main").unwrap());

    let (scene, event) = merging("");
    scene.forge.upset("PUT", Mishap::Answer(Reply::saying(405, "Required status check is expected.")));
    scene.run_on(event, "").exits(1).says("merge_refused").says("Required status check");
}

#[test]
fn waiting_for_a_check_parks_the_run() {
    let (scene, event) = merging("");
    scene.flow(&[builtin("merge", "merge_pr", "required_checks: [test]")], &hook(""));
    let listener = scene.world.listen();
    let run = listener.deliver("1", event).is_acknowledged();
    wait_until("the run to let go", || scene.world.status(&run)["outcome"] == "parked");
    assert!(scene.forge.calls("PUT").is_empty());
    scene.forge.ledger().check_runs = vec![("test", Some("success"))];
    wait_until("the merge", || scene.world.status(&run)["outcome"] == "complete");
    assert!(scene.forge.pulls()[0].merged.is_some());
}

#[test]
fn nothing_is_merged_that_the_run_has_not_verified() {
    let (scene, _) = merging("");
    scene.world.run().exits(1).says("not_verified");
}

#[test]
fn its_own_pending_status_and_an_idle_app_are_not_waited_for_but_a_check_run_of_that_name_counts() {
    for (conclusion, outcome, code) in [("success", "merged", 0), ("failure", "checks_failed", 1)] {
        let (scene, event) = merging("");
        let pending = builtin("pending", "commit_status", "status: pending, context: gate");
        scene.flow(&[pending, builtin("merge", "merge_pr", "wait_minutes: 0")], "");
        scene.forge.ledger().check_runs = vec![("gate", Some(conclusion))];
        scene.forge.ledger().check_suites = vec![None];
        scene.run_on(event, "").exits(code);
        assert_eq!(scene.pr()["outcome"], outcome);
    }
}

#[test]
fn a_pull_request_into_another_base_is_never_merged() {
    for has_right_one in [false, true] {
        let scene = Scene::new();
        let Scene { world, forge } = &scene;
        let production = forge.repository.commit("production", &[]);
        forge.change(forge.open("conduit/r", None), |pull| pull.base = "production".to_owned());
        if has_right_one {
            forge.open("conduit/r", None);
        }
        let (handoff, merge) = (builtin("handoff", "publish_handoff", ""), builtin("merge", "merge_pr", ""));
        scene.flow(&[checkout(), work("commit a a"), handoff, merge], "");
        world.run().exits((!has_right_one).into());
        assert_eq!(scene.pr()["outcome"], if has_right_one { "merged" } else { "base_changed" });
        assert_eq!(forge.repository.tip("production"), Some(production));
    }
}
