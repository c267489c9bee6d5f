//! Stands in for every tracker while a flow is tried out, so that a sample is never taken for a real ticket.

use conduit_engine::tracker::{TicketComment, TrackerClient, TrackerFault, TrackerOpener};
use conduit_flow::Ticket;

use crate::channel::Mode;

pub fn tracker_opener(mode: Mode) -> TrackerOpener {
    if mode == Mode::Local { |_, _| Ok(Box::new(Offline)) } else { conduit_adapters::trackers::open }
}

/// It has no tickets.
struct Offline;

fn refusal() -> TrackerFault {
    TrackerFault::Refused("no tracker is written to while a flow is tried out".to_owned())
}

impl TrackerClient for Offline {
    fn list(&mut self, _: &[String], _: &[String]) -> Result<Vec<Ticket>, TrackerFault> {
        Ok(Vec::new())
    }

    fn get(&mut self, _: &str) -> Result<Option<Ticket>, TrackerFault> {
        Ok(None)
    }

    fn comments(&mut self, _: &str) -> Result<Vec<TicketComment>, TrackerFault> {
        Ok(Vec::new())
    }

    fn comment(&mut self, _: &str, _: &str, _: &str) -> Result<(), TrackerFault> {
        Err(refusal())
    }

    fn has_comment(&mut self, _: &str, _: &str) -> Result<bool, TrackerFault> {
        Ok(false)
    }

    fn transition(&mut self, _: &str, _: &str) -> Result<(), TrackerFault> {
        Err(refusal())
    }
}
