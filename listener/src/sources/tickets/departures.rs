//! Tickets that a poll no longer lists. Each is fetched before anything is done, since a list may lag or skip one.

use std::collections::{HashMap, HashSet};

use conduit_engine::dispatch::{Rules, Standing, books};
use conduit_engine::plots;
use conduit_engine::tracker::TrackerFault;
use conduit_flow::{Flow, Ticket, Work, fold};
use conduit_store::{Millis, Presence, Request, Run, StoreError, Track, Tx, millis, now};

use super::entry::Entry;
use super::tick::{FETCHES_MAX, Tick};
use crate::sources::SourceError;

/// A ticket that is away is fetched once in this many intervals, to see whether it has ended.
const AWAY_INTERVALS: Millis = 10;
const AWAY_FETCHES_MAX: usize = 5;
const UNREADABLE_FETCHES_MAX: usize = 5;
/// A builtin can end a ticket, as a merge does, a moment before its pass hears of that.
const REPRIEVE_MS: Millis = 5_000;

impl Tick<'_> {
    /// The ids of those that are to be fetched in this poll: the readable ones, and those that were not.
    pub(super) fn departed(
        &mut self,
        entries: &mut HashMap<String, Entry>,
        present: &HashSet<&str>,
    ) -> Result<[Vec<String>; 2], SourceError> {
        let never_run = entries.extract_if(|id, entry| !present.contains(id.as_str()) && entry.row.run.is_none());
        let never_run = Vec::from_iter(never_run.map(|(id, _)| id));
        if !never_run.is_empty() {
            self.store.write(|tx| never_run.iter().try_for_each(|id| tx.ticket_forget(self.flow, id)))?;
        }
        let fetched_at = |entry: &Entry| self.memory.fetched_at.get(&entry.row.id).copied().unwrap_or(0);
        let mut absent = Vec::from_iter(entries.values().filter(|it| !present.contains(it.row.id.as_str())));
        let is_pressing = |entry: &&Entry| entry.busy.is_some() || entry.row.presence == Presence::Listed;
        let stale_at = now() - millis(self.rules.tracker.interval).saturating_mul(AWAY_INTERVALS);
        absent.retain(|entry| is_pressing(entry) || fetched_at(entry) <= stale_at);
        absent.sort_by_key(|entry| fetched_at(entry));
        let (unreadable, readable): (Vec<_>, Vec<_>) =
            absent.into_iter().partition(|entry| self.memory.unreadable.contains(&entry.row.id));
        let (mut pressing, away): (Vec<_>, Vec<_>) = readable.into_iter().partition(is_pressing);
        pressing.sort_by_key(|entry| entry.busy != Some(Standing::Running));
        let ids = |entries: Vec<&Entry>, max| Vec::from_iter(entries.iter().take(max).map(|it| it.row.id.clone()));
        Ok([
            [ids(pressing, FETCHES_MAX), ids(away, AWAY_FETCHES_MAX)].concat(),
            ids(unreadable, UNREADABLE_FETCHES_MAX),
        ])
    }

    pub(super) fn see_off(&mut self, entries: &mut HashMap<String, Entry>, ids: &[String]) -> Result<(), SourceError> {
        for id in ids {
            if let (Ok(found), Some(entry)) = (self.fetch(id)?, entries.get_mut(id)) {
                self.see_one_off(entry, found.as_ref())?;
            }
        }
        Ok(())
    }

    /// `ticket` is `None` if it is gone.
    fn see_one_off(&mut self, entry: &mut Entry, ticket: Option<&Ticket>) -> Result<(), SourceError> {
        let Some(exclusion) = ticket.map_or(Some(Standing::Gone), |it| self.rules.exclusion(it)) else { return Ok(()) };
        // Its last move has to be known before its absence means anything.
        if entry.busy == Some(Standing::Sending) && exclusion != Standing::Finished {
            return Ok(());
        }
        let departure = Departure {
            flow: &self.source.routes[0].0.flow,
            ticket,
            exclusion,
            asked_at: self.memory.fetched_at.get(&entry.row.id).copied().unwrap_or_else(now),
            is_gated: ticket.is_some_and(|it| self.rules.gates.objection(it).is_some()),
            is_old: entry.row.presence == Presence::Away
                && ticket.is_some_and(|it| fold(&it.state) == fold(&entry.row.state)),
            reprieve_ends: self.memory.reprieves.get(&entry.row.id).copied().unwrap_or(now() + REPRIEVE_MS),
        };
        ticket.inspect(|ticket| entry.see(ticket));
        let idle = ticket.filter(|_| !departure.is_final() && !departure.is_gated && entry.busy.is_none());
        if let Some(why) = idle.and_then(|ticket| self.rules.exhaustion(ticket, &entry.row.track)) {
            return self.give_up(entry, &why);
        }
        match self.store.write(|tx| departure.settle(tx, &self.rules, entry))? {
            Fate::Nothing => {}
            Fate::Reprieved => {
                self.memory.reprieves.insert(entry.row.id.clone(), departure.reprieve_ends);
                self.look_again_at(departure.reprieve_ends);
            }
            Fate::NeedsDriver => self.source.shared.stir(&books::run_id(&entry.row)),
        }
        Ok(())
    }

    /// Once: releases the workspaces of tickets that ended while nobody was looking.
    pub(super) fn sweep(&mut self, present: &HashSet<&str>) -> Result<(), SourceError> {
        if self.memory.has_swept {
            return Ok(());
        }
        let (shared, flow, tracker) = (&self.source.shared, &self.source.routes[0].0.flow, self.rules.tracker);
        let (mut fault, mut skipped) = (None, 0);
        let is_over = |id: &str| {
            let is_unknown = fault.is_none() && !present.contains(id) && !self.memory.fetched_at.contains_key(id);
            match is_unknown.then(|| self.client.get(id)) {
                Some(Ok(found)) => return found.is_some_and(|ticket| tracker.is_terminal(&ticket.state)),
                Some(Err(throttled @ TrackerFault::RateLimited(..))) => fault = Some(throttled),
                Some(Err(why)) => {
                    tracing::warn!(flow = %self.flow, ticket = ?id, "its workspace is kept for now: {why}");
                    // So that a sweep that is taken up again gets further.
                    self.memory.fetched_at.insert(id.to_owned(), now());
                    skipped += 1;
                    fault = (skipped >= UNREADABLE_FETCHES_MAX).then_some(why);
                }
                None => {}
            }
            false
        };
        plots::sweep(self.store, self.flow, flow, &shared.settings.environment, is_over)?;
        shared.tell(crate::supervisor::Notice::Look);
        self.memory.has_swept = fault.is_none();
        fault.map_or(Ok(()), |fault| Err(fault.into()))
    }
}

