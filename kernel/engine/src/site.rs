//! Where on this machine a pass will work, and whether it can. Settled before the pass is seeded.

use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};

use conduit_flow::{Cwd, Flow, HostPath, WorkspaceMode};
use conduit_sandbox::Policy;
use conduit_store::{Home, Run, RunDir};

use crate::environment::Environment;
use crate::error::{EngineError, Result, failed_to};

pub(crate) struct Site {
    pub mode: WorkspaceMode,
    pub project_root: PathBuf,
    pub workspace: PathBuf,
    pub dir: RunDir,
    pub home: Home,
    /// The variable and the directory of each of the flow's caches.
    pub caches: Vec<(String, PathBuf)>,
    user_home: Option<PathBuf>,
    /// Paths outside the home that commands may write.
    opened: Vec<PathBuf>,
    _root_lock: Option<File>,
}

fn user_home(environment: &Environment) -> Option<PathBuf> {
    environment.get("HOME").map(PathBuf::from).or_else(std::env::home_dir)
}

/// Refuses a flow that no run could follow on this machine.
pub fn check_flow(flow: &Flow, home: &Path, environment: &Environment) -> Result<()> {
    opened_paths(flow, &flow.project_root, flow.workspace, home, user_home(environment).as_deref()).map(drop)
}

fn opened_paths(
    flow: &Flow,
    root: &Path,
    mode: WorkspaceMode,
    home: &Path,
    user_home: Option<&Path>,
) -> Result<Vec<PathBuf>> {
    if flow.security.unconfined || flow.stations.iter().all(|station| station.work.command().is_none()) {
        return Ok(Vec::new());
    }
    conduit_sandbox::check_host()?;
    let listed = flow.security.writable.iter().map(|path| path.resolve(root, user_home));
    let opened: Vec<PathBuf> = listed.chain((mode == WorkspaceMode::InPlace).then(|| root.to_owned())).collect();
    let started_in = flow.stations.iter().filter_map(|station| match &station.work.command()?.cwd {
        Some(Cwd::Outside(path)) => Some(path.resolve(root, user_home)),
        _ => None,
    });
    let exposes_home = |path: &PathBuf| path.canonicalize().is_ok_and(|real| home.starts_with(real));
    match opened.iter().cloned().chain(started_in).find(exposes_home) {
        Some(path) => Err(EngineError::HomeExposed { path, home: home.to_owned() }),
        None => Ok(opened),
    }
}

impl Site {
    pub fn choose(home: &Home, run: &Run, flow: &Flow, environment: &Environment) -> Result<Self> {
        let mode = if run.in_place_root.is_some() { WorkspaceMode::InPlace } else { flow.workspace };
        let root = run.in_place_root.as_ref().unwrap_or(&flow.project_root);
        let project_root = root.canonicalize().map_err(failed_to("use the project root", root))?;
        let (dir, user_home) = (home.run(&run.id), user_home(environment));
        Ok(Self {
            mode,
            workspace: if mode == WorkspaceMode::InPlace { project_root.clone() } else { dir.workspace() },
            caches: flow.caches.iter().map(|name| (name.clone(), home.cache(&run.flow, name))).collect(),
            opened: opened_paths(flow, &project_root, mode, home.path(), user_home.as_deref())?,
            _root_lock: (mode == WorkspaceMode::InPlace).then(|| lock_root(&project_root)).transpose()?,
            home: home.clone(),
            project_root,
            dir,
            user_home,
        })
    }

    pub fn resolve(&self, path: &HostPath) -> PathBuf {
        path.resolve(&self.project_root, self.user_home.as_deref())
    }

    /// Makes the directories that commands may write, and returns the confinement that lets them.
    pub fn prepare(&self, flow: &Flow) -> Result<Option<Policy>> {
        let caches = self.caches.iter().map(|(_, dir)| dir.clone());
        let own = [self.workspace.clone(), self.dir.tmp(), self.dir.cache()].into_iter().chain(caches);
        let writable: Vec<PathBuf> = own.chain(self.opened.iter().cloned()).collect();
        for dir in writable.iter().chain([&self.dir.inbox()]).filter(|path| !path.exists()) {
            fs::create_dir_all(dir).map_err(failed_to("create", dir))?;
        }
        let policy = Policy { hidden: self.home.path().to_owned(), readable: vec![self.dir.inbox()], writable };
        Ok((!flow.security.unconfined).then_some(policy))
    }
}

/// The lock is on the directory itself, so it also keeps out runs from other homes.
fn lock_root(root: &Path) -> Result<File> {
    let dir = File::open(root).map_err(failed_to("open", root))?;
    match dir.try_lock() {
        Ok(()) => Ok(dir),
        Err(TryLockError::WouldBlock) => Err(EngineError::RootBusy(root.to_owned())),
        Err(TryLockError::Error(cause)) => Err(failed_to("lock", root)(cause)),
    }
}
