//! A ticket's run, as the poll sees it: what has come of it, and how to stop it or give it up.

use conduit_flow::{Ticket, Tracker, fold};
use conduit_store::{
    Millis, Outcome, Request, Run, RunId, SendState, SpawnState, StoreError, TicketRow, Track, Tx, Walk, millis,
};

use super::{Standing, backoff};
use crate::admit::drop_waiting;
use crate::ticketing::{Move, Pen, has_unsent_move, moves_of, states_after, was_on_its_way};

type Result<T> = std::result::Result<T, StoreError>;

/// Of a failure's reason, which is repeated on the ticket.
const REMARK_BYTES_MAX: usize = 300;

pub fn run_id(row: &TicketRow) -> RunId {
    RunId::of_subject(&row.flow, std::slice::from_ref(&row.id))
}

fn activity(run: &Run) -> Option<Standing> {
    match run.outcome {
        _ if run.due_at.is_some() || run.lease_until.is_some() => Some(Standing::Running),
        _ if !run.pass_open => None,
        Some(Outcome::Halted) => Some(Standing::Halted),
        _ => Some(Standing::Held),
    }
}

/// What the ticket's run is doing that keeps it from being dispatched.
pub fn business(tx: &Tx, row: &TicketRow) -> Result<Option<Standing>> {
    let Some(run) = tx.run_find(&run_id(row))? else { return Ok(None) };
    Ok(activity(&run).or(has_unsent_move(tx, run.seq)?.then_some(Standing::Sending)))
}

/// Like [`business`], and if a dispatch has come to its end, brings the row's track up to date.
pub fn review(tx: &Tx, tracker: &Tracker, row: &mut TicketRow, now: Millis) -> Result<Option<Standing>> {
    let Some(run) = row.run.as_ref().map(|id| tx.run_find(id)).transpose()?.flatten() else { return Ok(None) };
    let (busy, track) = (activity(&run), &mut row.track);
    track.halted_at = track.halted_at.or(Some(now)).filter(|_| busy == Some(Standing::Halted));
    // The scrapping that ends a halt would hide its cause.
    if busy.is_some() && track.judged.is_none() && run.request != Some(Request::Scrap) {
        track.remark = if busy == Some(Standing::Halted) { remark(&run) } else { String::new() };
    }
    let ending = Some(format!("{} {}", run.passes, run.outcome.map(|it| it.to_string()).unwrap_or_default()));
    let is_settled = track.judged == ending && !track.awaits_move;
    let Some(event) = track.event.as_ref().filter(|_| busy.is_none() && !is_settled) else { return Ok(busy) };
    if has_unsent_move(tx, run.seq)? {
        return Ok(Some(Standing::Sending));
    }
    if track.judged != ending {
        match tx.event_find(&row.flow, event)?.filter(|_| track.judged.is_none()) {
            None if track.judged.is_none() => return Ok(None),
            Some(event) if event.spawn_state == SpawnState::Failed => fail(tracker, track, &run, now),
            Some(event) if event.spawn_state != SpawnState::Spawned => {
                (track.failures, track.remark) = (0, event.error.unwrap_or_default());
            }
            _ => judge(tx, tracker, track, &run, now)?,
        }
        track.judged = ending;
    } else if let Some((change, _)) = moves_of(tx, run.seq, run.passes)?.pop().filter(|(_, it)| it.posted.is_some()) {
        track.rests_in = vec![change.to];
    }
    track.awaits_move = false;
    Ok(None)
}

fn remark(run: &Run) -> String {
    let reason = run.reason.as_deref().and_then(|reason| reason.lines().next()).unwrap_or_default();
    reason[..reason.floor_char_boundary(REMARK_BYTES_MAX)].to_owned()
}

fn fail(tracker: &Tracker, track: &mut Track, run: &Run, now: Millis) {
    if track.remark.is_empty() || track.judged.is_some() {
        track.remark = remark(run);
    }
    track.failures += 1;
    track.retry_at = now + backoff(tracker, track.failures);
}

