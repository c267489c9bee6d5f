//! The objects that are read from Linear, each with the fields to ask for.

use conduit_engine::tracker::TicketComment;
use conduit_flow::Ticket;
use serde::Deserialize;

use super::graphql::Connection;
use crate::markdown;
use crate::trackers::{assignees, in_utc};

/// What an issue has a list of.
pub trait Node {
    const CONNECTION: &str;
    const FIELDS: &str;
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Issue {
    id: String,
    identifier: String,
    title: String,
    description: Option<String>,
    /// 0 for none.
    priority: f64,
    branch_name: Option<String>,
    url: Option<String>,
    created_at: Option<String>,
    updated_at: Option<String>,
    state: Status,
    assignee: Option<User>,
    labels: Connection<Label>,
}

impl Issue {
    /// All but `labels`.
    pub const FIELDS: &str = "id identifier title description priority branchName url createdAt updatedAt \
                              state { name type } assignee { id email displayName isMe }";

    pub fn into_parts(self) -> (Ticket, Connection<Label>) {
        let assignee_id = self.assignee.as_ref().map(|user| user.id.clone());
        let names = self.assignee.map(User::names);
        let ticket = Ticket {
            id: self.id,
            identifier: self.identifier,
            title: self.title,
            description: self.description,
            state: self.state.name,
            priority: Some(self.priority as u32).filter(|rank| *rank > 0),
            branch_name: self.branch_name,
            url: self.url,
            assignee_id,
            assignees: names.unwrap_or_default(),
            created_at: in_utc(self.created_at),
            updated_at: in_utc(self.updated_at),
            ..Ticket::default()
        };
        (ticket, self.labels)
    }
}

/// An issue, with where it lies and its relatives.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Surroundings {
    #[serde(flatten)]
    pub issue: Issue,
    pub parent: Option<Relative>,
    pub children: Connection<Relative>,
    pub inverse_relations: Connection<Relation>,
    archived_at: Option<String>,
    project: Option<Project>,
    team: Team,
}

impl Surroundings {
    /// Those that are private.
    pub const FIELDS: &str = "archivedAt project { slugId } team { key }";

    /// Deleting an issue archives it. One that was finished first keeps its state.
    pub fn is_within(&self, project: Option<&str>, team: Option<&str>) -> bool {
        (self.archived_at.is_none() || self.issue.state.is_done())
            && project.is_none_or(|slug| self.project.as_ref().is_some_and(|it| it.slug_id == slug))
            && team.is_none_or(|key| self.team.key == key)
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Project {
    slug_id: String,
}

#[derive(Deserialize)]
struct Team {
    key: String,
}

#[derive(Deserialize)]
struct Status {
    name: String,
    #[serde(rename = "type")]
    kind: String,
}

impl Status {
    fn is_done(&self) -> bool {
        matches!(self.kind.as_str(), "completed" | "canceled" | "duplicate")
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct User {
    id: String,
    email: String,
    display_name: String,
    is_me: bool,
}

impl User {
    fn names(self) -> Vec<String> {
        assignees([self.id, self.email, self.display_name], self.is_me)
    }
}

#[derive(Deserialize)]
pub struct State {
    pub id: String,
    pub name: String,
}

#[derive(Deserialize)]
pub struct Label {
    pub name: String,
}

impl Node for Label {
    const CONNECTION: &str = "labels";
    const FIELDS: &str = "name";
}

#[derive(Deserialize)]
pub struct Relative {
    id: String,
    identifier: String,
    state: Status,
}

impl Node for Relative {
    const CONNECTION: &str = "children";
    const FIELDS: &str = "id identifier state { name type }";
}

impl From<Relative> for conduit_flow::Relative {
    fn from(it: Relative) -> Self {
        Self { id: it.id, identifier: it.identifier, is_done: it.state.is_done(), state: it.state.name }
    }
}

/// From another issue to ours.
#[derive(Deserialize)]
pub struct Relation {
    #[serde(rename = "type")]
    pub kind: String,
    pub issue: Relative,
}

impl Node for Relation {
    const CONNECTION: &str = "inverseRelations";
    const FIELDS: &str = "type issue { id identifier state { name type } }";
}

#[derive(Deserialize)]
pub struct Comment {
    pub id: String,
    pub body: String,
    user: Option<User>,
}

impl From<Comment> for TicketComment {
    fn from(it: Comment) -> Self {
        Self { text: markdown::plain(&it.body), author_names: it.user.map(User::names).unwrap_or_default() }
    }
}

impl Comment {
    pub fn is_ours(&self) -> bool {
        self.user.as_ref().is_some_and(|user| user.is_me)
    }
}

impl Node for Comment {
    const CONNECTION: &str = "comments";
    const FIELDS: &str = "id body user { id email displayName isMe }";
}
