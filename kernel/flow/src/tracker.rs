//! The tracker that a flow takes its tickets from.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::ticket::is_among;

/// All that an adapter needs to reach it. It names its secrets and holds none, so it can be stored.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TrackerAccess {
    pub kind: String,
    /// Only the adapter interprets this.
    pub provider: Map<String, Value>,
    /// The variables that hold its secrets.
    pub secrets: Vec<String>,
    /// Every state that the flow names. Where a tracker has no states of its own, these labels are states.
    pub states: Vec<String>,
    pub terminal_states: Vec<String>,
}

#[derive(Debug)]
pub struct Tracker {
    pub access: TrackerAccess,
    pub active_states: Vec<String>,
    /// Whether the kernel moves tickets as edges say, or only checks that an agent has.
    pub kernel_writes: bool,
    /// Failed passes for one ticket.
    pub attempts_max: u32,
}

impl Tracker {
    pub fn is_active(&self, state: &str) -> bool {
        is_among(state, &self.active_states) && !self.is_terminal(state)
    }

    pub fn is_terminal(&self, state: &str) -> bool {
        is_among(state, &self.access.terminal_states)
    }
}
