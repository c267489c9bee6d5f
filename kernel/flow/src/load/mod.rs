//! Compiles `flow.yaml` to a [`Flow`].

mod chat;
mod check;
mod egress;
mod graph;
mod ingress;
mod station;
mod worker;

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use crate::binding::Binding;
use crate::cursor::{Cursor, Fields, read_document};
use crate::model::{Budgets, Cwd, Flow, HostPath, OnDepScrap, Purpose, Security, WorkspaceMode};
use crate::names::RelPath;
use crate::problem::Rejected;
use crate::source::{self, Source};

const MINUTE: Duration = Duration::from_secs(60);
const WALL_CLOCK_DEFAULT: Duration = Duration::from_secs(600);
const NO_PROGRESS_DEFAULT: Duration = Duration::from_secs(180);
const ATTEMPTS_DEFAULT: u32 = 4;
const CONCURRENCY_MAX: u32 = 1024;

/// The vendor names that the binary has adapters for.
#[derive(Clone, Copy)]
pub struct Vendors {
    pub signature_schemes: &'static [&'static str],
    pub egress_kinds: &'static [&'static str],
}

/// Reads and validates the flow at `path`: a file, or a directory that holds `flow.yaml`.
pub fn load(path: &Path, vendors: Vendors) -> Result<Flow, Rejected> {
    let path = if path.is_dir() { path.join("flow.yaml") } else { path.to_owned() };
    let read = || {
        let text = source::read_text(&path)?;
        // The file itself may be a link into a release directory; the flow lives where the link is.
        let absolute = std::path::absolute(&path)?;
        let dir = absolute.parent().unwrap_or(&absolute).canonicalize()?;
        io::Result::Ok((dir.join(absolute.file_name().unwrap_or_default()), text))
    };
    let (absolute, text) = read().map_err(|error| Rejected::unreadable(&path, error))?;
    compile(&path, Source { path: absolute, text, files: BTreeMap::new(), scripts: BTreeMap::new() }, Some(vendors))
}

/// Compiles a stored source again, without looking at the disk.
pub fn restore(source: Source) -> Result<Flow, Rejected> {
    compile(&source.path.clone(), source, None)
}

/// What the parts of the loader share.
struct Context {
    source: RefCell<Source>,
    /// `None` for a stored source, which was checked against the disk and the vendors when it was first loaded.
    vendors: Option<Vendors>,
    dir: PathBuf,
    project_root: PathBuf,
    network: bool,
    allowed_commands: Option<Vec<String>>,
    deny_shell_metachars: bool,
}

impl Context {
    fn template_file(&self, name: &str) -> io::Result<String> {
        let files = &mut self.source.borrow_mut().files;
        if self.vendors.is_some() && !files.contains_key(name) {
            files.insert(name.to_owned(), source::read_text(&self.dir.join(name))?);
        }
        files.get(name).cloned().ok_or_else(|| io::ErrorKind::NotFound.into())
    }

    fn script_digest(&self, path: &RelPath) -> Option<String> {
        let scripts = &mut self.source.borrow_mut().scripts;
        if self.vendors.is_some() && !scripts.contains_key(path) {
            scripts.insert(path.clone(), source::script_digest(&self.project_root.join(path.as_path()))?);
        }
        scripts.get(path).cloned()
    }

    fn vendor(&self, at: Cursor, names: impl Fn(Vendors) -> &'static [&'static str]) -> Option<String> {
        let Some(vendors) = self.vendors else { return at.text().map(str::to_owned) };
        at.choice(&names(vendors).iter().map(|name| (*name, (*name).to_owned())).collect::<Vec<_>>())
    }
}

fn compile(shown_path: &Path, source: Source, vendors: Option<Vendors>) -> Result<Flow, Rejected> {
    let text = source.text.clone();
    read_document(shown_path, &text, |root| flow(root, source, vendors))
}

const TOP_KEYS: &[&str] = &[
    "flow",
    "flow_version",
    "project_root",
    "prerequisites",
    "stations",
    "terminal_lanes",
    "budgets",
    "defaults",
    "security",
    "caches",
    "max_concurrent_runs",
    "channels",
];

