//! Workspaces that belong to a ticket: where they are, and when they go. The run's kernel does the removing, since a
//! hook comes first.

mod hooks;
mod plot;

use std::fs;
use std::path::{Path, PathBuf};

use conduit_flow::{Flow, FlowName, HostPath, Root, Ticket};
use conduit_store::{Home, Millis, Run, Store, Tx, now};

use crate::environment::Environment;
use crate::error::{EngineError, Result, failed_to};
use crate::reach::Reach;
pub(crate) use plot::Plot;

/// Those of a tracker's settings that say whose tickets it lists.
const SCOPE_KEYS: [&str; 7] = ["api_url", "endpoint", "base_url", "repo", "project_slug", "project_key", "team"];

/// Tells the flow's tickets from others that have the same ids. It holds no secret.
fn scope(flow: &Flow, environment: &Environment) -> Option<String> {
    let access = &flow.tracker()?.access;
    let setting = |key: &str| match access.variable(key) {
        Some(name) => environment.get(name),
        None => access.provider.get(key).map(conduit_flow::as_text),
    };
    let settings = SCOPE_KEYS.into_iter().filter_map(setting).map(|it| it.trim().trim_end_matches('/').to_lowercase());
    Some(Vec::from_iter([access.kind.clone()].into_iter().chain(settings)).join(" "))
}

/// With the links followed in as much of it as exists.
fn real(path: &Path) -> PathBuf {
    let resolve = |part: &Path| Some(part.canonicalize().ok()?.join(path.strip_prefix(part).ok()?));
    path.ancestors().find_map(resolve).unwrap_or(path.to_owned()).components().collect()
}

pub(crate) fn root(flow: &Flow, environment: &Environment) -> Result<Option<PathBuf>> {
    let written = match &flow.provision.root {
        None => return Ok(None),
        Some(Root::Path(path)) => path.clone(),
        Some(Root::Variable(name, rest)) => match environment.get(name).filter(|value| !value.trim().is_empty()) {
            Some(value) => HostPath((value + rest).into()),
            None => return Err(EngineError::BadWorkspaceRoot(format!("${name}"), "it is not set".to_owned())),
        },
    };
    let user_home = environment.get("HOME").map(PathBuf::from).or_else(std::env::home_dir);
    Ok(Some(real(&written.resolve(flow.dir(), user_home.as_deref()))))
}

/// Refuses a root in which one ticket could harm another, or something else.
pub(crate) fn check(flow: &Flow, home: &Path, reach: &Reach, environment: &Environment) -> Result<()> {
    let Some(root) = root(flow, environment)? else { return Ok(()) };
    let overlaps = |other: &PathBuf| other.starts_with(&root) || root.starts_with(other);
    let problem = if overlaps(&real(home)) {
        format!("it overlaps Conduit's home {}", home.display())
    } else if flow.dir().starts_with(&root) {
        "the flow itself is in there".to_owned()
    } else if let Some(granted) = reach.all.iter().map(|path| real(&reach.resolve(path))).find(overlaps) {
        format!("every ticket's commands may write {}", granted.display())
    } else {
        return Ok(());
    };
    Err(EngineError::BadWorkspaceRoot(root.display().to_string(), problem))
}

/// A run stays in the directory that it has, whatever has become of the root or of the ticket's identifier.
pub(crate) fn choose(
    home: &Home,
    run: &Run,
    flow: &Flow,
    ticket: Option<&Ticket>,
    environment: &Environment,
) -> Result<Plot> {
    if let Some(plot) = owned(run, flow, environment) {
        return Ok(plot);
    }
    let Some(root) = root(flow, environment)? else { return Ok(Plot(home.run(&run.id).workspace())) };
    fs::create_dir_all(&root).map_err(failed_to("create", &root))?;
    let identifier = ticket.map(|ticket| ticket.identifier.as_str()).filter(|it| !it.is_empty());
    Ok(Plot(real(&root).join(plot::name_for(identifier.unwrap_or(run.id.as_str())))))
}

/// The directory that the run last worked in, if that is still there and still marked as the run's.
pub(crate) fn recorded(run: &Run) -> Option<Plot> {
    let plot = Plot::around(run.workspace.as_ref().filter(|_| run.in_place_root.is_none())?)?;
    plot.owner().is_some_and(|owner| owner.flow == run.flow && owner.run == run.id).then_some(plot)
}

/// That directory, if the run may also work in it or remove it: a run of another home can have the same id.
fn owned(run: &Run, flow: &Flow, environment: &Environment) -> Option<Plot> {
    recorded(run).filter(|plot| plot.owner().is_some_and(|owner| owner.scope == scope(flow, environment)))
}

/// Has the workspace of a listener's run removed, once its pass has ended. Returns whether it has one. The caller saves
/// the run.
pub fn release(run: &mut Run, now: Millis) -> bool {
    run.vacates = run.managed && recorded(run).is_some();
    if run.vacates && !run.pass_open {
        run.mark_due(now);
    }
    run.vacates
}

/// Releases the workspaces that the flow owns and whose tickets, given by id, `is_over`.
pub fn sweep(
    store: &mut Store,
    name: &FlowName,
    flow: &Flow,
    environment: &Environment,
    mut is_over: impl FnMut(&str) -> bool,
) -> Result<()> {
    let in_root = root(flow, environment)?.into_iter().flat_map(fs::read_dir).flatten().flatten();
    let mut dirs: Vec<PathBuf> = in_root.map(|entry| entry.path()).collect();
    dirs.extend(store.read(|tx| tx.workspaces_of(name))?.iter().filter_map(|it| Some(Plot::around(it)?.0)));
    dirs.sort();
    dirs.dedup();
    let scope = scope(flow, environment);
    for plot in dirs.into_iter().map(Plot) {
        let Some(owner) = plot.owner().filter(|owner| owner.flow == *name && owner.scope == scope) else { continue };
        if !owner.ticket.as_deref().is_some_and(&mut is_over) {
            continue;
        }
        let is_left_to_run = |tx: &Tx| -> Result<bool> {
            let run = tx.run_find(&owner.run)?.filter(|run| run.workspace == Some(plot.workspace()));
            let Some(mut run) = run else { return Ok(false) };
            let is_released = release(&mut run, now());
            tx.run_save(&run)?;
            Ok(is_released || run.pass_open)
        };
        if !store.write(is_left_to_run)?
            && let Err(error) = plot.lock().and_then(|_alone| plot.remove())
        {
            tracing::warn!("{error}");
        }
    }
    Ok(())
}
