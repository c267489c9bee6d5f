//! An ingress of `type: tracker`.

use std::time::Duration;

use serde_json::{Map, Value};

use super::{SECOND, SECRET_KEYS, condition, route, secret_variable};
use crate::binding::{Binding, Entry, EventIdRule, OnNewEvent, SecretVariables, Selector};
use crate::cursor::{Cursor, Fields, suggestion};
use crate::json::JsonPath;
use crate::load::{Context, profiles, texts, worker};
use crate::model::Station;
use crate::problem::Code;
use crate::routing::Routing;
use crate::ticket::{fold, is_among};
use crate::tracker::{Gates, Tracker, TrackerAccess, TrackerKind, VettedTracker, Wake};
use crate::work::EnvValue;

pub(super) const KIND: &str = "tracker";
const KEYS: &[&str] = &[
    "type",
    "when",
    "max_passes",
    "kind",
    "provider",
    "active_states",
    "terminal_states",
    "blocker_guard_states",
    "other_states",
    "required_labels",
    "assignee",
    "failure_status",
    "tracker_writes",
    "interval_seconds",
    "max_attempts",
    "max_retry_backoff_seconds",
    "max_concurrent_agents",
    "max_concurrent_agents_by_state",
    "wake",
];
const INTERVAL_DEFAULT: Duration = Duration::from_secs(30);
const BACKOFF_MAX_DEFAULT: Duration = Duration::from_secs(300);
const ATTEMPTS_DEFAULT: u32 = 3;
const AGENTS_DEFAULT: u32 = 10;

pub(in crate::load) fn is_declared(at: &Cursor) -> bool {
    at.is_map() && at.mapping().and_then(|fields| fields.get("type")).is_some_and(|kind| kind.json() == KIND)
}

pub(super) fn binding(fields: Fields, context: &Context) -> Option<Binding> {
    fields.check_keys(KEYS, &[]);
    if context.depth > 0 {
        return None;
    }
    if let Some(vendors) = context.vendors {
        let kinds = Vec::from_iter(vendors.trackers.iter().map(|kind| (kind.name, kind)));
        let vetted = fields.require("kind").and_then(|at| at.choice(&kinds)).and_then(|kind| vet(kind, fields));
        context.source.borrow_mut().tracker = vetted;
    }
    let wake = fields.get("wake").and_then(|at| at.fields(&[&["route"], &SECRET_KEYS[..]].concat(), &[]));
    let wake = wake.and_then(|wake| wake.require("route").and_then(route).zip(secret_variable(wake)));
    let writes = fields.get("tracker_writes").and_then(|at| at.choice(&[("agent", false), ("conductor", true)]));
    let seconds = |key| fields.get(key).and_then(|at| at.duration(SECOND));
    let (interval, backoff_max) = (seconds("interval_seconds"), seconds("max_retry_backoff_seconds"));
    let [attempts_max, agents_max, max_passes] =
        ["max_attempts", "max_concurrent_agents", "max_passes"].map(|key| fields.get(key).and_then(Cursor::count));
    let by_state = fields.get("max_concurrent_agents_by_state").map(Cursor::entries).unwrap_or_default();
    let agents_max_by_state = by_state.iter().filter_map(|at| Some((fold(at.name), at.count()?))).collect();
    let when = fields.list("when").into_iter().filter_map(condition).collect();
    let (gates, failure_state) = (Gates::read(fields, "required_labels"), fields.text("failure_status"));
    let other_states = texts(fields.list("other_states"));

    let VettedTracker { mut access, active_states, blocker_guard_states, webhook_scheme, .. } =
        context.source.borrow().tracker.clone()?;
    for at in by_state.iter().filter(|at| !is_among(at.name, &active_states)) {
        let fix = suggestion(at.name, &Vec::from_iter(active_states.iter().map(String::as_str)));
        at.report(Code::InvalidValue, format!("`{}` is not an active state", at.name), fix);
    }
    if let Some(state) = active_states.iter().find(|state| is_among(state, &access.terminal_states)) {
        let at = fields.get("active_states").unwrap_or(fields.at);
        at.report(Code::ConflictingKeys, format!("`{state}` is both active and terminal"), "keep it in one list");
    }
    let named = [&active_states, &access.terminal_states.clone(), &blocker_guard_states, &other_states];
    named.into_iter().flatten().chain(&failure_state).for_each(|state| _ = learn(&mut access, state));

    let path = |steps: &[&str]| JsonPath(steps.iter().map(|step| (*step).to_owned()).collect());
    Some(Binding {
        secret: wake.as_ref().map(|(_, variable)| SecretVariables::rotating(variable)),
        event_id: EventIdRule::Delivery,
        when,
        cancel_when: Vec::new(),
        substrate: Some(["issue", "attempt"].map(|name| (name.to_owned(), path(&["body", name]))).into()),
        run_key: vec![vec![Selector::Body(path(&["issue", "id"]))]],
        max_passes,
        on_new_event: OnNewEvent::Queue,
        debounce: None,
        entry: Entry::Tracker(Box::new(Tracker {
            access,
            active_states,
            blocker_guard_states,
            gates,
            kernel_writes: writes.unwrap_or(false),
            interval: interval.unwrap_or(INTERVAL_DEFAULT),
            attempts_max: attempts_max.unwrap_or(ATTEMPTS_DEFAULT),
            backoff_max: backoff_max.unwrap_or(BACKOFF_MAX_DEFAULT),
            failure_state,
            agents_max: agents_max.unwrap_or(AGENTS_DEFAULT),
            agents_max_by_state,
            wake: wake.map(|(route, _)| Wake { route, scheme: webhook_scheme }),
        })),
    })
}

