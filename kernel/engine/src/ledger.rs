//! What a pass's calls have been charged so far, and which budgets that has exhausted.

use std::collections::HashMap;

use conduit_flow::{Charge, Flow, Limit, Station, StationId, Track, Usd};
use conduit_store::{Run, StoreError, Tx};

use crate::board::{Position, ROOT};

/// Read once and then added to, like the board.
#[derive(Default)]
pub(crate) struct Ledger {
    run: Charge,
    pub pass: Usd,
    wave: Charge,
    cards: HashMap<Position, Charge>,
    /// By the card that entered the subflow.
    subflows: HashMap<(Position, StationId), Charge>,
    pub dispatches: u32,
}

pub(crate) fn run_limit(run: &Run, flow: &Flow) -> Limit {
    run.allowance.spend.or(flow.budgets.run)
}

fn entrant(flow: &Flow, subflow: &StationId, card: Position) -> (Position, StationId) {
    let is_roots = flow.station(subflow).is_some_and(|station| station.track == Track::Root);
    (if is_roots { ROOT } else { card }, subflow.clone())
}

impl Ledger {
    pub fn load(tx: &Tx, run: &Run, flow: &Flow) -> Result<Self, StoreError> {
        let mut ledger = Self::default();
        if flow.budgets.wave_dispatches.is_some() {
            ledger.dispatches = tx.pass_get(run.latest_pass())?.dispatches;
        }
        if flow.model_calls().next().is_some() {
            for (card, station, charge) in tx.charges_of_pass(run.latest_pass())? {
                ledger.add(flow, card, &station, charge);
            }
            ledger.run = tx.charge_of_run(run.seq)?;
        }
        Ok(ledger)
    }

    pub fn add(&mut self, flow: &Flow, card: Position, station: &StationId, charge: Charge) {
        let add = |total: &mut Charge| *total = *total + charge;
        add(&mut self.run);
        self.pass = self.pass + charge.usd;
        add(self.cards.entry(card).or_default());
        if card != ROOT {
            add(&mut self.wave);
        }
        for (subflow, _) in flow.station(station).into_iter().flat_map(|station| &station.enclosures) {
            add(self.subflows.entry(entrant(flow, subflow, card)).or_default());
        }
    }

    pub fn stops_run(&self, run: &Run, flow: &Flow) -> Option<String> {
        run_limit(run, flow).exhausted_by(self.run, "budgets.run")
    }

    pub fn spends_wave(&self, flow: &Flow) -> Option<String> {
        flow.budgets.wave.exhausted_by(self.wave, "budgets.per_wave")
    }

    pub fn stops_wave(&self, flow: &Flow) -> Option<String> {
        self.spends_wave(flow).or_else(|| {
            let max = flow.budgets.wave_dispatches.filter(|max| self.dispatches >= *max)?;
            Some(format!("its children have been dispatched {max} times (`budgets.per_wave.max_dispatches`)"))
        })
    }

    /// What one of `sharers` cards may spend: of a budget that they have in common, an equal part.
    pub fn usd_left(&self, run: &Run, flow: &Flow, card: Position, station: &Station, sharers: usize) -> Option<Usd> {
        let whole = (run_limit(run, flow), Some(&self.run));
        let wave = (card != ROOT).then_some((flow.budgets.wave, Some(&self.wave)));
        let subflows =
            station.enclosures.iter().map(|(id, limit)| (*limit, self.subflows.get(&entrant(flow, id, card))));
        let left = |(limit, spent): (Limit, Option<&Charge>)| Some(Usd(limit.usd?.0 - spent.map_or(0, |it| it.usd.0)));
        // Rounded up, since a share of nothing would get nowhere.
        let share = |left: Usd| Usd(left.0.max(0).cast_unsigned().div_ceil(sharers.max(1) as u64).cast_signed());
        let shared = wave.into_iter().chain([whole]).filter_map(left).map(share);
        subflows.chain([(flow.budgets.card, self.cards.get(&card))]).filter_map(left).chain(shared).min()
    }

    pub fn stops_card(&self, flow: &Flow, card: Position, station: &Station) -> Option<String> {
        let own = self.cards.get(&card).copied().unwrap_or_default();
        flow.budgets.card.exhausted_by(own, "budgets.per_card").or_else(|| {
            station.enclosures.iter().find_map(|(subflow, limit)| {
                let spent = self.subflows.get(&entrant(flow, subflow, card)).copied().unwrap_or_default();
                Some(format!("in subflow {subflow}, {}", limit.exhausted_by(spent, "budgets.run")?))
            })
        })
    }
}
