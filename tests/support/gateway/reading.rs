//! What a request asks, in whichever API it asks it.

use std::time::Instant;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use super::{Call, conversation};
use crate::support::http::Request;

pub struct Attachment {
    /// The type of its block, or the name of its field in a form.
    pub place: String,
    pub media_type: String,
    /// Empty if they could not be decoded.
    pub bytes: Vec<u8>,
}

pub fn read(request: &Request) -> (Call, Vec<Attachment>) {
    let (body, attachments) = match request.header("content-type").strip_prefix("multipart/form-data; boundary=") {
        Some(boundary) => form(&request.body, boundary).unwrap_or_default(),
        None => {
            let body: Value = serde_json::from_slice(&request.body).unwrap_or_default();
            let attachments = blocks(&body, "user").iter().filter_map(attachment).collect();
            (body, attachments)
        }
    };
    let messages = conversation::list(&body["messages"]);
    let mut said = messages.iter().filter(|it| it["role"] == "user").map(|it| conversation::text(&it["content"]));
    let prompt = said.next().unwrap_or_default();
    let remark = said.rfind(|text| !text.is_empty()).unwrap_or_default();
    let turns: Vec<_> = messages.split(|message| message["role"] == "assistant").collect();
    let names = conversation::list(&body["tools"]).iter().map(|tool| &tool.get("function").unwrap_or(tool)["name"]);
    let call = Call {
        path: request.path.clone(),
        model: body["model"].as_str().unwrap_or_default().to_owned(),
        nth: 0,
        system: conversation::text(&blocks(&body, "system").into()),
        prompt: body["prompt"].as_str().map_or(prompt, str::to_owned),
        tools: names.filter_map(Value::as_str).map(str::to_owned).collect(),
        turn: turns.len() - 1,
        results: conversation::results(turns[turns.len() - 1]),
        all_results: conversation::results(messages),
        remark,
        images: attachments.iter().map(|attachment| attachment.bytes.clone()).collect(),
        body,
        headers: request.headers.clone(),
        at: Instant::now(),
    };
    (call, attachments)
}

/// All that a role says, with a plain string as a text block. Anthropic's `system` is a member of the body.
pub fn blocks(body: &Value, role: &str) -> Vec<Value> {
    let messages = body["messages"].as_array().into_iter().flatten().filter(|message| message["role"] == role);
    let contents = body.get(role).filter(|_| role == "system").into_iter().chain(messages.map(|it| &it["content"]));
    contents
        .flat_map(|it| it.as_array().cloned().unwrap_or_else(|| vec![json!({"type": "text", "text": it})]))
        .collect()
}

fn attachment(block: &Value) -> Option<Attachment> {
    let (place, source) = (block["type"].as_str()?, &block["source"]);
    let found = match place {
        "image_url" => {
            block["image_url"]["url"].as_str().and_then(|url| url.strip_prefix("data:")?.split_once(";base64,"))
        }
        "image" => source["media_type"].as_str().zip(source["data"].as_str()).filter(|_| source["type"] == "base64"),
        _ => return None,
    };
    let (media_type, data) = found.unwrap_or_default();
    let bytes = BASE64_STANDARD.decode(data).unwrap_or_default();
    Some(Attachment { place: place.to_owned(), media_type: media_type.to_owned(), bytes })
}

fn form(body: &[u8], boundary: &str) -> Option<(Value, Vec<Attachment>)> {
    let (mut fields, mut files) = (json!({}), Vec::new());
    let mut rest = body.strip_prefix(format!("--{boundary}").as_bytes())?;
    while !rest.starts_with(b"--") {
        let (part, after) = split(rest, &format!("\r\n--{boundary}"))?;
        let (head, content) = split(part, "\r\n\r\n")?;
        let head = str::from_utf8(head).ok()?;
        let name = head.split_once("; name=\"")?.1.split_once('"')?.0;
        if head.contains("; filename=\"") {
            let media_type = head.lines().find_map(|line| line.strip_prefix("Content-Type: ")).unwrap_or_default();
            files.push(Attachment {
                place: name.to_owned(),
                media_type: media_type.to_owned(),
                bytes: content.to_vec(),
            });
        } else {
            fields[name] = str::from_utf8(content).ok()?.into();
        }
        rest = after;
    }
    Some((fields, files))
}

fn split<'a>(bytes: &'a [u8], separator: &str) -> Option<(&'a [u8], &'a [u8])> {
    let at = bytes.windows(separator.len()).position(|window| window == separator.as_bytes())?;
    Some((&bytes[..at], &bytes[at + separator.len()..]))
}
