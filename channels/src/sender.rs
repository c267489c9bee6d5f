//! Takes one message one step further: place, claim, call, settle.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use conduit_adapters::slack::{Post, Slack, SlackError, is_channel_id, part_count};
use conduit_engine::Bucket;
use conduit_engine::asks::start_clock;
use conduit_engine::control::message_given_up;
use conduit_engine::{EngineError, LOG_CHANNEL};
use conduit_flow::{Api, Purpose, Transport};
use conduit_store::{
    Home, Message, Millis, Placement, Posted, Progress, RunId, SendState, Store, StoreError, Tx, millis, now,
    time_until,
};

use crate::channel::{Channels, Mode, name_fact};
use crate::errand::Desk;
use crate::pace::Call;

/// How long after a call's deadline its post may still turn up.
pub(crate) const SETTLING_MS: Millis = 3_000;
/// Slack's clock and ours may differ by this much.
const CLOCK_SKEW_SECS: i64 = 600;
/// How long a status stands aside for a message that matters more.
pub(crate) const YIELD_MS: Millis = 300;
pub(crate) const BACKOFF_FIRST_MS: Millis = 500;
const BACKOFF_MAX_MS: Millis = 60_000;
/// About three days' worth.
pub(crate) const SETBACKS_MAX: u32 = 4_000;
pub(crate) const FOLLOWS_A_FAILURE: &str = "something that comes before it was not delivered";

pub(crate) struct Sender {
    pub is_halted: Arc<AtomicBool>,
    pub home: Home,
    pub store: Store,
    /// `None` sends for every run.
    pub run: Option<RunId>,
    /// Called when a run has become due.
    pub on_due: Box<dyn Fn() + Send>,
    pub desks: Vec<(Api, Box<dyn Desk>)>,
}

/// Why a step did not happen.
pub(crate) enum Hitch {
    Slack(SlackError),
    Store(EngineError),
    /// It is another sender's now, or has to wait its turn.
    Yielded,
}

impl From<SlackError> for Hitch {
    fn from(error: SlackError) -> Self {
        Hitch::Slack(error)
    }
}

impl From<StoreError> for Hitch {
    fn from(error: StoreError) -> Self {
        Hitch::Store(error.into())
    }
}

/// Where a message goes.
pub(crate) struct Place {
    pub channel: String,
    thread_ts: Option<String>,
    marker: String,
}

impl Place {
    pub fn post(&self) -> Post<'_> {
        Post { channel: &self.channel, thread_ts: self.thread_ts.as_deref(), marker: &self.marker }
    }
}

impl Sender {
    /// Sends all that is due, and returns when more will be.
    pub fn drain(&mut self, channels: &Channels) -> Result<Option<Millis>, EngineError> {
        while !self.is_halted.load(Ordering::Relaxed) {
            match self.store.read(|tx| tx.message_next(self.run.as_ref(), now()))? {
                Some(message) if message.next_at <= Some(now()) => self.advance(channels, message)?,
                later => return Ok(later.and_then(|message| message.next_at)),
            }
        }
        Ok(None)
    }

    fn advance(&mut self, channels: &Channels, mut message: Message) -> Result<(), EngineError> {
        let has_nowhere_to_go = message.to.target.is_empty() && message.origin.is_none();
        if channels.mode != Mode::Live || message.to.kind == LOG_CHANNEL || has_nowhere_to_go {
            let here = message
                .origin
                .as_ref()
                .and_then(|it| Some(Posted { channel: it.channel.clone(), id: it.thread.clone()? }));
            landed(&mut message, here.unwrap_or(Posted { channel: String::new(), id: String::new() }));
            if self.store.write(|tx| settle(tx, &mut message))? {
                channels.print(&message.to, &message.purpose.to_string(), &message.body);
            }
            return Ok(());
        }
        if let Some(endpoint) = message.to.endpoint.clone() {
            return match &endpoint.transport {
                Transport::Api(api) => self.run_errand(channels, api, message),
                _ => self.send_one_way(channels, &endpoint, message),
            };
        }
        let call = match (&message.posted, message.state, &message.body.file) {
            (Some(_), ..) => Call::Edit,
            (None, SendState::Unsure, _) => Call::Lookup,
            (None, _, Some(_)) => Call::Upload,
            (None, _, None) => Call::Post,
        };
        let mut lane = Call::Lookup.bucket("");
        let pause = match self.attempt(channels, &mut message, call, &mut lane) {
            Ok(()) => None,
            Err(Hitch::Slack(error)) => set_back(&mut message, error, call),
            Err(Hitch::Store(error)) => return Err(error),
            Err(Hitch::Yielded) => return Ok(()),
        };
        if message.state == SendState::Failed {
            channels.recheck_name(&mut self.store, &message.to.target)?;
        }
        self.conclude(message, &lane, pause)
    }

