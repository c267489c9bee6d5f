//! On resume, finds the first station whose checkpoint no longer holds, and takes the card back there.

use conduit_flow::{Station, StationId};
use conduit_store::{Card, Checkpoint, Standing, State};

use crate::board::{Position, ROOT};
use crate::moves::Moves;

/// Says why a checkpoint no longer holds.
type Objection<'a> = &'a dyn Fn(&Checkpoint, &Station, &Card) -> Option<String>;

impl Moves<'_> {
    /// While a card is held, nothing is taken back: that could lead it past an effect that is in doubt.
    pub fn verify(&mut self, objection: Objection) {
        // With edges, the way that it came is not a line to go back along.
        if self.board.held.is_empty() && self.flow.routing.is_none() {
            self.verify_card(ROOT, &self.flow.entry().id, objection);
        }
    }

    /// Returns whether the card was taken back.
    fn verify_card(&mut self, position: Position, start: &StationId, objection: Objection) -> bool {
        if matches!(self.board.card(position).state, State::Waiting | State::Scrapped) {
            return false;
        }
        let mut children_went_back = false;
        let flow = self.flow;
        let mut next = flow.station(start);
        while let Some(station) = next {
            next = station.onward().station().and_then(|id| flow.station(id));
            let card = self.board.card(position);
            let record = card.records.get(&station.id).filter(|record| record.standing == Standing::Current);
            let is_here = card.station == station.id && card.state != State::Complete;
            if is_here {
                if children_went_back {
                    self.set(position, State::AwaitingChildren);
                }
                return false;
            }
            let was_skipped = card.records.get(&station.id).is_some_and(|record| record.standing == Standing::Skipped);
            let skip =
                station.skip.as_ref().filter(|skip| was_skipped && self.evaluate(position, skip).is_ok_and(|it| it.0));
            let why = match record.and_then(|record| record.checkpoint.as_ref()) {
                _ if children_went_back => Some("some of its children are being done again".to_owned()),
                _ if let Some(skip) = skip => {
                    next = skip.to.station().and_then(|id| flow.station(id));
                    continue;
                }
                Some(checkpoint) => objection(checkpoint, station, card),
                None => Some("it has not run yet".to_owned()),
            };
            if let Some(why) = why {
                self.take_back(position, station, why);
                return true;
            }
            children_went_back = self.verify_children(station, objection);
        }
        // A rebound flow may end before the station that the card had reached.
        if self.board.card(position).state != State::Complete {
            self.set(position, State::Complete);
        }
        false
    }

    fn verify_children(&mut self, origin: &Station, objection: Objection) -> bool {
        let Some(fan_out) = &origin.fan_out else { return false };
        let children: Vec<Position> = self.board.children_of(&origin.id).map(|child| child.position).collect();
        let flow = self.flow;
        let mut went_back = 0;
        for child in &children {
            // A variant that has been on the detour starts where it joined that.
            let mut detour = fan_out.detour_entry.iter().flat_map(|entry| flow.chain(entry)).map(|station| &station.id);
            let card = self.board.card(*child);
            let start = detour
                .find(|id| card.station == **id || card.records.get(id).is_some_and(|it| it.checkpoint.is_some()));
            went_back += usize::from(self.verify_card(*child, start.unwrap_or(&fan_out.child_entry), objection));
        }
        // Each waits its turn again, in case it depends on another that went back.
        for child in children.into_iter().filter(|_| went_back > 0) {
            let card = self.board.card(child);
            let is_pending = |id| self.board.find(id).is_some_and(|needed| needed.state != State::Complete);
            if card.state == State::Ready && card.assignment.depends_on.iter().any(is_pending) {
                self.set(child, State::Waiting);
            }
        }
        went_back > 0
    }

    /// Later checkpoints become stale rather than void, so those that do not depend on this station are reused.
    fn take_back(&mut self, position: Position, to: &Station, why: String) {
        let later: Vec<&Station> = self.flow.chain(&to.id).collect();
        self.downgrade(position, Standing::Stale, |id| later.iter().any(|station| station.id == *id));
        for station in later.iter().filter(|station| station.fan_out.is_some()) {
            self.retire_children(&station.id, Standing::Stale);
        }
        self.board.note(self.now, "invalidated", Some(position), why).station = Some(to.id.clone());
        // The state is as it was when the card first came there.
        let earlier = self.flow.chain(&self.flow.entry().id).take_while(|station| station.id != to.id);
        let checkpoints =
            earlier.filter_map(|station| self.board.card(position).records.get(&station.id)?.checkpoint.as_ref());
        let state = self.flow.state.initial().into_iter().chain(checkpoints.flat_map(|it| it.writes.clone())).collect();
        self.walk(position, |walk| walk.state = state);
        self.arrive(position, &to.id);
    }
}
