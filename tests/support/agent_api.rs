//! As much of Anthropic's Messages and OpenAI's Responses as the real `claude` and `codex` need. Every reply takes 100
//! fresh tokens, 40 from the cache and 10 into it, and gives 20.

use std::io::{BufReader, Write};
use std::sync::{Arc, Mutex};
use std::time::{SystemTime, UNIX_EPOCH};

use serde_json::{Value, json};

use super::http::{Request, serve};

pub const KEY: &str = "sk-made-up-0123456789";

pub enum Move {
    /// A shell command.
    Run(&'static str),
    /// A file and its content, by the program's own tool for that.
    Write(String, &'static str),
    Say(&'static str),
    /// A subscription's limit, for this many seconds.
    Cap(u64),
    NoCredit,
}

pub struct AgentApi {
    pub url: String,
    requests: Arc<Mutex<Vec<String>>>,
}

impl AgentApi {
    /// Makes the moves in order, and then refuses.
    pub fn start(moves: Vec<Move>) -> Self {
        let (requests, moves) = (Arc::new(Mutex::new(Vec::new())), Arc::new(moves));
        let seen = Arc::clone(&requests);
        let url = serve(move |stream| {
            let mut reader = BufReader::new(&stream);
            loop {
                let (status, headers, body) = respond(&Request::read(&mut reader)?, &moves, &mut seen.lock().unwrap());
                write!(&stream, "HTTP/1.1 {status} -\r\n{headers}content-length: {}\r\n\r\n{body}", body.len()).ok()?;
            }
        });
        Self { url, requests }
    }

    /// Their bodies.
    pub fn requests(&self) -> Vec<String> {
        self.requests.lock().unwrap().clone()
    }
}

fn respond(request: &Request, moves: &[Move], seen: &mut Vec<String>) -> (u16, String, String) {
    let error = |status, headers: String, error: Value| {
        (status, headers + "content-type: application/json\r\n", json!({ "type": "error", "error": error }).to_string())
    };
    let plain =
        |status, kind: &str, words: &str| error(status, String::new(), json!({ "type": kind, "message": words }));
    let is_claude = match (request.method.as_str(), request.path.split('?').next()) {
        ("POST", Some("/v1/messages")) => true,
        ("POST", Some("/v1/responses")) => false,
        // Codex tries a WebSocket first.
        ("GET", Some("/v1/responses")) => return plain(426, "invalid_request_error", "use HTTP"),
        _ => return plain(404, "not_found_error", "no such path"),
    };
    if request.bearer() != KEY && request.header("x-api-key") != KEY {
        return plain(401, "authentication_error", "invalid x-api-key");
    }
    let (next, id) = (moves.get(seen.len()), format!("id_{}", seen.len()));
    seen.push(String::from_utf8_lossy(&request.body).into_owned());
    let events = match next {
        None => return plain(400, "invalid_request_error", "the test expects no more requests"),
        Some(Move::NoCredit) if is_claude => {
            return plain(400, "invalid_request_error", "Your credit balance is too low");
        }
        Some(Move::NoCredit) => return plain(429, "insufficient_quota", "You exceeded your current quota"),
        Some(Move::Cap(seconds)) => {
            let ends = SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs() + seconds;
            let limit = ["status: rejected", "representative-claim: five_hour", &format!("reset: {ends}")];
            let headers = limit.map(|header| format!("anthropic-ratelimit-unified-{header}\r\n")).concat();
            let kind = if is_claude { "rate_limit_error" } else { "usage_limit_reached" };
            return error(429, headers, json!({ "type": kind, "message": "limit", "resets_at": ends }));
        }
        Some(next) if is_claude => message(next, &id),
        Some(next) => response(next, &id),
    };
    let lines = events.iter().map(|event| format!("event: {}\ndata: {event}\n\n", event["type"].as_str().unwrap()));
    (200, "content-type: text/event-stream\r\n".to_owned(), lines.collect())
}

fn message(next: &Move, id: &str) -> Vec<Value> {
    let tool = |name, input: Value| {
        let delta = json!({ "type": "input_json_delta", "partial_json": input.to_string() });
        (json!({ "type": "tool_use", "id": id, "name": name, "input": {} }), delta, "tool_use")
    };
    let (block, delta, stop_reason) = match next {
        Move::Run(command) => tool("Bash", json!({ "command": command })),
        Move::Write(path, content) => tool("Write", json!({ "file_path": path, "content": format!("{content}\n") })),
        Move::Say(text) => {
            (json!({ "type": "text", "text": "" }), json!({ "type": "text_delta", "text": text }), "end_turn")
        }
        Move::Cap(_) | Move::NoCredit => unreachable!(),
    };
    let usage = json!({ "input_tokens": 100, "cache_read_input_tokens": 40, "cache_creation_input_tokens": 10, "output_tokens": 1 });
    let start = json!({ "id": id, "type": "message", "role": "assistant", "model": "claude-sonnet-5", "content": [], "usage": usage });
    vec![
        json!({ "type": "message_start", "message": start }),
        json!({ "type": "content_block_start", "index": 0, "content_block": block }),
        json!({ "type": "content_block_delta", "index": 0, "delta": delta }),
        json!({ "type": "content_block_stop", "index": 0 }),
        json!({ "type": "message_delta", "delta": { "stop_reason": stop_reason }, "usage": { "output_tokens": 20 } }),
        json!({ "type": "message_stop" }),
    ]
}

fn response(next: &Move, id: &str) -> Vec<Value> {
    let item = match next {
        Move::Run(command) => {
            let arguments = json!({ "cmd": command }).to_string();
            json!({ "type": "function_call", "call_id": id, "name": "exec_command", "arguments": arguments })
        }
        Move::Write(path, content) => {
            let patch = format!("*** Begin Patch\n*** Add File: {path}\n+{content}\n*** End Patch\n");
            json!({ "type": "custom_tool_call", "call_id": id, "name": "apply_patch", "input": patch })
        }
        Move::Say(text) => {
            json!({ "type": "message", "role": "assistant", "id": id, "content": [{ "type": "output_text", "text": text }] })
        }
        Move::Cap(_) | Move::NoCredit => unreachable!(),
    };
    let cached = json!({ "cached_tokens": 40, "cache_write_tokens": 10 });
    let usage =
        json!({ "input_tokens": 150, "input_tokens_details": cached, "output_tokens": 20, "total_tokens": 170 });
    vec![
        json!({ "type": "response.created", "response": { "id": id } }),
        json!({ "type": "response.output_item.done", "item": item }),
        json!({ "type": "response.completed", "response": { "id": id, "usage": usage } }),
    ]
}
