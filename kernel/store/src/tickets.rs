//! What a flow's poll knows of each ticket.

use conduit_flow::FlowName;
use rusqlite::{Row, params};
use serde::{Deserialize, Serialize};

use crate::Millis;
use crate::columns::{Columns, to_json};
use crate::database::{Result, Tx};
use crate::ids::{EventId, RunId};

#[derive(Clone, Debug, PartialEq)]
pub struct TicketRow {
    pub flow: FlowName,
    pub id: String,
    pub identifier: String,
    pub title: String,
    pub state: String,
    /// Once it has been dispatched.
    pub run: Option<RunId>,
    pub presence: Presence,
    /// Why it is or is not running: in a word, and for a person.
    pub standing: (String, String),
    pub track: Track,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display, strum::EnumString)]
#[strum(serialize_all = "snake_case")]
pub enum Presence {
    /// It is in an active state, or its run has yet to stop.
    Listed,
    /// It has left the active states or the gates, and may come back.
    Away,
    /// It is terminal or gone. No poll reads the row unless the ticket is listed again.
    Finished,
}

/// What came of a ticket's latest dispatches.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Track {
    /// Of the latest dispatch. It is noted before the event is stored, and so may not exist.
    pub event: Option<EventId>,
    /// A digest of what the ticket said then.
    pub content: String,
    /// How many it had then.
    pub subtasks: u32,
    /// Its pass saw more, which a list may not show.
    pub has_new_subtasks: bool,
    /// In these states nobody has moved it since.
    pub rests_in: Vec<String>,
    /// The end of a pass that the other fields take into account.
    pub judged: Option<String>,
    /// In a row.
    pub failures: u32,
    /// Why the latest dispatch failed, or came to nothing.
    pub remark: String,
    pub retry_at: Millis,
    /// Dispatches for a change, since the ticket was last seen at rest.
    pub streak: u32,
    pub is_given_up: bool,
    /// The move to the flow's `failure_status` is in the outbox.
    pub awaits_move: bool,
    pub halted_at: Option<Millis>,
}

macro_rules! select_tickets {
    ($rest:literal) => {
        concat!(
            "SELECT flow, id, identifier, title, state, run_id, presence, standing, why, track FROM tickets ",
            $rest
        )
    };
}

fn read_ticket(row: &Row) -> rusqlite::Result<TicketRow> {
    Ok(TicketRow {
        flow: row.parsed(0)?,
        id: row.get(1)?,
        identifier: row.get(2)?,
        title: row.get(3)?,
        state: row.get(4)?,
        run: row.parsed_or_null(5)?,
        presence: row.parsed(6)?,
        standing: (row.get(7)?, row.get(8)?),
        track: row.json::<Option<_>>(9)?.unwrap_or_default(),
    })
}

impl Tx<'_> {
    /// A ticket that is reopened keeps its run.
    pub fn ticket_save(&self, row: &TicketRow) -> Result<()> {
        let TicketRow { flow, id, identifier, title, state, run, presence, standing: (standing, why), track } = row;
        let track = (*track != Track::default()).then(|| to_json(track)).transpose()?;
        let (run, presence) = (run.as_ref().map(RunId::as_str), presence.to_string());
        self.change(
            "INSERT INTO tickets VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, ?9, ?10) ON CONFLICT (flow, id) DO UPDATE
             SET identifier = ?3, title = ?4, state = ?5, run_id = coalesce(?6, tickets.run_id), presence = ?7,
                 standing = ?8, why = ?9, track = ?10",
            params![flow.as_str(), id, identifier, title, state, run, presence, standing, why, track],
        )
        .map(drop)
    }

    pub fn ticket_forget(&self, flow: &FlowName, id: &str) -> Result<()> {
        self.change("DELETE FROM tickets WHERE flow = ?1 AND id = ?2", [flow.as_str(), id]).map(drop)
    }

    pub fn ticket_find(&self, flow: &FlowName, id: &str) -> Result<Option<TicketRow>> {
        self.first(select_tickets!("WHERE flow = ?1 AND id = ?2"), [flow.as_str(), id], read_ticket)
    }

    pub fn tickets_unfinished(&self, flow: &FlowName) -> Result<Vec<TicketRow>> {
        self.all(select_tickets!("WHERE flow = ?1 AND presence <> 'finished'"), [flow.as_str()], read_ticket)
    }

    /// Of every flow, in any case of letters.
    pub fn tickets_named(&self, identifier: &str) -> Result<Vec<TicketRow>> {
        self.all(select_tickets!("WHERE lower(identifier) = lower(?1) ORDER BY flow"), [identifier], read_ticket)
    }

    pub fn tickets_all(&self, with_finished: bool) -> Result<Vec<TicketRow>> {
        let sql = select_tickets!("WHERE ?1 OR presence <> 'finished' ORDER BY flow, length(identifier), identifier");
        self.all(sql, [with_finished], read_ticket)
    }

    pub fn ticket_of_run(&self, run: &RunId) -> Result<Option<TicketRow>> {
        self.first(select_tickets!("WHERE run_id = ?1"), [run.as_str()], read_ticket)
    }
}
