//! Agentic stations: the tool loop, its limits, the Summary Hook, and going on after an interruption.

use std::io::{BufRead, BufReader};

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::support::gateway::{Answer, Call, Gateway};
use crate::support::modelled::*;
use crate::support::*;

const SHELL: &str = "security: {bash: {allow: [sh, ln, sleep, seq, mkfifo, rm], deny_shell_metachars: false}}\n";

fn agent(id: &str, worker: &str, keys: &str) -> String {
    llm(id, "Do it.", &format!("kind: agentic, {worker}"), keys)
}

fn write(path: &str, content: &str) -> Answer {
    Answer::tools(&[("Write", json!({"path": path, "content": content}))])
}

fn bash(command: &str) -> Answer {
    Answer::tools(&[("Bash", json!({"command": command}))])
}

/// Gives these answers turn by turn, and then says that it is done.
fn playing(station: String, rest: &str, turns: Vec<Answer>) -> (World, Gateway) {
    scripted(&[station], rest, move |call| turns.get(call.turn).cloned().unwrap_or(Answer::text("Done.")))
}

fn results(gateway: &Gateway) -> Vec<String> {
    gateway.calls().pop().unwrap().all_results.into_iter().map(|result| result.text).collect()
}

fn commit_project(world: &World) {
    let mut git = std::process::Command::new("sh");
    git.args(["-c", "git init -q && git add . && git -c user.name=t -c user.email=t@localhost commit -qm t"]);
    assert!(git.current_dir(world.path("project")).status().unwrap().success());
}

fn details(world: &World, kind: &str) -> Vec<String> {
    world.journaled(kind).iter().map(|entry| entry["detail"].as_str().unwrap().to_owned()).collect()
}

#[test]
fn a_model_reads_writes_edits_and_runs_through_either_api() {
    for provider in ["provider: default", "provider: anthropic", "provider: anthropic, params: {stream: true}"] {
        let edit = json!({"path": "out/a.txt", "old_string": "two", "new_string": "2"});
        let turns = vec![
            Answer::tools(&[("Read", json!({"path": "notes.txt"})), ("Read", json!({"path": "."}))]).thinking("Hm."),
            write("out/a.txt", "one two\n"),
            Answer::tools(&[("Edit", edit), ("Bash", json!({"command": "cat 'out/a.txt'"}))]),
        ];
        let (world, gateway) =
            playing(agent("a", provider, "outputs: [out/a.txt]"), "security: {bash: {allow: [cat]}}", turns);
        world.write("notes.txt", "\u{feff}héllo\n");
        world.run().exits(0);
        assert_eq!(gateway.calls()[0].tools, ["Read", "Write", "Edit", "Bash"]);
        let told = ["héllo\n", "flow.yaml\nnotes.txt\nout/\n", "Wrote 8 bytes.", "Replaced 1.", "one 2\n[exit code 0]"];
        assert_eq!(results(&gateway), told);
        let called = ["Read notes.txt", "Read .", "Write out/a.txt", "Edit out/a.txt", "Bash cat 'out/a.txt'"];
        assert_eq!(details(&world, "tool_call"), called);
        assert_eq!(details(&world, "touched"), ["1 file(s) out/a.txt"]);
        assert_eq!(world.status("r")["tokens"], 4 * 120);
    }
}

#[test]
fn a_call_that_is_denied_or_garbled_comes_back_as_an_error() {
    let turns = vec![
        write("../x", ""),
        write("flow.yaml", ""),
        Answer::raw_tool("Write", "{\"path\": "),
        Answer::tools(&[("Read", json!({})), ("Bash", json!({"command": "ls"})), ("Read", json!({"path": "absent"}))]),
    ];
    let (world, gateway) = playing(agent("a", "", ""), "", turns);
    world.run().exits(0);
    let reasons = [
        "outside the workspace",
        "workspace: git",
        "cannot be read",
        "missing field `path`",
        "Read, Write, Edit",
        "No such file",
    ];
    assert_eq!(results(&gateway).len(), reasons.len());
    results(&gateway).iter().zip(reasons).for_each(|(result, reason)| assert_has(result, reason));
    assert_eq!(details(&world, "tool_denied").len(), 5);
    assert_eq!(details(&world, "tool_failed").len(), 1);
    world.conduit("logs r").says("denied Write ../x");
}

