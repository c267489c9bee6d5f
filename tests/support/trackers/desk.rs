//! What every fake tracker keeps, and the server around it.

use std::collections::HashMap;
use std::io::{BufReader, Write};
use std::sync::mpsc::Receiver;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use serde_json::{Value, json};

use crate::support::http::{self, Request};

/// Whose the credentials are.
pub const SELF: &str = "conduit-bot";

#[derive(Clone, Default)]
pub struct Issue {
    /// From 1.
    pub number: usize,
    pub title: String,
    pub description: String,
    /// The service's own, so on GitHub `open` or `closed`.
    pub state: String,
    pub labels: Vec<String>,
    pub assignee: Option<String>,
    /// From 1 to 4.
    pub priority: Option<u32>,
    pub blockers: Vec<usize>,
    pub parent: Option<usize>,
    pub comments: Vec<Comment>,
    pub is_pull_request: bool,
    pub is_deleted: bool,
    /// Counts its changes, each of which takes a second.
    pub revision: i64,
}

impl Issue {
    pub fn created_at(&self) -> jiff::Timestamp {
        jiff::Timestamp::from_second(1_780_000_000 + self.number as i64).unwrap()
    }

    pub fn updated_at(&self) -> jiff::Timestamp {
        self.created_at() + jiff::SignedDuration::from_secs(self.revision)
    }
}

#[derive(Clone)]
pub struct Comment {
    pub id: String,
    pub author: String,
    /// As the service stores it.
    pub body: Value,
}

#[derive(Clone)]
pub struct Call {
    pub method: String,
    /// Without the query.
    pub path: String,
    pub query: Vec<(String, String)>,
    /// `null` unless it is JSON.
    pub body: Value,
    /// Of the reply, once there is one.
    pub status: u16,
    pub at: Instant,
    headers: HashMap<String, String>,
}

impl Call {
    fn new(request: Request) -> Self {
        let (path, query) = request.path.split_once('?').unwrap_or((&request.path, ""));
        let (path, query) = (path.to_owned(), form_urlencoded::parse(query.as_bytes()).into_owned().collect());
        let body = serde_json::from_slice(&request.body).unwrap_or_default();
        Self { method: request.method, path, query, body, status: 0, at: Instant::now(), headers: request.headers }
    }

    /// Empty if it was not sent.
    pub fn header(&self, name: &str) -> &str {
        self.headers.get(name).map_or("", String::as_str)
    }

    pub fn param(&self, name: &str) -> Option<&str> {
        self.query.iter().find(|(known, _)| known == name).map(|(_, value)| value.as_str())
    }

    /// Of the path after `prefix`, decoded.
    pub fn segments(&self, prefix: &str) -> Option<Vec<String>> {
        let decode = |segment: &str| {
            let as_key = segment.replace('+', "%2B").replace('&', "%26").replace('=', "%3D");
            form_urlencoded::parse(as_key.as_bytes()).map(|(key, _)| key).collect()
        };
        Some(self.path.strip_prefix(prefix)?.split('/').skip(1).map(decode).collect())
    }

    /// Whether each word of `pattern` is in its method, path or body. `$` stands for the end of the path.
    pub fn is(&self, pattern: &str) -> bool {
        let whole = format!("{} {}$ {}", self.method, self.path, self.body);
        pattern.split_whitespace().all(|word| whole.contains(word))
    }
}

pub struct Reply {
    pub status: u16,
    /// Each ends in CRLF.
    pub headers: String,
    /// `null` for none.
    pub body: Value,
}

impl Reply {
    pub fn new(status: u16, body: Value) -> Self {
        Self { status, headers: String::new(), body }
    }

    pub fn saying(status: u16, message: &str) -> Self {
        Self::new(status, json!({"message": message}))
    }

    pub fn with(mut self, name: &str, value: impl std::fmt::Display) -> Self {
        self.headers += &format!("{name}: {value}\r\n");
        self
    }
}

pub enum Mishap {
    /// Instead of doing what is asked.
    Answer(Reply),
    /// Does what is asked, then drops the connection.
    LoseAnswer,
    /// Drops the connection without doing it.
    LoseRequest,
    /// Likewise, but a stranger has posted the very same comment.
    AsStranger,
    /// Makes the answer at once, and sends it when the other end of this is dropped.
    Delay(Receiver<()>),
}

