//! What a message says and where it goes, in no channel's terms.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Body {
    /// Plain, and not to be trusted. For a file, its caption.
    pub text: String,
    pub is_markdown: bool,
    /// Follows the text, and survives when that has to be cut.
    pub footer: String,
    /// A member of the chat, to be named after the footer.
    pub person: Option<String>,
    pub buttons: Vec<Button>,
    pub file: Option<OutgoingFile>,
    pub placement: Placement,
    /// Of a status: the pass that it is about, and that pass's state in one word.
    pub pass_state: Option<(u32, String)>,
    /// Of an errand: what is to be done, in terms that only its kind reads.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub details: Option<serde_json::Value>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Button {
    pub label: String,
    /// Comes back with a click.
    pub value: String,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct OutgoingFile {
    /// A copy that no command can change.
    pub path: PathBuf,
    pub name: String,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Placement {
    /// In the run's conversation.
    #[default]
    WithTheRun,
    InThread(String),
    Unthreaded,
}

/// Where in a chat an event came from.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Origin {
    pub channel: String,
    /// A slash command has none.
    pub thread: Option<String>,
}

/// A file that came with an event, and has yet to be fetched.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Attachment {
    pub id: String,
    pub url: Option<String>,
    pub size: Option<u64>,
    pub mimetype: Option<String>,
    /// Where it goes in the workspace.
    pub path: conduit_flow::RelPath,
}

impl Body {
    pub fn saying(text: impl Into<String>) -> Self {
        Self { text: text.into(), ..Self::default() }
    }
}
