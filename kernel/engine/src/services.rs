//! What a kernel needs from the outside world, in no vendor's terms. The binary supplies the implementations.

use std::io::{self, Read};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use conduit_flow::Flow;
use conduit_store::{Attachment, Usage};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::environment::Environment;
use crate::harness::Harnesses;

#[derive(Clone)]
pub struct Services {
    pub fetcher: Fetcher,
    pub models: Arc<dyn Models>,
    pub harnesses: Harnesses,
    pub trackers: crate::tracker::TrackerOpener,
    pub forges: crate::forge::Forges,
    pub formatter: Formatter,
}

/// Opens a stream of an attachment's bytes, which ends in an error unless all of them came.
pub type Fetcher = Arc<dyn Fn(&Attachment, &Flow, &Environment) -> io::Result<Box<dyn Read>> + Send + Sync>;

/// Writes an assembly in the named format, or says what is wrong with it.
pub type Formatter = fn(&str, &Assembly) -> Result<Vec<u8>, String>;

pub trait Models: Send + Sync {
    /// Sends the request at most once. Retrying is the kernel's business, because each try may cost money.
    fn call(&self, endpoint: &Endpoint, request: &ModelRequest) -> Result<Reply, Fault>;
}

#[derive(Clone)]
pub struct Endpoint {
    pub protocol: String,
    pub base_url: String,
    pub api_key: Option<String>,
}

#[derive(Clone)]
pub struct ModelRequest {
    pub model: String,
    /// The same for every call of a station. May be empty, and is for an image.
    pub system: String,
    pub prompt: String,
    /// How many of the prompt's first bytes are the same for every card, and so worth caching.
    pub stable_bytes: usize,
    /// They follow the prompt. For [`Wanted::Images`] they are what to edit.
    pub images: Vec<Image>,
    /// What the model may call.
    pub tools: Vec<ToolSpec>,
    /// What has been said since the prompt, oldest first.
    pub turns: Vec<Turn>,
    pub wanted: Wanted,
    /// Passed on as written, in place of anything that would be sent by default.
    pub params: Map<String, Value>,
    pub timeout: Duration,
    pub idempotency_key: String,
}

#[derive(Clone)]
pub struct ToolSpec {
    pub name: &'static str,
    pub description: String,
    /// The JSON Schema of its arguments.
    pub parameters: Value,
}

/// A reply, and what it was answered with.
#[derive(Clone)]
pub struct Turn {
    pub reply: Reply,
    /// One for each of the reply's `tool_calls`.
    pub results: Vec<ToolResult>,
    /// Follows the results, as the user's words. Empty only if there are results.
    pub remark: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ToolCall {
    /// Never empty, and unlike that of any other call in the reply.
    pub id: String,
    pub name: String,
    /// Meant to be a JSON object, but as the model wrote it.
    pub arguments: String,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct ToolResult {
    pub text: String,
    pub is_error: bool,
}

#[derive(Clone)]
pub enum Wanted {
    Text,
    Json,
    /// This many, in files with this extension, which is in lower case.
    Images {
        count: usize,
        extension: String,
    },
}

#[derive(Clone)]
pub struct Image {
    pub media_type: &'static str,
    pub bytes: Vec<u8>,
}

/// An answer, and so something that has been billed.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Reply {
    pub text: String,
    pub tool_calls: Vec<ToolCall>,
    /// Whatever else the provider wants back with this reply in the next request, such as signed reasoning.
    pub echo: Value,
    #[serde(skip)]
    pub images: Vec<Vec<u8>>,
    pub ending: Ending,
    /// `None` if the provider did not say.
    pub usage: Option<Usage>,
    pub cost_usd: Option<f64>,
}

#[derive(Clone, Default, Debug, PartialEq, Serialize, Deserialize)]
pub enum Ending {
    #[default]
    Complete,
    /// It ran out of tokens.
    Truncated,
    /// The model or its filter would not answer, for this reason.
    Refused(String),
}

/// Why there is no reply. Each holds the cause, in the provider's words where it gave any.
#[derive(Debug)]
pub enum Fault {
    /// With how long the provider says to wait.
    RateLimited(String, Option<Duration>),
    /// The request never left this machine.
    Unreachable(String),
    /// The provider said that it failed or is overloaded.
    Transient(String, Option<Duration>),
    /// It was sent and no whole reply came, so it may have been billed.
    Unanswered(String),
    BadKey(String),
    NoCredit(String),
    /// The model cannot look at images.
    NoVision(String),
    /// The model or its server cannot call functions.
    NoTools(String),
    /// The request is wrong, and would be again.
    Invalid(String),
}

/// What an output adapter is given.
pub struct Assembly<'a> {
    /// The flow's name.
    pub title: &'a str,
    /// The members of the station's JSON inputs that are objects, later ones winning.
    pub fields: Map<String, Value>,
    /// One for each surviving child, or else for each element of the JSON inputs that are lists. May be empty.
    pub items: Vec<Item>,
    /// Of the card itself. Like those of the items, it is absent unless the flow tags its assets.
    pub asset_id: Option<String>,
    /// What relative paths start from.
    pub workspace: &'a Path,
}

pub struct Item {
    pub asset_id: Option<String>,
    /// A child's include `id`, and `image` if it made one.
    pub fields: Map<String, Value>,
}
