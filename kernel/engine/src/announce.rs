//! What a run tells people. Each message goes into the outbox in the transaction that makes it true.

use conduit_flow::{Address, Flow, Purpose, Transport, sha256_hex};
use conduit_store::{Ask, Body, Button, Millis, NewMessage, Outcome, Run, RunSeq, SendState, StoreError, Tx};

use crate::asks;
use crate::board::{Board, ROOT};
use crate::report::{describe_spend, resume_command};
use crate::station::NO_SELECTION;

/// The kind of channel that takes the alerts of a served flow which names no other.
pub const LOG_CHANNEL: &str = "log";

/// Progress is shown this late, so that quick stations do not each cost an edit.
const PROGRESS_DELAY_MS: Millis = 2_000;
const HELD_ALERTS: &str = "alerts/held/";

pub(crate) struct Announcer<'a> {
    pub tx: &'a Tx<'a>,
    pub run: &'a Run,
    pub flow: &'a Flow,
    pub now: Millis,
}

/// Each method returns whether there is something new to send.
type Announced = Result<bool, StoreError>;

impl Announcer<'_> {
    /// A run that was started in a thread needs no introduction there.
    fn subject(&self) -> String {
        let key = self.run.run_key.as_ref().filter(|_| self.run.origin.is_none());
        let ticket = self.flow.tracker().and_then(|_| self.tx.ticket_of_run(&self.run.id).ok().flatten());
        let name = ticket.map(|ticket| ticket.identifier).or(key.map(|key| key.join(" ")));
        format!("{}{}", self.run.flow, name.map(|name| format!(" {name}")).unwrap_or_default())
    }

    /// In a chat, one message for each pass, edited as the pass goes on.
    pub fn status(&self, board: &Board) -> Announced {
        let settled = self.settle_statuses(board)?;
        if self.flow.egress_for(Purpose::Status).next().is_none() {
            return Ok(settled);
        }
        let root = board.card(ROOT);
        let step = self.flow.station(&root.station).and_then(|station| station.role.as_deref());
        let step = step.unwrap_or(root.station.as_written());
        let (text, state) = match self.run.outcome {
            None => (format!("Working on it: {step}…"), "running".to_owned()),
            Some(outcome) => {
                let text = match outcome {
                    Outcome::Complete => "Done.".to_owned(),
                    Outcome::Held if board.only_asks() => "Waiting for an answer.".to_owned(),
                    Outcome::Held => format!("Paused at “{step}”: somebody has to look at it."),
                    Outcome::Parked if self.flow.station(&root.station).is_some_and(|it| it.work.uses_forge()) => {
                        format!("Waiting at “{step}”.")
                    }
                    Outcome::Parked => format!("Waiting at “{step}”, until the model can be used again."),
                    Outcome::Halted => "Stopped before the end. Somebody has to restart it.".to_owned(),
                    Outcome::Scrapped if root.reason.as_ref().is_some_and(|it| it.starts_with(NO_SELECTION)) => {
                        "Stopped, because the question got no answer.".to_owned()
                    }
                    Outcome::Scrapped => format!("Sorry, this did not get past “{step}”."),
                    Outcome::Escalated => format!("Gave up at “{step}”: somebody has to look at it."),
                    Outcome::Cancelled => format!("Stopped: {}.", self.run.reason.as_deref().unwrap_or("cancelled")),
                };
                (text, outcome.to_string())
            }
        };
        let delay = if self.run.outcome.is_some() { 0 } else { PROGRESS_DELAY_MS };
        Ok(self.show(self.run.passes, &text, &state, delay)? || settled)
    }

    /// The status of the pass that has yet to start.
    pub fn queued(&self) -> Announced {
        self.show(self.run.passes + 1, "Queued: this starts as soon as the work ahead of it is done.", "queued", 0)
    }

    pub fn not_started(&self) -> Announced {
        self.show(self.run.passes + 1, "Sorry, this could not be started.", "halted", 0)
    }

    fn show(&self, pass: u32, text: &str, state: &str, delay: Millis) -> Announced {
        let footer = format!("{}, pass {pass}: {state} (run {})", self.subject(), self.run.id);
        let body = Body { footer, pass_state: Some((pass, state.to_owned())), ..Body::saying(text) };
        let (name, mut any) = (status_name(pass), false);
        for to in self.flow.egress_for(Purpose::Status) {
            if to.is_pull_request() {
                any |= self.comment_progress(pass, text, delay)?;
            } else if to.is_chat() {
                any = true;
                self.add([to], Purpose::Status, &name, &body, None)?;
                self.tx.message_revise(self.run.seq, &name, &body, self.now + delay)?;
            } else if self.is_news(to, pass, state, &body)? {
                any |= self.add([to], Purpose::Status, &format!("{name}/{}/{state}", self.run.fence), &body, None)?;
            }
        }
        Ok(any)
    }

    /// Where nothing can be edited, a program hears of each change of state, and a mailbox only of the end.
    fn is_news(&self, to: &Address, pass: u32, state: &str, body: &Body) -> Announced {
        let is_mailbox = to.endpoint.as_ref().is_some_and(|it| matches!(it.transport, Transport::Email { .. }));
        if is_mailbox && !state.parse().is_ok_and(Outcome::concludes) {
            return Ok(false);
        }
        let earlier = self.tx.messages_named_like(self.run.seq, &format!("{}/", status_name(pass)))?;
        // One that stopped being true before its turn is settled without having been posted.
        let mut told = earlier.iter().filter(|it| it.state != SendState::Sent || it.posted.is_some());
        Ok(told.rfind(|it| it.to.target == to.target).is_none_or(|last| last.body.pass_state != body.pass_state))
    }

    /// Alerts if the driver has let go with an outcome that needs a person. An ask speaks for itself.
    pub fn outcome(&self, board: &Board) -> Announced {
        let (Run { id, passes, fence, .. }, reason) = (self.run, self.run.reason.as_deref().unwrap_or_default());
        let (name, what, advice) = match self.run.outcome {
            Some(Outcome::Held) if board.only_asks() => return Ok(false),
            Some(Outcome::Held) => (
                HELD_ALERTS,
                "is held",
                format!("Go on with `conduit retry --run {id}`, or end it with `conduit cancel --run {id}`."),
            ),
            Some(Outcome::Scrapped) => {
                ("alerts/scrapped/", "was scrapped", format!("`conduit logs {id}` shows its output."))
            }
            Some(Outcome::Escalated) => {
                ("alerts/escalated/", "has escalated", format!("`conduit journal {id}` shows each edge that it took."))
            }
            Some(Outcome::Halted) => {
                ("alerts/halted/", "has halted", format!("Go on with {}.", resume_command(self.run)))
            }
            // The listener brings its own runs back.
            Some(Outcome::Parked) if !self.run.managed => {
                ("alerts/parked/", "is parked", format!("Go on then with {}.", resume_command(self.run)))
            }
            Some(Outcome::Complete | Outcome::Cancelled | Outcome::Parked) | None => return Ok(false),
        };
        let (name, mut body) =
            (format!("{name}{fence}"), self.alert_body(&format!("pass {passes} {what}: {reason}"), &advice)?);
        if self.run.outcome == Some(Outcome::Held) {
            let button = |label: &str| Button {
                label: label.to_owned(),
                value: format!("{}:{id}:{name}", label.to_lowercase()),
            };
            body.buttons = vec![button("Retry"), button("Scrap")];
        }
        self.add(&self.alert_addresses()?, Purpose::Alerts, &name, &body, None)
    }

    /// Says this once in the run's life under this `name`.
    pub fn alert(&self, name: &str, what: &str, advice: &str) -> Announced {
        self.add(
            &self.alert_addresses()?,
            Purpose::Alerts,
            &format!("alerts/{name}"),
            &self.alert_body(what, advice)?,
            None,
        )
    }

    fn alert_body(&self, what: &str, advice: &str) -> Result<Body, StoreError> {
        let (seconds, spend) =
            (self.run.driven_ms as f64 / 1000.0, describe_spend(&self.tx.spend(Some(self.run.seq))?));
        let footer = format!("{advice}\nCost of this pass: {seconds:.1} s of work. The run has made {spend}.");
        Ok(Body { footer, ..Body::saying(format!("{}: {what}", self.subject())) })
    }

    pub fn alert_addresses(&self) -> Result<Vec<Address>, StoreError> {
        let mut addresses: Vec<Address> = self.flow.egress_for(Purpose::Alerts).cloned().collect();
        if addresses.is_empty() && self.run.managed {
            let shared = self.tx.flow_served(&self.run.flow)?.and_then(|served| served.alert_channel);
            addresses.push(shared.unwrap_or(Address::in_chat(LOG_CHANNEL, "")));
        }
        Ok(addresses)
    }

    /// A station that runs again is not heard from the same `place` unless it has something else to say than last time.
    pub fn hand_over(&self, purpose: Purpose, place: &str, bodies: &[Body]) -> Announced {
        let content = |body: &Body| (body.text.clone(), body.file.as_ref().map(|file| file.path.clone()));
        bodies.iter().enumerate().try_fold(false, |added, (index, body)| {
            let slot = serde_json::json!([place, body.file.as_ref().map(|file| (index, &file.name))]);
            let prefix = format!("{purpose}/{}/", sha256_hex(slot.to_string()));
            let earlier = self.tx.messages_named_like(self.run.seq, &prefix)?;
            if earlier.last().is_some_and(|last| content(&last.body) == content(body)) {
                return Ok(added);
            }
            let (comment, others): (Vec<_>, Vec<_>) =
                self.flow.egress_for(purpose).partition(|to| to.is_pull_request());
            let is_commented = !comment.is_empty() && body.file.is_none() && self.comment_part(&prefix, &body.text)?;
            Ok(self.add(others, purpose, &format!("{prefix}{}", earlier.len()), body, None)? || is_commented || added)
        })
    }

    pub fn ask(&self, ask: &Ask) -> Announced {
        let body = asks::body(ask, false, self.tx.events_are_waiting(self.run.seq)?);
        self.add(
            self.flow.egress_for(Purpose::Hitl),
            Purpose::Hitl,
            &asks::message_name(ask, false),
            &body,
            Some(&ask.token),
        )
    }

    fn add<'a>(
        &self,
        to: impl IntoIterator<Item = &'a Address>,
        purpose: Purpose,
        name: &str,
        body: &Body,
        ask: Option<&str>,
    ) -> Announced {
        to.into_iter().try_fold(false, |added, to| {
            Ok(self.tx.message_add(&NewMessage { run: Some(self.run), name, to, purpose, body, ask }, self.now)?
                || added)
        })
    }
}

