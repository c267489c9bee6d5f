//! `cost_budget`: what one visit, one pass and one listener may spend.

use std::collections::BTreeMap;

use conduit_flow::{Flow, FlowName, Station, StationId, Usd};
use conduit_store::{Millis, StoreError, Tx};

use crate::announce::Announcer;
use crate::board::Position;
use crate::error::Result;
use crate::pass::Pass;

const SPEND_FACT: &str = "process_spend";

fn process_spend(tx: &Tx) -> Result<BTreeMap<FlowName, Usd>, StoreError> {
    Ok(tx.fact(SPEND_FACT)?.unwrap_or_default())
}

/// For a listener that starts.
pub fn begin_process(tx: &Tx) -> Result<(), StoreError> {
    tx.fact_forget(SPEND_FACT)
}

/// Why no more of the flow's tickets may be dispatched.
pub fn stops_dispatch(tx: &Tx, name: &FlowName, flow: &Flow) -> Result<Option<String>, StoreError> {
    let Some(max) = flow.cost_budget.process else { return Ok(None) };
    let spent = process_spend(tx)?.remove(name).unwrap_or_default();
    Ok((spent >= max).then(|| {
        format!(
            "flow {name} has spent {spent} of {max} (`cost_budget.per_process_usd`), so it dispatches no ticket until \
             the listener restarts or that is raised"
        )
    }))
}

impl Pass {
    pub(crate) fn count_cost(
        &mut self,
        tx: &Tx,
        card: Position,
        station: &StationId,
        cost: Usd,
        now: Millis,
    ) -> Result<()> {
        if self.flow.cost_budget.visit.is_some() {
            let record = self.board.record_mut(card, station);
            record.spent = record.spent + cost;
        }
        // Counted without a limit too, since a reload may bring one.
        if !self.run.managed || cost == Usd::default() {
            return Ok(());
        }
        let (was_stopped, mut all) = (stops_dispatch(tx, &self.run.flow, &self.flow)?.is_some(), process_spend(tx)?);
        all.entry(self.run.flow.clone()).and_modify(|spent| *spent = *spent + cost).or_insert(cost);
        tx.fact_put(SPEND_FACT, &all)?;
        if let Some(why) = stops_dispatch(tx, &self.run.flow, &self.flow)?.filter(|_| !was_stopped) {
            let announcer = Announcer { tx, run: &self.run, flow: &self.flow, now };
            announcer.alert(&format!("process_budget/{now}"), &why, "Passes that have begun go on.")?;
        }
        Ok(())
    }

    /// Each limit with its key, and with what counts against it.
    fn costs(&self, card: Position) -> impl Iterator<Item = (&'static str, Usd, Usd)> {
        let (budget, in_visit) = (self.flow.cost_budget, self.board.card(card).record().map(|record| record.spent));
        let all = [
            ("per_node_usd", budget.visit, in_visit.unwrap_or_default()),
            ("per_run_usd", budget.pass, self.ledger.pass),
        ];
        all.into_iter().filter_map(|(key, max, spent)| Some((key, max?, spent)))
    }

    fn cost_objection(&self, card: Position, is_too_much: impl Fn(&Usd, &Usd) -> bool) -> Option<String> {
        let (key, max, spent) = self.costs(card).find(|(_, max, spent)| is_too_much(spent, max))?;
        Some(format!("cost_budget: {spent} of {max} is spent (`cost_budget.{key}`)"))
    }

    pub(crate) fn cost_left(&self, card: Position) -> Option<Usd> {
        self.costs(card).map(|(_, max, spent)| Usd(max.0 - spent.0)).min()
    }

    /// Why the station may make no further call.
    pub(crate) fn cost_forbids(&self, card: Position, station: &Station) -> Option<String> {
        station.work.model().and_then(|_| self.cost_objection(card, Usd::ge))
    }

    /// Why the station's result does not count. Most programs cannot be told a budget, so only this holds them to one.
    pub(crate) fn cost_voids(&self, card: Position, station: &Station) -> Option<String> {
        station.work.model().filter(|_| !station.effectful).and_then(|_| self.cost_objection(card, Usd::gt))
    }
}
