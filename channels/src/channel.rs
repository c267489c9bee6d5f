//! The places that a message can go.

use std::io::{self, Write};
use std::time::Duration;

use conduit_adapters::slack::{self, MessageRef, Post, Slack, SlackError};
use conduit_engine::{Environment, LOG_CHANNEL};
use conduit_flow::Address;
use conduit_store::{Message, Posted};

/// The values of an egress entry's `type`.
pub const EGRESS_KINDS: &[&str] = &[slack::KIND];

const CALL_TIMEOUT_DEFAULT: Duration = Duration::from_secs(10);
/// Slack's clock and ours may differ by this much.
const CLOCK_SKEW_SECS: i64 = 600;

pub(crate) type SendError = SlackError;

#[derive(Clone, Copy, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum Mode {
    Live,
    /// Print messages instead of sending them.
    Local,
    /// The same, but on standard error.
    Aside,
}

pub struct Channels {
    mode: Mode,
    slack: Option<Slack>,
    pub(crate) call_timeout: Duration,
}

impl Channels {
    pub fn new(mode: Mode, environment: &Environment) -> Self {
        let token = environment.get(slack::TOKEN_VARIABLE).filter(|token| !token.trim().is_empty());
        let base_url = environment.get(slack::BASE_URL_VARIABLE).filter(|url| !url.is_empty());
        let timeout_ms = environment.get(slack::TIMEOUT_VARIABLE).and_then(|text| text.trim().parse().ok());
        let call_timeout = timeout_ms.filter(|ms| *ms > 0).map_or(CALL_TIMEOUT_DEFAULT, Duration::from_millis);
        Self { mode, call_timeout, slack: token.map(|token| Slack::new(token.trim().into(), base_url)) }
    }

    /// The variable that has to be set before messages can be sent.
    pub fn missing_variable(&self) -> Option<&'static str> {
        (self.mode == Mode::Live && self.slack.is_none()).then_some(slack::TOKEN_VARIABLE)
    }

    /// `None` for a channel that is this process's own output.
    fn service(&self, to: &Address) -> Result<Option<&Slack>, SendError> {
        if self.mode != Mode::Live || to.kind == LOG_CHANNEL {
            return Ok(None);
        }
        self.slack
            .as_ref()
            .map(Some)
            .ok_or_else(|| SendError::Transient(format!("{} is not set", slack::TOKEN_VARIABLE)))
    }

    pub(crate) fn post(
        &self,
        message: &Message,
        thread: Option<&Posted>,
        timeout: Duration,
    ) -> Result<Posted, SendError> {
        match self.service(&message.to)? {
            Some(slack) => slack.post(&placement(message, thread), &message.body, timeout).map(posted),
            None => Ok(self.print(&message.to, &message.purpose.to_string(), &message.body)),
        }
    }

    pub(crate) fn edit(&self, message: &Message, at: &Posted, timeout: Duration) -> Result<(), SendError> {
        match self.service(&message.to)? {
            Some(slack) => {
                slack.edit(&MessageRef { channel: at.channel.clone(), ts: at.id.clone() }, &message.body, timeout)
            }
            None => self.post(message, None, timeout).map(drop),
        }
    }

    pub(crate) fn find(&self, message: &Message, thread: Option<&Posted>) -> Result<Option<Posted>, SendError> {
        let Some(slack) = self.service(&message.to)? else { return Ok(None) };
        let oldest = message.created_at / 1000 - CLOCK_SKEW_SECS;
        Ok(slack.find(&placement(message, thread), oldest, self.call_timeout)?.map(posted))
    }

    fn print(&self, to: &Address, purpose: &str, text: &str) -> Posted {
        if to.kind == LOG_CHANNEL {
            tracing::warn!("alert: {text:?}");
        } else {
            let line = format!("[{} {purpose}] {}\n", to.target, printable(text.trim()).replace('\n', "\n    "));
            let out: &mut dyn Write = if self.mode == Mode::Aside { &mut io::stderr() } else { &mut io::stdout() };
            // Nobody may be reading any more.
            let _ = out.write_all(line.as_bytes());
        }
        Posted { channel: to.target.clone(), id: String::new() }
    }

    /// Tries once, past the outbox. For saying that the store itself has failed.
    pub fn alert_directly(&self, to: &Address, text: &str) {
        let post = Post { channel: &to.target, thread_ts: None, marker: "direct" };
        let sent = self.service(to).and_then(|service| match service {
            Some(slack) => slack.post(&post, text, self.call_timeout).map(posted),
            None => Ok(self.print(to, "alerts", text)),
        });
        if let Err(error) = sent {
            tracing::error!("the alert did not reach {}: {error}", to.target);
        }
    }
}

fn placement<'a>(message: &'a Message, thread: Option<&'a Posted>) -> Post<'a> {
    let channel = thread.map_or(&message.to.target, |root| &root.channel);
    Post { channel, thread_ts: thread.map(|root| root.id.as_str()), marker: &message.marker }
}

fn posted(message: MessageRef) -> Posted {
    Posted { channel: message.channel, id: message.ts }
}

/// Spells out the characters with which outside text could command a terminal.
pub fn printable(text: &str) -> String {
    let mut safe = String::with_capacity(text.len());
    for c in text.replace("\r\n", "\n").chars() {
        if c.is_control() && c != '\n' && c != '\t' { safe.extend(c.escape_default()) } else { safe.push(c) }
    }
    safe
}
