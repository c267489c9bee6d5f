//! One entry of `stations`, as written. Names of other stations are resolved in `graph`.

use super::Context;
use super::check::{self, Gate};
use super::worker::{self, Worker};
use crate::conversation::Delivery;
use crate::cursor::{Cursor, Fields};
use crate::model::{Artifact, FanIn, Work};
use crate::names::StationId;
use crate::problem::Code;

const KEYS: &[&str] = &[
    "id",
    "worker",
    "next",
    "wip",
    "effectful",
    "on_failure",
    "inputs",
    "outputs",
    "input_scope",
    "output_scope",
    "check",
    "depends_on",
    "network_egress",
    "fan_out",
    "child_entry",
    "child_terminal",
    "resume_at",
    "fan_in",
    "deliver",
];
const RESERVED_KEYS: &[&str] =
    &["skip_when", "materialize", "adapter", "image_inputs", "overlap", "child_stagger_seconds"];
const FAN_OUT_KEYS: [&str; 4] = ["fan_out", "child_entry", "child_terminal", "resume_at"];

/// Flow-wide settings that stations fall back on.
#[derive(Clone, Copy)]
pub(super) struct Shared {
    pub proceed_at_cap: bool,
    pub can_deliver: bool,
}

/// A part that failed to read is `None`, so that the graph can still be checked around it.
pub(super) struct Declared<'a> {
    pub id: StationId,
    pub fields: Fields<'a>,
    pub at: Cursor<'a>,
    pub worker: Option<Worker>,
    pub gate: Option<Gate<'a>>,
    pub wip: u32,
    pub effectful: bool,
    pub holds_on_failure: bool,
    pub inputs: Vec<Artifact>,
    /// The gate's `selection_out`, if it has one, comes last.
    pub outputs: Vec<(Artifact, Cursor<'a>)>,
    pub fan_in: Option<FanIn>,
    pub deliver: Delivery,
}

pub(super) fn read_all<'a>(at: Cursor<'a>, shared: Shared, context: &Context) -> Option<Vec<Declared<'a>>> {
    let items = at.items();
    if items.is_empty() {
        return at.fail(Code::MissingKey, "the flow has no stations", "add one, with an `id` and a `worker`");
    }
    Some(items.into_iter().filter_map(|item| read(item, shared, context)).collect())
}

fn read<'a>(item: Cursor<'a>, shared: Shared, context: &Context) -> Option<Declared<'a>> {
    let fields = item.fields(KEYS, RESERVED_KEYS)?;
    let network = fields.get("network_egress").and_then(worker::allows_network).unwrap_or(context.network);
    let worker = if fields.get("check").is_some() { fields.get("worker") } else { fields.require("worker") };
    let (inputs, mut outputs, scoped) = artifacts(fields);
    let files: Vec<Artifact> = inputs.iter().chain(outputs.iter().map(|(output, _)| output)).cloned().collect();
    let worker = worker.and_then(|at| worker::read(at, &inputs, network, context));
    let mut gate = fields.get("check").and_then(|at| check::read(at, &files, network, shared, context));
    let effectful = fields.flag("effectful");
    let on_failure = fields.get("on_failure").and_then(|at| at.choice(&[("hold", true), ("scrap", false)]));
    let wip = fields.get("wip").and_then(Cursor::count).unwrap_or(1);
    let deliver = fields.get("deliver").and_then(|at| delivery(at, &files, shared)).unwrap_or_default();
    let fan_in = fields.get("fan_in").and_then(fan_in);
    check_shape(fields, worker.as_ref(), outputs.len());
    if let Some(Gate { selection_out, .. }) = &mut gate {
        let output = selection_out
            .and_then(|at| Some((Artifact { path: at.path()?, in_card_dir: scoped, volatile: false }, at)));
        *selection_out = output.as_ref().map(|(_, at)| *at);
        outputs.extend(output);
    }

    let at = fields.require("id")?;
    let id: StationId = at.parsed()?;
    if id.is_kernels_own() {
        return at.fail(Code::InvalidValue, format!("`{id}` names one of the kernel's own lanes"), "choose another id");
    }
    let holds_on_failure = on_failure.unwrap_or(effectful);
    Some(Declared { id, fields, at, worker, gate, wip, effectful, holds_on_failure, inputs, outputs, fan_in, deliver })
}

