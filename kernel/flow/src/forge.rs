//! The forge that a flow's code lives on, and the builtins that deal with it.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::template::Template;

/// The `type` of the egress entry that is a comment on the pull request.
pub const COMMENT_KIND: &str = "pull_request";

/// All that an adapter needs to reach it. It names its secret and holds none, so it can be stored.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ForgeAccess {
    pub kind: String,
    pub api_url: Option<String>,
    /// What a repository's name is appended to.
    pub git_url: Option<String>,
    /// With this, the secret is an app's private key, and otherwise a token.
    pub app_id: Option<String>,
    /// The variable that holds it.
    pub secret: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ForgeSettings {
    pub access: ForgeAccess,
    /// Patterns of `owner/name`.
    pub repos: Vec<String>,
    /// `None` for each repository's default branch.
    pub base: Option<String>,
    /// Patterns.
    pub protected_branches: Vec<String>,
}

impl ForgeSettings {
    pub fn allows(&self, repo: &str) -> bool {
        is_repo_name(repo) && self.repos.iter().any(|pattern| matches(pattern, repo))
    }

    /// The one to work on when no event names any.
    pub fn only_repo(&self) -> Option<&str> {
        if let [repo] = &self.repos[..] { Some(repo.as_str()).filter(|it| is_repo_name(it)) } else { None }
    }

    pub fn protects(&self, branch: &str) -> bool {
        self.base.iter().chain(&self.protected_branches).any(|pattern| matches(pattern, branch))
    }
}

/// `*` stands for any text, and case does not count.
fn matches(pattern: &str, name: &str) -> bool {
    let (pattern, name) = (pattern.to_lowercase(), name.to_lowercase());
    let Some((start, others)) = pattern.split_once('*') else { return pattern == name };
    let (middle, end) = others.rsplit_once('*').unwrap_or(("", others));
    let between = name.strip_prefix(start).and_then(|rest| rest.strip_suffix(end));
    between.and_then(|text| middle.split('*').try_fold(text, |rest, part| Some(rest.split_once(part)?.1))).is_some()
}

pub(crate) fn is_repo_name(name: &str) -> bool {
    let is_part = |part: &str| {
        !matches!(part, "" | "." | "..") && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    name.split_once('/').is_some_and(|(owner, name)| is_part(owner) && is_part(name))
}

/// By git's rules, less the names that a command could take for an option, a commit or another kind of ref.
pub fn is_branch_name(name: &str) -> bool {
    let is_part = |part: &str| !part.is_empty() && !part.starts_with('.') && !part.ends_with(".lock");
    let is_ambiguous = ["HEAD", "@"].contains(&name) || ["-", "refs/", "heads/"].iter().any(|it| name.starts_with(it));
    name.len() <= 200
        && name.split('/').all(is_part)
        && !name.contains(|c: char| c.is_control() || c.is_whitespace() || "~^:?*[\\".contains(c))
        && !(is_ambiguous || name.contains("..") || name.contains("@{") || name.ends_with('.'))
}

#[derive(Clone, Debug, Serialize)]
pub struct Checkout {
    pub forks: Forks,
    #[serde(skip)]
    pub approvers: Vec<String>,
    pub key: Option<String>,
}

/// Whether a fork's code is checked out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub enum Forks {
    Ask,
    Allow,
    Never,
}

#[derive(Clone, Debug, Serialize)]
pub struct Handoff {
    pub title: Option<Template>,
    pub body: Option<Template>,
    pub labels: Vec<String>,
    pub draft: bool,
    pub allows_uncommitted: bool,
    pub key: Option<String>,
}

#[derive(Clone, Debug, Serialize)]
pub struct Merge {
    pub method: MergeMethod,
    pub deletes_branch: bool,
    /// Waited for even before they have been reported.
    pub required_checks: Vec<String>,
    #[serde(skip)]
    pub wait_max: Duration,
    pub key: Option<String>,
}

#[derive(Clone, Copy, Debug, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum MergeMethod {
    Merge,
    Squash,
    Rebase,
}

#[derive(Clone, Debug, Serialize)]
pub struct StatusRule {
    pub says: StatusSource,
    /// `None` names it after the flow.
    pub context: Option<String>,
    pub description: Option<Template>,
}

#[derive(Clone, Debug, Serialize)]
pub enum StatusSource {
    Fixed(CommitState),
    /// Success or failure, by this boolean of the state.
    Key(String),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum CommitState {
    Pending,
    Success,
    Failure,
    Error,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_star_stands_for_any_text() {
        for (pattern, name) in
            [("main", "Main"), ("release/*", "release/1/2"), ("*-stable", "7-stable"), ("a*b*c", "abc")]
        {
            assert!(matches(pattern, name), "{pattern} {name}");
        }
        for (pattern, name) in [("main", "main2"), ("acme/*", "acme2/x"), ("ab*ba", "aba"), ("a*b*c", "ac")] {
            assert!(!matches(pattern, name), "{pattern} {name}");
        }
    }

    #[test]
    fn a_branch_cannot_be_named_like_something_else() {
        assert!(["fix/a-1", "名前", "a#1"].into_iter().all(is_branch_name));
        let bad = ["", "-f", "HEAD", "refs/heads/main", "heads/main", "a:main", "a..b", "a b", "a/", "a/.b", "a.lock"];
        assert!(!bad.into_iter().any(is_branch_name));
    }
}
