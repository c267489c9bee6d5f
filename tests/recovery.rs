//! Deliveries that GitHub could not make.

use serde_json::json;

use crate::support::github::Deliveries;
use crate::support::*;

const DAY_SECS: i64 = 86_400;

fn recovering() -> (World, Deliveries) {
    let mut world = World::new();
    let github = Deliveries::start(&mut world);
    let keys = format!(
        "recover: {{repository: acme/web, hook_id: 7, api_url: '{}', interval_seconds: 0.1}}, \
         when: [{{header: X-GitHub-Event, not_in: [issues]}}, {{json_path: $.bot, present: false}}]",
        github.url
    );
    world.write_flow("flow.yaml", &[sh("note", "mark ${GITHUB_TOKEN-unseen}", "inputs: [event.json]")], &hook(&keys));
    (world, github)
}

fn stored(world: &World) -> Vec<String> {
    world.events().iter().map(|event| event["event_id"].as_str().unwrap().to_owned()).collect()
}

/// Makes it seem that the last scan was long ago.
fn reach_back(world: &World) {
    let database = rusqlite::Connection::open(world.path("home/conduit.sqlite")).unwrap();
    let sql =
        "UPDATE facts SET value = json_set(value, '$.began_at', 0, '$.scanned_at', 0) WHERE name LIKE 'recovery/%'";
    assert_eq!(database.execute(sql, []).unwrap(), 1);
}

#[test]
fn what_was_missed_during_downtime_runs_once_and_in_order() {
    let (world, github) = recovering();
    github.record("before-it-was-served", 502, 60, json!({}));
    let listener = world.listen();
    github.await_scan();
    listener.deliver("timed-out", json!({})).is("accepted");
    drop(listener);

    for guid in ["timed-out", "first", "redelivered", "first"] {
        github.record(guid, 502, 0, json!({"n": guid}));
    }
    (0..250).for_each(|n| github.record(&format!("fine-{n}"), 200, 0, json!({})));
    github.record("redelivered", 200, 0, json!({}));
    github.record("unwanted", 502, 0, json!({"bot": true}));
    github.record("expired", 502, 0, json!(null));
    github.record("second", 503, 0, json!({}));
    let listener = world.listen();
    github.await_scan();
    assert_eq!(stored(&world), ["timed-out", "first", "second"]);
    wait_until("the note", || world.conduit("events --id expired").stdout.contains("no longer has"));
    listener.deliver("second", json!({})).is("duplicate");
    let runs = world.await_all_complete();
    let input = world.artifact(runs[1]["run_id"].as_str().unwrap(), "event.json");
    assert!(input.contains(r#"{"n":"first"}"#) && input.contains("push") && !input.contains("sha256="), "{input}");

    drop(listener);
    let _listener = world.listen();
    github.await_scan();
    assert_eq!(github.state().fetched, ["timed-out", "first", "unwanted", "expired", "second"]);
    assert_eq!(world.marks(), ["unseen"; 3]);
}

#[test]
fn a_scan_outlasts_rate_limits_and_errors_and_finds_what_is_listed_late() {
    let (world, github) = recovering();
    let spent = "x-ratelimit-remaining: 0\r\nx-ratelimit-reset: 1\r\n";
    github.state().faults.extend([(403, spent.into()), (429, "retry-after: 1\r\n".into()), (500, String::new())]);
    let listener = world.listen();
    github.await_scan();
    listener.await_output("answered 500");
    assert_eq!(listener.output().matches("rate limit").count(), 2);
    // The pauses took two seconds, so this is after the first scan began and before the last.
    github.record("listed-late", 502, 1, json!({}));
    world.await_marks(1);
    world.await_all_complete();
}

#[test]
fn no_scan_looks_past_the_dedup_horizon() {
    let (world, github) = recovering();
    let listener = world.listen();
    github.await_scan();
    drop(listener);
    reach_back(&world);
    github.record("too-old", 502, 31 * DAY_SECS, json!({}));
    github.record("old", 502, 29 * DAY_SECS, json!({}));
    let _listener = world.listen();
    github.await_scan();
    assert_eq!(stored(&world), ["old"]);
    world.await_all_complete();
}

#[test]
fn a_bad_token_or_setting_is_reported() {
    let (mut world, _github) = recovering();
    world.set_env("GITHUB_TOKEN", "revoked");
    let listener = world.listen();
    listener.await_output("check that the token is valid");
    listener.deliver("live", json!({})).is("accepted");
    world.await_all_complete();
    world.set_env("GITHUB_TOKEN", "");
    world.conduit("listen --flows flow.yaml --validate").exits(2).says("GITHUB_TOKEN");

    for (keys, complaint) in [
        ("recover: {repository: web, hook_id: 7}", "acme/web"),
        ("recover: {organization: acme, hook_id: 7, api_url: 'http://github.invalid'}", "https"),
        ("recover: {organization: acme, hook_id: 7}, event_id: {from: content_hash}", "could run twice"),
    ] {
        World::with_flow(&[sh("a", "true", "")], &hook(keys)).conduit("validate flow.yaml").exits(2).says(complaint);
    }
}

#[test]
fn a_missed_delivery_is_offered_to_every_binding_that_a_live_one_would_reach() {
    for second_recovers in [false, true] {
        let (mut world, github) = recovering();
        world.set_env("OTHER_SECRET", "that-of-another-sender");
        let recover =
            format!("recover: {{repository: acme/web, hook_id: 7, api_url: '{}', interval_seconds: 0.1}}", github.url);
        let binding = |hook: &str, kind: &str, keys: &str| {
            format!("    - {{{hook}, when: [{{json_path: $.kind, in: [{kind}]}}], {keys}}}\n")
        };
        let bindings = [
            binding(HOOK, "a", &recover),
            binding(HOOK, "b", if second_recovers { &recover } else { "" }),
            binding(&HOOK.replace("HOOK_SECRET", "OTHER_SECRET"), "c", ""),
            binding(&HOOK.replace("/hook", "/elsewhere"), "d", ""),
        ];
        let channels = format!("channels:\n  ingress:\n{}", bindings.concat());
        world.write_flow("flow.yaml", &[sh("note", "true", "")], &channels);
        let _listener = world.listen();
        github.await_scan();
        let kinds = ["a", "b", "c", "d"];
        kinds.iter().for_each(|kind| github.record(kind, 502, 0, json!({"kind": kind})));
        github.await_scan();
        assert_eq!(stored(&world), ["a", "b"]);
        assert_eq!(github.state().fetched, kinds);
        world.await_all_complete();
    }
}

#[test]
fn a_delivery_that_cannot_be_fetched_holds_up_no_other_and_is_tried_again() {
    let (world, github) = recovering();
    let listener = world.listen();
    github.await_scan();
    drop(listener);
    reach_back(&world);
    github.state().broken = Some("stuck");
    github.record("stuck", 502, DAY_SECS, json!({}));
    github.record("later", 502, DAY_SECS, json!({}));
    let listener = world.listen();
    github.await_scan();
    listener.await_output("answered 500");
    assert_eq!(stored(&world), ["later"]);

    github.state().broken = None;
    github.await_scan();
    assert_eq!(stored(&world), ["later", "stuck"]);
    assert_eq!(github.state().fetched.iter().filter(|guid| *guid == "later").count(), 1);
    world.await_all_complete();
}
