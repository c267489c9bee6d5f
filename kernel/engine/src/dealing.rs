//! What a run tells its forge through the outbox: commits' statuses, and one comment on its pull request.

use conduit_flow::{Address, Api, CommitState, Endpoint, ForgeSettings, Purpose, Transport, Values};
use conduit_store::{Body, Dealings, Head, Millis, NewMessage, Outcome, StoreError, Tx};
use serde::{Deserialize, Serialize};

use crate::announce::Announcer;
use crate::board::{Board, Position};
use crate::error::Result;
use crate::pass::{Pass, Step};

/// Of each part of the comment, which is more than the whole of one can show.
const PART_BYTES_MAX: usize = 256 << 10;

/// The details of an errand to a forge.
#[derive(Serialize, Deserialize)]
pub enum ForgeErrand {
    Status { repo: String, sha: String, context: String, state: CommitState },
    Comment { repo: String, number: u64 },
}

/// From a builtin, which goes on once it is stored.
pub(crate) enum Deed {
    Record(Box<dyn FnOnce(&mut Dealings) + Send>),
    /// On the event's commit, once under this name.
    Status {
        name: String,
        context: String,
        state: CommitState,
        text: String,
    },
    /// For the state, though the station is about to fail.
    Findings(Values),
    /// It is about to be put off, and has a bound of its own on that.
    Wait(String, Millis),
}

impl Pass {
    /// Before a pass's first station, and again on each resume.
    pub fn adopt_event(&self, tx: &Tx, event: Option<Head>) -> Result<(), StoreError> {
        tx.dealings_change(&self.run.id, |dealings| {
            // A pass that crashed before its first station gives its number to the next.
            if dealings.pass != self.run.passes || dealings.event != event {
                // An approval of the last commit says nothing of this one.
                dealings.verified.take_if(|_| event.is_some());
                (dealings.statuses, dealings.delivered, dealings.progress) = Default::default();
                (dealings.pass, dealings.event) = (self.run.passes, event);
            }
        })
    }

    pub fn deal(&mut self, tx: &Tx, position: Position, deed: Deed, now: Millis, step: &mut Step) -> Result<()> {
        let id = &self.run.id;
        match deed {
            Deed::Record(change) => {
                tx.dealings_change(id, change)?;
                step.must_sync = true;
            }
            Deed::Status { name, context, state, text } => {
                let dealings = tx.dealings_change(id, |dealings| {
                    dealings.statuses.insert(context.clone(), state);
                    dealings.clone()
                })?;
                let announcer = Announcer { tx, run: &self.run, flow: &self.flow, now };
                step.announced |= announcer.commit_status(&dealings, &name, &context, state, &text)?;
            }
            Deed::Findings(writes) => {
                let state = self.board.card(position).walk.iter().flat_map(|walk| walk.state.clone());
                if conduit_flow::check_size(&state.chain(writes.clone()).collect()).is_ok() {
                    self.moves(now).commit_writes(position, writes);
                    // Or the failure would take them back.
                    self.moves(now).walk(position, |walk| walk.replaced.clear());
                }
            }
            Deed::Wait(what, since) => {
                tx.dealings_change(id, |dealings| dealings.waiting = Some((what, since)))?;
                self.board.update(position, |card| card.parks = 0);
            }
        }
        Ok(())
    }
}

