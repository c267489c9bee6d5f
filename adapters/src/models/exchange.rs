//! Sending a request once, and reading a bounded reply.

use std::io::Read;
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use conduit_engine::services::{Endpoint, Fault, ModelRequest, Reply};
use reqwest::Url;
use reqwest::blocking::{Client, RequestBuilder};
use reqwest::header::{AUTHORIZATION, HeaderMap, HeaderName, HeaderValue};

use super::ANTHROPIC;
use super::failure::Needs;
use super::received::{Gather, Received};
use crate::{http_client, with_causes};

pub(super) const REPLY_BYTES_MAX: usize = 64 << 20;
const ERROR_BYTES_MAX: usize = 64 << 10;
/// Keeps a deadline within what the clock can hold.
const TIMEOUT_MAX: Duration = Duration::from_secs(7 * 24 * 3600);

#[derive(Default)]
pub(super) struct Clients {
    plain: OnceLock<Client>,
    tls: OnceLock<Client>,
}

impl Clients {
    fn get(&self, url: &Url) -> reqwest::Result<&Client> {
        let slot = if url.scheme() == "http" { &self.plain } else { &self.tls };
        match slot.get() {
            Some(client) => Ok(client),
            None => http_client(url.as_str()).map(|client| slot.get_or_init(|| client)),
        }
    }
}

/// One call, with whatever has to be downloaded after it.
pub(super) struct Exchange<'a> {
    pub request: &'a ModelRequest,
    pub base_url: Url,
    clients: &'a Clients,
    credentials: HeaderMap,
    deadline: Instant,
}

impl<'a> Exchange<'a> {
    pub fn new(clients: &'a Clients, endpoint: &Endpoint, request: &'a ModelRequest) -> Result<Self, Fault> {
        // The URL is not quoted, because it may hold a password.
        let base_url = Url::parse(&endpoint.base_url).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
        let advice = "the provider's base URL is not a URL; write it as https://host/path or http://host:port/path";
        let base_url = base_url.ok_or_else(|| Fault::Invalid(advice.to_owned()))?;
        let deadline = Instant::now() + request.timeout.min(TIMEOUT_MAX);
        Ok(Self { request, base_url, clients, credentials: credentials(endpoint)?, deadline })
    }

    pub fn base_path(&self) -> &str {
        self.base_url.path().trim_end_matches('/')
    }

    /// `path` is beneath the base URL, whose query is kept.
    pub fn post(
        &self,
        path: &str,
        gather: impl Gather,
        fill: impl FnOnce(RequestBuilder) -> RequestBuilder,
    ) -> Result<Reply, Fault> {
        let mut url = self.base_url.clone();
        url.set_path(&format!("{}/{path}", self.base_path()));
        let received = self.send(&url, REPLY_BYTES_MAX, |client| {
            let post = client.post(url.clone()).headers(self.credentials.clone());
            fill(post.header("idempotency-key", &self.request.idempotency_key))
        })?;
        let needs = Needs { vision: !self.request.images.is_empty(), tools: !self.request.tools.is_empty() };
        received.reply(needs, gather)
    }

    /// Without the key, as the URL may be anyone's.
    pub fn download(&self, url: &Url, bytes_max: usize) -> Result<Vec<u8>, String> {
        match self.send(url, bytes_max, |client| client.get(url.clone())) {
            Ok(received) if received.status.is_success() => Ok(received.body),
            Ok(received) => Err(format!("its host answered {}", received.status)),
            Err(Fault::Unreachable(cause) | Fault::Unanswered(cause) | Fault::Invalid(cause)) => Err(cause),
            Err(other) => Err(format!("{other:?}")),
        }
    }

    fn send(
        &self,
        url: &Url,
        bytes_max: usize,
        build: impl FnOnce(&Client) -> RequestBuilder,
    ) -> Result<Received, Fault> {
        let host = url.origin().ascii_serialization();
        let unreachable = |cause| Fault::Unreachable(format!("cannot reach {host}: {cause}"));
        let unanswered = |cause| {
            Fault::Unanswered(if Instant::now() < self.deadline {
                format!("{host} gave no whole reply: {cause}")
            } else {
                format!("{host} timed out after {:?}; raise the station's timeout_seconds", self.request.timeout)
            })
        };
        let client = self.clients.get(url).map_err(|error| unreachable(with_causes(&error)))?;
        let sent = build(client).timeout(self.deadline.saturating_duration_since(Instant::now())).send();
        let response = sent.map_err(reqwest::Error::without_url).map_err(|error| match with_causes(&error) {
            cause if error.is_builder() => Fault::Invalid(format!("cannot write the request: {cause}")),
            cause if error.is_connect() => unreachable(cause),
            cause => unanswered(cause),
        })?;

        let (status, headers, mut body) = (response.status(), response.headers().clone(), Vec::new());
        let bytes_max = if status.is_success() { bytes_max } else { ERROR_BYTES_MAX };
        match response.take(bytes_max as u64 + 1).read_to_end(&mut body) {
            // An error's status is enough to go by, however much of its body came.
            _ if !status.is_success() => {}
            Err(error) => return Err(unanswered(with_causes(&error))),
            Ok(count) if count > bytes_max => {
                return Err(unanswered(format!("it is over {} MiB; ask for less", REPLY_BYTES_MAX >> 20)));
            }
            Ok(_) => {}
        }
        Ok(Received { status, headers, body })
    }
}

fn credentials(endpoint: &Endpoint) -> Result<HeaderMap, Fault> {
    let mut headers = HeaderMap::new();
    let Some(key) = endpoint.api_key.as_deref().filter(|key| !key.is_empty()) else { return Ok(headers) };
    let is_anthropic = endpoint.protocol == ANTHROPIC;
    let value = HeaderValue::try_from(if is_anthropic { key.to_owned() } else { format!("Bearer {key}") });
    let advice = "the API key holds a line break or another control character; set it again without";
    let mut value = value.map_err(|_| Fault::BadKey(advice.to_owned()))?;
    value.set_sensitive(true);
    headers.insert(if is_anthropic { HeaderName::from_static("x-api-key") } else { AUTHORIZATION }, value);
    Ok(headers)
}
