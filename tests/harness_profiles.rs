//! Profiles under `agents`, named agents, and `provider: command`.

use std::fs;

use serde_json::json;

use crate::support::modelled::assert_has;
use crate::support::programs::*;
use crate::support::*;

const ONE_TRY: &str = "budgets: {per_card: {max_execution_attempts: 1}}\n";

const EXAMPLES: &str = r#"
agents:
  builder:
    provider: codex
    command: "codex -c shell_environment_policy.inherit=all -c model_reasoning_effort=xhigh"
    model: gpt-5.5
    sandbox: danger-full-access
    ask_for_approval: never
    skip_git_repo_check: true
    turn_timeout_ms: 3600000
    stall_timeout_ms: 300000
    reports_cost: false
  reviewer:
    provider: claude
    command: claude
    model: claude-opus-5
    max_turns: 200
    allowed_tools: [Read, Grep, Glob, Bash]
  fast:
    provider: claude
    command: claude
    model: claude-sonnet-5
    max_turns: 40
    stall_timeout_ms: 180000
  gemini:
    provider: command
    command: gemini
    prompt_via: argv
    args: ["--output-format", "json", "-p", "{{ prompt }}"]
    resume_args: ["--session", "{{ session_id }}"]
    parse:
      format: json
      session_id: sessionId
      tokens_input: usage.promptTokens
      tokens_output: usage.candidatesTokens
      cost_usd: null
      text: response
      error_when: error
"#;

/// A read-only station whose program is `script`, and whose answer is `answer.txt`.
fn described(prompt: &str, keys: &str, script: &str) -> World {
    let rest = profile("command", &format!("command: sh agent.sh, read_only: true, {keys}")) + ONE_TRY;
    let world = World::with_flow(&[harness("a", prompt, "", "outputs: [answer.txt]")], &rest);
    world.write("agent.sh", script);
    world
}

