//! Anthropic's Messages API.

use std::collections::BTreeMap;

use base64::prelude::{BASE64_STANDARD, Engine};
use conduit_engine::services::{Ending, Fault, ModelRequest, Reply};
use serde_json::{Map, Value, json};

use super::anthropic_turns::{self, STREAMED_INPUT};
use super::calls::{append, is_conversation};
use super::exchange::Exchange;
use super::received::Gather;
use super::{text_of, usage, with_params};

const VERSION: &str = "2023-06-01";
/// The API has no default of its own.
const MAX_TOKENS_DEFAULT: u32 = 4096;
/// Room for a whole file, yet little enough to arrive within the ten minutes that a reply has when it is not streamed.
const MAX_TOKENS_WITH_TOOLS: u32 = 16384;
/// Of the four that a request may have. The system text and the prompt's stable start have the others.
const TURN_BREAKPOINTS: usize = 2;

pub(super) fn call(exchange: &Exchange) -> Result<Reply, Fault> {
    let path = if exchange.base_path().ends_with("/v1") { "messages" } else { "v1/messages" };
    let body = body(exchange.request)?;
    exchange.post(path, Message::default(), |post| post.header("anthropic-version", VERSION).json(&body))
}

fn body(request: &ModelRequest) -> Result<Value, Fault> {
    let mut content = text_blocks(&request.prompt, request.stable_bytes);
    content.extend(request.images.iter().map(|image| {
        let data = BASE64_STANDARD.encode(&image.bytes);
        json!({"type": "image", "source": {"type": "base64", "media_type": image.media_type, "data": data}})
    }));
    if content.is_empty() {
        return Err(Fault::Invalid("the prompt is blank; check the station's prompt and its inputs".to_owned()));
    }
    let mut messages = vec![json!({"role": "user", "content": content})];
    messages.extend(request.turns.iter().flat_map(anthropic_turns::messages));
    // A `cache_control` of the whole request marks its end already, and takes a breakpoint.
    if is_conversation(request) && !request.params.contains_key("cache_control") {
        mark_latest_turns(&mut messages);
    }
    let max_tokens = if is_conversation(request) { MAX_TOKENS_WITH_TOOLS } else { MAX_TOKENS_DEFAULT };
    let mut body = json!({"model": request.model, "max_tokens": max_tokens, "messages": messages});
    if !request.tools.is_empty() {
        let tools = request.tools.iter();
        body["tools"] = tools
            .map(|tool| json!({"name": tool.name, "description": tool.description, "input_schema": tool.parameters}))
            .collect();
    }
    let system = text_blocks(&request.system, request.system.len());
    if !system.is_empty() {
        body["system"] = system.into();
    }
    Ok(with_params(body, request))
}

/// The last mark writes the cache. The one before reads it, since the API looks back only twenty blocks by itself.
fn mark_latest_turns(messages: &mut [Value]) {
    for message in messages.iter_mut().rev().filter(|message| message["role"] == "user").take(TURN_BREAKPOINTS) {
        if let Some(last) = message["content"].as_array_mut().and_then(|blocks| blocks.last_mut()) {
            last["cache_control"] = json!({"type": "ephemeral"});
        }
    }
}

/// With the stable start marked for caching. The API refuses a blank block, so a blank part stays with the other.
fn text_blocks(text: &str, stable_bytes: usize) -> Vec<Value> {
    let plain = |text| json!({"type": "text", "text": text});
    let cached = |text| json!({"type": "text", "text": text, "cache_control": {"type": "ephemeral"}});
    let (stable, rest) = text.split_at(text.floor_char_boundary(stable_bytes));
    match (stable.trim(), rest.trim()) {
        ("", "") => vec![],
        ("", _) => vec![plain(text)],
        (_, "") => vec![cached(text)],
        _ => vec![cached(stable), plain(rest)],
    }
}

#[derive(Default)]
struct Message {
    /// By their indexes.
    blocks: BTreeMap<u64, Value>,
    ending: Option<Ending>,
    usage: Map<String, Value>,
}

impl Message {
    fn add(&mut self, index: u64, delta: &Value) {
        for (member, kind) in
            [("text", "text"), ("thinking", "thinking"), ("signature", "thinking"), (STREAMED_INPUT, "tool_use")]
        {
            if let Some(piece) = delta[member].as_str() {
                append(self.blocks.entry(index).or_insert_with(|| json!({"type": kind})), member, piece);
            }
        }
    }

