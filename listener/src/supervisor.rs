//! Hands out run slots. The queue is in the store; only the runs that hold a slot are in memory.

use std::collections::{HashMap, VecDeque};
use std::sync::atomic::Ordering;
use std::sync::mpsc::Receiver;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::JoinHandle;
use std::time::Duration;

use conduit_channels::Mode;
use conduit_engine::EngineError;
use conduit_engine::control::{find_run, kernel_died};
use conduit_flow::FlowName;
use conduit_store::{Millis, ProcessLock, Run, RunId, Store, StoreError, millis, now, time_until};

use crate::kernel::{Kernel, Process};
use crate::pool::Pool;
use crate::{Shared, watchdog};

/// The backstop for a lost wake-up.
const SWEEP_INTERVAL: Duration = Duration::from_secs(5);
/// How long a run is left alone when its project root is taken, or its failure could not be stored.
const COOLDOWN_MS: Millis = 500;
/// How long a kernel may take to attach to its run.
const LAUNCH_GRACE_MS: Millis = 60_000;
/// During a burst of deliveries, runs start no more often than this. A run can wait; a sender that times out may never
/// come back.
const BURST_LAUNCH_INTERVAL_MS: Millis = 25;
/// A burst is over once none has been reported for this long.
const BURST_END_MS: Millis = 50;

pub(crate) enum Notice {
    /// Something may have become due.
    Look,
    /// Deliveries are arriving faster than they can be stored one by one.
    Burst,
    /// The run no longer needs its slot, or the kernel can take another run, or both.
    Released(Option<RunId>, Option<Arc<Kernel>>),
    Busy(RunId),
    Died(RunId, String),
    Shutdown,
}

pub(crate) struct Slot {
    flow: FlowName,
    pub kernel: Arc<Process>,
    /// For a kernel that this listener launched.
    pub attach_by: Option<Millis>,
}

/// Shared with the watchdog, and never held across a call to the store.
#[derive(Clone, Default)]
pub(crate) struct Slots(Arc<Mutex<HashMap<RunId, Slot>>>);

impl Slots {
    pub fn lock(&self) -> MutexGuard<'_, HashMap<RunId, Slot>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

struct Supervisor {
    shared: Arc<Shared>,
    store: Store,
    slots: Slots,
    cooling: HashMap<RunId, Millis>,
    /// Counts launches, so that flows take turns.
    turn: u64,
    last_turns: HashMap<FlowName, u64>,
    pool: Pool,
    burst_until: Millis,
    last_launch: Millis,
}

/// The head of one flow's queue.
struct Line {
    flow: FlowName,
    holding: u32,
    limit: u32,
    due: VecDeque<Run>,
}

pub(crate) fn start(shared: &Arc<Shared>, notices: Receiver<Notice>) -> Result<JoinHandle<()>, StoreError> {
    let mut supervisor = Supervisor {
        shared: Arc::clone(shared),
        store: Store::open(&shared.home)?,
        slots: Slots::default(),
        cooling: HashMap::new(),
        turn: 0,
        last_turns: HashMap::new(),
        pool: Pool::default(),
        burst_until: 0,
        last_launch: 0,
    };
    // Survivors count against the limit before anything new is launched.
    for run in supervisor.store.read(|tx| tx.runs_leased())?.iter().filter(|run| run.managed) {
        supervisor.adopt(run);
    }
    watchdog::start(shared, supervisor.slots.clone())?;
    Ok(std::thread::spawn(move || supervisor.serve(&notices)))
}

impl Supervisor {
    fn serve(mut self, notices: &Receiver<Notice>) {
        loop {
            self.shared.supervised_at.store(now(), Ordering::Relaxed);
            let next_due = self.fill_slots().unwrap_or_else(|error| {
                tracing::error!("the queue could not be read: {error}");
                None
            });
            let wake_at = self.cooling.values().copied().chain(next_due).chain(self.pool.tend(&self.shared)).min();
            let first = notices.recv_timeout(wake_at.map_or(SWEEP_INTERVAL, time_until).min(SWEEP_INTERVAL)).ok();
            for notice in first.into_iter().chain(notices.try_iter()) {
                match notice {
                    Notice::Look => {}
                    Notice::Burst => self.burst_until = now() + BURST_END_MS,
                    Notice::Released(id, kernel) => {
                        let slot = id.and_then(|id| self.slots.lock().remove(&id));
                        slot.inspect(|slot| self.shared.polls.wake(&slot.flow));
                        kernel.into_iter().for_each(|kernel| self.pool.take_back(kernel));
                    }
                    Notice::Busy(id) => self.ended(&id, None),
                    Notice::Died(id, why) => self.ended(&id, Some(&why)),
                    Notice::Shutdown => return self.shut_down(),
                }
            }
        }
    }

    fn shut_down(self) {
        if self.shared.settings.mode == Mode::Local {
            for kernel in self.slots.lock().values().map(|slot| &slot.kernel).chain(self.pool.processes()) {
                kernel.kill();
                ProcessLock::wait_for_end(&kernel.0);
            }
        }
    }

