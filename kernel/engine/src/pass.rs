//! The one transaction through which a pass advances: take in what has finished, plan, claim, and let go.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::sync::mpsc::Sender;
use std::time::Duration;

use conduit_flow::{Flow, Hook, Purpose, Station, StationId, sha256_hex};
use conduit_store::{Card, IntentState, Millis, Outcome, Placement, Request, Run, State, Tx, millis};

use crate::announce::{Announcer, retire_buttons};
use crate::asks;
use crate::asset::asset_id;
use crate::board::{Board, Position, ROOT};
use crate::claiming::share_pause;
use crate::error::Result;
use crate::flusher::Paid;
use crate::ledger::Ledger;
use crate::moves::Moves;
use crate::planner::{self, Action, Closure, Conditions, Patience};
use crate::report::moment;
use crate::visit::{Ended, News, Product, Setback, Visit};

/// A crash loses at most this much of the time that a pass has used, plus that of the work in flight.
const DRIVEN_TIME_STEP_MS: Millis = 1_000;

pub(crate) struct Pass {
    pub run: Run,
    pub flow: Arc<Flow>,
    pub board: Board,
    pub ledger: Ledger,
    /// The stations that can leave findings.
    pub gates: Vec<StationId>,
    pub closed: HashMap<StationId, Closure>,
    pub slots: u32,
    patience: Patience,
    /// When this pass would have begun, had it been driven without a break.
    pub driven_since: Millis,
    pub occupants: BTreeMap<u32, Position>,
    /// Whether this driver has changed any card.
    moved: bool,
    pub was_retried: bool,
    pub owes_after_run: bool,
}

/// What to do once a step has been committed.
#[derive(Default)]
pub(crate) struct Step {
    /// Before anything else: an effect is about to happen, or just has.
    pub must_sync: bool,
    pub paid: Vec<Paid>,
    pub visits: Vec<Visit>,
    /// The agents that may take another turn.
    pub leaves: Vec<Sender<()>>,
    pub interrupt: bool,
    pub announced: bool,
    pub wake_at: Option<Millis>,
    /// The pass would conclude, but for its hook.
    pub winds_up: bool,
    pub let_go: bool,
}

/// How a driver leaves a pass.
struct Parting {
    /// `None` for a run that only waits for its turn.
    outcome: Option<Outcome>,
    reason: Option<String>,
    release_at: Option<Millis>,
}

impl Parting {
    fn with(outcome: Outcome, reason: Option<String>) -> Option<Self> {
        Some(Self { outcome: Some(outcome), reason, release_at: None })
    }
}

