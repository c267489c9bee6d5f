//! Stations that hand their work to an agent program, here a stand-in for `claude` or `codex`.

use serde_json::{Value, json};

use crate::support::modelled::assert_has;
use crate::support::programs::*;
use crate::support::*;

const KEY: &str = "sk-made-up-0123456789";
const ONE_TRY: &str = "budgets: {per_card: {max_execution_attempts: 1}}\n";
const FAN_OUT: &str = "outputs: [plan.json], fan_out: 2, child_entry: work, child_terminal: work, resume_at: join";

fn one_station(provider: &str, keys: &str, rest: &str, script: &str) -> World {
    played(&[harness("a", "Paint the fence.", "", "")], &(profile(provider, keys) + rest), script)
}

/// Of each call. Each of a stand-in's messages gives 20.
fn output_tokens(world: &World) -> Value {
    world.journaled("model_call").iter().map(|entry| entry["call"]["usage"]["output_tokens"].clone()).collect()
}

#[test]
fn a_provider_needs_no_profile_and_its_work_is_journaled_and_booked() {
    // A cached token counts for less, and with Claude one written to the cache for more.
    for (name, charged, cost) in [("claude-headless", 288, json!(0.02)), ("codex-exec", 300, Value::Null)] {
        let station = format!("  - {{id: a, worker: {{harness: {name}, prompt: Paint.}}, outputs: [fence.txt]}}\n");
        let world = played(
            &[station],
            "",
            "[[ $prompt == *Paint.*fence.txt* ]]; tool 'echo green | tee fence.txt'; answer Done.",
        );
        world.run().exits(0);
        assert_eq!(world.artifact("r", "fence.txt"), "green\n");
        assert_has(world.journaled("tool_call")[0]["detail"].as_str().unwrap(), "tee fence.txt");
        let call = &world.journaled("model_call")[0]["call"];
        let usage =
            json!({"input_tokens": 200, "cache_read_tokens": 80, "cache_write_tokens": 20, "output_tokens": 40});
        assert_eq!((&call["usage"], &call["charge"]["tokens"]), (&usage, &json!(charged)));
        assert_eq!(world.status("r")["cost_usd"], cost);
        world.conduit("logs r").says("result\ngreen").says("Done.");
    }
}

#[test]
fn only_named_secrets_reach_the_program_and_none_comes_back() {
    let script = r#"mark "$(env)"; tool "echo $ANTHROPIC_API_KEY $TICKETS"; echo "bad $TICKETS" >&2; exit 3"#;
    let mut world = one_station("claude", "env: [TICKETS]", ONE_TRY, script);
    for (name, value) in [("ANTHROPIC_API_KEY", KEY), ("TICKETS", "ticket-token"), ("OPENAI_API_KEY", "anothers-key")] {
        world.set_env(name, value);
    }
    let failure = world.run().exits(1).says("exited with 3").says("bad ***");
    let given = world.marks().join("\n");
    assert!(given.contains(KEY) && !given.contains(SECRET) && !given.contains("anothers-key"), "{given}");
    assert_has(&given, &format!("CLAUDE_CONFIG_DIR={}", world.path("home/runs").display()));
    let said = [world.conduit("logs r").says("*** ***"), world.conduit("journal r").says("echo *** ***"), failure];
    assert!(!format!("{said:?}").contains(KEY) && !format!("{said:?}").contains("ticket-token"));
}

#[test]
fn read_only_does_not_depend_on_the_program() {
    for (provider, key) in
        [("claude", "permission_mode: plan"), ("codex", "sandbox: read-only"), ("codex", "read_only: true")]
    {
        let stations =
            [sh("make", "echo old", "outputs: [work.txt]"), harness("a", "Look.", "", "outputs: [seen.txt]")];
        let script = r#"tool 'echo new > work.txt; rm work.txt; touch more.txt'; answer "It is $(cat work.txt).""#;
        let world = played(&stations, &profile(provider, key), script);
        world.run().exits(0);
        assert_eq!([world.artifact("r", "work.txt"), world.artifact("r", "seen.txt")], ["old\n", "It is old."]);
        assert!(!world.workspace("r").join("more.txt").exists());
    }
}

