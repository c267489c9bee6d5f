//! Everything that outlives a process: the home directory, its locks, the state database and the journal.
//!
//! All SQL is here, behind whole operations on [`Tx`].

mod asks;
mod backup;
mod cards;
mod chat;
mod columns;
mod database;
mod dealings;
mod events;
mod export;
mod flows;
mod home;
mod ids;
mod ignored;
mod journal;
mod lock;
mod message;
mod outbox;
mod passes;
mod private;
mod retention;
mod runs;
mod service;
mod spend;
mod tickets;
mod walk;

pub use asks::{Ask, Candidate, Choice, Question, Resolution};
pub use backup::*;
pub use cards::{Assignment, Card, Checkpoint, Claim, IntentState, Record, Standing, State};
pub use columns::Packed;
pub use database::{Store, StoreError, Tx};
pub use dealings::{Dealings, Head, Pushes};
pub use events::*;
pub use export::{ConcludedPass, Watermark};
pub use flows::{DailyCaps, ServedFlow, SourceHash};
pub use home::{Home, RunDir};
pub use ids::{CardId, EventId, RunId};
pub use ignored::*;
pub use journal::{Entry, Journal};
pub use lock::ProcessLock;
pub use message::{Attachment, Body, Button, Origin, OutgoingFile, Placement};
pub use outbox::{Message, NewMessage, Posted, Progress, SendState};
pub use passes::{CoveredEvent, PassKey, PassRow};
pub use private::Private;
pub use retention::*;
pub use runs::{Allowance, Fence, NewRun, Outcome, Request, Run, RunSeq};
pub use service::{Backlog, Troubles};
pub use spend::{Call, CallResult, DAY_MS, Spend, StationSpend, Usage};
pub use tickets::{Presence, TicketRow, Track};
pub use walk::{EdgeTaken, NodeHistory, NodeStatus, Walk};

/// Unix time in milliseconds, the only kind of time that is stored.
pub type Millis = i64;

pub fn now() -> Millis {
    millis(std::time::UNIX_EPOCH.elapsed().unwrap_or_default())
}

pub fn millis(duration: std::time::Duration) -> Millis {
    // Half the range, so that adding it to the present cannot overflow.
    Millis::try_from(duration.as_millis()).unwrap_or(Millis::MAX).min(Millis::MAX / 2)
}

/// Zero once `moment` has passed.
pub fn time_until(moment: Millis) -> std::time::Duration {
    std::time::Duration::from_millis(u64::try_from(moment - now()).unwrap_or(0))
}
