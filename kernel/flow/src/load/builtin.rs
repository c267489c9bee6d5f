//! A worker that is one of the kernel's own.

use serde_json::Value;

use super::worker::{self, Post};
use super::{Context, forge, state, texts};
use crate::builtin::{Builtin, Validation};
use crate::cursor::{Cursor, Fields};
use crate::problem::Code;
use crate::state::StateKind;
use crate::work::Work;

type Read = fn(Fields, &Post, &Context) -> Option<Work>;

/// Each with its options.
const BUILTINS: &[(&str, (&[&str], Read))] = &[
    ("template", (&["template", "template_file"], template)),
    ("noop", (&[], |_, _, _| Some(Work::Nothing))),
    ("comment", (&["template", "template_file", "text_key"], comment)),
    ("has_plan", (&["marker", "authors", "writes_key", "text_key"], has_plan)),
    ("record_validation", (&["validation_type", "passed_key", "summary_key", "command", "writes_key"], validation)),
    ("checkout", (&["forks", "approvers", "writes_key"], forge::checkout)),
    ("publish_handoff", (&["title", "body", "labels", "draft", "allow_uncommitted", "writes_key"], forge::handoff)),
    ("merge_pr", (&["method", "delete_branch", "required_checks", "wait_minutes", "writes_key"], forge::merge)),
    ("commit_status", (&["status", "passed_key", "context", "description"], forge::status)),
];

pub(crate) fn names() -> Vec<&'static str> {
    BUILTINS.iter().map(|(name, _)| *name).collect()
}

pub(super) fn read(fields: Fields, post: &Post, context: &Context) -> Option<Work> {
    let (options, read) = fields.require("builtin")?.choice(BUILTINS)?;
    fields.check_keys(&[&["kind", "role", "builtin"], options].concat(), &[]);
    read(fields, post, context)
}

fn template(fields: Fields, post: &Post, context: &Context) -> Option<Work> {
    let at = fields.one_of(&["template", "template_file"])?;
    worker::template(at, at.name == "template_file", post.shown, context).map(Work::Template)
}

fn needs_tracker(fields: Fields, context: &Context) {
    if let Some(at) = fields.get("builtin").filter(|_| !context.has_tracker) {
        at.report(Code::MissingKey, "this needs a ticket", "add an ingress of `type: tracker`");
    }
}

/// The key that its answer goes to, which holds such a value as `sample`.
fn key(fields: Fields, default: &str, sample: Value, post: &Post, context: &Context) -> Option<String> {
    let named = fields.get("writes_key");
    state::target_key(
        named.unwrap_or(fields.at),
        named.map_or(Some(default), Cursor::text)?,
        sample,
        post.station,
        context,
    )
}

/// For a builtin that is of use without it.
pub(super) fn optional_key(
    fields: Fields,
    default: &str,
    sample: Value,
    post: &Post,
    context: &Context,
) -> Option<String> {
    fields
        .get("writes_key")
        .or(post.station.list("writes").pop())
        .and_then(|_| key(fields, default, sample, post, context))
}

/// A key that it reads.
pub(super) fn given_key(at: Cursor, kind: Option<StateKind>, context: &Context) -> Option<String> {
    let name = at.text()?;
    let is_fit = context.state.0.get(name).is_some_and(|key| kind.as_ref().is_none_or(|kind| key.kind == *kind));
    is_fit.then(|| name.to_owned()).or_else(|| {
        let kind = kind.map(|kind| format!("{kind} ")).unwrap_or_default();
        at.fail(Code::InvalidState, format!("`state` has no {kind}key `{name}`"), "correct the name, or declare it")
    })
}

fn comment(fields: Fields, post: &Post, context: &Context) -> Option<Work> {
    needs_tracker(fields, context);
    let template = match fields.one_of(&["template", "template_file", "text_key"])? {
        at if at.name == "text_key" => {
            worker::parse_template(at, &format!("{{{{ state[\"{}\"] }}}}", given_key(at, None, context)?), &[])
        }
        at => worker::template(at, at.name == "template_file", post.shown, context),
    };
    Some(Work::Builtin(Builtin::Comment(template?)))
}

fn has_plan(fields: Fields, post: &Post, context: &Context) -> Option<Work> {
    needs_tracker(fields, context);
    let key = key(fields, "has_plan", true.into(), post, context);
    let text_key =
        fields.get("text_key").and_then(|at| state::target_key(at, at.text()?, "".into(), post.station, context));
    let authors = texts(fields.list("authors"));
    let marker = fields.require("marker")?.text()?.trim().to_owned();
    Some(Work::Builtin(Builtin::HasPlan { marker, authors, key: key?, text_key }))
}

fn validation(fields: Fields, post: &Post, context: &Context) -> Option<Work> {
    needs_tracker(fields, context);
    Some(Work::Builtin(Builtin::RecordValidation(Validation {
        name: fields.text("validation_type").unwrap_or("checks".to_owned()),
        command: fields.text("command"),
        key: optional_key(fields, "validation_recorded", true.into(), post, context),
        summary_key: fields.get("summary_key").and_then(|at| given_key(at, None, context)),
        passed_key: given_key(fields.require("passed_key")?, Some(StateKind::Boolean), context)?,
    })))
}
