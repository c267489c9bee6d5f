//! The keys of what the listener fetches for itself: ticks, dropped files and missed deliveries.

use std::time::Duration;

use jiff::tz::TimeZone;

use super::SECOND;
use crate::binding::{DropBox, Recovery};
use crate::cadence::{Missed, Schedule};
use crate::cursor::{Cursor, Fields};
use crate::load::worker;
use crate::model::HostPath;
use crate::problem::Code;
use crate::urls::is_private_url;

pub(super) const SCHEDULE_KEYS: &[&str] = &["cron", "timezone", "missed"];
pub(super) const FILE_KEYS: &[&str] = &["path", "settle_seconds", "after", "event_id"];
const RECOVERY_KEYS: &[&str] = &["repository", "organization", "hook_id", "token_env", "api_url", "interval_seconds"];

const SETTLE_DEFAULT: Duration = Duration::from_secs(2);
const SCAN_INTERVAL_DEFAULT: Duration = Duration::from_secs(600);
const API_URL_DEFAULT: &str = "https://api.github.com";
const TOKEN_VARIABLE_DEFAULT: &str = "GITHUB_TOKEN";

pub(super) fn schedule(fields: Fields) -> Option<Schedule> {
    let zone = fields.get("timezone").and_then(|at| {
        let fix = "write it like `Europe/Berlin`, and check that the tzdata package is installed";
        TimeZone::get(at.text()?).ok().or_else(|| at.expected("the name of a time zone", fix))
    });
    let missed =
        fields.get("missed").and_then(|at| at.choice(&[("latest", Missed::RunLatest), ("skip", Missed::Skip)]));
    let at = fields.require("cron")?;
    let schedule = Schedule::new(at.text()?, zone.unwrap_or(TimeZone::UTC), missed.unwrap_or(Missed::RunLatest));
    let fix = "write minute, hour, day, month and weekday in quotes, as in \"0 9 * * 1-5\"";
    schedule.map_or_else(|why| at.fail(Code::InvalidValue, format!("`cron` is not valid: {why}"), fix), Some)
}

pub(super) fn drop_box(fields: Fields) -> Option<DropBox> {
    let deletes = fields.get("after").and_then(|at| at.choice(&[("keep", false), ("delete", true)]));
    Some(DropBox {
        settle: fields.get("settle_seconds").and_then(|at| at.duration(SECOND)).unwrap_or(SETTLE_DEFAULT),
        deletes: deletes.unwrap_or(false),
        dir: HostPath(fields.require("path")?.text()?.into()),
    })
}

pub(super) fn recovery(at: Cursor) -> Option<Recovery> {
    let fields = at.fields(RECOVERY_KEYS, &[])?;
    let owner = fields.one_of(&["repository", "organization"]).and_then(owner);
    let id = fields.require("hook_id").and_then(|at| {
        let fix = "copy the number that ends the address of the webhook's settings page";
        at.text()?.parse::<u64>().ok().or_else(|| at.expected("a whole number", fix))
    });
    let token_env = fields.get("token_env").and_then(|at| worker::variable_name(at, at.text()?));
    Some(Recovery {
        api_url: fields.get("api_url").and_then(api_url).unwrap_or(API_URL_DEFAULT).to_owned(),
        token_env: token_env.unwrap_or(TOKEN_VARIABLE_DEFAULT.to_owned()),
        interval: fields.get("interval_seconds").and_then(|at| at.duration(SECOND)).unwrap_or(SCAN_INTERVAL_DEFAULT),
        hook: format!("{}/hooks/{}", owner?, id?),
    })
}

fn owner(at: Cursor) -> Option<String> {
    let (kind, parts, example) = if at.name == "repository" { ("repos", 2, "acme/web") } else { ("orgs", 1, "acme") };
    let is_name = |part: &str| {
        !matches!(part, "" | "." | "..") && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    let name = at.text()?;
    if name.split('/').count() == parts && name.split('/').all(is_name) {
        return Some(format!("{kind}/{name}"));
    }
    at.expected("its name on GitHub", format!("write it like `{example}`"))
}

/// The token travels to it, so only this machine may be spoken to in the clear.
pub(in crate::load) fn api_url(at: Cursor<'_>) -> Option<&str> {
    let url = at.text()?.trim_end_matches('/');
    if is_private_url(url) {
        return Some(url);
    }
    at.expected("an https URL without a password", "write it like `https://github.example.com/api/v3`")
}
