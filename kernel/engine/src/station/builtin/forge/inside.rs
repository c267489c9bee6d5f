//! Git in the workspace. Whatever has been planted there may run, so it gets no more than the one who planted it had,
//! and what it says is only a claim.

use std::collections::BTreeMap;
use std::path::Path;

use conduit_sandbox::Job;

use super::mirror::{BUNDLE_BYTES_MAX, Mirror, Said, kept_ref};
use super::{Halt, Task, is_sha};
use crate::station::bounds::Writes;
use crate::station::command::plain_job;
use crate::visit::Setback;

impl Task<'_> {
    fn inside_job(&self, args: &[&str]) -> Result<Job, Setback> {
        let (shop, workspace) = (self.shop, &self.shop.site.workspace);
        let law = shop.flow.has_law();
        let (policy, mut env) = match shop.has_agents || law {
            true => {
                let bounds = shop.bounds(self.station, self.visit, Writes::Workspace, law, &BTreeMap::new())?;
                (Some(bounds.policy), bounds.env)
            }
            false => (shop.policy.clone(), shop.base_env.clone()),
        };
        let above = workspace.parent().unwrap_or(workspace).to_string_lossy();
        let own = [("GIT_OPTIONAL_LOCKS", "0"), ("GIT_NO_REPLACE_OBJECTS", "1"), ("GIT_CEILING_DIRECTORIES", &above)];
        env.extend(own.map(|(name, value)| (name.to_owned(), value.to_owned())));
        let args = ["-c", "core.hooksPath=/dev/null", "-c", "core.fsmonitor=false"].iter().chain(args);
        let base = plain_job(&shop.site, workspace.clone(), shop.log_title(self.visit));
        let args = args.map(|arg| (*arg).to_owned()).collect();
        Ok(Job { program: "git".to_owned(), args, env, policy, network: false, ..base })
    }

    pub(super) fn inside(&mut self, args: &[&str]) -> Result<Said, Setback> {
        self.run(self.inside_job(args)?)
    }

    pub(super) fn has_repository(&self) -> bool {
        self.shop.space.kind(Path::new(".git")).is_ok_and(|kind| kind.is_some_and(|it| !it.is_symlink()))
    }

    /// `None` on no branch.
    pub(super) fn current_branch(&mut self) -> Result<Option<String>, Setback> {
        let name = self.inside(&["symbolic-ref", "--quiet", "HEAD"])?.ok();
        Ok(name.and_then(|name| Some(name.strip_prefix("refs/heads/")?.to_owned())))
    }

    pub(super) fn current_commit(&mut self) -> Result<Option<String>, Setback> {
        Ok(self.inside(&["rev-parse", "--verify", "--quiet", "HEAD^{commit}"])?.ok().filter(|sha| is_sha(sha)))
    }

    /// The paths that differ from the commit, other than the flow's own files.
    pub(super) fn uncommitted(&mut self) -> Result<Vec<String>, Halt> {
        let listed = self.inside(&["status", "--porcelain", "-z", "--no-renames", "--untracked-files=all"])?;
        let (listed, own) = (listed.map_err(|why| Halt::Refused("no_repository", why))?, self.own_paths());
        let paths = listed.split('\0').filter_map(|entry| entry.get(3..));
        Ok(paths.filter(|path| !own.iter().any(|it| Path::new(path).starts_with(it))).map(str::to_owned).collect())
    }

    /// Copies the commit at `HEAD` to the mirror, with its history.
    pub(super) fn take_out(&mut self, mirror: &Mirror, branch: &str, sha: &str) -> Result<(), Halt> {
        let bundle = mirror.staging.join("bundle");
        let (path, spec) = (bundle.to_string_lossy(), format!("+HEAD:{}", kept_ref(&format!("ours {branch}"))));
        let is_whole = ["rev-list", "--quiet", "--objects", sha, "--not", "--all"];
        let mut problem = format!("the workspace did not give {sha}");
        // What the workspace has fetched is probably in the mirror too.
        for left_out in [&["--not", "--remotes"][..], &[]] {
            if self.in_mirror(mirror, &is_whole)?.is_ok() {
                return Ok(());
            }
            let job = self.inside_job(&[&["bundle", "create", "--quiet", "-", "HEAD"], left_out].concat())?;
            let mut said = self.run(Job { stdout: Some(bundle.clone()), stdout_bytes_max: BUNDLE_BYTES_MAX, ..job })?;
            if said.is_ok() {
                said =
                    self.in_mirror(mirror, &["fetch", "--quiet", "--no-tags", "--no-write-fetch-head", &path, &spec])?;
            }
            problem = said.err().unwrap_or(problem);
        }
        self.in_mirror(mirror, &is_whole)?.map(drop).map_err(|_| Halt::Refused("no_repository", problem))
    }

    /// Brings `origin`'s branches of these names up to date from the mirror.
    pub(super) fn hand_in(&mut self, mirror: &Mirror, branches: &[&str]) -> Result<Said, Setback> {
        let (bundle, kept) = (self.shop.slot_file("bundle", self.visit), branches.iter().map(|name| kept_ref(name)));
        let (path, kept) = (bundle.to_string_lossy(), kept.collect::<Vec<_>>());
        let mut args = vec!["bundle", "create", "--quiet", "-"];
        args.extend(kept.iter().map(String::as_str));
        let job = self.clean_job(mirror, &mirror.dir, &args);
        let made = self.run(Job { stdout: Some(bundle.clone()), stdout_bytes_max: BUNDLE_BYTES_MAX, ..job })?;
        let specs = tracking(branches);
        let mut args = vec!["fetch", "--quiet", "--no-tags", "--no-auto-gc", "--no-recurse-submodules", &path];
        args.extend(specs.iter().map(String::as_str));
        let said = if made.is_ok() { self.inside(&args) } else { Ok(made) };
        let _ = std::fs::remove_file(&bundle);
        said
    }
}

/// The refspecs that take branches from a mirror.
pub(super) fn tracking(branches: &[&str]) -> Vec<String> {
    branches.iter().map(|name| format!("+{}:refs/remotes/origin/{name}", kept_ref(name))).collect()
}
