//! Compiles `flow.yaml` to a [`Flow`].
//!
//! [`station`] reads each entry as written, [`graph`] resolves the names and checks the shape, and [`lower`] turns each
//! entry into the stations that the kernel runs.

mod adapter;
mod agent;
mod budgets;
pub(crate) mod builtin;
mod call;
mod chat;
mod check;
mod context;
mod edges;
mod egress;
pub(crate) mod forge;
mod graph;
mod harness;
mod implied;
mod ingress;
mod loops;
mod lower;
mod output_schema;
mod profiles;
mod provision;
mod rework;
mod roots;
mod skip;
mod state;
mod station;
mod subflow;
mod topology;
mod variants;
mod volatile;
mod worker;

use std::cell::RefCell;
use std::io;
use std::path::{Path, PathBuf};

use crate::binding::Binding;
use crate::cursor::{Cursor, Fields, read_document};
use crate::egress::{Address, Purpose};
use crate::harness::HarnessKind;
use crate::manifest::Manifest;
use crate::model::{Flow, HostPath, OnDepScrap, Security, Station, WorkspaceMode};
use crate::names::RelPath;
use crate::problem::{Code, Rejected};
use crate::providers::{ModelSettings, Protocol};
use crate::source::{self, Source};
use crate::tracker::TrackerKind;
use crate::work::{Cwd, Work};
use crate::workflow;
use check::CapPolicy;
use context::Context;
use topology::{Limits, Topology};
pub(crate) use worker::variable_name;

const CONCURRENCY_MAX: u32 = 1024;
const SKILL_BYTES_DEFAULT: usize = 64 << 10;

/// What the binary has adapters for.
#[derive(Clone, Copy)]
pub struct Vendors {
    pub signature_schemes: &'static [&'static str],
    pub egress_kinds: &'static [&'static str],
    /// Says what to correct in an egress entry that its adapter cannot read.
    pub check_address: fn(&Address) -> Result<(), String>,
    pub model_protocols: &'static [Protocol],
    pub harnesses: &'static [HarnessKind],
    pub trackers: &'static [TrackerKind],
    /// Each with the extension of its files.
    pub formats: &'static [(&'static str, &'static str)],
}

/// Reads and validates the flow at `path`: a file, or a directory that holds `flow.yaml` or `WORKFLOW.md`.
pub fn load(path: &Path, vendors: Vendors) -> Result<Flow, Rejected> {
    load_under(path, vendors, None)
}

/// With the providers and prices of `manifest`, if that was read from a file, or else of the nearest one.
pub fn load_under(path: &Path, vendors: Vendors, manifest: Option<&Manifest>) -> Result<Flow, Rejected> {
    let path = if path.is_dir() { file_in(path) } else { path.to_owned() };
    let read = || {
        let text = source::read_text(&path)?;
        // The file itself may be a link into a release directory; the flow lives where the link is.
        let absolute = std::path::absolute(&path)?;
        let dir = absolute.parent().unwrap_or(&absolute).canonicalize()?;
        io::Result::Ok((dir.join(absolute.file_name().unwrap_or_default()), dir, text))
    };
    let (absolute, dir, text) = read().map_err(|error| Rejected::unreadable(&path, error))?;
    let manifest = match manifest.filter(|manifest| manifest.path.is_some()) {
        Some(given) => given,
        None => &Manifest::nearest(&dir, vendors)?,
    };
    let (models, forge, manifest) = (manifest.models.clone(), manifest.forge.clone(), manifest.path.clone());
    compile(&path, Source { path: absolute, text, manifest, models, forge, ..Source::default() }, Some(vendors))
}

/// The flow that a directory stands for, which may not exist.
pub(crate) fn file_in(dir: &Path) -> PathBuf {
    let [usual, other] = ["flow.yaml", workflow::FILE_NAME].map(|name| dir.join(name));
    if other.exists() && !usual.exists() { other } else { usual }
}

/// Compiles a stored source again, without looking at the disk.
pub fn restore(source: Source) -> Result<Flow, Rejected> {
    compile(&source.path.clone(), source, None)
}

