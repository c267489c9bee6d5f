//! `channels.egress`.

use std::time::Duration;

use super::Context;
use crate::conversation::{HoldTimeout, OnTimeout};
use crate::cursor::{Cursor, Fields};
use crate::model::{Address, Egress, Purpose};
use crate::problem::Code;

const KEYS: &[&str] = &["type", "target", "uses", "hold_timeout_seconds", "hold_timeout_minutes", "on_timeout"];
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
        return vec![Egress {
            address: Address { kind: kind.to_owned(), target: String::new() },
            uses: all.into(),
            timeout: None,
        }];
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

fn entry(at: Cursor, may_answer: bool, context: &Context) -> Option<(Egress, bool)> {
    let fields = at.fields(KEYS, &[])?;
    let kind = fields.require("type").and_then(|at| context.vendor(at, |vendors| vendors.egress_kinds));
    let uses = fields.list("uses").into_iter().filter_map(|at| at.choice(&PURPOSES)).collect();
    let timeout = timeout(fields);
    let target = match fields.get("target") {
        Some(target) => target.text()?,
        None if may_answer && !fields.is_blank("target") => "",
        None => {
            let fix = "name the channel in quotes, as in `target: \"#builds\"`; an unquoted `#` starts a comment";
            return at.fail(Code::MissingKey, "`target` is missing", fix);
        }
    };
    Some((
        Egress { address: Address { target: target.to_owned(), kind: kind? }, uses, timeout },
        fields.get("uses").is_some(),
    ))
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
