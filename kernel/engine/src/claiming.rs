//! Giving a card a worker, if its budgets and its provider allow that now.

use std::sync::Arc;

use conduit_flow::{ModelCall, Station, Track, Work};
use conduit_store::{Card, Claim, DAY_MS, DailyCaps, IntentState, Millis, Standing, State, Tx};

use crate::announce::Announcer;
use crate::board::{Position, ROOT};
use crate::error::{EngineError, Result};
use crate::pace::Bucket;
use crate::pass::{Pass, Step};
use crate::planner::Closure;
use crate::station::leftovers;
use crate::survivors::Survivors;
use crate::visit::{Setback, Visit};

/// One card's rate limit holds up the others for no longer than this. After that they find out for themselves.
const SHARED_PAUSE_MAX_MS: Millis = 60_000;

const RAISE: &str = "raise that in the flow, and retry with --rebind";

/// A harness's cap is its account's, whatever the model.
fn pause_fact(station: &Station, call: &ModelCall) -> String {
    format!("pause/{}/{}", call.provider, if station.work.profile().is_some() { "" } else { &call.model })
}

fn lineage(card: &Card) -> String {
    let others = card.records.iter().filter(|(station, _)| **station != card.station);
    others.map(|(_, record)| u64::from(record.visit)).sum::<u64>().to_string()
}

/// Keeps every run on the host off a model that has just refused one.
pub(crate) fn share_pause(tx: &Tx, station: &Station, call: &ModelCall, until: Millis, now: Millis) -> Result<()> {
    let known: Option<Millis> = tx.fact(&pause_fact(station, call))?;
    Ok(tx.fact_put(&pause_fact(station, call), &known.max(Some(until.min(now + SHARED_PAUSE_MAX_MS))))?)
}

impl Pass {
    pub fn claim(&mut self, tx: &Tx, position: Position, now: Millis, step: &mut Step) -> Result<()> {
        let flow = Arc::clone(&self.flow);
        let Some(station) = flow.station(&self.board.card(position).station) else {
            self.moves(now).stop(position, State::Held, "the flow no longer has this station".to_owned());
            return Ok(());
        };
        if self.hold_if_in_doubt(tx, position, station, now)? {
            return Ok(());
        }
        if let Some(why) = self.ledger.stops_wave(&flow).filter(|_| position != ROOT) {
            self.moves(now).scrap_wave(&format!("wave_budget: {why}; {RAISE}"));
        } else if let Some(why) = self.ledger.stops_card(&flow, position, station) {
            self.moves(now).stop(position, State::Scrapped, format!("card_budget: {why}; {RAISE}"));
        } else if let Some(why) = self.cost_forbids(position, station) {
            self.moves(now).fail(position, station, Setback::Broken(why));
        } else if let Some(closure) = self.closure(tx, station, now, step)? {
            self.closed.insert(station.id.clone(), closure);
        } else {
            let visit = self.dispatch(tx, position, station, now)?;
            step.must_sync |= station.effectful;
            step.visits.push(visit);
        }
        Ok(())
    }

    /// Why the station cannot call its model yet. If it can, this takes its turn.
    pub fn closure(&self, tx: &Tx, station: &Station, now: Millis, step: &mut Step) -> Result<Option<Closure>> {
        let Some(call) = station.work.model() else { return Ok(None) };
        if let Some(closure) = self.daily_cap(tx, now, step)? {
            return Ok(Some(closure));
        }
        if let Some(until) =
            tx.fact::<Option<Millis>>(&pause_fact(station, call))?.flatten().filter(|until| *until > now)
        {
            let why = format!("provider {} is limiting the rate of calls to {}", call.provider, call.model);
            return Ok(Some(Closure { until, why: Some(why) }));
        }
        let provider = self.flow.source.models.providers.get(&call.provider);
        let Some((rate, burst)) = provider.and_then(|it| Some((it.requests_per_minute?, it.burst))) else {
            return Ok(None);
        };
        let turn = Bucket::new(&format!("provider/{}", call.provider), rate, burst).enter_or_queue(tx, now)?;
        Ok(turn.err().map(|until| Closure { until, why: None }))
    }

