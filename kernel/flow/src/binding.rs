//! An ingress binding, and what it makes of an event. The same for every source.

use std::borrow::Cow;
use std::fmt::{self, Write};
use std::time::Duration;

use serde_json::json;

use crate::cadence::{Debounce, Schedule};
use crate::conversation::{CHAT_FIELDS, Chat};
use crate::json::{self, Document, JsonPath};
use crate::model::HostPath;
use crate::tracker::Tracker;

/// What a chat binding uses unless it names a variable.
pub const APP_TOKEN_VARIABLE: &str = "SLACK_APP_TOKEN";
pub const SIGNING_SECRET_VARIABLE: &str = "SLACK_SIGNING_SECRET";

/// Also the bound on an event id.
pub const KEY_PART_CHARS_MAX: usize = 512;

#[derive(Debug)]
pub struct Binding {
    pub entry: Entry,
    /// `None` where the listener makes the events itself.
    pub secret: Option<SecretVariables>,
    pub event_id: EventIdRule,
    pub when: Vec<Condition>,
    pub cancel_when: Vec<Condition>,
    /// Fields and their paths into the envelope. `None` passes the whole envelope on.
    pub substrate: Option<Vec<(String, JsonPath)>>,
    /// Each part's alternatives. Empty gives every event a run of its own.
    pub run_key: Vec<Vec<Selector>>,
    pub max_passes: Option<u32>,
    pub on_new_event: OnNewEvent,
    pub debounce: Option<Debounce>,
}

/// The variables that hold what authenticates a binding's events.
#[derive(Debug)]
pub struct SecretVariables {
    pub current: String,
    /// Set only during a rotation. `None` for a token that we present, rather than check.
    pub previous: Option<String>,
}

impl SecretVariables {
    pub fn rotating(name: &str) -> Self {
        Self { current: name.to_owned(), previous: Some(format!("{name}_PREVIOUS")) }
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        std::iter::once(self.current.as_str()).chain(self.previous.as_deref())
    }
}

#[derive(Debug)]
pub enum Entry {
    /// Only its adapter interprets the signature `scheme`.
    Webhook {
        route: String,
        scheme: String,
        recovery: Option<Recovery>,
    },
    Chat(Chat),
    Schedule(Schedule),
    File(DropBox),
    Tracker(Box<Tracker>),
}

/// Where to ask for the deliveries that did not arrive.
#[derive(Debug)]
pub struct Recovery {
    pub api_url: String,
    /// The webhook's path in the API.
    pub hook: String,
    pub token_env: String,
    pub interval: Duration,
}

/// A directory in which each file is an event.
#[derive(Debug)]
pub struct DropBox {
    pub dir: HostPath,
    /// How long a file has to stay unchanged to count as whole.
    pub settle: Duration,
    /// A file is deleted once its event is stored.
    pub deletes: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OnNewEvent {
    Queue,
    Supersede,
}

#[derive(Debug)]
pub enum EventIdRule {
    /// The sender's delivery id, if it gives one.
    Delivery,
    /// The sender's delivery id or the body's `id`, and a refusal without either.
    Required,
    From(Selector),
    ContentHash,
}

#[derive(Clone, Debug)]
pub enum Selector {
    /// In lower case.
    Header(String),
    Body(JsonPath),
}

#[derive(Debug)]
pub struct Condition {
    pub selector: Selector,
    pub test: Test,
}

#[derive(Debug)]
pub enum Test {
    In(Vec<String>),
    NotIn(Vec<String>),
    Present(bool),
}

/// An authenticated event, from any source.
pub struct Event<'a> {
    /// Names in lower case, without credentials.
    pub headers: &'a [(&'a str, Cow<'a, str>)],
    pub body: &'a Document<'a>,
    pub received_at_ms: i64,
}

#[derive(Debug, thiserror::Error)]
#[error("the run key needs {0} to be text or a number of 1 to {KEY_PART_CHARS_MAX} characters")]
pub struct Unkeyed(String);

