//! An issue, as Jira gives it.

use conduit_flow::{Relative, Ticket, fold};
use serde::Deserialize;
use serde_json::value::RawValue;

use super::adf;
use crate::trackers::{assignees, in_utc, priority_named, progress};

/// Only ids come back unless fields are asked for.
pub const FIELDS: &str = "summary,description,status,labels,priority,assignee,created,updated,issuelinks,parent,\
                          subtasks,project";

#[derive(Deserialize)]
pub struct Issue {
    id: String,
    pub key: String,
    pub fields: Fields,
}

/// A project can leave out any that is optional here.
#[derive(Deserialize)]
pub struct Fields {
    summary: String,
    description: Option<Box<RawValue>>,
    pub status: Status,
    labels: Option<Vec<String>>,
    priority: Option<Named>,
    pub assignee: Option<User>,
    created: Option<String>,
    updated: Option<String>,
    issuelinks: Option<Vec<Link>>,
    parent: Option<Linked>,
    subtasks: Option<Vec<Linked>>,
    pub project: Project,
}

#[derive(Deserialize)]
pub struct Project {
    pub id: String,
    pub key: String,
}

#[derive(Deserialize)]
pub struct Named {
    pub name: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Status {
    pub name: String,
    status_category: Option<Category>,
}

#[derive(Deserialize)]
struct Category {
    key: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct User {
    pub account_id: String,
    /// Most people's profiles hide it.
    email_address: Option<String>,
}

impl User {
    pub fn names(self, is_me: bool) -> Vec<String> {
        assignees([self.account_id].into_iter().chain(self.email_address), is_me)
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Link {
    #[serde(rename = "type")]
    kind: Named,
    inward_issue: Option<Linked>,
}

#[derive(Deserialize)]
struct Linked {
    id: String,
    key: String,
    fields: LinkedFields,
}

#[derive(Deserialize)]
struct LinkedFields {
    status: Status,
}

impl From<Linked> for Relative {
    fn from(Linked { id, key, fields: LinkedFields { status } }: Linked) -> Self {
        let is_done = status.status_category.is_some_and(|category| category.key == "done");
        Self { id, identifier: key, state: status.name, is_done }
    }
}

impl Issue {
    pub fn into_ticket(self, url: String, is_mine: bool) -> Ticket {
        let Self { id, key, fields } = self;
        let blocks = fields.issuelinks.into_iter().flatten().filter(|link| fold(&link.kind.name) == "blocks");
        let subtasks: Vec<_> = fields.subtasks.into_iter().flatten().map(Relative::from).collect();
        let assignee_id = fields.assignee.as_ref().map(|user| user.account_id.clone());
        let names = fields.assignee.map(|user| user.names(is_mine));
        Ticket {
            id,
            identifier: key,
            title: fields.summary,
            description: fields.description.as_deref().map(adf::text),
            state: fields.status.name,
            labels: fields.labels.iter().flatten().map(|label| fold(label)).collect(),
            priority_labels: Vec::new(),
            priority: fields.priority.and_then(|priority| priority_named(&fold(&priority.name))),
            branch_name: None,
            url: Some(url),
            assignee_id,
            assignees: names.unwrap_or_default(),
            created_at: in_utc(fields.created),
            updated_at: in_utc(fields.updated),
            blocked_by: blocks.filter_map(|link| link.inward_issue).map(Relative::from).collect(),
            parent: fields.parent.map(Relative::from),
            subtask_progress: progress(&subtasks),
            subtasks,
        }
    }
}
