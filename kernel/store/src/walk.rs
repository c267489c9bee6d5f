//! How far a card has got through a flow with state or declared edges.

use std::collections::{BTreeMap, BTreeSet};

use conduit_flow::{StationId, Ticket, Values};
use serde::{Deserialize, Serialize};

use crate::ids::CardId;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Walk {
    pub state: Values,
    /// On a branch, the keys that it has written.
    pub written: BTreeSet<String>,
    /// What the present node has replaced, in case a later stage of it fails.
    pub replaced: Values,
    pub nodes: BTreeMap<StationId, NodeHistory>,
    /// Of the edges that have a budget, by their names.
    pub traversals: BTreeMap<String, u32>,
    /// The edges that would have been taken but for their budgets.
    pub spent_edges: BTreeSet<String>,
    /// The node that the first of those leaves.
    pub spent_at: Option<StationId>,
    /// The visits before a person's last retry.
    pub forgiven_visits: u32,
    /// As last seen, or as the kernel has just asked for it to be.
    pub ticket: Option<Ticket>,
    /// The ticket's state when an edge was last chosen, before that edge moved it.
    pub routed_on: Option<String>,
    /// Which try at the ticket this pass is, from 1.
    pub attempt: u32,
    /// The cards that it waits for, or that failed it at its join.
    pub branches: Vec<CardId>,
    /// The flow gave up, as opposed to breaking.
    pub is_escalated: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct NodeHistory {
    pub visits: u32,
    /// Of the last visit that has ended.
    pub status: Option<NodeStatus>,
    pub error: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum NodeStatus {
    Success,
    Failed,
}

impl Walk {
    pub fn visits(&self) -> u32 {
        self.nodes.values().map(|node| node.visits).sum::<u32>().saturating_sub(self.forgiven_visits)
    }
}

/// A routing decision, for the journal.
#[derive(Debug, Serialize, Deserialize)]
pub struct EdgeTaken {
    pub from: StationId,
    pub to: String,
    /// `None` for a default edge.
    pub when: Option<String>,
    pub on_error: bool,
    /// Of an edge with a budget, this time included.
    pub traversals: Option<u32>,
    /// Earlier edges that applied, and whose budgets were spent.
    pub skipped: Vec<String>,
}
