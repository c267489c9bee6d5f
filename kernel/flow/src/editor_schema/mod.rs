//! JSON Schemas of `flow.yaml` and `conduit.yaml`, for editors to complete and explain keys.
//!
//! A key is one row: its name, its shape and what it means. `tests/schemas.rs` asks the loader for the keys and choices
//! of every place named here, and fails on any difference. Which keys go together is left to the loader.

mod channels;
mod forge;
mod graph;
mod profile;
mod shapes;
mod station;

use serde_json::{Value, json};

use crate::load::Vendors;
use shapes::{anything, choice, count, either, flag, list, map, number, object, text};

pub fn flow(vendors: Vendors) -> Value {
    let channels = object([
        ("ingress", list(channels::ingress(vendors)), "What starts a run"),
        ("egress", list(channels::egress(vendors)), "Where a run's messages go"),
    ]);
    let mut top = object([
        ("flow", text(), "The flow's name"),
        ("flow_version", count(), "Part of every checkpoint's stamp"),
        ("project_root", text(), "What commands see in their workspace; by default the flow's directory"),
        ("prerequisites", list(text()), "Debian packages that the commands need, which `conduit doctor` checks"),
        ("agents", map(profile::profile(vendors)), "Profiles of agent programs, by name"),
        ("stations", list(station::station(vendors)), "The steps, starting with the first"),
        ("terminal_lanes", list(choice(&["done", "scrap", "hold"])), "The endings that `next` may name"),
        ("state", graph::state(), "Typed values that stations write and edges read"),
        ("edges", graph::edges(), "Where a card goes after each station; the first that applies is taken"),
        ("entry", text(), "With `edges`: the first station, or `__start__`"),
        ("workspace", object([("root", text(), "Holds a directory for each ticket")]), "Where tickets are worked on"),
        ("hooks", hooks(), "Shell scripts that fill and tend a workspace, which then starts empty"),
        ("budgets", budgets(), "Limits on tokens, dollars and time"),
        ("cost_budget", cost_budget(), "Limits on dollars that fail a station instead of halting the run"),
        ("defaults", defaults(), "Settings for all stations"),
        ("security", security(), "What commands may touch"),
        ("caches", list(text()), "Variables that each name a writable directory shared by the flow's runs"),
        ("max_concurrent_runs", count(), "This flow's runs at once"),
        ("forge", forge::forge(), "Where the code and its pull requests are; by default as in the manifest"),
        ("channels", channels, "The ways in and out"),
        ("output", object([("tag_assets", flag(), "Give each card an asset id")]), "Settings for results"),
    ]);
    top["required"] = json!(["flow", "stations"]);
    document("Conduit flow", top)
}

pub fn manifest(vendors: Vendors) -> Value {
    let protocols: Vec<&str> = vendors.model_protocols.iter().map(|protocol| protocol.name).collect();
    let provider = object([
        ("type", choice(&protocols), "The API that it speaks"),
        ("base_url", text(), "A URL, or `env:NAME`"),
        ("api_key_env", text(), "The secret that holds its key"),
        ("requests_per_minute", count(), "Shared by all runs"),
        ("burst", count(), "Requests that may go out at once"),
        ("reports_cost", flag(), "Its replies say what they cost, so its models need no price"),
    ]);
    let price = object([
        ("input", number(), "Dollars for a million tokens sent"),
        ("output", number(), "Dollars for a million tokens received"),
        ("cache_read", number(), "Dollars for a million tokens read from the cache"),
        ("cache_write", number(), "Dollars for a million tokens written to the cache"),
        ("image", number(), "Dollars for one image"),
    ]);
    let served = object([
        ("path", text(), "The flow's file or directory"),
        ("workflow", text(), "The same as `path`"),
        ("enabled", flag(), "False leaves it out"),
        ("label", text(), "The same as `labels`"),
        ("assignee", text(), "In place of its tracker's `assignee`"),
        ("labels", list(text()), "In place of its tracker's `required_labels`"),
    ]);
    let top = object([
        ("flows", map(either(text(), served)), "The path of each flow, by the name that it is served under"),
        ("runtime_dir", text(), "The listener's home, unless `--home` names one"),
        ("global_alert_channel", text(), "For the alerts of flows that name no channel"),
        ("max_concurrent_runs", count(), "Runs at once, over all flows"),
        ("providers", map(provider), "Where models are served, by name"),
        ("prices", map(price), "By `provider/model` or by model"),
        ("budgets", object([("daily", daily(), "All flows since midnight UTC")]), "Limits over all flows"),
        ("forge", forge::forge(), "For the flows that name none"),
        ("retention", retention(), "How long things are kept"),
    ]);
    document("Conduit manifest", top)
}

