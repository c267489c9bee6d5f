//! The one validated form of a flow.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::Serialize;

use crate::binding::Binding;
use crate::conversation::{Delivery, HoldTimeout};
use crate::egress::{Address, Egress, Endpoint, Purpose};
use crate::harness::Profile;
use crate::money::{Limit, Usd};
use crate::names::{FlowName, RelPath, StationId};
use crate::provision::Provision;
use crate::routing::{Routing, Yield};
use crate::source::Source;
use crate::state::StateTable;
use crate::tracker::Tracker;
use crate::work::{Cwd, ImageInput, ModelCall, Work};

pub const CHILDREN_MAX: u32 = 10_000;
/// In a child's directory.
pub const SEED_FILE: &str = "seed.json";

#[derive(Debug)]
pub struct Flow {
    pub name: FlowName,
    pub version: u32,
    pub project_root: PathBuf,
    pub workspace: WorkspaceMode,
    pub provision: Provision,
    /// In an order in which every station follows those that lead to it; the first is the entry.
    pub stations: Vec<Station>,
    pub state: StateTable,
    /// `None` unless it declares `edges`.
    pub routing: Option<Routing>,
    /// What is allowed, and probably not meant.
    pub warnings: Vec<String>,
    pub budgets: Budgets,
    pub cost_budget: CostBudget,
    /// Worker slots of one run.
    pub concurrency: u32,
    pub on_dep_scrap: OnDepScrap,
    pub tags_assets: bool,
    /// As set, or 1 where runs would share a directory.
    pub max_concurrent_runs: Option<u32>,
    /// Variables that each name a directory which outlives runs.
    pub caches: Vec<String>,
    pub prerequisites: Vec<String>,
    pub security: Security,
    pub ingress: Vec<Binding>,
    pub egress: Vec<Egress>,
    pub source: Source,
    pub(crate) start: StationId,
    pub(crate) input: Option<RelPath>,
    /// The positions of the stations that fan out.
    pub(crate) fan_outs: Vec<usize>,
    pub(crate) positions: HashMap<StationId, usize>,
}

impl Flow {
    /// The variables that hold the secrets of its egress channels.
    pub fn channel_secret_variables(&self) -> Vec<&str> {
        let endpoints = self.egress.iter().filter_map(|egress| egress.address.endpoint.as_ref());
        endpoints.flat_map(Endpoint::secret_variables).collect()
    }

    /// The variables that hold the secrets which Conduit itself uses for it.
    pub fn own_secrets(&self) -> impl Iterator<Item = &str> {
        let keys = self.source.models.providers.values().flat_map(|provider| &provider.key_variables);
        let signing = self.ingress.iter().flat_map(|binding| binding.secret_variables());
        let of_forge = self.forge().map(|forge| forge.access.secret.as_str());
        signing.chain(of_forge).chain(self.channel_secret_variables()).chain(keys.map(String::as_str))
    }

    pub fn entry(&self) -> &Station {
        &self.stations[0]
    }

    /// Where the entry card begins, which may be [`crate::START`].
    pub fn start(&self) -> &StationId {
        &self.start
    }

    pub fn tracker(&self) -> Option<&Tracker> {
        self.ingress.iter().find_map(Binding::tracker)
    }

    pub fn forge(&self) -> Option<&crate::forge::ForgeSettings> {
        self.source.forge.as_ref()
    }

    /// A manifest's forge is every flow's, whether or not it has a use for one.
    pub fn uses_forge(&self) -> bool {
        self.stations.iter().any(|station| station.work.uses_forge())
            || self.egress.iter().any(|egress| egress.address.is_pull_request())
    }

    /// Its workspace is then the repository's, and has none of the project's files.
    pub fn checks_out(&self) -> bool {
        self.stations.iter().any(|station| station.work.checks_out())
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
        self.latest_fan_out(join).filter(|station| station.onward().station() == Some(join))
    }

