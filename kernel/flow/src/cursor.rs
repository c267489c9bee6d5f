//! Typed reading of a YAML tree. A reader that meets a mistake records it and returns `None`, so that one pass finds
//! every mistake.

use std::cell::RefCell;
use std::fmt::Display;
use std::ops::RangeInclusive;
use std::path::Path;
use std::str::FromStr;
use std::time::Duration;

use crate::names::RelPath;
use crate::problem::{Code, Problem, Rejected};
use crate::yaml::{self, Entry, Node, Value};

/// Ten years: far beyond any real setting, and far below what overflows a timestamp.
const SECONDS_MAX: f64 = 315_360_000.0;

/// Parses `text` and hands its root to `read`. The result stands only if nothing was reported.
pub(crate) fn read_document<T>(path: &Path, text: &str, read: impl FnOnce(Cursor) -> Option<T>) -> Result<T, Rejected> {
    let mut problems = Vec::new();
    let root = yaml::parse(text, &mut problems).map_err(|problem| Rejected::new(path, text, vec![problem]))?;
    let problems = RefCell::new(problems);
    let value = read(Cursor::root(&root, &problems));
    let problems = problems.into_inner();
    value.filter(|_| problems.is_empty()).ok_or_else(|| Rejected::new(path, text, problems))
}

#[derive(Clone, Copy)]
pub(crate) struct Cursor<'a> {
    node: &'a Node,
    /// The key that this value stands under.
    pub name: &'a str,
    problems: &'a RefCell<Vec<Problem>>,
}

#[derive(Clone, Copy)]
pub(crate) struct Fields<'a> {
    pub at: Cursor<'a>,
    entries: &'a [Entry],
}

impl<'a> Cursor<'a> {
    pub fn root(node: &'a Node, problems: &'a RefCell<Vec<Problem>>) -> Self {
        Self { node, name: "the file", problems }
    }

