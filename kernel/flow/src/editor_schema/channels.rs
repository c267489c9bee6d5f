//! The entries of `channels.ingress` and `channels.egress`, with the keys of all their types.

use serde_json::Value;

use super::profile::with_keys;
use super::shapes::{choice, count, either, flag, list, map, number, object, text};
use crate::load::Vendors;

pub fn ingress(vendors: Vendors) -> Value {
    let auth = object([
        ("type", choice(&[vendors.signature_schemes, &["signing"]].concat()), "How the sender signs; Slack: `signing`"),
        ("secret_env", text(), "The name of the secret"),
        ("shared_secret", text(), "`env:NAME`, in place of `secret_env`"),
        ("signing_secret", text(), "`env:NAME`, in place of `secret_env`"),
    ]);
    let event_id = object([
        ("from", choice(&["header", "json_path", "content_hash", "require"]), "Where the id is found"),
        ("name", text(), "For `header`"),
        ("path", text(), "For `json_path`"),
    ]);
    let recover = object([
        ("repository", text(), "`owner/name`"),
        ("organization", text(), "In place of `repository`"),
        ("hook_id", count(), "The webhook's number"),
        ("token_env", text(), "The secret that may read the webhook"),
        ("api_url", text(), "For GitHub Enterprise Server"),
        ("interval_seconds", number(), "Between scans"),
    ]);
    let debounce = object([
        ("quiet_seconds", number(), "Since the latest event"),
        ("max_seconds", number(), "Since the first event, at most"),
    ]);
    let key_part = object([
        ("header", list(text()), "A header, or alternatives"),
        ("json_path", list(text()), "A path into the body, or alternatives"),
    ]);
    let provider = vendors.trackers.iter().fold(object([]), |provider, kind| with_keys(provider, kind.keys));
    let wake = object([
        ("route", text(), "The URL's path"),
        ("secret_env", text(), "The name of the secret that the tracker signs with"),
        ("shared_secret", text(), "`env:NAME`, in place of `secret_env`"),
        ("signing_secret", text(), "`env:NAME`, in place of `secret_env`"),
    ]);
    object([
        ("type", choice(&["webhook", "slack", "schedule", "file", "tracker", "cli"]), "The kind of source"),
        ("auth", auth, "How a delivery is verified"),
        ("event_id", event_id, "What tells a new event from a repeated one"),
        ("when", list(condition()), "Conditions that must all hold"),
        ("cancel_when", list(condition()), "Conditions that stop the subject's pass"),
        ("substrate", map(text()), "The fields of the run's input, as paths into the envelope"),
        ("run_key", list(either(key_part, text())), "Events with one key are passes of one run. Slack: `thread`"),
        ("max_passes", count(), "Later events of the subject are refused"),
        ("on_new_event", choice(&["queue", "supersede"]), "Whether a pass finishes or is stopped"),
        ("route", text(), "Webhook: the URL's path"),
        ("recover", recover, "GitHub: fetch the deliveries that were missed"),
        ("debounce", debounce, "Wait until the subject has gone quiet"),
        ("cron", text(), "Schedule: minute, hour, day, month and weekday"),
        ("timezone", text(), "Schedule: UTC by default"),
        ("missed", choice(&["latest", "skip"]), "Schedule: what becomes of ticks during downtime"),
        ("path", text(), "File: the directory to take files from"),
        ("settle_seconds", number(), "File: how long one has to stay unchanged"),
        ("after", choice(&["keep", "delete"]), "File: what becomes of one that has been stored"),
        ("channel", text(), "Slack: an id or \"#name\""),
        ("direct_messages", flag(), "Slack: also take direct messages"),
        ("transport", choice(&["events", "socket"]), "Slack: how events arrive"),
        ("app_token_env", text(), "Slack: the secret that opens the socket"),
        ("trigger", choice(&["message", "mention", "reaction", "command"]), "Slack: what starts a run"),
        ("reaction", text(), "Slack: only this emoji"),
        ("command", text(), "Slack: only this slash command"),
        ("allow_users", list(text()), "Slack: the member ids that may start a run"),
        ("allow_external", flag(), "Slack: let in people from other workspaces"),
        ("require_files", list(text()), "Slack: `true`, or the kinds of file that a message must bring"),
        ("kind", choice(&Vec::from_iter(vendors.trackers.iter().map(|kind| kind.name))), "Tracker: which one"),
        ("provider", provider, "Tracker: where it is, and the secret that opens it"),
        ("active_states", list(text()), "Tracker: tickets in these states are worked on"),
        ("terminal_states", list(text()), "Tracker: tickets in these states are finished"),
        ("blocker_guard_states", list(text()), "Tracker: in these, a ticket waits for its blockers"),
        ("other_states", list(text()), "Tracker: more states that tickets are moved to"),
        ("required_labels", list(text()), "Tracker: a ticket needs all of these"),
        ("assignee", text(), "Tracker: `me`, somebody's name, or `any`"),
        ("failure_status", text(), "Tracker: where a ticket goes when it is given up"),
        ("tracker_writes", choice(&["agent", "conductor"]), "Tracker: who makes the moves that edges name"),
        ("interval_seconds", number(), "Tracker: between polls"),
        ("max_attempts", count(), "Tracker: failed passes before a ticket is given up"),
        ("max_retry_backoff_seconds", number(), "Tracker: the longest wait after a failed pass"),
        ("max_concurrent_agents", count(), "Tracker: tickets worked on at once"),
        ("max_concurrent_agents_by_state", map(count()), "Tracker: the same, for each state"),
        ("wake", wake, "Tracker: a webhook of its own that starts a poll at once"),
    ])
}

fn condition() -> Value {
    object([
        ("header", text(), "The header to test"),
        ("json_path", text(), "The path into the body to test"),
        ("in", list(text()), "It is one of these"),
        ("not_in", list(text()), "It is none of these"),
        ("present", flag(), "Whether it is there"),
    ])
}

pub fn egress(vendors: Vendors) -> Value {
    object([
        ("type", choice(vendors.egress_kinds), "The kind of channel"),
        ("target", list(text()), "A Slack channel, a URL, or mail addresses"),
        ("url_env", text(), "The secret that holds the webhook's URL, or the mail server's"),
        ("secret_env", text(), "Webhook: the secret that signs requests"),
        ("receiver_deduplicates", flag(), "Webhook: a message in doubt may be sent again under its id"),
        ("from", text(), "Email: the sender"),
        ("password_env", text(), "Email: the secret that holds the server's password"),
        ("timeout_seconds", number(), "Webhook and email: how long to wait for an answer"),
        ("uses", list(choice(&["status", "hitl", "alerts", "delivery"])), "By default, all that no other entry takes"),
        ("hold_timeout_seconds", number(), "How long an ask waits"),
        ("hold_timeout_minutes", number(), "How long an ask waits"),
        ("on_timeout", choice(&["scrap", "proceed_with_findings", "escalate"]), "What follows an unanswered ask"),
    ])
}