impl Gates {
    pub(crate) fn read(fields: Fields, labels_key: &str) -> Self {
        Self { assignee: fields.text("assignee"), labels: fields.get(labels_key).map(|at| texts(at.items())) }
    }
}

/// Whether it is new.
fn learn(access: &mut TrackerAccess, state: &str) -> bool {
    let is_new = !is_among(state, &access.states);
    access.states.extend(is_new.then(|| state.to_owned()));
    is_new
}

fn vet(kind: &TrackerKind, fields: Fields) -> Option<VettedTracker> {
    let states = |key, usual: &[&str]| {
        let usual = || usual.iter().map(|state| (*state).to_owned()).collect();
        fields.get(key).map_or_else(usual, |at| texts(at.items()))
    };
    let [active_states, terminal_states] =
        [("active_states", kind.active_states), ("terminal_states", kind.terminal_states)].map(|(key, usual)| {
            Some(states(key, usual)).filter(|states| !states.is_empty()).or_else(|| {
                let at = fields.get(key).unwrap_or(fields.at);
                at.fail(Code::MissingKey, format!("`{key}` names no state"), "list them as the tracker names them")
            })
        });
    let (provider, secrets) = provider(kind, fields)?;
    let (name, active_states, terminal_states) = (kind.name.to_owned(), active_states?, terminal_states?);
    let mut blocker_guard_states = states("blocker_guard_states", kind.blocker_guard_states);
    let guards_any = blocker_guard_states.iter().any(|state| is_among(state, &active_states));
    if !guards_any && fields.get("blocker_guard_states").is_none() {
        blocker_guard_states.extend(active_states.first().cloned());
    }
    Some(VettedTracker {
        access: TrackerAccess { kind: name, provider, secrets, states: Vec::new(), terminal_states },
        active_states,
        blocker_guard_states,
        states_are_labels: kind.states_are_labels,
        webhook_scheme: kind.webhook_scheme.to_owned(),
    })
}

