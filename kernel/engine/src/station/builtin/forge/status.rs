//! `commit_status`, which only says what goes into the outbox.

use conduit_flow::{CommitState, StatusRule, StatusSource, Values};
use serde_json::Value;

use super::Task;
use crate::dealing::Deed;
use crate::visit::Setback;

impl Task<'_> {
    pub(in crate::station::builtin) fn set_status(self, rule: &StatusRule) -> Result<Values, Setback> {
        if self.event()?.is_none() {
            return Err(Setback::Broken("no_commit: the input names no commit to give a status".to_owned()));
        }
        let holds = |key| self.visit.walk.as_ref().and_then(|walk| walk.state.get(key)) == Some(&Value::Bool(true));
        let state = match &rule.says {
            StatusSource::Fixed(state) => *state,
            StatusSource::Key(key) if holds(key) => CommitState::Success,
            StatusSource::Key(_) => CommitState::Failure,
        };
        let context = rule.context.clone().unwrap_or_else(|| format!("conduit/{}", self.shop.run.flow));
        let text = self.fill(rule.description.as_ref())?.unwrap_or_default();
        self.tell(Deed::Status { name: self.visit.idempotency_key.clone(), context, state, text })?;
        Ok(Values::new())
    }
}
