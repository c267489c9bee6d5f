//! Somebody else's agent program. The loader knows what all profiles share, and leaves the rest to the provider.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::model::HostPath;
use crate::names::RelPath;
use crate::providers::ModelSettings;

/// A profile under `agents`, as one station uses it.
#[derive(Clone, Debug, Serialize)]
pub struct Profile {
    pub name: String,
    pub vetted: Vetted,
    /// The program, and its first arguments.
    pub command: Vec<String>,
    /// The project's files that `command` names, each with its digest.
    pub scripts: BTreeMap<RelPath, String>,
    /// `None` leaves the choice to the program.
    pub model: Option<String>,
    /// The station's, in place of any that the profile lists.
    pub tools: Option<Vec<String>>,
    pub has_unrestricted_tools: bool,
    pub definition: Option<Definition>,
    /// Absolute.
    pub plugin_dirs: Vec<PathBuf>,
    /// For the program's own state.
    pub writable: Vec<HostPath>,
    #[serde(skip)]
    pub silence_max: Option<Duration>,
}

/// A named agent.
#[derive(Clone, Debug, Serialize)]
pub struct Definition {
    pub name: String,
    pub sha256: String,
    #[serde(skip)]
    pub text: String,
    /// The directory that holds its `agents`.
    #[serde(skip)]
    pub origin: PathBuf,
}

/// A provider's own keys, and what it made of them. It is stored with the flow.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Vetted {
    pub provider: String,
    pub settings: Map<String, Value>,
    pub traits: Traits,
}

/// What the kernel has to know about a profile.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Traits {
    /// For a profile without `command`.
    pub program: Option<String>,
    /// Passed on from the service, where they are set.
    pub variables: Vec<String>,
    /// Where, in a project, the program keeps its `agents` directory.
    pub project_dir: Option<String>,
    pub read_only: bool,
    pub needs_model: bool,
    /// Otherwise `plugin_dirs` serve only to find a named agent.
    pub loads_plugins: bool,
    pub limits_tools: bool,
    /// Those that the profile limits it to.
    pub tools: Option<Vec<String>>,
    pub reports_usage: bool,
    pub reports_cost: bool,
    /// What a token read from the cache and one written to it count for, in percent, unless the flow says.
    pub cache_percents: Option<[u16; 2]>,
}

impl Traits {
    /// Whether what an invocation costs will be known.
    pub fn can_price(&self, models: &ModelSettings, provider: &str, model: &str) -> bool {
        self.reports_cost || (self.reports_usage && models.lists(provider, model, false))
    }
}

/// An agent program that the binary has an adapter for.
#[derive(Clone, Copy)]
pub struct HarnessKind {
    pub name: &'static str,
    /// More names by which a station can ask for it without a profile.
    pub aliases: &'static [&'static str],
    pub keys: &'static [Key],
    /// Given the keys that are present, each in its shape.
    pub vet: fn(&Map<String, Value>) -> Result<Traits, Objection>,
}

/// A name, a shape and what it means. The loader and the editors' schema both go by it.
pub struct Key(pub &'static str, pub Shape, pub &'static str);

pub enum Shape {
    Text,
    Texts,
    Flag,
    Count,
    Choice(&'static [&'static str]),
    Section(&'static [Key]),
}

pub struct Objection {
    /// Where to point, from the profile down.
    pub at: Vec<&'static str>,
    pub problem: String,
    pub fix: String,
}
