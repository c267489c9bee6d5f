//! Turns a webhook delivery into an event for each flow that wants it.

use std::borrow::Cow;
use std::sync::Arc;

use axum::http::HeaderMap;
use conduit_adapters::webhook::{self, Flaw, Scheme};
use conduit_engine::{Arrival, Subject};
use conduit_flow::json::{self, Document};
use conduit_flow::{Binding, Event, EventIdRule, decode_text, sha256_hex};
use conduit_store::{EventId, NewEvent, Packed, now};

use crate::reply::{Outcome, Receipt, Refusal};
use crate::served::Served;
use crate::sources::Polls;
use crate::writer::IgnoredLog;

/// A flow and the index of one of its bindings.
pub(crate) type Route = (Arc<Served>, usize);

#[derive(Default)]
pub(crate) struct Sorted {
    pub arrivals: Vec<(Arc<Served>, Arrival)>,
    pub ignored: Vec<Receipt>,
}

pub(crate) fn sort(
    mut routes: Vec<Route>,
    headers: &HeaderMap,
    body: &[u8],
    log: &IgnoredLog,
    polls: &Polls,
) -> Result<Sorted, Refusal> {
    let mut flaws = Vec::new();
    routes.retain(|route| authenticate(route, headers, body).map_err(|flaw| flaws.push(flaw)).is_ok());
    if let Some((flaw, names)) = flaws.into_iter().max().filter(|_| routes.is_empty()) {
        return Err(Refusal::BadSignature(format!("the {} header {flaw}", names.join(" or "))));
    }
    // What a tracker says about itself is not read: the poll finds out.
    let is_wake = |(served, index): &mut Route| served.flow.ingress[*index].tracker().is_some();
    let woken = routes.extract_if(.., is_wake).map(|(served, _)| {
        polls.wake(&served.name);
        Receipt { outcome: Outcome::Woken, run_id: None, flow: served.name.clone(), reason: None }
    });
    let mut woken = Vec::from_iter(woken);
    if routes.is_empty() {
        return Ok(Sorted { ignored: woken, ..Sorted::default() });
    }
    let content_type = headers.get("content-type").and_then(|value| value.to_str().ok()).unwrap_or_default();
    let text = webhook::form_payload(content_type, body).map_or_else(|| decode_text(body), Ok).map_err(malformed)?;
    let kept = headers.keys().map(|name| name.as_str()).filter(|name| !webhook::is_credential(name));
    let kept: Vec<_> = kept.map(|name| (name, String::from_utf8_lossy(headers[name].as_bytes()))).collect();
    let mut sorted = offer(routes, &kept, &text, body, log)?;
    sorted.ignored.append(&mut woken);
    Ok(sorted)
}

/// A failure comes with the headers in which the proof was looked for.
fn authenticate(
    (served, index): &Route,
    headers: &HeaderMap,
    body: &[u8],
) -> Result<(), (Flaw, &'static [&'static str])> {
    let (scheme, mut worst) = (scheme(&served.flow.ingress[*index]), Flaw::Missing);
    for secret in &served.secrets[*index] {
        match scheme.verify(secret, headers, body, now()) {
            Ok(()) => return Ok(()),
            Err(flaw) => worst = worst.max(flaw),
        }
    }
    Err((worst, scheme.proof_headers()))
}

/// The listener's own sources name their events as a sender with no scheme of its own does.
fn scheme(binding: &Binding) -> Scheme {
    Scheme::of(binding).unwrap_or(Scheme::GitHub)
}

fn malformed(why: impl std::fmt::Display) -> Refusal {
    Refusal::Malformed(format!("the body cannot be used: {why}"))
}

