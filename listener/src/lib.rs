//! The resident process: accepts events, and keeps a kernel driving every run that is due.
//!
//! Requests are handled on tokio. Whatever touches the store has a thread of its own, so that none of them can hold
//! up another: [`writer`] commits events, [`supervisor`] launches kernels, [`watchdog`] kills frozen ones, and
//! [`reload`] follows the flow files.

mod admin;
mod alert;
mod body;
mod catalog;
mod control;
mod delivery;
mod export;
mod health;
mod kernel;
mod metrics;
mod pool;
mod reload;
mod reply;
mod roster;
mod served;
mod server;
mod slack;
mod sources;
mod supervisor;
mod systemd;
mod timers;
mod upkeep;
mod watchdog;
mod writer;

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::atomic::{AtomicI64, AtomicU32, Ordering};
use std::sync::{Arc, OnceLock, mpsc};
use std::time::Duration;

use conduit_adapters::otlp;
use conduit_adapters::slack::{Identity, SlackError, TOKEN_VARIABLE};
use conduit_channels::{Channels, Courier, Mode};
use conduit_engine::control::Redrive;
use conduit_engine::{EngineError, Environment, UnreadableSecret};
use conduit_flow::{
    APP_TOKEN_VARIABLE, Address, FlowName, Gates, Manifest, Rejected, SIGNING_SECRET_VARIABLE, Ticket, Vendors,
};
use conduit_store::{Home, Millis, ProcessLock, RunId, Store, StoreError};
use sd_notify::NotifyState;
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};

use catalog::Catalog;
pub use catalog::{check, secret_text};
pub use control::{Host, run_in_listener};
pub use kernel::{BUSY_EXIT_CODE, KERNEL_ARGUMENTS, Order, READY_LINE, RELEASED_LINE};
pub use roster::last_good_manifest;
pub use sources::poll_failure_fact;
use supervisor::Notice;

/// The secrets that Conduit uses without a flow naming them.
pub const SERVICE_SECRETS: [&str; 7] = [
    TOKEN_VARIABLE,
    APP_TOKEN_VARIABLE,
    SIGNING_SECRET_VARIABLE,
    "SLACK_SIGNING_SECRET_PREVIOUS",
    "CONDUIT_SLACK_SIGNING_SECRET",
    otlp::SECRET_VARIABLES[0],
    otlp::SECRET_VARIABLES[1],
];

/// How long a listener that is stopping waits for the message that it is sending.
const SEND_PATIENCE: Duration = Duration::from_secs(10);

