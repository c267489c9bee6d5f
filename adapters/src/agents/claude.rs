//! Claude Code: `claude -p`, which prints a JSON event a line.

use std::collections::BTreeMap;

use conduit_engine::harness::{Account, Errand, Event, Harness, Launch, Reader, Trouble};
use conduit_flow::{Definition, HarnessKind, Key, Shape, Traits};
use conduit_store::{Millis, Usage};
use serde_json::{Value, json};

use super::{count, text, texts, trouble_of_status};

const MODES: &[&str] = &["dontAsk", "acceptEdits", "default", "auto", "plan", "bypassPermissions"];
const VARIABLES: [&str; 4] =
    ["ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN", "CLAUDE_CODE_OAUTH_TOKEN", "ANTHROPIC_BASE_URL"];
const READING_TOOLS: [&str; 4] = ["Read", "Grep", "Glob", "Bash"];
const WRITING_TOOLS: [&str; 2] = ["Edit", "Write"];
/// The other built-in tools that would want a person's approval.
const FURTHER_TOOLS: [&str; 5] = ["NotebookEdit", "WebFetch", "WebSearch", "Skill", "Monitor"];
/// The plugin in which a named agent's stored definition is handed over.
const PLUGIN: &str = "conduit";

pub const KIND: HarnessKind = HarnessKind {
    name: "claude",
    aliases: &["claude-headless"],
    keys: &[
        Key("max_turns", Shape::Count, "Claude: model calls in one invocation"),
        Key("allowed_tools", Shape::Texts, "Claude: its only tools, which it may use without asking"),
        Key("disallowed_tools", Shape::Texts, "Claude: tools or rules that are denied"),
        Key("permission_mode", Shape::Choice(MODES), "Claude: `dontAsk` by default; `plan` is read-only"),
        Key("trust_project", Shape::Flag, "Load the workspace's own settings, hooks and MCP servers"),
    ],
    vet: |settings| {
        Ok(Traits {
            program: Some("claude".to_owned()),
            variables: VARIABLES.map(String::from).into(),
            needs_model: false,
            loads_plugins: true,
            project_dir: Some(".claude".to_owned()),
            read_only: settings.get("permission_mode").is_some_and(|mode| mode == "plan"),
            limits_tools: true,
            tools: settings.get("allowed_tools").and_then(|tools| serde_json::from_value(tools.clone()).ok()),
            reports_usage: true,
            reports_cost: true,
            cache_percents: Some([10, 200]),
        })
    },
};

pub struct Adapter;

