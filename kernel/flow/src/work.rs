//! What a station does. Each kind serialises to what decides its result, for the binding stamp.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::Serialize;
use serde_json::{Map, Value};

use crate::agent::{Agent, Runner};
use crate::builtin::Builtin;
use crate::conversation::Ask;
use crate::harness::Profile;
use crate::model::{Artifact, HostPath};
use crate::names::RelPath;
use crate::providers::ModelSettings;
use crate::schema::Schema;
use crate::template::Template;

#[derive(Clone, Debug, Serialize)]
pub enum Work {
    Make(Labour),
    /// Gives a verdict.
    Critic(Labour),
    /// Puts candidates in order, and writes that as its output.
    Rank(Labour),
    Template(Template),
    Ask(Ask),
    /// Gives this many children a directory each, with a copy of its inputs.
    Variants(u32),
    /// Writes its output in the format of this name.
    Format(String),
    /// Without `paths`, it takes all that the card has changed.
    Commit {
        message: Option<Template>,
        paths: Vec<Artifact>,
    },
    /// Its output becomes a copy of its first input.
    Copy,
    Builtin(Builtin),
    Nothing,
}

#[derive(Clone, Debug, Serialize)]
pub enum Labour {
    Command(Command),
    Model(ModelCall),
    Agent(Box<Agent>),
}

impl Work {
    pub fn labour(&self) -> Option<&Labour> {
        if let Work::Make(labour) | Work::Critic(labour) | Work::Rank(labour) = self { Some(labour) } else { None }
    }

    pub(crate) fn labour_mut(&mut self) -> Option<&mut Labour> {
        if let Work::Make(labour) | Work::Critic(labour) | Work::Rank(labour) = self { Some(labour) } else { None }
    }

    pub fn command(&self) -> Option<&Command> {
        if let Labour::Command(command) = self.labour()? { Some(command) } else { None }
    }

    /// The project's files that it runs, each with its digest.
    pub fn scripts(&self) -> Option<&BTreeMap<RelPath, String>> {
        self.command().map(|command| &command.scripts).or(self.profile().map(|profile| &profile.scripts))
    }

    pub(crate) fn scripts_mut(&mut self) -> Option<&mut BTreeMap<RelPath, String>> {
        match self.labour_mut()? {
            Labour::Command(command) => Some(&mut command.scripts),
            Labour::Agent(agent) => match &mut agent.runner {
                Runner::Harness(profile) => Some(&mut profile.scripts),
                Runner::Loop(_) => None,
            },
            Labour::Model(_) => None,
        }
    }

    /// An agent has one too.
    pub fn model(&self) -> Option<&ModelCall> {
        match self.labour()? {
            Labour::Command(_) => None,
            Labour::Model(call) => Some(call),
            Labour::Agent(agent) => Some(&agent.call),
        }
    }

    pub(crate) fn model_mut(&mut self) -> Option<&mut ModelCall> {
        match self.labour_mut()? {
            Labour::Command(_) => None,
            Labour::Model(call) => Some(call),
            Labour::Agent(agent) => Some(&mut agent.call),
        }
    }

    pub fn agent(&self) -> Option<&Agent> {
        if let Labour::Agent(agent) = self.labour()? { Some(agent) } else { None }
    }

    /// Whether it can use files that nobody has declared.
    pub fn roams(&self) -> bool {
        self.env().is_some()
    }

    /// What its programs are given.
    pub fn env(&self) -> Option<&BTreeMap<String, EnvValue>> {
        self.command().map(|command| &command.env).or(self.agent().map(|agent| &agent.env))
    }

    pub fn writes_under_law(&self) -> bool {
        self.is_under_law()
            && !self.command().map(|it| it.read_only).or(self.agent().map(|it| it.read_only)).unwrap_or(true)
    }

    /// Whether changing the project's files is what it is for.
    pub fn edits_workspace(&self) -> bool {
        match self {
            Work::Commit { .. } => true,
            Work::Builtin(builtin) => builtin.edits_workspace(),
            _ => self.agent().is_some_and(Agent::edits),
        }
    }

    pub fn checks_out(&self) -> bool {
        matches!(self, Work::Builtin(Builtin::Checkout(_)))
    }

