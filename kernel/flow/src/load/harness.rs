//! A worker or a critic that is another maker's agent program. [`super::profiles`] reads what it names.

use std::path::{Path, PathBuf};
use std::time::Duration;

use super::agent::{self, Terms};
use super::profiles::Stated;
use super::worker::Post;
use super::{Context, call, texts};
use crate::agent::{Agent, Runner};
use crate::cursor::{Cursor, Fields};
use crate::harness::{Definition, Profile};
use crate::names::sha256_hex;
use crate::problem::Code;

const OWN_KEYS: &[&str] = &["harness", "tools", "unrestricted_tools", "agent", "idle_timeout_seconds"];
const TIMEOUT_DEFAULT: Duration = Duration::from_secs(1800);
/// Symphony's and Conductor's.
const WORKFLOW_TIMEOUT_DEFAULT: Duration = Duration::from_secs(3600);
const WORKFLOW_SILENCE_DEFAULT: Duration = Duration::from_secs(300);
/// Stands for the model in the ledger until the program says which it chose.
const MODEL_UNSTATED: &str = "default";

pub(super) fn keys() -> Vec<&'static str> {
    let prompting = call::KEYS.iter().filter(|key| !["provider", "params"].contains(key));
    prompting.chain(agent::KEYS).chain(OWN_KEYS).copied().collect()
}

pub(super) fn read(fields: Fields, post: &Post, context: &Context) -> Option<Agent> {
    let at = fields.require("harness")?;
    let Stated { mut profile, env, agent, timeout, read_only } = context.profile(at)?;
    let traits = &profile.vetted.traits;
    profile.model = fields.text("model").or(profile.model);
    profile.tools = fields.get("tools").map(|at| texts(at.items()));
    profile.has_unrestricted_tools = fields.flag("unrestricted_tools");
    if let Some(at) = fields.get("tools").filter(|_| !traits.limits_tools && !profile.has_unrestricted_tools) {
        let fix = "remove `tools`, or accept that with `unrestricted_tools: true`";
        at.report(Code::ConflictingKeys, format!("`{}` cannot be held to a list of tools", profile.name), fix);
    }
    if let Some(at) = post.station.get("image_inputs").filter(|_| !post.judges) {
        at.report(Code::ConflictingKeys, "a harness opens images itself", "list them in `inputs`");
    }
    if traits.needs_model && profile.model.is_none() {
        let problem = format!("the arguments of `{}` hold `{{{{ model }}}}`", profile.name);
        at.report(Code::MissingKey, problem, "set `model`, here or in the profile");
    }
    if let Some(at) = fields.get("read_only").filter(|at| read_only && !post.judges && at.flag() == Some(false)) {
        let fix = "remove the key, or use a profile that may write";
        at.report(Code::ConflictingKeys, format!("the profile `{}` is read-only", profile.name), fix);
    }
    let idle = fields.get("idle_timeout_seconds").and_then(|at| at.pause(Duration::from_secs(1)));
    let is_workflow = context.settings_as_written.is_some();
    let usual_silence = is_workflow.then_some(WORKFLOW_SILENCE_DEFAULT);
    profile.silence_max = idle.or(profile.silence_max).or(usual_silence).filter(|it| !it.is_zero());
    if let Some(name) = fields.text("agent").or(agent) {
        profile.definition = definition(fields.get("agent").unwrap_or(at), name, &profile, context);
    } else if !traits.loads_plugins && !profile.plugin_dirs.is_empty() {
        let problem = format!("`{}` loads no plugins, and no agent is named from its `plugin_dirs`", profile.name);
        at.report(Code::ConflictingKeys, problem, "name an `agent`, or use a profile without `plugin_dirs`");
    }

    // Every profile of a provider without a program of its own is another maker's, with its own prices and limits.
    let provider = if traits.program.is_some() { &profile.vetted.provider } else { &profile.name };
    let model = profile.model.as_deref().unwrap_or(MODEL_UNSTATED);
    if context.needs_prices && !traits.can_price(&context.source.borrow().models, provider, model) {
        let fix = match traits.reports_usage {
            true => "name its `model`, and list that under `prices` in conduit.yaml",
            false => "tell its profile where the program prints its cost or its tokens",
        };
        at.report(Code::UnpricedModel, format!("a dollar budget applies, and `{}` reports no cost", profile.name), fix);
    }
    let route = Some((provider.clone(), model.to_owned()));
    let usual_timeout = if is_workflow { WORKFLOW_TIMEOUT_DEFAULT } else { TIMEOUT_DEFAULT };
    let terms = Terms { route, timeout: timeout.unwrap_or(usual_timeout), read_only, network: true };
    let mut agent = agent::read(fields, post, Runner::Harness(Box::new(profile)), terms, context)?;
    agent.env = env.into_iter().chain(agent.env).collect();
    Some(agent)
}

/// `NAME` or `PLUGIN:NAME`. The text is stored with the flow, so what runs is what was stamped.
fn definition(at: Cursor, name: String, profile: &Profile, context: &Context) -> Option<Definition> {
    let (plugin, stem) = name.rsplit_once(':').map_or((None, &*name), |(plugin, stem)| (Some(plugin), stem));
    if stem.is_empty() || !stem.chars().all(|c| c.is_alphanumeric() || "-_".contains(c)) {
        return at.fail(Code::InvalidValue, format!("`{name}` is not an agent's name"), "write its file's name alone");
    }
    let in_project = profile.vetted.traits.project_dir.iter().map(|dir| context.project_root.join(dir));
    let own = in_project.chain([context.project_root.clone()]).filter(|_| plugin.is_none());
    let places: Vec<PathBuf> = profile.plugin_dirs.iter().cloned().chain(own).collect();
    let file = |dir: &Path| dir.join("agents").join(format!("{stem}.md"));
    let mut found = Vec::new();
    for dir in &places {
        match context.file(file(dir)) {
            Ok(text) => found.push((dir, text)),
            Err(why) if why.kind() == std::io::ErrorKind::NotFound => {}
            Err(why) => {
                return at.fail(Code::UnreadableFile, format!("cannot read {}", file(dir).display()), why.to_string());
            }
        }
    }
    if let Some(plugin) = plugin.filter(|plugin| found.iter().any(|(dir, _)| dir.ends_with(plugin))) {
        found.retain(|(dir, _)| dir.ends_with(plugin));
    }
    let listed = |dirs: Vec<&PathBuf>| Vec::from_iter(dirs.iter().map(|dir| file(dir).display().to_string()));
    match found.as_slice() {
        [(dir, text)] => {
            Some(Definition { sha256: sha256_hex(text), text: text.clone(), origin: (*dir).clone(), name })
        }
        [] => {
            let fixes = listed(places.iter().collect()).into_iter().map(|path| format!("write {path}, or "));
            let fix = fixes.collect::<String>() + "add its plugin to the profile's `plugin_dirs`";
            at.fail(Code::UnreadableFile, format!("the agent `{name}` has no definition"), fix)
        }
        several => {
            let files = listed(several.iter().map(|(dir, _)| *dir).collect()).join(" and ");
            let fix = "write `DIRECTORY:NAME`, with the last part of the plugin's path";
            at.fail(Code::ConflictingKeys, format!("the agent `{name}` is defined in {files}"), fix)
        }
    }
}
