//! The transaction in which a kernel becomes a run's driver, and seeds a pass if one is called for.

use std::path::PathBuf;
use std::sync::Arc;

use conduit_flow::Flow;
use conduit_store::{
    Allowance, Assignment, Card, CardId, EventId, Millis, NewRun, Outcome, Packed, Request, Run, RunId, SourceHash,
    Stage, Tx,
};

use crate::board::ROOT;
use crate::control::{self, find_run};
use crate::error::{EngineError, Refusal, Result};
use crate::ledger::run_limit;

pub enum Start {
    Launch(Launch),
    /// With the flow to adopt, if any.
    Resume(Option<Arc<Flow>>),
    Retry(control::Retry, Option<Arc<Flow>>),
    /// Whatever the store says is due, for the listener.
    Due,
    /// Only to end a pass that has been cancelled.
    Cancel,
}

/// A pass that is asked for by hand.
pub struct Launch {
    pub flow: Arc<Flow>,
    pub input: Option<Vec<u8>>,
    /// Work in this directory itself.
    pub in_place_root: Option<PathBuf>,
    pub append_pass: bool,
    pub events: Vec<EventId>,
}

pub(crate) enum Attachment {
    Idle(Run),
    /// The launch names only events that earlier passes covered.
    AlreadyApplied(Run),
    /// Its workspace is to be removed.
    Vacate(Run, Arc<Flow>),
    Drive {
        run: Run,
        flow: Arc<Flow>,
        seeded: bool,
    },
}

/// The last flow compiled from the store, so that it can be compiled before the write lock is taken.
#[derive(Default)]
pub(crate) struct Compiled(Option<(SourceHash, Arc<Flow>)>);

impl Compiled {
    /// The flow of the run's open pass, or else the one that a new pass would get.
    pub fn next_for(&mut self, tx: &Tx, run: &Run) -> Result<(SourceHash, Arc<Flow>)> {
        let hash = if run.pass_open {
            tx.pass_get(run.latest_pass())?.source
        } else {
            tx.flow_served(&run.flow)?.ok_or_else(|| EngineError::UnknownFlow(run.flow.clone()))?.source
        };
        match self.0.take().filter(|(compiled, _)| *compiled == hash) {
            Some(known) => Ok(self.0.insert(known).clone()),
            None => Ok(self.0.insert((hash.clone(), Arc::new(conduit_flow::restore(tx.source_get(&hash)?)?))).clone()),
        }
    }
}

pub(crate) struct Attacher<'a> {
    pub tx: &'a Tx<'a>,
    pub id: &'a RunId,
    pub compiled: &'a mut Compiled,
    /// What the person at the terminal grants the run.
    pub allowance: Allowance,
    pub now: Millis,
}