fn compile(shown_path: &Path, source: Source, vendors: Option<Vendors>) -> Result<Flow, Rejected> {
    let (text, needs_prices) = (source.text.clone(), source.models.daily_cap.is_some());
    let (project_root, source) = (source.path.with_file_name(""), RefCell::new(source));
    let outermost = Context {
        source: &source,
        vendors,
        overall: &RefCell::default(),
        depth: 0,
        dir: PathBuf::new(),
        project_root,
        network: None,
        may_allow_network: true,
        allowed_commands: Vec::new(),
        denies_metachars: None,
        cap_policy: CapPolicy::Scrap,
        can_deliver: false,
        can_ask: false,
        has_tracker: false,
        has_forge: false,
        state: Default::default(),
        attempts_max: 0,
        skill_bytes_max: SKILL_BYTES_DEFAULT,
        needs_prices,
        profiles: profiles::Profiles::new(),
        settings_as_written: None,
    };
    let read = |root: Cursor, settings_as_written| {
        let mut flow = flow(root, Context { settings_as_written, ..outermost.clone() })?;
        flow.source = source.take();
        if flow.model_calls().next().is_none() {
            flow.source.models = ModelSettings::default();
        }
        provision::check_env(root, &flow);
        Some(flow)
    };
    match workflow::is_one(shown_path) {
        true => workflow::read_document(shown_path, &text, &|path| outermost.file(path), |root, settings| {
            read(root, Some(settings))
        }),
        false => read_document(shown_path, &text, |root| read(root, None)),
    }
}

const TOP_KEYS: &[&str] = &[
    "flow",
    "flow_version",
    "project_root",
    "prerequisites",
    "agents",
    "stations",
    "terminal_lanes",
    "budgets",
    "cost_budget",
    "defaults",
    "security",
    "caches",
    "max_concurrent_runs",
    "channels",
    "output",
    "state",
    "edges",
    "entry",
    "forge",
    "workspace",
    "hooks",
];
const DEFAULTS_KEYS: &[&str] = &[
    "cap_policy",
    "on_dep_scrap",
    "concurrency",
    "workspace",
    "enforce_owned_paths",
    "skill_content_max_bytes",
    "max_loop_iterations",
];

