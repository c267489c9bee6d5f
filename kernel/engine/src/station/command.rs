//! Stations that run a command.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use conduit_flow::{Command, Cwd, RelPath, Schema, Station, decode_text, json};
use conduit_sandbox::{Exit, Finished, Job, Policy, STDOUT_BYTES_MAX, Stdout};
use serde_json::Value;

use super::bounds::{Writes, owns_paths};
use super::variables::mask;
use super::{Workshop, blocked, locate};
use crate::site::Site;
use crate::slots::Hands;
use crate::visit::{Setback, Visit};

/// Holds the run's directory, so that its processes can be found if their keeper dies with the kernel.
pub(crate) const MARKER: &str = "CONDUIT_RUN_MARKER";

const CHORE_TIMEOUT: Duration = Duration::from_secs(600);
const QUOTED_LINES_MAX: usize = 8;
const DENIALS: [&str; 3] = ["permission denied", "eacces", "read-only file system"];

pub(super) struct Ran {
    pub finished: Finished,
    pub printed: Printed,
}

/// A job's log: the start and the end of both its streams.
pub(super) struct Printed {
    log: PathBuf,
    title_bytes: usize,
}

impl Printed {
    pub fn of(job: &Job) -> Self {
        Self { log: job.log.clone(), title_bytes: format!("==> {}\n", job.log_title).len() }
    }

    pub fn read(&self) -> String {
        let bytes = fs::read(&self.log).unwrap_or_default();
        String::from_utf8_lossy(bytes.get(self.title_bytes..).unwrap_or_default()).into_owned()
    }
}

impl Workshop {
    pub(super) fn run_command(
        &self,
        station: &Station,
        command: &Command,
        visit: &Visit,
        hands: &mut Hands,
    ) -> Result<(), Setback> {
        self.produce(station, command, visit, hands)?;
        self.check_schema(station, command, visit)
    }

    pub(super) fn check_schema(&self, station: &Station, command: &Command, visit: &Visit) -> Result<(), Setback> {
        let Some((schema, output)) = command.schema.as_ref().zip(station.outputs.first()) else { return Ok(()) };
        let path = locate(output, &visit.assignment);
        self.check_fit(&path, schema)
            .map(drop)
            .map_err(|why| Setback::miss("integrity", format!("`{}`: {why}", path.display())))
    }

    pub(super) fn check_fit(&self, path: &Path, schema: &Schema) -> Result<Value, String> {
        let text = self.space.read(path, STDOUT_BYTES_MAX).and_then(|bytes| decode_text(&bytes).map(String::from));
        let value =
            text.map_err(|error| error.to_string()).and_then(|it| json::parse_tree(&it).map_err(|it| it.to_string()));
        value.and_then(|value| schema.check(&value).map(|()| value))
    }

