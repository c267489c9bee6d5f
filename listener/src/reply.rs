//! Everything that a sender can be told, and the one place where it becomes HTTP.

use axum::Json;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use conduit_flow::FlowName;
use conduit_store::RunId;
use serde::Serialize;
use serde_json::json;

use crate::body::BODY_BYTES_MAX;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, strum::Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub(crate) enum Outcome {
    Accepted,
    /// Accepted while every slot that it could use is taken.
    Queued,
    Coalesced,
    Duplicate,
    Filtered,
    PassLimit,
    RunNotAppendable,
    /// It came from a tracker, which is polled now.
    Woken,
}

/// What one flow made of a delivery.
#[derive(Clone, Serialize)]
pub(crate) struct Receipt {
    pub outcome: Outcome,
    pub run_id: Option<RunId>,
    pub flow: FlowName,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
}

/// Nothing has been stored.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Refusal {
    #[error("no flow takes a POST at this path")]
    NoRoute,
    #[error("{0}")]
    BadSignature(String),
    #[error("too many deliveries from this address have had a bad signature")]
    TooManyFailures,
    #[error("the body is larger than the limit of {} MiB", BODY_BYTES_MAX >> 20)]
    TooLarge,
    #[error("{0}")]
    Malformed(String),
    #[error("too many large deliveries are arriving at once; send it again")]
    Overloaded,
    #[error("the event could not be stored; send it again")]
    Unstored,
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        let (status, error) = match self {
            Refusal::NoRoute => (StatusCode::NOT_FOUND, "unknown_route"),
            Refusal::BadSignature(_) => (StatusCode::UNAUTHORIZED, "bad_signature"),
            Refusal::TooManyFailures => (StatusCode::TOO_MANY_REQUESTS, "too_many_failures"),
            Refusal::TooLarge => (StatusCode::PAYLOAD_TOO_LARGE, "too_large"),
            Refusal::Malformed(_) => (StatusCode::BAD_REQUEST, "malformed"),
            Refusal::Overloaded | Refusal::Unstored => (StatusCode::SERVICE_UNAVAILABLE, "unavailable"),
        };
        let passes = matches!(status, StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE);
        let body = Json(json!({ "error": error, "reason": self.to_string() }));
        (status, passes.then_some([("retry-after", "5")]), body).into_response()
    }
}

/// Where flows share a route, the top level speaks for the first that stored the event, and `flows` lists them all.
pub(crate) fn acknowledge(receipts: &[Receipt]) -> Response {
    #[derive(Serialize)]
    struct Body<'a> {
        #[serde(flatten)]
        first: Option<&'a Receipt>,
        #[serde(skip_serializing_if = "Option::is_none")]
        flows: Option<&'a [Receipt]>,
    }
    let first = receipts.iter().min_by_key(|receipt| receipt.outcome == Outcome::Filtered);
    Json(Body { first, flows: (receipts.len() > 1).then_some(receipts) }).into_response()
}
