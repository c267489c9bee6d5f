//! A station's `check`: by a critic, or by a person.

use super::station::Shared;
use super::worker::{self, Worker};
use super::{Context, chat};
use crate::conversation::Ask;
use crate::cursor::{Cursor, Fields};
use crate::model::{Artifact, Work};

const REWORK_KEYS: [&str; 4] = ["kind", "on_reject", "rework_cap", "cap_policy"];
const ASK_KEYS: [&str; 4] = ["ask_template", "ask_attach", "selection_out", "approvers"];
const RESERVED_KEYS: &[&str] = &["class", "progress_signal"];
/// A person who can send work back expects to be able to.
const APPROVAL_REWORKS_DEFAULT: u32 = 10;

pub(super) struct Gate<'a> {
    pub critic: Worker,
    pub on_reject: Option<Cursor<'a>>,
    pub rework_cap: u32,
    pub proceed_at_cap: bool,
    pub selection_out: Option<Cursor<'a>>,
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Gate,
    Rank,
    Approval,
}

/// `files` are the station's inputs and outputs.
pub(super) fn read<'a>(
    at: Cursor<'a>,
    files: &[Artifact],
    network: bool,
    shared: Shared,
    context: &Context,
) -> Option<Gate<'a>> {
    let fields = at.mapping()?;
    let kind = match fields.get("kind") {
        Some(kind) if kind.text()? == "market" => return kind.unsupported("`market` checks"),
        Some(kind) => kind.choice(&[("gate", Kind::Gate), ("rank", Kind::Rank), ("approval", Kind::Approval)])?,
        None => Kind::Gate,
    };
    if let Some(critic) = fields.get("critic").filter(|_| kind == Kind::Rank) {
        return critic.unsupported("ranking by a critic");
    }
    let keys = match kind {
        Kind::Gate => [&REWORK_KEYS[..], &["critic"]].concat(),
        Kind::Rank => [&ASK_KEYS[..], &["kind", "candidates_from", "no_selection_policy"]].concat(),
        Kind::Approval => [REWORK_KEYS, ASK_KEYS].concat(),
    };
    fields.check_keys(&keys, RESERVED_KEYS);

    let sends_back = kind == Kind::Approval && fields.get("on_reject").is_some();
    let rework_cap = fields.get("rework_cap").and_then(|at| at.integer(0..=u32::MAX));
    let rework_cap = rework_cap.unwrap_or(if sends_back { APPROVAL_REWORKS_DEFAULT } else { 0 });
    let on_reject = if rework_cap > 0 { fields.require("on_reject") } else { fields.get("on_reject") };
    // Only the check's own setting may overrule a person.
    let proceed_at_cap =
        fields.get("cap_policy").and_then(proceeds).unwrap_or(shared.proceed_at_cap && kind == Kind::Gate);
    let critic = match kind {
        Kind::Gate => critic(fields.require("critic")?, network, context)?,
        _ => Worker { role: None, work: Work::Ask(ask(fields, kind, files, context)?) },
    };
    Some(Gate { critic, on_reject, rework_cap, proceed_at_cap, selection_out: fields.get("selection_out") })
}

fn critic(at: Cursor, network: bool, context: &Context) -> Option<Worker> {
    match worker::read(at, &[], network, context)? {
        Worker { role, work: Work::Command(command) } => Some(Worker { role, work: Work::Critic(command) }),
        _ => at.expected("a command", "give the critic a `command` that prints its verdict"),
    }
}

fn ask(fields: Fields, kind: Kind, files: &[Artifact], context: &Context) -> Option<Ask> {
    let template = fields.get("ask_template").and_then(|at| {
        let text = at.text()?;
        let names_a_file =
            !text.contains([' ', '\n', '{']) && std::path::Path::new(text).extension().is_some_and(|it| !it.is_empty());
        worker::template(at, names_a_file, files, context)
    });
    Some(Ask {
        template,
        attachments: fields.list("ask_attach").into_iter().filter_map(|at| named(at, files)).collect(),
        proceeds_unasked: fields.get("no_selection_policy").and_then(proceeds).unwrap_or(false),
        approvers: chat::people(fields, "approvers"),
        candidates: if kind == Kind::Rank { Some(named(fields.require("candidates_from")?, files)?) } else { None },
    })
}

/// A path means the same as it does among the station's `files`, and otherwise starts at the workspace.
pub(super) fn named(at: Cursor, files: &[Artifact]) -> Option<Artifact> {
    let path = at.path()?;
    let in_card_dir = files.iter().any(|file| file.in_card_dir && file.path.covers(&path));
    Some(Artifact { path, in_card_dir, volatile: false })
}

pub(super) fn proceeds(at: Cursor) -> Option<bool> {
    at.choice(&[("scrap", false), ("proceed_with_findings", true)])
}
