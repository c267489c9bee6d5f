//! Codex: `codex exec --json`, which prints a JSON event a line.

use std::fs::{self, File};
use std::io::{Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use conduit_engine::harness::{Account, Errand, Event, Harness, Launch, Reader, Trouble};
use conduit_flow::{HarnessKind, Key, Shape, Traits};
use conduit_store::{Millis, Usage};
use jiff::civil::{DateTime, Time};
use jiff::tz::TimeZone;
use jiff::{Span, Timestamp};
use serde_json::Value;

use super::{count, prompt_with_definition, text, trouble_of_status};

const SANDBOXES: &[&str] = &["read-only", "workspace-write", "danger-full-access"];
const APPROVALS: &[&str] = &["never", "on-request"];
const STATE_VARIABLE: &str = "CODEX_HOME";
/// It names the minute of a reset, and drops the seconds.
const MINUTE_MS: Millis = 60_000;
const ROLLOUT_TAIL_BYTES: u64 = 4 << 20;

pub const KIND: HarnessKind = HarnessKind {
    name: "codex",
    aliases: &["codex-exec"],
    keys: &[
        Key("sandbox", Shape::Choice(SANDBOXES), "Codex: `read-only` is read-only; Conduit confines it in any case"),
        Key("ask_for_approval", Shape::Choice(APPROVALS), "Codex: `never` by default; a request is refused"),
        Key("skip_git_repo_check", Shape::Flag, "Codex: true by default"),
        Key("trust_project", Shape::Flag, "Load the workspace's own settings, hooks and MCP servers"),
    ],
    vet: |settings| {
        Ok(Traits {
            program: Some("codex".to_owned()),
            variables: ["CODEX_API_KEY", "OPENAI_API_KEY", "OPENAI_BASE_URL"].map(String::from).into(),
            read_only: settings.get("sandbox").is_some_and(|sandbox| sandbox == "read-only"),
            reports_usage: true,
            cache_percents: Some([50, 100]),
            ..Traits::default()
        })
    },
};

pub struct Adapter;

impl Harness for Adapter {
    fn launch(&self, errand: &Errand) -> Result<Launch, String> {
        let settings = Value::from(errand.profile.vetted.settings.clone());
        let mut args: Vec<String> = ["exec", "--json"].map(String::from).into();
        args.extend((settings["skip_git_repo_check"] != false).then(|| "--skip-git-repo-check".to_owned()));
        args.extend((settings["trust_project"] == true).then(|| "--trust".to_owned()));
        args.extend(errand.profile.model.iter().map(|model| format!("--model={model}")));
        let config = [
            // Its own sandbox, bubblewrap, cannot start within the kernel's, so every command would fail.
            ("sandbox_mode", Some("danger-full-access".into())),
            ("approval_policy", Some(settings["ask_for_approval"].as_str().unwrap_or(APPROVALS[0]).into())),
            // It does not read the variable itself.
            ("openai_base_url", errand.env.get("OPENAI_BASE_URL").map(|url| url.trim().into())),
            // Where they cannot be sent, it waits five seconds before it exits.
            ("analytics.enabled", Some(Value::Bool(false))),
        ];
        // These JSON values are TOML too.
        let config = config.into_iter().filter_map(|(key, value)| Some(format!("{key}={}", value?)));
        args.extend(config.flat_map(|setting| ["-c".to_owned(), setting]));
        args.extend(errand.session.into_iter().flat_map(|id| ["resume", "--", id]).chain(["-"]).map(String::from));

        let mut env = vec![(STATE_VARIABLE, errand.state_dir.display().to_string())];
        env.extend(errand.env.get("OPENAI_API_KEY").map(|key| ("CODEX_API_KEY", key.clone())));
        Ok(Launch { args, env, stdin: Some(prompt_with_definition(errand)), files: Vec::new() })
    }

    fn reader(&self, errand: &Errand) -> Box<dyn Reader> {
        let zone = errand.env.get("TZ").map(|name| name.trim_start_matches(':'));
        let zone = zone.map(|name| TimeZone::get(name).or_else(|_| TimeZone::posix(name)).unwrap_or(TimeZone::UTC));
        Box::new(Stream {
            account: Account { is_cumulative: true, ..Account::default() },
            answer: String::new(),
            state_dir: errand.env.get(STATE_VARIABLE).map_or(errand.state_dir.to_owned(), PathBuf::from),
            zone: zone
                .or_else(|| TimeZone::tzif("local", &fs::read("/etc/localtime").ok()?).ok())
                .unwrap_or(TimeZone::UTC),
        })
    }
}

struct Stream {
    account: Account,
    answer: String,
    state_dir: PathBuf,
    /// In which it tells the time.
    zone: TimeZone,
}

impl Reader for Stream {
    fn take(&mut self, line: &str) -> Vec<Event> {
        let event: Value = serde_json::from_str(line).unwrap_or_default();
        let item = &event["item"];
        let called = |name: &str, arguments: String| vec![Event::Called(name.to_owned(), arguments)];
        match (event["type"].as_str().unwrap_or_default(), item["type"].as_str().unwrap_or_default()) {
            ("thread.started", _) => self.account.session = event["thread_id"].as_str().map(str::to_owned),
            ("item.started", "command_execution") => return called("command", text(&item["command"])),
            ("item.completed", "command_execution") if item["status"] == "declined" => {
                return vec![Event::Denied("command".to_owned())];
            }
            ("item.completed", "command_execution") => return vec![Event::Returned(text(&item["aggregated_output"]))],
            ("item.completed", "file_change") => return called("file_change", item["changes"].to_string()),
            ("item.completed", "web_search") => return called("web_search", text(&item["query"])),
            ("item.completed", "mcp_tool_call") => return called(&text(&item["tool"]), item["arguments"].to_string()),
            ("item.completed", "agent_message") => {
                self.answer = text(&item["text"]);
                return vec![Event::Said(self.answer.clone())];
            }
            // Neither is fatal: it also says so that it is reconnecting.
            ("item.completed", "error") => return vec![Event::Said(text(&item["message"]))],
            ("error", _) => return vec![Event::Said(text(&event["message"]))],
            ("turn.completed", _) => {
                (self.account.usage, self.account.ending) = (usage(&event["usage"]), Some(Ok(self.answer.clone())));
            }
            ("turn.failed", _) => {
                self.account.ending =
                    Some(Err(trouble(text(&event["error"]["message"]), Timestamp::now(), &self.zone)));
            }
            _ => {}
        }
        Vec::new()
    }

    fn finish(self: Box<Self>, _: Option<i32>) -> Account {
        let recorded = || recorded_usage(&self.state_dir, self.account.session.as_ref()?);
        Account { usage: self.account.usage.or_else(recorded), ..self.account }
    }
}

fn usage(counts: &Value) -> Option<Usage> {
    let [input, cache_read_tokens, cache_write_tokens, output_tokens] =
        ["input_tokens", "cached_input_tokens", "cache_write_input_tokens", "output_tokens"]
            .map(|key| count(&counts[key]));
    let input_tokens = input.saturating_sub(cache_read_tokens + cache_write_tokens);
    counts.is_object().then_some(Usage { input_tokens, cache_read_tokens, cache_write_tokens, output_tokens })
}

/// A turn that does not complete prints no usage, but the session's file under `sessions/YYYY/MM/DD` has it.
fn recorded_usage(state_dir: &Path, session: &str) -> Option<Usage> {
    let entries = |dir: PathBuf| fs::read_dir(dir).into_iter().flatten().flatten();
    let dirs = |dir: PathBuf| entries(dir).map(|entry| entry.path());
    let mut files = dirs(state_dir.join("sessions")).flat_map(dirs).flat_map(dirs).flat_map(entries);
    let ending = format!("-{session}.jsonl");
    // The agent can write here, and a pipe in the file's place would never end.
    let entry = files.find(|it| {
        it.file_name().to_string_lossy().ends_with(&ending) && it.file_type().is_ok_and(|kind| kind.is_file())
    })?;
    let (mut file, mut tail) = (File::open(entry.path()).ok()?, Vec::new());
    file.seek(SeekFrom::Start(file.metadata().ok()?.len().saturating_sub(ROLLOUT_TAIL_BYTES))).ok()?;
    file.take(ROLLOUT_TAIL_BYTES).read_to_end(&mut tail).ok()?;
    let mut records = tail.rsplit(|byte| *byte == b'\n').filter_map(|line| serde_json::from_slice::<Value>(line).ok());
    records.find_map(|it| {
        usage(&it["payload"]["thread_token_usage"]).or(usage(&it["payload"]["info"]["total_token_usage"]))
    })
}

/// It gives no codes, only prose.
fn trouble(why: String, now: Timestamp, zone: &TimeZone) -> Trouble {
    let lower = why.to_lowercase();
    let has = |phrases: &[&str]| phrases.iter().any(|phrase| lower.contains(phrase));
    let status =
        lower.split("status").skip(1).find_map(|rest| rest.trim_start_matches([':', ' ']).get(..3)?.parse().ok());
    match status {
        _ if has(&["hit your usage limit"]) => Trouble::Capped(why, reset(&lower, now, zone)),
        _ if has(&["quota exceeded", "out of credits"]) => Trouble::NoCredit(why),
        Some(status) => trouble_of_status(status, why),
        None if has(&["rate limit"]) => Trouble::Capped(why, None),
        None if has(&["stream disconnected", "connection failed", "high demand", "at capacity"]) => {
            Trouble::Unavailable(why)
        }
        None => Trouble::Failed(why),
    }
}

/// `try again at 4:15 am`, `at jul 23rd, 2026 4:15 am`, or `in 2 days 17 hours 14 minutes`.
fn reset(message: &str, now: Timestamp, zone: &TimeZone) -> Option<Millis> {
    let (preposition, when) = message.rsplit_once("try again ")?.1.trim_end_matches(['.', ' ']).split_once(' ')?;
    let now = now.to_zoned_datetime(zone.clone());
    let moment = match (preposition, when.split_once(", ")) {
        ("in", _) => now.checked_add(when.parse::<Span>().ok()?).ok()?,
        (_, Some((day, rest))) => {
            let plain = format!("{} {rest}", day.trim_end_matches(char::is_alphabetic));
            DateTime::strptime("%b %d %Y %I:%M %p", plain).ok()?.to_zoned_datetime(zone.clone()).ok()?
        }
        (_, None) => now.with().time(Time::strptime("%I:%M %p", when).ok()?).build().ok()?,
    };
    Some(moment.timestamp().as_millisecond() + MINUTE_MS)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cap_ends_a_minute_after_the_time_that_it_names_in_the_programs_zone() {
        let (now, zone) = ("2027-01-04T10:00:00Z".parse().unwrap(), TimeZone::posix("CET-1").unwrap());
        for (when, ends) in [
            ("at 7:22 PM.", Some("2027-01-04T18:23:00Z")),
            ("at Jan 5th, 2027 8:21 AM.", Some("2027-01-05T07:22:00Z")),
            ("at Aug 21st, 2027 12:05 AM.", Some("2027-08-20T23:06:00Z")),
            ("in 2 days 17 hours 14 minutes.", Some("2027-01-07T03:15:00Z")),
            ("later.", None),
        ] {
            let why = format!("You’ve hit your usage limit. Upgrade, or try again {when}");
            let ends = ends.map(|it| it.parse::<Timestamp>().unwrap().as_millisecond());
            assert_eq!(trouble(why.clone(), now, &zone), Trouble::Capped(why, ends));
        }
    }

    #[test]
    fn other_failures_are_told_apart_by_their_words() {
        let sorted = |why: &str| trouble(why.to_owned(), Timestamp::UNIX_EPOCH, &TimeZone::UTC);
        assert!(matches!(sorted("unexpected status 401 Unauthorized: no, url: http://a:500"), Trouble::BadKey(_)));
        assert!(matches!(sorted("exceeded retry limit, last status: 429 Too Many Requests"), Trouble::Capped(_, None)));
        assert!(matches!(sorted("unexpected status 404 Not Found: model: nope"), Trouble::Invalid(_)));
        assert!(matches!(sorted("Quota exceeded. Check your plan and billing details."), Trouble::NoCredit(_)));
        assert!(matches!(sorted("stream disconnected before completion"), Trouble::Unavailable(_)));
        assert!(matches!(sorted("status é"), Trouble::Failed(_)));
    }
}
