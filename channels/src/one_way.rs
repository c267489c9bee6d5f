//! Webhooks and mail. Nobody can be asked whether one arrived, so a message in doubt is held for a person, unless its
//! receiver is known to drop a second copy.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use conduit_adapters::notice::SendError;
use conduit_engine::{Bucket, EngineError};
use conduit_flow::{Endpoint, Purpose};
use conduit_store::{Message, Millis, Outcome, Posted, SendState, StoreError, Tx, millis, now};

use crate::channel::Channels;
use crate::notice;
use crate::pace::one_way_bucket;
use crate::route::Route;
use crate::sender::{BACKOFF_FIRST_MS, FOLLOWS_A_FAILURE, SETBACKS_MAX, SETTLING_MS, Sender, YIELD_MS, backoff};

/// A claim that has not been renewed for this long has lost its sender.
pub(crate) const CLAIM: Duration = Duration::from_secs(10);
/// How long a receiver is left alone after it has answered 410.
const GONE_MS: Millis = 3_600_000;
/// After a try that failed slowly, its channel rests this many times as long, so that the others get their turns.
pub(crate) const REST_FACTOR: Millis = 3;

pub(crate) enum Hitch {
    Send(SendError),
    Store(StoreError),
    /// It is another sender's now, or has been put off or dropped.
    Yielded,
}

impl From<SendError> for Hitch {
    fn from(error: SendError) -> Self {
        Hitch::Send(error)
    }
}

impl From<StoreError> for Hitch {
    fn from(error: StoreError) -> Self {
        Hitch::Store(error)
    }
}

impl Sender {
    pub(crate) fn send_one_way(
        &mut self,
        channels: &Channels,
        endpoint: &Endpoint,
        mut message: Message,
    ) -> Result<(), EngineError> {
        let (lane, began) = (one_way_bucket(&endpoint.transport, &message.to.target), now());
        let pause = match self.try_one_way(channels, endpoint, &mut message, &lane) {
            Ok(()) => {
                message.posted = Some(Posted { channel: message.to.target.clone(), id: notice::id(&message) });
                (message.state, message.next_at, message.setbacks, message.error) = (SendState::Sent, None, 0, None);
                None
            }
            Err(Hitch::Send(error)) => set_back(&mut message, &error, endpoint, now() - began),
            Err(Hitch::Store(error)) => return Err(error.into()),
            Err(Hitch::Yielded) => return Ok(()),
        };
        self.conclude(message, &lane, pause)
    }

    fn try_one_way(
        &mut self,
        channels: &Channels,
        endpoint: &Endpoint,
        message: &mut Message,
        lane: &Bucket,
    ) -> Result<(), Hitch> {
        if message.state == SendState::Unsure {
            return Err(SendError::Unsure("its sender stopped before it had an answer".to_owned()).into());
        }
        let keeps_order = matches!(message.purpose, Purpose::Delivery | Purpose::Hitl);
        if keeps_order && self.store.read(|tx| tx.message_follows_a_failure(message))? {
            return Err(SendError::Permanent(FOLLOWS_A_FAILURE.to_owned()).into());
        }
        let route = Route::new(&message.to, endpoint, &channels.environment).map_err(SendError::from)?;
        let gone_fact = route.gone_fact();
        let gone_until: Option<Millis> = self.store.read(|tx| gone_fact.as_ref().map_or(Ok(None), |it| tx.fact(it)))?;
        if gone_until > Some(now()) && !message.progress.found_gone {
            return Err(SendError::Gone.into());
        }
        if !self.store.write(|tx| claim(tx, message, lane))? {
            return Err(Hitch::Yielded);
        }
        let notice = self.store.read(|tx| notice::of_message(tx, message))?;
        let prepared = self.while_claimed(message, || route.prepare(&notice))??;

        message.state = SendState::Unsure;
        self.renew(message)?;
        self.store.sync()?;
        let sent = self.while_claimed(message, || prepared.send())?;
        match (&sent, gone_fact) {
            (Err(SendError::Gone), Some(fact)) => self.store.write(|tx| tx.fact_put(&fact, &(now() + GONE_MS)))?,
            (Ok(()), Some(fact)) if gone_until.is_some() => self.store.write(|tx| tx.fact_forget(&fact))?,
            _ => {}
        }
        Ok(sent?)
    }

