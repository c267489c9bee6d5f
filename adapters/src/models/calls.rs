//! What function calling needs in every API.

use std::collections::HashSet;

use conduit_engine::services::{ModelRequest, ToolCall, Turn};
use serde_json::{Value, json};

/// Sent in place of a blank reply or result, which the APIs refuse.
const NOTHING: &str = "(empty)";

pub(super) fn or_placeholder(text: &str) -> &str {
    if text.trim().is_empty() { NOTHING } else { text }
}

/// Whether a reply to this may be sent back in a later request.
pub(super) fn is_conversation(request: &ModelRequest) -> bool {
    !request.tools.is_empty() || !request.turns.is_empty()
}

/// OpenAI sends a string and Anthropic an object, and servers that imitate them send either.
pub(super) fn arguments_text(arguments: &Value) -> String {
    match arguments {
        Value::Null => String::new(),
        Value::String(text) => text.clone(),
        other => other.to_string(),
    }
}

/// As the call can be sent back. A server refuses a conversation that holds a malformed call, even one of its own.
pub(super) fn well_formed(call: &ToolCall) -> (String, Value) {
    let is_allowed = |it: char| it.is_ascii_alphanumeric() || it == '-';
    let name: String = call.name.chars().map(|it| if is_allowed(it) { it } else { '_' }).take(64).collect();
    let arguments = serde_json::from_str(&call.arguments).ok().filter(Value::is_object);
    (if name.is_empty() { "unnamed".to_owned() } else { name }, arguments.unwrap_or_else(|| json!({})))
}

/// Replaces an id that is missing, or that the conversation has used before.
pub(super) fn make_ids_unique(calls: &mut [ToolCall], turns: &[Turn]) {
    let mut used: HashSet<_> = turns.iter().flat_map(|turn| &turn.reply.tool_calls).map(|it| it.id.clone()).collect();
    let mut number = used.len();
    for call in calls {
        while call.id.is_empty() || !used.insert(call.id.clone()) {
            number += 1;
            // Nine letters and digits, as Mistral's models demand.
            call.id = format!("call{number:05}");
        }
    }
}

/// Joins a piece of a streamed block's member to what came before it.
pub(super) fn append(block: &mut Value, member: &str, piece: &str) {
    match block.as_object_mut().map(|block| block.entry(member).or_insert(Value::Null)) {
        Some(Value::String(text)) => text.push_str(piece),
        Some(other) => *other = piece.into(),
        None => {}
    }
}

#[cfg(test)]
mod tests {
    use conduit_engine::services::Reply;

    use super::*;

    fn call(id: &str, name: &str, arguments: &str) -> ToolCall {
        ToolCall { id: id.into(), name: name.into(), arguments: arguments.into() }
    }

    #[test]
    fn no_two_calls_of_a_conversation_share_an_id() {
        let reply = Reply { tool_calls: vec![call("call00002", "Read", "{}")], ..Reply::default() };
        let mut calls = ["a", "a", "", "call00002"].map(|id| call(id, "Read", "{}"));
        make_ids_unique(&mut calls, &[Turn { reply, results: vec![], remark: String::new() }]);
        assert_eq!(calls.map(|call| call.id), ["a", "call00003", "call00004", "call00005"]);
    }

    #[test]
    fn a_malformed_call_is_sent_back_well_formed() {
        assert_eq!(well_formed(&call("a", "Read", r#"{"path": "a"}"#)), ("Read".into(), json!({"path": "a"})));
        assert_eq!(well_formed(&call("a", "functions.Read", r#"{"path": "#)), ("functions_Read".into(), json!({})));
        assert_eq!(well_formed(&call("a", "", "[1]")), ("unnamed".into(), json!({})));
    }
}
