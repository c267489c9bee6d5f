//! `channels.ingress`.

pub(super) mod sources;
pub(crate) mod tracker;

use std::time::Duration;

use super::{Context, chat, worker};
use crate::binding::{
    APP_TOKEN_VARIABLE, Binding, Condition, Entry, EventIdRule, OnNewEvent, SIGNING_SECRET_VARIABLE, SecretVariables,
    Selector, Test,
};
use crate::cadence::Debounce;
use crate::cursor::{Cursor, Fields, suggestion};
use crate::json::JsonPath;
use crate::problem::Code;

pub(super) const CHAT_KIND: &str = "slack";
const KEYS: &[&str] =
    &["type", "when", "cancel_when", "substrate", "run_key", "max_passes", "on_new_event", "debounce"];
const SENDER_KEYS: &[&str] = &["auth", "event_id"];
const SECOND: Duration = Duration::from_secs(1);
/// Without `max_seconds`, an event waits no longer than this many quiet periods.
const QUIET_PERIODS_DEFAULT: u32 = 10;
const SECRET_KEYS: [&str; 3] = ["secret_env", "shared_secret", "signing_secret"];
const ENVELOPE_FIELDS: &[&str] =
    &["body", "headers", "source", "event_id", "received_at", "auth_verified", "attachments"];
/// What a pass of a keyed run adds to the substrate.
const STAMPED_FIELDS: &[&str] = &["run_key", "pass", "events", "events_truncated"];

/// `None` also for `type: cli`, which binds nothing.
pub(super) fn binding(at: Cursor, context: &Context) -> Option<Binding> {
    let fields = at.mapping()?;
    let kinds = ["webhook", CHAT_KIND, "schedule", "file", tracker::KIND, "cli"];
    let kind = fields.require("type")?.choice(&kinds.map(|name| (name, name)))?;
    if kind == tracker::KIND {
        return tracker::binding(fields, context);
    }
    if kind == "cli" {
        fields.check_keys(&["type"], &[]);
        return None;
    }
    let is_chat = kind == CHAT_KIND;
    let own_keys = match kind {
        CHAT_KIND => [SENDER_KEYS, chat::KEYS].concat(),
        "schedule" => sources::SCHEDULE_KEYS.to_vec(),
        "file" => sources::FILE_KEYS.to_vec(),
        _ => [SENDER_KEYS, &["route", "recover"]].concat(),
    };
    fields.check_keys(&[KEYS, &own_keys].concat(), &[]);
    let keyed = fields.get("run_key").is_some();
    for at in ["max_passes", "on_new_event", "cancel_when", "debounce"]
        .into_iter()
        .filter(|_| !keyed)
        .filter_map(|key| fields.get(key))
    {
        at.report(Code::MissingKey, format!("`{}` applies to the passes of one subject", at.name), "add a `run_key`");
    }
    let conditions = |key| fields.list(key).into_iter().filter_map(condition).collect();
    let policies = [("queue", OnNewEvent::Queue), ("supersede", OnNewEvent::Supersede)];
    let event_id = fields.get("event_id").and_then(event_id).unwrap_or(EventIdRule::Delivery);
    let source = match kind {
        CHAT_KIND => chat_source(fields),
        "schedule" => sources::schedule(fields).map(|schedule| (Entry::Schedule(schedule), None)),
        "file" => sources::drop_box(fields).map(|drop_box| (Entry::File(drop_box), None)),
        _ => webhook_source(fields, &event_id, context),
    };
    let (entry, secret) = source.unzip();
    Some(Binding {
        event_id,
        when: conditions("when"),
        cancel_when: conditions("cancel_when"),
        substrate: fields
            .get("substrate")
            .map(|at| at.entries().into_iter().filter_map(|at| field(at, keyed)).collect()),
        run_key: fields.get("run_key").and_then(|at| run_key(at, is_chat)).unwrap_or_default(),
        max_passes: fields.get("max_passes").and_then(Cursor::count),
        on_new_event: fields.get("on_new_event").and_then(|at| at.choice(&policies)).unwrap_or(OnNewEvent::Queue),
        debounce: fields.get("debounce").and_then(debounce),
        secret: secret.flatten(),
        entry: entry?,
    })
}

