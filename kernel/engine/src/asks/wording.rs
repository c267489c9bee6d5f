//! How an ask is put.

use conduit_store::{Ask, Body, Button, Choice, Question, Resolution};

pub(super) const WHICH_ONE: &str =
    "More than one question is open in this thread, and that fits several. Which one do you mean? Use its buttons.";

const QUOTED_CHARS_MAX: usize = 200;

fn how_to_answer(question: &Question) -> String {
    match &question.candidates {
        Some(all) => {
            format!("Use a button, or reply with a number from 1 to {}, a label, or `= something else`.", all.len())
        }
        None => "Use a button, or reply `approve`, or `reject: what should change`.".to_owned(),
    }
}

pub(super) fn hint(question: &Question) -> String {
    format!("I could not tell what you chose. {}", how_to_answer(question))
}

pub(crate) fn describe(resolution: &Resolution) -> String {
    let quoted = |text: &str| text.chars().take(QUOTED_CHARS_MAX).collect::<String>();
    match resolution {
        Resolution::Answered { choice: Choice::Candidate(candidate), .. } => {
            format!("“{}” was chosen", quoted(&candidate.label))
        }
        Resolution::Answered { choice: Choice::Other(text), .. } => format!("“{}” was chosen", quoted(text)),
        Resolution::Answered { choice: Choice::Approve, .. } => "approved".to_owned(),
        Resolution::Answered { choice: Choice::Reject(None), .. } => "rejected".to_owned(),
        Resolution::Answered { choice: Choice::Reject(Some(note)), .. } => format!("rejected (“{}”)", quoted(note)),
        Resolution::TimedOut => "nobody answered in time".to_owned(),
        Resolution::Withdrawn => "the work was stopped or replaced, so no answer is needed".to_owned(),
    }
}

pub(crate) fn body(ask: &Ask, escalated: bool, has_queue: bool) -> Body {
    let question = &ask.question;
    let labels =
        question.candidates.as_ref().map_or(vec!["Approve".to_owned(), "Reject".to_owned()], |_| super::options(ask));
    let listed = labels.iter().zip(1..).filter(|_| question.candidates.is_some());
    let list: String = listed.map(|(label, number)| format!("\n{number}. {label}")).collect();
    let lead = if escalated { "Nobody has answered this in time.\n" } else { "" };
    let mut body = Body::saying(format!("{lead}{}{list}", question.text.trim()));
    match &ask.resolution {
        None => {
            let queue = if has_queue { " Newer requests are waiting behind this question." } else { "" };
            body.footer = format!("{}{queue}", how_to_answer(question));
            let button = |(label, number)| Button { label, value: format!("pick:{}:{number}", ask.token) };
            body.buttons = labels.into_iter().zip(1..).map(button).collect();
        }
        Some(resolution @ Resolution::Answered { by, .. }) => {
            let operator = if by.is_none() { " an operator" } else { "" };
            (body.footer, body.person) = (format!("Settled: {} by{operator}", describe(resolution)), by.clone());
        }
        Some(resolution) => body.footer = format!("Closed: {}.", describe(resolution)),
    }
    body
}
