//! `channels.egress`.

use super::Context;
use crate::cursor::Cursor;
use crate::model::{Address, Egress, Purpose};
use crate::problem::Code;

const PURPOSES: [(&str, Purpose); 4] = [
    ("status", Purpose::Status),
    ("hitl", Purpose::Hitl),
    ("alerts", Purpose::Alerts),
    ("delivery", Purpose::Delivery),
];

/// An entry without `uses` takes whatever no other entry is named for.
pub(super) fn read(items: Vec<Cursor>, context: &Context) -> Vec<Egress> {
    let entry = |at: Cursor| {
        let fields =
            at.fields(&["type", "target", "uses"], &["hold_timeout_seconds", "hold_timeout_minutes", "on_timeout"])?;
        let kind = fields.require("type").and_then(|at| context.vendor(at, |vendors| vendors.egress_kinds));
        let uses = fields.get("uses").map(|at| at.items().into_iter().filter_map(|at| at.choice(&PURPOSES)).collect());
        let Some(target) = fields.get("target") else {
            let fix = "name the channel in quotes, as in `target: \"#builds\"`; an unquoted `#` starts a comment";
            return at.fail(Code::MissingKey, "`target` is missing", fix);
        };
        Some((Address { target: target.text()?.to_owned(), kind: kind? }, uses))
    };
    let entries: Vec<(Address, Option<Vec<Purpose>>)> = items.into_iter().filter_map(entry).collect();
    let named: Vec<Purpose> = entries.iter().filter_map(|entry| entry.1.clone()).flatten().collect();
    let rest: Vec<Purpose> =
        PURPOSES.iter().map(|purpose| purpose.1).filter(|purpose| !named.contains(purpose)).collect();
    entries.into_iter().map(|(address, uses)| Egress { address, uses: uses.unwrap_or(rest.clone()) }).collect()
}
