//! `--append-pass` and `--pass-event`.

use serde_json::json;

use crate::support::*;

const APPEND: &str = "run flow.yaml --run-id r --append-pass";

#[test]
fn passes_share_a_workspace_and_nothing_else() {
    let script = "cat in >> history; mark $CONDUIT_CARD_ID $CONDUIT_IDEMPOTENCY_KEY";
    let world = World::with_flow(&[sh("a", script, "inputs: [in], effectful: true")], "");
    world.conduit("run flow.yaml --run-id r --input-inline one").exits(0);
    world.conduit(&format!("{APPEND} --input-inline two")).exits(0);
    assert_eq!((world.artifact("r", "history").as_str(), &world.status("r")["passes"]), ("onetwo", &json!(2)));
    let marks = world.marks();
    let [(first, first_key), (second, second_key)] = [0, 1].map(|pass| marks[pass].split_once(' ').unwrap());
    assert_eq!([first, second], ["entry-r", "entry-r-p2"]);
    assert_ne!(first_key, second_key);
}

#[test]
fn an_event_is_covered_by_one_pass() {
    let world = World::with_flow(&[sh("a", r#"mark $(cut -d'"' -f4 $CONDUIT_EVENTS)"#, "")], "");
    world.conduit("run flow.yaml --run-id r --pass-event a").exits(0);
    world.conduit(&format!("{APPEND} --pass-event c --pass-event b")).exits(0);
    world.conduit(&format!("{APPEND} --pass-event a --pass-event b")).exits(0).says("nothing to do");
    world.conduit(&format!("{APPEND} --pass-event b --pass-event d")).exits(3).says("covered by pass 2");
    world.conduit(&format!("{APPEND} --pass-event d")).exits(0);
    assert_eq!(world.marks(), ["a", "c b", "d"]);
}

#[test]
fn the_listener_does_not_launch_an_event_that_a_pass_by_hand_has_covered() {
    let world = World::with_flow(&[sh("a", "mark $CONDUIT_PASS", "")], &keyed_hook(""));
    let listener = world.listen();
    let run = listener.deliver("a", json!({"subject": 1})).is("accepted");
    world.await_all_complete();
    let append = format!("run flow.yaml --run-id {run} --append-pass --pass-event b");
    world.conduit(&append).exits(0);
    listener.deliver("b", json!({"subject": 1})).is("duplicate");
    assert_eq!(world.marks(), ["1", "2"]);
}

#[test]
fn a_pass_follows_only_one_that_has_concluded() {
    let world = World::with_flow(&[sh("a", "mark $CONDUIT_PASS; await go", "")], "");
    world.conduit(APPEND).exits(3).says("no pass to follow");
    world.conduit("run flow.yaml --append-pass").exits(2);

    let mut kernel = world.spawn("run flow.yaml --run-id r");
    world.await_marks(1);
    world.conduit(APPEND).exits(75);
    kernel.kill().and_then(|()| kernel.wait()).unwrap();
    world.conduit(APPEND).exits(3).says("has not concluded");

    world.conduit("cancel --run r").exits(0);
    world.release("go");
    world.conduit(APPEND).exits(0);
    world.conduit("retry --run r --pass 1").exits(3).says("pass 2 has started");
    assert_eq!(world.marks(), ["1", "2"]);
}

#[test]
fn a_launch_that_failed_before_seeding_is_simply_tried_again() {
    let world = World::with_flow(&[sh("a", "mark ran", "")], "security: {writable: ['@out/..']}");
    world.run().exits(2).says("Conduit's home");
    world.conduit(APPEND).exits(3);
    world.write_flow("flow.yaml", &[sh("a", "mark ran", "")], "");
    world.run().exits(0);
    assert_eq!(world.status("r")["passes"], 1);
}
