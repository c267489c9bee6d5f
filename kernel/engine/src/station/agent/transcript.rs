//! A conversation, kept line by line as it happens. After a crash, a park or a pause it goes on where it stopped, so no
//! turn is paid for twice and no command is run twice.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Write};
use std::path::Path;
use std::sync::Arc;

use conduit_store::{Call, Millis};
use serde::{Deserialize, Serialize};

use crate::services::{ModelRequest, Reply, ToolResult, Turn};
use crate::station::Header;

pub(crate) const EXTENSION: &str = "jsonl";

#[derive(Serialize, Deserialize)]
pub(super) enum Line {
    /// The first line. `since` outlives a conversation that is given up.
    Opening {
        system: String,
        prompt: String,
        stable_bytes: usize,
        since: Millis,
    },
    /// The server has no function calling.
    Prompted,
    Reply(Header, Box<Reply>),
    /// The next tool has been started, and it is one that must not be run again blind.
    Began,
    /// With how long the tool took.
    Result(ToolResult, Millis),
    Remark(String),
    /// A remark that ends the attempt.
    Complaint(String),
}

pub(super) struct Transcript {
    file: File,
    /// All that has been said.
    pub request: Arc<ModelRequest>,
    pub since: Millis,
    pub is_prompted: bool,
    pub has_begun: bool,
    pub last_call: Option<Call>,
    /// Of this attempt.
    pub turns: u32,
    pub tokens: u64,
    pub worked_ms: Millis,
}

/// With the length of each. A crash may have cut the last one short.
fn lines(path: &Path) -> impl Iterator<Item = (Line, u64)> + use<> {
    let mut reader = File::open(path).ok().map(BufReader::new);
    std::iter::from_fn(move || {
        let mut text = String::new();
        let length = reader.as_mut()?.read_line(&mut text).ok()?;
        Some((serde_json::from_str(text.strip_suffix('\n')?).ok()?, length as u64))
    })
}

/// The calls that the file at `path` has the replies of.
pub(crate) fn calls(path: &Path) -> impl Iterator<Item = Header> + use<> {
    lines(path).filter_map(|(line, _)| if let Line::Reply(header, _) = line { Some(header) } else { None })
}

impl Transcript {
    /// Replays what is at `path` onto `request` and `since`, which stand for whatever is not kept there.
    pub fn open(path: &Path, request: ModelRequest, since: Millis) -> io::Result<Self> {
        fs::create_dir_all(path.parent().unwrap_or(path))?;
        let mut transcript = Self {
            file: File::options().create(true).append(true).open(path)?,
            request: Arc::new(request),
            since,
            is_prompted: false,
            has_begun: false,
            last_call: None,
            turns: 0,
            tokens: 0,
            worked_ms: 0,
        };
        let mut whole_bytes = 0;
        for (line, length) in lines(path) {
            transcript.apply(line);
            whole_bytes += length;
        }
        transcript.file.set_len(whole_bytes)?;
        Ok(transcript)
    }

    pub fn has_started(path: &Path) -> bool {
        calls(path).next().is_some()
    }

    /// Forgets all but `since`.
    pub fn erase(&mut self) -> io::Result<()> {
        self.file.set_len(0)?;
        self.add(Line::Opening { system: String::new(), prompt: String::new(), stable_bytes: 0, since: self.since })
    }

    pub fn add(&mut self, line: Line) -> io::Result<()> {
        self.file.write_all((serde_json::to_string(&line)? + "\n").as_bytes())?;
        if matches!(line, Line::Reply(..) | Line::Began) {
            self.file.sync_data()?;
        }
        self.apply(line);
        Ok(())
    }

    pub fn last_turn(&self) -> Option<&Turn> {
        self.request.turns.last()
    }

    fn apply(&mut self, line: Line) {
        let request = Arc::make_mut(&mut self.request);
        self.has_begun = matches!(line, Line::Began) || (self.has_begun && matches!(line, Line::Remark(_)));
        if matches!(line, Line::Complaint(_)) {
            (self.turns, self.tokens, self.worked_ms) = (0, 0, 0);
        }
        match (line, request.turns.last_mut()) {
            (Line::Opening { system, prompt, stable_bytes, since }, _) => {
                (request.system, request.prompt, request.stable_bytes) = (system, prompt, stable_bytes);
                self.since = since;
            }
            (Line::Prompted, _) => self.is_prompted = true,
            (Line::Reply(Header { call, .. }, reply), _) => {
                (self.turns, self.tokens) = (self.turns + 1, self.tokens + call.charge.tokens);
                self.worked_ms += call.duration_ms;
                self.last_call = Some(call);
                request.turns.push(Turn { reply: *reply, results: Vec::new(), remark: String::new() });
            }
            (Line::Result(result, took_ms), Some(turn)) => {
                self.worked_ms += took_ms;
                turn.results.push(result);
            }
            (Line::Remark(text) | Line::Complaint(text), Some(turn)) => turn.remark += &(text + "\n"),
            _ => {}
        }
    }
}
