//! GitHub Issues. An issue is `open` or `closed`, unless it has a label that the flow names as a state.

use conduit_engine::tracker::{TicketComment, TrackerClient, TrackerFault};
use conduit_flow::{Key, Objection, Progress, Relative, Shape, Ticket, TrackerKind, fold, is_among};
use reqwest::Method;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Map, Value, json};

use super::settings::{Settings, objection, vet_url, written};
use super::{assignees, in_utc, priority_named, without_repeats};
use crate::api::ApiError;
use crate::github::{API_URL_DEFAULT, Credentials, GitHub, Repo, comment_text};

pub const KIND: TrackerKind = TrackerKind {
    name: "github",
    keys: &[
        Key("repo", Shape::Text, "The repository, as `owner/name`."),
        Key("token", Shape::Text, "The variable that holds a token, as `$NAME`."),
        Key("app_id", Shape::Text, "The id or client id of a GitHub App, to be used instead of a token."),
        Key("private_key", Shape::Text, "The variable that holds the App's key, as `$NAME`."),
        Key("api_url", Shape::Text, "For Enterprise Server, such as `https://github.example.com/api/v3`."),
    ],
    secrets: &[("token", "GITHUB_TOKEN"), ("private_key", "GITHUB_APP_PRIVATE_KEY")],
    variables: &[],
    vet,
    // Anyone may open an issue, so `open` has to be asked for.
    active_states: &[],
    terminal_states: &[CLOSED],
    blocker_guard_states: &[OPEN],
    states_are_labels: true,
    webhook_scheme: "github",
};

const OPEN: &str = "open";
const CLOSED: &str = "closed";

#[derive(Deserialize)]
struct Issue {
    number: u64,
    title: String,
    body: Option<String>,
    state: String,
    labels: Vec<Label>,
    assignees: Option<Vec<User>>,
    html_url: Option<String>,
    repository_url: Option<String>,
    created_at: Option<String>,
    updated_at: Option<String>,
    pull_request: Option<IgnoredAny>,
    parent_issue_url: Option<String>,
    sub_issues_summary: Option<SubIssues>,
    issue_dependencies_summary: Option<Dependencies>,
}

#[derive(Deserialize)]
struct Label {
    name: String,
}

#[derive(Deserialize)]
struct User {
    id: u64,
    login: String,
}

impl User {
    fn names(&self) -> [String; 2] {
        [self.login.clone(), self.id.to_string()]
    }
}

#[derive(Clone, Copy, Deserialize)]
struct SubIssues {
    total: u32,
    completed: u32,
}

#[derive(Clone, Copy, Deserialize)]
struct Dependencies {
    total_blocked_by: u32,
}

#[derive(Deserialize)]
struct Comment {
    user: Option<User>,
    body: Option<String>,
}

struct Issues {
    api: GitHub,
    /// The states that are labels.
    states: Vec<String>,
    terminal_states: Vec<String>,
}

fn vet(provider: &Map<String, Value>) -> Result<(), Objection> {
    let fix = "write it like `repo: acme/app`";
    let repo = written(provider, "repo").ok_or_else(|| objection("repo", "`repo` is missing", fix))?;
    if repo.parse::<Repo>().is_err() {
        return Err(objection("repo", format!("`{repo}` is not an owner and a repository"), fix));
    }
    vet_url(provider, "api_url", false)
}

pub fn open(settings: &Settings) -> Result<Box<dyn TrackerClient>, TrackerFault> {
    let credentials = match settings.optional("app_id") {
        Some(id) => Credentials::app(&id, &settings.required("private_key")?)?,
        None => Credentials::Token(settings.required("token")?.into()),
    };
    let repo = settings.required("repo")?.parse().map_err(TrackerFault::Misconfigured)?;
    let api = GitHub::new(&settings.url("api_url", Some(API_URL_DEFAULT))?, repo, credentials)?;
    let states = settings.access.states.iter().filter(|state| !is_native(state)).cloned().collect();
    Ok(Box::new(Issues { api, states, terminal_states: settings.access.terminal_states.clone() }))
}

fn is_native(state: &str) -> bool {
    [OPEN, CLOSED].contains(&fold(state).as_str())
}

/// From `priority:2`, `priority/2`, `P2` or `priority: high`.
fn priority(label: &str) -> Option<u32> {
    let after_word = label.strip_prefix("priority").map(|rest| rest.trim_start_matches([':', '/', '-', ' ']));
    priority_named(after_word.or(label.starts_with('p').then_some(label))?)
}

