//! The ledger of model calls, from which budgets and costs are read.

use conduit_flow::{Charge, FlowName, StationId, Usd};
use rusqlite::{Row, params};
use serde::{Deserialize, Serialize};

use crate::Millis;
use crate::columns::Columns;
use crate::database::{Result, Tx};
use crate::passes::PassKey;
use crate::runs::{Run, RunSeq};

pub const DAY_MS: Millis = 86_400_000;

/// The tokens of one call, or of several. No token is in two of the counts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Usage {
    pub input_tokens: u64,
    pub cache_read_tokens: u64,
    pub cache_write_tokens: u64,
    pub output_tokens: u64,
}

impl std::ops::Add for Usage {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        self.combine(other, u64::saturating_add)
    }
}

impl Usage {
    /// What has been added to a running total.
    pub fn since(self, earlier: Self) -> Self {
        self.combine(earlier, u64::saturating_sub)
    }

    fn combine(self, other: Self, by: fn(u64, u64) -> u64) -> Self {
        Self {
            input_tokens: by(self.input_tokens, other.input_tokens),
            cache_read_tokens: by(self.cache_read_tokens, other.cache_read_tokens),
            cache_write_tokens: by(self.cache_write_tokens, other.cache_write_tokens),
            output_tokens: by(self.output_tokens, other.output_tokens),
        }
    }

    pub fn total(self) -> u64 {
        self.input_tokens + self.cache_read_tokens + self.cache_write_tokens + self.output_tokens
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Call {
    /// A reply that is used again after a crash keeps it, and so is counted once.
    pub id: String,
    pub provider: String,
    pub model: String,
    pub result: CallResult,
    pub duration_ms: Millis,
    pub usage: Option<Usage>,
    pub cost_usd: Option<Usd>,
    /// Estimated where the provider said nothing, so that silence cannot get round a budget.
    pub charge: Charge,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display, Serialize, Deserialize)]
#[strum(serialize_all = "snake_case")]
#[serde(rename_all = "snake_case")]
pub enum CallResult {
    Used,
    /// The reply was of no use.
    Missed,
    /// It timed out or was abandoned, and may have been billed.
    Unanswered,
}

/// A sum over calls. One that was answered without a figure makes that figure unknown.
#[derive(Clone, Debug, Default)]
pub struct Spend {
    pub calls: u32,
    pub parse_misses: u32,
    pub unanswered: u32,
    pub usage: Option<Usage>,
    pub cost_usd: Option<Usd>,
    /// As budgets count them.
    pub charged_tokens: u64,
}

#[derive(Debug)]
pub struct StationSpend {
    pub flow: FlowName,
    pub station: StationId,
    pub model: String,
    pub spend: Spend,
}

/// In the order of `pruned_spend`'s columns.
const SUMS: [&str; 12] = [
    "calls",
    "misses",
    "unanswered",
    "counted",
    "input_tokens",
    "cache_read_tokens",
    "cache_write_tokens",
    "output_tokens",
    "priced",
    "cost_nanos",
    "charged_tokens",
    "charged_nanos",
];

macro_rules! select_spend {
    ($rest:literal) => {
        concat!(
            "SELECT coalesce(sum(calls), 0), coalesce(sum(misses), 0), coalesce(sum(unanswered), 0),
                    coalesce(sum(counted), 0), sum(input_tokens), sum(cache_read_tokens), sum(cache_write_tokens),
                    sum(output_tokens), coalesce(sum(priced), 0), sum(cost_nanos), sum(charged_tokens)",
            $rest
        )
    };
}

fn read_spend(row: &Row) -> rusqlite::Result<Spend> {
    let (calls, unanswered): (u32, u32) = (row.get(0)?, row.get(2)?);
    let is_known = |count| row.get::<_, u32>(count).map(|known| known > 0 && known == calls - unanswered);
    let sum = |index| row.get::<_, Option<i64>>(index).map(Option::unwrap_or_default);
    let tokens = |index| sum(index).map(i64::unsigned_abs);
    let (input_tokens, output_tokens) = (tokens(4)?, tokens(7)?);
    let usage = Usage { input_tokens, cache_read_tokens: tokens(5)?, cache_write_tokens: tokens(6)?, output_tokens };
    let (usage, cost_usd) = (is_known(3)?.then_some(usage), is_known(8)?.then_some(Usd(sum(9)?)));
    Ok(Spend { calls, parse_misses: row.get(1)?, unanswered, usage, cost_usd, charged_tokens: tokens(10)? })
}

fn read_charge(row: &Row) -> rusqlite::Result<Charge> {
    Ok(Charge { tokens: row.get::<_, i64>(0)?.unsigned_abs(), usd: Usd(row.get(1)?) })
}

impl Tx<'_> {
    /// Takes back a call that had no price, so that it can be recorded with one.
    pub fn call_forget_unpriced(&self, run: RunSeq, id: &str) -> Result<bool> {
        let sql = "DELETE FROM model_calls WHERE run = ?1 AND id = ?2 AND cost_nanos IS NULL AND charged_nanos = 0";
        Ok(self.change(sql, params![run.0, id])? == 1)
    }

    /// Takes out a blank that has stood for a call, so that the call can be recorded. False if there is none.
    pub fn call_forget_blank(&self, run: RunSeq, id: &str) -> Result<bool> {
        let sql = "DELETE FROM model_calls WHERE run = ?1 AND id = ?2 AND result = ?3 AND charged_nanos = 0";
        Ok(self.change(sql, params![run.0, id, CallResult::Unanswered.to_string()])? == 1)
    }

