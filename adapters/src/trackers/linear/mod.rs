//! Linear. A flow takes the issues of one project, of one team, or those that are in both.

mod graphql;
mod nodes;

use conduit_engine::tracker::{TicketComment, TrackerClient, TrackerFault};
use conduit_flow::{Key, Objection, Shape, Ticket, TrackerKind, fold};
use serde::de::{DeserializeOwned, IgnoredAny};
use serde_json::{Map, Value, json};

use self::graphql::{Connection, GraphQl, PAGE_INFO};
use self::nodes::{Comment, Issue, Label, Node, Relation, Relative, State, Surroundings};
use super::settings::{Settings, objection, vet_url, written};
use super::{digest, fingerprint, progress, without_repeats};
use crate::api::ApiError;
use crate::markdown;

pub const KIND: TrackerKind = TrackerKind {
    name: "linear",
    keys: &[
        Key("project_slug", Shape::Text, "The project, as it is written in its URL."),
        Key("team", Shape::Text, "The team's key, such as `ENG`."),
        Key("api_key", Shape::Text, "The variable that holds an API key or an OAuth token, as `$NAME`."),
        Key("endpoint", Shape::Text, "The GraphQL endpoint, if it is not Linear's own."),
    ],
    secrets: &[("api_key", "LINEAR_API_KEY")],
    variables: &[],
    vet,
    active_states: &["Todo", "In Progress"],
    terminal_states: &["Done", "Closed", "Canceled", "Cancelled", "Duplicate"],
    blocker_guard_states: &["Todo"],
    states_are_labels: false,
    webhook_scheme: "linear",
};

const ENDPOINT_DEFAULT: &str = "https://api.linear.app/graphql";
/// Ours, since Linear states none.
const COMMENT_CHARS_MAX: usize = 32_767;
/// A query costs as much as it could return, so pages are short, and nested ones shorter.
const PAGE_ROWS: usize = 50;
const NESTED_ROWS: usize = 20;
const COMMENT_CREATE: &str =
    "mutation Comment($input: CommentCreateInput!) { result: commentCreate(input: $input) { success } }";
const ISSUE_UPDATE: &str = "mutation Move($id: String!, $input: IssueUpdateInput!) { result: issueUpdate(id: $id, input: $input) { success } }";

struct Linear {
    api: GraphQl,
    project: Option<String>,
    team: Option<String>,
    is_scope_checked: bool,
}

fn vet(provider: &Map<String, Value>) -> Result<(), Objection> {
    if written(provider, "project_slug").or(written(provider, "team")).is_none() {
        let fix = "add `project_slug`, from the project's URL, or `team`, a key such as `ENG`";
        return Err(objection("project_slug", "nothing says which of Linear's issues to take", fix));
    }
    vet_url(provider, "endpoint", false)
}

pub fn open(settings: &Settings) -> Result<Box<dyn TrackerClient>, TrackerFault> {
    // In a URL, the project's name comes before its slug.
    let slug = |text: String| text.rsplit('-').next().map(str::to_owned);
    Ok(Box::new(Linear {
        api: GraphQl::new(&settings.url("endpoint", Some(ENDPOINT_DEFAULT))?, &settings.required("api_key")?)?,
        project: settings.optional("project_slug").and_then(slug),
        team: settings.optional("team").map(|key| key.to_uppercase()),
        is_scope_checked: false,
    }))
}

/// The first page of a connection, within an issue's fields.
fn nested<T: Node>() -> String {
    format!("{}(first: {NESTED_ROWS}) {{ nodes {{ {} }} {PAGE_INFO} }}", T::CONNECTION, T::FIELDS)
}

fn comment_id(issue_id: &str, marker: &str) -> String {
    uuid::Builder::from_random_bytes(digest(&format!("{issue_id} {marker}"))).into_uuid().to_string()
}

/// Linear hides no markup, so this shows. It is only for a comment that could not be given its id.
fn footer(marker: &str) -> String {
    format!("\n\n`conduit:{}`", fingerprint(marker))
}

impl Linear {
    /// Each as a field of an issue, the type of its filter, and the filter.
    fn scopes(&self) -> Vec<(&'static str, &'static str, Value)> {
        let project = self.project.as_ref().map(|slug| ("project", "ProjectFilter", json!({"slugId": {"eq": slug}})));
        project
            .into_iter()
            .chain(self.team.as_ref().map(|key| ("team", "TeamFilter", json!({"key": {"eq": key}}))))
            .collect()
    }

    /// A project or a team that does not exist would just have no issues.
    fn check_scope(&mut self) -> Result<(), TrackerFault> {
        for (field, kind, filter) in self.scopes() {
            let query =
                format!("query Scope($filter: {kind}) {{ {field}s(filter: $filter, first: 1) {{ nodes {{ id }} }} }}");
            let pointer = format!("/{field}s/nodes");
            if self.api.read::<Vec<IgnoredAny>>(&query, &json!({"filter": filter}), &pointer)?.is_empty() {
                let why = format!("Linear shows this key no such {field}; check the tracker's `provider`");
                return Err(TrackerFault::Misconfigured(why));
            }
        }
        self.is_scope_checked = true;
        Ok(())
    }

    /// All of one of an issue's connections.
    fn all_of<T: Node + DeserializeOwned>(&mut self, id: &str) -> Result<Vec<T>, ApiError> {
        let page =
            format!("{}(first: {PAGE_ROWS}, after: $after) {{ nodes {{ {} }} {PAGE_INFO} }}", T::CONNECTION, T::FIELDS);
        let query = format!("query Nodes($id: String!, $after: String) {{ issue(id: $id) {{ {page} }} }}");
        self.api.all(&query, json!({"id": id}), &format!("/issue/{}", T::CONNECTION))
    }

