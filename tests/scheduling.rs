//! Slots, subjects, and what a new event does to a pass in flight.

use std::collections::HashSet;

use serde_json::{Value, json};

use crate::support::*;

/// Marks each pass with the ids of the events that it covers.
const COVER: &str = r#"mark pass $CONDUIT_PASS: $(cut -d'"' -f4 $CONDUIT_EVENTS)"#;

fn peak(marks: &[String]) -> i32 {
    let change = |mark: &String| if mark.starts_with("start") { 1 } else { -1 };
    marks.iter().scan(0, |active, mark| Some(*active + change(mark)).inspect(|now| *active = *now)).max().unwrap()
}

#[test]
fn ten_events_during_a_pass_cost_one_more_pass() {
    let station = sh("work", &format!("{COVER}; await go"), "inputs: [event.json]");
    let world = World::with_flow(&[station], &keyed_hook("substrate: {n: $.body.n}"));
    let listener = world.listen();
    let run = listener.deliver("e0", json!({"subject": "pr", "n": 0})).is("accepted");
    world.await_marks(1);
    for n in 1..=10 {
        assert_eq!(listener.deliver(&format!("e{n}"), json!({"subject": "pr", "n": n})).is("coalesced"), run);
    }
    world.release("go");

    assert_eq!(world.await_outcome(&run)["passes"], 2);
    assert_eq!(world.marks(), ["pass 1: e0", "pass 2: e1 e2 e3 e4 e5 e6 e7 e8 e9 e10"]);
    let input: Value = serde_json::from_str(&world.artifact(&run, "event.json")).unwrap();
    assert_eq!([&input["n"], &input["pass"], &input["run_key"]], [&json!(10), &json!(2), &json!(["pr"])]);
    let listed: Vec<&Value> =
        input["events"].as_array().unwrap().iter().map(|event| &event["substrate"]["n"]).collect();
    assert_eq!((json!(listed), &input["events_truncated"]), (json!(Vec::from_iter(1..=10)), &json!(false)));
    assert!(world.events().iter().all(|event| event["spawn_state"] == "spawned"));
}

#[test]
fn the_events_list_is_bounded_and_the_events_file_is_not() {
    for (count, padding, listed) in [(60, 0, 50), (6, 20_000, 3), (2, 90_000, 0)] {
        let station = sh("work", "mark $(wc -l < $CONDUIT_EVENTS); await go", "inputs: [event.json]");
        let world = World::with_flow(&[station], &keyed_hook(""));
        let listener = world.listen();
        let run = listener.deliver("first", json!({"subject": 1})).is("accepted");
        world.await_marks(1);
        let pretty = format!("{:#}", json!({"subject": 1, "pad": "x".repeat(padding)}));
        (0..count).for_each(|_| _ = listener.deliver_with(&[], pretty.as_bytes()).is("coalesced"));
        world.release("go");
        world.await_all_complete();

        let text = world.artifact(&run, "event.json");
        let input: Value = serde_json::from_str(&text).unwrap();
        assert_eq!((input["events"].as_array().unwrap().len(), &input["events_truncated"]), (listed, &json!(true)));
        assert!(text.len() <= 100 << 10);
        assert_eq!(world.marks(), ["1".to_owned(), count.to_string()]);
    }
}

#[test]
fn fifty_events_on_five_subjects_share_two_slots() {
    let script = r#"mark start $CONDUIT_RUN_ID; await go; cut -d'"' -f4 $CONDUIT_EVENTS >> @out/covered; mark end $CONDUIT_RUN_ID"#;
    let world = World::with_flow(&[sh("work", script, "")], &keyed_hook(""));
    let listener = world.serve("listen --flows flow.yaml --max-concurrent-runs 2");
    for n in 0..50 {
        assert_eq!(listener.deliver(&format!("e{n:02}"), json!({"subject": n % 5})).status, 200);
    }
    world.await_marks(2);
    world.release("go");

    let runs = world.await_all_complete();
    assert_eq!((runs.len(), peak(&world.marks())), (5, 2));
    for run in runs {
        let own: Vec<String> =
            world.marks().into_iter().filter(|mark| mark.ends_with(run["run_id"].as_str().unwrap())).collect();
        assert_eq!(peak(&own), 1);
    }
    let covered = read(&world.path("out/covered")).lines().map(str::to_owned).collect();
    assert_eq!(sorted(covered), (0..50).map(|n| format!("e{n:02}")).collect::<Vec<_>>());
}

