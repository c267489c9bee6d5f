//! What a script answers, and how each API words it.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use super::conversation::{call_id, signature};
use super::{Api, Call};

const REFUSAL: &str = "I cannot help with that.";
/// Few, so that even a short text is streamed in several pieces.
const DELTA_CHARS: usize = 5;

#[derive(Clone)]
enum Content {
    Text(String),
    Image(Vec<u8>),
    Error(u16, Value),
    HangUp,
}

#[derive(Clone, Copy, PartialEq)]
enum Ending {
    Complete,
    Truncated,
    Refused,
}

#[derive(Clone)]
pub struct Answer {
    content: Content,
    /// Each one's name, and its arguments as the model wrote them.
    calls: Vec<(String, String)>,
    thought: Option<String>,
    ending: Ending,
    headers: String,
    /// Input and output.
    tokens: Option<(u64, u64)>,
    /// Read and written.
    cached: (u64, u64),
}

impl Answer {
    fn of(content: Content) -> Self {
        Self {
            content,
            calls: Vec::new(),
            thought: None,
            ending: Ending::Complete,
            headers: String::new(),
            tokens: Some((100, 20)),
            cached: (0, 0),
        }
    }

    pub fn text(text: impl Into<String>) -> Self {
        Self::of(Content::Text(text.into()))
    }

    /// A model's text that is this JSON.
    pub fn json(value: Value) -> Self {
        Self::text(value.to_string())
    }

    /// Calls of these tools with these arguments, all in one reply.
    pub fn tools(calls: &[(&str, Value)]) -> Self {
        calls.iter().fold(Self::text(""), |answer, (name, arguments)| answer.and_raw_tool(name, &arguments.to_string()))
    }

    /// A call whose arguments need not be JSON.
    pub fn raw_tool(name: &str, arguments: &str) -> Self {
        Self::text("").and_raw_tool(name, arguments)
    }

    pub fn and_raw_tool(mut self, name: &str, arguments: &str) -> Self {
        self.calls.push((name.to_owned(), arguments.to_owned()));
        self
    }

    /// Reasons first. A request that sends the reply's calls back without the reasoning is refused.
    pub fn thinking(self, thought: &str) -> Self {
        Self { thought: Some(thought.to_owned()), ..self }
    }

    /// As many copies as were asked for.
    pub fn image(bytes: Vec<u8>) -> Self {
        Self::of(Content::Image(bytes))
    }

    /// The body is sent as it is, whatever the status.
    pub fn error(status: u16, body: Value) -> Self {
        Self::of(Content::Error(status, body))
    }

    pub fn hang_up() -> Self {
        Self::of(Content::HangUp)
    }

    pub fn header(self, name: &str, value: impl std::fmt::Display) -> Self {
        Self { headers: format!("{}{name}: {value}\r\n", self.headers), ..self }
    }

    pub fn usage(self, input: u64, output: u64) -> Self {
        Self { tokens: Some((input, output)), ..self }
    }

    /// In addition to the input.
    pub fn cached(self, read: u64, write: u64) -> Self {
        Self { cached: (read, write), ..self }
    }

    pub fn no_usage(self) -> Self {
        Self { tokens: None, ..self }
    }

    pub fn truncated(self) -> Self {
        Self { ending: Ending::Truncated, ..self }
    }

    pub fn refused(self) -> Self {
        Self { ending: Ending::Refused, ..self }
    }

    /// The whole response, or `None` to hang up.
    pub(super) fn render(&self, api: Api, call: &Call) -> Option<Vec<u8>> {
        assert!(self.calls.is_empty() || !call.tools.is_empty(), "the script calls a tool, but none was offered");
        let (whole, events) = match (&self.content, api) {
            (Content::HangUp, _) => return None,
            (Content::Error(status, body), _) => return Some(self.document(*status, body)),
            (_, Api::Generations | Api::Edits) if self.ending == Ending::Refused => {
                let words = "Your request was rejected by the safety system.";
                let error =
                    json!({"message": words, "type": "image_generation_user_error", "code": "moderation_blocked"});
                return Some(self.document(400, &json!({"error": error})));
            }
            (Content::Text(text), Api::Chat) => self.completion(text, call),
            (Content::Text(text), Api::Messages) => self.message(text, call),
            (Content::Image(bytes), Api::Generations | Api::Edits) => self.images(bytes, api, call),
            _ => panic!("the script's answer is not of a kind that {} gives", call.path),
        };
        Some(if call.streams() { self.stream(&events, api) } else { self.document(200, &whole) })
    }

