//! Atlassian Document Format: a tree of JSON nodes, which is how Jira takes and gives text.

use serde_json::value::RawValue;
use serde_json::{Value, json};

use crate::markdown;

/// Only text and line breaks, so nothing in it is markup.
pub fn document(text: &str) -> Value {
    let lines: Vec<_> = markdown::lines(text).collect();
    let paragraph = |lines: &[String]| {
        let nodes = lines.iter().flat_map(|line| [json!({"type": "hardBreak"}), json!({"type": "text", "text": line})]);
        json!({"type": "paragraph", "content": nodes.skip(1).collect::<Vec<_>>()})
    };
    let paragraphs: Vec<_> = lines.split(String::is_empty).filter(|lines| !lines.is_empty()).map(paragraph).collect();
    json!({"type": "doc", "version": 1, "content": paragraphs})
}

/// As Markdown. It is parsed here and not with its issue, so that one nested too deeply spoils no listing.
pub fn text(document: &RawValue) -> String {
    let tree = serde_json::from_str(document.get());
    tree.map_or_else(|_| "[text that is nested too deeply to read]".to_owned(), |tree| render(&tree))
}

fn children(node: &Value) -> impl Iterator<Item = &Value> {
    node["content"].as_array().into_iter().flatten()
}

fn render(node: &Value) -> String {
    let attribute = |name: &str| node["attrs"][name].as_str().unwrap_or_default();
    let joined = |separator: &str| children(node).map(render).collect::<Vec<_>>().join(separator);
    let item = |bullet: &str, text: String| format!("{bullet}{}", indented(&text, &" ".repeat(bullet.len())));
    match node["type"].as_str().unwrap_or_default() {
        "text" => marked(node),
        "hardBreak" => "\n".to_owned(),
        "rule" => "---".to_owned(),
        "paragraph" | "decisionItem" | "caption" => joined(""),
        "heading" => {
            let level = node["attrs"]["level"].as_u64().unwrap_or(1).clamp(1, 6);
            format!("{} {}", "#".repeat(level as usize), joined(""))
        }
        "codeBlock" => format!("```{}\n{}\n```", attribute("language"), joined("")),
        "blockquote" => format!("> {}", indented(&joined("\n\n"), "> ")),
        "bulletList" => children(node).map(|it| item("- ", render(it))).collect::<Vec<_>>().join("\n"),
        "orderedList" => {
            let numbers = u64::from(node["attrs"]["order"].as_u64().map_or(1, |first| first as u32))..;
            children(node)
                .zip(numbers)
                .map(|(it, n)| item(&format!("{n}. "), render(it)))
                .collect::<Vec<_>>()
                .join("\n")
        }
        "taskItem" => item(if attribute("state") == "DONE" { "- [x] " } else { "- [ ] " }, joined("")),
        "listItem" | "taskList" | "decisionList" | "table" => joined("\n"),
        "tableRow" => format!("| {} |", joined(" | ").replace('\n', " ")),
        "mention" | "status" => attribute("text").to_owned(),
        "emoji" => node["attrs"]["text"].as_str().unwrap_or(attribute("shortName")).to_owned(),
        "inlineCard" | "blockCard" | "embedCard" => attribute("url").to_owned(),
        "date" => {
            let moment = attribute("timestamp").parse().ok().and_then(|ms| jiff::Timestamp::from_millisecond(ms).ok());
            moment.map(|moment| moment.strftime("%F").to_string()).unwrap_or_default()
        }
        "media" | "mediaInline" => format!("[{}]", format!("attachment {}", attribute("alt")).trim_end()),
        "expand" | "nestedExpand" => format!("{}\n\n{}", attribute("title"), joined("\n\n")).trim_start().to_owned(),
        _ => joined("\n\n"),
    }
}

fn indented(text: &str, margin: &str) -> String {
    text.replace('\n', &format!("\n{margin}"))
}

/// Only the marks that change what is meant.
fn marked(node: &Value) -> String {
    let text = node["text"].as_str().unwrap_or_default().to_owned();
    node["marks"].as_array().into_iter().flatten().fold(text, |text, mark| {
        match (mark["type"].as_str(), mark["attrs"]["href"].as_str()) {
            (Some("code"), _) => format!("`{text}`"),
            (Some("strike"), _) => format!("~~{text}~~"),
            (Some("link"), Some(href)) if href != text => format!("[{text}]({href})"),
            _ => text,
        }
    })
}

#[cfg(test)]
mod tests {
    use serde_json::value::to_raw_value;

    use super::*;

    fn node(kind: &str, attrs: Value, content: &[Value]) -> Value {
        json!({"type": kind, "attrs": attrs, "content": content})
    }

    #[test]
    fn a_document_reads_as_markdown() {
        let words = |text: &str| json!({"type": "text", "text": text});
        let plain = |kind: &str, content: &[Value]| node(kind, json!({}), content);
        let line = |text: &str| plain("paragraph", &[words(text)]);
        let link = json!({"type": "text", "text": "this", "marks": [{"type": "link", "attrs": {"href": "/a"}}]});
        let inner = plain("bulletList", &[plain("listItem", &[line("b")])]);
        let tree = plain(
            "doc",
            &[
                node("heading", json!({"level": 2}), &[words("Plan")]),
                plain("paragraph", &[node("mention", json!({"text": "@ops"}), &[]), words(" see "), link]),
                node("orderedList", json!({"order": 3}), &[plain("listItem", &[line("a"), inner])]),
                plain("taskList", &[node("taskItem", json!({"state": "DONE"}), &[words("c")])]),
                node("codeBlock", json!({"language": "sh"}), &[words("make\ntest")]),
                plain(
                    "table",
                    &[plain("tableRow", &[plain("tableCell", &[line("d")]), plain("tableCell", &[line("e")])])],
                ),
                plain("somethingNew", &[line("f")]),
            ],
        );
        let expected =
            "## Plan\n\n@ops see [this](/a)\n\n3. a\n   - b\n\n- [x] c\n\n```sh\nmake\ntest\n```\n\n| d | e |\n\nf";
        assert_eq!(text(&to_raw_value(&tree).unwrap()), expected);
    }

    #[test]
    fn what_is_written_reads_back_and_depth_is_no_danger() {
        assert_eq!(text(&to_raw_value(&document("*a*\r\n b\n\n\n@c\n")).unwrap()), "*a*\n b\n\n@c");
        let deep = format!("{}{}", r#"{"content":["#.repeat(100_000), "]}".repeat(100_000));
        assert!(text(&RawValue::from_string(deep).unwrap()).contains("too deeply"));
    }
}
