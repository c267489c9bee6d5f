//! Tools, their calls and their results: how a request holds them, and what the real services refuse.

use std::collections::HashSet;

use serde_json::Value;

use super::rules::Rules;

/// Ends the id of a call that followed reasoning, so that the gateway needs no memory to demand the reasoning back.
const REASONED: &str = "_reasoned";

#[derive(Clone, Debug)]
pub struct ToolResult {
    pub text: String,
    /// `None` in OpenAI's API, which has no such flag.
    pub is_error: Option<bool>,
}

pub fn call_id(turn: usize, at: usize, has_reasoned: bool) -> String {
    format!("call_{turn}_{at}{}", if has_reasoned { REASONED } else { "" })
}

pub fn signature(thought: &str) -> String {
    thought.bytes().rev().map(|byte| format!("{byte:02x}")).collect()
}

pub fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

/// Of a string or a list of blocks.
pub fn text(content: &Value) -> String {
    content.as_str().into_iter().chain(list(content).iter().filter_map(|block| block["text"].as_str())).collect()
}

pub fn results(messages: &[Value]) -> Vec<ToolResult> {
    let of_tool = messages.iter().filter(|message| message["role"] == "tool").map(|message| (message, None));
    let blocks = messages.iter().flat_map(|message| of_type(message, "tool_result"));
    let all = of_tool.chain(blocks.map(|block| (block, Some(block["is_error"] == true))));
    all.map(|(result, is_error)| ToolResult { text: text(&result["content"]), is_error }).collect()
}

fn of_type<'a>(message: &'a Value, kind: &'a str) -> impl Iterator<Item = &'a Value> {
    list(&message["content"]).iter().filter(move |block| block["type"] == kind)
}

fn is_name(name: &Value) -> bool {
    let is_allowed = |it: char| it.is_ascii_alphanumeric() || it == '_' || it == '-';
    name.as_str().is_some_and(|name| (1..=64).contains(&name.len()) && name.chars().all(is_allowed))
}

fn are_unique<'a>(mut values: impl Iterator<Item = &'a Value>) -> bool {
    let mut seen = HashSet::new();
    values.all(|value| value.as_str().is_some_and(|text| !text.is_empty() && seen.insert(text)))
}

fn has_reasoned(call: &Value) -> bool {
    call["id"].as_str().is_some_and(|id| id.ends_with(REASONED))
}

fn is_declared(tool: &Value, schema: &str) -> bool {
    let properties = &tool[schema]["properties"];
    let is_property = |name: &Value| name.as_str().is_some_and(|name| properties[name].is_object());
    is_name(&tool["name"])
        && tool.get("description").is_none_or(Value::is_string)
        && tool[schema]["type"] == "object"
        && properties.is_object()
        && list(&tool[schema]["required"]).iter().all(is_property)
}

