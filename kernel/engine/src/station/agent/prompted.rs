//! Tools for a model without function calling: they are described in the prompt, and calls are read from its text.

use conduit_flow::delimited;
use serde_json::{Value, json};

use crate::services::{ModelRequest, Reply, ToolCall, Turn};

const OPENING: &str = "<tool_call>";
const CLOSING: &str = "</tool_call>";

/// The same request, with nothing in it but text.
pub(super) fn flatten(request: &ModelRequest) -> ModelRequest {
    let mut flat = request.clone();
    flat.system += &format!(
        "\n\nTo call a tool, write {OPENING}{{\"name\": \"NAME\", \"arguments\": {{…}}}}{CLOSING} and wait for the result. \
         These are the tools:"
    );
    for tool in std::mem::take(&mut flat.tools) {
        let spec = json!({"name": tool.name, "description": tool.description, "parameters": tool.parameters});
        flat.system += &format!("\n{spec}");
    }
    for Turn { reply, results, remark } in &mut flat.turns {
        let told = reply.tool_calls.drain(..).zip(results.drain(..)).map(|(call, result)| {
            let outcome = if result.is_error { "Error from" } else { "Result of" };
            format!("{outcome} {}:\n{}\n\n", json!(call.name), delimited(&result.text.into()))
        });
        remark.insert_str(0, &told.collect::<String>());
    }
    flat
}

/// A call that cannot be read is kept, so that the model is told. What follows the last is dropped: a model that goes on
/// has made up the results.
pub(super) fn read_calls(reply: &mut Reply) {
    let (mut calls, mut end) = (Vec::new(), 0);
    while let Some(start) = reply.text[end..].find(OPENING).map(|at| end + at + OPENING.len()) {
        let mut values = serde_json::Deserializer::from_str(&reply.text[start..]).into_iter::<Value>();
        let call = values.next().and_then(Result::ok).unwrap_or_default();
        end = start + values.byte_offset();
        let next = reply.text[end..].find(OPENING).map_or(reply.text.len(), |at| end + at);
        end = reply.text[end..next].find(CLOSING).map_or(next, |at| end + at + CLOSING.len());
        calls.push(ToolCall {
            id: calls.len().to_string(),
            name: call["name"].as_str().unwrap_or_default().to_owned(),
            arguments: call["arguments"].as_str().map_or_else(|| call["arguments"].to_string(), str::to_owned),
        });
    }
    if !calls.is_empty() {
        reply.text.truncate(end);
    }
    reply.tool_calls = calls;
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn calls_are_read_whatever_their_arguments_hold() {
        let write =
            r#"<tool_call> {"name": "Write", "arguments": {"content": "</tool_call><tool_call>"}} </tool_call>"#;
        let text = format!(
            "First:\n{write}\n<tool_call>{{oops</tool_call><tool_call>{{\"name\": \"Read\"}}</tool_call>It says 4."
        );
        let mut reply = Reply { text, ..Reply::default() };
        read_calls(&mut reply);
        let calls: Vec<_> = reply.tool_calls.iter().map(|call| (&*call.name, &*call.arguments)).collect();
        assert_eq!(calls, [("Write", r#"{"content":"</tool_call><tool_call>"}"#), ("", "null"), ("Read", "null")]);
        assert!(reply.text.ends_with(CLOSING));
    }
}
