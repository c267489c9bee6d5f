//! A message's body as Slack's text and blocks. Everything is measured after escaping, in UTF-16 units.

use conduit_store::Body;
use serde_json::{Value, json};

/// A section holds 3,000, and with the footer this stays under the 4,000 of an edit.
const TEXT_MAX: usize = 2_900;
const FOOTER_MAX: usize = 900;
const LABEL_CHARS_MAX: usize = 75;
/// With many buttons, longer labels would take the blocks past their total size.
const CROWDED_LABEL_CHARS_MAX: usize = 30;
const BUTTONS_IN_A_BLOCK: usize = 25;
const CUT_NOTICE: &str = "… (cut short)";
const FENCE: &str = "```";

fn entity(c: char) -> Option<&'static str> {
    [('&', "&amp;"), ('<', "&lt;"), ('>', "&gt;")]
        .into_iter()
        .find(|(special, _)| *special == c)
        .map(|(_, entity)| entity)
}

/// What could ping somebody or disguise a link.
fn escape(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
}

/// The longest start of `text` that fits in `room` once it is escaped.
fn head(text: &str, room: usize) -> &str {
    let mut used = 0;
    let over = text.char_indices().find(|(_, c)| {
        used += entity(*c).map_or(c.len_utf16(), str::len);
        used > room
    });
    over.map_or(text, |(at, _)| &text[..at])
}

fn cut(text: &str, room: usize) -> String {
    if head(text, room) == text {
        escape(text)
    } else {
        escape(head(text, room - CUT_NOTICE.chars().count())) + CUT_NOTICE
    }
}

pub(super) fn fitted(text: &str) -> String {
    cut(text, TEXT_MAX)
}

/// A bare text is split, at a line or else a word where that is possible. One with a footer is edited in place, and so
/// is cut instead.
fn parts(body: &Body) -> Vec<String> {
    if !body.footer.is_empty() {
        return vec![fitted(&body.text)];
    }
    let text = if body.is_markdown { from_markdown(&body.text) } else { body.text.clone() };
    let (mut rest, mut parts, mut in_code) = (text.as_str(), Vec::new(), false);
    while !rest.trim().is_empty() {
        let most = head(rest, TEXT_MAX);
        let gap = |separator| most.rfind(separator).filter(|at| most != rest && *at > most.len() / 2).map(|at| at + 1);
        let piece;
        (piece, rest) = rest.split_at(gap('\n').or_else(|| gap(' ')).unwrap_or(most.len()));
        // A code block that is split is closed, and opened again in the next part.
        let opening = if in_code { "```\n" } else { "" };
        in_code ^= piece.matches(FENCE).count() % 2 == 1;
        let closing = if in_code && !rest.is_empty() { FENCE } else { "" };
        parts.extend((!piece.trim().is_empty()).then(|| format!("{opening}{}{closing}", escape(piece))));
    }
    parts
}

pub fn part_count(body: &Body) -> usize {
    parts(body).len()
}

/// Headings and bold, which Slack spells differently. A link keeps its address in view.
fn from_markdown(text: &str) -> String {
    let mut in_code = false;
    let convert = |line: &str| {
        in_code ^= line.trim_start().starts_with(FENCE);
        let heading = line.trim_start_matches('#').strip_prefix(' ').filter(|_| line.starts_with('#'));
        match heading {
            _ if in_code => line.to_owned(),
            Some(heading) => format!("*{}*\n", heading.trim().replace("**", "")),
            None => {
                let spans = line.split('`').enumerate();
                let span = |(index, span): (usize, &str)| {
                    if index % 2 == 0 && span.matches("**").count() % 2 == 0 {
                        span.replace("**", "*")
                    } else {
                        span.to_owned()
                    }
                };
                spans.map(span).collect::<Vec<_>>().join("`")
            }
        }
    };
    text.split_inclusive('\n').map(convert).collect()
}

/// The fallback text, and the blocks as JSON.
pub(super) fn render(body: &Body, part: usize, marker: &str) -> (String, String) {
    let mrkdwn = |text: &str| json!({ "type": "mrkdwn", "text": text, "verbatim": true });
    let mut text = parts(body).into_iter().nth(part).filter(|text| !text.trim().is_empty()).unwrap_or("…".to_owned());
    let mut blocks = vec![json!({ "type": "section", "block_id": marker, "text": mrkdwn(&text) })];
    if !body.footer.is_empty() {
        let person = body.person.as_deref().map(|id| format!(" <@{}>", cut(id, 40))).unwrap_or_default();
        let footer = cut(&body.footer, FOOTER_MAX) + &person;
        blocks.push(json!({ "type": "context", "elements": [mrkdwn(&footer)] }));
        text = format!("{text}\n{footer}");
    }
    let label_max = if body.buttons.len() > BUTTONS_IN_A_BLOCK { CROWDED_LABEL_CHARS_MAX } else { LABEL_CHARS_MAX };
    for row in body.buttons.chunks(BUTTONS_IN_A_BLOCK) {
        let button = |(index, button): (usize, &conduit_store::Button)| {
            let fits = head(&button.label, label_max) == button.label;
            let label = if fits { escape(&button.label) } else { escape(head(&button.label, label_max - 1)) + "…" };
            let text = json!({ "type": "plain_text", "text": label });
            json!({ "type": "button", "action_id": format!("b{index}"), "value": button.value, "text": text })
        };
        blocks.push(json!({ "type": "actions", "elements": row.iter().enumerate().map(button).collect::<Value>() }));
    }
    (text, Value::from(blocks).to_string())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_is_measured_after_escaping_and_never_cut_inside_an_entity() {
        assert_eq!(fitted("<!channel> & co"), "&lt;!channel&gt; &amp; co");
        assert_eq!(fitted(&"&".repeat(580)), "&amp;".repeat(580));
        assert_eq!(fitted(&"&".repeat(581)), "&amp;".repeat(577) + CUT_NOTICE);
    }

    #[test]
    fn a_long_text_is_split_whole_and_its_code_blocks_stay_closed() {
        let text = format!("intro\n```\n{}```\n{}", "let a = 1;\n".repeat(400), "🎉".repeat(2000));
        let parts = parts(&Body::saying(&text));
        assert!(parts.iter().all(|part| part.encode_utf16().count() <= 3000 && part.matches(FENCE).count() % 2 == 0));
        assert_eq!(parts.concat().replace("``````\n", ""), text);
    }

    #[test]
    fn markdown_is_respelt_outside_code() {
        assert_eq!(
            from_markdown("## Title\n**a** `**b**` 2**3\n```\n# c\n```\n"),
            "*Title*\n*a* `**b**` 2**3\n```\n# c\n```\n"
        );
    }
}
