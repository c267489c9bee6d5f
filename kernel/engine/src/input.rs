//! What a pass is given: its input, and the events that it covers.

use std::io::{self, Write};

use conduit_store::{CoveredEvent, Millis, PassKey, Run, StoreError, Tx};
use serde_json::json;

const LISTED_EVENTS_MAX: usize = 50;
const LIST_BYTES_MAX: usize = 64 << 10;
const STAMPED_BYTES_MAX: usize = 100 << 10;

/// What was given by hand, or else the latest event's substrate. A keyed run's also says which events led to it.
pub(crate) fn pass_input(tx: &Tx, run: &Run, pass: PassKey) -> Result<Option<Vec<u8>>, StoreError> {
    if let Some(given) = tx.pass_input(pass)? {
        return Ok(Some(given));
    }
    let Some(mut input) = tx.pass_event_from_end(pass, 0)?.and_then(|latest| latest.substrate) else { return Ok(None) };
    let Some(key) = &run.run_key else { return Ok(Some(input)) };

    // A substrate is an object, and stays as it was received up to its closing brace.
    input.pop();
    let comma = if input.len() > 1 { "," } else { "" };
    input.extend(format!(r#"{comma}"run_key":{},"pass":{},"events":["#, json!(key), pass.number).bytes());
    let ending = |truncated| format!(r#"],"events_truncated":{truncated}}}"#);
    let mut room = STAMPED_BYTES_MAX.saturating_sub(input.len() + ending(false).len()).min(LIST_BYTES_MAX - 2);

    let mut listed = Vec::new();
    let truncated = loop {
        let Some(event) = tx.pass_event_from_end(pass, listed.len() as u32)? else { break false };
        let entry = entry(&event, 0);
        match room.checked_sub(entry.len() + 1).filter(|_| listed.len() < LISTED_EVENTS_MAX) {
            Some(left) => room = left,
            None => break true,
        }
        listed.push(entry);
    };
    listed.reverse();
    input.extend(listed.join(&b','));
    input.extend(ending(truncated).bytes());
    Ok(Some(input))
}

/// One line for each event, however many there are.
pub(crate) fn write_events<E: From<StoreError>>(
    tx: &Tx,
    pass: PassKey,
    out: &mut impl Write,
    on_error: impl Fn(io::Error) -> E,
) -> Result<(), E> {
    let started_at = tx.pass_get(pass)?.started_at;
    tx.pass_events_each(pass, |event| {
        let mut line = entry(&event, started_at);
        line.push(b'\n');
        out.write_all(&line).map_err(&on_error)
    })
}

fn entry(event: &CoveredEvent, fallback_time: Millis) -> Vec<u8> {
    let (id, received_at) = (json!(event.id), event.received_at.unwrap_or(fallback_time));
    let mut entry = format!(r#"{{"event_id":{id},"received_at":{received_at},"substrate":"#).into_bytes();
    // In valid JSON, a raw line break can only be spacing.
    let unbroken = |byte: &u8| if matches!(byte, b'\n' | b'\r') { b' ' } else { *byte };
    entry.extend(event.substrate.as_deref().unwrap_or(b"null").iter().map(unbroken));
    entry.push(b'}');
    entry
}