    pub fn uses_forge(&self) -> bool {
        match self {
            Work::Builtin(builtin) => builtin.uses_forge(),
            work => matches!(work, Work::Ask(Ask { guards_checkout: true, .. })),
        }
    }

    pub fn may_write_by_programs(&self) -> bool {
        self.command().is_some_and(|it| !it.read_only)
            || self.agent().is_some_and(|it| !it.read_only && it.runs_programs())
    }

    pub fn is_under_law(&self) -> bool {
        self.command().is_some_and(|command| command.under_law) || self.agent().and_then(Agent::tool_loop).is_some()
    }

    pub fn profile(&self) -> Option<&Profile> {
        self.agent()?.profile()
    }

    /// Its call, unless what that costs will be known.
    pub fn unpriced(&self, models: &ModelSettings) -> Option<&ModelCall> {
        self.model().filter(|call| match self.profile() {
            Some(profile) => !profile.vetted.traits.can_price(models, &call.provider, &call.model),
            None => !models.can_price(&call.provider, &call.model, call.draws()),
        })
    }

    pub fn timeout(&self) -> Option<Duration> {
        self.command().map(|command| command.timeout).or(self.model().map(|call| call.timeout))
    }

    pub fn template(&self) -> Option<&Template> {
        match self {
            Work::Template(template) => Some(template),
            Work::Ask(Ask { template, .. }) | Work::Commit { message: template, .. } => template.as_ref(),
            _ => self.model()?.prompt.as_ref(),
        }
    }

    pub fn has_critic(&self) -> bool {
        matches!(self, Work::Critic(_) | Work::Rank(_))
    }

    /// Whether it can leave findings on a card.
    pub fn judges(&self) -> bool {
        self.has_critic() || matches!(self, Work::Ask(_))
    }
}

#[derive(Clone, Debug, Serialize)]
pub struct Command {
    pub program: String,
    pub args: Vec<String>,
    pub cwd: Option<Cwd>,
    pub env: BTreeMap<String, EnvValue>,
    pub scripts: BTreeMap<RelPath, String>,
    /// Of its first output.
    pub schema: Option<Schema>,
    #[serde(skip)]
    pub timeout: Duration,
    /// How long it may go without printing.
    #[serde(skip)]
    pub silence_max: Option<Duration>,
    #[serde(skip)]
    pub network: bool,
    /// It reads and writes no more than an agentic station could, because it runs what one wrote.
    #[serde(skip)]
    pub under_law: bool,
    /// Only under the Law.
    #[serde(skip)]
    pub read_only: bool,
}

#[derive(Clone, Debug, Serialize)]
pub enum Cwd {
    Inside(RelPath),
    Outside(HostPath),
    CardDir,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub enum EnvValue {
    Literal(String),
    /// The value of this variable of the service.
    From(String),
}

#[derive(Clone, Debug, Serialize)]
pub struct ModelCall {
    pub provider: String,
    pub model: String,
    /// Without one, the model is told its role and shown the station's inputs.
    pub prompt: Option<Template>,
    pub prompt_version: Option<String>,
    pub role: Option<String>,
    /// The text of each, in the order declared.
    pub skills: Vec<String>,
    pub params: Map<String, Value>,
    pub form: Form,
    pub images: Vec<ImageInput>,
    /// For a critic, the work: it is shown whether or not the prompt prints it.
    pub judged: Vec<RelPath>,
    /// The fields of its result that a `skip_when` reads.
    pub exports: Vec<String>,
    #[serde(skip)]
    pub timeout: Duration,
}

#[derive(Clone, Debug, Serialize)]
pub enum Form {
    Text,
    Json(Option<Schema>),
    /// One for each output.
    Images,
}

#[derive(Clone, Debug, Serialize)]
pub enum ImageInput {
    File(Artifact),
    /// The images that came with the pass's events.
    Attachments,
}

impl ModelCall {
    /// The fields of `result` that are read later.
    pub fn exported_from(&self, result: &Value) -> impl Iterator<Item = (String, Value)> {
        self.exports.iter().filter_map(|name| Some((name.clone(), result.get(name)?.clone())))
    }

    pub fn draws(&self) -> bool {
        matches!(self.form, Form::Images)
    }
}

impl ImageInput {
    pub fn file(&self) -> Option<Artifact> {
        if let ImageInput::File(file) = self { Some(file.clone()) } else { None }
    }
}
