//! Worker slots: a thread each, and a keeper process from the first command on.

use std::collections::HashMap;
use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use conduit_sandbox::{Exit, Finished, Job, Keeper, Stdout, StopHandle};

use crate::driver::Wake;
use crate::station::Workshop;
use crate::visit::{Bill, Ended, News, Setback, Visit};

/// Lets the driver stop a slot's command or call, even one that has not started yet.
#[derive(Default)]
struct Brake {
    pulled: bool,
    keeper: Option<StopHandle>,
    abandon: Option<Box<dyn FnOnce() + Send>>,
}

/// How a slot runs commands and makes calls.
#[derive(Default)]
pub(crate) struct Hands {
    keeper: Option<Keeper>,
    brake: Arc<Mutex<Brake>>,
    driver: Option<Sender<Wake>>,
    /// Of the attempt under way, whatever comes of it.
    pub bill: Option<Bill>,
}

fn lock(brake: &Mutex<Brake>) -> MutexGuard<'_, Brake> {
    brake.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Hands {
    pub fn run(&mut self, job: &Job) -> Finished {
        let not_run = |exit| Finished { exit, stdout: Stdout::Empty, last_words: String::new() };
        let alive = self.keeper.take().and_then(|mut keeper| keeper.is_alive().then_some(keeper));
        let keeper = match alive.map_or_else(Keeper::start, Ok) {
            Ok(keeper) => self.keeper.insert(keeper),
            Err(error) => return not_run(Exit::NotStarted(error.to_string())),
        };
        match &mut *lock(&self.brake) {
            Brake { pulled: true, .. } => return not_run(Exit::Stopped),
            brake => brake.keeper = Some(keeper.stop_handle()),
        }
        keeper.run(job)
    }

    /// Can tell the driver things while these are busy.
    pub fn messenger(&self) -> Self {
        Self { driver: self.driver.clone(), ..Self::default() }
    }

    pub fn tell(&self, visit: &Visit, news: News) {
        let _ = self.driver.as_ref().map(|driver| driver.send(Wake::News(visit.slot, Box::new(news))));
    }

    /// Whether the budgets and the provider allow another call. All that has been told is stored by then.
    pub fn may_go_on(&self, visit: &Visit) -> bool {
        let (answer, leave) = mpsc::channel();
        self.tell(visit, News::MayGoOn(answer));
        leave.recv().is_ok()
    }

    /// A blocking call cannot be cut short, so it gets a thread that can be left behind. `None` if it was.
    pub fn unless_stopped<T: Send + 'static>(
        &mut self,
        call: impl FnOnce() -> T + Send + 'static,
    ) -> Result<Option<T>, Setback> {
        let (sender, ending) = mpsc::channel();
        let stopper = sender.clone();
        match &mut *lock(&self.brake) {
            Brake { pulled: true, .. } => return Err(Setback::Interrupted),
            brake => brake.abandon = Some(Box::new(move || _ = stopper.send(None))),
        }
        let started = std::thread::Builder::new().spawn(move || _ = sender.send(Some(call())));
        started.map_err(|error| Setback::Failed(format!("the call could not be started: {error}")))?;
        Ok(ending.recv().ok().flatten())
    }
}

struct Slot {
    inbox: Sender<(Arc<Workshop>, Visit)>,
    brake: Arc<Mutex<Brake>>,
}

impl Slot {
    fn start(keeper: Option<Keeper>, driver: Sender<Wake>) -> Self {
        let (inbox, visits) = mpsc::channel::<(Arc<Workshop>, Visit)>();
        let mut hands = Hands { keeper, driver: Some(driver.clone()), ..Hands::default() };
        let brake = Arc::clone(&hands.brake);
        std::thread::spawn(move || {
            for (workshop, visit) in visits {
                let station = workshop.flow.station(&visit.station);
                let report = station.map_or(Err(Setback::Interrupted), |it| workshop.attempt(it, &visit, &mut hands));
                let sight = station.and_then(|station| workshop.look(station, &visit, &report, &mut hands));
                // It may hold the project root's lock, which has to end with the pass.
                drop(workshop);
                let _ = driver.send(Wake::Ended(Box::new(Ended {
                    slot: visit.slot,
                    report,
                    bill: hands.bill.take(),
                    sight,
                })));
            }
        });
        Self { inbox, brake }
    }
}

pub(crate) struct Slots {
    pub driver: Sender<Wake>,
    started: HashMap<u32, Slot>,
}

impl Slots {
    pub fn new(driver: Sender<Wake>) -> Self {
        Self { driver, started: HashMap::new() }
    }

    /// Between passes: leaves just the first slot, with its keeper running. If that cannot start, its command says so.
    pub fn make_ready(&mut self) {
        self.started.retain(|number, _| *number == 0);
        self.started.entry(0).or_insert_with(|| Slot::start(Keeper::start().ok(), self.driver.clone()));
    }

    pub fn assign(&mut self, workshop: &Arc<Workshop>, visit: Visit) {
        let slot = self.started.entry(visit.slot).or_insert_with(|| Slot::start(None, self.driver.clone()));
        let _ = slot.inbox.send((Arc::clone(workshop), visit));
    }

    /// Each busy slot then reports, and ends.
    pub fn interrupt(&mut self) {
        for (_, slot) in self.started.drain() {
            let mut brake = lock(&slot.brake);
            brake.pulled = true;
            brake.keeper.iter().for_each(StopHandle::stop);
            brake.abandon.take().into_iter().for_each(|abandon| abandon());
        }
    }
}
