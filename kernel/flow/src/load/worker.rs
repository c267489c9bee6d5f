//! A station's `worker`, and a gate's `critic`.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use super::{Context, agent, builtin, call, harness, output_schema, subflow};
use crate::cursor::{Cursor, Fields};
use crate::model::{Artifact, Flow, HostPath};
use crate::names::RelPath;
use crate::problem::Code;
use crate::template::Template;
use crate::work::{Command, Cwd, EnvValue, Labour, Work};

const TIMEOUT_DEFAULT: Duration = Duration::from_secs(600);
const COMMAND_KEYS: &[&str] = &[
    "kind",
    "role",
    "command",
    "args",
    "cwd",
    "env",
    "timeout_seconds",
    "idle_timeout_seconds",
    "network_egress",
    "under_law",
    "read_only",
];
const SHELL_METACHARS: &[char] = &['|', '&', ';', '<', '>', '$', '`', '(', ')', '\n'];

pub(super) struct Worker {
    pub role: Option<String>,
    pub work: Work,
    /// To run in place of `work`.
    pub subflow: Option<Box<Flow>>,
}

/// The place that a worker or a critic has at its station.
#[derive(Clone, Copy)]
pub(super) struct Post<'p, 'a> {
    pub station: Fields<'a>,
    /// The files that its templates may name.
    pub shown: &'p [Artifact],
    pub outputs: &'p [Artifact],
    /// The station's setting, which the worker's own may override.
    pub network: Option<bool>,
    pub judges: bool,
}

#[derive(Clone, Copy)]
enum Kind {
    Deterministic,
    Shell,
    Builtin,
    Transform,
    Agentic,
    Harness,
    Subflow,
}

pub(super) fn read(at: Cursor, post: &Post, context: &Context) -> Option<Worker> {
    let fields = at.mapping()?;
    let kinds = [
        ("deterministic", Kind::Deterministic),
        ("shell", Kind::Shell),
        ("builtin", Kind::Builtin),
        ("transform", Kind::Transform),
        ("agentic", Kind::Agentic),
        ("harness", Kind::Harness),
        ("subflow", Kind::Subflow),
    ];
    let has_any = |keys: &[&str]| keys.iter().any(|key| fields.get(key).is_some());
    let kind = match fields.get("kind") {
        Some(at) => at.choice(&kinds)?,
        None if has_any(&["run"]) => Kind::Shell,
        None if has_any(&["harness"]) => Kind::Harness,
        None if !has_any(&["command"]) && has_any(&["model", "prompt", "prompt_file"]) => Kind::Transform,
        None => Kind::Deterministic,
    };
    let check_keys = |common: &[&str], makers: &[&str]| {
        fields.check_keys(&[common, if post.judges { &[] } else { makers }].concat(), &[]);
    };
    let (work, subflow) = match (kind, fields.get("builtin")) {
        (Kind::Transform, _) => {
            check_keys(call::KEYS, call::MAKER_KEYS);
            (Work::Make(Labour::Model(call::read(fields, post, context)?)), None)
        }
        (Kind::Agentic, _) => {
            check_keys(&[call::KEYS, agent::KEYS, agent::LOOP_KEYS].concat(), &["output_schema"]);
            (Work::Make(Labour::Agent(Box::new(agent::agentic(fields, post, context)?))), None)
        }
        (Kind::Harness, _) => {
            check_keys(&harness::keys(), &["output_schema"]);
            (Work::Make(Labour::Agent(Box::new(harness::read(fields, post, context)?))), None)
        }
        (Kind::Subflow, _) => {
            check_keys(subflow::KEYS, &[]);
            (Work::Nothing, Some(Box::new(subflow::read(fields, post, context)?)))
        }
        (Kind::Builtin, _) | (Kind::Deterministic, Some(_)) => (builtin::read(fields, post, context)?, None),
        (Kind::Shell, _) => {
            let keys: Vec<&str> =
                COMMAND_KEYS.iter().copied().filter(|key| !["command", "args"].contains(key)).collect();
            check_keys(&[&keys[..], &["run"]].concat(), &["output_schema"]);
            (Work::Make(Labour::Command(command(fields, post, context)?)), None)
        }
        (Kind::Deterministic, None) => {
            check_keys(COMMAND_KEYS, &["output_schema"]);
            (Work::Make(Labour::Command(command(fields, post, context)?)), None)
        }
    };
    Some(Worker { role: fields.text("role"), work, subflow })
}

/// Whether it says no more than its role, so that the station's adapter does the work.
pub(super) fn is_nominal(at: Cursor) -> bool {
    let says_nothing = |it: &Cursor| it.name == "role" || (it.name == "kind" && it.text() == Some("deterministic"));
    at.is_map() && at.entries().iter().all(says_nothing)
}

