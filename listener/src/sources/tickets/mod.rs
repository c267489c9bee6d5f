//! Polls a flow's tracker. Each has a thread that outlasts reloads, so no two polls of one flow ever overlap.

mod departures;
mod entry;
mod tick;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use conduit_adapters::trackers;
use conduit_adapters::webhook::OWN_DELIVERY_HEADER;
use conduit_channels::Mode;
use conduit_engine::dispatch::{Rules, Standing, event_body};
use conduit_engine::tracker::{TrackerClient, TrackerFault};
use conduit_flow::{FlowName, Gates, Ticket};
use conduit_store::{Millis, Store, millis, now, time_until};
use tokio::runtime::Handle;

use super::{Complaint, Source, SourceError};
use crate::Shared;
use crate::reply::Refusal;
use crate::served::Served;
use crate::writer::Writer;
use tick::Tick;

/// However often it is woken, a poll rests this long for each page that it has read.
const REST_MS: Millis = 1_000;
const PAGE_TICKETS: usize = 100;
/// After a poll that failed.
const RETRY_INTERVAL_MAX: Duration = Duration::from_secs(30);

/// The fact that holds why the latest poll of a flow failed, if it did.
pub fn poll_failure_fact(flow: &FlowName) -> String {
    format!("poll/{flow}")
}

/// How the rest of the listener reaches the polls.
#[derive(Default)]
pub(crate) struct Polls {
    bells: Mutex<BTreeMap<FlowName, SyncSender<()>>>,
    /// The manifest's.
    gates: Mutex<BTreeMap<FlowName, Gates>>,
}

fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Polls {
    /// Any number of calls during one poll lead to one more.
    pub fn wake(&self, flow: &FlowName) {
        locked(&self.bells).get(flow).map(|bell| bell.try_send(()));
    }

    pub fn wake_all(&self) {
        locked(&self.bells).values().for_each(|bell| _ = bell.try_send(()));
    }

    pub fn set_gates(&self, gates: &BTreeMap<FlowName, Gates>) {
        if std::mem::replace(&mut *locked(&self.gates), gates.clone()) != *gates {
            self.wake_all();
        }
    }
}

/// Starts a poll for each flow that lacks one, and has the others look at their flows again.
pub(super) fn staff(shared: &Arc<Shared>, writer: &Writer) {
    shared.polls.wake_all();
    // Trying a flow out must not take up real tickets.
    let flows = shared.catalog.flows();
    let polled = flows.values().filter(|it| it.flow.tracker().is_some() && shared.settings.mode == Mode::Live);
    for name in polled.map(|served| &served.name) {
        locked(&shared.polls.bells).entry(name.clone()).or_insert_with(|| {
            let (bell, rung) = mpsc::sync_channel(1);
            let (shared, writer, name, runtime) = (Arc::clone(shared), writer.clone(), name.clone(), Handle::current());
            std::thread::spawn(move || keep(&shared, &writer, &name, &runtime, &rung));
            bell
        });
    }
}

fn source_of(shared: &Arc<Shared>, writer: &Writer, name: &FlowName) -> Option<Source> {
    let served = Arc::clone(shared.catalog.flows().get(name)?);
    let index = served.flow.ingress.iter().position(|binding| binding.tracker().is_some())?;
    Some(Source { shared: Arc::clone(shared), writer: writer.clone(), routes: vec![(served, index)] })
}

impl Source {
    async fn offer_ticket(&self, event: &str, ticket: &Ticket, attempt: u32) -> Result<bool, Refusal> {
        let body = event_body(ticket, attempt);
        self.offer(&[(OWN_DELIVERY_HEADER, event.into())], &body, body.as_bytes()).await
    }
}

pub(super) async fn dispatch_samples(shared: Arc<Shared>, writer: Writer) {
    for (name, ticket) in &shared.settings.sample_tickets {
        let Some(source) = source_of(&shared, &writer, name) else { continue };
        match source.offer_ticket(&format!("sample-{}", uuid::Uuid::now_v7()), ticket, 1).await {
            Ok(true) => {}
            Ok(false) => tracing::warn!(flow = %name, "the sample ticket does not pass `when`"),
            Err(refusal) => tracing::error!(flow = %name, "the sample ticket was not dispatched: {refusal}"),
        }
    }
}

