//! A ticket, in no tracker's terms. Prompts and predicates know it as `issue`.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Ticket {
    /// What the tracker's API knows it by, which never changes.
    pub id: String,
    /// What people know it by.
    pub identifier: String,
    pub title: String,
    pub description: Option<String>,
    pub state: String,
    /// In lower case.
    pub labels: Vec<String>,
    /// From 1, the most urgent.
    pub priority: Option<u32>,
    /// Those of `labels` that stand for a priority. Only the poll needs them.
    #[serde(skip)]
    pub priority_labels: Vec<String>,
    pub branch_name: Option<String>,
    pub url: Option<String>,
    pub assignee_id: Option<String>,
    /// Every name by which its assignees could be asked for: ids, logins, addresses, and `me`.
    pub assignees: Vec<String>,
    /// RFC 3339, in UTC.
    pub created_at: Option<String>,
    pub updated_at: Option<String>,
    pub blocked_by: Vec<Relative>,
    pub parent: Option<Relative>,
    pub subtasks: Vec<Relative>,
    pub subtask_progress: Progress,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Relative {
    pub id: String,
    pub identifier: String,
    pub state: String,
    /// By the tracker's own reckoning.
    pub is_done: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Progress {
    pub done: u32,
    pub total: u32,
}

/// The form in which states and labels are compared.
pub fn fold(name: &str) -> String {
    name.trim().to_lowercase()
}

pub fn is_among(name: &str, names: &[String]) -> bool {
    names.iter().any(|known| fold(known) == fold(name))
}
