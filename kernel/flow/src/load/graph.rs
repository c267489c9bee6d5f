//! Joins declared stations into a lane graph: resolves names, checks the shape, and turns settings into edges.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::path::PathBuf;

use petgraph::algo::kosaraju_scc;
use petgraph::graph::DiGraph;

use super::station::Declared;
use super::worker::Worker;
use crate::cursor::{Cursor, suggestion};
use crate::model::{Artifact, CHILDREN_MAX, Edge, FanIn, FanOut, Station, Target, VisitResult, Work};
use crate::names::StationId;
use crate::problem::Code;

const TERMINALS: [(&str, Target); 3] = [("done", Target::Done), ("scrap", Target::Scrap), ("hold", Target::Hold)];

/// Stations are referred to by their index in `declared`.
struct Graph<'a> {
    declared: Vec<Declared<'a>>,
    indexes: HashMap<String, usize>,
    terminals: Vec<(&'static str, Target)>,
    /// Where each station's card goes when it passes.
    onward: Vec<Target>,
    child_entries: Vec<Option<usize>>,
}

/// Where a station stands: in the root card's chain or in a child chain, and how far along.
#[derive(Clone, Copy)]
struct Place {
    chain: usize,
    order: usize,
}

pub(super) fn connect(declared: Vec<Declared>, terminal_lanes: Option<Cursor>) -> Option<Vec<Station>> {
    let mut graph = Graph::new(declared, terminal_lanes);
    // After a bad name or a cycle, the rest of the shape would only repeat that mistake.
    let sound = graph.link() & graph.check_cycles();
    graph.check_outputs();
    let places = sound.then(|| graph.place())??;
    let back_edges: Vec<_> = (0..places.len()).map(|index| graph.reject_target(index, &places)).collect();
    graph.mark_volatile(&places);

    let Graph { declared, onward, child_entries, .. } = graph;
    let ids: Vec<StationId> = declared.iter().map(|station| station.id.clone()).collect();
    let id_of = |index: Option<usize>| index.map(|index| ids[index].clone());
    let mut numbered: Vec<_> = declared.into_iter().zip(onward).enumerate().collect();
    numbered.sort_by_key(|(index, _)| places[*index].order);
    let lower =
        |(index, (station, onward))| lower(station, onward, id_of(back_edges[index]), id_of(child_entries[index]));
    Some(numbered.into_iter().flat_map(lower).collect())
}

impl<'a> Graph<'a> {
    fn new(mut declared: Vec<Declared<'a>>, terminal_lanes: Option<Cursor>) -> Self {
        let mut indexes = HashMap::new();
        declared.retain(|station| {
            let next_index = indexes.len();
            let is_new = *indexes.entry(station.id.to_string()).or_insert(next_index) == next_index;
            if !is_new {
                station.at.report(
                    Code::DuplicateStation,
                    format!("two stations are named `{}`", station.id),
                    "rename one",
                );
            }
            is_new
        });
        let lanes = TERMINALS.map(|lane| (lane.0, lane));
        let listed = |at: Cursor| at.items().into_iter().filter_map(|item| item.choice(&lanes)).collect();
        let terminals = terminal_lanes.map_or(TERMINALS.to_vec(), listed);
        Self { declared, indexes, terminals, onward: Vec::new(), child_entries: Vec::new() }
    }

    fn target(&self, at: Cursor, terminals: &[(&str, Target)]) -> Option<Target> {
        let name = at.text()?;
        let station = self.indexes.get(name).map(|index| Target::Station(self.declared[*index].id.clone()));
        station.or_else(|| terminals.iter().find(|lane| lane.0 == name).map(|lane| lane.1.clone())).or_else(|| {
            let stations = self.declared.iter().map(|station| station.id.as_str());
            let known: Vec<&str> = terminals.iter().map(|lane| lane.0).chain(stations).take(200).collect();
            at.fail(Code::UnknownStation, format!("there is no station named `{name}`"), suggestion(name, &known))
        })
    }

