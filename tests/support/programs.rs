//! Flows whose stations start agent programs, and stand-ins for those.

use std::fs;

use serde_json::json;

use super::World;

pub const PROVIDERS: [&str; 2] = ["claude", "codex"];

/// An entry of `stations` that uses the profile `p`. `worker` and `keys` are more keys of the worker and the station.
pub fn harness(id: &str, prompt: &str, worker: &str, keys: &str) -> String {
    format!("  - {{id: {id}, worker: {{kind: harness, harness: p, prompt: {}, {worker}}}, {keys}}}\n", json!(prompt))
}

/// A top-level `agents` block with the profile `p`.
pub fn profile(provider: &str, keys: &str) -> String {
    format!("agents:\n  p: {{provider: {provider}, writable: ['@out'], {keys}}}\n")
}

/// With `claude` and `codex` on the `PATH`. Both run `script`, which can use the functions in `programs/`.
pub fn played(stations: &[String], rest: &str, script: &str) -> World {
    let mut world = World::with_flow(stations, rest);
    let bin = world.path("bin");
    fs::create_dir(&bin).unwrap();
    for entry in fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/support/programs")).unwrap().flatten() {
        std::os::unix::fs::symlink(entry.path(), bin.join(entry.file_name())).unwrap();
    }
    fs::write(bin.join("script.sh"), script).unwrap();
    world.set_env("PATH", &format!("{}:{}", bin.display(), env!("PATH")));
    world
}

impl World {
    /// The seconds for which the run `r` was first put off.
    pub fn put_off_for(&self) -> f64 {
        self.journaled("put_off")[0]["detail"].as_str().unwrap().split(' ').nth(1).unwrap().parse().unwrap()
    }
}
