//! `state` and `edges`.

use serde_json::Value;

use super::shapes::{anything, choice, count, flag, list, map, object, text};

pub fn state() -> Value {
    map(object([
        ("type", choice(&["string", "number", "boolean", "object", "list", "counter", "enum"]), "What it holds"),
        ("values", list(text()), "Those of an enum"),
        ("writers", list(text()), "The stations that may write it, or `__runtime__`"),
        ("initial", anything(), "Its value when a pass begins"),
    ]))
}

pub fn edges() -> Value {
    list(object([
        ("from", text(), "A station, or `__start__`"),
        ("to", list(text()), "A station, `__end__`, or several stations to run side by side"),
        ("join", text(), "Where those meet"),
        ("when", text(), "A predicate"),
        ("on_error", flag(), "It is taken only when the station has failed"),
        ("max_traversals", count(), "How often it may be taken in one pass"),
        ("on_enter", object([("tracker_status", text(), "The ticket's state from here on")]), "What taking it does"),
    ]))
}
