//! Declared edges: which one a card takes.

use conduit_flow::{Destination, Flow, Node, REVISIONS_KEY, Route, Routing, START, StationId, Track, Values, fold};
use conduit_store::{EdgeTaken, NodeStatus, Standing, State, Walk};
use serde_json::{Value, json};

use crate::board::{Position, ROOT, Transition};
use crate::moves::Moves;

/// Of an error that predicates can read.
const ERROR_BYTES_MAX: usize = 500;

/// What predicates and prompts know of the ticket's standing.
pub(crate) fn tracker_root(flow: &Flow, walk: &Walk) -> Value {
    let Some((tracker, ticket)) = flow.tracker().zip(walk.ticket.as_ref()) else { return Value::Null };
    let (is_active, is_terminal) = (tracker.is_active(&ticket.state), tracker.is_terminal(&ticket.state));
    json!({"state": ticket.state, "labels": ticket.labels, "is_active": is_active, "is_terminal": is_terminal})
}

fn roots(flow: &Flow, routing: &Routing, walk: &Walk, at: &StationId, node: &Node) -> Value {
    let is_named = |name: &str| node.routes.iter().flat_map(|route| &route.when).any(|when| when.text.contains(name));
    let describe = |id: &StationId| {
        let mut history = json!(walk.nodes.get(id).cloned().unwrap_or_default());
        history["name"] = id.as_str().into();
        (id.to_string(), history)
    };
    json!({
        "state": walk.state,
        "tracker": tracker_root(flow, walk),
        "issue": walk.ticket,
        "node": describe(at).1,
        "upstream": routing.nodes.keys().filter(|id| is_named(id.as_str())).map(describe).collect::<Values>(),
        "config": routing.config,
        "graph": {"node_visits": walk.visits(), "max_node_visits": routing.visits_max, "attempt": walk.attempt},
    })
}

/// Tells apart two edges between the same nodes, and stays the same when others are added.
fn name_of(from: &StationId, route: &Route) -> String {
    let when = route.when.as_ref().map(|when| format!(" when {}", when.text)).unwrap_or_default();
    format!("{from} → {}{}{when}", route.to, if route.on_error { " on error" } else { "" })
}