    pub(crate) fn while_claimed<T: Send>(
        &mut self,
        message: &mut Message,
        work: impl FnOnce() -> T + Send,
    ) -> Result<T, Hitch> {
        let (done, result) = mpsc::channel();
        std::thread::scope(|scope| {
            scope.spawn(move || _ = done.send(work()));
            loop {
                match result.recv_timeout(CLAIM / 4) {
                    Ok(outcome) => return Ok(outcome),
                    Err(RecvTimeoutError::Timeout) => self.renew(message)?,
                    Err(RecvTimeoutError::Disconnected) => return Err(Hitch::Yielded),
                }
            }
        })
    }

    fn renew(&mut self, message: &mut Message) -> Result<(), Hitch> {
        message.next_at = Some(now() + millis(CLAIM));
        if self.store.write(|tx| tx.message_save(message, now()))? { Ok(()) } else { Err(Hitch::Yielded) }
    }
}

/// Whether the message is ours to send now.
fn claim(tx: &Tx, message: &mut Message, lane: &Bucket) -> Result<bool, StoreError> {
    let now = now();
    // "Complete" cannot be taken back here, so it waits for the results, and is dropped if one did not arrive.
    if message.body.pass_state.as_ref().is_some_and(|(_, state)| state.parse() == Ok(Outcome::Complete)) {
        if let Some(owed_at) = tx.deliveries_next_at(message.pass)? {
            message.next_at = Some(owed_at.clamp(now, now + SETTLING_MS / 3) + YIELD_MS);
            tx.message_save(message, now)?;
            return tx.messages_defer_followers(message).map(|()| false);
        }
        if tx.message_undelivered(message.pass)?.is_some() {
            (message.state, message.next_at) = (SendState::Sent, None);
            return tx.message_save(message, now).map(|_| false);
        }
    }
    if let Err(until) = lane.enter(tx, now)? {
        return tx.messages_defer_alike(message, until, now).map(|()| false);
    }
    message.next_at = Some(now + millis(CLAIM));
    tx.message_save(message, now)
}

/// Decides what follows a failed try, and returns until when the whole channel has to wait.
fn set_back(message: &mut Message, error: &SendError, endpoint: &Endpoint, took: Millis) -> Option<Millis> {
    let (again, pause) = match error {
        SendError::Busy(_, wait) => (true, millis(*wait).max(BACKOFF_FIRST_MS)),
        SendError::Transient(_) => (true, took * REST_FACTOR),
        SendError::Unsure(_) => (endpoint.deduplicates(), took * REST_FACTOR),
        SendError::Permanent(_) | SendError::Gone => (false, 0),
    };
    let again = again && message.setbacks < SETBACKS_MAX;
    let (state, verdict) = match (again, error) {
        (true, _) => (SendState::Pending, "will be tried again"),
        (false, SendError::Unsure(_)) => (SendState::Held, "may have arrived, and will not be sent again"),
        (false, _) => (SendState::Failed, "was not delivered"),
    };
    tracing::warn!(run = message.run_id.as_ref().map(conduit_store::RunId::as_str), purpose = %message.purpose, "a message to {} {verdict}: {error}", message.to.target);
    message.next_at = again.then(|| now() + backoff(message).max(pause));
    (message.state, message.error, message.setbacks) = (state, Some(error.to_string()), message.setbacks + 1);
    message.progress.found_gone |= matches!(error, SendError::Gone);
    (pause >= BACKOFF_FIRST_MS).then(|| now() + pause)
}
