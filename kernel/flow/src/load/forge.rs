//! The `forge` block of a flow or a manifest, and the options of the builtins that use it.

use std::time::Duration;

use super::builtin::{given_key, optional_key};
use super::ingress::non_empty;
use super::ingress::sources::api_url;
use super::ingress::tracker::{referenced_secret, withhold};
use super::worker::{self, Post};
use super::{Context, chat, texts};
use crate::builtin::Builtin;
use crate::cursor::{Cursor, Fields};
use crate::forge::*;
use crate::model::{Station, Track};
use crate::problem::Code;
use crate::state::StateKind;
use crate::template::Template;
use crate::work::{EnvValue, Work};

pub(crate) const KINDS: &[&str] = &["github"];
const KEYS: &[&str] =
    &["kind", "repo", "token", "app_id", "private_key", "api_url", "git_url", "base", "protected_branches"];
const TOKEN_VARIABLE: &str = "GITHUB_TOKEN";
const PROTECTED_DEFAULT: [&str; 7] = ["main", "master", "trunk", "develop", "production", "gh-pages", "release/*"];
const WAIT_DEFAULT: Duration = Duration::from_secs(3600);

pub(crate) fn settings(at: Cursor) -> Option<ForgeSettings> {
    let fields = at.fields(KEYS, &[])?;
    let kind = fields.require("kind").and_then(|at| at.choice(&Vec::from_iter(KINDS.iter().map(|it| (*it, *it)))));
    let url = |key| fields.get(key).and_then(api_url).map(str::to_owned);
    let (api_url, git_url) = (url("api_url"), url("git_url"));
    let secret = match ["app_id", "private_key"].iter().any(|key| fields.get(key).is_some()) {
        true => {
            fields.require("app_id").and(fields.require("private_key"))?;
            fields.one_of(&["token", "private_key"]).and_then(referenced_secret)
        }
        false => fields.get("token").map_or(Some(TOKEN_VARIABLE.to_owned()), referenced_secret),
    };
    let repo = |at: Cursor| match at.text()? {
        name if is_repo_name(&name.replace('*', "x")) => Some(name.to_owned()),
        _ => at.expected("`owner/name`", "write it like `acme/app`, or `acme/*` for all of an owner's"),
    };
    let base = |at: Cursor| match at.text()? {
        name if is_branch_name(name) => Some(name.to_owned()),
        _ => at.expected("the name of a branch", "write it like `main`"),
    };
    let protected = fields.get("protected_branches").map(|at| texts(at.items()));
    Some(ForgeSettings {
        repos: fields.require("repo").and_then(non_empty).into_iter().flatten().filter_map(repo).collect(),
        base: fields.get("base").and_then(base),
        protected_branches: protected.unwrap_or(PROTECTED_DEFAULT.map(String::from).into()),
        access: ForgeAccess {
            kind: kind?.to_owned(),
            api_url,
            git_url,
            app_id: fields.text("app_id"),
            secret: secret?,
        },
    })
}

/// The flow's own block takes the place of the manifest's.
pub(super) fn adopt(top: Fields, context: &mut Context) {
    match top.get("forge") {
        Some(at) if context.depth > 0 => {
            at.report(Code::InvalidSubflow, "a subflow cannot have `forge`", "move it to the calling flow");
        }
        Some(at) => (context.source.borrow_mut().forge, context.has_forge) = (settings(at), true),
        None => context.has_forge = context.source.borrow().forge.is_some(),
    }
}

pub(super) fn require(at: Cursor, context: &Context) {
    if !context.has_forge {
        at.report(Code::MissingKey, "this needs a forge", "add a `forge` block to the flow or to its manifest");
    }
}

