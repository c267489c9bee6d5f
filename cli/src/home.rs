//! Which directory is the home.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use conduit_engine::EngineError;
use conduit_engine::control::find_run;
use conduit_store::{Home, Run, RunId, Store, Tx};
use rustix::process::geteuid;

use crate::exit::Usage;

/// The home of the service that the package installs.
const SERVICE_HOME: &str = "/var/lib/conduit";
const PACKAGE_MARK: &str = "/usr/lib/tmpfiles.d/conduit.conf";

pub struct HomePath {
    /// By `--home` or `CONDUIT_HOME`.
    pub chosen: Option<PathBuf>,
    is_by_flag: bool,
}

fn variable(name: &str) -> Option<PathBuf> {
    std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}

/// For root, if there is one.
fn service_home() -> Result<Option<PathBuf>, Usage> {
    if !geteuid().is_root() {
        return Ok(None);
    }
    let owner = Path::new(SERVICE_HOME).metadata().ok().map(|home| home.uid());
    if owner.is_none_or(|uid| uid == 0) && Path::new(PACKAGE_MARK).exists() {
        let fix = "run `systemd-tmpfiles --create conduit.conf`, and `chown -R conduit:` on it";
        return Err(Usage(format!("{SERVICE_HOME} is missing, or is not the service's; {fix}")));
    }
    Ok(owner.map(|_| SERVICE_HOME.into()))
}

impl HomePath {
    pub fn new(flag: Option<PathBuf>) -> Self {
        Self { is_by_flag: flag.is_some(), chosen: flag.or_else(|| variable("CONDUIT_HOME")) }
    }

    /// With a manifest's `runtime_dir` in place of anything but the flag.
    pub fn or_in(&self, runtime_dir: Option<PathBuf>) -> Self {
        Self { chosen: runtime_dir.filter(|_| !self.is_by_flag).or(self.chosen.clone()), ..*self }
    }

    pub fn path(&self) -> Result<PathBuf, Usage> {
        // systemd separates several state directories with colons.
        let systemd = || std::env::split_paths(&variable("STATE_DIRECTORY")?).next();
        let named = self.chosen.clone().or_else(systemd).map_or_else(service_home, |named| Ok(Some(named)))?;
        let xdg = || variable("XDG_STATE_HOME").or_else(|| Some(std::env::home_dir()?.join(".local/state")));
        let found = named.or_else(|| Some(xdg()?.join("conduit")));
        found.ok_or_else(|| Usage("there is nowhere to keep state; give --home or set CONDUIT_HOME".to_owned()))
    }

    pub fn is_the_services(&self) -> bool {
        self.path().is_ok_and(|path| path == Path::new(SERVICE_HOME))
    }

    pub fn create(&self) -> anyhow::Result<Home> {
        Ok(Home::create(&self.path()?)?)
    }

    pub fn existing(&self) -> anyhow::Result<Home> {
        let path = self.path()?;
        Home::find(&path)?.ok_or_else(|| anyhow::anyhow!("{} is no longer Conduit's home", path.display()))
    }

    /// `None` if nothing has been stored there.
    pub fn open(&self) -> anyhow::Result<Option<(Home, Store)>> {
        Home::find(&self.path()?)?.map(|home| Ok((home.clone(), Store::open(&home)?))).transpose()
    }

    /// `id` may also be the identifier of the run's ticket.
    pub fn open_run(&self, id: &RunId) -> anyhow::Result<(Home, Store, Run)> {
        let (home, mut store) = self.open()?.ok_or_else(|| EngineError::UnknownRun(id.clone()))?;
        let run = store.read(|tx| -> anyhow::Result<Run> { Ok(find_run(tx, &run_meant(tx, id)?)?) })?;
        Ok((home, store, run))
    }
}

/// `id` itself, unless that is no run's and is the identifier of a ticket that has one.
pub fn run_meant(tx: &Tx, id: &RunId) -> anyhow::Result<RunId> {
    let tickets = if tx.run_find(id)?.is_none() { tx.tickets_named(id.as_str())? } else { Vec::new() };
    let mut runs = tickets.into_iter().filter_map(|ticket| ticket.run);
    match (runs.next(), runs.next()) {
        (run, None) => Ok(run.unwrap_or(id.clone())),
        _ => Err(Usage(format!("{id} has a run in several flows; `conduit tickets {id}` lists them")).into()),
    }
}
