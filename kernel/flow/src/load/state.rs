//! `state`, and the keys by which a station writes it.

use serde_json::Value;

use super::Context;
use super::station::Declared;
use crate::cursor::{Cursor, Fields, suggestion};
use crate::problem::Code;
use crate::routing::{CommandResult, ResultSource, Yield};
use crate::state::{BRANCH_KEY, REVISIONS_KEY, StateKey, StateKind, StateTable, check_size};
use crate::work::{Form, Work};

const RUNTIME: &str = "__runtime__";
const OUTPUT_CHARS_DEFAULT: u32 = 3000;
const TURNS_MAX: u32 = 1000;

pub(super) fn table(at: Option<Cursor>) -> StateTable {
    let entries = at.map(Cursor::entries).unwrap_or_default();
    let table = StateTable(entries.into_iter().filter_map(|at| Some((at.name.to_owned(), key(at)?))).collect());
    if let Some((at, why)) = at.zip(check_size(&table.initial()).err()) {
        at.report(Code::InvalidState, why, "keep large things in files");
    }
    table
}

/// A key with a mistake in it still counts as declared, so that the mistake is reported once.
fn key(at: Cursor) -> Option<StateKey> {
    let fields = at.fields(&["type", "values", "writers", "initial"], &[])?;
    if !at.name.chars().all(|c| c.is_alphanumeric() || c == '_' || c == '-') {
        at.report(Code::InvalidState, "no predicate could name this key", "use letters, digits, `_` and `-`");
    }
    let kind = kind(fields);
    let initial = if fields.is_blank("initial") { None } else { fields.require("initial") };
    if let Some((at, kind)) = initial.zip(kind.as_ref()).filter(|(at, kind)| !kind.admits(&at.json())) {
        at.report(Code::InvalidState, format!("this has to be {}", kind.describe()), "correct it, or write `null`");
    }
    let writers = fields.require("writers").map(Cursor::items).unwrap_or_default();
    let is_kernels = writers.iter().any(|at| at.text() == Some(RUNTIME));
    let kept = [(BRANCH_KEY, Some(StateKind::String)), (REVISIONS_KEY, Some(StateKind::Counter))];
    if writers.is_empty() || (is_kernels && (writers.len() > 1 || !kept.contains(&(at.name, kind.clone())))) {
        let message =
            format!("`{RUNTIME}` writes only the string `{BRANCH_KEY}` and the counter `{REVISIONS_KEY}`, and alone");
        at.report(Code::InvalidState, message, "list the stations that may write this key");
    }
    Some(StateKey {
        kind: kind.unwrap_or(StateKind::Object),
        writers: writers.into_iter().filter(|_| !is_kernels).filter_map(Cursor::parsed).collect(),
        initial: initial.map_or(Value::Null, Cursor::json),
    })
}

fn kind(fields: Fields) -> Option<StateKind> {
    use StateKind::*;
    let kinds = [String, Number, Boolean, Object, List, Counter, Enum(Vec::new())];
    let names = kinds.each_ref().map(StateKind::to_string);
    let options: Vec<_> = names.iter().map(|name| name.as_str()).zip(kinds).collect();
    match (fields.require("type")?.choice(&options)?, fields.get("values")) {
        (Enum(_), _) => Some(Enum(super::texts(super::ingress::non_empty(fields.require("values")?)?))),
        (_, Some(at)) => at.fail(Code::ConflictingKeys, "`values` belongs to an enum", "set `type: enum`"),
        (kind, None) => Some(kind),
    }
}

pub(super) fn check_writers(at: Option<Cursor>, declared: &[Declared]) {
    let names: Vec<&str> = declared.iter().map(|station| station.id.as_str()).collect();
    let keys = at.map(Cursor::entries).unwrap_or_default().into_iter().filter(|at| at.is_map());
    for at in keys.filter_map(Cursor::mapping).flat_map(|fields| fields.list("writers")) {
        if let Some(name) = at.text().filter(|name| *name != RUNTIME && !names.contains(name)) {
            at.report(Code::UnknownStation, format!("there is no station named `{name}`"), suggestion(name, &names));
        }
    }
}

