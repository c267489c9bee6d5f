//! A flow as people read it.

use std::fmt::{self, Display, Formatter};

use crate::agent::{Agent, Runner, ToolLoop};
use crate::binding::{Binding, Entry, OnNewEvent};
use crate::cadence::Missed;
use crate::conversation::Trigger;
use crate::harness::Profile;
pub use crate::mermaid::Mermaid;
use crate::model::{Artifact, Edge, FanIn, Flow, Station, VisitResult, WorkspaceMode};
use crate::names::StationId;
use crate::routing::{Route, Routing, START};
use crate::work::{Command, Cwd, Form, Labour, ModelCall, Work};

pub struct Outline<'a>(pub &'a Flow);

fn joined<T: Display>(items: impl IntoIterator<Item = T>, separator: &str) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(separator)
}

fn row(f: &mut Formatter, label: &str, value: impl Display) -> fmt::Result {
    let value = value.to_string();
    if value.is_empty() { Ok(()) } else { writeln!(f, "  {label:<12} {value}") }
}

pub(crate) fn route_label(route: &Route) -> String {
    let parts = [
        route.on_error.then(|| "on error".to_owned()),
        route.when.as_ref().map(|when| format!("if {}", when.text)),
        route.traversals_max.map(|max| format!("({max} times at most)")),
        route.ticket_state.as_ref().map(|state| format!("moving the ticket to {state}")),
    ];
    joined(parts.into_iter().flatten(), " ")
}

fn outline_routing(f: &mut Formatter, routing: &Routing, flow: &Flow) -> fmt::Result {
    writeln!(f, "\nedges, from {}", flow.start())?;
    for id in START.parse().iter().chain(flow.stations.iter().map(|station| &station.id)) {
        for route in routing.nodes.get(id).iter().flat_map(|node| &node.routes) {
            row(f, id.as_str(), format!("→ {} {}", route.to, route_label(route)).trim_end())?;
        }
    }
    row(f, "visits", joined(routing.visits_max.map(|max| format!("{max} at most")), ""))
}

pub(crate) fn edge_label(edge: &Edge) -> String {
    match edge.traversals_max {
        Some(max) => format!("{}, up to {max}×", edge.on),
        None => edge.on.to_string(),
    }
}

impl Display for Outline<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let flow = self.0;
        writeln!(f, "flow {} (version {})", flow.name, flow.version)?;
        let workspace = match flow.workspace {
            WorkspaceMode::Linked => "each run's own, over",
            WorkspaceMode::Git => "each run's own clone of",
            WorkspaceMode::InPlace => "in place, in",
            WorkspaceMode::Provisioned if flow.checks_out() => "a checkout from the forge, with nothing of",
            WorkspaceMode::Provisioned => "each ticket's own, with nothing of",
        };
        row(f, "workspace", format_args!("{workspace} {}", flow.project_root.display()))?;
        row(f, "kept in", joined(&flow.provision.root, ""))?;
        row(f, "hooks", joined(flow.provision.scripts.keys(), ", "))?;
        let (wall_clock, attempts) = (flow.budgets.wall_clock, flow.budgets.attempts_max);
        let plural = if attempts == 1 { "" } else { "s" };
        row(f, "budgets", format_args!("{wall_clock:?} a pass, {attempts} attempt{plural} a station"))?;
        row(f, "a run", flow.budgets.run)?;
        let dispatches = flow.budgets.wave_dispatches.map(|max| format!("{max} dispatches"));
        let wave = Some(flow.budgets.wave.to_string()).filter(|limit| !limit.is_empty());
        row(f, "a wave", joined(wave.into_iter().chain(dispatches), " or "))?;
        row(f, "a card", flow.budgets.card)?;
        row(f, "a visit", joined(flow.cost_budget.visit, ""))?;
        row(f, "a pass", joined(flow.cost_budget.pass, ""))?;
        row(f, "a listener", joined(flow.cost_budget.process, ""))?;
        row(f, "a day", joined(flow.budgets.daily, ""))?;
        row(f, "manifest", joined(flow.source.manifest.iter().map(|path| path.display()), ""))?;
        row(f, "runs at once", joined(flow.max_concurrent_runs, ""))?;
        row(f, "commands", if flow.security.unconfined { "UNCONFINED" } else { "confined" })?;
        row(f, "readable", joined(flow.security.readable.iter().map(|path| path.0.display()), ", "))?;
        row(f, "writable", joined(flow.security.writable.iter().map(|path| path.0.display()), ", "))?;
        row(f, "caches", flow.caches.join(", "))?;
        row(f, "needs", flow.prerequisites.join(", "))?;
        flow.ingress.iter().try_for_each(|binding| outline_binding(f, binding))?;
        flow.stations.iter().try_for_each(|station| outline_station(f, station))?;
        flow.routing.iter().try_for_each(|routing| outline_routing(f, routing, flow))?;
        for egress in &flow.egress {
            writeln!(
                f,
                "\n{} {}",
                egress.address.kind,
                Some(egress.address.target.as_str()).filter(|it| !it.is_empty()).unwrap_or("where it was started")
            )?;
            row(
                f,
                "asks expire",
                joined(egress.timeout.map(|it| format!("after {:?}: {:?}", it.after, it.action)), ""),
            )?;
            row(f, "uses", joined(&egress.uses, ", "))?;
        }
        Ok(())
    }
}

