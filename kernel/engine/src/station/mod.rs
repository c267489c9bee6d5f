//! Carries out one attempt at a station. Every kind of work goes through the same stamp, clearing and checks.

mod agent;
mod ask;
mod assembly;
mod bounds;
mod builtin;
mod command;
mod commit;
mod git;
mod looking;
mod model;
mod prompt;
mod proposal;
mod reading;
mod receipt;
mod results;
mod setup;
mod showing;
mod stamp;
mod template;
mod transfer;
mod variables;
mod variants;
mod verdict;

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use conduit_flow::{Artifact, FanOut, Flow, Labour, RelPath, SEED_FILE, Station, Track, Work};
use conduit_sandbox::Policy;
use conduit_store::{Assignment, Attachment, Card, CardId, Checkpoint, Run, Standing, State};

use crate::environment::Environment;
use crate::services::Services;
use crate::site::Site;
use crate::slots::Hands;
use crate::visit::{Product, Report, Setback, Verdict, Visit};
use crate::workspace::Workspace;
pub(crate) use ask::NO_SELECTION;
pub(crate) use command::{MARKER, last_lines};
pub(crate) use receipt::Header;
pub(crate) use results::UNFINISHED;
pub(crate) use setup::hook_job;
pub(crate) use stamp::Scrutiny;
pub(crate) use variables::mask;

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
    attachments: Vec<Attachment>,
    services: Services,
    has_agents: bool,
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

/// The paths at which `cards` were to put outputs of their own, and have no result that counts.
pub(crate) fn leftovers(flow: &Flow, cards: &[Card]) -> Vec<PathBuf> {
    let (mut owed, mut made) = (BTreeSet::new(), BTreeSet::new());
    for card in cards.iter().filter(|card| !card.assignment.owned_paths.is_empty()) {
        for station in flow.stations.iter().filter(|station| station.track == Track::Children) {
            let is_current = card.records.get(&station.id).is_some_and(|record| record.standing == Standing::Current);
            let counts = is_current && card.state != State::Scrapped;
            let own = station.outputs.iter().filter(|output| output.in_card_dir);
            if counts { &mut made } else { &mut owed }.extend(own.map(|output| locate(output, &card.assignment)));
        }
    }
    owed.difference(&made).cloned().collect()
}

impl Workshop {
    pub fn attempt(&self, station: &Station, visit: &Visit, hands: &mut Hands) -> Report {
        let card = &visit.assignment;
        self.space.restore_links().map_err(blocked("link the project into", &self.site.workspace))?;
        if self.has_agents {
            self.check_own_paths(station, card)?;
        }
        self.furnish(card)?;
        if station.id == self.flow.entry().id || self.flow.routing.is_some() {
            self.fetch_attachments()?;
        }
        for path in &visit.leftovers {
            self.space.set_aside(path).map_err(blocked("set aside", path))?;
        }
        let mut stamped = self.stamp(station, visit)?;
        if let Some(old) = visit.reusable.as_ref().filter(|old| self.can_reuse(old, &stamped, station, card)) {
            return self.product(station, visit, old.clone(), true, Verdict::PASS);
        }
        if station.effectful && visit.reusable.is_some() {
            let reason = "it has already had its effect, but its definition or its files have changed; \
                          `retry` repeats the effect, and `retry --assume-done` goes on without";
            return Err(Setback::Blocked(reason.to_owned()));
        }

        let verdict = if visit.vouched { Verdict::PASS } else { self.work(station, visit, &mut stamped, hands)? };
        self.check_outputs(station, card)?;
        self.product(station, visit, self.seal(stamped, station, card)?, false, verdict)
    }

    fn work(
        &self,
        station: &Station,
        visit: &Visit,
        stamped: &mut Checkpoint,
        hands: &mut Hands,
    ) -> Result<Verdict, Setback> {
        // A model is shown what was sent back. Only the kernel writes its outputs, so that cannot pass for new.
        let keeps_outputs = visit.is_rework && station.work.model().is_some();
        // An agent may be there to edit its outputs, so the Summary Hook tells old from new.
        if !keeps_outputs && station.work.agent().is_none_or(|agent| agent.read_only) {
            self.clear_outputs(station, visit)?;
        }
        match &station.work {
            Work::Make(Labour::Model(call)) | Work::Critic(Labour::Model(call)) | Work::Rank(Labour::Model(call)) => {
                return self.call_model(station, call, visit, stamped, hands);
            }
            Work::Critic(Labour::Command(command)) | Work::Rank(Labour::Command(command)) => {
                return self.take_verdict(&self.run_critic(station, command, visit, hands)?, station, visit, stamped);
            }
            Work::Make(Labour::Agent(agent))
            | Work::Critic(Labour::Agent(agent))
            | Work::Rank(Labour::Agent(agent)) => {
                return self.employ(station, agent, visit, stamped, hands);
            }
            Work::Ask(ask) => return self.consult(station, ask, visit, stamped),
            Work::Make(Labour::Command(command)) if let Some(rule) = &station.yields.result => {
                stamped.writes = self.run_for_result(station, command, rule, visit, hands)?;
                self.check_schema(station, command, visit)?;
            }
            Work::Builtin(builtin) => stamped.writes = self.run_builtin(station, builtin, visit, hands)?,
            Work::Make(Labour::Command(command)) => self.run_command(station, command, visit, hands)?,
            Work::Template(template) => self.write_outputs(station, visit, &self.fill(station, template, visit)?)?,
            Work::Variants(count) => self.equip_variants(station, *count)?,
            Work::Format(name) => self.format(name, station, visit)?,
            Work::Commit { message, paths } => self.commit(station, message.as_ref(), paths, visit, hands)?,
            Work::Copy => {
                for (from, to) in station.inputs.iter().zip(&station.outputs) {
                    let [from, to] = [from, to].map(|file| locate(file, &visit.assignment));
                    self.space.copy(&from, &to).map_err(blocked("copy", &from))?;
                }
            }
            Work::Nothing => {}
        }
        Ok(Verdict::PASS)
    }

