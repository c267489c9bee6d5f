//! Steps that need the tracker or the forge, which no command or agent is given the keys to.

use serde::Serialize;

use crate::forge::{Checkout, Handoff, Merge, StatusRule};
use crate::template::Template;

#[derive(Clone, Debug, Serialize)]
pub enum Builtin {
    /// Whether a comment of ours on the ticket starts with `marker`. The rest of the latest goes to `text_key`.
    HasPlan {
        marker: String,
        /// Whose comments count, beside those of the tracker's own account.
        authors: Vec<String>,
        key: String,
        text_key: Option<String>,
    },
    /// Puts its text on the ticket.
    Comment(Template),
    /// Says on the ticket what a check has found.
    RecordValidation(Validation),
    Checkout(Checkout),
    PublishHandoff(Box<Handoff>),
    MergePr(Merge),
    CommitStatus(StatusRule),
}

#[derive(Clone, Debug, Serialize)]
pub struct Validation {
    pub name: String,
    pub command: Option<String>,
    pub passed_key: String,
    pub summary_key: Option<String>,
    /// For whether it was recorded.
    pub key: Option<String>,
}

impl Builtin {
    /// The keys of the state that it writes.
    pub fn writes(&self) -> Vec<String> {
        match self {
            Builtin::HasPlan { key, text_key, .. } => text_key.iter().chain([key]).cloned().collect(),
            Builtin::Comment(_) => Vec::new(),
            Builtin::RecordValidation(validation) => validation.key.iter().cloned().collect(),
            Builtin::Checkout(Checkout { key, .. }) | Builtin::MergePr(Merge { key, .. }) => {
                Vec::from_iter(key.clone())
            }
            Builtin::PublishHandoff(handoff) => Vec::from_iter(handoff.key.clone()),
            Builtin::CommitStatus(_) => Vec::new(),
        }
    }

    pub fn name(&self) -> &'static str {
        match self {
            Builtin::HasPlan { .. } => "has_plan",
            Builtin::Comment(_) => "comment",
            Builtin::RecordValidation(_) => "record_validation",
            Builtin::Checkout(_) => "checkout",
            Builtin::PublishHandoff(_) => "publish_handoff",
            Builtin::MergePr(_) => "merge_pr",
            Builtin::CommitStatus(_) => "commit_status",
        }
    }

    pub fn edits_workspace(&self) -> bool {
        matches!(self, Builtin::Checkout(_) | Builtin::PublishHandoff(_))
    }

    pub fn uses_forge(&self) -> bool {
        !matches!(self, Builtin::HasPlan { .. } | Builtin::Comment(_) | Builtin::RecordValidation(_))
    }
}
