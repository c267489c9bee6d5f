//! The paths that a predicate or a prompt may name.

use serde_json::{Value, json};

use super::Context;
use crate::cursor::suggestion;
use crate::predicate::Holds;
use crate::state::StateKind;
use crate::ticket::{Relative, Ticket};

const ROOTS: [&str; 7] = ["state", "tracker", "issue", "node", "upstream", "config", "graph"];

pub(super) struct Roots<'r> {
    pub context: &'r Context<'r>,
    pub nodes: Vec<&'r str>,
    pub config: &'r Value,
    pub has_tracker: bool,
}

impl Roots<'_> {
    pub fn check(&self, steps: &[String], leaves_start: bool) -> Result<Holds, String> {
        let steps: Vec<&str> = steps.iter().map(String::as_str).collect();
        let history = json!({"name": "", "visits": 0, "status": "", "error": ""});
        let status = || Holds::OneOf(["success", "failed"].map(String::from).into());
        let relative = Relative::default;
        let (example, rest, holds) = match steps[..] {
            [root @ ("node" | "upstream"), ..] if leaves_start => {
                return Err(format!("no node has run at the start, so there is no `{root}`"));
            }
            [root @ ("tracker" | "issue"), ..] if !self.has_tracker => {
                return Err(format!("`{root}` needs an ingress of `type: tracker`"));
            }
            ["state", name, ref rest @ ..] => return self.state(name, rest),
            ["upstream", name, ..] if !self.nodes.contains(&name) => return Err(unknown("node", name, &self.nodes)),
            ["node", "status"] | ["upstream", _, "status"] => return Ok(status()),
            ["node", ref rest @ ..] | ["upstream", _, ref rest @ ..] => (history, rest, Holds::Anything),
            ["tracker", ref rest @ ..] => {
                (json!({"state": "", "labels": [""], "is_active": true, "is_terminal": true}), rest, Holds::Names)
            }
            ["issue", ref rest @ ..] => {
                let (labels, assignees) = (vec![String::new()], vec![String::new()]);
                let (blocked_by, parent, subtasks) = (vec![relative()], Some(relative()), vec![relative()]);
                let is_name = rest.iter().any(|step| ["state", "labels", "assignees"].contains(step));
                let ticket = Ticket { labels, assignees, blocked_by, parent, subtasks, ..Ticket::default() };
                (json!(ticket), rest, if is_name { Holds::Names } else { Holds::Anything })
            }
            ["graph", ref rest @ ..] => {
                (json!({"node_visits": 0, "max_node_visits": 0, "attempt": 0}), rest, Holds::Anything)
            }
            ["config", ref rest @ ..] => return follow(self.config, rest).map(|()| Holds::Anything),
            [root @ ("state" | "upstream")] => return Err(format!("`{root}` needs a name after it")),
            _ => return Err(format!("{}; text goes in quotes", unknown("root", steps[0], &ROOTS))),
        };
        follow(&example, rest).map(|()| holds)
    }

    fn state(&self, name: &str, rest: &[&str]) -> Result<Holds, String> {
        let keys = &self.context.state.0;
        let known = || keys.keys().map(String::as_str).collect::<Vec<_>>();
        match (&keys.get(name).ok_or_else(|| unknown("state key", name, &known()))?.kind, rest) {
            (StateKind::Enum(values), []) => Ok(Holds::OneOf(values.clone())),
            (_, []) | (StateKind::Object, _) | (StateKind::String | StateKind::List, ["length"]) => Ok(Holds::Anything),
            (StateKind::List, [index, ..]) if index.parse::<usize>().is_ok() => Ok(Holds::Anything),
            (kind, [step, ..]) => Err(format!("`state.{name}` is {}, and has no `{step}`", kind.describe())),
        }
    }
}

/// For a path that a prompt prints. A ticket can also be given by hand, so it needs no tracker.
pub(super) fn check_printed(steps: &[String], context: &Context) -> Result<(), String> {
    // A subflow's state is not its own to declare.
    if context.depth > 0 && steps[0] == "state" {
        return Ok(());
    }
    let as_predicate = |(index, step): (usize, &String)| match step.as_str() {
        "first" | "last" if index > 1 => "0".to_owned(),
        "size" if index > 1 => "length".to_owned(),
        _ => step.clone(),
    };
    let steps = Vec::from_iter(steps.iter().enumerate().map(as_predicate));
    Roots { context, nodes: Vec::new(), config: &Value::Null, has_tracker: true }.check(&steps, false).map(drop)
}

fn unknown(what: &str, name: &str, known: &[&str]) -> String {
    format!(
        "there is no {what} `{name}`; {}",
        if known.is_empty() { "declare it".into() } else { suggestion(name, known) }
    )
}

fn follow(example: &Value, steps: &[&str]) -> Result<(), String> {
    match (example, steps) {
        (_, []) | (Value::Array(_) | Value::String(_) | Value::Null, ["length"]) => Ok(()),
        (Value::Array(items), [index, rest @ ..]) if index.parse::<usize>().is_ok() => {
            items.first().map_or(Ok(()), |item| follow(item, rest))
        }
        (Value::Object(members), [name, rest @ ..]) => match members.get(*name) {
            Some(member) => follow(member, rest),
            None => Err(unknown("field", name, &members.keys().map(String::as_str).collect::<Vec<_>>())),
        },
        (_, [name, ..]) => Err(format!("there is nothing named `{name}` there")),
    }
}
