//! `workspace` and `hooks`.

use std::time::Duration;

use super::{Context, worker};
use crate::EnvValue;
use crate::cursor::{Cursor, Fields};
use crate::model::{Flow, HostPath};
use crate::problem::Code;
use crate::provision::{Hook, Provision, Root};

const TIMEOUT_DEFAULT: Duration = Duration::from_secs(60);

/// `None` if the flow has neither key.
pub(super) fn read(top: Fields, defaults: Fields, context: &Context) -> Option<Provision> {
    let at = top.get("workspace").or(top.get("hooks"))?;
    if context.depth > 0 {
        at.report(Code::InvalidSubflow, format!("a subflow cannot have `{}`", at.name), "move it to the calling flow");
    }
    if let Some(mode) = defaults.get("workspace") {
        let message = format!("with `{}` at the top, a workspace starts empty and hooks fill it", at.name);
        mode.report(Code::ConflictingKeys, message, "remove one of the two");
    }
    let hooks = top.section("hooks", &[&Hook::ALL.map(<&str>::from)[..], &["timeout_ms", "env"]].concat(), &[]);
    let script = |hook: Hook| {
        let at = hooks.get(hook.into())?;
        let text = at.text()?;
        worker::check_is_no_template(at);
        worker::allowed(at, "bash", context).map(|_| (hook, text.to_owned()))
    };
    let timeout = hooks.get("timeout_ms").and_then(|at| at.duration(Duration::from_millis(1)));
    Some(Provision {
        root: top.section("workspace", &["root"], &[]).get("root").and_then(root),
        scripts: Hook::ALL.into_iter().filter_map(script).collect(),
        env: hooks.get("env").map(worker::env).unwrap_or_default(),
        timeout: timeout.unwrap_or(TIMEOUT_DEFAULT),
        network: context.network != Some(false),
    })
}

/// Only the whole flow knows which secrets are Conduit's own.
pub(super) fn check_env(root: Cursor, flow: &Flow) {
    for value in flow.provision.env.values() {
        if let EnvValue::From(name) = value
            && flow.own_secrets().any(|own| own == name)
            && let Some(at) = root.mapping().and_then(|top| top.get("hooks")?.mapping()?.get("env"))
        {
            let message = format!("`hooks.env` names {name}, which a hook could leave where agents read");
            at.report(Code::InvalidValue, message, "give hooks a credential of their own");
        }
    }
}

fn root(at: Cursor) -> Option<Root> {
    let text = at.text()?.trim();
    let Some(named) = text.strip_prefix('$') else { return Some(Root::Path(HostPath(text.into()))) };
    let (name, rest) = named.split_at(named.find('/').unwrap_or(named.len()));
    let name = name.strip_prefix('{').and_then(|name| name.strip_suffix('}')).unwrap_or(name);
    Some(Root::Variable(worker::variable_name(at, name)?, rest.to_owned()))
}
