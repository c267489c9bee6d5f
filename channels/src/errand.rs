//! Messages that change something through a service's API. Unlike a webhook, the service can be asked what became of one.

use std::time::Duration;

use conduit_engine::tracker::TrackerFault;
use conduit_engine::{Bucket, EngineError, Environment};
use conduit_flow::Api;
use conduit_store::{Entry, Home, Journal, Message, Millis, Posted, SendState, StoreError, Tx, millis, now};

use crate::channel::Channels;
use crate::forge::ForgeDesk;
use crate::one_way::{CLAIM, Hitch, REST_FACTOR};
use crate::sender::{BACKOFF_FIRST_MS, SETBACKS_MAX, SETTLING_MS, Sender, backoff};
use crate::ticket::TicketDesk;

/// Runs the errands of one [`Api`]. It is kept from one to the next.
pub(crate) trait Desk: Send {
    /// The allowance that its calls share with those of every other process.
    fn lane(&self) -> Bucket;

    /// Reads what the next call has to know from the store.
    fn consult(&mut self, _tx: &Tx, _message: &Message) -> Result<(), StoreError> {
        Ok(())
    }

    /// Whether doing it twice does no harm. Otherwise a call of unknown outcome is followed by [`Desk::find`].
    fn is_repeatable(&self, message: &Message) -> bool;

    /// The id of what an earlier call made, found by the message's marker.
    fn find(&mut self, message: &Message) -> Result<Option<String>, Fault>;

    /// A message that is `posted` has been revised since, and this is an edit.
    fn perform(&mut self, message: &Message) -> Result<Done, Fault>;

    /// In the transaction that gives up on the message, whose `error` says why.
    fn refused(&self, _tx: &Tx, _message: &Message) -> Result<(), StoreError> {
        Ok(())
    }

    /// What a write that was given up on is called in the log and the journal.
    fn refusal(&self) -> &'static str {
        "write_refused"
    }
}

pub(crate) enum Done {
    /// With the service's id for it, which may be empty.
    Made(String),
    /// It is no longer called for, for this reason.
    Dropped(String),
}

/// Each holds the cause, for a person.
pub(crate) enum Fault {
    RateLimited(String, Duration),
    /// Nothing was changed, and it may work later.
    Unavailable(String),
    /// It may or may not have been made.
    Unsure(String),
    /// It will not be tried again.
    Refused(String),
}

impl From<TrackerFault> for Fault {
    fn from(fault: TrackerFault) -> Self {
        let why = fault.to_string();
        match fault {
            TrackerFault::RateLimited(_, wait) => Fault::RateLimited(why, wait),
            // A token can be replaced.
            TrackerFault::Unavailable(_) | TrackerFault::Misconfigured(_) => Fault::Unavailable(why),
            TrackerFault::Unsure(_) => Fault::Unsure(why),
            TrackerFault::Refused(_) => Fault::Refused(why),
        }
    }
}

/// Calls nobody.
fn open(api: &Api, environment: &Environment) -> Result<Box<dyn Desk>, Fault> {
    Ok(match api {
        Api::Tracker(access) => Box::new(TicketDesk::open(access, environment)?),
        Api::Forge(access) => Box::new(ForgeDesk { access: access.clone(), environment: environment.clone() }),
    })
}

impl Sender {
    pub(crate) fn run_errand(
        &mut self,
        channels: &Channels,
        api: &Api,
        mut message: Message,
    ) -> Result<(), EngineError> {
        let kept = self.desks.iter().position(|(known, _)| known == api).map(|index| self.desks.swap_remove(index).1);
        let mut desk = match kept.map_or_else(|| open(api, &channels.environment), Ok) {
            Ok(desk) => desk,
            Err(fault) => {
                let is_in_doubt = message.state == SendState::Unsure;
                set_back(&mut message, fault, is_in_doubt, 0);
                let store =
                    |tx: &Tx| tx.message_save(&mut message, now()).and_then(|_| tx.messages_defer_followers(&message));
                return Ok(self.store.write(store)?);
            }
        };
        let began = now();
        let is_lookup = message.state == SendState::Unsure && !desk.is_repeatable(&message);
        let pause = match self.try_errand(&mut *desk, &mut message, is_lookup) {
            Ok(Ok(())) => None,
            Ok(Err(fault)) => {
                let is_in_doubt = is_lookup || (matches!(fault, Fault::Unsure(_)) && !desk.is_repeatable(&message));
                set_back(&mut message, fault, is_in_doubt, now() - began)
            }
            Err(Hitch::Store(error)) => return Err(error.into()),
            Err(Hitch::Yielded | Hitch::Send(_)) => {
                self.desks.push((api.clone(), desk));
                return Ok(());
            }
        };
        let is_refused = self.store.write(|tx| {
            pause.map_or(Ok(()), |until| desk.lane().pause(tx, until))?;
            let is_refused = tx.message_save(&mut message, now())? && message.state == SendState::Failed;
            if is_refused {
                desk.refused(tx, &message)?;
            }
            tx.messages_defer_followers(&message).map(|()| is_refused)
        })?;
        if is_refused {
            journal(&self.home, desk.refusal(), &message);
        }
        // After a setback the secrets are read again.
        self.desks.extend((message.setbacks == 0).then(|| (api.clone(), desk)));
        Ok(())
    }