#[test]
fn a_backlog_in_one_flow_does_not_starve_another() {
    let world =
        World::with_flow(&[sh("work", "mark busy; await go", "")], &hook("when: [{json_path: $.to, in: [busy]}]"));
    world.write_flow("quiet.yaml", &[sh("work", "mark quiet", "")], &hook("when: [{json_path: $.to, in: [quiet]}]"));
    let listener = world.serve("listen --flows flow.yaml,quiet.yaml --max-concurrent-runs 1");
    (0..6).for_each(|n| _ = listener.deliver(&format!("b{n}"), json!({"to": "busy"})));
    world.await_marks(1);
    listener.deliver("q", json!({"to": "quiet"})).is("queued");
    world.release("go");
    world.await_all_complete();
    assert_eq!(world.marks()[..3], ["busy", "quiet", "busy"]);
}

#[test]
fn a_flow_has_its_own_limit_which_is_one_where_runs_share_a_directory() {
    let worker = shell("mark start; await go; mark end");
    let cases =
        [("", "max_concurrent_runs: 2\n", 2), ("", "defaults: {workspace: shared}\n", 1), (", cwd: '@out'", "", 1)];
    for (cwd, setting, limit) in cases {
        let world = World::with_flow(&[format!("  - {{id: a, worker: {{{worker}{cwd}}}}}\n")], &(hook("") + setting));
        let listener = world.listen();
        (0..4).for_each(|n| {
            _ = listener.deliver(&format!("e{n}"), json!({})).is(if n < limit { "accepted" } else { "queued" })
        });
        world.await_marks(limit as usize);
        world.release("go");
        world.await_all_complete();
        assert_eq!(peak(&world.marks()), limit);
    }
}

#[test]
fn max_passes_refuses_later_events_and_says_so_once() {
    let world = World::with_flow(&[sh("work", COVER, "")], &keyed_hook("max_passes: 2"));
    let listener = world.listen();
    for id in ["a", "b"] {
        listener.deliver(id, json!({"subject": 1})).is("accepted");
        world.await_all_complete();
    }
    let refused: HashSet<String> =
        ["c", "d"].map(|id| listener.deliver(id, json!({"subject": 1})).is("pass_limit")).into();
    assert_eq!((refused.len(), &world.events()[3]["spawn_state"]), (1, &json!("refused")));
    listener.await_output("max_passes");

    world.conduit("events replay d").exits(0);
    world.await_all_complete();
    assert_eq!(world.marks(), ["pass 1: a", "pass 2: b", "pass 3: d"]);
    assert_eq!(listener.output().matches("max_passes").count(), 1);
}

#[test]
fn a_scrapped_pass_is_followed_by_the_next_and_can_then_no_longer_be_retried() {
    let station = sh("work", &format!("{COVER}; [ $CONDUIT_PASS = 2 ]"), "");
    let world = World::with_flow(&[station], &(keyed_hook("") + "budgets: {per_card: {max_execution_attempts: 1}}"));
    let listener = world.listen();
    let run = listener.deliver("a", json!({"subject": 1})).is("accepted");
    assert_eq!(world.await_outcome(&run)["outcome"], "scrapped");
    listener.await_output("was scrapped");
    assert_eq!(listener.deliver("b", json!({"subject": 1.0})).is("accepted"), run);
    world.await_all_complete();
    world.conduit(&format!("retry --run {run}")).exits(3).says("pass 2 has started");
    assert_eq!(world.marks(), ["pass 1: a", "pass 2: b"]);
}

#[test]
fn events_wait_behind_a_held_pass_which_keeps_no_slot() {
    let station = sh("deploy", &format!("{COVER}; [ -e @out/fixed ]"), "effectful: true");
    let world = World::with_flow(&[station], &keyed_hook(""));
    let listener = world.serve("listen --flows flow.yaml --max-concurrent-runs 1");
    let run = listener.deliver("a", json!({"subject": 1})).is("accepted");
    assert_eq!(world.await_outcome(&run)["outcome"], "held");
    ["b", "c"].iter().for_each(|id| _ = listener.deliver(id, json!({"subject": 1})).is("coalesced"));
    listener.await_output("events are waiting");

    world.release("fixed");
    world.await_outcome(&listener.deliver("other", json!({"subject": 2})).is("accepted"));
    world.conduit(&format!("retry --run {run}")).exits(0).says("background");
    world.await_all_complete();
    assert_eq!(world.marks(), ["pass 1: a", "pass 1: other", "pass 1: a", "pass 2: b c"]);
    assert_eq!(listener.output().matches("events are waiting").count(), 1);
}

