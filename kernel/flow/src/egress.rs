//! Where a flow's messages go, and what for.

use std::time::Duration;

use serde::Serialize;

use crate::conversation::HoldTimeout;

#[derive(Debug)]
pub struct Egress {
    pub address: Address,
    pub uses: Vec<Purpose>,
    pub timeout: Option<HoldTimeout>,
}

/// Where messages go. Only the adapter for that kind of channel interprets it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, serde::Deserialize)]
pub struct Address {
    pub kind: String,
    /// Empty for the conversation that started the run.
    pub target: String,
    /// `None` for a chat.
    pub endpoint: Option<Endpoint>,
}

impl Address {
    pub fn in_chat(kind: &str, target: impl Into<String>) -> Self {
        Self { kind: kind.to_owned(), target: target.into(), endpoint: None }
    }

    /// It stands for the comment on whichever pull request a run is about.
    pub fn is_pull_request(&self) -> bool {
        self.kind == crate::forge::COMMENT_KIND
    }

    /// In a chat, a message can be edited, found again and answered. Elsewhere it is sent, and that is all.
    pub fn is_chat(&self) -> bool {
        self.endpoint.is_none()
    }
}

/// How to reach a channel that is not a chat. It names its secrets and holds none, so it can be stored.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, serde::Deserialize)]
pub struct Endpoint {
    pub transport: Transport,
    pub timeout: Duration,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, serde::Deserialize)]
pub enum Transport {
    /// Without `url_env`, the target is the URL.
    Webhook { url_env: Option<String>, secret_env: String, receiver_deduplicates: bool },
    /// The target lists the recipients.
    Email { from: String, url_env: String, password_env: Option<String> },
    /// For an errand. Its adapter has timeouts of its own.
    Api(Api),
}

/// A service in which a run changes something.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, serde::Deserialize)]
pub enum Api {
    /// The target is a ticket's id.
    Tracker(crate::tracker::TrackerAccess),
    Forge(crate::forge::ForgeAccess),
}

impl Endpoint {
    pub fn secret_variables(&self) -> impl Iterator<Item = &str> {
        let (always, perhaps) = match &self.transport {
            Transport::Webhook { secret_env, url_env, .. } => (Some(secret_env), url_env),
            Transport::Email { url_env, password_env, .. } => (Some(url_env), password_env),
            // They are named where the flow declares the service.
            Transport::Api(_) => (None, &None),
        };
        always.into_iter().chain(perhaps).map(String::as_str)
    }

    /// Whether a message that may have arrived can safely be sent again.
    pub fn deduplicates(&self) -> bool {
        matches!(self.transport, Transport::Webhook { receiver_deduplicates: true, .. })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display, strum::EnumString)]
#[strum(serialize_all = "snake_case")]
pub enum Purpose {
    Status,
    Hitl,
    Alerts,
    Delivery,
    /// A write to a tracker or a forge. No egress entry takes it.
    Errand,
}
