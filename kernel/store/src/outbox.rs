//! Messages that have been promised to a channel, and how far each has got.

use conduit_flow::{Address, Purpose, sha256_hex};
use rusqlite::{Row, params};
use serde::{Deserialize, Serialize};

use crate::Millis;
use crate::columns::{Columns, to_json};
use crate::database::{Result, Tx};
use crate::ids::RunId;
use crate::runs::{Run, RunSeq};

pub struct NewMessage<'a> {
    pub run: &'a Run,
    /// A run has one message of each name in each channel.
    pub name: &'a str,
    pub to: &'a Address,
    pub purpose: Purpose,
    pub body: &'a str,
    pub send_at: Millis,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display, strum::EnumString, Serialize)]
#[strum(serialize_all = "snake_case")]
#[serde(rename_all = "snake_case")]
pub enum SendState {
    Pending,
    /// A sender has claimed it and has not said how that went: it may have landed.
    Unsure,
    Sent,
    /// It did not land, and sending it again would not help.
    Failed,
    /// Whether it landed could not be found out, so a person has to look.
    Held,
}

/// Where a message landed, in the channel's own terms.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Posted {
    pub channel: String,
    pub id: String,
}

#[derive(Clone, Debug)]
pub struct Message {
    seq: i64,
    run: RunSeq,
    pub run_id: RunId,
    pub to: Address,
    pub purpose: Purpose,
    /// Travels with the message, so that it can be found again.
    pub marker: String,
    pub body: String,
    revision: u32,
    pub state: SendState,
    pub created_at: Millis,
    /// `None` once nothing is left to do.
    pub next_at: Option<Millis>,
    claims: u32,
    /// Tries that have gone wrong in a row.
    pub setbacks: u32,
    /// When the last call that may have posted it has surely ended.
    pub deadline: Millis,
    pub posted: Option<Posted>,
    pub error: Option<String>,
}

macro_rules! select_messages {
    ($($rest:expr),+) => {
        concat!(
            "SELECT o.seq, o.run, r.id, o.channel_kind, o.target, o.purpose, o.marker, o.body, o.revision, o.state,
                    o.created_at, o.next_at, o.claims, o.setbacks, o.deadline, o.posted, o.error
             FROM outbox o JOIN runs r ON r.seq = o.run ",
            $($rest),+
        )
    };
}

/// Keeps a run's messages to one channel in order: none is first posted while an earlier one is unsettled.
macro_rules! select_sendable {
    ($rest:literal) => {
        select_messages!(
            "WHERE o.next_at IS NOT NULL AND (o.posted IS NOT NULL OR NOT EXISTS (
                 SELECT 1 FROM outbox e WHERE e.run = o.run AND e.seq < o.seq AND e.channel_kind = o.channel_kind
                   AND e.target = o.target AND e.next_at IS NOT NULL AND e.posted IS NULL)) ",
            $rest
        )
    };
}

fn read_message(row: &Row) -> rusqlite::Result<Message> {
    Ok(Message {
        seq: row.get(0)?,
        run: RunSeq(row.get(1)?),
        run_id: row.parsed(2)?,
        to: Address { kind: row.get(3)?, target: row.get(4)? },
        purpose: row.parsed(5)?,
        marker: row.get(6)?,
        body: row.get(7)?,
        revision: row.get(8)?,
        state: row.parsed(9)?,
        created_at: row.get(10)?,
        next_at: row.get(11)?,
        claims: row.get(12)?,
        setbacks: row.get(13)?,
        deadline: row.get(14)?,
        posted: row.json(15)?,
        error: row.get(16)?,
    })
}

