//! Calling a method, and what its failures mean.

use std::sync::OnceLock;
use std::time::Duration;

use reqwest::blocking::Client;
use reqwest::header::HeaderMap;
use reqwest::{StatusCode, Url};
use secrecy::{ExposeSecret, SecretString};
use serde_json::Value;

use super::TOKEN_VARIABLE;
use crate::{http_client, with_causes};

const BASE_URL_DEFAULT: &str = "https://slack.com";
const PAGE_SIZE: &str = "200";
const PAGES_MAX: usize = 500;
const RETRY_AFTER_DEFAULT: Duration = Duration::from_secs(5);

/// Sorted by what may be done next.
#[derive(Debug, thiserror::Error)]
pub enum SlackError {
    #[error("Slack asked for a pause of {0:?}")]
    RateLimited(Duration),
    /// The call had no effect, and may work later.
    #[error("{0}")]
    Transient(String),
    /// The call may have had its effect.
    #[error("{0}")]
    Unsure(String),
    #[error("{0}")]
    Permanent(String),
}

impl SlackError {
    /// Whether Slack refused the call with this error code.
    pub fn is(&self, code: &str) -> bool {
        matches!(self, SlackError::Permanent(said) if said.contains(code))
    }
}

pub(super) type Result<T> = std::result::Result<T, SlackError>;
pub(super) type Form<'a> = [(&'a str, &'a str)];

/// Who the token is.
#[derive(Clone, serde::Serialize, serde::Deserialize)]
pub struct Identity {
    pub user: String,
    pub team: String,
    /// `None` if Slack did not say.
    pub scopes: Option<Vec<String>>,
}

pub struct Slack {
    pub(super) token: SecretString,
    base_url: Option<String>,
    /// For one call.
    pub timeout: Duration,
    client: OnceLock<Client>,
}

impl Slack {
    pub fn new(token: SecretString, base_url: Option<String>, timeout: Duration) -> Self {
        let base_url = base_url.map(|url| url.trim_end_matches('/').to_owned());
        Self { token, base_url, timeout, client: OnceLock::new() }
    }

    /// The same Slack, under an app token.
    pub fn with_token(&self, token: SecretString) -> Self {
        Self::new(token, self.base_url.clone(), self.timeout)
    }

    /// Tells tokens apart without revealing them.
    pub fn fingerprint(&self) -> String {
        conduit_flow::sha256_hex(self.token.expose_secret())[..12].to_owned()
    }

    pub fn identity(&self) -> Result<Identity> {
        let (reply, headers) = self.exchange("auth.test", &[], self.timeout)?;
        let scopes = headers.get("x-oauth-scopes").and_then(|scopes| scopes.to_str().ok());
        let scopes = scopes.map(|scopes| scopes.split(',').map(|scope| scope.trim().to_owned()).collect());
        Ok(Identity {
            user: field(&reply, "auth.test", "user_id")?,
            team: field(&reply, "auth.test", "team_id")?,
            scopes,
        })
    }

    /// Whether a URL from a payload is Slack's own. A replacement for Slack is trusted for its whole host.
    pub(super) fn trusts(&self, url: &Url) -> bool {
        let is_slacks =
            matches!(url.scheme(), "https" | "wss") && url.domain().is_some_and(|it| it.ends_with(".slack.com"));
        match &self.base_url {
            Some(base) => Url::parse(base).is_ok_and(|base| base.host() == url.host()),
            None => is_slacks,
        }
    }

    pub(super) fn client(&self) -> Result<&Client> {
        if let Some(client) = self.client.get() {
            return Ok(client);
        }
        let client =
            http_client(self.base_url.as_deref().unwrap_or(BASE_URL_DEFAULT)).map_err(|error| failure("TLS", error))?;
        Ok(self.client.get_or_init(|| client))
    }

