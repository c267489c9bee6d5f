//! `channels.ingress`.

use super::{Context, worker};
use crate::binding::{Binding, Condition, EventIdRule, OnNewEvent, Selector, Test};
use crate::cursor::{Cursor, Fields, suggestion};
use crate::json::JsonPath;
use crate::problem::Code;

const KEYS: &[&str] =
    &["type", "route", "auth", "event_id", "when", "cancel_when", "substrate", "run_key", "max_passes", "on_new_event"];
const SECRET_KEYS: [&str; 3] = ["secret_env", "shared_secret", "signing_secret"];
const ENVELOPE_FIELDS: &[&str] =
    &["body", "headers", "source", "event_id", "received_at", "auth_verified", "attachments"];
/// What a pass of a keyed run adds to the substrate.
const STAMPED_FIELDS: &[&str] = &["run_key", "pass", "events", "events_truncated"];

/// `None` also for `type: cli`, which binds nothing.
pub(super) fn binding(at: Cursor, context: &Context) -> Option<Binding> {
    let fields = at.mapping()?;
    if let Some(kind) = fields.require("type") {
        if let name @ ("slack" | "tracker" | "schedule" | "file") = kind.text()? {
            return kind.unsupported(format_args!("`{name}` ingress"));
        }
        if kind.choice(&[("webhook", false), ("cli", true)])? {
            fields.check_keys(&["type"], &[]);
            return None;
        }
    }
    fields.check_keys(KEYS, &["debounce"]);
    let keyed = fields.get("run_key").is_some();
    for at in
        ["max_passes", "on_new_event", "cancel_when"].into_iter().filter(|_| !keyed).filter_map(|key| fields.get(key))
    {
        at.report(Code::MissingKey, format!("`{}` applies to the passes of one subject", at.name), "add a `run_key`");
    }
    let conditions = |key| fields.list(key).into_iter().filter_map(condition).collect();
    let policies = [("queue", OnNewEvent::Queue), ("supersede", OnNewEvent::Supersede)];
    let (route, auth) =
        (fields.require("route").and_then(route), fields.require("auth").and_then(|at| auth(at, context)));
    Some(Binding {
        event_id: fields.get("event_id").and_then(event_id).unwrap_or(EventIdRule::Delivery),
        when: conditions("when"),
        cancel_when: conditions("cancel_when"),
        substrate: fields
            .get("substrate")
            .map(|at| at.entries().into_iter().filter_map(|at| field(at, keyed)).collect()),
        run_key: fields.get("run_key").and_then(run_key).unwrap_or_default(),
        max_passes: fields.get("max_passes").and_then(Cursor::count),
        on_new_event: fields.get("on_new_event").and_then(|at| at.choice(&policies)).unwrap_or(OnNewEvent::Queue),
        route: route?,
        scheme: auth.as_ref()?.0.clone(),
        secret_env: auth?.1,
    })
}

fn route(at: Cursor) -> Option<String> {
    let route = at.text()?;
    let plain = route.chars().all(|c| c.is_ascii_alphanumeric() || "/-._~%:@+".contains(c));
    if !route.starts_with('/') || !plain || route.trim_end_matches('/') == "/healthz" {
        return at.expected("a URL path other than /healthz", "write it like `/hooks/github`");
    }
    Some(route.to_owned())
}

fn auth(at: Cursor, context: &Context) -> Option<(String, String)> {
    let fields = at.fields(&[&["type"], &SECRET_KEYS[..]].concat(), &[])?;
    let scheme = fields.require("type").and_then(|at| context.vendor(at, |vendors| vendors.signature_schemes));
    let at = fields.one_of(&SECRET_KEYS)?;
    let text = at.text()?;
    let Some(name) = text.strip_prefix("env:").or((at.name == "secret_env").then_some(text)) else {
        let fix = format!("put it in the environment and write `{}: env:NAME`", at.name);
        return at.fail(Code::InvalidValue, "a secret does not belong in the flow file", fix);
    };
    scheme.zip(worker::variable_name(at, name))
}

fn event_id(at: Cursor) -> Option<EventIdRule> {
    let fields = at.mapping()?;
    let sources = [("header", "name"), ("json_path", "path"), ("content_hash", "from"), ("require", "from")];
    let (source, key) = fields.require("from")?.choice(&sources.map(|source| (source.0, source)))?;
    fields.check_keys(&["from", key], &[]);
    Some(match source {
        "header" => EventIdRule::From(header(fields.require(key)?)?),
        "json_path" => EventIdRule::From(Selector::Body(fields.require(key)?.parsed()?)),
        "content_hash" => EventIdRule::ContentHash,
        _ => EventIdRule::Required,
    })
}

fn header(at: Cursor) -> Option<Selector> {
    Some(Selector::Header(at.text()?.to_ascii_lowercase()))
}

fn selectors(fields: Fields) -> Option<Vec<Selector>> {
    let at = fields.one_of(&["header", "json_path"])?;
    let selector = |item: Cursor| if at.name == "header" { header(item) } else { item.parsed().map(Selector::Body) };
    non_empty(at)?.into_iter().map(selector).collect()
}

fn non_empty(at: Cursor<'_>) -> Option<Vec<Cursor<'_>>> {
    Some(at.items()).filter(|items| !items.is_empty()).or_else(|| {
        at.fail(Code::InvalidValue, format!("`{}` is an empty list", at.name), "add an item, or remove the key")
    })
}

fn run_key(at: Cursor) -> Option<Vec<Vec<Selector>>> {
    let part = |at: Cursor| selectors(at.fields(&["header", "json_path"], &[])?);
    Some(non_empty(at)?.into_iter().filter_map(part).collect())
}

fn condition(at: Cursor) -> Option<Condition> {
    let fields = at.fields(&["header", "json_path", "in", "not_in", "present"], &[])?;
    let selectors = selectors(fields);
    let test = fields.one_of(&["in", "not_in", "present"])?;
    let values = || Some(non_empty(test)?.into_iter().filter_map(Cursor::verbatim).map(str::to_owned).collect());
    let test = match test.name {
        "in" => Test::In(values()?),
        "not_in" => Test::NotIn(values()?),
        _ => Test::Present(test.flag()?),
    };
    match <[Selector; 1]>::try_from(selectors?) {
        Ok([selector]) => Some(Condition { selector, test }),
        Err(_) => at.fail(Code::InvalidValue, "a condition tests one header or path", "write a condition for each"),
    }
}

fn field(at: Cursor, keyed: bool) -> Option<(String, JsonPath)> {
    if keyed && STAMPED_FIELDS.contains(&at.name) {
        return at.fail(Code::InvalidValue, format!("a keyed run sets `{}` itself", at.name), "choose another name");
    }
    let mut path: JsonPath = at.parsed()?;
    match path.0.as_mut_slice() {
        [first, name] if first == "headers" => name.make_ascii_lowercase(),
        [first, ..] if !ENVELOPE_FIELDS.contains(&first.as_str()) => {
            let fix = format!("the payload is under `$.body`; otherwise {}", suggestion(first, ENVELOPE_FIELDS));
            return at.fail(Code::InvalidValue, format!("the envelope has no `{first}`"), fix);
        }
        _ => {}
    }
    Some((at.name.to_owned(), path))
}
