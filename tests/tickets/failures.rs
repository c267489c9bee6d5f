//! Tickets whose passes fail, halt or never end, and a tracker that does.

use super::*;
use crate::support::listener::exchange;

const TWO_TRIES: &str = "max_attempts: 2, max_retry_backoff_seconds: 0.2";

#[test]
fn a_failing_ticket_is_given_up_once_and_stays_so_until_it_is_moved() {
    let stations = [sh("first", "mark first", ""), sh("work", "mark work; [ -e @out/mended ]", "")];
    let edges = "edges: [{from: first, to: work}, {from: work, to: __end__}]\n";
    let board = Board::new(&stations, &format!("{BRISK}, {TWO_TRIES}, failure_status: needs human"), edges);
    let (number, listener) = (board.todo(), board.listen());
    let comments = board.hub.await_comments(number, 1);
    assert!(comments[0].contains("2 attempts have failed") && comments[0].contains("conduit logs"), "{comments:?}");
    assert_eq!(board.hub.state(number), "needs human");
    board.await_standing(number, "given_up");
    drop(listener);
    let _listener = board.listen();
    assert_eq!(board.settled_marks(), ["first", "work", "work"]);

    board.hub.set_state(number, "todo");
    assert_eq!(board.hub.await_comments(number, 2).len(), 2);
    board.hub.await_state(number, "needs human");
    board.release("mended");
    board.hub.set_state(number, "todo");
    assert_eq!(board.await_standing(number, "unchanged")["failures"], 0);
    assert_eq!(board.status("GH-1")["passes"], 5);
}

#[test]
fn a_ticket_that_cannot_be_moved_away_stays_given_up_through_edits_and_restarts() {
    for keys in ["", "failure_status: needs human"] {
        let board = Board::working(&format!("{MARK}; exit 1"), &format!("{TWO_TRIES}, {keys}"));
        board.hub.bar("needs human");
        let (number, listener) = (board.todo(), board.listen());
        let comments = board.hub.await_comments(number, if keys.is_empty() { 1 } else { 2 });
        board.await_standing(number, "given_up");
        drop(listener);
        board.hub.edit(number, "an edit");
        let _listener = board.listen();
        assert_eq!(board.settled_marks().len(), 2);
        assert_eq!(board.hub.comments(number), comments);
        board.hub.set_state(number, "merging");
        assert_eq!(board.await_marks(3)[2], "1 merging");
    }
}

