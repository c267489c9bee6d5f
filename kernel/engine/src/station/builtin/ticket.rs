//! The builtins that ask the tracker something, or tell it.

use conduit_flow::{ME, Station, Template, Validation, Values, as_text, is_among};
use serde_json::Value;

use crate::slots::Hands;
use crate::station::Workshop;
use crate::visit::{News, Setback, Visit};

/// Leaves room in the state for the rest.
const PLAN_BYTES_MAX: usize = 3_000;

impl Workshop {
    /// `None` if the tracker cannot say: to plan twice costs less than not to plan.
    pub(super) fn find_plan(
        &self,
        marker: &str,
        authors: &[String],
        visit: &Visit,
        hands: &mut Hands,
    ) -> Result<Option<String>, Setback> {
        match self.ask_tracker(visit, hands, |client, id| client.comments(id))? {
            Ok(comments) => {
                let is_trusted = |name: &String| name == ME || is_among(name, authors);
                let mut trusted = comments.iter().rev().filter(|it| it.author_names.iter().any(is_trusted));
                let plan = trusted.find_map(|it| it.text.trim_start().strip_prefix(marker)).map(str::trim);
                Ok(plan.map(|text| text[..text.floor_char_boundary(PLAN_BYTES_MAX)].to_owned()))
            }
            Err(why) => {
                hands.tell(visit, News::Note("tracker_failed", why));
                Ok(None)
            }
        }
    }

    pub(super) fn comment(
        &self,
        station: &Station,
        template: &Template,
        visit: &Visit,
        hands: &Hands,
    ) -> Result<Values, Setback> {
        match String::from_utf8_lossy(&self.fill(station, template, visit)?).trim() {
            "" => return Err(Setback::Broken("its text came out empty, so nothing was posted".to_owned())),
            text => hands.tell(visit, News::Comment(visit.idempotency_key.clone(), text.to_owned())),
        }
        Ok(Values::new())
    }

    pub(super) fn record_validation(&self, validation: &Validation, visit: &Visit, hands: &Hands) -> Values {
        let value = |key: &String| visit.walk.as_ref().and_then(|walk| walk.state.get(key));
        let verdict = if value(&validation.passed_key) == Some(&Value::Bool(true)) { "PASSED" } else { "FAILED" };
        let command = validation.command.as_ref().map(|command| format!("Command: {command}"));
        let summary = validation.summary_key.as_ref().and_then(value).filter(|it| !it.is_null()).map(as_text);
        let parts = [Some(format!("Validation ({}): {verdict}", validation.name)), command, summary];
        let text = parts.into_iter().flatten().filter(|part| !part.trim().is_empty()).collect::<Vec<_>>().join("\n\n");
        hands.tell(visit, News::Comment(visit.idempotency_key.clone(), text));
        validation.key.iter().map(|key| (key.clone(), visit.ticket().is_some().into())).collect()
    }
}
