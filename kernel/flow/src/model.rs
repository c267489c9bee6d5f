//! The one validated form of a flow.

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::Serialize;

use crate::binding::Binding;
use crate::conversation::{Ask, Delivery, HoldTimeout};
use crate::names::{FlowName, RelPath, StationId};
use crate::source::Source;
use crate::template::Template;

pub const CHILDREN_MAX: u32 = 10_000;

#[derive(Debug)]
pub struct Flow {
    pub name: FlowName,
    pub version: u32,
    pub project_root: PathBuf,
    pub workspace: WorkspaceMode,
    /// In an order in which every station follows those that lead to it; the first is the entry.
    pub stations: Vec<Station>,
    pub budgets: Budgets,
    /// Worker slots of one run.
    pub concurrency: u32,
    pub on_dep_scrap: OnDepScrap,
    /// As set, or 1 where runs would share a directory.
    pub max_concurrent_runs: Option<u32>,
    /// Variables that each name a directory which outlives runs.
    pub caches: Vec<String>,
    pub prerequisites: Vec<String>,
    pub security: Security,
    pub ingress: Vec<Binding>,
    pub egress: Vec<Egress>,
    pub source: Source,
    pub(crate) positions: HashMap<StationId, usize>,
}

impl Flow {
    pub fn entry(&self) -> &Station {
        &self.stations[0]
    }

    pub fn station(&self, id: &StationId) -> Option<&Station> {
        self.positions.get(id).map(|position| &self.stations[*position])
    }