    /// The last station that fans out on the way to `id`.
    pub fn latest_fan_out(&self, id: &StationId) -> Option<&Station> {
        let position = self.positions.get(id)?;
        self.fan_outs.iter().rev().find(|earlier| *earlier < position).map(|earlier| &self.stations[*earlier])
    }

    pub fn dir(&self) -> &Path {
        self.source.path.parent().unwrap_or(Path::new("/"))
    }

    /// Where the run's input is written.
    pub fn input_path(&self) -> Option<&RelPath> {
        self.input.as_ref()
    }

    /// That of the entry which asks, or else the first that is set.
    pub fn hold_timeout(&self) -> Option<HoldTimeout> {
        let asking = self.egress.iter().filter(|egress| egress.uses.contains(&Purpose::Hitl));
        asking.chain(&self.egress).find_map(|egress| egress.timeout)
    }

    pub fn model_calls(&self) -> impl Iterator<Item = &ModelCall> {
        self.stations.iter().filter_map(|station| station.work.model())
    }

    /// The directories outside the workspace that commands start in, and so may write.
    pub fn outside_cwds(&self) -> impl Iterator<Item = &HostPath> {
        self.stations.iter().filter_map(|station| match &station.work.command()?.cwd {
            Some(Cwd::Outside(path)) => Some(path),
            _ => None,
        })
    }

    pub fn profiles(&self) -> impl Iterator<Item = &Profile> {
        self.stations.iter().filter_map(|station| station.work.profile())
    }

    pub fn has_law(&self) -> bool {
        self.stations.iter().any(|station| station.work.is_under_law())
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
    /// An empty directory, which the flow's hooks fill.
    Provisioned,
}

#[derive(Clone, Copy, Debug)]
pub struct Budgets {
    pub wall_clock: Duration,
    pub attempts_max: u32,
    pub no_progress: Duration,
    pub run: Limit,
    /// Of all the children of one card.
    pub wave: Limit,
    pub wave_dispatches: Option<u32>,
    pub card: Limit,
    /// Of all this flow's runs.
    pub daily: Option<Usd>,
    /// What a token counts for if it was read from a cache, or written to one.
    pub cache_read_weight: Option<f64>,
    pub cache_write_weight: Option<f64>,
}

/// Unlike the other budgets, these fail a station, so that its edges or another pass can deal with that. None is set if
/// they are switched off.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct CostBudget {
    /// For one visit to a station, over all its turns and attempts.
    pub visit: Option<Usd>,
    pub pass: Option<Usd>,
    /// For all the flow's runs since the listener started. Past it, no ticket is dispatched.
    pub process: Option<Usd>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OnDepScrap {
    Hold,
    Scrap,
}

#[derive(Debug)]
pub struct Security {
    pub writable: Vec<HostPath>,
    /// More that can be read under the Law.
    pub readable: Vec<HostPath>,
    pub unconfined: bool,
    /// A child's commands may write only its owned paths, instead of the whole workspace.
    pub enforces_owned_paths: bool,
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

#[derive(Clone, Debug)]
pub struct Station {
    pub id: StationId,
    pub role: Option<String>,
    pub work: Work,
    pub track: Track,
    pub wip: u32,
    pub attempts_max: u32,
    pub effectful: bool,
    pub inputs: Vec<Artifact>,
    pub outputs: Vec<Artifact>,
    pub yields: Yield,
    /// Tried in order. A result that no edge takes holds the card.
    pub edges: Vec<Edge>,
    /// Where a verdict may send the card back to, instead of along the edge.
    pub returns: Vec<StationId>,
    /// A card that it rejects for the last time goes on as if it had passed.
    pub proceeds_at_cap: bool,
    /// No card passes it with findings.
    pub guards_risk: bool,
    /// What passes it is graded outside.
    pub awaits_market: bool,
    /// The gate that must have passed the card, and not merely let it through, as the lanes of its stages.
    pub approved_by: Vec<StationId>,
    pub skip: Option<Skip>,
    /// The subflows that it is part of and that have a budget.
    pub enclosures: Vec<(StationId, Limit)>,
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