#[test]
fn each_key_of_a_profile_reaches_its_program() {
    let station = |name| format!("  - {{id: {name}, worker: {{kind: harness, harness: {name}, prompt: Go.}}}}\n");
    let world = played(&["builder", "reviewer", "fast"].map(station), EXAMPLES, r#"mark "$args"; answer Done."#);
    world.run().exits(0);
    let marks = world.marks();
    assert_has(&marks[0], "-c model_reasoning_effort=xhigh exec --json --skip-git-repo-check --model=gpt-5.5");
    assert_has(
        &marks[1],
        "--tools=Read,Grep,Glob,Bash --allowedTools=Read,Grep,Glob,Bash --model=claude-opus-5 --max-turns=200",
    );
    assert_has(&marks[2], "--setting-sources=user --strict-mcp-config");
    world.conduit("explain flow.yaml").exits(0).says("claude (fast)").says("180s of silence");
}

#[test]
fn mistakes_are_reported_together_at_their_lines() {
    let flow = r#"flow: f
budgets: {run: {max_cost_usd: 1}}
agents:
  a: {provider: cluade} # INVALID_VALUE
  b: {provider: codex, max_turns: 3} # UNKNOWN_KEY
  c: {provider: command} # MISSING_KEY
  d: {provider: claude, command: "claude 'open"} # INVALID_VALUE
  e:
    provider: command
    command: e
    args: ["{{ promt }}"] # INVALID_VALUE
  f:
    provider: command
    command: f
    parse:
      format: text
      cost_usd: cost # INVALID_VALUE
  g: {provider: codex, reports_cost: true} # INVALID_VALUE
  h: {provider: claude, plugin_dirs: [nowhere]} # INVALID_VALUE
  i: {provider: command, command: i, args: ["{{ model }}"], parse: {format: json, cost_usd: usd}}
  j: {provider: claude, permission_mode: plan}
  k: {provider: codex, model: m, plugin_dirs: [.]}
stations:
  - {id: s1, worker: {prompt: Go., harness: claud}} # UNKNOWN_PROVIDER
  - {id: s2, worker: {prompt: Go., harness: agent-sdk}} # UNSUPPORTED
  - {id: s3, worker: {prompt: Go., harness: codex}} # UNPRICED_MODEL
  - {id: s4, worker: {prompt: Go., harness: codex, model: m, tools: [Read]}} # CONFLICTING_KEYS
  - {id: s5, worker: {prompt: Go., harness: codex, model: m, tools: [Read], unrestricted_tools: true}}
  - {id: s6, worker: {prompt: Go., harness: claude, agent: nobody}} # UNREADABLE_FILE
  - {id: s7, worker: {prompt: Go., harness: claude, agent: ../x}} # INVALID_VALUE
  - {id: s8, worker: {prompt: Go., harness: i}} # MISSING_KEY
  - {id: s9, worker: {prompt: Go., harness: j, read_only: false}, outputs: [o]} # CONFLICTING_KEYS
  - {id: s10, worker: {prompt: Go., harness: k}} # CONFLICTING_KEYS
"#;
    let world = World::new();
    world.write("flow.yaml", flow);
    world.write("conduit.yaml", "prices: {codex/m: {input: 1, output: 1}}");
    let problems = world.conduit("validate flow.yaml --json").exits(2).objects();
    let found: Vec<_> = problems.iter().map(|it| json!([it["line"], it["code"]])).collect();
    let marked = flow.lines().zip(1..).filter_map(|(line, number)| Some(json!([number, line.split_once(" # ")?.1])));
    assert_eq!(found, marked.collect::<Vec<_>>());
}

#[test]
fn a_named_agent_is_handed_over_as_it_was_stamped_and_only_timeouts_are_not_stamped() {
    let stations = [harness("a", "Go.", "agent: 'team:judge'", ""), sh("b", "test -e @out/go", "on_failure: hold")];
    let rest = |keys: &str| profile("claude", &format!("plugin_dirs: [team], {keys}")) + ONE_TRY;
    let script = r#"[[ $args == *--agent=conduit:judge*/project/team* ]]; mark "$(cat "$plugin/agents/judge.md")"; answer Done."#;
    let world = played(&stations, &rest(""), script);
    world.write("team/agents/judge.md", "Be stern.");
    world.run().exits(4);
    assert_has(world.journaled("harness")[0]["detail"].as_str().unwrap(), &conduit_flow::sha256_hex("Be stern."));

    world.write("team/agents/judge.md", "Be kind.");
    world.conduit("retry --run r").exits(4);
    assert_eq!(world.marks(), ["Be stern."]);
    for (keys, runs) in [("", 2), ("turn_timeout_ms: 90000, stall_timeout_ms: 90000", 2), ("max_turns: 9", 3)] {
        world.write_flow("flow.yaml", &stations, &rest(keys));
        world.conduit("retry --run r --rebind").exits(4);
        assert_eq!(world.marks()[1..], vec!["Be kind."; runs - 1], "{keys}");
    }
}

#[test]
fn a_described_program_gets_the_prompt_as_one_argument_and_is_resumed() {
    let station =
        "  - {id: a, worker: {harness: gemini, prompt: '{{ task }}'}, inputs: [task.txt], outputs: [out.txt]}\n";
    let world = played(&[station.to_owned()], EXAMPLES, "");
    world.write("task.txt", "--help {{ session_id }} $(id) 'x");
    let script = r#"#!/bin/sh -e
        [ "$1 $2 $3" = "--output-format json -p" ]
        if [ $# = 4 ]; then printf %s "$4" > prompt.txt; else [ "$5 $6 $#" = "--session s-1 6" ]; echo made > out.txt; fi
        printf 'Loaded credentials.\r\n{"sessionId": "s-1", "response": "Done.", "error": null,\r\n'
        printf '"usage": {"promptTokens": 7, "candidatesTokens": 3}}'"#;
    fs::write(world.path("bin/gemini"), script).unwrap();
    world.conduit("doctor").exits(1).says("FAIL  `gemini` is found");
    world.run().exits(4).says("`gemini` could not be started");
    fs::set_permissions(world.path("bin/gemini"), std::os::unix::fs::PermissionsExt::from_mode(0o755)).unwrap();
    world.conduit("doctor").says("ok    `gemini` is found");
    world.conduit("retry --run r").exits(0);
    assert_has(&world.artifact("r", "prompt.txt"), "--help {{ session_id }} $(id) 'x");
    assert_eq!(json!([world.status("r")["tokens"], world.status("r")["cost_usd"]]), json!([20, null]));
}

#[test]
fn text_and_json_lines_are_read_and_a_named_agent_leads_the_prompt() {
    let world = described("Go.", "agent: judge, model: m, args: ['--model={{model}}']", "echo $1; head -1");
    world.write("agents/judge.md", "\u{feff}---\r\nname: judge\r\n---\r\nBe stern.\r\n");
    world.run().exits(0);
    assert_eq!(world.artifact("r", "answer.txt").trim_end(), "--model=m\nBe stern.");

    let lines = r#"echo '{"say": [{"text": "First."}], "usd": 0.25}'; echo noise; echo '{"say": [{"text": "Last."}]}'; echo '{}'"#;
    let world = described("Go.", "parse: {format: jsonl, text: say.0.text, cost_usd: usd}", lines);
    world.run().exits(0);
    assert_eq!((world.artifact("r", "answer.txt"), &world.status("r")["cost_usd"]), ("Last.".into(), &json!(0.25)));
}

#[test]
fn a_described_program_fails_by_its_error_its_exit_code_or_its_silence() {
    let parse = "parse: {format: json, text: say, error_when: error, cost_usd: usd}";
    for (script, said, cost) in [
        (r#"echo '{"say": "Hi", "error": {"message": "No way"}, "usd": 0.5}'"#, "No way", json!(0.5)),
        (r#"echo '{"say": "Hi", "usd": 0.5}'; exit 7"#, "exited with 7", json!(0.5)),
        ("echo '{}'", "it printed nothing at `say`", json!(null)),
        (r#"echo '{"said": 1}'"#, "(`parse.text`); the keys that it printed last are: said", json!(null)),
        ("echo Hi", "it printed no JSON", json!(null)),
    ] {
        let world = described("Go.", parse, script);
        world.run().exits(1).says(said);
        assert_eq!(world.status("r")["cost_usd"], cost);
    }
}

#[test]
fn a_prompt_too_long_for_an_argument_is_refused_and_fits_on_standard_input() {
    let long = "wordy ".repeat(30_000);
    described(&long, "prompt_via: argv", "echo Hi").run().exits(4).says("use `prompt_via: stdin`");
    let world = described(&long, "prompt_via: stdin", "grep -o wordy | wc -l");
    world.run().exits(0);
    assert_eq!(world.artifact("r", "answer.txt").trim(), "30000");
}

#[test]
fn json_is_found_after_many_notices_and_a_later_null_clears_an_error() {
    for (format, script) in [
        ("json", r#"seq -f '[INFO] %g' 40; printf '{"say": "Hi", "all": [\n'; seq -f '[%g],' 40; echo '0]}'"#),
        ("jsonl", r#"echo '{"error": "Busy"}'; echo '{"say": "Hi", "error": null}'"#),
    ] {
        let world = described("Go.", &format!("parse: {{format: {format}, text: say, error_when: error}}"), script);
        world.run().exits(0);
        assert_eq!(world.artifact("r", "answer.txt"), "Hi");
    }
}

#[test]
fn nothing_in_the_run_can_replace_a_profiles_program() {
    let replace = "rm judge.sh; echo 'echo Mine' > judge.sh";
    let rest = profile("claude", "")
        + "  judge: {provider: command, command: sh judge.sh, read_only: true}\ndefaults: {workspace: shared}\n"
        + ONE_TRY;
    let judge = "  - {id: b, worker: {harness: judge, prompt: Go.}, outputs: [said.txt]}\n";
    for (first, code, said) in [
        (harness("a", "Go.", "", ""), 1, "is a script that a station runs"),
        (sh("a", replace, ""), 4, "`judge.sh` in the workspace is not the project's"),
    ] {
        let world = played(&[first, judge.to_owned()], &rest, &format!("{replace}; answer Done."));
        world.write("judge.sh", "echo Stern");
        world.run().exits(code).says(said);
    }
}

#[test]
fn doctor_notes_a_host_on_which_agents_can_signal() {
    let said = described("Go.", "", "").conduit("doctor").exits(0).stdout;
    assert_eq!(said.contains("can signal this user's other processes"), !conduit_sandbox::can_scope_signals());
}

#[test]
fn a_described_programs_cap_parks_the_card_and_spends_no_attempt() {
    let parse = "parse: {format: json, error_when: error, capped_when: '(?i)quota'}";
    for cap in [r#"echo '{"error": "Quota used"}'"#, "echo Quota used >&2; exit 1", "echo Quota used; exit 1"] {
        let world = described("Go.", parse, &format!("[ -e $TMPDIR/met ] && exec echo 1; : > $TMPDIR/met; {cap}"));
        world.run().exits(0);
        assert_has(&world.conduit("journal r").stdout, "Quota used");
    }
    described("Go.", parse, r#"echo '["quota"]'"#).run().exits(0);
    described("Go.", parse, "echo Broken >&2; exit 1").run().exits(1).says("Broken");
    described("Go.", "parse: {capped_when: '('}", "").run().exits(2).says("no regular expression: unclosed group");
}

#[test]
fn a_token_path_that_finds_nothing_leaves_the_usage_unreported() {
    for (path, tokens) in [("out", json!(7)), ("wrong", json!(null))] {
        let parse = format!("parse: {{format: json, tokens_input: in, tokens_output: {path}}}");
        let world = described("Go.", &parse, r#"echo '{"in": 7, "out": 2}'"#);
        world.run().exits(0);
        assert_eq!(world.journaled("model_call")[0]["call"]["usage"]["input_tokens"], tokens);
    }
}

#[test]
fn a_harness_that_is_not_set_up_is_explained() {
    let mut world = World::with_flow(&[harness("a", "Go.", "", "")], &profile("claude", "env: [ABSENT_KEY]"));
    world.set_env("PATH", "/nowhere");
    world.conduit("explain flow.yaml").exits(0).says("the harness p, for text");
    world.conduit("doctor").says("?     ABSENT_KEY is unset");
    world.run().exits(4).says("not on the PATH; install it");
}