/// Each method returns whether there is something new to send.
impl Announcer<'_> {
    fn errand(&self, forge: &ForgeSettings, name: &str, target: &str, body: &Body) -> Result<bool, StoreError> {
        let transport = Transport::Api(Api::Forge(forge.access.clone()));
        let endpoint = Some(Endpoint { transport, timeout: Default::default() });
        let to = &Address { kind: "forge".to_owned(), target: target.to_owned(), endpoint };
        let message = NewMessage { run: Some(self.run), name, to, purpose: Purpose::Errand, body, ask: None };
        self.tx.message_add(&message, self.now)
    }

    fn commit_status(
        &self,
        dealings: &Dealings,
        name: &str,
        context: &str,
        state: CommitState,
        text: &str,
    ) -> Result<bool, StoreError> {
        let Some((forge, Head { repo, sha, .. })) = self.flow.forge().zip(dealings.event.clone()) else {
            return Ok(false);
        };
        let text = if text.is_empty() { format!("{state} (run {})", self.run.id) } else { text.to_owned() };
        let (target, footer) =
            (format!("{repo}@{}", &sha[..sha.floor_char_boundary(12)]), format!("{context}: {state}"));
        let details = serde_json::json!(ForgeErrand::Status { repo, sha, context: context.to_owned(), state });
        let body = Body { details: Some(details), footer, ..Body::saying(text) };
        self.errand(forge, &format!("forge/status/{name}"), &target, &body)
    }

    /// A status is pending only while its pass will go on without anybody's help, or waits for an answer.
    pub(crate) fn settle_statuses(&self, board: &Board) -> Result<bool, StoreError> {
        let Some(outcome) = self.run.outcome.filter(|_| self.flow.uses_forge()) else { return Ok(false) };
        let (state, text) = match outcome {
            Outcome::Parked => return Ok(false),
            Outcome::Held if board.only_asks() => return Ok(false),
            Outcome::Scrapped | Outcome::Escalated => (CommitState::Failure, "It did not pass".to_owned()),
            Outcome::Complete => (CommitState::Error, "The flow ended without a verdict".to_owned()),
            Outcome::Held | Outcome::Halted => (CommitState::Error, "Somebody has to look at the run".to_owned()),
            Outcome::Cancelled => {
                (CommitState::Error, format!("Stopped: {}", self.run.reason.as_deref().unwrap_or("cancelled")))
            }
        };
        let (dealings, text) = (self.tx.dealings(&self.run.id)?, format!("{text} (run {})", self.run.id));
        let pending = dealings.statuses.iter().filter(|(_, state)| **state == CommitState::Pending);
        pending.filter(|_| dealings.pass == self.run.passes).try_fold(false, |any, (context, _)| {
            let name = format!("{}/{outcome}/{context}", self.run.fence);
            Ok(self.commit_status(&dealings, &name, context, state, &text)? || any)
        })
    }

    pub(crate) fn comment_progress(&self, pass: u32, text: &str, delay: Millis) -> Result<bool, StoreError> {
        self.revise_comment(pass, delay, |dealings| dealings.progress = text.to_owned())
    }

    /// What comes from the same `place` again replaces what came before.
    pub(crate) fn comment_part(&self, place: &str, text: &str) -> Result<bool, StoreError> {
        let text = text[..text.floor_char_boundary(PART_BYTES_MAX)].trim().to_owned();
        self.revise_comment(self.run.passes, 0, |Dealings { delivered, .. }| {
            match delivered.iter_mut().find(|(known, _)| known == place) {
                Some((_, old)) => *old = text,
                None => delivered.push((place.to_owned(), text)),
            }
        })
    }

    fn revise_comment(&self, pass: u32, delay: Millis, change: impl FnOnce(&mut Dealings)) -> Result<bool, StoreError> {
        let changed = self.tx.dealings_change(&self.run.id, |dealings| {
            (dealings.pass == pass).then(|| {
                change(dealings);
                dealings.clone()
            })
        })?;
        let Some((forge, dealings)) = self.flow.forge().zip(changed) else { return Ok(false) };
        let head = dealings.verified.or(dealings.event).filter(|head| forge.allows(&head.repo));
        let Some(Head { repo, sha, number: Some(number), .. }) = head else { return Ok(false) };
        let heading = format!("{} at {}: {}", self.run.flow, &sha[..sha.floor_char_boundary(12)], dealings.progress);
        let parts = dealings.delivered.iter().map(|(_, text)| text.as_str());
        let text = Vec::from_iter([heading.trim_end_matches([':', ' '])].into_iter().chain(parts)).join("\n\n");
        let target = format!("{repo}#{number}");
        let body =
            Body { details: Some(serde_json::json!(ForgeErrand::Comment { repo, number })), ..Body::saying(text) };
        let name = format!("forge/comment/{target}");
        self.errand(forge, &name, &target, &body)?;
        self.tx.message_revise(self.run.seq, &name, &body, self.now + delay).map(|()| true)
    }
}
