//! `conduit.yaml`: the flows that one listener serves, and what they share.

use std::path::{Path, PathBuf};

use crate::cursor::{Cursor, read_document};
use crate::names::FlowName;
use crate::problem::{Code, Rejected};
use crate::source::read_text;

#[derive(Debug, Default)]
pub struct Manifest {
    pub flows: Vec<(FlowName, PathBuf)>,
    pub global_alert_channel: Option<String>,
    pub max_concurrent_runs: Option<u32>,
}

impl Manifest {
    pub const FILE_NAME: &str = "conduit.yaml";

    pub fn load(path: &Path) -> Result<Self, Rejected> {
        let text = read_text(path).map_err(|error| Rejected::unreadable(path, error))?;
        let dir = path.parent().unwrap_or(Path::new(""));
        read_document(path, &text, |root| {
            let known = ["flows", "global_alert_channel", "max_concurrent_runs"];
            let top = root.fields(&known, &["providers", "prices", "forge", "retention"])?;
            let flow = |entry: Cursor| match entry.name.parse::<FlowName>() {
                Ok(name) => Some((name, dir.join(entry.text()?))),
                Err(error) => entry.fail(Code::InvalidValue, "the flow's name is not valid", error.to_string()),
            };
            Some(Self {
                global_alert_channel: top.get("global_alert_channel").and_then(Cursor::text).map(str::to_owned),
                max_concurrent_runs: top.get("max_concurrent_runs").and_then(Cursor::count),
                flows: top.require("flows")?.entries().into_iter().filter_map(flow).collect(),
            })
        })
    }
}

/// Whether the file is meant as a manifest, not as a flow.
pub fn is_manifest(path: &Path) -> bool {
    let lists_flows = |root: Cursor| root.mapping().filter(|top| top.get("stations").is_none())?.get("flows").map(drop);
    path.ends_with(Manifest::FILE_NAME)
        || read_text(path).is_ok_and(|text| read_document(path, &text, lists_flows).is_ok())
}
