//! What an agent is told, beyond what any model is.

use conduit_flow::{Form, as_text};

use super::Shift;
use crate::services::ModelRequest;
use crate::station::locate;
use crate::visit::Setback;

impl Shift<'_> {
    pub(super) fn begin(&self) -> Result<ModelRequest, Setback> {
        let mut request = self.shop.request(self.station, &self.agent.call, self.visit)?;
        request.prompt = format!("{}\n\n## Your workspace\n{}", request.prompt.trim_end(), self.terms());
        Ok(request)
    }

    fn terms(&self) -> String {
        let (Shift { station, agent, bounds, .. }, card) = (self, &self.visit.assignment);
        // As JSON, since the names of owned paths come from outside.
        let list = |paths: Vec<std::path::PathBuf>| {
            serde_json::Value::from_iter(paths.iter().map(|path| path.to_string_lossy())).to_string()
        };
        let located = |files: &[_]| list(files.iter().map(|file| locate(file, card)).collect());
        let mut lines = vec!["Paths start at your workspace, which is the current directory.".to_owned()];
        if !station.inputs.is_empty() {
            lines.push(format!("The files given for this task are {}.", located(&station.inputs)));
        }
        let cards_own = card.owned_paths.iter().map(|path| path.as_path().to_owned()).collect();
        lines.push(match bounds.owned.as_slice() {
            [] if card.owned_paths.is_empty() => "You cannot change anything in it.".to_owned(),
            [] => format!("You cannot change anything in it. The work on this task is in {}.", list(cards_own)),
            [all] if all.as_os_str().is_empty() => "You may write in it.".to_owned(),
            some => format!("You may write only {}. Other agents may be at work on the rest.", list(some.to_vec())),
        });
        lines.push("Temporary files go in $TMPDIR.".to_owned());
        if !agent.read_only && !station.outputs.is_empty() {
            lines.push(format!("Before you finish, you have to write {}.", located(&station.outputs)));
            if let Form::Json(Some(schema)) = &agent.call.form {
                lines.push(format!("The first has to be JSON that fits this JSON Schema: {}", as_text(&schema.json)));
            }
        }
        lines.join("\n")
    }
}
