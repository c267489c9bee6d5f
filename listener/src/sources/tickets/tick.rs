//! One poll: review the runs, list the tickets, see to those that have left, and dispatch those that are due.

use std::collections::{HashMap, HashSet};

use conduit_engine::cost_budget::stops_dispatch;
use conduit_engine::dispatch::{self, Rules, Seats, Standing, books};
use conduit_engine::tracker::{TrackerClient, TrackerFault};
use conduit_flow::{FlowName, Ticket};
use conduit_store::{EventId, Millis, Presence, Store, StoreError, TicketRow, now};
use tokio::runtime::Handle;

use super::entry::Entry;
use super::{Memory, REST_MS};
use crate::reply::Refusal;
use crate::sources::{Source, SourceError};

/// Tickets that one poll fetches by themselves, for each of its purposes.
pub(super) const FETCHES_MAX: usize = 50;
/// Of those that were blocked when they were last fetched.
const REFETCHES_MAX: usize = 10;
/// One ticket that cannot be read holds up no other, but this many new ones are an outage.
const FAULTS_MAX: usize = 3;
/// Rows in one transaction, for which the accept path may have to wait.
const ROWS_A_WRITE: usize = 200;

pub(super) struct Tick<'a> {
    pub source: &'a Source,
    runtime: &'a Handle,
    pub flow: &'a FlowName,
    pub rules: Rules<'a>,
    pub client: &'a mut dyn TrackerClient,
    pub store: &'a mut Store,
    pub memory: &'a mut Memory,
    /// The latest that kept a ticket from being read.
    fault: Option<TrackerFault>,
    newly_unreadable: usize,
    next: Millis,
}

impl<'a> Tick<'a> {
    pub fn new(
        source: &'a Source,
        runtime: &'a Handle,
        rules: Rules<'a>,
        client: &'a mut dyn TrackerClient,
        store: &'a mut Store,
        memory: &'a mut Memory,
    ) -> Self {
        let flow = &source.routes[0].0.name;
        Self {
            source,
            runtime,
            flow,
            rules,
            client,
            store,
            memory,
            fault: None,
            newly_unreadable: 0,
            next: Millis::MAX,
        }
    }

    pub fn run(mut self) -> Result<(usize, Millis), SourceError> {
        // First, so that what the tracker says is never older than what a run has done.
        let mut entries = self.review()?;
        let listed = self.act(&mut entries);
        let mut changed = Vec::from_iter(entries.values_mut().filter(|it| it.saved.as_ref() != Some(&it.row)));
        for chunk in changed.chunks_mut(ROWS_A_WRITE) {
            self.store.write(|tx| chunk.iter_mut().try_for_each(|entry| entry.save(tx)))?;
        }
        let Memory { fetched_at, overruled, reprieves, unreadable, .. } = &mut *self.memory;
        unreadable.retain(|id| entries.contains_key(id));
        overruled.retain(|id, _| entries.contains_key(id));
        [fetched_at, reprieves].into_iter().for_each(|times| times.retain(|id, _| entries.contains_key(id)));
        let listed = listed?;
        self.fault.map_or(Ok((listed, self.next)), |fault| Err(fault.into()))
    }

    pub fn look_again_at(&mut self, moment: Millis) {
        self.next = self.next.min(moment);
    }

    fn review(&mut self) -> Result<HashMap<String, Entry>, SourceError> {
        let (tracker, now) = (self.rules.tracker, now());
        let mut entries = self.store.read(|tx| {
            let review = |mut row: TicketRow| {
                let saved = Some(row.clone());
                let busy = books::review(tx, tracker, &mut row, now)?;
                Ok((row.id.clone(), Entry { row, saved, busy }))
            };
            tx.tickets_unfinished(self.flow)?.into_iter().map(review).collect::<Result<HashMap<_, _>, StoreError>>()
        })?;
        for entry in entries.values_mut() {
            match books::abandoned_at(tracker, &entry.row.track) {
                Some(at) if at > now => self.look_again_at(at),
                Some(_) if self.store.write(|tx| books::scrap_if_abandoned(tx, tracker, &entry.row, now))? => {
                    entry.row.track.halted_at = None;
                    self.source.shared.stir(&books::run_id(&entry.row));
                }
                _ => {}
            }
            entry.busy.clone().inspect(|busy| entry.stand(busy));
        }
        let is_sending = entries.values().any(|entry| entry.busy == Some(Standing::Sending));
        self.memory.patience_ms = if is_sending { self.memory.patience_ms.saturating_mul(2).max(REST_MS) } else { 0 };
        if is_sending {
            self.look_again_at(now.saturating_add(self.memory.patience_ms));
        }
        Ok(entries)
    }

