//! GitHub's pull requests, checks and statuses.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use conduit_engine::Environment;
use conduit_engine::forge::{Check, Forge, ForgeFault, Merging, NewPull, Pull, Remote, Review};
use conduit_flow::{CommitState, ForgeAccess, MergeMethod};
use reqwest::Method;
use secrecy::ExposeSecret;
use serde::Deserialize;
use serde::de::{DeserializeOwned, IgnoredAny};
use serde_json::{Value, json};

use super::fault;
use crate::api::{ApiError, PAGES_MAX};
use crate::github::{API_URL_DEFAULT, Credentials, GitHub};

const DESCRIPTION_CHARS_MAX: usize = 140;
const REVIEW_QUERY: &str = "query($owner: String!, $name: String!, $number: Int!) {
    repository(owner: $owner, name: $name) { pullRequest(number: $number) { reviewDecision } } }";

#[derive(Deserialize)]
struct PullRow {
    number: u64,
    html_url: String,
    state: String,
    head: Side,
    base: Side,
    #[serde(default)]
    draft: bool,
    /// This and `mergeable` are not in a list.
    #[serde(default)]
    merged: bool,
    mergeable: Option<bool>,
    merge_commit_sha: Option<String>,
}

#[derive(Deserialize)]
struct Side {
    r#ref: String,
    sha: String,
    repo: Option<Repository>,
}

#[derive(Deserialize)]
struct Repository {
    full_name: String,
    default_branch: Option<String>,
}

impl From<PullRow> for Pull {
    fn from(row: PullRow) -> Self {
        Pull {
            number: row.number,
            url: row.html_url,
            head_sha: row.head.sha,
            base: row.base.r#ref,
            is_open: row.state == "open",
            is_draft: row.draft,
            is_merged: row.merged,
            // Until then it is only a trial.
            merge_sha: row.merge_commit_sha.filter(|_| row.merged),
            is_mergeable: row.mergeable,
            default_branch: row.base.repo.and_then(|repo| repo.default_branch),
        }
    }
}

struct Pulls {
    api: GitHub,
    git_url: String,
}

pub fn open(access: &ForgeAccess, repo: &str, environment: &Environment) -> Result<Box<dyn Forge>, ForgeFault> {
    let unset = || ForgeFault::Misconfigured(format!("{} is not set, and `forge` needs it", access.secret));
    let secret = environment.secret(&access.secret).ok_or_else(unset)?;
    let credentials = match &access.app_id {
        Some(id) => Credentials::app(id, &secret).map_err(fault)?,
        None => Credentials::Token(secret.into()),
    };
    let api_url = access.api_url.as_deref().unwrap_or(API_URL_DEFAULT);
    let git_url = format!("{}/{repo}.git", access.git_url.clone().unwrap_or_else(|| web_url(api_url)));
    let api = GitHub::new(api_url, repo.parse().map_err(ForgeFault::Misconfigured)?, credentials).map_err(fault)?;
    Ok(Box::new(Pulls { api, git_url }))
}

/// Enterprise Server has its API under a path, and the cloud on a host of its own.
fn web_url(api_url: &str) -> String {
    api_url.strip_suffix("/api/v3").map_or_else(|| api_url.replacen("://api.", "://", 1), str::to_owned)
}

impl Pulls {
    fn write<T: DeserializeOwned>(&mut self, method: Method, path: &[&str], body: Value) -> Result<T, ForgeFault> {
        self.api.write(method, path, &body).map_err(fault)
    }

    /// Of a listing that wraps each page in an object.
    fn rows(&mut self, path: &[&str], field: &str) -> Result<Vec<Value>, ForgeFault> {
        let mut rows = Vec::new();
        for page in 1..=PAGES_MAX {
            let found: Value =
                self.api.get(path, &[("per_page", "100"), ("page", &page.to_string())]).map_err(fault)?;
            let unreadable = || ForgeFault::Unavailable(format!("GitHub's answer lacks `{field}`"));
            let (more, total) = found[field].as_array().zip(found["total_count"].as_u64()).ok_or_else(unreadable)?;
            rows.extend(more.iter().cloned());
            if more.is_empty() || rows.len() as u64 >= total {
                return Ok(rows);
            }
        }
        Err(fault(ApiError::endless("GitHub")))
    }
}

impl Forge for Pulls {
    fn remote(&mut self) -> Result<Remote, ForgeFault> {
        let login = format!("x-access-token:{}", self.api.fresh_token().map_err(fault)?.expose_secret());
        Ok(Remote { url: self.git_url.clone(), authorization: format!("Basic {}", BASE64_STANDARD.encode(login)) })
    }

