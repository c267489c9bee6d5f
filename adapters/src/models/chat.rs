//! OpenAI's chat completions, which most gateways and local servers also offer.

use base64::prelude::{BASE64_STANDARD, Engine};
use conduit_engine::services::{Ending, Fault, ModelRequest, Reply, Wanted};
use serde_json::{Value, json};

use super::chat_turns::{self, Gathered};
use super::exchange::Exchange;
use super::received::Gather;
use super::{text_of, usage, with_params};

pub(super) fn call(exchange: &Exchange) -> Result<Reply, Fault> {
    let request = exchange.request;
    let completion = Completion { wants_json: matches!(request.wanted, Wanted::Json), ..Completion::default() };
    exchange.post("chat/completions", completion, |post| post.json(&body(request)))
}

fn body(request: &ModelRequest) -> Value {
    let content = if request.images.is_empty() {
        json!(request.prompt)
    } else {
        let images = request.images.iter().map(|image| {
            let url = format!("data:{};base64,{}", image.media_type, BASE64_STANDARD.encode(&image.bytes));
            json!({"type": "image_url", "image_url": {"url": url}})
        });
        std::iter::once(json!({"type": "text", "text": request.prompt})).chain(images).collect()
    };
    let system = (!request.system.is_empty()).then(|| json!({"role": "system", "content": request.system}));
    let opening = system.into_iter().chain([json!({"role": "user", "content": content})]);
    let messages: Value = opening.chain(request.turns.iter().flat_map(chat_turns::messages)).collect();
    let mut body = json!({"model": request.model, "messages": messages});
    if !request.tools.is_empty() {
        let tools = request.tools.iter().map(|tool| {
            let function = json!({"name": tool.name, "description": tool.description, "parameters": tool.parameters});
            json!({"type": "function", "function": function})
        });
        body["tools"] = tools.collect();
    }
    if request.params.get("stream") == Some(&Value::Bool(true)) {
        body["stream_options"] = json!({"include_usage": true});
    }
    with_params(body, request)
}

#[derive(Default)]
struct Completion {
    wants_json: bool,
    text: String,
    reasoning: String,
    refusal: String,
    rest: Gathered,
    finish_reason: Option<String>,
    usage: Value,
}

impl Completion {
    /// Says whether the document has the first choice, which is the only one that is read.
    fn add(&mut self, document: &Value, member: &str) -> bool {
        if document["usage"].is_object() {
            self.usage = document["usage"].clone();
        }
        let mut choices = document["choices"].as_array().into_iter().flatten();
        let Some(choice) = choices.find(|choice| choice["index"].as_u64().unwrap_or(0) == 0) else { return false };
        let message = &choice[member];
        self.text += &text_of(&message["content"]);
        // Ollama, vLLM and OpenRouter call it `reasoning`, and some send both.
        self.reasoning += message["reasoning_content"].as_str().or(message["reasoning"].as_str()).unwrap_or_default();
        self.rest.add(message, member == "delta");
        let parts = message["content"].as_array().into_iter().flatten();
        self.refusal.extend(parts.chain([message]).filter_map(|part| part["refusal"].as_str()));
        if let Some(reason) = choice["finish_reason"].as_str().filter(|reason| !reason.is_empty()) {
            self.finish_reason = Some(reason.to_owned());
        }
        true
    }
}

impl Gather for Completion {
    fn whole(&mut self, document: &Value) -> bool {
        // A reply with no choice is still the API's, and may have been billed.
        self.add(document, "message") || document["choices"].is_array()
    }

    fn event(&mut self, event: &Value) -> bool {
        self.add(event, "delta") && self.finish_reason.is_some()
    }