impl Tx<'_> {
    /// False if the run already has a message of that name, which stays as it is.
    pub fn message_add(&self, message: &NewMessage, now: Millis) -> Result<bool> {
        let NewMessage { run, name, to: Address { kind, target }, .. } = message;
        // The run's age tells it from a run of the same id in another home that posts to the same channel.
        let marker = sha256_hex(to_json(&(&run.id, run.created_at, name, target))?);
        let added = self.change(
            "INSERT INTO outbox (run, name, channel_kind, target, purpose, marker, body, created_at, next_at)
             VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, ?8) ON CONFLICT DO NOTHING",
            params![run.seq.0, name, kind, target, message.purpose.to_string(), &marker[..32], message.body, now],
        )?;
        Ok(added == 1)
    }

    /// Replaces the text of the message of that name, which is then edited where it stands at `send_at`.
    pub fn message_revise(&self, message: &NewMessage) -> Result<()> {
        self.change(
            "UPDATE outbox SET body = ?5, revision = revision + 1,
                 next_at = CASE WHEN state = 'sent' OR (state = 'pending' AND setbacks = 0 AND next_at > ?6) THEN ?6
                                ELSE next_at END,
                 state = CASE WHEN state = 'sent' THEN 'pending' ELSE state END
             WHERE run = ?1 AND name = ?2 AND channel_kind = ?3 AND target = ?4 AND body <> ?5",
            params![message.run.seq.0, message.name, message.to.kind, message.to.target, message.body, message.send_at],
        )
        .map(drop)
    }

    /// The message that is due soonest, of one run or of any.
    pub fn message_next(&self, run: Option<&RunId>) -> Result<Option<Message>> {
        // The `+` keeps the search among the run's own messages, instead of walking everyone's in order.
        let of_one = select_sendable!("AND r.id = ?1 ORDER BY +o.next_at, o.seq LIMIT 1");
        match run {
            Some(run) => self.first(of_one, [run.as_str()], read_message),
            None => self.first(select_sendable!("ORDER BY o.next_at, o.seq LIMIT 1"), [], read_message),
        }
    }

    pub fn messages_of(&self, run: RunSeq) -> Result<Vec<Message>> {
        self.all(select_messages!("WHERE o.run = ?1 ORDER BY o.seq"), [run.0], read_message)
    }

    /// The run's first status message in the same channel, under which the rest are threaded.
    pub fn message_thread(&self, message: &Message) -> Result<Option<Posted>> {
        self.first(
            "SELECT posted FROM outbox WHERE run = ?1 AND channel_kind = ?2 AND target = ?3 AND seq < ?4
               AND purpose = 'status' AND posted IS NOT NULL ORDER BY seq LIMIT 1",
            params![message.run.0, message.to.kind, message.to.target, message.seq],
            |row| row.json(0),
        )
    }

    /// Keeps other senders off the message until `until`; false if one has claimed it since it was read, or if its
    /// channel is paused.
    pub fn message_claim(&self, message: &mut Message, until: Millis, now: Millis) -> Result<bool> {
        let (kind, target) = (&message.to.kind, &message.to.target);
        let sql = "SELECT resume_at FROM channel_pauses WHERE channel_kind = ?1 AND target = ?2 AND resume_at > ?3";
        if let Some(resume_at) = self.first(sql, params![kind, target, now], |row| row.get::<_, Millis>(0))? {
            let sql = "UPDATE outbox SET next_at = ?3 WHERE next_at < ?3 AND channel_kind = ?1 AND target = ?2";
            return self.change(sql, params![kind, target, resume_at]).map(|_| false);
        }
        let claimed = self.change(
            "UPDATE outbox SET claims = claims + 1, state = 'unsure', next_at = ?3, deadline = ?4
             WHERE seq = ?1 AND claims = ?2",
            params![message.seq, message.claims, until, message.deadline],
        )?;
        message.claims += 1;
        Ok(claimed == 1)
    }

    /// Stores what the claimant has made of the message. One that was revised meanwhile is still to be edited.
    pub fn message_settle(&self, message: &Message, now: Millis) -> Result<()> {
        if message.posted.is_none() {
            // Those behind it wait as long, so that every search need not pass over them.
            self.change(
                "UPDATE outbox SET next_at = ?5
                 WHERE run = ?1 AND seq > ?2 AND channel_kind = ?3 AND target = ?4 AND +next_at < ?5",
                params![message.run.0, message.seq, message.to.kind, message.to.target, message.next_at],
            )?;
        }
        self.change(
            "UPDATE outbox SET claims = claims + 1, setbacks = ?6, posted = ?7, error = ?8,
                 state = CASE WHEN ?4 = 'sent' AND revision <> ?3 THEN 'pending' ELSE ?4 END,
                 next_at = CASE WHEN ?4 = 'sent' AND revision <> ?3 THEN ?9 ELSE ?5 END
             WHERE seq = ?1 AND claims = ?2",
            params![
                message.seq,
                message.claims,
                message.revision,
                message.state.to_string(),
                message.next_at,
                message.setbacks,
                message.posted.as_ref().map(to_json).transpose()?,
                message.error,
                now
            ],
        )
        .map(drop)
    }

    /// Holds back every process's messages to this one's channel.
    pub fn channel_pause(&self, message: &Message, until: Millis) -> Result<()> {
        self.change(
            "INSERT INTO channel_pauses VALUES (?1, ?2, ?3)
             ON CONFLICT (channel_kind, target) DO UPDATE SET resume_at = ?3",
            params![message.to.kind, message.to.target, until],
        )
        .map(drop)
    }
}

impl Message {
    /// Whether its text has changed since it was added.
    pub fn is_revised(&self) -> bool {
        self.revision > 1
    }
}