/// The settings, and the variables that they name.
fn provider(kind: &TrackerKind, tracker: Fields) -> Option<(Map<String, Value>, Vec<String>)> {
    let fields = tracker.section("provider", &profiles::names(kind.keys), &[]);
    let mut settings = profiles::settings(fields, kind.keys)?;
    let mut variables = Vec::new();
    for (key, usual) in kind.secrets.iter().chain(kind.variables) {
        let variable = match fields.get(key) {
            None => (*usual).to_owned(),
            Some(at) if kind.secrets.iter().any(|(secret, _)| secret == key) => referenced_secret(at)?,
            Some(at) if reference(at.text()?).is_some() => referenced_secret(at)?,
            Some(_) => continue,
        };
        settings.insert((*key).to_owned(), format!("${variable}").into());
        variables.push(variable);
    }
    (kind.vet)(&settings).map_or_else(|objection| profiles::object(fields, objection), |()| Some((settings, variables)))
}

fn reference(text: &str) -> Option<&str> {
    let braced = || text.strip_prefix("${")?.strip_suffix('}');
    text.strip_prefix("env:").or_else(braced).or_else(|| text.strip_prefix('$'))
}

/// The variable in `$NAME`, `${NAME}` or `env:NAME`.
pub(crate) fn referenced_secret(at: Cursor) -> Option<String> {
    let Some(name) = reference(at.text()?) else {
        let fix = format!("put it in the environment and write `{}: $NAME`", at.name);
        return at.fail(Code::InvalidValue, "a secret does not belong in the flow file", fix);
    };
    worker::variable_name(at, name)
}

/// What can be done only once the stations and edges are known. `declared` are the entries of `type: tracker`.
pub(in crate::load) fn complete(
    declared: &[Cursor],
    ingress: &mut [Binding],
    (stations, routing): (&[Station], Option<&Routing>),
    context: &Context,
) -> Option<()> {
    for at in declared.iter().skip(1) {
        at.report(Code::ConflictingKeys, "a flow has one tracker", "move this one to a flow of its own");
    }
    let tracker = ingress.iter_mut().find_map(|binding| match &mut binding.entry {
        Entry::Tracker(tracker) => Some(tracker),
        _ => None,
    })?;
    let routes = routing.iter().flat_map(|routing| routing.nodes.values()).flat_map(|node| &node.routes);
    for state in routes.filter_map(|route| route.ticket_state.as_ref()) {
        if learn(&mut tracker.access, state) {
            context.warn(format!(
                "an edge moves tickets to `{state}`, which is not among the tracker's states: correct it, or list it \
                 in `other_states`"
            ));
        }
    }
    let at = *declared.first()?;
    let states_are_labels = context.source.borrow().tracker.as_ref().is_some_and(|it| it.states_are_labels);
    for label in tracker.gates.labels().iter().filter(|it| states_are_labels && is_among(it, &tracker.access.states)) {
        let at = at.mapping().and_then(|fields| fields.get("required_labels")).unwrap_or(at);
        let problem = format!("`{label}` is both a required label and a state, so a move would remove it");
        at.report(Code::ConflictingKeys, problem, "require a label that is no state");
    }
    withhold(at, &tracker.access.secrets, stations);
    Some(())
}

/// Refuses a flow that gives one of `secrets` to an agent, or to a command that runs where an agent writes.
pub(in crate::load) fn withhold(at: Cursor, secrets: &[String], stations: &[Station]) {
    for station in stations {
        for value in station.work.env().into_iter().flat_map(|env| env.values()) {
            let EnvValue::From(name) = value else { continue };
            if !secrets.contains(name) {
                continue;
            }
            if station.work.agent().is_some() {
                let fix = "remove it from that `env`; an agent that needs access has to have a token of its own";
                at.report(Code::ConflictingKeys, format!("`{}` passes {name} on to an agent", station.id), fix);
            } else if stations.iter().any(|station| station.work.agent().is_some()) {
                let problem = format!("`{}` is given {name}, and may run code that an agent has written", station.id);
                at.report(
                    Code::ConflictingKeys,
                    problem,
                    "remove it from that `env`, or use a token with fewer rights",
                );
            }
        }
    }
}
