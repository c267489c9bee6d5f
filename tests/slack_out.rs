//! Status, alerts and deliveries, against a Slack that misbehaves.

use rustix::process::Signal;
use serde_json::json;

use crate::support::slack::{EGRESS, Fault, Slack};
use crate::support::*;

fn posting(script: &str) -> (World, Slack) {
    let station = sh("say", script, "inputs: [event.json], outputs: [note], deliver: {message: note}");
    let mut world =
        World::with_flow(&[station], &(keyed_hook("") + EGRESS + "budgets: {per_card: {max_execution_attempts: 1}}"));
    let slack = Slack::start(&mut world);
    (world, slack)
}

fn await_delivered(world: &World, run: &str) {
    world.await_outcome(run);
    wait_until("the outbox to empty", || world.status(run)["messages"] == json!([]));
}

#[test]
fn a_run_is_one_thread_with_one_status_message_for_each_pass() {
    let (world, slack) = posting("await go; echo \"<!channel> & pass $CONDUIT_PASS\"");
    let listener = world.listen();
    let run = listener.deliver("a", json!({"subject": "<@U1>"})).is("accepted");
    let root = slack.await_message("Working on it: say");
    listener.deliver("b", json!({"subject": "<@U1>"})).is("coalesced");
    world.release("go");
    await_delivered(&world, &run);

    let status = |pass| format!("Done.\nflow &lt;@U1&gt;, pass {pass}: complete (run {run})");
    let note = |pass| format!("&lt;!channel&gt; &amp; pass {pass}\n");
    let (texts, threads): (Vec<_>, Vec<_>) = slack.messages().into_iter().map(|it| (it.text, it.thread_ts)).unzip();
    assert_eq!(texts, [status(1), status(2), note(1), note(2)]);
    assert_eq!(threads, [None, Some(root.ts.clone()), Some(root.ts.clone()), Some(root.ts)]);
}

#[test]
fn a_scrap_alerts_once_outside_the_thread() {
    let (world, slack) = posting("echo no space left >&2; exit 1");
    world.run().exits(1);
    world.conduit("resume --run r").exits(1);
    let alerts = slack.saying("was scrapped");
    assert_eq!((alerts.len(), &alerts[0].thread_ts), (1, &None));
    assert!(alerts[0].text.contains("no space left") && alerts[0].text.contains("conduit logs r"));
    assert_eq!(slack.saying("pass 1: scrapped").len(), 1);
}

#[test]
fn a_flow_without_a_channel_alerts_to_the_shared_one() {
    let mut world = World::with_flow(&[sh("a", "exit 1", "effectful: true")], &hook(""));
    let slack = Slack::start(&mut world);
    let listener = world.serve("listen --flows flow.yaml --global-alert-channel #builds");
    listener.deliver("a", json!({})).is("accepted");
    slack.await_message("is held");
    assert_eq!(slack.messages().len(), 1);
}

#[test]
fn a_post_that_landed_unanswered_is_found_on_a_later_page_and_not_repeated() {
    let (world, slack) = posting("echo result");
    slack.fail("chat.postMessage", &[Fault::DropAfter, Fault::DropAfter]);
    slack.fail("conversations.replies", &[Fault::Answer("internal_error")]);
    world.run().exits(0);
    assert_eq!(
        slack.messages().iter().map(|it| it.text.as_str()).collect::<Vec<_>>(),
        ["Done.\nflow, pass 1: complete (run r)", "result\n"]
    );
    assert_eq!(slack.state().calls.iter().filter(|call| *call == "chat.postMessage").count(), 2);
}

#[test]
fn a_post_that_never_landed_is_sent_again_once_that_is_certain() {
    let (world, slack) = posting("echo result");
    slack.fail(
        "chat.postMessage",
        &[Fault::Throttle, Fault::Answer("service_unavailable"), Fault::None, Fault::DropBefore],
    );
    world.run().exits(0);
    assert_eq!((slack.messages().len(), slack.saying("result").len()), (2, 1));
    assert!(slack.state().calls.contains(&"conversations.replies".to_owned()));
}

#[test]
fn a_post_that_cannot_be_looked_up_is_left_to_a_person() {
    let (world, slack) = posting("echo result");
    slack.fail("chat.postMessage", &[Fault::None, Fault::DropBefore]);
    slack.fail("conversations.replies", &[Fault::Answer("missing_scope")]);
    world.run().exits(4).says("will not be sent again");
    assert_eq!((&world.status("r")["messages"][0]["state"], slack.saying("result").len()), (&json!("held"), 0));
    world.conduit("retry --run r --assume-done").exits(0);
    assert_eq!(slack.saying("result").len(), 0);
}

#[test]
fn a_refusal_is_visible_and_says_what_to_do() {
    let (world, slack) = posting("echo result");
    slack.fail("chat.postMessage", &[Fault::Answer("not_in_channel"); 2]);
    world.run().exits(4).says("invite the bot");
    world.conduit("status r").says("failed").says("not_in_channel");
    world.conduit("retry --run r").exits(0);
    assert_eq!((slack.saying("result").len(), slack.saying("Done.").len()), (1, 1));
}

#[test]
fn the_listener_finishes_what_a_kernel_was_killed_sending() {
    let (world, slack) = posting("await go; echo result");
    slack.fail("chat.postMessage", &[Fault::HangAfter]);
    let listener = world.listen();
    let run = listener.deliver("a", json!({"subject": 1})).is("accepted");
    slack.await_message("running");
    signal(world.kernel_pid(&run), Signal::KILL);
    world.release("go");
    await_delivered(&world, &run);
    assert_eq!((slack.messages().len(), slack.saying("pass 1: complete").len()), (2, 1));
}

#[test]
fn without_a_token_a_run_by_hand_prints_its_messages() {
    let (world, slack) = posting("printf 'result\\033[2J'");
    let ran = Ran::of(world.command("run flow.yaml").env_remove("SLACK_BOT_TOKEN").spawn().unwrap());
    ran.exits(0).says("SLACK_BOT_TOKEN is not set").says("[#builds delivery] result\\u{1b}[2J");
    assert_eq!(slack.state().calls, [] as [&str; 0]);
}
