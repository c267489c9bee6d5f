//! `deliver:`, and the pace of posts.

use serde_json::json;

use crate::support::slack::{EGRESS, Fault, Slack};
use crate::support::*;

fn delivering(script: &str, deliver: &str) -> (World, Slack) {
    let station = sh("make", &format!("mark made; {script}"), &format!("inputs: [in.json], deliver: {{{deliver}}}"));
    let mut world = World::with_flow(&[station], &(hook("") + EGRESS));
    let slack = Slack::start(&mut world);
    (world, slack)
}

fn one_file() -> (World, Slack) {
    delivering("echo content > a.txt", "files: [a.txt]")
}

#[test]
fn files_go_in_order_in_the_runs_thread_and_a_name_is_resolved_once() {
    let (world, slack) = delivering("echo 1 > b.txt; echo 2 > a.txt", "files: [b.txt, a.txt], caption: 'for <@U1>'");
    world.write_flow(
        "only.yaml",
        &[sh("a", "echo 3", "outputs: [c], deliver: {files: [c]}")],
        "channels: {egress: {type: slack, target: '#ops', uses: delivery}}",
    );
    slack.state().share_lag = 2;
    slack.fail("conversations.list", &[Fault::Throttle]);
    for flow in ["flow.yaml", "only.yaml", "only.yaml"] {
        world.conduit(&format!("run {flow}")).exits(0);
    }
    let names: Vec<String> = slack.uploads().into_iter().map(|(name, content)| name + &content).collect();
    assert_eq!(
        (names, slack.calls_to("conversations.list")),
        (["b.txt1\n", "a.txt2\n", "c3\n", "c3\n"].map(String::from).into(), 2)
    );
    let [status, first, second, ..] = &slack.messages()[..] else { panic!() };
    assert_eq!(
        [(first.text.as_str(), &first.thread_ts), (&second.text, &second.thread_ts)],
        [("for &lt;@U1&gt;", &Some(status.ts.clone())), ("", &Some(status.ts.clone()))]
    );
}

#[test]
fn thread_from_names_the_thread_and_without_it_the_file_stands_alone() {
    let (world, slack) = delivering("echo x > a", "files: [a], thread_from: where");
    let root = slack.write("UANN", "root", None);
    world.conduit(&format!("run . --input-inline {}", json!({ "where": root.ts }))).exits(0);
    world.conduit("run . --run-id r --input-inline {}").exits(0);
    let threads: Vec<_> =
        slack.messages().into_iter().filter(|it| !it.files.is_empty()).map(|it| it.thread_ts).collect();
    assert_eq!(threads, [Some(root.ts), None]);
    world.conduit("journal r").says("unthreaded");
}

#[test]
fn a_rework_delivers_only_a_file_that_has_changed() {
    let verdict = r#"[ $CONDUIT_REWORK_COUNT = 3 ] && echo '{"verdict": "pass"}' || echo '{"verdict": "reject", "findings": ["'$$'"]}'"#;
    let stations = [
        sh("make", "echo $((CONDUIT_REWORK_COUNT == 2))", "outputs: [a], deliver: {files: [a]}"),
        format!("  - {{id: gate, check: {{critic: {{{}}}, on_reject: make, rework_cap: 3}}}}\n", shell(verdict)),
    ];
    let mut world = World::with_flow(&stations, &(hook("") + EGRESS));
    let slack = Slack::start(&mut world);
    world.run().exits(0);
    assert_eq!(slack.uploads(), ["0\n", "1\n", "0\n"].map(|content| ("a".to_owned(), content.to_owned())));
}

#[test]
fn a_file_that_is_missing_empty_or_outside_holds_the_card() {
    for (script, why) in [("true", "No such file"), ("touch a", "it is empty"), ("ln -s /etc/passwd a", "leads out")] {
        let (world, slack) = delivering(script, "files: [a]");
        world.run().exits(4).says(why);
        assert_eq!((slack.uploads(), world.marks().len()), (vec![], 1));
    }
}

