//! A tracker as a source: which tickets get a pass, and when a run is stopped or a ticket given up.

mod departures;
mod failures;
mod operating;
mod writes;

use std::ops::Deref;

use serde_json::Value;

use crate::support::github::GitHub;
use crate::support::listener::signature;
use crate::support::trackers::{Action, FakeTracker, Issue, SELF};
use crate::support::*;

const STATES: &str = "active_states: [todo, in progress, merging], terminal_states: [done, closed], \
                      other_states: [review, backlog], blocker_guard_states: [todo]";
const BRISK: &str = "interval_seconds: 0.1";
const ONE_TRY: &str = "budgets: {per_card: {max_execution_attempts: 1}}\n";
const MARK: &str = "mark $CONDUIT_ISSUE_ID $CONDUIT_ISSUE_STATE";
/// Leaves its pid, and works until it is released under the ticket's id.
const WORK: &str = "mark $CONDUIT_ISSUE_ID $$; await $CONDUIT_ISSUE_ID";

struct Board {
    world: World,
    hub: GitHub,
}

impl Deref for Board {
    type Target = World;

    fn deref(&self) -> &World {
        &self.world
    }
}

fn ingress(tracker: &dyn FakeTracker, keys: &str) -> String {
    format!("channels:\n  ingress: {{type: tracker, {}, {STATES}, {keys}}}\n{ONE_TRY}", tracker.keys())
}

impl Board {
    fn new(stations: &[String], keys: &str, rest: &str) -> Self {
        let mut world = World::new();
        let board = Self { hub: GitHub::start(&mut world), world };
        board.rewrite(stations, keys, rest);
        board
    }

    fn working(script: &str, keys: &str) -> Self {
        Self::new(&[sh("work", script, "")], &format!("{BRISK}, {keys}"), "")
    }

    fn rewrite(&self, stations: &[String], keys: &str, rest: &str) {
        self.write_flow("flow.yaml", stations, &(ingress(&self.hub, keys) + rest));
    }

    fn todo(&self) -> usize {
        self.hub.add("a ticket", "todo", &[])
    }

    /// Returns its row.
    #[track_caller]
    fn await_standing(&self, number: usize, standing: &str) -> Value {
        let row = || self.conduit(&format!("tickets GH-{number} --json")).objects().pop();
        wait_for(&format!("GH-{number} to be {standing}"), || row().filter(|row| row["standing"] == standing))
    }

    /// After polls that had every chance to dispatch more.
    #[track_caller]
    fn settled_marks(&self) -> Vec<String> {
        self.hub.await_lists(3);
        self.await_outcomes();
        self.marks()
    }

    fn await_outcomes(&self) {
        wait_until("all runs to end", || self.runs().iter().all(|run| !run["outcome"].is_null()));
    }

    /// The pid in the `count`th mark of [`WORK`].
    fn worker(&self, count: usize) -> i64 {
        self.await_marks(count)[count - 1].split(' ').nth(1).unwrap().parse().unwrap()
    }

    fn started(&self) -> Vec<String> {
        self.marks().iter().map(|mark| mark.split(' ').next().unwrap().to_owned()).collect()
    }
}

#[test]
fn a_ticket_runs_once_until_a_person_edits_or_moves_it() {
    let board = Board::working(&format!("{MARK} ${{GITHUB_TOKEN:-hidden}}"), "required_labels: [Conduit]");
    board.todo();
    board.hub.add("inactive", "backlog", &["conduit"]);
    let number = board.hub.add("taken", "todo", &["conduit"]);
    let listener = board.listen();
    let row = board.await_standing(number, "unchanged");
    board.hub.say(number, "somebody", "a remark");
    board.hub.label(number, "P1");
    drop(listener);
    let _listener = board.listen();
    assert_eq!(board.settled_marks(), ["3 todo hidden"]);

    board.hub.edit(number, "and this too");
    board.await_marks(2);
    board.await_outcomes();
    board.hub.set_state(number, "merging");
    board.await_marks(3);
    board.await_outcomes();
    board.hub.set_state(number, "backlog");
    board.await_standing(number, "inactive");
    board.hub.set_state(number, "merging");
    board.await_marks(4);
    assert_eq!(board.settled_marks()[1..], ["3 todo hidden", "3 merging hidden", "3 merging hidden"]);
    let status = board.status("gh-3");
    assert_eq!((&status["run_id"], &status["passes"]), (&row["run_id"], &4.into()));
}