/// Keys that only make sense together.
fn check_shape(fields: Fields, worker: Option<&Worker>, outputs: usize) {
    if matches!(worker, Some(Worker { work: Work::Template(_), .. })) && outputs != 1 {
        fields.at.report(Code::InvalidValue, "a template writes exactly one file", "list one path in `outputs`");
    }
    if fields.get("worker").is_none() && fields.get("check").is_some() {
        for at in ["outputs", "effectful"].into_iter().filter_map(|key| fields.get(key)) {
            at.report(Code::ConflictingKeys, format!("`{}` needs a `worker`", at.name), "add one, or remove the key");
        }
    }
    if FAN_OUT_KEYS.iter().any(|key| fields.get(key).is_some()) {
        FAN_OUT_KEYS.iter().for_each(|key| _ = fields.require(key));
        if outputs == 0 {
            let fix = "list the file that the worker writes them to as the first of `outputs`";
            fields.at.report(Code::InvalidFanOut, "nothing says where the children are proposed", fix);
        }
    }
}

fn artifacts(fields: Fields<'_>) -> (Vec<Artifact>, Vec<(Artifact, Cursor<'_>)>, bool) {
    let artifact = |at: Cursor, in_card_dir| Some(Artifact { path: at.path()?, in_card_dir, volatile: false });
    let mut inputs: Vec<Artifact> = fields.list("inputs").into_iter().filter_map(|at| artifact(at, false)).collect();
    for at in fields.section("input_scope", &["owned_dir"], &[]).list("owned_dir") {
        let Some(path) = at.path() else { continue };
        match inputs.iter_mut().find(|input| input.path == path) {
            Some(input) => input.in_card_dir = true,
            None => at.report(Code::InvalidValue, format!("`{path}` is not one of `inputs`"), "list it there too"),
        }
    }
    inputs.iter_mut().filter(|input| input.path.as_str() == "seed.json").for_each(|seed| seed.in_card_dir = true);

    let scopes = [("project_root", false), ("owned_dir", true)];
    let scoped = fields.get("output_scope").and_then(|at| at.choice(&scopes)).unwrap_or(false);
    let outputs: Vec<_> =
        fields.list("outputs").into_iter().filter_map(|at| Some((artifact(at, scoped)?, at))).collect();
    for (output, at) in &outputs {
        if inputs.iter().any(|input| input.in_card_dir == scoped && output.path.covers(&input.path)) {
            let message = format!("`{}` is both read and written, so a retry would read a half-made file", output.path);
            at.report(Code::OverlappingOutputs, message, "write the result under another name");
        }
    }
    (inputs, outputs, scoped)
}

fn fan_in(at: Cursor) -> Option<FanIn> {
    let named = [("all", FanIn::All), ("best_effort", FanIn::BestEffort)];
    if !at.is_map() {
        let is_number = at.text()?.starts_with(|c: char| c.is_ascii_digit());
        return if is_number { at.count().map(FanIn::Quorum) } else { at.choice(&named) };
    }
    let fields = at.fields(&["policy", "k"], &[])?;
    let policy = fields.require("policy")?.choice(&[named[0], named[1], ("quorum", FanIn::Quorum(1))])?;
    match (policy, fields.get("k")) {
        (FanIn::Quorum(_), _) => fields.require("k")?.count().map(FanIn::Quorum),
        (_, Some(k)) => k.fail(Code::ConflictingKeys, "`k` belongs to a quorum", "set `policy: quorum`, or remove `k`"),
        (policy, None) => Some(policy),
    }
}

fn delivery(at: Cursor, files: &[Artifact], shared: Shared) -> Option<Delivery> {
    let fields = at.fields(&["message", "files", "thread_from", "caption"], &[])?;
    if !shared.can_deliver {
        let fix = "add an entry to `channels.egress` whose `uses` includes `delivery`";
        at.report(Code::NoDeliveryChannel, "there is no channel to deliver to", fix);
    }
    let listed = if fields.get("message").is_none() || fields.get("caption").is_some() {
        fields.require("files")
    } else {
        fields.get("files")
    };
    let text = |key| fields.get(key).and_then(Cursor::text).map(str::to_owned);
    Some(Delivery {
        message: fields.get("message").and_then(|at| check::named(at, files)),
        files: listed
            .and_then(super::ingress::non_empty)
            .unwrap_or_default()
            .into_iter()
            .filter_map(|at| check::named(at, files))
            .collect(),
        thread_from: text("thread_from"),
        caption: text("caption"),
    })
}
