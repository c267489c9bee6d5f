//! What a pass has to say to its tracker. It goes through the outbox.

use conduit_store::{Millis, Tx};

use crate::board::Transition;
use crate::error::Result;
use crate::pass::Pass;

/// Each that writes returns whether there is something new to send.
impl Pass {
    pub fn move_ticket(&self, _tx: &Tx, transition: &Transition, _now: Millis) -> Result<bool> {
        tracing::warn!("{} is not moved to {}", transition.ticket, transition.state);
        Ok(false)
    }

    /// Once in the run's life under this `name`.
    pub fn comment(&self, _tx: &Tx, _name: &str, _text: &str, _now: Millis) -> Result<bool> {
        Ok(false)
    }

    /// The state of the run's latest transition, if the tracker had neither made nor refused it at `moment`.
    pub fn state_on_its_way(&self, _tx: &Tx, _moment: Millis) -> Result<Option<String>> {
        Ok(None)
    }
}