    fn finish(self) -> Result<(Reply, Value), Fault> {
        let ending = match self.finish_reason.as_deref().unwrap_or_default() {
            _ if !self.refusal.is_empty() => Ending::Refused(self.refusal),
            // Gemini adds the filter's name.
            reason if reason.starts_with("content_filter") => {
                Ending::Refused(format!("the provider's filter stopped the reply ({reason})"))
            }
            "length" | "model_length" => Ending::Truncated,
            "error" => return Err(Fault::Unanswered("the provider failed part way through its reply".to_owned())),
            _ => Ending::Complete,
        };
        let (tool_calls, echo) = self.rest.finish();
        // Some servers take all of a thinking model's output for thought. Only JSON can be told from real thought.
        let is_in_reasoning =
            self.wants_json && ending == Ending::Complete && self.text.trim().is_empty() && tool_calls.is_empty();
        let text = if is_in_reasoning { self.reasoning } else { self.text };
        Ok((
            Reply { text, tool_calls, echo, ending, usage: usage::openai(&self.usage), ..Reply::default() },
            self.usage,
        ))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::models::received::summary;

    #[test]
    fn a_message_gives_its_text_and_ending() {
        let thought = json!({"content": "", "reasoning_content": "{}"});
        let parts =
            json!([{"type": "text", "text": "a"}, {"type": "thinking", "text": "x"}, {"type": "text", "text": "b"}]);
        for (message, reason, wants_json, expected) in [
            (json!({"content": "a", "refusal": null}), "stop", false, r#"Complete "a" None"#),
            (json!({"content": parts}), "stop", false, r#"Complete "ab" None"#),
            (json!({"content": null}), "length", false, r#"Truncated "" None"#),
            (json!({"content": null, "refusal": "no"}), "stop", false, r#"Refused("no") "" None"#),
            (json!({"content": [{"type": "refusal", "refusal": "no"}]}), "stop", false, r#"Refused("no")"#),
            (json!(null), "content_filter", false, "Refused"),
            (json!({"content": "a"}), "error", false, "Unanswered"),
            (thought.clone(), "stop", true, r#"Complete "{}""#),
            (thought.clone(), "stop", false, r#"Complete """#),
            (thought, "length", true, r#"Truncated """#),
        ] {
            let body = json!({"error": null, "choices": [{"message": message, "finish_reason": reason}]}).to_string();
            let summary = summary(&body, Completion { wants_json, ..Completion::default() });
            assert!(summary.starts_with(expected), "{body} gave {summary}");
        }
    }

    #[test]
    fn only_a_whole_reply_is_a_reply() {
        let delta =
            |index, text| format!("data: {}\n\n", json!({"choices": [{"index": index, "delta": {"content": text}}]}));
        let start = [delta(0, "a"), delta(1, "x"), delta(0, "b")].concat();
        let stop = "data: {\"choices\": [{\"finish_reason\": \"stop\"}], \"usage\": null}\n\n";
        let usage = "data: {\"choices\": [], \"usage\": {\"prompt_tokens\": 3, \"completion_tokens\": 2}}\n\n";
        for (body, expected) in [
            (format!("{start}{stop}{usage}data: [DONE]\n\n").as_str(), r#"Complete "ab" Some((3, 2))"#),
            (&format!("{start}{stop}"), r#"Complete "ab" None"#),
            (&start, "Unanswered"),
            (&format!("{start}data: [DONE]\n\n"), "Unanswered"),
            (&format!("{start}data: {{\"error\": {{\"code\": 502}}}}\n\n"), "Transient"),
            (r#"{"error": {"code": 402, "message": "pay"}}"#, "NoCredit"),
            (r#"{"choices": [{"error": {"code": 429}}]}"#, "RateLimited"),
            (r#"{"choices": [{"mess"#, "Unanswered"),
            ("\n \n", "Unanswered"),
            ("<!doctype html>", "Invalid"),
            (r#"{"status": "ok"}"#, "Invalid"),
            ("[]", "Invalid"),
        ] {
            let summary = summary(body, Completion::default());
            assert!(summary.starts_with(expected), "{body} gave {summary}");
        }
    }
}
