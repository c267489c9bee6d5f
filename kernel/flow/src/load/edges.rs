//! `edges` and `entry`, as written. `topology` checks the graph that they make.

use std::collections::BTreeMap;

use serde_json::Value;

use super::Context;
use super::roots::Roots;
use super::station::Declared;
use crate::cursor::{Cursor, Fields, nearest, suggestion};
use crate::names::StationId;
use crate::predicate::Predicate;
use crate::problem::Code;
use crate::routing::{Destination, END, JoinWhen, Node, Route, START};

const KEYS: &[&str] = &["from", "to", "when", "on_error", "max_traversals", "on_enter", "join"];
const BRANCHES_MAX: usize = 64;
/// Each depends on one station's leading to the next.
const LINEAR_KEYS: [&str; 5] = ["fan_out", "fan_in", "skip_when", "materialize", "depends_on"];

/// A route, with where it was written.
pub(super) struct Written<'a> {
    pub from: StationId,
    pub route: Route,
    pub at: Cursor<'a>,
    /// Of a region whose join is still to be found, or checked.
    pub join: Option<StationId>,
    /// It has a `when`, whether or not that could be read.
    pub is_guarded: bool,
}

pub(super) struct Reader<'r> {
    ids: BTreeMap<&'r str, &'r StationId>,
    roots: Roots<'r>,
    /// Every name that an edge gives is a station's.
    pub is_sound: bool,
}

impl<'r> Reader<'r> {
    pub fn new(declared: &'r [Declared], config: &'r Value, has_tracker: bool, context: &'r Context) -> Self {
        let ids = declared.iter().map(|station| (station.id.as_str(), &station.id));
        let ids: BTreeMap<_, _> = ids.filter(|(name, _)| *name != START).collect();
        Self {
            roots: Roots { context, nodes: ids.keys().copied().collect(), config, has_tracker },
            ids,
            is_sound: true,
        }
    }

    fn node(&mut self, at: Cursor) -> Option<StationId> {
        let name = at.text();
        let found = name.and_then(|name| self.ids.get(name)).map(|id| (*id).clone());
        self.is_sound &= found.is_some();
        found.or_else(|| match name? {
            START => at.fail(Code::InvalidEdge, format!("nothing may lead to `{START}`"), "name a station"),
            name => {
                let fix = suggestion(name, &[&self.roots.nodes[..], &[END]].concat());
                at.report(Code::UnknownStation, format!("there is no station named `{name}`"), fix);
                // Taken as meant, so that the shape can be checked without repeating this mistake.
                self.ids.get(nearest(name, &self.roots.nodes)?).map(|id| (*id).clone())
            }
        })
    }

    fn origin(&mut self, at: Cursor) -> Option<StationId> {
        if at.text() == Some(START) { START.parse().ok() } else { self.node(at) }
    }

    /// By default the start if an edge leaves it, and otherwise the first station.
    pub fn entry(&mut self, top: Fields, edges: &[Written], first: &StationId) -> Option<StationId> {
        let start = edges.iter().find(|edge| edge.from.as_str() == START).map(|edge| &edge.from);
        top.get("entry").map_or(Some(start.unwrap_or(first).clone()), |at| self.origin(at))
    }

    fn destination(&mut self, at: Cursor) -> Option<Destination> {
        match at.items()[..] {
            [only] if matches!(only.text(), Some(END | "done")) => Some(Destination::End),
            [only] => Some(self.node(only).map_or(Destination::End, Destination::Node)),
            ref all if (2..=BRANCHES_MAX).contains(&all.len()) => {
                let branches: Vec<_> = all.iter().map(|at| self.node(*at)).collect();
                let branches: Vec<StationId> = branches.into_iter().collect::<Option<_>>()?;
                Some(Destination::Region { join: branches[0].clone(), branches })
            }
            _ => at.expected(format!("a station, or a list of up to {BRANCHES_MAX}"), "name where the edge leads"),
        }
    }

