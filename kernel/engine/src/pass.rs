//! The one transaction through which a pass advances: take in what has finished, plan, claim, and let go.

use std::collections::BTreeMap;
use std::sync::Arc;

use conduit_flow::{Flow, Purpose, StationId, Work, sha256_hex};
use conduit_store::{Card, Claim, IntentState, Millis, Outcome, Placement, Request, Run, Standing, State, Tx, millis};

use crate::announce::{Announcer, retire_buttons};
use crate::asks;
use crate::board::{Board, Position, ROOT};
use crate::error::{EngineError, Result};
use crate::moves::Moves;
use crate::planner::{self, Action, Conditions};
use crate::station::leftovers;
use crate::visit::{Report, Setback, Visit};

/// A crash loses at most this much of the time that a pass has used, plus that of the work in flight.
const DRIVEN_TIME_STEP_MS: Millis = 1_000;

pub(crate) struct Pass {
    pub run: Run,
    pub flow: Arc<Flow>,
    pub board: Board,
    /// The stations that can leave findings.
    gates: Vec<StationId>,
    slots: u32,
    /// When this pass would have begun, had it been driven without a break.
    pub driven_since: Millis,
    occupants: BTreeMap<u32, Position>,
    /// Whether this driver has changed any card.
    moved: bool,
    pub was_retried: bool,
}

/// What to do once a step has been committed.
#[derive(Default)]
pub(crate) struct Step {
    /// Before anything else: an effect is about to happen, or just has.
    pub must_sync: bool,
    pub visits: Vec<Visit>,
    pub interrupt: bool,
    pub announced: bool,
    pub wake_at: Option<Millis>,
    pub let_go: bool,
}

impl Pass {
    /// Takes over the run's latest pass from whoever drove it before.
    pub fn open(tx: &Tx, run: Run, flow: Arc<Flow>, slots: u32, now: Millis) -> Result<Self> {
        let board = Board::load(tx, &run)?;
        let driven_since = now - run.driven_ms;
        let gates = flow.stations.iter().filter(|station| station.work.judges());
        let gates = gates.map(|station| station.id.clone()).collect();
        let mut pass = Self {
            run,
            flow,
            board,
            gates,
            slots,
            driven_since,
            occupants: BTreeMap::new(),
            moved: false,
            was_retried: false,
        };
        for position in pass.board.working.clone() {
            let intent = tx.intent_state(pass.run.seq, &pass.idempotency_key(pass.board.card(position)))?;
            pass.moves(now).interrupt(position, intent == Some(IntentState::Pending));
        }
        tx.workers_release_all(pass.run.seq)?;
        if pass.flow.asks() && !pass.run.managed {
            tx.run_save(&pass.run)?;
            pass.expire_asks(tx, now)?;
        }
        pass.take_requests(tx, now)?;
        pass.run.pass_open |= !pass.board.card(ROOT).state.is_finished();
        pass.moved = pass.board.save(tx)?;
        tx.run_save(&pass.run)?;
        Ok(pass)
    }

