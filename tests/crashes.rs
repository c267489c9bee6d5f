//! `kill -9` of listeners, kernels and keepers.

use std::collections::BTreeMap;

use rustix::process::{Signal, kill_process};
use serde_json::json;

use crate::support::listener::{signature, try_post};
use crate::support::*;

/// Leaves a grandchild in a session of its own, and marks its pid, the shell's and the keeper's.
const SPREAD: &str = "setsid sh -c 'sleep 300 & echo $! > $TMPDIR/stray' ; mark $(cat $TMPDIR/stray) $$ $PPID";

/// Fails if the processes that the first attempt marked still run.
const CHECK_DEAD: &str = r#"for pid in $(head -1 @out/marks | cut -d' ' -f1,2); do ! grep -qsv ') Z ' /proc/$pid/stat || exit 9; done; mark clean"#;

fn spreading(worker_keys: &str) -> World {
    let script = format!("if [ -e @out/marks ]; then {CHECK_DEAD}; else {SPREAD}; await never; fi");
    let station = format!("  - {{id: a, worker: {{{}, {worker_keys}}}}}\n", shell(&script));
    World::with_flow(&[station], "budgets: {per_card: {max_execution_attempts: 2}}")
}

fn marked_pids(world: &World) -> [i64; 3] {
    world.await_marks(1)[0].split(' ').map(|pid| pid.parse().unwrap()).collect::<Vec<_>>().try_into().unwrap()
}

#[test]
fn a_timeout_ends_the_whole_tree_before_the_retry() {
    let world = spreading("timeout_seconds: 1");
    world.run().exits(0);
    assert_eq!(world.marks()[1], "clean");
    world.conduit("journal r").says("timed out after 1s");
}

#[test]
fn the_tree_ends_with_its_kernel() {
    let world = spreading("");
    let mut kernel = world.spawn("run flow.yaml --run-id r");
    let pids = marked_pids(&world);
    kernel.kill().and_then(|()| kernel.wait()).unwrap();
    wait_until("the tree to end", || !pids.into_iter().any(is_alive));
    let status = world.status("r");
    assert_eq!([&status["outcome"], &status["cards"][0]["status"]], ["halted", "interrupted"]);
    world.conduit("resume --run r").exits(0);
}

#[test]
fn the_tree_ends_with_its_keeper() {
    let world = spreading("");
    let kernel = world.spawn("run flow.yaml --run-id r");
    signal(marked_pids(&world)[2], Signal::KILL);
    Ran::of(kernel).exits(0);
    assert_eq!(world.marks()[1], "clean");
}

#[test]
fn resume_ends_a_tree_that_lost_both_kernel_and_keeper() {
    let world = spreading("");
    let mut kernel = world.spawn("run flow.yaml --run-id r");
    let [stray, _, keeper] = marked_pids(&world);
    signal(kernel.id().into(), Signal::STOP);
    wait_until("the kernel to stop", || read(format!("/proc/{}/stat", kernel.id()).as_ref()).contains(") T "));
    signal(keeper, Signal::KILL);
    kernel.kill().and_then(|()| kernel.wait()).unwrap();
    assert!(is_alive(stray));
    world.conduit("resume --run r").exits(0);
    assert_eq!(world.marks()[1], "clean");
}

#[test]
fn cancel_returns_once_the_tree_has_ended() {
    let world = spreading("");
    let kernel = world.spawn("run flow.yaml --run-id r");
    let [stray, shell, _] = marked_pids(&world);
    world.conduit("cancel --run r").exits(0).says("cancelled");
    assert!(!is_alive(stray) && !is_alive(shell));
    Ran::of(kernel).exits(1).says("cancelled");
    assert_eq!(world.status("r")["cards"][0]["lane"], "scrap");
}

#[test]
fn what_a_finished_command_leaves_running_is_ended() {
    let world = World::with_flow(&[sh("a", SPREAD, ""), sh("b", CHECK_DEAD, "")], "");
    world.run().exits(0);
    assert_eq!(world.marks()[1], "clean");
}

#[test]
fn the_listener_resumes_a_killed_kernel_without_repeating_finished_stations() {
    let stations = [sh("a", "mark a; echo 1", "outputs: [a.txt]"), sh("b", "mark b; await go", "inputs: [a.txt]")];
    let world = World::with_flow(&stations, &keyed_hook(""));
    let listener = world.listen();
    let run = listener.deliver("first", json!({"subject": 1})).is("accepted");
    world.await_marks(2);
    signal(world.kernel_pid(&run), Signal::KILL);
    listener.deliver("meanwhile", json!({"subject": 1})).is("coalesced");
    world.await_marks(3);
    world.release("go");
    world.await_all_complete();
    assert_eq!(world.marks(), ["a", "b", "b", "a", "b"]);
}