#[test]
fn an_edit_during_a_pass_gets_another() {
    let board = Board::working(WORK, "");
    let (number, _listener) = (board.todo(), board.listen());
    board.await_marks(1);
    board.hub.edit(number, "changed meanwhile");
    board.hub.await_lists(2);
    assert_eq!(board.marks().len(), 1);
    board.release("1");
    board.await_standing(number, "unchanged");
    assert_eq!(board.settled_marks().len(), 2);
}

#[test]
fn the_command_line_overrules_the_manifest_and_that_the_flow() {
    let board = Board::working(MARK, "required_labels: [flow], assignee: me");
    for (label, assignee) in [("flow", SELF), ("flow", "ada"), ("manifest", SELF), ("manifest", "ada"), ("flag", "bob")]
    {
        let issue = Issue { labels: vec![label.to_owned()], assignee: Some(assignee.to_owned()), ..Issue::default() };
        board.hub.file(issue, "todo");
    }
    board.write("conduit.yaml", "flows: {flow: flow.yaml}");
    let listener = board.serve("listen --manifest conduit.yaml");
    assert_eq!(board.await_standing(2, "gated")["why"], "it is not assigned to `me`");
    board.await_standing(1, "unchanged");
    board.write("conduit.yaml", "flows: {flow: {path: flow.yaml, labels: [manifest], assignee: ada}}");
    board.await_standing(4, "unchanged");
    drop(listener);
    let listener = board.serve("listen --manifest conduit.yaml --label flag --assignee any");
    board.await_standing(5, "unchanged");
    drop(listener);
    // The gates have changed and the ticket has not.
    let _listener = board.listen();
    board.await_standing(1, "unchanged");
    assert_eq!(board.settled_marks(), ["1 todo", "4 todo", "5 todo"]);
}

#[test]
fn tickets_take_their_seats_by_priority_and_then_by_age() {
    let keys = "interval_seconds: 3600, max_concurrent_agents: 1";
    let board = Board::new(&[sh("work", MARK, "")], keys, "");
    for priority in [None, Some(3), Some(1), Some(3)] {
        board.hub.file(Issue { priority, ..Issue::default() }, "todo");
    }
    // Each pass that ends wakes the poll.
    let _listener = board.listen();
    board.await_marks(4);
    assert_eq!(board.started(), ["3", "2", "4", "1"]);
}

#[test]
fn a_state_has_seats_of_its_own_and_a_paused_flow_has_none() {
    let board = Board::working(WORK, "max_concurrent_agents: 2, max_concurrent_agents_by_state: {Todo: 1}");
    ["todo", "todo", "merging", "merging"].into_iter().for_each(|state| _ = board.hub.add("", state, &[]));
    let _listener = board.listen();
    board.await_marks(2);
    board.await_standing(2, "queued");
    assert_eq!(board.await_standing(4, "queued")["why"], "`max_concurrent_agents` is 2");
    assert_eq!(sorted(board.started()), ["1", "3"]);

    board.conduit("pause flow").exits(0);
    board.release("3");
    board.await_standing(3, "unchanged");
    assert_eq!(board.await_standing(4, "queued")["why"], "the flow is paused");
    board.conduit("unpause flow").exits(0);
    board.await_marks(3);
    board.await_standing(2, "queued");
    assert_eq!(board.started()[2..], ["4"]);
}

