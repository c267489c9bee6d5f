//! Starting a harness's program, within the agent's bounds.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use conduit_flow::Profile;
use conduit_sandbox::{Exit, Finished, Job, LAST_WORDS_BYTES, NOT_ON_PATH, Stdout};

use super::Shift;
use super::following::Follower;
use super::memo::Memo;
use crate::harness::{Account, Errand, Harness};
use crate::station::blocked;
use crate::station::command::{last_lines, plain_job};
use crate::visit::Setback;

const PRINTED_BYTES_MAX: usize = 1 << 30;
const FOLLOW_INTERVAL: Duration = Duration::from_millis(100);

pub(super) struct Invoker<'a> {
    harness: &'static dyn Harness,
    profile: &'a Profile,
    /// Out of every program's reach, since it is not masked.
    printed_at: PathBuf,
    state_dir: PathBuf,
    files_dir: PathBuf,
}

impl<'a> Invoker<'a> {
    /// Also widens the shift's bounds by what only a harness may write.
    pub fn new(shift: &mut Shift, profile: &'a Profile, memo: &Memo) -> Result<Self, Setback> {
        let (shop, provider) = (shift.shop, &profile.vetted.provider);
        let unknown = || Setback::Blocked(format!("this version of Conduit has no adapter for `{provider}`"));
        let harness = (shop.services.harnesses)(provider).ok_or_else(unknown)?;
        for path in &profile.writable {
            let written = shop.site.reach.resolve(path);
            let made = if written.exists() { Ok(()) } else { fs::create_dir_all(&written) };
            let real = made.and_then(|()| shop.site.reach.real_path(path));
            shift.bounds.policy.writable.push(real.map_err(blocked("let the program write", &written))?);
        }
        if let Some(path) = memo.verdict_at.as_ref().filter(|path| path.is_relative()) {
            shift.bounds.policy.owned.push(shop.site.workspace.join(path));
        }
        let dir = shop.site.dir.replies().join("printed");
        fs::create_dir_all(&dir).map_err(blocked("create", &dir))?;
        let state_dir = shift.bounds.scratch.join(provider);
        // It is there from an earlier invocation, or else the program says what is wrong.
        let _ = fs::create_dir(&state_dir);
        let printed_at = dir.join(shift.kept_at.file_stem().unwrap_or_default());
        Ok(Self { harness, profile, printed_at, state_dir, files_dir: shop.slot_file("harness", shift.visit) })
    }

    fn errand<'e>(&'e self, shift: &'e Shift, prompt: &'e str, session: Option<&'e str>) -> Errand<'e> {
        Errand {
            profile: self.profile,
            prompt,
            session,
            read_only: shift.agent.read_only,
            usd_max: shift.visit.usd_left,
            env: &shift.bounds.env,
            state_dir: &self.state_dir,
            files_dir: &self.files_dir,
        }
    }

    pub fn prepare(&self, shift: &Shift, memo: &Memo) -> Result<Job, Setback> {
        let (shop, profile) = (shift.shop, self.profile);
        let launch = self.harness.launch(&self.errand(shift, &memo.prompt, memo.session.as_deref()));
        let launch = launch.map_err(|why| Setback::Blocked(format!("`{}` cannot be started: {why}", profile.name)))?;
        self.hand_in(&launch.files).map_err(blocked("write in", &self.files_dir))?;
        self.discard_printed();
        let defined = profile.definition.iter().map(|it| format!(", as {} (sha256 {})", it.name, it.sha256));
        let resumed = memo.session.iter().map(|id| format!(", resuming {id}"));
        shift.note("harness", &format!("{}{}", profile.name, defined.chain(resumed).collect::<String>()));
        shift.log("prompt", &memo.prompt);
        let defaults = launch.env.into_iter().map(|(name, value)| (name.to_owned(), value));
        let mut words = profile.command.iter().map(|word| shop.pin_script(word, Path::new(""), &profile.scripts));
        Ok(Job {
            program: words.next().unwrap_or_default(),
            args: words.chain(launch.args).collect(),
            env: defaults.chain(shift.bounds.env.clone()).collect(),
            stdin: launch.stdin.map(|text| shop.hand_in("prompt", shift.visit, text)).transpose()?,
            timeout: shift.agent.call.timeout,
            silence_max: profile.silence_max,
            network: shift.agent.network,
            // The keeper knows no secrets to mask.
            log: "/dev/null".into(),
            stdout: Some(self.printed_at.clone()),
            stdout_bytes_max: PRINTED_BYTES_MAX,
            ..plain_job(&shop.site, shop.site.workspace.clone(), String::new())
        })
    }

