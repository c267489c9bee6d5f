//! What a run has to say to its tracker. It goes through the outbox, in order.

use std::time::Duration;

use conduit_flow::{Address, Api, Builtin, Endpoint, Purpose, Tracker, Transport, Work, fold};
use conduit_store::{Body, Message, Millis, NewMessage, NodeStatus, Run, RunSeq, SendState, StoreError, Tx};
use serde::{Deserialize, Serialize};

use crate::board::{ROOT, Transition};
use crate::error::Result;
use crate::pass::Pass;

const MOVES: &str = "ticket/move/";
const COMMENTS: &str = "ticket/comment/";

/// The details of a message that moves a ticket. One without them is a comment.
#[derive(Serialize, Deserialize)]
pub struct Move {
    /// Where the ticket was believed to be.
    pub from: String,
    pub to: String,
}

impl Move {
    pub fn of(message: &Message) -> Option<Self> {
        Self::deserialize(message.body.details.as_ref()?).ok()
    }
}

/// Writes to one run's ticket. Each method returns whether there is something new to send.
pub(crate) struct Pen<'a> {
    tx: &'a Tx<'a>,
    run: &'a Run,
    to: Address,
    now: Millis,
}

impl<'a> Pen<'a> {
    pub fn new(tx: &'a Tx, run: &'a Run, tracker: &Tracker, ticket_id: &str, now: Millis) -> Self {
        let transport = Transport::Api(Api::Tracker(tracker.access.clone()));
        let endpoint = Some(Endpoint { transport, timeout: Duration::ZERO });
        Self { tx, run, to: Address { kind: "tracker".to_owned(), target: ticket_id.to_owned(), endpoint }, now }
    }

    pub fn shift(&self, change: &Move) -> Result<bool, StoreError> {
        let prefix = format!("{MOVES}{}/", self.run.passes);
        let name = format!("{prefix}{}", self.tx.messages_named_like(self.run.seq, &prefix)?.len());
        let text = format!("move to {}", change.to);
        self.add(&name, &Body { details: Some(serde_json::json!(change)), ..Body::saying(text) })
    }

    /// Once in the run's life under this `name`.
    pub fn comment(&self, name: &str, text: &str) -> Result<bool, StoreError> {
        self.add(&format!("{COMMENTS}{name}"), &Body::saying(text))
    }

    fn add(&self, name: &str, body: &Body) -> Result<bool, StoreError> {
        let message = NewMessage { run: Some(self.run), name, to: &self.to, purpose: Purpose::Errand, body, ask: None };
        self.tx.message_add(&message, self.now)
    }
}

/// Oldest first.
pub(crate) fn moves_of(tx: &Tx, run: RunSeq, pass: u32) -> Result<Vec<(Move, Message)>, StoreError> {
    let messages = tx.messages_named_like(run, &format!("{MOVES}{pass}/"))?;
    Ok(messages.into_iter().filter_map(|message| Some((Move::of(&message)?, message))).collect())
}

pub(crate) fn has_unsent_move(tx: &Tx, run: RunSeq) -> Result<bool, StoreError> {
    Ok(tx.messages_named_like(run, MOVES)?.iter().any(|message| message.next_at.is_some()))
}

/// Whether the tracker had neither made nor refused the move at `moment`.
pub(crate) fn was_on_its_way(message: &Message, moment: Millis) -> bool {
    message.next_at.is_some() || (message.posted.is_some() && message.deadline >= moment)
}

/// Where a ticket may be that is `believed` to be somewhere after `moves`, since the last of them may have been refused.
pub(crate) fn states_after(moves: &[(Move, Message)], believed: &str) -> Vec<String> {
    let mut states = vec![believed.to_owned()];
    for (change, message) in moves.iter().rev() {
        if message.state != SendState::Failed || states.last().is_none_or(|state| fold(state) != fold(&change.to)) {
            break;
        }
        states.push(change.from.clone());
    }
    states
}