fn document(title: &str, mut top: Value) -> Value {
    top["$schema"] = json!("http://json-schema.org/draft-07/schema#");
    top["title"] = json!(title);
    top
}

fn retention() -> Value {
    object([
        ("workspace_days", number(), "Workspaces and logs; 7 by default"),
        ("history_days", number(), "Journals, payloads and messages; 30 by default"),
        ("dedup_days", number(), "The ids of events; 30 by default"),
        ("subject_days", number(), "A keyed run's pass counter and spend; 730 by default"),
        ("max_size_mb", count(), "Past this size of the home, things go early; 10240 by default"),
    ])
}

fn hooks() -> Value {
    object([
        ("after_create", text(), "Once, in the new workspace; a failure ends the pass"),
        ("before_run", text(), "As each pass begins; a failure ends the pass"),
        ("after_run", text(), "As each pass ends"),
        ("before_remove", text(), "When the ticket has reached a terminal state"),
        ("timeout_ms", count(), "For each hook; 60000 by default"),
        ("env", either(list(text()), map(anything())), "More variables for the hooks"),
    ])
}

fn daily() -> Value {
    object([("max_cost_usd", number(), "Past this, runs wait for midnight")])
}

fn budgets() -> Value {
    let spending =
        |other| object([("max_tokens", count(), "Tokens in and out"), ("max_cost_usd", number(), "Dollars"), other]);
    let weights = object([("cache_read", number(), "From 0 to 1"), ("cache_creation", number(), "From 0 to 2")]);
    object([
        ("run", spending(("wall_clock_minutes", number(), "For each pass; 10 by default")), "All passes of a run"),
        ("per_wave", spending(("max_dispatches", count(), "Stations started")), "All children of a card"),
        ("per_card", spending(("max_execution_attempts", count(), "For each visit; 4 by default")), "One card"),
        ("daily", daily(), "All the flow's runs since midnight UTC"),
        ("liveness", object([("no_progress_minutes", number(), "3 by default")]), "When a kernel counts as frozen"),
        ("max_node_visits", count(), "With `edges`: the stations that one pass may go through"),
        ("token_weights", weights, "What a cached token counts for"),
    ])
}

fn cost_budget() -> Value {
    object([
        ("enabled", flag(), "False switches the three off"),
        ("per_node_usd", number(), "One visit to a station"),
        ("per_run_usd", number(), "One pass"),
        ("per_process_usd", number(), "All the flow's tickets since the listener started"),
    ])
}

fn defaults() -> Value {
    object([
        ("cap_policy", station::cap_policy(), "What becomes of a card that is out of reworks"),
        ("on_dep_scrap", choice(&["hold", "scrap"]), "What becomes of a child whose dependency is scrapped"),
        ("concurrency", count(), "Stations at work at once in one run"),
        ("workspace", choice(&["per_run", "git", "shared"]), "Links to the project, a clone of it, or the project"),
        ("enforce_owned_paths", flag(), "A child may write only its owned paths"),
        ("max_loop_iterations", count(), "The budget of an edge that leads back, 3 by default"),
        ("skill_content_max_bytes", count(), "The most that one call's skills may hold"),
    ])
}

fn security() -> Value {
    let bash = object([
        ("allow", list(text()), "The only programs that stations may name and agents may run"),
        ("deny_shell_metachars", flag(), "True refuses them in commands too; false gives agents a shell"),
    ]);
    object([
        ("writable", list(text()), "Paths outside the workspace that commands may write"),
        ("readable", list(text()), "More paths that can be read under the Law"),
        ("network_egress", station::network(), "Whether commands have the network"),
        ("bash", bash, "What may be run"),
        ("unconfined", flag(), "Run commands with all of Conduit's own rights"),
    ])
}