#[test]
fn an_effect_that_was_cut_short_is_held_and_keeps_its_key() {
    let world = World::with_flow(
        &[sh("pay", "mark $CONDUIT_IDEMPOTENCY_KEY; await go", "effectful: true, on_failure: scrap")],
        &hook(""),
    );
    let listener = world.listen();
    let run = listener.deliver("a", json!({})).is("accepted");
    let key = world.await_marks(1).remove(0);
    signal(world.kernel_pid(&run), Signal::KILL);
    assert_eq!(world.await_outcome(&run)["outcome"], "held");
    world.release("go");
    world.conduit(&format!("resume --run {run}")).exits(4).says("may or may not have happened");
    assert_eq!(world.marks().len(), 1);

    world.conduit(&format!("retry --run {run}")).exits(0);
    world.await_all_complete();
    assert_eq!(world.marks(), [key.clone(), key]);
}

#[test]
fn a_run_that_keeps_killing_its_kernel_halts_and_refuses_events_until_it_is_resumed() {
    let script = "mark try; [ -e @out/fixed ] || { kill -9 $(cut -d' ' -f4 /proc/$PPID/stat); await never; }";
    let mut world = World::with_flow(&[sh("a", script, "")], &keyed_hook(""));
    world.set_env("CONDUIT_REDRIVE_CAP", "3");
    world.set_env("CONDUIT_REDRIVE_INTERVAL_MS", "5");
    let listener = world.listen();
    let run = listener.deliver("a", json!({"subject": 1})).is("accepted");
    assert_eq!((&world.await_outcome(&run)["outcome"], world.marks().len()), (&json!("halted"), 3));
    listener.await_output("halted after 3 crashes");
    listener.deliver("b", json!({"subject": 1})).is("run_not_appendable");

    world.release("fixed");
    world.conduit(&format!("resume --run {run}")).exits(0);
    listener.deliver("c", json!({"subject": 1})).is("accepted");
    assert_eq!(world.await_all_complete()[0]["passes"], 2);
}

#[test]
fn a_new_listener_adopts_the_kernels_of_the_last() {
    let world = World::with_flow(&[sh("a", "mark start; await go; mark end", "effectful: true")], &keyed_hook(""));
    let start = || world.serve("listen --flows flow.yaml --max-concurrent-runs 1");
    let listener = start();
    let run = listener.deliver("a", json!({"subject": 1})).is("accepted");
    world.await_marks(1);
    let kernel = world.kernel_pid(&run);
    drop(listener);

    let listener = start();
    listener.await_output("adopted");
    listener.deliver("b", json!({"subject": 1})).is("coalesced");
    listener.deliver("c", json!({"subject": 2})).is("queued");
    assert_eq!(world.kernel_pid(&run), kernel);
    world.release("go");
    world.await_all_complete();
    assert_eq!(world.marks(), ["start", "end"].repeat(3));
}

#[test]
fn a_frozen_kernel_is_killed_when_its_lease_expires() {
    let world = World::with_flow(
        &[sh("a", "mark try; await go", "")],
        &(hook("") + "budgets: {liveness: {no_progress_minutes: 0.01}}"),
    );
    let listener = world.listen();
    let run = listener.deliver("a", json!({})).is("accepted");
    world.await_marks(1);
    let frozen = world.kernel_pid(&run);
    signal(frozen, Signal::STOP);
    world.await_marks(2);
    assert!(!is_alive(frozen));
    listener.await_output("the watchdog killed");
    world.release("go");
    world.await_all_complete();
}

/// A station may be cut short and run again, but never once a later one has started, and an effect never twice.
#[test]
fn kills_at_random_moments_lose_no_event_and_repeat_no_finished_station() {
    let station =
        |n: u32| sh(&format!("s{n}"), &format!("mark $CONDUIT_RUN_ID {n}"), &format!("effectful: {}", n == 2));
    let mut world = World::with_flow(&[0, 1, 2, 3].map(station), &hook(""));
    world.set_env("CONDUIT_REDRIVE_CAP", "100");
    world.set_env("CONDUIT_REDRIVE_INTERVAL_MS", "1");
    let (mut random, mut acknowledged) = (fastrand::Rng::with_seed(7), Vec::new());

    for round in 0..12 {
        let listener = world.listen();
        acknowledged.push(listener.deliver(&format!("first-{round}"), json!({})).is_acknowledged());
        let address = listener.address.clone();
        let sending = std::thread::spawn(move || {
            let send = |n| {
                try_post(
                    &address,
                    "/hook",
                    &[&signature(SECRET, b"{}"), &format!("X-GitHub-Delivery: {round}-{n}")],
                    b"{}",
                )
            };
            (0..6).map_while(|n| send(n).ok()).map(|reply| reply.is_acknowledged()).collect::<Vec<_>>()
        });
        for _ in 0..random.u32(0..4) {
            // The pause picks the moment of the kill; nothing waits for it.
            std::thread::sleep(std::time::Duration::from_micros(random.u64(0..30_000)));
            random.choice(listener.kernels()).map(|kernel| kill_process(kernel, Signal::KILL));
        }
        std::thread::sleep(std::time::Duration::from_micros(random.u64(0..8_000)));
        drop(listener);
        acknowledged.extend(sending.join().unwrap());
    }
    let _listener = world.listen();
    let runs = wait_for("every run to end", || {
        Some(world.runs()).filter(|runs| runs.iter().all(|run| !run["outcome"].is_null()))
    });

    let mut steps: BTreeMap<String, Vec<u32>> = BTreeMap::new();
    for (run, step) in world.marks().iter().filter_map(|mark| mark.split_once(' ')) {
        steps.entry(run.to_owned()).or_default().push(step.parse().unwrap());
    }
    for id in &acknowledged {
        assert!(runs.iter().any(|run| run["run_id"] == *id), "{id} was acknowledged and lost");
    }
    for run in runs {
        let mut seen = steps.remove(run["run_id"].as_str().unwrap()).unwrap();
        assert!(seen.is_sorted() && seen.iter().filter(|step| **step == 2).count() <= 1, "{seen:?} in {run}");
        seen.dedup();
        match run["outcome"].as_str().unwrap() {
            "complete" => assert_eq!(seen, [0, 1, 2, 3]),
            outcome => {
                assert!(outcome == "held" && seen.starts_with(&[0, 1]) && !seen.contains(&3), "{seen:?} in {run}")
            }
        }
    }
}

