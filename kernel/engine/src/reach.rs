//! The paths outside its workspace that a flow lets commands write and agents read, and whether they are safe to grant.

use std::collections::BTreeSet;
use std::io;
use std::path::{Path, PathBuf};

use conduit_flow::{Flow, HostPath, Station, Track, Work, WorkspaceMode};
use conduit_sandbox::{Law, Policy, Tier};
use conduit_store::Private;

use crate::environment::Environment;
use crate::error::{EngineError, Result, failed_to};

/// Hidden under the Law at the top of the project and of the user's home, unless `security.readable` names them.
const CREDENTIALS: &str = ".aws .azure .cargo/credentials .cargo/credentials.toml .claude .claude.json .codex .config/gcloud \
    .config/gh .docker .env .env.development .env.local .env.production .envrc .git-credentials .gnupg .kube .netrc .npmrc \
    .pgpass .pypirc .ssh";

pub(crate) struct Reach {
    project_root: PathBuf,
    user_home: Option<PathBuf>,
    /// `None` where nothing is confined.
    hidden: Option<PathBuf>,
    /// The files and directories that hold secrets.
    secrets: BTreeSet<PathBuf>,
    /// Those, the files that may hold some, the backups, the home and the root of tickets' workspaces.
    pub unreadable: BTreeSet<PathBuf>,
    /// What can be read under the Law, besides the system and the workspace.
    pub lawful_roots: Vec<PathBuf>,
    /// What cannot, though it may lie there.
    pub credentials: Vec<PathBuf>,
    /// What every command may write.
    pub writable: Vec<HostPath>,
    /// That, and what only some may.
    pub all: Vec<HostPath>,
}

impl Reach {
    pub fn new(flow: &Flow, root: &Path, mode: WorkspaceMode, home: &Path, environment: &Environment) -> Result<Self> {
        let has_commands =
            flow.stations.iter().any(|station| station.work.roams()) || !flow.provision.scripts.is_empty();
        let commits = flow.stations.iter().any(|station| matches!(station.work, Work::Commit { .. }));
        let confines = !flow.security.unconfined && (commits || has_commands);
        let in_place = (mode == WorkspaceMode::InPlace).then(|| HostPath(root.to_owned()));
        let writable: Vec<HostPath> = flow.security.writable.iter().cloned().chain(in_place).collect();
        let mut secrets = environment.secret_places(flow);
        secrets.extend(Private::Secret.real_paths(home));
        let others = environment.other_files(flow).chain(Private::Backup.real_paths(home));
        let mut reach = Self {
            project_root: root.to_owned(),
            user_home: environment.get("HOME").map(PathBuf::from).or_else(std::env::home_dir),
            hidden: confines.then(|| home.to_owned()),
            unreadable: others.chain(secrets.clone()).chain([home.to_owned()]).collect(),
            secrets,
            lawful_roots: Vec::new(),
            credentials: Vec::new(),
            all: writable
                .iter()
                .chain(flow.outside_cwds())
                .chain(flow.profiles().flat_map(|it| &it.writable))
                .cloned()
                .collect(),
            writable,
        };
        if flow.stations.iter().any(|station| station.work.agent().is_some() || station.work.is_under_law()) {
            conduit_sandbox::check_law()?;
            reach.adopt_law(flow, mode)?;
        } else if confines {
            conduit_sandbox::check_host()?;
        }
        for path in &reach.all {
            match reach.real_path(path) {
                Err(cause) if cause.kind() != io::ErrorKind::NotFound => {
                    return Err(EngineError::NotGrantable { path: reach.resolve(path), cause });
                }
                _ => {}
            }
        }
        Ok(reach)
    }

