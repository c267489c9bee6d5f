//! Follows edits to the manifest and the flow files. A version that cannot be served changes nothing, and alerts.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use conduit_flow::{Flow, FlowName, Manifest, Rejected};
use conduit_store::{Store, Troubles, millis};
use notify::{RecursiveMode, Watcher};

use crate::catalog::equip;
use crate::{ListenError, Shared, alert, roster};

/// The backstop for changes that are not watched, such as a link that now points elsewhere.
const SWEEP_INTERVAL: Duration = Duration::from_secs(10);
/// Lets an editor or `git pull` finish.
const SETTLING_TIME: Duration = Duration::from_millis(50);
/// A file that is half written looks like a bad edit or a withdrawn flow, so those count only once they have lasted.
const CONFIRMATION_TIME: Duration = Duration::from_secs(1);

pub(crate) struct Reloads {
    changed: mpsc::SyncSender<()>,
    is_ordered: Arc<AtomicBool>,
}

impl Reloads {
    /// Serves every flow afresh, which also reads its secrets again.
    pub fn order(&self) {
        self.is_ordered.store(true, Ordering::Relaxed);
        let _ = self.changed.try_send(());
    }
}

#[derive(Default, PartialEq)]
struct Findings {
    troubles: Troubles,
    /// Served, but no longer in the manifest.
    unlisted: BTreeSet<FlowName>,
}

struct Reloader {
    shared: Arc<Shared>,
    listed: Vec<(FlowName, PathBuf)>,
    findings: Findings,
    /// Set until the findings have been acted on.
    found_at: Option<Instant>,
}

pub(crate) fn start(shared: &Arc<Shared>) -> Reloads {
    let (changed, changes) = mpsc::sync_channel(1);
    let reloads = Reloads { changed: changed.clone(), is_ordered: Arc::default() };
    let (keep_open, is_ordered) = (changed.clone(), Arc::clone(&reloads.is_ordered));
    let watcher = notify::recommended_watcher(move |event: notify::Result<notify::Event>| {
        if !event.is_ok_and(|event| event.kind.is_access()) {
            let _ = changed.try_send(());
        }
    });
    let mut watcher = watcher.inspect_err(|error| tracing::warn!("edits to flows will be noticed late: {error}")).ok();
    let mut reloader = Reloader {
        shared: Arc::clone(shared),
        listed: shared.settings.flows.clone(),
        findings: Findings::default(),
        found_at: Some(Instant::now()),
    };
    std::thread::spawn(move || {
        let _keep_open = keep_open;
        loop {
            // Again each time, because a directory that has been replaced is no longer watched.
            for dir in reloader.watched_dirs() {
                let _ = watcher.as_mut().map(|watcher| watcher.watch(&dir, RecursiveMode::NonRecursive));
            }
            if let Err(error) = reloader.look(is_ordered.swap(false, Ordering::Relaxed)) {
                tracing::error!("the state of the flows was not stored: {error}");
            }
            if changes.recv_timeout(reloader.found_at.map_or(SWEEP_INTERVAL, |_| CONFIRMATION_TIME)).is_ok() {
                std::thread::sleep(SETTLING_TIME);
                let _ = changes.try_recv();
            }
        }
    });
    reloads
}

impl Reloader {
    fn look(&mut self, afresh: bool) -> Result<(), ListenError> {
        let manifest = self.shared.settings.read_manifest();
        let listing = manifest.as_ref().ok().and_then(Option::as_ref).filter(|manifest| !manifest.flows.is_empty());
        if let Some(manifest) = listing.filter(|manifest| manifest.flows != self.listed) {
            self.listed = manifest.flows.clone();
            self.found_at = Some(Instant::now());
        }
        listing.inspect(|it| self.shared.dedup_ms.store(millis(it.retention.dedup), Ordering::Relaxed));
        listing.inspect(|it| self.shared.polls.set_gates(&it.gates));
        let findings = self.reload_all(&manifest, afresh);
        if findings != self.findings {
            for (name, trouble) in findings.troubles.iter().filter(|it| self.findings.troubles.get(it.0) != Some(it.1))
            {
                tracing::error!(flow = %name, "flow {name} was not reloaded: {trouble}");
            }
            (self.findings, self.found_at) = (findings, Some(Instant::now()));
        }
        if self.found_at.is_some_and(|moment| moment.elapsed() >= CONFIRMATION_TIME) {
            self.act(listing)?;
            self.found_at = None;
        }
        Ok(())
    }

