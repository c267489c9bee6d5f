//! Moves and comments, through the outbox.

use std::sync::{Arc, Mutex};

use rustix::process::{Signal, kill_process};

use super::*;
use crate::support::github::pulls::FakeForge;
use crate::support::listener::Listener;
use crate::support::trackers::{Mishap, Reply};

const WRITING: &str = "interval_seconds: 0.1, tracker_writes: conductor";

/// Moves its ticket to `first`, works, comments, and moves it to `last`.
fn walk(script: &str, first: &str, last: &str) -> (Vec<String>, String) {
    let note = "  - {id: note, worker: {builtin: record_validation, passed_key: ok}}\n".to_owned();
    let rest = format!(
        "state: {{ok: {{type: boolean, writers: [work], initial: true}}}}
edges:
  - {{from: __start__, to: work, on_enter: {{tracker_status: {first}}}}}
  - {{from: work, to: note}}
  - {{from: note, to: __end__, on_enter: {{tracker_status: {last}}}}}\n"
    );
    (vec![sh("work", script, "writes: [ok], result: {from: exit_code, key: ok}"), note], rest)
}

fn walking(script: &str, first: &str, last: &str) -> Board {
    let (stations, rest) = walk(script, first, last);
    Board::new(&stations, WRITING, &rest)
}

impl Board {
    /// Those that the tracker has made.
    fn writes(&self) -> Vec<String> {
        let desk = self.hub.desk();
        let made = desk.calls.iter().filter(|call| call.method == "POST" && (200..300).contains(&call.status));
        made.map(|call| call.body["labels"][0].as_str().unwrap_or("comment").to_owned()).collect()
    }
}

#[test]
fn a_run_moves_its_ticket_and_comments_in_order_and_none_of_that_is_a_change() {
    let board = walking(MARK, "in progress", "in progress");
    let (number, _listener) = (board.todo(), board.listen());
    board.await_standing(number, "unchanged");
    board.hub.await_comments(number, 1);
    assert_eq!(board.settled_marks(), ["1 in progress"]);
    assert_eq!(board.writes(), ["in progress", "comment"]);
}

#[test]
fn a_move_out_of_the_active_states_does_not_stop_the_run_that_made_it() {
    let board = walking(WORK, "review", "done");
    let (number, _listener) = (board.todo(), board.listen());
    board.hub.await_state(number, "review");
    board.hub.await_lists(3);
    board.release("1");
    board.await_standing(number, "finished");
    board.hub.await_state(number, "done");
    assert_eq!(board.status("GH-1")["outcome"], "complete");
    assert_eq!(board.writes(), ["review", "comment", "done"]);
}

#[test]
fn a_last_edge_into_an_active_state_dispatches_again_but_only_once_it_is_made() {
    let edges = r#"edges:
  - {from: work, to: __end__, when: "issue.state == 'todo'", on_enter: {tracker_status: merging}}
  - {from: work, to: __end__}
"#;
    let board = Board::new(&[sh("work", MARK, "")], WRITING, edges);
    let is_down = Arc::new(Mutex::new(true));
    let seen = Arc::clone(&is_down);
    board.hub.extend(move |call, _| (call.method == "POST" && *seen.lock().unwrap()).then(|| Reply::saying(503, "")));
    let (number, _listener) = (board.todo(), board.listen());
    board.await_standing(number, "sending");
    board.hub.edit(number, "this alone would dispatch it");
    assert_eq!(board.settled_marks(), ["1 todo"]);
    *is_down.lock().unwrap() = false;
    board.await_standing(number, "unchanged");
    assert_eq!(board.settled_marks(), ["1 todo", "1 merging"]);
}

