//! The `forge` block.

use serde_json::Value;

use super::shapes::{choice, list, object, text};

pub fn forge() -> Value {
    object([
        ("kind", choice(crate::load::forge::KINDS), "The service"),
        ("repo", list(text()), "`owner/name`, or those that an event may name; `*` stands for any text"),
        ("token", text(), "The variable that holds a token; `$GITHUB_TOKEN` by default"),
        ("app_id", text(), "The id or client id of a GitHub App, to be used instead of a token"),
        ("private_key", text(), "The variable that holds the App's key, as `$NAME`"),
        ("api_url", text(), "For GitHub Enterprise"),
        ("git_url", text(), "What `owner/name.git` is appended to; by default found from `api_url`"),
        ("base", text(), "What work starts from and is merged into; by default the default branch"),
        ("protected_branches", list(text()), "Never pushed to, besides the base and the default branch"),
    ])
}
