//! Version 3 of Jira Cloud's REST API.

use conduit_store::time_until;
use reqwest::blocking::Client;
use reqwest::header::ACCEPT;
use reqwest::{StatusCode, Url};
use secrecy::{ExposeSecret, SecretString};
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::api::{Answer, ApiError, Effect, Line};

pub const SERVICE: &str = "Jira";

pub struct Rest {
    line: Line,
    email: String,
    token: SecretString,
}

impl Rest {
    pub fn new(base_url: &str, email: String, token: SecretString) -> Result<Self, ApiError> {
        Ok(Self { line: Line::new(SERVICE, base_url)?, email, token })
    }

    /// Where a person sees the issue.
    pub fn page_of(&self, key: &str) -> Url {
        self.line.url(&["browse", key], &[])
    }

    pub fn get<T: DeserializeOwned>(&mut self, path: &[&str], query: &[(&str, &str)]) -> Result<T, ApiError> {
        self.call(Effect::Reads, path, query, None)
    }

    /// A POST if there is a body.
    pub fn call<T: DeserializeOwned>(
        &mut self,
        effect: Effect,
        path: &[&str],
        query: &[(&str, &str)],
        body: Option<&Value>,
    ) -> Result<T, ApiError> {
        let url = self.line.url(&[&["rest", "api", "3"], path].concat(), query);
        let request = |client: &Client| {
            let request = if let Some(body) = body { client.post(url).json(body) } else { client.get(url) };
            request.header(ACCEPT, "application/json").basic_auth(&self.email, Some(self.token.expose_secret()))
        };
        self.line.call(effect, request, judge)?.json()
    }
}

fn judge(answer: Answer) -> Result<Answer, ApiError> {
    // With a bad token the caller is anonymous, and a search then succeeds and finds nothing.
    let is_denial = |reason: &str| reason.contains("AUTHENTICATED_FAILED") || reason.contains("AUTHENTICATION_DENIED");
    if answer.header("x-seraph-loginreason").is_some_and(is_denial) {
        return Err(ApiError::refused(SERVICE, StatusCode::UNAUTHORIZED, "the email and the token do not log in"));
    }
    if answer.status.is_success() {
        return Ok(answer);
    }
    let body: Value = answer.json().unwrap_or_default();
    let by_field = body["errors"].as_object().into_iter().flat_map(|errors| errors.values());
    let words = body["errorMessages"].as_array().into_iter().flatten().chain(by_field).filter_map(Value::as_str);
    let message = words.collect::<Vec<_>>().join(" ");
    let reset = answer.header("x-ratelimit-reset").and_then(|text| text.parse::<jiff::Timestamp>().ok());
    Err(match (answer.status.as_u16(), answer.retry_after()) {
        (429, asked) => ApiError::rate_limited(SERVICE, asked.or(reset.map(|at| time_until(at.as_millisecond())))),
        (503, asked @ Some(_)) if answer.effect == Effect::Reads => ApiError::rate_limited(SERVICE, asked),
        (409, _) => ApiError::Unavailable(format!("Jira is busy with another change to the issue: {message}")),
        _ => answer.failure(&message),
    })
}
