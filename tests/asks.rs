//! Questions to people, and the ways in which they are answered.

use serde_json::{Value, json};

use crate::support::listener::Listener;
use crate::support::slack::{BOT, Fault, Message, OPS, OUTSIDER, Slack};
use crate::support::*;

const EXPIRING: &str = "  egress: [{type: slack, hold_timeout_seconds: 1, on_timeout: proceed_with_findings}]\n";
const CHAT: &str = "channels:\n  ingress: {type: slack, transport: socket, channel: '#builds', run_key: thread}\n";
const MARK_PICK: &str = r#"mark $(grep '"selection"' pick.json | cut -d: -f2 | tr -d '",') $(cat $CONDUIT_FEEDBACK)"#;

fn picking(keys: &str, channels: &str) -> World {
    let pick = format!(
        "  - {{id: pick, check: {{kind: rank, candidates_from: options.json, selection_out: pick.json, {keys}}}}}\n"
    );
    let world = World::with_flow(&[pick, sh("use", MARK_PICK, "inputs: [pick.json]")], channels);
    world.write("options.json", r#"["Warm", {"id": "cold", "label": "Cool <blue>"}, "Plain"]"#);
    world
}

fn approving(keys: &str) -> World {
    let check = format!(
        "outputs: [draft.txt], check: {{kind: approval, ask_template: 'Ship {{{{ draft.txt }}}}?', ask_attach: [draft.txt], {keys}}}"
    );
    let draft = sh("draft", "mark draft $(cat $CONDUIT_FEEDBACK); printf v$CONDUIT_REWORK_COUNT", &check);
    World::with_flow(&[draft, sh("ship", "mark ship", "")], CHAT)
}

/// Starts a run from Slack, and returns its ask.
fn asked(world: &mut World) -> (Slack, Listener, Message) {
    let slack = Slack::with_socket(world);
    let listener = slack.listen(world);
    slack.say("UANN", "go");
    let ask = slack.await_message("Use a button");
    (slack, listener, ask)
}

fn only_run(world: &World) -> String {
    world.runs()[0]["run_id"].as_str().unwrap().to_owned()
}

#[test]
fn a_pick_can_be_made_in_every_way() {
    type Answer = fn(&Slack, &Message);
    let ways: [(Answer, &str); 5] = [
        (|slack, ask| slack.click("UBOB", "Cool &lt;blue&gt;", ask), "cold"),
        (|slack, ask| _ = slack.reply("UBOB", &format!("<@{BOT}> 3"), ask), "Plain"),
        (|slack, ask| _ = slack.reply("UBOB", "cool &lt;BLUE&gt;", ask), "cold"),
        (|slack, ask| _ = slack.reply("UBOB", "= sepia", ask), "sepia"),
        (|slack, ask| slack.react("UBOB", "one", ask), "Warm"),
    ];
    for (answer, selection) in ways {
        let mut world = picking("", CHAT);
        let (slack, _listener, ask) = asked(&mut world);
        answer(&slack, &ask);
        assert_eq!(world.await_marks(1), [selection]);
        let settled = slack.await_message("chosen by <@UBOB>");
        assert_eq!((&settled.ts, settled.buttons()), (&ask.ts, vec![]));
        assert_eq!(world.await_all_complete()[0]["passes"], 1);
        world.conduit(&format!("journal {}", only_run(&world))).says("was chosen by UBOB");
    }
}

#[test]
fn after_a_restart_the_first_allowed_answer_decides_and_the_others_are_told_why() {
    let mut world = picking("approvers: [UANN, UCAT]", CHAT);
    let (slack, listener, ask) = asked(&mut world);
    drop(listener);
    let _listener = slack.listen(&world);
    slack.click("UBOB", "Plain", &ask);
    slack.click("UANN", "Warm", &ask);
    slack.click("UCAT", "Plain", &ask);
    slack.reply("UCAT", "3", &ask);
    slack.await_whisper("UBOB", "Only its approvers");
    slack.await_whisper("UCAT", "already settled: “Warm” was chosen");
    assert_eq!((world.await_all_complete()[0]["passes"].clone(), world.marks()), (json!(1), vec!["Warm".to_owned()]));
}

#[test]
fn an_unclear_reply_gets_a_hint_and_chat_waits_behind_the_ask() {
    let mut world = picking("", CHAT);
    let (slack, _listener, ask) = asked(&mut world);
    slack.reply(OUTSIDER, "1", &ask);
    slack.await_whisper(OUTSIDER, "Only people in this workspace");
    slack.reply("UBOB", "7", &ask);
    slack.await_whisper("UBOB", "a number from 1 to 3");
    slack.reply("UCAT", "could we make the whole thing a bit bigger", &ask);
    assert_eq!(slack.await_message("Newer requests are waiting").ts, ask.ts);
    let with_file = slack.write_with_file("UCAT", "1", "new.txt", "text/plain", "content");
    slack.announce(Message { thread_ts: ask.thread_ts.clone(), ..with_file });
    assert_eq!((slack.state().whispers.len(), world.events().len(), world.marks().len()), (2, 3, 0));
    assert_eq!(slack.saying("is held").len(), 0);
}

#[test]
fn with_two_asks_in_a_thread_a_number_is_never_guessed_at() {
    let plan = "outputs: [plan], fan_out: 2, child_entry: pick, child_terminal: pick, resume_at: join";
    let stations = [
        sh("plan", r#"echo '{"children": [{"id": "a"}, {"id": "b"}]}'"#, plan),
        "  - {id: pick, check: {kind: rank, candidates_from: options.json}}\n".to_owned(),
        sh("join", "mark joined", "fan_in: all"),
    ];
    let mut world = World::with_flow(&stations, CHAT);
    world.write("options.json", r#"["x", "y"]"#);
    let (slack, _listener, ask) = asked(&mut world);
    let second = slack.await_message("for b?");
    slack.reply("UANN", "1", &ask);
    slack.await_whisper("UANN", "Which one do you mean?");
    assert_eq!(world.status(&only_run(&world))["asks"].as_array().unwrap().len(), 2);
    slack.click("UANN", "y", &second);
    slack.reply("UANN", "1", &ask);
    world.await_marks(1);
}

#[test]
fn an_ask_of_the_greatest_size_fits_before_and_after_it_is_answered() {
    let mut world = picking(&format!("ask_template: '{}'", "& ".repeat(3000)), CHAT);
    world.write(
        "options.json",
        &json!((0..50).map(|n| format!("{n} {}", "<".repeat(200))).collect::<Value>()).to_string(),
    );
    let (slack, _listener, ask) = asked(&mut world);
    assert_eq!(ask.buttons().len(), 50);
    slack.reply("UANN", &format!("= {}", "&amp;".repeat(3000)), &ask);
    assert!(slack.await_message("<@UANN>").text.contains("Settled"));
    world.await_all_complete();
}

#[test]
fn a_rejection_goes_back_with_its_note_and_the_next_draft_is_asked_about_anew() {
    let mut world = approving("on_reject: draft");
    let (slack, _listener, ask) = asked(&mut world);
    slack.reply("UANN", "reject: too dark", &ask);
    let second = slack.await_message("Ship v1?");
    slack.click("UBOB", "Approve", &ask);
    slack.await_whisper("UBOB", "already settled: rejected");
    slack.react("UANN", "thumbsup::skin-tone-2", &second);
    assert_eq!(world.await_marks(3), ["draft", "draft too dark", "ship"]);
    assert_eq!(slack.uploads(), [("draft.txt".into(), "v0".into()), ("draft.txt".into(), "v1".into())]);
    world.await_all_complete();
}

#[test]
fn an_approval_counts_only_for_what_was_shown() {
    let mut world = approving("");
    let (slack, _listener, ask) = asked(&mut world);
    let run = only_run(&world);
    world.await_outcome(&run);
    world.write_flow(
        "flow.yaml",
        &[sh(
            "draft",
            "printf changed",
            "outputs: [draft.txt], check: {kind: approval, ask_template: 'Ship {{ draft.txt }}?'}",
        )],
        CHAT,
    );
    world.conduit(&format!("resume --run {run} --rebind")).exits(4);
    slack.click("UANN", "Approve", &ask);
    slack.click("UANN", "Reject", &slack.await_message("Ship changed?"));
    slack.await_message("did not get past");
}

#[test]
fn an_answer_given_while_the_listener_was_down_is_read_from_the_thread() {
    for by_emoji in [false, true] {
        let mut world = picking("", CHAT);
        let (slack, listener, ask) = asked(&mut world);
        wait_until("the ask to be recorded", || world.status(&only_run(&world))["messages"] == json!([]));
        drop(listener);
        if by_emoji {
            slack.react_unheard("UANN", "two", &ask)
        } else {
            _ = slack.write("UANN", "2", Some(&ask))
        }
        let _listener = slack.listen(&world);
        assert_eq!(world.await_marks(1), ["cold"]);
        assert_eq!(world.await_all_complete()[0]["passes"], 1);
    }
}

#[test]
fn a_webhooks_ask_is_answered_before_its_kernel_knows_that_it_was_posted() {
    let mut world = picking("", &(hook("") + "  egress: [{type: slack, target: '#builds', uses: [hitl]}]\n"));
    let slack = Slack::with_socket(&mut world);
    slack.fail("chat.postMessage", &[Fault::HangAfter]);
    let listener = slack.listen(&world);
    listener.deliver("a", json!({})).is("accepted");
    slack.reply("UANN", "plain", &slack.await_message("Use a button"));
    assert_eq!((world.await_marks(1), slack.messages().len()), (vec!["Plain".to_owned()], 1));
}

#[test]
fn a_timeout_fires_across_a_restart_and_never_picks() {
    for action in ["scrap", "proceed_with_findings", "escalate"] {
        let egress = format!(
            "  egress: [{{type: slack, hold_timeout_seconds: 2, on_timeout: {action}}}, {{type: slack, target: '#ops', uses: [alerts]}}]\n"
        );
        let mut world = picking("", &format!("{CHAT}{egress}"));
        let (slack, listener, _) = asked(&mut world);
        drop(listener);
        let _listener = slack.listen(&world);
        match action {
            "scrap" => assert_eq!(slack.await_message("no selection made").channel, OPS),
            "proceed_with_findings" => {
                assert_eq!(world.await_marks(1), ["null no selection made: nobody answered in time"])
            }
            _ => {
                let again = slack.await_message("Nobody has answered this in time");
                assert_eq!(
                    (again.channel.as_str(), &world.status(&only_run(&world))["cards"][0]["lane"]),
                    (OPS, &json!("hold"))
                );
                slack.click("UOPS", "Warm", &again);
                assert_eq!(world.await_marks(1), ["Warm"]);
            }
        }
        wait_until("the buttons to go", || slack.messages().iter().all(|message| message.buttons().is_empty()));
    }
}

#[test]
fn an_ask_loses_its_buttons_when_its_pass_is_superseded_or_cancelled() {
    let mut world = picking("", &CHAT.replace("thread}", "thread, on_new_event: supersede}"));
    let (slack, _listener, ask) = asked(&mut world);
    slack.reply("UANN", "forget that and start over with another picture", &ask);
    assert_eq!(slack.await_message("no answer is needed").ts, ask.ts);
    wait_until("the second ask", || slack.saying("Use a button").len() == 1);
    slack.click("UANN", "Warm", &ask);
    slack.await_whisper("UANN", "already settled");
    world.conduit(&format!("cancel --run {}", only_run(&world))).exits(0);
    wait_until("the buttons to go", || slack.saying("no answer is needed").len() == 2);
    assert_eq!(world.marks(), [] as [&str; 0]);
}

#[test]
fn conduit_reply_answers_and_resumes_a_run_by_hand() {
    let world = picking("", "channels: {egress: [{type: slack, target: '#builds'}]}");
    world.run().exits(4).says("conduit reply --correlation-id 'hitl::r::entry-r::pick::0'");
    assert_eq!(world.status("r")["asks"][0]["options"], json!(["Warm", "Cool <blue>", "Plain"]));
    world.conduit("retry --run r").exits(4);
    let reply = |selection: &str| {
        world.conduit(&format!("reply --correlation-id hitl::r::entry-r::pick::0 --selection {selection}"))
    };
    reply("9").exits(2).says("from 1 to 3");
    reply("cold").exits(0).says("complete");
    reply("1").exits(3).says("already settled");
    assert_eq!((world.marks(), &world.status("r")["asks"]), (vec!["cold".to_owned()], &json!([])));
}

#[test]
fn with_nowhere_to_ask_the_policy_decides_and_bad_candidates_hold() {
    picking("", "").run().exits(1).says("no selection made");
    let world = picking("no_selection_policy: proceed_with_findings", "");
    world.run().exits(0);
    assert_eq!(world.marks(), ["null no selection made: there is no channel to ask in"]);
    for (options, problem) in [("[]", "1 to 50"), (r#"["a", "a"]"#, "twice"), ("[1]", "a string")] {
        let world = picking("", "channels: {egress: [{type: slack, target: '#builds'}]}");
        world.write("options.json", options);
        world.run().exits(4).says(problem);
    }
}

#[test]
fn a_held_runs_alert_can_retry_or_scrap_it() {
    let mut world = World::with_flow(&[sh("deploy", "mark try; exit 1", "effectful: true")], CHAT);
    let slack = Slack::with_socket(&mut world);
    let _listener = slack.listen(&world);
    slack.say("UANN", "go");
    let first = slack.await_message("is held");
    assert!(first.text.contains("exited with 1") && first.text.contains("Cost of this pass"));
    slack.click(OUTSIDER, "Retry", &first);
    slack.await_whisper(OUTSIDER, "not among the people");
    slack.click("UANN", "Retry", &first);
    let second = wait_for("a second alert", || slack.saying("is held").get(1).cloned());
    slack.click("UBOB", "Retry", &first);
    slack.await_whisper("UBOB", "no longer");
    slack.click("UBOB", "Scrap", &second);
    slack.await_message("Scrapped by <@UBOB>");
    slack.await_message("pass 1: scrapped");
    assert_eq!((world.marks().len(), slack.saying("was scrapped").len()), (2, 0));
}

#[test]
fn an_answer_given_in_time_beats_a_timeout_that_passed_while_nobody_listened() {
    let mut world = picking("", &format!("{CHAT}{}", EXPIRING.replace(": 1,", ": 3,")));
    let (slack, listener, ask) = asked(&mut world);
    let expires_at = wait_for("its clock", || world.status(&only_run(&world))["asks"][0]["expires_at"].as_u64());
    drop(listener);
    slack.write("UANN", "2", Some(&ask));
    wait_until("the deadline", || std::time::UNIX_EPOCH.elapsed().unwrap().as_millis() > expires_at.into());
    let _listener = slack.listen(&world);
    assert_eq!(world.await_marks(1), ["cold"]);
}

#[test]
fn an_ask_that_nobody_has_seen_can_neither_be_answered_nor_time_out() {
    let mut world = picking("", &format!("{CHAT}{EXPIRING}").replace(", run_key: thread", ""));
    let slack = Slack::with_socket(&mut world);
    slack.fail("chat.postMessage", &[&[Fault::None], &[Fault::Answer("service_unavailable"); 3][..]].concat());
    let _listener = slack.listen(&world);
    let root = slack.say("UANN", "go");
    wait_until("a refused ask", || {
        world.status(&only_run(&world))["messages"].to_string().contains("service_unavailable")
    });
    slack.reply("UANN", "1", &root);
    slack.await_message("Use a button");
    assert_eq!(world.await_marks(1), ["null no selection made: nobody answered in time"]);
}
