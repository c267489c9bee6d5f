//! Which edges repeat work. Every loop has at least one of them, and each gets a budget, so no loop is unbounded.

use std::collections::{HashMap, HashSet};

use petgraph::algo::{dominators, kosaraju_scc};
use petgraph::graphmap::DiGraphMap;
use petgraph::visit::{DfsPostOrder, Walker};

use super::edges::Written;
use crate::names::StationId;

/// An edge, by its index, and one place that it leads to.
type Step<'w> = (usize, &'w StationId, &'w StationId);

/// Backwards, because a search takes the last neighbour first.
fn graph_of<'w>(steps: &[Step<'w>], entry: &'w StationId) -> DiGraphMap<&'w StationId, ()> {
    let mut graph = DiGraphMap::from_edges(steps.iter().rev().map(|(_, from, to)| (*from, *to)));
    graph.add_node(entry);
    graph
}

pub(super) fn back_edges(
    edges: &[Written],
    entry: &StationId,
    joins: &HashMap<usize, StationId>,
    in_branches: &HashSet<StationId>,
) -> HashSet<usize> {
    let mut steps: Vec<Step> = Vec::new();
    for (index, Written { from, route, .. }) in edges.iter().enumerate() {
        // A region is one step from its fork to its join, as the entry card takes it whatever becomes of the branches.
        let stays = |to: &&StationId| !in_branches.contains(from) || in_branches.contains(*to);
        steps.extend(route.to.entries().iter().filter(stays).chain(joins.get(&index)).map(|to| (index, from, to)));
    }
    let mut back = HashSet::new();

    // An edge to a node that every way here has been through.
    let passed = dominators::simple_fast(&graph_of(&steps, entry), entry);
    let returns = |(_, from, to): &mut Step| passed.dominators(from).is_some_and(|mut all| all.any(|node| node == *to));
    back.extend(steps.extract_if(.., returns).map(|step| step.0));

    // A loop that is left has two ways in, and no first node. Its author's budget says where it closes.
    let groups = kosaraju_scc(&graph_of(&steps, entry));
    let group: HashMap<_, _> = groups.iter().zip(0..).flat_map(|(all, n)| all.iter().map(move |it| (*it, n))).collect();
    let closes =
        |(index, from, to): &mut Step| group[from] == group[to] && edges[*index].route.traversals_max.is_some();
    back.extend(steps.extract_if(.., closes).map(|step| step.0));

    // Where there is none, a search decides.
    let (rest, mut finished) = (graph_of(&steps, entry), HashMap::new());
    let mut search = DfsPostOrder::empty(&rest);
    for start in [entry].into_iter().chain(rest.nodes()) {
        search.move_to(start);
        for node in (&mut search).iter(&rest) {
            finished.insert(node, finished.len());
        }
    }
    back.extend(steps.iter().filter(|(_, from, to)| finished.get(to) >= finished.get(from)).map(|step| step.0));
    back
}
