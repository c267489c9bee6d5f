//! A station's `check`: by a critic, by a person, or by one and then the other.

use super::station::Output;
use super::worker::{self, Post, Worker};
use super::{Context, chat};
use crate::conversation::Ask;
use crate::cursor::{Cursor, Fields};
use crate::model::Artifact;
use crate::problem::Code;
use crate::work::Work;

const COMMON_KEYS: [&str; 2] = ["kind", "class"];
const REWORK_KEYS: [&str; 3] = ["on_reject", "rework_cap", "cap_policy"];
const CRITIC_KEYS: [&str; 2] = ["critic", "progress_signal"];
const ASK_KEYS: [&str; 4] = ["ask_template", "ask_attach", "selection_out", "approvers"];
/// A person who can send work back expects to be able to.
const APPROVAL_REWORKS_DEFAULT: u32 = 10;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum CapPolicy {
    Scrap,
    Proceed,
    Hold,
}

pub(super) struct Gate<'a> {
    pub fields: Fields<'a>,
    /// Only a market check may have neither this nor `ask`.
    pub critic: Option<Worker>,
    pub ranking: Option<Output<'a>>,
    pub ask: Option<Ask>,
    pub selection: Option<Output<'a>>,
    pub rework_cap: u32,
    pub at_cap: CapPolicy,
    pub guards_risk: bool,
    pub awaits_market: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Gate,
    Market,
    RankByCritic,
    Pick,
    Approval,
}

pub(super) fn read<'a>(at: Cursor<'a>, post: &Post<'_, 'a>, context: &Context) -> Option<Gate<'a>> {
    let fields = at.mapping()?;
    let kind = kind(fields)?;
    let guards_risk = fields.get("class").and_then(|at| at.choice(&[("taste", false), ("risk", true)])) == Some(true);
    fields.get("progress_signal").map(|at| at.choice(&[("findings_hash", ())]));
    for at in ["cap_policy", "no_selection_policy"].into_iter().filter_map(|key| fields.get(key)) {
        let has_no_result = kind == Kind::RankByCritic && at.name == "cap_policy";
        if at.text() == Some("proceed_with_findings") && (guards_risk || has_no_result) {
            let why = if guards_risk { "a risk check never proceeds with findings" } else { "nothing would be ranked" };
            at.report(Code::ConflictingKeys, why, "choose another policy");
        }
    }

    let sends_back = kind == Kind::Approval && fields.get("on_reject").is_some();
    let rework_cap = fields.get("rework_cap").and_then(|at| at.integer(0..=u32::MAX));
    let at_cap = fields.get("cap_policy").and_then(cap_policy).unwrap_or(match (kind, context.cap_policy) {
        // A plan that cannot be agreed on is a matter for a person.
        (Kind::Gate, _) if post.station.get("child_entry").is_some() => CapPolicy::Hold,
        (Kind::Market, _) if !guards_risk => CapPolicy::Proceed,
        // Only the check's own setting may overrule a person.
        (_, CapPolicy::Proceed) if guards_risk || kind != Kind::Gate => CapPolicy::Scrap,
        (_, policy) => policy,
    });
    let critic = match if kind == Kind::Gate { Some(fields.require("critic")?) } else { fields.get("critic") } {
        Some(at) if !matches!(kind, Kind::Pick | Kind::Approval) => Some(critic(at, kind, post, context)?),
        _ => None,
    };
    let ranking = match (kind, fields.get("ranking_out")) {
        (Kind::RankByCritic, Some(at)) => Output::named(at, post.station),
        (Kind::RankByCritic, None) => Output::implied(post.station, "ranking.json"),
        _ => None,
    };
    // With nobody to ask, a critic that can send work back is a filter, and its shortlist is the result.
    let is_filter = !context.can_ask
        && (fields.get("on_reject").is_some() || rework_cap.is_some())
        && ASK_KEYS.iter().chain(&["no_selection_policy"]).all(|key| fields.get(key).is_none());
    let candidates = match kind {
        Kind::Pick => Some(Some(named(fields.require("candidates_from")?, post.shown)?)),
        Kind::RankByCritic if !is_filter => Some(Some(ranking.as_ref()?.file.clone())),
        Kind::Approval => Some(None),
        Kind::Gate | Kind::Market | Kind::RankByCritic => None,
    };
    Some(Gate {
        fields,
        critic,
        ranking,
        ask: candidates.map(|candidates| ask(fields, candidates, post.shown, context)),
        selection: fields.get("selection_out").and_then(|at| Output::named(at, post.station)),
        rework_cap: rework_cap.unwrap_or(if sends_back { APPROVAL_REWORKS_DEFAULT } else { 0 }),
        at_cap,
        guards_risk,
        awaits_market: kind == Kind::Market,
    })
}

