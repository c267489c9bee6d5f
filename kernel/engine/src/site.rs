//! Where on this machine a pass will work, and whether it can. Settled before the pass is seeded.

use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};

use conduit_flow::{Flow, Ticket, WorkspaceMode};
use conduit_sandbox::{Policy, Tier};
use conduit_store::{Home, Run, RunDir};

use crate::environment::Environment;
use crate::error::{EngineError, Result, failed_to};
use crate::logs::Logs;
use crate::plots::{self, Plot};
use crate::reach::Reach;

pub(crate) struct Site {
    pub mode: WorkspaceMode,
    pub project_root: PathBuf,
    pub workspace: PathBuf,
    /// What the workspace is in, if hooks fill it.
    pub plot: Option<Plot>,
    pub dir: RunDir,
    pub home: Home,
    /// The variable and the directory of each of the flow's caches.
    pub caches: Vec<(String, PathBuf)>,
    pub reach: Reach,
    pub logs: Logs,
    _root_lock: Option<File>,
}

impl Site {
    pub fn choose(
        home: &Home,
        run: &Run,
        flow: &Flow,
        ticket: Option<&Ticket>,
        environment: &Environment,
    ) -> Result<Self> {
        let mode = if run.in_place_root.is_some() { WorkspaceMode::InPlace } else { flow.workspace };
        let root = run.in_place_root.as_ref().unwrap_or(&flow.project_root);
        let project_root = root.canonicalize().map_err(failed_to("use the project root", root))?;
        crate::fitness::check(flow, &project_root, mode, environment)?;
        let dir = home.run(&run.id);
        let (mut reach, mut plot) = (Reach::new(flow, &project_root, mode, home.path(), environment)?, None);
        let workspace = match mode {
            WorkspaceMode::InPlace => project_root.clone(),
            WorkspaceMode::Linked | WorkspaceMode::Git => dir.workspace(),
            WorkspaceMode::Provisioned => {
                plots::check(flow, home.path(), &reach, environment)?;
                let chosen = plot.insert(plots::choose(home, run, flow, ticket, environment)?);
                // The two differ once the root has been changed.
                let roots = plots::root(flow, environment)?.into_iter().chain(chosen.0.parent().map(Path::to_owned));
                reach.unreadable.extend(roots.filter(|root| root.exists() && !root.starts_with(home.path())));
                chosen.workspace()
            }
        };
        Ok(Self {
            mode,
            workspace,
            plot,
            caches: flow.caches.iter().map(|name| (name.clone(), home.cache(&run.flow, name))).collect(),
            reach,
            _root_lock: (mode == WorkspaceMode::InPlace).then(|| lock_root(&project_root)).transpose()?,
            logs: Logs::new(dir.logs()),
            home: home.clone(),
            project_root,
            dir,
        })
    }

    /// Makes the directories that commands may write, and returns the confinement that lets them.
    pub fn prepare(&self, flow: &Flow) -> Result<Option<Policy>> {
        let create = |dir: &Path| fs::create_dir_all(dir).map_err(failed_to("create", dir));
        let caches = self.caches.iter().map(|(_, dir)| dir.clone());
        let own = [self.workspace.clone(), self.dir.tmp(), self.dir.cache()];
        let (mut writable, inbox) = (own.into_iter().chain(caches).collect::<Vec<_>>(), self.dir.inbox());
        writable.iter().chain([&inbox]).try_for_each(|dir| create(dir))?;
        for path in &self.reach.writable {
            let written = self.reach.resolve(path);
            if !written.exists() {
                create(&written)?;
            }
            writable.push(self.reach.real_path(path).map_err(failed_to("grant", &written))?);
        }
        let hidden = self.reach.unreadable.iter().cloned().collect();
        let policy = Policy { hidden, readable: vec![inbox], writable, owned: Vec::new(), tier: Tier::Command };
        Ok((!flow.security.unconfined).then_some(policy))
    }
}

/// The lock is on the directory itself, so it also keeps out runs from other homes.
pub(crate) fn lock_root(root: &Path) -> Result<File> {
    let dir = File::open(root).map_err(failed_to("open", root))?;
    match dir.try_lock() {
        Ok(()) => Ok(dir),
        Err(TryLockError::WouldBlock) => Err(EngineError::RootBusy(root.to_owned())),
        Err(TryLockError::Error(cause)) => Err(failed_to("lock", root)(cause)),
    }
}
