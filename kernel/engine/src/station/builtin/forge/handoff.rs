//! `publish_handoff`: pushes the workspace's commit, sees that it has a pull request, and says so on the ticket.

use conduit_flow::{Handoff, Values, is_branch_name, sha256_hex};
use conduit_store::Head;
use serde_json::{Value, json};

use super::mirror::{Mirror, fault};
use super::{Halt, Task, short, written};
use crate::dealing::Deed;
use crate::forge::{ForgeFault, NewPull, Pull};
use crate::visit::{News, Setback};

const TITLE_CHARS_MAX: usize = 256;
const BODY_CHARS_MAX: usize = 60_000;
const PATHS_SHOWN_MAX: usize = 10;

fn refused<T>(code: &'static str, why: impl Into<String>) -> Result<T, Halt> {
    Err(Halt::Refused(code, why.into()))
}

fn protected<T>(branch: &str) -> Result<T, Halt> {
    refused("protected_branch", format!("{branch} is protected; commit the work on a branch of its own"))
}

impl Task<'_> {
    pub(in crate::station::builtin) fn publish(mut self, rule: &Handoff) -> Result<Values, Setback> {
        match self.hand_off(rule) {
            Ok(pr) => Ok(written(rule.key.as_ref(), pr)),
            Err(Halt::Refused(code, why)) => {
                let text = format!("Nothing was handed off ({code}): {why}");
                self.hands.tell(self.visit, News::Comment(format!("handoff/{}", &sha256_hex(&text)[..16]), text));
                // An earlier handoff must not pass for this one.
                self.tell(Deed::Findings(written(rule.key.as_ref(), Value::Null)))?;
                Err(Halt::Refused(code, why).into())
            }
            Err(halt) => Err(halt.into()),
        }
    }

    fn hand_off(&mut self, rule: &Handoff) -> Result<Value, Halt> {
        let (repo, (branch, sha)) = (self.repo()?, self.work_to_publish(rule)?);
        let (title, body) = (self.fill(rule.title.as_ref())?, self.fill(rule.body.as_ref())?);
        if self.rehearses() {
            self.note("rehearsed", format!("{} would be pushed to {branch} of {repo}", short(&sha)));
            return Ok(json!({"outcome": "rehearsed", "branch": branch, "head_sha": sha, "proof_recorded": false}));
        }
        if let Some(Pull { number, url, .. }) = self.merged_already(&branch, &sha)? {
            self.note("published", format!("{url} has been merged already"));
            return Ok(json!({
                "outcome": "merged", "number": number, "url": url, "branch": branch, "head_sha": sha, "merged": true,
                "labels_failed": false, "proof_recorded": self.visit.ticket().is_some(),
            }));
        }
        let mirror = self.mirror(repo)?;
        let usual_base = self.push(&mirror, &branch, &sha)?;
        let event = self.event()?.filter(|head| head.fork.is_none() && head.branch.as_ref() == Some(&branch));
        let base = event.and_then(|head| head.base.clone()).unwrap_or(usual_base);
        let subject = self.in_mirror(&mirror, &["log", "-1", "--format=%s", &sha])?.ok().filter(|it| !it.is_empty());
        drop(mirror);
        let ticket = self.visit.ticket();
        let title = title.or(ticket.map(|it| format!("{}: {}", it.identifier, it.title))).or(subject);
        let title = title.unwrap_or(branch.clone()).split_whitespace().collect::<Vec<_>>().join(" ");
        let body = body.or(ticket.and_then(|it| it.url.clone())).unwrap_or_default();
        let [title, body] =
            [(title, TITLE_CHARS_MAX), (body, BODY_CHARS_MAX)].map(|(text, max)| text.chars().take(max).collect());
        let new = NewPull { branch: branch.clone(), base: base.clone(), title, body, is_draft: rule.draft };
        let (pull, is_new) = self.pull_request(repo, new)?;
        let labels_failed = is_new && !self.label(repo, pull.number, &rule.labels)?;

        let Pull { number, url, .. } = pull;
        let text = format!("Handed off: {url}\n\nBranch {branch}, commit {sha}.");
        self.hands.tell(self.visit, News::Comment(format!("handoff/{number}/{sha}"), text));
        self.note("published", format!("{url} at {}", short(&sha)));
        let pr = json!({
            "outcome": "published", "number": number, "url": url, "branch": branch, "head_sha": sha, "merged": false,
            "labels_failed": labels_failed, "proof_recorded": ticket.is_some(),
        });
        let (repo, branch) = (repo.to_owned(), Some(branch));
        let head = Head { repo, sha, branch, number: Some(number), base: Some(base), fork: None };
        self.record(|dealings| (dealings.verified, dealings.is_opening) = (Some(head), false))?;
        Ok(pr)
    }

    /// The branch and the commit. Calls nobody.
    fn work_to_publish(&mut self, rule: &Handoff) -> Result<(String, String), Halt> {
        if !self.has_repository() {
            return refused("no_repository", "the workspace is no git repository; begin with a `checkout`");
        }
        let Some(branch) = self.current_branch()?.filter(|name| is_branch_name(name)) else {
            return refused(
                "no_branch",
                "the workspace is on no branch that can be pushed; make one with `git switch -c`",
            );
        };
        if self.settings.protects(&branch) || self.event()?.is_some_and(|it| it.base.as_ref() == Some(&branch)) {
            return protected(&branch);
        }
        let Some(sha) = self.current_commit()? else {
            return refused("nothing_to_push", format!("{branch} has no commit"));
        };
        let paths = if rule.allows_uncommitted { Vec::new() } else { self.uncommitted()? };
        if !paths.is_empty() {
            let shown = paths[..paths.len().min(PATHS_SHOWN_MAX)].join(", ");
            let more = if paths.len() > PATHS_SHOWN_MAX { ", …" } else { "" };
            return refused(
                "uncommitted_work",
                format!("{branch} lacks changes to {shown}{more}; commit or remove them"),
            );
        }
        Ok((branch, sha))
    }

    /// The run's pull request for this very commit, if it has been merged. After a squash, git cannot tell.
    fn merged_already(&mut self, branch: &str, sha: &str) -> Result<Option<Pull>, Halt> {
        let dealings = self.dealings;
        let known = dealings.verified.as_ref().filter(|it| it.sha == sha && it.branch.as_deref() == Some(branch));
        let Some(Head { repo, number: Some(number), fork: None, .. }) = known else { return Ok(None) };
        let (number, branch) = (*number, branch.to_owned());
        let ended = self.ask(repo, move |forge| {
            let pull = forge.pull(number)?;
            Ok((!pull.is_open && forge.find_pull(&branch, &pull.base)?.is_none()).then_some(pull))
        })?;
        match ended {
            Some(Pull { is_merged: false, url, .. }) => {
                refused("closed", format!("{url} was closed with this commit; reopen it, or commit something new"))
            }
            merged => Ok(merged),
        }
    }

    /// Returns the base.
    fn push(&mut self, mirror: &Mirror, branch: &str, sha: &str) -> Result<String, Halt> {
        let tips = self.tips(mirror, self.settings.base.as_deref(), Some(branch))?;
        if tips.default_branch.as_deref() == Some(branch) {
            return protected(branch);
        }
        let mut commits = vec![(tips.base.as_str(), tips.base_tip.as_str())];
        commits.extend(tips.branch_tip.as_deref().map(|tip| (branch, tip)));
        self.fetch(mirror, &commits)?;
        self.take_out(mirror, branch, sha)?;
        if self.is_ancestor(mirror, sha, &tips.base_tip)? {
            return refused("nothing_to_push", format!("{branch} has no commit that {} lacks", tips.base));
        }
        if tips.branch_tip.as_deref() == Some(sha) {
            return Ok(tips.base);
        }
        let mut pushes = tips.branch_tip.as_ref().and(self.dealings.branches.get(branch)).cloned().unwrap_or_default();
        pushes.theirs = tips.branch_tip.clone().filter(|tip| !pushes.ours.contains(tip)).or(pushes.theirs);
        if let Some(theirs) = pushes.theirs.as_deref()
            && !self.is_ancestor(mirror, theirs, sha)?
        {
            let why = format!("somebody else has pushed {} to {branch}; merge that into the work", short(theirs));
            return refused("diverged", why);
        }
        pushes.ours.retain(|known| Some(known) == tips.branch_tip.as_ref());
        pushes.ours.push(sha.to_owned());
        let name = branch.to_owned();
        self.record(|dealings| _ = dealings.branches.insert(name, pushes))?;

        // All that can be lost is the run's own, and only while the branch is where it was seen.
        let lease = format!("--force-with-lease=refs/heads/{branch}:{}", tips.branch_tip.unwrap_or_default());
        let spec = format!("{sha}:refs/heads/{branch}");
        match self.with_token(mirror, &["push", "--porcelain", &lease, &mirror.remote.url, &spec])? {
            Ok(_) => Ok(tips.base),
            Err(said) if said.contains("[remote rejected]") => refused("push_rejected", said),
            Err(said) => Err(fault(said).into()),
        }
    }

    /// And whether it is this run's doing, and so has yet to be labelled.
    fn pull_request(&mut self, repo: &str, new: NewPull) -> Result<(Pull, bool), Halt> {
        let (branch, base) = (new.branch.clone(), new.base.clone());
        if let Some(pull) = self.ask(repo, move |forge| forge.find_pull(&branch, &base))? {
            return Ok((pull, self.dealings.is_opening));
        }
        self.record(|dealings| dealings.is_opening = true)?;
        let pull = self.ask(repo, move |forge| match forge.open_pull(&new) {
            Err(fault @ (ForgeFault::Refused(_) | ForgeFault::Unsure(_))) => {
                forge.find_pull(&new.branch, &new.base)?.ok_or(fault)
            }
            opened => opened,
        })?;
        Ok((pull, true))
    }

    /// Returns whether it has them now.
    fn label(&mut self, repo: &str, number: u64, labels: &[String]) -> Result<bool, Halt> {
        if labels.is_empty() {
            return Ok(true);
        }
        let labels = labels.to_owned();
        let fault = self.ask(repo, move |forge| Ok(forge.label(number, &labels).err()))?;
        Ok(fault.map(|fault| self.note("labels_failed", fault.to_string())).is_none())
    }
}
