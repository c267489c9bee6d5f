//! Keeps a card's walk in step with its ticket. Where the two disagree, the tracker wins.

use conduit_flow::{BRANCH_KEY, Flow, Ticket, fold};
use conduit_store::{Card, Millis, Outcome, PassKey, Run, State, StoreError, Tx, Walk};
use serde::Deserialize;

use crate::board::{Position, ROOT};
use crate::error::Result;
use crate::input::pass_input;
use crate::pass::Pass;
use crate::visit::Sight;

/// What the tracker's source puts in an event.
#[derive(Default, Deserialize)]
#[serde(default)]
pub(crate) struct Dispatch {
    pub issue: Option<Ticket>,
    attempt: Option<u32>,
}

/// Of the run's latest pass.
pub(crate) fn dispatch_of(tx: &Tx, run: &Run, flow: &Flow) -> Result<Dispatch> {
    let input = flow.tracker().map(|_| pass_input(tx, run, run.latest_pass())).transpose()?.flatten();
    let text = input.as_deref().and_then(|bytes| conduit_flow::decode_text(bytes).ok());
    Ok(text.and_then(|text| serde_json::from_str(&text).ok()).unwrap_or_default())
}

fn fresh(flow: &Flow, ticket: Option<Ticket>, attempt: u32) -> Option<Box<Walk>> {
    Some(Box::new(Walk { state: flow.state.initial(), ticket, attempt, ..Walk::default() }))
}

/// The entry card of the pass before, if that broke at a node and the new one can take up from there.
fn checkpoint(tx: &Tx, run: &Run, flow: &Flow, ticket: &Ticket) -> Result<Option<Card>, StoreError> {
    let earlier = PassKey { number: run.passes - 1, ..run.latest_pass() };
    if earlier.number == 0 || flow.routing.is_none() || tx.pass_get(earlier)?.outcome != Some(Outcome::Scrapped) {
        return Ok(None);
    }
    let still_holds = |card: &Card| {
        let is_unmoved = |walk: &Walk| walk.ticket.as_ref().is_some_and(|old| fold(&old.state) == fold(&ticket.state));
        card.walk.as_deref().is_some_and(|walk| walk.branches.is_empty() && is_unmoved(walk))
            && flow.station(&card.station).is_some()
    };
    Ok(tx.cards_of(earlier)?.into_iter().next().filter(still_holds))
}

impl Pass {
    /// Gives the entry card its walk, or after a rebind the keys that it lacks.
    pub fn begin_walk(&mut self, tx: &Tx, had_workspace: bool, now: Millis) -> Result<()> {
        let flow = std::sync::Arc::clone(&self.flow);
        if flow.routing.is_none() && flow.state.0.is_empty() && flow.tracker().is_none() {
            return Ok(());
        }
        if self.board.card(ROOT).walk.is_none() {
            let Dispatch { issue, attempt } = dispatch_of(tx, &self.run, &flow)?;
            let saved = issue.as_ref().filter(|_| had_workspace).map(|it| checkpoint(tx, &self.run, &flow, it));
            let mut walk = fresh(&flow, issue, attempt.unwrap_or(1));
            if let Some((new, Card { station, walk: Some(old), .. })) = walk.as_mut().zip(saved.transpose()?.flatten())
            {
                **new = Walk { ticket: new.ticket.take(), attempt: new.attempt, ..*old };
                self.board.update(ROOT, |card| card.station = station);
                self.board.note(now, "taken_up", Some(ROOT), "where the last pass failed");
            }
            self.board.update(ROOT, |card| card.walk = walk);
        }
        let is_fit = |name: &String, value: &_| flow.state.0.get(name).is_some_and(|key| key.kind.admits(value));
        self.moves(now).walk(ROOT, |walk| {
            let kept = std::mem::replace(&mut walk.state, flow.state.initial());
            walk.state.extend(kept.into_iter().filter(|(name, value)| is_fit(name, value)));
        });
        Ok(())
    }

    /// A move that the tracker had yet to hear of when it was asked counts as made.
    fn as_moved(&self, tx: &Tx, ticket: Ticket, asked_at: Millis) -> Result<Ticket> {
        Ok(Ticket { state: self.state_on_its_way(tx, asked_at)?.unwrap_or(ticket.state), ..ticket })
    }

    /// Before the card's next edge is chosen.
    pub fn take_sight(&mut self, tx: &Tx, position: Position, sight: Sight, now: Millis) -> Result<()> {
        let ticket = sight.ticket.map(|ticket| self.as_moved(tx, ticket, sight.at)).transpose()?;
        self.moves(now).walk(position, |walk| {
            walk.ticket = ticket.or(walk.ticket.take());
            walk.state.extend(sight.branch.map(|branch| (BRANCH_KEY.to_owned(), branch.into())));
        });
        Ok(())
    }

    /// On a resume: if the ticket has been moved since the card's last step, the card starts again.
    pub fn check_against(&mut self, tx: &Tx, ticket: Ticket, asked_at: Millis, now: Millis) -> Result<()> {
        let (root, ticket) = (self.board.card(ROOT), self.as_moved(tx, ticket, asked_at)?);
        // A held card may stand for an effect that is in doubt.
        let is_free = !root.state.is_finished() && self.board.held.is_empty();
        let Some(walk) = root.walk.as_deref().filter(|_| is_free) else { return Ok(()) };
        // The edge's own move may have been refused.
        let has_seen = |walk: &Walk| {
            walk.ticket
                .iter()
                .map(|old| &old.state)
                .chain(&walk.routed_on)
                .any(|state| fold(state) == fold(&ticket.state))
        };
        let branches = walk.branches.iter().filter_map(|id| self.board.find(id)?.walk.as_deref());
        if !branches.chain([walk]).any(has_seen) {
            let why = format!("{} has been moved to {}", ticket.identifier, ticket.state);
            self.start_again(Some(ticket), why, now);
        }
        Ok(())
    }

    pub fn start_again(&mut self, ticket: Option<Ticket>, why: String, now: Millis) {
        let attempt = self.board.card(ROOT).walk.as_ref().map_or(1, |walk| walk.attempt);
        let (entry, walk) = (self.flow.start().clone(), fresh(&self.flow, ticket, attempt));
        self.board.note(now, "invalidated", Some(ROOT), format!("{why}, so the card starts again"));
        for position in self.board.positions_where(|card| !card.state.is_finished()) {
            let left = self.board.card(position).station.clone();
            self.board.record_mut(position, &left).visit_open = false;
            self.moves(now).set(position, State::Scrapped);
        }
        self.board.update(ROOT, |card| (card.station, card.state, card.walk) = (entry, State::Waiting, walk));
    }
}