    /// Gives each free slot to the flow that holds the fewest. Returns when a run that is backing off falls due.
    fn fill_slots(&mut self) -> Result<Option<Millis>, StoreError> {
        let now = now();
        self.cooling.retain(|_, until| *until > now);
        let in_burst = now < self.burst_until;
        if in_burst && now < self.last_launch + BURST_LAUNCH_INTERVAL_MS {
            return Ok(Some(self.last_launch + BURST_LAUNCH_INTERVAL_MS));
        }
        let (mut lines, next_due) = self.read_lines(now)?;
        while self.free_slots() > 0 {
            let open = lines.iter_mut().filter(|line| line.holding < line.limit && !line.due.is_empty());
            let Some(line) = open.min_by_key(|line| (line.holding, self.last_turns.get(&line.flow))) else { break };
            self.turn += 1;
            self.last_turns.insert(line.flow.clone(), self.turn);
            line.holding += line.due.pop_front().map_or(0, |run| u32::from(self.take_on(&run)));
            self.last_launch = now;
            if in_burst {
                return Ok(Some(now + BURST_LAUNCH_INTERVAL_MS));
            }
        }
        Ok(next_due)
    }

    fn free_slots(&self) -> u32 {
        self.shared.settings.max_concurrent_runs.saturating_sub(self.slots.lock().len() as u32)
    }

    fn read_lines(&mut self, now: Millis) -> Result<(Vec<Line>, Option<Millis>), StoreError> {
        let (free, mut lines, mut next_due) = (self.free_slots(), Vec::new(), Vec::new());
        let paused = self.store.read(|tx| tx.flows_paused())?;
        for (name, served) in self.shared.catalog.flows().iter().filter(|it| free > 0 && !paused.contains_key(it.0)) {
            let holding = self.slots.lock().values().filter(|slot| slot.flow == *name).count() as u32;
            let limit = served.flow.max_concurrent_runs.unwrap_or(u32::MAX);
            // Runs that are cooling count as well, or a taken project root would be tried by the whole backlog.
            let wanted = holding.saturating_add(free).min(limit);
            let mut head = self.store.read(|tx| tx.runs_queued(name, wanted))?;
            head.retain(|run| !self.slots.lock().contains_key(&run.id) && !self.cooling.contains_key(&run.id));
            let (due, later): (VecDeque<Run>, VecDeque<Run>) =
                head.into_iter().partition(|run| run.due_at <= Some(now));
            next_due.extend(later.front().and_then(|run| run.due_at));
            lines.push(Line { flow: name.clone(), holding, limit, due });
        }
        Ok((lines, next_due.into_iter().min()))
    }

    /// Returns whether the run now holds a slot.
    fn take_on(&mut self, run: &Run) -> bool {
        if run.lease_until.is_some() {
            let adopted = self.adopt(run);
            if !adopted {
                self.count_death(run, "its kernel was gone when the listener looked");
            }
            return adopted;
        }
        match self.pool.launch(&self.shared, &run.id) {
            Ok(kernel) => self.occupy(run, kernel, Some(now() + LAUNCH_GRACE_MS)),
            Err(error) => self.count_death(run, &format!("no kernel could be started: {error}")),
        }
        self.slots.lock().contains_key(&run.id)
    }

    fn occupy(&mut self, run: &Run, kernel: Arc<Process>, attach_by: Option<Millis>) {
        self.slots.lock().insert(run.id.clone(), Slot { flow: run.flow.clone(), kernel, attach_by });
    }

    /// Gives a slot to a driver that this listener did not start; false if the run has none.
    fn adopt(&mut self, run: &Run) -> bool {
        let Some(driver) = ProcessLock::watch(&self.shared.home.run(&run.id).driver_lock()) else { return false };
        let (kernel, shared, id) = (Arc::new(Process(driver)), Arc::clone(&self.shared), run.id.clone());
        tracing::info!(run = %id, "adopted a running kernel");
        self.occupy(run, Arc::clone(&kernel), None);
        std::thread::spawn(move || {
            ProcessLock::wait_for_end(&kernel.0);
            shared.tell(Notice::Released(Some(id), None));
            shared.courier.wake();
        });
        true
    }

    /// A kernel has exited without letting go: for a `failure`, or else because it found the run or its root taken.
    fn ended(&mut self, id: &RunId, failure: Option<&str>) {
        self.slots.lock().remove(id);
        match (self.store.read(|tx| find_run(tx, id)), failure) {
            (Ok(run), _) if self.adopt(&run) => {}
            (Ok(run), Some(why)) => self.count_death(&run, why),
            _ => _ = self.cooling.insert(id.clone(), now() + COOLDOWN_MS),
        }
    }

    fn count_death(&mut self, run: &Run, why: &str) {
        tracing::warn!(run = %run.id, "{why:?}");
        self.shared.metrics.count_death(&run.flow);
        let (flows, redrive) = (self.shared.catalog.flows(), self.shared.settings.redrive);
        let Some(served) = flows.get(&run.flow) else { return };
        if let Err(error) =
            self.store.write::<_, EngineError>(|tx| kernel_died(tx, run, &served.flow, why, redrive, now()))
        {
            tracing::error!(run = %run.id, "the failure was not recorded: {error}");
            self.cooling.insert(run.id.clone(), now() + COOLDOWN_MS.max(millis(redrive.interval)));
        }
        self.shared.courier.wake();
        self.shared.polls.wake(&run.flow);
        self.shared.tell(Notice::Look);
    }
}