    /// False if the call is already in the ledger.
    pub fn call_record(&self, run: &Run, card: u32, station: &StationId, call: &Call, now: Millis) -> Result<bool> {
        let tokens = |count: fn(Usage) -> u64| call.usage.map(|usage| count(usage).cast_signed());
        let added = self.change(
            "INSERT INTO model_calls VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, ?9, ?10, ?11, ?12, ?13, ?14, ?15, ?16, ?17)
             ON CONFLICT DO NOTHING",
            params![
                run.seq.0,
                call.id,
                run.passes,
                card,
                station.as_str(),
                call.provider,
                call.model,
                call.result.to_string(),
                now,
                call.duration_ms,
                tokens(|usage| usage.input_tokens),
                tokens(|usage| usage.cache_read_tokens),
                tokens(|usage| usage.cache_write_tokens),
                tokens(|usage| usage.output_tokens),
                call.cost_usd.map(|cost| cost.0),
                call.charge.tokens.cast_signed(),
                call.charge.usd.0
            ],
        )? == 1;
        if added {
            self.change(
                "INSERT INTO daily_spend VALUES (?1, ?2, ?3)
                 ON CONFLICT (day, flow) DO UPDATE SET charged_nanos = daily_spend.charged_nanos + ?3",
                params![now / DAY_MS, run.flow.as_str(), call.charge.usd.0],
            )?;
        }
        Ok(added)
    }

    pub fn charge_of_run(&self, run: RunSeq) -> Result<Charge> {
        let sql =
            "SELECT coalesce(sum(charged_tokens), 0), coalesce(sum(charged_nanos), 0) FROM all_spend WHERE run = ?1";
        self.one(sql, [run.0], read_charge)
    }

    /// For each card and station.
    pub fn charges_of_pass(&self, pass: PassKey) -> Result<Vec<(u32, StationId, Charge)>> {
        let sql = "SELECT sum(charged_tokens), sum(charged_nanos), card, station FROM model_calls
                   WHERE run = ?1 AND pass = ?2 GROUP BY card, station";
        self.all(sql, params![pass.run.0, pass.number], |row| Ok((row.get(2)?, row.parsed(3)?, read_charge(row)?)))
    }

    /// Since midnight UTC, of one flow or of all.
    pub fn charge_of_day(&self, flow: Option<&FlowName>, now: Millis) -> Result<Usd> {
        let sql =
            "SELECT coalesce(sum(charged_nanos), 0) FROM daily_spend WHERE day = ?1 AND flow = coalesce(?2, flow)";
        self.one(sql, params![now / DAY_MS, flow.map(FlowName::as_str)], |row| row.get(0).map(Usd))
    }

    /// Replaces the pass's calls by their sums.
    pub(crate) fn spend_sum_up(&self, pass: PassKey) -> Result<()> {
        if self.first("SELECT 1 FROM model_calls WHERE run = ?1", [pass.run.0], |_| Ok(()))?.is_some() {
            self.spend_add(pass, pass.run)?;
            self.change("DELETE FROM model_calls WHERE run = ?1 AND pass = ?2", params![pass.run.0, pass.number])?;
        }
        Ok(())
    }

    /// Keeps the run's sums only as part of the home's.
    pub(crate) fn spend_disown(&self, run: RunSeq) -> Result<()> {
        self.spend_add(PassKey { run, number: 0 }, RunSeq(0))?;
        self.change("DELETE FROM pruned_spend WHERE run = ?1", [run.0]).map(drop)
    }

    fn spend_add(&self, from: PassKey, to: RunSeq) -> Result<()> {
        let sums = SUMS.map(|name| format!("sum({name})")).join(", ");
        let additions = SUMS.map(|name| format!("{name} = pruned_spend.{name} + excluded.{name}")).join(", ");
        let sql = format!(
            "INSERT INTO pruned_spend SELECT ?3, flow, station, model, min(first_at), {sums} FROM all_spend
             WHERE run = ?1 AND pass = ?2 GROUP BY flow, station, model
             ON CONFLICT (run, flow, station, model) DO UPDATE SET {additions}"
        );
        self.change(&sql, params![from.run.0, from.number, to.0]).map(drop)
    }

    /// Of one run, or of all.
    pub fn spend(&self, run: Option<RunSeq>) -> Result<Spend> {
        self.one(select_spend!(" FROM all_spend WHERE run BETWEEN ?1 AND ?2"), range_of(run), read_spend)
    }

    /// Each flow's stations in the order in which they first called.
    pub fn spend_by_station(&self, run: Option<RunSeq>) -> Result<Vec<StationSpend>> {
        let sql = select_spend!(
            ", flow, station, model FROM all_spend WHERE run BETWEEN ?1 AND ?2
             GROUP BY flow, station, model ORDER BY flow, min(first_at), min(id)"
        );
        self.all(sql, range_of(run), |row| {
            Ok(StationSpend {
                flow: row.parsed(11)?,
                station: row.parsed(12)?,
                model: row.get(13)?,
                spend: read_spend(row)?,
            })
        })
    }
}

fn range_of(run: Option<RunSeq>) -> [i64; 2] {
    run.map_or([0, i64::MAX], |run| [run.0; 2])
}
