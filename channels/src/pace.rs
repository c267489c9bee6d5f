//! Keeps calls within Slack's limits. The limiters' state is in the store, so many senders share one allowance.

use std::cell::Cell;
use std::num::NonZeroU32;
use std::time::Duration;

use conduit_store::{Millis, StoreError, Tx, millis};
use governor::clock::{Clock, FakeRelativeClock};
use governor::middleware::NoOpMiddleware;
use governor::nanos::Nanos;
use governor::state::{NotKeyed, StateStore};
use governor::{Quota, RateLimiter};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Call {
    Post,
    Upload,
    Edit,
    Lookup,
}

/// One allowance.
pub(crate) struct Lane {
    name: String,
    quota: Quota,
}

#[derive(Default, serde::Serialize, serde::Deserialize)]
struct Usage {
    limiter: Option<u64>,
    paused_until: Millis,
}

/// Lends a stored value to governor for one decision.
struct Lent<'a>(&'a Cell<Option<u64>>);

impl StateStore for Lent<'_> {
    type Key = NotKeyed;

    fn measure_and_replace<T, F: Fn(Option<Nanos>) -> Result<(T, Nanos), E>, E>(
        &self,
        _: &NotKeyed,
        decide: F,
    ) -> Result<T, E> {
        let (verdict, next) = decide(self.0.get().map(Nanos::from))?;
        self.0.set(Some(next.into()));
        Ok(verdict)
    }
}

impl Lane {
    /// Posts are limited in each channel, and everything else over the whole workspace.
    pub fn of(call: Call, channel: &str) -> Self {
        let (name, a_minute, burst) = match call {
            Call::Post => (format!("post/{channel}"), 60, 3),
            Call::Upload => ("upload".to_owned(), 60, 5),
            Call::Edit => ("edit".to_owned(), 45, 5),
            Call::Lookup => ("lookup".to_owned(), 45, 10),
        };
        let positive = |count| NonZeroU32::new(count).unwrap_or(NonZeroU32::MIN);
        Self { name: format!("pace/{name}"), quota: Quota::per_minute(positive(a_minute)).allow_burst(positive(burst)) }
    }

    /// Takes a turn, or says when there will be one.
    pub fn enter(&self, tx: &Tx, now: Millis) -> Result<Result<(), Millis>, StoreError> {
        let usage: Usage = tx.fact(&self.name)?.unwrap_or_default();
        if usage.paused_until > now {
            return Ok(Err(usage.paused_until));
        }
        // Made at zero and then set, so that every process's limiter counts from the same epoch.
        let (state, clock) = (Cell::new(usage.limiter), FakeRelativeClock::default());
        let limiter = RateLimiter::<_, _, _, NoOpMiddleware<Nanos>>::new(self.quota, Lent(&state), clock.clone());
        clock.advance(Duration::from_millis(now.unsigned_abs()));
        match limiter.check() {
            Ok(()) => tx.fact_put(&self.name, &Usage { limiter: state.get(), ..usage }).map(Ok),
            Err(not_until) => Ok(Err(now + 1 + millis(not_until.wait_time_from(clock.now())))),
        }
    }

    pub fn pause(&self, tx: &Tx, until: Millis) -> Result<(), StoreError> {
        tx.fact_put(&self.name, &Usage { paused_until: until, ..tx.fact(&self.name)?.unwrap_or_default() })
    }
}
