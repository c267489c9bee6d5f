//! Slack's Web API: posting, editing, and finding out whether a post landed.

use std::cell::{OnceCell, RefCell};
use std::collections::HashMap;
use std::time::Duration;

use reqwest::StatusCode;
use reqwest::blocking::Client;
use secrecy::{ExposeSecret, SecretString};
use serde_json::{Value, json};

use crate::{http_client, with_causes};

pub const KIND: &str = "slack";
pub const TOKEN_VARIABLE: &str = "SLACK_BOT_TOKEN";
pub const TIMEOUT_VARIABLE: &str = "SLACK_FETCH_TIMEOUT_MS";
pub const BASE_URL_VARIABLE: &str = "SLACK_API_BASE_URL";

const BASE_URL_DEFAULT: &str = "https://slack.com";
/// `chat.update` refuses more, and `chat.postMessage` splits it.
const TEXT_UNITS_MAX: usize = 4_000;
const CUT_NOTICE: &str = "… (cut short)";
const MARKER_TYPE: &str = "conduit_message";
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

/// A message's identity.
pub struct MessageRef {
    pub channel: String,
    pub ts: String,
}

pub struct Post<'a> {
    /// An id or `#name`.
    pub channel: &'a str,
    pub thread_ts: Option<&'a str>,
    pub marker: &'a str,
}

pub struct Slack {
    token: SecretString,
    base_url: String,
    client: OnceCell<Client>,
    channel_ids: RefCell<HashMap<String, String>>,
}

impl Slack {
    pub fn new(token: SecretString, base_url: Option<String>) -> Self {
        let base_url = base_url.as_deref().unwrap_or(BASE_URL_DEFAULT).trim_end_matches('/').to_owned();
        Self { token, base_url, client: OnceCell::new(), channel_ids: RefCell::default() }
    }

    pub fn post(&self, post: &Post, text: &str, timeout: Duration) -> Result<MessageRef, SlackError> {
        let metadata = json!({ "event_type": MARKER_TYPE, "event_payload": { "key": post.marker } }).to_string();
        let text = escape_to_fit(text);
        let mut form = vec![("channel", post.channel), ("text", &text), ("metadata", &metadata)];
        form.extend([("unfurl_links", "false"), ("unfurl_media", "false")]);
        form.extend(post.thread_ts.map(|ts| ("thread_ts", ts)));
        let reply = self.call("chat.postMessage", &form, timeout)?;
        let (Some(channel), Some(ts)) = (reply["channel"].as_str(), reply["ts"].as_str()) else {
            return Err(SlackError::Unsure("chat.postMessage did not say where the message is".to_owned()));
        };
        Ok(MessageRef { channel: channel.to_owned(), ts: ts.to_owned() })
    }

    pub fn edit(&self, message: &MessageRef, text: &str, timeout: Duration) -> Result<(), SlackError> {
        // Unlike a post, an edit turns `@channel` into a mention unless it is told not to parse.
        let text = escape_to_fit(text);
        let form = [("channel", message.channel.as_str()), ("ts", &message.ts), ("text", &text), ("parse", "none")];
        self.call("chat.update", &form, timeout).map(drop)
    }

    /// `Ok(None)` only if every page since `oldest_secs` was read.
    pub fn find(&self, post: &Post, oldest_secs: i64, timeout: Duration) -> Result<Option<MessageRef>, SlackError> {
        let (channel, oldest) = (self.channel_id(post.channel, timeout)?, oldest_secs.to_string());
        let mut form = vec![("channel", channel.as_str()), ("oldest", &oldest), ("include_all_metadata", "true")];
        form.extend(post.thread_ts.map(|ts| ("ts", ts)));
        let method = if post.thread_ts.is_some() { "conversations.replies" } else { "conversations.history" };
        let is_ours = |message: &Value| {
            message["metadata"]["event_type"] == MARKER_TYPE
                && message["metadata"]["event_payload"]["key"] == post.marker
        };
        let found = self.search(method, &form, "messages", timeout, is_ours)?;
        Ok(found.map(|message| MessageRef { ts: message["ts"].as_str().unwrap_or_default().to_owned(), channel }))
    }

    /// Only posting accepts a channel's name.
    fn channel_id(&self, target: &str, timeout: Duration) -> Result<String, SlackError> {
        // Names have no capitals.
        if target.starts_with(|c: char| c.is_ascii_uppercase()) {
            return Ok(target.to_owned());
        }
        if let Some(id) = self.channel_ids.borrow().get(target) {
            return Ok(id.clone());
        }
        let named = |channel: &Value| channel["name"] == target.trim_start_matches('#');
        // Asked apart, because an app without `groups:read` may list only the public ones.
        for types in ["public_channel", "private_channel"] {
            let form = [("types", types), ("exclude_archived", "true")];
            let found = self.search("conversations.list", &form, "channels", timeout, named)?;
            if let Some(id) = found.as_ref().and_then(|channel| channel["id"].as_str()) {
                self.channel_ids.borrow_mut().insert(target.to_owned(), id.to_owned());
                return Ok(id.to_owned());
            }
        }
        Err(refusal("conversations.list", &json!({ "error": "channel_not_found" })))
    }

