//! Renders Liquid over a station's inputs and its card.

use std::io::{self, ErrorKind, Write};
use std::path::Path;

use conduit_flow::{Artifact, Station, Template, decode_text, json};
use conduit_sandbox::STDOUT_BYTES_MAX;
use serde_json::{Value, json};

use super::showing::BRIEF_FIELDS;
use super::{Workshop, locate};
use crate::routing::tracker_root;
use crate::visit::{Setback, Visit};

/// Room for the largest webhook body in its envelope.
pub(super) const INPUT_BYTES_MAX: usize = 32 << 20;

impl Workshop {
    fn scope_hint(&self, input: &Artifact) -> &'static str {
        let mut outputs = self.flow.stations.iter().flat_map(|station| &station.outputs);
        if !input.in_card_dir && outputs.any(|output| output.in_card_dir && output.path == input.path) {
            "; each child has its own, so list it in a child's `input_scope.owned_dir`, or use `survivors` after the join"
        } else {
            ""
        }
    }

    /// An input that cannot be read matters only if the template uses it, so an ask can attach a picture.
    pub(super) fn fill(&self, station: &Station, template: &Template, visit: &Visit) -> Result<Vec<u8>, Setback> {
        let previous = self.previous_input.as_deref().zip(self.flow.input_path());
        let mut variables = json!({
            "run": { "id": self.run.id, "flow": self.run.flow, "pass": self.run.passes, "card": visit.card },
            "previous": previous.and_then(|(bytes, path)| value_of(path.as_path(), bytes).ok()),
            "feedback": visit.feedback,
        });
        if let Some(walk) = &visit.walk {
            variables["state"] = json!(walk.state);
            variables["issue"] = json!(walk.ticket);
            variables["tracker"] = tracker_root(&self.flow, walk);
            variables["attempt"] = Some(walk.attempt).filter(|attempt| *attempt > 1).into();
        }
        variables["card"] = self.describe(&visit.card, &visit.assignment);
        BRIEF_FIELDS.into_iter().for_each(|name| variables[name] = variables["card"][name].clone());
        variables["rejected"] = template.uses("rejected").then(|| self.rejected_text(station, visit)).flatten().into();
        if let Some(survivors) = visit.survivors.as_ref().filter(|_| template.uses("survivors")) {
            variables["survivors"] = self.describe_with_results(survivors)?;
        }
        let (mut files, mut unreadable) = (json!({}), Vec::new());
        for input in &station.inputs {
            let path = locate(input, &visit.assignment);
            let name = Template::variable_for(&input.path);
            let read = |parse: fn(&Path, &[u8]) -> io::Result<Value>| match self.space.read(&path, INPUT_BYTES_MAX) {
                Err(error) if error.kind() == ErrorKind::NotFound && input.volatile => Ok(Value::Null),
                read => read.and_then(|bytes| parse(&path, &bytes)),
            };
            let failed =
                |error| Setback::Broken(format!("cannot read `{}`: {error}{}", path.display(), self.scope_hint(input)));
            if template.looks_up(&input.path) {
                files[input.path.as_str()] = read(|_, bytes| Ok(decode_text(bytes)?.into())).map_err(failed)?;
            }
            if template.uses(&name) {
                match read(value_of) {
                    Ok(value) => variables[name] = value,
                    Err(error) => unreadable.push(format!("\n`{}` could not be read: {error}", path.display())),
                }
            }
        }
        if let Some(variables) = variables.as_object_mut() {
            variables.entry("files").or_insert(files);
        }
        spell_out_huge_integers(&mut variables);
        let mut text = Bounded(Vec::new());
        template
            .render(&variables, &mut text)
            .map_err(|why| Setback::Broken(format!("the template failed: {why}{}", unreadable.concat())))?;
        Ok(text.0)
    }
}

pub(super) fn value_of(path: &Path, bytes: &[u8]) -> io::Result<Value> {
    let text = decode_text(bytes)?;
    if path.extension().is_none_or(|extension| !extension.eq_ignore_ascii_case("json")) {
        return Ok(Value::String(text.into_owned()));
    }
    json::parse_tree(&text).map_err(io::Error::other)
}

/// Liquid refuses a whole document for one integer above `i64::MAX`.
fn spell_out_huge_integers(value: &mut Value) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(spell_out_huge_integers),
        Value::Object(members) => members.values_mut().for_each(spell_out_huge_integers),
        Value::Number(number) if number.is_u64() && !number.is_i64() => *value = Value::String(number.to_string()),
        _ => {}
    }
}

struct Bounded(Vec<u8>);

impl Write for Bounded {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.0.len() + bytes.len() > STDOUT_BYTES_MAX {
            return Err(io::Error::other(format!("its result is larger than {} MiB", STDOUT_BYTES_MAX >> 20)));
        }
        self.0.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