/// Leaves `source` for the caller to fill in.
fn flow(root: Cursor, mut context: Context) -> Option<Flow> {
    let top = root.fields(TOP_KEYS, &[])?;
    let defaults = top.section("defaults", DEFAULTS_KEYS, &[]);
    let security = top.section("security", &["writable", "readable", "network_egress", "bash", "unconfined"], &[]);
    let channels = top.section("channels", &["ingress", "egress"], &[]);
    let stated = budgets::read(top, context.depth > 0);
    adopt_settings(&mut context, defaults, security, &stated);
    forge::adopt(top, &mut context);

    let trackers = Vec::from_iter(channels.list("ingress").into_iter().filter(ingress::tracker::is_declared));
    let mut ingress: Vec<Binding> =
        channels.list("ingress").into_iter().filter_map(|at| ingress::binding(at, &context)).collect();
    let is_chat = |at: &Cursor| {
        at.is_map() && at.mapping().and_then(|fields| fields.get("type")?.text()) == Some(ingress::CHAT_KIND)
    };
    let chat = channels.list("ingress").iter().any(is_chat).then_some(ingress::CHAT_KIND);
    let egress = egress::read(channels.list("egress"), chat, &context);
    if context.depth == 0 {
        let takes = |purpose| egress.iter().any(|egress| egress.uses.contains(&purpose));
        (context.can_deliver, context.can_ask) = (takes(Purpose::Delivery), takes(Purpose::Hitl));
        context.project_root = project_root(top, &context);
        context.has_tracker = !trackers.is_empty();
    }
    context.profiles.extend(profiles::read(top, &context));
    context.state = state::table(top.get("state")).into();
    let declared = top.require("stations").and_then(|stations| station::read_all(stations, &context));
    let laid_out = declared.and_then(|declared| lay_out(top, declared, defaults, &context));
    let (laid_out, topology) = laid_out.unzip();
    let ((stations, input), (start, routing)) =
        (laid_out.unzip(), topology.flatten().map(|it| (it.entry, it.routing)).unzip());
    if let Some((at, stations)) = channels.get("egress").zip(stations.as_ref()).filter(|_| context.depth == 0) {
        egress::check_threads(at, &egress, stations);
    }
    let graph = (stations.as_deref().unwrap_or_default(), routing.as_ref());
    ingress::tracker::complete(&trackers, &mut ingress, graph, &context);

    let modes = [("per_run", WorkspaceMode::Linked), ("git", WorkspaceMode::Git), ("shared", WorkspaceMode::InPlace)];
    let workspace = defaults.get("workspace").and_then(|at| at.choice(&modes)).unwrap_or(WorkspaceMode::Linked);
    let provision = provision::read(top, defaults, &context);
    let checks_out = context.depth == 0 && forge::complete(top, defaults, graph.0, &context);
    let workspace = if provision.is_some() || checks_out { WorkspaceMode::Provisioned } else { workspace };
    let hook_timeouts = Vec::from_iter(provision.iter().flat_map(|it| it.scripts.keys().map(|_| it.timeout)));
    let numbered = || stations.iter().flatten().enumerate();
    let works = || stations.iter().flatten().map(|station| &station.work);
    let shares_a_directory = workspace == WorkspaceMode::InPlace
        || works().filter_map(|work| work.command()).any(|command| matches!(command.cwd, Some(Cwd::Outside(_))));
    let dependents = [("hold", OnDepScrap::Hold), ("scrap", OnDepScrap::Scrap)];
    let tags_assets = top.section("output", &["tag_assets"], &[]).get("tag_assets").and_then(Cursor::flag);
    let cost_budget = budgets::cost(top, works(), &context);
    let overall = &mut *context.overall.borrow_mut();
    // A market's results can only be traced to assets that were tagged.
    overall.tags_assets |= tags_assets.unwrap_or(stations.iter().flatten().any(|station| station.awaits_market));
    overall.enforces_owned_paths |= defaults.flag("enforce_owned_paths");
    overall.prerequisites.extend(texts(top.list("prerequisites")));
    let name = top.require("flow").and_then(Cursor::parsed);

    // Whatever can be missing comes last, so that every other key has been checked by then.
    Some(Flow {
        version: top.get("flow_version").and_then(|at| at.integer(0..=u32::MAX)).unwrap_or(1),
        workspace,
        provision: provision.unwrap_or_default(),
        budgets: stated.allowing_for(works().filter_map(|work| work.timeout()).chain(hook_timeouts)),
        cost_budget,
        concurrency: defaults.get("concurrency").and_then(|at| at.integer(1..=CONCURRENCY_MAX)).unwrap_or(1),
        on_dep_scrap: defaults.get("on_dep_scrap").and_then(|at| at.choice(&dependents)).unwrap_or(OnDepScrap::Hold),
        tags_assets: overall.tags_assets,
        max_concurrent_runs: top.get("max_concurrent_runs").and_then(Cursor::count).or(shares_a_directory.then_some(1)),
        caches: top.list("caches").into_iter().filter_map(|at| worker::settable_variable(at, at.text()?)).collect(),
        prerequisites: overall.prerequisites.clone(),
        security: confinement(security, overall.enforces_owned_paths, works()),
        ingress,
        egress,
        fan_outs: numbered().filter_map(|(index, station)| station.fan_out.as_ref().and(Some(index))).collect(),
        state: (*context.state).clone(),
        warnings: overall.warnings.clone(),
        routing,
        positions: numbered().map(|(index, station)| (station.id.clone(), index)).collect(),
        project_root: context.project_root,
        source: Source::default(),
        input: input.flatten(),
        start: start.or_else(|| Some(stations.as_ref()?.first()?.id.clone()))?,
        stations: stations?,
        name: name?,
    })
}

/// The stations, and where the run's input goes.
type Layout = (Vec<Station>, Option<RelPath>);

