//! The private clone that a flow with `workspace: git` works in.

use std::collections::BTreeMap;
use std::{fs, io};

use conduit_sandbox::{Exit, Finished, Job, Policy};

use super::command::plain_job;
use crate::site::Site;
use crate::slots::Hands;

fn git(args: &[&str], env: &BTreeMap<String, String>, base: Job) -> Finished {
    let args = args.iter().map(|arg| (*arg).to_owned()).collect();
    Hands::default().run(&Job { program: "git".to_owned(), args, env: env.clone(), ..base })
}

/// Clones beside the workspace and then renames, so that a crash leaves no half of a clone.
pub(super) fn clone(site: &Site, env: &BTreeMap<String, String>) -> io::Result<()> {
    let staged = site.dir.path().join("clone");
    let _ = fs::remove_dir_all(&staged);
    let args = ["clone", "--quiet", "--shared", "--", &site.project_root.to_string_lossy(), "clone"];
    let problem = match git(&args, env, plain_job(site, site.dir.path().to_owned(), "git clone".to_owned())) {
        Finished { exit: Exit::Code(0), .. } => return fs::rename(staged, &site.workspace),
        Finished { exit: Exit::NotStarted(why), .. } => format!("git could not be started: {why}"),
        Finished { last_words, .. } => {
            format!("{}; with `workspace: git`, `project_root` is the top of a repository", last_words.trim())
        }
    };
    Err(io::Error::other(problem))
}

/// Confined, because commands can change the clone's hooks and settings. If their work is in the way, the clone stays
/// as it is, and the run's log says why.
pub(super) fn fast_forward(site: &Site, env: &BTreeMap<String, String>, policy: Option<Policy>) {
    let base = Job { policy, network: false, ..plain_job(site, site.workspace.clone(), "git pull".to_owned()) };
    git(&["pull", "--quiet", "--no-rebase", "--ff-only"], env, base);
}

/// Without fetching, for which the clone's hooks would have to be let read the project's settings. The objects are shared.
pub(super) fn fast_forward_under_law(site: &Site, env: &BTreeMap<String, String>, mut policy: Policy) {
    let head = site.dir.inbox().join("head");
    let in_project = plain_job(site, site.project_root.clone(), "git rev-parse".to_owned());
    let found = git(&["rev-parse", "HEAD"], env, Job { stdout: Some(head.clone()), ..in_project });
    let Some(commit) = fs::read_to_string(head).ok().filter(|_| found.exit == Exit::Code(0)) else { return };
    policy.owned.push(site.workspace.clone());
    let mut env = env.clone();
    env.extend(
        [("HOME", "/nonexistent"), ("GIT_CONFIG_NOSYSTEM", "1")].map(|(name, value)| (name.into(), value.into())),
    );
    let base =
        Job { policy: Some(policy), network: false, ..plain_job(site, site.workspace.clone(), "git merge".to_owned()) };
    git(&["merge", "--quiet", "--ff-only", commit.trim()], &env, base);
}