#[test]
fn children_work_side_by_side_each_in_its_own_paths() {
    let plan = r#"echo '{"children": [{"id": "a", "owned_paths": ["a"]}, {"id": "b", "owned_paths": ["b"]}]}'"#;
    let work = harness("work", "Go.", "", "wip: 2, overlap: true, check: {critic: {harness: p}}");
    let stations = [sh("plan", plan, FAN_OUT), work, sh("join", "true", "fan_in: all")];
    let script = r#"
        if [[ -v CONDUIT_VERDICT ]]; then echo '{"verdict": "pass", "findings": []}' > "$CONDUIT_VERDICT"; answer Done.; exit; fi
        mark started; await go; tool 'for dir in a b .; do echo $CONDUIT_CARD_ID >> $dir/by; done'; answer Done."#;
    let world = played(&stations, &(profile("codex", "") + "defaults: {concurrency: 2}"), script);
    let kernel = world.spawn("run flow.yaml --run-id r");
    world.await_marks(2);
    world.release("go");
    Ran::of(kernel).exits(0);
    assert_eq!([world.artifact("r", "a/by"), world.artifact("r", "b/by")], ["a\n", "b\n"]);
    assert!(!world.workspace("r").join("by").exists());
}

#[test]
fn without_overlap_children_take_turns() {
    let plan = r#"echo '{"children": [{"id": "a"}, {"id": "b"}]}'"#;
    let work = harness("work", "Go.", "", "wip: 2, overlap: false");
    let stations = [sh("plan", plan, FAN_OUT), work, sh("join", "true", "fan_in: all")];
    let rest = profile("claude", "") + "defaults: {concurrency: 2}";
    let world = played(&stations, &rest, "mark started; await go; answer Done.");
    let kernel = world.spawn("run flow.yaml --run-id r");
    world.await_marks(1);
    assert_eq!(world.children("r"), ["a work working", "b work ready"]);
    world.release("go");
    Ran::of(kernel).exits(0);
}

#[test]
fn a_failed_summary_hook_resumes_the_session_and_its_past_is_not_booked_again() {
    for provider in PROVIDERS {
        let station = harness("a", "Count.", "output_schema: {fields: [{name: n, type: number}]}", "outputs: [n.json]");
        let script = r#"mark "$session"
            if [[ -z $resumed ]]; then tool 'echo "{\"n\": \"one\"}" > n.json'; tool true; answer Done.; exit; fi
            [[ $prompt == *"cannot be accepted"*n.json* ]]; tool 'sed -i s/\"one\"/1/ n.json'; answer Done."#;
        let world = played(&[station], &profile(provider, ""), script);
        world.run().exits(0);
        assert_eq!((world.json_artifact("n.json"), output_tokens(&world)), (json!({"n": 1}), json!([60, 40])));
        assert_eq!(world.marks()[0], world.marks()[1]);
    }
}

#[test]
fn a_critic_answers_or_writes_its_verdict_cannot_touch_the_work_and_is_booked() {
    let check = "outputs: [work.txt], check: {critic: {harness: p, tools: [Read]}, on_reject: make, rework_cap: 1}";
    let script = r#"[[ $args == *" --tools=Read "* ]]; tool 'echo spoilt > work.txt'
        if first_time; then echo '{"verdict": "reject", "findings": ["Too pale"]}' > verdict.json; answer Written.
        else answer '{"verdict": "pass", "findings": []}'; fi"#;
    let world = played(&[sh("make", "cat $CONDUIT_FEEDBACK; echo .", check)], &profile("claude", ""), script);
    world.run().exits(0);
    assert_eq!(world.artifact("r", "work.txt"), "Too pale\n.\n");
    assert_eq!(world.status("r")["cost_usd"], 0.04);
    assert!(!world.workspace("r").join("verdict.json").exists());
}

#[test]
fn a_timeout_or_a_stall_ends_the_whole_tree_and_is_booked() {
    let spread = "tool true; setsid sleep 300 & mark $! $$";
    for (provider, keys, wait, said) in [
        (
            "claude",
            "turn_timeout_ms: 2500, stall_timeout_ms: 1500",
            "while :; do echo; sleep 0.05; done",
            "timed out after 2.5s",
        ),
        ("codex", "stall_timeout_ms: 1500", "await never", "printed nothing for 1.5s"),
    ] {
        let world = one_station(provider, &format!("model: m, {keys}"), ONE_TRY, &format!("{spread}; {wait}"));
        world.write("conduit.yaml", "prices: {m: {input: 0, output: 1000}}");
        world.run().exits(1).says(said);
        assert!(!world.marks()[0].split(' ').any(|pid| is_alive(pid.parse().unwrap())));
        assert_eq!((output_tokens(&world), &world.status("r")["cost_usd"]), (json!([20]), &json!(0.02)));
    }
}

