//! `agents`: named ways to start an agent program.

use std::collections::BTreeMap;
use std::time::Duration;

use serde_json::{Map, Value, json};

use super::{Context, texts, worker};
use crate::cursor::{Cursor, Fields, suggestion};
use crate::harness::{HarnessKind, Key, Objection, Profile, Shape, Vetted};
use crate::model::HostPath;
use crate::names::{RelPath, sha256_hex};
use crate::problem::Code;
use crate::work::EnvValue;

const KEYS: &[&str] = &[
    "provider",
    "command",
    "model",
    "agent",
    "plugin_dirs",
    "env",
    "writable",
    "read_only",
    "reports_cost",
    "turn_timeout_ms",
    "stall_timeout_ms",
];
/// Harnesses of the format that have no adapter.
const UNSUPPORTED: [&str; 3] = ["agent-sdk", "codex-app-server", "opencode"];
const MILLISECOND: Duration = Duration::from_millis(1);

/// A profile, before a station has added to it.
#[derive(Clone)]
pub(super) struct Stated {
    pub profile: Profile,
    pub env: BTreeMap<String, EnvValue>,
    pub agent: Option<String>,
    pub timeout: Option<Duration>,
    pub read_only: bool,
}

/// By name. One whose mistakes have been reported is `None`.
pub(super) type Profiles = BTreeMap<String, Option<Stated>>;

pub(super) fn read(top: Fields, context: &Context) -> Profiles {
    let read_one = |at: Cursor| {
        let fields = at.mapping()?;
        let vetted = context.vetted(&json!([at.name, at.json()]).to_string(), |kinds| {
            let kind = fields.require("provider")?.choice(&Vec::from_iter(kinds.iter().map(|it| (it.name, it))))?;
            fields.check_keys(&[KEYS, &names(kind.keys)].concat(), &[]);
            vet(kind, fields)
        });
        stated(at.name, vetted?, fields, context)
    };
    let entries = top.get("agents").map(Cursor::entries).unwrap_or_default();
    entries.into_iter().map(|at| (at.name.to_owned(), read_one(at))).collect()
}

impl Context<'_> {
    /// The profile that `at` names, or else a provider with all its defaults.
    pub fn profile(&self, at: Cursor) -> Option<Stated> {
        let name = at.text()?;
        if let Some(known) = self.profiles.get(name) {
            return known.clone();
        }
        let vetted = self.vetted(name, |kinds| {
            let own_names = |kind: &HarnessKind| [&[kind.name], kind.aliases].concat();
            let is_complete = |kind: &&HarnessKind| (kind.vet)(&Map::new()).is_ok_and(|it| it.program.is_some());
            if let Some(kind) = kinds.iter().filter(is_complete).find(|kind| own_names(kind).contains(&name)) {
                return vet(kind, Fields::none(at));
            }
            if UNSUPPORTED.contains(&name) {
                let fix = "use another, or describe the program under `agents` with `provider: command`";
                return at.fail(Code::Unsupported, format!("Conduit has no adapter for the harness `{name}`"), fix);
            }
            let providers = kinds.iter().filter(is_complete).flat_map(own_names);
            let known: Vec<&str> = providers.map(|it| it as &str).chain(self.profiles.keys().map(|it| &**it)).collect();
            at.fail(
                Code::UnknownProvider,
                format!("no profile under `agents` is named `{name}`"),
                suggestion(name, &known),
            )
        });
        stated(name, vetted?, Fields::none(at), self)
    }

    /// Asks the vendors, or for a stored source recalls what they said.
    fn vetted(&self, written: &str, ask: impl FnOnce(&[HarnessKind]) -> Option<Vetted>) -> Option<Vetted> {
        let key = sha256_hex(written);
        if let Some(vendors) = self.vendors {
            let vetted = ask(vendors.harnesses)?;
            self.source.borrow_mut().harnesses.insert(key.clone(), vetted);
        }
        self.source.borrow().harnesses.get(&key).cloned()
    }
}