    fn index_of(&self, target: &Target) -> Option<usize> {
        self.indexes.get(target.station()?.as_str()).copied()
    }

    fn station(&self, at: Cursor) -> Option<usize> {
        self.index_of(&self.target(at, &[])?)
    }

    /// Fills in `onward` and `child_entries`; false if a name is wrong.
    fn link(&mut self) -> bool {
        let in_list_order = self.declared.iter().all(|station| station.fields.get("next").is_none());
        let (mut sound, mut child_ends) = (true, Vec::new());
        let (mut onward, mut child_entries) = (Vec::new(), Vec::new());
        for (index, Declared { fields, .. }) in self.declared.iter().enumerate() {
            let mut named = |key, terminals: &[_]| {
                let target = fields.get(key).map(|at| self.target(at, terminals))?;
                sound &= target.is_some();
                target
            };
            let (next, join) = (named("next", &self.terminals), named("resume_at", &[]));
            child_entries.push(named("child_entry", &[]).and_then(|entry| self.index_of(&entry)));
            child_ends.extend(named("child_terminal", &TERMINALS[..1]).and_then(|end| self.index_of(&end)));
            if let Some(at) = fields.get("next").filter(|_| next.is_some() && join.is_some() && next != join) {
                at.report(Code::InvalidFanOut, "the card goes on at `resume_at`, not here", "make the two agree");
            }
            let following = self.declared.get(index + 1).filter(|_| in_list_order);
            onward
                .push(join.or(next).or(following.map(|next| Target::Station(next.id.clone()))).unwrap_or(Target::Done));
        }
        (self.onward, self.child_entries) = (onward, child_entries);
        let joins: HashSet<usize> = self.fan_outs().filter_map(|index| self.index_of(&self.onward[index])).collect();
        for index in self.fan_outs().collect::<Vec<_>>() {
            // Without `next`, a child's stations are the ones listed before the join.
            let last = self.chain(self.child_entries[index]).find(|at| in_list_order && joins.contains(&(at + 1)));
            child_ends.extend(last);
        }
        child_ends.into_iter().for_each(|index| self.onward[index] = Target::Done);
        sound
    }

    fn fan_outs(&self) -> impl Iterator<Item = usize> {
        (0..self.declared.len()).filter(|index| self.child_entries[*index].is_some())
    }

    fn chain(&self, start: Option<usize>) -> impl Iterator<Item = usize> {
        std::iter::successors(start, |index| self.index_of(&self.onward[*index])).take(self.declared.len())
    }

    fn successors(&self, index: usize) -> impl Iterator<Item = usize> + use<> {
        self.child_entries[index].into_iter().chain(self.index_of(&self.onward[index]))
    }

    fn check_cycles(&self) -> bool {
        let edges = (0..self.declared.len()).flat_map(|from| self.successors(from).map(move |to| (from, to)));
        let graph = DiGraph::<(), (), usize>::from_edges(edges);
        let mut cycles = kosaraju_scc(&graph);
        cycles.retain(|members| members.len() > 1 || graph.contains_edge(members[0], members[0]));
        for members in &mut cycles {
            members.sort();
            let names: Vec<&str> = members.iter().map(|node| self.declared[node.index()].id.as_str()).collect();
            let last = &self.declared[members[members.len() - 1].index()];
            let fix = "end the chain with `next: done`; only `check.on_reject` may lead back";
            let message = format!("these stations form a loop: {}", names.join(", "));
            last.fields.get("next").unwrap_or(last.at).report(Code::StationCycle, message, fix);
        }
        cycles.is_empty()
    }

    fn check_outputs(&self) {
        let mut outputs: Vec<_> = self.declared.iter().flat_map(|station| &station.outputs).collect();
        outputs.sort_by_key(|(output, _)| (output.in_card_dir, output.path.as_path()));
        for ((first, _), (second, at)) in outputs.iter().zip(outputs.iter().skip(1)) {
            if first.in_card_dir == second.in_card_dir && first.path.covers(&second.path) {
                let message = format!("`{}` is already written as `{}`", second.path, first.path);
                at.report(Code::OverlappingOutputs, message, "give each output a path of its own");
            }
        }
    }

