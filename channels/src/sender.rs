//! Takes one message one step further: claim, call, settle.

use std::time::Duration;

use conduit_flow::Purpose;
use conduit_store::{Message, Millis, Posted, RunId, SendState, Store, StoreError, millis, now, time_until};

use crate::channel::{Channels, SendError};

/// How long after a call's deadline its post may still turn up.
const SETTLING_MS: Millis = 3_000;
const BACKOFF_FIRST_MS: Millis = 500;
const BACKOFF_MAX_MS: Millis = 300_000;
/// About a day's worth.
const SETBACKS_MAX: u32 = 300;

pub(crate) struct Sender {
    pub store: Store,
    pub channels: Channels,
    /// `None` sends for every run.
    pub run: Option<RunId>,
}

impl Sender {
    /// Sends all that is due, and returns when more will be.
    pub fn drain(&mut self) -> Result<Option<Millis>, StoreError> {
        loop {
            match self.store.read(|tx| tx.message_next(self.run.as_ref()))? {
                Some(message) if message.next_at <= Some(now()) => self.advance(message)?,
                later => return Ok(later.and_then(|message| message.next_at)),
            }
        }
    }

    fn advance(&mut self, mut message: Message) -> Result<(), StoreError> {
        let in_doubt = message.state == SendState::Unsure && message.posted.is_none();
        let until = now() + millis(self.channels.call_timeout);
        if !in_doubt {
            message.deadline = until;
        }
        let claim = self.store.write(|tx| {
            // An alert stands on its own, where it will be seen.
            let thread = if message.purpose == Purpose::Alerts { None } else { tx.message_thread(&message)? };
            Ok::<_, StoreError>(tx.message_claim(&mut message, until, now())?.then_some(thread))
        })?;
        let Some(thread) = claim else { return Ok(()) };

        let result = if in_doubt {
            self.reconcile(&mut message, thread.as_ref())
        } else {
            self.send(&mut message, thread.as_ref())?
        };
        let pause = result.err().and_then(|error| set_back(&mut message, error, in_doubt));
        self.store.write(|tx| {
            tx.message_settle(&message, now())?;
            pause.map_or(Ok(()), |until| tx.channel_pause(&message, until))
        })
    }

    fn send(&mut self, message: &mut Message, thread: Option<&Posted>) -> Result<Result<(), SendError>, StoreError> {
        // An edit does no harm twice, but a post must not outlive the record that it was tried.
        if message.posted.is_none() {
            self.store.sync()?;
        }
        let result = match (&message.posted, time_until(message.deadline)) {
            (_, Duration::ZERO) => Err(SendError::Transient("its claim ran out before it could be sent".to_owned())),
            (Some(at), left) => self.channels.edit(message, at, left).map(|()| at.clone()),
            (None, left) => self.channels.post(message, thread, left),
        };
        Ok(result.map(|at| landed(message, at)))
    }

    fn reconcile(&self, message: &mut Message, thread: Option<&Posted>) -> Result<(), SendError> {
        let (asked_at, settled_at) = (now(), message.deadline + SETTLING_MS);
        match self.channels.find(message, thread)? {
            // What landed may be an older text.
            Some(at) if message.is_revised() => {
                (message.posted, message.state, message.next_at) = (Some(at), SendState::Pending, Some(asked_at));
            }
            Some(at) => landed(message, at),
            None if asked_at < settled_at => message.next_at = Some(settled_at),
            None => (message.state, message.next_at) = (SendState::Pending, Some(asked_at)),
        }
        Ok(())
    }
}

fn landed(message: &mut Message, at: Posted) {
    (message.posted, message.state, message.next_at) = (Some(at), SendState::Sent, None);
    (message.setbacks, message.error) = (0, None);
}

/// Decides what follows a failed call, and returns until when the whole channel has to wait.
fn set_back(message: &mut Message, error: SendError, was_in_doubt: bool) -> Option<Millis> {
    // A failed lookup says nothing about the post, which stays in doubt.
    let in_doubt = was_in_doubt || (matches!(error, SendError::Unsure(_)) && message.posted.is_none());
    let backoff = (BACKOFF_FIRST_MS << message.setbacks.min(16)).min(BACKOFF_MAX_MS);
    let pause = if let SendError::RateLimited(pause) = &error {
        Some(now() + millis(*pause).max(backoff.min(1_000)))
    } else {
        None
    };
    message.setbacks += u32::from(pause.is_none());
    let gives_up = matches!(error, SendError::Permanent(_)) || message.setbacks >= SETBACKS_MAX;
    message.next_at = (!gives_up).then(|| pause.unwrap_or(now() + backoff));
    let (state, verdict) = match (in_doubt, gives_up) {
        (false, false) => (SendState::Pending, "will be tried again"),
        (true, false) => (SendState::Unsure, "may have landed, and will be looked for"),
        (false, true) => (SendState::Failed, "was not delivered"),
        (true, true) => (SendState::Held, "may have landed, and will not be sent again; look in the channel"),
    };
    tracing::warn!(run = %message.run_id, "a message to {} {verdict}: {error}", message.to.target);
    (message.state, message.error) = (state, Some(error.to_string()));
    pause
}
