//! Stations at which a model acts. Whatever runs its tools, it is briefed, bounded and checked in the same way.

mod bash;
mod briefing;
mod command_line;
mod files;
mod following;
mod harness;
mod invocation;
mod memo;
mod prompted;
mod summary;
mod tool_loop;
mod tools;
pub(super) mod transcript;

use std::path::PathBuf;

use conduit_flow::{Agent, Runner, Station, sha256_hex};
use conduit_store::{Checkpoint, Millis};

use super::bounds::{Bounds, Writes};
use super::{Workshop, blocked, locate, mask};
use crate::slots::Hands;
use crate::visit::{Bill, News, Setback, Verdict, Visit};

/// Of one entry's detail.
const NOTED_BYTES_MAX: usize = 500;

/// An agent's work at one attempt, or at the rest of one that was cut short.
struct Shift<'a> {
    shop: &'a Workshop,
    station: &'a Station,
    agent: &'a Agent,
    visit: &'a Visit,
    bounds: Bounds,
    checkpoint: &'a mut Checkpoint,
    hands: &'a mut Hands,
    /// Where what has been paid for is kept. It is the same for every attempt, and goes once the result is stored.
    kept_at: PathBuf,
    /// By the file system's clock. Whatever has changed since is this shift's doing.
    began_at: Millis,
}

impl Workshop {
    pub(super) fn employ(
        &self,
        station: &Station,
        agent: &Agent,
        visit: &Visit,
        checkpoint: &mut Checkpoint,
        hands: &mut Hands,
    ) -> Result<Verdict, Setback> {
        let writes = if agent.read_only { Writes::Nothing } else { Writes::AsItsCard };
        let bounds = self.bounds(station, visit, writes, agent.tool_loop().is_some(), &agent.env)?;
        if agent.runs_programs() {
            self.secure(&bounds)?;
        }
        // By the inputs only where neither the agent nor a sibling can have changed them by the time that it is resumed.
        let is_alone = agent.read_only && visit.assignment.origin.is_none();
        let given = if is_alone { checkpoint.stamp() } else { checkpoint.recipe.clone() };
        let name = sha256_hex(format!("{}/{given}/{}", visit.idempotency_key, visit.lineage));
        let kept_at = self.site.dir.replies().join(name).with_extension(transcript::EXTENSION);
        let began_at = if agent.read_only { 0 } else { self.make_ready(station, visit)? };
        let mut shift = Shift { shop: self, station, agent, visit, bounds, checkpoint, hands, kept_at, began_at };
        let outcome = match &agent.runner {
            Runner::Loop(tool_loop) => shift.converse(tool_loop),
            Runner::Harness(profile) => shift.delegate(profile),
        };
        // It may never get as far as the Summary Hook.
        if outcome.is_err()
            && let Err(Setback::Miss { problem, .. }) = shift.check_touched(began_at)
        {
            shift.note("removed", &problem);
        }
        outcome
    }

    /// Makes the directories that the outputs go in, and returns the moment from which changes are the agent's.
    fn make_ready(&self, station: &Station, visit: &Visit) -> Result<Millis, Setback> {
        for path in station.outputs.iter().map(|output| locate(output, &visit.assignment)) {
            self.space.make_room(&path).map_err(blocked("make way for", &path))?;
        }
        self.space.next_tick().map_err(blocked("write in", &self.site.workspace))
    }
}

impl Shift<'_> {
    fn mask(&self, text: &str) -> String {
        mask(&self.shop.environment, &self.agent.env, text)
    }

    /// Masked, and short enough for the journal or a card's reason.
    fn brief(&self, detail: &str) -> String {
        let mut detail = self.mask(detail);
        if detail.len() > NOTED_BYTES_MAX {
            detail.replace_range(detail.floor_char_boundary(NOTED_BYTES_MAX).., "…");
        }
        detail
    }

    /// For the journal.
    fn note(&self, kind: &'static str, detail: &str) {
        self.hands.tell(self.visit, News::Note(kind, self.brief(detail)));
    }

    /// For `conduit logs`, where several agents may take turns. Nothing depends on it.
    fn log(&self, heading: &str, text: &str) {
        let (Visit { card, station, .. }, text) = (self.visit, super::model::logged(&self.mask(text)));
        let gap = if text.is_empty() { "" } else { "\n" };
        let _ = self.shop.site.logs.append(&format!("--- {station} ({card}): {}\n{text}{gap}", self.mask(heading)));
    }

    /// Has `touched` put on the disk with the result, and what was kept removed after that.
    fn settle(&mut self, touched: Vec<PathBuf>) {
        let outputs = self.station.outputs.iter().map(|output| locate(output, &self.visit.assignment));
        let outputs = outputs.chain(touched).collect();
        self.hands.bill = Some(Bill { call: None, receipt: Some(self.kept_at.clone()), outputs });
    }

    fn is_last_attempt(&self) -> bool {
        let attempts_max = if self.station.effectful { 1 } else { self.station.attempts_max };
        self.visit.attempt + 1 >= attempts_max.max(self.station.yields.turns_max)
    }
}
