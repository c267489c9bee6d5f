//! `conduit.yaml`: the flows that one listener serves, and what they share.

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use crate::cursor::{Cursor, read_document};
use crate::load::{Vendors, file_in};
use crate::model::HostPath;
use crate::names::FlowName;
use crate::problem::Rejected;
use crate::providers::ModelSettings;
use crate::retention::Retention;
use crate::source::read_text;
use crate::tracker::Gates;
use crate::workflow::listing;

#[derive(Debug, Default)]
pub struct Manifest {
    /// Absolute; `None` if there is no such file.
    pub path: Option<PathBuf>,
    pub flows: Vec<(FlowName, PathBuf)>,
    /// They replace the gates of these flows' trackers.
    pub gates: BTreeMap<FlowName, Gates>,
    /// The listener's home, unless `--home` names one.
    pub runtime_dir: Option<PathBuf>,
    pub global_alert_channel: Option<String>,
    pub max_concurrent_runs: Option<u32>,
    pub retention: Retention,
    pub(crate) models: ModelSettings,
    pub(crate) forge: Option<crate::forge::ForgeSettings>,
}

impl Manifest {
    pub const FILE_NAME: &str = "conduit.yaml";

    /// For flows that are named without one. Each then has the settings of the manifest nearest to it.
    pub fn of(flows: Vec<(FlowName, PathBuf)>) -> Self {
        Self { flows, ..Self::default() }
    }

    pub fn load(path: &Path, vendors: Vendors) -> Result<Self, Rejected> {
        let text = read_text(path).map_err(|error| Rejected::unreadable(path, error))?;
        let dir = path.parent().unwrap_or(Path::new(""));
        read_document(path, &text, |root| {
            let known = [
                "flows",
                "global_alert_channel",
                "max_concurrent_runs",
                "providers",
                "prices",
                "budgets",
                "retention",
                "runtime_dir",
                "forge",
            ];
            let top = root.fields(&known, &[])?;
            let listed = top.get("flows").map(|at| listing::read(at, dir)).unwrap_or_default();
            let runtime_dir = top.text("runtime_dir").map(|it| HostPath(it.into()));
            Some(Self {
                path: path.canonicalize().ok(),
                global_alert_channel: top.get("global_alert_channel").and_then(Cursor::text).map(str::to_owned),
                max_concurrent_runs: top.get("max_concurrent_runs").and_then(Cursor::count),
                flows: listed.iter().map(|it| (it.name.clone(), it.path.clone())).collect(),
                gates: listed.into_iter().map(|it| (it.name, it.gates)).collect(),
                runtime_dir: runtime_dir.map(|it| it.resolve(dir, std::env::home_dir().as_deref())),
                retention: Retention::read(top),
                forge: top.get("forge").and_then(crate::load::forge::settings),
                models: ModelSettings::read(top, vendors.model_protocols),
            })
        })
    }

    /// The manifest in `dir`, or else the nearest above it, or else the one in the current directory.
    pub fn nearest(dir: &Path, vendors: Vendors) -> Result<Self, Rejected> {
        // It says where keys are sent, so one that a stranger has left in a place like /tmp must not count.
        let owner = |path: &Path| path.metadata().ok().map(|found| found.uid());
        let trusted = [owner(dir), owner(Path::new("/proc/self")), Some(0)];
        let mut places = dir.ancestors().chain([Path::new("")]).map(|dir| dir.join(Self::FILE_NAME));
        match places.find(|path| owner(path).is_some_and(|uid| trusted.contains(&Some(uid)))) {
            Some(path) => Self::load(&path, vendors),
            None => Ok(Self { models: ModelSettings::built_in(vendors.model_protocols), ..Self::default() }),
        }
    }
}

fn satisfies(path: &Path, wanted: impl FnOnce(Cursor) -> Option<()>) -> bool {
    read_text(path).is_ok_and(|text| read_document(path, &text, wanted).is_ok())
}

/// The manifest that `path` stands for: itself, or the one in that directory. One that only holds settings gives way
/// to the flow beside it.
pub fn find_manifest(path: &Path) -> Option<PathBuf> {
    const NAMES: [&str; 2] = [Manifest::FILE_NAME, "flows.yaml"];
    let lists_flows = |root: Cursor| root.mapping().filter(|top| top.get("stations").is_none())?.get("flows").map(drop);
    if !path.is_dir() {
        return (NAMES.iter().any(|name| path.ends_with(name)) || satisfies(path, lists_flows))
            .then(|| path.to_owned());
    }
    let manifest = NAMES.iter().map(|name| path.join(name)).find(|manifest| manifest.exists());
    manifest.filter(|manifest| !file_in(path).exists() || satisfies(manifest, lists_flows))
}
