//! The bare repository that the kernel keeps for each of the forge's. No command can read it or write it.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use conduit_flow::sha256_hex;
use conduit_sandbox::{Exit, Job, Policy, Stdout};
use conduit_store::remove_tree;
use walkdir::WalkDir;

use super::{Halt, Task};
use crate::forge::{ForgeFault, Remote};
use crate::station::command::{last_lines, plain_job};
use crate::station::{MARKER, blocked};
use crate::visit::Setback;

pub(super) const BUNDLE_BYTES_MAX: usize = 1 << 30;
/// How the service itself reaches the network.
const INHERITED: &str = "HTTPS_PROXY https_proxy ALL_PROXY all_proxy NO_PROXY no_proxy GIT_SSL_CAINFO GIT_SSL_CAPATH";
const SETTINGS: [(&str, &str); 6] = [
    ("core.hooksPath", "/dev/null"),
    // The header would follow.
    ("http.followRedirects", "false"),
    ("http.lowSpeedLimit", "1"),
    ("http.lowSpeedTime", "120"),
    // Tidying has to end before the lock does.
    ("gc.autoDetach", "false"),
    ("maintenance.autoDetach", "false"),
];
/// What git says when asking again would get the same answer.
const REFUSALS: [&str; 7] = [
    "could not read Username",
    "Authentication failed",
    "not found",
    "error: 403",
    "error: 30",
    "not our ref",
    "denied",
];

/// Held by one task at a time.
pub(super) struct Mirror {
    pub dir: PathBuf,
    /// An empty directory of this run's, out of its commands' reach.
    pub staging: PathBuf,
    pub remote: Remote,
    _lock: File,
}

/// The tips of branches on the forge.
pub(super) struct Tips {
    pub default_branch: Option<String>,
    pub base: String,
    pub base_tip: String,
    pub branch_tip: Option<String>,
}

/// How a git ended: what it printed, or why it failed.
pub(super) type Said = Result<String, String>;

/// Retention may take the directory away until the lock is held.
fn lock(dir: &Path) -> io::Result<File> {
    loop {
        fs::create_dir_all(dir)?;
        let held = File::open(dir)?;
        held.lock()?;
        if dir.metadata().map(|found| found.ino()).ok() == Some(held.metadata()?.ino()) {
            held.set_modified(SystemTime::now())?;
            return Ok(held);
        }
    }
}

/// Those of a git that was killed. No other can be running.
fn remove_stale_locks(dir: &Path) {
    let is_loose = |entry: &walkdir::DirEntry| entry.depth() == 2 && entry.file_name().len() == 2;
    let entries = WalkDir::new(dir).into_iter().filter_entry(|entry| !is_loose(entry)).flatten();
    entries.filter(|it| it.path().extension() == Some("lock".as_ref())).for_each(|it| _ = fs::remove_file(it.path()));
}

/// Keeps a commit from being collected, and lets the next fetch start from it. Branches' names could collide as paths.
pub(super) fn kept_ref(name: &str) -> String {
    format!("refs/kept/{}", &sha256_hex(name)[..20])
}

impl Drop for Mirror {
    fn drop(&mut self) {
        let _ = remove_tree(&self.staging);
    }
}