pub fn chat_rules(body: &Value) -> Rules {
    let (tools, messages) = (list(&body["tools"]), list(&body["messages"]));
    let is_function = |tool: &Value| tool["type"] == "function" && is_declared(&tool["function"], "parameters");
    let is_filled = |member: Option<&Value>| member.is_none_or(|it| !list(it).is_empty());
    let mut rules = vec![
        (is_filled(body.get("tools")), "Invalid 'tools': empty array"),
        (tools.iter().all(is_function), "Invalid schema for function"),
        (are_unique(tools.iter().map(|tool| &tool["function"]["name"])), "Duplicate function name"),
        (
            messages.last().is_none_or(|last| last["role"] != "assistant"),
            "The last message must not be the assistant's",
        ),
    ];
    for exchange in messages.chunk_by(|_, next| next["role"] == "tool") {
        let (message, results) = (&exchange[0], &exchange[1..]);
        let calls = list(&message["tool_calls"]);
        let is_answer = |result: &Value| calls.iter().any(|call| call["id"] == result["tool_call_id"]);
        let is_answered = |call: &Value| results.iter().filter(|it| it["tool_call_id"] == call["id"]).count() == 1;
        let is_well_formed = |call: &Value| {
            let arguments = call["function"]["arguments"].as_str().and_then(|it| serde_json::from_str(it).ok());
            let has_object = arguments.is_some_and(|it: Value| it.is_object());
            call["type"] == "function" && is_name(&call["function"]["name"]) && has_object
        };
        rules.extend([
            (
                message["role"] != "tool" && results.iter().all(is_answer),
                "Messages with role 'tool' must be a response to a preceding message with 'tool_calls'",
            ),
            (
                calls.iter().all(is_answered),
                "'tool_calls' must be followed by one tool message for each 'tool_call_id'",
            ),
            (is_filled(message.get("tool_calls")), "Invalid 'tool_calls': empty array"),
            (calls.iter().all(is_well_formed), "Invalid tool call: its arguments must be a JSON object in a string"),
            (are_unique(calls.iter().map(|call| &call["id"])), "Duplicate value for 'tool_call_id'"),
            (results.iter().all(|it| !text(&it["content"]).is_empty()), "A tool message must have content"),
            (
                message["role"] != "assistant" || !calls.is_empty() || !text(&message["content"]).is_empty(),
                "An assistant message must have either content or tool_calls",
            ),
            (
                !calls.iter().any(has_reasoned) || message["reasoning_content"].is_string(),
                "The `reasoning_content` in the thinking mode must be passed back to the API",
            ),
        ]);
    }
    rules
}

pub fn messages_rules(body: &Value) -> Rules {
    let (tools, messages) = (list(&body["tools"]), list(&body["messages"]));
    let all = |kind| messages.iter().flat_map(move |message| of_type(message, kind));
    let is_well_formed = |call: &Value| is_name(&call["id"]) && is_name(&call["name"]) && call["input"].is_object();
    let is_signed = |block: &Value| block["thinking"].as_str().is_some_and(|it| block["signature"] == signature(it));
    let mut rules = vec![
        (tools.iter().all(|tool| is_declared(tool, "input_schema")), "tools: input_schema is invalid"),
        (are_unique(tools.iter().map(|tool| &tool["name"])), "tools: Tool names must be unique"),
        (!tools.is_empty() || all("tool_use").count() == 0, "Requests with `tool_use` blocks must define `tools`"),
        (all("tool_use").all(is_well_formed), "tool_use.input: Input should be a valid dictionary"),
        (are_unique(all("tool_use").map(|call| &call["id"])), "`tool_use` ids must be unique"),
        (all("thinking").all(is_signed), "Invalid `signature` in `thinking` block"),
        (
            all("tool_result").all(|it| it["is_error"] != true || !text(&it["content"]).is_empty()),
            "tool_result: content cannot be empty if `is_error` is true",
        ),
        (messages.last().is_none_or(|last| last["role"] == "user"), "The conversation must end with a user message"),
    ];
    for (at, message) in messages.iter().enumerate() {
        let blocks = list(&message["content"]);
        let before = at.checked_sub(1).map_or(&Value::Null, |before| &messages[before]);
        let asked: HashSet<_> = of_type(before, "tool_use").map(|call| &call["id"]).collect();
        let leading = blocks.iter().take_while(|block| block["type"] == "tool_result");
        let answered: HashSet<_> = leading.map(|result| &result["tool_use_id"]).collect();
        rules.extend([
            (
                message["content"].is_string() || !blocks.is_empty(),
                "messages: all messages must have non-empty content",
            ),
            (asked.is_subset(&answered), "`tool_use` ids were found without `tool_result` blocks immediately after"),
            (
                of_type(message, "tool_result").count() == asked.len(),
                "unexpected `tool_use_id` found in `tool_result` blocks",
            ),
            (
                !blocks.iter().any(has_reasoned) || blocks[0]["type"] == "thinking",
                "Expected `thinking` or `redacted_thinking`, but found `tool_use`",
            ),
            (
                blocks.last().is_none_or(|last| last["type"] != "thinking"),
                "The final block in an assistant message cannot be `thinking`",
            ),
        ]);
    }
    rules
}
