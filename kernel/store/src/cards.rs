//! Cards, what each station has made of them, the workers that hold them, and intents to cause an effect.

use std::collections::BTreeMap;
use std::path::PathBuf;

use conduit_flow::{RelPath, StationId, sha256_hex};
use rusqlite::params;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use serde_json::{Map, Value};

use crate::Millis;
use crate::columns::{Columns, to_json};
use crate::database::{Result, Tx};
use crate::ids::CardId;
use crate::passes::PassKey;
use crate::runs::RunSeq;
use crate::walk::Walk;

/// The legal pairs of lane and status, given the card's station.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display, strum::EnumString)]
#[strum(serialize_all = "snake_case")]
pub enum State {
    /// In `intake`, until its dependencies are done.
    Waiting,
    Ready,
    Working,
    AwaitingChildren,
    /// Paused at its station.
    Held,
    /// Paused at its station until its question is settled.
    Asking,
    /// Moved to the `hold` lane.
    Escalated,
    Complete,
    Scrapped,
}

impl State {
    pub fn is_held(self) -> bool {
        matches!(self, State::Held | State::Escalated)
    }

    pub fn is_finished(self) -> bool {
        matches!(self, State::Complete | State::Scrapped)
    }
}

#[derive(Clone, Debug)]
pub struct Card {
    /// The entry card is at 0, and children follow in the order in which they were proposed.
    pub position: u32,
    pub id: CardId,
    /// Where it is, will start, or was last.
    pub station: StationId,
    pub state: State,
    /// Failed attempts in this visit.
    pub attempt: u32,
    pub rework_count: u32,
    pub release_at: Millis,
    /// How often in a row its provider has put it off.
    pub parks: u32,
    /// What was wrong with the last attempt's reply, for the model.
    pub correction: Option<String>,
    pub reason: Option<String>,
    pub assignment: Assignment,
    /// In a flow with state, edges or a tracker, for the entry card and branches.
    pub walk: Option<Box<Walk>>,
    pub records: BTreeMap<StationId, Record>,
}

/// What a fan-out gave a child.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Assignment {
    /// The station that proposed it. Absent on the entry card, and on a child that a later proposal left out.
    pub origin: Option<StationId>,
    pub depends_on: Vec<CardId>,
    pub owned_paths: Vec<RelPath>,
    pub seed: Option<Box<RawValue>>,
    /// Such as its `objective`, `acceptance` and `context`, which the kernel only passes on.
    #[serde(default, skip_serializing_if = "Map::is_empty")]
    pub brief: Map<String, Value>,
}

/// A card's history at one station.
#[derive(Clone, Debug, Default)]
pub struct Record {
    /// The number of the latest visit, from 1.
    pub visit: u32,
    /// That visit has had no result yet.
    pub visit_open: bool,
    pub standing: Standing,
    pub checkpoint: Option<Checkpoint>,
    /// How often this station has sent the card back.
    pub rejects: u32,
    /// Of the latest verdict, if it was a rejection.
    pub findings: Vec<String>,
    /// The station that it blamed, if it named one.
    pub return_to: Option<StationId>,
    /// In the latest visit, if that has a budget.
    pub spent: conduit_flow::Usd,
}

