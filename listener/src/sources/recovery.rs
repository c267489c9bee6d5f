//! Fetches the deliveries that GitHub could not make, since it never tries again.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::time::Duration;

use conduit_adapters::api::ApiError;
use conduit_adapters::github::{Attempt, Hook};
use conduit_flow::Recovery;
use conduit_store::{Millis, now};
use secrecy::{ExposeSecret, SecretString};

use super::{Complaint, Source, SourceError};
use crate::reply::Refusal;
use crate::served::Served;

/// Attempts are listed late, so each scan looks this far behind the one before.
const OVERLAP_MS: Millis = 3_600_000;
const RETRY_INTERVAL: Duration = Duration::from_secs(60);

#[derive(serde::Serialize, serde::Deserialize)]
struct Progress {
    /// What came before the binding was first served was not missed.
    began_at: Millis,
    scanned_at: Millis,
    /// What has been fetched and may be listed again: GitHub goes on calling it failed.
    fetched: BTreeMap<String, Millis>,
}

/// The recovered webhooks whose live deliveries a binding is offered: those to its route that its secret verifies.
pub(super) fn hooks_reaching(served: &Served, index: usize) -> BTreeSet<&str> {
    let is_ours =
        |secret: &SecretString| served.secrets[index].iter().any(|ours| ours.expose_secret() == secret.expose_secret());
    let route = served.flow.ingress[index].route();
    let bindings = served.flow.ingress.iter().zip(&served.secrets);
    let alike = bindings.filter(|(binding, secrets)| binding.route() == route && secrets.iter().any(is_ours));
    alike.filter_map(|(binding, _)| Some(binding.recovery()?.hook.as_str())).collect()
}

pub(super) async fn keep(source: Source, hook: String) {
    let served = &source.routes[0].0;
    let bindings = served.flow.ingress.iter().zip(&served.api_tokens);
    let recoveries = bindings.filter_map(|(binding, token)| binding.recovery().zip(token.as_ref()));
    let keenest = recoveries.filter(|(it, _)| it.hook == hook).min_by_key(|(it, _)| it.interval);
    let Some((recovery, token)) = keenest else { return };
    let mut complaint = Complaint::new(&source.shared);
    loop {
        let scanned = scan(&source, recovery, token).await;
        let done = complaint.check(format_args!("flow {} cannot recover missed deliveries", served.name), scanned);
        tokio::time::sleep(done.map_or(recovery.interval.min(RETRY_INTERVAL), |()| recovery.interval)).await;
    }
}

async fn scan(source: &Source, recovery: &Recovery, token: &SecretString) -> Result<(), SourceError> {
    let (flow, started_at) = (&source.routes[0].0.name, now());
    let fact = format!("recovery/{flow}/{}", recovery.hook);
    let mut progress = match source.recall(&fact)? {
        Some(progress) => progress,
        None => {
            // GitHub's times are whole seconds.
            let began_at = started_at - started_at % 1000;
            let progress = Progress { began_at, scanned_at: began_at, fetched: BTreeMap::new() };
            source.remember(&fact, &progress)?;
            progress
        }
    };
    let horizon = || source.shared.dedup_horizon();
    let since = (progress.scanned_at - OVERLAP_MS).max(progress.began_at).max(horizon());
    let hook = Hook::new(recovery, token)?;
    let mut first_error = None;
    for attempt in missed(&hook, since).await? {
        if !progress.fetched.contains_key(&attempt.guid) && attempt.delivered_at >= horizon() {
            match fetch(source, &hook, &attempt).await {
                Ok(()) => _ = progress.fetched.insert(attempt.guid, attempt.delivered_at),
                Err(error) => _ = first_error.get_or_insert(error),
            }
        }
    }
    // After a failure the next scan has to reach as far back, to try that delivery again.
    if first_error.is_none() {
        progress.scanned_at = started_at;
        progress.fetched.retain(|_, delivered_at| *delivered_at >= started_at - OVERLAP_MS);
    }
    source.remember(&fact, &progress)?;
    first_error.map_or(Ok(()), Err)
}

/// The attempts at deliveries that never succeeded, oldest first.
async fn missed(hook: &Hook<'_>, since: Millis) -> Result<Vec<Attempt>, ApiError> {
    let (mut failed, mut arrived, mut at) = (Vec::new(), HashSet::new(), None);
    loop {
        let page = patiently(|| hook.page(at.as_ref())).await?;
        let is_far_enough = page.attempts.last().is_none_or(|oldest| oldest.delivered_at < since);
        for attempt in page.attempts.into_iter().filter(|attempt| attempt.delivered_at >= since) {
            if attempt.succeeded() { _ = arrived.insert(attempt.guid) } else { failed.push(attempt) }
        }
        at = page.older.filter(|_| !is_far_enough);
        if at.is_none() {
            return Ok(failed.into_iter().rev().filter(|attempt| !arrived.contains(&attempt.guid)).collect());
        }
    }
}

async fn fetch(source: &Source, hook: &Hook<'_>, attempt: &Attempt) -> Result<(), SourceError> {
    let Some(delivery) = patiently(|| hook.delivery(attempt)).await? else {
        source.dismiss(&attempt.guid, "the delivery was missed, and GitHub no longer has its payload");
        return Ok(());
    };
    let headers: Vec<_> = delivery.headers.iter().map(|(name, value)| (name.as_str(), value.into())).collect();
    let body = delivery.payload.get();
    match source.offer(&headers, body, body.as_bytes()).await {
        Ok(_) => tracing::info!(flow = %source.routes[0].0.name, event = ?attempt.guid, "fetched a missed delivery"),
        Err(Refusal::Malformed(why)) => source.dismiss(&attempt.guid, &why),
        Err(refusal) => return Err(refusal.into()),
    }
    Ok(())
}

/// Waits out a rate limit where it is met, so that a long scan need not begin again.
async fn patiently<T, F: Future<Output = Result<T, ApiError>>>(call: impl Fn() -> F) -> Result<T, ApiError> {
    loop {
        let pause = match call().await {
            Err(ApiError::RateLimited { pause, .. }) => pause,
            outcome => return outcome,
        };
        tracing::warn!("recovery waits {pause:.0?} for GitHub's rate limit");
        tokio::time::sleep(pause).await;
    }
}
