//! What a kernel needs to know about an agent program, in no vendor's terms: how to start it, and what it said.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use conduit_flow::{Profile, Usd};
use conduit_store::{Millis, Usage};

/// Finds the adapter of a profile's provider.
pub type Harnesses = fn(&str) -> Option<&'static dyn Harness>;

pub trait Harness: Sync {
    /// Or why it cannot be started so.
    fn launch(&self, errand: &Errand) -> Result<Launch, String>;

    /// For what one invocation prints.
    fn reader(&self, errand: &Errand) -> Box<dyn Reader>;
}

/// What one invocation is to do.
pub struct Errand<'a> {
    pub profile: &'a Profile,
    pub prompt: &'a str,
    /// An earlier one to go on with.
    pub session: Option<&'a str>,
    pub read_only: bool,
    /// What the budgets have left, if they count dollars.
    pub usd_max: Option<Usd>,
    /// All that the program is given, apart from what [`Launch`] adds.
    pub env: &'a BTreeMap<String, String>,
    /// The program may write here, and nobody else uses it. It lasts as long as the session.
    pub state_dir: &'a Path,
    /// Where [`Launch::files`] will be. The program can only read them.
    pub files_dir: &'a Path,
}

#[derive(Default)]
pub struct Launch {
    /// They follow the profile's `command`.
    pub args: Vec<String>,
    /// Defaults, for what the flow does not set.
    pub env: Vec<(&'static str, String)>,
    pub stdin: Option<String>,
    pub files: Vec<(PathBuf, String)>,
}

pub trait Reader {
    /// A line of standard output, without its end.
    fn take(&mut self, line: &str) -> Vec<Event>;

    /// The end of its standard error, once it has exited.
    fn take_last_words(&mut self, _text: &str) {}

    /// `exit_code` is `None` if the program was cut short, or nobody saw it end.
    fn finish(self: Box<Self>, exit_code: Option<i32>) -> Account;
}

pub enum Event {
    /// A tool's name, and its arguments.
    Called(String, String),
    /// The program itself refused to use this tool.
    Denied(String),
    /// What a tool gave back.
    Returned(String),
    Said(String),
}

/// What came of an invocation. Whatever the program did not say is `None`.
#[derive(Default)]
pub struct Account {
    /// Only if it can be resumed.
    pub session: Option<String>,
    pub model: Option<String>,
    pub usage: Option<Usage>,
    /// `usage` includes the session's earlier invocations.
    pub is_cumulative: bool,
    pub cost_usd: Option<f64>,
    /// The final answer, or why there is none.
    pub ending: Option<Result<String, Trouble>>,
}

/// Each holds the program's words.
#[derive(Debug, PartialEq)]
pub enum Trouble {
    /// A rate limit or a usage cap, with the moment at which it ends.
    Capped(String, Option<Millis>),
    /// The provider is down or out of reach.
    Unavailable(String),
    BadKey(String),
    NoCredit(String),
    /// It would fail in the same way again.
    Invalid(String),
    Failed(String),
}