impl Event<'_> {
    pub fn scalar(&self, selector: &Selector) -> Option<Cow<'_, str>> {
        match selector {
            Selector::Header(name) => self.header(name).map(Cow::Borrowed),
            Selector::Body(path) => json::scalar(self.body.get(&path.0)?),
        }
    }

    /// As [`Event::scalar`], but with `42.0` as `42`: some senders write every number with a point.
    pub fn identity(&self, selector: &Selector) -> Option<Cow<'_, str>> {
        let number = || if let Selector::Body(path) = selector { self.body.get(&path.0) } else { None };
        let whole = number().and_then(|text| text.split_once('.')).filter(|(digits, fraction)| {
            digits.bytes().all(|byte| byte == b'-' || byte.is_ascii_digit())
                && fraction.bytes().all(|byte| byte == b'0')
        });
        whole.map(|(digits, _)| Cow::Borrowed(digits)).or_else(|| self.scalar(selector))
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.iter().find(|(key, _)| *key == name).map(|(_, value)| value.as_ref())
    }

    /// What is there, briefly, for a person.
    pub fn describe(&self, selector: &Selector) -> String {
        const SHOWN_BYTES_MAX: usize = 200;
        match self.scalar(selector) {
            Some(text) if text.len() > SHOWN_BYTES_MAX => {
                format!("{:?}…", &text[..text.floor_char_boundary(SHOWN_BYTES_MAX)])
            }
            Some(text) => format!("{text:?}"),
            None if self.has(selector) => "an object or a list".to_owned(),
            None => "absent".to_owned(),
        }
    }

    fn has(&self, selector: &Selector) -> bool {
        match selector {
            Selector::Header(name) => self.header(name).is_some(),
            Selector::Body(path) => self.body.get(&path.0).is_some_and(|value| value != "null"),
        }
    }

    fn envelope(&self, source: &str, event_id: &str, body: &str) -> String {
        let mut text = String::with_capacity(body.len() + 1024);
        let (source, event_id, at) = (json!(source), json!(event_id), self.received_at_ms);
        let _ = write!(text, r#"{{"source":{source},"event_id":{event_id},"received_at":{at},"auth_verified":true,"#);
        text.push_str(r#""headers":{"#);
        for (index, (name, value)) in self.headers.iter().enumerate() {
            let _ = write!(text, "{}{}:{}", if index == 0 { "" } else { "," }, json!(name), json!(value));
        }
        text.extend([r#"},"body":"#, body, r#","attachments":[]}"#]);
        text
    }
}

impl Condition {
    pub fn holds(&self, event: &Event) -> bool {
        let among = |values: &[String]| {
            let lists = |seen: Option<Cow<str>>| seen.is_some_and(|seen| values.iter().any(|value| *value == seen));
            lists(event.scalar(&self.selector)) || lists(event.identity(&self.selector))
        };
        match &self.test {
            Test::In(values) => among(values),
            Test::NotIn(values) => !among(values),
            Test::Present(wanted) => event.has(&self.selector) == *wanted,
        }
    }
}

impl Binding {
    /// Every variable that may hold one of its secrets.
    pub fn secret_variables(&self) -> Vec<&str> {
        let token = self.recovery().map(|recovery| recovery.token_env.as_str());
        let of_tracker = self.tracker().into_iter().flat_map(|tracker| &tracker.access.secrets).map(String::as_str);
        self.secret.iter().flat_map(SecretVariables::names).chain(token).chain(of_tracker).collect()
    }

    /// Those of them that have to be set. A tracker's adapter speaks for its own.
    pub fn required_secret_variables(&self) -> Vec<&str> {
        let previous = self.secret.as_ref().and_then(|secret| secret.previous.as_deref());
        let is_trackers = |name: &str| self.tracker().is_some_and(|it| it.access.secrets.iter().any(|own| own == name));
        self.secret_variables().into_iter().filter(|name| Some(*name) != previous && !is_trackers(name)).collect()
    }

    pub fn recovery(&self) -> Option<&Recovery> {
        if let Entry::Webhook { recovery, .. } = &self.entry { recovery.as_ref() } else { None }
    }

    pub fn drop_box(&self) -> Option<&DropBox> {
        if let Entry::File(drop_box) = &self.entry { Some(drop_box) } else { None }
    }

    pub fn route(&self) -> Option<&str> {
        match &self.entry {
            Entry::Webhook { route, .. } => Some(route),
            Entry::Tracker(tracker) => Some(&tracker.wake.as_ref()?.route),
            Entry::Chat(_) | Entry::Schedule(_) | Entry::File(_) => None,
        }
    }

    pub fn tracker(&self) -> Option<&Tracker> {
        if let Entry::Tracker(tracker) = &self.entry { Some(tracker) } else { None }
    }

    pub fn chat(&self) -> Option<&Chat> {
        if let Entry::Chat(chat) = &self.entry { Some(chat) } else { None }
    }

    pub fn cancels(&self, event: &Event) -> bool {
        !self.cancel_when.is_empty() && self.cancel_when.iter().all(|condition| condition.holds(event))
    }

    /// The first `when` clause that the event fails.
    pub fn filter(&self, event: &Event) -> Option<&Condition> {
        self.when.iter().find(|condition| !condition.holds(event))
    }

    /// The event's subject; `None` on a binding without a key.
    pub fn subject(&self, event: &Event) -> Result<Option<Vec<String>>, Unkeyed> {
        let part = |alternatives: &Vec<Selector>| {
            let value =
                alternatives.iter().find_map(|selector| event.identity(selector).filter(|value| !value.is_empty()));
            value
                .filter(|value| value.chars().count() <= KEY_PART_CHARS_MAX)
                .map(Cow::into_owned)
                .ok_or_else(|| Unkeyed(alternatives.iter().map(Selector::to_string).collect::<Vec<_>>().join(" or ")))
        };
        (!self.run_key.is_empty()).then(|| self.run_key.iter().map(part).collect()).transpose()
    }

    /// What the run receives: a JSON object, as text.
    pub fn substrate(&self, event: &Event, source: &str, event_id: &str) -> String {
        let mut text = self.projection(event, source, event_id);
        let is_taken = |name: &&str| self.substrate.iter().flatten().any(|(field, _)| field == name);
        for name in CHAT_FIELDS.into_iter().filter(|name| self.chat().is_some() && !is_taken(name)) {
            text.pop();
            let (comma, value) = (if text.len() > 1 { "," } else { "" }, event.body.get(&[name.to_owned()]));
            let _ = write!(text, r#"{comma}"{name}":{}}}"#, value.unwrap_or("null"));
        }
        text
    }

    fn projection(&self, event: &Event, source: &str, event_id: &str) -> String {
        let Some(fields) = &self.substrate else { return event.envelope(source, event_id, event.body.text()) };
        let bodiless = event.envelope(source, event_id, "null");
        let mut text = String::from("{");
        for (index, (name, JsonPath(steps))) in fields.iter().enumerate() {
            let value = match steps.split_first() {
                None => Some(Cow::Owned(event.envelope(source, event_id, event.body.text()))),
                Some((first, rest)) if first == "body" => event.body.get(rest).map(Cow::Borrowed),
                Some(_) => json::select(&bodiless, steps).map(Cow::Borrowed),
            };
            let _ = write!(
                text,
                "{}{}:{}",
                if index == 0 { "" } else { "," },
                json!(name),
                value.as_deref().unwrap_or("null")
            );
        }
        text + "}"
    }
}

impl fmt::Display for Selector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Selector::Header(name) => write!(f, "header {name}"),
            Selector::Body(path) => path.fmt(f),
        }
    }
}

impl fmt::Display for Condition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.test {
            Test::In(values) => write!(f, "{} in [{}]", self.selector, values.join(", ")),
            Test::NotIn(values) => write!(f, "{} not in [{}]", self.selector, values.join(", ")),
            Test::Present(true) => write!(f, "{} is present", self.selector),
            Test::Present(false) => write!(f, "{} is absent", self.selector),
        }
    }
}