impl Issues {
    fn closes(&self, state: &str) -> bool {
        fold(state) == CLOSED || (fold(state) != OPEN && is_among(state, &self.terminal_states))
    }

    /// Of several labels a terminal one wins, or else the one that the flow names last. A closed issue is always in a
    /// terminal state.
    fn state_of(&self, issue: &Issue) -> String {
        let is_on = |state: &&String| issue.labels.iter().any(|label| fold(&label.name) == fold(state));
        let label = self.states.iter().filter(is_on).max_by_key(|state| self.closes(state));
        let stand_in = self.terminal_states.first().filter(|_| !is_among(CLOSED, &self.terminal_states));
        let state = if issue.state == OPEN { label } else { label.filter(|state| self.closes(state)).or(stand_in) };
        state.unwrap_or(&issue.state).clone()
    }

    fn names_of(&mut self, users: &[User]) -> Result<Vec<String>, ApiError> {
        let mut is_me = false;
        for user in users {
            is_me |= fold(&user.login) == fold(self.api.login()?);
        }
        Ok(assignees(users.iter().flat_map(User::names), is_me))
    }

    fn ticket(&mut self, issue: Issue) -> Result<Ticket, ApiError> {
        let (state, users) = (self.state_of(&issue), issue.assignees.unwrap_or_default());
        let assignees = self.names_of(&users)?;
        let labels: Vec<_> = issue.labels.iter().map(|label| fold(&label.name)).collect();
        let progress = issue.sub_issues_summary.map(|it| Progress { done: it.completed, total: it.total });
        Ok(Ticket {
            id: issue.number.to_string(),
            identifier: format!("GH-{}", issue.number),
            title: issue.title,
            description: issue.body,
            state,
            priority: labels.iter().filter_map(|label| priority(label)).min(),
            priority_labels: labels.iter().filter(|label| priority(label).is_some()).cloned().collect(),
            labels,
            url: issue.html_url,
            assignee_id: users.into_iter().next().map(|user| user.login),
            assignees,
            created_at: in_utc(issue.created_at),
            updated_at: in_utc(issue.updated_at),
            subtask_progress: progress.unwrap_or_default(),
            ..Ticket::default()
        })
    }

    /// One in another repository is named in full, so that it passes for none of ours.
    fn relative(&self, issue: &Issue) -> Relative {
        let repo = issue.repository_url.as_deref().and_then(|url| Some(url.split_once("/repos/")?.1));
        let (id, identifier) = match repo.filter(|repo| !repo.eq_ignore_ascii_case(&self.api.repo().to_string())) {
            Some(repo) => (format!("{repo}#{}", issue.number), format!("{repo}#{}", issue.number)),
            None => (issue.number.to_string(), format!("GH-{}", issue.number)),
        };
        Relative { id, identifier, state: self.state_of(issue), is_done: issue.state == CLOSED }
    }

    fn relatives(&mut self, path: &[&str]) -> Result<Vec<Relative>, ApiError> {
        Ok(self.api.list::<Issue>(path, &[])?.iter().map(|issue| self.relative(issue)).collect())
    }

    fn issue(&mut self, id: &str) -> Result<Option<Issue>, TrackerFault> {
        if id.parse::<u64>().is_err() {
            return Ok(None);
        }
        match self.api.get::<Issue>(&["issues", id], &[]) {
            Ok(issue) => Ok(Some(issue).filter(|issue| issue.pull_request.is_none())),
            // Every issue answers so when the repository is renamed or hidden, and then none of them is gone.
            Err(error) if matches!(error.status(), Some(301 | 404 | 410)) => {
                self.api.get::<IgnoredAny>(&[], &[]).map(|_| None).map_err(|error| self.about_repo(error))
            }
            Err(error) => Err(self.about_repo(error)),
        }
    }

    fn about_repo(&self, error: ApiError) -> TrackerFault {
        let repo = self.api.repo();
        match error.status() {
            Some(301) => TrackerFault::Misconfigured(format!("{repo} has moved; give `repo` its new name")),
            Some(403 | 404 | 410) => TrackerFault::Misconfigured(format!(
                "{error}; check that {repo} exists and that the credentials may read its issues"
            )),
            _ => error.into(),
        }
    }

    fn change(&mut self, method: Method, path: &[&str], body: Value) -> Result<(), ApiError> {
        self.api.write::<IgnoredAny>(method, path, &body).map(drop)
    }
}

