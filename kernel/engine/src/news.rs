//! What an agent says while it works: its calls are booked as it makes them, and it asks before it makes another.

use std::sync::Arc;
use std::sync::mpsc::Sender;

use conduit_store::{Millis, Tx, millis};

use crate::board::{Position, ROOT};
use crate::error::Result;
use crate::pass::{Pass, Step};
use crate::visit::News;

impl Pass {
    pub fn hear(&mut self, tx: &Tx, slot: u32, news: News, now: Millis, step: &mut Step) -> Result<()> {
        let Some(&position) = self.occupants.get(&slot) else { return Ok(()) };
        match news {
            News::Note(kind, detail) => _ = self.board.note(now, kind, Some(position), detail),
            News::Paid(call) => {
                if self.board.card(position).parks > 0 && call.result == conduit_store::CallResult::Used {
                    self.board.update(position, |card| card.parks = 0);
                }
                self.book_call(tx, position, call, now)?;
            }
            News::Comment(name, text) => step.announced |= self.comment(tx, &name, &text, now)?,
            News::Forge(deed, answer) => {
                self.deal(tx, position, deed, now, step)?;
                step.leaves.push(answer);
            }
            News::MayGoOn(answer) => self.consider(tx, position, answer, now, step)?,
        }
        Ok(())
    }

    /// By the rules of a claim. An agent that is refused gives up its slot, and the planner finds the same reason.
    fn consider(
        &mut self,
        tx: &Tx,
        position: Position,
        answer: Sender<()>,
        now: Millis,
        step: &mut Step,
    ) -> Result<()> {
        let (flow, ledger) = (Arc::clone(&self.flow), &self.ledger);
        let Some(station) = flow.station(&self.board.card(position).station) else { return Ok(()) };
        let is_spent = now >= self.driven_since + millis(self.wall_clock())
            || ledger.stops_run(&self.run, &flow).is_some()
            || self.cost_forbids(position, station).is_some()
            || ledger.stops_card(&flow, position, station).is_some()
            || (position != ROOT && ledger.spends_wave(&flow).is_some());
        if !is_spent {
            match self.closure(tx, station, now, step)? {
                Some(closure) => _ = self.closed.insert(station.id.clone(), closure),
                None => step.leaves.push(answer),
            }
        }
        Ok(())
    }
}
