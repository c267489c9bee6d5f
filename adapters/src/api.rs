//! What the clients of JSON APIs share: a request sent once, and what is known of it if it fails.

use std::io::Read;
use std::time::{Duration, Instant, SystemTime};

use reqwest::blocking::{Client, ClientBuilder, RequestBuilder};
use reqwest::header::HeaderMap;
use reqwest::{StatusCode, Url};
use serde::de::DeserializeOwned;

use crate::with_causes;

pub(crate) const CALL_TIMEOUT: Duration = Duration::from_secs(60);
/// Shorter than the call's, which keeps "never reached" apart from "never answered".
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// Room for the largest webhook payload, however it is escaped.
pub(crate) const REPLY_BYTES_MAX: usize = 64 << 20;
/// Of one listing. A server that always names another page must not hold us for ever.
pub(crate) const PAGES_MAX: usize = 500;
const MESSAGE_CHARS_MAX: usize = 500;
/// For a rate limit that names no time.
const PAUSE_DEFAULT: Duration = Duration::from_secs(60);
const PAUSE_MIN: Duration = Duration::from_secs(1);
const PAUSE_MAX: Duration = Duration::from_secs(3600);

#[derive(Debug, thiserror::Error)]
pub enum ApiError {
    /// Nothing was changed.
    #[error("{service} asks for a pause of {pause:.0?}")]
    RateLimited { service: &'static str, pause: Duration },
    /// Nothing was changed: the request was never sent, or only reads.
    #[error("{0}")]
    Unavailable(String),
    /// A write was sent, and may or may not have been made.
    #[error("{0}")]
    Unanswered(String),
    /// Any other answer from 300 to 499.
    #[error("{service} answered {status}: {message}")]
    Refused { service: &'static str, status: u16, message: String },
    /// Credentials or settings that cannot work.
    #[error("{0}")]
    Misconfigured(String),
}

impl ApiError {
    /// Of a refusal.
    pub fn status(&self) -> Option<u16> {
        if let Self::Refused { status, .. } = self { Some(*status) } else { None }
    }

    pub(crate) fn rate_limited(service: &'static str, asked: Option<Duration>) -> Self {
        Self::RateLimited { service, pause: asked.unwrap_or(PAUSE_DEFAULT).clamp(PAUSE_MIN, PAUSE_MAX) }
    }

    pub(crate) fn refused(service: &'static str, status: StatusCode, message: &str) -> Self {
        let message = Some(message).filter(|it| !it.is_empty()).or(status.canonical_reason()).unwrap_or_default();
        Self::Refused { service, status: status.as_u16(), message: message.chars().take(MESSAGE_CHARS_MAX).collect() }
    }

    pub(crate) fn endless(service: &str) -> Self {
        Self::Misconfigured(format!("{service} lists more than {PAGES_MAX} pages; narrow the states or the labels"))
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Effect {
    Reads,
    Writes,
}

impl Effect {
    /// For a request that was sent and got no usable answer.
    pub fn lost(self, why: String) -> ApiError {
        if self == Self::Writes { ApiError::Unanswered(why) } else { ApiError::Unavailable(why) }
    }
}

pub(crate) struct Answer {
    pub service: &'static str,
    pub effect: Effect,
    pub status: StatusCode,
    pub headers: HeaderMap,
    pub body: Vec<u8>,
}

impl Answer {
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name)?.to_str().ok()
    }

    pub fn retry_after(&self) -> Option<Duration> {
        crate::models::wait::asked(&self.headers, &serde_json::Value::Null, SystemTime::now())
    }

    /// No body counts as `null`.
    pub fn json<T: DeserializeOwned>(&self) -> Result<T, ApiError> {
        let body = if self.body.is_empty() { b"null" } else { self.body.as_slice() };
        let unreadable = |error| self.effect.lost(format!("{}'s answer cannot be read: {error}", self.service));
        serde_json::from_slice(body).map_err(unreadable)
    }

    /// For any status that is neither a success nor a rate limit.
    pub fn failure(&self, message: &str) -> ApiError {
        if self.status.is_server_error() || self.status == StatusCode::REQUEST_TIMEOUT {
            self.effect.lost(format!("{} answered {}", self.service, self.status))
        } else {
            ApiError::refused(self.service, self.status, message)
        }
    }
}

/// The way to one service. It sends nothing during a pause that the service has asked for.
pub(crate) struct Line {
    service: &'static str,
    pub base: Url,
    /// It has a thread and the system's certificates, so it is made at the first call.
    client: Option<Client>,
    paused_until: Option<Instant>,
}

impl Line {
    pub fn new(service: &'static str, base: &str) -> Result<Self, ApiError> {
        let unfit = |why| ApiError::Misconfigured(format!("the address of {service}'s API {why}"));
        Ok(Self { service, base: crate::callback::parse_url(base).map_err(unfit)?, client: None, paused_until: None })
    }

    /// Beneath the base. Whatever a segment or a value holds, it stays one.
    pub fn url(&self, segments: &[&str], query: &[(&str, &str)]) -> Url {
        let mut url = self.base.clone();
        if let Ok(mut path) = url.path_segments_mut() {
            path.pop_if_empty().extend(segments);
        }
        if !query.is_empty() {
            url.query_pairs_mut().extend_pairs(query);
        }
        url
    }

    /// `judge` turns the answers that are failures into errors.
    pub fn call(
        &mut self,
        effect: Effect,
        request: impl FnOnce(&Client) -> RequestBuilder,
        judge: fn(Answer) -> Result<Answer, ApiError>,
    ) -> Result<Answer, ApiError> {
        if let Some(left) = self.paused_until.and_then(|until| until.checked_duration_since(Instant::now())) {
            return Err(ApiError::RateLimited { service: self.service, pause: left });
        }
        let request = request(self.client()?);
        let outcome = self.send(effect, request).and_then(judge);
        if let Err(ApiError::RateLimited { pause, .. }) = &outcome {
            self.paused_until = Some(Instant::now() + *pause);
        }
        outcome
    }

    fn client(&mut self) -> Result<&Client, ApiError> {
        let builder = || ClientBuilder::from(crate::builder(self.base.as_str())).connect_timeout(CONNECT_TIMEOUT);
        let client = self.client.take().map_or_else(|| builder().build(), Ok);
        Ok(self.client.insert(client.map_err(|error| ApiError::Unavailable(with_causes(&error)))?))
    }

    fn send(&self, effect: Effect, request: RequestBuilder) -> Result<Answer, ApiError> {
        let service = self.service;
        let lost = |why: String| effect.lost(format!("{service} did not answer: {why}"));
        let mut response = match request.timeout(CALL_TIMEOUT).send().map_err(reqwest::Error::without_url) {
            Ok(response) => response,
            Err(error) if error.is_builder() => {
                return Err(ApiError::Misconfigured(format!("the token for {service} must be one line of ASCII")));
            }
            Err(error) if error.is_connect() => {
                return Err(ApiError::Unavailable(format!("no connection to {service}: {}", with_causes(&error))));
            }
            Err(error) => return Err(lost(with_causes(&error))),
        };
        let (status, headers, mut body) = (response.status(), std::mem::take(response.headers_mut()), Vec::new());
        response.take(REPLY_BYTES_MAX as u64 + 1).read_to_end(&mut body).map_err(|error| lost(with_causes(&error)))?;
        if body.len() > REPLY_BYTES_MAX {
            return Err(effect.lost(format!("{service}'s answer is over {} MiB", REPLY_BYTES_MAX >> 20)));
        }
        Ok(Answer { service, effect, status, headers, body })
    }
}
