//! What every request to GitHub carries, and what its answers mean.

use std::time::Duration;

use conduit_store::{Millis, time_until};
use reqwest::header::{ACCEPT, HeaderMap, HeaderName, HeaderValue};
use reqwest::{StatusCode, Url};
use serde_json::Value;

use crate::api::{Answer, ApiError};

pub const SERVICE: &str = "GitHub";
/// The most that it allows.
pub const PAGE_ROWS: usize = 100;

pub fn headers() -> HeaderMap {
    HeaderMap::from_iter([
        (ACCEPT, HeaderValue::from_static("application/vnd.github+json")),
        (HeaderName::from_static("x-github-api-version"), HeaderValue::from_static("2022-11-28")),
    ])
}

pub fn judge(answer: Answer) -> Result<Answer, ApiError> {
    if answer.status.is_success() || answer.status == StatusCode::NOT_MODIFIED {
        return Ok(answer);
    }
    let message = message(&answer.json().unwrap_or_default());
    let pause = pause(&answer);
    match answer.status.as_u16() {
        429 => Err(ApiError::rate_limited(SERVICE, pause)),
        403 if pause.is_some() || message.contains("rate limit") => Err(ApiError::rate_limited(SERVICE, pause)),
        _ => Err(answer.failure(&message)),
    }
}

/// A 422 gives its reasons apart from its message.
fn message(body: &Value) -> String {
    let reasons = body["errors"].as_array().into_iter().flatten();
    let reasons = reasons.filter_map(|it| it.as_str().or(it["message"].as_str()).or(it["code"].as_str()));
    body["message"].as_str().into_iter().chain(reasons).collect::<Vec<_>>().join(": ")
}

/// Every answer says when the quota resets, which matters only if it is spent.
pub fn pause(answer: &Answer) -> Option<Duration> {
    let number = |name: &str| answer.header(name)?.parse::<u32>().ok();
    let reset = number("x-ratelimit-reset").filter(|_| number("x-ratelimit-remaining") == Some(0));
    answer.retry_after().or(reset.map(|seconds| time_until(Millis::from(seconds) * 1000)))
}

pub fn next_page(answer: &Answer, asked: &Url) -> Result<Option<Url>, ApiError> {
    let mut links = answer.header("link").unwrap_or_default().split('<').filter_map(|link| link.split_once('>'));
    let Some((next, _)) = links.find(|(_, relation)| relation.contains(r#"rel="next""#)) else { return Ok(None) };
    let elsewhere = || ApiError::Unavailable("GitHub's next page is on another host, which gets no token".to_owned());
    asked.join(next).ok().filter(|next| next.origin() == asked.origin()).map(Some).ok_or_else(elsewhere)
}