    pub fn moves(&mut self, now: Millis) -> Moves<'_> {
        Moves { flow: &self.flow, board: &mut self.board, now }
    }

    fn take_requests(&mut self, tx: &Tx, now: Millis) -> Result<()> {
        if let Some(request) = self.run.request.take_if(|request| !request.stops()) {
            self.was_retried = true;
            self.moves(now).release_all(request == Request::AssumeDone);
            retire_buttons(tx, self.run.seq, "Retried.", None, now)?;
        }
        self.take_answers(tx, now)
    }

    fn idempotency_key(&self, card: &Card) -> String {
        let visit = card.record().map(|record| record.visit);
        let name = serde_json::json!([self.run.flow, self.run.id, self.board.key.number, card.id, card.station, visit]);
        sha256_hex(name.to_string())[..32].to_owned()
    }

    pub fn step(&mut self, tx: &Tx, reports: Vec<(u32, Report)>, now: Millis) -> Result<Step> {
        let stored = tx.run_reload(&self.run)?;
        self.run = stored.clone();
        let (mut step, has_reports) = (Step::default(), !reports.is_empty());
        for (slot, report) in reports {
            self.complete(tx, slot, report, now, &mut step)?;
        }
        self.take_requests(tx, now)?;
        let end = self.plan(tx, now, &mut step)?;
        self.moved |= self.board.save(tx)?;

        self.run.pass_open = end.as_ref().is_none_or(|(outcome, _)| !outcome.concludes());
        if let Some((outcome, reason)) = end {
            self.let_go(tx, outcome, reason, now)?;
            step.let_go = true;
        }
        let announcer = Announcer { tx, run: &self.run, flow: &self.flow, now };
        if self.moved {
            step.announced |= announcer.status(&self.board)?;
            // A person who has scrapped a pass needs no alert about it.
            step.announced |= stored.request != Some(Request::Scrap) && announcer.outcome(&self.board)?;
        }
        if has_reports && now - self.driven_since - self.run.driven_ms >= DRIVEN_TIME_STEP_MS {
            self.run.driven_ms = now - self.driven_since;
        }
        if self.run != stored {
            tx.run_save(&self.run)?;
        }
        Ok(step)
    }

    fn complete(&mut self, tx: &Tx, slot: u32, report: Report, now: Millis, step: &mut Step) -> Result<()> {
        let flow = Arc::clone(&self.flow);
        let Some(position) = self.occupants.remove(&slot) else { return Ok(()) };
        let card = self.board.card(position);
        let Some(station) = flow.station(&card.station) else { return Ok(()) };
        let key = self.idempotency_key(card);
        tx.worker_release(self.run.seq, slot)?;
        // Doing something again is no progress, or a run that crashes after it would be resumed for ever.
        if report.is_ok() && card.record().is_some_and(|record| record.checkpoint.is_none()) {
            self.run.failures = 0;
        }
        let place = serde_json::json!([self.board.key.number, card.id, card.station]);
        if station.effectful {
            let state = match &report {
                Ok(_) => IntentState::Committed,
                Err(Setback::Failed(_)) => IntentState::Failed,
                Err(_) => IntentState::Pending,
            };
            tx.intent_put(self.run.seq, &key, state, now)?;
            step.must_sync = true;
        }
        match report {
            Ok(mut product) => {
                let parcels = std::mem::take(&mut product.parcels);
                if parcels.iter().any(|parcel| parcel.placement == Placement::Unthreaded) {
                    self.board.note(
                        now,
                        "unthreaded",
                        Some(position),
                        "the input lacks the field that `thread_from` names",
                    );
                }
                if self.moves(now).finish(position, station, product) {
                    let announcer = Announcer { tx, run: &self.run, flow: &flow, now };
                    step.announced |= announcer.hand_over(Purpose::Delivery, &place.to_string(), &parcels)?;
                }
            }
            Err(Setback::Asks(question, files)) => step.announced |= self.put(tx, position, *question, &files, now)?,
            Err(setback) => self.moves(now).fail(position, station, setback),
        }
        Ok(())
    }

    /// Acts until there is nothing to do but wait, or let go with an outcome.
    fn plan(&mut self, tx: &Tx, now: Millis, step: &mut Step) -> Result<Option<(Outcome, Option<String>)>> {
        let deadline = self.driven_since + millis(self.flow.budgets.wall_clock);
        let conditions = Conditions { now, slots: self.slots, deadline, stop: self.run.request };
        loop {
            match planner::next(&self.flow, &self.board, &conditions) {
                Action::Admit(position) => {
                    let first = self.board.card(position).station.clone();
                    self.moves(now).arrive(position, &first);
                }
                Action::Orphan { card, scrapped } => self.moves(now).orphan(card, scrapped),
                Action::Claim(position) => self.claim(tx, position, now, step)?,
                Action::Join => self.moves(now).join(),
                Action::Hold(position, reason) => self.moves(now).stop(position, State::Held, reason),
                Action::EndAll(request) => {
                    let reason = match request {
                        Request::Supersede => "superseded by a newer event",
                        Request::Scrap => "scrapped on request",
                        Request::Withdraw => "cancelled by an event that matched `cancel_when`",
                        _ => "cancelled on request",
                    };
                    self.moves(now).end_all(reason);
                    asks::withdraw_all(tx, self.run.seq, now)?;
                    retire_buttons(tx, self.run.seq, "The pass has ended.", None, now)?;
                    step.announced |= !self.flow.egress.is_empty();
                    let outcome = if request == Request::Scrap { Outcome::Scrapped } else { Outcome::Cancelled };
                    return Ok(Some((outcome, self.board.card(ROOT).reason.clone())));
                }
                Action::Interrupt => {
                    step.interrupt = true;
                    return Ok(None);
                }
                Action::Wait(until) => {
                    step.wake_at = until;
                    return Ok(None);
                }
                Action::LetGo(Outcome::Complete, _) if let Some(reason) = self.undelivered(tx)? => {
                    self.moves(now).stop(ROOT, State::Escalated, reason);
                }
                Action::LetGo(outcome, reason) => return Ok(Some((outcome, reason))),
            }
        }
    }

    /// A pass is not complete if its result is known not to have arrived.
    fn undelivered(&self, tx: &Tx) -> Result<Option<String>> {
        let delivers = self.flow.egress_for(Purpose::Delivery).next().is_some();
        let message = if delivers { tx.message_undelivered(self.board.key)? } else { None };
        Ok(message.as_ref().map(crate::control::describe_undelivered))
    }

    fn claim(&mut self, tx: &Tx, position: Position, now: Millis, step: &mut Step) -> Result<()> {
        let card = self.board.card(position);
        let Some(station) = self.flow.station(&card.station) else {
            self.moves(now).stop(position, State::Held, "the flow no longer has this station".to_owned());
            return Ok(());
        };
        let slot = (0..).find(|slot| !self.occupants.contains_key(slot)).unwrap_or_default();
        if !tx.worker_claim(self.run.seq, &Claim { card, slot, wip: station.wip })? {
            return Err(EngineError::ClaimRefused(card.id.clone()));
        }
        let idempotency_key = self.idempotency_key(card);
        if station.effectful {
            tx.intent_put(self.run.seq, &idempotency_key, IntentState::Pending, now)?;
            step.must_sync = true;
        }
        let stale = card.record().filter(|record| record.standing == Standing::Stale);
        step.visits.push(Visit {
            slot,
            card: card.id.clone(),
            station: card.station.clone(),
            attempt: card.attempt,
            rework_count: card.rework_count,
            assignment: card.assignment.clone(),
            feedback: self
                .gates
                .iter()
                .filter_map(|gate| card.records.get(gate))
                .flat_map(|it| it.findings.clone())
                .collect(),
            idempotency_key,
            leftovers: station.fan_in.map(|_| leftovers(&self.flow, self.board.cards())).unwrap_or_default(),
            ask: if matches!(station.work, Work::Ask(_)) { tx.ask_find(&self.correlation_id(card))? } else { None },
            vouched: card.record().is_some_and(|record| record.standing == Standing::Vouched),
            reusable: stale.and_then(|record| record.checkpoint.clone()),
        });
        self.occupants.insert(slot, position);
        self.board.note(now, "started", Some(position), "");
        self.moves(now).set(position, State::Working);
        Ok(())
    }

    /// Planning and letting go share a transaction, so nothing can have arrived in between.
    fn let_go(&mut self, tx: &Tx, outcome: Outcome, reason: Option<String>, now: Millis) -> Result<()> {
        self.board.note(now, &outcome.to_string(), None, reason.clone().unwrap_or_default());
        let run = &mut self.run;
        (run.outcome, run.reason, run.driven_ms) = (Some(outcome), reason, now - self.driven_since);
        (run.lease_until, run.due_at, run.failures) = (None, None, 0);
        // A held effect keeps the pass from being withdrawn, but the rest of it must still not run.
        run.request.take_if(|request| *request != Request::Withdraw || outcome.concludes());
        if outcome.concludes() && tx.events_are_waiting(run.seq)? {
            run.mark_due(now);
        }
        Ok(tx.pass_end(self.board.key, outcome, now)?)
    }
}
