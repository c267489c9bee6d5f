//! Messages that have been promised to a channel, and how far each has got.

use conduit_flow::{Address, Purpose, sha256_hex};
use rusqlite::{Row, params};
use serde::{Deserialize, Serialize};

use crate::Millis;
use crate::columns::{Columns, to_json};
use crate::database::{Result, Tx};
use crate::ids::RunId;
use crate::message::{Body, Origin};
use crate::passes::PassKey;
use crate::runs::{Run, RunSeq};

/// In `outbox.run`. The numbers of runs start at 1.
pub(crate) const NO_RUN: i64 = 0;

pub struct NewMessage<'a> {
    /// `None` for what the listener has to say itself.
    pub run: Option<&'a Run>,
    /// A run has one message of each name in each channel.
    pub name: &'a str,
    pub to: &'a Address,
    pub purpose: Purpose,
    pub body: &'a Body,
    /// The token of the ask that it puts.
    pub ask: Option<&'a str>,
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
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Posted {
    pub channel: String,
    pub id: String,
}

/// How far a sender has got with a message that takes several calls.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Progress {
    /// How many parts of a long text have landed.
    pub parts_sent: usize,
    /// The channel's id for a file whose bytes it has.
    pub upload_id: Option<String>,
    /// When the channel agreed to share that file.
    pub shared_at: Option<Millis>,
    /// It has failed because its receiver was gone, so only a person can have asked for another try.
    pub found_gone: bool,
}

#[derive(Clone, Debug)]
pub struct Message {
    seq: i64,
    pub pass: PassKey,
    pub run_id: Option<RunId>,
    pub name: String,
    pub to: Address,
    pub origin: Option<Origin>,
    pub purpose: Purpose,
    /// Travels with the message, so that it can be found again.
    pub marker: String,
    pub body: Body,
    pub ask: Option<String>,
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
    /// The root of the thread that it goes in, or has opened.
    pub thread: Option<Posted>,
    pub posted: Option<Posted>,
    pub progress: Progress,
    pub error: Option<String>,
}

impl Message {
    /// Whether its body has changed since it was added.
    pub fn is_revised(&self) -> bool {
        self.revision > 1
    }
}

macro_rules! select_messages {
    ($($rest:expr),+) => {
        concat!(
            "SELECT o.seq, o.run, r.id, o.channel_kind, o.target, o.purpose, o.marker, o.body, o.revision, o.state,
                    o.created_at, o.next_at, o.claims, o.setbacks, o.deadline, o.posted, o.error, o.pass, o.name,
                    o.origin, o.thread, o.progress, o.ask, o.endpoint
             FROM outbox o LEFT JOIN runs r ON r.seq = o.run ",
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
                   AND e.target = o.target AND +e.next_at IS NOT NULL AND e.posted IS NULL)) ",
            $rest
        )
    };
}

fn read_message(row: &Row) -> rusqlite::Result<Message> {
    Ok(Message {
        seq: row.get(0)?,
        pass: PassKey { run: RunSeq(row.get(1)?), number: row.get(17)? },
        run_id: row.parsed_or_null(2)?,
        to: Address { kind: row.get(3)?, target: row.get(4)?, endpoint: row.json(23)? },
        purpose: row.parsed(5)?,
        marker: row.get(6)?,
        body: row.json(7)?,
        revision: row.get(8)?,
        state: row.parsed(9)?,
        created_at: row.get(10)?,
        next_at: row.get(11)?,
        claims: row.get(12)?,
        setbacks: row.get(13)?,
        deadline: row.get(14)?,
        posted: row.json(15)?,
        error: row.get(16)?,
        name: row.get(18)?,
        origin: row.json(19)?,
        thread: row.json(20)?,
        progress: row.json(21)?,
        ask: row.get(22)?,
    })
}

fn json_or_null(value: Option<&impl Serialize>) -> rusqlite::Result<Option<String>> {
    value.map(to_json).transpose()
}

