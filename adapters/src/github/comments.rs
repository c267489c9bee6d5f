//! Comments on an issue or a pull request, each with a hidden marker by which it can be found again.

use conduit_flow::fold;
use reqwest::Method;
use serde::de::IgnoredAny;
use serde_json::{Value, json};

use super::GitHub;
use crate::api::ApiError;
use crate::markdown;
use crate::trackers::fingerprint;

const COMMENT_CHARS_MAX: usize = 65_536;
const STAMP_OPENING: &str = "<!-- conduit:";

fn stamp(marker: &str) -> String {
    format!("{STAMP_OPENING}{} -->", fingerprint(marker))
}

/// What a comment says, without what was added to post it.
pub(crate) fn comment_text(body: &str) -> String {
    markdown::plain(body.rsplit_once(STAMP_OPENING).map_or(body, |(text, _)| text.trim_end()))
}

fn body(text: &str, marker: &str) -> Value {
    let render = |text: &str| format!("{}\n\n{}", markdown::literal(text), stamp(marker));
    json!({"body": markdown::fitted(text, COMMENT_CHARS_MAX, render)})
}

impl GitHub {
    /// Returns its id.
    pub fn comment(&mut self, issue: &str, text: &str, marker: &str) -> Result<String, ApiError> {
        let made: Value = self.write(Method::POST, &["issues", issue, "comments"], &body(text, marker))?;
        Ok(made["id"].to_string())
    }

    pub fn edit_comment(&mut self, id: &str, text: &str, marker: &str) -> Result<(), ApiError> {
        self.write(Method::PATCH, &["issues", "comments", id], &body(text, marker)).map(|IgnoredAny| ())
    }

    /// Anybody can copy a marker, so only our own comments count.
    pub fn find_comment(&mut self, issue: &str, marker: &str) -> Result<Option<String>, ApiError> {
        let (stamp, all) = (stamp(marker), self.list::<Value>(&["issues", issue, "comments"], &[])?);
        for found in all.iter().filter(|it| it["body"].as_str().is_some_and(|body| body.trim_end().ends_with(&stamp))) {
            if found["user"]["login"].as_str().map(fold) == Some(fold(self.login()?)) {
                return Ok(Some(found["id"].to_string()));
            }
        }
        Ok(None)
    }
}
