//! The commit that one of GitHub's webhook payloads is about.

use conduit_store::Head;
use serde_json::Value;

/// What stands for a fork that has been deleted since.
const UNKNOWN_FORK: &str = "(deleted)";

fn text(value: &Value) -> Option<String> {
    value.as_str().map(str::to_owned)
}

pub fn head(payload: &Value) -> Option<Head> {
    let (repo, pull) = (text(&payload["repository"]["full_name"])?, &payload["pull_request"]);
    if pull.is_null() {
        // A push that deletes its branch names forty zeros.
        let sha = text(&payload["after"]).filter(|sha| sha.contains(|digit| digit != '0'))?;
        let branch = payload["ref"].as_str()?.strip_prefix("refs/heads/").map(str::to_owned);
        // For an annotated tag, `after` is the tag's own object.
        return Some(Head { repo, sha: text(&payload["head_commit"]["id"]).unwrap_or(sha), branch, ..Head::default() });
    }
    let source = text(&pull["head"]["repo"]["full_name"]).unwrap_or(UNKNOWN_FORK.to_owned());
    Some(Head {
        sha: text(&pull["head"]["sha"])?,
        branch: text(&pull["head"]["ref"]),
        number: Some(pull["number"].as_u64()?),
        base: text(&pull["base"]["ref"]),
        fork: Some(source).filter(|source| !source.eq_ignore_ascii_case(&repo)),
        repo,
    })
}
