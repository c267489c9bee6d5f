//! What a person's retry does to the cards that have stopped.

use conduit_flow::{Flow, Station, Target};
use conduit_store::{Card, Standing, State};

use crate::board::{Board, Position, ROOT};
use crate::moves::Moves;
use crate::sifting::{NOT_APPROVED, UNDECIDED};

impl Moves<'_> {
    /// A person has asked for held, parked and scrapped cards to go on.
    pub fn release_all(&mut self, assume_done: bool) {
        for position in releasable(self.flow, self.board) {
            let card = self.board.card(position);
            let is_effect = self.flow.station(&card.station).filter(|station| station.effectful);
            let vouched = is_effect.filter(|_| assume_done && card.state == State::Held && card.record().is_some());
            self.board.note(self.now, "released", Some(position), vouched.map_or("", |_| "its effect is assumed done"));
            self.release(position);
            if let Some(station) = vouched {
                self.board.record_mut(position, &station.id).standing = Standing::Vouched;
            }
        }
    }

    pub fn release(&mut self, position: Position) {
        if self.renew_walk(position) {
            return;
        }
        let card = self.board.card(position);
        let (id, state) = (card.station.clone(), card.state);
        let is_done = |id| self.board.find(id).is_some_and(|needed| needed.state == State::Complete);
        let Some(record) = card.record().cloned().filter(|_| card.assignment.depends_on.iter().all(is_done)) else {
            return self.board.update(position, |card| (card.state, card.reason) = (State::Waiting, None));
        };
        if state == State::Ready {
            return self.board.update(position, |card| (card.parks, card.release_at, card.reason) = (0, 0, None));
        }
        let station = self.flow.station(&id);
        let was_undecided = self.board.card(position).reason.as_ref().is_some_and(|why| why.starts_with(UNDECIDED));
        if was_undecided
            && station.and_then(|it| it.skip.as_ref()).is_some_and(|it| self.evaluate(position, it).is_err())
        {
            self.set(position, State::Ready);
            return station.into_iter().for_each(|station| self.await_approval(position, station));
        }
        let awaits_approval =
            self.board.card(position).reason.as_ref().is_some_and(|why| why.starts_with(NOT_APPROVED));
        while let Some((judged, gate)) =
            station.filter(|_| awaits_approval).and_then(|it| self.unapproving(position, it))
        {
            self.board.record_mut(judged, gate).checkpoint.iter_mut().for_each(|it| it.is_waived = false);
        }
        // After a rebind, the check may no longer lead to the station that it blamed.
        let blamed = record.return_to.as_ref().filter(|id| station.is_some_and(|it| it.returns.contains(id)));
        let back = blamed.or(station.and_then(Station::rework_target));
        let entry = self.board.record_mut(position, &id);
        entry.rejects = 0;
        match (record.standing, back) {
            // It had passed the station, and was held only so that somebody would look.
            (Standing::Current | Standing::Skipped, _) if state == State::Escalated => {
                self.go(position, &Target::Done, String::new)
            }
            (Standing::Current, _) => self.arrive(position, &id),
            (_, Some(back)) if state != State::Held && !record.findings.is_empty() && !record.visit_open => {
                self.send_back(position, &id, back)
            }
            _ => {
                (entry.standing, entry.findings) = (Standing::Owed, Vec::new());
                let Card { attempt, correction, .. } = self.board.card(position).clone();
                self.arrive(position, &id);
                // The attempt that was held goes on, since its reply may have been paid for and saved.
                if state == State::Held
                    && station.is_some_and(|it| it.work.model().is_some() && !it.effectful && attempt < it.attempts_max)
                {
                    self.board.update(position, |card| (card.attempt, card.correction) = (attempt, correction));
                }
            }
        }
    }
}

/// Children count only while their parent still waits for them.
pub(crate) fn releasable(flow: &Flow, board: &Board) -> Vec<Position> {
    let root = board.card(ROOT);
    let awaited = flow.fan_out_before(&root.station).map(|station| &station.id);
    let matters = |card: &Card| {
        let is_awaited = awaited.is_some() && card.assignment.origin.as_ref() == awaited;
        card.position == ROOT || (is_awaited && !matches!(root.state, State::Ready | State::Working | State::Complete))
    };
    let is_parked = |card: &Card| card.state == State::Ready && card.parks > 0;
    board.positions_where(|card| {
        card.state.is_held() || is_parked(card) || (card.state == State::Scrapped && matters(card))
    })
}