#[test]
fn the_wait_after_a_failure_outlasts_a_restart_and_a_move_ends_it() {
    let board = Board::new(
        &[sh("work", r#"mark $(grep -o '"attempt":.' in.json | sort -u); exit 1"#, "inputs: [in.json]")],
        BRISK,
        "",
    );
    let (number, listener) = (board.todo(), board.listen());
    let waiting = board.await_standing(number, "backing_off");
    drop(listener);
    let _listener = board.listen();
    board.hub.await_lists(2);
    assert_eq!(board.await_standing(number, "backing_off"), waiting);
    assert_eq!(board.await_marks(2), [r#""attempt":1"#, r#""attempt":2"#]);
    wait_until("the second failure", || board.await_standing(number, "backing_off")["failures"] == 2);
    board.hub.set_state(number, "merging");
    assert_eq!(board.await_marks(3)[2], r#""attempt":1"#);
}

#[test]
fn an_escalation_counts_even_where_its_edge_moves_the_ticket_away() {
    let edges = "edges: [{from: work, to: __end__, on_error: true, on_enter: {tracker_status: review}}, \
                 {from: work, to: __end__}]\n";
    let keys = format!("{BRISK}, tracker_writes: conductor, max_attempts: 1, failure_status: needs human");
    let board = Board::new(&[sh("work", "exit 1", "")], &keys, edges);
    let (number, _listener) = (board.todo(), board.listen());
    board.hub.await_comments(number, 1);
    assert_eq!(board.hub.state(number), "needs human");
    assert_eq!(board.status("GH-1")["outcome"], "escalated");
}

#[test]
fn a_halt_that_nobody_resumes_is_a_failure() {
    let stations = [sh("slow", "mark slow; sleep 0.2", "next: never"), sh("never", "mark never", "")];
    let board = Board::working("true", "");
    let late = "budgets: {run: {wall_clock_minutes: 0.001}, per_card";
    let rest = ingress(&board.hub, &format!("{BRISK}, {TWO_TRIES}")).replace("budgets: {per_card", late);
    board.write_flow("flow.yaml", &stations, &rest);
    let (number, listener) = (board.todo(), board.listen());
    let why = board.await_standing(number, "given_up")["why"].to_string();
    assert!(why.contains("wall_clock_minutes"), "{why}");
    listener.await_output("flow GH-1: pass 1 has halted");
    assert!(!board.marks().contains(&"never".to_owned()));
    assert_eq!(board.status("GH-1")["passes"], 2);
}

#[test]
fn passes_that_bounce_a_ticket_are_bounded() {
    let edges = r#"edges:
  - {from: work, to: __end__, when: "issue.state == 'todo'", on_enter: {tracker_status: merging}}
  - {from: work, to: __end__, on_enter: {tracker_status: todo}}
"#;
    let board = Board::new(&[sh("work", MARK, "")], &format!("{BRISK}, tracker_writes: conductor"), edges);
    let (number, _listener) = (board.todo(), board.listen());
    assert!(board.hub.await_comments(number, 1)[0].contains("10 passes in a row"));
    assert_eq!(board.settled_marks(), ["1 todo", "1 merging"].repeat(5));
}

#[test]
fn a_cancelled_pass_is_not_dispatched_again() {
    let board = Board::working(WORK, "");
    let (number, _listener) = (board.todo(), board.listen());
    board.await_marks(1);
    board.conduit("cancel --run GH-1").exits(0);
    assert_eq!(board.await_standing(number, "unchanged")["why"], "its last pass was cancelled");
    assert_eq!(board.settled_marks().len(), 1);
}

#[test]
fn an_outage_stops_no_work_and_shows_in_readyz() {
    let board = Board::working(WORK, "");
    let (number, listener) = (board.todo(), board.listen());
    let is_ready =
        || exchange(&listener.address, &["GET /readyz HTTP/1.1"], b"").unwrap().body["checks"]["pollers"] == true;
    let worker = board.worker(1);
    board.hub.set_down(true);
    wait_until("the outage to show", || !is_ready());
    board.hub.await_lists(3);
    board.conduit("tickets").exits(0).says("cannot poll its tracker").says("running");
    assert!(is_alive(worker));
    board.release("1");
    assert_eq!(board.await_outcome("GH-1")["outcome"], "complete");
    board.hub.set_down(false);
    wait_until("the outage to end", is_ready);
    board.await_standing(number, "unchanged");
    assert_eq!(board.settled_marks().len(), 1);
}

#[test]
fn a_poll_waits_out_a_rate_limit_and_one_unreadable_ticket_holds_up_no_other() {
    let board = Board::working(MARK, "");
    let (unreadable, _) = (board.todo(), board.todo());
    board.hub.extend(|call, _| call.is("GET /issues/1$").then(|| trackers::Reply::saying(500, "Server Error")));
    board.hub.throttle(Action::List, 2);
    let _listener = board.listen();
    assert_eq!(board.await_marks(1), ["2 todo"]);
    board.await_standing(unreadable, "unreadable");
    let lists = board.hub.calls(Action::List);
    assert!((lists[1].at - lists[0].at).as_secs() >= 2);
}

#[test]
fn many_unreadable_tickets_hold_up_no_other_whether_they_are_listed_or_have_left() {
    let board = Board::working(MARK, "");
    let (left, listener) = ([(); 3].map(|()| board.todo()), board.listen());
    left.into_iter().for_each(|number| _ = board.await_standing(number, "unchanged"));
    drop(listener);
    left.into_iter().for_each(|number| board.hub.set_state(number, "backlog"));
    let [first, .., readable] = [(); 5].map(|()| board.todo());
    board.hub.extend(move |call, _| {
        let is_broken = (1..readable).any(|number| call.is(&format!("GET /issues/{number}$")));
        is_broken.then(|| trackers::Reply::saying(500, "Server Error"))
    });
    let _listener = board.listen();
    assert_eq!(board.await_marks(4)[3], "8 todo");
    board.await_standing(first, "unreadable");
}

#[test]
fn giving_up_leaves_a_ticket_that_a_person_has_taken_out_since_the_last_poll() {
    let keys = "interval_seconds: 3600, max_attempts: 1, failure_status: needs human, required_labels: [go]";
    let board = Board::new(&[sh("work", &format!("{WORK}; exit 1"), "")], keys, "edges: [{from: work, to: __end__}]\n");
    let ([moved, unlabelled], _listener) = ([(); 2].map(|()| board.hub.add("", "todo", &["go"])), board.listen());
    board.await_marks(2);
    board.hub.set_state(moved, "backlog");
    board.hub.unlabel(unlabelled, "go");
    ["1", "2"].into_iter().for_each(|id| board.release(id));
    board.await_outcomes();
    board.await_standing(moved, "inactive");
    board.await_standing(unlabelled, "gated");
    assert_eq!([moved, unlabelled].map(|number| board.hub.state(number)), ["backlog", "todo"]);
    assert!(board.hub.calls(Action::Comment).is_empty());
}

#[test]
fn a_spent_process_budget_stops_dispatch_until_a_restart() {
    let mut world = programs::played(&[], "", "mark $CONDUIT_ISSUE_ID; answer done");
    let board = Board { hub: GitHub::start(&mut world), world };
    let agent = "  - {id: build, worker: {harness: p, prompt: work}}\n".to_owned();
    let rest = "agents: {p: {provider: claude, writable: ['@out']}}\ncost_budget: {per_process_usd: 0.001}\n";
    board.rewrite(&[agent], &format!("{BRISK}, max_concurrent_agents: 1"), rest);
    let (first, second, listener) = (board.todo(), board.todo(), board.listen());
    board.await_standing(first, "unchanged");
    assert!(board.await_standing(second, "queued")["why"].as_str().unwrap().contains("per_process_usd"));
    assert_eq!(board.settled_marks().len(), 1);
    drop(listener);
    let _listener = board.listen();
    board.await_standing(second, "unchanged");
}
