//! What the real services refuse.

use serde_json::{Value, json};

use super::reading::{Attachment, blocks};
use super::{Answer, Api, Call, KEY, conversation};
use crate::support::http::Request;

const BREAKPOINTS_MAX: usize = 4;
const IMAGES_MAX: usize = 10;
const MESSAGES_FIELDS: &str = "model messages max_tokens system stream temperature top_p top_k stop_sequences metadata \
    thinking tools tool_choice output_config service_tier cache_control";
/// With how such a file starts. The last cannot be edited.
const FORMATS: [(&str, &[u8]); 4] =
    [("image/png", b"\x89PNG"), ("image/jpeg", b"\xff\xd8\xff"), ("image/webp", b"RIFF"), ("image/gif", b"GIF8")];

/// Whether each holds, and what is said if it does not.
pub type Rules = Vec<(bool, &'static str)>;

pub fn broken(api: Api, request: &Request, call: &Call, attachments: &[Attachment]) -> Option<Answer> {
    let key = if api == Api::Messages { request.header("x-api-key") } else { request.bearer() };
    if key != KEY {
        // As some gateways do, it repeats the key in full.
        return Some(refusal(api, 401, &format!("Incorrect API key provided: {key}")));
    }
    let content_type = if api == Api::Edits { "multipart/form-data" } else { "application/json" };
    let mut rules = vec![
        (request.header("content-type").starts_with(content_type), "Unsupported content type"),
        (call.body.is_object(), "The body of the request could not be parsed"),
        (!call.model.is_empty(), "model: Field required"),
        (attachments.iter().all(|it| !it.bytes.is_empty()), "Invalid base64 image data"),
    ];
    rules.extend(match api {
        Api::Chat => [chat(call, attachments), conversation::chat_rules(&call.body)].concat(),
        Api::Messages => [messages(call, attachments), conversation::messages_rules(&call.body)].concat(),
        Api::Generations | Api::Edits => images(api, call, attachments),
    });
    rules.into_iter().find(|(holds, _)| !holds).map(|(_, words)| refusal(api, 400, words))
}

pub fn refusal(api: Api, status: u16, words: &str) -> Answer {
    let body = match (api, status) {
        (Api::Messages, 401) => json!({"type": "error", "error": {"type": "authentication_error", "message": words}}),
        (Api::Messages, _) => json!({"type": "error", "error": {"type": "invalid_request_error", "message": words}}),
        _ => {
            let code = (status == 401).then_some("invalid_api_key");
            json!({"error": {"message": words, "type": "invalid_request_error", "param": null, "code": code}})
        }
    };
    Answer::error(status, body)
}

fn has_roles(call: &Call, roles: &[&str]) -> bool {
    let is_known = |message: &Value| roles.iter().any(|role| message["role"] == *role);
    call.body["messages"].as_array().is_some_and(|messages| !messages.is_empty() && messages.iter().all(is_known))
}

fn is_text_or(block: &Value, other: &str) -> bool {
    block["type"] == other || (block["type"] == "text" && block["text"].is_string())
}

fn is_as_declared(attachment: &Attachment, formats: &[(&str, &[u8])]) -> bool {
    formats
        .iter()
        .any(|(media_type, start)| attachment.media_type == *media_type && attachment.bytes.starts_with(start))
}

fn chat(call: &Call, attachments: &[Attachment]) -> Rules {
    let asks_for_json = call.body["response_format"]["type"] == "json_object";
    let mentions_json = format!("{} {}", call.system, call.prompt).to_lowercase().contains("json");
    vec![
        (has_roles(call, &["system", "developer", "user", "assistant", "tool"]), "Invalid value for 'messages'"),
        (call.body.get("system").is_none(), "Unrecognized request argument supplied: system"),
        (blocks(&call.body, "user").iter().all(|it| is_text_or(it, "image_url")), "Invalid type of content part"),
        (attachments.iter().all(|it| it.media_type.starts_with("image/")), "Invalid MIME type"),
        (
            call.body["stream_options"].is_null() || call.streams(),
            "'stream_options' is only allowed when 'stream' is enabled",
        ),
        (!asks_for_json || mentions_json, "'messages' must contain the word 'json' to use 'json_object'"),
    ]
}

fn messages(call: &Call, attachments: &[Attachment]) -> Rules {
    let user = blocks(&call.body, "user");
    let given = [blocks(&call.body, "system"), user.clone()].concat();
    let all = [given.clone(), blocks(&call.body, "assistant")].concat();
    let marks: Vec<_> =
        all.iter().filter_map(|block| block.get("cache_control")).chain(call.body.get("cache_control")).collect();
    let mut fields = call.body.as_object().into_iter().flatten().map(|(name, _)| name);
    let is_blank = |block: &Value| block["text"].as_str().is_some_and(|text| text.trim().is_empty());
    vec![
        (
            call.headers.get("anthropic-version").is_some_and(|it| it == "2023-06-01"),
            "anthropic-version: header is required",
        ),
        (call.body["max_tokens"].as_u64() > Some(0), "max_tokens: Field required"),
        (fields.all(|name| MESSAGES_FIELDS.split(' ').any(|known| known == name)), "Extra inputs are not permitted"),
        (has_roles(call, &["user", "assistant"]), "messages: roles must be \"user\" or \"assistant\""),
        (!user.is_empty(), "messages: all messages must have non-empty content"),
        (
            given.iter().all(|block| is_text_or(block, "image") || block["type"] == "tool_result"),
            "messages: unknown type of content block",
        ),
        (!all.iter().any(is_blank), "text content blocks must contain non-whitespace text"),
        (marks.iter().all(|mark| mark["type"] == "ephemeral"), "cache_control.type: Input should be 'ephemeral'"),
        (marks.len() <= BREAKPOINTS_MAX, "A maximum of 4 blocks with cache_control may be provided"),
        (attachments.iter().all(|it| is_as_declared(it, &FORMATS)), "Image does not match the provided media type"),
    ]
}

fn images(api: Api, call: &Call, attachments: &[Attachment]) -> Rules {
    let is_gpt = call.model.contains("gpt-image");
    let is_one_of = |name, allowed: &[&str]| call.field(name).is_none_or(|value| allowed.contains(&value.as_str()));
    let is_named_well = |it: &Attachment| it.place == "image[]" || (it.place == "image" && attachments.len() == 1);
    vec![
        (!call.prompt.is_empty(), "Missing required parameter: 'prompt'"),
        ((1..=IMAGES_MAX).contains(&call.image_count()), "Invalid 'n': expected an integer from 1 to 10"),
        (call.model != "dall-e-3" || call.image_count() == 1, "You must provide n=1 for this model"),
        (!is_gpt || call.field("response_format").is_none(), "Unknown parameter: 'response_format'"),
        (is_gpt || call.field("output_format").is_none(), "Unknown parameter: 'output_format'"),
        (is_one_of("response_format", &["url", "b64_json"]), "Invalid value for 'response_format'"),
        (is_one_of("output_format", &["png", "jpeg", "webp"]), "Invalid value for 'output_format'"),
        (api != Api::Edits || !attachments.is_empty(), "Missing required parameter: 'image'"),
        (attachments.iter().all(is_named_well), "Duplicate parameter: 'image'. Use the array syntax, 'image[]'"),
        (attachments.iter().all(|it| is_as_declared(it, &FORMATS[..3])), "Invalid file 'image': unsupported mimetype"),
    ]
}
