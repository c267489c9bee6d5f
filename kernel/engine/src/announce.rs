//! What a run tells people. Each message goes into the outbox in the transaction that makes it true.

use conduit_flow::{Address, Flow, Purpose, sha256_hex};
use conduit_store::{Millis, NewMessage, Outcome, Run, State, StoreError, Tx};

use crate::board::{Board, ROOT};

/// The kind of channel that takes the alerts of a served flow which names no other.
pub const LOG_CHANNEL: &str = "log";

/// Progress is shown this late, so that quick stations do not each cost an edit.
const PROGRESS_DELAY_MS: Millis = 2_000;

pub(crate) struct Announcer<'a> {
    pub tx: &'a Tx<'a>,
    pub run: &'a Run,
    pub flow: &'a Flow,
    pub now: Millis,
}

/// Each method returns whether there is something new to send.
type Announced = Result<bool, StoreError>;

impl Announcer<'_> {
    fn message<'a>(&'a self, to: &'a Address, purpose: Purpose, name: &'a str, body: &'a str) -> NewMessage<'a> {
        NewMessage { run: self.run, name, to, purpose, body, send_at: self.now }
    }

    fn subject(&self) -> String {
        let key = self.run.run_key.as_ref().map(|key| format!(" {}", key.join(" "))).unwrap_or_default();
        format!("{}{key}", self.run.flow)
    }

    /// One message for each pass, edited as the pass goes on.
    pub fn status(&self, board: &Board) -> Announced {
        let mut addresses = self.flow.egress_for(Purpose::Status).peekable();
        if addresses.peek().is_none() {
            return Ok(false);
        }
        let root = board.card(ROOT);
        let state = match (self.run.outcome, &self.run.reason) {
            (Some(outcome), Some(reason)) => format!("{outcome}: {}", reason.lines().next().unwrap_or_default()),
            (Some(outcome), None) => outcome.to_string(),
            (None, _) if root.state == State::AwaitingChildren => format!("running the children of {}", root.lane()),
            (None, _) => format!("running {}", root.lane()),
        };
        let body = format!("{}, pass {}: {state}\nRun {}", self.subject(), self.run.passes, self.run.id);
        let name = format!("status/{}", self.run.passes);
        let send_at = self.now + if self.run.outcome.is_some() { 0 } else { PROGRESS_DELAY_MS };
        for to in addresses {
            let message = NewMessage { send_at, ..self.message(to, Purpose::Status, &name, &body) };
            if !self.tx.message_add(&message, self.now)? {
                self.tx.message_revise(&message)?;
            }
        }
        Ok(true)
    }

    /// Alerts if the driver has let go with an outcome that needs a person.
    pub fn outcome(&self) -> Announced {
        let (Run { id, passes, fence, .. }, reason) = (self.run, self.run.reason.as_deref().unwrap_or_default());
        let (what, advice) = match self.run.outcome {
            Some(Outcome::Scrapped) => ("was scrapped", format!("`conduit logs {id}` shows its output.")),
            Some(Outcome::Held) => {
                ("is held", format!("Go on with `conduit retry --run {id}`, or `conduit cancel` it."))
            }
            Some(Outcome::Halted) => ("has halted", format!("Go on with `conduit resume --run {id}`.")),
            Some(Outcome::Complete | Outcome::Cancelled) | None => return Ok(false),
        };
        self.alert(&format!("outcome/{fence}"), &format!("pass {passes} {what}: {reason}\n{advice}"))
    }

    /// Says `text` once in the run's life under this `name`.
    pub fn alert(&self, name: &str, text: &str) -> Announced {
        let mut addresses: Vec<Address> = self.flow.egress_for(Purpose::Alerts).cloned().collect();
        if addresses.is_empty() && self.run.managed {
            let shared = self.tx.flow_served(&self.run.flow)?.and_then(|served| served.alert_channel);
            addresses.push(shared.unwrap_or(Address { kind: LOG_CHANNEL.to_owned(), target: String::new() }));
        }
        self.add(addresses.iter(), Purpose::Alerts, name, &format!("{}: {text}", self.subject()))
    }

    /// A station that runs again and has the same to say from the same `place` is not heard twice.
    pub fn delivery(&self, place: &str, text: &str) -> Announced {
        let name = sha256_hex(format!("{place}{text}"));
        self.add(self.flow.egress_for(Purpose::Delivery), Purpose::Delivery, &name, text)
    }

    fn add<'a>(&self, to: impl Iterator<Item = &'a Address>, purpose: Purpose, name: &str, body: &str) -> Announced {
        let name = format!("{purpose}/{name}");
        to.into_iter().try_fold(false, |added, to| {
            Ok(self.tx.message_add(&self.message(to, purpose, &name, body), self.now)? || added)
        })
    }
}
