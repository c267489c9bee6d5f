//! Stations that run a command.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use conduit_flow::{Command, Cwd, EnvValue, Station, decode_text};
use conduit_sandbox::{Exit, Finished, Job, STDOUT_BYTES_MAX, Stdout};
use conduit_store::now;
use serde::Deserialize;

use super::{Workshop, blocked, locate};
use crate::site::Site;
use crate::slots::Hands;
use crate::visit::{Setback, Verdict, Visit};

/// Holds the run's directory, so that its processes can be found if their keeper dies with the kernel.
pub(crate) const MARKER: &str = "CONDUIT_RUN_MARKER";

const CHORE_TIMEOUT: Duration = Duration::from_secs(600);
const FINDINGS_BYTES_MAX: usize = 64 << 10;
const QUOTED_LINES_MAX: usize = 8;
/// Masking a shorter value would garble ordinary text.
const SECRET_BYTES_MIN: usize = 8;
const DENIALS: [&str; 3] = ["permission denied", "eacces", "read-only file system"];

#[derive(Deserialize)]
#[serde(tag = "verdict", rename_all = "snake_case")]
enum Printed {
    Pass,
    Reject { findings: Vec<String> },
}

impl Workshop {
    /// A single output that the command does not write is taken from its standard output.
    pub(super) fn run_command(
        &self,
        station: &Station,
        command: &Command,
        visit: &Visit,
        hands: &mut Hands,
    ) -> Result<(), Setback> {
        let [output] = station.outputs.as_slice() else { return self.execute(command, visit, None, hands).map(drop) };
        let (path, captured) = (locate(output, &visit.assignment), self.slot_file("stdout", visit));
        let stdout = self.execute(command, visit, Some(&captured), hands)?;
        let misplaced = match &command.cwd {
            Some(Cwd::Inside(dir)) => Some(dir.as_path().join(&path)).filter(|beside| self.space.is_own(beside)),
            _ => None,
        };
        let result = match (self.space.kind(&path).map_err(blocked("read", &path))?, stdout) {
            (None, _) if let Some(beside) = misplaced => {
                let fix =
                    format!("outputs are named from the workspace, not from `cwd`, so list `{}`", beside.display());
                return Err(Setback::Blocked(format!("deterministic-output-missing: {fix}")));
            }
            (None, Stdout::Kept) => File::open(&captured).and_then(|content| self.space.write(&path, content)),
            (None, Stdout::TooLarge) => Err(too_large()),
            _ => Ok(()),
        };
        let _ = fs::remove_file(captured);
        result.map_err(blocked("save its standard output as", &path))
    }

    /// Findings are put in an order that lets two verdicts be compared.
    pub(super) fn run_critic(&self, command: &Command, visit: &Visit, hands: &mut Hands) -> Result<Verdict, Setback> {
        let captured = self.slot_file("stdout", visit);
        let text = match self.execute(command, visit, Some(&captured), hands)? {
            Stdout::Kept => fs::read(&captured).and_then(|bytes| decode_text(&bytes).map(String::from)),
            Stdout::Empty => Err(io::Error::other("it printed nothing")),
            Stdout::TooLarge => Err(too_large()),
        };
        let problem = match text.and_then(|text| Ok(serde_json::from_str(&text)?)) {
            Ok(Printed::Pass) => return Ok(Verdict::PASS),
            Ok(Printed::Reject { findings }) if findings.is_empty() => "it rejected without findings".to_owned(),
            Ok(Printed::Reject { findings })
                if findings.iter().map(|it| it.len() + 1).sum::<usize>() > FINDINGS_BYTES_MAX =>
            {
                format!("its findings are longer than {} KiB", FINDINGS_BYTES_MAX >> 10)
            }
            Ok(Printed::Reject { findings }) => {
                let mut findings: Vec<String> = findings.iter().map(|finding| self.mask(command, finding)).collect();
                findings.sort();
                return Ok(Verdict { rejects: true, findings });
            }
            Err(error) => self.mask(command, &error.to_string()).chars().take(200).collect(),
        };
        let form = r#"{"verdict": "pass"} or {"verdict": "reject", "findings": ["…"]}"#;
        Err(Setback::Failed(format!("invalid_verdict: {problem}; a critic prints {form}")))
    }

    fn slot_file(&self, name: &str, visit: &Visit) -> PathBuf {
        self.site.dir.inbox().join(format!("{name}-{}", visit.slot))
    }

    fn execute(
        &self,
        command: &Command,
        visit: &Visit,
        stdout: Option<&Path>,
        hands: &mut Hands,
    ) -> Result<Stdout, Setback> {
        let mut policy = self.policy.clone();
        let cwd = match &command.cwd {
            None => self.site.workspace.clone(),
            Some(Cwd::Inside(dir)) => {
                self.space.make_dirs(dir.as_path()).map_err(blocked("start in", dir.as_path()))?;
                self.site.workspace.join(dir.as_path())
            }
            Some(Cwd::Outside(dir)) => {
                let real = self.site.reach.real_path(dir).map_err(blocked("start in", &dir.0))?;
                policy.iter_mut().for_each(|policy| policy.writable.push(real.clone()));
                real
            }
        };
        let title =
            format!("pass {}, card {}, {}, attempt {}", self.run.passes, visit.card, visit.station, visit.attempt);
        let job = Job {
            program: command.program.clone(),
            args: command.args.clone(),
            env: self.env(command, visit)?,
            timeout: command.timeout,
            network: command.network,
            stdout: stdout.map(Path::to_owned),
            policy,
            ..plain_job(&self.site, cwd, title)
        };
        self.judge(command, hands.run(&job))
    }