impl Harness for Adapter {
    fn launch(&self, errand: &Errand) -> Result<Launch, String> {
        let (profile, settings) = (errand.profile, Value::from(errand.profile.vetted.settings.clone()));
        // Partial messages keep a long reply from looking like a stall, and hold the usage if no result comes.
        let mut args: Vec<String> = ["-p", "--output-format", "stream-json", "--verbose", "--include-partial-messages"]
            .map(String::from)
            .into();
        if settings["trust_project"] != true {
            args.extend(["--setting-sources=user", "--strict-mcp-config"].map(String::from));
        }
        let (existing, approved) = tools(errand, &settings);
        let (agent, files) = profile.definition.as_ref().map(as_plugin).unzip();
        let options = [
            ("permission-mode", Some(settings["permission_mode"].as_str().unwrap_or(MODES[0]).to_owned())),
            ("tools", existing),
            ("allowedTools", Some(approved).filter(|it| !it.is_empty())),
            ("disallowedTools", settings.get("disallowed_tools").map(|it| texts(it).join(","))),
            ("model", profile.model.clone()),
            ("max-turns", settings.get("max_turns").map(Value::to_string)),
            ("max-budget-usd", errand.usd_max.map(|usd| f64::from(usd).to_string())),
            ("resume", errand.session.map(str::to_owned)),
            ("agent", agent),
        ];
        let own_plugin = files.is_some().then_some(errand.files_dir);
        let plugins = profile.plugin_dirs.iter().map(|dir| dir.as_path()).chain(own_plugin);
        let plugins = plugins.map(|dir| ("plugin-dir", Some(dir.display().to_string())));
        // Joined by `=`, a value cannot be taken for a flag, nor a list run on into the next argument.
        args.extend(
            options.into_iter().chain(plugins).filter_map(|(flag, value)| Some(format!("--{flag}={}", value?))),
        );
        let state = errand.state_dir.display().to_string();
        let env = vec![
            ("CLAUDE_CONFIG_DIR", state.clone()),
            ("CLAUDE_CODE_TMPDIR", errand.env.get("TMPDIR").cloned().unwrap_or(state)),
            ("CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "1".to_owned()),
            // Its own ten would take minutes over a wrong key, and hold a slot that a parked card gives up.
            ("CLAUDE_CODE_MAX_RETRIES", "2".to_owned()),
        ];
        // It would take that for one of its own commands.
        let lead = if errand.prompt.trim_start().starts_with('/') { "The task:\n" } else { "" };
        Ok(Launch { args, env, stdin: Some(format!("{lead}{}", errand.prompt)), files: files.unwrap_or_default() })
    }

    fn reader(&self, _: &Errand) -> Box<dyn Reader> {
        Box::<Stream>::default()
    }
}

/// The tools that exist, unless all do, and those that need no approval. A rule such as `Bash(git *)` is in both.
fn tools(errand: &Errand, settings: &Value) -> (Option<String>, String) {
    let writing = WRITING_TOOLS.into_iter().filter(|_| !errand.read_only);
    let usual = READING_TOOLS.into_iter().chain(writing).map(String::from);
    let listed = errand.profile.tools.clone().or_else(|| settings.get("allowed_tools").map(texts));
    if errand.profile.has_unrestricted_tools {
        let all = usual.chain(FURTHER_TOOLS.map(String::from)).chain(listed.unwrap_or_default());
        return (None, Vec::from_iter(all).join(","));
    }
    let approved = listed.unwrap_or_else(|| usual.collect());
    let names: Vec<&str> = approved.iter().filter_map(|rule| rule.split('(').next()).collect();
    (Some(names.join(",")), approved.join(","))
}

/// The agent's name there, and the plugin's files.
fn as_plugin(definition: &Definition) -> (String, Vec<(std::path::PathBuf, String)>) {
    let stem = definition.name.rsplit(':').next().unwrap_or_default();
    let mut lines = definition.text.lines();
    let has_front_matter = lines.next().is_some_and(|line| line.trim_end() == "---");
    let mut front_matter = lines.take_while(|line| has_front_matter && line.trim_end() != "---");
    let name = front_matter.find_map(|line| line.strip_prefix("name:")).map(|it| it.trim().trim_matches(['"', '\'']));
    let text = definition.text.replace("${CLAUDE_PLUGIN_ROOT}", &definition.origin.to_string_lossy());
    let manifest = (".claude-plugin/plugin.json".into(), json!({ "name": PLUGIN }).to_string());
    (format!("{PLUGIN}:{}", name.unwrap_or(stem)), vec![manifest, (format!("agents/{stem}.md").into(), text)])
}

#[derive(Default)]
struct Stream {
    account: Account,
    /// Of the messages since the last result, by id. Several events repeat each.
    unreported: BTreeMap<String, Usage>,
    /// Of the last message.
    error: String,
    /// The limit that has refused it, if any has.
    cap: Option<Value>,
}

impl Reader for Stream {
    fn take(&mut self, line: &str) -> Vec<Event> {
        let event: Value = serde_json::from_str(line).unwrap_or_default();
        let blocks = event["message"]["content"].as_array().into_iter().flatten();
        match (event["type"].as_str().unwrap_or_default(), event["subtype"].as_str()) {
            ("system", Some("init")) => {
                self.account.session = event["session_id"].as_str().map(str::to_owned);
                self.account.model = event["model"].as_str().map(str::to_owned);
            }
            ("system", Some("permission_denied")) => return vec![Event::Denied(text(&event["tool_name"]))],
            ("system", Some("api_retry")) => return vec![Event::Said(format!("retrying: {}", text(&event["error"])))],
            ("stream_event", _) => {
                let (id, inner) = (&event["api_message_id"], &event["event"]);
                self.tally(&inner["message"]["id"], &inner["message"]["usage"]);
                self.tally(id, &inner["usage"]);
            }
            ("assistant", _) => {
                self.tally(&event["message"]["id"], &event["message"]["usage"]);
                self.error = text(&event["error"]);
                return blocks.filter_map(event_of).collect();
            }
            ("user", _) => return blocks.filter_map(event_of).collect(),
            ("rate_limit_event", _) => {
                self.cap = Some(event["rate_limit_info"].clone()).filter(|info| info["status"] == "rejected");
            }
            ("result", _) => self.conclude(&event),
            _ => {}
        }
        Vec::new()
    }

