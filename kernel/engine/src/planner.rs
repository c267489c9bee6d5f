//! What to do next: a pure function of the flow, the cards and the time.

use std::collections::HashMap;
use std::time::Duration;

use conduit_flow::{FanIn, Flow, StationId};
use conduit_store::{Card, Millis, Outcome, Request, State};

use crate::board::{Board, Position, ROOT};

pub(crate) struct Conditions<'a> {
    pub now: Millis,
    pub slots: u32,
    pub wall_clock: Duration,
    /// When that is spent.
    pub deadline: Millis,
    /// Why the run may spend no more.
    pub spent: Option<String>,
    pub closed: &'a HashMap<StationId, Closure>,
    pub patience: Patience,
    pub stop: Option<Request>,
}

/// Keeps a station from taking cards, so that none waits for a provider in a worker's slot.
pub(crate) struct Closure {
    pub until: Millis,
    /// `None` if it only waits for its turn in the provider's bucket.
    pub why: Option<String>,
}

/// How long a driver with nothing else to do stays for a provider, instead of letting go.
#[derive(Clone, Copy)]
pub(crate) struct Patience {
    pub for_a_turn: Millis,
    pub for_a_limit: Millis,
}

impl Patience {
    /// The listener brings the run back, and has other uses for the slot meanwhile.
    pub const SERVED: Self = Self { for_a_turn: 1_000, for_a_limit: 1_000 };
    pub const BY_HAND: Self = Self { for_a_turn: Millis::MAX, for_a_limit: 10_000 };
}

#[derive(Debug, PartialEq)]
pub(crate) enum Action {
    /// From `intake` to the first station.
    Admit(Position),
    Orphan(Position),
    Claim(Position),
    Join,
    /// The branches of a region have all ended.
    Meet,
    Hold(Position, String),
    /// Kill what is running, and wait for it.
    Interrupt,
    EndAll(Request),
    /// For a worker, or at most until then.
    Wait(Option<Millis>),
    /// Let go until then. Without a reason, the run only waits for its turn.
    Park(Millis, Option<String>),
    LetGo(Outcome, Option<String>),
}

impl Action {
    pub fn concludes(&self) -> bool {
        matches!(self, Action::EndAll(_)) || matches!(self, Action::LetGo(outcome, _) if outcome.concludes())
    }
}

pub(crate) fn next(flow: &Flow, board: &Board, conditions: &Conditions) -> Action {
    let root = board.card(ROOT);
    match (root.state, conditions.stop) {
        (State::Complete, _) => return Action::LetGo(Outcome::Complete, None),
        (State::Scrapped, _) if root.walk.as_ref().is_some_and(|walk| walk.is_escalated) => {
            return Action::LetGo(Outcome::Escalated, Some(describe(root)));
        }
        (State::Scrapped, _) => return Action::LetGo(Outcome::Scrapped, Some(describe(root))),
        (_, Some(request)) => return stop(flow, board, request),
        _ => {}
    }
    if let Some(card) = board.unblocked.first() {
        return Action::Admit(*card);
    }
    if let Some(card) = board.orphaned.first() {
        return Action::Orphan(*card);
    }
    if board.ready.is_empty() {
        return if board.working.is_empty() { at_rest(flow, board) } else { Action::Wait(None) };
    }
    let late = || format!("its {:?} are up (`budgets.run.wall_clock_minutes`)", conditions.wall_clock);
    if let Some(reason) = conditions.spent.clone().or_else(|| (conditions.now >= conditions.deadline).then(late)) {
        return if board.working.is_empty() {
            Action::LetGo(Outcome::Halted, Some(reason))
        } else {
            Action::Wait(None)
        };
    }
    pull(flow, board, conditions)
}

