//! `channels.egress`.

use std::time::Duration;

use super::{Context, variable_name};
use crate::conversation::{HoldTimeout, OnTimeout};
use crate::cursor::{Cursor, Fields};
use crate::egress::{Address, Api, Egress, Endpoint, Purpose, Transport};
use crate::forge::COMMENT_KIND;
use crate::model::Station;
use crate::problem::Code;

const KEYS: &[&str] = &["type", "target", "uses", "hold_timeout_seconds", "hold_timeout_minutes", "on_timeout"];
const WEBHOOK_KEYS: &[&str] = &["url_env", "secret_env", "receiver_deduplicates", "timeout_seconds"];
const EMAIL_KEYS: &[&str] = &["from", "url_env", "password_env", "timeout_seconds"];
const SMTP_URL_VARIABLE: &str = "SMTP_URL";
const SEND_TIMEOUT_DEFAULT: Duration = Duration::from_secs(30);
const SEND_TIMEOUT_SECS_MAX: f64 = 600.0;
const PURPOSES: [(&str, Purpose); 4] = [
    ("status", Purpose::Status),
    ("hitl", Purpose::Hitl),
    ("alerts", Purpose::Alerts),
    ("delivery", Purpose::Delivery),
];

/// `chat` is the kind of chat that starts the flow, if one does. A run can then answer where it was started, so needs
/// no `target`, nor any entry at all.
pub(super) fn read(items: Vec<Cursor>, chat: Option<&str>, context: &Context) -> Vec<Egress> {
    let all = PURPOSES.map(|purpose| purpose.1);
    if let Some(kind) = chat.filter(|_| items.is_empty()) {
        return vec![Egress { address: Address::in_chat(kind, ""), uses: all.into(), timeout: None }];
    }
    let mut entries: Vec<(Egress, bool)> =
        items.into_iter().filter_map(|at| entry(at, chat.is_some(), context)).collect();
    // An entry without `uses` takes whatever no other is named for; only the first such asks and delivers.
    let mut rest: Vec<Purpose> =
        all.into_iter().filter(|purpose| !entries.iter().any(|(it, _)| it.uses.contains(purpose))).collect();
    for (egress, _) in entries.iter_mut().filter(|(_, names_uses)| !names_uses) {
        egress.uses = rest.clone();
        rest.retain(|purpose| matches!(purpose, Purpose::Status | Purpose::Alerts));
    }
    entries.into_iter().map(|(egress, _)| egress).collect()
}

/// Only a chat has threads that an event could name, and a comment holds no files.
pub(super) fn check_threads(at: Cursor, egress: &[Egress], stations: &[Station]) {
    let delivers_to_chat = egress.iter().any(|it| it.address.is_chat() && it.uses.contains(&Purpose::Delivery));
    if let Some(station) = stations.iter().find(|it| it.deliver.thread_from.is_some() && !delivers_to_chat) {
        let message = format!("station `{}` has `thread_from`, but no Slack entry takes `delivery`", station.id);
        at.report(Code::ConflictingKeys, message, "remove `thread_from`, or deliver to Slack");
    }
    let takes_files = egress.iter().any(|it| !it.address.is_pull_request() && it.uses.contains(&Purpose::Delivery));
    let has_comment = egress.iter().any(|it| it.address.is_pull_request());
    if let Some(station) = stations.iter().find(|it| has_comment && !takes_files && !it.deliver.files.is_empty()) {
        let message = format!("station `{}` delivers files, which a pull request's comment cannot hold", station.id);
        at.report(Code::ConflictingKeys, message, "deliver a `message`, or name `delivery` in another entry's `uses`");
    }
}

fn entry(at: Cursor, may_answer: bool, context: &Context) -> Option<(Egress, bool)> {
    let fields = at.mapping()?;
    let kind = fields.require("type").and_then(|at| context.vendor(at, |vendors| vendors.egress_kinds));
    let uses = fields.list("uses").into_iter().filter_map(|at| at.choice(&PURPOSES)).collect();
    let timeout = timeout(fields);
    let kind = kind?;
    if kind == COMMENT_KIND {
        return comment(fields, uses, context).map(|egress| (egress, true));
    }
    let (own_keys, route) = match kind.as_str() {
        "webhook" => (WEBHOOK_KEYS, webhook(fields)),
        "email" => (EMAIL_KEYS, email(fields)),
        _ => (&[][..], chat_target(fields, may_answer).map(|target| (target.to_owned(), None))),
    };
    fields.check_keys(&[KEYS, own_keys].concat(), &[]);
    let (target, endpoint) = route?;
    let address = Address { kind, target, endpoint };
    if let Some(Err(fix)) = context.vendors.map(|vendors| (vendors.check_address)(&address)) {
        at.report(Code::InvalidValue, format!("this {} entry cannot be sent to", address.kind), fix);
    }
    Some((Egress { address, uses, timeout }, fields.get("uses").is_some()))
}