pub(super) fn template(at: Cursor, names_a_file: bool, inputs: &[Artifact], context: &Context) -> Option<Template> {
    let text = if names_a_file { context.file_named_at(at)? } else { at.text()?.to_owned() };
    parse_template(at, &text, inputs)
}

pub(super) fn parse_template(at: Cursor, text: &str, inputs: &[Artifact]) -> Option<Template> {
    Template::parse(text, inputs)
        .map_or_else(|why| at.fail(Code::InvalidTemplate, "the template is not valid Liquid", why), Some)
}

fn command(fields: Fields, post: &Post, context: &Context) -> Option<Command> {
    let token = |at: Cursor| {
        let text = at.verbatim()?;
        if context.denies_metachars == Some(true) && text.contains(SHELL_METACHARS) {
            let fix = "move it into a script, or turn off `security.bash.deny_shell_metachars`";
            at.report(Code::CommandNotAllowed, "this holds a shell metacharacter", fix);
        }
        Some(text.to_owned())
    };
    let mut args: Vec<String> = fields.list("args").into_iter().filter_map(token).collect();
    let cwd = fields.get("cwd").and_then(Cursor::text).map(Path::new).and_then(cwd);
    let env = fields.get("env").map(env).unwrap_or_default();
    let timeout = fields.get("timeout_seconds").and_then(|at| at.duration(Duration::from_secs(1)));
    let silence_max = fields.get("idle_timeout_seconds").and_then(|at| at.pause(Duration::from_secs(1)));
    let (under_law, read_only) = (fields.flag("under_law"), fields.flag("read_only"));
    if let Some(at) = fields.get("read_only").filter(|_| read_only && !under_law) {
        at.report(Code::ConflictingKeys, "only the Law can make a command read-only", "add `under_law: true`");
    }
    let network = network(fields, post, !under_law, context);
    if let Some(at) = fields.get("cwd").filter(|_| under_law && matches!(cwd, Some(Cwd::Outside(_)))) {
        at.report(Code::ConflictingKeys, "under the Law a command stays in its workspace", "remove one of the two");
    }
    let schema = fields.get("output_schema").and_then(|at| output_schema::read(at, context));

    let is_shell = fields.get("run").is_some() || fields.text("kind").as_deref() == Some("shell");
    let at = fields.require(if is_shell { "run" } else { "command" }).filter(|at| at.text().is_some())?;
    let mut program = token(at)?;
    if is_shell {
        check_is_no_template(at);
        args = vec!["-lc".to_owned(), std::mem::replace(&mut program, "bash".to_owned())];
    }
    allowed(at, &program, context);
    let on_disk = || context.project_root.join(&program).exists();
    if context.vendors.is_some() && program.contains(' ') && !on_disk() {
        at.expected::<()>("one program", "there is no shell: name the program here and list its arguments in `args`");
    }

    let script = |token: &String| {
        let path = match &cwd {
            Some(Cwd::Outside(_)) => return None,
            Some(Cwd::Inside(dir)) => dir.as_path().join(token),
            Some(Cwd::CardDir) | None => token.into(),
        };
        let path = RelPath::normalise(&path).ok()?;
        context.script_digest(&path).map(|digest| (path, digest))
    };
    let scripts = std::iter::once(&program).chain(&args).filter_map(script).collect();
    Some(Command {
        program,
        args,
        cwd,
        env,
        scripts,
        schema,
        timeout: timeout.unwrap_or(TIMEOUT_DEFAULT),
        silence_max: silence_max.filter(|it| !it.is_zero()),
        network,
        read_only,
        under_law,
    })
}

/// Other braces, such as Go's templates, are the script's own business.
pub(super) fn check_is_no_template(script: Cursor) {
    let names_data = |after: &str| {
        ["issue.", "state.", "tracker."].iter().any(|it| after.trim_start_matches([' ', '-']).starts_with(it))
    };
    if script.text().is_some_and(|text| text.split("{{").skip(1).any(names_data)) {
        let fix = "use \"$CONDUIT_ISSUE_IDENTIFIER\" and its like, or the JSON files $CONDUIT_ISSUE and $CONDUIT_STATE";
        script.report(Code::InvalidTemplate, "a ticket's text is never put into a script, where it could run", fix);
    }
}

pub(super) fn allowed(at: Cursor, program: &str, context: &Context) -> Option<String> {
    context.allows(program).then(|| program.to_owned()).or_else(|| {
        at.fail(Code::CommandNotAllowed, format!("`{program}` is not in `security.bash.allow`"), "add it to that list")
    })
}

pub(super) fn network(fields: Fields, post: &Post, by_default: bool, context: &Context) -> bool {
    let stated = fields.get("network_egress").and_then(allows_network).or(post.network);
    stated.unwrap_or(by_default) && context.may_allow_network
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
pub(super) fn env(at: Cursor) -> BTreeMap<String, EnvValue> {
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
pub(crate) fn variable_name(at: Cursor, name: &str) -> Option<String> {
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
