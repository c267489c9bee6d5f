//! A ticket's row, in the course of one poll.

use conduit_engine::dispatch::Standing;
use conduit_flow::{FlowName, Ticket};
use conduit_store::{Presence, StoreError, TicketRow, Track, Tx};

pub(super) struct Entry {
    pub row: TicketRow,
    /// What the store has.
    pub saved: Option<TicketRow>,
    /// What its run is doing.
    pub busy: Option<Standing>,
}

impl Entry {
    pub fn first_sight(tx: &Tx, flow: &FlowName, id: &str) -> Result<Self, StoreError> {
        let saved = tx.ticket_find(flow, id)?;
        let row = saved.clone().unwrap_or_else(|| TicketRow {
            flow: flow.clone(),
            id: id.to_owned(),
            identifier: String::new(),
            title: String::new(),
            state: String::new(),
            run: None,
            presence: Presence::Listed,
            standing: Standing::Queued("it has yet to be fetched".to_owned()).describe(),
            track: Track::default(),
        });
        Ok(Self { row, saved, busy: None })
    }

    pub fn see(&mut self, ticket: &Ticket) {
        self.row.identifier.clone_from(&ticket.identifier);
        self.row.title.clone_from(&ticket.title);
        self.row.state.clone_from(&ticket.state);
    }

    pub fn stand(&mut self, standing: &Standing) {
        self.row.standing = standing.describe();
    }

    /// Nothing is stored of it at the end of the poll.
    pub fn forget(&mut self, tx: &Tx) -> Result<(), StoreError> {
        tx.ticket_forget(&self.row.flow, &self.row.id).map(|()| self.saved = Some(self.row.clone()))
    }

    pub fn save(&mut self, tx: &Tx) -> Result<(), StoreError> {
        tx.ticket_save(&self.row).map(|()| self.saved = Some(self.row.clone()))
    }
}
