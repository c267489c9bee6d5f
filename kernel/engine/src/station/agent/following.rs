//! Reads what a harness prints as the keeper saves it, and passes that on to the log and the journal, masked.

use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::path::PathBuf;

use conduit_sandbox::STDOUT_BYTES_MAX;

use super::Shift;
use crate::harness::{Account, Event, Reader};

/// Of one invocation.
const NOTES_MAX: usize = 2_000;
const LOGGED_BYTES_MAX: usize = 4 << 20;

pub(super) struct Follower {
    path: PathBuf,
    /// It is there once the program has printed something.
    file: Option<BufReader<File>>,
    line: Vec<u8>,
    reader: Box<dyn Reader>,
    notes_left: usize,
    log_bytes_left: usize,
}

impl Follower {
    pub fn new(path: PathBuf, reader: Box<dyn Reader>) -> Self {
        Self { path, file: None, line: Vec::new(), reader, notes_left: NOTES_MAX, log_bytes_left: LOGGED_BYTES_MAX }
    }

    /// For what an earlier driver has passed on already.
    pub fn quiet(self) -> Self {
        Self { notes_left: 0, log_bytes_left: 0, ..self }
    }

    pub fn catch_up(&mut self, shift: &Shift) {
        let mut said = String::new();
        while self.complete_line() {
            self.take_line(shift, &mut said);
        }
        self.log_said(shift, &mut said);
    }

    pub fn take_last_words(&mut self, text: &str) {
        self.reader.take_last_words(text);
    }

    pub fn finish(mut self, shift: &Shift, exit_code: Option<i32>) -> Account {
        self.catch_up(shift);
        if !self.line.is_empty() {
            let mut said = String::new();
            self.take_line(shift, &mut said);
            self.log_said(shift, &mut said);
        }
        self.reader.finish(exit_code)
    }

    /// Whether the line has ended. Only the start of a huge one is kept.
    fn complete_line(&mut self) -> bool {
        self.file = self.file.take().or_else(|| File::open(&self.path).ok().map(BufReader::new));
        let Some(file) = &mut self.file else { return false };
        while file.take(STDOUT_BYTES_MAX as u64).read_until(b'\n', &mut self.line).is_ok_and(|count| count > 0) {
            let has_ended = self.line.pop_if(|last| *last == b'\n').is_some();
            self.line.truncate(STDOUT_BYTES_MAX);
            if has_ended {
                return true;
            }
        }
        false
    }

    /// What it says between tool calls gathers in `said`, to be logged under one heading.
    fn take_line(&mut self, shift: &Shift, said: &mut String) {
        let line = std::mem::take(&mut self.line);
        for event in
            self.reader.take(String::from_utf8_lossy(&line).trim_start_matches('\u{feff}').trim_end_matches('\r'))
        {
            let (kind, heading, text) = match event {
                Event::Said(text) => {
                    said.extend([&text, "\n"].into_iter().filter(|_| self.log_bytes_left > 0));
                    if said.len() > self.log_bytes_left {
                        self.log_said(shift, said);
                    }
                    continue;
                }
                Event::Called(tool, arguments) => (Some("tool_call"), tool, arguments),
                Event::Denied(tool) => (Some("tool_denied"), tool, "was refused by the program".to_owned()),
                Event::Returned(text) => (None, "result".to_owned(), text),
            };
            self.log_said(shift, said);
            self.log(shift, &heading, &text);
            if let Some(kind) = kind.filter(|_| self.notes_left > 0) {
                self.notes_left -= 1;
                shift.note(kind, &format!("{heading} {text}"));
            }
        }
    }

    fn log_said(&mut self, shift: &Shift, said: &mut String) {
        if !said.is_empty() {
            self.log(shift, &shift.agent.call.provider, &std::mem::take(said));
        }
    }

    fn log(&mut self, shift: &Shift, heading: &str, text: &str) {
        if self.log_bytes_left == 0 {
            return;
        }
        shift.log(heading, text);
        let logged_bytes = heading.len() + text.len().min(crate::station::model::LOGGED_BYTES_MAX);
        self.log_bytes_left = self.log_bytes_left.saturating_sub(logged_bytes + 1);
        if self.log_bytes_left == 0 {
            shift.log("the rest is left out", "");
        }
    }
}
