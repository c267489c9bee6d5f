//! A manifest's `flows`, in its own form and in those of Conductor's `flows.yaml`.

use std::path::{Path, PathBuf};

use crate::cursor::{Cursor, Fields};
use crate::names::FlowName;
use crate::problem::Code;
use crate::tracker::Gates;

const PATH_KEYS: [&str; 2] = ["path", "workflow"];

pub(crate) struct Listed {
    pub name: FlowName,
    pub path: PathBuf,
    pub gates: Gates,
}

/// `at` maps names to entries, or lists entries. `dir` is the manifest's.
pub(crate) fn read(at: Cursor, dir: &Path) -> Vec<Listed> {
    let mut all: Vec<Listed> = Vec::new();
    for entry in if at.is_list() { at.items() } else { at.entries() } {
        match listed(entry, (!at.is_list()).then_some(entry.name), dir) {
            Some(Listed { name, .. }) if all.iter().any(|other| other.name == name) => {
                entry.report(
                    Code::DuplicateKey,
                    format!("two flows are named `{name}`"),
                    "give each a `name` of its own",
                );
            }
            flow => all.extend(flow),
        }
    }
    all
}

/// `None` also for one that is not enabled.
fn listed(entry: Cursor, key: Option<&str>, dir: &Path) -> Option<Listed> {
    let known =
        [&PATH_KEYS[..], &["assignee", "labels", "label", "enabled"], &["name"][..key.is_none().into()]].concat();
    let fields = if entry.is_map() { entry.fields(&known, &[])? } else { Fields::none(entry) };
    let path = Path::new(if entry.is_map() { fields.one_of(&PATH_KEYS)? } else { entry }.text()?);
    let labels_key =
        fields.get("label").and_then(|_| fields.one_of(&["labels", "label"])).map_or("labels", |it| it.name);
    let name =
        key.map(str::to_owned).or_else(|| fields.text("name")).or(path.file_stem()?.to_str().map(str::to_owned))?;
    let name = name
        .parse::<FlowName>()
        .map_or_else(|error| entry.fail(Code::InvalidValue, "the flow's name is not valid", error.to_string()), Some);
    let is_enabled = fields.get("enabled").and_then(Cursor::flag) != Some(false);
    Some(Listed { name: name?, path: dir.join(path), gates: Gates::read(fields, labels_key) }).filter(|_| is_enabled)
}
