//! What an agent's programs may read and write, and those of a command under the Law.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use conduit_flow::{EnvValue, RelPath, SEED_FILE, Station, Track, WorkspaceMode, sha256_hex};
use conduit_sandbox::{Finished, Job, Policy, Tier};
use conduit_store::Assignment;

use super::{Workshop, blocked, locate};
use crate::reach::readable_dirs;
use crate::slots::Hands;
use crate::visit::{Setback, Visit};
use crate::workspace::Flush;

/// The one entry of `security.writable` that counts under the Law. POSIX semaphores can be nowhere else.
const SHARED_MEMORY: &str = "/dev/shm";

/// How much of the workspace may be written.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Writes {
    Workspace,
    /// A child's own paths, or all of it for the entry card. For a plain command, only if the flow enforces that.
    AsItsCard,
    Nothing,
}

pub(super) struct Bounds {
    pub policy: Policy,
    /// The policy's `owned`, from the workspace. The empty path is all of it.
    pub owned: Vec<PathBuf>,
    /// For this card at this station alone, so that nothing planted there reaches another.
    pub scratch: PathBuf,
    pub env: BTreeMap<String, String>,
}

impl Workshop {
    /// Under the Law if `law`, which may then run whatever it can read, and otherwise for a harness.
    pub(super) fn bounds(
        &self,
        station: &Station,
        visit: &Visit,
        writes: Writes,
        law: bool,
        variables: &BTreeMap<String, EnvValue>,
    ) -> Result<Bounds, Setback> {
        let name = sha256_hex(serde_json::json!([visit.card, station.id]).to_string());
        let scratch = self.site.dir.scratch().join(&name[..16]);
        fs::create_dir_all(&scratch).map_err(blocked("create", &scratch))?;
        let owned = owned_by(station, visit, writes);
        // A crash may have left some.
        owned.iter().filter(|path| path.parent().is_some()).for_each(|path| self.space.withdraw(path));
        let mut policy = if law { self.law_policy() } else { self.harness_policy(writes) };
        policy.writable.push(scratch.clone());
        if let Some(path) = self.flow.security.writable.iter().find(|path| law && path.0 == Path::new(SHARED_MEMORY)) {
            policy.writable.push(self.site.reach.real_path(path).map_err(blocked("grant", &path.0))?);
        }
        policy.owned = owned.iter().map(|path| self.site.workspace.join(path).components().collect()).collect();

        let (mut env, text) = (self.env(variables, visit)?, |path: &Path| path.to_string_lossy().into_owned());
        let caches = self.flow.caches.iter().filter(|_| law || writes == Writes::Nothing).map(String::as_str);
        let mut own = vec![("TMPDIR", text(&scratch))];
        for name in caches.chain(["XDG_CACHE_HOME"]) {
            // It is there from an earlier attempt, or else the program says what is wrong.
            let _ = fs::create_dir(scratch.join(name));
            own.push((name, text(&scratch.join(name))));
        }
        if law {
            own.extend([("HOME", text(&scratch)), ("GIT_CONFIG_NOSYSTEM", "1".to_owned())]);
            let path = readable_dirs(env.get("PATH").map_or("", String::as_str), &policy);
            own.push(("PATH", path.collect::<Vec<_>>().join(":")));
        }
        let unset = own.into_iter().filter(|(name, _)| !variables.contains_key(*name));
        env.extend(unset.map(|(name, value)| (name.to_owned(), value)));
        Ok(Bounds { policy, owned, scratch, env })
    }

    /// It lets nothing be written yet.
    pub(super) fn law_policy(&self) -> Policy {
        let (reach, site) = (&self.site.reach, &self.site);
        // In place, the workspace is the project, where some things are hidden.
        let workspace = (site.mode != WorkspaceMode::InPlace).then(|| site.workspace.clone());
        reach.law_policy(workspace.into_iter().chain([site.dir.inbox()]).collect())
    }

