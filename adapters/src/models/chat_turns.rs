//! Tool calls in OpenAI's chat completions: gathering those of a reply, and sending a turn back.

use conduit_engine::services::{ToolCall, Turn};
use serde_json::{Map, Value, json};

use super::calls::{append, arguments_text, or_placeholder, well_formed};

/// Members of a message or a call that servers want back: thought as text (DeepSeek, Kimi, vLLM), as signed blocks
/// (OpenRouter, LiteLLM), or as a signature alone (Gemini, and Gemini through LiteLLM).
const ECHOED_TEXTS: [&str; 2] = ["reasoning_content", "reasoning"];
const ECHOED_BLOCKS: [&str; 2] = ["reasoning_details", "thinking_blocks"];
const ECHOED_OF_CALLS: [&str; 2] = ["extra_content", "provider_specific_fields"];
/// Where a block of thought has its words.
const BLOCK_TEXTS: [&str; 3] = ["text", "summary", "thinking"];

pub(super) fn messages(turn: &Turn) -> Vec<Value> {
    let reply = &turn.reply;
    let mut said = reply.echo["message"].as_object().cloned().unwrap_or_default();
    let content = match reply.text.trim() {
        "" if !reply.tool_calls.is_empty() => Value::Null,
        _ => or_placeholder(&reply.text).into(),
    };
    said.extend([("role".to_owned(), "assistant".into()), ("content".to_owned(), content)]);
    if !reply.tool_calls.is_empty() {
        let calls = reply.tool_calls.iter().enumerate().map(|(at, call)| {
            let (name, arguments) = well_formed(call);
            let mut sent = Value::Object(reply.echo["calls"][at].as_object().cloned().unwrap_or_default());
            sent["id"] = call.id.as_str().into();
            sent["type"] = "function".into();
            sent["function"] = json!({"name": name, "arguments": arguments.to_string()});
            sent
        });
        said.insert("tool_calls".to_owned(), calls.collect());
    }
    let results = reply.tool_calls.iter().zip(&turn.results).map(
        |(call, result)| json!({"role": "tool", "tool_call_id": call.id, "content": or_placeholder(&result.text)}),
    );
    let has_remark = !turn.remark.trim().is_empty() || turn.results.is_empty();
    let remark = has_remark.then(|| json!({"role": "user", "content": or_placeholder(&turn.remark)}));
    std::iter::once(Value::Object(said)).chain(results).chain(remark).collect()
}

/// What a reply holds besides its text.
#[derive(Default)]
pub(super) struct Gathered {
    calls: Vec<Call>,
    echo: Map<String, Value>,
}

#[derive(Default)]
struct Call {
    index: Option<u64>,
    id: String,
    name: String,
    arguments: String,
    echo: Map<String, Value>,
}

impl Call {
    /// Gemini numbers no call and some servers give all of them one number, while others repeat the name in each piece.
    fn is_followed_by(&self, piece: &Call) -> bool {
        let has_other_id = !piece.id.is_empty() && !self.id.is_empty() && piece.id != self.id;
        let is_whole = || serde_json::from_str::<Map<String, Value>>(&self.arguments).is_ok();
        !piece.name.is_empty() && !self.name.is_empty() && (has_other_id || (!piece.arguments.is_empty() && is_whole()))
    }
}

impl Gathered {
    pub fn add(&mut self, message: &Value, is_delta: bool) {
        for call in message["tool_calls"].as_array().into_iter().flatten() {
            self.add_call(call, is_delta);
        }
        for (name, value) in message.as_object().into_iter().flatten() {
            match value {
                Value::String(piece) if ECHOED_TEXTS.contains(&name.as_str()) => {
                    if let Value::String(text) = self.echo.entry(name).or_insert_with(|| "".into()) {
                        text.push_str(piece);
                    }
                }
                Value::Array(pieces) if ECHOED_BLOCKS.contains(&name.as_str()) && !pieces.is_empty() => {
                    if let Value::Array(blocks) = self.echo.entry(name).or_insert_with(|| json!([])) {
                        pieces.iter().for_each(|piece| add_block(blocks, piece, is_delta));
                    }
                }
                Value::Object(_) if name == "extra_content" => drop(self.echo.insert(name.clone(), value.clone())),
                _ => {}
            }
        }
    }

    fn add_call(&mut self, sent: &Value, is_delta: bool) {
        let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
        let echoed = ECHOED_OF_CALLS.into_iter().filter(|name| sent[name].is_object());
        let piece = Call {
            index: sent["index"].as_u64(),
            id: text(&sent["id"]),
            name: text(&sent["function"]["name"]),
            arguments: arguments_text(&sent["function"]["arguments"]),
            echo: echoed.map(|name| (name.to_owned(), sent[name].clone())).collect(),
        };
        let open = self.calls.iter_mut().rfind(|call| is_delta && piece.index.is_none_or(|it| call.index == Some(it)));
        match open.filter(|call| !call.is_followed_by(&piece)) {
            None => self.calls.push(piece),
            Some(call) => {
                if call.id.is_empty() {
                    call.id = piece.id;
                }
                if call.name.is_empty() {
                    call.name = piece.name;
                }
                call.arguments += &piece.arguments;
                call.echo.extend(piece.echo);
            }
        }
    }

