//! What is asked of a tracker, in no vendor's terms.

use std::time::Duration;

use conduit_flow::{Ticket, TrackerAccess};

use crate::environment::Environment;

/// Calls nobody. It fails, naming the variable, if a secret is missing.
pub type TrackerOpener = fn(&TrackerAccess, &Environment) -> Result<Box<dyn TrackerClient>, TrackerFault>;

/// Each call blocks, follows every page, and is not retried. A client that is kept remembers what saves it requests.
pub trait TrackerClient: Send {
    /// The tickets that are in any of `states`, perhaps without their relatives. `labels` may narrow the search, but the
    /// caller applies the gates.
    fn list(&mut self, states: &[String], labels: &[String]) -> Result<Vec<Ticket>, TrackerFault>;

    /// As it is now, with its blockers, parent and subtasks. `None` if it is gone.
    fn get(&mut self, id: &str) -> Result<Option<Ticket>, TrackerFault>;

    /// Oldest first.
    fn comments(&mut self, id: &str) -> Result<Vec<TicketComment>, TrackerFault>;

    /// `text` stays text. `marker` is unique to this comment, and lets [`TrackerClient::has_comment`] find it.
    fn comment(&mut self, id: &str, text: &str, marker: &str) -> Result<(), TrackerFault>;

    fn has_comment(&mut self, id: &str, marker: &str) -> Result<bool, TrackerFault>;

    /// Doing it twice does no harm.
    fn transition(&mut self, id: &str, state: &str) -> Result<(), TrackerFault>;
}

pub struct TicketComment {
    pub text: String,
    /// Every name by which its author could be asked for, as in [`Ticket::assignees`].
    pub author_names: Vec<String>,
}

#[derive(Debug, thiserror::Error)]
pub enum TrackerFault {
    /// With how long to wait.
    #[error("the tracker is limiting the rate: {0}")]
    RateLimited(String, Duration),
    /// Nothing was changed, and it may work later.
    #[error("the tracker cannot be reached: {0}")]
    Unavailable(String),
    /// A write was sent, and may or may not have been made.
    #[error("the tracker gave no answer: {0}")]
    Unsure(String),
    /// It will not do this to this ticket, such as a move that its workflow does not allow.
    #[error("the tracker refused: {0}")]
    Refused(String),
    /// The credentials or the settings are wrong.
    #[error("{0}")]
    Misconfigured(String),
}
