//! A scratch project with a home of its own, and ways to run the binary in it.

pub mod agent_api;
pub mod gateway;
pub mod github;
mod http;
pub mod listener;
pub mod modelled;
pub mod programs;
pub mod receiver;
mod shipped;
pub mod slack;
pub mod smtp;
pub mod trackers;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};

const PATIENCE: Duration = Duration::from_secs(40);

pub const SECRET: &str = "a-secret-for-tests";
pub const HOOK: &str = "type: webhook, route: /hook, auth: {type: hmac, secret_env: HOOK_SECRET}";

#[track_caller]
pub fn wait_for<T>(what: &str, mut probe: impl FnMut() -> Option<T>) -> T {
    let started = Instant::now();
    loop {
        if let Some(found) = probe() {
            return found;
        }
        assert!(started.elapsed() < PATIENCE, "gave up waiting for {what}");
        std::thread::sleep(Duration::from_millis(5) + started.elapsed() / 10);
    }
}

#[track_caller]
pub fn wait_until(what: &str, mut holds: impl FnMut() -> bool) {
    wait_for(what, || holds().then_some(()));
}

/// An entry of `stations` that runs a shell script. `keys` are more keys of the station.
pub fn sh(id: &str, script: &str, keys: &str) -> String {
    format!("  - {{id: {id}, worker: {{{}}}, {keys}}}\n", shell(script))
}

/// The keys of a worker that runs `script`, in which `mark WORD` appends a line to `@out/marks` and `await NAME` blocks
/// until the test calls [`World::release`].
pub fn shell(script: &str) -> String {
    let helpers =
        r#"mark() { echo "$*" >> @out/marks; }; await() { while [ -d @out -a ! -e "@out/$1" ]; do sleep 0.01; done; }"#;
    format!("command: sh, args: [-ec, {}]", json!(format!("{helpers}; {script}")))
}

/// A top-level `channels` block with one webhook at `/hook`.
pub fn hook(keys: &str) -> String {
    format!("channels:\n  ingress: {{{HOOK}, {keys}}}\n")
}

pub fn keyed_hook(keys: &str) -> String {
    hook(&format!("run_key: [{{json_path: $.subject}}], {keys}"))
}

pub fn signal(pid: i64, signal: Signal) {
    kill_process(Pid::from_raw(pid as i32).unwrap(), signal).unwrap();
}

/// A zombie counts as dead: in a container, nobody may reap it.
pub fn is_alive(pid: i64) -> bool {
    fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| !stat.contains(") Z "))
}

pub struct World {
    root: PathBuf,
    env: Vec<(String, String)>,
    _cleanup: tempfile::TempDir,
}

#[derive(Debug)]
pub struct Ran {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Ran {
    pub fn of(child: Child) -> Self {
        let output = child.wait_with_output().unwrap();
        let text = |bytes| String::from_utf8(bytes).unwrap();
        Self { code: output.status.code(), stdout: text(output.stdout), stderr: text(output.stderr) }
    }

    #[track_caller]
    pub fn exits(self, code: i32) -> Self {
        assert_eq!(self.code, Some(code), "\nstdout: {}\nstderr: {}", self.stdout, self.stderr);
        self
    }

    #[track_caller]
    pub fn says(self, text: &str) -> Self {
        let said = format!("{}{}", self.stdout, self.stderr);
        assert!(said.contains(text), "expected {text:?} in:\n{said}");
        self
    }

    pub fn objects(self) -> Vec<Value> {
        self.stdout.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }
}

impl World {
    pub fn new() -> Self {
        let dir = tempfile::tempdir().unwrap();
        let root = dir.path().canonicalize().unwrap();
        ["project", "out"].iter().for_each(|name| fs::create_dir(root.join(name)).unwrap());
        Self { root, env: vec![("HOOK_SECRET".to_owned(), SECRET.to_owned())], _cleanup: dir }
    }

    pub fn with_flow(stations: &[String], rest: &str) -> Self {
        let world = Self::new();
        world.write_flow("flow.yaml", stations, rest);
        world
    }

    pub fn set_env(&mut self, name: &str, value: &str) {
        self.env.push((name.to_owned(), value.to_owned()));
    }

