//! Exit codes, and the one place where an error becomes one.

use std::io::{self, ErrorKind};
use std::process::ExitCode;

use conduit_engine::EngineError;
use conduit_flow::Rejected;
use conduit_listener::{BUSY_EXIT_CODE, ListenError};
use conduit_store::Outcome;

use crate::out;

#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u8)]
pub enum Exit {
    Success = 0,
    Failure = 1,
    Usage = 2,
    Refused = 3,
    Waiting = 4,
    Busy = BUSY_EXIT_CODE,
}

/// The command line asks for something that cannot be done.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Usage(pub String);

impl From<Exit> for ExitCode {
    fn from(exit: Exit) -> Self {
        Self::from(exit as u8)
    }
}

impl Exit {
    pub fn of_outcome(outcome: Option<Outcome>) -> Self {
        match outcome {
            Some(Outcome::Complete) | None => Exit::Success,
            Some(Outcome::Held | Outcome::Parked) => Exit::Waiting,
            Some(Outcome::Scrapped | Outcome::Escalated | Outcome::Cancelled | Outcome::Halted) => Exit::Failure,
        }
    }

    pub fn report(error: &anyhow::Error) -> Self {
        // Whoever reads our output has seen enough, as `head` does.
        if error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == ErrorKind::BrokenPipe) {
            return Exit::Success;
        }
        let listening = error.downcast_ref::<ListenError>();
        if error.is::<Rejected>() || matches!(listening, Some(ListenError::Flow(_))) {
            out::note(error);
            return Exit::Usage;
        }
        out::note(format_args!("error: {error}"));
        match (listening, error.downcast_ref::<EngineError>()) {
            (Some(ListenError::Engine(error)), _) | (_, Some(error)) => Self::of_engine(error),
            (Some(ListenError::HomeBusy(_)), _) => Exit::Busy,
            (Some(ListenError::Bind(..) | ListenError::Slack(_) | ListenError::Store(_) | ListenError::Io(_)), _) => {
                Exit::Failure
            }
            (Some(_), _) => Exit::Usage,
            _ if error.is::<Usage>() => Exit::Usage,
            _ => Exit::Failure,
        }
    }

    fn of_engine(error: &EngineError) -> Self {
        match error {
            EngineError::Refused(_) => Exit::Refused,
            EngineError::RunBusy(_) | EngineError::RootBusy(_) => Exit::Busy,
            EngineError::Unconfinable(_)
            | EngineError::Unenforceable(_)
            | EngineError::RootIsUserHome(_)
            | EngineError::CannotHide(_)
            | EngineError::NotGrantable { .. }
            | EngineError::ProviderUnset { .. }
            | EngineError::Unpriced(_)
            | EngineError::MissingInput(..)
            | EngineError::NoInput(..)
            | EngineError::LinkedWorkspace
            | EngineError::NoRepository(_)
            | EngineError::UnknownRun(_)
            | EngineError::UnknownAsk(_)
            | EngineError::UnclearAnswer(_) => Exit::Usage,
            _ => Exit::Failure,
        }
    }
}