    /// Stores how a step went. `pause` is until when every call in `lane` has to wait.
    pub(crate) fn conclude(
        &mut self,
        mut message: Message,
        lane: &Bucket,
        pause: Option<Millis>,
    ) -> Result<(), EngineError> {
        let is_due = self.store.write(|tx| -> Result<_, EngineError> {
            pause.map_or(Ok(()), |until| lane.pause(tx, until))?;
            let saved = settle(tx, &mut message)?;
            match message.state {
                SendState::Failed | SendState::Held if saved && message.run_id.is_some() => {
                    return message_given_up(tx, &message, now());
                }
                _ if message.posted.is_none() => tx.messages_defer_followers(&message)?,
                _ => {}
            }
            Ok(false)
        })?;
        if is_due {
            (self.on_due)();
        }
        Ok(())
    }

    /// Leaves in `lane` the allowance that a rate limit would be about.
    fn attempt(
        &mut self,
        channels: &Channels,
        message: &mut Message,
        call: Call,
        lane: &mut Bucket,
    ) -> Result<(), Hitch> {
        let slack = channels.slack()?;
        let keeps_order =
            matches!(call, Call::Post | Call::Upload) && matches!(message.purpose, Purpose::Delivery | Purpose::Hitl);
        if keeps_order && self.store.read(|tx| tx.message_follows_a_failure(message))? {
            return Err(SlackError::Permanent(FOLLOWS_A_FAILURE.to_owned()).into());
        }
        let place = self.place(channels, message, call)?;
        *lane = call.bucket(&place.channel);
        self.claim(slack, message, call, lane)?;
        match (call, message.posted.clone()) {
            (_, Some(at)) => {
                slack.edit(&at, &message.body, &message.marker, time_left(message)?)?;
                landed(message, at);
            }
            (Call::Post, _) => {
                self.store.sync()?;
                let at =
                    match slack.post(&place.post(), &message.body, message.progress.parts_sent, time_left(message)?) {
                        // Only a public channel is sure to be found by its name.
                        Err(error) if error.is("channel_not_found") && !is_channel_id(&place.channel) => {
                            (message.state, message.next_at, message.thread) = (SendState::Pending, Some(now()), None);
                            let id = channels.channel_id(&mut self.store, &place.channel)??;
                            return if is_channel_id(&id) { Ok(()) } else { Err(error.into()) };
                        }
                        posted => posted?,
                    };
                if !is_channel_id(&place.channel) {
                    self.store.write(|tx| tx.fact_put(&name_fact(slack, &place.channel), &at.channel))?;
                }
                part_landed(message, at);
            }
            (Call::Upload, _) => self.upload(slack, message, &place)?,
            _ if message.body.file.is_some() => self.reconcile_upload(slack, message, &place)?,
            _ => reconcile(slack, message, &place)?,
        }
        Ok(())
    }

    /// In the thread that started the run, unless the target is another channel; else in the thread that the run has opened.
    fn place(&mut self, channels: &Channels, message: &mut Message, call: Call) -> Result<Place, Hitch> {
        let Message { to, origin, marker, progress, body, .. } = &*message;
        let marker =
            if progress.parts_sent == 0 { marker.clone() } else { format!("{marker}-{}", progress.parts_sent) };
        if let Some(Posted { channel, id }) = message.thread.clone() {
            return Ok(Place { channel, thread_ts: Some(id), marker });
        }
        let needs_id = call != Call::Post || origin.is_some() || body.placement != Placement::WithTheRun;
        let channel = match origin {
            Some(origin) if to.target.is_empty() => origin.channel.clone(),
            _ if needs_id => channels.channel_id(&mut self.store, &to.target)??,
            // Posting takes a name, but an id that is known keeps the channel to one allowance.
            _ => {
                let fact = name_fact(channels.slack()?, &to.target);
                self.store.read(|tx| tx.fact(&fact))?.unwrap_or(to.target.clone())
            }
        };
        let started_here = origin.as_ref().filter(|origin| origin.channel == channel);
        let thread_ts = match (&body.placement, started_here.and_then(|origin| origin.thread.clone())) {
            (Placement::InThread(ts), _) => Some(ts.clone()),
            (Placement::Unthreaded, _) => None,
            (Placement::WithTheRun, Some(ts)) => Some(ts),
            // An alert stands on its own, where it will be seen.
            _ if message.purpose == Purpose::Alerts && started_here.is_none() => None,
            _ => self.store.read(|tx| tx.message_own_thread(message, started_here.is_some()))?.map(|root| root.id),
        };
        message.thread = thread_ts.clone().map(|id| Posted { channel: channel.clone(), id });
        Ok(Place { channel, thread_ts, marker })
    }

