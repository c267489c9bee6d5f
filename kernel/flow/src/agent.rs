//! A model that acts: what runs its tools, and what those may do.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::Serialize;

use crate::harness::Profile;
use crate::work::{EnvValue, ModelCall};

#[derive(Clone, Debug, Serialize)]
pub struct Agent {
    /// Its timeout is that of a whole attempt.
    pub call: ModelCall,
    pub runner: Runner,
    /// It changes nothing in the workspace, and its last words are its result.
    pub read_only: bool,
    pub env: BTreeMap<String, EnvValue>,
    #[serde(skip)]
    pub network: bool,
}

#[derive(Clone, Debug, Serialize)]
pub enum Runner {
    /// The kernel, under the Law.
    Loop(ToolLoop),
    /// Another maker's program.
    Harness(Box<Profile>),
}

#[derive(Clone, Debug, Serialize)]
pub struct ToolLoop {
    pub tools: Vec<Tool>,
    pub calling: ToolCalling,
    /// Names on the `PATH`, paths, and directories, which end in a slash.
    pub programs: Vec<String>,
    /// Whether a shell reads its command lines.
    pub has_shell: bool,
    #[serde(skip)]
    pub turns_max: u32,
    #[serde(skip)]
    pub tokens_max: u64,
    #[serde(skip)]
    pub command_timeout: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, strum::Display, strum::IntoStaticStr)]
pub enum Tool {
    Read,
    Write,
    Edit,
    Bash,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub enum ToolCalling {
    Native,
    /// The tools are described in the prompt, and calls are read from the text.
    Prompted,
    /// Native, unless the server refuses that.
    Auto,
}

impl Tool {
    pub const ALL: [Self; 4] = [Self::Read, Self::Write, Self::Edit, Self::Bash];
}

impl Agent {
    pub fn tool_loop(&self) -> Option<&ToolLoop> {
        match &self.runner {
            Runner::Loop(tool_loop) => Some(tool_loop),
            Runner::Harness(_) => None,
        }
    }

    pub fn profile(&self) -> Option<&Profile> {
        if let Runner::Harness(profile) = &self.runner { Some(profile) } else { None }
    }

    /// Whether it can look at a file that its prompt only names.
    pub fn can_read(&self) -> bool {
        self.tool_loop().is_none_or(|it| it.tools.contains(&Tool::Read))
    }

    /// Whether it has a tool that is made for writing.
    pub fn edits(&self) -> bool {
        let tools = match &self.runner {
            Runner::Loop(it) => {
                return !self.read_only && it.tools.iter().any(|tool| matches!(tool, Tool::Write | Tool::Edit));
            }
            Runner::Harness(profile) => profile
                .tools
                .as_ref()
                .or(profile.vetted.traits.tools.as_ref())
                .filter(|_| !profile.has_unrestricted_tools),
        };
        !self.read_only
            && tools.is_none_or(|tools| tools.iter().any(|tool| tool.contains("Write") || tool.contains("Edit")))
    }

    pub fn runs_programs(&self) -> bool {
        self.tool_loop().is_none_or(|it| it.tools.contains(&Tool::Bash))
    }
}