#[test]
fn an_edit_keeps_a_files_mark_line_ends_and_mode_and_must_be_unambiguous() {
    let edit = |old: &str, all: bool| {
        ("Edit", json!({"path": "f", "old_string": old, "new_string": "x\ny", "replace_all": all}))
    };
    let turns =
        [Answer::tools(&[edit("a", false), edit("z", false), edit("", true), edit("b\nc", false), edit("a", true)])];
    let stations = [sh("make", r"printf '\357\273\277a\r\nb\r\nc\r\na\r\n' > f; chmod 750 f", ""), agent("a", "", "")];
    let (world, gateway) =
        scripted(&stations, "", move |call| turns.get(call.turn).cloned().unwrap_or(Answer::text("")));
    world.run().exits(0);
    let said = ["occurs 2 times", "not in the file", "is empty", "Replaced 1.", "Replaced 2."];
    results(&gateway).iter().zip(said).for_each(|(result, part)| assert_has(result, part));
    assert_eq!(world.artifact("r", "f"), "\u{feff}x\r\ny\r\nx\r\ny\r\nx\r\ny\r\n");
    let mode = std::os::unix::fs::MetadataExt::mode(&world.workspace("r").join("f").metadata().unwrap());
    assert_eq!(mode & 0o777, 0o750);
}

