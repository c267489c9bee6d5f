//! A workspace that starts empty, belongs to one ticket, and is filled and tended by hooks.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::model::HostPath;
use crate::work::EnvValue;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, strum::Display, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum Hook {
    AfterCreate,
    BeforeRun,
    AfterRun,
    BeforeRemove,
}

impl Hook {
    pub const ALL: [Self; 4] = [Self::AfterCreate, Self::BeforeRun, Self::AfterRun, Self::BeforeRemove];
}

#[derive(Debug, Default)]
pub struct Provision {
    /// Without one, each run's own directory serves.
    pub root: Option<Root>,
    pub scripts: BTreeMap<Hook, String>,
    pub env: BTreeMap<String, EnvValue>,
    pub timeout: Duration,
    pub network: bool,
}

/// Holds a directory for each ticket.
#[derive(Debug)]
pub enum Root {
    /// From the flow's directory.
    Path(HostPath),
    /// A variable, and what follows it in the path.
    Variable(String, String),
}

impl std::fmt::Display for Root {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Root::Path(path) => path.0.display().fmt(f),
            Root::Variable(name, rest) => write!(f, "${name}{rest}"),
        }
    }
}
