//! A flow's typed state, and who may write each key.

use std::collections::BTreeMap;

use serde::Serialize;
use serde_json::{Map, Value};

use crate::names::StationId;

pub const STATE_BYTES_MAX: usize = 8 << 10;
/// The two keys that the kernel can keep.
pub const BRANCH_KEY: &str = "branch";
pub const REVISIONS_KEY: &str = "revisions";

pub type Values = Map<String, Value>;

#[derive(Clone, Debug, Default)]
pub struct StateTable(pub BTreeMap<String, StateKey>);

#[derive(Clone, Debug, Serialize)]
pub struct StateKey {
    pub kind: StateKind,
    /// Empty for a key of the kernel's.
    pub writers: Vec<StationId>,
    pub initial: Value,
}

#[derive(Clone, Debug, PartialEq, Serialize, strum::Display)]
#[strum(serialize_all = "snake_case")]
pub enum StateKind {
    String,
    Number,
    Boolean,
    Object,
    List,
    Counter,
    Enum(Vec<String>),
}

impl StateKind {
    /// Null stands for "not known", except where a value is there to decide something.
    pub fn admits(&self, value: &Value) -> bool {
        match self {
            StateKind::String => value.is_string() || value.is_null(),
            StateKind::Number => value.is_number() || value.is_null(),
            StateKind::Object => value.is_object() || value.is_null(),
            StateKind::Boolean => value.is_boolean(),
            StateKind::List => value.is_array(),
            StateKind::Counter => value.is_u64(),
            StateKind::Enum(values) => values.iter().any(|known| value == known),
        }
    }

    /// Completes "it has to be …".
    pub fn describe(&self) -> String {
        match self {
            StateKind::Enum(values) => format!("one of {}", Value::from(values.clone())),
            StateKind::Counter => "a whole number from 0".to_owned(),
            StateKind::Object => "an object".to_owned(),
            other => format!("a {other}"),
        }
    }
}

impl StateTable {
    pub fn initial(&self) -> Values {
        self.0.iter().map(|(name, key)| (name.clone(), key.initial.clone())).collect()
    }

    pub fn is_kernels(&self, name: &str) -> bool {
        self.0.get(name).is_some_and(|key| key.writers.is_empty())
    }

    /// Whether all of `writes` can be committed to `state` by a station that declares `allowed`.
    pub fn check(&self, writes: &Values, allowed: &[String], state: &Values) -> Result<(), String> {
        for (name, value) in writes {
            let Some(key) = self.0.get(name).filter(|_| allowed.contains(name)) else {
                let name = &name[..name.floor_char_boundary(100)];
                return Err(format!("it may not write {name:?}; its keys are {}", Value::from(allowed)));
            };
            if !key.kind.admits(value) {
                return Err(format!("{name:?} has to be {}", key.kind.describe()));
            }
        }
        check_size(&state.clone().into_iter().chain(writes.clone()).collect())
    }
}

pub fn check_size(state: &Values) -> Result<(), String> {
    match serde_json::to_vec(state).map_or(0, |text| text.len()) {
        size @ STATE_BYTES_MAX.. => {
            Err(format!("the state would be {size} bytes, and has to be under {STATE_BYTES_MAX}"))
        }
        _ => Ok(()),
    }
}
