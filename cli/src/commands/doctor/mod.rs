//! Each file here adds one group of checks to [`Checkup`].

mod drop_in;
mod flows;
mod harnesses;
mod host;
mod service;
mod slack;
mod trackers;

use std::fmt::Display;
use std::path::{Path, PathBuf};

use conduit_engine::Environment;
use conduit_flow::Manifest;
use conduit_listener::Host;
use conduit_store::Home;

use crate::exit::Exit;
use crate::home::HomePath;
use crate::out::Out;
use crate::serving::manifest_at;
use drop_in::DropIn;

/// Where the package's unit looks.
const SERVICE_MANIFEST: &str = "/etc/conduit/conduit.yaml";

#[derive(clap::Args)]
pub struct Args {
    /// A flow, a manifest, or a directory that holds flow.yaml or conduit.yaml [default: what the listener serves, or else .]
    path: Option<PathBuf>,
}

struct Checkup {
    out: Out,
    failed: bool,
    environment: Environment,
}

pub fn run(args: Args, home: &HomePath) -> anyhow::Result<Exit> {
    let host = Host::of_this_process();
    let manifest = match (&args.path, &host) {
        (Some(path), _) | (None, Some(Host { manifest: Some(path), .. })) => manifest_at(path)?,
        (None, Some(host)) => Manifest::of(host.flows.clone()),
        (None, None) if home.is_the_services() => manifest_at(Path::new(SERVICE_MANIFEST))?,
        (None, None) => manifest_at(Path::new("."))?,
    };
    let mut checkup = Checkup { out: Out::new(), failed: false, environment: Environment::default() };
    let flows = checkup.load(&manifest)?;
    checkup.flows(&flows, &std::path::absolute(home.path()?)?)?;
    checkup.host(&flows)?;
    checkup.trackers(&flows, &manifest)?;
    checkup.slack(&flows, manifest.global_alert_channel.as_deref())?;
    if let Some(home) = Home::find(&home.path()?)? {
        checkup.service(host.as_ref(), &home)?;
    }
    if let Some(drop_in) = DropIn::needed_by(&manifest, &flows) {
        checkup.out.line(drop_in)?;
    }
    checkup.out.finish().map(|()| if checkup.failed { Exit::Failure } else { Exit::Success })
}

impl Checkup {
    fn report<T>(&mut self, what: impl Display, result: Result<T, impl Display>) -> anyhow::Result<Option<T>> {
        match &result {
            Ok(_) => self.out.line(format_args!("ok    {what}"))?,
            Err(why) => self.out.line(format_args!("FAIL  {what}: {why}"))?,
        }
        self.failed |= result.is_err();
        Ok(result.ok())
    }

    /// For a check that could not be made.
    fn unsure(&mut self, why: impl Display) -> anyhow::Result<()> {
        self.out.line(format_args!("?     {why}"))
    }

    fn secret(&self, variable: &str) -> Option<String> {
        conduit_listener::secret_text(&self.environment, variable)
    }
}
