//! Which tickets get a pass. This file decides, with no store and no clock; [`books`] reads and changes their runs.

pub mod books;

use std::time::Duration;

use conduit_flow::json::Document;
use conduit_flow::{Condition, Event, Gates, Relative, Selector, Ticket, Tracker, fold, is_among, sha256_hex};
use conduit_store::{EventId, Millis, Track, millis};
use serde_json::json;

use crate::report::moment;

const BACKOFF_FIRST: Duration = Duration::from_secs(10);
/// Passes in a row that each leave their ticket changed, and so ask for another.
const STREAK_MAX: u32 = 10;
/// A listing may leave these out.
const RELATIVES: [&str; 4] = ["blocked_by", "parent", "subtasks", "subtask_progress"];

/// Why a ticket is or is not running.
#[derive(Clone, Debug, PartialEq, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum Standing {
    /// It is to be dispatched.
    Due,
    /// It is to be given up, for this reason.
    Exhausted(String),
    Running,
    Held,
    Halted,
    /// Its run has a move that the tracker has yet to hear of.
    Sending,
    /// It is due, and this keeps it back.
    Queued(String),
    Blocked(String),
    Gated(String),
    /// With what became of its last dispatch, if that was not a complete pass.
    Unchanged(String),
    BackingOff(u32, Millis),
    GivenUp(String),
    Inactive,
    Finished,
    Gone,
    /// The tracker would not show it.
    Unreadable(String),
}

impl Standing {
    /// A word, and a sentence.
    pub fn describe(&self) -> (String, String) {
        let why = match self {
            Standing::Due | Standing::Running => String::new(),
            Standing::Held => "its run waits for a person".to_owned(),
            Standing::Halted => "its run has halted; unless it is resumed, that counts as a failure".to_owned(),
            Standing::Sending => "a move has yet to reach the tracker".to_owned(),
            Standing::Unchanged(remark) if remark.is_empty() => "edit or move it to have it run again".to_owned(),
            Standing::BackingOff(failures, until) => format!("attempt {} is due at {}", failures + 1, moment(*until)),
            Standing::GivenUp(why) => format!("{why}; move it to have it tried again"),
            Standing::Inactive => "its state is not an active one".to_owned(),
            Standing::Finished => "its state is terminal".to_owned(),
            Standing::Gone => "the tracker no longer has it".to_owned(),
            Standing::Exhausted(why)
            | Standing::Queued(why)
            | Standing::Blocked(why)
            | Standing::Gated(why)
            | Standing::Unchanged(why)
            | Standing::Unreadable(why) => why.clone(),
        };
        (<&str>::from(self).to_owned(), why)
    }
}

/// What one flow asks of its tickets.
pub struct Rules<'a> {
    pub tracker: &'a Tracker,
    /// In place of the tracker's own.
    pub gates: Gates,
    pub when: &'a [Condition],
}

