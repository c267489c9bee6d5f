//! The Bash tool: which programs the allowlist stands for, and running one.

use std::path::{Path, PathBuf};
use std::time::Instant;

use conduit_flow::{HostPath, ToolLoop};
use conduit_sandbox::{Exit, Job, Tier};

use super::tools::RESULT_BYTES_MAX;
use super::{Shift, command_line};
use crate::station::Workshop;
use crate::station::command::{Printed, plain_job};
use crate::visit::Setback;

const SHELL: &str = "/bin/sh";
/// A shell has these of its own, though there are programs of the same names.
const BUILTINS: [&str; 8] = ["[", "echo", "false", "kill", "printf", "pwd", "test", "true"];

pub(super) struct Programs<'a> {
    terms: &'a ToolLoop,
    shop: &'a Workshop,
    search_path: Vec<PathBuf>,
    scratch: String,
}

impl<'a> Programs<'a> {
    pub fn new(shift: &Shift<'a>, terms: &'a ToolLoop) -> Self {
        let search_path = shift.bounds.env.get("PATH").into_iter().flat_map(std::env::split_paths).collect();
        Self { terms, shop: shift.shop, search_path, scratch: shift.bounds.scratch.to_string_lossy().into_owned() }
    }

    /// Where a word leads before any link is followed, and after.
    fn find(&self, word: &str) -> Option<(PathBuf, PathBuf)> {
        let site = &self.shop.site;
        let written = match word {
            _ if word.starts_with('~') => site.reach.resolve(&HostPath(word.into())),
            _ if word.contains('/') => site.workspace.join(word),
            _ => self.search_path.iter().map(|dir| dir.join(word)).find(|path| path.is_file())?,
        };
        let real = written.canonicalize().ok()?;
        // In the workspace, the agent could have made it a link to any program.
        let is_planted = written.starts_with(&site.workspace)
            && !real.starts_with(&site.workspace)
            && !real.starts_with(&site.project_root);
        (!is_planted).then_some((written, real))
    }

    /// Looked up for each command, since an earlier one may have built a program.
    fn allowed(&self) -> impl Iterator<Item = (PathBuf, PathBuf)> {
        self.terms
            .programs
            .iter()
            .filter_map(|entry| self.find(entry).filter(|it| it.1.is_dir() == entry.ends_with('/')))
    }

    /// One file may be several programs, by the name that it is run under.
    fn allows(&self, (written, real): &(PathBuf, PathBuf)) -> bool {
        self.allowed().any(|(entry, real_entry)| match real_entry.is_dir() {
            true => real.starts_with(real_entry),
            false => *real == real_entry && written.file_name() == entry.file_name(),
        })
    }

    fn refusal(&self, word: &str) -> String {
        match self.terms.programs.iter().any(|entry| entry == word) {
            true => format!("`{word}` is allowed, but is not installed where it can be read (`security.readable`)"),
            false => format!("`{word}` is not one of the allowed programs: {}", self.terms.programs.join(", ")),
        }
    }

    /// Returns the arguments to run. Of a shell's line only the first word can be judged; Landlock judges the rest.
    pub fn may_run(&self, line: &str) -> Result<Vec<String>, String> {
        if self.terms.has_shell {
            let word = line.split_whitespace().next().unwrap_or_default();
            let is_refused = !BUILTINS.contains(&word) && self.find(word).is_some_and(|found| !self.allows(&found));
            return if is_refused { Err(self.refusal(word)) } else { Ok([SHELL, "-c", line].map(String::from).into()) };
        }
        let mut argv = command_line::split(line, &self.scratch)?;
        let (written, _) =
            self.find(&argv[0]).filter(|found| self.allows(found)).ok_or_else(|| self.refusal(&argv[0]))?;
        argv[0] = written.to_string_lossy().into_owned();
        Ok(argv)
    }

    /// Returns what it printed, as an error unless it succeeded.
    pub fn run(
        &self,
        shift: &mut Shift,
        mut argv: Vec<String>,
        deadline: Instant,
    ) -> Result<Result<String, String>, Setback> {
        let (shop, terms) = (self.shop, self.terms);
        if let Tier::Law(law) = &mut shift.bounds.policy.tier {
            let shell = Path::new(SHELL).canonicalize().ok().filter(|_| terms.has_shell);
            // An agent can rewrite the workspace's copy of a script, so only the project's may name an interpreter.
            let original =
                |path: &Path| Some(shop.site.project_root.join(path.strip_prefix(&shop.site.workspace).ok()?));
            let originals = self
                .allowed()
                .filter_map(|(written, _)| original(&written))
                .filter(|path| path.is_file() && path.canonicalize().is_ok_and(|real| real == *path));
            law.executables = Some(self.allowed().map(|(_, real)| real).chain(originals).chain(shell).collect());
        }
        let timeout = terms.command_timeout.min(deadline.saturating_duration_since(Instant::now()));
        let job = Job {
            program: argv.remove(0),
            args: argv,
            env: shift.bounds.env.clone(),
            timeout,
            network: shift.agent.network,
            ..plain_job(&shop.site, shop.site.workspace.clone(), shop.log_title(shift.visit))
        };
        let printed = Printed::of(&job);
        let exit = shop.run_within(&shift.bounds, job, shift.hands)?.exit;
        let printed = abridge(shift.mask(&printed.read()));
        let ending = match exit {
            Exit::Code(0) => return Ok(Ok(printed + "[exit code 0]")),
            Exit::Code(code) => format!("exit code {code}"),
            Exit::Signal(signal) => format!("killed by signal {signal}"),
            Exit::TimedOut | Exit::Stalled => format!("killed after {timeout:.0?}"),
            Exit::NotStarted(why) => format!("it could not be started: {why}"),
            Exit::Lost(why) => format!("it was lost: {why}"),
            Exit::Stopped => return Err(Setback::Interrupted),
        };
        Ok(Err(format!("{printed}[{ending}]")))
    }
}

/// Keeps the start and the end, and ends the last line.
fn abridge(mut text: String) -> String {
    if text.len() > RESULT_BYTES_MAX {
        let middle =
            text.floor_char_boundary(RESULT_BYTES_MAX / 2)..text.ceil_char_boundary(text.len() - RESULT_BYTES_MAX / 2);
        text.replace_range(middle, "\n[the middle is left out]\n");
    }
    if text.is_empty() || text.ends_with('\n') { text } else { text + "\n" }
}
