//! One run by hand: attempts, effects, budgets, checkpoints, and looking at it afterwards.

use std::fs;

use serde_json::{Value, json};

use crate::support::*;

const ONE_ATTEMPT: &str = "budgets: {per_card: {max_execution_attempts: 1}}\n";

#[test]
fn input_flows_through_stations_as_files() {
    let stations = [
        sh("shout", "tr a-z A-Z < in.txt", "inputs: [in.txt], outputs: [out/loud.txt]"),
        sh(
            "count",
            "echo noise; wc -c < out/loud.txt > size; cmp in.txt $CONDUIT_INPUT",
            "inputs: [out/loud.txt], outputs: [size]",
        ),
    ];
    let world = World::with_flow(&stations, "");
    let printed = world.conduit("run . --run-id r --input-inline $(hello) --json").exits(0).objects();
    assert_eq!([&printed[0]["outcome"], &printed[0]["passes"]], [&json!("complete"), &json!(1)]);
    assert_eq!([world.artifact("r", "out/loud.txt"), world.artifact("r", "size")], ["$(HELLO)", "8\n"]);
    assert_eq!(world.status("r")["cards"][0]["id"], "entry-r");

    let kinds: Vec<Value> =
        world.conduit("journal r --json").objects().iter().map(|entry| entry["kind"].clone()).collect();
    assert_eq!(kinds, ["started", "passed", "started", "passed", "complete"]);
    world.conduit("logs r").exits(0).says("count, attempt 0\nnoise\n");
    world.conduit("run . --run-id r --input-inline $(hello)").exits(0);
    world.conduit("run . --run-id r --input-inline other").exits(1).says("another input");
}

#[test]
fn arguments_reach_the_command_exactly() {
    let station =
        "  - {id: a, worker: {command: printf, args: ['%s|', 'two words', '', '$HOME; *', 1.10, yes]}, outputs: [o]}\n";
    let world = World::with_flow(&[station.to_owned()], "");
    world.run().exits(0);
    assert_eq!(world.artifact("r", "o"), "two words||$HOME; *|1.10|yes|");
}

#[test]
fn of_two_launches_of_one_run_one_drives_and_the_other_exits_75() {
    let world = World::with_flow(&[sh("a", "mark ran; await go", "")], "");
    let mut both = [world.spawn("run flow.yaml --run-id r"), world.spawn("run flow.yaml --run-id r")];
    let first = wait_for("one to end", || both.iter_mut().position(|launch| launch.try_wait().unwrap().is_some()));
    world.conduit("resume --run r").exits(75);
    world.release("go");
    let codes = both.map(|launch| Ran::of(launch).code);
    assert_eq!((codes[first], codes[1 - first], world.marks().len()), (Some(75), Some(0), 1));
}

#[test]
fn attempts_back_off_up_to_the_cap_and_a_retry_grants_more() {
    let script = "mark $CONDUIT_ATTEMPT $CONDUIT_IDEMPOTENCY_KEY; echo it broke >&2; [ -e @out/fixed ]";
    let world = World::with_flow(
        &[sh("first", "mark first", ""), sh("a", script, "")],
        "budgets: {per_card: {max_execution_attempts: 3}}",
    );
    world.run().exits(1).says("after 3 attempts, `sh` exited with 1").says("it broke");
    let journal = world.conduit("journal r --json").objects();
    let times = |kind: &str| -> Vec<i64> {
        journal
            .iter()
            .filter(|it| it["kind"] == kind && it["station"] == "a")
            .map(|it| it["at"].as_i64().unwrap())
            .collect()
    };
    assert!(times("started")[1] >= times("failed")[0] + 500 && times("started")[2] >= times("failed")[1] + 1000);

    world.release("fixed");
    world.conduit("resume --run r").exits(1).says("scrapped");
    world.conduit("retry --run r").exits(0);
    let key = &world.marks()[1][2..];
    assert_eq!(
        world.marks(),
        ["first".to_owned(), format!("0 {key}"), format!("1 {key}"), format!("2 {key}"), format!("0 {key}")]
    );
}

#[test]
fn a_failed_effect_is_held_unless_it_may_scrap_and_is_never_tried_again_unasked() {
    let failing = |keys| World::with_flow(&[sh("deploy", "mark try; exit 3", keys)], "");
    let world = failing("effectful: true");
    world.run().exits(4).says("exited with 3");
    assert_eq!([&world.status("r")["cards"][0]["lane"], &world.status("r")["cards"][0]["status"]], ["deploy", "held"]);
    world.conduit("run flow.yaml --run-id r --append-pass").exits(3);
    assert_eq!(world.marks().len(), 1);

    let world = failing("effectful: true, on_failure: scrap");
    world.run().exits(1).says("scrapped");
    world.conduit("run flow.yaml --run-id r --append-pass").exits(1);
    assert_eq!(world.marks().len(), 2);

    let slow = format!(
        "  - {{id: a, effectful: true, on_failure: scrap, worker: {{{}, timeout_seconds: 0.1}}}}\n",
        shell("await never")
    );
    World::with_flow(&[slow], "").run().exits(4).says("may or may not have happened");
}