impl TrackerClient for Issues {
    fn list(&mut self, states: &[String], labels: &[String]) -> Result<Vec<Ticket>, TrackerFault> {
        // The loader has refused the flow's own, but not those of a manifest or a command line.
        if let Some(label) = labels.iter().find(|label| is_among(label, &self.states)) {
            let why = format!("the required label `{label}` is a state, which a move would remove; require another");
            return Err(TrackerFault::Misconfigured(why));
        }
        let native = if states.iter().any(|state| self.closes(state)) { "all" } else { OPEN };
        // A comma would split a name in two.
        let labels = labels.iter().map(|it| it.trim()).filter(|it| !it.contains(',')).collect::<Vec<_>>().join(",");
        let mut query = vec![("state", native), ("sort", "created"), ("direction", "asc")];
        query.extend((!labels.is_empty()).then_some(("labels", labels.as_str())));
        let mut issues = self.api.list::<Issue>(&["issues"], &query).map_err(|error| self.about_repo(error))?;
        issues.retain(|issue| issue.pull_request.is_none() && is_among(&self.state_of(issue), states));
        Ok(without_repeats(issues.into_iter().map(|issue| self.ticket(issue)).collect::<Result<_, _>>()?))
    }

    fn get(&mut self, id: &str) -> Result<Option<Ticket>, TrackerFault> {
        let Some(issue) = self.issue(id)? else { return Ok(None) };
        let is_blocked = issue.issue_dependencies_summary.is_some_and(|it| it.total_blocked_by > 0);
        let has_parent = issue.parent_issue_url.is_some();
        let mut ticket = self.ticket(issue)?;
        if is_blocked {
            ticket.blocked_by = self.relatives(&["issues", id, "dependencies", "blocked_by"])?;
        }
        if ticket.subtask_progress.total > 0 {
            ticket.subtasks = self.relatives(&["issues", id, "sub_issues"])?;
        }
        if has_parent {
            ticket.parent = match self.api.get(&["issues", id, "parent"], &[]) {
                // It may be in a repository that we cannot read.
                Err(error) if matches!(error.status(), Some(403 | 404 | 410)) => None,
                parent => Some(self.relative(&parent?)),
            };
        }
        Ok(Some(ticket))
    }

    fn comments(&mut self, id: &str) -> Result<Vec<TicketComment>, TrackerFault> {
        let all = self.api.list::<Comment>(&["issues", id, "comments"], &[])?;
        let read = |Comment { user, body }| {
            let text = comment_text(&body.unwrap_or_default());
            Ok(TicketComment { text, author_names: self.names_of(user.as_slice())? })
        };
        all.into_iter().map(read).collect()
    }

    fn comment(&mut self, id: &str, text: &str, marker: &str) -> Result<(), TrackerFault> {
        Ok(self.api.comment(id, text, marker).map(drop)?)
    }

    fn has_comment(&mut self, id: &str, marker: &str) -> Result<bool, TrackerFault> {
        Ok(self.api.find_comment(id, marker)?.is_some())
    }

    /// In an order that shows a poll either the old state or the new one. Other labels are never written, so one that a
    /// person adds meanwhile stays.
    fn transition(&mut self, id: &str, state: &str) -> Result<(), TrackerFault> {
        let issue = self.issue(id)?.ok_or_else(|| TrackerFault::Refused(format!("issue {id} is gone")))?;
        let labels = issue.labels.iter().map(|label| label.name.as_str());
        let (wanted, others): (Vec<_>, Vec<_>) = labels.partition(|label| fold(label) == fold(state));
        if wanted.is_empty() && !is_native(state) {
            self.change(Method::POST, &["issues", id, "labels"], json!({"labels": [state.trim()]}))?;
        }
        if self.closes(state) && issue.state != CLOSED {
            self.change(Method::PATCH, &["issues", id], json!({"state": CLOSED}))?;
        }
        let stale: Vec<_> = others.into_iter().filter(|label| is_among(label, &self.states)).collect();
        for label in stale {
            match self.change(Method::DELETE, &["issues", id, "labels", label], Value::Null) {
                Err(error) if error.status() == Some(404) => {}
                other => other?,
            }
        }
        if !self.closes(state) && issue.state != OPEN {
            self.change(Method::PATCH, &["issues", id], json!({"state": OPEN}))?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_priority_is_read_from_the_usual_labels_alone() {
        let ranked = ["p0", "p1", "priority:2", "priority/p3", "priority: low"].map(priority);
        assert_eq!(ranked, [1, 1, 2, 3, 4].map(Some));
        assert_eq!(["p", "python", "p2p", "priority", "p2024"].map(priority), [None; 5]);
    }
}