/// Claims the card that has been ready longest at a station with room.
fn pull(flow: &Flow, board: &Board, conditions: &Conditions) -> Action {
    if board.working.len() >= conditions.slots as usize {
        return Action::Wait(None);
    }
    let has_room = |id: &StationId| {
        let occupied = board.working.iter().filter(|position| board.card(**position).station == *id).count();
        flow.station(id).is_none_or(|station| occupied < station.wip as usize)
    };
    let soonest = board.ready.iter().filter(|(id, _)| has_room(id)).filter_map(|(id, queue)| {
        let &(release_at, card) = queue.first()?;
        let closure = conditions.closed.get(id).filter(|closure| closure.until > release_at.max(conditions.now));
        Some((closure.map_or(release_at, |closure| closure.until), card, closure))
    });
    let Some((at, position, closure)) = soonest.min_by_key(|(at, card, _)| (*at, *card)) else {
        return Action::Wait(None);
    };
    if at <= conditions.now {
        return Action::Claim(position);
    }
    let (card, patience) = (board.card(position), conditions.patience);
    let (why, patience) = match closure {
        // Coming back means reading every card again.
        Some(Closure { why: None, .. }) => (None, patience.for_a_turn.saturating_add(board.cards().len() as Millis)),
        Some(Closure { why, .. }) => (why.clone(), patience.for_a_limit),
        None if card.parks > 0 => (Some(describe(card)), patience.for_a_limit),
        // A stagger, or the pause between two attempts.
        None => return Action::Wait(Some(at.min(conditions.deadline))),
    };
    match board.working.is_empty() {
        true if at - conditions.now > patience => Action::Park(at, why),
        true if at >= conditions.deadline && why.is_some() => Action::Park(at, why),
        _ => Action::Wait(Some(at.min(conditions.deadline))),
    }
}

/// Only a person's cancel may cut into an effect, or pass over one that nobody has looked at.
fn stop(flow: &Flow, board: &Board, request: Request) -> Action {
    let guarded = |position: &Position| {
        request < Request::Scrap && flow.station(&board.card(*position).station).is_some_and(|at| at.effectful)
    };
    if board.working.iter().any(guarded) {
        Action::Wait(None)
    } else if !board.working.is_empty() {
        Action::Interrupt
    } else if let Some(card) = board.held.iter().find(|card| guarded(card) && board.card(**card).state == State::Held) {
        let withdrawn =
            if request == Request::Withdraw { "\nAn event has matched `cancel_when`, so cancel the run." } else { "" };
        Action::LetGo(Outcome::Held, Some(describe(board.card(*card)) + withdrawn))
    } else {
        Action::EndAll(request)
    }
}

/// Nothing is running or ready, so no amount of waiting would change anything.
fn at_rest(flow: &Flow, board: &Board) -> Action {
    // A card that is held for a scrapped dependency is a consequence, so the others come first.
    if let Some(card) = board
        .held
        .iter()
        .map(|card| board.card(*card))
        .min_by_key(|card| (card.state != State::Held, card.state == State::Asking))
    {
        return Action::LetGo(Outcome::Held, Some(describe(card)));
    }
    let root = board.card(ROOT);
    if root.walk.as_ref().is_some_and(|walk| !walk.branches.is_empty()) {
        return Action::Meet;
    }
    let policy = flow.station(&root.station).and_then(|station| station.fan_in);
    let stuck = board.cards().iter().skip(1).find(|card| !card.state.is_finished());
    let (Some(policy), Some(origin), None) = (policy, flow.fan_out_before(&root.station), stuck) else {
        let card = stuck.unwrap_or(root);
        let reason = format!("stalled: card {} is {} in {} and nothing can move it", card.id, card.state, card.lane());
        return Action::LetGo(Outcome::Halted, Some(reason));
    };
    let (done, scrapped): (Vec<&Card>, Vec<&Card>) =
        board.children_of(&origin.id).partition(|child| child.state == State::Complete);
    match (policy, scrapped.first()) {
        (FanIn::All, Some(child)) => Action::Hold(ROOT, format!("child_scrapped: {}", describe(child))),
        (FanIn::Quorum(needed), first) if done.len() < needed as usize => {
            let cause = first.map(|child| format!("; {}", describe(child))).unwrap_or_default();
            Action::Hold(ROOT, format!("quorum_unmet: {} children are done and {needed} are needed{cause}", done.len()))
        }
        _ => Action::Join,
    }
}

fn describe(card: &Card) -> String {
    let who = if card.position == ROOT { String::new() } else { format!("card {} at ", card.id) };
    format!("{who}{}: {}", card.station, card.reason.as_deref().unwrap_or("no reason was recorded"))
}
