//! The shape of a flow with `edges`: every node is reached and can be left, every loop is bounded, and branches meet.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use petgraph::algo::kosaraju_scc;
use petgraph::graphmap::DiGraphMap;
use petgraph::visit::{Bfs, Dfs, NodeFiltered, Reversed, Walker};

use super::Context;
use super::edges::{self, Reader, Written};
use super::loops;
use super::station::Declared;
use crate::cursor::{Cursor, Fields};
use crate::names::StationId;
use crate::problem::Code;
use crate::routing::{Destination, END, Node, Routing, START};
use crate::work::Work;

const LOOP_ITERATIONS_DEFAULT: u32 = 3;

pub(super) struct Topology {
    pub routing: Routing,
    pub entry: StationId,
    /// The nodes that only a branch's card comes to.
    pub in_branches: HashSet<StationId>,
}

/// The limits that the flow sets beside its edges.
pub(super) struct Limits {
    pub visits_max: Option<u32>,
    pub loop_iterations: Option<u32>,
}

struct Checker<'c, 'a> {
    declared: HashMap<&'c str, &'c Declared<'a>>,
    edges: &'c [Written<'a>],
    /// [`END`] is one of its nodes.
    graph: DiGraphMap<&'c str, ()>,
    context: &'c Context<'c>,
}

fn targets<'w>(edge: &'w Written) -> Vec<&'w str> {
    let entries = edge.route.to.entries();
    if entries.is_empty() { vec![END] } else { entries.iter().map(StationId::as_str).collect() }
}

/// Reports all that it can, whether or not it can return a graph.
pub(super) fn read(top: Fields, declared: &[Declared], limits: Limits, context: &Context) -> Option<Topology> {
    let mut config = context.settings_as_written.clone().unwrap_or_else(|| top.at.json());
    config.as_object_mut()?.retain(|key, _| !["stations", "edges", "state"].contains(&key.as_str()));
    if let Some(graph) = config.get_mut("graph").and_then(|graph| graph.as_object_mut()) {
        graph.retain(|key, _| !["nodes", "edges", "state"].contains(&key.as_str()));
    }
    let mut nodes: BTreeMap<StationId, Node> = declared.iter().map(|it| (it.id.clone(), edges::node(it))).collect();
    let mut reader = Reader::new(declared, &config, context.has_tracker, context);
    let mut edges: Vec<Written> = top.list("edges").into_iter().filter_map(|at| reader.edge(at)).collect();
    edges.extend(declared.iter().filter_map(|station| reader.next_of(station)));
    let entry = reader.entry(top, &edges, &declared.first()?.id)?;

    let mut graph = DiGraphMap::new();
    declared.iter().map(|it| it.id.as_str()).chain([entry.as_str(), END]).for_each(|node| _ = graph.add_node(node));
    graph.extend(edges.iter().flat_map(|edge| targets(edge).into_iter().map(|to| (edge.from.as_str(), to))));
    let checker =
        Checker { declared: declared.iter().map(|it| (it.id.as_str(), it)).collect(), edges: &edges, graph, context };
    checker.check_defaults(top, &entry);
    checker.check_reach(&entry);
    // After a bad name, the rest of the shape would only repeat that mistake.
    reader.is_sound.then_some(())?;
    let (joins, in_branches) = checker.regions(&entry);
    let back = loops::back_edges(&edges, &entry, &joins, &in_branches);
    let loop_iterations = limits.loop_iterations.unwrap_or(LOOP_ITERATIONS_DEFAULT);
    for (index, mut edge) in edges.into_iter().enumerate() {
        edge.route.leads_back = back.contains(&index);
        edge.route.traversals_max = edge.route.traversals_max.or(edge.route.leads_back.then_some(loop_iterations));
        if let (Destination::Region { join, .. }, Some(found)) = (&mut edge.route.to, joins.get(&index)) {
            *join = found.clone();
        }
        nodes.entry(edge.from).or_default().routes.push(edge.route);
    }
    Some(Topology { routing: Routing { nodes, visits_max: limits.visits_max, config }, entry, in_branches })
}