    /// Beneath the directory that holds `project`, `out` and `home`.
    pub fn path(&self, path: &str) -> PathBuf {
        self.root.join(path)
    }

    /// Into the project, with `@out` and `@home` replaced by those directories.
    pub fn write(&self, name: &str, text: &str) {
        let path = self.path("project").join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        let expand = |text: String, name: &str| text.replace(&format!("@{name}"), self.path(name).to_str().unwrap());
        fs::write(path, ["out", "home"].into_iter().fold(text.to_owned(), expand)).unwrap();
    }

    pub fn write_flow(&self, file: &str, stations: &[String], rest: &str) {
        let security = if rest.contains("security:") { "" } else { "security: {writable: ['@out']}\n" };
        let name = file.trim_end_matches(".yaml");
        self.write(file, &format!("flow: {name}\nstations:\n{}{security}{rest}", stations.concat()));
    }

    /// `line` is split at spaces.
    pub fn command(&self, line: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_conduit"));
        command.args(line.split_whitespace()).current_dir(self.path("project")).env_clear();
        command.env("PATH", env!("PATH")).env("CONDUIT_HOME", self.path("home")).envs(self.env.iter().cloned());
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        command
    }

    pub fn spawn(&self, line: &str) -> Child {
        self.command(line).spawn().unwrap()
    }

    pub fn conduit(&self, line: &str) -> Ran {
        Ran::of(self.spawn(line))
    }

    /// Runs `flow.yaml` as the run `r`.
    pub fn run(&self) -> Ran {
        self.conduit("run flow.yaml --run-id r")
    }

    pub fn runs(&self) -> Vec<Value> {
        self.conduit("status --json").exits(0).objects()
    }

    pub fn events(&self) -> Vec<Value> {
        self.conduit("events --json --stored").exits(0).objects()
    }

    pub fn status(&self, run: &str) -> Value {
        self.conduit(&format!("status {run} --json")).exits(0).objects().remove(0)
    }

    /// The `id lane status` of each card but the entry cards.
    pub fn children(&self, run: &str) -> Vec<String> {
        let status = self.status(run);
        let line = |card: &Value| ["id", "lane", "status"].map(|key| card[key].as_str().unwrap()).join(" ");
        status["cards"].as_array().unwrap().iter().map(line).filter(|line| !line.starts_with("entry-")).collect()
    }

    #[track_caller]
    pub fn await_outcome(&self, run: &str) -> Value {
        wait_for("the run's outcome", || Some(self.status(run)).filter(|status| !status["outcome"].is_null()))
    }

    /// Waits until every run has ended, and checks that all are complete.
    #[track_caller]
    pub fn await_all_complete(&self) -> Vec<Value> {
        let ended = |runs: &Vec<Value>| runs.iter().all(|run| !run["outcome"].is_null());
        let runs = wait_for("all runs to end", || Some(self.runs()).filter(ended));
        runs.iter().for_each(|run| assert_eq!(run["outcome"], "complete", "{run}"));
        runs
    }

    pub fn kernel_pid(&self, run: &str) -> i64 {
        wait_for("a kernel", || self.status(run)["pid"].as_i64())
    }

    pub fn workspace(&self, run: &str) -> PathBuf {
        self.status(run)["workspace"].as_str().unwrap().into()
    }

    pub fn artifact(&self, run: &str, path: &str) -> String {
        read(&self.workspace(run).join(path))
    }

    pub fn marks(&self) -> Vec<String> {
        fs::read_to_string(self.path("out/marks")).unwrap_or_default().lines().map(str::to_owned).collect()
    }

    #[track_caller]
    pub fn await_marks(&self, count: usize) -> Vec<String> {
        wait_for("commands to leave their marks", || Some(self.marks()).filter(|marks| marks.len() >= count))
    }

    pub fn release(&self, name: &str) {
        fs::write(self.path("out").join(name), "").unwrap();
    }
}

#[track_caller]
pub fn read(path: &Path) -> String {
    fs::read_to_string(path).unwrap_or_else(|error| panic!("{}: {error}", path.display()))
}

pub fn sorted(mut lines: Vec<String>) -> Vec<String> {
    lines.sort();
    lines
}
