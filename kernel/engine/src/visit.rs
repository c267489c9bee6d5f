//! What the core hands to a worker, and what comes back.

use std::path::PathBuf;
use std::sync::mpsc::Sender;
use std::time::Duration;

use conduit_flow::{StationId, Ticket, Usd};
use conduit_store::{Ask, Assignment, Body, Call, CardId, Checkpoint, Millis, Question, Walk};

use crate::survivors::Survivors;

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
    /// What was wrong with the last attempt's reply.
    pub correction: Option<String>,
    /// The card has been sent back, and the station's outputs are what it made before.
    pub is_rework: bool,
    pub survivors: Option<Survivors>,
    /// A child of a fan-out is shown its parent's.
    pub walk: Option<Box<Walk>>,
    /// For a station that deals with the forge.
    pub dealings: Option<Box<conduit_store::Dealings>>,
    /// The same for every attempt.
    pub idempotency_key: String,
    /// For an agent: changes when the card has been to any other station.
    pub lineage: String,
    /// For a harness: the least that a dollar budget has left.
    pub usd_left: Option<Usd>,
    /// From an earlier visit; good if nothing that it depends on has changed.
    pub reusable: Option<Checkpoint>,
    /// What this visit has asked so far.
    pub ask: Option<Ask>,
    /// A person has said that its effect has happened.
    pub vouched: bool,
    /// Outputs of children that did not make them, which a join must not take for results.
    pub leftovers: Vec<PathBuf>,
}

impl Visit {
    pub fn ticket(&self) -> Option<&Ticket> {
        self.walk.as_ref()?.ticket.as_ref()
    }
}

/// How things stood when an attempt ended.
pub(crate) struct Sight {
    /// When the tracker was asked.
    pub at: Millis,
    /// `None` if it could not say.
    pub ticket: Option<Ticket>,
    /// `None` unless the flow keeps it.
    pub branch: Option<Option<String>>,
}

#[derive(Debug)]
pub(crate) enum Setback {
    /// It did not start, or it said that it failed.
    Failed(String),
    /// It was cut short, so any effect may or may not have happened.
    Unknown(String),
    /// Its result is not of the form that is needed.
    Miss {
        code: &'static str,
        problem: String,
        /// Out of attempts, the card is held whatever the station says.
        holds: bool,
    },
    /// Its provider did nothing, and may later.
    PutOff { reason: String, wait: Option<Duration>, is_rate_limit: bool },
    /// It failed, and would in the same way on every attempt.
    Broken(String),
    /// A person has to act first.
    Blocked(String),
    /// It came to nothing, and that is final.
    Declined(String),
    /// It cannot go on without an answer. The files go with the question.
    Asks(Box<Question>, Vec<Body>),
    /// An agent was refused its next turn, and can go on from there.
    Paused,
    /// The driver stopped it.
    Interrupted,
}

impl Setback {
    pub fn miss(code: &'static str, problem: String) -> Self {
        Setback::Miss { code, problem, holds: false }
    }
}

#[derive(Debug)]
pub(crate) struct Verdict {
    pub rejects: bool,
    pub findings: Vec<String>,
    /// In place of the usual station.
    pub return_to: Option<StationId>,
}

impl Verdict {
    pub const PASS: Self = Self { rejects: false, findings: Vec::new(), return_to: None };
}

#[derive(Debug)]
pub(crate) struct Product {
    pub checkpoint: Checkpoint,
    pub reused: bool,
    pub verdict: Verdict,
    /// To deliver, if the card goes on.
    pub parcels: Vec<Body>,
    /// The cards whose work it has tagged.
    pub assets: Vec<CardId>,
    /// To start if the card goes on, or why they cannot be.
    pub children: Option<Result<Vec<(CardId, Assignment)>, String>>,
}

pub(crate) type Report = Result<Product, Setback>;

/// From a worker at work.
pub(crate) enum News {
    /// An entry for the journal, with its kind.
    Note(&'static str, String),
    Paid(Call),
    /// For the ticket, once under this name.
    Comment(String, String),
    /// Answered once it is stored.
    Forge(crate::dealing::Deed, Sender<()>),
    /// The answer is no if this is dropped.
    MayGoOn(Sender<()>),
}

/// What an attempt has paid for.
pub(crate) struct Bill {
    /// `None` if it was told as [`News`].
    pub call: Option<Call>,
    /// Where its reply is kept, if that is of no use once the attempt's result or miss has been stored.
    pub receipt: Option<PathBuf>,
    /// Where its result goes.
    pub outputs: Vec<PathBuf>,
}

/// An attempt that is over.
pub(crate) struct Ended {
    pub slot: u32,
    pub report: Report,
    pub bill: Option<Bill>,
    pub sight: Option<Sight>,
}
