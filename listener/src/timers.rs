//! Fires the timeouts of asks. They are in the store, so a restart neither loses nor restarts one.

use std::sync::Arc;
use std::time::Duration;

use conduit_engine::{EngineError, asks};
use conduit_store::{Millis, Store, StoreError, now, time_until};

use crate::Shared;
use crate::slack::catch_up::heard_until;

/// A new ask is noticed within this time.
const LOOK_INTERVAL: Duration = Duration::from_millis(500);
/// How long a timeout waits for Slack to be heard again.
const DEAF_GRACE_MS: Millis = 3_600_000;

pub(crate) fn start(shared: &Arc<Shared>) -> Result<(), StoreError> {
    let (mut store, shared) = (Store::open(&shared.home)?, Arc::clone(shared));
    std::thread::spawn(move || {
        loop {
            let next = store.read(|tx| tx.ask_next_to_expire()).ok().flatten().and_then(|ask| ask.expires_at);
            // An answer that was given in time may not have reached us yet.
            let is_up = |at: Millis| {
                at <= now() && (heard_until(&shared) >= Some(at) || at.max(shared.started_at) + DEAF_GRACE_MS < now())
            };
            if !next.is_some_and(is_up) {
                std::thread::sleep(next.map_or(LOOK_INTERVAL, time_until).clamp(LOOK_INTERVAL / 10, LOOK_INTERVAL));
                continue;
            }
            // Read again, because an answer may have come first.
            let expired = store.write(|tx| -> Result<_, EngineError> {
                let due = tx.ask_next_to_expire()?.filter(|ask| ask.expires_at.is_some_and(is_up));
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
