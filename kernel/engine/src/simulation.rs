//! The core on a made-up clock, with made-up workers, crashing at random. Each seed replays exactly.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use conduit_flow::{Flow, Source};
use conduit_store::{Assignment, Checkpoint, Home, Millis, Outcome, Request, RunId, State, Store};

use crate::attach::{Attacher, Attachment, Compiled, Launch, Start};
use crate::error::{EngineError, Result};
use crate::pass::Pass;
use crate::planner::Patience;
use crate::visit::{Ended, Product, Report, Setback, Verdict, Visit};

const SEEDS: u64 = 150;
const TICKS_MAX: u32 = 2_000;
/// After this, nothing goes wrong any more, and the run has to complete.
const TROUBLED_TICKS: u32 = 120;
const SLOTS: u32 = 3;

const FLOW: &str = "
flow: simulated
budgets: {run: {wall_clock_minutes: 1000}, per_card: {max_execution_attempts: 2}}
x-worker: &worker {command: x}
stations:
  - {id: plan, worker: *worker, outputs: [plan], fan_out: 5, child_entry: make, child_terminal: pay, resume_at: join}
  - {id: make, worker: *worker, wip: 2, check: {critic: *worker, on_reject: make, rework_cap: 1}}
  - {id: pay, worker: *worker, effectful: true}
  - {id: join, worker: *worker, fan_in: all, check: {critic: *worker, on_reject: plan, rework_cap: 1}}
  - {id: publish, worker: *worker, effectful: true, on_failure: scrap}
";

struct World {
    random: fastrand::Rng,
    store: Store,
    flow: Arc<Flow>,
    id: RunId,
    now: Millis,
    troubled: bool,
    in_flight: Vec<Visit>,
    /// Effects that have been started since a person last asked for a retry.
    started_effects: HashSet<String>,
    /// Visits whose result has been committed.
    finished: HashSet<String>,
}

impl World {
    fn attach(&mut self, start: &Start) -> Option<Pass> {
        let Self { store, id, now, .. } = self;
        let attached = store.write(|tx| {
            match (Attacher { tx, id, compiled: &mut Compiled::default(), allowance: Default::default(), now: *now })
                .attach(start)?
            {
                Attachment::Drive { mut run, flow, .. } => {
                    run.take_lease(*now);
                    (run.outcome, run.release_at) = (None, None);
                    Pass::open(tx, run, flow, SLOTS, Patience::BY_HAND, *now).map(Some)
                }
                _ => Ok(None),
            }
        });
        attached.unwrap()
    }

    fn report(&mut self, visit: &Visit) -> Report {
        let station = self.flow.station(&visit.station).unwrap();
        let luck = if self.troubled { self.random.u32(0..12) } else { u32::MAX };
        let child = |n: u32| {
            let depends_on = (n >= 3).then(|| format!("c{}", n - 3).parse().unwrap()).into_iter().collect();
            (format!("c{n}").parse().unwrap(), Assignment { depends_on, ..Default::default() })
        };
        match luck {
            0 => Err(Setback::Failed("failed".to_owned())),
            1 => Err(Setback::Unknown("timed out".to_owned())),
            5 => {
                let wait = Some(std::time::Duration::from_secs(self.random.u64(..20)));
                Err(Setback::PutOff { reason: "later".to_owned(), wait, is_rate_limit: true })
            }
            _ => Ok(Product {
                assets: Vec::new(),
                checkpoint: Checkpoint::default(),
                reused: false,
                verdict: match station.rework_target() {
                    Some(_) if luck < 5 => {
                        Verdict { rejects: true, findings: vec![format!("flaw {luck}")], ..Verdict::PASS }
                    }
                    _ => Verdict::PASS,
                },
                parcels: Vec::new(),
                children: station.fan_out.as_ref().map(|_| Ok((0..self.random.u32(0..6)).map(child).collect())),
            }),
        }
    }