    pub fn node(self) -> &'a Node {
        self.node
    }

    pub fn report(self, code: Code, message: impl Into<String>, fix: impl Into<String>) {
        self.problems.borrow_mut().push(Problem::new(code, self.node.span.clone(), message, fix));
    }

    pub fn fail<T>(self, code: Code, message: impl Into<String>, fix: impl Into<String>) -> Option<T> {
        self.report(code, message, fix);
        None
    }

    pub fn expected<T>(self, what: impl Display, fix: impl Into<String>) -> Option<T> {
        let found = match &self.node.value {
            Value::Null => "empty".to_owned(),
            Value::Scalar(text) => format!("{:?}", &text[..text.floor_char_boundary(80)]),
            Value::List(_) => "a list".to_owned(),
            Value::Map(_) => "a mapping".to_owned(),
        };
        self.fail(Code::InvalidValue, format!("`{}` must be {what}, but is {found}", self.name), fix)
    }

    pub fn is_null(self) -> bool {
        matches!(self.node.value, Value::Null)
    }

    pub fn is_map(self) -> bool {
        matches!(self.node.value, Value::Map(_))
    }

    pub fn is_list(self) -> bool {
        matches!(self.node.value, Value::List(_))
    }

    /// The value with the types that YAML gives it.
    pub fn json(self) -> serde_json::Value {
        match &self.node.value {
            Value::Null => serde_json::Value::Null,
            Value::Scalar(text) if self.node.is_typed => serde_json::from_str(&text.to_ascii_lowercase())
                .unwrap_or_else(|_| self.number().map_or(text.as_str().into(), Into::into)),
            Value::Scalar(text) => text.as_str().into(),
            Value::List(_) => self.items().into_iter().map(Cursor::json).collect(),
            Value::Map(_) => self.entries().into_iter().map(|at| (at.name, at.json())).collect(),
        }
    }

    fn scalar(self) -> Option<&'a str> {
        if let Value::Scalar(text) = &self.node.value { Some(text) } else { None }
    }

    /// Any scalar, exactly as written.
    pub fn verbatim(self) -> Option<&'a str> {
        let text = self.scalar().filter(|text| !text.contains('\0'));
        text.or_else(|| self.expected("text", "put the value in quotes"))
    }

    pub fn text(self) -> Option<&'a str> {
        let text = self.verbatim()?;
        if text.trim().is_empty() { self.expected("some text", "give it a value") } else { Some(text) }
    }

    pub fn parsed<T: FromStr<Err: Display>>(self) -> Option<T> {
        let parsed = self.text()?.parse::<T>();
        parsed.map_or_else(
            |error| self.fail(Code::InvalidValue, format!("`{}` is not valid", self.name), error.to_string()),
            Some,
        )
    }

    pub fn path(self) -> Option<RelPath> {
        let text = self.text()?;
        RelPath::normalise(Path::new(text)).ok().or_else(|| {
            let fix = "use a relative path beneath the project root, without `..`";
            self.fail(Code::PathOutOfBounds, format!("`{text}` is not inside the project"), fix)
        })
    }

    pub fn flag(self) -> Option<bool> {
        match self.scalar().map(str::to_ascii_lowercase).as_deref() {
            Some("true" | "yes" | "on") => Some(true),
            Some("false" | "no" | "off") => Some(false),
            _ => self.expected("true or false", "write `true` or `false`"),
        }
    }

    fn number(self) -> Option<f64> {
        self.scalar()?.replace('_', "").parse().ok().filter(|number: &f64| number.is_finite())
    }

    pub fn integer(self, range: RangeInclusive<u32>) -> Option<u32> {
        let allowed = f64::from(*range.start())..=f64::from(*range.end());
        match self.number() {
            Some(number) if number.fract() == 0.0 && allowed.contains(&number) => Some(number as u32),
            _ => self.expected("a whole number", format!("use a number from {} to {}", range.start(), range.end())),
        }
    }

    pub fn fraction(self, range: RangeInclusive<f64>) -> Option<f64> {
        let fix = || format!("use a number from {} to {}", range.start(), range.end());
        self.number().filter(|number| range.contains(number)).or_else(|| self.expected("a number", fix()))
    }

    pub fn count(self) -> Option<u32> {
        self.integer(1..=u32::MAX)
    }

    /// Like a duration, but it may be zero.
    pub fn pause(self, unit: Duration) -> Option<Duration> {
        if self.number() == Some(0.0) { Some(Duration::ZERO) } else { self.duration(unit) }
    }

    pub fn duration(self, unit: Duration) -> Option<Duration> {
        match self.number().map(|number| number * unit.as_secs_f64()) {
            Some(seconds) if seconds > 0.0 && seconds <= SECONDS_MAX => Some(Duration::from_secs_f64(seconds)),
            _ => self.expected("a positive number", "write a number above 0 with no unit, as in `1.5`"),
        }
    }

    pub fn choice<T: Clone>(self, options: &[(&str, T)]) -> Option<T> {
        let text = self.scalar().unwrap_or_default();
        options.iter().find(|(name, _)| *name == text).map(|(_, value)| value.clone()).or_else(|| {
            let names: Vec<&str> = options.iter().map(|(name, _)| *name).collect();
            self.expected(format_args!("one of {}", listed(&names)), suggestion(text, &names))
        })
    }

    /// A list's items. A lone value counts as a list of one.
    pub fn items(self) -> Vec<Cursor<'a>> {
        match &self.node.value {
            Value::List(items) => items.iter().map(|node| Cursor { node, ..self }).collect(),
            _ => vec![self],
        }
    }

    /// A mapping whose keys the author chooses.
    pub fn entries(self) -> Vec<Cursor<'a>> {
        let entries = self.mapping().map_or(&[][..], |fields| fields.entries);
        entries.iter().map(|entry| self.under(entry)).collect()
    }

    pub fn mapping(self) -> Option<Fields<'a>> {
        match &self.node.value {
            Value::Map(entries) => Some(Fields { at: self, entries }),
            _ => self.expected("a mapping", "write `key: value` lines, indented alike"),
        }
    }

    /// A mapping with fixed keys. `reserved` are keys of the format that this version cannot honour.
    pub fn fields(self, known: &[&str], reserved: &[&str]) -> Option<Fields<'a>> {
        self.mapping().inspect(|fields| fields.check_keys(known, reserved))
    }

    fn under(self, entry: &'a Entry) -> Cursor<'a> {
        Cursor { node: &entry.node, name: &entry.key, ..self }
    }
}

impl<'a> Fields<'a> {
    /// Stands for a mapping that was left out.
    pub fn none(at: Cursor<'a>) -> Self {
        Self { at, entries: &[] }
    }

