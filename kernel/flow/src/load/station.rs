//! One entry of `stations`, as written. Names of other stations are resolved in `graph`.

use std::num::NonZeroU32;
use std::time::Duration;

use super::Context;
use super::adapter::{self, Adapter};
use super::check::{self, Gate};
use super::worker::{self, Post, Worker};
use crate::conversation::Delivery;
use crate::cursor::{Cursor, Fields};
use crate::model::{Artifact, CHILDREN_MAX, FanIn, Flow, SEED_FILE, Skip, Station};
use crate::names::{RelPath, StationId};
use crate::problem::Code;
use crate::routing::Yield;
use crate::work::{Form, Work};

const KEYS: &[&str] = &[
    "id",
    "worker",
    "next",
    "wip",
    "overlap",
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
    "skip_when",
    "materialize",
    "adapter",
    "image_inputs",
    "child_stagger_seconds",
    "writes",
    "result",
    "max_turns",
    "on_error",
    "join_when",
];
const PROPOSAL_KEYS: [&str; 3] = ["child_entry", "child_terminal", "resume_at"];
/// May be listed among the inputs, and is no file.
const FEEDBACK: &str = "feedback";

/// A part that failed to read is `None`, so that the graph can still be checked around it.
pub(super) struct Declared<'a> {
    pub id: StationId,
    pub fields: Fields<'a>,
    pub at: Cursor<'a>,
    pub worker: Option<Worker>,
    pub gate: Option<Gate<'a>>,
    /// One that follows the worker. One that works alone is the worker.
    pub adapter: Option<Adapter<'a>>,
    pub wip: u32,
    pub attempts_max: u32,
    pub effectful: bool,
    pub holds_on_failure: bool,
    pub materializes: bool,
    pub inputs: Vec<Artifact>,
    /// The worker's.
    pub outputs: Vec<Output<'a>>,
    pub variants: Option<u32>,
    pub stagger: Duration,
    pub fan_in: Option<FanIn>,
    pub skip: Option<Skip>,
    pub deliver: Delivery,
    pub yields: Yield,
}

pub(super) struct Output<'a> {
    pub file: Artifact,
    pub at: Cursor<'a>,
    /// The flow does not say where it goes.
    pub is_implied: bool,
}

impl<'a> Output<'a> {
    pub fn named(at: Cursor<'a>, station: Fields) -> Option<Self> {
        let in_card_dir = scopes_outputs(station) == Some(true);
        Some(Self { file: Artifact { in_card_dir, ..Artifact::at(at.path()?) }, at, is_implied: false })
    }

    /// Named after the station.
    pub fn implied(station: Fields<'a>, extension: &str) -> Option<Self> {
        let at = station.get("id")?;
        Some(Self { file: Artifact::at(format!("{}.{extension}", at.text()?).parse().ok()?), at, is_implied: true })
    }
}

pub(super) fn scopes_outputs(station: Fields) -> Option<bool> {
    station.get("output_scope")?.choice(&[("project_root", false), ("owned_dir", true)])
}

