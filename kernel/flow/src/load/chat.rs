//! The keys of an ingress binding that watches a chat.

use super::worker;
use crate::conversation::{Chat, Trigger};
use crate::cursor::{Cursor, Fields};
use crate::problem::Code;

pub(super) const KEYS: &[&str] = &[
    "channel",
    "direct_messages",
    "transport",
    "app_token_env",
    "trigger",
    "reaction",
    "command",
    "allow_users",
    "allow_external",
    "require_files",
];
const SECRET_KEYS: [&str; 3] = ["secret_env", "shared_secret", "signing_secret"];

/// Returns the binding, and the variable of its app token or signing secret if it names one.
pub(super) fn read(fields: Fields) -> Option<(Chat, Option<String>)> {
    let transport = fields.get("transport").and_then(|at| at.choice(&[("events", false), ("socket", true)]));
    let by_socket = transport.unwrap_or(fields.get("app_token_env").is_some());
    let (needed, unused) = if by_socket { ("app_token_env", "auth") } else { ("auth", "app_token_env") };
    if let Some(at) = fields.get(unused) {
        at.report(
            Code::ConflictingKeys,
            format!("this transport does not use `{unused}`"),
            "remove it, or change `transport`",
        );
    }
    let secret_env = fields
        .get(needed)
        .and_then(|at| if by_socket { worker::variable_name(at, at.text()?) } else { signing_secret(at) });

    let (trigger, direct_messages) = (trigger(fields), fields.flag("direct_messages"));
    if fields.get("channel").is_none() && !direct_messages && !matches!(trigger, Trigger::Command(_)) {
        let fix = "name one in quotes, as in `channel: \"#help\"`, or set `direct_messages: true`";
        fields.at.report(Code::MissingKey, "`channel` is missing", fix);
    }
    let require_files = fields.get("require_files").and_then(|at| {
        let kinds: Vec<String> = at
            .items()
            .into_iter()
            .filter_map(Cursor::text)
            .map(|kind| kind.trim_start_matches('.').to_lowercase())
            .collect();
        match kinds.first().map(String::as_str) {
            Some("false") => None,
            Some("true" | "any") => Some(Vec::new()),
            _ => Some(kinds),
        }
    });
    let chat = Chat {
        channel: fields.get("channel").and_then(Cursor::text).map(str::to_owned),
        direct_messages,
        by_socket,
        trigger,
        allow_users: people(fields, "allow_users"),
        allow_external: fields.flag("allow_external"),
        require_files,
    };
    Some((chat, secret_env))
}

fn signing_secret(at: Cursor) -> Option<String> {
    let fields = at.fields(&[&["type"], &SECRET_KEYS[..]].concat(), &[])?;
    fields.require("type")?.choice(&[("signing", ())]);
    SECRET_KEYS.iter().any(|key| fields.get(key).is_some()).then(|| super::ingress::secret_variable(fields))?
}

fn trigger(fields: Fields) -> Trigger {
    let text = |key| fields.get(key).and_then(Cursor::text);
    let triggers = [
        ("message", Trigger::Message),
        ("mention", Trigger::Mention),
        ("reaction", Trigger::Reaction(text("reaction").map(|name| name.trim_matches(':').to_owned()))),
        ("command", Trigger::Command(text("command").map(|name| format!("/{}", name.trim_start_matches('/'))))),
    ];
    for at in ["reaction", "command"].into_iter().filter_map(|key| fields.get(key)) {
        if text("trigger") != Some(at.name) {
            at.report(
                Code::ConflictingKeys,
                format!("`{}` narrows that trigger", at.name),
                format!("add `trigger: {}`", at.name),
            );
        }
    }
    fields.get("trigger").and_then(|at| at.choice(&triggers)).unwrap_or(Trigger::Message)
}

/// A list that limits who may act. An empty one would let everyone, so it is refused.
pub(super) fn people(fields: Fields, key: &str) -> Vec<String> {
    let person = |at: Cursor| {
        let id = at.text()?;
        let is_id = id.chars().all(|c| c.is_ascii_uppercase() || c.is_ascii_digit() || c == '_');
        is_id
            .then(|| id.to_owned())
            .or_else(|| at.expected("a member id such as U0123ABCD", "use \"Copy member ID\" in the person's profile"))
    };
    fields.get(key).and_then(super::ingress::non_empty).unwrap_or_default().into_iter().filter_map(person).collect()
}
