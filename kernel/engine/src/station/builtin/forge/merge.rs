//! `merge_pr`: merges the commit that the run has verified, or nothing.

use std::time::Duration;

use conduit_flow::{CommitState, Merge, Values};
use conduit_store::{Head, Millis, millis, now};
use serde_json::{Value, json};

use super::{Halt, Task, short, written};
use crate::dealing::Deed;
use crate::forge::{Check, Merging, Pull, Review};
use crate::visit::Setback;

/// For what the forge settles by itself within moments, however short `wait_minutes` is.
const SETTLING_MAX: Duration = Duration::from_secs(120);
const PAUSE_MS: (Millis, Millis) = (1_000, 60_000);
const NAMES_KEPT_MAX: usize = 10;
const NAME_BYTES_MAX: usize = 100;

struct Standing {
    pull: Pull,
    review: Option<Review>,
    failed: Vec<String>,
    pending: Vec<String>,
}

/// Why it is not merged now.
struct Obstacle {
    code: &'static str,
    why: String,
    /// How long it may be waited for.
    patience: Duration,
}

fn lasting(code: &'static str, why: impl Into<String>) -> Obstacle {
    Obstacle { code, why: why.into(), patience: Duration::ZERO }
}

fn passing(code: &'static str, why: &str) -> Obstacle {
    Obstacle { code, why: why.to_owned(), patience: SETTLING_MAX }
}

fn head_moved(head: &Head) -> Obstacle {
    lasting("head_moved", format!("its head is no longer {}, which this run has verified", short(&head.sha)))
}

impl<'a> Task<'a> {
    pub(in crate::station::builtin) fn merge(mut self, rule: &Merge) -> Result<Values, Setback> {
        let earlier = rule.key.as_ref().and_then(|key| self.visit.walk.as_ref()?.state.get(key)?.as_object());
        let findings = |found: Value| {
            let all = earlier.into_iter().chain(found.as_object()).flat_map(Values::clone);
            written(rule.key.as_ref(), Value::Object(all.collect()))
        };
        if self.rehearses() {
            self.note("rehearsed", "the pull request would be merged".to_owned());
            return Ok(findings(json!({"outcome": "rehearsed", "merged": false})));
        }
        let (head, number) = self.pinned()?;
        let mut standing = self.standing(head, number, rule)?;
        let obstacle = match self.obstacle(head, &standing, rule) {
            _ if standing.pull.is_merged => None,
            None => self.send_merge(head, rule, &mut standing.pull)?,
            obstacle => obstacle,
        };
        obstacle.iter().try_for_each(|obstacle| self.wait_out(obstacle))?;
        self.record(|dealings| dealings.waiting = None)?;
        let Standing { pull, review, failed, pending } = &standing;
        let findings = findings(json!({
            "outcome": obstacle.as_ref().map_or("merged", |it| it.code), "merged": obstacle.is_none(),
            "number": number, "url": pull.url, "head_sha": head.sha, "current_sha": pull.head_sha,
            "merge_sha": pull.merge_sha, "draft": pull.is_draft, "mergeable": pull.is_mergeable, "review": review,
            "failed_checks": failed, "pending_checks": pending,
        }));
        if let Some(Obstacle { code, why, .. }) = obstacle {
            self.tell(Deed::Findings(findings))?;
            return Err(Halt::Refused(code, format!("{} is not merged: {why}", pull.url)).into());
        }
        self.note("merged", format!("{} at {}", pull.url, short(&pull.head_sha)));
        if rule.deletes_branch {
            self.delete_branch(head, pull)?;
        }
        Ok(findings)
    }

    /// In a flow that checks nothing out, the event alone says which commit is meant.
    fn pinned(&self) -> Result<(&'a Head, u64), Halt> {
        let event = self.event()?.filter(|_| !self.shop.flow.checks_out());
        let head = self.dealings.verified.as_ref().or(event).filter(|head| self.settings.allows(&head.repo));
        let why = "this run has neither published a pull request nor checked one out";
        head.and_then(|head| Some((head, head.number?))).ok_or(Halt::Refused("not_verified", why.to_owned()))
    }

    fn standing(&mut self, head: &Head, number: u64, rule: &Merge) -> Result<Standing, Halt> {
        let sha = head.sha.clone();
        let (pull, review, mut checks) = self.ask(&head.repo, move |forge| match forge.pull(number)? {
            pull if pull.is_open => Ok((pull, forge.review(number)?, forge.checks(&sha)?)),
            pull => Ok((pull, None, Vec::new())),
        })?;
        // The run's own verdicts may still be in the outbox, and it must not wait for one that it has yet to give.
        let is_events = self.dealings.event.as_ref().is_some_and(|event| event.sha == head.sha);
        for (context, own) in self.dealings.statuses.iter().filter(|_| is_events) {
            let is_own = |check: &Check| check.is_status && check.name == *context;
            let has_landed = checks.iter().any(|check| is_own(check) && check.state == *own);
            checks.retain(|check| !is_own(check));
            let state = match own {
                CommitState::Pending => CommitState::Success,
                CommitState::Success if !has_landed => CommitState::Pending,
                state => *state,
            };
            checks.push(Check { name: context.clone(), state, is_status: true });
        }
        let mut checks = Vec::from_iter(checks.into_iter().map(|check| (check.name, check.state)));
        let missing = rule.required_checks.iter().filter(|wanted| !checks.iter().any(|(name, _)| name == *wanted));
        checks.extend(Vec::from_iter(missing.map(|name| (name.clone(), CommitState::Pending))));
        let named = |states: &[CommitState]| {
            let found = checks.iter().filter(|(_, state)| pull.is_open && states.contains(state)).take(NAMES_KEPT_MAX);
            found.map(|(name, _)| name[..name.floor_char_boundary(NAME_BYTES_MAX)].to_owned()).collect()
        };
        let (failed, pending) = (named(&[CommitState::Failure, CommitState::Error]), named(&[CommitState::Pending]));
        Ok(Standing { pull, review, failed, pending })
    }