fn judge(tx: &Tx, tracker: &Tracker, track: &mut Track, run: &Run, now: Millis) -> Result<()> {
    match run.outcome {
        Some(Outcome::Complete) => (track.failures, track.remark, track.is_given_up) = Default::default(),
        Some(Outcome::Cancelled) if track.is_given_up => {}
        Some(Outcome::Cancelled) => (track.failures, track.remark) = (0, "its last pass was cancelled".to_owned()),
        _ => fail(tracker, track, run, now),
    }
    let walk = tx.cards_of(run.latest_pass())?.into_iter().next().and_then(|card| card.walk);
    let Some(Walk { ticket: Some(ticket), routed_on, .. }) = walk.map(|walk| *walk) else { return Ok(()) };
    track.has_new_subtasks = ticket.subtask_progress.total > track.subtasks;
    let moves = moves_of(tx, run.seq, run.passes)?;
    let before_last_edge = routed_on.filter(|state| fold(state) != fold(&ticket.state));
    track.rests_in = match (before_last_edge.filter(|_| run.outcome == Some(Outcome::Complete)), moves.split_last()) {
        // The pass has done nothing about the state that it left the ticket in, and any other takes a person's move.
        (Some(_), Some(((_, last), _))) if last.posted.is_some() => Vec::new(),
        (Some(state), Some((_, earlier))) => states_after(earlier, &state),
        _ => states_after(&moves, &ticket.state),
    };
    // Outside the active states, a move that the pass only saw is somebody's word against giving the ticket up.
    let is_own = |state: &str| moves.iter().any(|(change, _)| fold(&change.to) == fold(state));
    track.rests_in.retain(|state| track.is_given_up || tracker.is_active(state) || is_own(state));
    Ok(())
}

/// Ends a pass that has halted and that nobody has resumed in time. Returns whether it is being ended.
pub fn scrap_if_abandoned(tx: &Tx, tracker: &Tracker, row: &TicketRow, now: Millis) -> Result<bool> {
    let is_overdue = abandoned_at(tracker, &row.track).is_some_and(|at| at <= now);
    let run = tx.run_find(&run_id(row))?.filter(|run| is_overdue && activity(run) == Some(Standing::Halted));
    let Some(mut run) = run else { return Ok(false) };
    run.ask(Request::Scrap);
    run.mark_due(now);
    tx.run_save(&run).map(|()| true)
}

pub fn abandoned_at(tracker: &Tracker, track: &Track) -> Option<Millis> {
    Some(track.halted_at? + millis(tracker.backoff_max))
}

/// Whether the open pass has itself put the ticket in this state, and had made no other move by `asked_at`.
pub fn is_own_move(tx: &Tx, run: &Run, ticket: &Ticket, asked_at: Millis) -> Result<bool> {
    let moves = if run.pass_open { moves_of(tx, run.seq, run.passes)? } else { Vec::new() };
    let made = moves.iter().rposition(|(_, it)| it.posted.is_some() && !was_on_its_way(it, asked_at)).unwrap_or(0);
    let mut current = moves[made..].iter().filter(|(_, message)| message.state != SendState::Failed);
    Ok(current.any(|(change, _)| fold(&change.to) == fold(&ticket.state)))
}

/// Stops the run's pass, and drops one that has yet to start. The caller saves the run.
pub fn recall(tx: &Tx, run: &mut Run, now: Millis) -> Result<()> {
    drop_waiting(tx, run, "its ticket is no longer active", now)?;
    if run.pass_open {
        run.ask(Request::Recall);
        run.mark_due(now);
    }
    Ok(())
}

/// Says so on the ticket, and moves it to the flow's `failure_status`. The caller saves the row.
pub fn give_up(tx: &Tx, tracker: &Tracker, row: &mut TicketRow, why: &str, now: Millis) -> Result<()> {
    let (id, track) = (run_id(row), &mut row.track);
    (track.is_given_up, track.remark, track.rests_in) = (true, why.to_owned(), vec![row.state.clone()]);
    let Some((run, event)) = tx.run_find(&id)?.zip(track.event.as_ref()) else { return Ok(()) };
    let pen = Pen::new(tx, &run, tracker, &row.id, now);
    if let Some(to) = tracker.failure_state.clone().filter(|to| fold(to) != fold(&row.state)) {
        track.awaits_move = pen.shift(&Move { from: row.state.clone(), to })?;
    }
    let text = format!(
        "Conduit has given up on this ticket: {why}.\n\nMove it to have it tried again. For the output, run: conduit logs {id}"
    );
    pen.comment(&format!("given_up/{event}"), &text).map(drop)
}