    /// Every file that it names.
    pub(crate) fn artifacts_mut(&mut self) -> Vec<&mut Artifact> {
        let mut files: Vec<&mut Artifact> = self.inputs.iter_mut().chain(&mut self.outputs).collect();
        files.extend(self.deliver.message.iter_mut().chain(&mut self.deliver.files));
        match &mut self.work {
            Work::Ask(ask) => files.extend(ask.candidates.iter_mut().chain(&mut ask.attachments)),
            Work::Commit { paths, .. } => files.extend(paths),
            work => {
                if let Some(call) = work.model_mut() {
                    let named = |image| if let &mut ImageInput::File(ref mut file) = image { Some(file) } else { None };
                    files.extend(call.images.iter_mut().filter_map(named));
                }
            }
        }
        files
    }

    /// Gives it and every station that it names the id that `renamed` has for them.
    pub(crate) fn rename(&mut self, renamed: impl Fn(&StationId) -> StationId) {
        let mut ids: Vec<&mut StationId> = vec![&mut self.id];
        ids.extend(self.returns.iter_mut().chain(&mut self.approved_by));
        ids.extend(self.enclosures.iter_mut().map(|(id, _)| id));
        ids.extend(self.edges.iter_mut().filter_map(|edge| edge.to.station_mut()));
        if let Some(Skip { output_of, to, .. }) = &mut self.skip {
            ids.extend(output_of.iter_mut().chain(to.station_mut()));
        }
        if let Some(FanOut { child_entry, detour_entry, .. }) = &mut self.fan_out {
            ids.extend(detour_entry.iter_mut().chain([child_entry]));
        }
        ids.into_iter().for_each(|id| *id = renamed(id));
    }

    /// Makes whatever led to `from` lead to `to`.
    pub(crate) fn redirect(&mut self, from: &Target, to: &Target) {
        let targets = self.edges.iter_mut().map(|edge| &mut edge.to).chain(self.skip.as_mut().map(|skip| &mut skip.to));
        targets.filter(|target| *target == from).for_each(|target| *target = to.clone());
    }
}

/// Which cards come to a station.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Track {
    Root,
    Children,
    /// Variants that were sent back past their fan-out, to do one of its forerunners again for themselves.
    Detour,
    /// The cards of a parallel region, which share the workspace.
    Branch,
}

#[derive(Clone, Debug)]
pub struct Skip {
    /// The station whose result holds the field; otherwise the card's seed does.
    pub output_of: Option<StationId>,
    pub field: String,
    pub equals: serde_json::Value,
    pub to: Target,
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

impl Artifact {
    pub fn at(path: RelPath) -> Self {
        Self { path, in_card_dir: false, volatile: false }
    }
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
    /// Wherever this node's declared edges lead, once it has passed or failed.
    Routes {
        node: StationId,
        has_failed: bool,
    },
}

impl Target {
    pub fn station(&self) -> Option<&StationId> {
        if let Target::Station(id) = self { Some(id) } else { None }
    }

    fn station_mut(&mut self) -> Option<&mut StationId> {
        if let Target::Station(id) = self { Some(id) } else { None }
    }

    pub fn as_str(&self) -> &str {
        match self {
            Target::Station(id) => id.as_str(),
            Target::Done => "done",
            Target::Scrap => "scrap",
            Target::Hold => "hold",
            Target::Routes { .. } => "its edges",
        }
    }
}

#[derive(Clone, Debug)]
pub struct FanOut {
    /// The file that lists the children. Variants need none.
    pub proposal: Option<Artifact>,
    pub child_entry: StationId,
    /// The first station of the [`Track::Detour`], which leads to `child_entry`.
    pub detour_entry: Option<StationId>,
    /// Between the starts of one child and the next.
    pub stagger: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FanIn {
    All,
    Quorum(u32),
    BestEffort,
}
