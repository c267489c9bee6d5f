use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use conduit_channels::Mode;
use conduit_engine::Environment;
use conduit_flow::{Entry, Flow, FlowName, Manifest, Ticket};
use conduit_store::{Home, ProcessLock, Store};

use super::send::{self, Delivery};
use crate::exit::{Exit, Usage};
use crate::home::HomePath;
use crate::out;
use crate::serving::{ListenerCard, Options, load_all, manifest_at};

const SAMPLE_FILE: &str = "sample.json";

#[derive(clap::Args)]
pub struct Args {
    /// A flow, a manifest, or a directory that holds flow.yaml or conduit.yaml
    path: PathBuf,
    /// Send each flow the sample.json that lies beside it
    #[arg(long)]
    sample: bool,
    #[command(flatten)]
    pub options: Options,
}

pub fn run(args: Args, home: &HomePath) -> anyhow::Result<Exit> {
    let manifest = manifest_at(&args.path)?;
    let flows = load_all(&manifest)?;
    let secrets = throwaway_secrets(&flows);
    let (samples, tickets) = if args.sample { samples(&manifest, &flows, &secrets)? } else { Default::default() };
    let mut settings = args.options.settings(manifest, Mode::Local)?;
    (settings.environment, settings.sample_tickets) = (secrets.clone(), tickets);

    // Never the default home: a listener there would run real queued events, and print their messages.
    let scratch;
    let home = Home::create(match &home.chosen {
        Some(path) => path,
        None => {
            scratch = tempfile::Builder::new().prefix("conduit-dev-").tempdir()?;
            scratch.path()
        }
    })?;
    conduit_listener::listen(home.clone(), settings, |address| {
        let card = ListenerCard { address, secrets };
        card.publish(&home);
        let _ = out::say(greeting(&flows, &card, &home));
        if flows.iter().any(Flow::asks) {
            let home = home.clone();
            std::thread::spawn(move || take_answers(&home));
        }
        std::thread::spawn(move || samples.iter().for_each(|sample| send_sample(sample, address)));
    })?;
    Ok(Exit::Success)
}

/// A secret that is set is used, so that a real sender can be tried.
fn throwaway_secrets(flows: &[Flow]) -> Environment {
    let names = flows
        .iter()
        .flat_map(|flow| &flow.ingress)
        .filter_map(|binding| Some(binding.secret.as_ref()?.current.clone()));
    let unset = names.filter(|name| Environment::default().secret(name).is_none());
    Environment(unset.map(|name| (name, uuid::Uuid::new_v4().simple().to_string())).collect())
}

fn takes_posts(flow: &Flow) -> bool {
    flow.ingress.iter().any(|binding| binding.tracker().is_none() && send::route_of(binding).is_some())
}

type Samples = (Vec<Delivery>, Vec<(FlowName, Ticket)>);

fn samples(manifest: &Manifest, flows: &[Flow], secrets: &Environment) -> anyhow::Result<Samples> {
    let (mut deliveries, mut tickets) = Samples::default();
    for ((name, _), flow) in manifest.flows.iter().zip(flows) {
        let Some(path) = Some(flow.dir().join(SAMPLE_FILE)).filter(|path| path.exists()) else { continue };
        match flow.tracker().map(|_| sample_ticket(&path)) {
            Some(Ok(ticket)) => tickets.push((name.clone(), ticket)),
            Some(Err(why)) if !takes_posts(flow) => {
                let fix =
                    r#"write it like {"issue": {"id": "1", "identifier": "ENG-1", "title": "…", "state": "todo"}}"#;
                return Err(Usage(format!("{} is not a ticket: {why}; {fix}", path.display())).into());
            }
            _ => deliveries.push(Delivery::new(flow, None, &path, None, secrets)?),
        }
    }
    if deliveries.is_empty() && tickets.is_empty() {
        return Err(Usage(format!("there is no sample to send; save an event as {SAMPLE_FILE} beside the flow")).into());
    }
    Ok((deliveries, tickets))
}

fn sample_ticket(path: &Path) -> anyhow::Result<Ticket> {
    let mut sample: serde_json::Value = serde_json::from_str(&conduit_flow::read_text(path)?)?;
    let issue = sample.get_mut("issue").ok_or_else(|| anyhow::anyhow!("it has no `issue`"))?;
    let ticket: Ticket = serde_json::from_value(issue.take())?;
    anyhow::ensure!(!ticket.id.is_empty(), "its `issue` has no `id`");
    Ok(ticket)
}

/// Each line answers the oldest open ask.
fn take_answers(home: &Home) -> anyhow::Result<()> {
    // Reading the terminal from the background would stop the whole process.
    if rustix::termios::tcgetpgrp(std::io::stdin()).is_ok_and(|group| group != rustix::process::getpgrp()) {
        return Ok(());
    }
    let mut store = Store::open(home)?;
    for line in std::io::stdin().lines().map_while(Result::ok).filter(|line| !line.trim().is_empty()) {
        let oldest = store.read(|tx| tx.asks_open_anywhere())?.into_iter().next();
        match oldest.map(|ask| super::reply::record(home, &mut store, &ask.correlation_id, &line)) {
            // This process is the listener, and must not probe its own lock.
            Some(Ok(_)) => rustix::process::kill_process(rustix::process::getpid(), ProcessLock::WAKE)?,
            Some(Err(error)) => out::say(error)?,
            None => out::say("No question is open.")?,
        }
    }
    Ok(())
}

fn send_sample(sample: &Delivery, address: SocketAddr) {
    let _ = out::say(match sample.post(&send::url_of(address)) {
        Ok((status, reply)) => format!("sent the sample: {status} {reply}"),
        Err(error) => format!("the sample was not sent: {error}"),
    });
}

fn greeting(flows: &[Flow], card: &ListenerCard, home: &Home) -> String {
    let mut lines = vec![format!("listening on http://{}", card.address)];
    for (flow, binding) in flows.iter().flat_map(|flow| flow.ingress.iter().map(move |binding| (flow, binding))) {
        let entry = match (&binding.entry, send::route_of(binding).zip(binding.secret.as_ref())) {
            (Entry::Schedule(schedule), _) => format!("on the schedule {schedule}"),
            (Entry::Tracker(_), _) => {
                format!("its tracker is left alone; --sample dispatches the ticket in {SAMPLE_FILE}")
            }
            (Entry::File(drop_box), _) => format!("takes the files dropped in {}", drop_box.dir.0.display()),
            (_, Some((route, secret))) => {
                let made_up = card.secrets.0.get(&secret.current).map(|value| format!("={value}")).unwrap_or_default();
                format!("POST {route}, signed here with {}{made_up}", secret.current)
            }
            (_, None) => continue,
        };
        lines.push(format!("  {}: {entry}", flow.name));
    }
    lines.push("To send events and look at runs from another terminal:".to_owned());
    lines.push(format!("  export CONDUIT_HOME={}", home.path().display()));
    let posted = flows.iter().find(|flow| takes_posts(flow));
    lines.extend(posted.map(|flow| format!("  conduit send {} EVENT.json; conduit status", flow.name)));
    let typing = if flows.iter().any(Flow::asks) { " Type your answer to a question here." } else { "" };
    lines.push(format!("Messages appear below.{typing} Ctrl-C stops."));
    lines.join("\n")
}
