//! Agent programs. A new provider is a file with a `KIND` and an `Adapter`, and its name in the list below.

use conduit_engine::harness::{Errand, Harness, Trouble};
use conduit_flow::{HarnessKind, without_front_matter};
use serde_json::Value;

macro_rules! providers {
    ($($module:ident),*) => {
        pub const KINDS: &[HarnessKind] = &[$($module::KIND),*];

        pub fn find(provider: &str) -> Option<&'static dyn Harness> {
            $(if provider == $module::KIND.name { return Some(&$module::Adapter); })*
            None
        }
    };
}

mod claude;
mod codex;
mod command;

providers!(claude, codex, command);

/// Empty unless it is text.
fn text(value: &Value) -> String {
    value.as_str().unwrap_or_default().to_owned()
}

fn texts(list: &Value) -> Vec<String> {
    list.as_array().into_iter().flatten().map(text).collect()
}

/// Bounded, so that no sum of counts can overflow.
fn count(value: &Value) -> u64 {
    value.as_u64().unwrap_or_default().min(u32::MAX.into())
}

/// For a program that has no named agents of its own.
fn prompt_with_definition(errand: &Errand) -> String {
    match &errand.profile.definition {
        Some(definition) => format!("{}\n\n{}", without_front_matter(&definition.text).trim(), errand.prompt),
        None => errand.prompt.to_owned(),
    }
}

/// What the HTTP status with which a program's own request failed says.
fn trouble_of_status(status: u64, why: String) -> Trouble {
    match status {
        401 | 403 => Trouble::BadKey(why),
        402 => Trouble::NoCredit(why),
        429 => Trouble::Capped(why, None),
        408 | 500.. => Trouble::Unavailable(why),
        404 => Trouble::Invalid(why),
        _ => Trouble::Failed(why),
    }
}
