//! One module for each issue tracker.

mod github;
mod jira;
mod linear;
mod settings;

use std::collections::HashSet;

use conduit_engine::Environment;
use conduit_engine::tracker::{TrackerClient, TrackerFault};
use conduit_flow::{ME, Progress, Relative, Ticket, TrackerAccess, TrackerKind};
use sha2::{Digest, Sha256};

use self::settings::Settings;
use crate::api::ApiError;

pub const KINDS: &[TrackerKind] = &[github::KIND, linear::KIND, jira::KIND];

pub fn open(access: &TrackerAccess, environment: &Environment) -> Result<Box<dyn TrackerClient>, TrackerFault> {
    let settings = Settings { access, environment };
    match access.kind.as_str() {
        "github" => github::open(&settings),
        "linear" => linear::open(&settings),
        "jira" => jira::open(&settings),
        other => Err(TrackerFault::Misconfigured(format!("this version of Conduit has no tracker named {other}"))),
    }
}

impl From<ApiError> for TrackerFault {
    fn from(error: ApiError) -> Self {
        let said = error.to_string();
        match error {
            ApiError::RateLimited { pause, .. } => Self::RateLimited(said, pause),
            ApiError::Unavailable(_) => Self::Unavailable(said),
            ApiError::Unanswered(_) => Self::Unsure(said),
            ApiError::Refused { status: 401, .. } => Self::Misconfigured(format!("{said}; check the tracker's token")),
            ApiError::Refused { .. } => Self::Refused(said),
            ApiError::Misconfigured(_) => Self::Misconfigured(said),
        }
    }
}

fn digest(text: &str) -> [u8; 16] {
    let whole = Sha256::digest(text);
    std::array::from_fn(|index| whole[index])
}

/// A marker, in a form that is safe anywhere.
pub(crate) fn fingerprint(marker: &str) -> String {
    hex::encode(digest(marker))
}

/// A name for someone else must not pass for [`ME`].
fn assignees(names: impl IntoIterator<Item = String>, is_me: bool) -> Vec<String> {
    names.into_iter().filter(|name| conduit_flow::fold(name) != ME).chain(is_me.then(|| ME.to_owned())).collect()
}

/// From a name in lower case, such as `high`, `p2` or `2`. Nothing ranks above 1, so `p0` shares it.
fn priority_named(name: &str) -> Option<u32> {
    match name {
        "urgent" | "highest" | "blocker" | "critical" => Some(1),
        "high" | "major" => Some(2),
        "medium" | "normal" => Some(3),
        "low" | "minor" => Some(4),
        "lowest" | "trivial" => Some(5),
        _ => name.strip_prefix('p').unwrap_or(name).parse::<u8>().ok().map(|rank| rank.max(1).into()),
    }
}

fn progress(subtasks: &[Relative]) -> Progress {
    Progress { done: subtasks.iter().filter(|it| it.is_done).count() as u32, total: subtasks.len() as u32 }
}

fn in_utc(time: Option<String>) -> Option<String> {
    Some(time?.parse::<jiff::Timestamp>().ok()?.to_string())
}

/// A ticket can be on two pages if the list changes while it is read.
fn without_repeats(mut tickets: Vec<Ticket>) -> Vec<Ticket> {
    let mut seen = HashSet::new();
    tickets.retain(|ticket| seen.insert(ticket.id.clone()));
    tickets
}
