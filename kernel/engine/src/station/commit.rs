//! The `git-commit` adapter. Git runs confined, because commands can change a repository's hooks and settings.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use conduit_flow::{Artifact, Command, EnvValue, SEED_FILE, Station, Template};
use conduit_sandbox::Stdout;

use super::bounds::Writes;
use super::command::too_large;
use super::{Workshop, blocked, locate};
use crate::slots::Hands;
use crate::visit::{Setback, Visit};

const TIMEOUT: Duration = Duration::from_secs(600);
/// For a repository and a user that name no author.
pub(super) const IDENTITY: [(&str, &str); 2] = [("user.name", "Conduit"), ("user.email", "conduit@localhost")];

impl Workshop {
    /// With nothing to commit it does nothing, so a crash cannot make it commit twice. Its output is the commit's hash.
    pub(super) fn commit(
        &self,
        station: &Station,
        message: Option<&Template>,
        paths: &[Artifact],
        visit: &Visit,
        hands: &mut Hands,
    ) -> Result<(), Setback> {
        let mut git = |args: &[&str]| self.git(station, args, visit, hands);
        let card = &visit.assignment;
        let owned = card.owned_paths.iter().filter(|_| paths.is_empty()).map(|path| path.as_path().to_owned());
        let wanted = paths.iter().map(|file| locate(file, card)).chain(owned);
        let specs: Vec<String> = wanted.map(|path| path.to_string_lossy().into_owned()).collect();
        let status =
            ["--literal-pathspecs", "status", "--porcelain", "-z", "--no-renames", "--untracked-files=all", "--"];
        let changes = git(&status.into_iter().chain(specs.iter().map(String::as_str)).collect::<Vec<_>>())?;
        let left_out = if paths.is_empty() { self.kernels_files(visit) } else { HashSet::new() };
        let is_wanted =
            |entry: &&[u8]| entry.len() > 3 && !left_out.contains(Path::new(OsStr::from_bytes(&entry[3..])));
        let changes: Vec<&[u8]> = changes.split(|byte| *byte == 0).filter(is_wanted).collect();
        let list = |name, entries: Vec<&[u8]>| {
            let paths: Vec<&[u8]> = entries.iter().map(|entry| &entry[3..]).collect();
            self.hand_in(name, visit, paths.join(&0)).map(|file| format!("--pathspec-from-file={}", file.display()))
        };
        let unstaged: Vec<&[u8]> = changes.iter().copied().filter(|entry| entry[1] != b' ').collect();
        if !unstaged.is_empty() {
            git(&["--literal-pathspecs", "add", "--pathspec-file-nul", &list("paths", unstaged)?])?;
        }
        if !changes.is_empty() {
            let mut settings = Vec::new();
            for (key, fallback) in IDENTITY {
                let value = git(&["config", "--default", fallback, key])?;
                settings.push(format!("{key}={}", String::from_utf8_lossy(&value).trim()));
            }
            let message = self.hand_in("message", visit, self.message(station, message, visit)?)?;
            let (message, paths) = (message.to_string_lossy(), list("paths", changes)?);
            let before = ["-c", &settings[0], "-c", &settings[1], "--literal-pathspecs", "commit", "--quiet"];
            git(&[&before[..], &["--cleanup=whitespace", "--file", &message, "--pathspec-file-nul", &paths]].concat())?;
        }
        if station.outputs.is_empty() {
            return Ok(());
        }
        self.write_outputs(station, visit, &git(&["rev-parse", "HEAD"])?)
    }

    /// The run's input, its attachments and the seeds, which nobody means to publish.
    fn kernels_files(&self, visit: &Visit) -> HashSet<PathBuf> {
        let children = visit.survivors.iter().flat_map(|survivors| &survivors.cards).map(|(_, child)| child);
        let seeded = children.chain([&visit.assignment]).filter(|card| card.seed.is_some());
        let seeds = seeded.filter_map(|card| Some(card.owned_paths.first()?.as_path().join(SEED_FILE)));
        let given = self.flow.input_path().into_iter().chain(self.attachments.iter().map(|it| &it.path));
        given.map(|path| path.as_path().to_owned()).chain(seeds).collect()
    }

    fn message(&self, station: &Station, template: Option<&Template>, visit: &Visit) -> Result<String, Setback> {
        let text = match (template, visit.assignment.brief.get("objective").and_then(|it| it.as_str())) {
            (Some(template), _) => String::from_utf8_lossy(&self.fill(station, template, visit)?).into_owned(),
            (None, Some(objective)) => objective.to_owned(),
            (None, None) => format!("{}: {}", self.flow.name, station.id.as_written()),
        };
        let asset = self.asset_of(&visit.card).map(|id| format!("Asset: {id}\n")).unwrap_or_default();
        Ok(format!("{}\n\nCard: {}\nRun: {}\n{asset}", text.trim().replace('\0', ""), visit.card, self.run.id))
    }

    pub(super) fn git(
        &self,
        station: &Station,
        args: &[&str],
        visit: &Visit,
        hands: &mut Hands,
    ) -> Result<Vec<u8>, Setback> {
        let command = Command {
            silence_max: None,
            program: "git".to_owned(),
            args: args.iter().map(|arg| (*arg).to_owned()).collect(),
            cwd: None,
            // Or `status` would take the index's lock from under another card's commit.
            env: [("GIT_OPTIONAL_LOCKS".to_owned(), EnvValue::Literal("0".to_owned()))].into(),
            scripts: [].into(),
            schema: None,
            timeout: TIMEOUT,
            network: false,
            read_only: false,
            // What an agent has planted must not gain by it. `config` runs nothing, and needs the user's own settings.
            under_law: self.flow.has_law() && args[0] != "config",
        };
        let captured = self.slot_file("stdout", visit);
        match self.execute(station, &command, Writes::Workspace, visit, Some(&captured), hands)? {
            Stdout::Empty => Ok(Vec::new()),
            Stdout::Kept => fs::read(&captured),
            Stdout::TooLarge => Err(too_large()),
        }
        .map_err(blocked("read what git printed from", &captured))
    }
}