impl<'a> Declared<'a> {
    /// All that it writes.
    pub fn made(&self) -> impl Iterator<Item = &Output<'a>> {
        let checks = self.gate.iter().flat_map(|gate| gate.ranking.iter().chain(&gate.selection));
        self.outputs.iter().chain(checks).chain(self.adapter.iter().flat_map(|adapter| &adapter.output))
    }

    pub fn made_mut(&mut self) -> impl Iterator<Item = &mut Output<'a>> {
        let checks = self.gate.iter_mut().flat_map(|gate| gate.ranking.iter_mut().chain(&mut gate.selection));
        self.outputs.iter_mut().chain(checks).chain(self.adapter.iter_mut().flat_map(|adapter| &mut adapter.output))
    }

    pub fn makes_something(&self) -> bool {
        ["worker", "adapter"].iter().any(|key| self.fields.get(key).is_some()) && !only_selects(self.fields)
    }

    /// Whether the first to work here is a model without a prompt.
    pub fn has_no_prompt(&self) -> bool {
        let critic = self.gate.as_ref().and_then(|gate| gate.critic.as_ref()).filter(|_| !self.makes_something());
        self.worker.as_ref().or(critic).and_then(|first| first.work.model()).is_some_and(|call| call.prompt.is_none())
    }

    pub fn has_agent(&self) -> bool {
        self.worker.as_ref().is_some_and(|worker| worker.work.agent().is_some())
    }

    /// That of its worker, its critic and its subflow's stations.
    pub fn works(&self) -> impl Iterator<Item = &Work> {
        let critic = self.gate.iter().flat_map(|gate| &gate.critic);
        self.worker.iter().chain(critic).map(|it| &it.work).chain(self.inner_stations().iter().map(|it| &it.work))
    }

    /// Those of the subflow that it runs, if any.
    pub fn inner_stations(&self) -> &[Station] {
        self.subflow().map_or(&[], |flow| &flow.stations)
    }

    pub fn subflow(&self) -> Option<&Flow> {
        self.worker.as_ref()?.subflow.as_deref()
    }

    pub fn spawns_variants(&self) -> bool {
        matches!(self.worker, Some(Worker { work: Work::Variants(_), .. }))
    }

    /// The station at which the parent makes this one's variants. It takes over any join.
    pub fn spawner(&mut self, count: u32) -> Self {
        Self {
            id: self.id.stage("variants"),
            worker: Some(Worker { role: None, work: Work::Variants(count), subflow: None }),
            gate: None,
            adapter: None,
            effectful: false,
            materializes: false,
            inputs: Vec::new(),
            outputs: Vec::new(),
            variants: None,
            fan_in: self.fan_in.take(),
            skip: None,
            deliver: Delivery::default(),
            yields: Yield::default(),
            ..*self
        }
    }
}

pub(super) fn read_all<'a>(at: Cursor<'a>, context: &Context) -> Option<Vec<Declared<'a>>> {
    let items = at.items();
    if items.is_empty() {
        return at.fail(Code::MissingKey, "the flow has no stations", "add one, with an `id` and a `worker`");
    }
    context.overall.borrow_mut().stations += items.len();
    Some(items.into_iter().filter_map(|item| read(item, context)).collect())
}

fn read<'a>(item: Cursor<'a>, context: &Context) -> Option<Declared<'a>> {
    let fields = item.fields(KEYS, &[])?;
    let may_overlap = fields.get("overlap").and_then(Cursor::flag) != Some(false);
    let network = fields.get("network_egress").and_then(worker::allows_network).or(context.network);
    let (inputs, mut outputs) = artifacts(fields);
    outputs.retain(|output| selection_path(fields).as_ref() != Some(&output.file.path));
    let mut files: Vec<Artifact> = inputs.iter().chain(outputs.iter().map(|output| &output.file)).cloned().collect();
    let post = Post { station: fields, shown: &inputs, outputs: &[], network, judges: false };
    let (worker, adapter) = makers(&post, &files, &mut outputs, context);
    files.extend(outputs.iter().filter(|output| output.is_implied).map(|output| output.file.clone()));
    let gate =
        fields.get("check").and_then(|at| check::read(at, &Post { shown: &files, judges: true, ..post }, context));
    let effectful = fields.flag("effectful");
    let on_failure = fields.get("on_failure").and_then(|at| at.choice(&[("hold", true), ("scrap", false)]));
    let stagger = fields.get("child_stagger_seconds").and_then(|at| at.pause(Duration::from_secs(1)));
    let fan_out = fields.get("fan_out").and_then(|at| at.integer(1..=CHILDREN_MAX));
    check_shape(fields, worker.as_ref(), gate.as_ref(), outputs.len());
    Some(Declared {
        wip: fields.get("wip").and_then(Cursor::count).filter(|_| may_overlap).unwrap_or(1),
        attempts_max: context.attempts_max,
        effectful,
        holds_on_failure: on_failure.unwrap_or(effectful),
        materializes: fields.get("materialize").and_then(|at| at.choice(&[("on_approval", ())])).is_some(),
        variants: fan_out.filter(|_| PROPOSAL_KEYS.iter().all(|key| fields.get(key).is_none())),
        stagger: stagger.unwrap_or_default(),
        fan_in: fields.get("fan_in").and_then(fan_in),
        skip: None,
        yields: super::state::read_yield(fields, worker.as_ref().map(|worker| &worker.work), context),
        deliver: fields.get("deliver").and_then(|at| delivery(at, &files, context)).unwrap_or_default(),
        at: fields.require("id")?,
        id: id(fields.require("id")?)?,
        fields,
        worker,
        gate,
        adapter,
        inputs,
        outputs,
    })
}