type Source = (Entry, Option<SecretVariables>);

fn webhook_source(fields: Fields, event_id: &EventIdRule, context: &Context) -> Option<Source> {
    let (route, auth) =
        (fields.require("route").and_then(route), fields.require("auth").and_then(|at| auth(at, context)));
    let (scheme, variable) = auth?;
    let recovery = fields.get("recover").and_then(|at| match (scheme.as_str(), event_id) {
        (_, EventIdRule::ContentHash) => {
            let message = "a recovered payload is not byte for byte what was sent, so it could run twice";
            at.fail(Code::ConflictingKeys, message, "remove `event_id`, or `recover`")
        }
        ("github" | "hmac", _) => sources::recovery(at),
        _ => at.fail(Code::ConflictingKeys, "only GitHub's deliveries can be recovered", "remove `recover`"),
    });
    Some((Entry::Webhook { route: route?, scheme, recovery }, Some(SecretVariables::rotating(&variable))))
}

fn chat_source(fields: Fields) -> Option<Source> {
    let (chat, named) = chat::read(fields)?;
    let secret = if chat.by_socket {
        SecretVariables { current: named.unwrap_or(APP_TOKEN_VARIABLE.to_owned()), previous: None }
    } else {
        SecretVariables::rotating(named.as_deref().unwrap_or(SIGNING_SECRET_VARIABLE))
    };
    Some((Entry::Chat(chat), Some(secret)))
}

fn debounce(at: Cursor) -> Option<Debounce> {
    let fields = at.fields(&["quiet_seconds", "max_seconds"], &[])?;
    let quiet = fields.require("quiet_seconds")?.duration(SECOND)?;
    let Some(at) = fields.get("max_seconds") else {
        return Some(Debounce { quiet, max: quiet * QUIET_PERIODS_DEFAULT });
    };
    let max = at.duration(SECOND)?;
    if max < quiet {
        return at.expected("at least `quiet_seconds`", "raise it, or lower `quiet_seconds`");
    }
    Some(Debounce { quiet, max })
}

fn route(at: Cursor) -> Option<String> {
    let route = at.text()?;
    let plain = route.chars().all(|c| c.is_ascii_alphanumeric() || "/-._~%:@+".contains(c));
    if !route.starts_with('/') || !plain || route.trim_end_matches('/') == "/healthz" || route.starts_with("/slack/") {
        return at.expected("a URL path other than /healthz and /slack/…", "write it like `/hooks/github`");
    }
    Some(route.to_owned())
}

fn auth(at: Cursor, context: &Context) -> Option<(String, String)> {
    let fields = at.fields(&[&["type"], &SECRET_KEYS[..]].concat(), &[])?;
    let scheme = fields.require("type").and_then(|at| context.vendor(at, |vendors| vendors.signature_schemes));
    let variable = secret_variable(fields);
    scheme.zip(variable)
}

pub(super) fn secret_variable(fields: Fields) -> Option<String> {
    let at = fields.one_of(&SECRET_KEYS)?;
    let text = at.text()?;
    let Some(name) = text.strip_prefix("env:").or((at.name == "secret_env").then_some(text)) else {
        let fix = format!("put it in the environment and write `{}: env:NAME`", at.name);
        return at.fail(Code::InvalidValue, "a secret does not belong in the flow file", fix);
    };
    worker::variable_name(at, name)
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

pub(super) fn non_empty(at: Cursor<'_>) -> Option<Vec<Cursor<'_>>> {
    Some(at.items()).filter(|items| !items.is_empty()).or_else(|| {
        at.fail(Code::InvalidValue, format!("`{}` is an empty list", at.name), "add an item, or remove the key")
    })
}

fn run_key(at: Cursor, is_chat: bool) -> Option<Vec<Vec<Selector>>> {
    if is_chat && at.items().first().is_some_and(|item| !item.is_map()) {
        let field = |name: &str| Selector::Body(JsonPath(vec![name.to_owned()]));
        // A slash command has no thread until its run opens one.
        return at.choice(&[("thread", vec![vec![field("channel")], vec![field("thread_ts"), field("trigger_id")]])]);
    }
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