    /// Visits each item of a paged list until `visit` returns something. `Ok(None)` only if every page was read.
    pub(super) fn search<T>(
        &self,
        method: &str,
        form: &Form,
        list: &str,
        mut visit: impl FnMut(&Value) -> Option<T>,
    ) -> Result<Option<T>> {
        let mut cursor = String::new();
        for _ in 0..PAGES_MAX {
            let mut form = [form, &[("limit", PAGE_SIZE)]].concat();
            form.extend((!cursor.is_empty()).then_some(("cursor", cursor.as_str())));
            let page = self.call(method, &form)?;
            let items =
                page[list].as_array().ok_or_else(|| SlackError::Unsure(format!("{method} listed no {list}")))?;
            if let Some(found) = items.iter().find_map(&mut visit) {
                return Ok(Some(found));
            }
            match page["response_metadata"]["next_cursor"].as_str() {
                None | Some("") => return Ok(None),
                Some(next) => cursor = next.to_owned(),
            }
        }
        Err(SlackError::Permanent(format!("{method} has more than {PAGES_MAX} pages")))
    }

    pub(super) fn call(&self, method: &str, form: &Form) -> Result<Value> {
        self.call_within(method, form, self.timeout)
    }

    pub(super) fn call_within(&self, method: &str, form: &Form, timeout: Duration) -> Result<Value> {
        self.exchange(method, form, timeout).map(|(reply, _)| reply)
    }

    /// Every method takes a form, but only some take JSON.
    fn exchange(&self, method: &str, form: &Form, timeout: Duration) -> Result<(Value, HeaderMap)> {
        let url = format!("{}/api/{method}", self.base_url.as_deref().unwrap_or(BASE_URL_DEFAULT));
        let request = self.client()?.post(url).bearer_auth(self.token.expose_secret());
        let response = request.form(form).timeout(timeout).send().map_err(|error| failure(method, error))?;
        let headers = response.headers().clone();
        let retry_after = headers.get("retry-after").and_then(|value| value.to_str().ok()?.parse().ok());
        let pause = SlackError::RateLimited(retry_after.map_or(RETRY_AFTER_DEFAULT, Duration::from_secs));
        match response.status() {
            StatusCode::TOO_MANY_REQUESTS => return Err(pause),
            status if status.is_server_error() => {
                return Err(SlackError::Unsure(format!("{method} answered {status}")));
            }
            status if !status.is_success() => return Err(SlackError::Permanent(format!("{method} answered {status}"))),
            _ => {}
        }
        let reply: Value = response.json().map_err(|error| failure(method, error))?;
        match reply["error"].as_str() {
            _ if reply["ok"] == true => Ok((reply, headers)),
            Some("ratelimited" | "rate_limited") => Err(pause),
            _ => Err(refusal(method, &reply)),
        }
    }
}

pub(super) fn field(reply: &Value, method: &str, name: &str) -> Result<String> {
    reply[name].as_str().map(str::to_owned).ok_or_else(|| SlackError::Unsure(format!("{method} gave no `{name}`")))
}

/// Leaves the URL out, because some carry a ticket.
pub(super) fn failure(what: &str, error: reqwest::Error) -> SlackError {
    let never_sent = error.is_connect() || error.is_builder();
    let text = format!("{what} failed: {}", with_causes(&error.without_url()));
    if never_sent { SlackError::Transient(text) } else { SlackError::Unsure(text) }
}

pub(super) fn refusal(method: &str, reply: &Value) -> SlackError {
    let code = reply["error"].as_str().unwrap_or("neither success nor an error");
    let said = format!("{method} answered {code}");
    let advice = match code {
        "request_timeout" | "service_unavailable" | "team_added_to_org" | "org_login_required" => {
            return SlackError::Transient(said);
        }
        "internal_error" | "fatal_error" => return SlackError::Unsure(said),
        _ if !reply["error"].is_string() => return SlackError::Unsure(said),
        "not_in_channel" => "invite the bot to the channel with /invite".to_owned(),
        "channel_not_found" => "check the channel's name, and invite the bot if it is private".to_owned(),
        "missing_scope" => format!("give the app the scope {} and reinstall it", reply["needed"]),
        "invalid_auth" | "not_authed" | "token_revoked" | "account_inactive" | "not_allowed_token_type" => {
            let token = if method == "apps.connections.open" {
                "the app token, which starts with xapp-"
            } else {
                TOKEN_VARIABLE
            };
            format!("check {token}")
        }
        _ => return SlackError::Permanent(said),
    };
    SlackError::Permanent(format!("{said}; {advice}"))
}