fn selection_path(station: Fields) -> Option<RelPath> {
    station.get("check").filter(|at| at.is_map())?.mapping()?.get("selection_out")?.path()
}

/// A pick whose only output is the selection leaves a worker nothing to make.
fn only_selects(station: Fields) -> bool {
    let is_rank = || station.get("check")?.mapping()?.text("kind").filter(|kind| kind == "rank");
    matches!(station.list("outputs")[..], [only] if selection_path(station).is_some_and(|it| only.path() == Some(it)) && is_rank().is_some())
}

fn id(at: Cursor) -> Option<StationId> {
    let id: StationId = at.parsed()?;
    if id.is_kernels_own() {
        let fix = "choose another id, without a slash or a colon";
        return at.fail(Code::InvalidValue, format!("`{id}` names one of the kernel's own lanes"), fix);
    }
    Some(id)
}

/// The worker, and the adapter that follows it. Leaves the worker's own in `outputs`.
fn makers<'a>(
    post: &Post<'_, 'a>,
    files: &[Artifact],
    outputs: &mut Vec<Output<'a>>,
    context: &Context,
) -> (Option<Worker>, Option<Adapter<'a>>) {
    let fields = post.station;
    let is_needed = fields.get("check").is_none() && fields.get("adapter").is_none();
    let at = if is_needed { fields.require("worker") } else { fields.get("worker").filter(|_| !only_selects(fields)) };
    let works_alone = fields.get("adapter").is_some() && at.is_none_or(worker::is_nominal);
    let adapter = adapter::read(fields, works_alone, files, outputs, context);
    if works_alone {
        let (role, Some(Adapter { work, output })) = (at.and_then(|at| at.mapping()?.text("role")), adapter) else {
            return (None, None);
        };
        *outputs = output.into_iter().collect();
        return (Some(Worker { role, work, subflow: None }), None);
    }
    let own: Vec<Artifact> = outputs.iter().map(|output| output.file.clone()).collect();
    let worker = at.and_then(|at| worker::read(at, &Post { outputs: &own, ..*post }, context));
    // What an agent changes is its result, and so is what a model writes to the state.
    let has_other_result = ["writes", "max_turns"].iter().any(|key| fields.get(key).is_some());
    let answers = |work: &&Work| !has_other_result && work.agent().is_none_or(|agent| agent.read_only);
    let work = worker.as_ref().map(|worker| &worker.work).filter(answers);
    let unnamed = work.and_then(Work::model).filter(|_| outputs.is_empty());
    outputs.extend(unnamed.and_then(|call| match call.form {
        Form::Text => Output::implied(fields, "txt"),
        Form::Json(_) => Output::implied(fields, "json"),
        Form::Images => Output::implied(fields, "png"),
    }));
    (worker, adapter)
}

/// Keys that only make sense together.
fn check_shape(fields: Fields, worker: Option<&Worker>, gate: Option<&Gate>, outputs: usize) {
    let needs = |key, what: &str| {
        if let Some(at) = fields.get(key) {
            at.report(Code::ConflictingKeys, format!("`{key}` needs {what}"), "add that, or remove the key");
        }
    };
    let work = worker.map(|worker| &worker.work);
    if matches!(work, Some(Work::Template(_))) && outputs != 1 {
        fields.at.report(Code::InvalidValue, "a template writes exactly one file", "list one path in `outputs`");
    }
    if work.and_then(Work::command).is_some_and(|command| command.schema.is_some()) && outputs == 0 {
        fields.require("outputs");
    }
    if fields.get("worker").or(fields.get("adapter")).is_none()
        && fields.get("check").is_some()
        && !only_selects(fields)
    {
        ["outputs", "effectful", "writes", "result", "max_turns"].into_iter().for_each(|key| needs(key, "a `worker`"));
    }
    let all_read =
        worker.is_some() == fields.get("worker").is_some() && gate.is_some() == fields.get("check").is_some();
    let critic = gate.and_then(|gate| gate.critic.as_ref()).map(|critic| &critic.work);
    if all_read && work.into_iter().chain(critic).all(|work| work.model().is_none()) {
        needs("image_inputs", "a worker or a critic that is a model");
    }
    if PROPOSAL_KEYS.iter().any(|key| fields.get(key).is_some()) {
        PROPOSAL_KEYS.iter().chain(&["fan_out"]).for_each(|key| _ = fields.require(key));
        if outputs == 0 && all_read {
            let fix = "list the file that the worker writes them to as the first of `outputs`";
            fields.at.report(Code::InvalidFanOut, "nothing says where the children are proposed", fix);
        }
    } else if fields.get("fan_out").is_none() {
        needs("child_stagger_seconds", "a `fan_out`");
    }
}