#[test]
fn a_failure_spends_an_attempt_is_booked_and_starts_a_new_session() {
    for (provider, ending, said) in [
        ("claude", "out_of_turns", "maximum number of turns"),
        ("claude", "exit 0", "ended without a result"),
        ("codex", "fail 'It broke.'", "It broke."),
        ("codex", "exit 0", "ended without a result"),
    ] {
        let script = format!("[[ -z $resumed ]]; tool true; if first_time; then {ending}; fi; answer Done.");
        let world = one_station(provider, "", "", &script);
        world.run().exits(0);
        assert_has(world.journaled("failed")[0]["detail"].as_str().unwrap(), said);
        assert_eq!(output_tokens(&world), json!([20, 40]));
    }
}

#[test]
fn the_result_is_found_after_more_output_than_a_command_may_print() {
    let world = one_station("claude", "", ONE_TRY, "head -c 17M /dev/zero; echo; answer Done.");
    world.run().exits(0);
    assert_eq!(output_tokens(&world), json!([20]));
}

#[test]
fn a_cap_parks_the_card_until_its_reset_and_keeps_other_runs_off_the_provider() {
    for provider in PROVIDERS {
        let world = one_station(provider, "", ONE_TRY, "mark started; tool true; cap 7200");
        world.run().exits(4).says("parked").says("hit your");
        assert!((7100.0..7300.0).contains(&world.put_off_for()));
        assert_eq!(output_tokens(&world), json!([20]));
        world.write_flow("other.yaml", &[harness("a", "Go.", "model: another", "")], &profile(provider, ""));
        world.conduit("run other.yaml").exits(4).says("limiting the rate");
        assert_eq!(world.marks().len(), 1);
    }
}

#[test]
fn after_a_cap_the_session_goes_on_with_no_attempt_spent_and_its_outputs_kept() {
    let script = r#"if [[ -z $resumed ]]; then tool 'echo half > out.txt'; cap 1; fi
        [[ $prompt == *interrupted*Paint.* ]]; tool 'echo whole >> out.txt'; answer Done."#;
    let world = played(&[harness("a", "Paint.", "", "outputs: [out.txt]")], &(profile("claude", "") + ONE_TRY), script);
    world.run().exits(0);
    assert_eq!((world.artifact("r", "out.txt"), output_tokens(&world)), ("half\nwhole\n".into(), json!([20, 40])));
}

#[test]
fn a_bad_key_or_an_empty_account_holds_the_card_at_no_cost() {
    for (provider, ending, said) in [
        ("claude", "api_error authentication_failed 401 'Invalid API key'", "refused the key"),
        ("claude", "api_error billing_error 400 'Credit balance is too low'", "no credit"),
        ("codex", "fail 'unexpected status 401 Unauthorized: no'", "refused the key"),
        ("codex", "fail 'Quota exceeded. Check your plan and billing details.'", "no credit"),
    ] {
        let world = one_station(provider, "", "", &format!("mark started; {ending}"));
        world.run().exits(4).says("held").says(said);
        assert_eq!((world.marks().len(), output_tokens(&world)), (1, json!([])));
    }
}

#[test]
fn a_killed_kernel_pays_for_nothing_twice() {
    for (provider, last, starts) in [("claude", "answer Done.", 1), ("codex", "answer Done.", 1), ("codex", "true", 2)]
    {
        let script = format!(
            "mark started; if [[ -n $resumed ]]; then answer Done.; exit; fi
            tool 'echo green > out.txt'; {last}; await never"
        );
        let world = played(&[harness("a", "Go.", "", "outputs: [out.txt]")], &profile(provider, ""), &script);
        let mut kernel = world.spawn("run flow.yaml --run-id r");
        world.await_marks(1);
        let printed = if starts == 1 { "\nDone." } else { "): result" };
        wait_until("its words in the log", || world.conduit("logs r").stdout.contains(printed));
        kernel.kill().and_then(|()| kernel.wait()).unwrap();
        wait_until("the run to be let go", || world.status("r")["outcome"] == "halted");
        world.conduit("resume --run r").exits(0);
        assert_eq!((world.artifact("r", "out.txt"), world.marks().len()), ("green\n".into(), starts));
        assert_eq!(world.status("r")["tokens"], 340);
    }
}