    /// A filter that GitHub does not understand is dropped without a word, so what comes back is checked.
    fn find_pull(&mut self, branch: &str, base: &str) -> Result<Option<Pull>, ForgeFault> {
        let repo = self.api.repo().clone();
        let query = [("head", &*format!("{}:{branch}", repo.owner)), ("state", "open")];
        let is_ours = |Side { r#ref, repo: source, .. }: &Side| {
            r#ref == branch && source.as_ref().is_some_and(|it| it.full_name.eq_ignore_ascii_case(&repo.to_string()))
        };
        let rows: Vec<PullRow> = self.api.list(&["pulls"], &query).map_err(fault)?;
        let ours = rows.into_iter().filter(|row| is_ours(&row.head));
        Ok(ours.min_by_key(|row| (row.base.r#ref != base, row.number)).map(Pull::from))
    }

    fn open_pull(&mut self, NewPull { branch, base, title, body, is_draft }: &NewPull) -> Result<Pull, ForgeFault> {
        let new = json!({"title": title, "head": branch, "base": base, "body": body, "draft": is_draft});
        self.write::<PullRow>(Method::POST, &["pulls"], new).map(Pull::from)
    }

    fn label(&mut self, number: u64, labels: &[String]) -> Result<(), ForgeFault> {
        self.write(Method::POST, &["issues", &number.to_string(), "labels"], json!({"labels": labels}))
            .map(|IgnoredAny| ())
    }

    fn pull(&mut self, number: u64) -> Result<Pull, ForgeFault> {
        self.api.get::<PullRow>(&["pulls", &number.to_string()], &[]).map(Pull::from).map_err(fault)
    }

    fn review(&mut self, number: u64) -> Result<Option<Review>, ForgeFault> {
        let variables = json!({"owner": self.api.repo().owner, "name": self.api.repo().name, "number": number});
        let data = self.api.query(REVIEW_QUERY, variables).map_err(fault)?;
        Ok(data["repository"]["pullRequest"]["reviewDecision"].as_str().map(|decision| match decision {
            "APPROVED" => Review::Approved,
            "CHANGES_REQUESTED" => Review::ChangesRequested,
            _ => Review::Required,
        }))
    }

    /// The combined `state` is not read, since it is `pending` where there is no status at all.
    fn checks(&mut self, sha: &str) -> Result<Vec<Check>, ForgeFault> {
        let name = |value: &Value| value.as_str().unwrap_or_default().to_owned();
        let run = |row: Value| {
            let state = match row["conclusion"].as_str() {
                _ if row["status"] != "completed" => CommitState::Pending,
                Some("success" | "neutral" | "skipped") => CommitState::Success,
                _ => CommitState::Failure,
            };
            Check { name: name(&row["name"]), state, is_status: false }
        };
        let status = |row: Value| {
            let state = CommitState::deserialize(&row["state"]).unwrap_or(CommitState::Error);
            Check { name: name(&row["context"]), state, is_status: true }
        };
        // A workflow that could not start has no check run. `queued` says nothing: an app that never runs stays so.
        let unstarted = |row: Value| {
            let why = row["conclusion"].as_str().filter(|it| ["action_required", "startup_failure"].contains(it))?;
            let name = format!("{} ({why})", name(&row["app"]["name"]));
            Some(Check { name, state: CommitState::Failure, is_status: false })
        };
        let suites = self.rows(&["commits", sha, "check-suites"], "check_suites")?.into_iter().filter_map(unstarted);
        let runs = self.rows(&["commits", sha, "check-runs"], "check_runs")?.into_iter().map(run);
        Ok(runs
            .chain(suites)
            .chain(self.rows(&["commits", sha, "status"], "statuses")?.into_iter().map(status))
            .collect())
    }

    fn merge(&mut self, number: u64, sha: &str, method: MergeMethod) -> Result<Merging, ForgeFault> {
        let body = json!({"sha": sha, "merge_method": method});
        match self.api.write::<Value>(Method::PUT, &["pulls", &number.to_string(), "merge"], &body) {
            Ok(done) if done["merged"] == true => Ok(Merging::Merged(done["sha"].as_str().unwrap_or_default().into())),
            Ok(other) => Ok(Merging::Refused(other["message"].to_string())),
            Err(ApiError::Refused { status: 409, .. }) => Ok(Merging::HeadMoved),
            Err(ApiError::Refused { status: 405, message, .. }) if message.contains("Base branch was modified") => {
                Ok(Merging::BaseMoved)
            }
            Err(error @ ApiError::Refused { status: 403..=405 | 422, .. }) => Ok(Merging::Refused(error.to_string())),
            Err(error) => Err(fault(error)),
        }
    }

    fn delete_branch(&mut self, branch: &str, sha: &str) -> Result<(), ForgeFault> {
        let path = |kind| ["git", kind, "heads"].into_iter().chain(branch.split('/')).collect::<Vec<_>>();
        match self.api.get::<Value>(&path("ref"), &[]) {
            Err(error) if error.status() == Some(404) => Ok(()),
            Err(error) => Err(fault(error)),
            Ok(found) if found["object"]["sha"] != sha => Err(ForgeFault::Refused(format!("{branch} has new commits"))),
            Ok(_) => self.write(Method::DELETE, &path("refs"), Value::Null).map(|IgnoredAny| ()),
        }
    }

    fn set_status(&mut self, sha: &str, context: &str, state: CommitState, text: &str) -> Result<(), ForgeFault> {
        // GitHub refuses a character of four bytes here.
        let line = text.split_whitespace().collect::<Vec<_>>().join(" ");
        let description: String = line.chars().filter(|c| c.len_utf8() < 4).take(DESCRIPTION_CHARS_MAX).collect();
        let body = json!({"state": state, "context": context, "description": description});
        self.write(Method::POST, &["statuses", sha], body).map(|IgnoredAny| ())
    }

    fn comment(&mut self, number: u64, text: &str, marker: &str) -> Result<String, ForgeFault> {
        self.api.comment(&number.to_string(), text, marker).map_err(fault)
    }

    fn find_comment(&mut self, number: u64, marker: &str) -> Result<Option<String>, ForgeFault> {
        self.api.find_comment(&number.to_string(), marker).map_err(fault)
    }

    fn edit_comment(&mut self, id: &str, text: &str, marker: &str) -> Result<bool, ForgeFault> {
        match self.api.edit_comment(id, text, marker) {
            Err(error) if error.status() == Some(404) => Ok(false),
            edited => edited.map(|()| true).map_err(fault),
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn git_is_found_beside_the_api() {
        assert_eq!(super::web_url("https://api.github.com"), "https://github.com");
        assert_eq!(super::web_url("https://api.acme.ghe.com"), "https://acme.ghe.com");
        assert_eq!(super::web_url("https://api.example.com/api/v3"), "https://api.example.com");
    }
}