    fn whole<T: Node + DeserializeOwned>(&mut self, id: &str, first: Connection<T>) -> Result<Vec<T>, ApiError> {
        if first.is_whole() { Ok(first.nodes) } else { self.all_of(id) }
    }

    fn ticket(&mut self, issue: Issue) -> Result<Ticket, ApiError> {
        let (ticket, labels) = issue.into_parts();
        let labels = self.whole(&ticket.id, labels)?.iter().map(|label| fold(&label.name)).collect();
        Ok(Ticket { labels, ..ticket })
    }

    fn post(&mut self, mut input: Value, text: &str, footer: &str) -> Result<(), ApiError> {
        // Two spaces keep a line's end.
        let render = |text: &str| markdown::literal(text).replace('\n', "  \n") + footer;
        input["body"] = markdown::fitted(text, COMMENT_CHARS_MAX, render).into();
        self.api.write(COMMENT_CREATE, &json!({"input": input}))
    }
}

impl TrackerClient for Linear {
    fn list(&mut self, states: &[String], labels: &[String]) -> Result<Vec<Ticket>, TrackerFault> {
        if states.is_empty() {
            return Ok(Vec::new());
        }
        let named = |name: &String| json!({"name": {"eqIgnoreCase": name.trim()}});
        let mut all: Vec<_> = self.scopes().into_iter().map(|(field, _, filter)| json!({field: filter})).collect();
        all.push(json!({"state": {"or": states.iter().map(named).collect::<Vec<_>>()}}));
        all.extend(labels.iter().map(|label| json!({"labels": {"some": named(label)}})));
        let query = format!(
            "query Tickets($filter: IssueFilter, $after: String) {{ \
             issues(filter: $filter, first: {PAGE_ROWS}, after: $after) {{ nodes {{ {} {} }} {PAGE_INFO} }} }}",
            Issue::FIELDS,
            nested::<Label>()
        );
        let issues: Vec<Issue> = self.api.all(&query, json!({"filter": {"and": all}}), "/issues")?;
        if issues.is_empty() && !self.is_scope_checked {
            self.check_scope()?;
        }
        Ok(without_repeats(issues.into_iter().map(|issue| self.ticket(issue)).collect::<Result<_, _>>()?))
    }

    fn get(&mut self, id: &str) -> Result<Option<Ticket>, TrackerFault> {
        let connections = [nested::<Label>(), nested::<Relative>(), nested::<Relation>()].join(" ");
        let fields =
            format!("{} {} parent {{ {} }} {connections}", Issue::FIELDS, Surroundings::FIELDS, Relative::FIELDS);
        let query = format!("query Ticket($id: String!) {{ issue(id: $id) {{ {fields} }} }}");
        let found = match self.api.read::<Option<Surroundings>>(&query, &json!({"id": id}), "/issue") {
            Err(error) if error.status() == Some(404) => None,
            other => other?,
        };
        let Some(found) = found.filter(|it| it.is_within(self.project.as_deref(), self.team.as_deref())) else {
            // Every issue answers so when the key has lost its access, and then none of them is gone.
            return self.check_scope().map(|()| None);
        };
        let blockers =
            self.whole(id, found.inverse_relations)?.into_iter().filter(|relation| relation.kind == "blocks");
        let subtasks: Vec<_> = self.whole(id, found.children)?.into_iter().map(Into::into).collect();
        Ok(Some(Ticket {
            blocked_by: blockers.map(|relation| relation.issue.into()).collect(),
            parent: found.parent.map(Into::into),
            subtask_progress: progress(&subtasks),
            subtasks,
            ..self.ticket(found.issue)?
        }))
    }

    fn comments(&mut self, id: &str) -> Result<Vec<TicketComment>, TrackerFault> {
        Ok(self.all_of::<Comment>(id)?.into_iter().map(Into::into).collect())
    }

    /// The marker decides the comment's id, so Linear itself refuses a second copy.
    fn comment(&mut self, id: &str, text: &str, marker: &str) -> Result<(), TrackerFault> {
        match self.post(json!({"id": comment_id(id, marker), "issueId": id}), text, "") {
            Err(error) if matches!(error.status(), Some(400 | 409)) => {}
            other => return Ok(other?),
        }
        if !self.has_comment(id, marker)? {
            self.post(json!({"issueId": id}), text, &footer(marker))?;
        }
        Ok(())
    }

    fn has_comment(&mut self, id: &str, marker: &str) -> Result<bool, TrackerFault> {
        let (comment_id, footer) = (comment_id(id, marker), footer(marker));
        let mut ours = self.all_of::<Comment>(id)?.into_iter().filter(Comment::is_ours);
        Ok(ours.any(|comment| comment.id == comment_id || comment.body.trim_end().ends_with(footer.trim())))
    }

    fn transition(&mut self, id: &str, state: &str) -> Result<(), TrackerFault> {
        let page = format!("states(first: {PAGE_ROWS}, after: $after) {{ nodes {{ id name }} {PAGE_INFO} }}");
        let query = format!("query States($id: String!, $after: String) {{ issue(id: $id) {{ team {{ {page} }} }} }}");
        let states: Vec<State> = self.api.all(&query, json!({"id": id}), "/issue/team/states")?;
        let Some(target) = states.iter().find(|known| fold(&known.name) == fold(state)) else {
            let known = states.iter().map(|known| known.name.as_str()).collect::<Vec<_>>().join(", ");
            return Err(TrackerFault::Refused(format!("the issue's team has no state named {state}, only {known}")));
        };
        Ok(self.api.write(ISSUE_UPDATE, &json!({"id": id, "input": {"stateId": target.id}}))?)
    }
}
