//! A station's `worker`, and a gate's `critic`.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use super::Context;
use crate::cursor::{Cursor, Fields};
use crate::model::{Artifact, Command, Cwd, EnvValue, HostPath, Work};
use crate::names::RelPath;
use crate::problem::Code;
use crate::template::Template;

const TIMEOUT_DEFAULT: Duration = Duration::from_secs(600);
const COMMAND_KEYS: &[&str] = &["kind", "role", "command", "args", "cwd", "env", "timeout_seconds", "network_egress"];
const TEMPLATE_KEYS: &[&str] = &["kind", "role", "builtin", "template", "template_file"];
const MODEL_KINDS: &[&str] = &["transform", "harness", "agentic", "subflow"];
const SHELL_METACHARS: &[char] = &['|', '&', ';', '<', '>', '$', '`', '(', ')', '\n'];

pub(super) struct Worker {
    pub role: Option<String>,
    pub work: Work,
}

/// `network` is the station's setting, which the worker's own may override.
pub(super) fn read(at: Cursor, inputs: &[Artifact], network: bool, context: &Context) -> Option<Worker> {
    let fields = at.mapping()?;
    if let Some(kind) = fields.get("kind") {
        let name = kind.text()?;
        if MODEL_KINDS.contains(&name) {
            return kind.unsupported(format_args!("`{name}` workers"));
        }
        kind.choice(&[("deterministic", ())]);
    } else if let Some(model) = fields.get("model") {
        return model.unsupported("workers and critics that call a model");
    }
    let role = fields.get("role").and_then(Cursor::text).map(str::to_owned);
    let work = match fields.get("builtin") {
        Some(builtin) => {
            fields.check_keys(TEMPLATE_KEYS, &[]);
            builtin.choice(&[("template", ())])?;
            let at = fields.one_of(&["template", "template_file"])?;
            Work::Template(template(at, at.name == "template_file", inputs, context)?)
        }
        None => {
            fields.check_keys(COMMAND_KEYS, &[]);
            Work::Command(command(fields, network, context)?)
        }
    };
    Some(Worker { role, work })
}

pub(super) fn template(at: Cursor, names_a_file: bool, inputs: &[Artifact], context: &Context) -> Option<Template> {
    let text = match (names_a_file, at.text()?) {
        (false, text) => text.to_owned(),
        (_, name) => match context.template_file(name) {
            Ok(text) => text,
            Err(error) => {
                let fix = "give the path from the flow file's directory";
                return at.fail(Code::UnreadableFile, format!("cannot read `{name}`: {error}"), fix);
            }
        },
    };
    Template::parse(&text, inputs)
        .map_or_else(|why| at.fail(Code::InvalidTemplate, "the template is not valid Liquid", why), Some)
}

fn command(fields: Fields, network: bool, context: &Context) -> Option<Command> {
    let token = |at: Cursor| {
        let text = at.verbatim()?;
        if context.deny_shell_metachars && text.contains(SHELL_METACHARS) {
            let fix = "move it into a script, or turn off `security.bash.deny_shell_metachars`";
            at.report(Code::CommandNotAllowed, "this holds a shell metacharacter", fix);
        }
        Some(text.to_owned())
    };
    let args: Vec<String> = fields.list("args").into_iter().filter_map(token).collect();
    let cwd = fields.get("cwd").and_then(Cursor::text).map(Path::new).and_then(cwd);
    let env = fields.get("env").map(env).unwrap_or_default();
    let timeout = fields.get("timeout_seconds").and_then(|at| at.duration(Duration::from_secs(1)));
    let network = fields.get("network_egress").and_then(allows_network).unwrap_or(network);

    let at = fields.require("command").filter(|at| at.text().is_some())?;
    let program = token(at)?;
    if context.allowed_commands.as_ref().is_some_and(|allowed| !allowed.contains(&program)) {
        let message = format!("`{program}` is not in `security.bash.allow`");
        at.report(Code::CommandNotAllowed, message, "add it to that list");
    }
    let on_disk = || context.project_root.join(&program).exists();
    if context.vendors.is_some() && program.contains(' ') && !on_disk() {
        at.expected::<()>("one program", "there is no shell: name the program here and list its arguments in `args`");
    }

    let script = |token: &String| {
        let path = match &cwd {
            Some(Cwd::Outside(_)) => return None,
            Some(Cwd::Inside(dir)) => dir.as_path().join(token),
            None => token.into(),
        };
        let path = RelPath::normalise(&path).ok()?;
        context.script_digest(&path).map(|digest| (path, digest))
    };
    let scripts = std::iter::once(&program).chain(&args).filter_map(script).collect();
    Some(Command { program, args, cwd, env, scripts, timeout: timeout.unwrap_or(TIMEOUT_DEFAULT), network })
}

fn cwd(path: &Path) -> Option<Cwd> {
    match RelPath::normalise(path) {
        _ if path == Path::new(".") => None,
        Ok(inside) if !path.starts_with("~") => Some(Cwd::Inside(inside)),
        _ => Some(Cwd::Outside(HostPath(path.to_owned()))),
    }
}

/// A mapping of names to values, or a list of `NAME` and `NAME=value`. A name without a value is passed on from the
/// service's environment, and `env:OTHER` passes `OTHER` on under this name.
fn env(at: Cursor) -> BTreeMap<String, EnvValue> {
    let variable = |at: Cursor, name: &str, value: Option<&str>| {
        let value = match value.map(|value| (value, value.strip_prefix("env:"))) {
            None => EnvValue::From(name.to_owned()),
            Some((_, Some(other))) => EnvValue::From(variable_name(at, other)?),
            Some((value, None)) => EnvValue::Literal(value.to_owned()),
        };
        Some((settable_variable(at, name)?, value))
    };
    if at.is_map() {
        let entry = |at: Cursor| variable(at, at.name, if at.is_null() { None } else { Some(at.verbatim()?) });
        return at.entries().into_iter().filter_map(entry).collect();
    }
    let item = |at: Cursor| {
        let text = at.text()?;
        text.split_once('=').map_or_else(|| variable(at, text, None), |(name, value)| variable(at, name, Some(value)))
    };
    at.items().into_iter().filter_map(item).collect()
}

/// The message leaves the value out, in case it is a secret typed where its variable's name belongs.
pub(super) fn variable_name(at: Cursor, name: &str) -> Option<String> {
    let valid =
        name.starts_with(|c: char| !c.is_ascii_digit()) && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
    valid.then(|| name.to_owned()).or_else(|| {
        at.fail(Code::InvalidValue, "this is not the name of an environment variable", "use letters, digits and `_`")
    })
}

pub(super) fn settable_variable(at: Cursor, name: &str) -> Option<String> {
    if name.starts_with("CONDUIT_") {
        return at.fail(Code::InvalidValue, format!("`{name}` is reserved"), "choose a name without `CONDUIT_`");
    }
    variable_name(at, name)
}

pub(super) fn allows_network(at: Cursor) -> Option<bool> {
    at.choice(&[("allow", true), ("deny", false)])
}
