//! Kills kernels that have stopped showing signs of life. It only reads the store, because a frozen kernel may hold
//! the write lock.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use conduit_engine::control::kernel_froze;
use conduit_store::{Millis, ProcessLock, RunId, Store, StoreError, now};

use crate::Shared;
use crate::supervisor::Slots;

const INTERVAL: Duration = Duration::from_secs(1);

pub(crate) fn start(shared: &Arc<Shared>, slots: Slots) -> Result<(), StoreError> {
    let (mut store, home, shared) = (Store::open(&shared.home)?, shared.home.clone(), Arc::clone(shared));
    std::thread::spawn(move || {
        // Each has to be overdue twice running, so that kernels get their chance after the machine has slept.
        let mut suspects: HashMap<RunId, Millis> = HashMap::new();
        loop {
            std::thread::sleep(INTERVAL);
            let Ok(leased) = store.read(|tx| tx.runs_leased()) else { continue };
            let mut deadlines: HashMap<RunId, Millis> =
                slots.lock().iter().filter_map(|(id, slot)| Some((id.clone(), slot.attach_by?))).collect();
            deadlines.extend(leased.into_iter().filter_map(|run| Some((run.id, run.lease_until?))));
            let lock = |id: &RunId| home.run(id).driver_lock();
            deadlines.retain(|id, deadline| *deadline < now() && ProcessLock::is_overdue(&lock(id)));
            for (id, _) in deadlines.iter().filter(|(id, deadline)| suspects.get(*id) == Some(deadline)) {
                let own = slots.lock().get(id).map(|slot| Arc::clone(&slot.kernel));
                let lock = lock(id);
                if own.is_some() || ProcessLock::holder(&lock).is_some() {
                    tracing::error!(run = %id, "its kernel has stopped renewing its lease, and is being killed");
                    own.map_or_else(|| ProcessLock::evict(&lock), |kernel| kernel.kill());
                    alert(&shared, id.clone());
                }
            }
            suspects = deadlines;
        }
    });
    Ok(())
}

/// On another thread, since this writes.
fn alert(shared: &Arc<Shared>, id: RunId) {
    let shared = Arc::clone(shared);
    std::thread::spawn(move || {
        // A kernel that never attached is reported as a failed launch.
        let _ = Store::open(&shared.home).map(|mut store| store.write(|tx| kernel_froze(tx, &id, now())));
        shared.courier.wake();
    });
}
