//! The builtin station that renders Liquid over its inputs.

use std::io::{self, ErrorKind, Write};
use std::path::Path;

use conduit_flow::{Station, Template, decode_text, json};
use conduit_sandbox::STDOUT_BYTES_MAX;
use serde_json::{Value, json};

use super::{Workshop, blocked, locate};
use crate::visit::{Setback, Visit};

/// Room for the largest webhook body in its envelope.
const INPUT_BYTES_MAX: usize = 32 << 20;

impl Workshop {
    pub(super) fn render(&self, station: &Station, template: &Template, visit: &Visit) -> Result<(), Setback> {
        let text = self.fill(station, template, visit)?;
        for path in station.outputs.iter().map(|output| locate(output, &visit.assignment)) {
            self.space.write(&path, text.as_slice()).map_err(blocked("write", &path))?;
        }
        Ok(())
    }

    /// An input that cannot be read matters only if the template uses it, so an ask can attach a picture.
    pub(super) fn fill(&self, station: &Station, template: &Template, visit: &Visit) -> Result<Vec<u8>, Setback> {
        let previous = self.previous_input.as_deref().zip(self.flow.input_path());
        let mut variables = json!({
            "run": { "id": self.run.id, "flow": self.run.flow, "pass": self.run.passes, "card": visit.card },
            "previous": previous.and_then(|(bytes, path)| value_of(path.as_path(), bytes).ok()),
            "feedback": visit.feedback,
        });
        let (mut files, mut unreadable) = (json!({}), Vec::new());
        for input in &station.inputs {
            let path = locate(input, &visit.assignment);
            let name = path.file_stem().unwrap_or_default().to_string_lossy().replace('.', "_");
            let read = |parse: fn(&Path, &[u8]) -> io::Result<Value>| match self.space.read(&path, INPUT_BYTES_MAX) {
                Err(error) if error.kind() == ErrorKind::NotFound && input.volatile => Ok(Value::Null),
                read => read.and_then(|bytes| parse(&path, &bytes)),
            };
            let failed = |error| Setback::Failed(format!("cannot read `{}`: {error}", path.display()));
            if template.mentions(&Template::file_lookup(&input.path)) {
                files[input.path.as_str()] = read(|_, bytes| Ok(decode_text(bytes)?.into())).map_err(failed)?;
            }
            if template.mentions(&name) {
                match read(value_of) {
                    Ok(value) => variables[name] = value,
                    Err(error) => unreadable.push(format!("\n`{}` could not be read: {error}", path.display())),
                }
            }
        }
        if let Some(variables) = variables.as_object_mut() {
            variables.entry("files").or_insert(files);
        }
        let mut text = Bounded(Vec::new());
        template
            .render(&variables, &mut text)
            .map_err(|why| Setback::Failed(format!("the template failed: {why}{}", unreadable.concat())))?;
        Ok(text.0)
    }
}

fn value_of(path: &Path, bytes: &[u8]) -> io::Result<Value> {
    let text = decode_text(bytes)?;
    if path.extension().is_none_or(|extension| !extension.eq_ignore_ascii_case("json")) {
        return Ok(Value::String(text.into_owned()));
    }
    let mut value = json::parse_tree(&text).map_err(io::Error::other)?;
    spell_out_huge_integers(&mut value);
    Ok(value)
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
