//! What a station writes to the state. All of it is checked here, and then all of it is committed, or none.

use std::fs;

use conduit_flow::{Command, CommandResult, ResultSource, Station, Values, decode_text};
use conduit_sandbox::{Exit, Stdout};
use serde_json::{Value, json};

use super::bounds::Writes;
use super::command::{Ran, too_large};
use super::variables::mask;
use super::{Workshop, reading};
use crate::slots::Hands;
use crate::visit::{Setback, Visit};

/// An agent may be given another turn for this.
pub(crate) const UNFINISHED: &str = "unfinished";
const INVALID: &str = "invalid_result";
const FENCE: &str = "```conductor-result";

/// The object in the last block. It is read as JSON, so a fence inside one of its strings ends nothing.
fn last_block(text: &str) -> Option<Result<Values, String>> {
    let begins_line =
        |at: &usize| text[..*at].trim_end_matches([' ', '\t']).chars().next_back().is_none_or(|c| c == '\n');
    let body = &text[text.rmatch_indices(FENCE).map(|(at, _)| at).find(begins_line)? + FENCE.len()..];
    let mut values = serde_json::Deserializer::from_str(body).into_iter::<Values>();
    Some(match values.next() {
        Some(Ok(writes)) if body[values.byte_offset()..].trim_start().starts_with("```") => Ok(writes),
        Some(Err(error)) => Err(format!("its result block is not a JSON object: {error}")),
        _ => Err("its result block has to hold one JSON object, and to be closed".to_owned()),
    })
}

impl Workshop {
    /// What a model is told about its block.
    pub(super) fn result_contract(&self, station: &Station) -> String {
        let key =
            |name: &String| Some(format!("\n- {}: {}", json!(name), self.flow.state.0.get(name)?.kind.describe()));
        let keys: String = station.yields.writes.iter().filter_map(key).collect();
        let content = if keys.is_empty() {
            "It holds {}.".to_owned()
        } else {
            format!("It holds one JSON object, with these keys:{keys}")
        };
        format!(
            "When all is done, and not before, end your final answer with a fenced block that opens with the line {FENCE}\n{content}"
        )
    }

    pub(super) fn checked(&self, station: &Station, visit: &Visit, writes: Values) -> Result<Values, Setback> {
        let state = visit.walk.as_ref().map(|walk| &walk.state);
        let check = self.flow.state.check(&writes, &station.yields.writes, state.unwrap_or(&Values::new()));
        check.map(|()| writes).map_err(|why| Setback::miss(INVALID, why))
    }

    /// One that says nothing about any of its keys must not be taken to agree with their old values.
    pub(super) fn checked_whole(&self, station: &Station, visit: &Visit, writes: Values) -> Result<Values, Setback> {
        match &station.yields.writes {
            keys if writes.is_empty() && !keys.is_empty() => {
                Err(Setback::miss(INVALID, format!("it sets none of {}", json!(keys))))
            }
            _ => self.checked(station, visit, writes),
        }
    }

    /// From a model's last words.
    pub(super) fn read_block(&self, station: &Station, visit: &Visit, text: &str) -> Result<Values, Setback> {
        let yields = &station.yields;
        match last_block(reading::without_reasoning(text)).filter(|_| yields.wants_block()) {
            Some(block) => self.checked_whole(station, visit, block.map_err(|why| Setback::miss(INVALID, why))?),
            // It has nothing to report, and nothing more to do or no more turns to do it in.
            None if yields.writes.is_empty() && (visit.attempt + 1 >= yields.turns_max || self.has_left_off(visit)) => {
                Ok(Values::new())
            }
            None => {
                Err(Setback::miss(UNFINISHED, format!("it does not end with a {FENCE} block; go on, and end with one")))
            }
        }
    }

    pub(super) fn run_for_result(
        &self,
        station: &Station,
        command: &Command,
        rule: &CommandResult,
        visit: &Visit,
        hands: &mut Hands,
    ) -> Result<Values, Setback> {
        let captured = self.slot_file("stdout", visit);
        let wanted = Some(captured.as_path()).filter(|_| !matches!(rule.from, ResultSource::ExitCode(_)));
        let Ran { finished, printed } = self.launch(station, command, Writes::AsItsCard, visit, wanted, hands)?;
        let masked = |text: &str| mask(&self.environment, &command.env, text);
        let stdout = |finished| {
            let read = match self.judge(command, finished)? {
                Stdout::Empty => Ok(String::new()),
                Stdout::Kept => fs::read(&captured).and_then(|bytes| decode_text(&bytes).map(|text| masked(&text))),
                Stdout::TooLarge => Err(too_large()),
            };
            read.map_err(|error| Setback::miss(INVALID, error.to_string()))
        };
        let mut writes = match (&rule.from, &finished.exit) {
            (ResultSource::ExitCode(key), Exit::Code(code)) => Values::from_iter([(key.clone(), (*code == 0).into())]),
            (ResultSource::ExitCode(_), _) => self.judge(command, finished).map(|_| Values::new())?,
            (ResultSource::Text(key), _) => Values::from_iter([(key.clone(), stdout(finished)?.trim().into())]),
            (ResultSource::Json, _) => {
                let object =
                    |value| if let Value::Object(writes) = value { Ok(writes) } else { Err("it is no object".into()) };
                reading::last_valid(&stdout(finished)?, object).map_err(|why| Setback::miss(INVALID, why))?
            }
        };
        if let Some((key, chars_max)) = &rule.output {
            let printed = masked(&printed.read());
            let mut tail = &printed[printed.char_indices().rev().take(*chars_max).last().map_or(0, |(at, _)| at)..];
            // Wide characters and escapes must not turn a red check into a broken one.
            while !tail.is_empty() && self.checked(station, visit, with(&writes, key, tail)).is_err() {
                tail = &tail[tail.ceil_char_boundary(tail.len() / 4 + 1)..];
            }
            writes = with(&writes, key, tail);
        }
        self.checked_whole(station, visit, writes)
    }
}

fn with(writes: &Values, key: &str, text: &str) -> Values {
    writes.clone().into_iter().chain([(key.to_owned(), text.into())]).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_last_block_counts_and_it_has_to_be_whole() {
        let block = |body: &str| format!("{FENCE}\n{body}\n```\n");
        let read = |text: &str| last_block(text).map(|block| block.map(Value::from).map_err(drop));
        let quoting = json!({"a": block("{}")});
        assert_eq!(
            read(&format!("{}Then:\r\n  {} Bye.", block("{\"a\": 1}"), block(&quoting.to_string()))),
            Some(Ok(quoting))
        );
        for broken in [block("{oops"), block("[]"), block("{} {}"), format!("{FENCE}\n{{}}"), block("")] {
            assert_eq!(read(&(block("{}") + &broken)), Some(Err(())), "{broken}");
        }
        assert_eq!(read(&format!("I will end with a {FENCE} block.")), None);
    }
}
