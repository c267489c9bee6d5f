//! What becomes of a card whose attempt has no result.

use std::time::Duration;

use conduit_flow::{Station, Target, VisitResult};
use conduit_store::{DAY_MS, Millis, State, millis};

use crate::board::Position;
use crate::moves::{EFFECT_UNKNOWN, Moves};
use crate::station::UNFINISHED;
use crate::visit::Setback;

const BACKOFF_FIRST_MS: Millis = 500;
const BACKOFF_MAX_MS: Millis = 30_000;
/// A park spends no attempt, so this is all that bounds a provider that never lets up.
const PARKS_MAX: u32 = 10;
const PARK_BACKOFF_MAX_MS: Millis = 120_000;
/// A problem may quote the reply, and goes into the next prompt.
const PROBLEM_BYTES_MAX: usize = 2_000;

fn backoff(failures: u32, max: Millis) -> Millis {
    (BACKOFF_FIRST_MS << failures.saturating_sub(1).min(16)).min(max)
}

impl Moves<'_> {
    pub fn fail(&mut self, position: Position, station: &Station, setback: Setback) {
        let takes_turn = matches!(setback, Setback::Miss { code: UNFINISHED, .. });
        let (reason, correction, holds) = match setback {
            Setback::Blocked(reason) => return self.stop(position, State::Held, reason),
            Setback::Declined(reason) => {
                self.board.record_mut(position, &station.id).visit_open = false;
                return match station.route(VisitResult::Failed, 0).map(|edge| &edge.to) {
                    Some(routes @ Target::Routes { .. }) => self.go(position, routes, || reason),
                    _ => self.stop(position, State::Scrapped, reason),
                };
            }
            // The pass has put the question.
            Setback::Asks(..) => return,
            Setback::Unknown(reason) if station.effectful => {
                return self.stop(position, State::Held, format!("{EFFECT_UNKNOWN}: {reason}"));
            }
            Setback::Interrupted => return self.interrupt(position, station.effectful),
            Setback::Paused => {
                self.board.note(self.now, "paused", Some(position), "");
                return self.set(position, State::Ready);
            }
            Setback::PutOff { reason, wait, .. } => return self.park(position, reason, wait),
            Setback::Broken(reason) => return self.give_up(position, station, reason),
            Setback::Failed(reason) | Setback::Unknown(reason) => (reason, None, false),
            Setback::Miss { code, mut problem, holds } => {
                problem.truncate(problem.floor_char_boundary(PROBLEM_BYTES_MAX));
                (format!("{code}: {problem}"), Some(problem), holds)
            }
        };
        let (attempts, is_models_miss) =
            (self.board.card(position).attempt + 1, station.work.model().and(correction.as_ref()).is_some());
        let kind = if takes_turn && attempts < station.yields.turns_max {
            "next_turn"
        } else if is_models_miss && station.work.agent().is_none() {
            "parse_miss"
        } else {
            "failed"
        };
        self.board.note(self.now, kind, Some(position), &reason);
        if (takes_turn && attempts < station.yields.turns_max)
            || (attempts < station.attempts_max && !station.effectful)
        {
            // Waiting does nothing for a model's answers.
            let release_at = if is_models_miss { 0 } else { self.now + backoff(attempts, BACKOFF_MAX_MS) };
            return self.board.update(position, |card| {
                (card.state, card.attempt, card.parks, card.release_at) = (State::Ready, attempts, 0, release_at);
                (card.reason, card.correction) = (Some(reason), correction.or(card.correction.take()));
            });
        }
        self.board.update(position, |card| card.attempt = attempts);
        let reason = if attempts == 1 { reason } else { format!("after {attempts} attempts, {reason}") };
        if holds { self.stop(position, State::Held, reason) } else { self.give_up(position, station, reason) }
    }

    fn give_up(&mut self, position: Position, station: &Station, reason: String) {
        match station.route(VisitResult::Failed, 0) {
            Some(edge) => self.go(position, &edge.to, || reason),
            None => self.stop(position, State::Held, reason),
        }
    }

    /// The station never ran, so no attempt is spent.
    fn park(&mut self, position: Position, reason: String, wait: Option<Duration>) {
        let parks = self.board.card(position).parks + 1;
        if parks >= PARKS_MAX {
            return self.stop(position, State::Held, format!("after {parks} tries in a row, {reason}"));
        }
        let wait =
            wait.map_or(backoff(parks, PARK_BACKOFF_MAX_MS), |wait| millis(wait).clamp(BACKOFF_FIRST_MS / 10, DAY_MS));
        self.board.note(self.now, "put_off", Some(position), format!("for {:.1} s: {reason}", wait as f64 / 1000.0));
        let release_at = self.now + wait;
        self.board.update(position, |card| {
            (card.state, card.parks, card.release_at, card.reason) = (State::Ready, parks, release_at, Some(reason));
        });
    }

    /// The card's worker is gone through no fault of the station, so no attempt is spent.
    pub fn interrupt(&mut self, position: Position, effect_in_doubt: bool) {
        if effect_in_doubt {
            return self.stop(position, State::Held, format!("{EFFECT_UNKNOWN}: it was interrupted"));
        }
        self.board.note(self.now, "interrupted", Some(position), "");
        self.set(position, State::Ready);
    }
}