    fn note(&mut self, stop: &Value, usage: &Value) {
        // A stream's counts are running totals, and a later event may leave out or null what an earlier one gave.
        let counts = usage.as_object().into_iter().flatten().filter(|(_, count)| !count.is_null());
        self.usage.extend(counts.map(|(name, count)| (name.clone(), count.clone())));
        self.ending = Some(match stop["stop_reason"].as_str() {
            None => return,
            // A paused turn is unfinished too, and nothing here continues one.
            Some("max_tokens" | "model_context_window_exceeded" | "pause_turn") => Ending::Truncated,
            Some("refusal") => Ending::Refused(
                stop["stop_details"]["explanation"].as_str().unwrap_or("the model declined to answer").to_owned(),
            ),
            Some(_) => Ending::Complete,
        });
    }
}

impl Gather for Message {
    fn whole(&mut self, document: &Value) -> bool {
        self.blocks.extend((0..).zip(document["content"].as_array().into_iter().flatten().cloned()));
        self.note(document, &document["usage"]);
        document["content"].is_array()
    }

    fn event(&mut self, event: &Value) -> bool {
        let index = event["index"].as_u64().unwrap_or_default();
        match event["type"].as_str().unwrap_or_default() {
            "message_start" => self.note(&Value::Null, &event["message"]["usage"]),
            "content_block_start" => drop(self.blocks.insert(index, event["content_block"].clone())),
            "content_block_delta" => self.add(index, &event["delta"]),
            "message_delta" => self.note(&event["delta"], &event["usage"]),
            _ => {}
        }
        self.ending.is_some()
    }

    fn finish(self) -> Result<(Reply, Value), Fault> {
        let (usage, ending) = (Value::Object(self.usage), self.ending.unwrap_or_default());
        let blocks: Vec<_> = self.blocks.into_values().collect();
        let (tool_calls, echo) = (anthropic_turns::calls(&blocks), anthropic_turns::echo(&blocks, &ending));
        let text = text_of(&blocks.into());
        Ok((Reply { text, tool_calls, echo, ending, usage: usage::anthropic(&usage), ..Reply::default() }, usage))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::models::received::summary;

    #[test]
    fn blocks_add_up_to_the_text_and_none_is_blank() {
        for (text, stable_bytes, expected) in [
            ("rules card", 6, &[("rules ", true), ("card", false)][..]),
            ("rules card", 0, &[("rules card", false)]),
            ("rules card", 99, &[("rules card", true)]),
            ("\n card", 2, &[("\n card", false)]),
            ("rules\n", 5, &[("rules\n", true)]),
            ("aéb", 2, &[("a", true), ("éb", false)]),
            (" \n", 1, &[]),
        ] {
            let blocks = text_blocks(text, stable_bytes);
            let blocks = blocks.iter().map(|it| (it["text"].as_str().unwrap(), it["cache_control"].is_object()));
            assert_eq!(blocks.collect::<Vec<_>>(), expected);
        }
    }

    #[test]
    fn every_stop_reason_has_an_ending() {
        for (reason, expected) in [
            ("end_turn", r#"Complete "a""#),
            ("stop_sequence", "Complete"),
            ("tool_use", "Complete"),
            ("max_tokens", "Truncated"),
            ("model_context_window_exceeded", "Truncated"),
            ("pause_turn", "Truncated"),
            ("refusal", "Refused"),
        ] {
            let content = json!([{"type": "thinking", "thinking": "x"}, {"type": "text", "text": "a"}]);
            let summary = summary(&json!({"content": content, "stop_reason": reason}).to_string(), Message::default());
            assert!(summary.starts_with(expected), "{reason} gave {summary}");
        }
    }

    #[test]
    fn a_stream_needs_its_stop_reason() {
        let start = [
            json!({"type": "message_start", "message": {"usage": {"input_tokens": 9, "output_tokens": 1}}}),
            json!({"type": "content_block_delta", "delta": {"type": "thinking_delta", "thinking": "x"}}),
            json!({"type": "content_block_delta", "index": 1, "delta": {"type": "text_delta", "text": "a"}}),
        ];
        let usage = json!({"input_tokens": null, "output_tokens": 5});
        let stop = json!({"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": usage});
        for (last, expected) in [
            (stop, r#"Complete "a" Some((9, 5))"#),
            (json!({"type": "ping"}), "Unanswered"),
            (json!({"type": "error", "error": {"type": "overloaded_error"}}), "Transient"),
        ] {
            let body: String = start.iter().chain([&last]).map(|event| format!("data: {event}\n\n")).collect();
            let summary = summary(&body, Message::default());
            assert!(summary.starts_with(expected), "{last} gave {summary}");
        }
    }
}
