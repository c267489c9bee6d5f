//! One pass's cards in memory, indexed so that planning a step does not look at every card.
//!
//! A run has one driver, and only it writes cards, so this is read once and written through.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use conduit_flow::StationId;
use conduit_store::{Card, CardId, Entry, Millis, PassKey, Record, Run, State, StoreError, Tx};

pub(crate) type Position = u32;
pub(crate) const ROOT: Position = 0;

pub(crate) struct Board {
    pub key: PassKey,
    cards: Vec<Card>,
    positions: HashMap<CardId, Position>,
    dependencies: Vec<Vec<Position>>,
    dependents: Vec<Vec<Position>>,
    /// For each card, how many of its dependencies are done, and how many are scrapped.
    settled: Vec<[usize; 2]>,
    pub finished: usize,
    /// By station, soonest release first.
    pub ready: BTreeMap<StationId, BTreeSet<(Millis, Position)>>,
    pub working: BTreeSet<Position>,
    pub held: BTreeSet<Position>,
    /// Waiting cards whose dependencies are all done.
    pub unblocked: BTreeSet<Position>,
    /// Waiting cards with a dependency that was scrapped.
    pub orphaned: BTreeSet<Position>,
    changed_cards: BTreeSet<Position>,
    changed_records: BTreeSet<(Position, StationId)>,
    /// For the journal, once the step has been stored.
    pub notes: Vec<Entry>,
    /// For the outbox, in the same step.
    pub transitions: Vec<Transition>,
}

pub(crate) struct Transition {
    pub position: Position,
    pub from: String,
    pub to: String,
}

/// The card as a count of those done and those scrapped.
fn tally(card: &Card) -> [usize; 2] {
    [State::Complete, State::Scrapped].map(|state| usize::from(card.state == state))
}

impl Board {
    /// Of the run's latest pass.
    pub fn load(tx: &Tx, run: &Run) -> Result<Self, StoreError> {
        let key = run.latest_pass();
        let cards = tx.cards_of(key)?;
        let mut board = Self {
            key,
            positions: cards.iter().map(|card| (card.id.clone(), card.position)).collect(),
            cards,
            dependencies: Vec::new(),
            dependents: Vec::new(),
            settled: Vec::new(),
            finished: 0,
            ready: BTreeMap::new(),
            working: BTreeSet::new(),
            held: BTreeSet::new(),
            unblocked: BTreeSet::new(),
            orphaned: BTreeSet::new(),
            changed_cards: BTreeSet::new(),
            changed_records: BTreeSet::new(),
            notes: Vec::new(),
            transitions: Vec::new(),
        };
        board.reindex();
        Ok(board)
    }

    pub fn card(&self, position: Position) -> &Card {
        &self.cards[position as usize]
    }

    pub fn cards(&self) -> &[Card] {
        &self.cards
    }

    pub fn find(&self, id: &CardId) -> Option<&Card> {
        self.positions.get(id).map(|position| self.card(*position))
    }

    pub fn children_of<'a>(&'a self, origin: &'a StationId) -> impl Iterator<Item = &'a Card> {
        self.cards.iter().filter(move |card| card.assignment.origin.as_ref() == Some(origin))
    }

    /// Whether every card that is held merely awaits an answer.
    pub fn only_asks(&self) -> bool {
        self.held.iter().all(|position| self.card(*position).state == State::Asking)
    }

    pub fn scrapped_dependency(&self, position: Position) -> Option<&Card> {
        let mut needed = self.dependencies[position as usize].iter().map(|needed| self.card(*needed));
        needed.find(|needed| needed.state == State::Scrapped)
    }

    pub fn positions_where(&self, wanted: impl Fn(&Card) -> bool) -> Vec<Position> {
        self.cards.iter().filter(|card| wanted(card)).map(|card| card.position).collect()
    }

    pub fn update(&mut self, position: Position, change: impl FnOnce(&mut Card)) {
        self.unfile(position);
        let card = &mut self.cards[position as usize];
        let before = tally(card);
        change(card);
        let after = tally(card);
        if before != after {
            self.finished = self.finished + after[0] + after[1] - before[0] - before[1];
            for dependent in self.dependents[position as usize].clone() {
                let counts = &mut self.settled[dependent as usize];
                *counts = [0, 1].map(|kind| counts[kind] + after[kind] - before[kind]);
                self.unfile(dependent);
                self.file(dependent);
            }
        }
        self.file(position);
        self.changed_cards.insert(position);
    }