    fn search(
        &self,
        method: &str,
        form: &[(&str, &str)],
        list: &str,
        timeout: Duration,
        wanted: impl Fn(&Value) -> bool,
    ) -> Result<Option<Value>, SlackError> {
        let mut cursor = String::new();
        for _ in 0..PAGES_MAX {
            let mut form = [form, &[("limit", PAGE_SIZE)]].concat();
            form.extend((!cursor.is_empty()).then_some(("cursor", cursor.as_str())));
            let page = self.call(method, &form, timeout)?;
            let items =
                page[list].as_array().ok_or_else(|| SlackError::Unsure(format!("{method} listed no {list}")))?;
            if let Some(found) = items.iter().find(|item| wanted(item)) {
                return Ok(Some(found.clone()));
            }
            match page["response_metadata"]["next_cursor"].as_str() {
                None | Some("") => return Ok(None),
                Some(next) => cursor = next.to_owned(),
            }
        }
        Err(SlackError::Permanent(format!("{method} has more than {PAGES_MAX} pages")))
    }

    /// Every method takes a form, but only some take JSON.
    fn call(&self, method: &str, form: &[(&str, &str)], timeout: Duration) -> Result<Value, SlackError> {
        let failed = |error: reqwest::Error| {
            let never_sent = error.is_connect() || error.is_builder();
            let text = format!("{method} failed: {}", with_causes(&error));
            if never_sent { SlackError::Transient(text) } else { SlackError::Unsure(text) }
        };
        let client = match self.client.get() {
            Some(client) => client,
            None => http_client(&self.base_url).map(|client| self.client.get_or_init(|| client)).map_err(failed)?,
        };
        let request = client.post(format!("{}/api/{method}", self.base_url)).bearer_auth(self.token.expose_secret());
        let response = request.form(form).timeout(timeout).send().map_err(failed)?;
        let retry_after = response.headers().get("retry-after").and_then(|value| value.to_str().ok()?.parse().ok());
        let pause = SlackError::RateLimited(retry_after.map_or(RETRY_AFTER_DEFAULT, Duration::from_secs));
        match response.status() {
            StatusCode::TOO_MANY_REQUESTS => return Err(pause),
            status if status.is_server_error() => {
                return Err(SlackError::Unsure(format!("{method} answered {status}")));
            }
            status if !status.is_success() => return Err(SlackError::Permanent(format!("{method} answered {status}"))),
            _ => {}
        }
        let reply: Value = response.json().map_err(failed)?;
        match reply["error"].as_str() {
            _ if reply["ok"] == true => Ok(reply),
            Some("ratelimited" | "rate_limited") => Err(pause),
            _ => Err(refusal(method, &reply)),
        }
    }
}

fn refusal(method: &str, reply: &Value) -> SlackError {
    let code = reply["error"].as_str().unwrap_or("neither success nor an error");
    let said = format!("{method} answered {code}");
    let advice = match code {
        "request_timeout" | "service_unavailable" | "team_added_to_org" | "org_login_required" => {
            return SlackError::Transient(said);
        }
        "internal_error" | "fatal_error" => return SlackError::Unsure(said),
        _ if !reply["error"].is_string() => return SlackError::Unsure(said),
        "not_in_channel" => "invite the bot to the channel with /invite".to_owned(),
        "channel_not_found" => "check `target`, and invite the bot if the channel is private".to_owned(),
        "missing_scope" => format!("give the app the scope {} and reinstall it", reply["needed"]),
        "invalid_auth" | "not_authed" | "token_revoked" | "account_inactive" => format!("check {TOKEN_VARIABLE}"),
        _ => return SlackError::Permanent(said),
    };
    SlackError::Permanent(format!("{said}; {advice}"))
}

/// Escapes what could ping somebody or disguise a link, and cuts the result between characters.
fn escape_to_fit(text: &str) -> String {
    let (mut escaped, mut units, mut cut_at) = (String::new(), 0, 0);
    for c in text.chars() {
        let start = escaped.len();
        match c {
            '&' => escaped += "&amp;",
            '<' => escaped += "&lt;",
            '>' => escaped += "&gt;",
            c => escaped.push(c),
        }
        units += escaped[start..].encode_utf16().count();
        if units > TEXT_UNITS_MAX {
            escaped.truncate(cut_at);
            return escaped + CUT_NOTICE;
        }
        if units + CUT_NOTICE.chars().count() <= TEXT_UNITS_MAX {
            cut_at = escaped.len();
        }
    }
    escaped
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_is_measured_after_escaping_and_never_cut_inside_an_entity() {
        assert_eq!(escape_to_fit("<!channel> & co"), "&lt;!channel&gt; &amp; co");
        assert_eq!(escape_to_fit(&"&".repeat(800)), "&amp;".repeat(800));
        assert_eq!(escape_to_fit(&"&".repeat(801)), "&amp;".repeat(797) + CUT_NOTICE);
    }
}
