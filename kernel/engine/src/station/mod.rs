//! Carries out one attempt at a station. Every kind of work goes through the same stamp, clearing and checks.

mod command;
mod proposal;
mod setup;
mod template;

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use conduit_flow::{Artifact, Flow, Station, Work, decode_text, sha256_hex};
use conduit_sandbox::Policy;
use conduit_store::{Assignment, Checkpoint, Run};

use crate::environment::Environment;
use crate::site::Site;
use crate::slots::Hands;
use crate::visit::{Product, Report, Setback, Visit};
use crate::workspace::{Flush, Workspace};
pub(crate) use command::MARKER;

const MESSAGE_BYTES_MAX: usize = 1 << 20;

/// What all attempts of one pass share.
pub(crate) struct Workshop {
    pub flow: Arc<Flow>,
    run: Run,
    site: Site,
    space: Workspace,
    policy: Option<Policy>,
    environment: Environment,
    /// The variables that every command gets.
    base_env: BTreeMap<String, String>,
    /// The input of the last pass that completed, if a template asks for it.
    previous_input: Option<Vec<u8>>,
}

/// For `map_err`: `verb` completes "cannot …".
fn blocked(verb: &str, path: &Path) -> impl FnOnce(io::Error) -> Setback {
    move |error| Setback::Blocked(format!("cannot {verb} `{}`: {error}", path.display()))
}

fn locate(artifact: &Artifact, card: &Assignment) -> PathBuf {
    match card.owned_paths.first().filter(|_| artifact.in_card_dir) {
        Some(dir) => dir.as_path().join(artifact.path.as_path()),
        None => artifact.path.as_path().to_owned(),
    }
}

impl Workshop {
    pub fn attempt(&self, station: &Station, visit: &Visit, hands: &mut Hands) -> Report {
        let card = &visit.assignment;
        self.space.restore_links().map_err(blocked("link the project into", &self.site.workspace))?;
        self.furnish(card)?;
        let stamp = self.stamp(station, card)?;

        // A join's result depends on its children, of which the stamp knows nothing.
        let intact = |old: &&Checkpoint| station.fan_in.is_none() && self.holds(old, station, card, &stamp);
        if let Some(checkpoint) = visit.reusable.as_ref().filter(intact) {
            return self.product(station, card, checkpoint.clone(), true, None);
        }
        if station.effectful && visit.reusable.is_some() {
            let reason =
                "it has already had its effect, but what it depends on has changed; a retry repeats the effect";
            return Err(Setback::Blocked(reason.to_owned()));
        }

        for path in station.outputs.iter().map(|output| locate(output, card)) {
            self.space.clear(&path).map_err(blocked("make way for", &path))?;
        }
        let rejection = match &station.work {
            Work::Command(command) => self.run_command(station, command, visit, hands).map(|()| None),
            Work::Critic(command) => self.run_critic(command, visit, hands),
            Work::Template(template) => self.render(station, template, visit).map(|()| None),
        }?;
        self.check_outputs(station, card)?;
        let outputs = self.outputs_digest(station, card, if station.effectful { Flush::ToDisk } else { Flush::No })?;
        self.product(station, card, Checkpoint { stamp, outputs }, false, rejection)
    }

    /// Whether a card that has passed the station may stay past it. An effect is never repeated for the sake of a file.
    pub fn still_holds(&self, checkpoint: &Checkpoint, station: &Station, card: &Assignment) -> bool {
        self.stamp(station, card).is_ok_and(|stamp| self.holds(checkpoint, station, card, &stamp))
    }

    fn holds(&self, checkpoint: &Checkpoint, station: &Station, card: &Assignment, stamp: &str) -> bool {
        let outputs_match = || self.outputs_digest(station, card, Flush::No).is_ok_and(|now| now == checkpoint.outputs);
        checkpoint.stamp == stamp && (station.effectful || outputs_match())
    }

    /// Gives a child its owned paths and its seed.
    fn furnish(&self, card: &Assignment) -> Result<(), Setback> {
        for path in card.owned_paths.iter().map(|path| path.as_path()) {
            self.space.take_over(path).map_err(blocked("take over", path))?;
        }
        let Some(dir) = card.owned_paths.first().map(|path| path.as_path()) else { return Ok(()) };
        match &card.seed {
            Some(seed) => self.space.ensure_content(&dir.join("seed.json"), seed.get().as_bytes()),
            None if dir.extension().is_none() => self.space.make_dirs(dir),
            None => Ok(()),
        }
        .map_err(blocked("prepare", dir))
    }

    fn stamp(&self, station: &Station, card: &Assignment) -> Result<String, Setback> {
        let mut inputs = Vec::new();
        for input in &station.inputs {
            let path = locate(input, card);
            let digest = self.space.digest(&path, Flush::No).map_err(blocked("read", &path))?;
            inputs.push((path, digest.filter(|_| !input.volatile)));
        }
        let child = (&card.owned_paths, &card.seed);
        let binding = serde_json::to_vec(&(self.flow.version, &station.work, inputs, &station.outputs, child));
        binding.map(sha256_hex).map_err(|error| Setback::Blocked(format!("cannot compute its stamp: {error}")))
    }

    fn check_outputs(&self, station: &Station, card: &Assignment) -> Result<(), Setback> {
        for path in station.outputs.iter().map(|output| locate(output, card)) {
            let problem = match self.space.kind(&path).map_err(blocked("read", &path))? {
                None => "deterministic-output-missing: the command succeeded but did not write",
                Some(kind) if kind.is_symlink() => "an output must be a file or a directory, but the command linked",
                Some(_) if station.effectful => {
                    self.space.sync_name(&path).map_err(blocked("sync", &path))?;
                    continue;
                }
                Some(_) => continue,
            };
            return Err(Setback::Blocked(format!("{problem} `{}`", path.display())));
        }
        Ok(())
    }

    fn outputs_digest(&self, station: &Station, card: &Assignment, flush: Flush) -> Result<String, Setback> {
        let paths = station.outputs.iter().filter(|output| !output.volatile).map(|output| locate(output, card));
        let digest =
            |path: PathBuf| Ok(self.space.digest(&path, flush).map_err(blocked("read", &path))?.unwrap_or_default());
        Ok(paths.map(digest).collect::<Result<Vec<_>, _>>()?.join(" "))
    }

    fn product(
        &self,
        station: &Station,
        card: &Assignment,
        checkpoint: Checkpoint,
        reused: bool,
        rejection: Option<Vec<String>>,
    ) -> Report {
        // What is reused was delivered when it was made.
        let message = station.message.as_ref().filter(|_| !reused).map(|message| {
            let path = locate(message, card);
            self.space
                .read(&path, MESSAGE_BYTES_MAX)
                .and_then(|bytes| decode_text(&bytes).map(String::from))
                .map_err(blocked("deliver", &path))
        });
        Ok(Product {
            checkpoint,
            reused,
            rejection,
            message: message.transpose()?.filter(|text| !text.trim().is_empty()),
            children: station.fan_out.as_ref().map(|fan_out| self.read_proposal(&locate(&fan_out.proposal, card))),
        })
    }
}