    fn head(&self, status: u16, content_type: &str, framing: &str) -> String {
        format!("HTTP/1.1 {status} \r\nContent-Type: {content_type}\r\n{framing}\r\n{}\r\n", self.headers)
    }

    fn document(&self, status: u16, body: &Value) -> Vec<u8> {
        let body = body.to_string();
        (self.head(status, "application/json", &format!("Content-Length: {}", body.len())) + &body).into_bytes()
    }

    fn stream(&self, events: &[Value], api: Api) -> Vec<u8> {
        let events = events.iter().map(|event| match event["type"].as_str() {
            Some(name) => format!("event: {name}\ndata: {event}\n\n"),
            None => format!("data: {event}\n\n"),
        });
        let chunks = events.chain((api == Api::Chat).then(|| "data: [DONE]\n\n".to_owned())).chain([String::new()]);
        let chunks: String = chunks.map(|chunk| format!("{:x}\r\n{chunk}\r\n", chunk.len())).collect();
        (self.head(200, "text/event-stream", "Transfer-Encoding: chunked") + &chunks).into_bytes()
    }

    fn openai_usage(&self, input_name: &str, output_name: &str) -> Option<Value> {
        let ((input, output), (read, write)) = (self.tokens?, self.cached);
        let input = input.saturating_add(read).saturating_add(write);
        Some(json!({
            input_name: input,
            format!("{input_name}_details"): {"cached_tokens": read, "cache_write_tokens": write},
            output_name: output,
            "total_tokens": input.saturating_add(output),
        }))
    }

    fn completion(&self, text: &str, call: &Call) -> (Value, Vec<Value>) {
        let (member, text, reason) = match self.ending {
            Ending::Complete => ("content", text, if self.calls.is_empty() { "stop" } else { "tool_calls" }),
            Ending::Truncated => ("content", text, "length"),
            Ending::Refused => ("refusal", REFUSAL, "stop"),
        };
        let usage = self.openai_usage("prompt_tokens", "completion_tokens");
        let mut message = json!({"role": "assistant", "content": null, "refusal": null});
        let tool_call = |at, name, arguments| {
            let id = call_id(call.turn, at, self.thought.is_some());
            json!({"id": id, "type": "function", "function": {"name": name, "arguments": arguments}})
        };
        if !text.is_empty() || self.calls.is_empty() {
            message[member] = text.into();
        }
        if !self.calls.is_empty() {
            let calls = self.calls.iter().enumerate();
            message["tool_calls"] = calls.map(|(at, (name, arguments))| tool_call(at, name, &**arguments)).collect();
        }
        if let Some(thought) = &self.thought {
            message["reasoning_content"] = thought.as_str().into();
        }
        let choices = json!([{"index": 0, "message": message, "finish_reason": reason}]);
        let whole = json!({"object": "chat.completion", "model": call.model, "choices": choices, "usage": usage});

        let chunk = |choices, usage| json!({"object": "chat.completion.chunk", "choices": choices, "usage": usage});
        let delta = |delta, reason| chunk(json!([{"index": 0, "delta": delta, "finish_reason": reason}]), None);
        let mut events = vec![delta(json!({"role": "assistant"}), None)];
        for (member, text) in [("reasoning_content", self.thought.as_deref().unwrap_or_default()), (member, text)] {
            events.extend(pieces(text).into_iter().map(|piece| delta(json!({member: piece}), None)));
        }
        for (at, (name, arguments)) in self.calls.iter().enumerate() {
            let rest = pieces(arguments).into_iter().map(|piece| json!({"function": {"arguments": piece}}));
            for mut piece in std::iter::once(tool_call(at, name, "")).chain(rest) {
                piece["index"] = at.into();
                events.push(delta(json!({"tool_calls": [piece]}), None));
            }
        }
        events.push(delta(json!({}), Some(reason)));
        if usage.is_some() && call.body["stream_options"]["include_usage"] == true {
            events.push(chunk(json!([]), usage));
        }
        (whole, events)
    }

