//! Declared edges: which one a card takes, and how branches part and meet.

use conduit_flow::{Destination, Flow, JoinWhen, REVISIONS_KEY, Route, Routing, START, StationId, Values, fold};
use conduit_store::{Assignment, Card, EdgeTaken, NodeStatus, State, Walk};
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

fn roots(flow: &Flow, routing: &Routing, walk: &Walk, at: &StationId) -> Value {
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
        "upstream": routing.nodes.keys().map(describe).collect::<Values>(),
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
                walk.state.extend(writes);
            });
        }
    }

    /// Takes the card into a node, or along the edges of the start.
    pub fn enter_node(&mut self, position: Position, node: &StationId) {
        let Some(routing) = &self.flow.routing else { return self.arrive(position, node) };
        if node.as_str() == START {
            return self.leave(position, node, None);
        }
        let visits = self.board.card(position).walk.as_ref().map_or(0, |walk| walk.visits());
        if let Some(max) = routing.visits_max.filter(|max| visits >= *max) {
            self.board.update(position, |card| card.station = node.clone());
            return self.escalate(position, format!("max_node_visits: it has been through {max} nodes"));
        }
        self.walk(position, |walk| walk.nodes.entry(node.clone()).or_default().visits += 1);
        self.arrive(position, node);
    }

    /// `failure` is why the node failed, if it did.
    pub fn leave(&mut self, position: Position, from: &StationId, failure: Option<String>) {
        let Some((routing, node)) = self.flow.routing.as_ref().and_then(|it| Some((it, it.nodes.get(from)?))) else {
            return self.stop(position, State::Held, "the flow no longer has this station".to_owned());
        };
        if from.as_str() != START {
            self.walk(position, |walk| {
                let history = walk.nodes.entry(from.clone()).or_default();
                history.status = Some(if failure.is_some() { NodeStatus::Failed } else { NodeStatus::Success });
                history.error = failure.as_ref().map(|why| why[..why.floor_char_boundary(ERROR_BYTES_MAX)].to_owned());
            });
        }
        let walk = self.board.card(position).walk.as_deref().cloned().unwrap_or_default();
        let roots = roots(self.flow, routing, &walk, from);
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
        self.walk(position, |walk| walk.spent_edges.extend(skipped.iter().cloned()));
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
        let awaits_it = |join: &StationId| position != ROOT && self.board.card(ROOT).station == *join;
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
            self.board.note(self.now, "ticket_moved", Some(position), format!("from {} to {state}", ticket.state));
            self.board.transitions.push(Transition { from: ticket.state, to: state.to_owned() });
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

    fn part(&mut self, from: &StationId, branches: &[StationId], join: &StationId) {
        let copy =
            self.board.card(ROOT).walk.as_deref().map(|walk| Walk { spent_edges: Default::default(), ..walk.clone() });
        let card = |first: &StationId| {
            let assignment = Assignment { origin: Some(from.clone()), ..Assignment::default() };
            let id = format!("branch {first}").parse().ok()?;
            Some(Card { walk: copy.clone().map(Box::new), ..Card::new(ROOT, id, first.clone(), assignment) })
        };
        let cards: Vec<Card> = branches.iter().filter_map(card).collect();
        self.walk(ROOT, |walk| walk.branches = cards.iter().map(|card| card.id.clone()).collect());
        self.board.put_all(cards);
        self.board.update(ROOT, |card| (card.station, card.state) = (join.clone(), State::AwaitingChildren));
    }

    /// The positions of the branches that the entry card waits for.
    pub fn branches(&self) -> Vec<Position> {
        let ids = self.board.card(ROOT).walk.iter().flat_map(|walk| &walk.branches);
        ids.filter_map(|id| self.board.find(id)).map(|card| card.position).collect()
    }

    /// Once every branch has ended. Only one that has succeeded adds to the state.
    pub fn meet(&mut self) {
        let join = self.board.card(ROOT).station.clone();
        let branches: Vec<Card> = self.branches().into_iter().map(|it| self.board.card(it).clone()).collect();
        let failed: Vec<&Card> = branches.iter().filter(|card| card.state != State::Complete).collect();
        let rule =
            self.flow.routing.as_ref().and_then(|it| it.nodes.get(&join)).map(|it| it.join_when).unwrap_or_default();
        let is_met = match rule {
            JoinWhen::AllSuccess => failed.is_empty(),
            JoinWhen::OneSuccess => failed.len() < branches.len(),
            JoinWhen::AllDone => true,
        };
        let before = self.board.card(ROOT).walk.as_deref().cloned().unwrap_or_default();
        let mut merged = Walk { branches: Vec::new(), ..before.clone() };
        for (card, walk) in branches.iter().filter_map(|card| Some((card, card.walk.as_deref()?))) {
            merge(&mut merged, walk, &before, is_met && card.state == State::Complete);
        }
        let reasons = failed.iter().map(|card| format!("{}: {}", card.id, card.reason.as_deref().unwrap_or_default()));
        let reasons = reasons.collect::<Vec<_>>().join("; ");
        let unmet = (!is_met).then(|| format!("join_when: {rule} is not met; {reasons}"));
        let problem = unmet.or(conduit_flow::check_size(&merged.state).err());
        if problem.is_some() {
            merged.state = before.state.clone();
        }
        self.walk(ROOT, |walk| *walk = merged);
        self.board.note(self.now, "joined", Some(ROOT), reasons);
        if problem.is_none() {
            return self.enter_node(ROOT, &join);
        }
        self.leave(ROOT, &join, problem);
        // A retry has to run the branches again, and not go on without them.
        if self.board.card(ROOT).state == State::Scrapped && self.board.card(ROOT).station == join {
            self.walk(ROOT, |walk| walk.branches = before.branches);
        }
    }

    /// A person's retry grants every loop its budget again. Returns whether that has dealt with the card.
    pub fn renew_walk(&mut self, position: Position) -> bool {
        let card = self.board.card(position).clone();
        if self.flow.routing.is_none() || card.state != State::Scrapped {
            return false;
        }
        self.walk(position, |walk| {
            (walk.traversals, walk.spent_edges, walk.is_escalated) = Default::default();
            walk.nodes.values_mut().for_each(|node| node.visits = 0);
        });
        let branches = if position == ROOT { self.branches() } else { Vec::new() };
        for branch in branches.iter().copied() {
            if self.board.card(branch).state == State::Scrapped {
                self.release(branch);
            }
        }
        if !branches.is_empty() {
            self.board.update(ROOT, |card| (card.state, card.reason) = (State::AwaitingChildren, None));
        }
        !branches.is_empty()
    }
}

/// `before` is the walk that the branch was copied from.
fn merge(merged: &mut Walk, branch: &Walk, before: &Walk, takes_writes: bool) {
    let written = branch.written.iter().filter(|_| takes_writes);
    merged.state.extend(written.filter_map(|key| Some((key.clone(), branch.state.get(key)?.clone()))));
    let revisions = |walk: &Walk| walk.state.get(REVISIONS_KEY).and_then(Value::as_u64).unwrap_or(0);
    if !branch.written.contains(REVISIONS_KEY) && revisions(branch) > revisions(before) {
        merged
            .state
            .insert(REVISIONS_KEY.to_owned(), (revisions(merged) + revisions(branch) - revisions(before)).into());
    }
    let own = branch.nodes.iter().filter(|(id, history)| before.nodes.get(*id) != Some(*history));
    merged.nodes.extend(own.map(|(id, history)| (id.clone(), history.clone())));
    let taken = branch.traversals.iter().filter(|(name, count)| before.traversals.get(*name) != Some(*count));
    merged.traversals.extend(taken.map(|(name, count)| (name.clone(), *count)));
    if branch.ticket != before.ticket {
        merged.ticket = branch.ticket.clone();
    }
}