#[test]
fn an_old_output_is_never_taken_for_the_new_one() {
    let script = "if [ $CONDUIT_PASS = 1 ]; then echo old > o; [ $CONDUIT_ATTEMPT = 1 ]; fi";
    let retried = "if [ $CONDUIT_ATTEMPT = 0 ]; then echo half > p; exit 1; fi; echo whole";
    let world = World::with_flow(&[sh("a", script, "outputs: [o]"), sh("b", retried, "outputs: [p]")], "");
    world.write("o", "from the project");
    world.run().exits(0);
    assert_eq!([world.artifact("r", "o"), world.artifact("r", "p")], ["old\n", "whole\n"]);
    world.conduit("run flow.yaml --run-id r --append-pass").exits(4).says("deterministic-output-missing");
    assert_eq!(read(&world.path("project/o")), "from the project");
}

#[test]
fn output_is_bounded() {
    let flood = "echo first; head -c 20000000 /dev/zero | tr '\\0' x; echo; echo last";
    let world =
        World::with_flow(&[sh("logs", flood, ""), sh("artifact", "head -c 16777217 /dev/zero", "outputs: [o]")], "");
    world.run().exits(4).says("more than 16 MiB");
    let logs = world.conduit("logs r").says("first\nxxx").says("bytes left out]").says("xxx\nlast\n");
    assert!(logs.stdout.len() < 3 << 20);
}

#[test]
fn the_wall_clock_budget_lets_work_in_flight_finish_and_then_halts() {
    let stations = [sh("a", "sleep 1.3; mark a", ""), sh("b", "mark b", "")];
    let world = World::with_flow(&stations, "budgets: {run: {wall_clock_minutes: 0.02}}");
    world.run().exits(1).says("halted").says("wall_clock_minutes");
    world.conduit("run flow.yaml --run-id r --append-pass").exits(3);
    assert_eq!(world.marks(), ["a"]);
    world.conduit("resume --run r").exits(0);
    assert_eq!(world.marks(), ["a", "b"]);
}

#[test]
fn a_long_command_and_a_backoff_are_not_a_stall() {
    let station = sh("a", "mark try; [ $CONDUIT_ATTEMPT = 1 ]; sleep 4", "");
    let world = World::with_flow(&[station], &(hook("") + "budgets: {liveness: {no_progress_minutes: 0.001}}"));
    let listener = world.listen();
    listener.deliver("a", json!({})).is("accepted");
    world.await_all_complete();
    assert_eq!(world.marks().len(), 2);
}

fn pipeline(last: &str) -> World {
    let render =
        "  - {id: render, worker: {builtin: template, template_file: text.liquid}, inputs: [one], outputs: [text]}\n";
    let stations = [
        sh("one", "mark one; echo 1", "outputs: [one]"),
        render.to_owned(),
        sh("apart", "mark apart; echo 2", "inputs: [one], outputs: [two]"),
        sh("script", "mark script; sh tool.sh text", "inputs: [text, tool.sh], outputs: [three]"),
        last.to_owned(),
    ];
    let world = World::with_flow(&stations, ONE_ATTEMPT);
    world.write("text.liquid", "old {{ one }}");
    world.write("tool.sh", "cat $1");
    world
}

#[test]
fn a_run_keeps_its_flow_and_a_rebind_repeats_only_what_the_edit_affects() {
    let world = pipeline(&sh("last", "mark last; cat three", "inputs: [three], outputs: [four]"));
    world.run().exits(0);
    world.write("text.liquid", "new {{ one }}");
    world.conduit("resume --run r").exits(0);
    world.conduit("resume flow.yaml --run r").exits(2).says("--rebind");
    assert_eq!(world.artifact("r", "four"), "old 1\n");

    world.conduit("resume --run r --rebind").exits(0);
    assert_eq!(world.artifact("r", "four"), "new 1\n");
    world.conduit("resume --run r --rebind").exits(0);
    assert_eq!(world.marks(), ["one", "apart", "script", "last", "script", "last"]);
}

#[test]
fn a_lost_output_is_made_again_and_what_it_does_not_change_is_kept() {
    let world = pipeline(&sh("last", "mark last; [ -e @out/fixed ]", ""));
    world.run().exits(1);
    fs::remove_file(world.workspace("r").join("one")).unwrap();
    world.release("fixed");
    world.conduit("retry --run r").exits(0);
    assert_eq!(world.marks(), ["one", "apart", "script", "last", "one", "last"]);
}

