//! The record that GitHub keeps of a webhook's deliveries.

use std::collections::BTreeMap;

use conduit_flow::Recovery;
use conduit_store::Millis;
use reqwest::{Client, Url};
use secrecy::{ExposeSecret, SecretString};
use serde::Deserialize;
use serde_json::value::RawValue;

use super::wire::{self, PAGE_ROWS, SERVICE};
use crate::api::{Answer, ApiError, CALL_TIMEOUT, Effect, REPLY_BYTES_MAX};
use crate::webhook::{DELIVERY_HEADER, EVENT_HEADER, is_credential};
use crate::{async_client, with_causes};

fn failed(error: impl std::error::Error + 'static) -> ApiError {
    ApiError::Unavailable(format!("GitHub's API failed: {}", with_causes(&error)))
}

fn explain(error: ApiError) -> ApiError {
    let advice = match error.status() {
        Some(401 | 403) => "check that the token is valid and may read the webhook",
        Some(404) => "check the hook's owner and `hook_id`, and that the token may read its webhooks",
        _ => return error,
    };
    ApiError::Misconfigured(format!("{error}; {advice}"))
}

/// One try at a delivery.
#[derive(Deserialize)]
pub struct Attempt {
    id: u64,
    /// The delivery's id, which all of its attempts share.
    pub guid: String,
    #[serde(deserialize_with = "moment")]
    pub delivered_at: Millis,
    status_code: Option<u16>,
    event: String,
}

fn moment<'de, D: serde::Deserializer<'de>>(reader: D) -> Result<Millis, D::Error> {
    let time: jiff::Timestamp = String::deserialize(reader)?.parse().map_err(serde::de::Error::custom)?;
    Ok(time.as_millisecond())
}

impl Attempt {
    pub fn succeeded(&self) -> bool {
        self.status_code.is_some_and(|code| (200..300).contains(&code))
    }
}

pub struct Page {
    /// Newest first.
    pub attempts: Vec<Attempt>,
    pub older: Option<Url>,
}

pub struct Delivery {
    /// Names in lower case, without credentials.
    pub headers: BTreeMap<String, String>,
    pub payload: Box<RawValue>,
}

pub struct Hook<'a> {
    client: Client,
    deliveries_url: String,
    token: &'a SecretString,
}

impl<'a> Hook<'a> {
    pub fn new(recovery: &Recovery, token: &'a SecretString) -> Result<Self, ApiError> {
        let client = async_client(&recovery.api_url).map_err(failed)?;
        Ok(Self { client, deliveries_url: format!("{}/{}/deliveries", recovery.api_url, recovery.hook), token })
    }

    /// The newest page, or the one that an earlier page gave as `older`.
    pub async fn page(&self, at: Option<&Url>) -> Result<Page, ApiError> {
        let newest = Url::parse(&format!("{}?per_page={PAGE_ROWS}", self.deliveries_url)).map_err(failed)?;
        let answer = self.get(at.unwrap_or(&newest).as_str()).await.map_err(explain)?;
        Ok(Page { attempts: answer.json()?, older: wire::next_page(&answer, &newest)? })
    }

    /// What was sent; `None` if GitHub no longer has it.
    pub async fn delivery(&self, attempt: &Attempt) -> Result<Option<Delivery>, ApiError> {
        #[derive(Deserialize)]
        struct Record {
            request: Sent,
        }
        #[derive(Deserialize)]
        struct Sent {
            headers: Option<BTreeMap<String, serde_json::Value>>,
            payload: Option<Box<RawValue>>,
        }
        let sent = match self.get(&format!("{}/{}", self.deliveries_url, attempt.id)).await {
            Err(error) if error.status() == Some(404) => return Ok(None),
            other => other.map_err(explain)?.json::<Record>()?.request,
        };
        let headers = sent.headers.into_iter().flatten();
        let headers = headers.filter_map(|(name, value)| Some((name.to_ascii_lowercase(), value.as_str()?.to_owned())));
        let mut headers: BTreeMap<_, _> = headers.filter(|(name, _)| !is_credential(name)).collect();
        headers.insert(DELIVERY_HEADER.to_owned(), attempt.guid.clone());
        headers.insert(EVENT_HEADER.to_owned(), attempt.event.clone());
        Ok(sent.payload.map(|payload| Delivery { headers, payload }))
    }

    async fn get(&self, url: &str) -> Result<Answer, ApiError> {
        let request = self.client.get(url).headers(wire::headers()).bearer_auth(self.token.expose_secret());
        let mut response = request.timeout(CALL_TIMEOUT).send().await.map_err(failed)?;
        let (status, headers, mut body) = (response.status(), std::mem::take(response.headers_mut()), Vec::new());
        while let Some(chunk) = response.chunk().await.map_err(failed)? {
            body.extend_from_slice(&chunk);
            if body.len() > REPLY_BYTES_MAX {
                return Err(ApiError::Unavailable(format!("GitHub's answer is over {} MiB", REPLY_BYTES_MAX >> 20)));
            }
        }
        wire::judge(Answer { service: SERVICE, effect: Effect::Reads, status, headers, body })
    }
}
