//! Kernels that have no run. One is kept ready, and the rest are dismissed when things are quiet.

use std::io;
use std::sync::Arc;

use conduit_store::{Millis, RunId, now};

use crate::Shared;
use crate::kernel::{Kernel, Process};

/// Starting a kernel any sooner would take processor time from the run that has just been launched.
const REFILL_DELAY_MS: Millis = 20;
const QUIET_MS: Millis = 1_000;

#[derive(Default)]
pub(crate) struct Pool {
    idle: Vec<Arc<Kernel>>,
    last_launch: Millis,
    refilled: bool,
}

impl Pool {
    pub fn launch(&mut self, shared: &Arc<Shared>, run: &RunId) -> io::Result<Arc<Process>> {
        (self.last_launch, self.refilled) = (now(), false);
        // One may have been killed while it waited.
        let ready = std::iter::from_fn(|| self.idle.pop()).find_map(|kernel| kernel.assign(shared, run).ok());
        ready.map_or_else(|| Kernel::start(shared)?.assign(shared, run), Ok)
    }

    pub fn take_back(&mut self, kernel: Arc<Kernel>) {
        self.idle.push(kernel);
    }

    pub fn processes(&self) -> impl Iterator<Item = &Arc<Process>> {
        self.idle.iter().map(|kernel| &kernel.process)
    }

    /// Returns when it should be called again.
    pub fn tend(&mut self, shared: &Arc<Shared>) -> Option<Millis> {
        let due = match self.idle.len() {
            0 if !self.refilled => self.last_launch + REFILL_DELAY_MS,
            0 | 1 => return None,
            _ => self.last_launch + QUIET_MS,
        };
        if due > now() {
            return Some(due);
        }
        if self.idle.is_empty() {
            // A failure is reported by the launch that meets it.
            self.idle.extend(Kernel::start(shared).ok());
            self.refilled = true;
        }
        self.idle.drain(self.idle.len().min(1)..).for_each(|kernel| kernel.dismiss());
        None
    }
}