    /// With the reply's `echo`.
    pub fn finish(self) -> (Vec<ToolCall>, Value) {
        let (calls, of_calls): (_, Vec<_>) = self
            .calls
            .into_iter()
            .map(|Call { id, name, arguments, echo, .. }| (ToolCall { id, name, arguments }, echo))
            .unzip();
        let has_echo = !self.echo.is_empty() || of_calls.iter().any(|echo| !echo.is_empty());
        (calls, if has_echo { json!({"message": self.echo, "calls": of_calls}) } else { Value::Null })
    }
}

/// A streamed block's signature comes last, and holds only for the whole of its text.
fn add_block(blocks: &mut Vec<Value>, piece: &Value, is_delta: bool) {
    let is_signed = |block: &Value| block["signature"].as_str().is_some_and(|signature| !signature.is_empty());
    let is_continued = |block: &&mut Value| {
        let has_words = BLOCK_TEXTS.iter().any(|name| block[name].is_string());
        is_delta && has_words && !is_signed(block) && block["type"] == piece["type"] && block["index"] == piece["index"]
    };
    let Some(block) = blocks.last_mut().filter(is_continued) else { return blocks.push(piece.clone()) };
    for (name, value) in piece.as_object().into_iter().flatten().filter(|(_, value)| !value.is_null()) {
        match value.as_str().filter(|_| BLOCK_TEXTS.contains(&name.as_str())) {
            // LiteLLM may repeat all the words beside the signature.
            Some(words) if is_signed(piece) && block[name] == words => {}
            Some(words) => append(block, name, words),
            None => block[name] = value.clone(),
        }
    }
}

#[cfg(test)]
mod tests {
    use conduit_engine::services::{Reply, ToolResult};

    use super::*;

    fn gathered(messages: &[Value], is_delta: bool) -> (Vec<ToolCall>, Value) {
        let mut gathered = Gathered::default();
        messages.iter().for_each(|message| gathered.add(message, is_delta));
        gathered.finish()
    }

    #[test]
    fn pieces_join_their_call_however_a_server_numbers_them() {
        let piece = |index: Option<u64>, id: &str, name: &str, arguments: Value| {
            let call = json!({"index": index, "id": id, "function": {"name": name, "arguments": arguments}});
            json!({"tool_calls": [call]})
        };
        let (first, second) = (Some(0), Some(1));
        let (open, close, object) = (json!(r#"{"a":"#), json!("1}"), json!({"a": 1}));
        for (pieces, ids) in [
            (
                vec![
                    piece(first, "x", "Read", json!(null)),
                    piece(second, "y", "Edit", open.clone()),
                    piece(first, "", "", open.clone()),
                    piece(second, "", "", close.clone()),
                    piece(first, "x", "Read", close.clone()),
                ],
                ["x", "y"],
            ),
            (vec![piece(first, "x", "Read", object.clone()), piece(first, "y", "Edit", object.clone())], ["x", "y"]),
            (
                vec![piece(None, "", "Read", object), piece(None, "", "Edit", open), piece(None, "", "", close)],
                ["", ""],
            ),
        ] {
            let call =
                |id: &str, name: &str| ToolCall { id: id.into(), name: name.into(), arguments: r#"{"a":1}"#.into() };
            assert_eq!(gathered(&pieces, true), (vec![call(ids[0], "Read"), call(ids[1], "Edit")], Value::Null));
        }
    }

    #[test]
    fn thought_and_signatures_go_back_whole_and_where_they_came_from() {
        let detail = |members: Value| json!({"reasoning_details": [members]});
        let signature = json!({"google": {"thought_signature": "g"}});
        let call = json!({"id": "x", "function": {"name": "Read", "arguments": "{"}, "extra_content": signature});
        let deltas = [
            json!({"reasoning_content": "a", "refusal": null}),
            json!({"reasoning_content": "b"}),
            detail(json!({"type": "reasoning.text", "text": "a", "signature": ""})),
            detail(json!({"type": "reasoning.text", "text": "b"})),
            detail(json!({"type": "reasoning.text", "signature": "s"})),
            detail(json!({"type": "reasoning.encrypted", "data": "e"})),
            json!({"thinking_blocks": [{"type": "thinking", "thinking": "a", "signature": ""}]}),
            json!({"thinking_blocks": [{"type": "thinking", "thinking": "a", "signature": ""}]}),
            json!({"thinking_blocks": [{"type": "thinking", "thinking": "aa", "signature": "t"}]}),
            json!({"tool_calls": [call]}),
        ];
        let (tool_calls, echo) = gathered(&deltas, true);
        let results = vec![ToolResult { text: String::new(), is_error: true }];
        let turn = Turn { reply: Reply { tool_calls, echo, ..Reply::default() }, results, remark: "Go on".into() };
        let expected = json!([
            {
                "role": "assistant", "content": null, "reasoning_content": "ab",
                "reasoning_details": [
                    {"type": "reasoning.text", "text": "ab", "signature": "s"},
                    {"type": "reasoning.encrypted", "data": "e"},
                ],
                "thinking_blocks": [{"type": "thinking", "thinking": "aa", "signature": "t"}],
                "tool_calls": [{
                    "id": "x", "type": "function", "function": {"name": "Read", "arguments": "{}"},
                    "extra_content": signature,
                }],
            },
            {"role": "tool", "tool_call_id": "x", "content": "(empty)"},
            {"role": "user", "content": "Go on"},
        ]);
        assert_eq!(Value::from(messages(&turn)), expected);
    }
}