    /// Walks from the entry, each child chain before its join. `None` if a station has no single place.
    fn place(&self) -> Option<Vec<Place>> {
        let led_to: HashSet<usize> = (0..self.declared.len()).flat_map(|index| self.successors(index)).collect();
        let entry = (0..self.declared.len()).find(|index| !led_to.contains(index))?;
        let (mut places, mut order, mut joins) = (vec![None; self.declared.len()], 0.., HashSet::new());
        for parent in self.chain(Some(entry)) {
            let children = self.chain(self.child_entries[parent]).map(|index| (index, parent + 1));
            for (index, chain) in std::iter::once((parent, 0)).chain(children) {
                let nested = chain != 0 && self.child_entries[index].is_some();
                if places[index].replace(Place { chain, order: order.next()? }).is_some() || nested {
                    let fix = "end the children's stations with `child_terminal`, and fan out only from the root card";
                    let station = &self.declared[index];
                    return station.at.fail(
                        Code::InvalidFanOut,
                        format!("children may not reach `{}`", station.id),
                        fix,
                    );
                }
            }
            joins.extend(self.check_join(parent));
        }
        for (index, station) in self.declared.iter().enumerate() {
            if places[index].is_none() {
                let fix = "name it in another station's `next`, or remove it";
                station.at.report(Code::UnreachableStation, format!("no card can reach `{}`", station.id), fix);
            } else if let Some(at) = station.fields.get("fan_in").filter(|_| !joins.contains(&index)) {
                at.report(Code::InvalidFanOut, "no fan-out resumes here", "put `fan_in` on the `resume_at` station");
            }
        }
        let places: Vec<Place> = places.into_iter().collect::<Option<_>>()?;
        (0..places.len()).for_each(|index| self.check_dependencies(index, &places));
        Some(places)
    }

    fn check_join(&self, parent: usize) -> Option<usize> {
        let declared = self.declared[parent].fields.get("fan_out")?.integer(1..=CHILDREN_MAX);
        self.declared[parent].fields.get("resume_at")?;
        let index = self.index_of(&self.onward[parent])?;
        let at = self.declared[index].fields.require("fan_in")?;
        if matches!((self.declared[index].fan_in, declared), (Some(FanIn::Quorum(k)), Some(count)) if k > count) {
            at.report(Code::InvalidFanOut, "the quorum is larger than `fan_out`", "lower the one or raise the other");
        }
        Some(index)
    }

    fn check_dependencies(&self, index: usize, places: &[Place]) {
        for at in self.declared[index].fields.list("depends_on") {
            if self.station(at).is_some_and(|needed| places[needed].order >= places[index].order) {
                at.report(Code::StationCycle, "that station does not run before this one", "reorder them with `next`");
            }
        }
    }

    fn reject_target(&self, index: usize, places: &[Place]) -> Option<usize> {
        let at = self.declared[index].gate.as_ref()?.on_reject?;
        let target = self.station(at)?;
        let (here, there) = (places[index], places[target]);
        let remakes =
            there.order < here.order || (target == index && self.declared[index].fields.get("worker").is_some());
        if here.chain != there.chain || !remakes {
            let fix = "name this station's own worker, or an earlier station that the same card passed";
            return at.fail(Code::InvalidRejectTarget, "a rejected card cannot go back there", fix);
        }
        Some(target)
    }

