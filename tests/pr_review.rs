//! The shipped flow, started as the README starts it.

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::support::*;

const FLOW: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/flows/pr-review");

fn copy_of_the_flow() -> World {
    let world = World::new();
    for file in ["flow.yaml", "digest.liquid", "sample.json"] {
        world.write(file, &read(format!("{FLOW}/{file}").as_ref()));
    }
    world
}

#[test]
fn dev_needs_no_secret_and_leaves_nothing_behind() {
    let mut world = copy_of_the_flow();
    world.set_env("CONDUIT_HOME", "");
    world.set_env("TMPDIR", world.path("out").to_str().unwrap());
    let mut dev = world.serve("dev . --sample");
    dev.await_output("pass 1: complete");
    dev.await_output("469 changed lines is a lot");
    signal(dev.pid(), Signal::INT);
    assert!(dev.process.wait().unwrap().success());
    assert_eq!(world.path("out").read_dir().unwrap().count(), 0);
}

#[test]
fn a_later_pass_says_what_has_changed_and_bots_are_ignored() {
    let world = copy_of_the_flow();
    let dev = world.serve("dev . --sample");
    dev.await_output("First look");
    world.await_all_complete();

    let mut event: Value = serde_json::from_str(&read(&world.path("project/sample.json"))).unwrap();
    event["action"] = json!("synchronize");
    event["pull_request"]["head"]["sha"] = json!("0123456789abcdef");
    event["pull_request"]["labels"] = json!([{"name": "urgent"}, {"name": "payments", "id": u64::MAX}]);
    event["pull_request"]["additions"] = json!(12);
    world.write("next.json", &event.to_string());
    world.conduit("send pr-review next.json --id next").exits(0).says("accepted");
    world.conduit("send flow.yaml next.json --id next").exits(0).says("duplicate");
    world.conduit("send pr-review next.json -H X-GitHub-Event:issues").exits(0).says("filtered");
    event["sender"]["type"] = json!("Bot");
    world.write("bot.json", &event.to_string());
    world.conduit("send pr-review bot.json").exits(0).says("filtered");
    world.write("broken.json", "{");
    world.conduit("send pr-review broken.json").exits(1).says("400");

    let runs = world.await_all_complete();
    let digest = "\
*example-org/shop#42: Retry card payments that time out*
https://github.example/example-org/shop/pull/42
example-author proposes `retry-payments` for `main`: 3 commit(s), 11 file(s), +12 -57

Since the last look:
• New code, 5f1c9d2 to 0123456. It was 3 commit(s), 11 file(s), +412 -57
• Labels: payments, urgent (were: payments)

Before reviewing:
• It has no description

Covers: synchronize by example-author
";
    assert_eq!(world.artifact(runs[0]["run_id"].as_str().unwrap(), "digest.md"), digest);
}