fn lay_out(
    top: Fields,
    declared: Vec<station::Declared>,
    defaults: Fields,
    context: &Context,
) -> Option<(Layout, Option<Topology>)> {
    state::check_writers(top.get("state"), &declared);
    for at in ["state", "edges"].into_iter().filter_map(|key| top.get(key)).filter(|_| context.depth > 0) {
        at.report(Code::InvalidSubflow, format!("a subflow cannot have `{}`", at.name), "move it to the calling flow");
    }
    let (loops, visits) = (defaults.get("max_loop_iterations"), budgets::visits_max(top));
    let graph = graph::Graph::new(declared, top.get("terminal_lanes"));
    if top.get("edges").is_none() {
        graph.declared.iter().for_each(|station| _ = edges::options(station.fields));
        let of_nodes = graph.declared.iter().flat_map(|it| [it.fields.get("on_error"), it.fields.get("join_when")]);
        for at in [top.get("entry"), loops, visits].into_iter().chain(of_nodes).flatten() {
            at.report(Code::ConflictingKeys, format!("`{}` needs `edges`", at.name), "add those, or remove the key");
        }
        return Some((graph.connect()?, None));
    }
    let limits = Limits {
        visits_max: visits.and_then(Cursor::count),
        loop_iterations: loops.and_then(|at| at.integer(0..=u32::MAX)),
    };
    let topology = topology::read(top, &graph.declared, limits, context)?;
    Some((graph.into_nodes(&topology), Some(topology)))
}

fn texts(items: Vec<Cursor>) -> Vec<String> {
    items.into_iter().filter_map(Cursor::text).map(str::to_owned).collect()
}

fn project_root(top: Fields, context: &Context) -> PathBuf {
    let key = top.get("project_root");
    let root: PathBuf = context.project_root.join(key.and_then(Cursor::text).unwrap_or(".")).components().collect();
    if let Some(at) = key.filter(|_| context.vendors.is_some() && !root.is_dir()) {
        at.expected::<()>("a directory", format!("create {}, or correct the path", root.display()));
    }
    root
}

/// A subflow can add to what its caller forbids, and cannot lift it.
fn adopt_settings(context: &mut Context, defaults: Fields, security: Fields, stated: &budgets::Stated) {
    let bash = security.section("bash", &["allow", "deny_shell_metachars"], &[]);
    let network = security.get("network_egress").and_then(worker::allows_network);
    context.network = context.network.filter(|allows| !allows).or(network).or(context.network);
    context.allowed_commands.extend(bash.get("allow").map(|at| texts(at.items())));
    let denies = bash.get("deny_shell_metachars").and_then(Cursor::flag);
    context.denies_metachars = context.denies_metachars.max(denies);
    context.cap_policy = defaults.get("cap_policy").and_then(check::cap_policy).unwrap_or(CapPolicy::Scrap);
    let skill_bytes_max = defaults.get("skill_content_max_bytes").and_then(Cursor::count);
    context.skill_bytes_max = skill_bytes_max.map_or(SKILL_BYTES_DEFAULT, |max| max as usize);
    let budgets = &stated.budgets;
    context.attempts_max = budgets.attempts_max;
    context.needs_prices |= budgets.run.usd.or(budgets.wave.usd).or(budgets.card.usd).or(budgets.daily).is_some();
}

fn confinement<'w>(
    security: Fields,
    enforces_owned_paths: bool,
    mut works: impl Iterator<Item = &'w Work>,
) -> Security {
    let unconfined = security.flag("unconfined");
    if let Some(at) = security.get("unconfined").filter(|_| unconfined) {
        if enforces_owned_paths {
            at.report(Code::ConflictingKeys, "`enforce_owned_paths` needs confinement", "remove one of the two");
        } else if works.any(|work| work.agent().is_some() || work.is_under_law()) {
            at.report(Code::ConflictingKeys, "agents and `under_law` need confinement", "remove this key");
        }
    }
    let paths = |key| texts(security.list(key)).into_iter().map(|path| HostPath(path.into())).collect();
    Security { writable: paths("writable"), readable: paths("readable"), unconfined, enforces_owned_paths }
}