fn artifacts(fields: Fields<'_>) -> (Vec<Artifact>, Vec<Output<'_>>) {
    let listed = fields.list("inputs").into_iter().filter_map(Cursor::path);
    let mut inputs: Vec<Artifact> = listed.filter(|path| path.as_str() != FEEDBACK).map(Artifact::at).collect();
    for at in fields.section("input_scope", &["owned_dir"], &[]).list("owned_dir") {
        let Some(path) = at.path() else { continue };
        match inputs.iter_mut().find(|input| input.path == path) {
            Some(input) => input.in_card_dir = true,
            None => at.report(Code::InvalidValue, format!("`{path}` is not a file in `inputs`"), "list it there too"),
        }
    }
    inputs.iter_mut().filter(|input| input.path.as_str() == SEED_FILE).for_each(|seed| seed.in_card_dir = true);

    scopes_outputs(fields);
    let outputs: Vec<Output> = fields.list("outputs").into_iter().filter_map(|at| Output::named(at, fields)).collect();
    for Output { file, at, .. } in &outputs {
        if inputs.iter().any(|input| input.in_card_dir == file.in_card_dir && file.path.covers(&input.path)) {
            let message = format!("`{}` is both read and written, so a retry would read a half-made file", file.path);
            at.report(Code::OverlappingOutputs, message, "write the result under another name");
        }
    }
    (inputs, outputs)
}

fn fan_in(at: Cursor) -> Option<FanIn> {
    let named = [("all", FanIn::All), ("best_effort", FanIn::BestEffort)];
    if !at.is_map() {
        if let Some(count) = at.text()?.strip_prefix("quorum(").and_then(|rest| rest.strip_suffix(')')?.parse().ok()) {
            return Some(FanIn::Quorum(NonZeroU32::get(count)));
        }
        let is_number = at.text()?.starts_with(|c: char| c.is_ascii_digit());
        return if is_number { at.count().map(FanIn::Quorum) } else { at.choice(&named) };
    }
    let fields = at.fields(&["policy", "k"], &[])?;
    let policy = fields.require("policy")?;
    if policy.text()?.starts_with("quorum(") && fields.get("k").is_none() {
        return fan_in(policy);
    }
    let policy = policy.choice(&[named[0], named[1], ("quorum", FanIn::Quorum(1))])?;
    match (policy, fields.get("k")) {
        (FanIn::Quorum(_), _) => fields.require("k")?.count().map(FanIn::Quorum),
        (_, Some(k)) => k.fail(Code::ConflictingKeys, "`k` belongs to a quorum", "set `policy: quorum`, or remove `k`"),
        (policy, None) => Some(policy),
    }
}

fn delivery(at: Cursor, files: &[Artifact], context: &Context) -> Option<Delivery> {
    let fields = at.fields(&["message", "files", "thread_from", "caption"], &[])?;
    if !context.can_deliver {
        let fix = "add an entry to `channels.egress` whose `uses` includes `delivery`";
        at.report(Code::NoDeliveryChannel, "there is no channel to deliver to", fix);
    }
    let listed = if fields.get("message").is_none() || fields.get("caption").is_some() {
        fields.require("files")
    } else {
        fields.get("files")
    };
    Some(Delivery {
        message: fields.get("message").and_then(|at| check::named(at, files)),
        files: listed
            .and_then(super::ingress::non_empty)
            .unwrap_or_default()
            .into_iter()
            .filter_map(|at| check::named(at, files))
            .collect(),
        thread_from: fields.text("thread_from"),
        caption: fields.text("caption"),
    })
}