    fn message(&self, text: &str, call: &Call) -> (Value, Vec<Value>) {
        let (text, reason) = match self.ending {
            Ending::Complete => (text, if self.calls.is_empty() { "end_turn" } else { "tool_use" }),
            Ending::Truncated => (text, "max_tokens"),
            Ending::Refused => ("", "refusal"),
        };
        let message = |content, reason, output_so_far: Option<u64>| {
            let usage = self.tokens.map(|(input, output)| {
                json!({
                    "input_tokens": input,
                    "cache_read_input_tokens": self.cached.0,
                    "cache_creation_input_tokens": self.cached.1,
                    "output_tokens": output_so_far.unwrap_or(output),
                })
            });
            json!({
                "type": "message", "role": "assistant", "model": call.model,
                "content": content, "stop_reason": reason, "usage": usage,
            })
        };
        let usage = self.tokens.map(|(_, output)| json!({"output_tokens": output}));
        let mut events = vec![
            json!({"type": "message_start", "message": message(json!([]), None, Some(1))}),
            json!({"type": "ping"}),
        ];
        let mut content = Vec::new();
        for (index, (whole, start, deltas)) in self.blocks(text, call).into_iter().enumerate() {
            content.push(whole);
            events.push(json!({"type": "content_block_start", "index": index, "content_block": start}));
            events.extend(deltas.iter().map(|it| json!({"type": "content_block_delta", "index": index, "delta": it})));
            events.push(json!({"type": "content_block_stop", "index": index}));
        }
        events.extend([
            json!({"type": "message_delta", "delta": {"stop_reason": reason}, "usage": usage}),
            json!({"type": "message_stop"}),
        ]);
        (message(content.into(), Some(reason), None), events)
    }

    /// Each one whole, as its stream starts it, and as the deltas that follow.
    fn blocks(&self, text: &str, call: &Call) -> Vec<(Value, Value, Vec<Value>)> {
        let deltas = |kind: &str, member: &str, text: &str| -> Vec<_> {
            pieces(text).into_iter().map(|piece| json!({"type": kind, member: piece})).collect()
        };
        let mut blocks = Vec::new();
        if let Some(thought) = self.thought.as_deref() {
            let block = |thought, signature| json!({"type": "thinking", "thinking": thought, "signature": signature});
            let mut pieces = deltas("thinking_delta", "thinking", thought);
            pieces.push(json!({"type": "signature_delta", "signature": signature(thought)}));
            blocks.push((block(thought, signature(thought)), block("", String::new()), pieces));
        }
        if !text.is_empty() || self.calls.is_empty() {
            let block = |text| json!({"type": "text", "text": text});
            blocks.push((block(text), block(""), deltas("text_delta", "text", text)));
        }
        for (at, (name, arguments)) in self.calls.iter().enumerate() {
            let id = call_id(call.turn, at, self.thought.is_some());
            let block = |input| json!({"type": "tool_use", "id": id, "name": name, "input": input});
            let input = serde_json::from_str(arguments).unwrap_or_else(|_| json!(arguments));
            blocks.push((block(input), block(json!({})), deltas("input_json_delta", "partial_json", arguments)));
        }
        blocks
    }

    fn images(&self, bytes: &[u8], api: Api, call: &Call) -> (Value, Vec<Value>) {
        let (encoded, usage) = (BASE64_STANDARD.encode(bytes), self.openai_usage("input_tokens", "output_tokens"));
        let whole = json!({"data": vec![json!({"b64_json": encoded}); call.image_count()], "usage": usage});
        let name = if api == Api::Edits { "image_edit.completed" } else { "image_generation.completed" };
        (whole, vec![json!({"type": name, "b64_json": encoded, "usage": usage}); call.image_count()])
    }
}

fn pieces(text: &str) -> Vec<String> {
    text.chars().collect::<Vec<_>>().chunks(DELTA_CHARS).map(String::from_iter).collect()
}