/// Also checks that the keys fit it.
fn kind(fields: Fields) -> Option<Kind> {
    let kinds = [("gate", Kind::Gate), ("rank", Kind::Pick), ("market", Kind::Market), ("approval", Kind::Approval)];
    let kind = match fields.get("kind").map_or(Some(Kind::Gate), |at| at.choice(&kinds))? {
        Kind::Pick if fields.one_of(&["critic", "candidates_from"])?.name == "critic" => Kind::RankByCritic,
        kind => kind,
    };
    let keys: &[&[&str]] = match kind {
        Kind::Market if fields.get("critic").is_none() => &[&["critic"]],
        Kind::Gate | Kind::Market => &[&REWORK_KEYS, &CRITIC_KEYS],
        Kind::RankByCritic => &[&REWORK_KEYS, &CRITIC_KEYS, &ASK_KEYS, &["ranking_out", "no_selection_policy"]],
        Kind::Pick => &[&ASK_KEYS, &["candidates_from", "no_selection_policy"]],
        Kind::Approval => &[&REWORK_KEYS, &ASK_KEYS],
    };
    fields.check_keys(&[&COMMON_KEYS, &keys.concat()[..]].concat(), &[]);
    Some(kind)
}

fn critic(at: Cursor, kind: Kind, post: &Post, context: &Context) -> Option<Worker> {
    let critic = worker::read(at, post, context)?;
    match critic.work {
        Work::Make(labour) if kind == Kind::RankByCritic => Some(Worker { work: Work::Rank(labour), ..critic }),
        Work::Make(labour) => Some(Worker { work: Work::Critic(labour), ..critic }),
        _ => at.expected("a model or a command", "give the critic a `model`, or a `command` that prints its verdict"),
    }
}

fn ask(fields: Fields, candidates: Option<Artifact>, files: &[Artifact], context: &Context) -> Ask {
    let template = fields.get("ask_template").and_then(|at| {
        let text = at.text()?;
        let names_a_file =
            !text.contains([' ', '\n', '{']) && std::path::Path::new(text).extension().is_some_and(|it| !it.is_empty());
        worker::template(at, names_a_file, files, context)
    });
    let policies = [("scrap", false), ("proceed_with_findings", true)];
    Ask {
        template,
        attachments: fields.list("ask_attach").into_iter().filter_map(|at| named(at, files)).collect(),
        proceeds_unasked: fields.get("no_selection_policy").and_then(|at| at.choice(&policies)).unwrap_or(false),
        guards_checkout: false,
        approvers: chat::people(fields, "approvers"),
        candidates,
    }
}

/// A path means the same as it does among the station's `files`, and otherwise starts at the workspace.
pub(super) fn named(at: Cursor, files: &[Artifact]) -> Option<Artifact> {
    let path = at.path()?;
    let in_card_dir = files.iter().any(|file| file.in_card_dir && file.path.covers(&path));
    Some(Artifact { in_card_dir, ..Artifact::at(path) })
}

pub(super) fn cap_policy(at: Cursor) -> Option<CapPolicy> {
    at.choice(&[("scrap", CapPolicy::Scrap), ("proceed_with_findings", CapPolicy::Proceed), ("hold", CapPolicy::Hold)])
}
