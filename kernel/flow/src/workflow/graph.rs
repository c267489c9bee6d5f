//! `graph`, whose nodes become stations.

use std::path::{Path, PathBuf};

use super::Translator;
use super::prompts::prompt;
use super::sheets::Sheet;
use super::tree::{Mapping, is_off, list, put_seconds, scalar};
use crate::cursor::{Cursor, Fields};
use crate::names::StationId;
use crate::problem::Code;
use crate::yaml::Node;

pub(super) const KEYS: &[&str] = &[
    "version",
    "entry",
    "nodes_dir",
    "max_parallel_nodes",
    "max_node_visits",
    "max_loop_iterations",
    "tracker_writes",
    "state",
    "nodes",
    "edges",
];
const VISITS_DEFAULT: u32 = 30;
/// Any node may have these, which stay on the station.
const STATION_KEYS: &[&str] = &["writes", "on_error", "join_when", "check"];
const NODE_KEYS: &[&str] = &["name", "kind", "description"];
const PROGRAM_KEYS: &[&str] = &["env", "network_egress", "timeout_ms", "stall_timeout_ms"];
const AGENT_KEYS: &[&str] = &["agent", "model", "max_turns", "tools", "allowed_tools", "read_only"];
const OUTPUT_KEYS: &[&str] = &["output_key", "output_max_chars"];

/// What the rest of the file gives each agent node.
pub(super) struct NodeDefaults<'d> {
    pub profile: Option<Node>,
    pub turns: Option<Cursor<'d>>,
    pub workflow: &'d Sheet,
}

#[derive(Clone, Copy)]
enum Kind {
    Agent,
    Shell,
    Builtin,
}

fn check_keys(node: Fields, own: &[&[&str]]) {
    node.check_keys(&[NODE_KEYS, STATION_KEYS, &own.concat()].concat(), &[]);
}

/// For an agent or a shell.
fn program(node: Fields) -> Mapping {
    let mut worker = Mapping::at(node.at);
    worker.copy(node, &["env", "network_egress"]);
    put_seconds(&mut worker, "timeout_seconds", node.get("timeout_ms"));
    match node.get("stall_timeout_ms") {
        Some(at) if is_off(&at) => _ = worker.or_put("idle_timeout_seconds", 0),
        stall => put_seconds(&mut worker, "idle_timeout_seconds", stall),
    }
    worker
}

/// Stands in for a worker whose mistake has been reported, so that the graph can be checked around it.
fn stand_in(node: Fields, station: &mut Mapping) -> Mapping {
    let mut worker = Mapping::at(node.at);
    worker.or_put("builtin", "noop");
    station.put("writes", list(node.at, []));
    worker
}