    /// Puts a file or a directory's names on the disk, if it is still there.
    pub fn flush(&self, path: &Path) -> io::Result<()> {
        self.space.open(path).map_or(Ok(()), |file| file.sync_all())
    }

    fn clear_outputs(&self, station: &Station, visit: &Visit) -> Result<(), Setback> {
        let mut paths = station.outputs.iter().map(|output| locate(output, &visit.assignment));
        paths.try_for_each(|path| self.space.clear(&path).map_err(blocked("make way for", &path)))
    }

    /// The project's files that stations run from the workspace, each with its digest.
    fn scripts(&self) -> impl Iterator<Item = (&RelPath, &String)> {
        let in_workspace = !self.flow.checks_out();
        self.flow.stations.iter().filter(move |_| in_workspace).filter_map(|station| station.work.scripts()).flatten()
    }

    fn write_outputs(&self, station: &Station, visit: &Visit, content: &[u8]) -> Result<(), Setback> {
        let mut paths = station.outputs.iter().map(|output| locate(output, &visit.assignment));
        paths.try_for_each(|path| self.space.write(&path, content).map_err(blocked("write", &path)))
    }

    /// Gives a child its owned paths and its seed.
    fn furnish(&self, card: &Assignment) -> Result<(), Setback> {
        for path in card.owned_paths.iter().map(|path| path.as_path()) {
            self.space.take_over(path).map_err(blocked("take over", path))?;
        }
        let Some(dir) = card.owned_paths.first().map(|path| path.as_path()) else { return Ok(()) };
        match &card.seed {
            Some(seed) => self.space.ensure_content(&dir.join(SEED_FILE), seed.get().as_bytes()),
            None if dir.extension().is_none() => self.space.make_dirs(dir),
            None => Ok(()),
        }
        .map_err(blocked("prepare", dir))
    }

    fn check_outputs(&self, station: &Station, card: &Assignment) -> Result<(), Setback> {
        for path in station.outputs.iter().map(|output| locate(output, card)) {
            let problem = match self.space.kind(&path).map_err(blocked("read", &path))? {
                None => "deterministic-output-missing: the command succeeded but did not write",
                Some(kind) if kind.is_symlink() => {
                    "an output may not be a link, and the project's entries are (copy them with `cp -RL`); the command linked"
                }
                Some(_) if station.effectful => {
                    self.space.sync_name(&path).map_err(blocked("sync", &path))?;
                    continue;
                }
                Some(_) => continue,
            };
            let hint = if card.owned_paths.first().is_some_and(|dir| path.starts_with(dir.as_path())) {
                ", in $CONDUIT_CARD_DIR"
            } else {
                ""
            };
            return Err(Setback::Blocked(format!("{problem} `{}`{hint}", path.display())));
        }
        Ok(())
    }

    fn product(
        &self,
        station: &Station,
        visit: &Visit,
        checkpoint: Checkpoint,
        reused: bool,
        verdict: Verdict,
    ) -> Report {
        // What is reused was delivered when it was made, and what goes back is not ready.
        let goes_back = verdict.rejects && !station.proceeds_at_cap;
        let children = station.fan_out.as_ref().map(|fan_out| match (&fan_out.proposal, &station.work) {
            (_, Work::Variants(count)) => self.variants(station, *count),
            (proposal, _) => {
                proposal.iter().map(|file| self.read_proposal(file, fan_out)).next().unwrap_or(Ok(Vec::new()))
            }
        });
        // A child that skips its stations is never furnished by one.
        let may_skip = |fan_out: &FanOut| self.flow.chain(&fan_out.child_entry).any(|station| station.skip.is_some());
        if let Some(Ok(children)) =
            children.as_ref().filter(|_| !goes_back && station.fan_out.as_ref().is_some_and(may_skip))
        {
            self.space.restore_links().map_err(blocked("link the project into", &self.site.workspace))?;
            children.iter().try_for_each(|(_, child)| self.furnish(child))?;
        }
        Ok(Product {
            checkpoint,
            reused,
            parcels: if reused || goes_back { Vec::new() } else { self.parcels(&station.deliver, visit)? },
            verdict,
            assets: self.assets(station, visit),
            children,
        })
    }

    /// The cards whose work leaves for the outside world here.
    fn assets(&self, station: &Station, visit: &Visit) -> Vec<CardId> {
        let hands_over = station.awaits_market || matches!(station.work, Work::Format(_) | Work::Commit { .. });
        match visit.survivors.as_ref().filter(|survivors| survivors.are_the_work) {
            _ if !hands_over || !self.flow.tags_assets => Vec::new(),
            Some(survivors) => survivors.cards.iter().map(|(id, _)| id.clone()).collect(),
            None => vec![visit.card.clone()],
        }
    }
}