/// Each flow takes a genuine event through the first of its bindings that wants it. `raw` is what `content_hash` covers.
pub(crate) fn offer(
    routes: Vec<Route>,
    headers: &[(&str, Cow<str>)],
    body: &str,
    raw: &[u8],
    log: &IgnoredLog,
) -> Result<Sorted, Refusal> {
    let document = Document::parse(body).map_err(malformed)?;
    let event = Event { headers, body: &document, received_at_ms: now() };
    let (mut sorted, mut passed_over, mut first_error) = (Sorted::default(), Vec::new(), None);
    for (served, index) in &routes {
        if sorted.has(served) {
            continue;
        }
        let binding = &served.flow.ingress[*index];
        let reason = match unwanted(binding, &event) {
            Some(reason) => reason,
            None => match event_id(binding, &event, raw).and_then(|id| arrival(served, binding, &event, id)) {
                Ok(arrival) => {
                    sorted.arrivals.push((Arc::clone(served), arrival));
                    continue;
                }
                Err(error) => first_error.insert(error).clone(),
            },
        };
        passed_over.push((served, binding, reason));
    }
    if let Some(error) = first_error.filter(|_| sorted.arrivals.is_empty()) {
        return Err(Refusal::Malformed(error));
    }
    for (served, binding, reason) in passed_over {
        let flow = served.name.clone();
        if !sorted.has(served) {
            let id = event_id(binding, &event, raw).ok();
            log.filtered(&flow, id.as_deref(), binding.subject(&event).ok().flatten(), &reason);
        }
        sorted.ignored.push(Receipt { outcome: Outcome::Filtered, run_id: None, flow, reason: Some(reason) });
    }
    Ok(sorted)
}

impl Sorted {
    fn has(&self, served: &Served) -> bool {
        self.arrivals.iter().any(|(taker, _)| taker.name == served.name)
    }
}

/// Why the binding ignores the event. One that cancels need not also pass `when`.
pub(crate) fn unwanted(binding: &Binding, event: &Event) -> Option<String> {
    if webhook::is_ping(event.header(webhook::EVENT_HEADER)) {
        return Some("a ping starts nothing".to_owned());
    }
    let failed = binding.filter(event).filter(|_| !binding.cancels(event))?;
    Some(format!("`when` requires that {failed}, but it is {}", event.describe(&failed.selector)))
}

pub(crate) fn arrival(served: &Served, binding: &Binding, event: &Event, id: String) -> Result<Arrival, String> {
    let id = EventId::try_from(id).map_err(|error| format!("the event id is not valid: use {}", error.rule))?;
    let subject = binding.subject(event).map_err(|error| error.to_string())?.map(|key| Subject {
        key,
        max_passes: binding.max_passes,
        on_new_event: binding.on_new_event,
        debounce: binding.debounce,
        cancels: binding.cancels(event),
        follows_up: false,
    });
    let substrate = Packed::new(binding.substrate(event, served.name.as_str(), id.as_str()).as_bytes());
    Ok(Arrival {
        event: NewEvent { flow: served.name.clone(), id, received_at: event.received_at_ms, substrate, chat: None },
        subject,
    })
}

fn event_id(binding: &Binding, event: &Event, body: &[u8]) -> Result<String, String> {
    let header = |name: &str| event.header(name).filter(|id| !id.is_empty()).map(Cow::Borrowed);
    let delivery = || scheme(binding).delivery_id(event);
    let given = match &binding.event_id {
        EventIdRule::Delivery => delivery(),
        EventIdRule::From(selector) => event.identity(selector).filter(|id| !id.is_empty()).or_else(delivery),
        EventIdRule::ContentHash => Some(sha256_hex(body).into()),
        EventIdRule::Required => {
            let in_body = || event.body.get(&["id".to_owned()]).and_then(json::scalar);
            let id = delivery().or_else(|| header(webhook::REQUEST_HEADER)).or_else(in_body);
            Some(id.ok_or("the delivery has no id; send one in X-Conduit-Delivery-Id")?)
        }
    };
    // Without an id, two equal bodies may be two events, and losing one would be worse than running both.
    Ok(given.map_or_else(|| uuid::Uuid::now_v7().to_string(), Cow::into_owned))
}
