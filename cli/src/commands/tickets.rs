use conduit_flow::FlowName;
use conduit_listener::poll_failure_fact;
use conduit_store::{ProcessLock, StoreError, TicketRow};
use serde_json::json;

use crate::exit::{Exit, Usage};
use crate::home::HomePath;
use crate::out::{self, Out};

#[derive(clap::Args)]
pub struct Args {
    /// Only the ticket with this identifier, such as ENG-42
    ticket: Option<String>,
    /// Only those of this flow
    #[arg(long)]
    flow: Option<FlowName>,
    /// Also those that are finished
    #[arg(long)]
    all: bool,
    /// Print one JSON object a line
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args, home: &HomePath) -> anyhow::Result<Exit> {
    let mut rows = Vec::new();
    if let Some((home, mut store)) = home.open()? {
        rows = store.read(|tx| -> Result<_, StoreError> {
            for flow in tx.flows_ever_served()? {
                tx.fact::<Option<String>>(&poll_failure_fact(&flow))?.flatten().inspect(|why| out::note(why));
            }
            args.ticket.as_ref().map_or_else(|| tx.tickets_all(args.all), |name| tx.tickets_named(name.trim()))
        })?;
        if !rows.is_empty() && ProcessLock::holder(&home.listener_lock()).is_none() {
            out::note("no listener is running, so this is what the last poll found");
        }
    }
    rows.retain(|row| args.flow.as_ref().is_none_or(|flow| *flow == row.flow));
    let needs = "in an active state and with the required labels";
    if let Some(name) = args.ticket.as_ref().filter(|_| rows.is_empty()) {
        return Err(Usage(format!("no poll has found {name:?} {needs}")).into());
    }
    let mut out = Out::new();
    match rows.len() {
        _ if args.json => rows.iter().try_for_each(|row| out.json(&as_json(row))),
        0 => out.line(format_args!("no poll has found a ticket {needs}")),
        _ => out.table(["TICKET", "FLOW", "STATE", "STANDING", "RUN", "WHY"], rows.into_iter().map(cells).collect()),
    }?;
    out.finish().map(|()| Exit::Success)
}

fn cells(TicketRow { identifier, flow, state, standing: (standing, why), run, .. }: TicketRow) -> [String; 6] {
    [identifier, flow.to_string(), state, standing, run.map_or("-".to_owned(), |id| id.to_string()), why]
}

fn as_json(
    TicketRow { flow, id, identifier, title, state, run, standing, track, .. }: &TicketRow,
) -> serde_json::Value {
    json!({
        "identifier": identifier,
        "id": id,
        "flow": flow,
        "title": title,
        "state": state,
        "standing": standing.0,
        "why": standing.1,
        "run_id": run,
        "failures": track.failures,
    })
}
