//! The variables that a program is given, and keeping the secrets among them out of what it prints.

use std::collections::BTreeMap;

use conduit_flow::{EnvValue, Ticket};
use serde_json::Value;

use super::Workshop;
use crate::environment::Environment;
use crate::visit::{Setback, Visit};

/// Masking a shorter value would garble ordinary text.
const SECRET_BYTES_MIN: usize = 8;

impl Workshop {
    pub(super) fn env(
        &self,
        variables: &BTreeMap<String, EnvValue>,
        visit: &Visit,
    ) -> Result<BTreeMap<String, String>, Setback> {
        let mut env = self.base_env.clone();
        env.extend(self.environment.values_of(variables));
        let file = |name, content: Option<String>| {
            let path = content.map(|content| self.hand_in(name, visit, content + "\n")).transpose()?;
            Ok::<_, Setback>(path.map_or("/dev/null".to_owned(), |path| path.to_string_lossy().into_owned()))
        };
        let is_child = visit.assignment.origin.is_some();
        let survivors = visit.survivors.as_ref().map(|survivors| Value::from(self.describe_all(survivors)).to_string());
        env.extend(self.asset_of(&visit.card).map(|id| ("CONDUIT_ASSET_ID".to_owned(), id)));
        let own = [
            ("CONDUIT_CARD_ID", visit.card.to_string()),
            ("CONDUIT_CARD_DIR", self.card_dir(visit).to_string_lossy().into_owned()),
            ("CONDUIT_STATION", visit.station.to_string()),
            ("CONDUIT_ATTEMPT", visit.attempt.to_string()),
            ("CONDUIT_REWORK_COUNT", visit.rework_count.to_string()),
            ("CONDUIT_IDEMPOTENCY_KEY", visit.idempotency_key.clone()),
            ("CONDUIT_FEEDBACK", file("feedback", (!visit.feedback.is_empty()).then(|| visit.feedback.join("\n")))?),
            (
                "CONDUIT_CARD",
                file("card", is_child.then(|| self.describe(&visit.card, &visit.assignment).to_string()))?,
            ),
            ("CONDUIT_SURVIVORS", file("survivors", survivors)?),
        ];
        if let Some(walk) = &visit.walk {
            env.insert("CONDUIT_STATE".to_owned(), file("state", Some(Value::from(walk.state.clone()).to_string()))?);
        }
        if let Some(ticket) = visit.ticket() {
            env.insert("CONDUIT_ISSUE".to_owned(), file("issue", Some(serde_json::json!(ticket).to_string()))?);
            env.extend(ticket_variables(ticket));
        }
        env.extend(own.map(|(name, value)| (name.to_owned(), value)));
        Ok(env)
    }
}

pub(super) fn ticket_variables(ticket: &Ticket) -> impl Iterator<Item = (String, String)> {
    let Ticket { id, identifier, title, state, url, branch_name, .. } = ticket;
    let given =
        [("ID", id), ("IDENTIFIER", identifier), ("TITLE", title), ("STATE", state)].map(|(name, it)| (name, Some(it)));
    let all = given.into_iter().chain([("URL", url.as_ref()), ("BRANCH", branch_name.as_ref())]);
    all.map(|(name, value)| (format!("CONDUIT_ISSUE_{name}"), value.map_or(String::new(), |it| it.replace('\0', ""))))
}

/// What a program prints may go into alerts and the journal, but the secrets that it was given may not.
pub(crate) fn mask(environment: &Environment, variables: &BTreeMap<String, EnvValue>, text: &str) -> String {
    let secrets = variables.values().filter_map(|value| match value {
        EnvValue::From(source) => environment.passed_on(source).filter(|secret| secret.len() >= SECRET_BYTES_MIN),
        EnvValue::Literal(_) => None,
    });
    let in_json = |secret: &str| Value::from(secret).to_string().trim_matches('"').to_owned();
    let secrets: Vec<String> = secrets.collect();
    // Output is also handled a line at a time, and programs trim what they are given.
    let lines =
        secrets.iter().flat_map(|secret| secret.lines()).map(str::trim).filter(|it| it.len() >= SECRET_BYTES_MIN);
    let mut parts: Vec<&str> = secrets.iter().map(String::as_str).chain(lines).collect();
    // Masking a part of one first would leave the rest of it.
    parts.sort_by_key(|part| std::cmp::Reverse(part.len()));
    parts.into_iter().fold(text.to_owned(), |text, part| text.replace(part, "***").replace(&in_json(part), "***"))
}