impl<'c> Checker<'c, '_> {
    fn place_of(&self, node: &str) -> Option<Cursor<'_>> {
        let first_edge = || self.edges.iter().find(|edge| edge.from.as_str() == node).map(|edge| edge.at);
        self.declared.get(node).map(|station| station.at).or_else(first_edge)
    }

    /// An edge with a budget of its own can be spent, so another may follow it.
    fn check_defaults(&self, top: Fields, entry: &StationId) {
        let mut defaults = HashSet::new();
        let (mut closed, mut seen) = (HashSet::new(), HashSet::new());
        for edge in self.edges {
            let list = (edge.from.as_str(), edge.route.on_error);
            if closed.contains(&list) {
                let message =
                    format!("an earlier edge from `{}` always applies, so this one is never taken", edge.from);
                edge.at.report(Code::InvalidEdge, message, "put the edge without `when` last");
            }
            // They would share one count of traversals.
            let when = edge.route.when.as_ref().map(|when| &when.text);
            if !seen.insert((list, targets(edge), when, edge.is_guarded))
                && when.is_some() == edge.is_guarded
                && !closed.contains(&list)
            {
                edge.at.report(Code::InvalidEdge, "an earlier edge is the same", "keep one, with the whole budget");
            }
            if !edge.is_guarded {
                closed.extend(edge.route.traversals_max.is_none().then_some(list));
            }
        }
        let nodes = self.declared.keys().copied().chain([entry.as_str()]).collect::<BTreeSet<_>>();
        // One whose target is wrong has been reported for that.
        let written = top.list("edges").into_iter().filter(|at| at.is_map()).filter_map(Cursor::mapping);
        let unguarded = written.filter(|edge| edge.get("when").is_none() && !edge.flag("on_error"));
        defaults.extend(unguarded.filter_map(|edge| Some((edge.get("from")?.text()?, false))));
        defaults
            .extend(self.declared.iter().filter(|(_, it)| it.fields.get("next").is_some()).map(|(id, _)| (*id, false)));
        for node in nodes.into_iter().filter(|node| !defaults.contains(&(*node, false))) {
            let fix = format!("end its edges with one that has no `when`, such as `{{from: {node}, to: {END}}}`");
            self.place_of(node).unwrap_or(top.at).report(
                Code::InvalidEdge,
                format!("`{node}` has no default edge"),
                fix,
            );
        }
    }

    fn check_reach(&self, entry: &StationId) {
        let graph = &self.graph;
        let reached: HashSet<&str> = Dfs::new(graph, entry.as_str()).iter(graph).collect();
        for node in graph.nodes().filter(|node| *node != END && !reached.contains(node)) {
            let fix = if node == START { "set `entry: __start__`" } else { "lead an edge to it, or remove it" };
            if let Some(at) = self.place_of(node) {
                at.report(Code::UnreachableStation, format!("no card can reach `{node}`"), fix);
            }
        }
        let loops = kosaraju_scc(graph);
        let group: HashMap<&str, usize> =
            loops.iter().zip(0..).flat_map(|(all, n)| all.iter().map(move |it| (*it, n))).collect();
        let leaves = |edge: &&Written| targets(edge).iter().any(|to| group.get(to) != group.get(edge.from.as_str()));
        let exits = self.edges.iter().filter(|edge| !edge.route.on_error).filter(leaves);
        let with_exit: HashSet<&usize> = exits.filter_map(|edge| group.get(edge.from.as_str())).collect();
        for (number, mut members) in loops.into_iter().enumerate() {
            let is_loop = members.len() > 1 || graph.contains_edge(members[0], members[0]);
            if is_loop && !with_exit.contains(&number) {
                members.sort();
                let message = format!("these stations form a loop with no way out: {}", members.join(", "));
                let fix = format!("add an edge from one of them to `{END}`, or to a later station");
                if let Some(at) = self.place_of(members[0]) {
                    at.report(Code::StationCycle, message, fix);
                }
            }
        }
    }

    /// The join of each edge to several nodes, and the nodes before those joins.
    fn regions(&self, entry: &StationId) -> (HashMap<usize, StationId>, HashSet<StationId>) {
        let (mut joins, mut in_branches) = (HashMap::new(), HashSet::new());
        for (index, edge) in self.edges.iter().enumerate().filter(|(_, edge)| edge.route.to.entries().len() > 1) {
            let Some(join) = edge.join.as_ref().or_else(|| self.nearest_meeting(edge)) else {
                edge.at.report(
                    Code::InvalidRegion,
                    "these branches never meet",
                    "lead each to one station, such as a `noop`",
                );
                continue;
            };
            let before_join = NodeFiltered::from_fn(&self.graph, |node| node != join.as_str() && node != END);
            let branch = |first: &&'c str| Dfs::new(&before_join, *first).iter(&before_join).collect::<BTreeSet<_>>();
            let branches: Vec<BTreeSet<&str>> = targets(edge).iter().map(branch).collect();
            match self.flaw_in(edge, join, &branches, entry) {
                Some(message) => edge.at.report(
                    Code::InvalidRegion,
                    message,
                    format!("give each branch stations of its own, which lead only to `{join}`"),
                ),
                None => self.check_writers(edge, &branches),
            }
            in_branches.extend(branches.iter().flatten().filter_map(|node| Some(self.declared.get(node)?.id.clone())));
            joins.insert(index, join.clone());
        }
        for station in self.declared.values().filter(|station| !joins.values().any(|join| *join == station.id)) {
            if let Some(at) = station.fields.get("join_when") {
                at.report(Code::InvalidRegion, "no branches join here", "remove the key");
            }
        }
        (joins, in_branches)
    }

    fn nearest_meeting(&self, edge: &'c Written) -> Option<&'c StationId> {
        // Round a loop and through the fork, every branch would reach every other.
        let onward = NodeFiltered::from_fn(&self.graph, |node| node != edge.from.as_str());
        let search = |first: &'c str| Bfs::new(&onward, first).iter(&onward);
        let firsts = targets(edge);
        let others: Vec<HashSet<&str>> = firsts[1..].iter().map(|first| search(first).collect()).collect();
        let mut common = search(firsts[0]).filter(|node| others.iter().all(|reached| reached.contains(node)));
        common.find_map(|node| Some(&self.declared.get(node)?.id))
    }

    fn flaw_in(
        &self,
        fork: &Written,
        join: &StationId,
        branches: &[BTreeSet<&str>],
        entry: &StationId,
    ) -> Option<String> {
        let mut owners = HashMap::new();
        for (number, node) in
            branches.iter().enumerate().flat_map(|(number, all)| all.iter().map(move |it| (number, *it)))
        {
            let is_inside = node == join.as_str() || node == fork.from.as_str() || node == entry.as_str();
            let fans_out =
                self.declared.get(node).is_some_and(|it| it.inner_stations().iter().any(|it| it.fan_out.is_some()));
            if owners.insert(node, number).is_some() || is_inside || fans_out {
                return Some(format!("`{node}` cannot be part of just one branch, or it fans out"));
            }
        }
        let reach_join: HashSet<&str> =
            Dfs::new(Reversed(&self.graph), join.as_str()).iter(Reversed(&self.graph)).collect();
        if let Some(first) = targets(fork).into_iter().find(|first| !reach_join.contains(first)) {
            return Some(format!("`{first}` does not lead to `{join}`"));
        }
        self.edges.iter().find_map(|edge| {
            let (from, to) = (&edge.from, targets(edge));
            match owners.get(from.as_str()) {
                Some(_) if to.len() > 1 => Some(format!("`{from}` is in a branch, and branches again")),
                Some(_) if to == [END] && !edge.route.on_error => {
                    Some(format!("`{from}` is in a branch, and ends the flow"))
                }
                None if to.len() == 1 && owners.contains_key(to[0]) => {
                    Some(format!("`{from}` leads into a branch, at `{}`", to[0]))
                }
                _ => None,
            }
        })
    }

    /// Branches share one workspace, and their states are merged.
    fn check_writers(&self, fork: &Written, branches: &[BTreeSet<&str>]) {
        let (mut editors, mut keys) = (BTreeMap::new(), HashMap::new());
        for (number, branch) in branches.iter().enumerate() {
            for station in branch.iter().filter_map(|node| self.declared.get(node)) {
                if station.works().chain(station.adapter.iter().map(|it| &it.work)).any(Work::edits_workspace) {
                    editors.insert(number, station.id.as_str());
                } else if station.works().any(Work::may_write_by_programs) {
                    self.context.warn(format!(
                        "`{}` runs programs beside other branches, in the workspace that they share",
                        station.id
                    ));
                }
                for key in &station.yields.writes {
                    if keys.insert(key, number).is_some_and(|other| other != number) {
                        fork.at.report(
                            Code::InvalidRegion,
                            format!("two branches write `{key}`"),
                            "give each a key of its own",
                        );
                    }
                }
            }
        }
        if editors.len() > 1 {
            let names = editors.into_values().collect::<Vec<_>>().join(", ");
            let fix = "make all but one read-only, or split the work into tickets";
            fork.at.report(Code::InvalidRegion, format!("these can change the shared workspace at once: {names}"), fix);
        }
    }
}
