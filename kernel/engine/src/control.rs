//! Asking things of a run from outside its driver. Each operation is one transaction; the caller then wakes whoever
//! has to act on it.

use std::time::Duration;

use conduit_flow::{Flow, Purpose};
use conduit_store::{
    EventRow, Message, Millis, NewEvent, Outcome, PassKey, Request, Run, RunId, SendState, SpawnState, Stage, State,
    Tx, millis,
};

use crate::admit::{Admission, Arrival, Subject, admit, drop_waiting};
use crate::announce::Announcer;
use crate::board::{Board, ROOT};
use crate::error::{EngineError, Refusal, Result};
use crate::releasing::releasable;

pub fn find_run(tx: &Tx, id: &RunId) -> Result<Run> {
    tx.run_find(id)?.ok_or_else(|| EngineError::UnknownRun(id.clone()))
}

/// The flow that the run's latest pass is bound to.
pub fn pinned_flow(tx: &Tx, run: &Run) -> Result<Flow> {
    if run.passes == 0 {
        return Err(Refusal::NotStarted(run.id.clone()).into());
    }
    check_unpruned(tx, run, Stage::Forgotten)?;
    Ok(conduit_flow::restore(tx.source_get(&tx.pass_get(run.latest_pass())?.source)?)?)
}

/// Refuses if retention has taken the run's latest pass as far as `stage`.
pub(crate) fn check_unpruned(tx: &Tx, run: &Run, stage: Stage) -> Result<()> {
    let is_pruned = run.passes > 0 && tx.pass_stage(run.latest_pass())? >= stage;
    if is_pruned { Err(Refusal::Pruned(run.id.clone()).into()) } else { Ok(()) }
}

pub enum Cancelled {
    /// A driver has to end the pass.
    Requested,
    /// No pass was under way, and this many events were waiting for one.
    Dropped(usize),
}

/// Events that wait behind an open pass are left for the next one.
pub fn cancel(tx: &Tx, id: &RunId, now: Millis) -> Result<Cancelled> {
    let mut run = find_run(tx, id)?;
    let cancelled = if run.pass_open {
        run.ask(Request::Cancel);
        run.mark_due(now);
        Cancelled::Requested
    } else {
        Cancelled::Dropped(drop_waiting(tx, &mut run, "cancelled on request", now)?)
    };
    tx.run_save(&run)?;
    Ok(cancelled)
}

#[derive(Clone, Copy, Default)]
pub struct Retry {
    /// Refuse unless this is still the latest pass.
    pub pass: Option<u32>,
    /// Count each held effect as having happened, instead of running it again.
    pub assume_done: bool,
}

/// Asks for the latest pass's held and scrapped cards to be released, and returns how many there are.
pub fn retry(
    tx: &Tx,
    id: &RunId,
    Retry { pass, assume_done }: Retry,
    rebind: Option<&Flow>,
    now: Millis,
) -> Result<usize> {
    let mut run = find_run(tx, id)?;
    check_unpruned(tx, &run, Stage::Cleared)?;
    if let Some(flow) = rebind {
        if run.lease_until.is_some() {
            return Err(EngineError::RunBusy(run.id));
        }
        tx.pass_rebind(run.latest_pass(), &tx.source_put(&flow.source)?)?;
    }
    let (flow, board) = (pinned_flow(tx, &run)?, Board::load(tx, &run)?);
    let cards = releasable(&flow, &board).len();
    // With nothing to release in the latest pass, the caller can only mean an earlier one.
    let implied = || tx.pass_before(run.latest_pass(), false).map(|pass| pass.map(|PassKey { number, .. }| number));
    let meant = if pass.is_none() && cards == 0 { implied()? } else { pass };
    match meant {
        Some(number) if number < run.passes => return Err(Refusal::LaterPass(number, run.passes).into()),
        Some(number) if number > run.passes => return Err(Refusal::NoSuchPass(run.id, number).into()),
        _ => {}
    }
    if run.request.is_some_and(Request::stops) {
        return Err(Refusal::Stopping(run.id).into());
    }
    tx.messages_requeue(run.latest_pass(), assume_done, now)?;
    for ask in tx.asks_open(run.seq)?.iter().filter(|_| assume_done) {
        crate::asks::start_clock(tx, &ask.token, now)?;
    }
    if cards > 0 {
        run.ask(if assume_done { Request::AssumeDone } else { Request::Retry });
        run.mark_due(now);
        (run.failures, run.driven_ms) = (0, 0);
        // From here on, new events wait for the pass instead of following it.
        run.pass_open |= board.card(ROOT).state == State::Scrapped;
        tx.run_save(&run)?;
    }
    Ok(cards)
}

/// Queues a stored event again, and returns the run that will cover it. With `again`, one that a pass has already
/// covered comes back as a new event.
pub fn replay(tx: &Tx, event: &EventRow, again: bool, now: Millis) -> Result<Run> {
    let mut run = tx.run_get(event.run)?;
    match event.spawn_state {
        SpawnState::Applied => Err(Refusal::NothingToReplay(event.event_id.clone()).into()),
        _ if !tx.event_has_payload(event)? => Err(Refusal::PayloadPruned(event.event_id.clone()).into()),
        SpawnState::Spawned if !again => Err(Refusal::AlreadyCovered(event.event_id.clone()).into()),
        SpawnState::Spawned => replay_copy(tx, event, &run, now),
        _ => {
            tx.event_mark(event, if run.pass_open { SpawnState::Coalesced } else { SpawnState::Accepted })?;
            tx.events_end_debounce(run.seq)?;
            if !run.pass_open {
                (run.failures, run.due_at) = (0, run.due_at.min(Some(now)));
                run.mark_due(now);
            }
            tx.run_save(&run)?;
            Ok(run)
        }
    }
}