    fn env(&self, command: &Command, visit: &Visit) -> Result<BTreeMap<String, String>, Setback> {
        let mut env = self.base_env.clone();
        env.extend(command.env.iter().filter_map(|(name, value)| match value {
            EnvValue::Literal(text) => Some((name.clone(), text.clone())),
            EnvValue::From(source) => Some((name.clone(), self.environment.get(source)?)),
        }));
        let mut feedback = PathBuf::from("/dev/null");
        if !visit.feedback.is_empty() {
            feedback = self.slot_file("feedback", visit);
            fs::write(&feedback, visit.feedback.join("\n") + "\n").map_err(blocked("write", &feedback))?;
        }
        let mut card_dir = self.site.workspace.clone();
        card_dir.extend(visit.assignment.owned_paths.first().map(|dir| dir.as_path()));
        let own = [
            ("CONDUIT_CARD_ID", visit.card.to_string()),
            ("CONDUIT_CARD_DIR", card_dir.to_string_lossy().into_owned()),
            ("CONDUIT_STATION", visit.station.to_string()),
            ("CONDUIT_ATTEMPT", visit.attempt.to_string()),
            ("CONDUIT_REWORK_COUNT", visit.rework_count.to_string()),
            ("CONDUIT_IDEMPOTENCY_KEY", visit.idempotency_key.clone()),
            ("CONDUIT_FEEDBACK", feedback.to_string_lossy().into_owned()),
        ];
        env.extend(own.map(|(name, value)| (name.to_owned(), value)));
        Ok(env)
    }

    fn judge(&self, command: &Command, Finished { exit, stdout, last_words }: Finished) -> Result<Stdout, Setback> {
        let Command { program, timeout, .. } = command;
        let said = || self.quote(command, &last_words);
        Err(match exit {
            Exit::Code(0) => return Ok(stdout),
            Exit::Code(code) => Setback::Failed(format!("`{program}` exited with {code}{}", said())),
            Exit::NotStarted(why) => Setback::Failed(format!("`{program}` could not be started: {why}")),
            Exit::Signal(signal) => Setback::Unknown(format!("`{program}` was killed by signal {signal}{}", said())),
            Exit::TimedOut => Setback::Unknown(format!("`{program}` timed out after {timeout:?} (`timeout_seconds`)")),
            Exit::Lost(why) => Setback::Unknown(format!("`{program}` was lost: {why}")),
            Exit::Stopped => Setback::Interrupted,
        })
    }

    /// What a command prints may go into alerts and the journal, but the secrets that it was given may not.
    fn mask(&self, command: &Command, text: &str) -> String {
        let secrets = command.env.values().filter_map(|value| match value {
            EnvValue::From(source) => self.environment.get(source).filter(|secret| secret.len() >= SECRET_BYTES_MIN),
            EnvValue::Literal(_) => None,
        });
        secrets.fold(text.to_owned(), |text, secret| text.replace(&secret, "***"))
    }

    /// The end of what a failed command printed, and what to do if that was a denial.
    fn quote(&self, command: &Command, last_words: &str) -> String {
        let masked = self.mask(command, last_words);
        let lines: Vec<&str> = masked.lines().filter(|line| !line.trim().is_empty()).collect();
        let mut quoted: String =
            lines.iter().rev().take(QUOTED_LINES_MAX).rev().flat_map(|line| ["\n", line]).collect();
        if DENIALS.iter().any(|denial| masked.to_lowercase().contains(denial)) {
            if self.policy.is_some() {
                quoted += "\nCommands may write only in their workspace and $TMPDIR, and not to the project's own files. \
                           To allow more, list the path in the station's `outputs` or in `security.writable`, \
                           or name a cache's variable in `caches`.";
            }
            if !command.network {
                quoted += "\nThis command has no network, because of `network_egress: deny`.";
            }
        }
        quoted
    }
}

fn too_large() -> io::Error {
    io::Error::other(format!("it printed more than {} MiB; have it write a file instead", STDOUT_BYTES_MAX >> 20))
}

/// An unconfined job that has yet to be told what to run.
pub(super) fn plain_job(site: &Site, cwd: PathBuf, log_title: String) -> Job {
    static LOGS: std::sync::atomic::AtomicU32 = std::sync::atomic::AtomicU32::new(0);
    let count = LOGS.fetch_add(1, std::sync::atomic::Ordering::Relaxed);
    Job {
        program: String::new(),
        args: Vec::new(),
        cwd,
        env: BTreeMap::new(),
        timeout: CHORE_TIMEOUT,
        policy: None,
        network: true,
        tree_lock: site.dir.driver_lock(),
        // Names sort in the order in which the commands started.
        log: site.dir.logs().join(format!("{:015}-{count:010}.log", now())),
        log_title,
        stdout: None,
    }
}
