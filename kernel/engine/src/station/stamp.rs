//! Checkpoints: what a result was made from, and whether it still stands.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use conduit_flow::{Artifact, Station, WorkspaceMode, sha256_hex};
use conduit_store::{Assignment, Card, Checkpoint};

use super::{Workshop, blocked, locate};
use crate::board::Position;
use crate::visit::Setback;
use crate::workspace::Flush;

/// Which children own which paths.
pub(crate) struct Owners(BTreeMap<PathBuf, Vec<Position>>);

impl Owners {
    pub fn of(cards: &[Card]) -> Self {
        let mut owners = BTreeMap::<PathBuf, Vec<Position>>::new();
        for card in cards {
            for path in &card.assignment.owned_paths {
                owners.entry(path.as_path().to_owned()).or_default().push(card.position);
            }
        }
        Self(owners)
    }

    /// Those that may change something at or beneath `path`.
    fn touching<'a>(&'a self, path: &'a Path) -> impl Iterator<Item = &'a Position> {
        let beneath = self.0.range(path.to_owned()..).take_while(move |(owned, _)| owned.starts_with(path));
        path.ancestors().skip(1).filter_map(|dir| self.0.get(dir)).chain(beneath.map(|(_, cards)| cards)).flatten()
    }
}

impl Workshop {
    /// A checkpoint that has yet to be given its outputs.
    pub(super) fn stamp(&self, station: &Station, card: &Assignment) -> Result<Checkpoint, Setback> {
        let inputs = self.digests(&station.inputs, card, Flush::No)?;
        Ok(Checkpoint { recipe: self.recipe(station, card), inputs, outputs: Vec::new() })
    }

    fn recipe(&self, station: &Station, card: &Assignment) -> String {
        let child = (&card.owned_paths, card.seed.as_ref().map(|seed| seed.get()));
        sha256_hex(
            serde_json::json!([self.flow.version, station.work, station.inputs, station.outputs, child]).to_string(),
        )
    }

    pub(super) fn digests(
        &self,
        files: &[Artifact],
        card: &Assignment,
        flush: Flush,
    ) -> Result<Vec<Option<String>>, Setback> {
        let digest = |path: PathBuf| self.space.digest(&path, flush).map_err(blocked("read", &path));
        files.iter().map(|file| locate(file, card)).map(digest).collect()
    }

    /// Whether an earlier visit's result can stand in for this one's. A join's depends on its children, of which the
    /// stamp knows nothing.
    pub(super) fn can_reuse(&self, old: &Checkpoint, new: &Checkpoint, station: &Station, card: &Assignment) -> bool {
        let outputs_match = || self.digests(&station.outputs, card, Flush::No).is_ok_and(|now| now == old.outputs);
        (&old.recipe, &old.inputs) == (&new.recipe, &new.inputs)
            && station.fan_in.is_none()
            && (self.trusts_outputs(station) || outputs_match())
    }

    /// Whether a card that has passed the station may stay past it. What the run itself was free to change afterwards
    /// is not compared, or a crash would repeat finished work.
    pub fn still_holds(&self, checkpoint: &Checkpoint, station: &Station, card: &Card, owners: &Owners) -> bool {
        let unchanged = |files: &[Artifact], digests: &[Option<String>], counts: &dyn Fn(&Position) -> bool| {
            files.iter().zip(digests).all(|(file, then)| {
                let path = locate(file, &card.assignment);
                file.volatile
                    || owners.touching(&path).any(counts)
                    || self.space.digest(&path, Flush::No).is_ok_and(|now| now == *then)
            })
        };
        checkpoint.recipe == self.recipe(station, &card.assignment)
            && unchanged(&station.inputs, &checkpoint.inputs, &|_| true)
            && (self.trusts_outputs(station)
                || unchanged(&station.outputs, &checkpoint.outputs, &|owner| *owner != card.position))
    }

    /// An effect's outputs were synced, so only a person can have changed them, or in place another run.
    fn trusts_outputs(&self, station: &Station) -> bool {
        station.effectful && self.site.mode != WorkspaceMode::InPlace
    }
}
