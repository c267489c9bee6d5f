//! Proof that a driver is alive. Whoever finds a lease expired may kill its holder.

use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::time::Duration;

use conduit_flow::Flow;
use conduit_store::{Home, Millis, Run, Store, StoreError, millis, now};

/// Any shorter, and a loaded machine would kill healthy kernels.
const TERM_MIN: Duration = Duration::from_secs(2);
const RENEWALS_A_TERM: u32 = 4;

pub(crate) fn term(flow: &Flow) -> Duration {
    flow.budgets.no_progress.max(TERM_MIN)
}

/// Is renewed until it is dropped.
pub(crate) struct Lease {
    run: Run,
    term: Millis,
    driven_since: Millis,
}

/// A thread of its own, so that hashing or cloning on the driver's does not look like a stall.
pub(crate) struct Heartbeat(Arc<Mutex<Weak<Lease>>>);

impl Heartbeat {
    /// `on_beat` is called after each renewal, as a backstop for a wake-up that was lost.
    pub fn start(home: Home, on_beat: impl Fn() + Send + 'static) -> Self {
        let held = Arc::new(Mutex::new(Weak::<Lease>::new()));
        let watched = Arc::downgrade(&held);
        std::thread::spawn(move || {
            let mut renewed_at = 0;
            while let Some(held) = watched.upgrade() {
                let lease = held.lock().unwrap_or_else(PoisonError::into_inner).upgrade();
                if let Some(lease) = lease.filter(|lease| lease.is_due(renewed_at)) {
                    renewed_at = now();
                    if let Err(error) = lease.renew(&home) {
                        tracing::warn!("the lease was not renewed: {error}");
                    }
                    on_beat();
                }
                std::thread::sleep(TERM_MIN / RENEWALS_A_TERM);
            }
        });
        Self(held)
    }

    pub fn keep_alive(&self, run: Run, term: Duration, driven_since: Millis) -> Arc<Lease> {
        let lease = Arc::new(Lease { run, term: millis(term), driven_since });
        *self.0.lock().unwrap_or_else(PoisonError::into_inner) = Arc::downgrade(&lease);
        lease
    }
}

impl Lease {
    fn is_due(&self, renewed_at: Millis) -> bool {
        let taken_at = self.run.lease_until.unwrap_or_default() - self.term;
        now() - renewed_at.max(taken_at) >= self.term / Millis::from(RENEWALS_A_TERM)
    }

    fn renew(&self, home: &Home) -> Result<(), StoreError> {
        Store::open(home)?.write(|tx| {
            let run = tx.run_get(self.run.seq)?;
            if run.fence != self.run.fence || run.lease_until.is_none() {
                return Ok(());
            }
            tx.run_save(&Run { lease_until: Some(now() + self.term), driven_ms: now() - self.driven_since, ..run })
        })
    }
}
