//! A worker or a critic that is an agent.

use std::time::Duration;

use super::worker::{self, Post};
use super::{Context, call, output_schema};
use crate::agent::{Agent, Runner, Tool, ToolCalling, ToolLoop};
use crate::cursor::{Cursor, Fields};
use crate::problem::Code;
use crate::work::Form;

pub(super) const KEYS: &[&str] = &["read_only", "env", "network_egress"];
pub(super) const LOOP_KEYS: &[&str] = &["tools", "tool_calling", "max_turns", "max_tokens", "bash"];
const TIMEOUT_DEFAULT: Duration = Duration::from_secs(1800);
const COMMAND_TIMEOUT_DEFAULT: Duration = Duration::from_secs(120);
const TURNS_DEFAULT: u32 = 50;
const TURNS_MAX: u32 = 1000;
const TOKENS_DEFAULT: u32 = 2_000_000;

pub(super) fn agentic(fields: Fields, post: &Post, context: &Context) -> Option<Agent> {
    let tool_loop = tool_loop(fields, post.judges || fields.flag("read_only"), context);
    let writes = tool_loop.tools.iter().any(|tool| *tool != Tool::Read);
    for at in fields.get("params").map(Cursor::entries).unwrap_or_default().iter().filter(|at| at.name == "tools") {
        at.report(Code::InvalidValue, "the kernel sets `tools` itself", "remove it from `params`");
    }
    let needless = ["bash", "env", "network_egress"].into_iter().filter(|_| !tool_loop.tools.contains(&Tool::Bash));
    for at in needless.filter_map(|key| fields.get(key)) {
        at.report(Code::ConflictingKeys, format!("`{}` is for programs, and it has no `Bash`", at.name), "remove it");
    }
    if let Some(at) = fields.get("read_only").filter(|at| !writes && at.flag() == Some(false)) {
        at.report(Code::ConflictingKeys, "it has no tool to write with", "add one to `tools`, or remove the key");
    }
    let terms = Terms {
        route: call::route(fields, false, context),
        timeout: TIMEOUT_DEFAULT,
        read_only: !writes,
        network: false,
    };
    read(fields, post, Runner::Loop(tool_loop), terms, context)
}

/// What an agent's runner settles, and the defaults that it has for the rest.
pub(super) struct Terms {
    /// The provider and the model.
    pub route: Option<(String, String)>,
    pub timeout: Duration,
    pub read_only: bool,
    pub network: bool,
}

/// What all agents have in common.
pub(super) fn read(fields: Fields, post: &Post, runner: Runner, terms: Terms, context: &Context) -> Option<Agent> {
    if let Some(at) = fields.get("read_only").filter(|at| post.judges && at.flag() == Some(false)) {
        at.report(Code::ConflictingKeys, "a critic cannot change the work that it judges", "remove the key");
    }
    let read_only = terms.read_only || post.judges || fields.flag("read_only");
    let form = form(fields, post, read_only, context);
    let env = fields.get("env").map(worker::env).unwrap_or_default();
    let network = worker::network(fields, post, terms.network, context);
    let call = call::assemble(fields, post, terms.route, form, terms.timeout, context)?;
    Some(Agent { call, runner, read_only, env, network })
}

/// Of the final answer where that is the result, and otherwise of the first output.
fn form(fields: Fields, post: &Post, read_only: bool, context: &Context) -> Option<Form> {
    if read_only {
        return match call::form(fields, post, context)? {
            Form::Images => fields.at.fail(Code::ConflictingKeys, "a read-only agent makes only text", "let it write"),
            form => Some(form),
        };
    }
    match fields.get("output_schema") {
        Some(at) => post.station.require("outputs").and(output_schema::read(at, context)).map(Some).map(Form::Json),
        None if post.station.get("child_entry").is_some() => Some(Form::Json(output_schema::of_proposal())),
        None => Some(Form::Text),
    }
}

fn tool_loop(fields: Fields, read_only: bool, context: &Context) -> ToolLoop {
    let bash = fields.section("bash", &["allow", "deny_shell_metachars", "timeout_seconds"], &[]);
    let programs = programs(bash, context);
    let denies = bash.get("deny_shell_metachars");
    if let Some(at) = denies.filter(|at| at.flag() == Some(false) && context.denies_metachars == Some(true)) {
        at.report(Code::ConflictingKeys, "`security.bash` denies shell metacharacters", "remove the key there");
    }
    let is_usual = |tool: &Tool| match tool {
        Tool::Read => true,
        Tool::Write | Tool::Edit => !read_only,
        Tool::Bash => !programs.is_empty(),
    };
    let tool = |at: Cursor| match at.choice(&Tool::ALL.map(|tool| (tool.into(), tool)))? {
        Tool::Bash if programs.is_empty() => {
            at.fail(Code::CommandNotAllowed, "Bash has no program to run", "list some in `security.bash.allow`")
        }
        tool => Some(tool),
    };
    let listed: Option<Vec<Tool>> = fields.get("tools").map(|at| at.items().into_iter().filter_map(tool).collect());
    let is_wanted = |tool: &Tool| listed.as_ref().map_or(is_usual(tool), |listed| listed.contains(tool));
    let callings = [("auto", ToolCalling::Auto), ("native", ToolCalling::Native), ("prompted", ToolCalling::Prompted)];
    let command_timeout = bash.get("timeout_seconds").and_then(|at| at.duration(Duration::from_secs(1)));
    ToolLoop {
        tools: Tool::ALL.into_iter().filter(is_wanted).collect(),
        calling: fields.get("tool_calling").and_then(|at| at.choice(&callings)).unwrap_or(ToolCalling::Auto),
        has_shell: denies.and_then(Cursor::flag).or(context.denies_metachars) == Some(false),
        turns_max: fields.get("max_turns").and_then(|at| at.integer(1..=TURNS_MAX)).unwrap_or(TURNS_DEFAULT),
        tokens_max: fields.get("max_tokens").and_then(Cursor::count).unwrap_or(TOKENS_DEFAULT).into(),
        command_timeout: command_timeout.unwrap_or(COMMAND_TIMEOUT_DEFAULT),
        programs,
    }
}

/// The worker's own list, or else the flow's. With neither, there are none.
fn programs(bash: Fields, context: &Context) -> Vec<String> {
    let Some(own) = bash.get("allow") else {
        let innermost = context.allowed_commands.last().into_iter().flatten();
        return innermost.filter(|program| context.allows(program)).cloned().collect();
    };
    // One that is refused stays, so that the lack of it is not reported as well.
    let program = |at: Cursor| at.text().map(|name| worker::allowed(at, name, context).unwrap_or(name.to_owned()));
    own.items().into_iter().filter_map(program).collect()
}
