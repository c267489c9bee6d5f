//! Tool calls in Anthropic's Messages API: reading those of a reply, and sending a turn back.

use conduit_engine::services::{Ending, ToolCall, Turn};
use serde_json::{Value, json};

use super::calls::{arguments_text, or_placeholder, well_formed};

/// Where the pieces of a streamed call's `input` are joined.
pub(super) const STREAMED_INPUT: &str = "partial_json";

pub(super) fn calls(blocks: &[Value]) -> Vec<ToolCall> {
    let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    let call = |block: &Value| {
        let input = block.get(STREAMED_INPUT).filter(|pieces| **pieces != "").unwrap_or(&block["input"]);
        ToolCall { id: text(&block["id"]), name: text(&block["name"]), arguments: arguments_text(input) }
    };
    blocks.iter().filter(|block| block["type"] == "tool_use").map(call).collect()
}

/// Thinking must go back unchanged and in its place, so a reply that has any keeps its layout, with a gap for each call.
pub(super) fn echo(blocks: &[Value], ending: &Ending) -> Value {
    let is_thought = |block: &Value| block["type"] == "thinking" || block["type"] == "redacted_thinking";
    let is_unsigned = |block: &Value| block["signature"].as_str().is_none_or(str::is_empty);
    let kept = blocks.iter().filter_map(|block| match block["type"].as_str()? {
        "thinking" if *ending != Ending::Complete && is_unsigned(block) => None,
        "tool_use" => Some(Value::Null),
        "text" => text_block(block["text"].as_str()?),
        _ => is_thought(block).then(|| block.clone()),
    });
    if blocks.iter().any(is_thought) { kept.collect() } else { Value::Null }
}

/// The assistant's message and the user's.
pub(super) fn messages(turn: &Turn) -> [Value; 2] {
    let reply = &turn.reply;
    let mut calls = reply.tool_calls.iter().map(|call| {
        let (name, input) = well_formed(call);
        json!({"type": "tool_use", "id": call.id, "name": name, "input": input})
    });
    let mut said: Vec<_> = match reply.echo.as_array() {
        Some(layout) => {
            layout.iter().filter_map(|it| if it.is_null() { calls.next() } else { Some(it.clone()) }).collect()
        }
        None => text_block(&reply.text).into_iter().collect(),
    };
    said.extend(calls);
    // A message may neither be empty nor end in thought.
    if said.last().is_none_or(|last| last["type"] != "text" && last["type"] != "tool_use") {
        said.extend(text_block(or_placeholder("")));
    }
    let results = reply.tool_calls.iter().zip(&turn.results).map(|(call, result)| {
        let content = or_placeholder(&result.text);
        json!({"type": "tool_result", "tool_use_id": call.id, "content": content, "is_error": result.is_error})
    });
    let remark = if turn.results.is_empty() { or_placeholder(&turn.remark) } else { &turn.remark };
    let answer: Value = results.chain(text_block(remark)).collect();
    [json!({"role": "assistant", "content": said}), json!({"role": "user", "content": answer})]
}

fn text_block(text: &str) -> Option<Value> {
    (!text.trim().is_empty()).then(|| json!({"type": "text", "text": text}))
}

#[cfg(test)]
mod tests {
    use conduit_engine::services::Reply;

    use super::*;

    fn sent_back(blocks: &[Value], ending: Ending) -> Value {
        let reply = Reply { tool_calls: calls(blocks), echo: echo(blocks, &ending), ..Reply::default() };
        messages(&Turn { reply, results: vec![], remark: "Go on".into() })[0]["content"].clone()
    }

    #[test]
    fn thinking_goes_back_in_its_place_unless_it_was_cut_short() {
        let signed = json!({"type": "thinking", "thinking": "a", "signature": "s"});
        let call = |id| json!({"type": "tool_use", "id": id, "name": "Read", "input": {"path": "a"}});
        let blocks = [signed.clone(), call("x"), json!({"type": "redacted_thinking", "data": "e"}), call("y")];
        assert_eq!(sent_back(&blocks, Ending::Complete), json!(blocks));

        let nothing = json!({"type": "text", "text": "(empty)"});
        let blocks =
            [signed.clone(), json!({"type": "text", "text": "\n"}), json!({"type": "thinking", "thinking": "b"})];
        assert_eq!(sent_back(&blocks, Ending::Truncated), json!([signed, nothing]));
        assert_eq!(sent_back(&[], Ending::Complete), json!([nothing]));
    }
}
