//! `tracker`, `polling`, `handoff` and most of `agent`, which together make one ingress.

use super::Translator;
use super::tree::{Mapping, list, put_seconds};
use crate::cursor::Fields;
use crate::problem::Code;

pub(super) const AGENT_KEYS: [&str; 4] =
    ["max_attempts", "max_concurrent_agents", "max_concurrent_agents_by_state", "max_retry_backoff_ms"];
/// The same as in the ingress.
const SHARED_KEYS: &[&str] = &[
    "kind",
    "active_states",
    "terminal_states",
    "blocker_guard_states",
    "assignee",
    "failure_status",
    "wake",
    "when",
    "max_passes",
];
const LABEL_KEYS: [&str; 3] = ["required_labels", "labels", "label"];
const STATE_KEYS: [&str; 2] = ["rework_states", "other_states"];
/// They may stand directly under `tracker`.
const PROVIDER_KEYS: &[&str] = &[
    "project_slug",
    "api_key",
    "endpoint",
    "repo",
    "token",
    "app_id",
    "private_key",
    "api_url",
    "project_key",
    "base_url",
    "email",
    "api_token",
];

impl Translator<'_> {
    pub(super) fn ingress(&self, top: Fields, agent: Fields, graph: Option<Fields>) -> Option<Mapping> {
        let (polling, handoff) =
            (top.section("polling", &["interval_ms"], &[]), top.section("handoff", &["states"], &[]));
        let writes = graph.and_then(|graph| graph.get("tracker_writes"));
        let Some(at) = (if graph.is_some() { top.get("tracker") } else { top.require("tracker") }) else {
            let others = [polling.get("interval_ms"), handoff.get("states"), writes];
            for at in AGENT_KEYS.map(|key| agent.get(key)).into_iter().chain(others).flatten() {
                at.report(
                    Code::ConflictingKeys,
                    format!("`{}` needs a `tracker`", at.name),
                    "add one, or remove the key",
                );
            }
            return None;
        };
        let tracker =
            at.fields(&[SHARED_KEYS, &LABEL_KEYS, &STATE_KEYS, PROVIDER_KEYS, &["provider"]].concat(), &[])?;
        let provider = tracker.get("provider").and_then(|at| at.mapping()).unwrap_or(Fields::none(at));
        for at in PROVIDER_KEYS.iter().chain(&["assignee"]).filter_map(|key| provider.get(key).and(tracker.get(key))) {
            at.report(Code::DuplicateKey, format!("`{}` is under `provider` too", at.name), "keep one of the two");
        }

        let mut ingress = Mapping::at(at);
        ingress.or_put("type", "tracker").copy(tracker, SHARED_KEYS).copy(provider, &["assignee"]);
        if let Some(graph) = graph {
            ingress.copy(graph, &["tracker_writes"]).or_put("assignee", "me");
        }
        ingress
            .within("provider", |it| _ = it.copy_where(provider, |key| key != "assignee").copy(tracker, PROVIDER_KEYS));
        if LABEL_KEYS.iter().any(|key| tracker.get(key).is_some()) {
            self.renames.put(&mut ingress, "required_labels", tracker.one_of(&LABEL_KEYS));
        }
        let states = STATE_KEYS.iter().flat_map(|key| tracker.list(key)).chain(handoff.list("states"));
        ingress.put("other_states", list(at, states.filter(|at| at.text().is_some()).map(|at| at.node().clone())));
        ingress.copy(agent, &AGENT_KEYS[..3]);
        put_seconds(&mut ingress, "max_retry_backoff_seconds", agent.get(AGENT_KEYS[3]));
        put_seconds(&mut ingress, "interval_seconds", polling.get("interval_ms"));
        Some(ingress)
    }
}
