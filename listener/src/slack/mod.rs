//! Slack as a source. The socket, the port and the history only authenticate; from here on they are the same.

pub(crate) mod catch_up;
pub(crate) mod http;
pub(crate) mod socket;

use std::sync::Arc;

use conduit_adapters::slack::SlackError;
use conduit_adapters::slack::inbound::{self, Deed, Heard, SECRET_FIELDS, emoji_name, is_before};
use conduit_channels::Mode;
use conduit_engine::asks::{Gesture, GestureKind, Response};
use conduit_flow::json::Document;
use conduit_flow::{
    APP_TOKEN_VARIABLE, Chat, Event, EventIdRule, SIGNING_SECRET_VARIABLE, Selector, Trigger, sha256_hex,
};
use conduit_store::{ChatContext, Origin, Posted, Store, now};
use secrecy::{ExposeSecret, SecretString};
use serde_json::{Value, json};
use tokio::task::block_in_place;

use crate::reply::{Outcome, Receipt, Refusal};
use crate::writer::{Arrivals, Writer};
use crate::{ListenError, Shared, delivery};

const REFUSED: &str = "This conversation cannot take any more requests. Please start a new one.";
const NOT_ALLOWED: &str = "You are not among the people who may start this.";

/// The app tokens, or the signing secrets: those of the bindings, and the usual one, which brings answers and clicks
/// to flows that Slack does not start. With local channels, every binding is reached through the port.
pub(crate) fn credentials(shared: &Shared, for_sockets: bool) -> Vec<SecretString> {
    let (flows, is_live) = (shared.catalog.flows(), shared.settings.mode == Mode::Live);
    let mut all = Vec::new();
    for served in flows.values() {
        let chats = served.flow.ingress.iter().zip(&served.secrets);
        let wanted =
            chats.filter(|(binding, _)| binding.chat().is_some_and(|chat| (chat.by_socket && is_live) == for_sockets));
        all.extend(wanted.map(|(_, secret)| secret.clone()));
    }
    if is_live && shared.channels.slack().is_ok() {
        all.extend(crate::catalog::secret(
            &shared.settings,
            if for_sockets { APP_TOKEN_VARIABLE } else { SIGNING_SECRET_VARIABLE },
        ));
    }
    all
}

/// Whether anything from Slack can reach this listener.
pub(crate) fn is_heard(shared: &Shared) -> bool {
    !credentials(shared, true).is_empty() || !credentials(shared, false).is_empty()
}

/// Finds out who we are, once. While Slack is out of reach, an event's own word for it will do.
pub(crate) fn learn_identity(shared: &Shared, store: &mut Store) -> Result<(), ListenError> {
    let Some(slack) = shared.channels.slack().ok().filter(|_| is_heard(shared) && shared.identity.get().is_none())
    else {
        return Ok(());
    };
    let fact = format!("identity/{}", slack.fingerprint());
    match store.read(|tx| tx.fact(&fact))?.map_or_else(|| slack.identity(), Ok) {
        Ok(identity) => store.write(|tx| tx.fact_put(&fact, shared.identity.get_or_init(|| identity)))?,
        Err(error @ SlackError::Permanent(_)) => return Err(error.into()),
        Err(error) => tracing::warn!("Slack has not said who the bot is: {error}"),
    }
    Ok(())
}

pub(crate) struct Inbound<'a> {
    pub payload: Value,
    /// What authenticated it. `None` for history, which we asked for ourselves, and for what was deferred.
    pub via: Option<&'a SecretString>,
    /// It may be older than what has been posted since.
    pub is_late: bool,
}

/// Returns once all that the payload leads to is on the disk. For a command, returns what to answer it with.
pub(crate) async fn take(
    shared: &Arc<Shared>,
    writer: &Writer,
    mut inbound: Inbound<'_>,
) -> Result<Option<Value>, Refusal> {
    if let Some(fields) = inbound.payload.as_object_mut() {
        fields.retain(|name, _| !SECRET_FIELDS.contains(&name.as_str()));
    }
    if inbound.payload["type"] == "app_rate_limited" {
        tracing::warn!("Slack is dropping events, because there are more than it will send in an hour");
    }
    let Some(mut heard) = inbound::hear(&inbound.payload, shared.identity.get()) else { return Ok(None) };
    let (gesture, mut aside) = (gesture(&heard, inbound.is_late), None);
    let arrivals = arrivals(shared, &mut heard, &inbound, &mut aside)?;
    let (must_defer, arrivals) = (arrivals.is_none(), arrivals.unwrap_or_default());
    let is_command = matches!(heard.deed, Deed::Command { .. });
    if is_command && arrivals.is_empty() {
        aside.get_or_insert("No flow takes that command here.".to_owned());
    }
    if gesture.is_some() || !arrivals.is_empty() {
        let stored = writer.store(gesture, arrivals, None).await.inspect_err(|_| shared.catch_up.incur())?;
        let is_refusal = |receipt: &Receipt| matches!(receipt.outcome, Outcome::PassLimit | Outcome::RunNotAppendable);
        match stored.response {
            _ if stored.receipts.iter().any(is_refusal) => aside = Some(REFUSED.to_owned()),
            Response::Unrelated if must_defer => block_in_place(|| catch_up::defer(shared, &inbound.payload))?,
            Response::Unrelated => {}
            Response::Declined(why) => aside = Some(why),
            Response::Repeated | Response::Taken(_) => aside = None,
        }
    }
    if is_command {
        return Ok(aside.map(|text| json!({ "response_type": "ephemeral", "text": text })));
    }
    // History lists the same emoji each time it is read.
    if let Some(text) = aside.filter(|_| inbound.via.is_some() || !matches!(heard.deed, Deed::Reaction { .. })) {
        let shared = Arc::clone(shared);
        tokio::task::spawn_blocking(move || {
            let whisper = |slack: &conduit_adapters::slack::Slack| {
                slack.whisper(&heard.channel, heard.thread_ts.as_deref(), &heard.user, &text)
            };
            if let Err(error) = shared.channels.slack().and_then(whisper) {
                tracing::warn!("{:?} was not told {text:?}: {error}", heard.user);
            }
        });
    }
    Ok(None)
}