fn status_name(pass: u32) -> String {
    format!("status/{pass}")
}

/// Corrects the status of a queued pass that will now never start.
pub(crate) fn unqueue(tx: &Tx, run: &Run, why: &str, now: Millis) -> Result<(), StoreError> {
    let footer = format!("{}, pass {}: cancelled (run {})", run.flow, run.passes + 1, run.id);
    let (name, pass_state) = (status_name(run.passes + 1), Some((run.passes + 1, Outcome::Cancelled.to_string())));
    let body = Body { footer, pass_state, ..Body::saying(format!("Not started: {why}.")) };
    tx.message_revise(run.seq, &name, &body, now)?;
    follow_up(tx, run.seq, &format!("{name}/"), &format!("{}/unqueued", run.fence), &body, now)
}

/// Takes the place of an edit outside chats: one more message wherever those named `prefix`… have gone.
pub(crate) fn follow_up(
    tx: &Tx,
    run: RunSeq,
    prefix: &str,
    suffix: &str,
    body: &Body,
    now: Millis,
) -> Result<(), StoreError> {
    for earlier in tx.messages_named_like(run, prefix)?.iter().filter(|it| !it.to.is_chat()) {
        let (run, name, ask) = (&tx.run_get(run)?, &format!("{prefix}{suffix}"), earlier.ask.as_deref());
        tx.message_add(
            &NewMessage { run: Some(run), name, to: &earlier.to, purpose: Purpose::Status, body, ask },
            now,
        )?;
    }
    Ok(())
}

/// Takes Retry and Scrap off the run's alerts, and says why. Returns whether any had them.
pub(crate) fn retire_buttons(tx: &Tx, run: RunSeq, why: &str, person: Option<&str>, now: Millis) -> Announced {
    let mut alerts = tx.messages_named_like(run, HELD_ALERTS)?;
    alerts.retain(|alert| alert.to.is_chat() && !alert.body.buttons.is_empty());
    for alert in &alerts {
        let body = Body { footer: why.to_owned(), person: person.map(str::to_owned), ..Body::saying(&alert.body.text) };
        tx.message_revise(run, &alert.name, &body, now)?;
    }
    Ok(!alerts.is_empty())
}