    /// The stations that a card passes from `start` on, if nothing sends it back.
    pub fn chain<'a>(&'a self, start: &StationId) -> impl Iterator<Item = &'a Station> + use<'a> {
        std::iter::successors(self.station(start), |station| self.station(station.onward().station()?))
    }

    /// The station whose children `join` waits for.
    pub fn fan_out_before(&self, join: &StationId) -> Option<&Station> {
        self.stations.iter().find(|station| station.fan_out.is_some() && station.onward().station() == Some(join))
    }

    pub fn dir(&self) -> &Path {
        self.source.path.parent().unwrap_or(Path::new("/"))
    }

    /// Where the run's input is written.
    pub fn input_path(&self) -> Option<&RelPath> {
        self.entry().inputs.first().filter(|_| self.entry().lists_inputs).map(|input| &input.path)
    }

    /// That of the entry which asks, or else the first that is set.
    pub fn hold_timeout(&self) -> Option<HoldTimeout> {
        let asking = self.egress.iter().filter(|egress| egress.uses.contains(&Purpose::Hitl));
        asking.chain(&self.egress).find_map(|egress| egress.timeout)
    }

    pub fn asks(&self) -> bool {
        self.stations.iter().any(|station| matches!(station.work, Work::Ask(_)))
    }

    pub fn egress_for(&self, purpose: Purpose) -> impl Iterator<Item = &Address> {
        self.egress.iter().filter(move |egress| egress.uses.contains(&purpose)).map(|egress| &egress.address)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WorkspaceMode {
    /// A directory of the run's own, with the project's entries linked in.
    Linked,
    /// A private clone of the project's repository.
    Git,
    /// The project root itself.
    InPlace,
}

#[derive(Clone, Copy, Debug)]
pub struct Budgets {
    pub wall_clock: Duration,
    pub attempts_max: u32,
    pub no_progress: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OnDepScrap {
    Hold,
    Scrap,
}

#[derive(Debug)]
pub struct Security {
    pub writable: Vec<HostPath>,
    pub unconfined: bool,
}

/// A path outside the workspace, as written: absolute, under `~`, or relative to the project root.
#[derive(Clone, Debug, Serialize)]
pub struct HostPath(pub PathBuf);

impl HostPath {
    pub fn resolve(&self, project_root: &Path, user_home: Option<&Path>) -> PathBuf {
        match (self.0.strip_prefix("~"), user_home) {
            (Ok(rest), Some(home)) => home.join(rest),
            _ => project_root.join(&self.0),
        }
    }
}

#[derive(Debug)]
pub struct Station {
    pub id: StationId,
    pub role: Option<String>,
    pub work: Work,
    pub wip: u32,
    pub effectful: bool,
    pub inputs: Vec<Artifact>,
    /// Otherwise `inputs` holds only what its check shows.
    pub(crate) lists_inputs: bool,
    pub outputs: Vec<Artifact>,
    /// Tried in order. A result that no edge takes holds the card.
    pub edges: Vec<Edge>,
    pub fan_out: Option<FanOut>,
    pub fan_in: Option<FanIn>,
    /// What to hand over once the station has passed.
    pub deliver: Delivery,
}

impl Station {
    /// Where a card goes after `result`, given how often it has been sent back from here.
    pub fn route(&self, result: VisitResult, traversals: u32) -> Option<&Edge> {
        self.edges.iter().find(|edge| edge.on == result && edge.traversals_max.is_none_or(|max| traversals < max))
    }

    /// Where a rejected card goes back to.
    pub fn rework_target(&self) -> Option<&StationId> {
        self.edges.iter().find(|edge| edge.traversals_max.is_some())?.to.station()
    }

    pub fn onward(&self) -> &Target {
        self.route(VisitResult::Passed, 0).map_or(&Target::Done, |edge| &edge.to)
    }
}

#[derive(Clone, Debug, Serialize)]
pub struct Artifact {
    pub path: RelPath,
    /// Beneath the card's directory instead of the workspace.
    pub in_card_dir: bool,
    /// It may change after this visit, because this station, a later one or a sibling card writes there.
    #[serde(skip)]
    pub volatile: bool,
}

#[derive(Debug, Serialize)]
pub enum Work {
    Command(Command),
    /// A command whose standard output is a verdict.
    Critic(Command),
    Template(Template),
    Ask(Ask),
}

impl Work {
    pub fn command(&self) -> Option<&Command> {
        match self {
            Work::Command(command) | Work::Critic(command) => Some(command),
            Work::Template(_) | Work::Ask(_) => None,
        }
    }

    /// Whether it can leave findings on a card.
    pub fn judges(&self) -> bool {
        matches!(self, Work::Critic(_) | Work::Ask(_))
    }
}

/// Serialises to what decides its result, for the binding stamp.
#[derive(Debug, Serialize)]
pub struct Command {
    pub program: String,
    pub args: Vec<String>,
    pub cwd: Option<Cwd>,
    pub env: BTreeMap<String, EnvValue>,
    pub scripts: BTreeMap<RelPath, String>,
    #[serde(skip)]
    pub timeout: Duration,
    #[serde(skip)]
    pub network: bool,
}

#[derive(Debug, Serialize)]
pub enum Cwd {
    Inside(RelPath),
    Outside(HostPath),
}

#[derive(Debug, PartialEq, Eq, Serialize)]
pub enum EnvValue {
    Literal(String),
    /// The value of this variable of the service.
    From(String),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display)]
#[strum(serialize_all = "snake_case")]
pub enum VisitResult {
    Passed,
    Rejected,
    /// Failed for good: out of attempts, or an effect that reported failure.
    Failed,
}

#[derive(Clone, Debug)]
pub struct Edge {
    pub on: VisitResult,
    pub to: Target,
    /// Set on an edge that leads back.
    pub traversals_max: Option<u32>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Target {
    Station(StationId),
    Done,
    Scrap,
    Hold,
}

impl Target {
    pub fn station(&self) -> Option<&StationId> {
        if let Target::Station(id) = self { Some(id) } else { None }
    }

    pub fn as_str(&self) -> &str {
        match self {
            Target::Station(id) => id.as_str(),
            Target::Done => "done",
            Target::Scrap => "scrap",
            Target::Hold => "hold",
        }
    }
}

#[derive(Debug)]
pub struct FanOut {
    /// The file that lists the children.
    pub proposal: Artifact,
    pub child_entry: StationId,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FanIn {
    All,
    Quorum(u32),
    BestEffort,
}

#[derive(Debug)]
pub struct Egress {
    pub address: Address,
    pub uses: Vec<Purpose>,
    pub timeout: Option<HoldTimeout>,
}

/// Where messages go. Only the adapter for that kind of channel interprets it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, serde::Deserialize)]
pub struct Address {
    pub kind: String,
    /// Empty for the conversation that started the run.
    pub target: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display, strum::EnumString)]
#[strum(serialize_all = "snake_case")]
pub enum Purpose {
    Status,
    Hitl,
    Alerts,
    Delivery,
}
