//! Passes: the flow that each is pinned to, its input, and the events that it covers.

use rusqlite::{Row, params};

use crate::Millis;
use crate::columns::{Columns, Packed};
use crate::database::{Result, StoreError, Tx};
use crate::events::{ChatContext, SpawnState};
use crate::flows::SourceHash;
use crate::ids::EventId;
use crate::retention::Stage;
use crate::runs::{Outcome, RunSeq};

#[derive(Clone, Copy, Debug)]
pub struct PassKey {
    pub run: RunSeq,
    /// From 1.
    pub number: u32,
}

#[derive(Debug)]
pub struct PassRow {
    pub source: SourceHash,
    pub started_at: Millis,
    /// Claims by children. Counted only under a limit on them.
    pub dispatches: u32,
    pub outcome: Option<Outcome>,
}

pub struct CoveredEvent {
    pub id: EventId,
    /// With the substrate, absent for an event that was named by hand and that the listener never saw.
    pub received_at: Option<Millis>,
    pub substrate: Option<Vec<u8>>,
}

macro_rules! select_covered {
    ($rest:literal) => {
        concat!(
            "SELECT c.event_id, e.received_at, p.substrate FROM run_pass_events c
             LEFT JOIN ingress_events e ON e.seq = c.event LEFT JOIN event_payloads p ON p.event = c.event
             WHERE c.run = ?1 AND c.pass = ?2 ",
            $rest
        )
    };
}

fn read_covered(row: &Row) -> rusqlite::Result<CoveredEvent> {
    Ok(CoveredEvent { id: row.parsed(0)?, received_at: row.get(1)?, substrate: row.unpacked(2)? })
}

