//! A command's output, kept within bounds.

use std::collections::VecDeque;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;

use crate::protocol::{Exit, Finished, Job, Stdout};

pub const STDOUT_BYTES_MAX: usize = 16 << 20;
const LOG_HEAD_BYTES: usize = 1 << 20;
const LOG_TAIL_BYTES: usize = 256 << 10;
pub const LAST_WORDS_BYTES: usize = 2048;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Stream {
    Out,
    Err,
}

pub(crate) struct Output<'a> {
    job: &'a Job,
    log: Option<File>,
    total_bytes: usize,
    log_tail: VecDeque<u8>,
    stdout: Option<File>,
    stdout_bytes: usize,
    stdout_error: Option<io::Error>,
    last_out: VecDeque<u8>,
    last_err: VecDeque<u8>,
}

fn keep_last(kept: &mut VecDeque<u8>, bytes: &[u8], limit: usize) {
    kept.extend(&bytes[bytes.len().saturating_sub(limit)..]);
    kept.drain(..kept.len().saturating_sub(limit));
}

fn append(file: &mut Option<File>, path: &Path, bytes: &[u8]) -> io::Result<()> {
    let file = match file {
        Some(file) => file,
        None => {
            path.parent().map_or(Ok(()), fs::create_dir_all)?;
            file.insert(File::create(path)?)
        }
    };
    file.write_all(bytes)
}

impl<'a> Output<'a> {
    pub fn new(job: &'a Job) -> Self {
        let [log_tail, last_out, last_err] = Default::default();
        let (log, stdout, stdout_error) = (None, None, None);
        Self { job, log, total_bytes: 0, log_tail, stdout, stdout_bytes: 0, stdout_error, last_out, last_err }
    }

    pub fn take(&mut self, stream: Stream, bytes: &[u8]) {
        if self.total_bytes == 0 {
            self.write_log(format!("==> {}\n", self.job.log_title).as_bytes());
        }
        let (head, rest) = bytes.split_at(LOG_HEAD_BYTES.saturating_sub(self.total_bytes).min(bytes.len()));
        self.write_log(head);
        keep_last(&mut self.log_tail, rest, LOG_TAIL_BYTES);
        self.total_bytes += bytes.len();

        keep_last(if stream == Stream::Out { &mut self.last_out } else { &mut self.last_err }, bytes, LAST_WORDS_BYTES);
        if let (Stream::Out, Some(path)) = (stream, &self.job.stdout) {
            self.stdout_bytes += bytes.len();
            if self.stdout_bytes <= self.job.stdout_bytes_max && self.stdout_error.is_none() {
                self.stdout_error = append(&mut self.stdout, path, bytes).err();
            }
        }
    }

    /// A log that cannot be written is no reason to fail the command.
    fn write_log(&mut self, bytes: &[u8]) {
        let _ = append(&mut self.log, &self.job.log, bytes);
    }

    pub fn finish(mut self, exit: Exit) -> Finished {
        let tail = Vec::from(std::mem::take(&mut self.log_tail));
        if !tail.is_empty() {
            let left_out = self.total_bytes - LOG_HEAD_BYTES - tail.len();
            if left_out > 0 {
                self.write_log(format!("\n[{left_out} bytes left out]\n").as_bytes());
            }
            self.write_log(&tail);
        }
        let stdout = match self.stdout_bytes {
            0 => Stdout::Empty,
            bytes if bytes <= self.job.stdout_bytes_max => Stdout::Kept,
            _ => Stdout::TooLarge,
        };
        let exit = self.stdout_error.map_or(exit, |error| Exit::Lost(format!("its output could not be kept: {error}")));
        let last = if self.last_err.is_empty() { self.last_out } else { self.last_err };
        Finished { exit, stdout, last_words: String::from_utf8_lossy(&Vec::from(last)).into_owned() }
    }
}
