//! Tickets that a poll no longer lists. Each is fetched before anything is done, since a list may lag or skip one.

use std::collections::{HashMap, HashSet};

use conduit_engine::dispatch::{Standing, books};
use conduit_engine::plots;
use conduit_flow::{Ticket, Work, fold};
use conduit_store::{Millis, Presence, Run, StoreError, Track, Tx, millis, now};

use super::tick::{Entry, FETCHES_MAX, Tick};
use crate::sources::SourceError;

/// A ticket that is away is fetched once in this many intervals, to see whether it has ended.
const AWAY_INTERVALS: Millis = 10;
const AWAY_FETCHES_MAX: usize = 5;
/// A builtin can end a ticket, as a merge does, a moment before its pass hears of that.
const REPRIEVE_MS: Millis = 5_000;

impl Tick<'_> {
    pub(super) fn see_off(
        &mut self,
        entries: &mut HashMap<String, Entry>,
        present: &HashSet<&str>,
    ) -> Result<(), SourceError> {
        let never_run = entries.extract_if(|id, entry| !present.contains(id.as_str()) && entry.row.run.is_none());
        let never_run = Vec::from_iter(never_run.map(|(id, _)| id));
        if !never_run.is_empty() {
            self.store.write(|tx| never_run.iter().try_for_each(|id| tx.ticket_forget(self.flow, id)))?;
        }
        let fetched_at = |entry: &Entry| self.memory.fetched_at.get(&entry.row.id).copied().unwrap_or(0);
        let mut absent = Vec::from_iter(entries.values_mut().filter(|it| !present.contains(it.row.id.as_str())));
        absent.sort_by_key(|entry| (entry.busy != Some(Standing::Running), fetched_at(entry)));
        let (pressing, mut away): (Vec<_>, Vec<_>) =
            absent.into_iter().partition(|entry| entry.busy.is_some() || entry.row.presence == Presence::Listed);
        let stale_at = now() - millis(self.rules.tracker.interval).saturating_mul(AWAY_INTERVALS);
        away.retain(|entry| fetched_at(entry) <= stale_at);
        for entry in pressing.into_iter().take(FETCHES_MAX).chain(away.into_iter().take(AWAY_FETCHES_MAX)) {
            if let Ok(found) = self.fetch(&entry.row.id)? {
                self.see_one_off(entry, found.as_ref())?;
            }
        }
        Ok(())
    }

    fn see_one_off(&mut self, entry: &mut Entry, ticket: Option<&Ticket>) -> Result<(), SourceError> {
        let is_as_left =
            entry.row.presence == Presence::Away && ticket.is_some_and(|it| fold(&it.state) == fold(&entry.row.state));
        let Some(exclusion) = ticket.map_or(Some(Standing::Gone), |it| self.rules.exclusion(it)) else { return Ok(()) };
        // Its last move has to be known before its absence means anything.
        if entry.busy == Some(Standing::Sending) && exclusion != Standing::Finished {
            return Ok(());
        }
        ticket.inspect(|ticket| entry.see(ticket));
        let is_over = matches!(exclusion, Standing::Finished | Standing::Gone);
        let exhaustion = ticket.filter(|_| !is_over && entry.busy.is_none());
        if let Some(why) = exhaustion.and_then(|ticket| self.rules.exhaustion(ticket, &entry.row.track)) {
            return self.give_up(entry, &why);
        }
        let (id, flow) = (books::run_id(&entry.row), &self.source.routes[0].0.flow);
        let reprieve_ends = *self.memory.reprieved_at.get(&entry.row.id).unwrap_or(&now()) + REPRIEVE_MS;
        let is_at_builtin = |tx: &Tx, run: &Run| -> Result<bool, StoreError> {
            let station = tx.cards_of(run.latest_pass())?.first().and_then(|card| flow.station(&card.station));
            Ok(run.lease_until.is_some() && station.is_some_and(|station| matches!(station.work, Work::Builtin(_))))
        };
        let was_busy = entry.busy.as_ref().is_some_and(|busy| *busy != Standing::Sending);
        let fate = self.store.write(|tx| -> Result<Fate, StoreError> {
            let Some(mut run) = tx.run_find(&id)? else { return Ok(Fate::Idle) };
            let is_busy = run.pass_open || run.due_at.is_some();
            // A person may retry the run of a ticket that has left. A pass that has just ended has to be judged first.
            if (is_busy && is_as_left)
                || (was_busy && !is_busy)
                || ticket.map_or(Ok(false), |it| books::is_own_move(tx, &run, it))?
            {
                return Ok(Fate::Spared);
            }
            if is_over && now() < reprieve_ends && is_at_builtin(tx, &run)? {
                return Ok(Fate::Reprieved);
            }
            if is_busy {
                books::recall(tx, &mut run, now())?;
                // Whatever brings it back is a reason to go on.
                tx.ticket_save(&conduit_store::TicketRow { track: Track::default(), ..entry.row.clone() })?;
            }
            let is_released = exclusion == Standing::Finished && plots::release(&mut run, now());
            tx.run_save(&run)?;
            Ok(if is_busy {
                Fate::Stopped
            } else if is_released {
                Fate::Released
            } else {
                Fate::Idle
            })
        })?;
        match fate {
            Fate::Spared => return Ok(()),
            Fate::Reprieved => {
                self.memory.reprieved_at.insert(entry.row.id.clone(), reprieve_ends - REPRIEVE_MS);
                self.look_again_at(reprieve_ends);
                return Ok(());
            }
            Fate::Stopped => {
                let (_, why) = exclusion.describe();
                tracing::info!(flow = %self.flow, run = %id, ticket = ?entry.row.identifier, "stopping a run: {why}");
                entry.row.track = Track::default();
                self.source.shared.stir(&id);
            }
            Fate::Released => self.source.shared.stir(&id),
            Fate::Idle => {}
        }
        ticket.inspect(|ticket| self.rules.leave(ticket, &mut entry.row.track));
        entry.row.presence = if is_over { Presence::Finished } else { Presence::Away };
        let is_given_up = entry.row.track.is_given_up && !is_over;
        entry.stand(&if is_given_up { Standing::GivenUp(entry.row.track.remark.clone()) } else { exclusion });
        Ok(())
    }

    /// Once: releases the workspaces of tickets that ended while nobody was looking.
    pub(super) fn sweep(&mut self, present: &HashSet<&str>) -> Result<(), SourceError> {
        if self.memory.has_swept {
            return Ok(());
        }
        let (shared, flow, tracker) = (&self.source.shared, &self.source.routes[0].0.flow, self.rules.tracker);
        let mut fault = None;
        let is_over = |id: &str| {
            let is_unknown = fault.is_none() && !present.contains(id) && !self.memory.fetched_at.contains_key(id);
            let found = is_unknown.then(|| self.client.get(id).map_err(|it| fault = Some(it)).ok()).flatten();
            found.flatten().is_some_and(|ticket| tracker.is_terminal(&ticket.state))
        };
        plots::sweep(self.store, self.flow, flow, &shared.settings.environment, is_over)?;
        shared.tell(crate::supervisor::Notice::Look);
        self.memory.has_swept = fault.is_none();
        fault.map_or(Ok(()), |fault| Err(fault.into()))
    }
}

/// What became of the run of a ticket that has left.
enum Fate {
    Spared,
    Reprieved,
    Stopped,
    /// It was idle, and its workspace is to be removed.
    Released,
    Idle,
}