/// A ticket that is no longer the flow's to work on.
struct Departure<'a> {
    flow: &'a Flow,
    ticket: Option<&'a Ticket>,
    exclusion: Standing,
    /// When the fetch began.
    asked_at: Millis,
    /// It does not pass the gates, whatever its state. No move of Conduit's does that.
    is_gated: bool,
    /// It has been dealt with in this state before.
    is_old: bool,
    reprieve_ends: Millis,
}

/// What follows for its run.
enum Fate {
    Nothing,
    Reprieved,
    /// To stop it, or to remove its workspace.
    NeedsDriver,
}

impl Departure<'_> {
    fn is_final(&self) -> bool {
        matches!(self.exclusion, Standing::Finished | Standing::Gone)
    }

    fn settle(&self, tx: &Tx, rules: &Rules, entry: &mut Entry) -> Result<Fate, StoreError> {
        let Some(mut run) = tx.run_find(&books::run_id(&entry.row))? else {
            return entry.forget(tx).map(|()| Fate::Nothing);
        };
        let is_busy = run.pass_open || run.due_at.is_some();
        // That has to be reviewed first.
        let has_just_ended = !is_busy && entry.busy.as_ref().is_some_and(|busy| *busy != Standing::Sending);
        let was_retried_by_hand = is_busy && self.is_old;
        let is_stopping = is_busy && (run.request == Some(Request::Recall) || (run.vacates && !run.pass_open));
        let let_through = self.ticket.filter(|_| !self.is_gated);
        let is_own_move =
            let_through.map_or(Ok(false), |ticket| books::is_own_move(tx, &run, ticket, self.asked_at))?;
        if has_just_ended || was_retried_by_hand || is_stopping || is_own_move {
            return Ok(Fate::Nothing);
        }
        if self.is_final() && now() < self.reprieve_ends && self.is_at_builtin(tx, &run)? {
            return Ok(Fate::Reprieved);
        }
        let row = &mut entry.row;
        if is_busy {
            let (_, why) = self.exclusion.describe();
            tracing::info!(flow = %row.flow, run = %run.id, ticket = ?row.identifier, "stopping a run: {why}");
            books::recall(tx, &mut run, now())?;
            // Whatever brings it back is a reason to go on.
            row.track = Track::default();
        }
        let is_released = self.exclusion == Standing::Finished && plots::release(&mut run, now());
        self.ticket.inspect(|ticket| rules.leave(ticket, &mut row.track));
        // It is watched, and keeps its seat, until its run has stopped.
        row.presence = match (is_busy, self.is_final()) {
            (true, _) => Presence::Listed,
            (false, true) => Presence::Finished,
            (false, false) => Presence::Away,
        };
        let given_up = (row.track.is_given_up && !self.is_final()).then(|| Standing::GivenUp(row.track.remark.clone()));
        entry.stand(given_up.as_ref().unwrap_or(&self.exclusion));
        if !is_busy && !is_released {
            return Ok(Fate::Nothing);
        }
        tx.run_save(&run)?;
        entry.save(tx).map(|()| Fate::NeedsDriver)
    }

    fn is_at_builtin(&self, tx: &Tx, run: &Run) -> Result<bool, StoreError> {
        let cards = if run.lease_until.is_some() { tx.cards_of(run.latest_pass())? } else { Vec::new() };
        let station = cards.first().and_then(|card| self.flow.station(&card.station));
        Ok(station.is_some_and(|station| matches!(station.work, Work::Builtin(_))))
    }
}