#[derive(Default)]
pub struct Desk {
    pub issues: Vec<Issue>,
    pub calls: Vec<Call>,
    /// Each befalls the next call that [`Call::is`] its pattern.
    pub mishaps: Vec<(String, Mishap)>,
    pub is_down: bool,
    /// The states that no ticket may be moved to.
    pub barred_states: Vec<String>,
    /// The most rows on a page, if fewer than the service's.
    pub page_rows: Option<usize>,
}

impl Desk {
    /// Returns its number.
    pub fn add(&mut self, issue: Issue) -> usize {
        self.issues.push(Issue { number: self.issues.len() + 1, ..issue });
        self.issues.len()
    }

    pub fn issue(&self, number: usize) -> &Issue {
        &self.issues[number - 1]
    }

    pub fn change(&mut self, number: usize) -> &mut Issue {
        let issue = &mut self.issues[number - 1];
        issue.revision += 1;
        issue
    }

    pub fn living(&self) -> impl Iterator<Item = &Issue> {
        self.issues.iter().filter(|issue| !issue.is_deleted)
    }

    pub fn children(&self, number: usize) -> Vec<&Issue> {
        self.living().filter(|issue| issue.parent == Some(number)).collect()
    }

    pub fn is_barred(&self, state: &str) -> bool {
        self.barred_states.iter().any(|barred| barred.eq_ignore_ascii_case(state))
    }

    /// The rows from `start`, and where the next page starts if there is one.
    pub fn page<T>(&self, rows: Vec<T>, start: usize, asked: usize) -> (Vec<T>, Option<usize>) {
        let size = asked.min(self.page_rows.unwrap_or(asked));
        let next = Some(start + size).filter(|next| *next < rows.len());
        (rows.into_iter().skip(start).take(size).collect(), next)
    }

    fn take(
        &mut self,
        mut call: Call,
        answer: impl Fn(&Call, &mut Self) -> Reply,
    ) -> Option<(Reply, Option<Receiver<()>>)> {
        let mut delay = None;
        let due = self.mishaps.iter().position(|(pattern, _)| !self.is_down && call.is(pattern));
        let reply = match due.map(|index| self.mishaps.remove(index).1) {
            None if self.is_down => Some(Reply::saying(503, "Service Unavailable")),
            None => Some(answer(&call, self)),
            Some(Mishap::Answer(reply)) => Some(reply),
            Some(Mishap::Delay(until)) => {
                delay = Some(until);
                Some(answer(&call, self))
            }
            Some(Mishap::LoseRequest) => None,
            Some(Mishap::AsStranger) => {
                let before: Vec<_> = self.issues.iter().map(|issue| issue.comments.len()).collect();
                answer(&call, self);
                let added = self.issues.iter_mut().zip(before).flat_map(|(issue, count)| &mut issue.comments[count..]);
                added.for_each(|comment| comment.author = "stranger".to_owned());
                None
            }
            Some(Mishap::LoseAnswer) => {
                answer(&call, self);
                None
            }
        };
        call.status = reply.as_ref().map_or(0, |reply| reply.status);
        self.calls.push(call);
        Some((reply?, delay))
    }
}

/// Returns the server's URL.
pub fn serve(answer: impl Fn(&Call, &mut Desk) -> Reply + Send + Sync + 'static) -> (String, Arc<Mutex<Desk>>) {
    let (desk, answer) = (Arc::new(Mutex::new(Desk::default())), Arc::new(answer));
    let shared = Arc::clone(&desk);
    let url = http::serve(move |mut stream| {
        let call = Call::new(Request::read(&mut BufReader::new(&stream))?);
        let (Reply { status, headers, body }, delay) = shared.lock().unwrap().take(call, &*answer)?;
        delay.map(|until| until.recv());
        let body = if body.is_null() { String::new() } else { body.to_string() };
        let head = format!("HTTP/1.1 {status} X\r\nConnection: close\r\n{headers}Content-Length: {}", body.len());
        stream.write_all(format!("{head}\r\n\r\n{body}").as_bytes()).ok()
    });
    (url, desk)
}
