//! Runs: their place in the queue, their lease, and what has been asked of them.

use std::path::{Path, PathBuf};
use std::time::Duration;

use conduit_flow::{FlowName, Limit};
use rusqlite::{Row, params};

use crate::Millis;
use crate::columns::{Columns, to_json};
use crate::database::{Result, StoreError, Tx};
use crate::ids::RunId;
use crate::message::Origin;
use crate::passes::PassKey;

/// A run's number in this store. Rows refer to it because, unlike the id, it keeps their indexes in arrival order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RunSeq(pub(crate) i64);

/// Grows with each driver, so that a replaced one can no longer write.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fence(i64);

impl std::fmt::Display for Fence {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.fmt(f)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display, strum::EnumString, serde::Serialize)]
#[strum(serialize_all = "snake_case")]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    Complete,
    Scrapped,
    /// The flow gave up: a loop ran out, or a failure was routed to the end.
    Escalated,
    Cancelled,
    /// A card waits for a person.
    Held,
    /// Waiting for a provider, or for a daily cap to lapse.
    Parked,
    /// Stopped with work left, which `resume` would finish.
    Halted,
}

impl Outcome {
    /// Whether another pass may follow.
    pub fn concludes(self) -> bool {
        matches!(self, Outcome::Complete | Outcome::Scrapped | Outcome::Escalated | Outcome::Cancelled)
    }
}

/// What a run's driver has been asked to do. A later variant overrides an earlier one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, strum::Display, strum::EnumString)]
#[strum(serialize_all = "snake_case")]
pub enum Request {
    /// Make way for a newer event.
    Supersede,
    Retry,
    /// Retry, but count each held effect as having happened.
    AssumeDone,
    /// Stop, because an event matched `cancel_when`.
    Withdraw,
    /// Stop, because the ticket has left its active states or its gates.
    Recall,
    /// Give up on a held pass.
    Scrap,
    Cancel,
}

impl Request {
    pub fn stops(self) -> bool {
        matches!(self, Request::Supersede | Request::Withdraw | Request::Recall | Request::Scrap | Request::Cancel)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Run {
    pub seq: RunSeq,
    pub id: RunId,
    pub flow: FlowName,
    /// Started by the listener, which therefore keeps it going.
    pub managed: bool,
    pub run_key: Option<Vec<String>>,
    pub in_place_root: Option<PathBuf>,
    pub workspace: Option<PathBuf>,
    /// Where the latest pass was asked for, if that was in a chat.
    pub origin: Option<Origin>,
    pub created_at: Millis,
    pub passes: u32,
    /// The latest pass has not concluded.
    pub pass_open: bool,
    /// How much of the wall-clock budget the latest pass has used.
    pub driven_ms: Millis,
    pub outcome: Option<Outcome>,
    pub reason: Option<String>,
    /// When the listener should drive it. Stays set while it is driven, so that a crash leaves it in the queue.
    pub due_at: Option<Millis>,
    pub fence: Fence,
    /// Set from when a driver attaches until it lets go or is found dead.
    pub lease_until: Option<Millis>,
    pub request: Option<Request>,
    /// Kernels that have died since the run last made progress.
    pub failures: u32,
    /// Set while it has let go to wait until then.
    pub release_at: Option<Millis>,
    pub allowance: Allowance,
    /// Its workspace is to be removed once no pass is open.
    pub vacates: bool,
}

/// Budgets that a person has given a run, in place of its flow's.
#[derive(Clone, Copy, Debug, Default, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct Allowance {
    pub spend: Limit,
    pub wall_clock: Option<Duration>,
}

impl Allowance {
    /// Takes from `other` what this leaves unset.
    pub fn or(self, other: Self) -> Self {
        Self { spend: self.spend.or(other.spend), wall_clock: self.wall_clock.or(other.wall_clock) }
    }
}

pub struct NewRun<'a> {
    pub id: &'a RunId,
    pub flow: &'a FlowName,
    pub run_key: Option<&'a [String]>,
    pub in_place_root: Option<&'a Path>,
    pub origin: Option<&'a Origin>,
    /// A managed run is due at once.
    pub managed: bool,
    pub now: Millis,
}

macro_rules! select_runs {
    ($rest:literal) => {
        concat!(
            "SELECT seq, id, flow, managed, run_key, in_place_root, workspace, created_at, passes, pass_open, driven_ms,
                    outcome, reason, due_at, fence, lease_until, request, failures, origin, release_at, allowance,
                    vacates
             FROM runs ",
            $rest
        )
    };
}

fn read_run(row: &Row) -> rusqlite::Result<Run> {
    Ok(Run {
        seq: RunSeq(row.get(0)?),
        id: row.parsed(1)?,
        flow: row.parsed(2)?,
        managed: row.get(3)?,
        run_key: row.json(4)?,
        in_place_root: row.parsed_or_null(5)?,
        workspace: row.parsed_or_null(6)?,
        created_at: row.get(7)?,
        passes: row.get(8)?,
        pass_open: row.get(9)?,
        driven_ms: row.get(10)?,
        outcome: row.parsed_or_null(11)?,
        reason: row.get(12)?,
        due_at: row.get(13)?,
        fence: Fence(row.get(14)?),
        lease_until: row.get(15)?,
        request: row.parsed_or_null(16)?,
        failures: row.get(17)?,
        origin: row.json(18)?,
        release_at: row.get(19)?,
        allowance: row.json::<Option<_>>(20)?.unwrap_or_default(),
        vacates: row.get(21)?,
    })
}

