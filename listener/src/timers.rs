//! Fires the timeouts of asks. They are in the store, so a restart neither loses nor restarts one.

use std::sync::Arc;
use std::time::Duration;

use conduit_engine::{EngineError, asks};
use conduit_store::{Store, StoreError, now, time_until};

use crate::Shared;

/// A new ask is noticed within this time.
const LOOK_INTERVAL: Duration = Duration::from_millis(500);

pub(crate) fn start(shared: &Arc<Shared>) -> Result<(), StoreError> {
    let (mut store, shared) = (Store::open(&shared.home)?, Arc::clone(shared));
    std::thread::spawn(move || {
        loop {
            let next = store.read(|tx| tx.ask_next_to_expire()).ok().flatten().and_then(|ask| ask.expires_at);
            if next.is_none_or(|at| at > now()) {
                std::thread::sleep(next.map_or(LOOK_INTERVAL, time_until).min(LOOK_INTERVAL));
                continue;
            }
            // Read again, because an answer may have come first.
            let expired = store.write(|tx| -> Result<_, EngineError> {
                let due = tx.ask_next_to_expire()?.filter(|ask| ask.expires_at <= Some(now()));
                due.map(|ask| asks::expire(tx, ask, now())).transpose()
            });
            match expired {
                Ok(run) => run.iter().for_each(|run| shared.stir(&run.id)),
                Err(error) => {
                    tracing::error!("an ask's timeout could not be applied: {error}");
                    std::thread::sleep(LOOK_INTERVAL * 10);
                }
            }
        }
    });
    Ok(())
}