    fn daily_cap(&self, tx: &Tx, now: Millis, step: &mut Step) -> Result<Option<Closure>> {
        let served = if self.run.managed { tx.flow_served(&self.run.flow)? } else { None };
        let caps = served.map_or(DailyCaps::of(&self.flow), |served| served.daily_caps);
        for (cap, flow, whose) in
            [(caps.flow, Some(&self.run.flow), "this flow's"), (caps.all_flows, None, "the manifest's")]
        {
            let Some(cap) = cap else { continue };
            let spent = tx.charge_of_day(flow, now)?;
            if spent < cap {
                continue;
            }
            let why = format!("{spent} has been spent today, and {whose} `budgets.daily.max_cost_usd` is {cap}");
            // Every waiting run gets here, and one alert is enough.
            let (fact, occasion) = (format!("capped/{}", self.run.flow), (now / DAY_MS, cap));
            if self.run.managed && tx.fact(&fact)? != Some(occasion) {
                tx.fact_put(&fact, &occasion)?;
                let announcer = Announcer { tx, run: &self.run, flow: &self.flow, now };
                let advice = "Its runs wait until midnight UTC, or until the cap is raised.";
                step.announced |= announcer.alert(&format!("capped/{}/{cap}", occasion.0), &why, advice)?;
            }
            return Ok(Some(Closure { until: (now / DAY_MS + 1) * DAY_MS, why: Some(why) }));
        }
        Ok(None)
    }

    /// How many of the cards that are at a harness now can work side by side.
    fn harnesses_at_once(&self) -> usize {
        let at_once = |station: &Station| {
            let is_there =
                |card: &&Card| card.station == station.id && matches!(card.state, State::Ready | State::Working);
            self.board.cards().iter().filter(is_there).take(station.wip as usize).count()
        };
        let harnesses = self.flow.stations.iter().filter(|station| station.work.profile().is_some());
        harnesses.map(at_once).sum::<usize>().min(self.slots as usize)
    }

    fn dispatch(&mut self, tx: &Tx, position: Position, station: &Station, now: Millis) -> Result<Visit> {
        let card = self.board.card(position);
        let slot = (0..).find(|slot| !self.occupants.contains_key(slot)).unwrap_or_default();
        if !tx.worker_claim(self.run.seq, &Claim { card, slot, wip: station.wip })? {
            return Err(EngineError::ClaimRefused(card.id.clone()));
        }
        let idempotency_key = self.idempotency_key(card);
        if station.effectful {
            tx.intent_put(self.run.seq, &idempotency_key, IntentState::Pending, now)?;
        }
        let stale = card.record().filter(|record| record.standing == Standing::Stale);
        let visit = Visit {
            slot,
            card: card.id.clone(),
            station: card.station.clone(),
            attempt: card.attempt,
            rework_count: card.rework_count,
            assignment: card.assignment.clone(),
            feedback: self.feedback(card),
            correction: card.correction.clone(),
            is_rework: card.rework_count > 0
                && (station.track == Track::Detour || card.record().is_some_and(|it| it.checkpoint.is_some())),
            usd_left: station.work.profile().and_then(|_| {
                let shared = self.ledger.usd_left(&self.run, &self.flow, position, station, self.harnesses_at_once());
                shared.into_iter().chain(self.cost_left(position)).min()
            }),
            idempotency_key,
            walk: card.walk.as_ref().or(self.board.card(ROOT).walk.as_ref()).cloned(),
            dealings: station.work.uses_forge().then(|| tx.dealings(&self.run.id)).transpose()?.map(Box::new),
            lineage: station.work.agent().map(|_| lineage(card)).unwrap_or_default(),
            survivors: (station.track == Track::Root)
                .then(|| Survivors::at(&self.flow, &self.board, station))
                .flatten(),
            leftovers: station.fan_in.map(|_| leftovers(&self.flow, self.board.cards())).unwrap_or_default(),
            ask: if matches!(station.work, Work::Ask(_)) { tx.ask_find(&self.correlation_id(card))? } else { None },
            vouched: card.record().is_some_and(|record| record.standing == Standing::Vouched),
            reusable: stale.and_then(|record| record.checkpoint.clone()),
        };
        self.count_dispatches(tx, position, 1)?;
        self.occupants.insert(slot, position);
        self.board.note(now, "started", Some(position), "");
        self.moves(now).set(position, State::Working);
        Ok(visit)
    }

    pub fn count_dispatches(&mut self, tx: &Tx, position: Position, more: i32) -> Result<()> {
        if position != ROOT && self.flow.budgets.wave_dispatches.is_some() {
            self.ledger.dispatches = self.ledger.dispatches.saturating_add_signed(more);
            tx.pass_set_dispatches(self.board.key, self.ledger.dispatches)?;
        }
        Ok(())
    }

    /// Newest first: a card passes the earlier gates again before a later one can have anything new to say. Then come
    /// the findings for which its parent was sent back, and last those that it was let through with.
    fn feedback(&self, card: &Card) -> Vec<String> {
        let findings = |card: &Card, is_settled: bool| {
            let verdicts = self.gates.iter().filter_map(|gate| card.records.get(gate));
            let wanted = verdicts.filter(|record| (record.standing == Standing::Current) == is_settled);
            wanted.flat_map(|record| record.findings.clone()).collect::<Vec<_>>()
        };
        let inherited = if card.position == ROOT { Vec::new() } else { findings(self.board.card(ROOT), false) };
        [findings(card, false), inherited, findings(card, true)].concat()
    }
}