pub(super) fn read_yield(station: Fields, work: Option<&Work>, context: &Context) -> Yield {
    let id = station.get("id").and_then(Cursor::text).unwrap_or_default();
    let writes: Vec<String> = station.list("writes").into_iter().filter_map(|at| written(at, id, context)).collect();
    let result = station.get("result").and_then(|at| result(at, station, context));
    let turns = station.get("max_turns");
    let conflict =
        |key, message: &str, fix: &str| station.get(key).map(|at| at.report(Code::InvalidState, message, fix));
    if let Some(work) = work {
        if work.command().is_none() {
            conflict("result", "only a command has a `result`", "remove it; a model ends with a result block");
        }
        if work.agent().is_none() {
            conflict("max_turns", "only an agent takes turns", "remove it");
        }
        let can_write = match work {
            Work::Builtin(builtin) => builtin.writes().iter().any(|key| writes.contains(key)),
            _ => work.model().is_some_and(|call| !matches!(call.form, Form::Images)) || station.get("result").is_some(),
        };
        if !can_write && !writes.is_empty() {
            conflict("writes", "this worker writes none of these", "give a command a `result`, or remove the key");
        }
    }
    Yield { writes, result, turns_max: turns.and_then(|at| at.integer(1..=TURNS_MAX)).unwrap_or(1) }
}

fn written(at: Cursor, station: &str, context: &Context) -> Option<String> {
    let name = at.text()?;
    let (message, fix) = match context.state.0.get(name) {
        None => {
            let known: Vec<&str> = context.state.0.keys().map(String::as_str).collect();
            let fix = if known.is_empty() { "declare it".to_owned() } else { suggestion(name, &known) };
            (format!("`state` has no key `{name}`"), fix)
        }
        Some(key) if key.writers.is_empty() => (format!("`{name}` is the kernel's to write"), "remove it".to_owned()),
        Some(key) if !key.writers.iter().any(|writer| writer.as_str() == station) => {
            (format!("`{station}` is not a writer of `{name}`"), "add it to that key's `writers`".to_owned())
        }
        Some(_) => return Some(name.to_owned()),
    };
    at.fail(Code::InvalidState, message, fix)
}

/// Checks that the station declares the key, and that it can hold what it will be given.
pub(super) fn target_key(at: Cursor, name: &str, sample: Value, station: Fields, context: &Context) -> Option<String> {
    if !station.list("writes").iter().any(|listed| listed.text() == Some(name)) {
        return at.fail(Code::InvalidState, format!("`{name}` is not in the station's `writes`"), "list it there");
    }
    let kind = &context.state.0.get(name)?.kind;
    let fits = kind.admits(&sample) || (sample.is_string() && matches!(kind, StateKind::Enum(_)));
    fits.then(|| name.to_owned()).or_else(|| {
        at.fail(
            Code::InvalidState,
            format!("`{name}` is {}, which this does not give", kind.describe()),
            "change its `type`",
        )
    })
}

fn result(at: Cursor, station: Fields, context: &Context) -> Option<CommandResult> {
    let fields = at.fields(&["from", "format", "key", "output_key", "output_max_chars"], &[])?;
    let key =
        |name, sample: Value| fields.require(name).and_then(|at| target_key(at, at.text()?, sample, station, context));
    let refuse = |keys: &[&str], form: &str| {
        for at in keys.iter().filter_map(|key| fields.get(key)) {
            at.report(Code::ConflictingKeys, format!("`{}` does not go with {form}", at.name), "remove it");
        }
    };
    let is_json = fields.get("format").and_then(|at| at.choice(&[("text", false), ("json", true)])) == Some(true);
    let chars = fields.get("output_max_chars").and_then(|at| at.integer(1..=crate::state::STATE_BYTES_MAX as u32));
    let output = chars.or(fields.get("output_key").map(|_| OUTPUT_CHARS_DEFAULT));
    let output = output.and_then(|chars| Some((key("output_key", "".into())?, chars as usize)));
    let from = match fields.require("from")?.choice(&[("exit_code", true), ("stdout", false)])? {
        true => {
            refuse(&["format"], "`from: exit_code`");
            ResultSource::ExitCode(key("key", true.into())?)
        }
        false if is_json => {
            refuse(&["key", "output_key"], "`format: json`");
            ResultSource::Json
        }
        false => ResultSource::Text(key("key", "".into())?),
    };
    Some(CommandResult { from, output })
}
