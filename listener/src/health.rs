//! Whether the listener is doing its job: `/healthz` and `/readyz`.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use axum::Json;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use conduit_engine::cost_budget::stops_dispatch;
use conduit_store::{Millis, Store, StoreError, now};
use serde_json::json;

use crate::Shared;
use crate::served::Served;
use crate::writer::Writer;

/// Anyone may ask, so an answer serves everyone for this long.
const ANSWER_LIFETIME: Duration = Duration::from_secs(1);
const PROBE_TIMEOUT: Duration = Duration::from_secs(5);
const BACKLOG_AGE_MAX_MS: Millis = 15 * 60_000;

/// What came of sending nothing down the path that events take to the disk.
#[derive(PartialEq)]
pub(crate) enum Probe {
    Stored,
    Failed,
    Stuck,
}

impl Probe {
    pub async fn take(writer: &Writer) -> Self {
        match tokio::time::timeout(PROBE_TIMEOUT, writer.store(None, Vec::new(), None)).await {
            Ok(Ok(_)) => Probe::Stored,
            Ok(Err(_)) => Probe::Failed,
            Err(_) => Probe::Stuck,
        }
    }
}

/// Why the latest try of a source has failed, for each that has.
#[derive(Default)]
pub(crate) struct Pollers(Mutex<Vec<String>>);

impl Pollers {
    pub fn replace(&self, old: Option<String>, new: Option<String>) {
        let mut failures = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(index) = failures.iter().position(|failure| Some(failure) == old.as_ref()) {
            failures.remove(index);
        }
        failures.extend(new);
    }

    pub fn failures(&self) -> Vec<String> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }
}

/// The problems that each check has found.
pub type Checks = BTreeMap<String, Vec<String>>;

pub(crate) struct Health {
    shared: Arc<Shared>,
    writer: Writer,
    latest: tokio::sync::Mutex<Option<(Instant, Checks)>>,
}

impl Health {
    pub fn new(shared: &Arc<Shared>, writer: &Writer) -> Arc<Self> {
        Arc::new(Self { shared: Arc::clone(shared), writer: writer.clone(), latest: Default::default() })
    }

    /// 200 even while a Slack socket is down, because restarting the listener would not help.
    pub fn liveness(&self) -> Response {
        let sockets: Vec<_> = self.shared.sockets.lock().values().cloned().collect();
        let status = if sockets.iter().all(|socket| socket.connected) { "ok" } else { "degraded" };
        Json(json!({ "status": status, "slack_sockets": sockets })).into_response()
    }

    /// The problems name flows and paths, so they are not for the public port.
    pub async fn readiness(&self, with_problems: bool) -> Response {
        let checks = self.checks().await;
        let is_ready = checks.values().all(Vec::is_empty);
        let passed: BTreeMap<_, _> = checks.iter().map(|(name, problems)| (name, problems.is_empty())).collect();
        let mut body = json!({ "ready": is_ready, "checks": passed });
        if with_problems {
            body["problems"] = checks.values().flatten().cloned().collect();
        }
        (if is_ready { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE }, Json(body)).into_response()
    }

    pub async fn checks(&self) -> Checks {
        let mut latest = self.latest.lock().await;
        if let Some((_, checks)) = latest.as_ref().filter(|(taken, _)| taken.elapsed() < ANSWER_LIFETIME) {
            return checks.clone();
        }
        let store = match Probe::take(&self.writer).await {
            Probe::Stored => None,
            Probe::Failed => Some("events cannot be stored; check the free space of Conduit's home"),
            Probe::Stuck => Some("the store does not answer; check its disk"),
        };
        let is_deaf = self.shared.sockets.lock().values().any(|socket| !socket.connected);
        let (backlog, spent) = tokio::task::block_in_place(|| (self.old_backlogs(), self.spent_flows()));
        let checks = [
            ("store", store.into_iter().map(String::from).collect()),
            ("slack_socket", is_deaf.then(|| "a socket to Slack is down".to_owned()).into_iter().collect()),
            ("pollers", self.shared.pollers.failures()),
            ("cost_budget", spent.unwrap_or_else(|error| vec![error.to_string()])),
            ("backlog", backlog.unwrap_or_else(|error| vec![error.to_string()])),
        ];
        let checks = checks.into_iter().map(|(name, problems)| (name.to_owned(), problems)).collect();
        latest.insert((Instant::now(), checks)).1.clone()
    }

    fn spent_flows(&self) -> Result<Vec<String>, StoreError> {
        let flows = self.shared.catalog.flows();
        let capped = flows.values().filter(|served| served.flow.cost_budget.process.is_some());
        let why = |it: &Arc<Served>| Store::open(&self.shared.home)?.read(|tx| stops_dispatch(tx, &it.name, &it.flow));
        capped.filter_map(|served| why(served).transpose()).collect()
    }

    /// A flow that is paused is meant to have one.
    fn old_backlogs(&self) -> Result<Vec<String>, StoreError> {
        let (now, served) = (now(), self.shared.catalog.flows());
        Store::open(&self.shared.home)?.read(|tx| {
            let (paused, mut problems) = (tx.flows_paused()?, Vec::new());
            for backlog in tx.backlogs(now - BACKLOG_AGE_MAX_MS)?.iter().filter(|it| !paused.contains_key(&it.flow)) {
                let (flow, minutes) = (&backlog.flow, (now - backlog.due_since) / 60_000);
                let fix = if served.contains_key(flow) { "raise max_concurrent_runs" } else { "it is not served" };
                problems.push(format!("a run of flow {flow} has waited {minutes} minutes for a slot; {fix}"));
            }
            Ok(problems)
        })
    }
}
