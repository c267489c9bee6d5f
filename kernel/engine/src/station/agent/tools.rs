//! The tools that a model is offered, and the one way in which each is called: decided, journaled, and then run.

use std::path::PathBuf;
use std::time::Instant;

use conduit_flow::{Tool, ToolLoop};
use serde::Deserialize;
use serde_json::{Value, json};

use super::Shift;
use super::bash::Programs;
use super::files::{self, Change};
use crate::services::{ToolCall, ToolResult, ToolSpec};
use crate::visit::Setback;

/// Of what a model is shown of one call.
pub(super) const RESULT_BYTES_MAX: usize = 48 << 10;

#[derive(Deserialize)]
#[serde(tag = "name", content = "arguments")]
enum Request {
    Read {
        #[serde(alias = "file_path")]
        path: String,
        offset: Option<usize>,
        limit: Option<usize>,
    },
    Write {
        #[serde(alias = "file_path")]
        path: String,
        content: String,
    },
    Edit {
        #[serde(alias = "file_path")]
        path: String,
        old_string: String,
        new_string: String,
        replace_all: Option<bool>,
    },
    Bash {
        command: String,
    },
}

/// What the Law has allowed, with real paths.
enum Action {
    Read(PathBuf, Option<usize>, Option<usize>),
    Write(PathBuf, String),
    Edit(PathBuf, Change),
    Run(Vec<String>),
}

pub(super) fn specs(terms: &ToolLoop) -> Vec<ToolSpec> {
    let (text, number) = (json!({"type": "string"}), json!({"type": "integer"}));
    let spec = |tool: &Tool| {
        let (description, properties, required) = match tool {
            Tool::Read => (
                "Reads a text file or lists a directory. `offset` is the first line, from 1, and `limit` the number of lines."
                    .to_owned(),
                json!({"path": text, "offset": number, "limit": number}),
                json!(["path"]),
            ),
            Tool::Write => (
                "Creates or replaces a file, and makes its directories.".to_owned(),
                json!({"path": text, "content": text}),
                json!(["path", "content"]),
            ),
            Tool::Edit => (
                "Replaces `old_string` in a file. It has to occur exactly once, unless `replace_all` is true.".to_owned(),
                json!({"path": text, "old_string": text, "new_string": text, "replace_all": {"type": "boolean"}}),
                json!(["path", "old_string", "new_string"]),
            ),
            Tool::Bash => {
                let how = match terms.has_shell {
                    true => "Runs a line of sh in the workspace.",
                    false => "Runs one program in the workspace. There is no shell: quotes work, and pipes, redirects, `;`, \
                              `cd`, variables and `*` do not.",
                };
                let description = format!("{how} The only programs are: {}.", terms.programs.join(", "));
                (description, json!({"command": text}), json!(["command"]))
            }
        };
        let parameters = json!({"type": "object", "properties": properties, "required": required});
        ToolSpec { name: tool.into(), description, parameters }
    };
    terms.tools.iter().map(spec).collect()
}

pub(super) struct Toolbox<'a> {
    terms: &'a ToolLoop,
    programs: Programs<'a>,
}

impl<'a> Toolbox<'a> {
    pub fn new(shift: &Shift<'a>, terms: &'a ToolLoop) -> Self {
        Self { terms, programs: Programs::new(shift, terms) }
    }

    /// `began` is called before what must not be done twice.
    pub fn call(
        &self,
        shift: &mut Shift,
        call: &ToolCall,
        deadline: Instant,
        began: impl FnOnce() -> Result<(), Setback>,
    ) -> Result<ToolResult, Setback> {
        let request = match self.read(call) {
            Ok(request) => request,
            Err(why) => return Ok(shift.deny(&call.name, why)),
        };
        let (Request::Read { path: subject, .. }
        | Request::Write { path: subject, .. }
        | Request::Edit { path: subject, .. }
        | Request::Bash { command: subject }) = &request;
        let title = format!("{} {subject}", call.name);
        let action = match self.decide(shift, request) {
            Ok(action) => action,
            Err(why) => return Ok(shift.deny(&title, why)),
        };
        shift.note("tool_call", &title);
        shift.log(&title, "");
        let outcome = match action {
            Action::Read(path, offset, limit) => files::read(&path, offset, limit).map_err(|error| error.to_string()),
            Action::Write(path, content) => files::write(&path, &content).map_err(|error| error.to_string()),
            Action::Edit(path, change) => {
                began().map(|()| files::edit(&path, change))?.map_err(|error| error.to_string())
            }
            Action::Run(argv) => began().and_then(|()| self.programs.run(shift, argv, deadline))?,
        };
        if let Err(why) = &outcome {
            let why = why.lines().next_back().unwrap_or_default();
            shift.note("tool_failed", &format!("{}: {why}", call.name));
            shift.log(&format!("{} failed", call.name), why);
        }
        Ok(ToolResult { is_error: outcome.is_err(), text: outcome.unwrap_or_else(|why| why) })
    }

    fn read(&self, call: &ToolCall) -> Result<Request, String> {
        let names: Vec<&str> = self.terms.tools.iter().map(Into::into).collect();
        if !names.contains(&call.name.as_str()) {
            return Err(format!("a call has to be valid JSON, and to name one of these tools: {}", names.join(", ")));
        }
        serde_json::from_str::<Value>(&call.arguments)
            .and_then(|arguments| Request::deserialize(json!({"name": call.name, "arguments": arguments})))
            .map_err(|error| format!("its arguments cannot be read: {error}"))
    }

    /// The Law.
    fn decide(&self, shift: &Shift, request: Request) -> Result<Action, String> {
        Ok(match request {
            Request::Read { path, offset, limit } => Action::Read(shift.may_read(&path)?, offset, limit),
            Request::Write { path, content } => Action::Write(shift.may_write(&path)?, content),
            Request::Edit { path, old_string: old, new_string: new, replace_all } => {
                Action::Edit(shift.may_write(&path)?, Change { old, new, everywhere: replace_all == Some(true) })
            }
            Request::Bash { command } => Action::Run(self.programs.may_run(&command)?),
        })
    }
}

impl Shift<'_> {
    pub(super) fn deny(&self, title: &str, mut why: String) -> ToolResult {
        const TITLE_BYTES_MAX: usize = 250;
        let title = self.mask(title);
        let title = &title[..title.floor_char_boundary(TITLE_BYTES_MAX)];
        why.truncate(why.floor_char_boundary(RESULT_BYTES_MAX));
        self.note("tool_denied", &format!("{title}: {why}"));
        self.log(&format!("denied {title}"), &why);
        ToolResult { text: format!("Denied: {why}."), is_error: true }
    }
}
