//! Turns a declared station into those that the kernel runs. Its worker, its critic, its ask and its adapter are each
//! a station, so that each is checkpointed and has its own attempts.

use super::check::{CapPolicy, Gate};
use super::station::{Declared, Output};
use super::subflow;
use super::worker::Worker;
use crate::builtin::Builtin;
use crate::conversation::Ask;
use crate::forge::{Checkout, Forks};
use crate::model::{Artifact, Edge, FanOut, Flow, Station, Target, Track, VisitResult};
use crate::names::{RelPath, StationId};
use crate::work::{Cwd, ImageInput, Labour, Work};

/// What the graph has found out about a station.
pub(super) struct Links {
    pub track: Track,
    pub onward: Target,
    /// Where its check sends a card back to, the usual place first.
    pub returns: Vec<StationId>,
    pub child_entry: Option<StationId>,
    /// Files that are in the card's directory, wherever the station names them.
    pub parted: Vec<RelPath>,
    /// The stages of the check that has to have passed the card.
    pub approved_by: Vec<StationId>,
}

fn edge(on: VisitResult, to: Target) -> Edge {
    Edge { on, to, traversals_max: None }
}

fn files<'a>(outputs: impl IntoIterator<Item = &'a Output<'a>>) -> Vec<Artifact> {
    outputs.into_iter().map(|output| output.file.clone()).collect()
}

/// Stages that lead each to the next. The first has the declared id.
struct Stages {
    blank: Station,
    stations: Vec<Station>,
}

impl Stages {
    fn add(&mut self, name: &str, work: Work, mut inputs: Vec<Artifact>, outputs: Vec<Artifact>) -> &mut Station {
        let id = if self.stations.is_empty() { self.blank.id.clone() } else { self.blank.id.stage(name) };
        let shown = match &work {
            Work::Ask(ask) => ask.candidates.iter().chain(&ask.attachments).cloned().collect(),
            _ => work.model().map_or(Vec::new(), |call| call.images.iter().filter_map(ImageInput::file).collect()),
        };
        for file in shown {
            if !inputs.iter().any(|known| known.path == file.path) {
                inputs.push(file);
            }
        }
        self.lead_to(Target::Station(id.clone()));
        self.stations.push_mut(Station { id, work, inputs, outputs, ..self.blank.clone() })
    }

    fn lead_to(&mut self, target: Target) {
        if let Some(last) = self.stations.last_mut() {
            last.redirect(&Target::Done, &target);
        }
    }

    /// Hands the subflow its input, runs it, and ends in a stage of the caller's own.
    fn add_subflow(&mut self, flow: Flow, inputs: &[Artifact], effectful: bool) {
        let given = inputs.first().zip(flow.input_path());
        let copy = given.filter(|(given, wanted)| {
            given.path != **wanted || (self.blank.track == Track::Children && !given.in_card_dir)
        });
        match copy.map(|(_, wanted)| Artifact::at(wanted.clone())) {
            Some(wanted) => self.add("", Work::Copy, inputs.to_vec(), vec![wanted]),
            None => self.add("", Work::Nothing, inputs.to_vec(), Vec::new()),
        };
        let own_input = given.filter(|(given, _)| given.in_card_dir).map(|(_, wanted)| wanted.clone());
        let end = Station { id: self.blank.id.stage("end"), ..self.blank.clone() };
        let mut inner = subflow::enclose(flow, &self.blank.id, &Target::Station(end.id.clone()));
        self.lead_to(Target::Station(inner[0].id.clone()));
        for station in inner.iter_mut().filter(|station| effectful && matches!(station.work, Work::Make(_))) {
            station.effectful = true;
            station.edges.retain(|edge| edge.on != VisitResult::Failed);
            station.edges.extend(end.edges.iter().filter(|edge| edge.on == VisitResult::Failed).cloned());
        }
        if end.track == Track::Branch {
            inner.iter_mut().for_each(|station| station.track = Track::Branch);
        } else if end.track != Track::Root {
            // Several children run it at once, so each does in its own directory.
            let written = self.stations.iter().chain(&inner).flat_map(|station| &station.outputs);
            let own: Vec<RelPath> = written.map(|output| output.path.clone()).chain(own_input).collect();
            self.stations[0].outputs.iter_mut().for_each(|output| output.in_card_dir = true);
            for station in &mut inner {
                (station.track, station.wip) = (end.track, station.wip.max(end.wip));
                keep_in_card_dir(station, &own);
                if let Some(Labour::Command(command)) = station.work.labour_mut() {
                    command.cwd.get_or_insert(Cwd::CardDir);
                }
            }
        }
        self.stations.extend(inner.into_iter().chain([end]));
    }

