//! `checkout`: the event's exact commit, or else a branch of the run's own.

use std::path::{Path, PathBuf};
use std::{fs, io};

use conduit_flow::{Checkout, Forks, Purpose, Values, WorkspaceMode, is_branch_name};
use conduit_store::{Head, remove_tree};
use serde_json::json;

use super::inside::tracking;
use super::mirror::{Mirror, Said, kept_ref};
use super::{Halt, Task, short, written};
use crate::station::commit::IDENTITY;
use crate::station::{Workshop, blocked};
use crate::visit::{Setback, Visit};

const PATHS_AT_ONCE: usize = 200;

impl Workshop {
    /// Removes what an earlier commit's code could have written and a checkout leaves alone.
    pub(in crate::station) fn forget_last_commit(&self) -> io::Result<()> {
        if self.site.mode == WorkspaceMode::InPlace || self.event_head().is_none() {
            return Ok(());
        }
        let outputs = self.flow.stations.iter().flat_map(|station| &station.outputs);
        outputs.filter(|it| !it.in_card_dir).try_for_each(|it| self.space.discard(it.path.as_path()))?;
        let scratch = [self.site.dir.tmp(), self.site.dir.cache()];
        scratch.iter().try_for_each(|dir| remove_tree(dir).and_then(|()| fs::create_dir(dir)))
    }

    /// What to ask before the event's commit is checked out. `None` if it needs no approval.
    pub(in crate::station) fn fork_question(&self, visit: &Visit) -> Result<Option<String>, Setback> {
        let event = visit.dealings.as_ref().and_then(|dealings| dealings.event.as_ref());
        let allowed = event.filter(|head| self.flow.forge().is_some_and(|forge| forge.allows(&head.repo)));
        let Some(Head { repo, sha, number: Some(number), fork: Some(fork), .. }) = allowed else { return Ok(None) };
        if self.flow.egress_for(Purpose::Hitl).next().is_none() {
            let fix = "add an entry to `channels.egress` that takes `hitl`, or set `forks`";
            return Err(Setback::Declined(format!("fork: there is nobody to approve the code from {fork}; {fix}")));
        }
        Ok(Some(format!("{repo}#{number} comes from the fork {fork}. May its code run here, as of commit {sha}?")))
    }
}

