use conduit_engine::{Start, asks};
use conduit_store::{Home, ProcessLock, Run, Store, now};

use crate::driving::{self, Options};
use crate::exit::Exit;
use crate::home::HomePath;
use crate::out;

#[derive(clap::Args)]
pub struct Args {
    /// The ask, as `conduit status RUN` lists it
    #[arg(long, value_name = "ID")]
    correlation_id: String,
    /// A number, a label, `= free text`, `approve` or `reject: a note`
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    selection: String,
    #[command(flatten)]
    options: Options,
}

pub fn run(args: Args, home: &HomePath) -> anyhow::Result<Exit> {
    let (home, mut store) =
        home.open()?.ok_or_else(|| conduit_engine::EngineError::UnknownAsk(args.correlation_id.clone()))?;
    let run = record(&home, &mut store, &args.correlation_id, &args.selection)?;
    let is_driven = run.lease_until.is_some() && ProcessLock::holder(&home.run(&run.id).driver_lock()).is_some();
    if (ProcessLock::wake(&home.listener_lock()) && run.managed) || is_driven {
        out::note(format_args!("run {} goes on in the background; `conduit status {0}` shows how far it is", run.id));
        return Ok(Exit::Success);
    }
    // The answer has been taken, however the run ends.
    driving::by_hand(&home, &run.id, &Start::Resume(None), &args.options).map(|_| Exit::Success)
}

pub fn record(home: &Home, store: &mut Store, correlation_id: &str, selection: &str) -> anyhow::Result<Run> {
    let run = store.write(|tx| asks::answer(tx, correlation_id, selection, now()))?;
    store.sync()?;
    ProcessLock::wake(&home.run(&run.id).driver_lock());
    Ok(run)
}
