//! Linear's GraphQL endpoint. Values travel as variables, never in a query's text.

use std::time::Duration;

use conduit_store::{Millis, time_until};
use reqwest::StatusCode;
use reqwest::header::{AUTHORIZATION, HeaderValue};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::api::{Answer, ApiError, Effect, Line, PAGES_MAX};

const SERVICE: &str = "Linear";
const OAUTH_PREFIX: &str = "lin_oauth_";
pub const PAGE_INFO: &str = "pageInfo { hasNextPage endCursor }";

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Connection<T> {
    pub nodes: Vec<T>,
    page_info: PageInfo,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct PageInfo {
    has_next_page: bool,
    end_cursor: Option<String>,
}

impl<T> Connection<T> {
    pub fn is_whole(&self) -> bool {
        !self.page_info.has_next_page
    }
}

pub struct GraphQl {
    line: Line,
    authorization: HeaderValue,
}

impl GraphQl {
    pub fn new(endpoint: &str, key: &str) -> Result<Self, ApiError> {
        let scheme = if key.starts_with(OAUTH_PREFIX) { "Bearer " } else { "" };
        let unfit = |_| ApiError::Misconfigured("the key for Linear must be one line of ASCII".to_owned());
        let mut authorization = HeaderValue::try_from(format!("{scheme}{key}")).map_err(unfit)?;
        authorization.set_sensitive(true);
        Ok(Self { line: Line::new(SERVICE, endpoint)?, authorization })
    }

    /// What is at `pointer` in the answer's data, or `null`.
    pub fn read<T: DeserializeOwned>(&mut self, query: &str, variables: &Value, pointer: &str) -> Result<T, ApiError> {
        self.call(Effect::Reads, query, variables, pointer)
    }

    /// The nodes of every page of the connection at `pointer`. `query` takes `$after`.
    pub fn all<T: DeserializeOwned>(
        &mut self,
        query: &str,
        variables: Value,
        pointer: &str,
    ) -> Result<Vec<T>, ApiError> {
        let (mut variables, mut nodes) = (variables, Vec::new());
        for _ in 0..PAGES_MAX {
            let page: Option<Connection<T>> = self.read(query, &variables, pointer)?;
            let page = page.ok_or_else(|| ApiError::refused(SERVICE, StatusCode::NOT_FOUND, ""))?;
            nodes.extend(page.nodes);
            if !page.page_info.has_next_page {
                return Ok(nodes);
            }
            let no_cursor = || Effect::Reads.lost("Linear has another page, and gave no cursor for it".to_owned());
            variables["after"] = page.page_info.end_cursor.ok_or_else(no_cursor)?.into();
        }
        Err(ApiError::endless(SERVICE))
    }

    /// `mutation` names its result `result`.
    pub fn write(&mut self, mutation: &str, variables: &Value) -> Result<(), ApiError> {
        let succeeded: bool = self.call(Effect::Writes, mutation, variables, "/result/success")?;
        succeeded.then_some(()).ok_or_else(|| ApiError::refused(SERVICE, StatusCode::BAD_REQUEST, "no success"))
    }

    fn call<T>(&mut self, effect: Effect, query: &str, variables: &Value, pointer: &str) -> Result<T, ApiError>
    where
        T: DeserializeOwned,
    {
        let (url, body) = (self.line.base.clone(), json!({"query": query, "variables": variables}));
        let key = self.authorization.clone();
        let answer = self.line.call(effect, |client| client.post(url).header(AUTHORIZATION, key).json(&body), judge)?;
        let found = answer.json::<Value>()?.pointer_mut(&format!("/data{pointer}")).map(Value::take);
        let unreadable = |error| effect.lost(format!("Linear's answer cannot be read: {error}"));
        serde_json::from_value(found.unwrap_or_default()).map_err(unreadable)
    }
}

/// The status says little: an error can come with 200, and a rate limit comes with 400. So a refusal is given the status
/// that it would have had from a REST API.
fn judge(answer: Answer) -> Result<Answer, ApiError> {
    #[derive(Deserialize)]
    struct Errors {
        errors: Vec<Value>,
    }
    let errors = answer.json::<Errors>().map(|it| it.errors).unwrap_or_default();
    if answer.status.is_success() && errors.is_empty() {
        return Ok(answer);
    }
    let is = |kinds: &[&str]| {
        let said = errors.iter().flat_map(|error| ["code", "type"].map(|key| &error["extensions"][key]));
        said.filter_map(Value::as_str).any(|kind| kinds.contains(&kind))
    };
    let words = errors.iter().flat_map(|error| [&error["message"], &error["extensions"]["userPresentableMessage"]]);
    let message = words.filter_map(Value::as_str).collect::<Vec<_>>().join(": ");
    Err(if answer.status == StatusCode::TOO_MANY_REQUESTS || is(&["RATELIMITED", "ratelimited"]) {
        ApiError::rate_limited(SERVICE, pause(&answer))
    } else if is(&["AUTHENTICATION_ERROR", "authentication error"]) {
        ApiError::refused(SERVICE, StatusCode::UNAUTHORIZED, &message)
    } else if message.starts_with("Entity not found") {
        ApiError::refused(SERVICE, StatusCode::NOT_FOUND, &message)
    } else if is(&["INTERNAL_SERVER_ERROR", "internal error", "lock timeout", "network error"]) {
        answer.effect.lost(format!("Linear failed: {message}"))
    } else if answer.status.is_success() {
        ApiError::refused(SERVICE, StatusCode::BAD_REQUEST, &message)
    } else if answer.status == StatusCode::NOT_FOUND {
        ApiError::Misconfigured("Linear answered 404; check the tracker's `endpoint`".to_owned())
    } else {
        answer.failure(&message)
    })
}

/// Until each quota that is spent has reset.
fn pause(answer: &Answer) -> Option<Duration> {
    let reset = |quota: &str| {
        let number = |part: &str| answer.header(&format!("x-ratelimit-{quota}-{part}"))?.parse::<Millis>().ok();
        number("reset").filter(|at| *at > 0 && number("remaining") == Some(0)).map(time_until)
    };
    answer.retry_after().or_else(|| ["requests", "complexity", "endpoint-requests"].into_iter().filter_map(reset).max())
}
