//! The adapters for GitHub Issues, Linear and Jira. What is here runs on each, and the modules have what is peculiar.

mod emulated;
mod github;
mod jira;
mod linear;

use std::time::Duration;

use serde_json::{Value, json};

use crate::support::trackers::{self, Action, FakeTracker, Issue, Mishap, SELF};
use crate::support::*;

const STATES: &str = "active_states: [todo, in progress], terminal_states: [done], other_states: [review]";
/// What would mention, link, load or format, if it were let.
const LIVELY: &str = "@ops fixes #1 and ENG-2\n![p](https://a.example/p.png) **b** <i>\n\n    at main.rs:3 — готово";

/// It keeps each ticket as it saw it, marks its identifier and whether it has a plan, comments with `@out/text`, and
/// moves the ticket to `to`.
fn write_flow(world: &World, ingress: &str, to: &str, command: &str) {
    let script = r#"cp "$CONDUIT_ISSUE" "@out/$CONDUIT_ISSUE_IDENTIFIER"; cp "$CONDUIT_STATE" @out/state
        mark "$CONDUIT_ISSUE_IDENTIFIER"; cat @out/text 2>/dev/null || true"#;
    let stations = [
        "  - {id: look, writes: [has_plan], worker: {builtin: has_plan, marker: '## Plan', authors: [acme, Dev, dev@example.com]}}\n".to_owned(),
        sh("work", script, "writes: [ok, log], result: {from: exit_code, key: ok, output_key: log}"),
        format!(
            "  - {{id: tell, worker: {{builtin: record_validation, passed_key: ok, summary_key: log, command: {}}}}}\n",
            json!(command)
        ),
    ];
    let rest = format!(
        "state:
  has_plan: {{type: boolean, writers: [look], initial: false}}
  ok: {{type: boolean, writers: [work], initial: false}}
  log: {{type: string, writers: [work], initial: null}}
edges:
  - {{from: look, to: work}}
  - {{from: work, to: tell}}
  - {{from: tell, to: __end__, on_enter: {{tracker_status: {to}}}}}
channels:
  ingress: {{type: tracker, tracker_writes: conductor, interval_seconds: 0.2, {ingress}}}
"
    );
    world.write_flow("flow.yaml", &stations, &rest);
}

/// `keys` are more keys of the ingress.
fn tracked(kind: &str, keys: &str) -> (World, Box<dyn FakeTracker>) {
    let mut world = World::new();
    let tracker = trackers::start(kind, &mut world);
    write_flow(&world, &format!("{}, {STATES}, {keys}", tracker.keys()), "done", "make");
    (world, tracker)
}

fn kept(world: &World, name: &str) -> Value {
    serde_json::from_str(&read(&world.path("out").join(name))).unwrap()
}

fn issue(title: &str) -> Issue {
    Issue { title: title.to_owned(), ..Issue::default() }
}

fn names(relatives: &Value) -> Vec<&str> {
    relatives.as_array().unwrap().iter().map(|it| it["identifier"].as_str().unwrap()).collect()
}

