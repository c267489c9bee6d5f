//! Edges that a flow declares, with their predicates and budgets.

use std::collections::BTreeMap;

use serde::Serialize;
use serde_json::Value;

use crate::names::StationId;
use crate::predicate::Predicate;

pub const START: &str = "__start__";
pub const END: &str = "__end__";

/// The stations as written are its nodes. Each may have been lowered to several stages.
#[derive(Debug)]
pub struct Routing {
    pub nodes: BTreeMap<StationId, Node>,
    pub visits_max: Option<u32>,
    /// What predicates know as `config`.
    pub config: Value,
}

#[derive(Debug, Default)]
pub struct Node {
    /// In the order declared. The first that applies is taken.
    pub routes: Vec<Route>,
    /// A failure that no `on_error` edge takes goes along the others.
    pub continues_on_error: bool,
    pub join_when: JoinWhen,
}

#[derive(Debug)]
pub struct Route {
    pub on_error: bool,
    pub when: Option<Predicate>,
    pub to: Destination,
    pub traversals_max: Option<u32>,
    /// It repeats work.
    pub leads_back: bool,
    /// The state that the ticket is to have from here on.
    pub ticket_state: Option<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Destination {
    Node(StationId),
    End,
    /// A card for each of `branches`, which share the workspace.
    Region {
        branches: Vec<StationId>,
        join: StationId,
    },
}

#[derive(Clone, Copy, Debug, Default, PartialEq, strum::Display)]
#[strum(serialize_all = "snake_case")]
pub enum JoinWhen {
    #[default]
    AllSuccess,
    OneSuccess,
    AllDone,
}

/// How a station's work becomes state.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Yield {
    /// The keys that it may write.
    pub writes: Vec<String>,
    /// For a command.
    pub result: Option<CommandResult>,
    /// How often an agent may end its turn, the last time included, before it says that it is done.
    #[serde(skip)]
    pub turns_max: u32,
}

#[derive(Clone, Debug, Serialize)]
pub struct CommandResult {
    pub from: ResultSource,
    /// The key for the end of what it printed, and how many characters of that.
    pub output: Option<(String, usize)>,
}

#[derive(Clone, Debug, Serialize)]
pub enum ResultSource {
    ExitCode(String),
    Text(String),
    Json,
}

impl Yield {
    /// Whether a model has to end with a result block.
    pub fn wants_block(&self) -> bool {
        !self.writes.is_empty() || self.turns_max > 1
    }
}

impl Destination {
    /// The nodes that a card can start at next.
    pub fn entries(&self) -> &[StationId] {
        match self {
            Destination::Node(id) => std::slice::from_ref(id),
            Destination::End => &[],
            Destination::Region { branches, .. } => branches,
        }
    }
}

impl std::fmt::Display for Destination {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let names: Vec<&str> = self.entries().iter().map(StationId::as_str).collect();
        f.write_str(&if names.is_empty() { END.to_owned() } else { names.join(" + ") })
    }
}