    fn obstacle(
        &self,
        head: &Head,
        Standing { pull, review, failed, pending }: &Standing,
        rule: &Merge,
    ) -> Option<Obstacle> {
        let pushes = head.branch.as_ref().and_then(|branch| self.dealings.branches.get(branch));
        Some(match () {
            () if !pull.is_open => lasting("closed", "it has been closed"),
            () if pull.head_sha != head.sha && pushes.is_some_and(|it| it.ours.contains(&pull.head_sha)) => {
                passing("head_moved", "it does not show the run's last push")
            }
            () if pull.head_sha != head.sha => head_moved(head),
            () if head.base.as_ref().is_some_and(|base| *base != pull.base) => {
                lasting("base_changed", format!("it goes to {}, which is not the base that the run expects", pull.base))
            }
            () if pull.is_draft => lasting("draft", "it is a draft"),
            () if pull.is_mergeable == Some(false) => lasting("conflict", format!("it conflicts with {}", pull.base)),
            () if !failed.is_empty() => lasting("checks_failed", format!("these have failed: {}", failed.join(", "))),
            () if *review == Some(Review::ChangesRequested) => lasting("changes_requested", "a reviewer wants changes"),
            () if *review == Some(Review::Required) => lasting("review_required", "it lacks an approving review"),
            () if !pending.is_empty() => Obstacle {
                patience: match pending.iter().all(|name| self.dealings.statuses.contains_key(name)) {
                    true => rule.wait_max.max(SETTLING_MAX),
                    false => rule.wait_max,
                },
                ..lasting("checks_pending", format!("these have not finished: {}", pending.join(", ")))
            },
            () if pull.is_mergeable.is_none() => {
                passing("mergeable_unknown", "the forge has yet to say whether it can be")
            }
            () => return None,
        })
    }

    fn send_merge(&mut self, head: &Head, rule: &Merge, pull: &mut Pull) -> Result<Option<Obstacle>, Halt> {
        let (number, sha, method) = (pull.number, head.sha.clone(), rule.method);
        Ok(match self.ask(&head.repo, move |forge| forge.merge(number, &sha, method))? {
            Merging::Merged(commit) => {
                pull.merge_sha = Some(commit);
                None
            }
            Merging::HeadMoved => Some(head_moved(head)),
            Merging::BaseMoved => Some(passing("base_moved", "its base was modified meanwhile")),
            // An earlier request that got no answer may have gone through only now.
            Merging::Refused(why) => {
                *pull = self.ask(&head.repo, move |forge| forge.pull(number))?;
                (!pull.is_merged).then(|| lasting("merge_refused", why))
            }
        })
    }

    /// Puts the card off, ever longer, for as long as there is patience.
    fn wait_out(&self, obstacle: &Obstacle) -> Result<(), Setback> {
        let wait = format!("{} {}", self.visit.idempotency_key, obstacle.code);
        let since = self.dealings.waiting.as_ref().filter(|(known, _)| *known == wait).map_or(now(), |it| it.1);
        let (waited, patience) = (now() - since, millis(obstacle.patience));
        if waited >= patience {
            return Ok(());
        }
        self.tell(Deed::Wait(wait, since))?;
        let pause = (waited / 4).clamp(PAUSE_MS.0, PAUSE_MS.1).min(patience - waited).unsigned_abs();
        let reason = format!("the pull request cannot be merged yet: {}", obstacle.why);
        Err(Setback::PutOff { reason, wait: Some(Duration::from_millis(pause)), is_rate_limit: false })
    }

    /// The merge stands whatever comes of this.
    fn delete_branch(&mut self, head: &Head, pull: &Pull) -> Result<(), Halt> {
        let is_spare = |name: &String| {
            head.fork.is_none() && !self.settings.protects(name) && pull.default_branch.as_ref() != Some(name)
        };
        let (Some(branch), sha) = (head.branch.clone().filter(is_spare), pull.head_sha.clone()) else { return Ok(()) };
        let fault = self.ask(&head.repo, move |forge| Ok(forge.delete_branch(&branch, &sha).err()))?;
        fault.into_iter().for_each(|fault| self.note("branch_not_deleted", fault.to_string()));
        Ok(())
    }
}