pub(crate) fn entry_label(binding: &Binding) -> String {
    let chat = match &binding.entry {
        Entry::Chat(chat) => chat,
        Entry::Webhook { route, .. } => return route.clone(),
        Entry::Schedule(schedule) => return format!("schedule {schedule}"),
        Entry::Tracker(tracker) => return format!("tickets in {}", tracker.access.kind),
        Entry::File(drop_box) => return format!("files in {}", drop_box.dir.0.display()),
    };
    let what = match &chat.trigger {
        Trigger::Message => "message".to_owned(),
        Trigger::Mention => "mention".to_owned(),
        Trigger::Reaction(name) => format!("reaction {}", name.as_deref().unwrap_or("of any kind")),
        Trigger::Command(name) => format!("command {}", name.as_deref().unwrap_or("of any name")),
    };
    let places =
        joined(chat.channel.as_deref().into_iter().chain(chat.direct_messages.then_some("direct messages")), " and ");
    format!("slack {what} in {}", if places.is_empty() { "any channel" } else { &places })
}

fn outline_binding(f: &mut Formatter, binding: &Binding) -> fmt::Result {
    let secret = joined(binding.secret.iter().map(|secret| &secret.current), "");
    match &binding.entry {
        Entry::Schedule(schedule) => {
            writeln!(f, "\n{}", entry_label(binding))?;
            row(f, "missed ticks", if schedule.missed == Missed::Skip { "are skipped" } else { "the latest runs" })?;
        }
        Entry::Tracker(tracker) => {
            writeln!(f, "\n{}", entry_label(binding))?;
            row(f, "active", tracker.active_states.join(", "))?;
            row(f, "labelled", tracker.gates.labels().join(" and "))?;
            row(f, "assigned to", joined(&tracker.gates.assignee, ""))?;
        }
        Entry::File(drop_box) => {
            writeln!(f, "\n{}", entry_label(binding))?;
            row(f, "whole after", format_args!("{:?} without a change", drop_box.settle))?;
            row(f, "then", if drop_box.deletes { "deleted" } else { "kept" })?;
        }
        Entry::Webhook { route, scheme, recovery } => {
            writeln!(f, "\nwebhook {route}")?;
            row(f, "signed", format_args!("{scheme}, with ${secret}"))?;
            let scans =
                recovery.iter().map(|it| format!("{}, every {:?}, with ${}", it.hook, it.interval, it.token_env));
            row(f, "recovers", joined(scans, ""))?;
        }
        Entry::Chat(chat) => {
            writeln!(f, "\n{}", entry_label(binding))?;
            let transport = if chat.by_socket { "Socket Mode" } else { "the Events API" };
            row(f, "through", format_args!("{transport}, with ${secret}"))?;
            row(f, "started by", joined(&chat.allow_users, ", "))?;
            let kinds = |kinds: &Vec<String>| if kinds.is_empty() { "any".to_owned() } else { kinds.join(" or ") };
            row(f, "needs files", joined(chat.require_files.as_ref().map(kinds), ""))?;
        }
    }
    row(f, "when", joined(&binding.when, " and "))?;
    row(f, "cancel when", joined(&binding.cancel_when, " and "))?;
    row(f, "run key", joined(binding.run_key.iter().map(|part| joined(part, " or ")), ", "))?;
    let debounce = binding.debounce.map(|it| format!("{:?} of quiet, or {:?} at most", it.quiet, it.max));
    row(f, "debounce", joined(debounce, ""))?;
    row(f, "max passes", joined(binding.max_passes, ""))?;
    row(f, "new events", if binding.on_new_event == OnNewEvent::Supersede { "supersede the pass" } else { "" })
}

