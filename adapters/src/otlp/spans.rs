//! A pass's journal as spans. An entry's `detail` and a card's id can hold a model's or an event's words, so neither is
//! exported.

use std::collections::BTreeMap;

use conduit_flow::sha256_hex;
use conduit_store::{Call, CallResult, ConcludedPass, Entry, Millis, Outcome};
use serde::Serialize;
use serde_json::{Value, json};

const KIND_INTERNAL: u8 = 1;
const KIND_CLIENT: u8 = 3;
const STATUS_ERROR: u8 = 2;

/// The entries that say how a visit stands. Its last one is its result.
const RESULTS: &[&str] =
    &["passed", "rejected", "reused", "skipped", "failed", "parse_miss", "interrupted", "held", "scrapped"];
const FAILURES: &[&str] = &["failed", "parse_miss", "held", "scrapped"];

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Span {
    trace_id: String,
    span_id: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    parent_span_id: String,
    name: String,
    kind: u8,
    start_time_unix_nano: String,
    end_time_unix_nano: String,
    attributes: Vec<Value>,
    status: Value,
}

impl Span {
    /// `identity` tells it from the other spans of its trace.
    fn new(trace_id: &str, identity: Value, name: String, (start, end): (Millis, Millis)) -> Self {
        let nanos = |moment: Millis| (i128::from(moment) * 1_000_000).to_string();
        Self {
            trace_id: trace_id.to_owned(),
            span_id: sha256_hex(format!("{trace_id}{identity}"))[..16].to_owned(),
            parent_span_id: String::new(),
            name,
            kind: KIND_INTERNAL,
            start_time_unix_nano: nanos(start.min(end)),
            end_time_unix_nano: nanos(end),
            attributes: Vec::new(),
            status: json!({}),
        }
    }

    fn child(&self, identity: Value, name: String, times: (Millis, Millis)) -> Self {
        Self { parent_span_id: self.span_id.clone(), ..Self::new(&self.trace_id, identity, name, times) }
    }

    fn fail(&mut self, error: impl ToString) {
        self.status = json!({ "code": STATUS_ERROR });
        self.attributes.push(text("error.type", error));
    }
}

pub(super) fn text(key: &str, value: impl ToString) -> Value {
    json!({ "key": key, "value": { "stringValue": value.to_string() } })
}

fn integer(key: &str, value: impl Into<u64>) -> Value {
    json!({ "key": key, "value": { "intValue": value.into().to_string() } })
}

/// The same pass always gives the same ids. `entries` are its own, in order.
pub fn spans(pass: &ConcludedPass, entries: &[Entry]) -> Vec<Span> {
    let trace_id = sha256_hex(json!([pass.run_id, pass.run_created_at, pass.key.number]).to_string());
    let times = (pass.started_at, pass.ended_at);
    let mut root = Span::new(&trace_id[..32], json!("pass"), format!("pass {}", pass.flow), times);
    root.attributes = vec![
        text("conduit.flow", &pass.flow),
        text("conduit.run.id", &pass.run_id),
        integer("conduit.pass", pass.key.number),
        text("conduit.outcome", pass.outcome),
    ];
    if matches!(pass.outcome, Outcome::Scrapped | Outcome::Escalated) {
        root.fail(pass.outcome);
    }
    let mut visits: BTreeMap<_, Vec<&Entry>> = BTreeMap::new();
    for entry in entries {
        let counts = matches!(&*entry.kind, "started" | "asked" | "model_call") || RESULTS.contains(&&*entry.kind);
        if let Some((card, station)) = entry.card.as_ref().zip(entry.station.as_ref()).filter(|_| counts) {
            visits.entry((card.as_str(), station.as_str(), entry.visit.unwrap_or(0))).or_default().push(entry);
        }
    }
    let mut spans = Vec::new();
    for (key @ (_, station, number), entries) in visits {
        let moments = || entries.iter().map(|entry| entry.at);
        let times = (moments().min().unwrap_or(pass.started_at), moments().max().unwrap_or(pass.ended_at));
        let mut visit = root.child(json!(key), format!("station {station}"), times);
        let attempts = entries.iter().filter(|entry| entry.kind == "started").count() as u64;
        visit.attributes = vec![
            text("conduit.station", station),
            integer("conduit.visit", number),
            integer("conduit.attempts", attempts),
        ];
        if let Some(result) = entries.iter().map(|entry| &*entry.kind).rfind(|kind| RESULTS.contains(kind)) {
            visit.attributes.push(text("conduit.result", result));
            if FAILURES.contains(&result) {
                visit.fail(result);
            }
        }
        spans.extend(entries.iter().filter_map(|entry| Some(call_span(&visit, entry.call.as_ref()?, entry.at))));
        spans.push(visit);
    }
    spans.push(root);
    spans
}

fn call_span(visit: &Span, call: &Call, ended_at: Millis) -> Span {
    let times = (ended_at - call.duration_ms, ended_at);
    let mut span = visit.child(json!(["call", call.id, ended_at]), format!("chat {}", call.model), times);
    span.kind = KIND_CLIENT;
    span.attributes = vec![
        text("gen_ai.operation.name", "chat"),
        text("gen_ai.provider.name", &call.provider),
        text("gen_ai.request.model", &call.model),
    ];
    if let Some(usage) = call.usage {
        span.attributes.extend([
            // The conventions count cached tokens as input too.
            integer("gen_ai.usage.input_tokens", usage.total() - usage.output_tokens),
            integer("gen_ai.usage.cache_read.input_tokens", usage.cache_read_tokens),
            integer("gen_ai.usage.cache_creation.input_tokens", usage.cache_write_tokens),
            integer("gen_ai.usage.output_tokens", usage.output_tokens),
        ]);
    }
    let cost =
        |usd: conduit_flow::Usd| json!({ "key": "conduit.cost_usd", "value": { "doubleValue": usd.0 as f64 / 1e9 } });
    span.attributes.extend(call.cost_usd.map(cost));
    if call.result != CallResult::Used {
        span.fail(call.result);
    }
    span
}
