//! How a card changes lane or status as work gets done. `setbacks`, `sifting`, `releasing` and `verify` add the other ways.

use std::collections::BTreeSet;

use conduit_flow::{Flow, OnDepScrap, Station, StationId, Target, Track, VisitResult};
use conduit_store::{Assignment, Card, CardId, Millis, Standing, State, millis};

use crate::board::{Board, Position, ROOT};
use crate::visit::Product;

pub(crate) const EFFECT_UNKNOWN: &str = "its effect may or may not have happened";

pub(crate) struct Moves<'a> {
    pub flow: &'a Flow,
    pub board: &'a mut Board,
    pub now: Millis,
}

/// Findings that differ only in order, case or spacing say the same.
fn gist(findings: &[String]) -> BTreeSet<String> {
    findings.iter().map(|finding| finding.to_lowercase().split_whitespace().collect::<Vec<_>>().join(" ")).collect()
}

impl Moves<'_> {
    /// From `intake` to its first station, keeping its place in a stagger.
    pub fn admit(&mut self, position: Position) {
        let (first, release_at) = (self.board.card(position).station.clone(), self.board.card(position).release_at);
        // A subflow's children, and a card that takes up a later stage, are entering no node.
        match self.flow.routing.as_ref().is_some_and(|routing| routing.nodes.contains_key(&first)) {
            true => self.enter_node(position, &first),
            false => self.arrive(position, &first),
        }
        self.board.update(position, |card| card.release_at = release_at);
    }

    pub fn arrive(&mut self, position: Position, station: &StationId) {
        self.enter(position, station);
        self.settle(position);
    }

    /// Begins a new visit, unless the last one here had no result: an effect that is in doubt has to keep its key.
    fn enter(&mut self, position: Position, station: &StationId) {
        let record = self.board.record_mut(position, station);
        if !std::mem::replace(&mut record.visit_open, true) {
            (record.visit, record.spent) = (record.visit + 1, Default::default());
        }
        if matches!(record.standing, Standing::Current | Standing::Skipped) {
            record.standing = Standing::Owed;
        }
        let joins = self.flow.station(station).is_some_and(|at| at.fan_in.is_some());
        self.board.update(position, |card| {
            (card.station, card.state) = (station.clone(), if joins { State::AwaitingChildren } else { State::Ready });
            (card.attempt, card.parks, card.release_at, card.reason, card.correction) = (0, 0, 0, None, None);
        });
    }

    /// Takes a ready card past the stations that it skips.
    fn settle(&mut self, position: Position) {
        let flow = self.flow;
        while let Some(station) = flow.station(&self.board.card(position).station)
            && self.board.card(position).state == State::Ready
            && let Some(to) = self.sift(position, station)
        {
            match to {
                Target::Station(next) => self.enter(position, next),
                end => self.go(position, end, || format!("the flow sends it to `{}`", end.as_str())),
            }
        }
    }

    pub fn set(&mut self, position: Position, state: State) {
        self.board.update(position, |card| card.state = state);
    }

    /// Stops the card in `state`, and says why.
    pub fn stop(&mut self, position: Position, state: State, reason: String) {
        self.board.note(self.now, if state == State::Scrapped { "scrapped" } else { "held" }, Some(position), &reason);
        self.board.update(position, |card| (card.state, card.reason) = (state, Some(reason)));
    }

    pub fn go(&mut self, position: Position, to: &Target, reason: impl FnOnce() -> String) {
        match to {
            Target::Station(station) => self.arrive(position, station),
            Target::Done => self.board.update(position, |card| (card.state, card.reason) = (State::Complete, None)),
            Target::Scrap => self.stop(position, State::Scrapped, reason()),
            Target::Hold => self.stop(position, State::Escalated, reason()),
            // A subflow's child is no walker.
            Target::Routes { has_failed: true, .. } if self.board.card(position).walk.is_none() => {
                self.stop(position, State::Scrapped, reason())
            }
            Target::Routes { node, has_failed } => self.leave(position, node, has_failed.then(reason)),
        }
    }

    pub fn orphan(&mut self, position: Position) {
        let state = if self.flow.on_dep_scrap == OnDepScrap::Scrap { State::Scrapped } else { State::Escalated };
        let scrapped = self.board.scrapped_dependency(position).map_or("a card", |card| card.id.as_str());
        self.stop(position, state, format!("it depends on {scrapped}, which was scrapped"));
    }

    /// Children at work finish their station first, and those that wait for a person are left to that person.
    pub fn scrap_wave(&mut self, reason: &str) {
        let is_idle = |card: &Card| card.position != ROOT && matches!(card.state, State::Ready | State::Waiting);
        for position in self.board.positions_where(is_idle) {
            self.stop(position, State::Scrapped, reason.to_owned());
        }
    }

    pub fn join(&mut self) {
        let origin = self.flow.fan_out_before(&self.board.card(ROOT).station);
        let children = origin.into_iter().flat_map(|origin| self.board.children_of(&origin.id));
        let dropped: Vec<&str> = children.filter(|it| it.state == State::Scrapped).map(|it| it.id.as_str()).collect();
        let detail = if dropped.is_empty() { String::new() } else { format!("without {}", dropped.join(", ")) };
        self.board.note(self.now, "joined", Some(ROOT), detail);
        self.set(ROOT, State::Ready);
        self.settle(ROOT);
    }

    /// Returns whether the card went on past the station.
    pub fn finish(&mut self, position: Position, station: &Station, mut product: Product) -> bool {
        let record = self.board.record_mut(position, &station.id);
        let findings = product.verdict.findings.clone();
        // A person may well have to say the same thing twice.
        let repeated = station.work.has_critic() && !findings.is_empty() && gist(&findings) == gist(&record.findings);
        let rejects = if repeated { u32::MAX } else { record.rejects };
        record.visit_open = false;
        if !product.reused {
            (record.findings, record.return_to) = (findings.clone(), product.verdict.return_to.clone());
            product.checkpoint.is_waived = !findings.is_empty();
        }
        let result = if product.verdict.rejects { VisitResult::Rejected } else { VisitResult::Passed };
        let kind = if product.reused { "reused".to_owned() } else { result.to_string() };
        let detail =
            if findings.is_empty() { format!("stamp {}", product.checkpoint.stamp()) } else { findings.join("; ") };
        self.board.note(self.now, &kind, Some(position), &detail);

        match station.route(result, rejects).map(|edge| (&edge.to, edge.traversals_max.is_some())) {
            Some((Target::Station(usual), true)) => {
                self.board.record_mut(position, &station.id).rejects += 1;
                self.send_back(position, &station.id, product.verdict.return_to.as_ref().unwrap_or(usual));
            }
            Some(_) if result == VisitResult::Passed || station.proceeds_at_cap => {
                return self.pass(position, station, product);
            }
            to => self.go(position, to.map_or(&Target::Hold, |edge| edge.0), || match station.rework_target() {
                _ if repeated => format!("no_progress: the same findings again: {detail}"),
                Some(_) if rejects == 0 => format!("rework_cap: {detail} (the check allows no rework)"),
                Some(_) => format!("rework_cap: {detail}"),
                None => format!("rejected: {detail}"),
            }),
        }
        false
    }

    fn pass(&mut self, position: Position, station: &Station, product: Product) -> bool {
        if let Some(Err(reason)) = product.children.map(|children| self.fan_out(station, children?)) {
            self.stop(position, State::Held, reason);
            return false;
        }
        let writes = product.checkpoint.writes.clone();
        let record = self.board.record_mut(position, &station.id);
        (record.standing, record.checkpoint) = (Standing::Current, Some(product.checkpoint));
        self.commit_writes(position, writes);
        self.go(position, station.onward(), || format!("the flow sends it to `{}`", station.onward().as_str()));
        true
    }

    fn fan_out(&mut self, station: &Station, children: Vec<(CardId, Assignment)>) -> Result<(), String> {
        let Some(fan_out) = &station.fan_out else { return Ok(()) };
        let is_taken = |card: &Card| {
            card.position == ROOT || card.assignment.origin.as_ref().is_some_and(|origin| *origin != station.id)
        };
        if let Some((id, _)) = children.iter().find(|(id, _)| self.board.find(id).is_some_and(is_taken)) {
            return Err(format!("child_id_collision: this pass already has a card named {id}"));
        }
        self.retire_children(&station.id, Standing::Stale);
        self.board.note(self.now, "fanned_out", Some(ROOT), format!("{} children", children.len()));
        let (now, stagger) = (self.now, millis(fan_out.stagger));
        let card = |((id, it), place): (_, Millis)| Card {
            release_at: if stagger > 0 { now + place * stagger } else { 0 },
            ..Card::new(ROOT, id, fan_out.child_entry.clone(), Assignment { origin: Some(station.id.clone()), ..it })
        };
        self.board.put_all(children.into_iter().zip(0..).map(card));
        Ok(())
    }

    /// Takes a fan-out's children out of play. A later proposal brings back those that it names.
    pub fn retire_children(&mut self, origin: &StationId, standing: Standing) {
        for position in self.board.positions_where(|card| card.assignment.origin.as_ref() == Some(origin)) {
            self.downgrade(position, standing, |_| true);
            for id in self.board.card(position).records.keys().cloned().collect::<Vec<_>>() {
                let is_detour = self.flow.station(&id).is_some_and(|station| station.track == Track::Detour);
                let record = self.board.record_mut(position, &id);
                // Work that is done afresh is judged afresh, and starts from what the parent has made.
                if is_detour || standing == Standing::Owed {
                    (record.rejects, record.findings) = (0, Vec::new());
                }
                if is_detour {
                    (record.standing, record.checkpoint) = (Standing::Owed, None);
                }
            }
            self.board.update(position, |card| {
                if !card.state.is_finished() {
                    (card.state, card.reason) = (State::Scrapped, Some("its parent went back".to_owned()));
                }
                card.assignment = Assignment { owned_paths: card.assignment.owned_paths.clone(), ..Default::default() };
            });
        }
    }

    /// Lowers the standing of the card's current checkpoints at the stations that `affected` picks.
    pub fn downgrade(&mut self, position: Position, standing: Standing, affected: impl Fn(&StationId) -> bool) {
        let records = self.board.card(position).records.iter();
        let current = records.filter(|(station, record)| record.standing == Standing::Current && affected(station));
        for station in current.map(|(station, _)| station.clone()).collect::<Vec<_>>() {
            self.board.record_mut(position, &station).standing = standing;
        }
    }

    /// Everything from `back` up to the gate is done again.
    pub fn send_back(&mut self, position: Position, gate: &StationId, back: &StationId) {
        let path: Vec<&Station> = self.flow.chain(back).take_while(|station| station.id != *gate).collect();
        self.downgrade(position, Standing::Owed, |id| path.iter().any(|station| station.id == *id));
        for station in path.iter().filter(|station| station.fan_out.is_some()) {
            self.retire_children(&station.id, Standing::Owed);
        }
        self.board.update(position, |card| card.rework_count += 1);
        self.arrive(position, back);
    }

    pub fn end_all(&mut self, reason: &str) {
        for position in self.board.positions_where(|card| !card.state.is_finished()) {
            let doubt = self.board.card(position).reason.as_ref().filter(|why| why.starts_with(EFFECT_UNKNOWN));
            let reason = doubt.map_or(reason.to_owned(), |_| format!("{reason}; {EFFECT_UNKNOWN}"));
            self.stop(position, State::Scrapped, reason);
        }
    }
}