    fn reload_all(&self, manifest: &Result<Option<Manifest>, Rejected>, afresh: bool) -> Findings {
        let (served, vendors) = (self.shared.catalog.flows(), self.shared.settings.vendors);
        let mut findings = Findings { troubles: Troubles::new(), unlisted: served.keys().cloned().collect() };
        for (name, path) in &self.listed {
            findings.unlisted.remove(name);
            let current = served.get(name).map(|served| &served.flow.source);
            let manifest = manifest.as_ref().map_err(Clone::clone);
            let reloaded = match manifest.and_then(|it| conduit_flow::load_under(path, vendors, it.as_ref())) {
                Ok(flow) if !afresh && current == Some(&flow.source) && !self.findings.troubles.contains_key(name) => {
                    Ok(())
                }
                Ok(flow) => self.serve(name, flow),
                Err(rejected) => Err(rejected.into()),
            };
            let Err(error) = reloaded else { continue };
            if let Some(Ok(last_good)) = current.filter(|_| afresh).cloned().map(conduit_flow::restore) {
                // If this fails too, the old secrets stay.
                let _ = self.serve(name, last_good);
            }
            let trouble = if let ListenError::Flow(rejected) = error { rejected.summary() } else { error.to_string() };
            findings.troubles.insert(name.clone(), trouble);
        }
        findings
    }

    fn serve(&self, name: &FlowName, flow: Flow) -> Result<(), ListenError> {
        let shared = &self.shared;
        let served = equip(name, flow, shared.home.path(), &shared.settings)?;
        let mut store = Store::open(&shared.home)?;
        shared.catalog.serve(&mut store, &shared.home, served, &shared.settings, &shared.channels)?;
        crate::slack::learn_identity(shared, &mut store)?;
        tracing::info!(flow = %name, "flow {name} was reloaded");
        shared.tell(crate::supervisor::Notice::Look);
        Ok(())
    }

    /// Each trouble alerts once, however often the listener restarts.
    fn act(&mut self, manifest: Option<&Manifest>) -> Result<(), ListenError> {
        let (shared, troubles) = (&self.shared, &self.findings.troubles);
        let mut store = Store::open(&shared.home)?;
        for name in std::mem::take(&mut self.findings.unlisted) {
            shared.catalog.withdraw(&name);
            tracing::warn!(flow = %name, "flow {name} has left the manifest; its queued runs wait for its return");
        }
        if let Some((path, manifest)) = shared.settings.manifest.as_ref().zip(manifest) {
            roster::remember(&mut store, path, manifest)?;
        }
        let served = shared.catalog.flows();
        let mut unserved = store.read(|tx| tx.flows_ever_served())?;
        unserved.retain(|name| !served.contains_key(name));
        if store.read(|tx| tx.flows_unserved())? != unserved {
            store.write(|tx| tx.flows_unserved_put(&unserved))?;
        }
        let known = store.read(|tx| tx.flow_troubles())?;
        if known != *troubles {
            store.write(|tx| {
                for (name, trouble) in troubles.iter().filter(|it| known.get(it.0) != Some(it.1)) {
                    alert::of_flow(shared, tx, name, trouble)?;
                }
                tx.flow_troubles_put(troubles)
            })?;
            shared.courier.wake();
        }
        Ok(())
    }

    fn watched_dirs(&self) -> Vec<PathBuf> {
        let files = self.listed.iter().map(|(_, path)| path).chain(&self.shared.settings.manifest);
        let dir_of = |path: PathBuf| if path.is_dir() { Some(path) } else { path.parent().map(Path::to_owned) };
        let mut dirs: Vec<PathBuf> = files.filter_map(|path| dir_of(std::path::absolute(path).ok()?)).collect();
        for served in self.shared.catalog.flows().values() {
            let flow = &served.flow;
            dirs.extend(flow.source.manifest.as_deref().and_then(Path::parent).map(Path::to_owned));
            dirs.extend(flow.source.files.keys().filter_map(|name| Some(flow.dir().join(name).parent()?.to_owned())));
        }
        // Where a directory is missing, its return shows in the nearest one that is there.
        dirs.iter().filter_map(|dir| dir.ancestors().find(|dir| dir.is_dir()).map(Path::to_owned)).collect()
    }
}
