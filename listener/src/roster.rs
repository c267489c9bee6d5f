//! What the manifest said when it last loaded, so that a broken one does not keep the service from starting again.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use conduit_flow::{FlowName, Gates, Manifest};
use conduit_store::{Store, StoreError};

#[derive(PartialEq, serde::Serialize, serde::Deserialize)]
struct Roster {
    flows: Vec<(FlowName, PathBuf)>,
    gates: BTreeMap<FlowName, Gates>,
    global_alert_channel: Option<String>,
    max_concurrent_runs: Option<u32>,
}

fn fact(path: &Path) -> String {
    format!("manifest/{}", path.display())
}

pub(crate) fn remember(store: &mut Store, path: &Path, manifest: &Manifest) -> Result<(), StoreError> {
    let roster = Roster {
        flows: manifest.flows.clone(),
        gates: manifest.gates.clone(),
        global_alert_channel: manifest.global_alert_channel.clone(),
        max_concurrent_runs: manifest.max_concurrent_runs,
    };
    if store.read(|tx| tx.fact(&fact(path)))?.as_ref() == Some(&roster) {
        return Ok(());
    }
    store.write(|tx| tx.fact_put(&fact(path), &roster))
}

/// It has no providers or prices: each flow's last good version carries its own.
pub fn last_good_manifest(store: &mut Store, path: &Path) -> Result<Option<Manifest>, StoreError> {
    Ok(store.read(|tx| tx.fact(&fact(path)))?.map(|roster: Roster| {
        let mut manifest = Manifest::of(roster.flows);
        manifest.gates = roster.gates;
        manifest.global_alert_channel = roster.global_alert_channel;
        manifest.max_concurrent_runs = roster.max_concurrent_runs;
        manifest
    }))
}
