//! What a kernel and its keeper say to each other, one JSON line at a time.

use std::collections::BTreeMap;
use std::io::{self, BufRead, Write};
use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
pub struct Job {
    pub program: String,
    pub args: Vec<String>,
    pub cwd: PathBuf,
    /// The whole environment.
    pub env: BTreeMap<String, String>,
    /// A file to read from, in place of nothing.
    pub stdin: Option<PathBuf>,
    pub timeout: Duration,
    /// How long it may go without printing.
    pub silence_max: Option<Duration>,
    /// `None` leaves the file system open.
    pub policy: Option<Policy>,
    pub network: bool,
    /// Share-locked for as long as any of the command's processes lives.
    pub tree_lock: PathBuf,
    /// Made, under `log_title`, only if the command prints something.
    pub log: PathBuf,
    pub log_title: String,
    /// Where to keep standard output whole.
    pub stdout: Option<PathBuf>,
    pub stdout_bytes_max: usize,
}

/// A command may read everything outside `hidden`, and write nothing, except as listed. Outside `hidden`, and up
/// to each of them, the paths hold no symbolic links.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Policy {
    pub hidden: Vec<PathBuf>,
    pub readable: Vec<PathBuf>,
    pub writable: Vec<PathBuf>,
    /// Writable too. They lie where other commands can write, so no link on the way to one is followed.
    pub owned: Vec<PathBuf>,
    pub tier: Tier,
}

/// How far the program is trusted.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub enum Tier {
    /// The flow's author chose what it does.
    Command,
    /// A model chooses. It cannot reach other processes, or change so much as the mode of a file that it may not write.
    Harness,
    /// That, and it reads and runs only what is listed.
    Law(Law),
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Law {
    /// What it may read besides the system's directories and the policy's lists, except for what is hidden there.
    pub roots: Vec<PathBuf>,
    /// The real paths of the programs that it may run, and of directories of them. `None` for any that it can read.
    pub executables: Option<Vec<PathBuf>>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Finished {
    pub exit: Exit,
    pub stdout: Stdout,
    /// The end of standard error, or of standard output if there was none.
    pub last_words: String,
}

#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Exit {
    Code(i32),
    Signal(i32),
    TimedOut,
    /// It printed nothing for `silence_max`.
    Stalled,
    /// By [`crate::StopHandle`].
    Stopped,
    NotStarted(String),
    /// It may have started, but it could not be followed to its end.
    Lost(String),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Stdout {
    /// There was none, or none was asked for.
    Empty,
    Kept,
    TooLarge,
}

impl Finished {
    pub(crate) fn silent(exit: Exit) -> Self {
        Self { exit, stdout: Stdout::Empty, last_words: String::new() }
    }
}

pub(crate) fn send(mut to: impl Write, message: &impl Serialize) -> io::Result<()> {
    let mut line = serde_json::to_vec(message)?;
    line.push(b'\n');
    to.write_all(&line)
}

/// `None` once the other end has closed.
pub(crate) fn receive<T: serde::de::DeserializeOwned>(from: impl BufRead) -> io::Result<Option<T>> {
    from.lines().next().map(|line| Ok(serde_json::from_str(&line?)?)).transpose()
}