    /// Returns whether the driver is still there.
    fn tick(&mut self, pass: &mut Pass) -> bool {
        self.now += self.random.i64(0..400);
        self.random.shuffle(&mut self.in_flight);
        let ended = self.in_flight.split_off(self.random.usize(0..=self.in_flight.len()));
        let reports: Vec<Ended> =
            ended.iter().map(|it| Ended { sight: None, slot: it.slot, report: self.report(it), bill: None }).collect();
        for (visit, _) in ended.iter().zip(&reports).filter(|(_, it)| matches!(it.report, Err(Setback::PutOff { .. })))
        {
            self.started_effects.remove(&visit.idempotency_key);
        }
        let succeeded: Vec<String> = ended
            .iter()
            .zip(&reports)
            .filter(|(_, it)| it.report.as_ref().is_ok_and(|it| !it.verdict.rejects))
            .map(|(it, _)| it.idempotency_key.clone())
            .collect();

        let crash = if self.troubled { self.random.u32(0..16) } else { u32::MAX };
        let stepped = self.store.write(|tx| -> Result<_> {
            let step = pass.step(tx, Vec::new(), reports, self.now)?;
            if crash == 0 { Err(EngineError::RunBusy(self.id.clone())) } else { Ok(step) }
        });
        let step = match stepped {
            Err(EngineError::RunBusy(_)) => return false,
            stepped => stepped.unwrap(),
        };
        self.finished.extend(succeeded);
        for visit in step.visits {
            assert!(!self.finished.contains(&visit.idempotency_key), "a finished visit ran again: {visit:?}");
            if self.flow.station(&visit.station).unwrap().effectful {
                assert!(step.must_sync && self.started_effects.insert(visit.idempotency_key.clone()), "{visit:?}");
            }
            let is_done = |id| pass.board.find(id).unwrap().state == State::Complete;
            assert!(visit.assignment.depends_on.iter().all(is_done), "{visit:?}");
            self.in_flight.push(visit);
        }
        self.check_limits();
        assert!(step.let_go || !self.in_flight.is_empty() || step.wake_at.is_some(), "it would wait for ever");
        !step.let_go && crash != 1
    }

    fn check_limits(&self) {
        let mut occupancy = HashMap::new();
        self.in_flight.iter().for_each(|visit| *occupancy.entry(&visit.station).or_insert(0) += 1);
        assert!(occupancy.iter().all(|(id, count)| *count <= self.flow.station(id).unwrap().wip));
        assert!(self.in_flight.len() <= SLOTS as usize);
    }

    fn run_to_completion(&mut self) {
        let launch =
            Launch { flow: self.flow.clone(), input: None, in_place_root: None, append_pass: false, events: vec![] };
        let mut driver = self.attach(&Start::Launch(launch));
        for tick in 0..TICKS_MAX {
            self.troubled = tick < TROUBLED_TICKS;
            if driver.as_mut().is_some_and(|pass| self.tick(pass)) {
                continue;
            }
            self.in_flight.clear();
            let run = self.store.read(|tx| tx.run_find(&self.id)).unwrap().unwrap();
            driver = match run.outcome {
                Some(Outcome::Complete) => return assert_eq!((run.pass_open, run.request), (false, None::<Request>)),
                Some(Outcome::Held | Outcome::Scrapped) => {
                    self.started_effects.clear();
                    self.attach(&Start::Retry(Default::default(), None))
                }
                None | Some(Outcome::Parked) => {
                    self.now = run.release_at.unwrap_or(self.now);
                    self.attach(&Start::Resume(None))
                }
                Some(outcome) => panic!("{outcome}: {:?}", run.reason),
            };
        }
        panic!("the run did not complete");
    }
}

#[test]
fn crashes_repeat_no_effect_and_no_finished_visit_and_the_run_completes() {
    let dir = tempfile::tempdir().unwrap();
    let home = Home::create(dir.path()).unwrap();
    let source = Source { path: "/flow.yaml".into(), text: FLOW.into(), ..Source::default() };
    let flow = Arc::new(conduit_flow::restore(source).unwrap());
    let _keeps_the_log_open = Store::open(&home).unwrap();
    for seed in 0..SEEDS {
        println!("seed {seed}");
        let mut world = World {
            random: fastrand::Rng::with_seed(seed),
            store: Store::open(&home).unwrap(),
            flow: flow.clone(),
            id: format!("seed-{seed}").parse().unwrap(),
            now: 1,
            troubled: true,
            in_flight: Vec::new(),
            started_effects: HashSet::new(),
            finished: HashSet::new(),
        };
        world.run_to_completion();
    }
}
