//! The places that a message can go, and that an attachment can come from.

use std::fs::File;
use std::io::{self, Read, Write};
use std::sync::Arc;
use std::time::Duration;

use conduit_adapters::slack::{self, Post, Slack, SlackError};
use conduit_engine::{Environment, Fetcher, LOG_CHANNEL};
use conduit_flow::{Address, Flow, RelPath};
use conduit_store::{Body, Store, StoreError};

use crate::notice;
use crate::route::{Lack, Route};

/// The values of an egress entry's `type`.
pub const EGRESS_KINDS: &[&str] = &[slack::KIND, "webhook", "email", conduit_flow::COMMENT_KIND];

const CALL_TIMEOUT_DEFAULT: Duration = Duration::from_secs(10);
const DOWNLOAD_WAITS: [Duration; 3] = [Duration::from_millis(500), Duration::from_secs(2), Duration::from_secs(8)];

#[derive(Clone, Copy, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum Mode {
    Live,
    /// Print messages instead of sending them.
    Local,
    /// The same, but on standard error.
    Aside,
}

pub struct Channels {
    pub(crate) mode: Mode,
    pub(crate) environment: Environment,
    slack: Option<Slack>,
}

impl Channels {
    pub fn new(mode: Mode, environment: &Environment) -> Self {
        let token = environment.secret(slack::TOKEN_VARIABLE).filter(|_| mode == Mode::Live);
        let base_url = environment.get(slack::BASE_URL_VARIABLE).filter(|url| !url.is_empty());
        let timeout_ms = environment.get(slack::TIMEOUT_VARIABLE).and_then(|text| text.trim().parse().ok());
        let timeout = timeout_ms.filter(|ms| *ms > 0).map_or(CALL_TIMEOUT_DEFAULT, Duration::from_millis);
        let slack = token.map(|token| Slack::new(token.trim().into(), base_url, timeout));
        Self { mode, environment: environment.clone(), slack }
    }

    /// Whether the flow is started from Slack or speaks there.
    pub fn needs_slack(flow: &Flow) -> bool {
        flow.egress.iter().any(|it| it.address.is_chat()) || flow.ingress.iter().any(|it| it.chat().is_some())
    }

    /// The first variable that has to be set or corrected before the flow's messages can be sent. Calls nobody.
    pub fn lack(&self, flow: &Flow, alert_channel: Option<&Address>) -> Option<Lack> {
        if self.mode != Mode::Live {
            return None;
        }
        if self.slack.is_none() && (Self::needs_slack(flow) || alert_channel.is_some_and(Address::is_chat)) {
            return Some(Lack::unset(slack::TOKEN_VARIABLE));
        }
        let of_forge = flow.forge().filter(|_| flow.uses_forge()).map(|forge| &forge.access.secret);
        let unset = of_forge.filter(|name| self.environment.secret(name).is_none()).map(|name| Lack::unset(name));
        if let Some(lack) = unset.or_else(|| crate::ticket::lack(&flow.tracker()?.access, &self.environment)) {
            return Some(lack);
        }
        let named = flow.egress.iter().map(|egress| &egress.address).filter(|to| !to.is_pull_request());
        let mut addresses = named.chain(alert_channel);
        addresses.find_map(|to| Route::new(to, to.endpoint.as_ref()?, &self.environment).err())
    }

    /// Checks all that can be checked without sending: the secrets, and that a mail server lets us in. `None` for a chat.
    pub fn probe(&self, to: &Address) -> Option<Result<(), String>> {
        let endpoint = to.endpoint.as_ref().filter(|_| !to.is_pull_request())?;
        let route = Route::new(to, endpoint, &self.environment).map_err(|lack| lack.to_string());
        Some(route.and_then(|route| route.probe().map_err(|error| error.to_string())))
    }

    pub fn slack(&self) -> Result<&Slack, SlackError> {
        self.slack.as_ref().ok_or_else(|| SlackError::Transient(format!("{} is not set", slack::TOKEN_VARIABLE)))
    }

    /// Slack is asked about a name once, and the answer is kept. The outer error is the store's.
    pub fn channel_id(&self, store: &mut Store, target: &str) -> Result<Result<String, SlackError>, StoreError> {
        let Some(slack) = self.slack.as_ref().filter(|_| !slack::is_channel_id(target)) else {
            return Ok(Ok(target.to_owned()));
        };
        let fact = name_fact(slack, target);
        if let Some(known) = store.read(|tx| tx.fact(&fact))? {
            return Ok(Ok(known));
        }
        let found = slack.channel_id(target);
        found.iter().try_for_each(|id| store.write(|tx| tx.fact_put(&fact, id)))?;
        Ok(found)
    }