    fn add_check(&mut self, gate: Gate, mut judged: Vec<Artifact>, returns: Vec<StationId>) {
        let (first, ranking) = (self.stations.len(), files(&gate.ranking));
        if let Some(Worker { role, work, .. }) = gate.critic {
            self.add("check", work, judged.clone(), ranking.clone()).role = role;
            judged.extend(ranking.clone());
        }
        if let Some(mut ask) = gate.ask {
            ask.candidates = ranking.into_iter().next().or(ask.candidates);
            let name = if self.stations.len() == first { "check" } else { "ask" };
            self.add(name, Work::Ask(ask), judged.clone(), files(&gate.selection));
        }
        if self.stations.len() == first {
            self.add("check", Work::Nothing, judged, Vec::new());
        }
        self.stations[first..].iter_mut().for_each(|station| station.guards_risk = gate.guards_risk);
        let judge = &mut self.stations[first];
        let back = returns.first().cloned().map(Target::Station);
        judge.edges.extend(back.map(|to| Edge {
            on: VisitResult::Rejected,
            to,
            traversals_max: Some(gate.rework_cap),
        }));
        let at_cap = match gate.at_cap {
            CapPolicy::Scrap => Target::Scrap,
            CapPolicy::Hold => Target::Hold,
            CapPolicy::Proceed => judge.onward().clone(),
        };
        judge.edges.push(edge(VisitResult::Rejected, at_cap));
        judge.proceeds_at_cap = gate.at_cap == CapPolicy::Proceed;
        (judge.returns, judge.awaits_market) = (returns, gate.awaits_market);
    }
}

pub(super) fn lower(declared: Declared, links: Links) -> Vec<Station> {
    let Declared { id, worker, gate, adapter, inputs, effectful, .. } = declared;
    let on_failure = (!declared.holds_on_failure).then(|| edge(VisitResult::Failed, Target::Scrap));
    let blank = Station {
        id,
        role: None,
        work: Work::Nothing,
        track: links.track,
        wip: declared.wip,
        attempts_max: declared.attempts_max,
        effectful: false,
        inputs: Vec::new(),
        outputs: Vec::new(),
        yields: Default::default(),
        edges: std::iter::once(edge(VisitResult::Passed, Target::Done)).chain(on_failure).collect(),
        returns: Vec::new(),
        proceeds_at_cap: false,
        guards_risk: false,
        awaits_market: false,
        approved_by: Vec::new(),
        skip: None,
        enclosures: Vec::new(),
        fan_out: None,
        fan_in: None,
        deliver: Default::default(),
    };
    let (mut stages, outputs) = (Stages { blank, stations: Vec::new() }, files(&declared.outputs));
    match worker {
        Some(Worker { subflow: Some(flow), .. }) => stages.add_subflow(*flow, &inputs, effectful),
        Some(Worker { role, work, .. }) => {
            if let Work::Builtin(Builtin::Checkout(Checkout { forks: Forks::Ask, approvers, .. })) = &work {
                let ask = Ask { guards_checkout: true, approvers: approvers.clone(), ..Ask::default() };
                stages.add("", Work::Ask(ask), inputs.clone(), Vec::new()).guards_risk = true;
            }
            let maker = stages.add("fetch", work, inputs.clone(), outputs.clone());
            (maker.role, maker.effectful, maker.yields) = (role, effectful, declared.yields);
        }
        None => {}
    }
    let judged = [inputs, outputs.clone()].concat();
    if let Some(gate) = gate {
        stages.add_check(gate, judged.clone(), links.returns);
    }
    if let Some(adapter) = adapter {
        let given = if matches!(adapter.work, Work::Commit { .. }) { judged } else { outputs.clone() };
        stages.add("adapter", adapter.work, given, files(&adapter.output));
    }
    stages.lead_to(links.onward);

    let mut stations = stages.stations;
    if let Some(first) = stations.first_mut() {
        (first.fan_in, first.skip) = (declared.fan_in, declared.skip);
        first.approved_by = links.approved_by;
    }
    if let Some(last) = stations.last_mut() {
        let (proposal, stagger) = (outputs.into_iter().next(), declared.stagger);
        last.deliver = declared.deliver;
        last.fan_out =
            links.child_entry.map(|child_entry| FanOut { proposal, child_entry, detour_entry: None, stagger });
    }
    // Whatever names them, such as a delivery, was read before their place was known.
    let placed = declared.outputs.iter().filter(|output| output.is_implied && output.file.in_card_dir);
    let placed: Vec<RelPath> = placed.map(|output| output.file.path.clone()).chain(links.parted).collect();
    stations.iter_mut().for_each(|station| keep_in_card_dir(station, &placed));
    stations
}

/// Has the station find these `paths` in its card's directory.
pub(super) fn keep_in_card_dir(station: &mut Station, paths: &[RelPath]) {
    // The one stage that carries a file into the directory reads it from outside.
    let carried = usize::from(matches!(station.work, Work::Copy) && station.inputs[0].path == station.outputs[0].path);
    for file in station.artifacts_mut().into_iter().skip(carried) {
        file.in_card_dir |= paths.iter().any(|path| path.covers(&file.path));
    }
}
