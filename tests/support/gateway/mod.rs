//! A model provider that refuses what OpenAI and Anthropic refuse, and otherwise answers from a script.

mod answer;
mod conversation;
mod png;
mod reading;
mod rules;

use std::collections::HashMap;
use std::io::{BufReader, Write};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use serde_json::Value;

use super::{World, http, wait_for};
pub use answer::Answer;
pub use conversation::ToolResult;
pub use png::png;

pub const KEY: &str = "sk-test-0123456789";

#[derive(Clone, Copy, PartialEq)]
enum Api {
    Chat,
    Messages,
    Generations,
    Edits,
}

#[derive(Clone, Debug)]
pub struct Call {
    pub path: String,
    pub model: String,
    /// How many calls for this model came earlier.
    pub nth: usize,
    pub system: String,
    /// The text of the user's first message, or an image's prompt.
    pub prompt: String,
    /// The names of those offered.
    pub tools: Vec<String>,
    /// How many messages of the assistant's it holds.
    pub turn: usize,
    /// Those since the assistant's last message.
    pub results: Vec<ToolResult>,
    pub all_results: Vec<ToolResult>,
    /// The user's latest text after the first message, or nothing.
    pub remark: String,
    pub images: Vec<Vec<u8>>,
    /// A form's text fields are here too, as strings.
    pub body: Value,
    /// By their names in lower case.
    pub headers: HashMap<String, String>,
    pub at: Instant,
}

pub struct Gateway {
    pub url: String,
    calls: Arc<Mutex<Vec<Call>>>,
}

impl World {
    /// The script may block. It is not asked about a call that breaks the API's rules, though that is recorded.
    pub fn gateway(&mut self, script: impl Fn(&Call) -> Answer + Send + Sync + 'static) -> Gateway {
        let (calls, script) = (Arc::new(Mutex::new(Vec::new())), Arc::new(script));
        let recorded = Arc::clone(&calls);
        let url = http::serve(move |stream| {
            let mut reader = BufReader::new(&stream);
            loop {
                let response = respond(&http::Request::read(&mut reader)?, &recorded, &*script)?;
                (&stream).write_all(&response).ok()?;
            }
        });
        self.set_env("CONDUIT_BASE_URL", &format!("{url}/v1"));
        self.set_env("CONDUIT_API_KEY", KEY);
        self.set_env("ANTHROPIC_BASE_URL", &url);
        self.set_env("ANTHROPIC_API_KEY", KEY);
        Gateway { url, calls }
    }
}

impl Gateway {
    pub fn calls(&self) -> Vec<Call> {
        self.calls.lock().unwrap().clone()
    }

    /// Of each call, in order.
    pub fn models(&self) -> Vec<String> {
        self.calls.lock().unwrap().iter().map(|call| call.model.clone()).collect()
    }

    #[track_caller]
    pub fn await_calls(&self, n: usize) -> Vec<Call> {
        wait_for("calls to a model", || Some(self.calls()).filter(|calls| calls.len() >= n))
    }
}

/// `None` to hang up.
fn respond(request: &http::Request, calls: &Mutex<Vec<Call>>, script: &dyn Fn(&Call) -> Answer) -> Option<Vec<u8>> {
    let api = match (request.method.as_str(), request.path.as_str()) {
        ("POST", "/v1/chat/completions") => Some(Api::Chat),
        ("POST", "/v1/messages") => Some(Api::Messages),
        ("POST", "/v1/images/generations") => Some(Api::Generations),
        ("POST", "/v1/images/edits") => Some(Api::Edits),
        _ => None,
    };
    let (mut call, attachments) = reading::read(request);
    {
        let mut calls = calls.lock().unwrap();
        call.nth = calls.iter().filter(|earlier| earlier.model == call.model).count();
        calls.push(call.clone());
    }
    let Some(api) = api else {
        let words = format!("Invalid URL ({} {})", request.method, request.path);
        return rules::refusal(Api::Chat, 404, &words).render(Api::Chat, &call);
    };
    rules::broken(api, request, &call, &attachments).unwrap_or_else(|| script(&call)).render(api, &call)
}

impl Call {
    /// Of a field that is a string in a form, and a number or a boolean in JSON.
    fn field(&self, name: &str) -> Option<String> {
        self.body.get(name).map(|value| value.as_str().map_or_else(|| value.to_string(), str::to_owned))
    }

    fn image_count(&self) -> usize {
        self.field("n").map_or(1, |count| count.parse().unwrap_or(0))
    }

    fn streams(&self) -> bool {
        self.field("stream").is_some_and(|stream| stream == "true")
    }
}