    pub fn check_keys(self, known: &[&str], reserved: &[&str]) {
        for Entry { key, span, .. } in self.entries {
            let problem = if known.contains(&key.as_str()) || key.starts_with("x-") {
                continue;
            } else if reserved.contains(&key.as_str()) {
                let message = format!("this version of Conduit does not support `{key}` here");
                Problem::new(Code::Unsupported, span.clone(), message, "remove it")
            } else {
                Problem::new(Code::UnknownKey, span.clone(), format!("unknown key `{key}`"), fix_for_key(key, known))
            };
            self.at.problems.borrow_mut().push(problem);
        }
    }

    /// A key left empty counts as absent.
    pub fn get(self, key: &str) -> Option<Cursor<'a>> {
        let entry = self.entries.iter().find(|entry| entry.key == key)?;
        Some(self.at.under(entry)).filter(|cursor| !cursor.is_null())
    }

    /// The key is there, with no value.
    pub fn is_blank(self, key: &str) -> bool {
        self.entries.iter().any(|entry| entry.key == key) && self.get(key).is_none()
    }

    pub fn require(self, key: &str) -> Option<Cursor<'a>> {
        self.get(key).or_else(|| {
            self.at.fail(Code::MissingKey, format!("`{key}` is missing"), format!("add `{key}:` with a value"))
        })
    }

    pub fn list(self, key: &str) -> Vec<Cursor<'a>> {
        self.get(key).map(Cursor::items).unwrap_or_default()
    }

    pub fn text(self, key: &str) -> Option<String> {
        self.get(key).and_then(Cursor::text).map(str::to_owned)
    }

    pub fn flag(self, key: &str) -> bool {
        self.get(key).and_then(Cursor::flag).unwrap_or(false)
    }

    pub fn section(self, key: &str, known: &[&str], reserved: &[&str]) -> Fields<'a> {
        self.get(key).and_then(|at| at.fields(known, reserved)).unwrap_or(Fields::none(self.at))
    }

    /// The one of `keys` that is present.
    pub fn one_of(self, keys: &[&str]) -> Option<Cursor<'a>> {
        let mut present = keys.iter().filter_map(|key| self.get(key));
        match (present.next(), present.next()) {
            (Some(one), None) => Some(one),
            (Some(first), Some(second)) => {
                let message = format!("`{}` and `{}` exclude each other", first.name, second.name);
                second.fail(Code::ConflictingKeys, message, "keep one of the two")
            }
            (None, _) => self.at.fail(Code::MissingKey, format!("one of {} is needed", listed(keys)), "add one"),
        }
    }
}

/// Keys that people often put a level too high or too low.
const HOMES: [(&str, &[&str]); 4] = [
    (
        "under the station's `worker`",
        &["model", "provider", "prompt", "prompt_file", "output_schema", "uses", "params"],
    ),
    ("under a model's `params`", &["temperature", "top_p", "reasoning_effort", "max_completion_tokens"]),
    ("on the station itself", &["inputs", "outputs", "image_inputs", "check"]),
    ("in the manifest, conduit.yaml", &["providers", "prices"]),
];

fn fix_for_key(key: &str, known: &[&str]) -> String {
    let home = HOMES.iter().find(|(_, keys)| keys.contains(&key));
    home.map_or_else(|| suggestion(key, known), |(home, _)| format!("it belongs {home}"))
}

fn listed(names: &[&str]) -> String {
    const SHOWN_MAX: usize = 40;
    let shown: Vec<String> = names.iter().take(SHOWN_MAX).map(|name| format!("`{name}`")).collect();
    shown.join(", ") + if names.len() > SHOWN_MAX { ", …" } else { "" }
}

pub(crate) fn suggestion(given: &str, known: &[&str]) -> String {
    nearest(given, known)
        .map_or_else(|| format!("use one of {}", listed(known)), |name| format!("did you mean `{name}`?"))
}

/// The name that `given` is probably a slip for.
pub(crate) fn nearest<'n>(given: &str, known: &[&'n str]) -> Option<&'n str> {
    // Bounds the work on a file with thousands of wrong names.
    const COMPARED_MAX: usize = 200;
    let given = given[..given.floor_char_boundary(64)].to_lowercase();
    let scored = known.iter().take(COMPARED_MAX).map(|name| (strsim::jaro_winkler(&given, name), name));
    scored.max_by(|a, b| a.0.total_cmp(&b.0)).filter(|(score, _)| *score >= 0.8).map(|(_, name)| *name)
}