#[test]
fn a_rebind_never_repeats_an_effect_unasked() {
    let world = pipeline(&sh("publish", "mark publish", "effectful: true, inputs: [three]"));
    world.run().exits(0);
    world.write("tool.sh", "cat $1 $1");
    world.conduit("resume --run r --rebind").exits(4).says("already had its effect");
    assert_eq!(world.marks()[4..], ["script"]);
    world.conduit("retry --run r").exits(0);
    assert_eq!(world.marks()[4..], ["script", "publish"]);
}

#[test]
fn a_retry_can_adopt_the_fix() {
    let world = World::with_flow(&[sh("a", "mark a", ""), sh("b", "exit 1", "")], ONE_ATTEMPT);
    world.run().exits(1);
    world.write_flow("flow.yaml", &[sh("a", "mark a", ""), sh("renamed", "mark fixed", "")], ONE_ATTEMPT);
    world.conduit("retry --run r").exits(1);
    world.conduit("retry --run r --rebind").exits(0);
    assert_eq!(world.marks(), ["a", "fixed"]);
}

#[test]
fn a_card_sent_to_hold_waits_for_a_person() {
    let world = World::with_flow(&[sh("a", "mark a", "next: hold")], "");
    world.run().exits(4);
    assert_eq!(world.status("r")["cards"][0]["lane"], "hold");
    world.conduit("retry --run r").exits(0);
    assert_eq!(world.marks(), ["a"]);
}

#[test]
fn logs_can_be_followed_to_the_end() {
    let world = World::with_flow(&[sh("a", "echo before; mark a; await go; echo after", "")], "");
    let kernel = world.spawn("run flow.yaml --run-id r");
    world.await_marks(1);
    let following = world.spawn("logs r -f");
    world.release("go");
    Ran::of(following).exits(0).says("before\nafter\n");
    Ran::of(kernel).exits(0);
}

#[test]
fn looking_creates_no_home_and_running_creates_a_private_one() {
    let world = World::with_flow(&[sh("a", "true", "")], "");
    ["status", "events", "validate .", "explain ."].iter().for_each(|line| _ = world.conduit(line).exits(0));
    for line in ["status r", "journal r", "logs r", "resume --run r", "cancel --run r", "retry --run r"] {
        world.conduit(line).exits(2).says("no run named r");
    }
    assert!(!world.path("home").exists());
    world.run().exits(0);
    assert_eq!(std::os::unix::fs::MetadataExt::mode(&world.path("home").metadata().unwrap()) & 0o777, 0o700);
}

#[test]
fn a_store_from_a_newer_version_is_refused() {
    let world = World::with_flow(&[sh("a", "true", "")], "");
    world.run().exits(0);
    rusqlite::Connection::open(world.path("home/conduit.sqlite"))
        .unwrap()
        .pragma_update(None, "user_version", 99)
        .unwrap();
    world.conduit("status").exits(1).says("newer Conduit");
}

#[test]
fn an_effect_in_doubt_keeps_its_key_even_if_the_card_goes_back_first() {
    let world =
        pipeline(&sh("pay", "mark $CONDUIT_IDEMPOTENCY_KEY; [ -e @out/fixed ] || kill -9 $$", "effectful: true"));
    world.run().exits(4);
    world.write("tool.sh", "cat $1 $1");
    world.release("fixed");
    world.conduit("retry --run r").exits(0);
    let marks = world.marks();
    assert_eq!(marks[4..], ["script", &marks[3]]);
}

#[test]
fn a_station_that_alters_its_input_does_not_void_the_one_that_made_it() {
    let stations = [
        sh("build", "mark build; mkdir site; echo $$ > site/page", "outputs: [site]"),
        sh("publish", "mark publish; gzip site/page", "inputs: [site], effectful: true"),
        sh("smoke", "[ -e @out/fixed ]", ""),
    ];
    let world = World::with_flow(&stations, ONE_ATTEMPT);
    world.run().exits(1);
    world.release("fixed");
    world.conduit("retry --run r").exits(0);
    assert_eq!(world.marks(), ["build", "publish"]);
}

#[test]
fn a_person_can_vouch_for_an_effect_in_doubt() {
    let stations = [
        sh("pay", "mark pay; echo 7 > receipt; kill -9 $$", "effectful: true, outputs: [receipt]"),
        sh("file", "mark $(cat receipt)", ""),
    ];
    let world = World::with_flow(&stations, "");
    world.run().exits(4);
    world.conduit("retry --run r --assume-done").exits(0);
    assert_eq!(world.marks(), ["pay", "7"]);
}

#[test]
fn an_output_written_beneath_cwd_is_not_replaced_by_what_the_command_printed() {
    let station =
        format!("  - {{id: a, worker: {{{}, cwd: app}}, outputs: [o]}}\n", shell("echo built; echo real > o"));
    World::with_flow(&[station], "").run().exits(4).says("list `app/o`");
}