impl Tx<'_> {
    pub fn pass_insert(&self, pass: PassKey, source: &SourceHash, input: Option<&Packed>, now: Millis) -> Result<()> {
        let sql = "INSERT INTO passes (run, pass, source_hash, started_at) VALUES (?1, ?2, ?3, ?4)";
        self.change(sql, params![pass.run.0, pass.number, source.0, now])?;
        if let Some(input) = input {
            self.change("INSERT INTO pass_inputs VALUES (?1, ?2, ?3)", params![pass.run.0, pass.number, input.0])?;
        }
        Ok(())
    }

    /// Takes back a pass that the listener seeded, so that its events wait again. False for one that was asked for by hand.
    pub fn pass_unseed(&self, pass: PassKey) -> Result<bool> {
        let key = params![pass.run.0, pass.number];
        let sql = "UPDATE ingress_events SET waiting = TRUE
                   WHERE seq IN (SELECT event FROM run_pass_events WHERE run = ?1 AND pass = ?2)";
        if self.pass_input(pass)?.is_some() || self.change(sql, key)? == 0 {
            return Ok(false);
        }
        for table in ["run_pass_events", "cards", "passes"] {
            self.change(&format!("DELETE FROM {table} WHERE run = ?1 AND pass = ?2"), key)?;
        }
        Ok(true)
    }

    pub fn pass_get(&self, pass: PassKey) -> Result<PassRow> {
        let sql = "SELECT source_hash, started_at, dispatches, outcome FROM passes WHERE run = ?1 AND pass = ?2";
        self.one(sql, params![pass.run.0, pass.number], |row| {
            let (source, outcome) = (SourceHash(row.get(0)?), row.parsed_or_null(3)?);
            Ok(PassRow { source, started_at: row.get(1)?, dispatches: row.get(2)?, outcome })
        })
    }

    /// The input that was given by hand, if any was.
    pub fn pass_input(&self, pass: PassKey) -> Result<Option<Vec<u8>>> {
        let sql = "SELECT input FROM pass_inputs WHERE run = ?1 AND pass = ?2";
        Ok(self.first(sql, params![pass.run.0, pass.number], |row| row.unpacked(0))?.flatten())
    }

    pub fn pass_rebind(&self, pass: PassKey, source: &SourceHash) -> Result<()> {
        let sql = "UPDATE passes SET source_hash = ?3 WHERE run = ?1 AND pass = ?2";
        self.change(sql, params![pass.run.0, pass.number, source.0]).map(drop)
    }

    pub fn pass_set_dispatches(&self, pass: PassKey, dispatches: u32) -> Result<()> {
        let sql = "UPDATE passes SET dispatches = ?3 WHERE run = ?1 AND pass = ?2";
        self.change(sql, params![pass.run.0, pass.number, dispatches]).map(drop)
    }

    pub fn pass_end(&self, pass: PassKey, outcome: Outcome, now: Millis) -> Result<()> {
        let sql = "UPDATE passes SET outcome = ?3, ended_at = ?4, stage = 0 WHERE run = ?1 AND pass = ?2";
        self.change(sql, params![pass.run.0, pass.number, outcome.to_string(), now]).map(drop)
    }

    /// The latest pass before `pass` whose completeness is as asked, and which still has its records.
    pub fn pass_before(&self, pass: PassKey, complete: bool) -> Result<Option<PassKey>> {
        let sql = "SELECT pass FROM passes WHERE run = ?1 AND pass < ?2 AND (outcome = 'complete') = ?3 AND stage < ?4
                   ORDER BY pass DESC LIMIT 1";
        let number =
            self.first(sql, params![pass.run.0, pass.number, complete, Stage::Emptied as u8], |row| row.get(0))?;
        Ok(number.map(|number| PassKey { number, ..pass }))
    }

    pub fn pass_cover_waiting(&self, pass: PassKey) -> Result<()> {
        self.change(
            "INSERT INTO run_pass_events SELECT run, event_id, ?2, seq, seq FROM ingress_events
             WHERE run = ?1 AND waiting ON CONFLICT DO NOTHING",
            params![pass.run.0, pass.number],
        )?;
        self.events_mark_waiting(pass.run, SpawnState::Spawned, None).map(drop)
    }

    /// An id that the listener stored for this run, or stores later, will not be launched again.
    pub fn pass_cover_named(&self, pass: PassKey, events: &[EventId]) -> Result<()> {
        for (position, id) in (0_i64..).zip(events) {
            let stored = self.first(
                "UPDATE ingress_events SET spawn_state = 'spawned', waiting = FALSE, error = NULL
                 WHERE event_id = ?1 AND run = ?2 RETURNING seq",
                params![id.as_str(), pass.run.0],
                |row| row.get::<_, i64>(0),
            )?;
            self.change(
                "INSERT INTO run_pass_events VALUES (?1, ?2, ?3, ?4, ?5) ON CONFLICT DO NOTHING",
                params![pass.run.0, id.as_str(), pass.number, position, stored],
            )?;
        }
        Ok(())
    }

    /// Of those of the pass's events that came from a chat, oldest first.
    pub fn pass_chat_contexts(&self, pass: PassKey) -> Result<Vec<ChatContext>> {
        let sql = "SELECT p.chat FROM run_pass_events c JOIN event_payloads p ON p.event = c.event
                   WHERE c.run = ?1 AND c.pass = ?2 AND p.chat IS NOT NULL ORDER BY c.position";
        self.all(sql, params![pass.run.0, pass.number], |row| row.json(0))
    }

    pub fn pass_covering(&self, run: RunSeq, event: &EventId) -> Result<Option<u32>> {
        let sql = "SELECT pass FROM run_pass_events WHERE run = ?1 AND event_id = ?2";
        self.first(sql, params![run.0, event.as_str()], |row| row.get(0))
    }

    /// Oldest first.
    pub fn pass_events_each<E: From<StoreError>>(
        &self,
        pass: PassKey,
        visit: impl FnMut(CoveredEvent) -> Result<(), E>,
    ) -> Result<(), E> {
        self.each(select_covered!("ORDER BY c.position"), params![pass.run.0, pass.number], read_covered, visit)
    }

    /// The event that has `newer` events after it in the pass.
    pub fn pass_event_from_end(&self, pass: PassKey, newer: u32) -> Result<Option<CoveredEvent>> {
        let sql = select_covered!("ORDER BY c.position DESC LIMIT 1 OFFSET ?3");
        self.first(sql, params![pass.run.0, pass.number, newer], read_covered)
    }
}
