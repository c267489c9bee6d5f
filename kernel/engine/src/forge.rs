//! What is asked of a forge, in no vendor's terms.

use std::time::Duration;

use conduit_flow::{CommitState, ForgeAccess, MergeMethod};
use conduit_store::Head;
use serde::Serialize;
use serde_json::Value;

pub use crate::dealing::ForgeErrand;
use crate::environment::Environment;

/// For one repository and one action, so that no token is kept until it expires. Calls nobody.
pub type ForgeOpener = fn(&ForgeAccess, &str, &Environment) -> Result<Box<dyn Forge>, ForgeFault>;

#[derive(Clone)]
pub struct Forges {
    pub open: ForgeOpener,
    /// The commit that a webhook's payload is about.
    pub read_event: fn(&Value) -> Option<Head>,
    /// Nothing may be written.
    pub rehearses: bool,
}

/// Each call blocks, follows every page, and is not retried.
pub trait Forge: Send {
    fn remote(&mut self) -> Result<Remote, ForgeFault>;

    /// The open one from this branch of the repository itself. Of several, the one into `base`.
    fn find_pull(&mut self, branch: &str, base: &str) -> Result<Option<Pull>, ForgeFault>;

    fn open_pull(&mut self, new: &NewPull) -> Result<Pull, ForgeFault>;

    fn label(&mut self, number: u64, labels: &[String]) -> Result<(), ForgeFault>;

    fn pull(&mut self, number: u64) -> Result<Pull, ForgeFault>;

    /// `None` if the repository asks for no review and there has been none.
    fn review(&mut self, number: u64) -> Result<Option<Review>, ForgeFault>;

    /// The latest of each name, from every system that reports any.
    fn checks(&mut self, sha: &str) -> Result<Vec<Check>, ForgeFault>;

    /// Only if `sha` is still its head.
    fn merge(&mut self, number: u64, sha: &str, method: MergeMethod) -> Result<Merging, ForgeFault>;

    /// Unless it has moved on from `sha`.
    fn delete_branch(&mut self, branch: &str, sha: &str) -> Result<(), ForgeFault>;

    /// Doing it twice does no harm.
    fn set_status(&mut self, sha: &str, context: &str, state: CommitState, text: &str) -> Result<(), ForgeFault>;

    /// `text` stays text. `marker` is unique to this comment. Returns its id.
    fn comment(&mut self, number: u64, text: &str, marker: &str) -> Result<String, ForgeFault>;

    fn find_comment(&mut self, number: u64, marker: &str) -> Result<Option<String>, ForgeFault>;

    /// False if it has been deleted.
    fn edit_comment(&mut self, id: &str, text: &str, marker: &str) -> Result<bool, ForgeFault>;
}

pub struct Remote {
    /// Holds no secret.
    pub url: String,
    /// The value of git's `Authorization` header.
    pub authorization: String,
}

pub struct NewPull {
    pub branch: String,
    pub base: String,
    pub title: String,
    pub body: String,
    pub is_draft: bool,
}

#[derive(Clone, Debug)]
pub struct Pull {
    pub number: u64,
    pub url: String,
    pub head_sha: String,
    pub base: String,
    pub is_open: bool,
    pub is_draft: bool,
    pub is_merged: bool,
    /// `None` until it has been merged.
    pub merge_sha: Option<String>,
    /// `None` while the forge is working it out.
    pub is_mergeable: Option<bool>,
    pub default_branch: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Review {
    Approved,
    ChangesRequested,
    Required,
}

pub struct Check {
    pub name: String,
    pub state: CommitState,
    /// Of the kind that [`Forge::set_status`] sets. Another kind may have the same name.
    pub is_status: bool,
}

pub enum Merging {
    /// As this commit.
    Merged(String),
    HeadMoved,
    /// The same request may work at once.
    BaseMoved,
    Refused(String),
}

#[derive(Debug, thiserror::Error)]
pub enum ForgeFault {
    /// With how long to wait.
    #[error("the forge is limiting the rate: {0}")]
    RateLimited(String, Duration),
    /// Nothing was changed, and it may work later.
    #[error("the forge cannot be reached: {0}")]
    Unavailable(String),
    /// A write was sent, and may or may not have been made.
    #[error("the forge gave no answer: {0}")]
    Unsure(String),
    #[error("the forge refused: {0}")]
    Refused(String),
    /// The credentials or the settings are wrong.
    #[error("{0}")]
    Misconfigured(String),
}
