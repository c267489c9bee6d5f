//! Entering model calls in the ledger, each once.

use conduit_flow::{StationId, Usd};
use conduit_store::{Call, CallResult, Millis, Tx};

use crate::board::{Position, ROOT};
use crate::error::Result;
use crate::flusher::Paid;
use crate::ledger::Ledger;
use crate::pass::{Pass, Step};
use crate::report::describe_call;
use crate::station::Header;
use crate::visit::{Bill, Report, Setback};

impl Pass {
    pub fn book(
        &mut self,
        tx: &Tx,
        position: Position,
        bill: Bill,
        report: &Report,
        now: Millis,
        step: &mut Step,
    ) -> Result<()> {
        let Bill { call, receipt, outputs } = bill;
        let is_miss = matches!(report, Err(Setback::Miss { .. }));
        step.paid.push(Paid { outputs, receipt: receipt.filter(|_| report.is_ok() || is_miss) });
        let Some(call) = call else { return Ok(()) };
        self.book_call(
            tx,
            position,
            Call { result: if is_miss { CallResult::Missed } else { call.result }, ..call },
            now,
        )
    }

    pub fn book_call(&mut self, tx: &Tx, position: Position, call: Call, now: Millis) -> Result<()> {
        let station = self.board.card(position).station.clone();
        let is_harness = self.flow.station(&station).is_some_and(|it| it.work.profile().is_some());
        if (is_harness && tx.call_forget_blank(self.run.seq, &call.id)?)
            || (call.charge.usd > Usd(0) && tx.call_forget_unpriced(self.run.seq, &call.id)?)
        {
            self.ledger = Ledger::load(tx, &self.run, &self.flow)?;
        }
        self.enter_call(tx, position, &station, call, now)
    }

    /// Books the calls whose replies an earlier driver saved, in case it died before it could.
    pub fn book_saved(&mut self, tx: &Tx, saved: Vec<Header>, now: Millis) -> Result<()> {
        for Header { call, card, station } in saved {
            let position = self.board.find(&card).map_or(ROOT, |card| card.position);
            self.enter_call(tx, position, &station, call, now)?;
        }
        Ok(())
    }

    fn enter_call(&mut self, tx: &Tx, position: Position, station: &StationId, call: Call, now: Millis) -> Result<()> {
        if tx.call_record(&self.run, position, station, &call, now)? {
            self.ledger.add(&self.flow, position, station, call.charge);
            self.count_cost(tx, position, station, call.charge.usd, now)?;
            let detail = describe_call(&call);
            self.board.note(now, "model_call", Some(position), detail).call = Some(Box::new(call));
        }
        Ok(())
    }
}