pub(super) fn names(keys: &[Key]) -> Vec<&'static str> {
    keys.iter().map(|key| key.0).collect()
}

fn vet(kind: &HarnessKind, fields: Fields) -> Option<Vetted> {
    let settings = settings(fields, kind.keys)?;
    match (kind.vet)(&settings) {
        Ok(traits) => Some(Vetted { provider: kind.name.to_owned(), settings, traits }),
        Err(objection) => object(fields, objection),
    }
}

pub(super) fn object<T>(fields: Fields, Objection { at, problem, fix }: Objection) -> Option<T> {
    let at = at.iter().fold(fields.at, |at, key| at.mapping().and_then(|it| it.get(key)).unwrap_or(at));
    at.fail(Code::InvalidValue, problem, fix)
}

pub(super) fn settings(fields: Fields, keys: &[Key]) -> Option<Map<String, Value>> {
    let read = |at: Cursor, shape: &Shape| match shape {
        Shape::Text => at.text().map(Value::from),
        Shape::Texts => at.items().into_iter().map(Cursor::verbatim).collect(),
        Shape::Flag => at.flag().map(Value::from),
        Shape::Count => at.count().map(Value::from),
        Shape::Choice(names) => at.choice(&Vec::from_iter(names.iter().map(|name| (*name, Value::from(*name))))),
        Shape::Section(keys) => settings(at.fields(&names(keys), &[])?, keys).map(Value::from),
    };
    let present = keys.iter().filter_map(|Key(name, shape, _)| Some((fields.get(name)?, shape)));
    // Collected first, so that every mistake is reported.
    let values: Vec<_> = present.map(|(at, shape)| Some((at.name.to_owned(), read(at, shape)?))).collect();
    values.into_iter().collect()
}

fn stated(name: &str, vetted: Vetted, fields: Fields, context: &Context) -> Option<Stated> {
    let traits = vetted.traits.clone();
    let own_variables = traits.variables.iter().map(|name| (name.clone(), EnvValue::From(name.clone())));
    let env = own_variables.chain(fields.get("env").map(worker::env).unwrap_or_default()).collect();
    let reports_cost = fields.get("reports_cost").and_then(Cursor::flag).unwrap_or(traits.reports_cost);
    if let Some(at) = fields.get("reports_cost").filter(|_| reports_cost && !traits.reports_cost) {
        at.report(
            Code::InvalidValue,
            "no cost is read from this program",
            "remove the key, and list it under `prices`",
        );
    }
    let timeout = fields.get("turn_timeout_ms").and_then(|at| at.duration(MILLISECOND));
    // Zero is kept, so that it can overrule a default.
    let silence_max = fields.get("stall_timeout_ms").and_then(|at| at.pause(MILLISECOND));
    let plugin_dirs = fields.list("plugin_dirs").into_iter().filter_map(|at| context.dir_named_at(at)).collect();
    let (model, agent, read_only) = (fields.text("model"), fields.text("agent"), fields.flag("read_only"));
    let writable = texts(fields.list("writable")).into_iter().map(|path| HostPath(path.into())).collect();
    let command = match (fields.get("command"), traits.program) {
        (None, Some(program)) => vec![program],
        _ => words(fields.require("command")?)?,
    };
    let script = |word: &String| {
        let path = RelPath::normalise(word.as_ref()).ok()?;
        context.script_digest(&path).map(|digest| (path, digest))
    };
    let mut profile = Profile {
        name: name.to_owned(),
        vetted,
        scripts: command.iter().filter_map(script).collect(),
        command,
        model,
        tools: None,
        has_unrestricted_tools: false,
        definition: None,
        plugin_dirs,
        writable,
        silence_max,
    };
    profile.vetted.traits.reports_cost = reports_cost;
    Some(Stated { profile, env, agent, timeout, read_only: read_only || traits.read_only })
}

fn words(at: Cursor) -> Option<Vec<String>> {
    let words = shlex::split(at.text()?).filter(|words| words.first().is_some_and(|program| !program.is_empty()));
    words.or_else(|| at.expected("a program and its arguments", "close every quote"))
}
