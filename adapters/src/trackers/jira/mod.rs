//! Jira Cloud. A flow takes the issues of one project.

mod adf;
mod issue;
mod rest;

use std::collections::VecDeque;

use conduit_engine::tracker::{TicketComment, TrackerClient, TrackerFault};
use conduit_flow::{Key, Objection, Shape, Ticket, TrackerKind, fold};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::value::RawValue;
use serde_json::{Map, Value, json};

use self::issue::{FIELDS, Issue, Named, Project, User};
use self::rest::{Rest, SERVICE};
use super::settings::{Settings, objection, vet_url, written};
use super::{fingerprint, without_repeats};
use crate::api::{ApiError, Effect, PAGES_MAX};
use crate::markdown;

pub const KIND: TrackerKind = TrackerKind {
    name: "jira",
    keys: &[
        Key("project_key", Shape::Text, "The project's key, such as `OPS`."),
        Key("base_url", Shape::Text, "The site, such as `https://acme.atlassian.net`."),
        Key("email", Shape::Text, "The address of the account that the token belongs to."),
        Key("api_token", Shape::Text, "The variable that holds an API token, as `$NAME`."),
    ],
    secrets: &[("api_token", "JIRA_API_TOKEN")],
    variables: &[("base_url", "JIRA_BASE_URL"), ("email", "JIRA_EMAIL")],
    vet,
    // Each project names its own.
    active_states: &[],
    terminal_states: &[],
    blocker_guard_states: &["To Do"],
    states_are_labels: false,
    webhook_scheme: "jira",
};

/// It counts the document's JSON, not its words.
const COMMENT_CHARS_MAX: usize = 32_767;
const PAGE_ROWS: usize = 100;
const RECONCILED_MAX: usize = 50;
/// The comment property that holds a marker.
const PROPERTY: &str = "conduit";

#[derive(Deserialize)]
struct Comment {
    id: String,
    author: Option<User>,
    body: Option<Box<RawValue>>,
}

struct Jira {
    api: Rest,
    project_key: String,
    project_id: Option<String>,
    account_id: Option<String>,
    /// The issues last read one by one. The index that a search uses lags, unless it is told to refresh them.
    watched: VecDeque<u64>,
}

fn vet(provider: &Map<String, Value>) -> Result<(), Objection> {
    let is_key = |key: &str| key.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
    if !written(provider, "project_key").is_some_and(is_key) {
        let fix = "write it like `project_key: OPS`, for issues such as OPS-12";
        return Err(objection("project_key", "`project_key` must be the key of a project", fix));
    }
    vet_url(provider, "base_url", true)
}

pub fn open(settings: &Settings) -> Result<Box<dyn TrackerClient>, TrackerFault> {
    let (url, email) = (settings.url("base_url", None)?, settings.required("email")?);
    let api = Rest::new(&url, email, settings.required("api_token")?.into())?;
    let project_key = settings.required("project_key")?.to_uppercase();
    Ok(Box::new(Jira { api, project_key, project_id: None, account_id: None, watched: VecDeque::new() }))
}

/// JQL escapes a string as JSON does.
fn quoted(value: &str) -> String {
    Value::from(value.trim()).to_string()
}

impl Jira {
    fn ask_project_id(&mut self) -> Result<String, TrackerFault> {
        match self.api.get::<Project>(&["project", &self.project_key], &[]) {
            Err(error) if matches!(error.status(), Some(300..400 | 403 | 404)) => Err(TrackerFault::Misconfigured(
                format!("{error}; check `base_url`, and that the account may browse the project {}", self.project_key),
            )),
            project => Ok(self.project_id.insert(project?.id).clone()),
        }
    }

    fn project_id(&mut self) -> Result<String, TrackerFault> {
        self.project_id.clone().map_or_else(|| self.ask_project_id(), Ok)
    }

    fn is_me(&mut self, user: Option<&User>) -> Result<bool, ApiError> {
        let Some(user) = user else { return Ok(false) };
        if self.account_id.is_none() {
            self.account_id = Some(self.api.get::<User>(&["myself"], &[])?.account_id);
        }
        Ok(self.account_id.as_ref() == Some(&user.account_id))
    }

    fn ticket(&mut self, issue: Issue) -> Result<Ticket, ApiError> {
        let (url, is_mine) = (self.api.page_of(&issue.key), self.is_me(issue.fields.assignee.as_ref())?);
        Ok(issue.into_ticket(url.into(), is_mine))
    }

    fn search(&mut self, jql: &str) -> Result<Vec<Issue>, ApiError> {
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct Page {
            issues: Vec<Issue>,
            next_page_token: Option<String>,
        }
        let (fields, watched, mut issues) = (Vec::from_iter(FIELDS.split(',')), self.watched.clone(), Vec::new());
        let mut body = json!({"jql": jql, "fields": fields, "maxResults": PAGE_ROWS, "reconcileIssues": watched});
        for _ in 0..PAGES_MAX {
            let page: Page = self.api.call(Effect::Reads, &["search", "jql"], &[], Some(&body))?;
            issues.extend(page.issues);
            let Some(token) = page.next_page_token else { return Ok(issues) };
            body["nextPageToken"] = token.into();
        }
        Err(ApiError::endless(SERVICE))
    }

    /// `None` also once it has been moved to another project.
    fn issue(&mut self, id: &str) -> Result<Option<Issue>, TrackerFault> {
        self.watched.retain(|known| known.to_string() != id);
        let issue = match self.api.get::<Issue>(&["issue", id], &[("fields", FIELDS)]) {
            // Every issue answers so when the account has lost its access, and then none of them is gone.
            Err(error) if error.status() == Some(404) => return self.ask_project_id().map(|_| None),
            other => other?,
        };
        if let Ok(id) = id.parse() {
            self.watched.truncate(RECONCILED_MAX - 1);
            self.watched.push_front(id);
        }
        // A project's old key goes on working.
        let project = &issue.fields.project;
        Ok((project.key == self.project_key || project.id == self.project_id()?).then_some(issue))
    }

