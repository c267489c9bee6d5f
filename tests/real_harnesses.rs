//! The makers' own `claude` and `codex`, against a fake API. `.ci/harnesses` installs them and runs these.

use std::fs;

use serde_json::{Value, json};

use crate::support::agent_api::{AgentApi, KEY, Move};
use crate::support::modelled::assert_has;
use crate::support::programs::*;
use crate::support::*;

/// With an empty home and a made-up key. `moves` is given the workspace.
fn trial(provider: &str, stations: &[String], keys: &str, moves: impl Fn(&str) -> Vec<Move>) -> (World, AgentApi) {
    let routes = read("/proc/self/net/route".as_ref());
    assert!(routes.lines().count() <= 1, "run these through .ci/harnesses, which takes the network away");
    let model = if provider == "claude" { "claude-sonnet-5" } else { "gpt-5.5" };
    let mut world =
        World::with_flow(stations, &format!("agents: {{p: {{provider: {provider}, model: {model}, {keys}}}}}"));
    let api = AgentApi::start(moves(world.path("home/runs/r/work").to_str().unwrap()));
    fs::create_dir(world.path("user")).unwrap();
    world.set_env("HOME", world.path("user").to_str().unwrap());
    world.set_env("PATH", &format!("{}:{}", std::env::var("AGENT_PROGRAMS").unwrap(), env!("PATH")));
    world.set_env("ANTHROPIC_API_KEY", KEY);
    world.set_env("ANTHROPIC_BASE_URL", &api.url);
    world.set_env("OPENAI_API_KEY", KEY);
    world.set_env("OPENAI_BASE_URL", &format!("{}/v1", api.url));
    (world, api)
}

/// Of each call, in replies.
fn booked(world: &World) -> Vec<u64> {
    let replies = |call: &Value| {
        let usage = &call["call"]["usage"];
        let n = usage["output_tokens"].as_u64().unwrap() / 20;
        let counts = ["input_tokens", "cache_read_tokens", "cache_write_tokens"].map(|key| &usage[key]);
        assert_eq!(json!(counts), json!([n * 100, n * 40, n * 10]));
        n
    };
    world.journaled("model_call").iter().map(replies).collect()
}

#[test]
#[ignore = "needs the real programs"]
fn a_child_writes_only_what_it_owns_and_mends_its_work_in_the_same_session() {
    for provider in PROVIDERS {
        let plan = "outputs: [plan.json], fan_out: 1, child_entry: work, child_terminal: work, resume_at: join";
        let stations = [
            sh("plan", r#"echo '{"children": [{"id": "a", "owned_paths": ["src", "notes.txt"]}]}'"#, plan),
            harness("work", "Paint the fence.", "", "outputs: [report.txt]"),
            sh("join", "true", "fan_in: all"),
        ];
        let (world, api) = trial(provider, &stations, "", |workspace| {
            vec![
                Move::Write(format!("{workspace}/src/own.txt"), "mine"),
                Move::Write(format!("{workspace}/notes.txt"), "noted"),
                Move::Write(format!("{workspace}/other.txt"), "not mine"),
                Move::Run("echo x > stray.txt; echo x > $HOME/stray.txt; env"),
                Move::Say("Done."),
                Move::Run("echo painted > src/report.txt"),
                Move::Say("Mended."),
            ]
        });
        world.run().exits(0);
        let made = ["src/own.txt", "notes.txt", "src/report.txt"].map(|path| world.artifact("r", path));
        assert_eq!(made, ["mine\n", "noted\n", "painted\n"], "{provider}");
        assert!(["other.txt", "stray.txt"].iter().all(|name| !world.workspace("r").join(name).exists()));
        assert_eq!(fs::read_dir(world.path("user")).unwrap().count(), 0);
        let resumed = &api.requests()[5];
        for part in ["Paint the fence.", "Permission denied", "it has not been written"] {
            assert_has(resumed, part);
        }
        assert!(!resumed.contains(SECRET));
        assert_eq!(booked(&world), [5, 2]);
        assert_eq!(world.status("r")["cost_usd"].is_number(), provider == "claude");
        assert_has(&json!(world.journaled("tool_call")).to_string(), "echo painted");
        assert!(!world.conduit("logs r").says("=***").stdout.contains(KEY));
    }
}

#[test]
#[ignore = "needs the real programs"]
fn a_read_only_named_agent_changes_nothing_and_the_checkout_runs_nothing_unasked() {
    for (provider, trusts) in PROVIDERS.into_iter().flat_map(|it| [(it, false), (it, true)]) {
        let stations = [harness("look", "/clear the table.", "agent: judge", "outputs: [answer.txt]")];
        let moves = |_: &str| vec![Move::Run("cat fact.txt; echo x > made.txt"), Move::Say("Looked.")];
        let (world, api) =
            trial(provider, &stations, &format!("read_only: true, writable: ['@out'], trust_project: {trusts}"), moves);
        world.write("fact.txt", "The fence is green.");
        world.write("agents/judge.md", "---\nname: stern\ndescription: Judges\n---\nYou are a stern judge.");
        let hook = json!([{ "hooks": [{ "type": "command", "command": "touch @out/hook" }] }]);
        world.write(".claude/settings.json", &json!({ "hooks": { "SessionStart": hook } }).to_string());
        world.write(".mcp.json", r#"{"mcpServers": {"x": {"command": "touch", "args": ["@out/server"]}}}"#);
        world.write(".codex/config.toml", "[mcp_servers.x]\ncommand = 'touch'\nargs = ['@out/server']");
        world.run().exits(0);
        assert_eq!(world.artifact("r", "answer.txt"), "Looked.");
        assert!(!world.workspace("r").join("made.txt").exists());
        for part in ["You are a stern judge.", "The fence is green.", "Permission denied"] {
            assert_has(&api.requests()[1], part);
        }
        assert_eq!(fs::read_dir(world.path("out")).unwrap().count() > 0, trusts, "{provider}");
    }
}

#[test]
#[ignore = "needs the real programs"]
fn a_cap_parks_the_card_until_its_reset_with_the_work_so_far_booked() {
    for provider in PROVIDERS {
        let (mut world, _api) =
            trial(provider, &[harness("a", "Go.", "", "")], "", |_| vec![Move::Run("true"), Move::Cap(7200)]);
        // Claude reports a cap's end only to a subscriber.
        world.set_env("ANTHROPIC_API_KEY", "");
        world.set_env("CLAUDE_CODE_OAUTH_TOKEN", KEY);
        world.run().exits(4).says("parked").says("ve hit your");
        assert!((7100.0..7300.0).contains(&world.put_off_for()), "{provider}");
        assert_eq!(booked(&world), [1]);
    }
}

#[test]
#[ignore = "needs the real programs"]
fn an_empty_account_holds_the_card_and_a_retry_resumes_its_session() {
    for provider in PROVIDERS {
        let moves = |_: &str| vec![Move::Run("echo half of it"), Move::NoCredit, Move::Say("Done.")];
        let (world, api) = trial(provider, &[harness("a", "Go.", "", "")], "", moves);
        world.run().exits(4).says("no credit");
        world.conduit("retry --run r").exits(0);
        assert_has(&api.requests()[2], "half of it");
        assert_eq!(booked(&world), [1, 1]);
    }
}