fn outline_command(f: &mut Formatter, label: &str, command: &Command) -> fmt::Result {
    let argv: Vec<_> = std::iter::once(&command.program).chain(&command.args).collect();
    row(f, label, format_args!("{argv:?}"))?;
    let cwd = command.cwd.iter().map(|cwd| match cwd {
        Cwd::Inside(path) => path.to_string(),
        Cwd::Outside(path) => path.0.display().to_string(),
        Cwd::CardDir => "the card's directory".to_owned(),
    });
    row(f, "in", joined(cwd, ""))?;
    row(f, "env", joined(command.env.keys(), ", "))?;
    let limits = [
        (!command.network, ", no network"),
        (command.under_law, ", under the Law"),
        (command.read_only, ", read-only"),
    ];
    row(
        f,
        "limits",
        format_args!("{:?}{}", command.timeout, joined(limits.iter().filter(|it| it.0).map(|it| it.1), "")),
    )
}

fn outline_call(f: &mut Formatter, label: &str, call: &ModelCall, profile: Option<&Profile>) -> fmt::Result {
    let form = match call.form {
        Form::Text => "text",
        Form::Json(_) => "JSON",
        Form::Images => "images",
    };
    let callee = match profile {
        Some(Profile { name, model: Some(model), .. }) => format!("the harness {name} with model {model}"),
        Some(Profile { name, .. }) => format!("the harness {name}"),
        None => format!("{} at provider {}", call.model, call.provider),
    };
    row(f, label, format_args!("{callee}, for {form}"))?;
    row(f, "prompt", if call.prompt.is_none() { "none: it is told its role and shown what it reads" } else { "" })
}

fn outline_agent(f: &mut Formatter, label: &str, agent: &Agent) -> fmt::Result {
    outline_call(f, label, &agent.call, agent.profile())?;
    let network = if agent.network { "with the network" } else { "no network" };
    row(f, "as agent", format_args!("{}, {network}", if agent.read_only { "read-only" } else { "writes" }))?;
    row(f, "env", joined(agent.env.keys(), ", "))?;
    match &agent.runner {
        Runner::Loop(ToolLoop { tools, programs, has_shell, turns_max, tokens_max, .. }) => {
            row(f, "tools", joined(tools, ", "))?;
            let shell = has_shell.then_some("through a shell");
            let programs = programs.iter().map(String::as_str).chain(shell).filter(|_| agent.runs_programs());
            row(f, "may run", joined(programs, ", "))?;
            row(f, "limits", format_args!("{:?}, {turns_max} turns, {tokens_max} tokens", agent.call.timeout))
        }
        Runner::Harness(profile) => {
            row(f, "starts", format_args!("{} ({})", profile.command.join(" "), profile.name))?;
            let defined = profile.definition.iter().map(|it| format!("{}, sha256 {}", it.name, it.sha256));
            row(f, "named agent", joined(defined, ""))?;
            row(f, "tools", joined(profile.tools.iter().flatten(), ", "))?;
            row(f, "its state", joined(profile.writable.iter().map(|path| path.0.display()), ", "))?;
            let silence = profile.silence_max.map(|it| format!(", {it:?} of silence"));
            row(f, "limits", format_args!("{:?}{}", agent.call.timeout, silence.unwrap_or_default()))
        }
    }
}