    fn all_comments(&mut self, id: &str) -> Result<Vec<Comment>, ApiError> {
        #[derive(Deserialize)]
        struct Page {
            comments: Vec<Comment>,
            total: usize,
        }
        let mut comments = Vec::new();
        for _ in 0..PAGES_MAX {
            let (start, size) = (comments.len().to_string(), PAGE_ROWS.to_string());
            let query = [("startAt", start.as_str()), ("maxResults", &size), ("orderBy", "created")];
            let page: Page = self.api.get(&["issue", id, "comment"], &query)?;
            let is_last = page.comments.is_empty() || comments.len() + page.comments.len() >= page.total;
            comments.extend(page.comments);
            if is_last {
                return Ok(comments);
            }
        }
        Err(ApiError::endless(SERVICE))
    }

    fn post(&mut self, path: &[&str], body: &Value) -> Result<(), TrackerFault> {
        self.api.call::<IgnoredAny>(Effect::Writes, path, &[], Some(body))?;
        Ok(())
    }
}

impl TrackerClient for Jira {
    fn list(&mut self, states: &[String], labels: &[String]) -> Result<Vec<Ticket>, TrackerFault> {
        if states.is_empty() {
            return Ok(Vec::new());
        }
        // A search of a project that does not exist would just find nothing.
        self.project_id()?;
        let states = states.iter().map(|state| quoted(state)).collect::<Vec<_>>().join(", ");
        let mut terms = vec![format!("project = {}", quoted(&self.project_key)), format!("status IN ({states})")];
        // JQL refuses a label that could not exist.
        let labels = labels.iter().filter(|label| !label.trim().contains(char::is_whitespace));
        terms.extend(labels.map(|label| format!("labels = {}", quoted(label))));
        let issues = match self.search(&format!("{} ORDER BY created ASC", terms.join(" AND "))) {
            Err(error) if error.status() == Some(400) => {
                return Err(TrackerFault::Misconfigured(format!("{error}; check the names of the flow's states")));
            }
            other => other?,
        };
        Ok(without_repeats(issues.into_iter().map(|issue| self.ticket(issue)).collect::<Result<_, _>>()?))
    }

    fn get(&mut self, id: &str) -> Result<Option<Ticket>, TrackerFault> {
        Ok(self.issue(id)?.map(|issue| self.ticket(issue)).transpose()?)
    }

    fn comments(&mut self, id: &str) -> Result<Vec<TicketComment>, TrackerFault> {
        let all = self.all_comments(id)?;
        let read = |Comment { author, body, .. }| {
            let (text, is_me) = (body.as_deref().map(adf::text).unwrap_or_default(), self.is_me(author.as_ref())?);
            Ok(TicketComment { text, author_names: author.map(|user| user.names(is_me)).unwrap_or_default() })
        };
        all.into_iter().map(read).collect()
    }

    fn comment(&mut self, id: &str, text: &str, marker: &str) -> Result<(), TrackerFault> {
        let document = markdown::fitted(text, COMMENT_CHARS_MAX, |text| adf::document(text).to_string());
        let properties = json!([{"key": PROPERTY, "value": {"marker": fingerprint(marker)}}]);
        let body = json!({"body": document.parse::<Value>().unwrap_or_default(), "properties": properties});
        self.post(&["issue", id, "comment"], &body)
    }

    fn has_comment(&mut self, id: &str, marker: &str) -> Result<bool, TrackerFault> {
        let mut ours = Vec::new();
        for comment in self.all_comments(id)? {
            if self.is_me(comment.author.as_ref())? {
                ours.extend(comment.id.parse::<u64>());
            }
        }
        let marker = fingerprint(marker);
        for ids in ours.rchunks(PAGE_ROWS) {
            let (query, body) = ([("expand", "properties")], json!({"ids": ids}));
            let page: Value = self.api.call(Effect::Reads, &["comment", "list"], &query, Some(&body))?;
            let comments = page["values"].as_array().into_iter().flatten();
            let mut properties = comments.filter_map(|comment| comment["properties"].as_array()).flatten();
            if properties.any(|it| it["key"] == PROPERTY && it["value"]["marker"] == marker) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// By one step of the project's workflow. A path of several would run steps that nobody asked for.
    fn transition(&mut self, id: &str, state: &str) -> Result<(), TrackerFault> {
        #[derive(Deserialize)]
        struct Offered {
            transitions: Vec<Transition>,
        }
        #[derive(Deserialize)]
        struct Transition {
            id: String,
            to: Named,
        }
        let issue = self.issue(id)?.ok_or_else(|| TrackerFault::Refused(format!("issue {id} is gone")))?;
        let from = issue.fields.status.name;
        if fold(&from) == fold(state) {
            return Ok(());
        }
        let offered = self.api.get::<Offered>(&["issue", id, "transitions"], &[])?.transitions;
        let Some(step) = offered.iter().find(|step| fold(&step.to.name) == fold(state)) else {
            let others = offered.iter().map(|step| step.to.name.as_str()).collect::<Vec<_>>().join(", ");
            let hint = if others.is_empty() { "or anywhere else".to_owned() } else { format!("only to {others}") };
            return Err(TrackerFault::Refused(format!("no transition leads from {from} to {state}, {hint}")));
        };
        self.post(&["issue", id, "transitions"], &json!({"transition": {"id": step.id}}))
    }
}
