//! Workflow files: Markdown with front matter, as Conductor and Symphony have them.
//!
//! They are only another spelling. Their tree is rewritten as that of a `flow.yaml`, with every value keeping its place
//! in the author's files, and the one loader reads that.

mod graph;
pub(crate) mod listing;
mod prompts;
mod sheets;
mod symphony;
mod tracker;
mod tree;

use std::cell::RefCell;
use std::io;
use std::path::Path;

use serde_json::Value;

use crate::cursor::{Cursor, Fields};
use crate::problem::{Code, Problem, Rejected};
use sheets::Sheets;
use tree::{Mapping, Renames};

/// What a directory without a `flow.yaml` stands for.
pub(crate) const FILE_NAME: &str = "WORKFLOW.md";
const OWN_KEYS: &[&str] = &["flow", "tracker", "polling", "agent", "codex", "claude", "handoff", "graph", "channels"];
/// The same as in `flow.yaml`.
const SHARED_KEYS: &[&str] = &[
    "agents",
    "workspace",
    "hooks",
    "cost_budget",
    "forge",
    "budgets",
    "security",
    "caches",
    "prerequisites",
    "max_concurrent_runs",
];
/// Timeouts and `max_node_visits` bound a pass, so this only has to stay out of the way.
const WALL_CLOCK_MINUTES_DEFAULT: u32 = 30 * 24 * 60;

pub(crate) fn is_one(path: &Path) -> bool {
    path.extension().is_some_and(|it| it.eq_ignore_ascii_case("md") || it.eq_ignore_ascii_case("markdown"))
}

struct Translator<'t> {
    /// The workflow file's name, without its extension.
    stem: &'t str,
    sheets: Sheets<'t>,
    renames: Renames,
}

/// Like [`crate::cursor::read_document`]. `read` is also given the settings as they were written, and `open` reads a file
/// by its path from the workflow's directory.
pub(crate) fn read_document<T>(
    path: &Path,
    text: &str,
    open: &dyn Fn(&Path) -> io::Result<String>,
    read: impl FnOnce(Cursor, Value) -> Option<T>,
) -> Result<T, Rejected> {
    let problems = RefCell::default();
    let stem = path.file_stem().unwrap_or_default().to_string_lossy();
    let translator =
        Translator { stem: &stem, sheets: Sheets::new(path, open, &problems), renames: Renames::default() };
    let sheet = translator.sheets.add(path, text.to_owned());
    let value = sheet.front_matter.as_ref().and_then(|front_matter| {
        let top = Cursor::root(front_matter, &problems).mapping()?;
        let tree = translator.flow(top, &sheet).into_node();
        let own_count = problems.borrow().len();
        let value = read(Cursor::root(&tree, &problems), top.at.json());
        problems.borrow_mut()[own_count..].iter_mut().for_each(|problem| translator.renames.restore(problem));
        value
    });
    let problems: Vec<Problem> = problems.take();
    value.filter(|_| problems.is_empty()).ok_or_else(|| Rejected::among(path, translator.sheets.into_texts(), problems))
}

impl Translator<'_> {
    fn flow(&self, top: Fields, sheet: &sheets::Sheet) -> Mapping {
        top.check_keys(&[OWN_KEYS, SHARED_KEYS, &["server"]].concat(), &["okf", "worker", "observability"]);
        if let Some(at) = top.get("server") {
            let fix = "remove it, and give `conduit listen` an `--admin-port`";
            at.report(Code::Unsupported, "a flow has no `server` of its own", fix);
        }
        let mut flow = Mapping::at(top.at);
        flow.copy(top, SHARED_KEYS).copy(top, &["flow"]).or_put("flow", self.stem);
        flow.within("workspace", |_| {});
        flow.within("budgets", |budgets| {
            budgets.within("run", |run| _ = run.or_put("wall_clock_minutes", WALL_CLOCK_MINUTES_DEFAULT));
            // Trying again is `agent.max_attempts`, and the two would multiply.
            budgets.within("per_card", |card| _ = card.or_put("max_execution_attempts", 1));
        });
        let agent = top.section("agent", &[&tracker::AGENT_KEYS[..], &["max_turns", "provider"]].concat(), &[]);
        let usual_profile = self.add_profiles(&mut flow, top, agent);
        let graph = top.get("graph").and_then(|at| at.fields(graph::KEYS, &[]));
        let defaults = graph::NodeDefaults { profile: usual_profile, turns: agent.get("max_turns"), workflow: sheet };
        match graph {
            Some(graph) => self.add_graph(&mut flow, graph, &defaults),
            None => self.add_only_node(&mut flow, top, &defaults),
        }
        let (egress, ingress) = (top.section("channels", &["egress"], &[]), self.ingress(top, agent, graph));
        flow.within("channels", |channels| {
            channels.copy(egress, &["egress"]);
            ingress.into_iter().for_each(|ingress| _ = channels.put("ingress", ingress.into_node()));
        });
        flow
    }
}
