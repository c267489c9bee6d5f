//! What the core hands to a worker, and what comes back.

use std::path::PathBuf;

use conduit_flow::StationId;
use conduit_store::{Assignment, CardId, Checkpoint};

/// One attempt at one visit of a card to a station.
#[derive(Debug)]
pub(crate) struct Visit {
    pub slot: u32,
    pub card: CardId,
    pub station: StationId,
    pub attempt: u32,
    pub rework_count: u32,
    pub assignment: Assignment,
    /// The findings that gates have left on the card.
    pub feedback: Vec<String>,
    /// The same for every attempt.
    pub idempotency_key: String,
    /// From an earlier visit; good if nothing that it depends on has changed.
    pub reusable: Option<Checkpoint>,
    /// A person has said that its effect has happened.
    pub vouched: bool,
    /// Outputs of children that did not make them, which a join must not take for results.
    pub leftovers: Vec<PathBuf>,
}

#[derive(Debug)]
pub(crate) enum Setback {
    /// It did not start, or it said that it failed.
    Failed(String),
    /// It was cut short, so any effect may or may not have happened.
    Unknown(String),
    /// Trying again would not help.
    Blocked(String),
    /// The driver stopped it.
    Interrupted,
}

#[derive(Debug)]
pub(crate) struct Product {
    pub checkpoint: Checkpoint,
    pub reused: bool,
    /// A critic's findings, if it rejected.
    pub rejection: Option<Vec<String>>,
    /// To deliver, if the card goes on.
    pub message: Option<String>,
    /// To start if the card goes on, or why they cannot be.
    pub children: Option<Result<Vec<(CardId, Assignment)>, String>>,
}

pub(crate) type Report = Result<Product, Setback>;
