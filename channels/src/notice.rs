//! What a message says outside a chat, where there is no thread to give it context and no button to answer it.

use conduit_adapters::notice::{Kind, Notice};
use conduit_engine::asks;
use conduit_flow::{Purpose, sha256_hex};
use conduit_store::{Body, Message, StoreError, Tx, now};

pub(crate) fn of_message(tx: &Tx, message: &Message) -> Result<Notice, StoreError> {
    if message.run_id.is_none() {
        let Body { text, footer, .. } = &message.body;
        return Ok(Notice { id: id(message), at: message.created_at, note: footer.clone(), ..of_service(text) });
    }
    let (run, body) = (tx.run_get(message.pass.run)?, &message.body);
    let ask = message.ask.as_deref().map(|token| tx.ask_find(token)).transpose()?.flatten();
    let kind = match (message.purpose, &ask) {
        (Purpose::Status, Some(_)) => Kind::AskClosed,
        (_, Some(_)) => Kind::AskOpened,
        (Purpose::Status | Purpose::Errand, None) => Kind::Status,
        (Purpose::Alerts, None) => Kind::Alert,
        (Purpose::Delivery, None) => Kind::Delivery,
        (Purpose::Hitl, None) => Kind::AskAttachment,
    };
    let open = ask.as_ref().filter(|_| kind == Kind::AskOpened);
    let note = match open {
        Some(ask) => {
            let choices = if ask.question.candidates.is_some() { "NUMBER" } else { "approve (or reject)" };
            format!("Answer with: {} {choices}", asks::reply_command(&ask.correlation_id))
        }
        None => format!("{} {}", body.footer, body.person.as_deref().unwrap_or_default()).trim().to_owned(),
    };
    let (pass, state) = body.pass_state.clone().unzip();
    Ok(Notice {
        id: id(message),
        kind,
        at: message.created_at,
        follows: tx.message_first_posted(message)?.map(|first| first.id),
        file: body.file.clone(),
        flow: Some(run.flow.to_string()),
        run_id: Some(run.id.to_string()),
        run_key: run.run_key,
        pass: pass.or(Some(message.pass.number)),
        text: body.text.clone(),
        note,
        state,
        options: open.map(asks::options),
        correlation_id: ask.map(|ask| ask.correlation_id),
    })
}

pub(crate) fn id(message: &Message) -> String {
    format!("msg_{}", message.marker)
}

/// An alert that belongs to no run.
pub(crate) fn of_service(text: &str) -> Notice {
    let at = now();
    let id = format!("msg_{}", &sha256_hex(format!("{at}/{text}"))[..32]);
    Notice { id, kind: Kind::Alert, at, text: text.to_owned(), ..Notice::default() }
}
