//! A file without a `graph`, which is one agent node, and the blocks that describe such a file's agent.

use std::path::Path;

use super::Translator;
use super::graph::NodeDefaults;
use super::prompts::prompt;
use super::tree::{Mapping, is_off, list, scalar};
use crate::cursor::{Cursor, Fields};
use crate::problem::Code;
use crate::yaml::Node;

/// Each may have a block of its name. The first is the default.
const PROVIDERS: [&str; 2] = ["codex", "claude"];
const NODE_NAME: &str = "agent";
const TURNS_DEFAULT: u32 = 20;
/// Symphony's key, and the profile's.
const RENAMED: [(&str, &str); 2] = [("approval_policy", "ask_for_approval"), ("thread_sandbox", "sandbox")];
/// They are about the protocol of `codex app-server`.
const REFUSED: [&str; 2] = ["turn_sandbox_policy", "read_timeout_ms"];
const PROMPT_DEFAULT: &str =
    "Work on this ticket.\n\n{{ issue.identifier }}: {{ issue.title }}\n\n{{ issue.description }}";

impl Translator<'_> {
    /// Returns the name of the profile that a node has if it names none.
    pub(super) fn add_profiles(&self, flow: &mut Mapping, top: Fields, agent: Fields) -> Option<Node> {
        let named = top.get("agents").filter(|at| at.is_map()).map(Cursor::entries).unwrap_or_default();
        let blocks: Vec<Cursor> = PROVIDERS.iter().filter_map(|name| top.get(name)).collect();
        for block in &blocks {
            if named.iter().any(|profile| profile.name == block.name) {
                block.report(
                    Code::ConflictingKeys,
                    format!("`agents` has a `{}` too", block.name),
                    "keep one of the two",
                );
            } else if let Some(fields) = block.mapping() {
                flow.within("agents", |agents| _ = agents.put(block.name, self.profile(fields).into_node()));
            }
        }
        let name = |at: &Cursor, name| scalar(at.node().span.clone(), name);
        match (agent.get("provider"), &[named, blocks].concat()[..]) {
            (Some(at), _) => Some(at.node().clone()),
            (None, [only]) => Some(name(only, only.name)),
            (None, []) if top.get("graph").is_none() => Some(name(&top.at, PROVIDERS[0])),
            (None, _) => None,
        }
    }

    fn profile(&self, block: Fields) -> Mapping {
        let (provider, mut profile) = (block.at.name, Mapping::at(block.at));
        let is_server =
            |at: &Cursor| at.json().as_str().is_some_and(|it| it.split_whitespace().any(|it| it == "app-server"));
        if let Some(at) = block.get("command").filter(is_server) {
            let message = format!("`{provider}.command` starts `app-server`, and Conduit runs `codex exec` itself");
            at.report(Code::Unsupported, message, "remove the word `app-server`, and keep the rest");
        }
        for at in REFUSED.iter().filter_map(|key| block.get(key)) {
            at.report(Code::Unsupported, format!("`{provider}.{}` would have no effect here", at.name), "remove it");
        }
        if block.get("stall_timeout_ms").is_some_and(|at| is_off(&at)) {
            profile.or_put("stall_timeout_ms", 0);
        }
        RENAMED.iter().for_each(|(written, key)| self.renames.put(&mut profile, key, block.get(written)));
        profile.or_put("provider", provider);
        profile.copy_where(block, |key| !REFUSED.contains(&key) && RENAMED.iter().all(|(written, _)| *written != key));
        profile
    }

    pub(super) fn add_only_node(&self, flow: &mut Mapping, top: Fields, defaults: &NodeDefaults) {
        let (mut station, mut worker, mut edge) = (Mapping::at(top.at), Mapping::at(top.at), Mapping::at(top.at));
        if !defaults.workflow.body.trim().is_empty() {
            worker.put("prompt", prompt(&self.sheets, Path::new(self.stem), &[defaults.workflow]));
        }
        match &defaults.profile {
            Some(profile) => _ = worker.put("harness", profile.clone()),
            None => top.at.report(Code::MissingKey, "there are several agents", "name one as `agent.provider`"),
        }
        worker.or_put("prompt", PROMPT_DEFAULT).or_put("harness", PROVIDERS[0]);
        self.renames.put(&mut station, "max_turns", defaults.turns);
        station.or_put("id", NODE_NAME).or_put("max_turns", TURNS_DEFAULT).put("worker", worker.into_node());
        edge.or_put("from", NODE_NAME).or_put("to", crate::routing::END);
        flow.put("stations", list(top.at, [station.into_node()])).put("edges", list(top.at, [edge.into_node()]));
    }
}
