//! What can be known to go wrong before a run has spent anything.

use std::collections::{BTreeSet, HashSet};
use std::path::Path;

use conduit_flow::{Agent, EnvValue, Flow, HostPath, RelPath, Work, WorkspaceMode};

use crate::environment::Environment;
use crate::error::{EngineError, Result};
use crate::provider;
use crate::reach::{Reach, readable_dirs};

/// Refuses a flow that no run could follow on this machine.
pub fn check_flow(flow: &Flow, home: &Path, environment: &Environment) -> Result<()> {
    check(flow, &flow.project_root, flow.workspace, environment)?;
    check_inputs(flow, &flow.project_root)?;
    let reach = Reach::new(flow, &flow.project_root, flow.workspace, home, environment)?;
    crate::plots::check(flow, home, &reach, environment)
}

/// The entries of agents' `bash.allow` that lead to nothing. One in the workspace may yet be built, and is left out.
pub fn missing_programs<'a>(flow: &'a Flow, home: &Path, environment: &Environment) -> Result<BTreeSet<&'a str>> {
    let reach = Reach::new(flow, &flow.project_root, flow.workspace, home, environment)?;
    let (policy, mut missing) = (reach.law_policy(Vec::new()), BTreeSet::new());
    for agent in flow.stations.iter().filter_map(|station| station.work.agent()).filter(|it| it.runs_programs()) {
        let search_path = search_path(agent, environment);
        let is_missing = |entry: &&str| match *entry {
            _ if entry.starts_with(['/', '~']) => !reach.resolve(&HostPath(entry.into())).exists(),
            _ if entry.contains('/') => false,
            _ => !readable_dirs(&search_path, &policy).any(|dir| Path::new(dir).join(entry).is_file()),
        };
        missing
            .extend(agent.tool_loop().into_iter().flat_map(|it| &it.programs).map(String::as_str).filter(is_missing));
    }
    Ok(missing)
}

/// The `PATH` that an agent is given.
pub fn search_path(agent: &Agent, environment: &Environment) -> String {
    let found = match agent.env.get("PATH") {
        Some(EnvValue::Literal(path)) => Some(path.clone()),
        Some(EnvValue::From(name)) => environment.get(name),
        None => environment.get("PATH"),
    };
    found.unwrap_or_default()
}

pub(crate) fn check(flow: &Flow, root: &Path, mode: WorkspaceMode, environment: &Environment) -> Result<()> {
    let commits = flow.stations.iter().any(|station| matches!(station.work, Work::Commit { .. }));
    if commits && mode == WorkspaceMode::Linked {
        return Err(EngineError::LinkedWorkspace);
    } else if commits && mode != WorkspaceMode::Provisioned && !root.join(".git").exists() {
        return Err(EngineError::NoRepository(root.canonicalize().unwrap_or(root.to_owned())));
    }
    let works = flow.stations.iter().map(|station| &station.work).filter(|work| work.profile().is_none());
    works.filter_map(Work::model).try_for_each(|call| provider::endpoint(flow, call, environment).map(drop))
}

/// Only up to the first command or agent, which may write anything.
pub(crate) fn check_inputs(flow: &Flow, root: &Path) -> Result<()> {
    if flow.model_calls().next().is_none() || flow.workspace == WorkspaceMode::Provisioned {
        return Ok(());
    }
    let outputs = flow.stations.iter().flat_map(|station| &station.outputs).map(|output| &output.path);
    let written: HashSet<&RelPath> = outputs.chain(flow.input_path()).collect();
    let is_written =
        |path: &RelPath| written.contains(path) || written.iter().any(|it| it.covers(path) || path.covers(it));
    let stations = flow.stations.iter().take_while(|station| !station.work.roams());
    for (station, call) in stations.filter_map(|station| Some((station, station.work.model()?))) {
        let needed = station
            .inputs
            .iter()
            .filter(|it| !it.in_card_dir && call.prompt.as_ref().is_none_or(|prompt| prompt.needs(&it.path)));
        if let Some(missing) =
            needed.map(|it| &it.path).find(|path| !is_written(path) && !root.join(path.as_path()).exists())
        {
            return Err(EngineError::MissingInput(station.id.clone(), missing.clone()));
        }
    }
    Ok(())
}

/// For a run that was given none. What a command needs cannot be known, and the project's file may stand in.
pub(crate) fn check_needs_no_input(flow: &Flow, root: &Path) -> Result<()> {
    let entry = flow.entry();
    let is_needed = |path: &RelPath| match &entry.work {
        Work::Template(template) => template.needs(path),
        work => work.model().and_then(|call| call.prompt.as_ref()).is_some_and(|prompt| prompt.needs(path)),
    };
    let mut required = entry.inputs.iter().filter(|input| !input.volatile && entry.skip.is_none()).map(|it| &it.path);
    match required.find(|path| Some(*path) == flow.input_path() && is_needed(path)) {
        Some(path) if !root.join(path.as_path()).exists() => Err(EngineError::NoInput(entry.id.clone(), path.clone())),
        _ => Ok(()),
    }
}