fn comment(fields: Fields, uses: Vec<Purpose>, context: &Context) -> Option<Egress> {
    const USES: [Purpose; 2] = [Purpose::Status, Purpose::Delivery];
    fields.check_keys(&["type", "uses"], &[]);
    super::forge::require(fields.at, context);
    if let Some(at) = fields.get("uses").filter(|_| !uses.iter().all(|purpose| USES.contains(purpose))) {
        let fix = "send asks and alerts to another channel";
        at.report(Code::ConflictingKeys, "a pull request's comment takes only `status` and `delivery`", fix);
    }
    let transport = Transport::Api(Api::Forge(context.source.borrow().forge.as_ref()?.access.clone()));
    let address = Address {
        kind: COMMENT_KIND.to_owned(),
        target: "its pull request".to_owned(),
        endpoint: endpoint(fields, transport),
    };
    Some(Egress { address, uses: if fields.get("uses").is_some() { uses } else { USES.into() }, timeout: None })
}

fn chat_target(fields: Fields<'_>, may_answer: bool) -> Option<&str> {
    match fields.get("target") {
        Some(target) => target.text(),
        None if may_answer && !fields.is_blank("target") => Some(""),
        None => {
            let fix = "name the channel in quotes, as in `target: \"#builds\"`; an unquoted `#` starts a comment";
            fields.at.fail(Code::MissingKey, "`target` is missing", fix)
        }
    }
}

/// A URL that is a secret goes by its variable's name wherever the target is shown.
fn webhook(fields: Fields) -> Option<(String, Option<Endpoint>)> {
    let secret_env = fields.require("secret_env").and_then(variable);
    let at = fields.one_of(&["target", "url_env"])?;
    let (target, url_env) = match at.name {
        "target" => (at.text()?.trim().to_owned(), None),
        _ => variable(at).map(|name| (format!("${name}"), Some(name)))?,
    };
    let receiver_deduplicates = fields.flag("receiver_deduplicates");
    Some((target, endpoint(fields, Transport::Webhook { url_env, secret_env: secret_env?, receiver_deduplicates })))
}

fn email(fields: Fields) -> Option<(String, Option<Endpoint>)> {
    let from = fields.require("from").and_then(Cursor::text);
    let url_env = fields.get("url_env").and_then(variable).unwrap_or(SMTP_URL_VARIABLE.to_owned());
    let password_env = fields.get("password_env").and_then(variable);
    let recipients = fields.require("target")?.items().into_iter().filter_map(Cursor::text).map(str::trim);
    let transport = Transport::Email { from: from?.trim().to_owned(), url_env, password_env };
    Some((recipients.collect::<Vec<_>>().join(", "), endpoint(fields, transport)))
}

fn endpoint(fields: Fields, transport: Transport) -> Option<Endpoint> {
    let seconds = fields.get("timeout_seconds").and_then(|at| at.fraction(0.1..=SEND_TIMEOUT_SECS_MAX));
    Some(Endpoint { transport, timeout: seconds.map_or(SEND_TIMEOUT_DEFAULT, Duration::from_secs_f64) })
}

fn variable(at: Cursor) -> Option<String> {
    variable_name(at, at.text()?)
}

fn timeout(fields: Fields) -> Option<HoldTimeout> {
    let spellings = ["hold_timeout_seconds", "hold_timeout_minutes"];
    spellings.iter().chain(&["on_timeout"]).find(|key| fields.get(key).is_some())?;
    let actions =
        [("scrap", OnTimeout::Scrap), ("proceed_with_findings", OnTimeout::Proceed), ("escalate", OnTimeout::Escalate)];
    let action = fields.require("on_timeout").and_then(|at| at.choice(&actions));
    let at = fields.one_of(&spellings)?;
    Some(HoldTimeout {
        after: at.duration(Duration::from_secs(if at.name == spellings[0] { 1 } else { 60 }))?,
        action: action?,
    })
}