    pub fn record_mut(&mut self, position: Position, station: &StationId) -> &mut Record {
        self.changed_records.insert((position, station.clone()));
        self.cards[position as usize].records.entry(station.clone()).or_default()
    }

    /// Adds cards, or replaces all but the history of those whose id is known.
    pub fn put_all(&mut self, cards: impl IntoIterator<Item = Card>) {
        for card in cards {
            let next = self.cards.len() as Position;
            let position = *self.positions.entry(card.id.clone()).or_insert(next);
            match self.cards.get_mut(position as usize) {
                Some(known) => *known = Card { position, records: std::mem::take(&mut known.records), ..card },
                None => self.cards.push(Card { position, ..card }),
            }
            self.changed_cards.insert(position);
        }
        self.reindex();
    }

    pub fn note(
        &mut self,
        now: Millis,
        kind: &str,
        position: Option<Position>,
        detail: impl Into<String>,
    ) -> &mut Entry {
        let card = position.map(|position| self.card(position));
        self.notes.push_mut(Entry {
            at: now,
            pass: self.key.number,
            kind: kind.to_owned(),
            card: card.map(|card| card.id.clone()),
            station: card.map(|card| card.station.clone()),
            visit: card.and_then(Card::record).map(|record| record.visit),
            attempt: card.map(|card| card.attempt),
            detail: detail.into(),
            call: None,
            edge: None,
        })
    }

    /// Returns whether anything had changed.
    pub fn save(&mut self, tx: &Tx) -> Result<bool, StoreError> {
        let changed = !self.changed_cards.is_empty();
        for position in std::mem::take(&mut self.changed_cards) {
            tx.card_save(self.key, self.card(position))?;
        }
        for (position, station) in std::mem::take(&mut self.changed_records) {
            tx.record_save(self.key, position, &station, &self.card(position).records[&station])?;
        }
        Ok(changed)
    }

    fn reindex(&mut self) {
        let resolve =
            |card: &Card| card.assignment.depends_on.iter().filter_map(|id| self.positions.get(id)).copied().collect();
        self.dependencies = self.cards.iter().map(resolve).collect();
        self.dependents = vec![Vec::new(); self.cards.len()];
        (self.ready, self.working, self.held, self.unblocked, self.orphaned, self.settled) = Default::default();
        self.finished = self.cards.iter().filter(|card| card.state.is_finished()).count();
        for position in 0..self.cards.len() as Position {
            let mut counts = [0; 2];
            for needed in &self.dependencies[position as usize] {
                self.dependents[*needed as usize].push(position);
                counts = [0, 1].map(|kind| counts[kind] + tally(&self.cards[*needed as usize])[kind]);
            }
            self.settled.push(counts);
            self.file(position);
        }
    }

    fn file(&mut self, position: Position) {
        let card = &self.cards[position as usize];
        match card.state {
            State::Ready => _ = self.ready.entry(card.station.clone()).or_default().insert((card.release_at, position)),
            State::Working => _ = self.working.insert(position),
            State::Held | State::Escalated | State::Asking => _ = self.held.insert(position),
            State::Waiting => match self.settled[position as usize] {
                [_, scrapped] if scrapped > 0 => _ = self.orphaned.insert(position),
                [done, _] if done == self.dependencies[position as usize].len() => _ = self.unblocked.insert(position),
                _ => {}
            },
            State::AwaitingChildren | State::Complete | State::Scrapped => {}
        }
    }

    fn unfile(&mut self, position: Position) {
        let card = &self.cards[position as usize];
        if let Some(queue) = self.ready.get_mut(&card.station) {
            queue.remove(&(card.release_at, position));
            if queue.is_empty() {
                self.ready.remove(&card.station);
            }
        }
        self.working.remove(&position);
        self.held.remove(&position);
        self.unblocked.remove(&position);
        self.orphaned.remove(&position);
    }
}