    fn claim(&mut self, slack: &Slack, message: &mut Message, call: Call, lane: &Bucket) -> Result<(), Hitch> {
        let claimed = self.store.write(|tx| {
            let now = now();
            // A status must not say that all is done while the result is still on its way.
            if call == Call::Edit
                && message.purpose == Purpose::Status
                && let Some(owed_at) = tx.deliveries_next_at(message.pass)?
            {
                message.next_at = Some(owed_at.clamp(now, now + SETTLING_MS) + YIELD_MS);
                return Ok(tx.message_save(message, now).map(|_| false)?);
            }
            let stands_aside =
                call == Call::Post && message.purpose == Purpose::Status && tx.message_is_outranked(message, now)?;
            if let Err(until) = if stands_aside { Err(now + YIELD_MS) } else { lane.enter(tx, now)? } {
                return Ok(tx.messages_defer_alike(message, until, now).map(|()| false)?);
            }
            message.next_at = Some(now + millis(slack.timeout));
            if matches!(call, Call::Post | Call::Edit) {
                (message.state, message.deadline) = (SendState::Unsure, now + millis(slack.timeout));
            }
            // Failing gives the turn back.
            if tx.message_save(message, now)? { Ok(true) } else { Err(Hitch::Yielded) }
        })?;
        if claimed { Ok(()) } else { Err(Hitch::Yielded) }
    }
}

/// False if the message is another sender's now.
fn settle(tx: &Tx, message: &mut Message) -> Result<bool, StoreError> {
    if let Some(token) = message.ask.as_ref().filter(|_| message.posted.is_some()) {
        start_clock(tx, token, now())?;
    }
    tx.message_save(message, now())
}

/// A call has to end by the deadline that others will go by.
pub(crate) fn time_left(message: &Message) -> Result<Duration, SlackError> {
    let left = Some(time_until(message.deadline)).filter(|left| !left.is_zero());
    left.ok_or_else(|| SlackError::Transient("its claim ran out before it could be sent".to_owned()))
}

pub(crate) fn oldest_secs(message: &Message) -> i64 {
    message.created_at / 1000 - CLOCK_SKEW_SECS
}

fn reconcile(slack: &Slack, message: &mut Message, place: &Place) -> Result<(), SlackError> {
    let (asked_at, settled_at) = (now(), message.deadline + SETTLING_MS);
    match slack.find(&place.post(), oldest_secs(message))? {
        Some(at) => {
            part_landed(message, at);
            // What landed may be an older text.
            if message.is_revised() {
                (message.state, message.next_at) = (SendState::Pending, Some(asked_at));
            }
        }
        None if asked_at < settled_at => message.next_at = Some(settled_at),
        None => (message.state, message.next_at) = (SendState::Pending, Some(asked_at)),
    }
    Ok(())
}

fn part_landed(message: &mut Message, at: Posted) {
    landed(message, at);
    if message.progress.parts_sent + 1 < part_count(&message.body) {
        message.progress.parts_sent += 1;
        (message.posted, message.state, message.next_at) = (None, SendState::Pending, Some(now()));
    }
}

pub(crate) fn landed(message: &mut Message, at: Posted) {
    message.thread.get_or_insert(at.clone());
    (message.posted, message.state, message.next_at) = (Some(at), SendState::Sent, None);
    (message.setbacks, message.error) = (0, None);
}

pub(crate) fn backoff(message: &Message) -> Millis {
    (BACKOFF_FIRST_MS << message.setbacks.min(16)).min(BACKOFF_MAX_MS)
}

/// Decides what follows a failed call, and returns until when all such calls have to wait.
fn set_back(message: &mut Message, error: SlackError, call: Call) -> Option<Millis> {
    // A failed lookup says nothing about the post, which stays in doubt.
    let was_visible = message.state == SendState::Unsure && message.posted.is_none();
    let in_doubt = call == Call::Lookup || (was_visible && matches!(error, SlackError::Unsure(_)));
    let backoff = backoff(message);
    let pause = if let SlackError::RateLimited(pause) = &error {
        Some(now() + millis(*pause).max(BACKOFF_FIRST_MS))
    } else {
        None
    };
    message.setbacks += u32::from(pause.is_none());
    let gives_up = matches!(error, SlackError::Permanent(_)) || message.setbacks >= SETBACKS_MAX;
    message.next_at = (!gives_up).then(|| pause.unwrap_or(now() + backoff));
    let (state, verdict) = match (in_doubt, gives_up) {
        (false, false) => (SendState::Pending, "will be tried again"),
        (true, false) => (SendState::Unsure, "may have landed, and will be looked for"),
        (false, true) => (SendState::Failed, "was not delivered"),
        (true, true) => (SendState::Held, "may have landed, and will not be sent again; look in the channel"),
    };
    if gives_up {
        message.progress = Progress { parts_sent: message.progress.parts_sent, ..Progress::default() };
    }
    tracing::warn!(run = message.run_id.as_ref().map(conduit_store::RunId::as_str), purpose = %message.purpose, "a message {verdict}: {error}");
    (message.state, message.error) = (state, Some(error.to_string()));
    pause
}