    fn mark_volatile(&mut self, places: &[Place]) {
        let key = |artifact: &Artifact| (artifact.in_card_dir, artifact.path.as_path().to_owned());
        let mut writers: BTreeMap<(bool, PathBuf), Place> = BTreeMap::new();
        for (station, place) in self.declared.iter_mut().zip(places) {
            for (output, at) in &mut station.outputs {
                output.volatile = place.chain != 0 && !output.in_card_dir;
                if output.volatile && station.wip > 1 {
                    let message = "children at this station would write the same file at once";
                    at.report(Code::OverlappingOutputs, message, "add `output_scope: owned_dir`");
                }
                writers.insert(key(output), *place);
            }
        }
        for (station, place) in self.declared.iter_mut().zip(places) {
            for input in &mut station.inputs {
                let (scope, path) = key(input);
                let above = path.ancestors().filter_map(|dir| writers.get(&(scope, dir.to_owned())));
                let beneath =
                    writers.range(key(input)..).take_while(|(at, _)| at.0 == scope && at.1.starts_with(&path));
                let by_siblings = |writer: &Place| writer.chain != 0 && !scope;
                input.volatile = above
                    .chain(beneath.map(|(_, writer)| writer))
                    .any(|writer| writer.order >= place.order || by_siblings(writer));
            }
            // A file that a station writes is data, even where an old copy in the project made it look like a script.
            for worker in station.worker.iter_mut().chain(station.gate.as_mut().map(|gate| &mut gate.critic)) {
                if let Work::Command(command) | Work::Critic(command) = &mut worker.work {
                    command.scripts.retain(|path, _| !writers.contains_key(&(false, path.as_path().to_owned())));
                }
            }
        }
    }
}

/// A station with a gate becomes two, so that the maker is checkpointed before the critic runs and each has its own
/// attempts.
fn lower(declared: Declared, onward: Target, back: Option<StationId>, child_entry: Option<StationId>) -> Vec<Station> {
    let Declared { id, worker, gate, wip, effectful, holds_on_failure, inputs, fan_in, deliver, .. } = declared;
    let mut outputs: Vec<Artifact> = declared.outputs.into_iter().map(|(output, _)| output).collect();
    let selection = gate.as_ref().and_then(|gate| gate.selection_out).and_then(|_| outputs.pop());
    let lists_inputs = !inputs.is_empty();
    let edge = |on, to| Edge { on, to, traversals_max: None };
    let station = |id, Worker { role, work }, to, inputs, outputs| {
        let on_failure = (!holds_on_failure).then(|| edge(VisitResult::Failed, Target::Scrap));
        let edges = std::iter::once(edge(VisitResult::Passed, to)).chain(on_failure).collect();
        Station {
            id,
            role,
            work,
            wip,
            effectful: false,
            inputs,
            lists_inputs,
            outputs,
            edges,
            fan_out: None,
            fan_in: None,
            deliver: Default::default(),
        }
    };
    let gate_id = if worker.is_some() { id.check_lane() } else { id.clone() };
    let after_worker = if gate.is_some() { Target::Station(gate_id.clone()) } else { onward.clone() };

    let maker = worker.map(|worker| station(id, worker, after_worker, inputs.clone(), outputs.clone()));
    let critic = gate.map(|gate| {
        let mut judged = [inputs, outputs.clone()].concat();
        if let Work::Ask(ask) = &gate.critic.work {
            let shown = ask.candidates.iter().chain(&ask.attachments);
            judged.extend(
                shown.filter(|file| !judged.iter().any(|known| known.path == file.path)).cloned().collect::<Vec<_>>(),
            );
        }
        let mut critic = station(gate_id, gate.critic, onward.clone(), judged, selection.into_iter().collect());
        let rework =
            |to| Edge { on: VisitResult::Rejected, to: Target::Station(to), traversals_max: Some(gate.rework_cap) };
        critic.edges.extend(back.map(rework));
        critic.edges.push(edge(VisitResult::Rejected, if gate.proceed_at_cap { onward } else { Target::Scrap }));
        critic
    });
    let mut stations: Vec<Station> = maker.into_iter().chain(critic).collect();
    if let Some(first) = stations.first_mut() {
        (first.effectful, first.fan_in) = (effectful, fan_in);
    }
    if let Some(last) = stations.last_mut() {
        last.deliver = deliver;
        last.fan_out =
            child_entry.zip(outputs.into_iter().next()).map(|(child_entry, proposal)| FanOut { proposal, child_entry });
    }
    stations
}