    /// Forgets the id that is kept for a name if Slack says that the name has moved on, as when a channel is made anew.
    pub fn recheck_name(&self, store: &mut Store, target: &str) -> Result<(), StoreError> {
        let Some(slack) = &self.slack else { return Ok(()) };
        let fact = name_fact(slack, target);
        let is_stale = |id: String| match slack.channel(&id) {
            Ok(channel) => {
                let is_renamed = channel["name"].as_str().is_some_and(|name| name != target.trim_start_matches('#'));
                is_renamed || channel["is_archived"] == true
            }
            Err(error) => error.is("channel_not_found"),
        };
        if store.read(|tx| tx.fact(&fact))?.is_some_and(is_stale) {
            store.write(|tx| tx.fact_forget(&fact))
        } else {
            Ok(())
        }
    }

    pub(crate) fn print(&self, to: &Address, purpose: &str, body: &Body) {
        let file = body.file.as_ref().map(|file| format!("{}: {}", file.name, file.path.display())).unwrap_or_default();
        let footer = format!("{} {}", body.footer, body.person.as_deref().unwrap_or_default());
        let lines = [body.text.trim(), footer.trim(), &file];
        let text = lines.into_iter().filter(|line| !line.is_empty()).collect::<Vec<_>>().join("\n");
        if to.kind == LOG_CHANNEL {
            return tracing::warn!("alert: {text:?}");
        }
        let target = if to.target.is_empty() { "thread" } else { &to.target };
        let line = format!("[{target} {purpose}] {}\n", printable(&text).replace('\n', "\n    "));
        let out: &mut dyn Write = if self.mode == Mode::Local { &mut io::stdout() } else { &mut io::stderr() };
        // Nobody may be reading any more.
        let _ = out.write_all(line.as_bytes());
    }

    /// Tries once, past the outbox. For saying that the store itself has failed.
    pub fn alert_directly(&self, to: &Address, text: &str) {
        if let Some(endpoint) = to.endpoint.as_ref().filter(|_| self.mode == Mode::Live) {
            let route = Route::new(to, endpoint, &self.environment).map_err(Into::into);
            if let Err(error) = route.and_then(|route| route.prepare(&notice::of_service(text))?.send()) {
                tracing::error!("the alert did not reach {}: {error}", to.target);
            }
            return;
        }
        let (post, body) = (Post { channel: &to.target, thread_ts: None, marker: "direct" }, Body::saying(text));
        match self
            .slack
            .as_ref()
            .filter(|_| !to.target.is_empty())
            .map(|slack| slack.post(&post, &body, 0, slack.timeout))
        {
            Some(Ok(_)) => {}
            Some(Err(error)) => tracing::error!("the alert did not reach {}: {error}", to.target),
            None => self.print(to, "alerts", &body),
        }
    }
}

pub(crate) fn name_fact(slack: &Slack, name: &str) -> String {
    format!("channel/{}/{}", slack.fingerprint(), name.trim_start_matches('#'))
}

/// With local channels, an attachment's URL is the name of a file beside the flow.
pub fn fetcher(mode: Mode) -> Fetcher {
    Arc::new(move |attachment, flow, environment| -> io::Result<Box<dyn Read>> {
        if mode == Mode::Local {
            let name: RelPath = attachment.url.as_deref().unwrap_or_default().parse().map_err(io::Error::other)?;
            return Ok(Box::new(File::open(flow.dir().join(name.as_path()))?));
        }
        let (channels, mut waits) = (Channels::new(Mode::Live, environment), DOWNLOAD_WAITS.into_iter());
        let slack = channels.slack().map_err(io::Error::other)?;
        loop {
            match (slack.download(attachment), waits.next()) {
                (Ok(stream), _) => return Ok(Box::new(stream)),
                (Err(error @ SlackError::Permanent(_)), _) | (Err(error), None) => return Err(io::Error::other(error)),
                (Err(_), Some(wait)) => std::thread::sleep(wait),
            }
        }
    })
}

/// Spells out the characters with which outside text could command a terminal.
pub fn printable(text: &str) -> String {
    let mut safe = String::with_capacity(text.len());
    for c in text.replace("\r\n", "\n").chars() {
        if c.is_control() && c != '\n' && c != '\t' { safe.extend(c.escape_default()) } else { safe.push(c) }
    }
    safe
}