    fn hand_in(&self, files: &[(PathBuf, String)]) -> io::Result<()> {
        if self.files_dir.exists() {
            fs::remove_dir_all(&self.files_dir)?;
        }
        files.iter().map(|(name, text)| (self.files_dir.join(name), text)).try_for_each(|(path, text)| {
            fs::create_dir_all(path.parent().unwrap_or(Path::new("")))?;
            fs::write(path, text)
        })
    }

    fn follower(&self, shift: &Shift) -> Follower {
        Follower::new(self.printed_at.clone(), self.harness.reader(&self.errand(shift, "", None)))
    }

    pub fn run(&self, shift: &mut Shift, job: Job, memo: &Memo) -> Result<(Finished, Account), Setback> {
        if let Some(path) = memo.verdict_at.as_ref().filter(|path| path.is_relative()) {
            shift.shop.space.stand_in(path).map_err(blocked("let the critic write", path))?;
        }
        let (mut follower, messenger) = (self.follower(shift), shift.hands.messenger());
        let mut hands = std::mem::replace(shift.hands, messenger);
        let (sender, ending) = mpsc::channel();
        let finished = std::thread::scope(|scope| {
            let (shop, bounds, hands) = (shift.shop, &shift.bounds, &mut hands);
            scope.spawn(move || sender.send(shop.run_within(bounds, job, hands)));
            loop {
                match ending.recv_timeout(FOLLOW_INTERVAL) {
                    Err(RecvTimeoutError::Timeout) => follower.catch_up(shift),
                    ended => return ended.unwrap_or(Err(Setback::Interrupted)),
                }
            }
        });
        *shift.hands = hands;
        let finished = finished?;
        let code = if let Exit::Code(code) = finished.exit { Some(code) } else { None };
        follower.take_last_words(last_words(&finished));
        let account = follower.finish(shift, code.filter(|_| finished.stdout != Stdout::TooLarge));
        if !matches!(account.ending, Some(Ok(_))) {
            shift.log("its last words", last_words(&finished));
        }
        Ok((finished, account))
    }

    /// What it printed while an earlier driver ran it.
    pub fn reread(&self, shift: &Shift) -> Account {
        self.follower(shift).quiet().finish(shift, None)
    }

    pub fn discard_printed(&self) {
        // It may have printed nothing.
        let _ = fs::remove_file(&self.printed_at);
    }
}

/// Without a word that was cut, since what is left of a secret could not be masked.
fn last_words(finished: &Finished) -> &str {
    match finished.last_words.as_str() {
        cut if cut.len() >= LAST_WORDS_BYTES => cut.trim_start_matches(|it: char| !it.is_whitespace()),
        whole => whole,
    }
}

/// Of a program that did not say how its work ended.
pub(super) fn failure(shift: &Shift, profile: &Profile, finished: &Finished) -> Setback {
    let said = last_lines(&shift.mask(last_words(finished)));
    let how = match &finished.exit {
        Exit::Stopped => return Setback::Interrupted,
        Exit::NotStarted(why) => {
            let program = profile.command.first().map_or("", String::as_str);
            let absent = "it is not on the PATH; install it, or give its whole path as the profile's `command`";
            let why = if why.contains(NOT_ON_PATH) { absent } else { why };
            return Setback::Blocked(format!("`{program}` could not be started: {why}"));
        }
        _ if finished.stdout == Stdout::TooLarge => format!("printed more than {} GiB", PRINTED_BYTES_MAX >> 30),
        Exit::Code(0) => format!("ended without a result{said}"),
        Exit::Code(code) => format!("exited with {code}{said}"),
        Exit::Signal(signal) => format!("was killed by signal {signal}{said}"),
        Exit::TimedOut => {
            format!("timed out after {:?} (`turn_timeout_ms` or `timeout_seconds`)", shift.agent.call.timeout)
        }
        Exit::Stalled => {
            let silence = profile.silence_max.unwrap_or_default();
            format!("stalled: it printed nothing for {silence:?} (`stall_timeout_ms` or `idle_timeout_seconds`)")
        }
        Exit::Lost(why) => format!("was lost: {why}"),
    };
    Setback::Unknown(format!("`{}` {how}", profile.name))
}
