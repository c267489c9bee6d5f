//! Checkpoints: what a result was made from, and whether it still stands.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use conduit_flow::{Artifact, Flow, Station, Work, WorkspaceMode, sha256_hex};
use conduit_store::{Assignment, Card, Checkpoint, Record, Standing};

use super::{Workshop, blocked, locate};
use crate::board::{Position, ROOT};
use crate::visit::{Setback, Visit};
use crate::workspace::Flush;

/// What a resume has to know before it blames a changed file on the station that made or read it.
pub(crate) struct Scrutiny<'a> {
    /// Paths that the run was free to change, each with the child that owns it, or `None` if a station did change it.
    changeable: BTreeMap<PathBuf, Vec<Option<Position>>>,
    /// If nobody but the run can have touched its workspace, only what it has yet to read matters.
    still_needed: Option<Vec<&'a Artifact>>,
}

impl<'a> Scrutiny<'a> {
    pub fn new(flow: &'a Flow, cards: &[Card], undisturbed: bool) -> Self {
        let mut changeable = BTreeMap::<PathBuf, Vec<_>>::new();
        let is_current = |record: &&Record| record.standing == Standing::Current;
        for card in cards {
            for path in &card.assignment.owned_paths {
                changeable.entry(path.as_path().to_owned()).or_default().push(Some(card.position));
            }
            let checkpoints = card.records.values().filter(is_current).filter_map(|record| record.checkpoint.as_ref());
            checkpoints
                .flat_map(|it| &it.touched)
                .for_each(|path| changeable.entry(path.clone()).or_default().push(None));
        }
        let has_passed = |station: &Station| cards[ROOT as usize].records.get(&station.id).filter(is_current).is_some();
        let pending = flow.stations.iter().filter(|station| !has_passed(station));
        Self { changeable, still_needed: undisturbed.then(|| pending.flat_map(|station| &station.inputs).collect()) }
    }

    fn matters(&self, file: &Artifact) -> bool {
        let overlaps = |input: &&Artifact| input.path.covers(&file.path) || file.path.covers(&input.path);
        self.still_needed.as_ref().is_none_or(|inputs| inputs.iter().any(overlaps))
    }

    /// Those that may change something at or beneath `path`.
    fn changers<'s>(&'s self, path: &'s Path) -> impl Iterator<Item = &'s Option<Position>> {
        let beneath = self.changeable.range(path.to_owned()..).take_while(move |(known, _)| known.starts_with(path));
        path.ancestors().skip(1).filter_map(|dir| self.changeable.get(dir)).chain(beneath.map(|(_, by)| by)).flatten()
    }
}

impl Workshop {
    /// A checkpoint that has yet to be given its outputs.
    pub(super) fn stamp(&self, station: &Station, visit: &Visit) -> Result<Checkpoint, Setback> {
        let inputs = self.digests(&station.inputs, &visit.assignment, Flush::No)?;
        let survivors =
            visit.survivors.as_ref().filter(|it| it.matter_to(station)).map(|survivors| survivors.digest.clone());
        let state = visit.walk.as_ref().map(|walk| sha256_hex(serde_json::json!(walk.state).to_string()));
        Ok(Checkpoint {
            recipe: self.recipe(station, &visit.assignment),
            inputs,
            survivors,
            state,
            ..Checkpoint::default()
        })
    }

    pub(super) fn seal(
        &self,
        stamped: Checkpoint,
        station: &Station,
        card: &Assignment,
    ) -> Result<Checkpoint, Setback> {
        let flush = if station.effectful || station.deliver.message.is_some() || !station.deliver.files.is_empty() {
            Flush::ToDisk
        } else {
            Flush::No
        };
        let inputs = station.inputs.iter().zip(&stamped.inputs).filter(|_| station.work.roams());
        let touched = inputs
            .filter(|(file, _)| !file.volatile)
            .map(|(file, before)| (locate(file, card), before))
            .filter(|(path, before)| !self.space.digest(path, Flush::No).is_ok_and(|after| after == **before));
        let touched = touched.map(|(path, _)| path).collect();
        Ok(Checkpoint { outputs: self.digests(&station.outputs, card, flush)?, touched, ..stamped })
    }

    fn recipe(&self, station: &Station, card: &Assignment) -> String {
        let child = (&card.owned_paths, card.seed.as_ref().map(|seed| seed.get()), &card.brief);
        let terms = (station.guards_risk, self.flow.tags_assets && matches!(station.work, Work::Format(_)));
        sha256_hex(
            serde_json::json!([
                self.flow.version,
                station.work,
                station.inputs,
                station.outputs,
                child,
                terms,
                station.yields
            ])
            .to_string(),
        )
    }

    fn digests(&self, files: &[Artifact], card: &Assignment, flush: Flush) -> Result<Vec<Option<String>>, Setback> {
        let digest = |path: PathBuf| self.space.digest(&path, flush).map_err(blocked("read", &path));
        files.iter().map(|file| locate(file, card)).map(digest).collect()
    }

    /// Whether an earlier visit's result can stand in for this one's.
    pub(super) fn can_reuse(&self, old: &Checkpoint, new: &Checkpoint, station: &Station, card: &Assignment) -> bool {
        let outputs_match = || self.digests(&station.outputs, card, Flush::No).is_ok_and(|now| now == old.outputs);
        let stamp_says_all = match &station.work {
            // Its copies may have been made over since.
            Work::Variants(_) => false,
            // It may read files that nobody has declared.
            work if work.roams() => station.fan_in.is_none() && !work.judges(),
            work => !work.judges() || !new.inputs.is_empty() || new.survivors.is_some(),
        };
        stamp_says_all
            && old.stamp() == new.stamp()
            && (self.trusts_outputs(station) || (old.touched.is_empty() && outputs_match()))
    }

    /// Why a card that has passed the station may not stay past it. What the run itself changed afterwards is not
    /// held against it, or a crash would repeat finished work.
    pub fn objection(
        &self,
        checkpoint: &Checkpoint,
        station: &Station,
        card: &Card,
        scrutiny: &Scrutiny,
    ) -> Option<String> {
        if checkpoint.recipe != self.recipe(station, &card.assignment) {
            return Some("its definition or one of its scripts has changed".to_owned());
        }
        // Only by a command or an agent can a child have changed what it was given.
        let mut visited = card.records.keys().filter_map(|id| self.flow.station(id));
        let bystander = Some(card.position).filter(|it| *it != ROOT && visited.all(|it| !it.work.roams()));
        let inputs = station.inputs.iter().zip(&checkpoint.inputs).map(|file| (file, bystander));
        let outputs = station.outputs.iter().zip(&checkpoint.outputs).filter(|_| !self.trusts_outputs(station));
        inputs.chain(outputs.map(|file| (file, Some(card.position)))).find_map(|((file, then), maker)| {
            let path = locate(file, &card.assignment);
            let excused = file.volatile
                || scrutiny.changers(&path).any(|changer| changer.is_none() || *changer != maker)
                || !scrutiny.matters(file)
                || self.space.digest(&path, Flush::No).is_ok_and(|now| now == *then);
            (!excused).then(|| format!("`{}` has changed", path.display()))
        })
    }

    /// An effect's outputs were synced, so only a person can have changed them, or in place another run.
    fn trusts_outputs(&self, station: &Station) -> bool {
        station.effectful && self.site.mode != WorkspaceMode::InPlace
    }
}
