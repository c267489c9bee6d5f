//! The one way in: what becomes of an event that a source has authenticated and its binding wants.

use conduit_flow::{Flow, OnNewEvent};
use conduit_store::{NewEvent, NewRun, Outcome, Request, Run, RunId, SpawnState, StoreError, Tx};

use crate::announce::Announcer;

pub struct Arrival {
    pub event: NewEvent,
    /// Without one, the event gets a run of its own.
    pub subject: Option<Subject>,
}

pub struct Subject {
    pub key: Vec<String>,
    pub max_passes: Option<u32>,
    pub on_new_event: OnNewEvent,
    /// The event matches `cancel_when`.
    pub cancels: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Admission {
    /// Its run has joined the queue.
    Accepted,
    Coalesced,
    /// It matched `cancel_when`, and whatever was left of its run is being stopped.
    Withdrawn,
    Duplicate,
    /// It matched `cancel_when`, but its subject has no run.
    Ignored,
    PassLimit,
    NotAppendable,
}

/// The result, and whether the run's driver has been asked to stop.
pub struct Admitted {
    pub admission: Admission,
    pub run_id: RunId,
    pub stops_driver: bool,
    pub announced: bool,
}

pub fn admit(tx: &Tx, flow: &Flow, arrival: &Arrival) -> Result<Admitted, StoreError> {
    let Arrival { event, subject } = arrival;
    let quietly = |admission, run_id| Ok(Admitted { admission, run_id, stops_driver: false, announced: false });
    if let Some(seen) = tx.event_find(&event.flow, &event.id)? {
        return quietly(Admission::Duplicate, seen.run_id);
    }
    let id = match subject {
        Some(subject) => RunId::of_subject(&event.flow, &subject.key),
        None => RunId::of_event(&event.flow, &event.id),
    };
    match tx.run_find(&id)? {
        Some(run) => join(tx, flow, arrival, run),
        None if subject.as_ref().is_some_and(|subject| subject.cancels) => quietly(Admission::Ignored, id),
        None => {
            let (run_key, now) = (subject.as_ref().map(|subject| subject.key.as_slice()), event.received_at);
            let run = NewRun { id: &id, flow: &event.flow, run_key, in_place_root: None, managed: true, now };
            tx.event_insert(event, tx.run_insert(&run)?, SpawnState::Accepted, None)?;
            quietly(Admission::Accepted, id)
        }
    }
}

/// Routes an event by the state of the run that it is about.
fn join(tx: &Tx, flow: &Flow, Arrival { event, subject }: &Arrival, mut run: Run) -> Result<Admitted, StoreError> {
    let (id, now, subject) = (run.id.clone(), event.received_at, subject.as_ref());
    let max_passes = subject.and_then(|subject| subject.max_passes).filter(|max| run.passes >= *max);
    let (mut refusal, mut notice, mut stop) = (None, None, None);
    run.managed = true;

    let (admission, state) = if tx.pass_covering(run.seq, &event.id)?.is_some() {
        (Admission::Duplicate, SpawnState::Spawned)
    } else if subject.is_some_and(|subject| subject.cancels) {
        drop_waiting(tx, &mut run, "an event matched `cancel_when`")?;
        stop = Some(Request::Withdraw);
        (Admission::Withdrawn, SpawnState::Applied)
    } else if let Some(max) = max_passes {
        refusal = Some(("pass_limit", format!("the run has had its {max} passes (`max_passes`)")));
        (Admission::PassLimit, SpawnState::Refused)
    } else if run.pass_open && run.outcome == Some(Outcome::Halted) && run.due_at.is_none() {
        refusal = Some(("not_appendable", format!("the run has halted and needs `conduit resume --run {id}`")));
        (Admission::NotAppendable, SpawnState::Refused)
    } else if run.pass_open || run.due_at.is_some() {
        stop = subject.filter(|subject| subject.on_new_event == OnNewEvent::Supersede).map(|_| Request::Supersede);
        let may_wait = stop.is_none() || flow.stations.iter().any(|station| station.effectful);
        if run.outcome == Some(Outcome::Held) && may_wait {
            notice = Some(("events_waiting", format!("new events are waiting, because run {id} is held.")));
        }
        (Admission::Coalesced, SpawnState::Coalesced)
    } else {
        run.failures = 0;
        run.mark_due(now);
        (Admission::Accepted, SpawnState::Accepted)
    };

    let stop = stop.filter(|_| run.pass_open);
    if let Some(request) = stop {
        run.ask(request);
        run.mark_due(now);
    }
    tx.event_insert(event, run.seq, state, refusal.as_ref().map(|(_, why)| why.as_str()))?;
    tx.run_save(&run)?;
    let refused = |(name, why)| (name, format!("events are being refused: {why}. `conduit events replay` runs one."));
    let announcer = Announcer { tx, run: &run, flow, now };
    let announced = refusal.map(refused).or(notice).map_or(Ok(false), |(name, text)| announcer.alert(name, &text))?;
    Ok(Admitted { admission, run_id: id, stops_driver: stop.is_some(), announced })
}

/// Cancels the events that no pass has covered yet. Returns how many there were.
pub(crate) fn drop_waiting(tx: &Tx, run: &mut Run, why: &str) -> Result<usize, StoreError> {
    let dropped = tx.events_mark_waiting(run.seq, SpawnState::Cancelled, Some(why))?;
    if !run.pass_open && run.lease_until.is_none() {
        (run.due_at, run.request) = (None, None);
        if run.passes == 0 {
            (run.outcome, run.reason) = (Some(Outcome::Cancelled), Some(why.to_owned()));
        }
    }
    Ok(dropped)
}