/// What a record's checkpoint is good for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, strum::Display, strum::EnumString)]
#[strum(serialize_all = "snake_case")]
pub enum Standing {
    /// Nothing: the station has to run.
    #[default]
    Owed,
    /// The card has passed the station on the strength of it.
    Current,
    /// An earlier station ran again. It can be used if it still matches.
    Stale,
    /// A person has said that the station's effect happened, so it is to pass without running.
    Vouched,
    /// The card went past the station because of `skip_when`.
    Skipped,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Checkpoint {
    /// A digest of the station's definition.
    pub recipe: String,
    /// Digests of its declared files, `None` for one that was absent.
    pub inputs: Vec<Option<String>>,
    pub outputs: Vec<Option<String>>,
    /// The inputs that the station itself changed.
    pub touched: Vec<PathBuf>,
    /// A digest of the surviving children that it was shown.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub survivors: Option<String>,
    /// Those of them that its ranking or its pick has left, best first.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub kept: Option<Vec<CardId>>,
    /// The fields of its result that a `skip_when` reads.
    #[serde(default, skip_serializing_if = "Map::is_empty")]
    pub fields: Map<String, Value>,
    /// What it wrote to the state.
    #[serde(default, skip_serializing_if = "Map::is_empty")]
    pub writes: Map<String, Value>,
    /// A digest of the state that it was given, where there is one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub state: Option<String>,
    /// Its check let the card through without passing it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_waived: bool,
}

impl Checkpoint {
    /// A digest of everything that decided the result.
    pub fn stamp(&self) -> String {
        sha256_hex(serde_json::json!([self.recipe, self.inputs, self.survivors, self.state]).to_string())
    }
}

impl Card {
    pub fn new(position: u32, id: CardId, station: StationId, assignment: Assignment) -> Self {
        let (state, records) = (State::Waiting, BTreeMap::new());
        Self {
            position,
            id,
            station,
            state,
            attempt: 0,
            rework_count: 0,
            release_at: 0,
            parks: 0,
            correction: None,
            reason: None,
            assignment,
            walk: None,
            records,
        }
    }

    pub fn lane(&self) -> &str {
        match self.state {
            State::Waiting => "intake",
            State::Escalated => "hold",
            State::Complete => "done",
            State::Scrapped => "scrap",
            State::Ready | State::Working | State::AwaitingChildren | State::Held | State::Asking => {
                self.station.as_str()
            }
        }
    }

    pub fn status(&self) -> State {
        if matches!(self.state, State::Escalated | State::Asking) { State::Held } else { self.state }
    }

    /// At its present station.
    pub fn record(&self) -> Option<&Record> {
        self.records.get(&self.station)
    }
}

pub struct Claim<'a> {
    pub card: &'a Card,
    pub slot: u32,
    pub wip: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display, strum::EnumString)]
#[strum(serialize_all = "snake_case")]
pub enum IntentState {
    /// The effect may have happened.
    Pending,
    Committed,
    /// The station said that it failed, or never started.
    Failed,
}