    /// Returns how many tickets were listed.
    fn act(&mut self, entries: &mut HashMap<String, Entry>) -> Result<usize, SourceError> {
        let listed = self.client.list(&self.rules.tracker.active_states, self.rules.gates.labels())?;
        let (mut present, mut due) = (HashSet::new(), Vec::new());
        self.welcome(entries, &listed)?;
        for ticket in &listed {
            let Some(entry) = entries.get_mut(&ticket.id) else { continue };
            let standing = match self.rules.exclusion(ticket) {
                Some(_) if entry.row.run.is_some() => continue,
                Some(exclusion) => exclusion,
                None => {
                    entry.busy.clone().unwrap_or_else(|| self.rules.standing(ticket, false, &entry.row.track, now()))
                }
            };
            present.insert(ticket.id.as_str());
            self.memory.reprieves.remove(&ticket.id);
            entry.row.presence = Presence::Listed;
            entry.see(ticket);
            match standing {
                Standing::Due | Standing::Exhausted(_) => due.push((ticket, standing == Standing::Due)),
                standing => self.rest(entry, &standing),
            }
        }
        let [readable, unreadable] = self.departed(entries, &present)?;
        self.see_off(entries, &readable)?;
        due.sort_by_cached_key(|(ticket, _)| (self.memory.unreadable.contains(&ticket.id), dispatch::rank(ticket)));
        self.serve(entries, &due)?;
        self.see_off(entries, &unreadable)?;
        self.sweep(&present)?;
        Ok(listed.len())
    }

    /// Adds those that are new, and those that had finished or were gone, which keep what is known of them.
    fn welcome(&mut self, entries: &mut HashMap<String, Entry>, listed: &[Ticket]) -> Result<(), StoreError> {
        let newcomers = Vec::from_iter(listed.iter().filter(|ticket| !entries.contains_key(&ticket.id)));
        self.store.read(|tx| {
            for Ticket { id, .. } in newcomers {
                entries.insert(id.clone(), Entry::first_sight(tx, self.flow, id)?);
            }
            Ok(())
        })
    }

    fn rest(&mut self, entry: &mut Entry, standing: &Standing) {
        match standing {
            Standing::BackingOff(_, until) => self.look_again_at(*until),
            Standing::Unchanged(_) => entry.row.track.streak = 0,
            _ => {}
        }
        entry.stand(standing);
    }

    /// The inner error is for a ticket that cannot be read, and the outer for a tracker that cannot.
    pub fn fetch(&mut self, id: &str) -> Result<Result<Option<Ticket>, Standing>, SourceError> {
        self.memory.fetched_at.insert(id.to_owned(), now());
        let fault = match self.client.get(id) {
            Ok(found) => {
                self.memory.unreadable.remove(id);
                return Ok(Ok(found));
            }
            Err(fault @ TrackerFault::RateLimited(..)) => return Err(fault.into()),
            Err(fault) => fault,
        };
        self.newly_unreadable += usize::from(self.memory.unreadable.insert(id.to_owned()));
        if self.newly_unreadable >= FAULTS_MAX {
            return Err(fault.into());
        }
        Ok(Err(Standing::Unreadable(self.fault.insert(fault).to_string())))
    }