/// What it would be if it were an answer.
fn gesture(heard: &Heard, is_late: bool) -> Option<Gesture> {
    let at = |ts: &str| Posted { channel: heard.channel.clone(), id: ts.to_owned() };
    let (key, kind) = match &heard.deed {
        // Whoever sends a file wants it worked on, whatever the words are.
        Deed::Message { .. } if !heard.files.is_empty() => return None,
        Deed::Message { ts, mentions_us } => {
            let written = ts.clone();
            let older_than = Box::new(move |ask: &Posted| is_before(&written, &ask.id));
            (
                ts.clone(),
                GestureKind::Reply {
                    thread: at(heard.thread_ts.as_ref()?),
                    text: heard.text.clone(),
                    is_addressed: *mentions_us,
                    older_than,
                },
            )
        }
        Deed::Reaction { to_ts, emoji } => {
            (format!("{to_ts}/{emoji}"), GestureKind::Reaction { to: at(to_ts), emoji: emoji.clone() })
        }
        Deed::Click { value, at } => (format!("{at}/{value}"), GestureKind::Click { value: value.clone() }),
        Deed::Command { .. } => return None,
    };
    Some(Gesture {
        person: heard.user.clone(),
        is_outsider: heard.is_outsider,
        is_late,
        key: format!("{}/{}/{key}", heard.channel, heard.user),
        kind,
    })
}

/// Whether the deed is what the binding waits for, and if so, whether only as a follow-up in a conversation.
fn triggers(chat: &Chat, is_keyed: bool, heard: &Heard) -> Option<bool> {
    match (&heard.deed, &chat.trigger) {
        (Deed::Message { mentions_us: true, .. }, Trigger::Message | Trigger::Mention) => Some(false),
        (Deed::Message { .. }, _) if heard.thread_ts.is_some() => is_keyed.then_some(true),
        (Deed::Message { .. }, Trigger::Message) => Some(false),
        (Deed::Message { .. }, Trigger::Mention) => heard.is_direct().then_some(false),
        (Deed::Reaction { emoji, .. }, Trigger::Reaction(wanted)) => {
            wanted.as_ref().is_none_or(|it| emoji_name(it) == *emoji).then_some(false)
        }
        (Deed::Command { name, .. }, Trigger::Command(wanted)) => {
            wanted.as_ref().is_none_or(|it| it == name).then_some(false)
        }
        _ => None,
    }
}