/// What one poll leaves to the next. Losing it costs only requests.
#[derive(Default)]
struct Memory {
    /// When each ticket was last fetched by itself.
    fetched_at: HashMap<String, Millis>,
    /// Tickets that looked due in the list and were not: how they were listed, and what they turned out to be.
    overruled: HashMap<String, (Ticket, Standing)>,
    /// Tickets whose latest fetch failed. They are fetched last.
    unreadable: HashSet<String>,
    /// Until when the run of each of these may finish a builtin, although the ticket has ended.
    reprieves: HashMap<String, Millis>,
    /// How long until the next look at a move that has yet to be sent.
    patience_ms: Millis,
    has_swept: bool,
}

/// A version of the flow, and the way to its tracker.
struct Link {
    served: Arc<Served>,
    client: Box<dyn TrackerClient>,
    store: Store,
}

fn keep(shared: &Arc<Shared>, writer: &Writer, name: &FlowName, runtime: &Handle, rung: &Receiver<()>) {
    let (mut link, mut memory) = (None, Memory::default());
    let (mut complaint, mut noted) = (Complaint::new(shared), None);
    loop {
        let Some(source) = source_of(shared, writer, name) else {
            (link, complaint) = (None, Complaint::new(shared));
            let _ = rung.recv();
            continue;
        };
        let interval = source.routes[0].0.flow.tracker().map_or(RETRY_INTERVAL_MAX, |tracker| tracker.interval);
        let polled = poll(&source, runtime, &mut link, &mut memory);
        let (rest, next) = match &polled {
            Ok((listed, next)) => {
                let pages = listed.div_ceil(PAGE_TICKETS).max(1) as Millis;
                ((pages * REST_MS).min(millis(interval)), (*next).min(now() + millis(interval)))
            }
            Err(SourceError::Tracker(TrackerFault::RateLimited(_, wait))) => (millis(*wait).max(REST_MS), 0),
            Err(_) => (REST_MS.min(millis(interval)), now() + millis(interval.min(RETRY_INTERVAL_MAX))),
        };
        complaint.check(format_args!("flow {name} cannot poll its tracker"), polled);
        if noted.as_ref() != Some(&complaint.text) {
            let put = Store::open(&shared.home)
                .and_then(|mut it| it.write(|tx| tx.fact_put(&poll_failure_fact(name), &complaint.text)));
            noted = put.ok().map(|()| complaint.text.clone());
        }
        std::thread::sleep(Duration::from_millis(rest.unsigned_abs()));
        let _ = rung.recv_timeout(time_until(next));
    }
}

/// Returns how many tickets were listed, and when the next poll is needed at the latest.
fn poll(
    source: &Source,
    runtime: &Handle,
    link: &mut Option<Link>,
    memory: &mut Memory,
) -> Result<(usize, Millis), SourceError> {
    let (shared, (served, index)) = (&source.shared, &source.routes[0]);
    let binding = &served.flow.ingress[*index];
    let Some(tracker) = binding.tracker() else { return Ok((0, Millis::MAX)) };
    // A reload also reads the secrets again.
    let Link { client, store, .. } = match link.take().filter(|link| Arc::ptr_eq(&link.served, served)) {
        Some(kept) => link.insert(kept),
        None => {
            memory.overruled.clear();
            let client = trackers::open(&tracker.access, &shared.settings.environment)?;
            link.insert(Link { served: Arc::clone(served), client, store: Store::open(&shared.home)? })
        }
    };
    let of_manifest = locked(&shared.polls.gates).get(&served.name).cloned().unwrap_or_default();
    let gates = shared.settings.gates.over(&of_manifest).over(&tracker.gates);
    let rules = Rules { tracker, gates, when: &binding.when };
    Tick::new(source, runtime, rules, &mut **client, store, memory).run()
}
