//! Checks the children that a fan-out proposes. A station proposes; the kernel decides.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};

use conduit_flow::{Artifact, CHILDREN_MAX, Cwd, FanOut, RelPath, Station, decode_text};
use conduit_sandbox::STDOUT_BYTES_MAX;
use conduit_store::{Assignment, CardId};
use petgraph::algo::{kosaraju_scc, toposort};
use petgraph::graph::{DiGraph, NodeIndex};
use petgraph::visit::{Dfs, Walker};
use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Map, Value};

use super::Workshop;

#[derive(Deserialize)]
struct Proposal<T> {
    children: Vec<T>,
}

/// What the kernel reads of a child. The rest is its brief.
#[derive(Deserialize)]
struct Proposed {
    id: CardId,
    #[serde(default)]
    depends_on: Vec<CardId>,
    #[serde(default)]
    owned_paths: Vec<PathBuf>,
    /// More paths that it owns.
    #[serde(default)]
    outputs: Vec<PathBuf>,
    seed: Option<Box<RawValue>>,
}

const OWN_FIELDS: [&str; 5] = ["id", "depends_on", "owned_paths", "outputs", "seed"];
/// Other spellings, without case or punctuation. In the brief, these would leave children unordered or unconfined.
const SLIPS: [(&str, &str); 3] =
    [("dependson", "depends_on"), ("ownedpaths", "owned_paths"), ("ownedpath", "owned_paths")];
/// These are slips only where they name a sibling.
const LIKE_DEPENDS_ON: [&str; 4] = ["dependencies", "deps", "after", "needs"];

type Child = (CardId, Assignment);

impl Workshop {
    pub(super) fn read_proposal(&self, file: &Artifact, fan_out: &FanOut) -> Result<Vec<Child>, String> {
        let children = self.check_proposal(file, fan_out)?;
        for path in children.iter().flat_map(|(_, child)| &child.owned_paths) {
            self.space.declare(path.as_path()).map_err(|error| format!("cannot prepare `{path}`: {error}"))?;
        }
        Ok(children)
    }