    fn finish(mut self: Box<Self>, _: Option<i32>) -> Account {
        for usage in std::mem::take(&mut self.unreported).into_values().filter(|usage| usage.total() > 0) {
            self.account.usage = Some(self.account.usage.unwrap_or_default() + usage);
            // It went on after its last result, if it gave any.
            (self.account.cost_usd, self.account.ending) = (None, None);
        }
        self.account
    }
}

fn event_of(block: &Value) -> Option<Event> {
    match block["type"].as_str()? {
        "text" => Some(Event::Said(text(&block["text"]))),
        "tool_use" => Some(Event::Called(text(&block["name"]), block["input"].to_string())),
        "tool_result" => Some(Event::Returned(match &block["content"] {
            Value::Array(parts) => parts.iter().map(|part| text(&part["text"])).collect(),
            whole => text(whole),
        })),
        _ => None,
    }
}

impl Stream {
    fn tally(&mut self, id: &Value, usage: &Value) {
        let Some(id) = id.as_str().filter(|_| usage.is_object()) else { return };
        let known = self.unreported.entry(id.to_owned()).or_default();
        for (known, key) in [
            (&mut known.input_tokens, "input_tokens"),
            (&mut known.cache_read_tokens, "cache_read_input_tokens"),
            (&mut known.cache_write_tokens, "cache_creation_input_tokens"),
            (&mut known.output_tokens, "output_tokens"),
        ] {
            *known = count(&usage[key]).max(*known);
        }
    }

    fn conclude(&mut self, result: &Value) {
        // A version that has the first includes a resumed session's past in `modelUsage` and `total_cost_usd`.
        let (models, before, cost) = match result["model_usage_since_last_result"].as_object() {
            Some(models) => {
                let cost =
                    models.values().map(|it| it["costUSD"].as_f64()).chain([self.account.cost_usd.or(Some(0.0))]);
                (Some(models), self.account.usage, cost.sum())
            }
            None => (result["modelUsage"].as_object(), None, result["total_cost_usd"].as_f64()),
        };
        let by_model = models.into_iter().flatten().map(|(_, it)| Usage {
            input_tokens: count(&it["inputTokens"]),
            cache_read_tokens: count(&it["cacheReadInputTokens"]),
            cache_write_tokens: count(&it["cacheCreationInputTokens"]),
            output_tokens: count(&it["outputTokens"]),
        });
        let mut usage = by_model.fold(before.unwrap_or_default(), |sum, usage| sum + usage);
        self.unreported.clear();
        if usage.total() == 0 {
            // It leaves out subagents, so it is the last resort.
            self.tally(&json!(""), &result["usage"]);
            usage = self.unreported.remove("").unwrap_or_default();
        }
        (self.account.usage, self.account.cost_usd) = (Some(usage), cost);
        let has_succeeded = result["subtype"] == "success" && result["is_error"] != true;
        self.account.ending = Some(if has_succeeded { Ok(text(&result["result"])) } else { Err(self.trouble(result)) });
    }

    fn trouble(&self, result: &Value) -> Trouble {
        let why = result["result"].as_str().map_or_else(|| texts(&result["errors"]).join("; "), str::to_owned);
        let why = if why.is_empty() { text(&result["subtype"]) } else { why };
        let starts = |phrases: &[&str]| phrases.iter().any(|phrase| why.starts_with(phrase));
        match (&self.cap, self.error.as_str(), result["api_error_status"].as_u64()) {
            _ if result["subtype"] != "success" => Trouble::Failed(why),
            (Some(cap), ..) if cap["errorCode"] == "credits_required" => Trouble::NoCredit(why),
            (_, error, _) if error == "billing_error" || starts(&["Credit balance"]) => Trouble::NoCredit(why),
            (_, error, _) if error == "authentication_failed" || starts(&["Not logged in", "Invalid API key"]) => {
                Trouble::BadKey(why)
            }
            (Some(cap), ..) => {
                Trouble::Capped(why, cap["resetsAt"].as_i64().map(|seconds: Millis| seconds.saturating_mul(1000)))
            }
            (_, error, _) if error == "rate_limit" || starts(&["You've hit your"]) => Trouble::Capped(why, None),
            (_, _, Some(status)) => trouble_of_status(status, why),
            (_, error, _) if error == "server_error" || starts(&["API Error: Connection"]) => Trouble::Unavailable(why),
            _ => Trouble::Failed(why),
        }
    }
}
