//! Joins declared stations into a lane graph: resolves names, and checks the shape.

use std::collections::{HashMap, HashSet};

use petgraph::algo::kosaraju_scc;
use petgraph::graph::DiGraph;

use super::lower::{Links, lower};
use super::station::{Declared, Output, scopes_outputs};
use super::topology::Topology;
use super::{Layout, variants, volatile};
use crate::cursor::{Cursor, suggestion};
use crate::model::{CHILDREN_MAX, FanIn, Station, Target, Track};
use crate::names::RelPath;
use crate::problem::Code;

const TERMINALS: [(&str, Target); 3] = [("done", Target::Done), ("scrap", Target::Scrap), ("hold", Target::Hold)];

/// Stations are referred to by their index in `declared`.
pub(super) struct Graph<'a> {
    pub declared: Vec<Declared<'a>>,
    indexes: HashMap<String, usize>,
    terminals: Vec<(&'static str, Target)>,
    /// Where each station's card goes when it passes.
    pub onward: Vec<Target>,
    pub child_entries: Vec<Option<usize>>,
    /// The station that leads to each, or that fans out to it.
    previous: HashMap<usize, usize>,
    /// By chain, the files that each child has for itself although the flow does not say so.
    pub parted: HashMap<usize, Vec<RelPath>>,
}

/// Where a station stands: in the root card's chain or in a child chain, and how far along.
#[derive(Clone, Copy)]
pub(super) struct Place {
    /// 0 for the root's, and otherwise one more than the index of the station that fans out.
    pub chain: usize,
    pub order: usize,
}

impl<'a> Graph<'a> {
    /// For a flow whose stations each lead to the next.
    pub fn connect(mut self) -> Option<Layout> {
        // After a bad name or a cycle, the rest of the shape would only repeat that mistake.
        let sound = self.link() & self.check_cycles() && self.add_spawners();
        let places = sound.then(|| self.place()).flatten();
        let mut listed = self.declared.iter().zip(places.iter().flatten()).filter(|(it, _)| !it.spawns_variants());
        let input = listed.by_ref().min_by_key(|(_, place)| place.order).and_then(|(entry, _)| entry.inputs.first());
        let input = input.map(|input| input.path.clone());
        if let Some(places) = &places {
            self.previous =
                (0..places.len()).flat_map(|from| self.successors(from).map(move |to| (to, from))).collect();
            self.imply_files(places);
        }
        self.check_outputs();
        let places = places?;
        self.check_children(&places);
        self.check_subflow_files(&places, input.as_ref());
        let returns: Vec<_> = (0..places.len()).map(|index| self.reject_targets(index, &places)).collect();
        self.resolve_skips(&places, &returns);
        Some((self.into_stations(&places, &returns), input))
    }

    /// For a flow with `edges`, which alone lead from one station to another.
    pub fn into_nodes(mut self, Topology { entry, in_branches, .. }: &Topology) -> Layout {
        let count = self.declared.len();
        (self.onward, self.child_entries) = (vec![Target::Done; count], vec![None; count]);
        let places: Vec<Place> = (0..count).map(|order| Place { chain: 0, order }).collect();
        let first = self.index_named(entry.as_str()).unwrap_or(0);
        let input = self.declared[first].inputs.first().map(|input| input.path.clone());
        self.imply_files(&places);
        self.check_outputs();
        self.check_subflow_files(&places, input.as_ref());
        let links = |index: usize| {
            let (id, returns) = (&self.declared[index].id, self.reject_targets(index, &places));
            if let Some(at) = self.declared[index].gate.as_ref().and_then(|gate| gate.fields.get("on_reject"))
                && returns.iter().any(|back| *back != index)
            {
                let fix = "name this station; a check that gives up takes the `on_error` edges, which may lead back";
                at.report(Code::InvalidRejectTarget, "with `edges`, only an edge leads to another station", fix);
            }
            let track = if in_branches.contains(id) { Track::Branch } else { Track::Root };
            Links {
                track,
                onward: Target::Routes { node: id.clone(), has_failed: false },
                ..self.links(index, &places, &returns)
            }
        };
        let links: Vec<Links> = (0..count).map(links).collect();
        let mut nodes: Vec<Vec<Station>> = self.declared.into_iter().zip(links).map(|(it, to)| lower(it, to)).collect();
        nodes[..=first].rotate_right(1);
        // One that did not read has none.
        for stages in nodes.iter_mut().filter(|stages| !stages.is_empty()) {
            let failed = Target::Routes { node: stages[0].id.clone(), has_failed: true };
            stages.iter_mut().for_each(|stage| stage.redirect(&Target::Scrap, &failed));
        }
        let mut stations = nodes.concat();
        volatile::mark(&mut stations, true);
        (stations, input)
    }

    pub fn new(mut declared: Vec<Declared<'a>>, terminal_lanes: Option<Cursor>) -> Self {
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
        Self {
            declared,
            indexes,
            terminals,
            onward: Vec::new(),
            child_entries: Vec::new(),
            previous: HashMap::new(),
            parted: HashMap::new(),
        }
    }

    /// Adds a station that fans out.
    pub fn add(&mut self, station: Declared<'a>, onward: Target, child_entry: usize) {
        self.indexes.insert(station.id.to_string(), self.declared.len());
        self.declared.push(station);
        self.onward.push(onward);
        self.child_entries.push(Some(child_entry));
    }

    pub fn index_named(&self, name: &str) -> Option<usize> {
        self.indexes.get(name).copied()
    }