impl Rules<'_> {
    /// Why the ticket is not this flow's to work on.
    pub fn exclusion(&self, ticket: &Ticket) -> Option<Standing> {
        if self.tracker.is_active(&ticket.state) {
            return self.gates.objection(ticket).map(Standing::Gated);
        }
        Some(if self.tracker.is_terminal(&ticket.state) { Standing::Finished } else { Standing::Inactive })
    }

    /// Of a ticket that is not excluded and whose run is idle. `is_whole` says that it has its relatives.
    pub fn standing(&self, ticket: &Ticket, is_whole: bool, track: &Track, now: Millis) -> Standing {
        let own = self.by_history(ticket, track, now);
        own.or_else(|| self.wait_for_others(ticket).map(Standing::Blocked))
            .or_else(|| self.unmet_condition(ticket, is_whole, track).map(Standing::Gated))
            .unwrap_or(Standing::Due)
    }

    fn by_history(&self, ticket: &Ticket, track: &Track, now: Millis) -> Option<Standing> {
        track.judged.as_ref()?;
        if let Some(why) = self.exhaustion(ticket, track) {
            return Some(Standing::Exhausted(why));
        }
        match (is_among(&ticket.state, &track.rests_in), track.failures) {
            (true, _) if track.is_given_up => Some(Standing::GivenUp(track.remark.clone())),
            (true, 1..) => (now < track.retry_at).then_some(Standing::BackingOff(track.failures, track.retry_at)),
            (true, 0) if !self.is_edited(ticket, track) => Some(Standing::Unchanged(track.remark.clone())),
            _ if track.streak >= STREAK_MAX && !track.is_given_up => {
                Some(Standing::Exhausted(format!("{STREAK_MAX} passes in a row have each asked for another")))
            }
            _ => None,
        }
    }

    /// Why it has had all its attempts, if it has and nobody has stepped in.
    pub fn exhaustion(&self, ticket: &Ticket, track: &Track) -> Option<String> {
        let Track { failures, remark, .. } = track;
        let is_spent = *failures >= self.tracker.attempts_max && !track.is_given_up && track.judged.is_some();
        let attempts =
            if *failures == 1 { "its one attempt has".to_owned() } else { format!("{failures} attempts have") };
        (is_spent && is_among(&ticket.state, &track.rests_in)).then(|| format!("{attempts} failed ({remark})"))
    }

    fn wait_for_others(&self, ticket: &Ticket) -> Option<String> {
        let unfinished = |relatives: &[Relative]| {
            let open = relatives.iter().filter(|it| !it.is_done && !self.tracker.is_terminal(&it.state));
            Some(Vec::from_iter(open.map(|it| it.identifier.as_str())).join(", ")).filter(|names| !names.is_empty())
        };
        let is_guarded = is_among(&ticket.state, &self.tracker.blocker_guard_states);
        if let Some(names) = unfinished(&ticket.blocked_by).filter(|_| is_guarded) {
            return Some(format!("it waits for {names}"));
        }
        let progress = ticket.subtask_progress;
        let is_counted_open = ticket.subtasks.is_empty() && progress.done < progress.total;
        (is_counted_open || unfinished(&ticket.subtasks).is_some())
            .then(|| format!("it waits for its subtasks, of which {} of {} are done", progress.done, progress.total))
    }

    fn unmet_condition(&self, ticket: &Ticket, is_whole: bool, track: &Track) -> Option<String> {
        self.when.first()?;
        let text = event_body(ticket, attempt(ticket, track));
        let body = Document::parse(&text).ok()?;
        let event = Event { headers: &[], body: &body, received_at_ms: 0 };
        let needs_relatives = |condition: &Condition| match &condition.selector {
            Selector::Body(path) => path.0.get(1).is_some_and(|field| RELATIVES.contains(&field.as_str())),
            Selector::Header(_) => false,
        };
        let failed = self.when.iter().find(|it| (is_whole || !needs_relatives(it)) && !it.holds(&event))?;
        Some(format!("`when` requires that {failed}, but it is {}", event.describe(&failed.selector)))
    }

    fn is_edited(&self, ticket: &Ticket, track: &Track) -> bool {
        track.has_new_subtasks
            || ticket.subtask_progress.total > track.subtasks
            || self.content(ticket) != track.content
    }

    /// Comments do not count, nor do the labels that stand for states or priorities.
    fn content(&self, ticket: &Ticket) -> String {
        let counts = |it: &&String| !is_among(it, &self.tracker.access.states) && !ticket.priority_labels.contains(it);
        let mut labels = Vec::from_iter(ticket.labels.iter().filter(counts));
        labels.sort();
        let description = ticket.description.as_deref().unwrap_or_default();
        sha256_hex(json!([ticket.title, description, labels]).to_string())[..32].into()
    }

    /// Notes that `ticket` is about to be dispatched. An event that never reached the store keeps its id.
    pub fn begin(&self, ticket: &Ticket, track: &Track, new_event: EventId) -> Track {
        let (content, rests_in) = (self.content(ticket), vec![ticket.state.clone()]);
        let subtasks = ticket.subtask_progress.total;
        if track.judged.is_none() && track.event.is_some() {
            return Track { content, subtasks, rests_in, ..track.clone() };
        }
        let failures = attempt(ticket, track) - 1;
        let streak = if track.is_given_up { 1 } else { track.streak + u32::from(failures == 0) };
        Track { event: Some(new_event), content, subtasks, rests_in, failures, streak, ..Track::default() }
    }

    /// Of a ticket that is excluded. If it has changed, its coming back is a fresh start. If only the flow has, it is not.
    pub fn leave(&self, ticket: &Ticket, track: &mut Track) {
        track.streak = 0;
        if !is_among(&ticket.state, &track.rests_in) || (self.is_edited(ticket, track) && !track.is_given_up) {
            *track = Track::default();
        }
    }
}

/// From 1. A move starts the count again.
fn attempt(ticket: &Ticket, track: &Track) -> u32 {
    let counts = track.judged.is_none() || is_among(&ticket.state, &track.rests_in);
    if counts { track.failures + 1 } else { 1 }
}

pub fn event_body(ticket: &Ticket, attempt: u32) -> String {
    json!({"issue": ticket, "attempt": attempt}).to_string()
}

/// Sorts by priority, then oldest first, and then by name.
pub fn rank(ticket: &Ticket) -> impl Ord + '_ {
    let priority = ticket.priority.filter(|it| (1..=4).contains(it)).unwrap_or(u32::MAX);
    // With the `Z`, a time with a fraction would come before the whole second.
    let created_at = ticket.created_at.as_deref().map(|at| at.trim_end_matches('Z'));
    (priority, created_at.is_none(), created_at, ticket.identifier.len(), &ticket.identifier)
}

fn backoff(tracker: &Tracker, failures: u32) -> Millis {
    millis(BACKOFF_FIRST.saturating_mul(1 << failures.saturating_sub(1).min(20)).min(tracker.backoff_max))
}

/// The tickets that are being worked on, by their folded states.
#[derive(Default)]
pub struct Seats(Vec<String>);

impl Seats {
    pub fn take(&mut self, state: &str) {
        self.0.push(fold(state));
    }

    /// The limit that leaves no room for one more ticket in `state`.
    pub fn shortage(&self, tracker: &Tracker, state: &str) -> Option<String> {
        if self.0.len() >= tracker.agents_max as usize {
            return Some(format!("`max_concurrent_agents` is {}", tracker.agents_max));
        }
        let state = fold(state);
        let max = *tracker.agents_max_by_state.get(&state)?;
        let is_full = self.0.iter().filter(|taken| **taken == state).count() >= max as usize;
        is_full.then(|| format!("`max_concurrent_agents_by_state` is {max} for {state}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tickets_rank_by_priority_then_age_then_name() {
        let in_order = [
            (Some(1), None, "A-1"),
            (Some(4), Some("2026-01-01T00:00:00Z"), "A-1"),
            (Some(9), Some("2026-01-01T00:00:00Z"), "A-1"),
            (None, Some("2026-01-01T00:00:00.5Z"), "A-1"),
            (Some(0), Some("2026-01-01T00:00:01Z"), "A-1"),
            (None, None, "A-9"),
            (None, None, "A-10"),
        ];
        let tickets = in_order.map(|(priority, created_at, identifier)| Ticket {
            priority,
            created_at: created_at.map(str::to_owned),
            identifier: identifier.to_owned(),
            ..Ticket::default()
        });
        assert!(tickets.windows(2).all(|pair| rank(&pair[0]) < rank(&pair[1])));
    }
}
