use conduit_engine::report::{self, Detail, Summary, describe_spend, moment};
use conduit_store::{RunId, TicketRow};

use super::LISTED_MAX;
use crate::exit::Exit;
use crate::home::HomePath;
use crate::out::{self, Out};

#[derive(clap::Args)]
pub struct Args {
    /// The run to show, with its cards, or its ticket's identifier
    run: Option<RunId>,
    /// Print one JSON object a line, and list every run
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args, home: &HomePath) -> anyhow::Result<Exit> {
    let mut out = Out::new();
    match &args.run {
        Some(id) => {
            let (home, mut store, run) = home.open_run(id)?;
            let detail = store.read(|tx| {
                let run = tx.run_get(run.seq)?;
                report::detail(tx, &run, report::summary(tx, &home, run.clone())?)
            })?;
            let ticket = store.read(|tx| tx.ticket_of_run(&run.id))?;
            if args.json { out.json(&detail) } else { show(&mut out, detail, ticket) }?;
        }
        None => list(&mut out, home, args.json)?,
    }
    out.finish().map(|()| Exit::Success)
}

fn state(run: &Summary) -> String {
    run.outcome.map_or(if run.pid.is_some() { "running" } else { "queued" }.to_owned(), |outcome| outcome.to_string())
}

fn list(out: &mut Out, home: &HomePath, json: bool) -> anyhow::Result<()> {
    let mut rows = Vec::new();
    if let Some((home, mut store)) = home.open()? {
        store.read(|tx| {
            tx.runs_each(if json { u32::MAX } else { LISTED_MAX }, |run| {
                let run = report::summary(tx, &home, run)?;
                if json {
                    return out.json(&run);
                }
                let (id, flow, passes) = (run.run_id.to_string(), run.flow.to_string(), run.passes.to_string());
                rows.push([
                    id,
                    flow,
                    state(&run),
                    passes,
                    moment(run.created_at),
                    out::first_line(run.reason.as_deref()),
                ]);
                Ok(())
            })
        })?;
    }
    match rows.len() {
        _ if json => return Ok(()),
        0 => return out.line(format_args!("no runs in {}", home.path()?.display())),
        count if count == LISTED_MAX as usize => out::note(format_args!("the latest {count}; --json lists all")),
        _ => {}
    }
    out.table(["RUN", "FLOW", "STATE", "PASSES", "CREATED", "REASON"], rows)
}

fn show(
    out: &mut Out,
    Detail { summary: run, cards, asks, messages }: Detail,
    ticket: Option<TicketRow>,
) -> anyhow::Result<()> {
    let facts = [
        ("run", Some(run.run_id.to_string())),
        ("flow", Some(run.flow.to_string())),
        ("subject", run.run_key.as_ref().map(|key| key.join(" "))),
        ("ticket", ticket.map(|it| format!("{} in {}: {}", it.identifier, it.state, it.standing.0))),
        ("state", Some(state(&run))),
        ("reason", run.reason.as_ref().map(|reason| reason.replace('\n', "\n           "))),
        ("passes", Some(run.passes.to_string())),
        (
            "values",
            cards
                .iter()
                .rev()
                .find(|card| card.id.is_entry())
                .and_then(|card| Some(serde_json::json!(card.state.as_ref()?).to_string())),
        ),
        ("spent", (run.spend.calls > 0).then(|| describe_spend(&run.spend))),
        ("workspace", run.workspace.as_ref().map(|path| path.display().to_string())),
    ];
    for (name, value) in facts.into_iter().filter_map(|(name, value)| Some((name, value?))) {
        out.line(format_args!("{name:10} {value}"))?;
    }
    if !cards.is_empty() {
        let row = |card: report::CardView| {
            [
                card.pass.to_string(),
                card.id.to_string(),
                card.lane,
                card.status,
                out::first_line(card.reason.as_deref()),
            ]
        };
        out.line("")?;
        out.table(["PASS", "CARD", "LANE", "STATUS", "REASON"], cards.into_iter().map(row).collect())?;
    }
    for ask in asks {
        out.line(crate::driving::describe_ask(&ask.correlation_id, &ask.question, &ask.options))?;
    }
    if !messages.is_empty() {
        let row = |it: report::MessageView| [it.purpose, it.target, it.state.to_string(), it.error.unwrap_or_default()];
        out.line("")?;
        out.table(["UNDELIVERED", "TO", "STATE", "ERROR"], messages.into_iter().map(row).collect())?;
    }
    Ok(())
}
