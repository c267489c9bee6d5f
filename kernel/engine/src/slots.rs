//! Worker slots: a thread each, and a keeper process from the first command on.

use std::collections::HashMap;
use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use conduit_sandbox::{Exit, Finished, Job, Keeper, Stdout, StopHandle};

use crate::driver::Wake;
use crate::station::Workshop;
use crate::visit::{Setback, Visit};

/// Lets the driver stop a slot's command, even one that has not started yet.
#[derive(Default)]
struct Brake {
    pulled: bool,
    keeper: Option<StopHandle>,
}

/// How a slot runs commands.
#[derive(Default)]
pub(crate) struct Hands {
    keeper: Option<Keeper>,
    brake: Arc<Mutex<Brake>>,
}

fn lock(brake: &Mutex<Brake>) -> MutexGuard<'_, Brake> {
    brake.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Hands {
    /// Starts the keeper ahead of its first command. A failure will show then.
    pub fn warm_up(&mut self) {
        self.keeper = self.keeper.take().or_else(|| Keeper::start().ok());
    }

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
}

pub(crate) struct Slots {
    workshop: Arc<Workshop>,
    driver: Sender<Wake>,
    spare: Option<Hands>,
    started: HashMap<u32, (Sender<Visit>, Arc<Mutex<Brake>>)>,
}

impl Slots {
    pub fn new(workshop: Workshop, first: Hands, driver: Sender<Wake>) -> Self {
        Self { workshop: Arc::new(workshop), driver, spare: Some(first), started: HashMap::new() }
    }

    pub fn assign(&mut self, visit: Visit) {
        let (inbox, _) = self.started.entry(visit.slot).or_insert_with(|| {
            let (inbox, visits) = mpsc::channel::<Visit>();
            let mut hands = self.spare.take().unwrap_or_default();
            let (brake, workshop, driver) = (Arc::clone(&hands.brake), Arc::clone(&self.workshop), self.driver.clone());
            std::thread::spawn(move || {
                for visit in visits {
                    let station = workshop.flow.station(&visit.station).ok_or(Setback::Interrupted);
                    let report = station.and_then(|station| workshop.attempt(station, &visit, &mut hands));
                    let _ = driver.send(Wake::Report(visit.slot, Box::new(report)));
                }
            });
            (inbox, brake)
        });
        let _ = inbox.send(visit);
    }

    /// Each busy slot then reports. None takes another command.
    pub fn interrupt(&self) {
        for (_, brake) in self.started.values() {
            let mut brake = lock(brake);
            brake.pulled = true;
            brake.keeper.iter().for_each(StopHandle::stop);
        }
    }
}