    fn adopt_law(&mut self, flow: &Flow, mode: WorkspaceMode) -> Result<()> {
        let root = self.project_root.canonicalize().map_err(failed_to("use the project root", &self.project_root))?;
        let user_home = self.user_home.as_ref().and_then(|home| home.canonicalize().ok());
        if flow.has_law() && user_home.as_ref() == Some(&root) {
            return Err(EngineError::RootIsUserHome(root));
        }
        let mut named = Vec::new();
        for path in &flow.security.readable {
            match self.real_path_to_read(path) {
                Err(cause) if cause.kind() == io::ErrorKind::NotFound => {}
                real => named.push(real.map_err(failed_to("let agents read", &self.resolve(path)))?),
            }
        }
        let usual =
            [&root].into_iter().chain(&user_home).flat_map(|dir| CREDENTIALS.split(' ').map(|name| dir.join(name)));
        // A remote's URL may hold a token. In place, git cannot do without the file.
        let remotes = (mode != WorkspaceMode::InPlace).then(|| root.join(".git/config"));
        let found = usual.chain(remotes).filter_map(|path| path.canonicalize().ok());
        let home_within = user_home.clone().filter(|home| home.starts_with(&root));
        self.credentials = found.chain(home_within).filter(|path| !named.contains(path)).collect();
        // What a program may write it can also read.
        let writes_all = |station: &Station| station.track == Track::Root && station.work.writes_under_law();
        let exposed = self.credentials.iter().chain(&self.unreadable).find(|path| path.starts_with(&root));
        if let Some(path) = exposed.filter(|_| mode == WorkspaceMode::InPlace && flow.stations.iter().any(writes_all)) {
            return Err(EngineError::CannotHide(path.clone()));
        }
        self.lawful_roots = [root].into_iter().chain(named).collect();
        Ok(())
    }

    /// It lets nothing be written yet.
    pub fn law_policy(&self, readable: Vec<PathBuf>) -> Policy {
        Policy {
            hidden: self.unreadable.iter().chain(&self.credentials).cloned().collect(),
            readable,
            writable: Vec::new(),
            owned: Vec::new(),
            tier: Tier::Law(Law { roots: self.lawful_roots.clone(), executables: None }),
        }
    }

    pub fn resolve(&self, path: &HostPath) -> PathBuf {
        path.resolve(&self.project_root, self.user_home.as_deref())
    }

    /// Follows links, but not one that a command could have planted to be granted more.
    pub fn real_path(&self, path: &HostPath) -> io::Result<PathBuf> {
        let real = self.resolve(path).canonicalize()?;
        let Some(home) = &self.hidden else { return Ok(real) };
        if home.starts_with(&real) || real.starts_with(home) {
            return Err(io::Error::other(format!(
                "it overlaps Conduit's home {}; move that with --home",
                home.display()
            )));
        }
        if let Some(secret) = self.secrets.iter().find(|secret| secret.starts_with(&real) || real.starts_with(secret)) {
            return Err(io::Error::other(format!("it would expose the secret {}; move that", secret.display())));
        }
        self.real_path_to_read(path)
    }

    fn real_path_to_read(&self, path: &HostPath) -> io::Result<PathBuf> {
        let written = self.resolve(path);
        let real = written.canonicalize()?;
        for link in written.ancestors().filter(|part| real != written && part.is_symlink()) {
            let dir = link.parent().unwrap_or(link).canonicalize()?;
            let mut areas = self.all.iter().filter_map(|area| self.resolve(area).canonicalize().ok());
            if areas.any(|area| dir.starts_with(&area) && !real.starts_with(&area)) {
                let problem = format!("commands can change the link {}; name its target instead", link.display());
                return Err(io::Error::other(problem));
            }
        }
        Ok(real)
    }
}

/// Of a `PATH`. A program that cannot be read would hide one of the same name that can.
pub(crate) fn readable_dirs<'a>(search_path: &'a str, policy: &Policy) -> impl Iterator<Item = &'a str> {
    let can_read =
        |dir: &&str| dir.starts_with('/') && Path::new(dir).canonicalize().is_ok_and(|it| policy.lets_read(&it));
    search_path.split(':').filter(can_read)
}
