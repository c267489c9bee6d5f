//! Builds a YAML tree out of the parts of another.

use std::cell::RefCell;
use std::ops::Range;
use std::time::Duration;

use crate::cursor::{Cursor, Fields};
use crate::problem::Problem;
use crate::yaml::{Entry, Node, Value};

const MILLISECOND: Duration = Duration::from_millis(1);

/// What the author did not write is placed where the mapping is.
pub(super) struct Mapping {
    span: Range<usize>,
    entries: Vec<Entry>,
}

pub(super) fn scalar(span: Range<usize>, text: impl ToString) -> Node {
    Node { value: Value::Scalar(text.to_string()), span, is_typed: false }
}

pub(super) fn list(at: Cursor, items: impl IntoIterator<Item = Node>) -> Node {
    Node { value: Value::List(items.into_iter().collect()), ..scalar(at.node().span.clone(), "") }
}

impl Mapping {
    pub fn at(place: Cursor) -> Self {
        Self { span: place.node().span.clone(), entries: Vec::new() }
    }

    pub fn into_node(self) -> Node {
        Node { value: Value::Map(self.entries), span: self.span, is_typed: false }
    }

    fn has(&self, key: &str) -> bool {
        self.entries.iter().any(|entry| entry.key == key && !matches!(entry.node.value, Value::Null))
    }

    pub fn put(&mut self, key: &str, node: Node) -> &mut Self {
        self.entries.retain(|entry| entry.key != key);
        self.entries.push(Entry { key: key.to_owned(), span: node.span.clone(), node });
        self
    }

    pub fn or_put(&mut self, key: &str, default: impl ToString) -> &mut Self {
        if self.has(key) { self } else { self.put(key, scalar(self.span.clone(), default)) }
    }

    pub fn copy(&mut self, from: Fields, keys: &[&str]) -> &mut Self {
        self.copy_where(from, |key| keys.contains(&key))
    }

    /// A key that it has already stays as it is.
    pub fn copy_where(&mut self, from: Fields, is_wanted: impl Fn(&str) -> bool) -> &mut Self {
        if let Value::Map(entries) = &from.at.node().value {
            // A section that was left out stands where its parent does.
            let own = entries.iter().filter(|entry| from.get(&entry.key).is_some() && is_wanted(&entry.key));
            let new: Vec<Entry> = own.filter(|entry| !self.has(&entry.key)).cloned().collect();
            self.entries.extend(new);
        }
        self
    }

    /// Changes the mapping under `key`, making it if need be. Any other value is left for the loader to refuse.
    pub fn within(&mut self, key: &str, change: impl FnOnce(&mut Mapping)) {
        if !self.has(key) {
            self.put(key, Self { span: self.span.clone(), entries: Vec::new() }.into_node());
        }
        let node = self.entries.iter_mut().find(|entry| entry.key == key).map(|entry| &mut entry.node);
        if let Some(Node { value: Value::Map(entries), span, .. }) = node {
            let mut inner = Self { span: span.clone(), entries: std::mem::take(entries) };
            change(&mut inner);
            *entries = inner.entries;
        }
    }
}

/// The values that stand under another key than the author's: the place of each, the loader's key and the author's.
#[derive(Default)]
pub(super) struct Renames(RefCell<Vec<(Range<usize>, &'static str, String)>>);

impl Renames {
    pub fn put(&self, into: &mut Mapping, key: &'static str, value: Option<Cursor>) {
        if let Some(at) = value {
            self.0.borrow_mut().push((at.node().span.clone(), key, at.name.to_owned()));
            into.put(key, at.node().clone());
        }
    }

    /// Has one of the loader's problems speak the author's language.
    pub fn restore(&self, problem: &mut Problem) {
        let renames = self.0.borrow();
        let here: Vec<_> = renames.iter().filter(|(span, ..)| *span == problem.span).collect();
        let reword = |(index, part): (usize, &str)| match here.iter().find(|(_, key, _)| *key == part) {
            _ if index % 2 == 0 => part.replace("station", "node"),
            Some((.., written)) => written.clone(),
            None => part.to_owned(),
        };
        for text in [&mut problem.message, &mut problem.fix] {
            let plain = text.replace("an ingress of `type: tracker`", "a `tracker`").replace("_seconds`", "_ms`");
            *text = plain.split('`').enumerate().map(reword).collect::<Vec<_>>().join("`");
        }
    }
}

/// Puts milliseconds under `key` as seconds.
pub(super) fn put_seconds(into: &mut Mapping, key: &str, value: Option<Cursor>) {
    if let Some((at, time)) = value.and_then(|at| Some((at, at.duration(MILLISECOND)?))) {
        into.put(key, scalar(at.node().span.clone(), time.as_secs_f64()));
    }
}

/// Whether a `stall_timeout_ms` turns the watch off.
pub(super) fn is_off(at: &Cursor) -> bool {
    at.json().as_f64().is_some_and(|number| number <= 0.0)
}