    pub fn edge<'a>(&mut self, at: Cursor<'a>) -> Option<Written<'a>> {
        let fields = at.fields(KEYS, &[]);
        let from = fields.and_then(|it| it.require("from")).and_then(|at| self.origin(at));
        let to = fields.and_then(|it| it.require("to")).and_then(|at| self.destination(at));
        self.is_sound &= from.is_some() && to.is_some();
        let (fields, leaves_start) = (fields?, from.as_ref().is_some_and(|from| from.as_str() == START));
        let when = fields.get("when").and_then(|at| {
            let parsed = Predicate::parse(at.text()?, &|steps| self.roots.check(steps, leaves_start));
            parsed.map_or_else(|why| at.fail(Code::InvalidPredicate, "this predicate is not valid", why), Some)
        });
        if fields.is_blank("when") {
            at.report(Code::InvalidPredicate, "`when` is empty", "put the predicate in quotes, or remove the key");
        }
        if let Some(at) = fields.get("on_error").filter(|_| leaves_start) {
            at.report(Code::InvalidEdge, "the start cannot fail", "remove the key");
        }
        if let Some(at) = fields.get("join").filter(|_| matches!(to, Some(Destination::Node(_) | Destination::End))) {
            at.report(Code::InvalidEdge, "only an edge to several stations has a `join`", "remove the key");
        }
        let (on_error, ticket_state) = (fields.flag("on_error"), self.ticket_state(fields));
        let traversals_max = fields.get("max_traversals").and_then(|at| at.integer(0..=u32::MAX));
        let (join, is_guarded) = (fields.get("join").and_then(|at| self.node(at)), fields.get("when").is_some());
        let route = Route { on_error, when, to: to?, traversals_max, leads_back: false, ticket_state };
        Some(Written { from: from?, route, at, join, is_guarded })
    }

    fn ticket_state(&self, edge: Fields) -> Option<String> {
        let on_enter = edge.get("on_enter")?.fields(&["tracker_status"], &[])?;
        let at = on_enter.require("tracker_status")?;
        match at.json() {
            _ if !self.roots.has_tracker => at.fail(
                Code::InvalidEdge,
                "the flow has no tracker to move a ticket in",
                "add an ingress of `type: tracker`",
            ),
            Value::String(_) => at.text().map(str::to_owned),
            _ => at.expected("text", "write the state's name, in quotes if need be"),
        }
    }

    /// A station's `next` is its last edge.
    pub fn next_of<'a>(&mut self, station: &Declared<'a>) -> Option<Written<'a>> {
        let at = station.fields.get("next")?;
        let (when, traversals_max, ticket_state) = (None, None, None);
        let route =
            Route { on_error: false, when, to: self.destination(at)?, traversals_max, leads_back: false, ticket_state };
        Some(Written { from: station.id.clone(), route, at, join: None, is_guarded: false })
    }
}

pub(super) fn node(station: &Declared) -> Node {
    let fields = station.fields;
    for at in LINEAR_KEYS.iter().filter_map(|key| fields.get(key)) {
        let fix = "use a predicate or an edge to several stations instead, or move these stations into a subflow";
        at.report(Code::ConflictingKeys, format!("`{}` does not go with `edges`", at.name), fix);
    }
    if [START, END].contains(&station.id.as_str()) {
        station.at.report(Code::InvalidValue, format!("no station may be named `{}`", station.id), "rename it");
    }
    options(fields)
}

pub(super) fn options(fields: Fields) -> Node {
    let joins = [JoinWhen::AllSuccess, JoinWhen::OneSuccess, JoinWhen::AllDone].map(|it| (it.to_string(), it));
    let joins = joins.each_ref().map(|(name, it)| (name.as_str(), *it));
    let continues = fields.get("on_error").and_then(|at| at.choice(&[("continue", true), ("fail", false)]));
    Node {
        routes: Vec::new(),
        continues_on_error: continues == Some(true),
        join_when: fields.get("join_when").and_then(|at| at.choice(&joins)).unwrap_or_default(),
    }
}