impl Run {
    /// Makes this the row of a run with a new driver.
    pub fn take_lease(&mut self, until: Millis) {
        (self.fence, self.lease_until) = (Fence(self.fence.0 + 1), Some(until));
    }

    pub fn latest_pass(&self) -> PassKey {
        PassKey { run: self.seq, number: self.passes }
    }

    pub fn ask(&mut self, request: Request) {
        self.request = self.request.max(Some(request));
    }

    /// Queues a managed run, keeping its place or its backoff if it has one. A wait for a provider is cut short, since
    /// whatever has come may not need the provider.
    pub fn mark_due(&mut self, now: Millis) {
        self.due_at = self.due_at.filter(|at| self.release_at.is_none() || *at < now).or(self.managed.then_some(now));
    }
}

impl Tx<'_> {
    pub fn run_insert(&self, run: &NewRun) -> Result<RunSeq> {
        self.insert(
            "INSERT INTO runs (id, flow, managed, run_key, in_place_root, created_at, due_at, origin)
             VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8)",
            params![
                run.id.as_str(),
                run.flow.as_str(),
                run.managed,
                run.run_key.as_ref().map(to_json).transpose()?,
                run.in_place_root.map(Path::to_string_lossy),
                run.now,
                run.managed.then_some(run.now),
                run.origin.map(to_json).transpose()?
            ],
        )
        .map(RunSeq)
    }

    pub fn run_find(&self, id: &RunId) -> Result<Option<Run>> {
        self.first(select_runs!("WHERE id = ?1"), [id.as_str()], read_run)
    }

    pub fn run_get(&self, seq: RunSeq) -> Result<Run> {
        self.one(select_runs!("WHERE seq = ?1"), [seq.0], read_run)
    }

    /// The run as it is now, unless another driver has attached since `held` was read.
    pub fn run_reload(&self, held: &Run) -> Result<Run> {
        Some(self.run_get(held.seq)?).filter(|run| run.fence == held.fence).ok_or(StoreError::Fenced(held.id.clone()))
    }

    /// Stores a run that was read, and then changed, in this transaction.
    pub fn run_save(&self, run: &Run) -> Result<()> {
        self.change(
            "UPDATE runs SET managed = ?2, workspace = ?3, passes = ?4, pass_open = ?5, driven_ms = ?6, outcome = ?7,
                             reason = ?8, due_at = ?9, fence = ?10, lease_until = ?11, request = ?12, failures = ?13,
                             origin = ?14, release_at = ?15, allowance = ?16, vacates = ?17
             WHERE seq = ?1",
            params![
                run.seq.0,
                run.managed,
                run.workspace.as_deref().map(Path::to_string_lossy),
                run.passes,
                run.pass_open,
                run.driven_ms,
                run.outcome.map(|outcome| outcome.to_string()),
                run.reason,
                run.due_at,
                run.fence.0,
                run.lease_until,
                run.request.map(|request| request.to_string()),
                run.failures,
                run.origin.as_ref().map(to_json).transpose()?,
                run.release_at,
                (run.allowance != Allowance::default()).then(|| to_json(&run.allowance)).transpose()?,
                run.vacates
            ],
        )
        .map(drop)
    }

    /// Has the flow's parked runs look again at what they wait for.
    pub(crate) fn runs_unpark(&self, flow: &FlowName, now: Millis) -> Result<()> {
        let sql = "UPDATE runs SET due_at = ?2 WHERE flow = ?1 AND due_at > ?2 AND outcome = 'parked'";
        self.change(sql, params![flow.as_str(), now]).map(drop)
    }

    /// The head of a flow's queue, including runs that are being driven or are not due yet.
    pub fn runs_queued(&self, flow: &FlowName, limit: u32) -> Result<Vec<Run>> {
        let sql = select_runs!("WHERE flow = ?1 AND due_at IS NOT NULL ORDER BY due_at, seq LIMIT ?2");
        self.all(sql, params![flow.as_str(), limit], read_run)
    }

    /// How many of a flow's runs have a slot or want one now, counted no further than `limit`.
    pub fn runs_queued_count(&self, flow: &FlowName, limit: u32, now: Millis) -> Result<u32> {
        let sql = "SELECT count(*) FROM (SELECT 1 FROM runs WHERE flow = ?1 AND due_at <= ?3 LIMIT ?2) AS head";
        self.one(sql, params![flow.as_str(), limit, now], |row| row.get(0))
    }

    pub fn workspaces_of(&self, flow: &FlowName) -> Result<Vec<PathBuf>> {
        let sql = "SELECT workspace FROM runs WHERE flow = ?1 AND workspace IS NOT NULL";
        self.all(sql, [flow.as_str()], |row| row.parsed(0))
    }

    pub fn runs_leased(&self) -> Result<Vec<Run>> {
        self.all(select_runs!("WHERE lease_until IS NOT NULL"), [], read_run)
    }

    /// The last `limit` runs, oldest first.
    pub fn runs_each<E: From<StoreError>>(&self, limit: u32, visit: impl FnMut(Run) -> Result<(), E>) -> Result<(), E> {
        let sql = select_runs!(
            "WHERE seq > coalesce((SELECT seq FROM runs ORDER BY seq DESC LIMIT 1 OFFSET ?1), 0) ORDER BY seq"
        );
        self.each(sql, [limit], read_run, visit)
    }
}