#[test]
fn a_ticket_waits_for_its_blockers_and_a_parent_for_its_subtasks() {
    let board = Board::working(r#"mark $CONDUIT_ISSUE_ID $(grep -o GH-. $CONDUIT_ISSUE | sort -u)"#, "");
    let blocker = board.hub.add("blocker", "backlog", &[]);
    let [guarded, unguarded] =
        ["todo", "merging"].map(|state| board.hub.file(Issue { blockers: vec![blocker], ..Issue::default() }, state));
    let parent = board.todo();
    let child = board.hub.file(Issue { parent: Some(parent), ..Issue::default() }, "todo");
    let _listener = board.listen();
    assert_eq!(board.await_standing(guarded, "blocked")["why"], "it waits for GH-1");
    board.await_standing(parent, "blocked");
    board.await_standing(unguarded, "unchanged");
    assert_eq!(sorted(board.settled_marks()), ["3 GH-1 GH-3", "5 GH-4 GH-5"]);
    [blocker, child].into_iter().for_each(|number| board.hub.close(number));
    assert_eq!(sorted(board.await_marks(4)[2..].to_vec()), ["2 GH-1 GH-2", "4 GH-4 GH-5"]);
}

#[test]
fn when_and_max_passes_apply_as_on_any_source() {
    let board = Board::working(MARK, "max_passes: 1, when: [{json_path: $.issue.title, not_in: [skip]}]");
    let (skipped, number) = (board.hub.add("skip", "todo", &[]), board.todo());
    let listener = board.listen();
    assert!(board.await_standing(skipped, "gated")["why"].as_str().unwrap().contains("`when` requires"));
    board.await_standing(number, "unchanged");
    board.hub.edit(number, "again");
    listener.await_output("max_passes: 1");
    assert_eq!(board.settled_marks(), ["2 todo"]);
    assert_eq!(board.events().len(), 2);
}

#[test]
fn a_signed_webhook_wakes_the_poll_and_a_burst_wakes_it_about_once() {
    let keys = "interval_seconds: 3600, wake: {route: /wake, secret_env: HOOK_SECRET}";
    let board = Board::new(&[sh("work", WORK, "")], keys, "");
    let listener = board.listen();
    wait_until("the first poll", || board.hub.calls(Action::List).len() == 1);
    board.todo();
    assert_eq!(listener.post("/wake", &[&signature("wrong", b"{}")], b"{}").status, 401);
    for _ in 0..50 {
        listener.post("/wake", &[&signature(SECRET, b"{}")], b"{}").is("woken");
    }
    board.await_marks(1);
    assert!(board.hub.calls(Action::List).len() < 10);
    assert_eq!(board.events().len(), 1);
}

#[test]
fn a_ticket_that_leaves_stops_its_run_and_a_terminal_one_loses_its_recorded_workspace() {
    let (stations, keys) = ([sh("work", WORK, "")], format!("{BRISK}, required_labels: [go]"));
    let rest =
        |root| format!("workspace: {{root: ../{root}}}\nhooks: {{before_remove: 'echo removing >> @out/removed'}}\n");
    let board = Board::new(&stations, &keys, &rest("old"));
    let (number, listener) = (board.hub.add("", "todo", &["go"]), board.listen());
    type Deed<'a> = &'a dyn Fn();
    let departures: [(Deed, Deed, &str); 2] = [
        (&|| board.hub.set_state(number, "backlog"), &|| board.hub.set_state(number, "todo"), "inactive"),
        (&|| board.hub.unlabel(number, "go"), &|| board.hub.label(number, "go"), "gated"),
    ];
    for (index, (leave, come_back, standing)) in departures.into_iter().enumerate() {
        let worker = board.worker(index + 1);
        leave();
        board.await_standing(number, standing);
        assert_eq!(board.await_outcome("GH-1")["reason"], "its ticket is no longer active");
        assert!(!is_alive(worker) && board.path("old/GH-1").exists());
        come_back();
    }
    let worker = board.worker(3);
    board.rewrite(&stations, &keys, &rest("new"));
    listener.await_output("was reloaded");
    board.hub.close(number);
    wait_until("the workspace to go", || !board.path("old/GH-1").exists());
    assert!(!is_alive(worker));
    assert_eq!(read(&board.path("out/removed")), "removing\n");
    board.await_standing(number, "finished");
}

#[test]
fn a_ticket_that_ends_later_or_unseen_loses_its_workspace_too() {
    let board = Board::new(&[sh("work", MARK, "")], BRISK, "workspace: {root: ../spaces}\n");
    let (reviewed, unseen, open) = (board.todo(), board.todo(), board.todo());
    let listener = board.listen();
    [reviewed, unseen, open].into_iter().for_each(|number| _ = board.await_standing(number, "unchanged"));
    board.hub.set_state(reviewed, "review");
    board.await_standing(reviewed, "inactive");
    assert!(board.path("spaces/GH-1").exists());
    board.hub.close(reviewed);
    wait_until("the workspace to go", || !board.path("spaces/GH-1").exists());

    drop(listener);
    board.hub.close(unseen);
    // A home that never knew these tickets has only the markers to go by.
    board.hub.set_state(open, "backlog");
    let _listener = board.serve("listen --flows flow.yaml --home ../other-home");
    wait_until("the sweep", || !board.path("spaces/GH-2").exists());
    board.hub.await_lists(2);
    assert!(board.path("spaces/GH-3").exists());
}

#[test]
fn three_reloads_and_a_killed_listener_make_one_dispatch() {
    let board = Board::working(WORK, "");
    let listener = board.listen();
    for reload in 1..=3 {
        board.rewrite(&[sh("work", WORK, "")], BRISK, &format!("flow_version: {reload}\n"));
        wait_until("a reload", || listener.output().matches("was reloaded").count() >= reload);
    }
    let number = board.todo();
    let worker = board.worker(1);
    drop(listener);
    let listener = board.listen();
    listener.await_output("adopted a running kernel");
    board.hub.await_lists(3);
    assert!(is_alive(worker));
    board.release("1");
    board.await_standing(number, "unchanged");
    assert_eq!((board.settled_marks().len(), board.events().len()), (1, 1));
}

#[test]
fn a_poll_of_five_thousand_tickets_fetches_only_those_that_it_dispatches() {
    let board = Board::working(WORK, "max_concurrent_agents: 2");
    (0..4_999).for_each(|_| _ = board.todo());
    board.hub.file(Issue { priority: Some(1), ..Issue::default() }, "todo");
    // The fake takes long over each row, so it answers with pages that it has ready.
    let row = |number: usize| {
        let labels = if number == 5_000 { &["todo", "P1"][..] } else { &["todo"] };
        let labels = Vec::from_iter(labels.iter().map(|name| serde_json::json!({"name": name})));
        serde_json::json!({"number": number, "title": "", "state": "open", "labels": labels})
    };
    board.hub.extend(move |call, desk| {
        let page = call.param("page").map_or(0, |page| page.parse::<usize>().unwrap() - 1);
        let rows = |_| (1..=5_000).map(|it| if (it - 1) / 100 == page { row(it) } else { Value::Null }).collect();
        call.is("GET /issues$").then_some(()).map(rows).map(|rows| crate::support::github::paged(call, desk, rows))
    });
    let _listener = board.listen();
    board.await_marks(2);
    board.await_standing(4_999, "queued");
    board.hub.await_lists(100);
    assert_eq!(sorted(board.started()), ["1", "5000"]);
    assert_eq!(board.hub.desk().calls.iter().filter(|call| call.path.contains("/issues/")).count(), 2);
    // A last page that is full has to be read again, in case another now follows it.
    let mut later = board.hub.calls(Action::List).into_iter().skip(50);
    assert!(later.all(|call| call.status == 304 || call.param("page") == Some("50")));
}

#[test]
fn more_blocked_tickets_than_one_poll_fetches_starve_no_other() {
    let board = Board::working(MARK, "");
    let (stuck, finishing) = (board.hub.add("", "backlog", &[]), board.hub.add("", "backlog", &[]));
    let block_on = |blocker| board.hub.file(Issue { blockers: vec![blocker], ..Issue::default() }, "todo");
    (0..70).for_each(|_| _ = block_on(stuck));
    let (blocked, free, _listener) = (block_on(finishing), board.todo(), board.listen());
    board.await_standing(free, "unchanged");
    board.await_standing(blocked, "blocked");
    board.hub.close(finishing);
    board.await_standing(blocked, "unchanged");
    assert_eq!(board.started(), ["74", "73"]);
}

#[test]
fn every_tracker_has_a_parent_run_again_once_its_new_subtasks_are_done() {
    for kind in ["github", "linear", "jira"] {
        let mut world = World::new();
        let tracker = trackers::start(kind, &mut world);
        let edges = "edges:
  - {from: __start__, to: work, on_enter: {tracker_status: in progress}}
  - {from: work, to: __end__, when: 'issue.subtask_progress.done == 1', on_enter: {tracker_status: done}}
  - {from: work, to: __end__}\n";
        let rest = ingress(&*tracker, &format!("{BRISK}, tracker_writes: conductor")) + edges;
        world.write_flow("flow.yaml", &[sh("work", "mark $CONDUIT_ISSUE_IDENTIFIER; await split", "")], &rest);
        let (parent, _listener) = (tracker.add("parent", "todo", &[]), world.listen());
        tracker.await_state(parent, "in progress");
        let child = tracker.file(Issue { parent: Some(parent), ..Issue::default() }, "backlog");
        world.release("split");
        wait_until("the parent to wait", || world.conduit("tickets").stdout.contains("0 of 1 are done"));
        tracker.close(child);
        tracker.await_state(parent, "done");
        assert_eq!(world.marks(), [tracker.identifier(parent), tracker.identifier(parent)], "{kind}");
    }
}