#[test]
fn a_share_that_never_shows_holds_the_run_and_is_not_uploaded_again_unasked() {
    let (mut world, slack) = one_file();
    world.set_env("SLACK_FETCH_TIMEOUT_MS", "700");
    slack.state().share_lag = usize::MAX;
    world.run().exits(4).says("a.txt may not have arrived");
    assert_eq!(
        (slack.calls_to("files.completeUploadExternal"), slack.saying("Paused").len(), slack.saying("is held").len()),
        (1, 1, 1)
    );

    slack.state().share_lag = 0;
    world.conduit("retry --run r").exits(0);
    assert_eq!((slack.uploads().len(), world.marks().len(), slack.saying("Done.").len()), (1, 1, 1));
}

#[test]
fn a_file_is_found_in_its_thread_when_slack_will_not_describe_it() {
    let (world, slack) = one_file();
    slack.fail("files.completeUploadExternal", &[Fault::DropAfter]);
    slack.fail("files.info", &[Fault::Answer("missing_scope")]);
    world.run().exits(0);
    assert_eq!((slack.uploads().len(), slack.calls_to("files.completeUploadExternal")), (1, 1));
}

#[test]
fn the_listener_holds_a_completed_run_whose_file_is_refused() {
    let (world, slack) = one_file();
    slack.fail("files.completeUploadExternal", &[Fault::Answer("not_in_channel")]);
    let listener = world.listen();
    let run = listener.deliver("a", json!({})).is("accepted");
    slack.await_message("invite the bot");
    assert_eq!([&world.await_outcome(&run)["outcome"], &world.status(&run)["cards"][0]["lane"]], ["held", "hold"]);
}

#[test]
fn the_status_does_not_say_done_before_the_file_is_there() {
    let (world, slack) = delivering("await go; echo x > a", "files: [a]");
    slack.fail("files.getUploadURLExternal", &[Fault::Answer("service_unavailable"); 2]);
    slack.fail("chat.postMessage", &[Fault::Answer("channel_not_found")]);
    let kernel = world.spawn("run flow.yaml");
    slack.await_message("Working on it");
    world.release("go");
    slack.await_message("Done.");
    assert_eq!(slack.uploads().len(), 1);
    Ran::of(kernel).exits(0);
}

#[test]
fn the_id_of_a_channel_that_has_gone_is_not_kept() {
    let (world, slack) = one_file();
    world.run().exits(0);
    slack.fail("chat.postMessage", &[Fault::Answer("channel_not_found")]);
    slack.fail("conversations.info", &[Fault::Answer("channel_not_found")]);
    assert_eq!(slack.calls_to("conversations.list"), 0);
    world.conduit("run flow.yaml").exits(0);
    assert_eq!((slack.calls_to("conversations.list"), slack.uploads().len()), (2, 2));
}

#[test]
fn a_long_message_is_split_and_no_part_is_repeated() {
    let (world, slack) = delivering("seq 1500 > notes.md; echo '## End' >> notes.md", "message: notes.md");
    slack.state().drops_metadata = true;
    slack.fail("chat.postMessage", &[Fault::None, Fault::None, Fault::DropAfter]);
    world.run().exits(0);
    let text: String = slack.messages()[1..].iter().map(|part| part.text.as_str()).collect();
    assert_eq!(
        (text, slack.messages().len()),
        ((1..=1500).map(|n| format!("{n}\n")).collect::<String>() + "*End*\n", 4)
    );
}

#[test]
fn many_kernels_share_one_pace_and_an_outage_keeps_no_slot() {
    let (world, slack) = delivering("echo result > a", "message: a");
    slack.fail("chat.postMessage", &[Fault::Answer("service_unavailable"); 4]);
    let listener = world.serve("listen --flows flow.yaml --max-concurrent-runs 3");
    (0..5).for_each(|n| _ = listener.deliver(&n.to_string(), json!({})));
    world.await_all_complete();
    wait_until("everything that is owed", || slack.saying("result").len() == 5 && slack.saying("Done.").len() == 5);
    assert_eq!((slack.messages().len(), slack.state().throttled), (10, 0));
}

#[test]
fn files_keep_their_order_across_a_failure() {
    let (world, slack) = delivering("echo 1 > a; echo 2 > b", "files: [a, b]");
    slack.fail("files.getUploadURLExternal", &[Fault::Answer("missing_scope")]);
    world.run().exits(4).says("the file a was not delivered");
    assert_eq!(slack.uploads(), []);
    world.conduit("retry --run r").exits(0);
    assert_eq!(slack.uploads(), [("a".into(), "1\n".into()), ("b".into(), "2\n".into())]);
}