impl Moves<'_> {
    pub fn walk(&mut self, position: Position, change: impl FnOnce(&mut Walk)) {
        self.board.update(position, |card| _ = card.walk.as_deref_mut().map(change));
    }

    /// The worker has checked them.
    pub fn commit_writes(&mut self, position: Position, writes: Values) {
        if !writes.is_empty() {
            self.board.note(self.now, "state_written", Some(position), json!(writes).to_string());
            self.walk(position, |walk| {
                walk.written.extend(writes.keys().filter(|_| position != ROOT).cloned());
                for (key, value) in writes {
                    let old = walk.state.insert(key.clone(), value);
                    walk.replaced.entry(key).or_insert(old.unwrap_or_default());
                }
            });
        }
    }

    /// Takes the card into a node, or along the edges of the start.
    pub fn enter_node(&mut self, position: Position, node: &StationId) {
        let Some(routing) = &self.flow.routing else { return self.arrive(position, node) };
        if node.as_str() == START {
            return self.leave(position, node, None);
        }
        let visits_of = |position| self.board.card(position).walk.as_ref().map_or(0, |walk| walk.visits());
        let by_branches = self.branches().into_iter().map(|branch| visits_of(branch).saturating_sub(visits_of(ROOT)));
        let visits = visits_of(ROOT) + by_branches.sum::<u32>();
        if let Some(max) = routing.visits_max.filter(|max| visits >= *max) {
            self.board.update(position, |card| card.station = node.clone());
            return self.escalate(position, format!("max_node_visits: it has been through {max} nodes"));
        }
        self.walk(position, |walk| walk.nodes.entry(node.clone()).or_default().visits += 1);
        self.forget_last_visit(position, node);
        self.arrive(position, node);
    }

    /// Its check judges afresh, and its subflow's children do their work again.
    fn forget_last_visit(&mut self, position: Position, node: &StationId) {
        let later = self.board.card(position).records.range(node..).map(|(id, _)| id);
        let alike = later.map_while(|id| Some((id, id.as_str().strip_prefix(node.as_str())?)));
        let stages = alike.filter(|(_, rest)| rest.is_empty() || rest.starts_with([':', '/']));
        for stage in stages.map(|(id, _)| id.clone()).collect::<Vec<_>>() {
            let record = self.board.record_mut(position, &stage);
            (record.rejects, record.findings) = (0, Vec::new());
            if self.flow.station(&stage).is_some_and(|station| station.fan_out.is_some()) {
                self.retire_children(&stage, Standing::Owed);
            }
        }
    }

    /// `failure` is why the node failed, if it did.
    pub fn leave(&mut self, position: Position, from: &StationId, failure: Option<String>) {
        let Some((routing, node)) = self.flow.routing.as_ref().and_then(|it| Some((it, it.nodes.get(from)?))) else {
            return self.stop(position, State::Held, "the flow no longer has this station".to_owned());
        };
        if from.as_str() != START {
            self.walk(position, |walk| {
                let replaced = std::mem::take(&mut walk.replaced);
                walk.state.extend(replaced.into_iter().filter(|_| failure.is_some()));
                let history = walk.nodes.entry(from.clone()).or_default();
                history.status = Some(if failure.is_some() { NodeStatus::Failed } else { NodeStatus::Success });
                history.error = failure.as_ref().map(|why| why[..why.floor_char_boundary(ERROR_BYTES_MAX)].to_owned());
            });
        }
        let Some(walk) = self.board.card(position).walk.as_deref() else { return };
        let roots = roots(self.flow, routing, walk, from, node);
        let for_errors = node.routes.iter().filter(|route| route.on_error && failure.is_some());
        let usual =
            node.routes.iter().filter(|route| !route.on_error && (failure.is_none() || node.continues_on_error));
        // The predicate comes first, so that a budget counts as spent only where that changed the decision.
        let mut applying =
            for_errors.chain(usual).filter(|route| route.when.as_ref().is_none_or(|it| it.holds(&roots)));
        let mut skipped = Vec::new();
        let chosen = applying.find(|route| {
            let name = name_of(from, route);
            let is_spent = route.traversals_max.is_some_and(|max| walk.traversals.get(&name).unwrap_or(&0) >= &max);
            skipped.extend(is_spent.then_some(name));
            !is_spent
        });
        self.walk(position, |walk| {
            walk.spent_edges.extend(skipped.iter().cloned());
            walk.spent_at = walk.spent_at.take().or(skipped.first().map(|_| from.clone()));
        });
        match (chosen, failure) {
            (Some(route), failure) => self.take(position, from, route, skipped, failure),
            (None, Some(why)) if skipped.is_empty() => self.stop(position, State::Scrapped, why),
            (None, failure) => self.give_up_walk(position, failure),
        }
    }

    fn take(
        &mut self,
        position: Position,
        from: &StationId,
        route: &Route,
        skipped: Vec<String>,
        failure: Option<String>,
    ) {
        let (name, mut traversals, revises) = (name_of(from, route), None, self.flow.state.is_kernels(REVISIONS_KEY));
        self.walk(position, |walk| {
            if route.traversals_max.is_some() {
                traversals = Some(*walk.traversals.entry(name.clone()).and_modify(|count| *count += 1).or_insert(1));
            }
            if let Some(count) = walk.state.get_mut(REVISIONS_KEY).filter(|_| revises && route.leads_back) {
                *count = (count.as_u64().unwrap_or(0) + 1).into();
            }
            walk.routed_on = walk.ticket.as_ref().map(|ticket| ticket.state.clone());
        });
        let (to, when) = (route.to.to_string(), route.when.as_ref().map(|when| when.text.clone()));
        let edge = EdgeTaken { from: from.clone(), to, when, on_error: route.on_error, traversals, skipped };
        self.board.note(self.now, "edge_taken", Some(position), name).edge = Some(Box::new(edge));
        if let Some(state) = &route.ticket_state {
            self.move_ticket(position, state);
        }
        // A failure that has been routed is over, and the next visit is another.
        let here = self.board.card(position).station.clone();
        if self.board.card(position).record().is_some() {
            self.board.record_mut(position, &here).visit_open = false;
        }
        self.board.update(position, |card| card.rework_count += u32::from(route.leads_back));
        let has_spent_edges = self.board.card(position).walk.as_ref().is_some_and(|walk| !walk.spent_edges.is_empty());
        let failure = failure.filter(|_| route.on_error);
        // Not by the join's name, which a rebind may have changed.
        let awaits_it =
            |to: &StationId| position != ROOT && self.flow.station(to).is_none_or(|it| it.track != Track::Branch);
        match &route.to {
            Destination::Node(join) if awaits_it(join) && (failure.is_some() || has_spent_edges) => {
                self.give_up_walk(position, failure)
            }
            Destination::Node(join) if awaits_it(join) => self.set(position, State::Complete),
            Destination::Node(next) => self.enter_node(position, next),
            Destination::End if failure.is_some() || has_spent_edges => self.give_up_walk(position, failure),
            Destination::End => self.board.update(position, |card| (card.state, card.reason) = (State::Complete, None)),
            Destination::Region { branches, join } => self.part(from, branches, join),
        }
    }

    fn move_ticket(&mut self, position: Position, state: &str) {
        let Some(ticket) = self.board.card(position).walk.as_ref().and_then(|walk| walk.ticket.clone()) else { return };
        if fold(&ticket.state) == fold(state) {
            return;
        }
        if self.flow.tracker().is_some_and(|tracker| tracker.kernel_writes) {
            self.board.transitions.push(Transition { position, from: ticket.state, to: state.to_owned() });
            self.walk(position, |walk| walk.ticket.iter_mut().for_each(|ticket| ticket.state = state.to_owned()));
        } else {
            let detail = format!("{} should be in {state} by now, and is in {}", ticket.identifier, ticket.state);
            tracing::warn!("{detail:?}");
            self.board.note(self.now, "ticket_not_moved", Some(position), detail);
        }
    }

    fn give_up_walk(&mut self, position: Position, failure: Option<String>) {
        let spent = self.board.card(position).walk.iter().flat_map(|walk| &walk.spent_edges);
        let reasons: Vec<String> = spent.map(|edge| format!("max_traversals: {edge}")).chain(failure).collect();
        self.escalate(position, reasons.join("; "));
    }

    fn escalate(&mut self, position: Position, reason: String) {
        self.walk(position, |walk| walk.is_escalated = true);
        self.stop(position, State::Scrapped, reason);
    }

    /// A person's retry grants every loop its budget again. Returns whether that has dealt with the card.
    pub fn renew_walk(&mut self, position: Position) -> bool {
        let card = self.board.card(position).clone();
        if self.flow.routing.is_none() || card.state != State::Scrapped {
            return false;
        }
        self.walk(position, |walk| {
            (walk.traversals, walk.spent_edges, walk.spent_at, walk.is_escalated) = Default::default();
            walk.forgiven_visits += walk.visits();
        });
        let branches = if position == ROOT { self.branches() } else { Vec::new() };
        for branch in branches.iter().copied() {
            if self.board.card(branch).state == State::Scrapped {
                self.release(branch);
            }
        }
        let Some(walk) = card.walk else { return false };
        let has_passed = |id: &StationId| walk.nodes.get(id).is_some_and(|it| it.status == Some(NodeStatus::Success));
        match &walk.spent_at {
            _ if !branches.is_empty() => {
                self.board.update(ROOT, |it| (it.state, it.reason) = (State::AwaitingChildren, None))
            }
            // The decision is made again. What came after it was the way of giving up, and is not to be repeated.
            Some(node) if has_passed(node) => self.leave(position, node, None),
            Some(node) => self.enter_node(position, node),
            None => return false,
        }
        true
    }
}