#[test]
fn claude_is_told_what_the_budget_has_left_and_goes_on_once_that_is_raised() {
    let stations = [harness("a", "Go.", "", ""), harness("b", "Go.", "", "")];
    let script = r#"mark "$(grep -o 'budget-usd=[^ ]*' <<< "$args")"
        if [[ $CONDUIT_STATION == b && -z $resumed ]]; then tool true; tool true; out_of_turns; fi; answer Done."#;
    let budgets = "budgets: {run: {max_cost_usd: 0.03}, per_card: {max_execution_attempts: 1}}";
    let world = played(&stations, &(profile("claude", "") + budgets), script);
    world.run().exits(1).says("halted");
    world.conduit("resume --run r --budget-usd 1").exits(0);
    assert_eq!(world.marks(), ["budget-usd=0.03", "budget-usd=0.02", "budget-usd=0.97"]);
}

#[test]
fn under_a_dollar_budget_work_that_cannot_be_priced_holds_the_card() {
    let world = one_station("claude", "", "budgets: {run: {max_cost_usd: 1}}", "mark started; tool true; exit 1");
    world.run().exits(4).says("exited with 1").says("list claude-opus-5-6 under `prices`");
    assert_eq!(world.marks().len(), 1);
}

#[test]
fn each_line_of_a_secret_is_masked() {
    let script = r#"echo "bad $(tail -1 <<< "$PEM") and" ${TOKEN%?}. >&2; exit 3"#;
    let mut world = one_station("claude", "env: [PEM, TOKEN]", ONE_TRY, script);
    world.set_env("PEM", "first-line-of-it\n  second-line-of-it");
    world.set_env("TOKEN", "ticket-token\n");
    world.run().exits(1).says("*** and ***.");
}

#[test]
fn an_invocation_that_is_cut_off_and_never_taken_up_is_booked_once() {
    for command in ["cancel --run r", "resume --run r --rebind"] {
        let script = "if [[ $prompt == *Paint* ]]; then tool true; mark started; await never; fi; answer Done.";
        let world = one_station("claude", "", "", script);
        let mut kernel = world.spawn("run flow.yaml --run-id r");
        world.await_marks(1);
        kernel.kill().and_then(|()| kernel.wait()).unwrap();
        wait_until("the run to be let go", || world.status("r")["outcome"] == "halted");
        world.write_flow("flow.yaml", &[harness("a", "Rest.", "", "")], &profile("claude", ""));
        world.conduit(command).exits(0);
        let calls = world.journaled("model_call");
        assert_eq!(calls.iter().filter(|it| it["call"]["result"] == "unanswered").count(), 1, "{command}");
    }
}

#[test]
fn children_that_work_at_once_share_the_budget_and_a_lone_card_has_all_of_it() {
    let plan = r#"echo '{"children": [{"id": "a"}, {"id": "b"}]}'"#;
    let work = harness("work", "Go.", "", "wip: 2, overlap: true");
    let stations = [sh("plan", plan, FAN_OUT), work, harness("join", "Go.", "", "fan_in: all")];
    let rest = profile("claude", "") + "defaults: {concurrency: 2}\nbudgets: {run: {max_cost_usd: 1}}";
    let world = played(&stations, &rest, r#"mark "$(grep -o 'budget-usd=[^ ]*' <<< "$args")"; await go; answer Done."#);
    let kernel = world.spawn("run flow.yaml --run-id r");
    world.await_marks(2);
    world.release("go");
    Ran::of(kernel).exits(0);
    assert_eq!(world.marks(), ["budget-usd=0.5", "budget-usd=0.5", "budget-usd=0.98"]);
}

#[test]
fn a_written_verdict_outlasts_a_cap() {
    let check = "outputs: [work.txt], check: {critic: {harness: p}}";
    let script = r#"if [[ -z $resumed ]]; then
        echo '{"verdict": "pass", "findings": []}' > verdict.json; tool true; cap 1; fi; answer Written."#;
    played(&[sh("make", "echo .", check)], &(profile("claude", "") + ONE_TRY), script).run().exits(0);
}