/// The states from which the move in `message` may be made. In any other, somebody else has moved the ticket since.
pub fn states_before(tx: &Tx, message: &Message) -> Result<Vec<String>, StoreError> {
    let Some(Move { from, .. }) = Move::of(message) else { return Ok(Vec::new()) };
    let mut earlier = moves_of(tx, message.pass.run, message.pass.number)?;
    earlier.truncate(earlier.iter().take_while(|(_, other)| other.name != message.name).count());
    Ok(states_after(&earlier, &from))
}

/// Says on the ticket, once for each state, that it could not be moved there.
pub fn explain_refusal(tx: &Tx, message: &Message, now: Millis) -> Result<(), StoreError> {
    let Some(Move { to, .. }) = Move::of(message) else { return Ok(()) };
    let (run, why) = (tx.run_get(message.pass.run)?, message.error.as_deref().unwrap_or_default());
    let text =
        format!("Conduit could not move this ticket to \"{to}\", so somebody has to do that by hand.\n\nCause: {why}");
    Pen { tx, run: &run, to: message.to.clone(), now }.comment(&format!("refused/{}", fold(&to)), &text).map(drop)
}

/// Each that writes returns whether there is something new to send.
impl Pass {
    fn pen<'a>(&'a self, tx: &'a Tx, now: Millis) -> Option<Pen<'a>> {
        let ticket = self.board.card(ROOT).walk.as_ref()?.ticket.as_ref()?;
        Some(Pen::new(tx, &self.run, self.flow.tracker()?, &ticket.id, now))
    }

    pub fn move_ticket(&mut self, tx: &Tx, Transition { position, from, to }: Transition, now: Millis) -> Result<bool> {
        let change = Move { from, to };
        if self.would_bring_back(tx, &change)? {
            let why = format!("somebody has put the ticket in {}, so it is left there", change.from);
            self.board.note(now, "ticket_not_moved", Some(position), why);
            return Ok(false);
        }
        self.board.note(now, "ticket_moved", Some(position), format!("from {} to {}", change.from, change.to));
        Ok(self.pen(tx, now).map_or(Ok(false), |pen| pen.shift(&change))?)
    }

    /// Whether somebody else has taken the ticket out of its active states, and no poll has stopped the pass yet. From one
    /// terminal state to another is no return if the pass's merge may have closed it.
    fn would_bring_back(&self, tx: &Tx, Move { from, to }: &Move) -> Result<bool> {
        let Some(tracker) = self.flow.tracker().filter(|_| self.run.managed) else { return Ok(false) };
        if tracker.is_active(from) || (tracker.is_terminal(from) && tracker.is_terminal(to) && self.has_merged()) {
            return Ok(false);
        }
        let moves = moves_of(tx, self.run.seq, self.run.passes)?;
        Ok(!moves.iter().any(|(own, _)| fold(&own.to) == fold(from)))
    }

    fn has_merged(&self) -> bool {
        let is_merge = |id| {
            self.flow.station(id).is_some_and(|station| matches!(station.work, Work::Builtin(Builtin::MergePr(_))))
        };
        let walks = self.board.positions_where(|_| true).into_iter().filter_map(|it| self.board.card(it).walk.as_ref());
        walks.flat_map(|walk| &walk.nodes).any(|(id, node)| node.status == Some(NodeStatus::Success) && is_merge(id))
    }

    /// Once in the run's life under this `name`.
    pub fn comment(&self, tx: &Tx, name: &str, text: &str, now: Millis) -> Result<bool> {
        Ok(self.pen(tx, now).map_or(Ok(false), |pen| pen.comment(name, text))?)
    }

    /// The state of the pass's latest transition, if the tracker had neither made nor refused it at `moment`.
    pub fn state_on_its_way(&self, tx: &Tx, moment: Millis) -> Result<Option<String>> {
        let latest = moves_of(tx, self.run.seq, self.run.passes)?.pop();
        Ok(latest.filter(|(_, message)| was_on_its_way(message, moment)).map(|(change, _)| change.to))
    }
}