/// The operations of those who have something to say.
impl Tx<'_> {
    /// False if the run already has a message of that name, which stays as it is.
    pub fn message_add(&self, message: &NewMessage, now: Millis) -> Result<bool> {
        let NewMessage { run, name, to: Address { kind, target, endpoint }, purpose, body, ask } = message;
        // The run's age tells it from a run of the same id in another home that posts to the same channel.
        let mut identity = to_json(&(run.map(|run| (&run.id, run.created_at)), name, target))?;
        // A restored run reuses pass numbers, and only those in doubt stand for what the old home may have sent.
        if let Some((run, restored_at)) = run.zip(self.restored_at()?)
            && self.doubt_about(run.latest_pass())?.is_none()
        {
            identity += &restored_at.to_string();
        }
        let marker = sha256_hex(identity);
        let origin = run.and_then(|run| run.origin.as_ref());
        let lane = origin.filter(|_| target.is_empty()).map_or(target, |origin| &origin.channel);
        let added = self.change(
            "INSERT INTO outbox (run, pass, name, channel_kind, target, lane, origin, purpose, marker, body, ask,
                                 created_at, next_at, endpoint)
             VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, ?9, ?10, ?11, ?12, ?12, ?13) ON CONFLICT DO NOTHING",
            params![
                run.map_or(NO_RUN, |run| run.seq.0),
                run.map_or(0, |run| run.passes),
                name,
                kind,
                target,
                lane,
                to_json(&origin)?,
                purpose.to_string(),
                &marker[..32],
                to_json(body)?,
                ask,
                now,
                json_or_null(endpoint.as_ref())?
            ],
        )?;
        Ok(added == 1)
    }

    /// Replaces the body of the run's messages of that name in chats and errands, which are then edited at `send_at`.
    pub fn message_revise(&self, run: RunSeq, name: &str, body: &Body, send_at: Millis) -> Result<()> {
        self.change(
            "UPDATE outbox SET body = ?3, revision = revision + 1,
                 next_at = CASE WHEN state = 'sent' OR (state = 'pending' AND posted IS NOT NULL AND setbacks = 0
                                                        AND next_at > ?4) THEN ?4 ELSE next_at END,
                 state = CASE WHEN state = 'sent' THEN 'pending' ELSE state END
             WHERE run = ?1 AND name = ?2 AND body <> ?3 AND (endpoint IS NULL OR purpose = 'errand')",
            params![run.0, name, to_json(body)?, send_at],
        )
        .map(drop)
    }

    pub fn messages_of(&self, run: RunSeq) -> Result<Vec<Message>> {
        self.all(select_messages!("WHERE o.run = ?1 ORDER BY o.seq"), [run.0], read_message)
    }

    pub fn messages_named_like(&self, run: RunSeq, prefix: &str) -> Result<Vec<Message>> {
        let sql = select_messages!("WHERE o.run = ?1 AND o.name >= ?2 AND o.name < ?2 || '~' ORDER BY +o.seq");
        self.all(sql, params![run.0, prefix], read_message)
    }

    /// The first of the pass's deliveries that senders have given up on.
    pub fn message_undelivered(&self, pass: PassKey) -> Result<Option<Message>> {
        let sql = select_messages!(
            "WHERE o.run = ?1 AND o.pass = ?2 AND o.purpose = 'delivery' AND o.state IN ('failed', 'held')
             ORDER BY o.seq LIMIT 1"
        );
        self.first(sql, params![pass.run.0, pass.number], read_message)
    }

    /// On a person's word: sends again what senders have given up on in this pass, or takes it that what may have landed
    /// did. Returns how many there were.
    pub fn messages_requeue(&self, pass: PassKey, assume_landed: bool, now: Millis) -> Result<usize> {
        self.change(
            "UPDATE outbox SET state = CASE WHEN state = 'held' AND ?3 THEN 'sent' ELSE 'pending' END,
                 next_at = CASE WHEN state = 'held' AND ?3 THEN NULL ELSE ?4 END, setbacks = 0, error = NULL
             WHERE run = ?1 AND pass = ?2 AND purpose <> 'alerts' AND state IN ('failed', 'held')",
            params![pass.run.0, pass.number, assume_landed, now],
        )
    }

    /// The run whose messages are in this thread.
    pub fn thread_owner(&self, thread: &Posted) -> Result<Option<RunSeq>> {
        let sql = "SELECT run FROM outbox WHERE thread = ?1 ORDER BY seq LIMIT 1";
        self.first(sql, [to_json(thread)?], |row| row.get(0).map(RunSeq))
    }

    /// The threads of the latest `messages` messages that were added after `since`.
    pub fn threads_recent(&self, messages: u32, since: Millis) -> Result<Vec<Posted>> {
        let sql = "SELECT DISTINCT thread FROM outbox
                   WHERE seq > (SELECT max(seq) FROM outbox) - ?1 AND created_at > ?2 AND thread IS NOT NULL";
        self.all(sql, params![messages, since], |row| row.json(0))
    }
}