fn a_ticket_reads_the_same_whatever_its_tracker(kind: &str) {
    let (world, tracker) = tracked(kind, "");
    // Every list has several pages, those within a ticket too.
    tracker.desk().page_rows = Some(2);
    let epic = tracker.add("Epic", "review", &[]);
    let labels = ["Bug", "UI", "größe"].map(str::to_owned).into();
    let (description, assignee) = ("Say \"hé\".".to_owned(), Some(SELF.to_owned()));
    let whole = Issue { description, labels, assignee, priority: Some(2), parent: Some(epic), ..issue("Fix it") };
    let number = tracker.file(whole, "in progress");
    for state in ["done", "review", "done"] {
        let child = tracker.file(Issue { parent: Some(number), ..issue("Part") }, state);
        tracker.block(number, child);
        tracker.say(number, "dev", "Not a ## Plan");
    }
    // What it blocks is no blocker of its own.
    tracker.block(epic, number);
    tracker.say(number, "dev", "## Plan\n1. Fix it");
    world.write("ticket.json", &json!({"issue": {"id": tracker.id(number)}}).to_string());
    world.conduit("run flow.yaml --input ticket.json").exits(0);
    assert_eq!((tracker.state(number).as_str(), tracker.comments(number).len()), ("done", 5));

    let ticket = kept(&world, &tracker.identifier(number));
    let expected = json!({
        "id": tracker.id(number),
        "title": "Fix it",
        "description": "Say \"hé\".",
        "priority": 2,
        "created_at": "2026-05-28T20:26:42Z",
        "subtask_progress": {"done": 2, "total": 3},
    });
    expected.as_object().unwrap().iter().for_each(|(key, value)| assert_eq!(&ticket[key], value, "{key}"));
    assert_eq!(ticket["state"].as_str().unwrap().to_lowercase(), "in progress");
    assert_eq!(ticket["labels"].as_array().unwrap()[..3], ["bug", "ui", "größe"]);
    assert!(ticket["assignees"].as_array().unwrap().contains(&json!("me")));
    assert!(ticket["url"].as_str().unwrap().ends_with('2'));
    assert_eq!(ticket["parent"]["id"], tracker.id(epic));
    let parts = [3, 4, 5].map(|number| tracker.identifier(number));
    assert_eq!(names(&ticket["subtasks"]), parts);
    assert_eq!(names(&ticket["blocked_by"]), parts);
    assert_eq!([0, 1, 2].map(|index| &ticket["blocked_by"][index]["is_done"]), [true, false, true]);
    assert_eq!(kept(&world, "state")["has_plan"], true);
}

fn the_last_of_many_pages_is_reached_and_the_gates_hold(kind: &str) {
    let (world, tracker) = tracked(kind, "assignee: me, required_labels: ['a\"b\\c&d']");
    let file = |login: &str, label: &str| {
        tracker.file(Issue { assignee: Some(login.to_owned()), labels: vec![label.to_owned()], ..issue("T") }, "todo")
    };
    file(SELF, "other");
    // Somebody who is called `me` is not we.
    (0..210).for_each(|_| _ = file("me", "a\"b\\c&d"));
    let ours = file(SELF, "A\"B\\C&D");
    let _listener = world.listen();
    tracker.await_state(ours, "done");
    assert_eq!(world.marks(), [tracker.identifier(ours)]);
}

fn a_blocked_ticket_waits_for_its_blocker(kind: &str) {
    // Only Linear's usual guard state is among these active ones.
    let (world, tracker) = tracked(kind, "");
    let blocker = tracker.add("First", "review", &[]);
    let blocked = tracker.file(Issue { blockers: vec![blocker], ..issue("Second") }, "todo");
    let _listener = world.listen();
    tracker.await_lists(4);
    assert!(world.runs().is_empty());
    tracker.close(blocker);
    tracker.await_state(blocked, "done");
}

fn a_rate_limit_is_waited_out(kind: &str) {
    let (world, tracker) = tracked(kind, "");
    let listener = world.listen();
    tracker.await_lists(1);
    let asked_at = std::time::Instant::now();
    tracker.throttle(Action::List, 2);
    listener.await_output("asks for a pause");
    tracker.throttle(Action::Comment, 1);
    let number = tracker.add("T", "todo", &[]);
    tracker.await_state(number, "done");
    let calls = tracker.desk().calls.clone();
    let refused = calls.iter().position(|call| call.status >= 400).unwrap();
    assert!(calls[refused + 1].at >= asked_at + Duration::from_millis(1990));
    assert_eq!(tracker.comments(number).len(), 1);
}

fn a_refused_move_is_explained_once(kind: &str) {
    let (world, tracker) = tracked(kind, "");
    tracker.bar("done");
    let number = tracker.add("T", "todo", &[]);
    let _listener = world.listen();
    let comments = tracker.await_comments(number, 2);
    assert!(comments[1].contains("done") && comments[1].contains("refused"), "{comments:?}");
    assert_eq!(tracker.state(number), "todo");
}

