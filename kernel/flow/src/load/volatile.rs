//! Marks the files that may change after a station has read or written them, so that a resume does not blame it.

use std::collections::BTreeMap;
use std::path::PathBuf;

use crate::model::{Artifact, Station, Track};

#[derive(Clone, Copy)]
struct Writer {
    position: usize,
    is_shared_by_siblings: bool,
}

/// Where there are `loops`, any station may come after any other.
pub(super) fn mark(stations: &mut [Station], loops: bool) {
    let key = |artifact: &Artifact| (artifact.in_card_dir, artifact.path.as_path().to_owned());
    // Only the last writer of each path matters.
    let mut writers: BTreeMap<(bool, PathBuf), Writer> = BTreeMap::new();
    for (position, station) in stations.iter().enumerate() {
        for output in &station.outputs {
            let is_shared_by_siblings = station.track != Track::Root && !output.in_card_dir;
            writers.insert(key(output), Writer { position, is_shared_by_siblings });
        }
    }
    let is_written_from = |file: &Artifact, first: usize| {
        let (scope, path) = key(file);
        let above = path.ancestors().filter_map(|dir| writers.get(&(scope, dir.to_owned())));
        let beneath = writers.range(key(file)..).take_while(|(at, _)| at.0 == scope && at.1.starts_with(&path));
        above
            .chain(beneath.map(|(_, writer)| writer))
            .any(|it| loops || it.position >= first || it.is_shared_by_siblings)
    };
    for (position, station) in stations.iter_mut().enumerate() {
        station.inputs.iter_mut().for_each(|input| input.volatile = is_written_from(input, position));
        station.outputs.iter_mut().for_each(|output| output.volatile = is_written_from(output, position + 1));
        // A file that a station writes is data, even where an old copy in the project made it look like a script.
        if let Some(scripts) = station.work.scripts_mut() {
            scripts.retain(|path, _| !writers.contains_key(&(false, path.as_path().to_owned())));
        }
    }
}
