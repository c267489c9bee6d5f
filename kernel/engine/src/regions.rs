//! Parallel regions: how branches part, each with a copy of the walk, and meet again.

use conduit_flow::{JoinWhen, REVISIONS_KEY, StationId};
use conduit_store::{Assignment, Card, State, Walk};
use serde_json::Value;

use crate::board::{Position, ROOT};
use crate::moves::Moves;

impl Moves<'_> {
    pub fn part(&mut self, from: &StationId, branches: &[StationId], join: &StationId) {
        let copy = self.board.card(ROOT).walk.as_deref().map(|walk| Walk {
            spent_edges: Default::default(),
            spent_at: None,
            ..walk.clone()
        });
        let card = |first: &StationId| {
            let assignment = Assignment { origin: Some(from.clone()), ..Assignment::default() };
            let id = format!("branch {first}").parse().ok()?;
            Some(Card { walk: copy.clone().map(Box::new), ..Card::new(ROOT, id, first.clone(), assignment) })
        };
        let cards: Vec<Card> = branches.iter().filter_map(card).collect();
        self.walk(ROOT, |walk| walk.branches = cards.iter().map(|card| card.id.clone()).collect());
        self.board.put_all(cards);
        self.board.update(ROOT, |card| (card.station, card.state) = (join.clone(), State::AwaitingChildren));
    }

    /// The positions of the branches that the entry card waits for.
    pub fn branches(&self) -> Vec<Position> {
        let ids = self.board.card(ROOT).walk.iter().flat_map(|walk| &walk.branches);
        ids.filter_map(|id| self.board.find(id)).map(|card| card.position).collect()
    }

    /// Once every branch has ended. Only one that has succeeded adds to the state.
    pub fn meet(&mut self) {
        let join = self.board.card(ROOT).station.clone();
        let branches: Vec<Card> = self.branches().into_iter().map(|it| self.board.card(it).clone()).collect();
        let failed: Vec<&Card> = branches.iter().filter(|card| card.state != State::Complete).collect();
        let rule =
            self.flow.routing.as_ref().and_then(|it| it.nodes.get(&join)).map(|it| it.join_when).unwrap_or_default();
        let is_met = match rule {
            JoinWhen::AllSuccess => failed.is_empty(),
            JoinWhen::OneSuccess => failed.len() < branches.len(),
            JoinWhen::AllDone => true,
        };
        let before = self.board.card(ROOT).walk.as_deref().cloned().unwrap_or_default();
        let mut merged = Walk { branches: Vec::new(), ..before.clone() };
        for (card, walk) in branches.iter().filter_map(|card| Some((card, card.walk.as_deref()?))) {
            merge(&mut merged, walk, &before, is_met && card.state == State::Complete);
        }
        let reasons = failed.iter().map(|card| format!("{}: {}", card.id, card.reason.as_deref().unwrap_or_default()));
        let reasons = reasons.collect::<Vec<_>>().join("; ");
        let unmet = (!is_met).then(|| format!("join_when: {rule} is not met; {reasons}"));
        let problem = unmet.or(conduit_flow::check_size(&merged.state).err());
        if problem.is_some() {
            merged.state = before.state.clone();
        }
        self.walk(ROOT, |walk| *walk = merged);
        self.board.note(self.now, "joined", Some(ROOT), reasons);
        if problem.is_none() {
            return self.enter_node(ROOT, &join);
        }
        self.leave(ROOT, &join, problem);
        // A retry has to run the branches again, and not go on without them.
        if self.board.card(ROOT).state == State::Scrapped && self.board.card(ROOT).station == join {
            let gave_up = failed.iter().any(|card| card.walk.as_ref().is_some_and(|walk| walk.is_escalated));
            self.walk(ROOT, |walk| {
                (walk.branches, walk.is_escalated) = (before.branches, walk.is_escalated || gave_up)
            });
        }
    }
}

/// `before` is the walk that the branch was copied from.
fn merge(merged: &mut Walk, branch: &Walk, before: &Walk, takes_writes: bool) {
    let written = branch.written.iter().filter(|_| takes_writes);
    merged.state.extend(written.filter_map(|key| Some((key.clone(), branch.state.get(key)?.clone()))));
    let revisions = |walk: &Walk| walk.state.get(REVISIONS_KEY).and_then(Value::as_u64).unwrap_or(0);
    if !branch.written.contains(REVISIONS_KEY) && revisions(branch) > revisions(before) {
        merged
            .state
            .insert(REVISIONS_KEY.to_owned(), (revisions(merged) + revisions(branch) - revisions(before)).into());
    }
    let own = branch.nodes.iter().filter(|(id, history)| before.nodes.get(*id) != Some(*history));
    merged.nodes.extend(own.map(|(id, history)| (id.clone(), history.clone())));
    let taken = branch.traversals.iter().filter(|(name, count)| before.traversals.get(*name) != Some(*count));
    merged.traversals.extend(taken.map(|(name, count)| (name.clone(), *count)));
    if branch.ticket != before.ticket {
        merged.ticket = branch.ticket.clone();
    }
}