impl Attacher<'_> {
    pub fn attach(&mut self, start: &Start) -> Result<Attachment> {
        let run = || find_run(self.tx, self.id);
        match start {
            Start::Launch(launch) => self.launch(launch),
            Start::Resume(rebind) => self.resume(run()?, rebind.as_ref()),
            Start::Retry(retry, rebind) => {
                control::retry(self.tx, self.id, *retry, None, self.now)?;
                self.resume(run()?, rebind.as_ref())
            }
            Start::Due => self.due(run()?),
            Start::Cancel => match run()? {
                run if run.request == Some(Request::Cancel) => self.go_on(run),
                run => Ok(Attachment::Idle(run)),
            },
        }
    }

    fn go_on(&mut self, mut run: Run) -> Result<Attachment> {
        let (_, flow) = self.compiled.next_for(self.tx, &run)?;
        self.grant(&mut run, &flow)?;
        Ok(Attachment::Drive { run, flow, seeded: false })
    }

    fn grant(&self, run: &mut Run, flow: &Flow) -> Result<()> {
        let mut stations = flow.stations.iter().filter(|_| self.allowance.spend.usd.is_some());
        if let Some(call) = stations.find_map(|station| station.work.unpriced(&flow.source.models)) {
            return Err(EngineError::Unpriced(call.model.clone()));
        }
        run.allowance = self.allowance.or(run.allowance);
        Ok(())
    }

    fn due(&mut self, mut run: Run) -> Result<Attachment> {
        if run.due_at.is_some() && run.pass_open {
            return self.go_on(run);
        }
        if run.due_at.is_some() && run.vacates {
            let (_, flow) = self.compiled.next_for(self.tx, &run)?;
            return Ok(Attachment::Vacate(run, flow));
        }
        if run.due_at.is_none() || !self.tx.events_are_waiting(run.seq)? {
            (run.due_at, run.lease_until) = (None, None);
            self.tx.run_save(&run)?;
            return Ok(Attachment::Idle(run));
        }
        // An event may have come since the listener chose this run.
        if let Some(settles_at) = self.tx.events_settle_at(run.seq)?.filter(|at| *at > self.now) {
            (run.due_at, run.lease_until) = (Some(settles_at), None);
            self.tx.run_save(&run)?;
            return Ok(Attachment::Idle(run));
        }
        let (source, flow) = self.compiled.next_for(self.tx, &run)?;
        self.seed(&mut run, &source, &flow, None)?;
        self.tx.pass_cover_waiting(run.latest_pass())?;
        if flow.ingress.iter().any(|binding| binding.chat().is_some()) {
            run.origin = self.tx.pass_chat_contexts(run.latest_pass())?.pop().map(|chat| chat.origin);
        }
        Ok(Attachment::Drive { run, flow, seeded: true })
    }

    /// A person who resumes a run grants it a new wall-clock budget.
    fn resume(&mut self, mut run: Run, rebind: Option<&Arc<Flow>>) -> Result<Attachment> {
        if run.passes == 0 {
            return Err(Refusal::NotStarted(run.id).into());
        }
        if let Some(flow) = rebind {
            control::check_unpruned(self.tx, &run, Stage::Cleared)?;
            self.tx.pass_rebind(run.latest_pass(), &self.tx.source_put(&flow.source)?)?;
            run.allowance = Allowance::default();
            // A complete pass is opened to see whether the new flow has work for it.
            run.pass_open |= run.outcome == Some(Outcome::Complete);
        }
        if !run.pass_open {
            return Ok(Attachment::Idle(run));
        }
        (run.driven_ms, run.failures) = (0, 0);
        self.go_on(run)
    }

    fn launch(&mut self, launch: &Launch) -> Result<Attachment> {
        let Launch { flow, input, in_place_root, append_pass, events } = launch;
        let mut run = match self.tx.run_find(self.id)? {
            Some(run) => run,
            None => {
                let (id, in_place_root, now) = (self.id, in_place_root.as_deref(), self.now);
                let new =
                    NewRun { id, flow: &flow.name, run_key: None, in_place_root, origin: None, managed: false, now };
                self.tx.run_get(self.tx.run_insert(&new)?)?
            }
        };
        if self.all_covered(&run, events)? {
            return Ok(Attachment::AlreadyApplied(run));
        }
        let differs = |what| Err(EngineError::RunDiffers(self.id.clone(), what));
        if !run.managed && run.flow != flow.name {
            return differs("flow");
        }
        if in_place_root.is_some() && *in_place_root != run.in_place_root {
            return differs("project root");
        }
        match (append_pass, run.passes) {
            (true, 0) => return Err(Refusal::NoPassToFollow(run.id).into()),
            (true, passes) if run.pass_open => return Err(Refusal::NotConcluded(run.id, passes).into()),
            (true, _) | (false, 0) => {}
            (false, _) if !events.is_empty() => return differs("event"),
            (false, _) if self.tx.pass_input(run.latest_pass())? != *input => {
                return control::check_unpruned(self.tx, &run, Stage::Emptied).and(differs("input"));
            }
            (false, _) => return self.resume(run, None),
        }
        self.grant(&mut run, flow)?;
        if let Some(why) =
            run_limit(&run, flow).exhausted_by(self.tx.charge_of_run(run.seq)?, "budgets.run").filter(|_| *append_pass)
        {
            return Err(Refusal::BudgetSpent(run.id, why).into());
        }
        let input = input.as_deref().map(Packed::new);
        self.seed(&mut run, &self.tx.source_put(&flow.source)?, flow, input.as_ref())?;
        self.tx.pass_cover_named(run.latest_pass(), events)?;
        Ok(Attachment::Drive { run, flow: Arc::clone(flow), seeded: true })
    }

    fn all_covered(&self, run: &Run, events: &[EventId]) -> Result<bool> {
        let mut covered = Vec::new();
        for event in events {
            covered.extend(self.tx.pass_covering(run.seq, event)?.map(|pass| (event, pass)));
        }
        match covered.first() {
            Some((event, pass)) if covered.len() < events.len() => {
                Err(Refusal::MixedEvents((*event).clone(), *pass).into())
            }
            first => Ok(first.is_some()),
        }
    }

    fn seed(&self, run: &mut Run, source: &SourceHash, flow: &Flow, input: Option<&Packed>) -> Result<()> {
        (run.passes, run.pass_open, run.driven_ms, run.request) = (run.passes + 1, true, 0, None);
        run.vacates = false;
        self.tx.pass_insert(run.latest_pass(), source, input, self.now)?;
        let card = Card::new(ROOT, CardId::entry(&run.id, run.passes), flow.start().clone(), Assignment::default());
        Ok(self.tx.card_save(run.latest_pass(), &card)?)
    }
}
