//! A worker that is another flow. Its stations become the caller's, so one run and one budget cover both.

use std::path::Path;

use super::Context;
use super::graph::{Graph, Place};
use super::worker::Post;
use crate::cursor::{Fields, read_document};
use crate::model::{Flow, Station, Target, Track};
use crate::names::{RelPath, StationId};
use crate::problem::Code;

pub(super) const KEYS: &[&str] = &["kind", "role", "flow"];
const DEPTH_MAX: u32 = 3;
/// Bounds a flow whose subflows each name another many times.
const STATIONS_MAX: usize = 20_000;

pub(super) fn read(fields: Fields, post: &Post, context: &Context) -> Option<Flow> {
    let at = fields.require("flow")?;
    let invalid = |message: String, fix: &str| at.fail(Code::InvalidSubflow, message, fix);
    if context.depth == DEPTH_MAX {
        return invalid(format!("subflows are nested more than {DEPTH_MAX} deep"), "check that no flow runs itself");
    }
    if context.overall.borrow().stations > STATIONS_MAX {
        return invalid(format!("the subflows come to more than {STATIONS_MAX} stations"), "use fewer");
    }
    let named = Path::new(at.text()?);
    let inside = named.join("flow.yaml");
    let (path, text) = context
        .file(&inside)
        .map(|text| (&*inside, text))
        .ok()
        .or_else(|| Some((named, context.file_named_at(at)?)))?;
    let dir = context.dir.join(path.parent().unwrap_or(path));
    let inner = Context {
        depth: context.depth + 1,
        dir,
        network: post.network,
        may_allow_network: context.may_allow_network && post.network != Some(false),
        ..context.clone()
    };
    let flow = match read_document(path, &text, |root| super::flow(root, inner)) {
        Ok(flow) => flow,
        Err(rejected) => {
            for problem in &rejected.problems {
                let message = format!("{}:{}: {}", path.display(), problem.line, problem.message);
                at.report(problem.code, message, &problem.fix);
            }
            return None;
        }
    };
    let written = || flow.stations.iter().flat_map(|station| &station.outputs);
    if let Some(missing) = post.outputs.iter().find(|output| !written().any(|it| it.path.covers(&output.path))) {
        return invalid(
            format!("no station of that flow writes `{}`", missing.path),
            "list it in the `outputs` of one",
        );
    }
    Some(flow)
}

/// The flow's stations under the name of the one that runs it, leading on to `end`.
pub(super) fn enclose(flow: Flow, id: &StationId, end: &Target) -> Vec<Station> {
    let mut stations = flow.stations;
    for station in &mut stations {
        station.rename(|inner| id.enclosing(inner));
        station.enclosures.extend(flow.budgets.run.is_set().then(|| (id.clone(), flow.budgets.run)));
        if station.track == Track::Root {
            station.redirect(&Target::Done, end);
        }
    }
    stations
}

impl Graph<'_> {
    /// A subflow must not write over the run's input, or over what its caller has made.
    pub(super) fn check_subflow_files(&self, places: &[Place], run_input: Option<&RelPath>) {
        for (station, place) in self.declared.iter().zip(places) {
            let Some(flow) = station.subflow() else { continue };
            let copy = flow.input_path().filter(|wanted| station.inputs.first().is_some_and(|it| it.path != **wanted));
            let written = flow.stations.iter().flat_map(|inner| &inner.outputs).map(|output| &output.path).chain(copy);
            // A variant has copies of its parent's files in its directory.
            let is_variant = place.chain.checked_sub(1).is_some_and(|parent| self.declared[parent].spawns_variants());
            let is_near =
                |at: &Place| at.chain == place.chain || (is_variant && at.chain == 0 && at.order < place.order);
            let others = self.declared.iter().zip(places).filter(|(other, at)| other.id != station.id && is_near(at));
            let taken = others.flat_map(|(other, _)| other.made()).map(|output| &output.file.path);
            let taken: Vec<&RelPath> = taken.chain(run_input.filter(|_| place.chain == 0)).collect();
            for path in written.filter(|path| taken.iter().any(|it| it.covers(path) || path.covers(it))) {
                let message = format!("its subflow would write over `{path}`");
                station.at.report(
                    Code::OverlappingOutputs,
                    message,
                    "give that file another name in one of the two flows",
                );
            }
        }
    }
}