fn a_write_whose_answer_is_lost_is_made_once(kind: &str) {
    let (world, tracker) = tracked(kind, "");
    tracker.desk().page_rows = Some(2);
    let number = tracker.add("T", "todo", &[]);
    (0..3).for_each(|_| tracker.say(number, SELF, "Earlier"));
    tracker.upset(Action::Comment, Mishap::LoseAnswer);
    tracker.upset(Action::Move, Mishap::LoseAnswer);
    let _listener = world.listen();
    tracker.await_state(number, "done");
    assert_eq!(tracker.comments(number)[3..], ["Validation (checks): PASSED\n\nCommand: make"]);
    assert_eq!(tracker.calls(Action::Comment).len(), 1);
}

fn a_strangers_copy_does_not_pass_for_our_comment(kind: &str) {
    let (world, tracker) = tracked(kind, "");
    let number = tracker.add("T", "todo", &[]);
    tracker.upset(Action::Comment, Mishap::AsStranger);
    let _listener = world.listen();
    tracker.await_state(number, "done");
    let authors: Vec<_> = tracker.desk().issue(number).comments.iter().map(|it| it.author.clone()).collect();
    assert_eq!(authors, ["stranger", SELF]);
}

fn a_plan_counts_only_from_our_own_account_or_a_listed_author(kind: &str) {
    let (world, tracker) = tracked(kind, "");
    let stations = [
        "  - {id: look, writes: [has_plan, plan], worker: {builtin: has_plan, marker: Plan, text_key: plan, \
         authors: [Agent, agent@example.com]}}\n"
            .to_owned(),
        sh("work", r#"cp "$CONDUIT_STATE" @out/state"#, ""),
    ];
    let rest = format!(
        "state:
  has_plan: {{type: boolean, writers: [look], initial: false}}
  plan: {{type: string, writers: [look], initial: null}}
edges: [{{from: look, to: work}}, {{from: work, to: __end__}}]
channels: {{ingress: {{type: tracker, {}, {STATES}}}}}\n",
        tracker.keys()
    );
    world.write_flow("flow.yaml", &stations, &rest);
    let number = tracker.add("T", "todo", &[]);
    world.write("ticket.json", &json!({"issue": {"id": tracker.id(number)}}).to_string());
    // Somebody who is called `me` is not we.
    for (author, trusted) in [("me", None), (SELF, Some(SELF)), ("stranger", Some(SELF)), ("agent", Some("agent"))] {
        tracker.say(number, author, &format!("Plan {author}"));
        world.conduit(&format!("run flow.yaml --input ticket.json --run-id {author}")).exits(0);
        let state = kept(&world, "state");
        assert_eq!((state["has_plan"] == true, state["plan"].as_str()), (trusted.is_some(), trusted), "{author}");
    }
}

fn a_comment_stays_text_and_is_cut_to_fit(kind: &str) {
    let (world, tracker) = tracked(kind, "");
    std::fs::write(world.path("out/text"), LIVELY).unwrap();
    let number = tracker.add("T", "todo", &[]);
    let listener = world.listen();
    tracker.await_state(number, "done");
    assert!(tracker.comments(number)[0].ends_with(LIVELY), "{:?}", tracker.comments(number));
    // Jira's fake takes nothing but plain text.
    if let Some(markdown) = tracker.desk().issue(number).comments[0].body.as_str() {
        let outside_code: String = markdown.split('`').step_by(2).collect();
        ["@", "#1", "ENG-2", "://", "![", "**", "<i>"]
            .iter()
            .for_each(|it| assert!(!outside_code.contains(it), "{it}"));
    }
    drop(listener);

    write_flow(&world, &format!("{}, {STATES}", tracker.keys()), "done", &"*é\n".repeat(30_000));
    let long = tracker.add("T", "todo", &[]);
    let _listener = world.listen();
    let comment = tracker.await_comments(long, 1).remove(0);
    assert!(comment.starts_with("Validation") && comment.ends_with("(cut to fit)"));
}

fn a_deleted_ticket_is_gone_but_a_bad_token_is_reported(kind: &str) {
    let (mut world, tracker) = tracked(kind, "");
    let ingress = format!("type: tracker, interval_seconds: 0.2, {}, {STATES}", tracker.keys());
    world.write_flow(
        "flow.yaml",
        &[sh("work", "mark began; await never", "")],
        &format!("channels: {{ingress: {{{ingress}}}}}"),
    );
    let number = tracker.add("T", "todo", &[]);
    let listener = world.listen();
    world.await_marks(1);
    tracker.desk().change(number).is_deleted = true;
    listener.await_output("stopping a run");
    wait_until("the run to end", || world.runs()[0]["outcome"] == "cancelled");
    drop(listener);

    let secrets = ["GITHUB_TOKEN", "LINEAR_API_KEY", "JIRA_API_TOKEN"];
    secrets.iter().for_each(|name| world.set_env(name, "revoked-secret"));
    let listener = world.listen();
    listener.await_output("check the tracker's token");
    assert!(!listener.output().contains("revoked-secret"));
}

fn its_own_webhook_wakes_the_poll(kind: &str) {
    let (world, tracker) = tracked(kind, "");
    let wake = "interval_seconds: 3600, wake: {route: /wake, secret_env: HOOK_SECRET}";
    let ingress = format!("channels: {{ingress: {{type: tracker, {wake}, {}, {STATES}}}}}", tracker.keys());
    world.write_flow("flow.yaml", &[sh("work", "true", "")], &ingress);
    let listener = world.listen();
    wait_until("the first poll", || tracker.calls(Action::List).len() == 1);
    let body = json!({"webhookTimestamp": jiff::Timestamp::now().as_millisecond()}).to_string();
    let name = match kind {
        "github" => "X-Hub-Signature-256: sha256=",
        "linear" => "Linear-Signature: ",
        _ => "X-Hub-Signature: sha256=",
    };
    let post = |secret: &str| {
        let header = listener::signature(secret, body.as_bytes()).replace("X-Hub-Signature-256: sha256=", name);
        listener.post("/wake", &[&header], body.as_bytes()).status
    };
    assert_eq!([post("another secret"), post(SECRET)], [401, 200]);
    wait_until("another poll", || tracker.calls(Action::List).len() == 2);
}

macro_rules! on_each_tracker {
    ($($scenario:ident),* $(,)?) => {$(
        mod $scenario {
            #[test]
            fn github() { super::$scenario("github") }
            #[test]
            fn linear() { super::$scenario("linear") }
            #[test]
            fn jira() { super::$scenario("jira") }
        }
    )*};
}

on_each_tracker!(
    a_ticket_reads_the_same_whatever_its_tracker,
    the_last_of_many_pages_is_reached_and_the_gates_hold,
    a_blocked_ticket_waits_for_its_blocker,
    a_rate_limit_is_waited_out,
    a_refused_move_is_explained_once,
    a_write_whose_answer_is_lost_is_made_once,
    a_strangers_copy_does_not_pass_for_our_comment,
    a_plan_counts_only_from_our_own_account_or_a_listed_author,
    a_comment_stays_text_and_is_cut_to_fit,
    a_deleted_ticket_is_gone_but_a_bad_token_is_reported,
    its_own_webhook_wakes_the_poll,
);

#[test]
fn a_provider_that_cannot_work_is_refused_at_load() {
    let world = World::new();
    for (keys, complaint) in [
        ("kind: github, provider: {}", "`repo` is missing"),
        ("kind: github, provider: {repo: 'acme/..'}", "not an owner and a repository"),
        ("kind: github, provider: {repo: acme/app, api_url: 'http://github.invalid'}", "https"),
        ("kind: linear, provider: {}", "project_slug"),
        ("kind: linear, provider: {team: ENG, endpoint: 'https://a:b@linear.invalid'}", "without a password"),
        ("kind: jira, provider: {project_key: 'A OR B'}", "the key of a project"),
    ] {
        write_flow(&world, &format!("{keys}, {STATES}"), "done", "make");
        world.conduit("validate flow.yaml").exits(2).says(complaint);
    }
}