#[test]
fn a_refused_move_keeps_the_run_alive_and_is_explained_once() {
    let board = walking(MARK, "in progress", "review");
    board.hub.bar("in progress");
    let (number, listener) = (board.todo(), board.listen());
    board.hub.await_state(number, "review");
    board.await_standing(number, "inactive");
    board.hub.set_state(number, "todo");
    board.await_marks(2);
    board.hub.await_state(number, "review");
    let comments = board.hub.await_comments(number, 3);
    let refusals = comments.iter().filter(|text| text.contains(r#"could not move this ticket to "in progress""#));
    assert_eq!(refusals.count(), 1, "{comments:?}");
    listener.await_output("tracker_write_refused");
    board.conduit("journal GH-1").says("tracker_write_refused");
    assert_eq!(board.status("GH-1")["outcome"], "complete");
}

#[test]
fn a_refused_last_move_dispatches_nothing_until_a_person_makes_it() {
    let board = walking(MARK, "in progress", "merging");
    board.hub.bar("merging");
    let (number, _listener) = (board.todo(), board.listen());
    board.await_standing(number, "unchanged");
    assert_eq!(board.settled_marks().len(), 1);
    board.hub.set_state(number, "merging");
    board.await_marks(2);
}

#[test]
fn a_ticket_that_was_closed_during_an_outage_is_not_reopened() {
    let board = walking(WORK, "in progress", "review");
    let (number, listener) = (board.todo(), board.listen());
    board.hub.await_state(number, "in progress");
    board.hub.set_down(true);
    board.release("1");
    board.await_outcome("GH-1");
    board.hub.close(number);
    board.hub.set_down(false);
    listener.await_output("has been moved to done meanwhile");
    assert_eq!(board.hub.state(number), "done");
    assert_eq!(board.writes(), ["in progress", "comment"]);
}

#[test]
fn a_ticket_that_was_closed_between_two_polls_is_not_reopened() {
    let (stations, rest) = walk(WORK, "in progress", "review");
    let board = Board::new(&stations, "interval_seconds: 3600, tracker_writes: conductor", &rest);
    let (number, _listener) = (board.todo(), board.listen());
    board.hub.await_state(number, "in progress");
    board.hub.close(number);
    board.release("1");
    board.await_standing(number, "finished");
    let journal = board.conduit("journal GH-1").says("somebody has put the ticket in done").stdout.clone();
    assert_eq!(journal.matches("ticket_moved").count(), 1, "{journal}");
    board.hub.await_comments(number, 1);
    assert_eq!((board.hub.state(number).as_str(), board.writes().len()), ("done", 2));
}

#[test]
fn one_terminal_state_becomes_another_only_after_the_passs_merge() {
    let (stations, rest) = walk(WORK, "in progress", "done");
    let keys = "interval_seconds: 3600, tracker_writes: conductor";
    let board = Board::new(&stations, keys, &rest);
    let (number, listener) = (board.todo(), board.listen());
    board.hub.await_state(number, "in progress");
    board.hub.set_state(number, "closed");
    board.release("1");
    board.await_standing(number, "finished");
    board.conduit("journal GH-1").says("somebody has put the ticket in closed");
    assert_eq!(board.hub.state(number), "closed");
    drop(listener);

    let number = board.todo();
    board.hub.extend(move |call, desk| {
        if call.is("PUT /merge$") {
            desk.change(number).state = "closed".to_owned();
        }
        None
    });
    let forge = FakeForge::beside(&board, board.hub.clone());
    let builtin = |name: &str| format!("  - {{id: {name}, worker: {{builtin: {name}}}}}\n");
    let work = sh("work", "echo a > a; git add a; git commit -qm a", "");
    let edges = "edges:
  - {from: checkout, to: work}
  - {from: work, to: publish_handoff}
  - {from: publish_handoff, to: merge_pr}
  - {from: merge_pr, to: __end__, on_enter: {tracker_status: done}}\n";
    let stations = [builtin("checkout"), work, builtin("publish_handoff"), builtin("merge_pr")];
    board.rewrite(&stations, keys, &(forge.block("") + edges));
    let _listener = board.listen();
    board.hub.await_state(number, "done");
    board.conduit("journal GH-2").says("from closed to done");
}

#[test]
fn a_write_whose_answer_is_lost_is_made_once_and_a_rate_limit_is_obeyed() {
    for loses_answer in [true, false] {
        let board = walking(MARK, "in progress", "review");
        for action in [Action::Move, Action::Comment] {
            board.hub.throttle(action, 1);
            board.hub.upset(action, if loses_answer { Mishap::LoseAnswer } else { Mishap::LoseRequest });
        }
        let (number, _listener) = (board.todo(), board.listen());
        board.hub.await_state(number, "review");
        assert_eq!(board.hub.comments(number).len(), 1);
        let posts = board.hub.calls(Action::Comment);
        assert_eq!(posts.len(), if loses_answer { 2 } else { 3 });
        assert!((posts[1].at - posts[0].at).as_secs() >= 1);
    }
}

/// Kills the listener and its kernels at the first call that fits `pattern`, which the tracker then makes or does not.
fn survives_a_kill_at(pattern: &'static str, is_made: bool) {
    let board = walking("true", "in progress", "review");
    let doomed = Arc::new(Mutex::new(Some(board.listen())));
    let victim: Arc<Mutex<Option<Listener>>> = Arc::clone(&doomed);
    board.hub.extend(move |call, _| {
        let mut victim = victim.lock().unwrap();
        let listener = victim.take_if(|_| call.is(pattern))?;
        let kernels = listener.kernels();
        drop(listener);
        kernels.into_iter().for_each(|kernel| _ = kill_process(kernel, Signal::KILL));
        (!is_made).then(|| Reply::saying(503, ""))
    });
    let number = board.todo();
    wait_until(pattern, || doomed.lock().unwrap().is_none());
    let _listener = board.listen();
    board.await_standing(number, "inactive");
    board.hub.await_state(number, "review");
    assert_eq!(board.writes(), ["in progress", "comment", "review"], "{pattern}, made: {is_made}");
    assert_eq!(board.status("GH-1")["passes"], 1, "{pattern}, made: {is_made}");
}

#[test]
fn a_kill_before_or_after_any_write_repeats_and_loses_none() {
    std::thread::scope(|scope| {
        for pattern in ["POST /labels$ progress", "DELETE /todo$", "POST /comments$", "POST /labels$ review"] {
            for is_made in [true, false] {
                scope.spawn(move || survives_a_kill_at(pattern, is_made));
            }
        }
    });
}

#[test]
fn by_default_the_ticket_is_the_agents_to_move() {
    let edges = "edges: [{from: work, to: __end__, on_enter: {tracker_status: review}}]\n";
    let board = Board::new(&[sh("work", MARK, "")], BRISK, edges);
    let (number, _listener) = (board.todo(), board.listen());
    board.await_standing(number, "unchanged");
    board.conduit("journal GH-1").says("ticket_not_moved");
    assert_eq!((board.hub.state(number).as_str(), board.writes().len()), ("todo", 0));
}

#[test]
fn a_run_by_hand_sends_its_own_writes() {
    let board = walking(MARK, "in progress", "review");
    let number = board.todo();
    board.write("ticket.json", r#"{"issue": {"id": "1", "identifier": "GH-1", "state": "todo"}}"#);
    board.conduit("run flow.yaml --input ticket.json").exits(0);
    assert_eq!(board.hub.state(number), "review");
    assert_eq!(board.writes(), ["in progress", "comment", "review"]);
}

#[test]
fn dev_dispatches_the_sample_and_never_calls_the_tracker() {
    let board = walking(MARK, "in progress", "review");
    board.todo();
    board.write("sample.json", r#"{"title": "no ticket"}"#);
    board.conduit("dev . --sample --port 0").exits(2).says("is not a ticket");
    board.write(
        "sample.json",
        "\u{feff}{\"issue\": {\"id\": \"1\", \"identifier\": \"GH-1\", \"state\": \"todo\"}}\r\n",
    );
    let listener = board.serve("dev . --sample");
    listener.await_output("move to review");
    assert_eq!(board.marks(), ["1 in progress"]);
    assert_eq!(board.hub.desk().calls.len(), 0);
}