    /// A single output that the command does not write is taken from its standard output.
    fn produce(&self, station: &Station, command: &Command, visit: &Visit, hands: &mut Hands) -> Result<(), Setback> {
        let [output] = station.outputs.as_slice() else {
            return self.execute(station, command, Writes::AsItsCard, visit, None, hands).map(drop);
        };
        let (path, captured) = (locate(output, &visit.assignment), self.slot_file("stdout", visit));
        let stdout = self.execute(station, command, Writes::AsItsCard, visit, Some(&captured), hands)?;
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

    /// Returns what it printed.
    pub(super) fn run_critic(
        &self,
        station: &Station,
        command: &Command,
        visit: &Visit,
        hands: &mut Hands,
    ) -> Result<String, Setback> {
        let captured = self.slot_file("stdout", visit);
        let text = match self.execute(station, command, Writes::AsItsCard, visit, Some(&captured), hands)? {
            Stdout::Kept => fs::read(&captured).and_then(|bytes| decode_text(&bytes).map(String::from)),
            Stdout::Empty => Err(io::Error::other("it printed nothing")),
            Stdout::TooLarge => Err(too_large()),
        };
        text.map(|text| mask(&self.environment, &command.env, &text))
            .map_err(|error| Setback::miss("invalid_verdict", error.to_string()))
    }

    pub(super) fn slot_file(&self, name: &str, visit: &Visit) -> PathBuf {
        self.site.dir.inbox().join(format!("{name}-{}", visit.slot))
    }

    /// Puts `content` where the slot's command can read it and not change it.
    pub(super) fn hand_in(&self, name: &str, visit: &Visit, content: impl AsRef<[u8]>) -> Result<PathBuf, Setback> {
        let path = self.slot_file(name, visit);
        fs::write(&path, content).map_err(blocked("write", &path))?;
        Ok(path)
    }

    pub(super) fn log_title(&self, visit: &Visit) -> String {
        format!("pass {}, card {}, {}, attempt {}", self.run.passes, visit.card, visit.station, visit.attempt)
    }

    pub(super) fn card_dir(&self, visit: &Visit) -> PathBuf {
        let mut dir = self.site.workspace.clone();
        dir.extend(visit.assignment.owned_paths.first().map(|dir| dir.as_path()));
        dir
    }

    /// A command that starts in its card's directory finds there all of the workspace that children do not have their own of.
    fn lend_workspace(&self, visit: &Visit) -> Result<Vec<PathBuf>, Setback> {
        let Some(dir) = visit.assignment.owned_paths.first().map(RelPath::as_path) else { return Ok(Vec::new()) };
        let files = self.flow.stations.iter().flat_map(|station| station.inputs.iter().chain(&station.outputs));
        let own: Vec<&Path> =
            files.filter(|file| file.in_card_dir).map(|file| file.path.as_path()).chain([dir]).collect();
        self.space
            .lend(dir, |name| !own.iter().any(|path| path.starts_with(name)))
            .map_err(blocked("link the workspace into", dir))
    }

    fn confine_to_owned_paths(&self, policy: &mut Policy, visit: &Visit) -> Result<(), Setback> {
        policy.writable.retain(|path| *path != self.site.workspace);
        policy.readable.push(self.site.workspace.clone());
        for path in visit.assignment.owned_paths.iter().map(RelPath::as_path) {
            policy.owned.push(self.space.establish(path).map_err(blocked("let the command write", path))?);
        }
        Ok(())
    }

    pub(super) fn execute(
        &self,
        station: &Station,
        command: &Command,
        writes: Writes,
        visit: &Visit,
        stdout: Option<&Path>,
        hands: &mut Hands,
    ) -> Result<Stdout, Setback> {
        self.judge(command, self.launch(station, command, writes, visit, stdout, hands)?.finished)
    }

    pub(super) fn launch(
        &self,
        station: &Station,
        command: &Command,
        writes: Writes,
        visit: &Visit,
        stdout: Option<&Path>,
        hands: &mut Hands,
    ) -> Result<Ran, Setback> {
        if self.has_agents {
            self.check_scripts(&command.scripts)?;
        }
        let writes = if command.read_only { Writes::Nothing } else { writes };
        let lawful = || self.bounds(station, visit, writes, true, &command.env);
        let bounds = command.under_law.then(lawful).transpose()?;
        let mut policy = self.policy.clone().filter(|_| bounds.is_none());
        if writes == Writes::AsItsCard && self.flow.security.enforces_owned_paths && owns_paths(station) {
            policy.iter_mut().try_for_each(|policy| self.confine_to_owned_paths(policy, visit))?;
        }
        let cwd = match &command.cwd {
            None => self.site.workspace.clone(),
            Some(Cwd::CardDir) => self.card_dir(visit),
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
        // The flow names its scripts from the workspace, which is not where a child's subflow starts.
        let is_moved = |path: &RelPath| matches!(command.cwd, Some(Cwd::CardDir)) && command.scripts.contains_key(path);
        let dir = if let Some(Cwd::Inside(dir)) = &command.cwd { dir.as_path() } else { Path::new("") };
        let found = |token: &String| match RelPath::normalise(token.as_ref()).ok().filter(is_moved) {
            Some(script) if !self.flow.checks_out() => {
                self.site.workspace.join(script.as_path()).to_string_lossy().into_owned()
            }
            _ => self.pin_script(token, dir, &command.scripts),
        };
        let job = Job {
            program: found(&command.program),
            args: command.args.iter().map(found).collect(),
            env: bounds.as_ref().map_or_else(|| self.env(&command.env, visit), |bounds| Ok(bounds.env.clone()))?,
            timeout: command.timeout,
            silence_max: command.silence_max,
            network: command.network,
            stdout: stdout.map(Path::to_owned),
            policy,
            ..plain_job(&self.site, cwd, self.log_title(visit))
        };
        let borrowed = if matches!(command.cwd, Some(Cwd::CardDir)) { self.lend_workspace(visit)? } else { Vec::new() };
        let printed = Printed::of(&job);
        let finished = match &bounds {
            // The kernel's own git makes several calls, and the agent before it has been through this.
            Some(bounds) if writes == Writes::Workspace => self.run_within(bounds, job, hands),
            Some(bounds) => self.secure(bounds).and_then(|()| self.run_within(bounds, job, hands)),
            None => Ok(hands.run(&job)),
        };
        borrowed.iter().for_each(|link| self.space.unlend(link));
        Ok(Ran { finished: finished?, printed })
    }

    pub(super) fn judge(
        &self,
        command: &Command,
        Finished { exit, stdout, last_words }: Finished,
    ) -> Result<Stdout, Setback> {
        let Command { program, timeout, .. } = command;
        let said = || self.quote(command, &last_words);
        Err(match exit {
            Exit::Code(0) => return Ok(stdout),
            Exit::Code(code) => Setback::Failed(format!("`{program}` exited with {code}{}", said())),
            Exit::NotStarted(why) => Setback::Failed(format!("`{program}` could not be started: {why}")),
            Exit::Signal(signal) => Setback::Unknown(format!("`{program}` was killed by signal {signal}{}", said())),
            Exit::TimedOut => Setback::Unknown(format!("`{program}` timed out after {timeout:?} (`timeout_seconds`)")),
            Exit::Stalled => Setback::Unknown(format!(
                "`{program}` stalled: it printed nothing for {:?} (`stall_timeout_ms` or `idle_timeout_seconds`)",
                command.silence_max.unwrap_or_default()
            )),
            Exit::Lost(why) => Setback::Unknown(format!("`{program}` was lost: {why}")),
            Exit::Stopped => Setback::Interrupted,
        })
    }

    /// The end of what a failed command printed, and what to do if that was a denial.
    fn quote(&self, command: &Command, last_words: &str) -> String {
        let masked = mask(&self.environment, &command.env, last_words);
        let mut quoted = last_lines(&masked);
        if DENIALS.iter().any(|denial| masked.to_lowercase().contains(denial)) {
            if command.under_law {
                quoted += "\nUnder the Law a command writes only its card's paths and $TMPDIR, and reads only the workspace, \
                           the project, the system and what `security.readable` lists.";
            } else if self.policy.is_some() {
                quoted += "\nCommands may write only in their workspace and $TMPDIR, and not to the project's own files. \
                           To allow more, list the path in the station's `outputs` or in `security.writable`, \
                           or name a cache's variable in `caches`.";
            }
            if self.flow.security.enforces_owned_paths {
                quoted += "\nA child may write only its owned paths, because of `enforce_owned_paths`.";
            }
            if !command.network {
                quoted += "\nThis command has no network; `network_egress: allow` would give it one.";
            }
        }
        quoted
    }
}

/// Each on a new line.
pub(crate) fn last_lines(text: &str) -> String {
    let lines: Vec<&str> = text.lines().filter(|line| !line.trim().is_empty()).collect();
    lines.iter().rev().take(QUOTED_LINES_MAX).rev().flat_map(|line| ["\n", line]).collect()
}

pub(super) fn too_large() -> io::Error {
    io::Error::other(format!("it printed more than {} MiB; have it write a file instead", STDOUT_BYTES_MAX >> 20))
}

/// An unconfined job that has yet to be told what to run.
pub(super) fn plain_job(site: &Site, cwd: PathBuf, log_title: String) -> Job {
    Job {
        program: String::new(),
        args: Vec::new(),
        cwd,
        env: BTreeMap::new(),
        stdin: None,
        timeout: CHORE_TIMEOUT,
        silence_max: None,
        policy: None,
        network: true,
        tree_lock: site.dir.driver_lock(),
        log: site.logs.next(),
        log_title,
        stdout: None,
        stdout_bytes_max: STDOUT_BYTES_MAX,
    }
}