impl Pass {
    /// Takes over the run's latest pass from whoever drove it before.
    pub fn open(tx: &Tx, run: Run, flow: Arc<Flow>, slots: u32, patience: Patience, now: Millis) -> Result<Self> {
        let board = Board::load(tx, &run)?;
        let driven_since = now - run.driven_ms;
        let gates = flow.stations.iter().filter(|station| station.work.judges());
        let gates = gates.map(|station| station.id.clone()).collect();
        let mut pass = Self {
            ledger: Ledger::load(tx, &run, &flow)?,
            closed: HashMap::new(),
            patience,
            owes_after_run: flow.provision.scripts.contains_key(&Hook::AfterRun),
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

    pub fn wall_clock(&self) -> Duration {
        self.run.allowance.wall_clock.unwrap_or(self.flow.budgets.wall_clock)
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

    pub fn idempotency_key(&self, card: &Card) -> String {
        let visit = card.record().map(|record| record.visit);
        let name = serde_json::json!([self.run.flow, self.run.id, self.board.key.number, card.id, card.station, visit]);
        sha256_hex(name.to_string())[..32].to_owned()
    }

    pub fn step(&mut self, tx: &Tx, news: Vec<(u32, News)>, reports: Vec<Ended>, now: Millis) -> Result<Step> {
        let stored = tx.run_reload(&self.run)?;
        self.run = stored.clone();
        // A cap may have been raised since, and the run must not park on old news. A turn stays as it was given.
        self.closed.retain(|_, closure| closure.why.is_none());
        let (mut step, has_reports) = (Step::default(), !(reports.is_empty() && news.is_empty()));
        for (slot, news) in news {
            self.hear(tx, slot, news, now, &mut step)?;
        }
        for ended in reports {
            self.complete(tx, ended, now, &mut step)?;
        }
        self.take_requests(tx, now)?;
        let end = self.plan(tx, now, &mut step)?;
        self.moved |= self.board.save(tx)?;
        for transition in std::mem::take(&mut self.board.transitions) {
            step.announced |= self.move_ticket(tx, transition, now)?;
        }

        self.run.pass_open = !end.as_ref().and_then(|parting| parting.outcome).is_some_and(Outcome::concludes);
        if let Some(parting) = end {
            self.let_go(tx, parting, now)?;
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

    fn complete(
        &mut self,
        tx: &Tx,
        Ended { slot, report, bill, sight }: Ended,
        now: Millis,
        step: &mut Step,
    ) -> Result<()> {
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
        if station.effectful {
            let state = match &report {
                Ok(_) => IntentState::Committed,
                Err(Setback::Failed(_) | Setback::Broken(_) | Setback::PutOff { .. } | Setback::Paused) => {
                    IntentState::Failed
                }
                Err(_) => IntentState::Pending,
            };
            tx.intent_put(self.run.seq, &key, state, now)?;
            step.must_sync = true;
        }
        if let Some(bill) = bill {
            self.book(tx, position, bill, &report, now, step)?;
        }
        if let Some(sight) = sight {
            self.take_sight(tx, position, sight, now)?;
        }
        match report {
            Ok(_) if let Some(why) = self.cost_voids(position, station) => {
                self.moves(now).fail(position, station, Setback::Broken(why))
            }
            Ok(product) => step.announced |= self.accept(tx, position, station, product, now)?,
            Err(Setback::Asks(question, files)) => step.announced |= self.put(tx, position, *question, &files, now)?,
            Err(setback @ Setback::PutOff { is_rate_limit, .. }) => {
                self.count_dispatches(tx, position, -1)?;
                self.moves(now).fail(position, station, setback);
                if let Some(call) = station.work.model().filter(|_| is_rate_limit) {
                    share_pause(tx, station, call, self.board.card(position).release_at, now)?;
                }
            }
            Err(Setback::Paused) => {
                self.count_dispatches(tx, position, -1)?;
                self.moves(now).fail(position, station, Setback::Paused);
            }
            Err(setback) => self.moves(now).fail(position, station, setback),
        }
        Ok(())
    }

    /// Returns whether there is something new to send.
    fn accept(
        &mut self,
        tx: &Tx,
        position: Position,
        station: &Station,
        mut product: Product,
        now: Millis,
    ) -> Result<bool> {
        let card = self.board.card(position).id.clone();
        let (parcels, assets) = (std::mem::take(&mut product.parcels), std::mem::take(&mut product.assets));
        if parcels.iter().any(|parcel| parcel.placement == Placement::Unthreaded) {
            self.board.note(now, "unthreaded", Some(position), "the input lacks the field that `thread_from` names");
        }
        if !self.moves(now).finish(position, station, product) {
            return Ok(false);
        }
        let kind = if station.awaits_market { "awaits_market" } else { "tagged" };
        for asset in assets {
            let entry = self.board.note(now, kind, Some(position), asset_id(&self.run, &asset));
            (entry.card, entry.station) = (Some(asset), Some(station.id.clone()));
        }
        let place = serde_json::json!([self.board.key.number, card, station.id]).to_string();
        Ok(Announcer { tx, run: &self.run, flow: &self.flow, now }.hand_over(Purpose::Delivery, &place, &parcels)?)
    }

    /// Acts until there is nothing to do but wait, or let go with an outcome.
    fn plan(&mut self, tx: &Tx, now: Millis, step: &mut Step) -> Result<Option<Parting>> {
        loop {
            let conditions = Conditions {
                now,
                slots: self.slots,
                wall_clock: self.wall_clock(),
                deadline: self.driven_since + millis(self.wall_clock()),
                spent: self.ledger.stops_run(&self.run, &self.flow),
                closed: &self.closed,
                patience: self.patience,
                stop: self.run.request,
            };
            match planner::next(&self.flow, &self.board, &conditions) {
                action if self.owes_after_run && action.concludes() => {
                    step.winds_up = true;
                    return Ok(None);
                }
                Action::Admit(position) => self.moves(now).admit(position),
                Action::Orphan(position) => self.moves(now).orphan(position),
                Action::Claim(position) => self.claim(tx, position, now, step)?,
                Action::Meet => self.moves(now).meet(),
                Action::Join => self.moves(now).join(),
                Action::Hold(position, reason) => self.moves(now).stop(position, State::Held, reason),
                Action::EndAll(request) => {
                    let reason = match request {
                        Request::Supersede => "superseded by a newer event",
                        Request::Scrap => "scrapped on request",
                        Request::Withdraw => "cancelled by an event that matched `cancel_when`",
                        Request::Recall => "its ticket is no longer active",
                        _ => "cancelled on request",
                    };
                    self.moves(now).end_all(reason);
                    asks::withdraw_all(tx, self.run.seq, now)?;
                    retire_buttons(tx, self.run.seq, "The pass has ended.", None, now)?;
                    step.announced |= !self.flow.egress.is_empty();
                    let outcome = if request == Request::Scrap { Outcome::Scrapped } else { Outcome::Cancelled };
                    return Ok(Parting::with(outcome, self.board.card(ROOT).reason.clone()));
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
                Action::Park(until, why) => {
                    let reason = why.map(|why| format!("{why}\nIt can go on at {}.", moment(until + 999)));
                    return Ok(Some(Parting {
                        outcome: reason.as_ref().and(Some(Outcome::Parked)),
                        reason,
                        release_at: Some(until),
                    }));
                }
                Action::LetGo(outcome, reason) => return Ok(Parting::with(outcome, reason)),
            }
        }
    }

    /// A pass is not complete if its result is known not to have arrived.
    fn undelivered(&self, tx: &Tx) -> Result<Option<String>> {
        let delivers = self.flow.egress_for(Purpose::Delivery).next().is_some();
        let message = if delivers { tx.message_undelivered(self.board.key)? } else { None };
        Ok(message.as_ref().map(crate::control::describe_undelivered))
    }

    /// Planning and letting go share a transaction, so nothing can have arrived in between.
    fn let_go(&mut self, tx: &Tx, Parting { outcome, reason, release_at }: Parting, now: Millis) -> Result<()> {
        let run = &mut self.run;
        (run.outcome, run.reason, run.driven_ms) = (outcome, reason, now - self.driven_since);
        (run.lease_until, run.failures) = (None, 0);
        (run.release_at, run.due_at) = (release_at, release_at.filter(|_| run.managed));
        let Some(outcome) = outcome else { return Ok(()) };
        self.board.note(now, &outcome.to_string(), None, run.reason.clone().unwrap_or_default());
        // A held effect keeps the pass from being withdrawn, but the rest of it must still not run.
        run.request.take_if(|request| !matches!(request, Request::Withdraw | Request::Recall) || outcome.concludes());
        if outcome.concludes() && tx.events_are_waiting(run.seq)? {
            run.mark_due(tx.events_settle_at(run.seq)?.map_or(now, |at| at.max(now)));
        }
        if outcome.concludes() && run.vacates {
            run.mark_due(now);
        }
        Ok(tx.pass_end(self.board.key, outcome, now)?)
    }
}
