//! The resident process: accepts events, and keeps a kernel driving every run that is due.
//!
//! Requests are handled on tokio. Whatever touches the store has a thread of its own, so that none of them can hold
//! up another: [`writer`] commits events, [`supervisor`] launches kernels, [`watchdog`] kills frozen ones, and
//! [`reload`] follows the flow files.

mod body;
mod catalog;
mod delivery;
mod kernel;
mod pool;
mod reload;
mod reply;
mod server;
mod supervisor;
mod watchdog;
mod writer;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::atomic::AtomicU32;
use std::sync::{Arc, mpsc};

use conduit_channels::{Channels, Courier, Mode};
use conduit_engine::control::Redrive;
use conduit_engine::{EngineError, Environment};
use conduit_flow::{Address, FlowName, Rejected, Vendors};
use conduit_store::{Home, ProcessLock, Store, StoreError};
use tokio::signal::unix::{SignalKind, signal};

use catalog::Catalog;
pub use catalog::check;
pub use kernel::{BUSY_EXIT_CODE, KERNEL_ARGUMENTS, Order, READY_LINE, RELEASED_LINE};
use supervisor::Notice;

pub struct Settings {
    pub address: SocketAddr,
    pub flows: Vec<(FlowName, PathBuf)>,
    /// Start even if some flows do not load, as long as one does.
    pub tolerate_broken_flows: bool,
    pub vendors: Vendors,
    pub max_concurrent_runs: u32,
    pub alert_channel: Option<Address>,
    pub redrive: Redrive,
    pub environment: Environment,
    /// With local channels, kernels end with the listener. Otherwise they go on, and its successor adopts them.
    pub mode: Mode,
}

#[derive(Debug, thiserror::Error)]
pub enum ListenError {
    #[error(transparent)]
    Flow(#[from] Rejected),
    #[error("flow {0} has no webhook in `channels.ingress`, so there is nothing to listen for; use `conduit run`")]
    NoIngress(FlowName),
    #[error("{variable} is unset or blank; {needed_for}")]
    MissingSecret { variable: String, needed_for: String },
    #[error("there are no flows to serve")]
    NoFlows,
    #[error("another listener is using {0}; stop it, or choose another home with --home")]
    HomeBusy(PathBuf),
    #[error("cannot listen on {0}: {1}; choose another --port or --bind")]
    Bind(SocketAddr, std::io::Error),
    #[error(transparent)]
    Engine(#[from] EngineError),
    #[error(transparent)]
    Store(#[from] StoreError),
    #[error("cannot start the listener: {0}")]
    Io(#[from] std::io::Error),
}

/// What the listener's threads have in common.
struct Shared {
    home: Home,
    settings: Settings,
    catalog: Catalog,
    courier: Courier,
    supervisor: mpsc::Sender<Notice>,
    /// Kernels that have let go of their run and are still sending its messages.
    kernels_sending: AtomicU32,
}

impl Shared {
    fn channels(&self) -> Channels {
        Channels::new(self.settings.mode, &self.settings.environment)
    }

    fn tell(&self, notice: Notice) {
        // The supervisor ends only when the listener does.
        let _ = self.supervisor.send(notice);
    }
}

/// Serves until it is interrupted or terminated. `on_ready` is given the address once requests will be answered.
pub fn listen(home: Home, settings: Settings, on_ready: impl FnOnce(SocketAddr)) -> Result<(), ListenError> {
    let runtime = tokio::runtime::Builder::new_multi_thread().enable_all().build()?;
    let _context = runtime.enter();
    let mut wake = signal(SignalKind::from_raw(ProcessLock::WAKE.as_raw()))?;
    let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    let _lock =
        ProcessLock::try_acquire(&home.listener_lock())?.ok_or(ListenError::HomeBusy(home.path().to_owned()))?;

    let mut store = Store::open(&home)?;
    let catalog = Catalog::start(&mut store, &home, &settings)?;
    let socket = runtime.block_on(tokio::net::TcpListener::bind(settings.address));
    let socket = socket.map_err(|error| ListenError::Bind(settings.address, error))?;
    // A kernel that is the last to close the journal would have to fold its log into it, on every run.
    let _journal = conduit_store::Journal::open(&home)?;

    let courier = Courier::start(home.clone(), Channels::new(settings.mode, &settings.environment), None);
    let (supervisor, notices) = mpsc::channel();
    let shared = Arc::new(Shared { home, settings, catalog, courier, supervisor, kernels_sending: AtomicU32::new(0) });
    let writer = writer::start(&shared, store);
    let supervising = supervisor::start(&shared, notices)?;
    reload::start(&shared);
    on_ready(socket.local_addr()?);

    runtime.block_on(server::serve(socket, Arc::clone(&shared), writer, async {
        loop {
            tokio::select! {
                _ = wake.recv() => {
                    shared.tell(Notice::Look);
                    shared.courier.wake();
                }
                _ = interrupt.recv() => break,
                _ = terminate.recv() => break,
            }
        }
    }));
    shared.tell(Notice::Shutdown);
    if shared.settings.mode == Mode::Local {
        let _ = supervising.join();
    }
    Ok(())
}
