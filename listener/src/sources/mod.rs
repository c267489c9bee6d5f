//! Events that nobody sends: each source is a task that fetches them, and hands them to the one accept path.
//!
//! A source stores an event under an id that it would choose again, and only then notes its progress. So it may be
//! stopped at any moment, by a crash or by a reload.

mod drop_box;
mod lookout;
mod recovery;
mod schedule;
mod tickets;
mod tray;

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use conduit_channels::Mode;
use conduit_flow::Entry;
use conduit_store::{Store, StoreError};
use tokio::task::{JoinHandle, block_in_place};

use crate::Shared;
use crate::delivery::{self, Route};
use crate::reply::Refusal;
use crate::writer::Writer;
pub(crate) use drop_box::directory;
use lookout::Lookout;
pub(crate) use tickets::Polls;
pub use tickets::poll_failure_fact;

/// A reload is followed within this time.
const LOOK_INTERVAL: Duration = Duration::from_secs(1);
/// After the store or the disk has failed.
const RETRY_INTERVAL: Duration = Duration::from_secs(5);

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Kind {
    Schedule(String, usize),
    /// A flow and a webhook, which several of its bindings may name.
    Recovery(String, String),
    /// Flows may share a directory, as they may a route.
    DropBox(PathBuf),
}

#[derive(Clone)]
struct Source {
    shared: Arc<Shared>,
    writer: Writer,
    /// Never empty.
    routes: Vec<Route>,
}

#[derive(Debug, thiserror::Error)]
enum SourceError {
    #[error(transparent)]
    Store(#[from] StoreError),
    #[error(transparent)]
    Refused(#[from] Refusal),
    #[error(transparent)]
    GitHub(#[from] conduit_adapters::api::ApiError),
    #[error(transparent)]
    Tracker(#[from] conduit_engine::tracker::TrackerFault),
    #[error(transparent)]
    Engine(#[from] conduit_engine::EngineError),
    #[error(transparent)]
    Io(#[from] std::io::Error),
}

pub(crate) fn start(shared: &Arc<Shared>, writer: &Writer) {
    tokio::spawn(follow_catalog(Arc::clone(shared), writer.clone()));
    tokio::spawn(tickets::dispatch_samples(Arc::clone(shared), writer.clone()));
}

async fn follow_catalog(shared: Arc<Shared>, writer: Writer) {
    let mut running: BTreeMap<Kind, (Vec<Route>, JoinHandle<()>)> = BTreeMap::new();
    let mut lookouts: BTreeMap<PathBuf, Arc<Lookout>> = BTreeMap::new();
    loop {
        let flows = shared.catalog.flows();
        tickets::staff(&shared, &writer);
        let wanted = wanted(&shared);
        let same = |old: &Route, new: &Route| Arc::ptr_eq(&old.0, &new.0);
        for (kind, (routes, task)) in std::mem::take(&mut running) {
            let is_current =
                |new: &Vec<Route>| new.len() == routes.len() && routes.iter().zip(new).all(|(a, b)| same(a, b));
            if wanted.get(&kind).is_some_and(is_current) {
                running.insert(kind, (routes, task));
            } else {
                task.abort();
                let _ = task.await;
            }
        }
        lookouts.retain(|dir, _| wanted.contains_key(&Kind::DropBox(dir.clone())));
        for (kind, routes) in wanted {
            let source = Source { shared: Arc::clone(&shared), writer: writer.clone(), routes: routes.clone() };
            running.entry(kind.clone()).or_insert_with(|| match kind {
                Kind::Schedule(..) => (routes, tokio::spawn(schedule::keep(source))),
                Kind::Recovery(_, hook) => (routes, tokio::spawn(recovery::keep(source, hook))),
                Kind::DropBox(dir) => {
                    let lookout = Arc::clone(lookouts.entry(dir.clone()).or_insert_with(|| Arc::new(Lookout::new())));
                    (routes, tokio::spawn(drop_box::keep(source, dir, lookout)))
                }
            });
        }
        while Arc::ptr_eq(&flows, &shared.catalog.flows()) {
            tokio::time::sleep(LOOK_INTERVAL).await;
        }
    }
}

fn wanted(shared: &Shared) -> BTreeMap<Kind, Vec<Route>> {
    let mut wanted: BTreeMap<Kind, Vec<Route>> = BTreeMap::new();
    for (name, served) in shared.catalog.flows().iter() {
        for (index, binding) in served.flow.ingress.iter().enumerate() {
            let mut want = |kind| wanted.entry(kind).or_default().push((Arc::clone(served), index));
            match &binding.entry {
                Entry::Schedule(_) => want(Kind::Schedule(name.to_string(), index)),
                Entry::File(_) => served.drop_dirs[index].iter().for_each(|dir| want(Kind::DropBox(dir.clone()))),
                // Trying a flow out must not run what the real service has missed.
                Entry::Webhook { .. } if shared.settings.mode == Mode::Live => {
                    for hook in recovery::hooks_reaching(served, index) {
                        want(Kind::Recovery(name.to_string(), hook.to_owned()));
                    }
                }
                Entry::Webhook { .. } | Entry::Chat(_) | Entry::Tracker(_) => {}
            }
        }
    }
    wanted
}

impl Source {
    /// Returns once the event is on the disk, or false if no flow wants it. `raw` is what `content_hash` covers.
    async fn offer(&self, headers: &[(&str, Cow<'_, str>)], body: &str, raw: &[u8]) -> Result<bool, Refusal> {
        let sorted = block_in_place(|| delivery::offer(self.routes.clone(), headers, body, raw, &self.writer.log))?;
        if sorted.arrivals.is_empty() {
            return Ok(false);
        }
        self.writer.store(None, sorted.arrivals, None).await.map(|_| true)
    }

    /// Logs what could not become an event, for `conduit events`.
    fn dismiss(&self, id: &str, why: &str) {
        for (served, _) in &self.routes {
            tracing::warn!(flow = %served.name, "{id:?} starts nothing: {why}");
            self.writer.log.filtered(&served.name, Some(id), None, why);
        }
    }

    fn recall<T: serde::de::DeserializeOwned>(&self, fact: &str) -> Result<Option<T>, StoreError> {
        block_in_place(|| Store::open(&self.shared.home)?.read(|tx| tx.fact(fact)))
    }

    fn remember(&self, fact: &str, value: &impl serde::Serialize) -> Result<(), StoreError> {
        block_in_place(|| Store::open(&self.shared.home)?.write(|tx| tx.fact_put(fact, value)))
    }
}

/// Logs a lasting failure once, and shows it in `/readyz` until it ends or its source does.
struct Complaint {
    shared: Arc<Shared>,
    text: Option<String>,
}

impl Complaint {
    fn new(shared: &Arc<Shared>) -> Self {
        Self { shared: Arc::clone(shared), text: None }
    }

    fn check<T>(&mut self, what: impl std::fmt::Display, result: Result<T, SourceError>) -> Option<T> {
        let text = result.as_ref().err().map(|error| format!("{what}: {error}"));
        if text != self.text {
            text.iter().for_each(|text| tracing::error!("{text}"));
            self.shared.pollers.replace(std::mem::replace(&mut self.text, text.clone()), text);
        }
        result.ok()
    }
}

impl Drop for Complaint {
    fn drop(&mut self) {
        self.shared.pollers.replace(self.text.take(), None);
    }
}
