//! The tracker that a flow takes its tickets from.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::harness::{Key, Objection};
use crate::ticket::{Ticket, fold, is_among};

/// The assignee that lets every ticket through.
pub const ANY_ASSIGNEE: &str = "any";
/// Among a person's names, says that the tracker's credentials are theirs.
pub const ME: &str = "me";

/// A tracker that the binary has an adapter for.
#[derive(Clone, Copy)]
pub struct TrackerKind {
    pub name: &'static str,
    /// Of `provider`.
    pub keys: &'static [Key],
    /// Those of `keys` that hold a secret, each with the variable that it comes from by default.
    pub secrets: &'static [(&'static str, &'static str)],
    /// Likewise, but these may also be written out.
    pub variables: &'static [(&'static str, &'static str)],
    /// Given the keys that are present, each in its shape. One that comes from the environment reads `$NAME`.
    pub vet: fn(&Map<String, Value>) -> Result<(), Objection>,
    /// For a flow that lists none. If either of the first two is empty, the flow has to.
    pub active_states: &'static [&'static str],
    pub terminal_states: &'static [&'static str],
    pub blocker_guard_states: &'static [&'static str],
    /// A move then adds and removes labels.
    pub states_are_labels: bool,
    /// How it signs its webhooks.
    pub webhook_scheme: &'static str,
}

/// What a [`TrackerKind`] made of a flow's keys. It is stored with the flow.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct VettedTracker {
    pub(crate) access: TrackerAccess,
    pub(crate) active_states: Vec<String>,
    pub(crate) blocker_guard_states: Vec<String>,
    pub(crate) states_are_labels: bool,
    pub(crate) webhook_scheme: String,
}

/// All that an adapter needs to reach it. It names its secrets and holds none, so it can be stored.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TrackerAccess {
    pub kind: String,
    /// Only the adapter interprets this.
    pub provider: Map<String, Value>,
    /// The variables that hold its secrets, and any other setting that comes from the environment.
    pub secrets: Vec<String>,
    /// Every state that the flow names. Where a tracker has no states of its own, these labels are states.
    pub states: Vec<String>,
    pub terminal_states: Vec<String>,
}

impl TrackerAccess {
    /// The variable that the provider's `key` comes from, unless it is written out.
    pub fn variable(&self, key: &str) -> Option<&str> {
        let name = self.provider.get(key)?.as_str()?.strip_prefix('$')?;
        self.secrets.iter().any(|secret| secret == name).then_some(name)
    }
}

#[derive(Debug)]
pub struct Tracker {
    pub access: TrackerAccess,
    pub active_states: Vec<String>,
    /// In these, a ticket waits for those that block it.
    pub blocker_guard_states: Vec<String>,
    pub gates: Gates,
    /// Whether the kernel moves tickets as edges say, or only checks that an agent has.
    pub kernel_writes: bool,
    pub interval: Duration,
    /// Failed passes for one ticket.
    pub attempts_max: u32,
    pub backoff_max: Duration,
    /// Where a ticket goes when it is given up.
    pub failure_state: Option<String>,
    /// Tickets worked on at once.
    pub agents_max: u32,
    /// By folded state.
    pub agents_max_by_state: BTreeMap<String, u32>,
    pub wake: Option<Wake>,
}

/// A webhook that says only that it is time to poll.
#[derive(Debug)]
pub struct Wake {
    pub route: String,
    pub scheme: String,
}

/// Which tickets are a flow's, as far as one place says: the flow, the manifest or the command line.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Gates {
    pub assignee: Option<String>,
    /// A ticket needs all of them.
    pub labels: Option<Vec<String>>,
}

impl Gates {
    /// Each of these that is stated replaces that of `weaker`.
    pub fn over(&self, weaker: &Gates) -> Gates {
        Gates {
            assignee: self.assignee.clone().or_else(|| weaker.assignee.clone()),
            labels: self.labels.clone().or_else(|| weaker.labels.clone()),
        }
    }

    pub fn labels(&self) -> &[String] {
        self.labels.as_deref().unwrap_or_default()
    }

    /// Why `ticket` is not let through.
    pub fn objection(&self, ticket: &Ticket) -> Option<String> {
        if let Some(label) = self.labels().iter().find(|label| !is_among(label, &ticket.labels)) {
            return Some(format!("it lacks the label `{label}`"));
        }
        let assignee = self.assignee.as_ref().filter(|name| fold(name) != ANY_ASSIGNEE)?;
        (!is_among(assignee, &ticket.assignees)).then(|| format!("it is not assigned to `{assignee}`"))
    }
}

impl Tracker {
    pub fn is_active(&self, state: &str) -> bool {
        is_among(state, &self.active_states) && !self.is_terminal(state)
    }

    pub fn is_terminal(&self, state: &str) -> bool {
        is_among(state, &self.access.terminal_states)
    }
}
