//! Finding what has aged, and deleting it. What may go, and when, is the engine's to say.

use std::path::Path;

use rusqlite::types::{FromSql, FromSqlError, FromSqlResult, ValueRef};
use rusqlite::{Row, params};

use crate::Millis;
use crate::database::{Result, Tx};
use crate::events::EventRow;
use crate::flows::SourceHash;
use crate::outbox::NO_RUN;
use crate::passes::PassKey;
use crate::runs::{Run, RunSeq};
use crate::spend::DAY_MS;

const PAGE_ROWS: u32 = 128;

/// Holds for a message that nobody will send or ask about. A status or an alert that was held is never sent again.
macro_rules! is_settled {
    () => {
        "(state IN ('sent', 'failed') OR (state = 'held' AND purpose IN ('status', 'alerts', 'errand')))"
    };
}

/// How far retention has got with a pass.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, strum::FromRepr)]
#[repr(u8)]
pub enum Stage {
    Whole,
    /// Its journal has been packed.
    Compacted,
    /// Its files are gone.
    Cleared,
    /// So are its cards, payloads and messages.
    Emptied,
    /// So is its journal, which leaves only the ids of its events.
    KeysOnly,
    Forgotten,
}

impl FromSql for Stage {
    fn column_result(value: ValueRef) -> FromSqlResult<Self> {
        Self::from_repr(u8::column_result(value)?).ok_or(FromSqlError::InvalidType)
    }
}

/// A pass or an event of a run, or the run itself, and a place in a listing by age.
#[derive(Clone, Copy)]
pub struct Aged {
    pub since: Millis,
    pub run: RunSeq,
    /// The pass's number, or the event's `seq`.
    item: i64,
}

impl Aged {
    pub const START: Self = Self { since: Millis::MIN, run: RunSeq(0), item: 0 };

    pub fn pass(&self) -> PassKey {
        PassKey { run: self.run, number: self.item as u32 }
    }
}

fn read_aged(row: &Row) -> rusqlite::Result<Aged> {
    Ok(Aged { since: row.get(0)?, run: RunSeq(row.get(1)?), item: row.get(2)? })
}

/// Each listing gives a page of what follows `after` and is no later than `until`, oldest first.
impl Tx<'_> {
    pub fn passes_aged(&self, stage: Stage, after: Aged, until: Millis) -> Result<Vec<Aged>> {
        let sql = "SELECT ended_at, run, pass FROM passes
                   WHERE stage = ?6 AND (ended_at, run, pass) > (?1, ?2, ?3) AND ended_at <= ?4
                   ORDER BY ended_at, run, pass LIMIT ?5";
        self.all(sql, params![after.since, after.run.0, after.item, until, PAGE_ROWS, stage as u8], read_aged)
    }

    /// Those that no pass has covered, or is going to.
    pub fn events_aged(&self, after: Aged, until: Millis) -> Result<Vec<Aged>> {
        let sql = "SELECT received_at, run, seq FROM ingress_events
                   WHERE NOT waiting AND spawn_state <> 'spawned' AND (received_at, seq) > (?1, ?2) AND received_at <= ?3
                   ORDER BY received_at, seq LIMIT ?4";
        self.all(sql, params![after.since, after.item, until, PAGE_ROWS], read_aged)
    }

    /// Those that have lost a pass or an event, and so may have nothing left. A one-off is the run of a single event.
    pub fn runs_aged(&self, one_offs: bool, after: Aged, until: Millis) -> Result<Vec<Aged>> {
        let sql = "SELECT idle_since, seq, 0 FROM runs
                   WHERE (run_key IS NULL AND managed) = ?5 AND (idle_since, seq) > (?1, ?2) AND idle_since <= ?3
                   ORDER BY idle_since, seq LIMIT ?4";
        self.all(sql, params![after.since, after.run.0, until, PAGE_ROWS, one_offs], read_aged)
    }
}