    /// `due` is in order, and says of each ticket whether it wants a pass, as opposed to being given up.
    fn serve(&mut self, entries: &mut HashMap<String, Entry>, due: &[(&Ticket, bool)]) -> Result<(), SourceError> {
        let mut seats = Seats::default();
        entries.values().filter(|it| it.busy == Some(Standing::Running)).for_each(|it| seats.take(&it.row.state));
        let stop = self.store.read(|tx| match tx.flows_paused()?.contains_key(self.flow) {
            true => Ok(Some("the flow is paused".to_owned())),
            false => stops_dispatch(tx, self.flow, &self.source.routes[0].0.flow),
        })?;
        let hindrance = |seats: &Seats, tracker, state: &str| {
            stop.clone().or_else(|| seats.shortage(tracker, state)).map(Standing::Queued)
        };
        let (mut verdicts, mut fetches) = (self.standing_verdicts(due), 0);
        for &(listed, wants_pass) in due {
            let Some(entry) = entries.get_mut(&listed.id) else { continue };
            let hindered = || hindrance(&seats, self.rules.tracker, &listed.state).filter(|_| wants_pass);
            if let Some(standing) = verdicts.remove(&listed.id).or_else(hindered) {
                entry.stand(&standing);
                continue;
            }
            fetches += 1;
            if fetches > FETCHES_MAX {
                self.look_again_at(now());
                continue;
            }
            let (ticket, standing) = self.confirm(entry)?;
            self.memory.overruled.remove(&listed.id);
            match (ticket, standing) {
                (Some(ticket), Standing::Due) => match hindrance(&seats, self.rules.tracker, &ticket.state) {
                    Some(standing) => entry.stand(&standing),
                    None if self.dispatch(entry, &ticket)? => seats.take(&ticket.state),
                    None => {}
                },
                (_, Standing::Exhausted(why)) => self.give_up(entry, &why)?,
                (_, standing) => {
                    self.rest(entry, &standing);
                    if !matches!(standing, Standing::Running | Standing::Sending | Standing::BackingOff(..)) {
                        self.memory.overruled.insert(listed.id.clone(), (listed.clone(), standing));
                    }
                }
            }
        }
        Ok(())
    }

    /// What earlier fetches found that is taken to hold still. Those that are oldest are fetched again.
    fn standing_verdicts(&self, due: &[(&Ticket, bool)]) -> HashMap<String, Standing> {
        let Memory { overruled, fetched_at, .. } = &*self.memory;
        let still_as_listed =
            |(ticket, _): &(&Ticket, bool)| overruled.get(&ticket.id).filter(|(old, _)| old == *ticket);
        let mut known = Vec::from_iter(due.iter().filter_map(still_as_listed));
        known.sort_by_key(|(ticket, _)| fetched_at.get(&ticket.id));
        known.into_iter().skip(REFETCHES_MAX).map(|(ticket, standing)| (ticket.id.clone(), standing.clone())).collect()
    }

    /// A list may lag, and may lack the relatives, so nothing is done on its word alone.
    fn confirm(&mut self, entry: &mut Entry) -> Result<(Option<Ticket>, Standing), SourceError> {
        if let Some(busy) = self.store.read(|tx| books::business(tx, &entry.row))? {
            entry.row.run = Some(books::run_id(&entry.row));
            return Ok((None, busy));
        }
        let ticket = match self.fetch(&entry.row.id)? {
            Ok(Some(ticket)) => ticket,
            other => return Ok((None, other.err().unwrap_or(Standing::Gone))),
        };
        entry.see(&ticket);
        let own = || self.rules.standing(&ticket, true, &entry.row.track, now());
        let standing = self.rules.exclusion(&ticket).unwrap_or_else(own);
        Ok((Some(ticket), standing))
    }

    /// Returns whether the ticket now takes a seat.
    fn dispatch(&mut self, entry: &mut Entry, ticket: &Ticket) -> Result<bool, SourceError> {
        let Ok(event) = EventId::try_from(format!("ticket-{}", uuid::Uuid::now_v7())) else { return Ok(false) };
        entry.row.track = self.rules.begin(ticket, &entry.row.track, event);
        entry.row.run = Some(books::run_id(&entry.row));
        entry.stand(&Standing::Running);
        // The event's sync covers this too.
        self.store.write(|tx| entry.save(tx))?;
        let (track, source) = (&entry.row.track, self.source);
        let (event, attempt) = (track.event.as_ref().map_or("", EventId::as_str), track.failures + 1);
        tracing::info!(flow = %self.flow, ticket = ?ticket.identifier, attempt, "dispatching a ticket");
        match self.runtime.block_on(source.offer_ticket(event, ticket, attempt)) {
            Err(Refusal::Malformed(why)) => {
                entry.stand(&Standing::Unreadable(why));
                Ok(false)
            }
            stored => Ok(stored?),
        }
    }

    pub fn give_up(&mut self, entry: &mut Entry, why: &str) -> Result<(), SourceError> {
        let (tracker, mut row) = (self.rules.tracker, entry.row.clone());
        row.standing = Standing::GivenUp(why.to_owned()).describe();
        self.store.write(|tx| books::give_up(tx, tracker, &mut row, why, now()).and_then(|()| tx.ticket_save(&row)))?;
        tracing::warn!(flow = %self.flow, ticket = ?row.identifier, "a ticket is given up: {why:?}");
        (entry.saved, entry.row) = (Some(row.clone()), row);
        self.source.shared.courier.wake();
        Ok(())
    }
}
