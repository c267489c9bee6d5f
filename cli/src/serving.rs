//! What `listen`, `dev` and `send` share: the listener's settings, and the card that says how to reach it.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::time::Duration;

use conduit_channels::Mode;
use conduit_engine::Environment;
use conduit_engine::control::Redrive;
use conduit_flow::{Address, Flow, FlowName, Manifest, Rejected};
use conduit_listener::Settings;
use conduit_store::Home;

use crate::exit::Usage;
use crate::{VENDORS, logging};

pub const PORT_DEFAULT: u16 = 3000;
const REDRIVE_CAP_DEFAULT: u32 = 5;
const REDRIVE_INTERVAL_DEFAULT_MS: u32 = 1_000;

#[derive(clap::Args)]
pub struct Options {
    /// The address to listen on
    #[arg(long, value_name = "IP", default_value_t = Ipv4Addr::LOCALHOST.into())]
    bind: IpAddr,
    /// 0 picks a free one
    #[arg(long, default_value_t = PORT_DEFAULT)]
    port: u16,
    /// Serve /metrics, and /readyz with its reasons, on this port too
    #[arg(long, value_name = "PORT", env = "CONDUIT_ADMIN_PORT")]
    admin_port: Option<u16>,
    /// The address of the admin port
    #[arg(long, value_name = "IP", default_value_t = Ipv4Addr::LOCALHOST.into(), requires = "admin_port")]
    admin_bind: IpAddr,
    #[command(flatten)]
    pub log: logging::Options,
    /// Runs at once, over all flows [default: twice the cores, at least 4]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    max_concurrent_runs: Option<u32>,
    /// The Slack channel for the alerts of flows that name none
    #[arg(long, value_name = "CHANNEL")]
    global_alert_channel: Option<String>,
}

impl Options {
    /// Flags come before the manifest, and that before the environment.
    pub fn settings(self, manifest: Manifest, mode: Mode) -> Result<Settings, Usage> {
        let cores = std::thread::available_parallelism().map_or(1, |cores| cores.get() as u32);
        let slots = self.max_concurrent_runs.or(manifest.max_concurrent_runs).or(count("CONDUIT_MAX_CONCURRENT_RUNS")?);
        let target = self.global_alert_channel.or(manifest.global_alert_channel);
        let target = target.or(std::env::var("CONDUIT_GLOBAL_ALERT_CHANNEL").ok()).filter(|target| !target.is_empty());
        let interval_ms = count("CONDUIT_REDRIVE_INTERVAL_MS")?.unwrap_or(REDRIVE_INTERVAL_DEFAULT_MS);
        Ok(Settings {
            address: SocketAddr::new(self.bind, self.port),
            admin_address: self.admin_port.map(|port| SocketAddr::new(self.admin_bind, port)),
            log_arguments: self.log.arguments(),
            logs_json: self.log.format() == logging::Format::Json,
            manifest: manifest.path,
            flows: manifest.flows,
            gates: Default::default(),
            flow_gates: manifest.gates,
            sample_tickets: Vec::new(),
            tolerate_broken_flows: false,
            vendors: VENDORS,
            max_concurrent_runs: slots.unwrap_or((2 * cores).max(4)),
            alert_channel: target.map(|target| Address::in_chat(conduit_adapters::slack::KIND, target)),
            redrive: Redrive {
                cap: count("CONDUIT_REDRIVE_CAP")?.unwrap_or(REDRIVE_CAP_DEFAULT),
                interval: Duration::from_millis(interval_ms.into()),
            },
            environment: Environment::default(),
            mode,
        })
    }
}

fn count(variable: &str) -> Result<Option<u32>, Usage> {
    let parse = |text: String| {
        let number = text.trim().parse().ok().filter(|number| *number > 0);
        number.ok_or_else(|| Usage(format!("{variable} is {text:?}, but has to be a whole number above 0")))
    };
    std::env::var(variable).ok().filter(|text| !text.is_empty()).map(parse).transpose()
}

/// A flow to serve under the name that it gives itself.
pub fn self_named(path: &Path) -> anyhow::Result<(FlowName, PathBuf)> {
    Ok((conduit_flow::load(path, VENDORS)?.name, path.to_owned()))
}

/// The manifest that `path` stands for, or else one that serves just the flow there.
pub fn manifest_at(path: &Path) -> anyhow::Result<Manifest> {
    match conduit_flow::find_manifest(path) {
        Some(path) => Ok(Manifest::load(&path, VENDORS)?),
        None => Ok(Manifest::of(vec![self_named(path)?])),
    }
}

pub fn load_all(manifest: &Manifest) -> Result<Vec<Flow>, Rejected> {
    manifest.flows.iter().map(|(_, path)| conduit_flow::load_under(path, VENDORS, Some(manifest))).collect()
}

#[derive(serde::Serialize, serde::Deserialize)]
pub struct ListenerCard {
    pub address: SocketAddr,
    /// Only those that `dev` made up.
    pub secrets: Environment,
}

impl ListenerCard {
    /// It only saves `send` some flags, so failing to write it stops nothing.
    pub fn publish(&self, home: &Home) {
        let written =
            serde_json::to_vec(self).map_err(Into::into).and_then(|card| std::fs::write(home.listener_card(), card));
        if let Err(error) = written {
            tracing::warn!("`conduit send` will need --port: {error}");
        }
    }

    pub fn read(home: &Home) -> Option<Self> {
        serde_json::from_slice(&std::fs::read(home.listener_card()).ok()?).ok()
    }
}