/// What can be checked only once the stations are known. Returns whether one checks out.
pub(super) fn complete(top: Fields, defaults: Fields, stations: &[Station], context: &Context) -> bool {
    let Some(forge) = context.source.borrow().forge.clone() else { return false };
    let at = top.get("forge").or(top.get("stations")).unwrap_or(top.at);
    let (secret, checks_out) = (&forge.access.secret, stations.iter().any(|station| station.work.checks_out()));
    withhold(at, std::slice::from_ref(secret), stations);
    for station in stations {
        let holds_secret = |command: &crate::work::Command| {
            (checks_out || command.under_law) && command.env.values().any(|it| *it == EnvValue::From(secret.clone()))
        };
        if station.work.command().is_some_and(holds_secret) {
            let message = format!("`{}` passes {secret} on to code that is not the flow's", station.id);
            at.report(Code::ConflictingKeys, message, "remove it from that `env`, or use a token with fewer rights");
        }
        if station.work.uses_forge() && matches!(station.track, Track::Children | Track::Detour) {
            let message = format!("`{}` acts for the whole run, so a child cannot pass it", station.id);
            at.report(Code::InvalidFanOut, message, "move it before the fan-out or after the join");
        }
    }
    if let Some(at) = defaults.get("workspace").filter(|_| checks_out) {
        at.report(Code::ConflictingKeys, "`checkout` fills the workspace", "remove this key");
    }
    checks_out
}

/// Also checks that there is a forge.
fn result_key(fields: Fields, default: &str, post: &Post, context: &Context) -> Option<String> {
    require(fields.get("builtin")?, context);
    optional_key(fields, default, serde_json::json!({}), post, context)
}

fn template(fields: Fields, key: &str, post: &Post, context: &Context) -> Option<Template> {
    worker::template(fields.get(key)?, false, post.shown, context)
}

pub(super) fn checkout(fields: Fields, post: &Post, context: &Context) -> Option<Work> {
    let policies = [("ask", Forks::Ask), ("allow", Forks::Allow), ("never", Forks::Never)];
    let usual = if context.has_tracker { Forks::Never } else { Forks::Ask };
    let forks = fields.get("forks").and_then(|at| at.choice(&policies)).unwrap_or(usual);
    if let Some(at) = fields.get("approvers").filter(|_| forks != Forks::Ask) {
        at.report(Code::ConflictingKeys, "nobody is asked", "set `forks: ask`, or remove this key");
    }
    let (approvers, key) = (chat::people(fields, "approvers"), result_key(fields, "commit", post, context));
    Some(Work::Builtin(Builtin::Checkout(Checkout { forks, approvers, key })))
}

pub(super) fn handoff(fields: Fields, post: &Post, context: &Context) -> Option<Work> {
    Some(Work::Builtin(Builtin::PublishHandoff(Box::new(Handoff {
        title: template(fields, "title", post, context),
        body: template(fields, "body", post, context),
        labels: texts(fields.list("labels")),
        draft: fields.flag("draft"),
        allows_uncommitted: fields.flag("allow_uncommitted"),
        key: result_key(fields, "pr", post, context),
    }))))
}

pub(super) fn merge(fields: Fields, post: &Post, context: &Context) -> Option<Work> {
    let methods = [("merge", MergeMethod::Merge), ("squash", MergeMethod::Squash), ("rebase", MergeMethod::Rebase)];
    Some(Work::Builtin(Builtin::MergePr(Merge {
        method: fields.get("method").and_then(|at| at.choice(&methods)).unwrap_or(MergeMethod::Squash),
        deletes_branch: fields.flag("delete_branch"),
        required_checks: texts(fields.list("required_checks")),
        wait_max: fields.get("wait_minutes").and_then(|at| at.pause(Duration::from_secs(60))).unwrap_or(WAIT_DEFAULT),
        key: result_key(fields, "pr", post, context),
    })))
}

pub(super) fn status(fields: Fields, post: &Post, context: &Context) -> Option<Work> {
    use CommitState::*;
    require(fields.get("builtin")?, context);
    let description = template(fields, "description", post, context);
    let says = match fields.one_of(&["status", "passed_key"])? {
        at if at.name == "passed_key" => StatusSource::Key(given_key(at, Some(StateKind::Boolean), context)?),
        at => StatusSource::Fixed(at.choice(&[
            ("pending", Pending),
            ("success", Success),
            ("failure", Failure),
            ("error", Error),
        ])?),
    };
    Some(Work::Builtin(Builtin::CommitStatus(StatusRule { says, context: fields.text("context"), description })))
}