    /// The stations that a card, or before it its parent, passes on the way here. The nearest comes first.
    pub fn forerunners(&self, index: usize) -> impl Iterator<Item = usize> {
        std::iter::successors(Some(index), |at| self.previous.get(at).copied()).skip(1)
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

    pub fn index_of(&self, target: &Target) -> Option<usize> {
        self.index_named(target.station()?.as_str())
    }

    pub fn station(&self, at: Cursor) -> Option<usize> {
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

    pub fn chain(&self, start: Option<usize>) -> impl Iterator<Item = usize> {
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
        let mut outputs: Vec<&Output> = self.declared.iter().flat_map(Declared::made).collect();
        outputs.sort_by_key(|output| (output.file.in_card_dir, output.file.path.as_path()));
        for (Output { file: first, .. }, Output { file: second, at, .. }) in outputs.iter().zip(outputs.iter().skip(1))
        {
            if first.in_card_dir == second.in_card_dir && first.path.covers(&second.path) {
                let message = format!("`{}` is already written as `{}`", second.path, first.path);
                at.report(Code::OverlappingOutputs, message, "give each output a path of its own");
            }
        }
    }

    fn check_children(&self, places: &[Place]) {
        for (station, place) in self.declared.iter().zip(places).filter(|(_, place)| place.chain != 0) {
            if let Some(at) = station.fields.get("writes") {
                at.report(
                    Code::InvalidState,
                    "children read the state, and cannot write it",
                    "write it after the join",
                );
            }
            if station.inner_stations().iter().any(|inner| inner.fan_out.is_some()) {
                let fix = "run that subflow from the root card";
                station.at.report(Code::InvalidFanOut, "children may not fan out again", fix);
            }
            let is_separate = self.declared[place.chain - 1].spawns_variants();
            let may_share = !is_separate || scopes_outputs(station.fields) == Some(false);
            for output in station.made().filter(|output| may_share && !output.file.in_card_dir && station.wip > 1) {
                let message = "children at this station would write the same file at once";
                output.at.report(Code::OverlappingOutputs, message, "add `output_scope: owned_dir`");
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
            } else if let Some(at) =
                station.fan_in.and(station.fields.get("fan_in")).filter(|_| !joins.contains(&index))
            {
                at.report(Code::InvalidFanOut, "no fan-out resumes here", "put `fan_in` on the `resume_at` station");
            }
        }
        let places: Vec<Place> = places.into_iter().collect::<Option<_>>()?;
        let written = (0..places.len()).filter(|index| !self.declared[*index].spawns_variants());
        written.for_each(|index| self.check_dependencies(index, &places));
        Some(places)
    }

    fn check_join(&self, parent: usize) -> Option<usize> {
        let declared = self.declared[parent].fields.get("fan_out")?.integer(1..=CHILDREN_MAX);
        self.child_entries[parent]?;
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

    fn links(&self, index: usize, places: &[Place], named_returns: &[usize]) -> Links {
        let id = |index: usize| self.declared[index].id.clone();
        let unnamed = named_returns.first().map(|usual| self.unnamed_returns(index, *usual, places));
        // Its check is its first stage, unless it also has a worker.
        let check = |at: usize| {
            [if self.declared[at].makes_something() { id(at).stage("check") } else { id(at) }, id(at).stage("ask")]
        };
        Links {
            track: if places[index].chain == 0 { Track::Root } else { Track::Children },
            onward: self.onward[index].clone(),
            returns: named_returns.iter().copied().chain(unnamed.unwrap_or_default()).map(id).collect(),
            child_entry: self.child_entries[index].map(id),
            parted: self.parted.get(&places[index].chain).cloned().unwrap_or_default(),
            approved_by: self.proxy_of(index).into_iter().flat_map(check).collect(),
        }
    }

    fn into_stations(self, places: &[Place], returns: &[Vec<usize>]) -> Vec<Station> {
        let all = 0..places.len();
        let links: Vec<Links> = all.clone().map(|index| self.links(index, places, &returns[index])).collect();
        let spawners = all.filter(|index| self.declared[*index].spawns_variants());
        let detours: Vec<_> = spawners.map(|spawner| (spawner, self.whole_detour(spawner, places, returns))).collect();
        let sharing = self.declared.iter().filter(|station| scopes_outputs(station.fields) == Some(false));
        let sets_scope =
            |station: &&Declared| station.fields.get("input_scope").or(station.fields.get("output_scope")).is_some();
        let scoping = variants::Scoping {
            shared: sharing.flat_map(Declared::made).map(|output| output.file.path.clone()).collect(),
            explicit: self.declared.iter().filter(sets_scope).map(|station| station.id.to_string()).collect(),
        };

        let mut stages: Vec<Vec<Station>> =
            self.declared.into_iter().zip(links).map(|(it, to)| lower(it, to)).collect();
        for (spawner, detour) in detours {
            let mut detour: Vec<Station> = detour.into_iter().flat_map(|index| stages[index].clone()).collect();
            let mut own = std::mem::take(&mut stages[spawner]);
            let of_variants = stages.iter_mut().zip(places).filter(|(_, place)| place.chain == spawner + 1);
            let mut of_variants: Vec<&mut Station> = of_variants.flat_map(|(stages, _)| stages).collect();
            variants::separate(&mut own[0], &mut detour, &mut of_variants, &scoping);
            stages[spawner] = [own, detour].concat();
        }
        let mut placed: Vec<_> = stages.into_iter().zip(places).collect();
        placed.sort_by_key(|(_, place)| place.order);
        let mut stations: Vec<Station> = placed.into_iter().flat_map(|(stages, _)| stages).collect();
        volatile::mark(&mut stations, false);
        stations
    }
}
