//! `skip_when`.

use std::collections::HashSet;

use super::graph::{Graph, Place};
use crate::cursor::{Cursor, Fields};
use crate::model::Skip;
use crate::problem::Code;
use crate::work::Form;

const KEYS: [&str; 4] = ["source", "station", "field", "equals"];
const FORM: &str = "write `{source: seed, field: NAME, equals: VALUE}`, or `source: output` with a `station`";

impl Graph<'_> {
    /// `returns` lists, for each station, where its check can send a card.
    pub(super) fn resolve_skips(&mut self, places: &[Place], returns: &[Vec<usize>]) {
        let reworked: HashSet<usize> = returns.iter().flatten().copied().collect();
        let proxies: HashSet<usize> = (0..self.declared.len()).filter_map(|index| self.proxy_of(index)).collect();
        for index in 0..self.declared.len() {
            let station = &self.declared[index];
            let Some(at) = station.fields.get("skip_when").filter(|_| !station.spawns_variants()) else { continue };
            if station.fields.get("next").is_none() {
                at.report(Code::SkipWhenWithoutNext, "there is nowhere to skip to", "give the station a `next`");
            }
            if proxies.contains(&index) {
                let message = "a skipped card would not get the approval that a later `materialize` needs";
                at.report(Code::InvalidSkipWhen, message, "remove one of the two");
            }
            if reworked.contains(&index) {
                let message = "a rejected card would skip this station again, and come back unchanged";
                at.report(Code::SkipWhenOnReworkTarget, message, "name another station in `on_reject`");
            }
            let others = self.declared.iter().filter(|other| other.id != station.id);
            let is_made_here = |path| station.made().any(|it| it.file.path.covers(path) || path.covers(&it.file.path));
            if let Some(input) = others.flat_map(|other| &other.inputs).find(|input| is_made_here(&input.path)) {
                let message = format!("another station reads `{}`, which a skipped card does not get", input.path);
                at.report(Code::SkipWhenOutputsConsumed, message, "remove it from that station's `inputs`");
            }
            self.declared[index].skip = self.predicate(at, index, places);
        }
    }

    fn predicate(&mut self, at: Cursor, index: usize, places: &[Place]) -> Option<Skip> {
        let invalid = |at: Cursor, message: &str| at.fail(Code::InvalidSkipWhen, message, FORM);
        if self.child_entries[index].is_some() {
            let fix = "have it propose no children instead";
            return at.fail(Code::InvalidSkipWhen, "a station that fans out cannot be skipped", fix);
        }
        let Some(fields) = at.is_map().then(|| at.mapping()).flatten() else {
            return invalid(at, "this is no mapping");
        };
        let scalar = |key| fields.get(key).filter(|at| !at.is_map() && !at.is_list());
        let word = |key| scalar(key).and_then(Cursor::verbatim).filter(|text| !text.trim().is_empty());
        let reads_output = word("source") == Some("output");
        let is_expected =
            |key: &str| KEYS.contains(&key) && (reads_output || key != "station") || key.starts_with("x-");
        if let Some(extra) = at.entries().into_iter().find(|entry| !is_expected(entry.name)) {
            return invalid(extra, &format!("`{}` does not belong here", extra.name));
        }
        if !reads_output && word("source") != Some("seed") {
            return invalid(at, "`source` must be `seed` or `output`");
        }
        let Some(field) = word("field") else { return invalid(at, "`field` is missing or empty") };
        let Some(equals) = scalar("equals") else { return invalid(at, "`equals` must be text, a number or a boolean") };
        let source =
            if reads_output { Some(self.export(fields, word("station"), field, index, places)?) } else { None };
        Some(Skip {
            output_of: source.map(|source| self.declared[source].id.clone()),
            field: field.to_owned(),
            equals: equals.json(),
            to: self.onward[index].clone(),
        })
    }

    /// Has the station `name` keep `field` in its checkpoints, and returns its index.
    fn export(
        &mut self,
        fields: Fields,
        name: Option<&str>,
        field: &str,
        reader: usize,
        places: &[Place],
    ) -> Option<usize> {
        let at = fields.get("station").unwrap_or(fields.at);
        let fix = "name an earlier model station of the same card, whose `output_schema` has the field";
        let invalid = |message: &str| at.fail(Code::InvalidSkipWhen, message, fix);
        let Some(index) = name.and_then(|name| self.index_named(name)) else {
            return invalid("there is no such station");
        };
        if places[index].chain != places[reader].chain || places[index].order >= places[reader].order {
            return invalid("the card does not pass that station first");
        }
        let source = &mut self.declared[index];
        if source.fields.get("skip_when").is_some() {
            let message = "that station can be skipped too, and would then have no result to read";
            return at.fail(Code::SkipWhenReadsSkippable, message, "read from one that always runs");
        }
        let Some(call) = source.worker.as_mut().and_then(|worker| worker.work.model_mut()) else {
            return invalid("that station calls no model");
        };
        if !matches!(&call.form, Form::Json(Some(schema)) if schema.declares(field)) {
            return invalid(&format!("that station's `output_schema` has no field `{field}`"));
        }
        call.exports.push(field.to_owned());
        Some(index)
    }
}
