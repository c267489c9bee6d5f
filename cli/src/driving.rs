//! Connects a kernel to its channels, for every command that drives a run.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use conduit_channels::{Channels, Courier, Mode, fetcher, tracker_opener};
use conduit_engine::control::{find_run, pinned_flow};
use conduit_engine::{Driven, Environment, Kernel, Start, report};
use conduit_flow::{Flow, Limit, Manifest, Rejected, Usd};
use conduit_listener::{Order, READY_LINE, RELEASED_LINE, SERVICE_SECRETS};
use conduit_store::{Allowance, Home, Outcome, ProcessLock, Run, RunId, Store};

use crate::exit::Exit;
use crate::out::{self, Out};
use crate::{VENDORS, progress, wiring};

/// How long a run by hand stays to see its messages delivered.
const SEND_PATIENCE: Duration = Duration::from_secs(30);
/// A kernel that a large run has left bigger than this makes way for a new one.
const RESIDENT_KIB_MAX: usize = 32 << 10;

#[derive(clap::Args, Default)]
pub struct Options {
    /// How many stations may work at once [default: the flow's `defaults.concurrency`]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=1024))]
    pub concurrency: Option<u32>,
    /// Print the run's state as JSON
    #[arg(long)]
    pub json: bool,
    #[arg(skip)]
    allowance: Allowance,
}

/// Each stays with the run, in place of the flow's, until a rebind.
#[derive(clap::Args)]
pub struct Budget {
    /// The tokens that the run may spend in all
    #[arg(long, value_name = "N")]
    budget_tokens: Option<u64>,
    /// The dollars that the run may spend in all
    #[arg(long, value_name = "N")]
    budget_usd: Option<Usd>,
    /// How long a pass may work
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    budget_wall_clock_seconds: Option<u32>,
}

impl Options {
    pub fn granting(self, budget: Budget) -> Self {
        let spend = Limit { tokens: budget.budget_tokens, usd: budget.budget_usd };
        let wall_clock = budget.budget_wall_clock_seconds.map(|seconds| Duration::from_secs(seconds.into()));
        Self { allowance: Allowance { spend, wall_clock }, ..self }
    }
}

/// Starts its thread, and so a TLS client, only for a run that has something to say.
struct Mail<F> {
    start: F,
    courier: Option<Courier>,
}

impl<F: FnMut() -> Option<Courier>> Mail<F> {
    fn wake(&mut self) {
        match &self.courier {
            Some(courier) => courier.wake(),
            None => self.courier = (self.start)(),
        }
    }

    fn finish(self, patience: Duration) {
        self.courier.into_iter().for_each(|courier| courier.finish(patience));
    }
}

/// Drives the runs that the listener names, one after another, until it has no more.
pub fn for_listener(home: Home) -> anyhow::Result<Exit> {
    let report = |line: &str| _ = io::stderr().write_all(format!("{line}\n").as_bytes());
    let mut kernel = Kernel::new(home.clone(), wiring::services())?;
    kernel.warm_up();
    for order in io::stdin().lines() {
        let Order { run_id, secrets, mode, may_send } = serde_json::from_str(&order?)?;
        (kernel.environment, kernel.services.fetcher) = (secrets.clone(), fetcher(mode));
        kernel.services.forges.rehearses = mode == Mode::Local;
        kernel.services.trackers = tracker_opener(mode);
        let start = || {
            may_send.then(|| Courier::start(home.clone(), Channels::new(mode, &secrets), Some(run_id.clone()), || ()))
        };
        let (mut mail, mut announced) = (Mail { start, courier: None }, false);
        let driven = kernel.drive(&run_id, &Start::Due, &mut || {
            announced = true;
            mail.wake();
        })?;
        if let Driven::To(Run { id, passes, outcome: Some(outcome), flow, .. }) = driven {
            tracing::info!(%flow, run = %id, pass = passes, "pass {passes} of run {id}: {outcome}");
        }
        let has_grown = resident_kib().is_none_or(|size| size > RESIDENT_KIB_MAX);
        if announced || has_grown {
            report(RELEASED_LINE);
            mail.finish(Duration::ZERO);
        }
        if has_grown {
            break;
        }
        report(READY_LINE);
        kernel.warm_up();
    }
    Ok(Exit::Success)
}

fn resident_kib() -> Option<usize> {
    let pages: usize = std::fs::read_to_string("/proc/self/statm").ok()?.split(' ').nth(1)?.parse().ok()?;
    Some(pages * rustix::param::page_size() / 1024)
}

/// Drives the run in this process, and prints how it ended.
pub fn by_hand(home: &Home, id: &RunId, start: &Start, options: &Options) -> anyhow::Result<Exit> {
    let (run, exit) = match drive(home, id, start, options)? {
        Driven::AlreadyApplied(run) => {
            out::note("earlier passes have covered all these events, so there is nothing to do");
            (run, Some(Exit::Success))
        }
        Driven::To(run) | Driven::NothingToDo(run) => (run, None),
    };
    let exit = exit.unwrap_or(Exit::of_outcome(run.outcome));
    if exit != Exit::Success && has_been_edited(home, &run) {
        out::note("the pass kept the flow that it began with; add --rebind to `retry` or `resume` to adopt your edits");
    }
    let (mut out, mut store) = (Out::new(), Store::open(home)?);
    let summary = store.read(|tx| report::summary(tx, home, run.clone()))?;
    if options.json {
        out.json(&summary)?;
    } else {
        let asks = store.read(|tx| tx.asks_open(run.seq))?;
        out.line(if asks.is_empty() { describe(&run) } else { format!("run {} is waiting for an answer", run.id) })?;
        if summary.spend.calls > 0 {
            out.line(format_args!("spent: {}", report::describe_spend(&summary.spend)))?;
        }
        for ask in asks {
            out.line(describe_ask(&ask.correlation_id, &ask.question.text, &conduit_engine::asks::options(&ask)))?;
        }
    }
    out.finish().map(|()| exit)
}