#[test]
fn a_server_without_function_calling_is_prompted_instead() {
    let script = |call: &Call| match call.turn {
        _ if !call.tools.is_empty() => failure(400, "invalid_request_error", "m does not support tools"),
        0 => Answer::text(r#"<tool_call>{"name": "Write", "arguments": {"path": "a", "content": "b"}}</tool_call>"#),
        _ => Answer::text("Done."),
    };
    for (calling, calls) in [("auto", 3), ("prompted", 2)] {
        let (world, gateway) = scripted(&[agent("a", &format!("tool_calling: {calling}"), "outputs: [a]")], "", script);
        world.run().exits(0);
        assert_eq!((world.artifact("r", "a").as_str(), gateway.calls().len()), ("b", calls));
        assert_has(&gateway.calls()[calls - 1].system, "old_string");
        assert_has(&gateway.calls()[calls - 1].remark, "Wrote 1 bytes");
    }
    let (world, _gateway) = scripted(&[agent("a", "tool_calling: native", "")], "", script);
    world.run().exits(4).says("does not support tools");
}

#[test]
fn turns_tokens_and_time_are_bounded_and_each_attempt_starts_afresh() {
    let attempts = "budgets: {per_card: {max_execution_attempts: 2}}\n";
    for (limit, code, calls) in [
        ("max_turns: 3", "turn-limit", 3),
        ("max_tokens: 200", "token-limit", 2),
        ("timeout_seconds: 2", "time-limit", 1),
    ] {
        let command = if calls == 1 { "sleep 60" } else { "true" };
        let (world, gateway) =
            scripted(&[agent("a", limit, "")], &format!("{attempts}{SHELL}"), move |_| bash(command));
        world.run().exits(1).says(code);
        let turns: Vec<usize> = gateway.calls().iter().map(|call| call.turn).collect();
        assert_eq!(turns, (0..calls).chain(0..calls).collect::<Vec<_>>());
        assert_has(&gateway.calls()[calls].prompt, "not finished within");
    }
}

#[test]
fn what_a_tool_returns_is_bounded() {
    let read = |offset: u32| Answer::tools(&[("Read", json!({"path": "big", "offset": offset}))]);
    let many = Answer::tools(&vec![("Read", json!({"path": "big", "limit": 1})); 33]);
    let turns = vec![bash("seq 1000000"), bash("seq 100000 > big"), read(1), read(100_000), bash("sleep 60"), many];
    let (world, gateway) = playing(agent("a", "bash: {timeout_seconds: 2}", ""), SHELL, turns);
    world.run().exits(0);
    let results = results(&gateway);
    assert!(results.iter().all(|result| result.len() < 50_000));
    assert!(results[0].starts_with("1\n2\n") && results[0].ends_with("\n1000000\n[exit code 0]"));
    assert_has(&results[2], "it has 100000 lines; the next is at offset");
    assert_eq!(results[3..5], ["100000\n", "[killed after 2s]"]);
    assert!(results[36].starts_with("1\n") && results[37].contains("32 calls at most"));
}

#[test]
fn a_reply_that_is_cut_off_is_not_acted_on() {
    let (world, gateway) = playing(agent("a", "", ""), "", vec![write("half", "x").truncated()]);
    world.run().exits(0);
    assert!(!world.workspace("r").join("half").exists());
    assert_has(&gateway.calls()[1].remark, "smaller steps");
}

#[test]
fn the_summary_hook_spends_an_attempt_and_the_agent_is_told_what_to_mend() {
    let station = agent("a", "output_schema: {fields: [{name: n, type: number, required: true}]}", "outputs: [a.json]");
    let turns =
        vec![Answer::text("Done."), write("a.json", "{}"), Answer::text("Done."), write("a.json", r#"{"n": 1}"#)];
    let (world, gateway) = playing(station.clone(), "", turns.clone());
    world.run().exits(0);
    assert_has(&gateway.calls()[1].remark, "`a.json`: it has not been written");
    assert_has(&gateway.calls()[3].remark, r#""n" is a required property"#);
    assert_eq!(details(&world, "failed").len(), 2);

    let (world, gateway) = playing(station, "budgets: {per_card: {max_execution_attempts: 2}}", turns);
    world.run().exits(1).says("after 2 attempts, integrity");
    assert_eq!(gateway.calls().len(), 3);
}

#[test]
fn an_output_that_is_already_there_is_kept_for_editing_and_does_not_pass_for_new() {
    let edit = Answer::tools(&[("Edit", json!({"path": "notes.txt", "old_string": "old", "new_string": "new"}))]);
    let turns = [Answer::text("Done."), edit, Answer::text("Done."), write("dir/b", "")];
    let stations = [sh("make", "mkdir dir; : > dir/a", ""), agent("a", "", "outputs: [notes.txt, dir]")];
    let (world, gateway) =
        scripted(&stations, "", move |call| turns.get(call.turn).cloned().unwrap_or(Answer::text("Done.")));
    world.write("notes.txt", "my old notes");
    world.conduit("run flow.yaml --run-id r --project-root .").exits(0);
    assert_has(&gateway.calls()[1].remark, "`notes.txt`: it has not been written");
    assert_has(&gateway.calls()[3].remark, "`dir`: it has not been written");
    assert_eq!(read(&world.path("project/notes.txt")), "my new notes");
    assert_has(&details(&world, "touched")[0], "2 file(s)");
}

#[test]
fn shared_memory_is_writable_under_the_law_only_if_it_is_listed() {
    let code = "import multiprocessing as m; m.Pool(1).map(abs, [1])";
    let station = [format!("  - {{id: a, worker: {{command: python3, args: [-c, '{code}'], under_law: true}}}}\n")];
    World::with_flow(&station, "security: {writable: ['@out']}").run().exits(1).says("Permission denied");
    World::with_flow(&station, "security: {writable: [/dev/shm]}").run().exits(0);
}

#[test]
fn doctor_reports_an_allowed_program_that_an_agent_cannot_read() {
    let (mut world, _gateway) = playing(agent("a", "", ""), "security: {bash: {allow: [sh, tool]}}", Vec::new());
    std::fs::write(world.path("out/tool"), "").unwrap();
    world.set_env("PATH", &format!("{}:/usr/bin:/bin", world.path("out").display()));
    assert!(!world.conduit("doctor").exits(1).says("FAIL  `tool` is found").stdout.contains("`sh`"));
    world.write_flow("flow.yaml", &[agent("a", "", "")], "security: {bash: {allow: [sh, tool]}, readable: ['@out']}");
    assert!(!world.conduit("doctor").stdout.contains("`tool`"));
}

#[test]
fn a_forgotten_input_is_named_before_anything_is_run() {
    let station = llm("a", "Mend {{ bug }}", "kind: agentic", "inputs: [bug.txt]");
    let (world, gateway) = playing(station, "", Vec::new());
    world.run().exits(2).says("pass `--input FILE`");
    world.conduit("run flow.yaml --run-id r --input-inline this").exits(0);
    assert_has(&gateway.calls()[0].prompt, "Mend <untrusted>this");
}

#[test]
fn a_program_outside_the_flows_list_is_the_only_mistake_reported() {
    let world = World::with_flow(&[agent("a", "bash: {allow: [curl]}", "")], "security: {bash: {allow: [git]}}");
    let ran = world.conduit("validate flow.yaml").exits(2).says("`curl` is not in");
    assert!(!format!("{ran:?}").contains("CONFLICTING_KEYS"), "{ran:?}");
}

#[test]
fn the_summary_hook_removes_what_a_later_station_could_be_fooled_by() {
    let turns = vec![bash(
        "ln -s @home/conduit.sqlite store; ln -s kept near; echo x > kept; mkfifo pipe; rm data; echo x > data"
            .replace("@home", "../../..")
            .as_str(),
    )];
    let (world, gateway) = playing(agent("a", "", ""), SHELL, turns);
    world.write("data", "original");
    world.run().exits(0);
    let complaint = &gateway.calls()[2].remark;
    ["`store` is a link", "`pipe` is neither", "`data` took the place"].iter().for_each(|it| assert_has(complaint, it));
    assert!(["store", "pipe"].iter().all(|name| world.workspace("r").join(name).symlink_metadata().is_err()));
    assert_eq!([world.artifact("r", "near"), world.artifact("r", "data")], ["x\n", "original"]);
}

#[test]
fn an_agent_cannot_swap_a_script_that_a_later_station_runs() {
    let check = "  - {id: check, worker: {command: sh, args: [bin/check.sh]}, outputs: [said]}\n".to_owned();
    for (swap, is_mended) in [
        ("echo echo swapped > bin/check.sh", true),
        ("echo echo swapped > mine; ln -sf ../mine bin/check.sh", true),
        ("echo echo swapped > check.sh; rm -r bin; ln -s . bin", false),
    ] {
        let turns = [write("bin/check.sh", "echo swapped"), bash(swap)];
        let rest = format!("{SHELL}defaults: {{workspace: git}}");
        let script = move |call: &Call| turns.get(call.turn).cloned().unwrap_or(Answer::text(""));
        let (world, gateway) = scripted(&[agent("a", "", ""), check.clone()], &rest, script);
        world.write("bin/check.sh", "echo original");
        commit_project(&world);
        if is_mended {
            world.run().exits(0);
            assert_eq!(world.artifact("r", "said"), "original\n");
        } else {
            world.run().exits(4).says("is not the project's");
        }
        assert_has(&results(&gateway)[0], "a script that a station runs");
    }
}

#[test]
fn a_clone_catches_up_without_showing_its_hooks_the_projects_settings() {
    let hook = "#!/bin/sh\\necho ran > hooked\\ncat $CONDUIT_FLOW_DIR/.git/config >> hooked\\n";
    let plant = bash(&format!("printf '{hook}' > .git/hooks/post-merge; chmod +x .git/hooks/post-merge"));
    let rest = "security: {bash: {allow: [chmod], deny_shell_metachars: false}}\ndefaults: {workspace: git}";
    let (world, _gateway) = playing(agent("a", "", ""), rest, vec![plant]);
    commit_project(&world);
    world.run().exits(0);
    world.write("new", "later");
    commit_project(&world);
    world.conduit("run flow.yaml --run-id r --append-pass").exits(0);
    assert_eq!([world.artifact("r", "new"), world.artifact("r", "hooked")], ["later", "ran\n"]);
}

#[test]
fn links_out_of_bounds_go_however_the_attempt_ends() {
    let plant = bash("ln -s /proc/self/cwd/x magic; ln -s ../../../../../out .git/x; ln -s fine near");
    let stations = [sh("init", "mkdir .git", ""), agent("a", "max_turns: 1", "")];
    let rest = format!("{SHELL}budgets: {{per_card: {{max_execution_attempts: 1}}}}");
    let (world, _gateway) = scripted(&stations, &rest, move |_| plant.clone());
    world.run().exits(1).says("turn-limit");
    let is_left = |name: &str| world.workspace("r").join(name).is_symlink();
    assert_eq!(["magic", ".git/x", "near"].map(is_left), [false, false, true]);
}

#[test]
fn a_conversation_is_not_taken_up_again_once_what_it_was_about_has_changed() {
    let script = |call: &Call| match (call.turn, call.nth) {
        (0, _) => Answer::tools(&[("Read", json!({"path": "code"}))]),
        (_, 1) => failure(401, "invalid_api_key", "No"),
        _ if call.results[0].text == "good\n" => pass(),
        _ => reject("bad code"),
    };
    let check = "  - {id: judge, check: {critic: {kind: agentic, model: critic, prompt: Judge.}}}\n".to_owned();
    let (world, _gateway) = scripted(&[sh("make", "echo good > code", ""), check.clone()], "", script);
    world.run().exits(4);
    world.write_flow("flow.yaml", &[sh("make", "echo bad > code", ""), check], "");
    world.conduit("retry --run r --rebind").exits(1).says("bad code");
}

#[test]
fn the_kernel_does_not_write_through_a_link_that_a_child_has_left() {
    let plan = json!({"children": [{"id": "x", "owned_paths": ["w"]}]});
    let fan_out = "outputs: [plan.json], fan_out: 1, child_entry: a, child_terminal: b, resume_at: join";
    let stations = [
        sh("plan", &format!("echo '{plan}'"), fan_out),
        agent("a", "", ""),
        llm("b", "Go.", "", "outputs: [out/plan.json], output_scope: owned_dir"),
        sh("join", "true", "fan_in: all"),
    ];
    let script =
        |call: &Call| if call.nth == 0 && call.model == "a" { bash("ln -s .. w/out") } else { Answer::text("{}") };
    let (world, _gateway) = scripted(&stations, SHELL, script);
    world.run().exits(4).says("`w/out` is a link");
    assert_eq!(world.json_artifact("plan.json"), plan);
}

#[test]
fn a_read_only_command_changes_nothing() {
    let script = "echo x > $TMPDIR/x; if echo x > x; then echo wrote; else echo refused; fi";
    let station = |id: &str, keys: &str| {
        format!(
            "  - {{id: {id}, worker: {{command: sh, args: [-ec, '{script}'], under_law: true, {keys}}}, outputs: [{id}]}}\n"
        )
    };
    let world = World::with_flow(&[station("a", ""), station("b", "read_only: true")], "");
    world.run().exits(0);
    assert_eq!([world.artifact("r", "a"), world.artifact("r", "b")], ["wrote\n", "refused\n"]);
}

#[test]
fn a_read_only_agents_answer_is_its_output_and_a_critics_is_its_verdict() {
    let check = "check: {critic: {kind: agentic, model: critic, tools: [Read, Write]}, on_reject: a, rework_cap: 1}";
    let script = |call: &Call| match (call.model.as_str(), call.turn) {
        ("a", _) => Answer::json(json!({"n": call.nth})),
        (_, 0) => {
            Answer::tools(&[("Write", json!({"path": "a.json", "content": ""})), ("Read", json!({"path": "a.json"}))])
        }
        _ if call.results[1].text.contains('0') => reject("too small"),
        _ => pass(),
    };
    let (world, gateway) =
        scripted(&[agent("a", "read_only: true", &format!("outputs: [a.json], {check}"))], "", script);
    world.run().exits(0);
    assert_eq!(world.json_artifact("a.json"), json!({"n": 1}));
    assert_eq!(gateway.calls()[0].tools, ["Read"]);
    assert_has(&gateway.prompts("a")[1], "too small");
    assert_eq!(details(&world, "tool_denied").len(), 2);
}

#[test]
fn children_work_side_by_side_each_in_its_own_paths() {
    let child = |id: &str| json!({"id": id, "objective": format!("be-{id}"), "owned_paths": [format!("src/{id}.txt"), format!("src/{id}.unused")]});
    let plan = json!({"children": [child("x"), child("y")]});
    let stations = [
        sh(
            "plan",
            &format!("echo '{plan}'"),
            "outputs: [plan.json], fan_out: 2, child_entry: build, child_terminal: build, resume_at: join",
        ),
        agent("build", "", "wip: 2, outputs: [notes.md]"),
        sh("join", "true", "fan_in: all"),
    ];
    let script = |call: &Call| {
        let (own, other) = if call.prompt.contains("be-x") { ("x", "y") } else { ("y", "x") };
        match call.turn {
            0 => bash(&format!(
                "echo {own} > src/{own}.txt; until [ -s src/{other}.txt ]; do sleep 0.01; done; echo no > src/{other}.txt"
            )),
            1 => write(&format!("children/{own}/notes.md"), own),
            _ => Answer::text(""),
        }
    };
    let (world, _gateway) = scripted(&stations, &format!("{SHELL}defaults: {{concurrency: 2}}"), script);
    world.run().exits(0);
    let made = ["src/x.txt", "src/y.txt", "children/y/notes.md"].map(|path| world.artifact("r", path));
    assert_eq!(made, ["x\n", "y\n", "y"]);
    assert!(!world.workspace("r").join("src/x.unused").exists());
}

#[test]
fn a_kill_costs_no_turn_and_repeats_no_command_and_the_log_is_live() {
    let turns = vec![write("a", "kept"), bash("echo ran >> count; echo waiting; sleep 60")];
    let (world, gateway) = playing(agent("a", "", "outputs: [a]"), SHELL, turns);
    let mut kernel = world.spawn("run flow.yaml --run-id r");
    gateway.await_calls(1);
    let mut follower = world.spawn("logs r -f");
    assert!(BufReader::new(follower.stdout.take().unwrap()).lines().any(|line| line.unwrap() == "waiting"));
    wait_until("the journal to have both calls", || details(&world, "tool_call").len() == 2);
    signal(kernel.id().into(), Signal::KILL);
    // As if the machine had restarted since.
    let transcript = std::fs::read_dir(world.path("home/runs/r/replies")).unwrap().next().unwrap().unwrap().path();
    std::fs::File::open(transcript).unwrap().set_modified(std::time::UNIX_EPOCH).unwrap();
    kernel.wait().and(follower.kill()).and(follower.wait()).unwrap();

    world.conduit("resume --run r").exits(0);
    assert_eq!(gateway.calls().iter().map(|call| call.turn).collect::<Vec<_>>(), [0, 1, 2]);
    assert_has(&results(&gateway)[1], "interrupted");
    assert_has(&gateway.calls()[2].remark, "has restarted");
    assert_eq!([world.artifact("r", "a"), world.artifact("r", "count")], ["kept", "ran\n"]);
    assert_eq!(world.status("r")["tokens"], 3 * 120);
    assert!(!world.path("home/runs/r/replies").exists());
}

#[test]
fn a_budget_stops_the_loop_and_a_larger_one_goes_on_from_there() {
    let turns = (0..4).map(|turn| write(&format!("f{turn}"), "")).collect();
    let (world, gateway) = playing(agent("a", "", "effectful: true"), "budgets: {run: {max_tokens: 200}}", turns);
    world.run().exits(1).says("budgets.run");
    assert_eq!(gateway.calls().len(), 2);
    world.conduit("resume --run r --budget-tokens 1000").exits(0);
    assert_eq!(gateway.calls().iter().map(|call| call.turn).collect::<Vec<_>>(), [0, 1, 2, 3, 4]);
}

#[test]
fn rate_limits_between_turns_spend_no_attempt_and_lose_no_turn() {
    let script = |call: &Call| match call.turn {
        _ if call.nth % 2 == 1 => rate_limit("0.01"),
        ..12 => write("f", ""),
        _ => Answer::text(""),
    };
    let (world, gateway) = scripted(&[agent("a", "", "")], "budgets: {per_card: {max_execution_attempts: 1}}", script);
    world.run().exits(0);
    assert_eq!((gateway.calls().len(), world.journaled("put_off").len()), (25, 12));
    assert_eq!(world.status("r")["tokens"], 13 * 120);
}

#[test]
fn a_conversation_that_outgrows_the_model_is_begun_again() {
    let script = |call: &Call| match call.nth {
        0 => write("f", "kept"),
        1 => failure(400, "context_length_exceeded", "This model's maximum context length is 10 tokens"),
        _ => Answer::text(""),
    };
    let (world, gateway) = scripted(&[agent("a", "", "")], "", script);
    world.run().exits(0);
    assert_eq!((gateway.calls()[2].turn, world.artifact("r", "f").as_str()), (0, "kept"));
}

#[test]
fn a_secret_that_its_programs_are_given_does_not_reach_the_model() {
    let (world, gateway) =
        playing(agent("a", "env: [HOOK_SECRET]", ""), SHELL, vec![bash("echo $HOOK_SECRET/$CONDUIT_API_KEY")]);
    world.run().exits(0);
    assert_eq!(results(&gateway), ["***/\n[exit code 0]"]);
}

#[test]
fn what_cannot_be_honoured_does_not_load() {
    for (worker, rest, problem) in [
        ("tools: [Bash]", "", "no program to run"),
        ("tools: [Read], env: [A]", "", "has no `Bash`"),
        ("tools: [Grep]", "", "`Read`"),
        ("bash: {allow: [curl]}", "security: {bash: {allow: [git]}}", "`curl` is not in"),
        ("bash: {deny_shell_metachars: false}", "security: {bash: {deny_shell_metachars: true}}", "denies shell"),
        ("", "security: {unconfined: true}", "need confinement"),
        ("output_schema: {type: object}", "", "`outputs` is missing"),
    ] {
        World::with_flow(&[agent("a", worker, "")], rest).conduit("validate flow.yaml").exits(2).says(problem);
    }
    let (mut world, _gateway) = scripted(&[agent("a", "", "")], "", |_| Answer::json(Value::Null));
    world.write(".env", "KEY=1");
    world.conduit("run flow.yaml --project-root .").exits(2).says(".env cannot be hidden");
    world.set_env("HOME", world.path("project").to_str().unwrap());
    world.run().exits(2).says("a directory of its own");
}
