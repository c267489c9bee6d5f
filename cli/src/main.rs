//! The `conduit` binary: the only place where the parts are wired together.

mod commands;
mod driving;
mod exit;
mod home;
mod logging;
mod out;
mod progress;
mod serving;
mod visiting;
mod wiring;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Parser, Subcommand};

use commands::*;
use exit::Exit;
use home::HomePath;
use visiting::Need;
use wiring::VENDORS;

/// Turns webhooks and Slack messages into durable, confined runs
#[derive(Parser)]
#[command(name = "conduit", version)]
struct Cli {
    /// Where state is kept [default: $CONDUIT_HOME, $STATE_DIRECTORY, for root /var/lib/conduit if it exists, or ~/.local/state/conduit]
    #[arg(long, global = true, value_name = "DIR", display_order = 100)]
    home: Option<PathBuf>,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Accept events and run their flows
    Listen(listen::Args),
    /// Listen with throwaway secrets, and print what would go to Slack
    Dev(dev::Args),
    /// Sign an event and post it to a running listener
    Send(send::Args),
    /// Run a flow once, by hand
    Run(run::Args),
    /// Go on with a run that was interrupted or halted
    Resume(resume::Args),
    /// Release a run's held or scrapped cards
    Retry(retry::Args),
    /// Stop a run's pass and all its processes
    Cancel(cancel::Args),
    /// Answer an ask, as a reply in Slack would
    Reply(reply::Args),
    /// Start no more runs of a flow; its events queue
    Pause(pause::Args),
    /// Let a paused flow run again
    Unpause(pause::Flows),
    /// List runs, or show one
    Status(status::Args),
    /// List the tickets that polls have found, and why each is or is not running
    Tickets(tickets::Args),
    /// List the events that were acknowledged, or replay one
    Events(events::Args),
    /// Show what happened in a run
    Journal(journal::Args),
    /// Show what a run's commands printed, and what its models were asked and said
    Logs(logs::Args),
    /// Show the tokens and the cost of each station
    Cost(cost::Args),
    /// Remove what `retention` no longer keeps, as a listener does by itself
    Prune(prune::Args),
    /// Copy the home into one archive, while it is in use
    Backup(backup::Args),
    /// Make a home from a backup
    Restore(restore::Args),
    /// Write a starter project from one of the shipped flows
    Init(init::Args),
    /// Print a JSON Schema of flow.yaml or conduit.yaml, for editors
    Schema(schema::Args),
    /// Write man pages or shell completions
    Generate(generate::Args),
    /// Check a flow, or a manifest and its flows
    Validate(validate::Args),
    /// Check this host, the secrets and the Slack app against what the flows need
    Doctor(doctor::Args),
    /// Describe a flow, as text or as a Mermaid diagram
    Explain(explain::Args),
}

fn main() -> ExitCode {
    // Before anything else, because a keeper should start quickly.
    if std::env::args_os().nth(1).is_some_and(|first| first == conduit_sandbox::KEEPER_ARGUMENT) {
        return conduit_sandbox::serve().map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS);
    }
    conduit_sandbox::forbid_core_dumps();
    let Cli { home, command } = Cli::parse();
    // With a handler, a write past `ulimit -f` fails like one to a full disk, instead of killing the process.
    let _ = signal_hook::flag::register(signal_hook::consts::SIGXFSZ, std::sync::Arc::default());

    let home = HomePath::new(home);
    let delegated = command.need().map_or(Ok(None), |need| visiting::delegate(&home, need));
    let result = delegated.and_then(|code| code.map_or_else(|| execute(command, home).map(Into::into), Ok));
    result.unwrap_or_else(|error| Exit::report(&error).into())
}

impl Command {
    /// `None` if it does not use the service's home.
    fn need(&self) -> Option<Need<'_>> {
        use Command::*;
        Some(match self {
            Run(args) if args.from_listener => return None,
            Dev(_) | Validate(_) | Explain(_) | Init(_) | Schema(_) | Generate(_) => return None,
            Restore(args) => Need::File(&args.archive),
            Listen(args) if args.validate => Need::Secrets,
            Doctor(_) => Need::Listener,
            Resume(args) => Need::SecretsOf(&args.run),
            Run(_) | Retry(_) | Reply(_) | Send(_) => Need::Secrets,
            _ => Need::Nothing,
        })
    }

    fn logging(&self) -> logging::Options {
        match self {
            Command::Listen(args) => args.options.log,
            Command::Dev(args) => args.options.log,
            Command::Run(args) => args.log,
            _ => logging::Options::PLAIN,
        }
    }
}

fn execute(command: Command, home: HomePath) -> anyhow::Result<Exit> {
    command.logging().start()?;
    match command {
        Command::Listen(args) => listen::run(args, &home),
        Command::Dev(args) => dev::run(args, &home),
        Command::Send(args) => send::run(args, &home),
        Command::Run(args) => run::run(args, &home),
        Command::Resume(args) => resume::run(args, &home),
        Command::Retry(args) => retry::run(args, &home),
        Command::Cancel(args) => cancel::run(args, &home),
        Command::Reply(args) => reply::run(args, &home),
        Command::Pause(args) => pause::run(args, &home),
        Command::Unpause(args) => pause::undo(args, &home),
        Command::Doctor(args) => doctor::run(args, &home),
        Command::Status(args) => status::run(args, &home),
        Command::Tickets(args) => tickets::run(args, &home),
        Command::Events(args) => events::run(args, &home),
        Command::Journal(args) => journal::run(args, &home),
        Command::Logs(args) => logs::run(args, &home),
        Command::Cost(args) => cost::run(args, &home),
        Command::Prune(args) => prune::run(args, &home),
        Command::Backup(args) => backup::run(args, &home),
        Command::Restore(args) => restore::run(args, &home),
        Command::Init(args) => init::run(args),
        Command::Schema(args) => schema::run(args),
        Command::Generate(args) => generate::run(args),
        Command::Validate(args) => validate::run(args),
        Command::Explain(args) => explain::run(args),
    }
}