/// `None` if Slack would have to be asked first, which would make the acknowledgement late.
fn arrivals(
    shared: &Shared,
    heard: &mut Heard,
    inbound: &Inbound,
    aside: &mut Option<String>,
) -> Result<Option<Arrivals>, Refusal> {
    let (mut arrivals, mut body) = (Arrivals::new(), None);
    // Only somebody who addressed us expects an answer, and only to one copy.
    let addressed =
        heard.is_direct() || matches!(heard.deed, Deed::Command { .. } | Deed::Message { mentions_us: true, .. });
    let expects_answer = addressed && inbound.payload["event"]["type"] != "app_mention" && !inbound.is_late;
    for served in shared.catalog.flows().values() {
        for (index, binding) in served.flow.ingress.iter().enumerate() {
            let Some(chat) = binding.chat() else { continue };
            let is_ours = inbound.via.is_none_or(|via| via.expose_secret() == served.secrets[index].expose_secret());
            let watches = match &served.channel_ids[index] {
                _ if heard.is_direct() && chat.direct_messages => true,
                Some(id) => *id == heard.channel,
                None => !chat.direct_messages,
            };
            let wanted = triggers(chat, !binding.run_key.is_empty(), heard).filter(|_| is_ours && watches);
            let Some(follows_up) = wanted.filter(|_| !arrivals.iter().any(|(taker, _)| taker.name == served.name))
            else {
                continue;
            };
            if !chat.audience().admits(&heard.user, heard.is_outsider) {
                *aside = expects_answer.then(|| NOT_ALLOWED.to_owned());
                continue;
            }
            if matches!(heard.deed, Deed::Reaction { .. }) && inbound.via.is_some() && shared.channels.slack().is_ok() {
                return Ok(None);
            }
            let text = match &body {
                Some(text) => text,
                None => body.insert(event_body(shared, heard, &inbound.payload)?),
            };
            let has_kind = |kinds: &Vec<String>| {
                heard.files.iter().any(|file| kinds.is_empty() || kinds.iter().any(|kind| file.is_of_kind(kind)))
            };
            let Ok(document) = Document::parse(text) else { continue };
            let event = Event { headers: &[], body: &document, received_at_ms: now() };
            if delivery::unwanted(binding, &event).is_some() {
                continue;
            }
            // A conversation that began with a file goes on without one.
            let lacks_file = !chat.require_files.as_ref().is_none_or(has_kind);
            let follows_up = follows_up || (lacks_file && heard.thread_ts.is_some() && !binding.run_key.is_empty());
            if lacks_file && !follows_up {
                let kinds = chat.require_files.iter().flatten().map(String::as_str).collect::<Vec<_>>().join(" or ");
                let kinds = if kinds.is_empty() { kinds } else { format!(" ({kinds})") };
                *aside = expects_answer.then(|| format!("Please send that again with a file attached{kinds}."));
                continue;
            }
            match delivery::arrival(served, binding, &event, event_id(&binding.event_id, heard, &event)) {
                Ok(mut arrival) => {
                    let attachments = heard.files.iter().map(|file| file.attachment.clone()).collect();
                    let written = ["ts", "event_ts"].iter().find_map(|key| inbound.payload["event"][key].as_str());
                    let written_at = written.and_then(inbound::micros).unwrap_or(0);
                    arrival.event.chat = Some(ChatContext { origin: origin(heard), written_at, attachments });
                    arrival.subject.iter_mut().for_each(|subject| subject.follows_up = follows_up);
                    arrivals.push((Arc::clone(served), arrival));
                }
                Err(why) => tracing::warn!(flow = %served.name, "a Slack event starts nothing: {why}"),
            }
        }
    }
    if !arrivals.is_empty() {
        *aside = None;
    }
    Ok(Some(arrivals))
}

fn origin(heard: &Heard) -> Origin {
    let own = match &heard.deed {
        Deed::Message { ts, .. } | Deed::Reaction { to_ts: ts, .. } => Some(ts.clone()),
        Deed::Click { .. } | Deed::Command { .. } => None,
    };
    Origin { channel: heard.channel.clone(), thread: heard.thread_ts.clone().or(own) }
}

/// The payload, with what a flow usually wants of it at the top. For a reaction, that is the message that it is on.
fn event_body(shared: &Shared, heard: &mut Heard, payload: &Value) -> Result<String, Refusal> {
    if let (Deed::Reaction { to_ts, .. }, Ok(slack)) = (&heard.deed, shared.channels.slack()) {
        match block_in_place(|| slack.message(&heard.channel, to_ts)) {
            Ok(found) => found.iter().for_each(|message| heard.take_content(message, "")),
            Err(error @ SlackError::Permanent(_)) => {
                tracing::warn!("the message that was reacted to cannot be read: {error}")
            }
            // It stays deferred.
            Err(_) => return Err(Refusal::Unstored),
        }
    }
    let file = |file: &inbound::File| {
        let it = &file.attachment;
        json!({ "id": it.id, "name": file.name, "mimetype": it.mimetype, "size": it.size, "path": it.path })
    };
    let mut body = payload.as_object().cloned().unwrap_or_default();
    let values = [
        json!(heard.text),
        json!(heard.user),
        json!(heard.channel),
        json!(origin(heard).thread),
        heard.files.iter().map(file).collect(),
    ];
    body.extend(conduit_flow::CHAT_FIELDS.map(String::from).into_iter().zip(values));
    Ok(Value::Object(body).to_string())
}

/// Slack's own `event_id` differs between the two copies of a mention, so a rule that asks for it gets the message's identity.
fn event_id(rule: &EventIdRule, heard: &Heard, event: &Event) -> String {
    let chosen = match rule {
        EventIdRule::From(Selector::Body(path)) if path.0 == ["event_id"] => None,
        EventIdRule::From(selector) => event.identity(selector).map(String::from),
        EventIdRule::ContentHash => {
            Some(sha256_hex(json!([heard.channel, heard.user, origin(heard).thread, heard.text]).to_string()))
        }
        EventIdRule::Delivery | EventIdRule::Required => None,
    };
    chosen.unwrap_or_else(|| match &heard.deed {
        Deed::Message { ts, .. } => format!("slack-{}-{ts}", heard.channel),
        Deed::Reaction { to_ts, emoji } => format!("slack-{}-{to_ts}-{emoji}", heard.channel),
        Deed::Command { trigger_id: id, .. } | Deed::Click { at: id, .. } => format!("slack-{id}"),
    })
}