impl Translator<'_> {
    pub(super) fn add_graph(&self, flow: &mut Mapping, graph: Fields, defaults: &NodeDefaults) {
        graph.get("version").map(|at| at.integer(1..=1));
        let nodes_dir = PathBuf::from(graph.text("nodes_dir").unwrap_or(self.stem.to_owned()));
        let [_, nodes, edges] = ["state", "nodes", "edges"].map(|key| graph.require(key));
        let stations =
            graph.list("nodes").into_iter().filter_map(|at| self.station(at.mapping()?, &nodes_dir, defaults));
        flow.put("stations", list(nodes.unwrap_or(graph.at), stations.map(Mapping::into_node)));
        flow.put("edges", edges.map_or_else(|| list(graph.at, []), |at| at.node().clone()));
        flow.copy(graph, &["entry", "state"]);
        flow.within("defaults", |defaults| {
            defaults.copy(graph, &["max_loop_iterations"]);
            self.renames.put(defaults, "concurrency", graph.get("max_parallel_nodes"));
        });
        flow.within("budgets", |it| _ = it.copy(graph, &["max_node_visits"]).or_put("max_node_visits", VISITS_DEFAULT));
    }

    fn station(&self, node: Fields, nodes_dir: &Path, defaults: &NodeDefaults) -> Option<Mapping> {
        let (name, mut station) = (node.require("name")?, Mapping::at(node.at));
        self.renames.put(&mut station, "id", Some(name));
        let kind = match node.get("kind") {
            Some(at) => at.choice(&[("agent", Kind::Agent), ("shell", Kind::Shell), ("builtin", Kind::Builtin)]),
            None if node.get("run").is_some() => Some(Kind::Shell),
            None if node.get("builtin").is_some() => Some(Kind::Builtin),
            None => Some(Kind::Agent),
        };
        station.copy(node, STATION_KEYS);
        let worker = kind.and_then(|kind| match kind {
            Kind::Agent => self.agent(node, name, &mut station, nodes_dir, defaults),
            Kind::Shell => Some(shell(node, &mut station)),
            Kind::Builtin => {
                let mut worker = Mapping::at(node.at);
                worker.copy_where(node, |key| !NODE_KEYS.contains(&key) && !STATION_KEYS.contains(&key));
                worker.or_put("kind", "builtin");
                Some(worker)
            }
        });
        let worker = worker.unwrap_or_else(|| stand_in(node, &mut station));
        station.put("worker", worker.into_node());
        Some(station)
    }

    fn agent(
        &self,
        in_graph: Fields,
        name: Cursor,
        station: &mut Mapping,
        nodes_dir: &Path,
        defaults: &NodeDefaults,
    ) -> Option<Mapping> {
        let id = name.json().as_str().map_or(name.json().to_string(), str::to_owned);
        let path = nodes_dir.join(format!("{}.md", id.parse::<StationId>().ok().filter(|id| !id.is_kernels_own())?));
        let sheet = match self.sheets.read(&path) {
            _ if id.starts_with('_') => {
                name.fail(Code::InvalidValue, "a file whose name starts with `_` is a partial", "rename the node")
            }
            Ok(sheet) => Some(sheet),
            Err(why) => {
                let message = format!("cannot read this node's prompt, `{}`: {why}", path.display());
                name.fail(Code::UnreadableFile, message, "write it, or correct `nodes_dir` or the node's `kind`")
            }
        };
        let mut merged = Mapping::at(in_graph.at);
        merged.copy_where(in_graph, |_| true);
        let front_matter = sheet.as_ref().and_then(|sheet| sheet.front_matter.as_ref());
        if let Some(in_file) = front_matter.and_then(|node| Cursor::root(node, self.sheets.problems).mapping()) {
            in_file.get("kind").map(|at| at.choice(&[("agent", ())]));
            // Both spellings are one key, on which the graph wins.
            let has_tools = in_graph.get("tools").or(in_graph.get("allowed_tools")).is_some();
            merged.copy_where(in_file, |key| !(has_tools && key.ends_with("tools")));
        }
        let merged = merged.into_node();
        let node = Cursor::root(&merged, self.sheets.problems).mapping()?;
        check_keys(node, &[PROGRAM_KEYS, AGENT_KEYS]);
        station.copy(node, STATION_KEYS);

        let mut worker = program(node);
        worker.copy(node, &["model", "read_only"]);
        self.renames.put(&mut worker, "tools", node.get("tools").or(node.get("allowed_tools")));
        let parts: Vec<&Sheet> = [defaults.workflow].into_iter().chain(sheet.as_deref()).collect();
        let text = prompt(&self.sheets, nodes_dir, &parts);
        worker.put("prompt", if sheet.is_some() { text } else { scalar(text.span, "missing") });
        match (node.get("agent"), &defaults.profile) {
            (None, Some(usual)) => _ = worker.put("harness", usual.clone()),
            _ => self.renames.put(&mut worker, "harness", Some(node.require("agent")?)),
        }
        self.renames.put(station, "max_turns", node.get("max_turns").or(defaults.turns));
        Some(worker)
    }
}

fn shell(node: Fields, station: &mut Mapping) -> Mapping {
    check_keys(node, &[PROGRAM_KEYS, OUTPUT_KEYS, &["run", "result", "under_law"]]);
    station.copy(node, &["result"]);
    if OUTPUT_KEYS.iter().any(|key| node.get(key).is_some()) && node.require("result").is_some() {
        station.within("result", |result| _ = result.copy(node, OUTPUT_KEYS));
    }
    let mut worker = program(node);
    worker.copy(node, &["run", "under_law"]).or_put("kind", "shell");
    worker
}