fn replay_copy(tx: &Tx, event: &EventRow, run: &Run, now: Millis) -> Result<Run> {
    let (flow, on_new_event) = (pinned_flow(tx, run)?, conduit_flow::OnNewEvent::Queue);
    let mut arrival = Arrival {
        event: NewEvent { received_at: now, ..tx.event_copy(event)? },
        subject: run.run_key.clone().map(|key| Subject {
            key,
            max_passes: None,
            on_new_event,
            debounce: None,
            cancels: false,
            follows_up: false,
        }),
    };
    let mut copy = 0;
    loop {
        copy += 1;
        arrival.event.id = event.event_id.replayed(copy);
        let admitted = admit(tx, &flow, &arrival)?;
        match admitted.admission {
            Admission::Duplicate => {}
            Admission::NotAppendable => return Err(Refusal::NotConcluded(run.id.clone(), run.passes).into()),
            _ => return find_run(tx, &admitted.run_id),
        }
    }
}

/// How often, and how soon, a run is driven again after its kernel has died.
#[derive(Clone, Copy)]
pub struct Redrive {
    /// Deaths in a row, with no new station passed in between, after which the listener gives up.
    pub cap: u32,
    /// The wait after the second death, which then doubles. The first costs no wait.
    pub interval: Duration,
}

/// Records that the kernel of `seen` ended without letting go. Does nothing if a driver has written since.
pub fn kernel_died(tx: &Tx, seen: &Run, flow: &Flow, why: &str, redrive: Redrive, now: Millis) -> Result<()> {
    let mut run = tx.run_get(seen.seq)?;
    if (run.fence, run.lease_until) != (seen.fence, seen.lease_until) || run.due_at.is_none() {
        return Ok(());
    }
    (run.failures, run.lease_until, run.reason) = (run.failures + 1, None, Some(why.to_owned()));
    // A pass that never got to its first station is a failed launch, and must not block its subject.
    let may_unseed = run.pass_open && run.request.is_none_or(|request| request == Request::Supersede);
    if may_unseed && Board::load(tx, &run)?.card(ROOT).state == State::Waiting && tx.pass_unseed(run.latest_pass())? {
        (run.passes, run.pass_open, run.request) = (run.passes - 1, false, None);
    }
    if !run.pass_open {
        tx.events_mark_waiting(run.seq, SpawnState::Failed, Some(why))?;
    }
    if run.failures < redrive.cap {
        // After a first death it keeps its place at the head of the queue.
        if let Some(doublings) = run.failures.checked_sub(2) {
            run.due_at = Some(now + millis(redrive.interval.saturating_mul(1 << doublings.min(10))));
        }
    } else {
        (run.due_at, run.outcome) = (None, Some(Outcome::Halted));
        let Run { id, failures, .. } = &run;
        let announcer = Announcer { tx, run: &run, flow, now };
        if run.pass_open {
            let advice = format!("Go on with `conduit resume --run {id}`.");
            announcer.alert(
                &format!("crashed/{}", run.passes),
                &format!("the run has halted after {failures} crashes: {why}"),
                &advice,
            )?;
            announcer.status(&Board::load(tx, &run)?)?;
        } else {
            let advice = "`conduit events` lists its events, and `conduit events replay` runs them again.";
            announcer.not_started()?;
            announcer.alert(
                &format!("not_launched/{}", run.passes),
                &format!("run {id} did not start in {failures} tries: {why}"),
                advice,
            )?;
        }
    }
    Ok(tx.run_save(&run)?)
}

pub fn kernel_froze(tx: &Tx, id: &RunId, now: Millis) -> Result<()> {
    let run = find_run(tx, id)?;
    let what = format!("the watchdog killed the kernel of run {id}, which had stopped showing signs of life.");
    let advice = "The listener resumes its own runs. If this recurs, check the machine's memory and disks.";
    Announcer { tx, run: &run, flow: &pinned_flow(tx, &run)?, now }.alert(
        &format!("watchdog/{}", run.passes),
        &what,
        advice,
    )?;
    Ok(())
}

pub(crate) fn describe_undelivered(message: &Message) -> String {
    let what = match (&message.body.file, message.purpose) {
        (Some(file), _) => format!("the file {}", file.name),
        (None, Purpose::Hitl) => "a question".to_owned(),
        (None, _) => "a message".to_owned(),
    };
    let why = message.error.as_deref().unwrap_or_default();
    match message.state {
        SendState::Held => format!("{what} may not have arrived: {why}. If it did, use `conduit retry --assume-done`"),
        _ => format!("{what} was not delivered: {why}"),
    }
}

/// Senders have given up on a result or a question. A pass that had completed is opened again, to be held; one that is
/// under way is held if it gets to its end. Returns whether the run needs a driver.
pub fn message_given_up(tx: &Tx, message: &Message, now: Millis) -> Result<bool> {
    let mut run = tx.run_get(message.pass.run)?;
    let is_latest = run.passes == message.pass.number;
    match message.purpose {
        Purpose::Status | Purpose::Alerts | Purpose::Errand => {}
        _ if message.posted.is_some() => {}
        Purpose::Delivery if is_latest && run.outcome == Some(Outcome::Complete) => {
            run.pass_open = true;
            run.mark_due(now);
            tx.run_save(&run)?;
            return Ok(true);
        }
        Purpose::Delivery | Purpose::Hitl => {
            let advice = format!(
                "`conduit status {}` lists what is undelivered, and `conduit retry` sends the latest pass's again.",
                run.id
            );
            let announcer = Announcer { tx, run: &run, flow: &pinned_flow(tx, &run)?, now };
            announcer.alert(
                &format!("undelivered/{}", message.pass.number),
                &describe_undelivered(message),
                &advice,
            )?;
        }
    }
    Ok(false)
}
