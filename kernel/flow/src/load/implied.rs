//! The files of stations that name none.

use std::collections::HashSet;

use super::graph::{Graph, Place};
use super::station::Declared;
use crate::model::Artifact;
use crate::names::RelPath;
use crate::problem::Code;

impl Graph<'_> {
    pub(super) fn imply_files(&mut self, places: &[Place]) {
        self.part_siblings(places);
        // A child keeps in its own directory what it writes unnamed, by a subflow or by an agent.
        for (station, place) in self.declared.iter_mut().zip(places) {
            let is_unscoped_agent = station.has_agent() && station.fields.get("output_scope").is_none();
            let are_its_own = station.subflow().is_some() || (is_unscoped_agent && place.chain != 0);
            station.outputs.iter_mut().for_each(|output| output.is_implied |= are_its_own);
            station.made_mut().filter(|it| it.is_implied).for_each(|output| output.file.in_card_dir = place.chain != 0);
        }
        let made: HashSet<RelPath> =
            self.declared.iter().flat_map(Declared::made).map(|it| it.file.path.clone()).collect();
        let is_work = |file: &Artifact| made.iter().any(|path| path.covers(&file.path) || file.path.covers(path));
        let mut in_order: Vec<usize> = (0..places.len()).collect();
        in_order.sort_by_key(|index| places[*index].order);
        for index in in_order {
            self.imply_inputs(index, places, &is_work);
            let station = &mut self.declared[index];
            let work: Vec<&Artifact> = match station.makes_something() {
                true => station.outputs.iter().map(|output| &output.file).collect(),
                false => station.inputs.iter().filter(|file| is_work(file)).collect(),
            };
            let critic = station.gate.as_mut().and_then(|gate| gate.critic.as_mut()?.work.model_mut());
            if let Some(call) = critic {
                call.judged = work.into_iter().map(|file| file.path.clone()).collect();
            }
        }
    }

    /// Where proposed children would read one another's result under one name, or leave the join only the last, each
    /// gets its own. Children that run a command, and files that the parent reads, stay as the flow has them.
    fn part_siblings(&mut self, places: &[Place]) {
        let calls_only = |station: &Declared| station.works().all(|work| work.command().is_none());
        for parent in (0..places.len()).filter(|at| self.child_entries[*at].is_some()).collect::<Vec<_>>() {
            let own: Vec<usize> = self.chain(self.child_entries[parent]).collect();
            let agents = own.iter().map(|at| &self.declared[*at]).filter(|it| it.has_agent());
            let by_agents = agents.filter(|it| it.fields.get("output_scope").is_none()).flat_map(|it| &it.outputs);
            let by_agents = by_agents.map(|output| output.file.path.clone()).collect();
            self.parted.insert(parent + 1, by_agents);
            if !own.iter().all(|at| calls_only(&self.declared[*at])) {
                continue;
            }
            let is_joined = self.index_of(&self.onward[parent]).is_some_and(|join| calls_only(&self.declared[join]));
            let inputs = self
                .declared
                .iter()
                .zip(places)
                .flat_map(|(it, place)| it.inputs.iter().map(move |file| (&file.path, place)));
            let (inside, outside): (Vec<_>, Vec<_>) = inputs.partition(|(_, place)| place.chain == parent + 1);
            let is_movable = |path: &RelPath| {
                !outside.iter().any(|(read, _)| read.covers(path))
                    && !inside.iter().any(|(read, _)| *read != path && read.covers(path))
            };
            let is_read = is_joined || own.len() > 1 || own.iter().any(|at| self.declared[*at].gate.is_some());
            let unscoped = own
                .iter()
                .map(|at| &self.declared[*at])
                .filter(|it| is_read && it.fields.get("output_scope").is_none());
            let written = unscoped.flat_map(|station| &station.outputs).map(|output| &output.file.path);
            let parted: Vec<RelPath> = written.filter(|path| is_movable(path)).cloned().collect();
            for at in own {
                self.declared[at].outputs.iter_mut().for_each(|it| it.is_implied |= parted.contains(&it.file.path));
            }
            self.parted.entry(parent + 1).or_default().extend(parted);
        }
    }

    /// What the card was last given goes to a model with no prompt and no `inputs`, and to a check that stands alone and
    /// names no work. A model with no prompt that materializes is also shown what was approved.
    fn imply_inputs(&mut self, index: usize, places: &[Place], is_work: &dyn Fn(&Artifact) -> bool) {
        let station = &self.declared[index];
        let (has_no_prompt, only_checks) = (station.has_no_prompt(), !station.makes_something());
        let takes_last =
            if only_checks { !station.inputs.iter().any(is_work) } else { has_no_prompt && station.inputs.is_empty() };
        // A variant goes on from its parent's work. Anything else stops at a fan-out, past which lies another card's.
        let is_boundary = |at: &usize| {
            self.child_entries[*at].is_some()
                && !(self.declared[*at].spawns_variants() && places[index].chain == at + 1)
        };
        let earlier = self.forerunners(index).take_while(|at| takes_last && !is_boundary(at));
        let last = earlier.map(|at| self.judged_at(at)).find(|files| !files.is_empty());
        let approved = self.proxy_of(index).filter(|_| has_no_prompt).map(|proxy| self.judged_at(proxy));
        let given: Vec<Artifact> = last.into_iter().chain(approved).flatten().collect();

        let follows_fan_out = || self.forerunners(index).any(|at| self.child_entries[at].is_some());
        let has_nothing = given.is_empty() && station.inputs.is_empty() && station.fields.get("image_inputs").is_none();
        if has_no_prompt && has_nothing && !follows_fan_out() {
            let fix = "give it a `prompt` or a `prompt_file`, or list `inputs` for it to read";
            station.at.report(Code::MissingKey, "the model would be asked nothing", fix);
        }
        let inputs = &mut self.declared[index].inputs;
        for file in given {
            if !inputs.iter().any(|input| input.path == file.path) {
                inputs.push(file);
            }
        }
    }

    /// What a card has to show for the station: what it made there, or what its check looked at.
    fn judged_at(&self, index: usize) -> Vec<Artifact> {
        let station = &self.declared[index];
        if station.makes_something() {
            station.outputs.iter().map(|output| output.file.clone()).collect()
        } else {
            station.inputs.clone()
        }
    }
}
