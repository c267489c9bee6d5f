//! A pass's part in an ask: putting it, and taking up its card again once it has been settled.

use conduit_flow::{Purpose, sha256_hex};
use conduit_store::{Ask, Body, Card, Millis, Question, Resolution, State, Tx};

use crate::announce::Announcer;
use crate::asks;
use crate::board::{Position, ROOT};
use crate::error::Result;
use crate::pass::Pass;

impl Pass {
    pub fn correlation_id(&self, card: &Card) -> String {
        let (pass, visit) = (self.board.key.number, card.record().map_or(0, |record| record.visit.saturating_sub(1)));
        // Unlike an entry card's, a child's id may come again in a later pass.
        let scope = if pass > 1 && card.position != ROOT { format!("p{pass}/") } else { String::new() };
        format!("hitl::{}::{scope}{}::{}::{visit}", self.run.id, card.id, card.station)
    }

    /// Returns whether there is something new to send.
    pub fn put(
        &mut self,
        tx: &Tx,
        position: Position,
        mut question: Question,
        files: &[Body],
        now: Millis,
    ) -> Result<bool> {
        // What was answered before has changed since, so this is a new question.
        while tx.ask_find(&self.correlation_id(self.board.card(position)))?.is_some() {
            let station = self.board.card(position).station.clone();
            self.board.record_mut(position, &station).visit += 1;
        }
        let correlation_id = self.correlation_id(self.board.card(position));
        let announcer = Announcer { tx, run: &self.run, flow: &self.flow, now };
        question.escalate_to = announcer.alert_addresses()?;
        let ask = Ask {
            token: sha256_hex(format!("{}{correlation_id}", self.run.created_at))[..20].to_owned(),
            correlation_id,
            pass: self.board.key,
            card: position,
            question,
            expires_at: None,
            is_escalated: false,
            resolution: None,
            resolved_at: None,
            is_live: true,
        };
        tx.ask_save(&ask)?;
        let announced = announcer.hand_over(Purpose::Hitl, &ask.token, files)? | announcer.ask(&ask)?;
        if !announced {
            asks::start_clock(tx, &ask.token, now)?;
        }
        self.board.note(now, "asked", Some(position), &ask.correlation_id);
        let reason = Some("waiting for an answer".to_owned());
        self.board.update(position, |card| (card.state, card.reason) = (State::Asking, reason));
        Ok(announced)
    }

    /// For a run that is not the listener's, whose clock waits until it has heard what was answered in time.
    pub fn expire_asks(&mut self, tx: &Tx, now: Millis) -> Result<()> {
        for ask in tx.asks_open(self.run.seq)?.into_iter().filter(|ask| ask.expires_at.is_some_and(|at| at <= now)) {
            self.run = asks::expire(tx, ask, now)?;
        }
        Ok(())
    }

    pub fn take_answers(&mut self, tx: &Tx, now: Millis) -> Result<()> {
        if self.board.held.is_empty() {
            return Ok(());
        }
        for ask in tx.asks_newly_resolved(self.run.seq)? {
            if let Some(resolution) =
                ask.resolution.as_ref().filter(|_| self.board.card(ask.card).state == State::Asking)
            {
                let (kind, author) = match resolution {
                    Resolution::Answered { by, .. } => {
                        ("answered", format!(" by {}", by.as_deref().unwrap_or("an operator")))
                    }
                    _ => ("timed_out", String::new()),
                };
                self.board.note(now, kind, Some(ask.card), asks::describe(resolution) + &author);
                self.board.update(ask.card, |card| (card.state, card.reason) = (State::Ready, None));
            }
            tx.ask_save(&Ask { is_live: false, ..ask })?;
        }
        Ok(())
    }
}