fn outline_labour(f: &mut Formatter, label: &str, labour: &Labour) -> fmt::Result {
    match labour {
        Labour::Command(command) => outline_command(f, label, command),
        Labour::Model(call) => outline_call(f, label, call, None),
        Labour::Agent(agent) => outline_agent(f, label, agent),
    }
}

fn outline_work(f: &mut Formatter, work: &Work) -> fmt::Result {
    match work {
        Work::Make(labour @ Labour::Command(_)) => outline_labour(f, "runs", labour),
        Work::Make(labour) => outline_labour(f, "calls", labour),
        Work::Critic(labour) => outline_labour(f, "critic", labour),
        Work::Rank(labour) => outline_labour(f, "ranked by", labour),
        Work::Ask(ask) => {
            let pick = ask.candidates.as_ref().map(|file| format!("for a pick from {}", file.path));
            let approval = if ask.guards_checkout { "for approval of a fork's commit" } else { "for approval" };
            row(f, "asks", pick.as_deref().unwrap_or(approval))?;
            row(f, "approvers", joined(&ask.approvers, ", "))
        }
        Work::Template(_) => row(f, "renders", "a template"),
        Work::Variants(count) => row(f, "starts", format_args!("{count} variants")),
        Work::Format(name) => row(f, "adapter", name),
        Work::Commit { .. } => row(f, "adapter", "git-commit"),
        Work::Copy => row(f, "copies", "its input"),
        Work::Builtin(builtin) => row(f, "builtin", builtin.name()),
        Work::Nothing => Ok(()),
    }
}

fn outline_station(f: &mut Formatter, station: &Station) -> fmt::Result {
    let traits =
        [(station.effectful, " (effectful)"), (station.guards_risk, " (risk)"), (station.awaits_market, " (market)")];
    writeln!(f, "\nstation {}{}", station.id, joined(traits.iter().filter(|it| it.0).map(|it| it.1), ""))?;
    row(f, "role", joined(&station.role, ""))?;
    outline_work(f, &station.work)?;
    let turns = Some(station.yields.turns_max).filter(|max| *max > 1);
    row(f, "turns", joined(turns.map(|max| format!("{max} at most")), ""))?;
    row(f, "approved by", joined(station.approved_by.first().map(StationId::as_written), ""))?;
    let skip = station.skip.iter().map(|skip| {
        let source = skip.output_of.as_ref().map_or("its seed", |id| id.as_str());
        format!("to {} if `{}` of {source} is {}", skip.to.as_str(), skip.field, skip.equals)
    });
    row(f, "skips", joined(skip, ""))?;
    let paths = |artifacts: &[Artifact]| joined(artifacts.iter().map(|artifact| &artifact.path), ", ");
    let join = station.fan_in.map(|fan_in| match fan_in {
        FanIn::All => "every child".to_owned(),
        FanIn::Quorum(count) => format!("at least {count} of the children"),
        FanIn::BestEffort => "whichever children finish".to_owned(),
    });
    row(f, "joins", joined(join, ""))?;
    row(f, "reads", paths(&station.inputs))?;
    row(f, "writes", paths(&station.outputs))?;
    row(f, "state", joined(&station.yields.writes, ", "))?;
    row(f, "posts", paths(station.deliver.message.as_slice()))?;
    row(f, "uploads", paths(&station.deliver.files))?;
    row(f, "children at", joined(station.fan_out.as_ref().map(|fan_out| &fan_out.child_entry), ""))?;
    let mut routes: Vec<_> =
        station.edges.iter().map(|edge| format!("{} → {}", edge_label(edge), edge.to.as_str())).collect();
    routes.extend(station.route(VisitResult::Failed, 0).is_none().then(|| "failed → held".to_owned()));
    row(f, "then", routes.join("; "))?;
    row(f, "or back to", joined(station.returns.iter().skip(1), ", "))
}
