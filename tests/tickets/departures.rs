//! What does and does not stop a pass, and what is kept of a ticket that has left.

use std::sync::mpsc;

use super::*;
use crate::support::trackers::Mishap;

#[test]
fn a_gate_stops_a_pass_that_has_moved_its_ticket() {
    for state in ["in progress", "review"] {
        let edges = format!(
            "edges: [{{from: __start__, to: work, on_enter: {{tracker_status: {state}}}}}, {{from: work, to: __end__}}]\n"
        );
        let keys = format!("{BRISK}, tracker_writes: conductor, required_labels: [go], assignee: me");
        let board = Board::new(&[sh("work", WORK, "")], &keys, &edges);
        let ours = Issue { labels: vec!["go".to_owned()], assignee: Some(SELF.to_owned()), ..Issue::default() };
        let [unlabelled, reassigned] = [(); 2].map(|()| board.hub.file(ours.clone(), "todo"));
        let _listener = board.listen();
        board.await_marks(2);
        [unlabelled, reassigned].into_iter().for_each(|number| board.hub.await_state(number, state));
        board.hub.unlabel(unlabelled, "go");
        board.hub.assign(reassigned, "ada");
        for name in ["GH-1", "GH-2"] {
            assert_eq!(board.await_outcome(name)["outcome"], "cancelled", "{name} in {state}");
        }
    }
}

#[test]
fn a_slow_fetch_that_read_the_passs_earlier_move_stops_nothing() {
    let note = "  - {id: note, worker: {builtin: comment, template: moved}}\n".to_owned();
    let stations = [sh("first", "mark first; await first", ""), note, sh("last", "mark last; await last", "")];
    let edges = "edges:
  - {from: __start__, to: first, on_enter: {tracker_status: review}}
  - {from: first, to: note, on_enter: {tracker_status: in progress}}
  - {from: note, to: last}
  - {from: last, to: __end__}\n";
    let board = Board::new(&stations, &format!("{BRISK}, tracker_writes: conductor"), edges);
    let (number, _listener) = (board.todo(), board.listen());
    board.await_marks(1);
    board.hub.await_state(number, "review");
    let (delay, until) = mpsc::channel();
    board.hub.desk().mishaps.push(("GET /issues/1$".to_owned(), Mishap::Delay(until)));
    wait_until("the poll to fetch it", || board.hub.desk().mishaps.is_empty());
    board.release("first");
    // It is sent once the move is on record.
    board.hub.await_comments(number, 1);
    drop(delay);
    board.hub.await_lists(2);
    board.release("last");
    board.await_standing(number, "unchanged");
    assert_eq!((board.settled_marks().len(), &board.status("GH-1")["passes"]), (2, &1.into()));
}

#[test]
fn an_effectful_station_is_let_finish_and_keeps_its_seat_meanwhile() {
    let effect = sh("effect", &format!("{WORK}; mark finished"), "effectful: true, next: after");
    let board = Board::new(&[effect, sh("after", "mark after", "")], &format!("{BRISK}, max_concurrent_agents: 1"), "");
    let (closed, waiting, listener) = (board.todo(), board.todo(), board.listen());
    let worker = board.worker(1);
    board.hub.close(closed);
    listener.await_output("stopping a run");
    board.hub.await_lists(3);
    assert!(is_alive(worker));
    board.await_standing(waiting, "queued");
    board.release("1");
    board.await_marks(3);
    assert_eq!(board.started(), ["1", "finished", "2"]);
    assert_eq!(board.status("GH-1")["outcome"], "cancelled");
    board.await_standing(closed, "finished");
    assert_eq!(listener.output().matches("stopping a run").count(), 1);
}

#[test]
fn a_ticket_that_was_gone_for_a_while_comes_back_as_it_stood_and_a_reopened_one_runs_again() {
    let board = Board::working(&format!("{MARK}; [ $CONDUIT_ISSUE_ID = 1 ]"), "max_attempts: 1");
    let (tickets, _listener) = ([(board.todo(), "unchanged"), (board.todo(), "given_up")], board.listen());
    board.hub.await_comments(2, 1);
    for (number, standing) in tickets {
        board.await_standing(number, standing);
        board.hub.desk().change(number).is_deleted = true;
        board.await_standing(number, "gone");
        board.hub.desk().change(number).is_deleted = false;
        board.await_standing(number, standing);
    }
    assert_eq!(board.settled_marks().len(), 2);
    board.hub.close(1);
    board.await_standing(1, "finished");
    board.hub.set_state(1, "todo");
    assert_eq!(board.await_marks(3)[2], "1 todo");
}

#[test]
fn the_sweep_goes_past_a_ticket_that_cannot_be_fetched() {
    let board = Board::new(&[sh("work", MARK, "")], BRISK, "workspace: {root: ../w}\n");
    let (_, listener) = (board.todo(), board.listen());
    board.await_standing(1, "unchanged");
    drop(listener);
    let mut owner: Value = serde_json::from_str(&read(&board.path("w/GH-1/.conductor-owner"))).unwrap();
    let [unreadable, ended] = [(); 2].map(|()| {
        let number = board.hub.add("t", "done", &[]);
        let dir = board.path(&format!("w/GH-{number}"));
        (owner["run"], owner["ticket"]) = ("gone".into(), number.to_string().into());
        std::fs::create_dir(&dir).unwrap();
        std::fs::write(dir.join(".conductor-owner"), owner.to_string()).unwrap();
        dir
    });
    board.hub.extend(|call, _| call.is("GET /issues/2$").then(|| trackers::Reply::saying(500, "Server Error")));
    let _listener = board.listen();
    wait_until("the sweep", || !ended.exists());
    assert!(unreadable.exists());
}