    fn try_errand(
        &mut self,
        desk: &mut dyn Desk,
        message: &mut Message,
        is_lookup: bool,
    ) -> Result<Result<(), Fault>, Hitch> {
        if !self.store.write(|tx| claim(tx, message, desk))? {
            return Err(Hitch::Yielded);
        }
        let (claimed, asked_at) = (message.clone(), now());
        if is_lookup {
            let found = self.while_claimed(message, || desk.find(&claimed))?;
            return Ok(found.map(|found| reconcile(message, found, asked_at)));
        }
        self.store.sync()?;
        let done = self.while_claimed(message, || desk.perform(&claimed))?;
        message.deadline = now();
        Ok(done.map(|done| settle(message, done)))
    }
}

fn journal(home: &Home, kind: &str, message: &Message) {
    let detail = format!("{}: {}", message.name, message.error.as_deref().unwrap_or_default());
    tracing::warn!(run = run_of(message), "{kind}: {detail:?}");
    let (at, pass, kind) = (now(), message.pass.number, kind.to_owned());
    let entry = Entry { at, pass, kind, detail, ..Entry::default() };
    if let Err(error) = Journal::open(home).and_then(|mut journal| journal.append(message.pass.run, &[entry])) {
        tracing::warn!("the journal lost an entry: {error}");
    }
}

/// Whether the message is ours now. From here on it may have been made.
fn claim(tx: &Tx, message: &mut Message, desk: &mut dyn Desk) -> Result<bool, Hitch> {
    let now = now();
    if let Err(until) = desk.lane().enter(tx, now)? {
        return Ok(tx.messages_defer_alike(message, until, now).map(|()| false)?);
    }
    desk.consult(tx, message)?;
    (message.state, message.next_at) = (SendState::Unsure, Some(now + millis(CLAIM)));
    // Failing gives the turn back.
    if tx.message_save(message, now)? { Ok(true) } else { Err(Hitch::Yielded) }
}

fn settle(message: &mut Message, done: Done) {
    (message.state, message.next_at, message.setbacks, message.error) = (SendState::Sent, None, 0, None);
    match done {
        Done::Made(id) => message.posted = Some(Posted { channel: message.to.target.clone(), id }),
        Done::Dropped(why) => {
            tracing::info!(run = run_of(message), "{:?} was dropped: {why:?}", message.name);
            message.error = Some(why);
        }
    }
}

/// A sender that died has left no `deadline`, but its claim has run out since, which takes longer than settling.
fn reconcile(message: &mut Message, found: Option<String>, asked_at: Millis) {
    let (settled_at, is_found) = (message.deadline + SETTLING_MS, found.is_some());
    match found {
        Some(id) => settle(message, Done::Made(id)),
        None if asked_at < settled_at => return message.next_at = Some(settled_at),
        None => {}
    }
    // What landed may be an older text.
    if !is_found || message.is_revised() {
        (message.state, message.next_at) = (SendState::Pending, Some(asked_at));
    }
}

/// Decides what follows a failed call, and returns until when all calls to the service have to wait.
fn set_back(message: &mut Message, fault: Fault, is_in_doubt: bool, took: Millis) -> Option<Millis> {
    let wait = backoff(message);
    message.setbacks += u32::from(!matches!(fault, Fault::RateLimited(..)));
    let gives_up = matches!(fault, Fault::Refused(_)) || message.setbacks >= SETBACKS_MAX;
    let (why, pause) = match fault {
        Fault::RateLimited(why, wait) => (why, millis(wait).max(BACKOFF_FIRST_MS)),
        Fault::Unavailable(why) | Fault::Unsure(why) => (why, took * REST_FACTOR),
        Fault::Refused(why) => (why, 0),
    };
    let (state, verdict) = match (is_in_doubt, gives_up) {
        (false, false) => (SendState::Pending, "will be tried again"),
        (true, false) => (SendState::Unsure, "may have been made, and will be looked for"),
        (false, true) => (SendState::Failed, "was not made"),
        (true, true) => (SendState::Held, "may have been made, and will not be sent again"),
    };
    tracing::warn!(run = run_of(message), "the write {:?} {verdict}: {why:?}", message.name);
    (message.state, message.error, message.next_at) = (state, Some(why), (!gives_up).then(|| now() + wait.max(pause)));
    (pause >= BACKOFF_FIRST_MS).then(|| now() + pause)
}

fn run_of(message: &Message) -> Option<&str> {
    message.run_id.as_ref().map(conduit_store::RunId::as_str)
}