impl Task<'_> {
    pub(super) fn mirror(&mut self, repo: &str) -> Result<Mirror, Halt> {
        let access = &self.settings.access;
        let name = sha256_hex(serde_json::json!([access.api_url, access.git_url, repo.to_lowercase()]).to_string());
        let (dir, staging) = (self.shop.site.home.mirrors().join(&name[..20]), self.shop.site.dir.path().join("forge"));
        let wanted = dir.clone();
        let held = self.hands.unless_stopped(move || lock(&wanted))?.ok_or(Setback::Interrupted)?;
        let _lock = held.map_err(blocked("lock", &dir))?;
        remove_stale_locks(&dir);
        let _ = remove_tree(&staging);
        fs::create_dir(&staging).map_err(blocked("create", &staging))?;
        let mirror = Mirror { dir, staging, remote: self.ask(repo, |forge| forge.remote())?, _lock };
        self.in_mirror(&mirror, &["init", "--quiet", "--bare", "--template="])?.map_err(Setback::Failed)?;
        Ok(mirror)
    }

    /// A git that has no settings but the kernel's and those of the repository in `cwd`, which the kernel has made.
    pub(super) fn clean_job(&self, mirror: &Mirror, cwd: &Path, args: &[&str]) -> Job {
        let (shop, text) = (self.shop, |path: &Path| path.to_string_lossy().into_owned());
        let mut env: BTreeMap<String, String> = shop.base_env.clone();
        env.retain(|name, _| ["PATH", MARKER].contains(&name.as_str()));
        let fixed = [("GIT_CONFIG_GLOBAL", "/dev/null"), ("GIT_CONFIG_NOSYSTEM", "1"), ("GIT_TERMINAL_PROMPT", "0")];
        env.extend(fixed.map(|(name, value)| (name.to_owned(), value.to_owned())));
        env.insert("GIT_CEILING_DIRECTORIES".to_owned(), text(cwd.parent().unwrap_or(cwd)));
        env.insert("TMPDIR".to_owned(), text(&mirror.staging));
        let settings = SETTINGS.iter().flat_map(|(key, value)| ["-c".to_owned(), format!("{key}={value}")]);
        let writable = vec![mirror.dir.clone(), mirror.staging.clone()];
        Job {
            program: "git".to_owned(),
            args: settings.chain(args.iter().map(|arg| (*arg).to_owned())).collect(),
            env,
            network: false,
            policy: shop.policy.clone().map(|usual| Policy { readable: Vec::new(), writable, ..usual }),
            ..plain_job(&shop.site, cwd.to_owned(), shop.log_title(self.visit))
        }
    }

    /// What it prints is returned, unless the job says where to put that.
    pub(super) fn run(&mut self, job: Job) -> Result<Said, Setback> {
        let (captured, is_wanted) = (self.shop.slot_file("stdout", self.visit), job.stdout.is_none());
        let finished = self.hands.run(&Job { stdout: job.stdout.clone().or(Some(captured.clone())), ..job });
        let printed = match finished.stdout {
            Stdout::Kept if is_wanted => fs::read(&captured).map_err(blocked("read", &captured))?,
            Stdout::TooLarge => return Ok(Err("git printed more than Conduit takes".to_owned())),
            _ => Vec::new(),
        };
        let printed = String::from_utf8_lossy(&printed).trim_end().to_owned();
        match finished.exit {
            Exit::Code(0) => Ok(Ok(printed)),
            Exit::Stopped => Err(Setback::Interrupted),
            Exit::NotStarted(why) => Err(Setback::Blocked(format!("git could not be started: {why}"))),
            Exit::Code(_) => {
                Ok(Err(format!("git failed:{}{}", last_lines(&printed), last_lines(&finished.last_words))))
            }
            other => Err(Setback::Failed(format!("git did not finish: {other:?}"))),
        }
    }

    pub(super) fn in_mirror(&mut self, mirror: &Mirror, args: &[&str]) -> Result<Said, Setback> {
        self.run(self.clean_job(mirror, &mirror.dir, args))
    }

    /// The token is in the environment, which a confined process cannot read of another, as it can the arguments.
    pub(super) fn with_token(&mut self, mirror: &Mirror, args: &[&str]) -> Result<Said, Setback> {
        let (Remote { url, authorization }, mut job) = (&mirror.remote, self.clean_job(mirror, &mirror.dir, args));
        let inherited = INHERITED.split(' ').filter_map(|name| Some((name, self.shop.environment.get(name)?)));
        let header = [
            ("GIT_CONFIG_COUNT", "1".to_owned()),
            ("GIT_CONFIG_KEY_0", format!("http.{url}.extraHeader")),
            ("GIT_CONFIG_VALUE_0", format!("Authorization: {authorization}")),
        ];
        job.env.extend(inherited.chain(header).map(|(name, value)| (name.to_owned(), value)));
        self.run(Job { network: true, ..job })
    }

    /// `base` is the default branch unless it is given.
    pub(super) fn tips(&mut self, mirror: &Mirror, base: Option<&str>, branch: Option<&str>) -> Result<Tips, Halt> {
        let full = |name: &str| format!("refs/heads/{name}");
        let names: Vec<String> = base.into_iter().chain(branch).map(full).collect();
        let mut args = vec!["ls-remote", "--symref", &mirror.remote.url, "HEAD"];
        args.extend(names.iter().map(String::as_str));
        let listed = self.with_token(mirror, &args)?.map_err(fault)?;
        let lines = || listed.lines().filter_map(|line| line.split_once('\t'));
        let tip = |name: &str| lines().find(|(it, of)| *of == name && super::is_sha(it)).map(|it| it.0.to_owned());
        let default_branch = lines().find_map(|(it, of)| it.strip_prefix("ref: refs/heads/").filter(|_| of == "HEAD"));
        let base_tip = tip(&base.map_or("HEAD".to_owned(), full));
        let Some((base, base_tip)) = base.or(default_branch).zip(base_tip) else {
            let why = format!("{} has no branch {}", mirror.remote.url, base.unwrap_or("at all"));
            return Err(Halt::Refused("no_base", why));
        };
        Ok(Tips {
            default_branch: default_branch.map(str::to_owned),
            base: base.to_owned(),
            base_tip,
            branch_tip: branch.and_then(|name| tip(&full(name))),
        })
    }

    /// Each commit is then at the [`kept_ref`] of the name beside it.
    pub(super) fn fetch(&mut self, mirror: &Mirror, commits: &[(&str, &str)]) -> Result<(), Halt> {
        let specs: BTreeMap<_, _> =
            commits.iter().map(|(name, sha)| (name, format!("+{sha}:{}", kept_ref(name)))).collect();
        let mut args = vec!["fetch", "--quiet", "--no-tags", "--no-write-fetch-head", &mirror.remote.url];
        args.extend(specs.values().map(String::as_str));
        Ok(self.with_token(mirror, &args)?.map(drop).map_err(fault)?)
    }

    pub(super) fn is_ancestor(&mut self, mirror: &Mirror, older: &str, newer: &str) -> Result<bool, Setback> {
        Ok(self.in_mirror(mirror, &["merge-base", "--is-ancestor", older, newer])?.is_ok())
    }
}

pub(super) fn fault(said: String) -> ForgeFault {
    match REFUSALS.iter().any(|refusal| said.contains(refusal)) {
        true => {
            ForgeFault::Refused(format!("{said}\nCheck `forge`, and that its token may read and write the contents."))
        }
        false => ForgeFault::Unavailable(said),
    }
}