#[test]
fn what_the_run_itself_changed_does_not_make_a_resume_repeat_stations() {
    let fan_out = "fan_out: 2, child_entry: edit, child_terminal: edit, resume_at: last";
    let stations = [
        sh("index", "mark index; ls docs", "inputs: [docs], outputs: [docs/index]"),
        sh("scaffold", "mark scaffold; mkdir -p made/a", "outputs: [made]"),
        sh("plan", "mark plan; cat children", &format!("inputs: [src, docs], outputs: [plan], {fan_out}")),
        sh("edit", "mark edit; echo more | tee -a src/a > made/a/new", "inputs: [seed.json, src/a]"),
        sh("last", "echo x > docs/report; mark last; await go", "fan_in: all, outputs: [docs/report]"),
    ];
    let world = World::with_flow(&stations, "");
    let child = |id: &str, after: &[&str]| json!({"id": id, "depends_on": after, "owned_paths": ["made/a", "src/a"], "seed": id});
    world.write("children", &json!({"children": [child("a", &[]), child("b", &["a"])]}).to_string());
    ["docs/page", "src/a"].iter().for_each(|file| world.write(file, "text"));
    let mut kernel = world.spawn("run flow.yaml --run-id r");
    world.await_marks(6);
    kernel.kill().and_then(|()| kernel.wait()).unwrap();
    world.release("go");
    world.conduit("resume --run r").exits(0);
    assert_eq!(world.marks(), ["index", "scaffold", "plan", "edit", "edit", "last", "last"]);
}

#[test]
fn a_crashed_run_keeps_its_place_ahead_of_the_queue() {
    let stations =
        [sh("a", "mark a; echo $CONDUIT_RUN_ID", "outputs: [id]"), sh("b", "mark b; await go", "inputs: [id]")];
    let world = World::with_flow(&stations, &(hook("") + "defaults: {workspace: shared}"));
    let listener = world.listen();
    let run = listener.deliver("first", json!({})).is("accepted");
    listener.deliver("second", json!({})).is("queued");
    world.await_marks(2);
    signal(world.kernel_pid(&run), Signal::KILL);
    world.await_marks(3);
    world.release("go");
    world.await_all_complete();
    assert_eq!(world.marks(), ["a", "b", "b", "a", "b"]);
}

#[test]
fn repeating_an_earlier_station_does_not_excuse_a_crash() {
    let fatal = "rm made; kill -9 $(cut -d' ' -f4 /proc/$PPID/stat); await never";
    let mut world =
        World::with_flow(&[sh("a", "mark a; echo x", "outputs: [made]"), sh("b", fatal, "inputs: [made]")], &hook(""));
    world.set_env("CONDUIT_REDRIVE_INTERVAL_MS", "5");
    let listener = world.listen();
    let run = listener.deliver("a", json!({})).is("accepted");
    assert_eq!((&world.await_outcome(&run)["outcome"], world.marks().len()), (&json!("halted"), 5));
}

#[test]
fn a_station_that_tidies_up_does_not_make_the_listener_repeat_stations() {
    let stations = [
        sh("make", "mark make; echo x", "outputs: [scratch]"),
        sh("use", "mark use", "inputs: [scratch]"),
        sh("tidy", "mark tidy; rm scratch", ""),
        sh("last", "mark last; await go", ""),
    ];
    let world = World::with_flow(&stations, &hook(""));
    let listener = world.listen();
    let run = listener.deliver("a", json!({})).is("accepted");
    world.await_marks(4);
    signal(world.kernel_pid(&run), Signal::KILL);
    world.await_marks(5);
    world.release("go");
    world.await_all_complete();
    assert_eq!(world.marks(), ["make", "use", "tidy", "last", "last"]);
}
