//! Concluded passes in the order of their ends, for whoever exports each one.

use conduit_flow::FlowName;
use rusqlite::params;
use serde::{Deserialize, Serialize};

use crate::Millis;
use crate::columns::Columns;
use crate::database::{Result, Tx};
use crate::ids::RunId;
use crate::passes::PassKey;
use crate::runs::{Outcome, RunSeq};

/// A place in that order.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Watermark {
    ended_at: Millis,
    run: i64,
    pass: u32,
}

impl Watermark {
    /// Before every pass that ends at `moment` or later.
    pub fn at(moment: Millis) -> Self {
        Self { ended_at: moment, run: 0, pass: 0 }
    }
}

pub struct ConcludedPass {
    pub key: PassKey,
    pub run_id: RunId,
    pub run_created_at: Millis,
    pub flow: FlowName,
    pub started_at: Millis,
    pub ended_at: Millis,
    pub outcome: Outcome,
}

impl ConcludedPass {
    pub fn watermark(&self) -> Watermark {
        Watermark { ended_at: self.ended_at, run: self.key.run.0, pass: self.key.number }
    }
}

impl Tx<'_> {
    /// The first `limit` passes past `after` that ended before `before`.
    pub fn passes_concluded(&self, after: Watermark, before: Millis, limit: u32) -> Result<Vec<ConcludedPass>> {
        self.all(
            "SELECT p.run, p.pass, r.id, r.created_at, r.flow, p.started_at, p.ended_at, p.outcome
             FROM passes p JOIN runs r ON r.seq = p.run
             WHERE p.ended_at >= ?1 AND p.ended_at < ?4 AND (p.ended_at, p.run, p.pass) > (?1, ?2, ?3)
               AND p.outcome IN ('complete', 'scrapped', 'escalated', 'cancelled')
             ORDER BY p.ended_at, p.run, p.pass LIMIT ?5",
            params![after.ended_at, after.run, after.pass, before, limit],
            |row| {
                Ok(ConcludedPass {
                    key: PassKey { run: RunSeq(row.get(0)?), number: row.get(1)? },
                    run_id: row.parsed(2)?,
                    run_created_at: row.get(3)?,
                    flow: row.parsed(4)?,
                    started_at: row.get(5)?,
                    ended_at: row.get(6)?,
                    outcome: row.parsed(7)?,
                })
            },
        )
    }
}
