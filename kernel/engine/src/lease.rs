//! Proof that a driver is alive. Whoever finds a lease expired may kill its holder.

use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::time::Duration;

use conduit_flow::Flow;
use conduit_store::{Home, Millis, Run, Store, StoreError, millis, now};

/// Any shorter, and a loaded machine would kill healthy kernels.
const TERM_MIN: Duration = Duration::from_secs(2);

pub(crate) fn term(flow: &Flow) -> Duration {
    flow.budgets.no_progress.max(TERM_MIN)
}

/// Renews the lease until it is dropped.
pub(crate) struct Heartbeat {
    _stop: Sender<()>,
}

impl Heartbeat {
    /// `on_beat` is called after each renewal, as a backstop for a wake-up that was lost.
    pub fn start(
        home: Home,
        run: Run,
        term: Duration,
        driven_since: Millis,
        on_beat: impl Fn() + Send + 'static,
    ) -> Self {
        let (stop, stopped) = mpsc::channel();
        let renew = move || {
            Store::open(&home)?.write(|tx| {
                let run = tx.run_reload(&run)?;
                let renewed = Run { lease_until: Some(now() + millis(term)), driven_ms: now() - driven_since, ..run };
                if run.lease_until.is_some() { tx.run_save(&renewed) } else { Ok::<_, StoreError>(()) }
            })
        };
        std::thread::spawn(move || {
            while stopped.recv_timeout(term / 4) == Err(RecvTimeoutError::Timeout) {
                if let Err(error) = renew() {
                    tracing::warn!("the lease was not renewed: {error}");
                }
                on_beat();
            }
        });
        Self { _stop: stop }
    }
}