/// The operations of senders.
impl Tx<'_> {
    /// What to send next, of one run or of any: among what is due, anything else goes before a status.
    pub fn message_next(&self, run: Option<&RunId>, now: Millis) -> Result<Option<Message>> {
        // The `+` keeps the search among the run's own messages, instead of walking everyone's in order.
        let of_one = select_sendable!(
            "AND r.id = ?1 ORDER BY o.next_at > ?2 OR o.purpose = 'status', +o.next_at, o.seq LIMIT 1"
        );
        let urgent =
            select_sendable!("AND o.purpose <> 'status' AND o.next_at <= ?1 ORDER BY o.next_at, o.seq LIMIT 1");
        match run {
            Some(run) => self.first(of_one, params![run.as_str(), now], read_message),
            None => match self.first(urgent, [now], read_message)? {
                None => self.first(select_sendable!("ORDER BY o.next_at, o.seq LIMIT 1"), [], read_message),
                found => Ok(found),
            },
        }
    }

    /// Whether something that matters more than a status has just become ready in the same channel. One that has been
    /// ready for long has no sender.
    pub fn message_is_outranked(&self, message: &Message, now: Millis) -> Result<bool> {
        let sql = select_sendable!(
            "AND o.purpose <> 'status' AND o.next_at BETWEEN ?2 - 2000 AND ?2 AND o.state = 'pending' AND o.posted IS NULL
             AND o.lane = (SELECT lane FROM outbox WHERE seq = ?1) LIMIT 1"
        );
        Ok(self.first(sql, params![message.seq, now], |_| Ok(()))?.is_some())
    }

    /// When the pass's deliveries that are still on their way will next be looked at.
    pub fn deliveries_next_at(&self, pass: PassKey) -> Result<Option<Millis>> {
        let sql = "SELECT min(+next_at) FROM outbox WHERE run = ?1 AND pass = ?2 AND purpose = 'delivery'";
        self.one(sql, params![pass.run.0, pass.number], |row| row.get(0))
    }

    /// Whether senders have given up on a result or a question that has to come before this one.
    pub fn message_follows_a_failure(&self, message: &Message) -> Result<bool> {
        self.one(
            "SELECT EXISTS (SELECT 1 FROM outbox WHERE run = ?1 AND pass = ?2 AND seq < ?3 AND target = ?4
                 AND purpose IN ('delivery', 'hitl') AND state IN ('failed', 'held') AND posted IS NULL)",
            params![message.pass.run.0, message.pass.number, message.seq, message.to.target],
            |row| row.get(0),
        )
    }

    /// The thread that the run has opened for messages like this one.
    pub fn message_own_thread(&self, message: &Message, same_origin: bool) -> Result<Option<Posted>> {
        self.first(
            "SELECT thread FROM outbox WHERE run = ?1 AND channel_kind = ?2 AND target = ?3 AND seq < ?4
               AND purpose <> 'alerts' AND posted IS NOT NULL AND (origin = ?5 OR NOT ?6) ORDER BY seq LIMIT 1",
            params![
                message.pass.run.0,
                message.to.kind,
                message.to.target,
                message.seq,
                to_json(&message.origin)?,
                same_origin
            ],
            |row| row.json(0),
        )
    }

    /// The first of the run's messages to the same address that has landed.
    pub fn message_first_posted(&self, message: &Message) -> Result<Option<Posted>> {
        self.first(
            "SELECT posted FROM outbox WHERE run = ?1 AND channel_kind = ?2 AND target = ?3 AND posted IS NOT NULL
             ORDER BY seq LIMIT 1",
            params![message.pass.run.0, message.to.kind, message.to.target],
            |row| row.json(0),
        )
    }

    /// Stores the sender's view of the message, and keeps other senders off it until its `next_at`. False if one has
    /// stored theirs since it was read. A message that was revised meanwhile is still to be edited.
    pub fn message_save(&self, message: &mut Message, now: Millis) -> Result<bool> {
        let saved = self.change(
            "UPDATE outbox SET claims = claims + 1, setbacks = ?6, posted = ?7, error = ?8, deadline = ?10, thread = ?11,
                 progress = ?12,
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
                json_or_null(message.posted.as_ref())?,
                message.error,
                now,
                message.deadline,
                json_or_null(message.thread.as_ref())?,
                to_json(&message.progress)?
            ],
        )?;
        message.claims += u32::from(saved == 1);
        Ok(saved == 1)
    }

    /// Makes those behind an unposted message wait as long as it does, so that every search need not pass over them.
    pub fn messages_defer_followers(&self, message: &Message) -> Result<()> {
        self.change(
            "UPDATE outbox SET next_at = ?5
             WHERE run = ?1 AND seq > ?2 AND channel_kind = ?3 AND target = ?4 AND +next_at < ?5 AND posted IS NULL",
            params![message.pass.run.0, message.seq, message.to.kind, message.to.target, message.next_at],
        )
        .map(drop)
    }

    /// Makes this message wait, and those in its channel that are due for the same call. They keep their order.
    pub fn messages_defer_alike(&self, message: &Message, until: Millis, now: Millis) -> Result<()> {
        self.change(
            "UPDATE outbox SET next_at = ?2 WHERE next_at <= ?3 AND (seq = ?1 OR (
                 (lane, state, posted IS NULL) = (SELECT lane, state, posted IS NULL FROM outbox WHERE seq = ?1)
                 AND (purpose = 'status' OR ?4)))",
            params![message.seq, until, now, message.purpose != Purpose::Status],
        )
        .map(drop)
    }
}
