//! An entry of `agents`.

use serde_json::{Value, json};

use super::shapes::{anything, choice, count, either, flag, list, map, number, object, text};
use crate::harness::{Key, Shape};
use crate::load::Vendors;

pub fn profile(vendors: Vendors) -> Value {
    let providers: Vec<&str> = vendors.harnesses.iter().map(|kind| kind.name).collect();
    let common = object([
        ("provider", choice(&providers), "Which adapter starts the program and reads what it prints"),
        ("command", text(), "The program and its first arguments; there is no shell"),
        ("model", text(), "By default the program chooses"),
        ("agent", text(), "A named agent, defined in agents/NAME.md"),
        ("plugin_dirs", list(text()), "Plugins, in which named agents are looked for too"),
        ("env", either(list(text()), map(anything())), "`NAME`, `NAME=value` or `NAME=env:OTHER`"),
        ("writable", list(text()), "More places for the program's own state"),
        ("read_only", flag(), "It changes nothing, and its final answer is its output"),
        ("reports_cost", flag(), "False takes the cost from the manifest's prices alone"),
        ("turn_timeout_ms", number(), "For one invocation; 30 minutes by default"),
        ("stall_timeout_ms", number(), "How long it may print nothing"),
    ]);
    let mut profile = vendors.harnesses.iter().fold(common, |profile, kind| with_keys(profile, kind.keys));
    profile["required"] = json!(["provider"]);
    profile
}

pub fn with_keys(mut mapping: Value, keys: &[Key]) -> Value {
    for Key(name, shape, description) in keys {
        mapping["properties"][name] = match shape {
            Shape::Text => text(),
            Shape::Texts => list(text()),
            Shape::Flag => flag(),
            Shape::Count => count(),
            Shape::Choice(names) => choice(names),
            Shape::Section(keys) => with_keys(object([]), keys),
        };
        mapping["properties"][name]["description"] = json!(description);
    }
    mapping
}