fn flow(root: Cursor, source: Source, vendors: Option<Vendors>) -> Option<Flow> {
    let top = root.fields(TOP_KEYS, &["output"])?;
    let defaults = top.section(
        "defaults",
        &["cap_policy", "on_dep_scrap", "concurrency", "workspace"],
        &["enforce_owned_paths", "skill_content_max_bytes"],
    );
    let security = top.section("security", &["writable", "network_egress", "bash", "unconfined"], &[]);
    let channels = top.section("channels", &["ingress", "egress"], &[]);
    let context = context(top, security, source, vendors);

    let ingress: Vec<Binding> =
        channels.list("ingress").into_iter().filter_map(|at| ingress::binding(at, &context)).collect();
    let is_chat = |at: &Cursor| {
        at.is_map() && at.mapping().and_then(|fields| fields.get("type")?.text()) == Some(ingress::CHAT_KIND)
    };
    let chat = channels.list("ingress").iter().any(is_chat).then_some(ingress::CHAT_KIND);
    let egress = egress::read(channels.list("egress"), chat, &context);
    let can_deliver = egress.iter().any(|egress| egress.uses.contains(&Purpose::Delivery));
    let shared = station::Shared {
        proceed_at_cap: defaults.get("cap_policy").and_then(check::proceeds).unwrap_or(false),
        can_deliver,
    };
    let declared = top.require("stations").and_then(|stations| station::read_all(stations, shared, &context));
    let stations = declared.and_then(|declared| graph::connect(declared, top.get("terminal_lanes")));

    let modes = [("per_run", WorkspaceMode::Linked), ("git", WorkspaceMode::Git), ("shared", WorkspaceMode::InPlace)];
    let workspace = defaults.get("workspace").and_then(|at| at.choice(&modes)).unwrap_or(WorkspaceMode::Linked);
    let commands = stations.iter().flatten().filter_map(|station| station.work.command());
    let long_timeouts = commands.clone().map(|it| it.timeout).filter(|timeout| *timeout > WALL_CLOCK_DEFAULT).sum();
    let shares_a_directory = workspace == WorkspaceMode::InPlace
        || commands.into_iter().any(|command| matches!(command.cwd, Some(Cwd::Outside(_))));
    let dependents = [("hold", OnDepScrap::Hold), ("scrap", OnDepScrap::Scrap)];
    let texts = |items: Vec<Cursor>| items.into_iter().filter_map(Cursor::text).map(str::to_owned).collect::<Vec<_>>();
    let name = top.require("flow").and_then(Cursor::parsed);

    // Whatever can be missing comes last, so that every other key has been checked by then.
    Some(Flow {
        version: top.get("flow_version").and_then(|at| at.integer(0..=u32::MAX)).unwrap_or(1),
        workspace,
        budgets: budgets(top, long_timeouts),
        concurrency: defaults.get("concurrency").and_then(|at| at.integer(1..=CONCURRENCY_MAX)).unwrap_or(1),
        on_dep_scrap: defaults.get("on_dep_scrap").and_then(|at| at.choice(&dependents)).unwrap_or(OnDepScrap::Hold),
        max_concurrent_runs: top.get("max_concurrent_runs").and_then(Cursor::count).or(shares_a_directory.then_some(1)),
        caches: top.list("caches").into_iter().filter_map(|at| worker::settable_variable(at, at.text()?)).collect(),
        prerequisites: texts(top.list("prerequisites")),
        security: Security {
            writable: texts(security.list("writable")).into_iter().map(|path| HostPath(path.into())).collect(),
            unconfined: security.flag("unconfined"),
        },
        ingress,
        egress,
        positions: stations.iter().flatten().enumerate().map(|(index, station)| (station.id.clone(), index)).collect(),
        project_root: context.project_root,
        source: context.source.into_inner(),
        stations: stations?,
        name: name?,
    })
}

fn context(top: Fields, security: Fields, source: Source, vendors: Option<Vendors>) -> Context {
    let dir = source.path.parent().unwrap_or(Path::new("/")).to_owned();
    let root_key = top.get("project_root");
    let project_root: PathBuf = dir.join(root_key.and_then(Cursor::text).unwrap_or(".")).components().collect();
    if let Some(at) = root_key.filter(|_| vendors.is_some() && !project_root.is_dir()) {
        at.expected::<()>("a directory", format!("create {}, or correct the path", project_root.display()));
    }
    let bash = security.section("bash", &["allow", "deny_shell_metachars"], &[]);
    let names = |at: Cursor| at.items().into_iter().filter_map(Cursor::text).map(str::to_owned).collect();
    Context {
        source: RefCell::new(source),
        vendors,
        dir,
        project_root,
        network: security.get("network_egress").and_then(worker::allows_network).unwrap_or(true),
        allowed_commands: bash.get("allow").map(names),
        deny_shell_metachars: bash.flag("deny_shell_metachars"),
    }
}

/// A command that was given longer than the default budget must not be what spends it.
fn budgets(top: Fields, long_timeouts: Duration) -> Budgets {
    let budgets = top.section("budgets", &["run", "per_card", "liveness"], &["per_wave", "token_weights"]);
    let run = budgets.section("run", &["wall_clock_minutes"], &["max_tokens"]);
    let card = budgets.section("per_card", &["max_execution_attempts"], &["max_tokens"]);
    let liveness = budgets.section("liveness", &["no_progress_minutes"], &[]);
    Budgets {
        wall_clock: run
            .get("wall_clock_minutes")
            .and_then(|at| at.duration(MINUTE))
            .unwrap_or(WALL_CLOCK_DEFAULT + long_timeouts),
        attempts_max: card.get("max_execution_attempts").and_then(Cursor::count).unwrap_or(ATTEMPTS_DEFAULT),
        no_progress: liveness
            .get("no_progress_minutes")
            .and_then(|at| at.duration(MINUTE))
            .unwrap_or(NO_PROGRESS_DEFAULT),
    }
}