impl Tx<'_> {
    /// Records are saved by [`Tx::record_save`].
    pub fn card_save(&self, pass: PassKey, card: &Card) -> Result<()> {
        self.change(
            "INSERT INTO cards VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, ?9, ?10, ?11, ?12, ?13, ?14)
             ON CONFLICT (run, pass, position) DO UPDATE SET
                 station = ?5, state = ?6, attempt = ?7, rework_count = ?8, release_at = ?9, reason = ?10,
                 assignment = ?11, parks = ?12, correction = ?13, walk = ?14",
            params![
                pass.run.0,
                pass.number,
                card.position,
                card.id.as_str(),
                card.station.as_str(),
                card.state.to_string(),
                card.attempt,
                card.rework_count,
                card.release_at,
                card.reason,
                to_json(&card.assignment)?,
                card.parks,
                card.correction,
                card.walk.as_ref().map(to_json).transpose()?
            ],
        )
        .map(drop)
    }

    pub fn record_save(&self, pass: PassKey, card: u32, station: &StationId, record: &Record) -> Result<()> {
        self.change(
            "INSERT INTO station_outputs VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, ?9, ?10, ?11, ?12)
             ON CONFLICT (run, pass, card, station) DO UPDATE SET
                 visit = ?5, standing = ?6, checkpoint = ?7, rejects = ?8, findings = ?9, visit_open = ?10,
                 return_to = ?11, spent_nanos = ?12",
            params![
                pass.run.0,
                pass.number,
                card,
                station.as_str(),
                record.visit,
                record.standing.to_string(),
                to_json(&record.checkpoint)?,
                record.rejects,
                to_json(&record.findings)?,
                record.visit_open,
                record.return_to.as_ref().map(StationId::as_str),
                record.spent.0
            ],
        )
        .map(drop)
    }

    /// In order of position, with their records.
    pub fn cards_of(&self, pass: PassKey) -> Result<Vec<Card>> {
        let key = params![pass.run.0, pass.number];
        let sql = "SELECT position, id, station, state, attempt, rework_count, release_at, reason, assignment, parks,
                          correction, walk
                   FROM cards WHERE run = ?1 AND pass = ?2 ORDER BY position";
        let mut cards = self.all(sql, key, |row| {
            Ok(Card {
                state: row.parsed(3)?,
                attempt: row.get(4)?,
                rework_count: row.get(5)?,
                release_at: row.get(6)?,
                reason: row.get(7)?,
                parks: row.get(9)?,
                correction: row.get(10)?,
                walk: row.json(11)?,
                ..Card::new(row.get(0)?, row.parsed(1)?, row.parsed(2)?, row.json(8)?)
            })
        })?;
        let sql = "SELECT card, station, visit, standing, checkpoint, rejects, findings, visit_open, return_to,
                          spent_nanos
                   FROM station_outputs WHERE run = ?1 AND pass = ?2";
        let records = self.all(sql, key, |row| {
            let (visit, standing, checkpoint) = (row.get(2)?, row.parsed(3)?, row.json(4)?);
            let (rejects, findings, visit_open) = (row.get(5)?, row.json(6)?, row.get(7)?);
            let (return_to, spent) = (row.parsed_or_null(8)?, conduit_flow::Usd(row.get(9)?));
            let record = Record { visit, visit_open, standing, checkpoint, rejects, findings, return_to, spent };
            Ok((row.get::<_, u32>(0)?, row.parsed::<StationId>(1)?, record))
        })?;
        for (position, station, record) in records {
            if let Some(card) = cards.get_mut(position as usize) {
                card.records.insert(station, record);
            }
        }
        Ok(cards)
    }

    /// Takes the slot for the card if the slot is free, nobody has the card, and its station is under its WIP cap.
    pub fn worker_claim(&self, run: RunSeq, claim: &Claim) -> Result<bool> {
        let claimed = self.change(
            "INSERT INTO active_workers SELECT ?1, ?2, ?3, ?4
             WHERE (SELECT count(*) FROM active_workers WHERE run = ?1 AND station = ?4) < ?5
               AND NOT EXISTS (SELECT 1 FROM active_workers WHERE run = ?1 AND (slot = ?2 OR card = ?3))",
            params![run.0, claim.slot, claim.card.position, claim.card.station.as_str(), claim.wip],
        )?;
        Ok(claimed == 1)
    }

    pub fn worker_release(&self, run: RunSeq, slot: u32) -> Result<()> {
        self.change("DELETE FROM active_workers WHERE run = ?1 AND slot = ?2", params![run.0, slot]).map(drop)
    }

    pub fn workers_release_all(&self, run: RunSeq) -> Result<()> {
        self.change("DELETE FROM active_workers WHERE run = ?1", [run.0]).map(drop)
    }

    pub fn intent_put(&self, run: RunSeq, key: &str, state: IntentState, now: Millis) -> Result<()> {
        self.change(
            "INSERT INTO intents VALUES (?1, ?2, ?3, ?4)
             ON CONFLICT (run, idempotency_key) DO UPDATE SET state = ?3, updated_at = ?4",
            params![run.0, key, state.to_string(), now],
        )
        .map(drop)
    }

    pub fn intent_state(&self, run: RunSeq, key: &str) -> Result<Option<IntentState>> {
        let sql = "SELECT state FROM intents WHERE run = ?1 AND idempotency_key = ?2";
        self.first(sql, params![run.0, key], |row| row.parsed(0))
    }
}
