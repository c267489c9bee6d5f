//! The parts of a flow that deal with people: what starts it in a chat, what it asks, and what it hands over.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::model::Artifact;
use crate::template::Template;

/// What a chat binding adds to the top level of an event's body, and of its substrate.
pub const CHAT_FIELDS: [&str; 5] = ["text", "user", "channel", "thread_ts", "files"];

#[derive(Debug)]
pub struct Chat {
    /// An id or `#name`.
    pub channel: Option<String>,
    pub direct_messages: bool,
    /// Otherwise events arrive on the listener's port.
    pub by_socket: bool,
    pub trigger: Trigger,
    /// Empty allows everyone.
    pub allow_users: Vec<String>,
    /// Whether people from other workspaces count as everyone.
    pub allow_external: bool,
    /// Kinds of file, of which a message must have one. Empty takes any file.
    pub require_files: Option<Vec<String>>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Trigger {
    Message,
    Mention,
    /// With this emoji, or with any.
    Reaction(Option<String>),
    /// This one, or any.
    Command(Option<String>),
}

/// Who may do something.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Audience {
    /// Empty is everyone.
    pub listed: Vec<String>,
    pub includes_outsiders: bool,
}

impl Audience {
    pub fn admits(&self, person: &str, is_outsider: bool) -> bool {
        if self.listed.is_empty() {
            self.includes_outsiders || !is_outsider
        } else {
            self.listed.iter().any(|id| id == person)
        }
    }
}

impl Chat {
    pub fn audience(&self) -> Audience {
        Audience { listed: self.allow_users.clone(), includes_outsiders: self.allow_external }
    }
}

/// A check that a person makes.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Ask {
    /// The file that lists what to choose from. Without one, the choice is to approve or reject.
    pub candidates: Option<Artifact>,
    pub template: Option<Template>,
    pub attachments: Vec<Artifact>,
    /// What a choice among candidates comes to where there is no channel to ask in.
    pub proceeds_unasked: bool,
    /// It is put only if the event's commit comes from a fork.
    pub guards_checkout: bool,
    #[serde(skip)]
    pub approvers: Vec<String>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct HoldTimeout {
    pub after: Duration,
    pub action: OnTimeout,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum OnTimeout {
    Scrap,
    Proceed,
    Escalate,
}

#[derive(Clone, Debug, Default)]
pub struct Delivery {
    /// A text file to post as the answer itself.
    pub message: Option<Artifact>,
    pub files: Vec<Artifact>,
    /// The field of the input that names the thread.
    pub thread_from: Option<String>,
    pub caption: Option<String>,
}