pub struct Settings {
    /// Unused if systemd passes a socket.
    pub address: SocketAddr,
    pub admin_address: Option<SocketAddr>,
    /// What makes a kernel log as the listener does.
    pub log_arguments: Vec<String>,
    pub logs_json: bool,
    /// Read again with the flows.
    pub manifest: Option<PathBuf>,
    pub flows: Vec<(FlowName, PathBuf)>,
    /// The command line's, which replace those of every flow's tracker.
    pub gates: Gates,
    /// The manifest's at the start, which come next.
    pub flow_gates: BTreeMap<FlowName, Gates>,
    /// Dispatched once, at the start.
    pub sample_tickets: Vec<(FlowName, Ticket)>,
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

impl Settings {
    fn read_manifest(&self) -> Result<Option<Manifest>, Rejected> {
        self.manifest.as_ref().map(|path| Manifest::load(path, self.vendors)).transpose()
    }
}

#[derive(Debug, thiserror::Error)]
pub enum ListenError {
    #[error(transparent)]
    Flow(#[from] Rejected),
    #[error("flow {0} has no binding in `channels.ingress`, so there is nothing to listen for; use `conduit run`")]
    NoIngress(FlowName),
    #[error("{variable} is unset or blank; {needed_for}")]
    MissingSecret { variable: String, needed_for: String },
    #[error(transparent)]
    UnreadableSecret(#[from] UnreadableSecret),
    #[error("the sockets from systemd cannot be used: {0}; give the socket unit one ListenStream with a port")]
    Activation(String),
    #[error("{0}")]
    Unusable(String),
    #[error("there are no flows to serve")]
    NoFlows,
    #[error("another listener is using {0}; stop it, or choose another home with --home")]
    HomeBusy(PathBuf),
    #[error("cannot listen on {0}: {1}; choose another port or address")]
    Bind(SocketAddr, std::io::Error),
    #[error("Slack: {0}")]
    Slack(#[from] SlackError),
    #[error(transparent)]
    Engine(#[from] EngineError),
    #[error(transparent)]
    Store(#[from] StoreError),
    #[error("{1}: flow {0} needs it to post; `conduit dev` prints messages instead")]
    Channel(FlowName, conduit_channels::Lack),
    #[error("traces cannot be exported: {0}")]
    Export(String),
    #[error("cannot start the listener: {0}")]
    Io(#[from] std::io::Error),
}

impl ListenError {
    fn is_about_a_secret(&self) -> bool {
        matches!(self, Self::MissingSecret { .. } | Self::UnreadableSecret(_) | Self::Channel(..))
    }
}

/// What the listener's threads have in common.
struct Shared {
    home: Home,
    settings: Settings,
    catalog: Catalog,
    started_at: Millis,
    restored_at: Option<Millis>,
    channels: Channels,
    courier: Courier,
    identity: OnceLock<Identity>,
    sockets: slack::socket::Sockets,
    catch_up: slack::catch_up::Debt,
    supervisor: mpsc::Sender<Notice>,
    /// Kernels that have let go of their run and are still sending its messages.
    kernels_sending: AtomicU32,
    /// When the supervisor last went round.
    supervised_at: AtomicI64,
    /// How long event ids are remembered. Anything older may have run without leaving a trace.
    dedup_ms: AtomicI64,
    pollers: health::Pollers,
    polls: sources::Polls,
    metrics: metrics::Metrics,
}

impl Shared {
    /// No recovery may look further back than this.
    fn dedup_horizon(&self) -> Millis {
        conduit_store::now() - self.dedup_ms.load(Ordering::Relaxed)
    }

    /// Wakes whoever has to act on a change to the run.
    fn stir(&self, run: &RunId) {
        ProcessLock::wake(&self.home.run(run).driver_lock());
        self.tell(Notice::Look);
        self.courier.wake();
    }

    fn tell(&self, notice: Notice) {
        // The supervisor ends only when the listener does.
        let _ = self.supervisor.send(notice);
    }
}

/// Serves until it is interrupted or terminated. `on_ready` is given the address once requests will be answered.
pub fn listen(home: Home, settings: Settings, on_ready: impl FnOnce(SocketAddr)) -> Result<(), ListenError> {
    let inherited = systemd::inherited_socket()?;
    let runtime = tokio::runtime::Builder::new_multi_thread().enable_all().build()?;
    let context = runtime.enter();
    let mut wake = signal(SignalKind::from_raw(ProcessLock::WAKE.as_raw()))?;
    let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    let mut hangup = signal(SignalKind::hangup())?;
    let _lock =
        ProcessLock::try_acquire(&home.listener_lock())?.ok_or(ListenError::HomeBusy(home.path().to_owned()))?;

    let mut store = Store::open(&home)?;
    store.write(conduit_engine::cost_budget::begin_process)?;
    let channels = Channels::new(settings.mode, &settings.environment);
    let catalog = Catalog::start(&mut store, &home, &settings, &channels)?;
    let bind = |address| runtime.block_on(TcpListener::bind(address)).map_err(|it| ListenError::Bind(address, it));
    let socket = inherited.map_or_else(|| bind(settings.address), |socket| Ok(TcpListener::from_std(socket)?))?;
    let admin_socket = settings.admin_address.map(bind).transpose()?;
    // A kernel that is the last to close the journal would have to fold its log into it, on every run.
    let _journal = conduit_store::Journal::open(&home)?;

    let (supervisor, notices) = mpsc::channel();
    let relay = supervisor.clone();
    let on_due = move || _ = relay.send(Notice::Look);
    let shared = Arc::new(Shared {
        courier: Courier::start(home.clone(), Channels::new(settings.mode, &settings.environment), None, on_due),
        started_at: conduit_store::now(),
        restored_at: store.read(|tx| tx.restored_at())?,
        identity: OnceLock::new(),
        sockets: Default::default(),
        catch_up: Default::default(),
        kernels_sending: AtomicU32::new(0),
        supervised_at: AtomicI64::new(conduit_store::now()),
        dedup_ms: AtomicI64::new(upkeep::dedup_ms(&settings, &mut store)?),
        pollers: Default::default(),
        polls: Default::default(),
        metrics: Default::default(),
        home,
        settings,
        catalog,
        channels,
        supervisor,
    });
    shared.polls.set_gates(&shared.settings.flow_gates);
    slack::learn_identity(&shared, &mut store)?;
    if !slack::is_heard(&shared)
        && shared.settings.mode == Mode::Live
        && shared.catalog.flows().values().any(|served| served.flow.asks() && Channels::needs_slack(&served.flow))
    {
        tracing::warn!("only `conduit reply` can answer asks until SLACK_APP_TOKEN or SLACK_SIGNING_SECRET is set");
    }
    let writer = writer::start(&shared, store);
    let supervising = supervisor::start(&shared, notices)?;
    let reloads = reload::start(&shared);
    timers::start(&shared)?;
    export::start(&shared)?;
    sources::start(&shared, &writer);
    upkeep::start(&shared)?;
    runtime.spawn(slack::socket::maintain(Arc::clone(&shared), writer.clone()));
    runtime.spawn(slack::catch_up::maintain(Arc::clone(&shared), writer.clone()));
    runtime.spawn(systemd::feed_watchdog(Arc::clone(&shared), writer.clone()));
    let health = health::Health::new(&shared, &writer);
    if let Some(socket) = admin_socket {
        tracing::info!("metrics are at http://{}/metrics", socket.local_addr()?);
        runtime.spawn(admin::serve(socket, Arc::clone(&shared), Arc::clone(&health)));
    }
    let is_live = shared.settings.mode == Mode::Live;
    if is_live && let Err(error) = control::start(&shared, &health) {
        tracing::warn!("commands will not be able to act through this listener: {error}");
    }
    on_ready(socket.local_addr()?);
    systemd::tell(NotifyState::Ready);

    runtime.block_on(server::serve(socket, Arc::clone(&shared), writer, health, async {
        loop {
            tokio::select! {
                _ = wake.recv() => {
                    shared.tell(Notice::Look);
                    shared.courier.wake();
                    shared.polls.wake_all();
                }
                _ = hangup.recv() => if is_live { reloads.order() } else { break },
                _ = interrupt.recv() => break,
                _ = terminate.recv() => break,
            }
        }
        tracing::info!("stopping");
        systemd::tell(NotifyState::Stopping);
        // A webhook or a mail that is cut short has to be held for a person. Events are accepted meanwhile.
        tokio::task::block_in_place(|| shared.courier.halt(SEND_PATIENCE));
    }));
    shared.tell(Notice::Shutdown);
    if shared.settings.mode == Mode::Local {
        let _ = supervising.join();
    }
    // Slack may still be being read, and nothing depends on the end of that.
    drop(context);
    runtime.shutdown_background();
    Ok(())
}