    fn harness_policy(&self, writes: Writes) -> Policy {
        let site = &self.site;
        let shared = [site.workspace.clone(), site.dir.tmp(), site.dir.cache()];
        let granted = self.policy.iter().flat_map(|policy| &policy.writable);
        Policy {
            hidden: site.reach.unreadable.iter().cloned().collect(),
            readable: vec![site.dir.inbox(), site.workspace.clone()],
            writable: granted.filter(|path| writes != Writes::Nothing && !shared.contains(path)).cloned().collect(),
            owned: Vec::new(),
            tier: Tier::Harness,
        }
    }

    /// An agent could have left a link among a child's paths, through which the kernel would write for it.
    pub(super) fn check_own_paths(&self, station: &Station, card: &Assignment) -> Result<(), Setback> {
        let outputs = station.outputs.iter().filter(|output| output.in_card_dir).map(|output| locate(output, card));
        let seed = card.owned_paths.first().filter(|_| card.seed.is_some()).map(|dir| dir.as_path().join(SEED_FILE));
        outputs.chain(seed).try_for_each(|path| self.space.check_is_direct(&path).map_err(blocked("write", &path)))
    }

    /// Whatever an agent has done to the workspace, and however its attempt ended, no script of its own is run.
    pub(super) fn check_scripts(&self, scripts: &BTreeMap<RelPath, String>) -> Result<(), Setback> {
        let is_genuine = |path: &Path, digest: &String| {
            (self.site.mode != WorkspaceMode::InPlace && self.space.matches_project(path))
                || self.space.digest(path, Flush::No).is_ok_and(|found| found.as_ref() == Some(digest))
        };
        match scripts.iter().find(|(path, digest)| !self.flow.checks_out() && !is_genuine(path.as_path(), digest)) {
            Some((path, _)) => Err(Setback::Blocked(format!(
                "`{path}` in the workspace is not the project's: an agent has changed it, or the project's is not committed"
            ))),
            None => Ok(()),
        }
    }

    /// In a checkout, a word that names one of the flow's `scripts` from `dir` must not find the repository's file instead.
    pub(super) fn pin_script(&self, word: &str, dir: &Path, scripts: &BTreeMap<RelPath, String>) -> String {
        match RelPath::normalise(&dir.join(word)).ok().filter(|it| scripts.contains_key(it) && self.flow.checks_out()) {
            Some(script) => self.site.project_root.join(script.as_path()).to_string_lossy().into_owned(),
            None => word.to_owned(),
        }
    }

    /// Once for each attempt, before any program runs.
    pub(super) fn secure(&self, bounds: &Bounds) -> Result<(), Setback> {
        self.space.unshare(&bounds.owned).map_err(blocked("undo the hard links in", &self.site.workspace))
    }

    /// Gives `job` the policy of `bounds`.
    pub(super) fn run_within(&self, bounds: &Bounds, job: Job, hands: &mut Hands) -> Result<Finished, Setback> {
        let parts = || bounds.owned.iter().filter(|path| !path.as_os_str().is_empty());
        parts().try_for_each(|path| self.space.stand_in(path).map_err(blocked("let the program write", path)))?;
        let finished = hands.run(&Job { policy: Some(bounds.policy.clone()), ..job });
        parts().for_each(|path| self.space.withdraw(path));
        Ok(finished)
    }
}

/// The entry card and a region's branches have the workspace instead.
pub(super) fn owns_paths(station: &Station) -> bool {
    matches!(station.track, Track::Children | Track::Detour)
}

/// No path is beneath another.
fn owned_by(station: &Station, visit: &Visit, writes: Writes) -> Vec<PathBuf> {
    let card = &visit.assignment;
    match writes {
        Writes::Nothing => Vec::new(),
        Writes::AsItsCard if owns_paths(station) => {
            let outputs = station.outputs.iter().map(|output| locate(output, card));
            let mut paths: Vec<_> = card.owned_paths.iter().map(|it| it.as_path().to_owned()).chain(outputs).collect();
            paths.sort();
            paths.dedup_by(|path, earlier| path.starts_with(earlier));
            paths
        }
        Writes::AsItsCard | Writes::Workspace => vec![PathBuf::new()],
    }
}