fn has_been_edited(home: &Home, run: &Run) -> bool {
    let pinned = Store::open(home).ok().and_then(|mut store| store.read(|tx| pinned_flow(tx, run)).ok());
    pinned.is_some_and(|it| {
        load_flow(&it.source.path, it.source.manifest.as_deref()).is_ok_and(|now| now.source != it.source)
    })
}

pub fn drive(home: &Home, id: &RunId, start: &Start, options: &Options) -> anyhow::Result<Driven> {
    let mut kernel = Kernel::new(home.clone(), wiring::services())?;
    kernel.environment = Environment::default().holding(SERVICE_SECRETS);
    (kernel.concurrency, kernel.allowance) = (options.concurrency, options.allowance);
    if let Some(mut display) = progress::Display::start() {
        kernel.watcher = Some(Box::new(move |progress| display.show(progress)));
    }
    let managed = kernel.store().read(|tx| tx.run_find(id))?.is_some_and(|run| run.managed);
    let start_courier = || {
        let channels = |mode| Channels::new(mode, &Environment::default());
        let lack = Store::open(home).ok()?.read(|tx| -> Result<_, conduit_engine::EngineError> {
            let run = find_run(tx, id)?;
            let alert_channel = tx.flow_served(&run.flow)?.filter(|_| managed).and_then(|it| it.alert_channel);
            Ok(channels(Mode::Live).lack(&pinned_flow(tx, &run)?, alert_channel.as_ref()))
        });
        let mode = match lack.ok().flatten() {
            // The listener has the secrets, and will send them.
            Some(_) if managed => return None,
            Some(lack) if lack.is_unset() => {
                out::note(format_args!("{lack}, so messages are printed instead of posted"));
                Mode::Aside
            }
            _ => Mode::Live,
        };
        Some(Courier::start(home.clone(), channels(mode), Some(id.clone()), || ()))
    };
    let mut mail = Mail { start: start_courier, courier: None };
    let driven = kernel.drive(id, start, &mut || mail.wake())?;
    if kernel.store().read(|tx| tx.message_next(Some(id), conduit_store::now()))?.is_some() {
        mail.wake();
    }
    let wake_listener = || managed && ProcessLock::wake(&home.listener_lock());
    wake_listener();
    mail.finish(SEND_PATIENCE);
    // A result that could not be delivered has opened the pass again, to be held.
    let is_reopened = |run: &Run| run.pass_open && run.outcome == Some(Outcome::Complete);
    if kernel.store().read(|tx| tx.run_find(id))?.as_ref().is_some_and(is_reopened) && !wake_listener() {
        return drive(home, id, &Start::Resume(None), options);
    }
    Ok(driven)
}

pub fn describe(run: &Run) -> String {
    let Run { id, passes, .. } = run;
    let outcome = run.outcome.map_or("running".to_owned(), |outcome| outcome.to_string());
    let pass = if *passes > 1 { format!(", pass {passes}") } else { String::new() };
    let reason = run.reason.as_deref().map(|reason| format!("\n    {}", out::indented(reason))).unwrap_or_default();
    let advice = match run.outcome {
        Some(Outcome::Scrapped | Outcome::Escalated) => {
            format!("\nsee `conduit logs {id}`, then try again with `conduit retry --run {id}`")
        }
        Some(Outcome::Held) => {
            format!("\ngo on with `conduit retry --run {id}`, or end it with `conduit cancel --run {id}`")
        }
        Some(Outcome::Halted) if !run.pass_open => {
            "\nsee `conduit events`, then use `conduit events replay`".to_owned()
        }
        Some(Outcome::Halted) => format!("\ngo on with {}", report::resume_command(run)),
        Some(Outcome::Parked) if !run.managed => format!("\ngo on then with {}", report::resume_command(run)),
        _ => String::new(),
    };
    let workspace = run.workspace.as_ref().map(|path| format!("\nworkspace: {}", path.display())).unwrap_or_default();
    format!("run {id}{pass}: {outcome}{reason}{workspace}{advice}")
}

pub fn describe_ask(correlation_id: &str, question: &str, options: &[String]) -> String {
    let options: String = options.iter().zip(1..).map(|(option, number)| format!("\n  {number}. {option}")).collect();
    let command = conduit_engine::asks::reply_command(correlation_id);
    format!("\n{}{options}\nanswer with: {command} 1", question.trim())
}

/// Under `manifest`, or else the nearest one.
pub fn load_flow(path: &Path, manifest: Option<&Path>) -> Result<Flow, Rejected> {
    let manifest = manifest.map(|manifest| Manifest::load(manifest, VENDORS)).transpose()?;
    conduit_flow::load_under(path, VENDORS, manifest.as_ref())
}

/// The flow as it is on the disk now: at `path`, or else where the run first read it.
pub fn reread_flow(store: &mut Store, id: &RunId, path: Option<PathBuf>) -> anyhow::Result<Arc<Flow>> {
    let pinned = store.read(|tx| pinned_flow(tx, &find_run(tx, id)?))?;
    let flow =
        load_flow(&path.unwrap_or(pinned.source.path), pinned.source.manifest.as_deref().filter(|it| it.exists()))?;
    if flow.name != pinned.name {
        return Err(
            crate::exit::Usage(format!("run {id} belongs to flow {}, not to {}", pinned.name, flow.name)).into()
        );
    }
    Ok(Arc::new(flow))
}