impl Task<'_> {
    pub(in crate::station::builtin) fn checkout(mut self, rule: &Checkout) -> Result<Values, Setback> {
        if self.shop.site.mode == WorkspaceMode::InPlace {
            return Err(Setback::Blocked(
                "`checkout` would replace the project's files; run it without --project-root".into(),
            ));
        }
        let head = match self.event()? {
            Some(Head { fork: Some(fork), .. }) if rule.forks == Forks::Never => {
                return Err(Setback::Declined(format!("fork: the code comes from {fork}, and `forks` is `never`")));
            }
            _ if self.rehearses() && self.shop.environment.secret(&self.settings.access.secret).is_none() => {
                self.note("rehearsed", format!("{} is not set, so nothing is fetched", self.settings.access.secret));
                return self.make_empty_repository().map(|()| Values::new());
            }
            Some(event) => self.check_out_commit(event)?,
            None if self.visit.ticket().is_none() && self.shop.flow.ingress.iter().any(|it| it.route().is_some()) => {
                let fix = "the event has to be a pull request's or a push, and any `substrate` has to keep its fields";
                return Err(Setback::Broken(format!("no_commit: the input names no commit; {fix}")));
            }
            None => self.check_out_own_branch()?,
        };
        let Head { repo, sha, branch, number, base, fork } = head;
        self.note("checked_out", format!("{repo} at {}", short(&sha)));
        let found = json!({"repo": repo, "sha": sha, "branch": branch, "base": base, "number": number, "fork": fork});
        Ok(written(rule.key.as_ref(), found))
    }

    /// Afresh, since the last commit's code has had the run of the workspace.
    fn check_out_commit(&mut self, event: &Head) -> Result<Head, Halt> {
        let mirror = self.mirror(&event.repo)?;
        let base = event.base.as_deref().filter(|name| is_branch_name(name)).or(self.settings.base.as_deref());
        let (tips, name) = (self.tips(&mirror, base, None)?, format!("event {:?} {:?}", event.number, event.branch));
        self.fetch(&mirror, &[(&tips.base, &tips.base_tip), (&name, &event.sha)])?;
        let branch = event.branch.as_deref().filter(|name| event.fork.is_none() && is_branch_name(name));
        self.fill_workspace(&mirror, &[&tips.base], &name, branch, &event.sha)?;
        let verified = event.clone();
        self.record(move |dealings| dealings.verified = Some(verified))?;
        Ok(event.clone())
    }

    /// What is in the workspace may be work under way, so that is only brought up to date.
    fn check_out_own_branch(&mut self) -> Result<Head, Halt> {
        let (repo, branch) = (self.repo()?, self.own_branch());
        let mirror = self.mirror(repo)?;
        let tips = self.tips(&mirror, self.settings.base.as_deref(), Some(&branch))?;
        let mut commits = vec![(tips.base.as_str(), tips.base_tip.as_str())];
        commits.extend(tips.branch_tip.as_deref().filter(|_| branch != tips.base).map(|tip| (branch.as_str(), tip)));
        self.fetch(&mirror, &commits)?;
        let (names, (newest, tip)) = (Vec::from_iter(commits.iter().map(|it| it.0)), commits[commits.len() - 1]);
        if self.has_repository() && self.inside(&["rev-list", "--max-count=1", "--all"])? != Ok(String::new()) {
            let mut said = self.hand_in(&mirror, &names)?;
            if said.is_ok() {
                said = self.switch_to(&branch, tip, &tips.base)?;
            }
            if said.is_ok() && newest == branch && self.current_branch()?.as_ref() == Some(&branch) {
                said = self.inside(&["merge", "--quiet", "--ff-only", tip])?;
            }
            said.err().into_iter().for_each(|why| self.note("not_updated", why));
        } else {
            self.fill_workspace(&mirror, &names, newest, Some(&branch), tip)?;
        }
        let (sha, branch) = (self.current_commit()?.unwrap_or_default(), self.current_branch()?);
        Ok(Head { repo: repo.to_owned(), sha, branch, base: Some(tips.base.clone()), ..Head::default() })
    }

    /// For a repository that a hook has made. Work that has moved on from `branch` to another of its own stays there.
    fn switch_to(&mut self, branch: &str, tip: &str, base: &str) -> Result<Said, Halt> {
        let current = self.current_branch()?;
        let exists = self.inside(&["rev-parse", "--verify", "--quiet", &format!("refs/heads/{branch}")])?.is_ok();
        if exists && !current.is_some_and(|name| name != branch && (name == base || self.settings.protects(&name))) {
            return Ok(Ok(String::new()));
        }
        if !self.uncommitted()?.is_empty() {
            return Ok(Err(format!("the workspace has uncommitted changes, so it is not switched to {branch}")));
        }
        let base = format!("refs/remotes/origin/{base}");
        if let Err(why) = self.inside(&["symbolic-ref", "refs/remotes/origin/HEAD", &base])? {
            return Ok(Err(why));
        }
        let target = if exists { vec![branch] } else { vec!["--create", branch, tip] };
        Ok(self.inside(&[&["switch", "--quiet"], &target[..]].concat())?)
    }

    /// So that a rehearsal can go on without the forge.
    fn make_empty_repository(&mut self) -> Result<(), Setback> {
        if self.has_repository() {
            return Ok(());
        }
        let branch = format!("--initial-branch={}", self.own_branch());
        let mut steps = vec![vec!["init", "--quiet", &branch]];
        steps.extend(IDENTITY.map(|(key, value)| vec!["config", key, value]));
        steps.push(vec!["commit", "--quiet", "--allow-empty", "--no-gpg-sign", "--message=Begin"]);
        steps.push(vec!["update-ref", "refs/remotes/origin/HEAD", "HEAD"]);
        steps.iter().try_for_each(|args| self.inside(args)?.map(drop).map_err(Setback::Failed))
    }

    fn own_branch(&self) -> String {
        let ticket = self.visit.ticket();
        let suggested = ticket.and_then(|it| it.branch_name.clone());
        suggested.filter(|name| is_branch_name(name) && !self.settings.protects(name)).unwrap_or_else(|| {
            let name = ticket.map_or(self.shop.run.id.as_str(), |ticket| &ticket.identifier).to_lowercase();
            let words = name.split(|c: char| !c.is_alphanumeric() && c != '_').filter(|word| !word.is_empty());
            let name = words.collect::<Vec<_>>().join("-");
            format!("conduit/{}", if name.is_empty() { self.shop.run.id.as_str() } else { &name })
        })
    }

    /// With a clone that shares no file with the mirror. The first of `branches` is the base, and `sha` is kept under `name`.
    fn fill_workspace(
        &mut self,
        mirror: &Mirror,
        branches: &[&str],
        name: &str,
        branch: Option<&str>,
        sha: &str,
    ) -> Result<(), Setback> {
        let (clone, source) = (mirror.staging.join("clone"), mirror.dir.to_string_lossy());
        fs::create_dir(&clone).map_err(blocked("create", &clone))?;
        let (specs, kept, base) = (tracking(branches), kept_ref(name), format!("refs/remotes/origin/{}", branches[0]));
        let mut fetch = vec!["fetch", "--quiet", "--no-tags", "--no-write-fetch-head", "--no-auto-gc", &source, &kept];
        fetch.extend(specs.iter().map(String::as_str));
        let identity = self.missing_identity()?;
        let mut steps = vec![
            vec!["init", "--quiet", "--template=", "--initial-branch=unborn"],
            vec!["remote", "add", "origin", &mirror.remote.url],
            fetch,
            vec!["symbolic-ref", "refs/remotes/origin/HEAD", &base],
            [&["checkout", "--quiet"], &branch.map_or(vec!["--detach"], |name| vec!["-B", name])[..], &[sha]].concat(),
        ];
        steps.extend(identity.into_iter().map(|(key, value)| vec!["config", key, value]));
        for args in steps {
            self.run(self.clean_job(mirror, &clone, &args))?.map_err(Setback::Failed)?;
        }
        let own = self.own_paths();
        self.keep_as_committed(mirror, &clone, &own)?;
        let escaped = |c: char| if "\\*?[ ".contains(c) { format!("\\{c}") } else { c.to_string() };
        let lines =
            own.iter().map(|path| format!("/{}\n", String::from_iter(path.to_string_lossy().chars().map(escaped))));
        let info = clone.join(".git/info");
        let excluded =
            fs::create_dir_all(&info).and_then(|()| fs::write(info.join("exclude"), String::from_iter(lines)));
        let filled = excluded.and_then(|()| self.shop.space.replace_with(&clone, &own));
        filled.map_err(blocked("check out into", &self.shop.site.workspace))
    }

    /// Tracked files that make way for the flow's `own` would otherwise look deleted, and be committed so.
    fn keep_as_committed(&mut self, mirror: &Mirror, clone: &Path, own: &[PathBuf]) -> Result<(), Setback> {
        let is_leaf = |path: &&Path| clone.join(path).symlink_metadata().is_ok_and(|found| !found.is_dir());
        let in_the_way = own.iter().flat_map(|path| path.ancestors().skip(1).filter(is_leaf).chain([path.as_path()]));
        let paths = Vec::from_iter(in_the_way.map(Path::to_string_lossy));
        if paths.is_empty() {
            return Ok(());
        }
        let mut list = vec!["--literal-pathspecs", "ls-files", "-z", "--"];
        list.extend(paths.iter().map(|path| &**path));
        let tracked = self.run(self.clean_job(mirror, clone, &list))?.map_err(Setback::Failed)?;
        for some in Vec::from_iter(tracked.split_terminator('\0')).chunks(PATHS_AT_ONCE) {
            let args = [&["update-index", "--skip-worktree", "--"], some].concat();
            self.run(self.clean_job(mirror, clone, &args))?.map_err(Setback::Failed)?;
        }
        Ok(())
    }

    /// What an agent's `git commit` would fail without.
    fn missing_identity(&mut self) -> Result<Vec<(&'static str, &'static str)>, Setback> {
        let mut missing = Vec::new();
        for (key, fallback) in IDENTITY {
            missing.extend(self.inside(&["config", "--global", key])?.is_err().then_some((key, fallback)));
        }
        Ok(missing)
    }
}