    pub(super) fn check_proposal(&self, file: &Artifact, fan_out: &FanOut) -> Result<Vec<Child>, String> {
        let path = file.path.as_path();
        let text = self.space.read(path, STDOUT_BYTES_MAX).and_then(|bytes| decode_text(&bytes).map(String::from));
        let parsed = text.and_then(|text| Ok((serde_json::from_str(&text)?, serde_json::from_str(&text)?)));
        let (Proposal { children }, Proposal { children: briefs }) = parsed.map_err(|error| {
            format!(r#"invalid_proposal: `{}` should hold {{"children": [{{"id": …}}]}}: {error}"#, path.display())
        })?;
        if children.len() > CHILDREN_MAX as usize {
            return Err(format!("too_many_children: {} were proposed and the limit is {CHILDREN_MAX}", children.len()));
        }
        let uses_dir = |station: &Station| {
            station.inputs.iter().chain(&station.outputs).any(|file| file.in_card_dir)
                || station.work.command().is_some_and(|command| matches!(command.cwd, Some(Cwd::CardDir)))
        };
        let needs_dir = self.flow.chain(&fan_out.child_entry).any(uses_dir);
        let assigned = children.into_iter().zip(briefs).map(|(child, brief)| self.assign(child, brief, needs_dir));
        let children: Vec<Child> = assigned.collect::<Result<_, _>>()?;
        check_order(&children).map(|()| children)
    }

    fn assign(&self, proposed: Proposed, mut brief: Map<String, Value>, needs_dir: bool) -> Result<Child, String> {
        let Proposed { id, depends_on, mut owned_paths, mut outputs, seed } = proposed;
        brief.retain(|name, value| !OWN_FIELDS.contains(&name.as_str()) && !value.is_null());
        for name in brief.keys() {
            let plain = name.to_lowercase().replace(['_', '-', ' '], "");
            if let Some((_, meant)) = SLIPS.iter().find(|(slip, _)| *slip == plain) {
                return Err(format!("invalid_proposal: {id} has `{name}`; write `{meant}`"));
            }
        }
        outputs.retain(|path| !owned_paths.contains(path));
        owned_paths.append(&mut outputs);
        if needs_dir && owned_paths.first().is_none_or(|first| first.extension().is_some() && seed.is_none()) {
            // Without an extension, or it would be taken for a file.
            owned_paths.insert(0, Path::new("children").join(id.as_str().replace(['/', '.'], "-")));
        }
        let owned_paths = owned_paths.iter().map(|path| {
            self.ownable(path).map_err(|why| format!("owned_path_out_of_bounds: {id} may not own {path:?}: {why}"))
        });
        let owned_paths: Vec<RelPath> = owned_paths.collect::<Result<_, _>>()?;
        if seed.is_some() && owned_paths.is_empty() {
            return Err(format!("seed_path_out_of_bounds: {id} has a seed but no owned path to keep it in"));
        }
        Ok((id, Assignment { origin: None, depends_on, owned_paths, seed, brief }))
    }

    pub(super) fn ownable(&self, path: &Path) -> Result<RelPath, String> {
        let roots = [&self.site.workspace, &self.site.project_root];
        let relative = roots.iter().find_map(|root| path.strip_prefix(root).ok()).unwrap_or(path);
        let owned = RelPath::normalise(relative).map_err(|_| "it is not a path inside the project".to_owned())?;
        self.space.check_ownable(owned.as_path()).map_err(|error| error.to_string())?;
        if owned.as_path().starts_with(".git") {
            return Err("it is the repository's own".to_owned());
        }
        // Its copy in the workspace could be read.
        let (reach, real) = (&self.site.reach, self.site.project_root.join(owned.as_path()).canonicalize());
        let mut hidden = reach.unreadable.iter().chain(&reach.credentials);
        if real.is_ok_and(|real| hidden.any(|secret| secret.starts_with(&real) || real.starts_with(secret))) {
            return Err("it holds a secret".to_owned());
        }
        match self.scripts().map(|(script, _)| script).find(|script| owned.covers(script)) {
            Some(script) => Err(format!("it could then replace `{script}`, which a station runs")),
            None => Ok(owned),
        }
    }
}

/// Dependencies must name siblings and form no loop, and children that share a path must not be able to run at once.
fn check_order(children: &[Child]) -> Result<(), String> {
    let mut graph = DiGraph::<(), ()>::new();
    let mut nodes = HashMap::new();
    if let Some((id, _)) = children.iter().find(|(id, _)| nodes.insert(id, graph.add_node(())).is_some()) {
        return Err(format!("child_id_collision: two children are named {id}"));
    }
    for (id, child) in children {
        let is_sibling = |name: &Value| {
            name.as_str().and_then(|it| it.parse().ok()).is_some_and(|it: CardId| nodes.contains_key(&it))
        };
        let names_siblings =
            |key: &&str| child.brief.get(*key).and_then(Value::as_array).is_some_and(|all| all.iter().any(is_sibling));
        if let Some(key) = LIKE_DEPENDS_ON.into_iter().find(names_siblings).filter(|_| child.depends_on.is_empty()) {
            return Err(format!("invalid_proposal: {id} names siblings in `{key}`; write `depends_on`"));
        }
        for needed in &child.depends_on {
            let unknown = || format!("unknown_dependency: {id} depends on {needed}, which was not proposed");
            graph.add_edge(*nodes.get(needed).ok_or_else(unknown)?, nodes[id], ());
        }
    }
    let child = |node: NodeIndex| &children[node.index()];
    let order = toposort(&graph, None).map_err(|cycle| {
        let members = kosaraju_scc(&graph).into_iter().find(|group| group.contains(&cycle.node_id()));
        let mut names: Vec<&str> = members.iter().flatten().map(|node| child(*node).0.as_str()).take(20).collect();
        names.sort();
        format!("dependency_cycle: none of these can start first: {}", names.join(", "))
    })?;

    // Owners of one path have to form a chain, so it is enough to check each against the last before it.
    let mut last_owner: HashMap<&Path, NodeIndex> = HashMap::new();
    let mut owners_below: HashMap<&Path, Vec<NodeIndex>> = HashMap::new();
    for node in order {
        for path in child(node).1.owned_paths.iter().map(RelPath::as_path) {
            let above = path.ancestors().filter_map(|dir| last_owner.get(dir).copied());
            let mut earlier: HashSet<NodeIndex> = above.chain(owners_below.remove(path).unwrap_or_default()).collect();
            graph.neighbors_directed(node, petgraph::Incoming).for_each(|needed| _ = earlier.remove(&needed));
            let upstream = petgraph::visit::Reversed(&graph);
            if !earlier.is_empty() {
                Dfs::new(upstream, node).iter(upstream).any(|needed| earlier.remove(&needed) && earlier.is_empty());
            }
            if let Some(other) = earlier.iter().min() {
                let (first, second) = (&child(*other).0, &child(node).0);
                let fix = "give them separate paths, or make one depend on the other";
                return Err(format!("overlapping_owned_paths: {first} and {second} both own {path:?}; {fix}"));
            }
            last_owner.insert(path, node);
            path.ancestors().skip(1).for_each(|dir| owners_below.entry(dir).or_default().push(node));
        }
    }
    Ok(())
}
