//! What a run has had to do with its forge. It outlasts the run's passes and its files.

use std::collections::BTreeMap;

use conduit_flow::CommitState;
use serde::{Deserialize, Serialize};

use crate::Millis;
use crate::database::{Result, Tx};
use crate::ids::RunId;

/// A commit, and the pull request that it is the head of, if any.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Head {
    pub repo: String,
    pub sha: String,
    pub branch: Option<String>,
    pub number: Option<u64>,
    pub base: Option<String>,
    /// The name of the other repository that it comes from.
    pub fork: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Dealings {
    /// The pass that `event`, `statuses` and `delivered` belong to.
    pub pass: u32,
    pub event: Option<Head>,
    /// The last that each context was set to, on the event's commit.
    pub statuses: BTreeMap<String, CommitState>,
    /// The parts of the comment, each with the place that it came from.
    pub delivered: Vec<(String, String)>,
    /// What the comment says of the pass.
    pub progress: String,
    /// What the run last checked out or published, which is all that it may merge.
    pub verified: Option<Head>,
    pub branches: BTreeMap<String, Pushes>,
    /// It has asked for a pull request, and has yet to label it.
    pub is_opening: bool,
    /// The visit that waits to merge, and since when.
    pub waiting: Option<(String, Millis)>,
}

/// Tells the run's own commits on a branch from other people's.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Pushes {
    pub ours: Vec<String>,
    /// The last tip that somebody else put there.
    pub theirs: Option<String>,
}

pub(crate) fn fact_name(run: &RunId) -> String {
    format!("forge/{run}")
}

impl Tx<'_> {
    pub fn dealings(&self, run: &RunId) -> Result<Dealings> {
        Ok(self.fact(&fact_name(run))?.unwrap_or_default())
    }

    pub fn dealings_change<T>(&self, run: &RunId, change: impl FnOnce(&mut Dealings) -> T) -> Result<T> {
        let before = self.dealings(run)?;
        let mut after = before.clone();
        let result = change(&mut after);
        if after != before {
            self.fact_put(&fact_name(run), &after)?;
        }
        Ok(result)
    }
}