impl Tx<'_> {
    pub fn pass_stage(&self, pass: PassKey) -> Result<Stage> {
        let sql = "SELECT stage FROM passes WHERE run = ?1 AND pass = ?2";
        Ok(self.first(sql, params![pass.run.0, pass.number], |row| row.get(0))?.unwrap_or(Stage::Forgotten))
    }

    /// The run's passes that have yet to reach `stage`.
    pub fn passes_short_of(&self, run: RunSeq, stage: Stage) -> Result<Vec<u32>> {
        let sql = "SELECT pass FROM passes WHERE run = ?1 AND +stage < ?2 ORDER BY pass";
        self.all(sql, params![run.0, stage as u8], |row| row.get(0))
    }

    /// False if the pass has ended again since it was listed.
    pub fn pass_is_as_listed(&self, aged: &Aged) -> Result<bool> {
        let sql = "SELECT EXISTS (SELECT 1 FROM passes WHERE run = ?1 AND pass = ?2 AND ended_at = ?3)";
        self.one(sql, [aged.run.0, aged.item, aged.since], |row| row.get(0))
    }

    /// Whether a message of the run, or of that pass of it, is unsent or of unknown outcome.
    pub fn messages_are_owed(&self, run: RunSeq, pass: Option<u32>) -> Result<bool> {
        let sql = concat!(
            "SELECT EXISTS (SELECT 1 FROM outbox WHERE run = ?1 AND pass = coalesce(?2, pass) AND NOT ",
            is_settled!(),
            ")"
        );
        self.one(sql, params![run.0, pass], |row| row.get(0))
    }

    pub fn event_has_payload(&self, event: &EventRow) -> Result<bool> {
        let sql = "SELECT EXISTS (SELECT 1 FROM ingress_events e JOIN event_payloads p ON p.event = e.seq
                   WHERE e.event_id = ?1 AND e.flow = ?2)";
        self.one(sql, [event.event_id.as_str(), event.flow.as_str()], |row| row.get(0))
    }

    /// Deletes the rows that a pass at `stage` no longer has.
    pub fn pass_advance(&self, aged: &Aged, stage: Stage) -> Result<()> {
        let deletions: &[&str] = match stage {
            Stage::Emptied => &[
                "DELETE FROM event_payloads WHERE event IN (SELECT event FROM run_pass_events WHERE run = ?1 AND pass = ?2)",
                "DELETE FROM pass_inputs WHERE run = ?1 AND pass = ?2",
                "DELETE FROM cards WHERE run = ?1 AND pass = ?2",
                "DELETE FROM station_outputs WHERE run = ?1 AND pass = ?2",
                "DELETE FROM asks WHERE run = ?1 AND pass = ?2",
                "DELETE FROM intents WHERE run = ?1
                   AND updated_at < (SELECT ended_at FROM passes WHERE run = ?1 AND pass = ?2)",
                // The next pass's status is first posted while that is only queued.
                concat!("DELETE FROM outbox WHERE run = ?1 AND pass <= ?2 AND name <> 'status/' || (?2 + 1) AND ", is_settled!()),
            ],
            Stage::Forgotten => &[
                "DELETE FROM ingress_events WHERE +run = ?1
                   AND event_id IN (SELECT event_id FROM run_pass_events WHERE run = ?1 AND pass = ?2 AND event IS NOT NULL)",
                // One that came after a pass by hand had covered it is left to age like any that no pass has.
                "UPDATE ingress_events SET spawn_state = 'cancelled', error = 'a pass by hand had covered it'
                 WHERE +run = ?1 AND event_id IN (SELECT event_id FROM run_pass_events WHERE run = ?1 AND pass = ?2)",
                "DELETE FROM run_pass_events WHERE run = ?1 AND pass = ?2",
                "DELETE FROM passes WHERE run = ?1 AND pass = ?2",
            ],
            Stage::Whole | Stage::Compacted | Stage::Cleared | Stage::KeysOnly => &[],
        };
        deletions.iter().try_for_each(|sql| self.change(sql, [aged.run.0, aged.item]).map(drop))?;
        match stage {
            Stage::Emptied => self.spend_sum_up(aged.pass())?,
            Stage::Forgotten => return self.run_note_idle(aged),
            _ => {}
        }
        let sql = "UPDATE passes SET stage = ?3 WHERE run = ?1 AND pass = ?2";
        self.change(sql, params![aged.run.0, aged.item, stage as u8]).map(drop)
    }

    /// Does nothing to one that has been replayed since it was listed.
    pub fn event_forget(&self, aged: &Aged) -> Result<()> {
        let sql = "DELETE FROM ingress_events WHERE seq = ?1 AND NOT waiting AND spawn_state <> 'spawned'";
        if self.change(sql, [aged.item])? == 1 {
            self.change("DELETE FROM event_payloads WHERE event = ?1", [aged.item])?;
            self.run_note_idle(aged)?;
        }
        Ok(())
    }

    fn run_note_idle(&self, aged: &Aged) -> Result<()> {
        let sql = "UPDATE runs SET idle_since = ?2 WHERE seq = ?1 AND (idle_since IS NULL OR idle_since < ?2)";
        self.change(sql, [aged.run.0, aged.since]).map(drop)
    }

    /// Whether the run still has a pass or an event.
    pub fn run_has_remains(&self, run: RunSeq) -> Result<bool> {
        let sql = "SELECT EXISTS (SELECT 1 FROM passes WHERE run = ?1) OR EXISTS (
                       SELECT 1 FROM ingress_events WHERE run = ?1 AND NOT waiting AND spawn_state <> 'spawned')";
        self.one(sql, [run.0], |row| row.get(0))
    }

    pub fn run_forget(&self, run: &Run) -> Result<()> {
        self.spend_disown(run.seq)?;
        for table in ["outbox", "intents", "active_workers", "doubts"] {
            self.change(&format!("DELETE FROM {table} WHERE run = ?1"), [run.seq.0])?;
        }
        self.change("DELETE FROM tickets WHERE run_id = ?1 AND presence <> 'listed'", [run.id.as_str()])?;
        self.fact_forget(&format!("begun/{}", run.id))?;
        self.fact_forget(&crate::dealings::fact_name(&run.id))?;
        self.change("DELETE FROM runs WHERE seq = ?1", [run.seq.0]).map(drop)
    }

    /// Returns whether there may be more.
    pub fn replies_forget(&self, until: Millis) -> Result<bool> {
        let sql = "DELETE FROM handled_replies
                   WHERE reply IN (SELECT reply FROM handled_replies WHERE handled_at <= ?1 LIMIT ?2)";
        Ok(self.change(sql, params![until, PAGE_ROWS])? > 0)
    }

    /// The listener's own, which belong to no run.
    pub fn messages_forget_runless(&self, until: Millis) -> Result<()> {
        let sql = concat!("DELETE FROM outbox WHERE run = ?1 AND created_at <= ?2 AND ", is_settled!());
        self.change(sql, [NO_RUN, until]).map(drop)
    }

    pub fn days_forget(&self, before: Millis) -> Result<()> {
        self.change("DELETE FROM daily_spend WHERE day < ?1", [before / DAY_MS]).map(drop)
    }

    /// The flow sources that nothing is served from or bound to. Reads every pass.
    pub fn sources_unused(&self) -> Result<Vec<SourceHash>> {
        let sql = "SELECT hash FROM flow_sources EXCEPT SELECT source_hash FROM served_flows
                   EXCEPT SELECT source_hash FROM passes";
        self.all(sql, [], |row| row.get(0).map(SourceHash))
    }

    pub fn sources_forget_unused(&self) -> Result<()> {
        let forget = |hash: &SourceHash| self.change("DELETE FROM flow_sources WHERE hash = ?1", [&hash.0]).map(drop);
        self.sources_unused()?.iter().try_for_each(forget)
    }

    pub fn bytes_in_use(&self) -> Result<u64> {
        let sql = "SELECT (page_count - freelist_count) * page_size FROM pragma_page_count, pragma_freelist_count, pragma_page_size";
        self.one(sql, [], |row| row.get(0).map(i64::unsigned_abs))
    }

    /// Gives some free pages back to the file system, if more than a quarter are free. Returns whether it did.
    pub fn shrink(&self) -> Result<bool> {
        let sql = "SELECT freelist_count * 4 > page_count FROM pragma_page_count, pragma_freelist_count";
        let is_sparse: bool = self.one(sql, [], |row| row.get(0))?;
        Ok(is_sparse && !self.all("PRAGMA incremental_vacuum(256)", [], |_| Ok(()))?.is_empty())
    }
}

/// Deletes a tree without following its links, whatever the permissions of its directories.
pub fn remove_tree(path: &Path) -> std::io::Result<()> {
    use std::os::unix::fs::PermissionsExt;
    match std::fs::remove_dir_all(path) {
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => return Ok(()),
        Err(error) if error.kind() == std::io::ErrorKind::PermissionDenied => {}
        done => return done,
    }
    let mut dirs = vec![path.to_owned()];
    while let Some(dir) = dirs.pop() {
        // One that cannot be opened up is reported by the removal.
        let _ = std::fs::set_permissions(&dir, std::fs::Permissions::from_mode(0o700));
        let entries = std::fs::read_dir(&dir).into_iter().flatten().flatten();
        dirs.extend(entries.filter(|it| it.file_type().is_ok_and(|kind| kind.is_dir())).map(|it| it.path()));
    }
    std::fs::remove_dir_all(path)
}
