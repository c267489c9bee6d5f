//! The builtins that act on a forge, with real git over HTTP.

mod checkout;
mod handoff;
mod loading;
mod merging;
mod reporting;

use serde_json::Value;

use crate::support::github::pulls::FakeForge;
use crate::support::*;

const STATE: &str = "state: {pr: {type: object, writers: [handoff, merge], initial: null}}\n";

fn builtin(id: &str, name: &str, options: &str) -> String {
    let writes = if ["handoff", "merge"].contains(&id) { ", writes: [pr]" } else { "" };
    format!("  - {{id: {id}, worker: {{builtin: {name}, {options}}}{writes}}}\n")
}

fn checkout() -> String {
    builtin("checkout", "checkout", "")
}

fn work(script: &str) -> String {
    sh("work", &format!("commit() {{ echo $2 > $1; git add $1; git commit -qm \"Add $1\"; }}; {script}"), "")
}

struct Scene {
    world: World,
    forge: FakeForge,
}

impl Scene {
    fn new() -> Self {
        let mut world = World::new();
        Self { forge: FakeForge::start(&mut world), world }
    }

    /// With the key `pr`, if a station has the id `handoff` or `merge`.
    fn flow(&self, stations: &[String], rest: &str) {
        let has = |id: &&str| stations.iter().any(|station| station.contains(&format!("id: {id},")));
        let writers = Vec::from_iter(["handoff", "merge"].into_iter().filter(has)).join(", ");
        let state = if writers.is_empty() { String::new() } else { STATE.replace("handoff, merge", &writers) };
        let forge = if rest.contains("forge:") { String::new() } else { self.forge.block("") };
        self.world.write_flow("flow.yaml", stations, &format!("{forge}{state}{rest}"));
    }

    /// A pull request with one commit, and that commit.
    fn pull_request(&self, fork: Option<&str>) -> (usize, String) {
        let sha = self.forge.repository.commit("feature", &[("feature.txt", "one")]);
        (self.forge.open("feature", fork), sha)
    }

    /// Runs `flow.yaml` as `r`.
    fn run_on(&self, input: Value, flags: &str) -> Ran {
        self.world.write("../out/input.json", &input.to_string());
        self.world.conduit(&format!("run flow.yaml --run-id r --input ../out/input.json {flags}"))
    }

    /// As it was last written.
    fn pr(&self) -> Value {
        let journal = self.world.conduit("journal r --json").objects();
        let written = journal.iter().rfind(|entry| entry["kind"] == "state_written").expect("the state was written");
        serde_json::from_str::<Value>(written["detail"].as_str().unwrap()).unwrap()["pr"].clone()
    }
}