#[test]
fn supersede_stops_a_pass_at_once_but_never_inside_an_effect() {
    let stations = [
        sh("build", "mark build $CONDUIT_PASS; [ $CONDUIT_PASS != 1 ] || await never", ""),
        sh("deploy", "mark deploy $CONDUIT_PASS; await go; mark deployed $CONDUIT_PASS", "effectful: true"),
        sh("after", "mark after $CONDUIT_PASS", ""),
    ];
    let world = World::with_flow(&stations, &keyed_hook("on_new_event: supersede"));
    let listener = world.listen();
    let run = listener.deliver("a", json!({"subject": 1})).is("accepted");
    world.await_marks(1);
    listener.deliver("b", json!({"subject": 1})).is("coalesced");
    world.await_marks(3);
    listener.deliver("c", json!({"subject": 1})).is("coalesced");
    world.release("go");

    world.await_all_complete();
    let expected = ["build 1", "build 2", "deploy 2", "deployed 2", "build 3", "deploy 3", "deployed 3", "after 3"];
    assert_eq!(world.marks(), expected);
    assert_eq!(world.status(&run)["cards"][1]["reason"], "superseded by a newer event");
}

#[test]
fn cancel_when_ends_the_pass_and_drops_what_waited() {
    let binding = "when: [{json_path: $.action, in: [push]}], cancel_when: [{json_path: $.action, in: [closed]}]";
    let world = World::with_flow(&[sh("work", "mark $$; await go", "")], &keyed_hook(binding));
    let listener = world.listen();
    let deliver = |id, action| listener.deliver(id, json!({"subject": 1, "action": action}));
    deliver("early", "closed").is("filtered");
    let run = deliver("a", "push").is("accepted");
    let command = world.await_marks(1)[0].parse().unwrap();
    deliver("b", "push").is("coalesced");
    deliver("close", "closed").is("accepted");

    let status = world.await_outcome(&run);
    assert_eq!((&status["outcome"], &status["passes"], is_alive(command)), (&json!("cancelled"), &json!(1), false));
    let states: Vec<Value> = world.events().iter().map(|event| event["spawn_state"].clone()).collect();
    assert_eq!(states, ["spawned", "cancelled", "applied"]);
    world.release("go");
    deliver("reopened", "push").is("accepted");
    assert_eq!(world.await_all_complete()[0]["passes"], 2);
}

#[test]
fn a_queued_run_can_be_cancelled_before_it_starts() {
    let world = World::with_flow(&[sh("work", "mark $CONDUIT_RUN_ID; await go", "")], &hook(""));
    let listener = world.serve("listen --flows flow.yaml --max-concurrent-runs 1");
    let first = listener.deliver("a", json!({})).is("accepted");
    let second = listener.deliver("b", json!({})).is("queued");
    let third = listener.deliver("c", json!({})).is("queued");
    world.conduit(&format!("cancel --run {second}")).exits(0);
    world.release("go");
    world.await_outcome(&third);
    assert_eq!((world.marks(), &world.status(&second)["outcome"]), (vec![first, third], &json!("cancelled")));
}

#[test]
fn cancel_when_leaves_a_held_effect_to_a_person_but_the_pass_cannot_go_on() {
    let binding = keyed_hook("cancel_when: [{json_path: $.closed, present: true}]");
    let world = World::with_flow(&[sh("deploy", "mark deploy; exit 1", "effectful: true")], &binding);
    let listener = world.listen();
    let run = listener.deliver("a", json!({"subject": 1})).is("accepted");
    world.await_outcome(&run);
    listener.deliver("b", json!({"subject": 1, "closed": true})).is("accepted");
    assert_eq!(world.await_outcome(&run)["outcome"], "held");
    world.conduit(&format!("retry --run {run}")).exits(3).says("asked to stop");
    world.conduit(&format!("cancel --run {run}")).exits(0).says("cancelled");
    assert_eq!(world.marks(), ["deploy"]);
}
