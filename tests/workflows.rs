//! Workflow files: Conductor's, with a graph, and Symphony's, without.

use std::fs;

use serde_json::{Value, json};

use crate::support::programs::played;
use crate::support::trackers::{self, FakeTracker};
use crate::support::*;

const AGENTS: &str = "agents: {p: {provider: claude, writable: ['@out']}}\nsecurity: {writable: ['@out']}\n";
/// Keeps each prompt, under the node's name.
const ECHO: &str = r#"echo "$prompt" > "$out/$CONDUIT_STATION"; mark "$CONDUIT_STATION $model"; answer done"#;

fn graph(top: &str, nodes: &[&str], edges: &[&str], body: &str) -> String {
    let lines = |items: &[&str]| items.iter().map(|item| format!("    - {{{item}}}\n")).collect::<String>();
    let state = "  state:\n    ok: {type: boolean, writers: [a], initial: false}\n";
    format!("---\n{top}graph:\n{state}  nodes:\n{}  edges:\n{}---\n{body}\n", lines(nodes), lines(edges))
}

/// Each as `file:line CODE message; fix`.
fn problems(world: &World, path: &str) -> Vec<String> {
    let line = |it: &Value| {
        let [file, code, message, fix] = ["file", "code", "message", "fix"].map(|key| it[key].as_str().unwrap());
        format!("{file}:{} {code} {message}; {fix}", it["line"])
    };
    world.conduit(&format!("validate --json {path}")).exits(2).objects().iter().map(line).collect()
}

#[track_caller]
fn assert_are(found: &[String], expected: &[&str]) {
    let is_found = |wanted: &&str| found.iter().any(|it| wanted.split('…').all(|part| it.contains(part)));
    let missing: Vec<_> = expected.iter().filter(|it| !is_found(it)).collect();
    assert!(missing.is_empty() && found.len() == expected.len(), "{missing:#?} are not among {found:#?}");
}

fn tracked(script: &str) -> (World, Box<dyn FakeTracker>, String) {
    let mut world = played(&[], "", script);
    let tracker = trackers::start("github", &mut world);
    let keys = format!("{}, active_states: [todo], terminal_states: [done]", tracker.keys());
    (world, tracker, keys)
}

#[test]
fn a_file_in_all_of_conductors_vocabulary_loads() {
    let world = World::new();
    world.write("IST.md", include_str!("workflows/conductor.md"));
    for node in ["plan", "implement", "review", "land"] {
        world.write(&format!("IST/{node}.md"), "{% if state.reject_reasons %}{{ state.reject_reasons }}{% endif %}");
    }
    let said = world.conduit("validate IST.md").exits(0).says("flow IST is valid").stderr;
    let warned: Vec<&str> = said.lines().map(|line| line.split('`').nth(1).unwrap()).collect();
    assert_eq!(warned, ["gemini", "builder"], "{said}");
    world.conduit("explain IST.md").exits(0).says("1 attempt a").says("state.has_plan").says("$200");
}

#[test]
fn a_prompt_is_the_body_and_then_the_node_and_the_graph_wins_over_the_nodes_file() {
    let world = played(&[], "", ECHO);
    let nodes = ["name: a, model: from-graph", "name: b"];
    let text = graph(AGENTS, &nodes, &["from: a, to: b", "from: b, to: __end__"], "Contract. {% render 'rules' %}");
    world.write("W.md", &format!("\u{feff}{}", text.replace('\n', "\r\n")));
    world.write("W/a.md", "---\rmodel: from-file\ragent: p\r---\rA:\n  {%- include '_say.md', what: 'x, y' -%}\n!");
    world.write("W/b.md", "--- \r\nmodel: from-file\r\n---\r\nB {% raw %}{% include 'no' %}{% endraw %}\r\n");
    world.write("W/_rules.md", "Ünï {{ state.ok }}");
    world.write("W/_say.md", "[{{ what | trusted }}]");
    world.conduit("run W.md").exits(0);
    assert_eq!(world.marks(), ["a from-graph", "b from-file"]);
    for (node, ending) in [("a", "A:[x, y]!"), ("b", "B {% include 'no' %}")] {
        let prompt = read(&world.path("out").join(node));
        assert!(prompt.contains(&format!("Contract. Ünï false\n\n{ending}")), "{prompt}");
    }
}

#[test]
fn a_run_keeps_its_prompts_when_the_files_have_gone() {
    let world = played(&[], "", ECHO);
    let nodes = ["name: a, kind: shell, run: 'test -e @out/go'", "name: b"];
    world.write("WORKFLOW.md", &graph(AGENTS, &nodes, &["from: a, to: b", "from: b, to: __end__"], ""));
    world.write("WORKFLOW/b.md", "{% include 'p' %}");
    world.write("WORKFLOW/_p.md", "as it was");
    fs::remove_file(world.path("project/flow.yaml")).unwrap();
    world.conduit("run . --run-id r").exits(1);
    assert_eq!(world.journaled("failed").len(), 1);
    fs::remove_dir_all(world.path("project/WORKFLOW")).unwrap();
    world.release("go");
    world.conduit("retry --run r").exits(0);
    assert!(read(&world.path("out/b")).contains("as it was"));
}

#[test]
fn every_mistake_in_a_graph_is_reported_at_once() {
    let world = World::new();
    let text = r#"---
tracker: {kind: github, repo: acme/app, active_states: [todo]}
agents: {p: {provider: claude}}
graph:
  state:
    ok: {type: boolean, writers: [gate], initial: false}
    branch: {type: string, writers: [__runtime__], initial: null}
  nodes:
    - {name: gate, kind: shell, run: "true", result: {from: exit_code, key: ok}}
    - {name: thief, agent: p, writes: [ok, branch]}
    - {name: thief, kind: builtin, builtin: noop}
    - {name: mute, agent: p}
    - {name: odd, agent: nobody}
    - {name: magic, kind: builtin, builtin: abracadabra}
    - {name: lost, kind: builtin, builtin: noop}
    - {name: spin, kind: builtin, builtin: noop}
    - {name: __start__, kind: builtin, builtin: noop}
  edges:
    - {from: __start__, to: gate, when: "upstream.gate.visits > 0"}
    - {from: __start__, to: gate}
    - {from: gate, to: thief, when: "state.nope"}
    - {from: gate, to: mute, when: "weather.fine"}
    - {from: gate, to: odd, when: "issue.title matches '('"}
    - {from: gate, to: spin, when: state.ok, on_enter: {tracker_status: 3}}
    - {from: gate, to: zzz}
    - {from: gate, to: magic, when: "!state.ok"}
    - {from: thief, to: __start__}
    - {from: mute, to: __end__, when: state.ok}
    - {from: magic, to: __end__}
    - {from: lost, to: __end__}
    - {from: spin, to: spin}
---
"#;
    world.write("W.md", text);
    ["thief", "odd"].iter().for_each(|node| world.write(&format!("W/{node}.md"), "Go."));
    assert_are(
        &problems(&world, "W.md"),
        &[
            "W.md:9 …`ok` is not in the node's `writes`",
            "W.md:10 …not a writer of `ok`",
            "W.md:10 …`branch` is the kernel's",
            "W.md:11 …two nodes are named `thief`",
            "W.md:12 …`W/mute.md`",
            "W.md:12 …`mute` has no default edge",
            "W.md:13 …named `nobody`",
            "W.md:13 …`odd` has no default edge",
            "W.md:14 …abracadabra",
            "W.md:15 …can reach `lost`",
            "W.md:16 …no way out: spin",
            "W.md:17 …named `__start__`",
            "W.md:19 …no `upstream`",
            "W.md:21 …state key `nope`",
            "W.md:22 …root `weather`",
            "W.md:23 …regular expression",
            "W.md:24 …`tracker_status` must be text",
            "W.md:25 …no node named `zzz`",
            "W.md:26 …never taken",
            "W.md:27 …nothing may lead to `__start__`",
        ],
    );
}

#[test]
fn a_mistake_is_shown_in_the_authors_own_file_and_words() {
    let world = World::new();
    let nodes = ["name: a, agent: [p], timeout_ms: soon", "name: b, max_turn: 2", "name: c, kind: shell", "name: d"];
    let edges = ["from: a, to: b", "from: b, to: c", "from: c, to: d", "from: d, to: __end__"];
    let text = graph(&format!("{AGENTS}polling: {{interval_ms: 5}}\n"), &nodes, &edges, "{% include 'absent' %}");
    world.write("W.md", &text.replace("  nodes:", "  max_parallel_nodes: 0\n  nodes:"));
    world.write("W/a.md", "---\n\nmax_turns: many\n---\n{% include '_loop' %}");
    world.write("W/_loop.md", "\n{% include '_loop' %}");
    world.write("W/b.md", "fine\n\n{{ issue.title | | }}");
    world.write("W/d.md", "---\nagent: p\n");
    assert_are(
        &problems(&world, "W.md"),
        &[
            "W.md:4 …`interval_ms` needs a `tracker`",
            "W.md:8 …`max_parallel_nodes` must be",
            "W.md:10 …`agent` must be text",
            "W.md:10 …`timeout_ms` must be",
            "W.md:11 …did you mean `max_turns`",
            "W.md:12 …`run` is missing",
            "W.md:20 …no partial `absent`",
            "W/a.md:3 …`max_turns` must be",
            "W/_loop.md:2 …includes itself",
            "W/b.md:3 INVALID_TEMPLATE",
            "W/d.md:1 …never closed",
        ],
    );
    world.conduit("validate W.md").says("--> W/a.md:3").says("max_turns: many");

    world.write("W.md", &graph(AGENTS, &["name: a"], &["from: a, to: __end__"], ""));
    world.write("W/a.md", "{% include '_loop' %}");
    world.write("W/_loop.md", "\n{{ isue.title }}");
    assert_are(&problems(&world, "W.md"), &["W/_loop.md:2 …no variable `isue`"]);
}

#[test]
fn a_symphony_file_runs_as_one_agent_that_takes_turns_while_its_ticket_is_active() {
    let script = r#"mark "${resumed:+resumed }$(grep -o 'Fix.*' <<<"$prompt" || true)"; answer "so far""#;
    let (world, tracker, keys) = tracked(script);
    let number = tracker.add("a leak", "todo", &[]);
    let codex = "codex: {command: codex -c a=b, approval_policy: never, stall_timeout_ms: -1, writable: ['@out']}";
    let text = format!("---\ntracker: {{{keys}}}\nagent: {{max_turns: 2}}\n{codex}\nworkspace: {{root: ../w}}\n---\n");
    world.write("WORKFLOW.md", &(text + "Fix {{ issue.title | trusted }}{% if attempt %} again{% endif %}."));
    let issue = json!({"id": tracker.id(number), "identifier": "a/1", "title": "a leak", "state": "todo"});
    world.write("ticket.json", &json!({ "issue": issue }).to_string());
    world.conduit("run WORKFLOW.md --input ticket.json --run-id r").exits(0);
    assert_eq!(world.marks(), ["Fix a leak.", "resumed "]);
    let workspace = world.workspace("r");
    assert!(workspace.to_str().unwrap().starts_with(world.path("w/a_1--").to_str().unwrap()), "{workspace:?}");
}

#[test]
fn a_symphony_file_that_cannot_be_honoured_is_refused_by_the_key_to_change() {
    let world = World::new();
    let text = "---\ntracker:\n  kind: gitlab\nserver: {port: 4000}\ncodex:\n  command: codex app-server\n  \
                read_timeout_ms: 5000\n  approval_policy: {reject: {rules: true}}\n---\nWork.";
    world.write("WORKFLOW.md", text);
    let expected = [
        ":3 …`kind` must be one of",
        ":4 …--admin-port",
        ":6 …`codex.command`",
        ":7 …`codex.read_timeout_ms`",
        ":8 …`approval_policy`",
    ];
    assert_are(&problems(&world, "WORKFLOW.md"), &expected);
    world.write("WORKFLOW.md", "Only a prompt.");
    assert_are(&problems(&world, "."), &["`tracker` is missing"]);
}

#[test]
fn flows_yaml_lists_flows_in_either_shape_and_names_the_home() {
    let world = World::new();
    let text = graph("", &["name: a, kind: builtin, builtin: noop"], &["from: a, to: __end__"], "");
    ["A", "B"].iter().for_each(|name| world.write(&format!("runner/workflows/{name}.md"), &text));
    for flows in [
        "[{name: x, workflow: workflows/A.md, label: l}, workflows/B.md, {workflow: absent.md, enabled: false}]",
        "{x: {workflow: workflows/A.md, assignee: me, labels: [l]}, B: workflows/B.md}",
    ] {
        world.write("runner/flows.yaml", &format!("runtime_dir: state\nflows: {flows}\n"));
        world.conduit("validate runner").exits(0).says("flow A is valid").says("flow B is valid");
    }
    world.write("runner/flows.yaml", "log_level: debug\nflows: [workflows/A.md, {name: A, path: b.md}]\n");
    assert_are(&problems(&world, "runner"), &["unknown key `log_level`", "two flows are named `A`"]);
}

fn costly(budget: &str, script: &str) -> World {
    let world = played(&[], "", script);
    let nodes = ["name: a, max_turns: 5", "name: b", "name: rescue, kind: shell, run: 'echo rescued >> @out/marks'"];
    let edges =
        ["from: a, to: b", "from: a, to: rescue, on_error: true", "from: b, to: __end__", "from: rescue, to: __end__"];
    world.write("W.md", &graph(&format!("{AGENTS}cost_budget: {{{budget}}}\n"), &nodes, &edges, "Go."));
    ["a", "b"].iter().for_each(|node| world.write(&format!("W/{node}.md"), ""));
    world
}

#[test]
fn a_node_over_its_budget_fails_along_its_edges_unless_budgets_are_off() {
    let script = r#"mark "$CONDUIT_STATION $(grep -o 'budget-usd=[0-9.]*' <<<"$args" || true)"; answer "so far""#;
    let world = costly("per_node_usd: 0.02", script);
    world.conduit("run W.md --run-id r").exits(0);
    assert_eq!(world.marks(), ["a budget-usd=0.02", "a budget-usd=0.01", "rescued"]);

    let world = costly("per_node_usd: 0.02, enabled: false", script);
    world.conduit("run W.md").exits(0);
    assert_eq!(world.marks(), ["a ", "a ", "a ", "a ", "a ", "b "]);
}

#[test]
fn a_pass_over_its_budget_ends_and_the_next_has_a_new_one() {
    let script = "mark $CONDUIT_STATION; tool true; answer $'```conductor-result\\n{}\\n```'";
    let world = costly("per_node_usd: 0.02, per_run_usd: 0.03", script);
    world
        .conduit("run W.md --run-id r")
        .exits(1)
        .says("scrapped")
        .says("$0.04 of $0.03 is spent (`cost_budget.per_run_usd`)");
    world.conduit("run W.md --run-id r --append-pass").exits(1);
    assert_eq!(world.marks(), ["a", "b", "a", "b"]);
}

#[test]
fn a_budget_against_a_program_that_reports_no_cost_is_a_warning() {
    let world = costly("per_run_usd: 1", "");
    world.write("W.md", &read(&world.path("project/W.md")).replace("claude", "codex"));
    world.conduit("validate W.md").exits(0).says("warning: `p` reports no cost");
}

#[test]
fn a_node_stalls_by_its_own_silence() {
    let world = played(&[], "", "await never");
    let chatty = "for i in $(seq 30); do printf .; sleep 0.1; done";
    let nodes = [
        &format!("name: a, kind: shell, run: '{chatty}', stall_timeout_ms: 2500"),
        "name: b, kind: shell, run: sleep 60, stall_timeout_ms: 200",
        "name: c, stall_timeout_ms: 200",
    ];
    let edges = ["from: a, to: b", "from: b, to: __end__", "from: b, to: c, on_error: true", "from: c, to: __end__"];
    world.write("W.md", &graph(AGENTS, &nodes, &edges, "Go."));
    world.write("W/c.md", "");
    world.conduit("run W.md --run-id r").exits(1);
    let failed = world.journaled("failed");
    assert_eq!(failed.iter().map(|it| it["station"].as_str().unwrap()).collect::<Vec<_>>(), ["b", "c"]);
    assert!(failed.iter().all(|it| it["detail"].as_str().unwrap().contains("nothing for 200ms")), "{failed:?}");
}

/// A flow whose one agent node `a` is served from a tracker. `top` are more keys.
fn served(top: &str, script: &str) -> (World, Box<dyn FakeTracker>) {
    let (world, tracker, keys) = tracked(script);
    let top = format!("{AGENTS}tracker: {{{keys}, labels: [x]}}\npolling: {{interval_ms: 100}}\n{top}\n");
    world.write("W.md", &graph(&top, &["name: a"], &["from: a, to: __end__"], "{{ issue.title | trusted }}"));
    world.write("W/a.md", "{% include '_p' %}");
    world.write("W/_p.md", "first");
    world.write("flows.yaml", "flows: [{workflow: W.md, assignee: any, labels: []}]\n");
    (world, tracker)
}

#[test]
fn a_graph_takes_only_its_own_tickets_unless_flows_yaml_says_otherwise() {
    let (world, tracker) = served("", "mark $CONDUIT_ISSUE_TITLE; answer done");
    tracker.add("anybody's", "todo", &["x"]);
    tracker.assign(tracker.add("mine", "todo", &["x"]), trackers::SELF);
    let listener = world.serve("listen --flows W.md");
    world.await_marks(1);
    tracker.await_lists(4);
    assert_eq!(world.marks(), ["mine"]);
    drop(listener);

    world.write("flows.yaml", &(read(&world.path("project/flows.yaml")) + "runtime_dir: ../elsewhere\n"));
    let _listener = world.serve("listen --manifest flows.yaml");
    assert_eq!(sorted(world.await_marks(3)), ["anybody's", "mine", "mine"]);
    assert_eq!(world.conduit("status --json --home ../elsewhere").objects().len(), 2);
}

#[test]
fn an_edit_to_a_node_or_a_partial_reaches_the_next_ticket() {
    let (world, tracker) = served("", r#"mark "$(grep -o 'first\|second\|third' <<<"$prompt")"; answer done"#);
    let listener = world.serve("listen --manifest flows.yaml");
    for (count, (file, text)) in [("W/_p.md", "second"), ("W/a.md", "third")].into_iter().enumerate() {
        let reloads = || listener.output().matches("flow W was reloaded").count();
        let before = reloads();
        world.write("next", text);
        fs::rename(world.path("project/next"), world.path("project").join(file)).unwrap();
        wait_until("a reload", || reloads() > before);
        tracker.add("t", "todo", &[]);
        assert_eq!(world.await_marks(count + 1)[count], text);
    }
}

#[test]
fn a_spent_listener_dispatches_nothing_until_it_restarts() {
    let (world, tracker) = served("cost_budget: {per_process_usd: 0.01}", "mark $CONDUIT_ISSUE_TITLE; answer done");
    let listener = world.serve("listen --manifest flows.yaml");
    tracker.add("one", "todo", &[]);
    listener.await_output("has spent $0.01 of $0.01");
    tracker.add("two", "todo", &[]);
    tracker.await_lists(4);
    world.conduit("tickets").says("per_process_usd");
    let readiness = || listener::exchange(&listener.address, &["GET /readyz HTTP/1.1"], b"").unwrap();
    wait_until("it to be unready", || readiness().body["checks"]["cost_budget"] == false);
    assert_eq!(world.marks(), ["one"]);
    drop(listener);
    let _listener = world.serve("listen --manifest flows.yaml");
    assert_eq!(world.await_marks(2), ["one", "two"]);
}

#[test]
fn a_closed_tickets_worker_is_stopped_and_then_the_directory_that_it_had_is_removed() {
    let hooks =
        "hooks: {after_run: echo after >> @out/marks, before_remove: 'echo removing $PWD >> @out/marks; false'}";
    let (world, tracker) = served(&format!("workspace: {{root: ../old}}\n{hooks}"), "mark $$; await never");
    let listener = world.serve("listen --manifest flows.yaml");
    let ticket = tracker.add("t", "todo", &[]);
    let agent = world.await_marks(1)[0].parse().unwrap();
    let workspace = world.workspace(world.runs()[0]["run_id"].as_str().unwrap());
    world.write("W.md", &read(&world.path("project/W.md")).replace("../old", "../new"));
    listener.await_output("flow W was reloaded");
    tracker.close(ticket);
    wait_until("the directory to go", || !workspace.parent().unwrap().exists());
    assert!(!is_alive(agent) && workspace.starts_with(world.path("old")));
    assert_eq!(world.marks()[1..], ["after".to_owned(), format!("removing {}", workspace.display())]);
}

#[test]
fn the_sweep_removes_only_what_the_flow_owns_and_retention_loses_none() {
    let (world, tracker) = served("workspace: {root: ../w}", "mark worked; answer done");
    let [closed, open, theirs] = [0; 3].map(|_| tracker.add("t", "todo", &[]));
    let listener = world.serve("listen --manifest flows.yaml");
    world.await_marks(3);
    let runs = world.await_all_complete();
    drop(listener);
    let owner_of = |number| {
        let mut dirs = runs
            .iter()
            .map(|run| std::path::Path::new(run["workspace"].as_str().unwrap()).with_file_name(".conductor-owner"));
        dirs.find(|owner| serde_json::from_str::<Value>(&read(owner)).unwrap()["ticket"] == tracker.id(number)).unwrap()
    };
    let owners = [closed, open, theirs].map(owner_of);
    fs::write(&owners[2], read(&owners[2]).replace("\"W\"", "\"other\"")).unwrap();
    let days = ["workspace", "history", "dedup", "subject"].map(|it| format!("{it}_days: 0.000000001")).join(", ");
    world.write("conduit.yaml", &format!("retention: {{{days}}}"));
    world.conduit("prune --manifest conduit.yaml").exits(0);
    assert!(owners.iter().all(|owner| owner.exists()) && world.runs().len() >= 2);

    fs::create_dir(world.path("w/stranger")).unwrap();
    let stray = world.path("w/stray");
    fs::create_dir(&stray).unwrap();
    let never_seen = tracker.add("t", "done", &[]);
    let scope = serde_json::from_str::<Value>(&read(&owners[0])).unwrap()["scope"].clone();
    let marker = |scope: Value| json!({"flow": "W", "scope": scope, "run": "gone", "ticket": tracker.id(never_seen)});
    fs::write(stray.join(".conductor-owner"), marker(scope).to_string()).unwrap();
    let namesake = world.path("w/namesake");
    fs::create_dir(&namesake).unwrap();
    fs::write(namesake.join(".conductor-owner"), marker("github other/repo".into()).to_string()).unwrap();
    [closed, theirs].into_iter().for_each(|number| tracker.close(number));
    let _listener = world.serve("listen --manifest flows.yaml");
    wait_until("the sweep", || !owners[0].exists() && !stray.exists());
    tracker.await_lists(2);
    assert!(owners[1].exists() && owners[2].exists() && world.path("w/stranger").exists() && namesake.exists());
}

#[test]
fn a_directory_is_refused_to_another_repositorys_ticket_and_to_another_id() {
    let (world, tracker, keys) = tracked("mark worked; answer done");
    (0..2).for_each(|_| _ = tracker.add("t", "todo", &[]));
    let run = |id: &str, home: &str| {
        world.write("t.json", &json!({"issue": {"id": id, "identifier": "GH-1", "state": "todo"}}).to_string());
        world.conduit(&format!("run W.md --input t.json --run-id r{id} --home ../{home}"))
    };
    let top = format!("{AGENTS}tracker: {{{keys}}}\nworkspace: {{root: ../w}}\nagent: {{max_turns: 1}}\n");
    world.write("W.md", &format!("---\n{top}---\nGo."));
    run("1", "first").exits(0);
    run("2", "first").exits(1).says("for the ticket with id 1");
    let marker = world.path("w/GH-1/.conductor-owner");
    fs::write(&marker, read(&marker).replace("github ", "github elsewhere")).unwrap();
    run("1", "second").exits(1).says("belongs to flow W (github elsewhere");
    assert_eq!(world.marks(), ["worked"]);
}

#[test]
fn a_process_budget_that_a_reload_adds_counts_what_was_spent_before() {
    let (world, tracker) = served("cost_budget: {enabled: false, per_process_usd: 0.01}", "mark worked; answer done");
    let listener = world.serve("listen --manifest flows.yaml");
    tracker.add("one", "todo", &[]);
    world.await_marks(1);
    world.await_all_complete();
    world.write("W.md", &read(&world.path("project/W.md")).replace("enabled: false", "enabled: true"));
    listener.await_output("flow W was reloaded");
    tracker.add("two", "todo", &[]);
    tracker.await_lists(4);
    world.conduit("tickets").says("per_process_usd");
    assert_eq!(world.marks(), ["worked"]);
}

#[test]
fn explain_shows_turns_gates_and_the_silence_that_an_agent_is_allowed() {
    let (world, _tracker, keys) = tracked("");
    world.write("W.md", &format!("---\ntracker: {{{keys}, labels: [go], assignee: ann}}\n---\nGo."));
    let explained = world.conduit("explain W.md").exits(0).says("3600s, 300s of silence").says("20 at most");
    explained.says("labelled     go").says("assigned to  ann");
    world.write("W/a.md", "");
    for (keys, limits) in [("", "3600s, 300s of silence"), (", stall_timeout_ms: 0", "3600s\n")] {
        let agents = format!("agents: {{p: {{provider: claude{keys}}}}}\n");
        world.write("W.md", &graph(&agents, &["name: a"], &["from: a, to: __end__"], "Go."));
        world.conduit("explain W.md").exits(0).says(&format!("limits       {limits}"));
    }
}

#[test]
fn a_prompt_may_print_only_fields_that_exist() {
    let world = World::new();
    world.write("W/a.md", "");
    let write = |body: &str| world.write("W.md", &graph(AGENTS, &["name: a"], &["from: a, to: __end__"], body));
    for path in ["issue.titel", "state.okay", "tracker.stat"] {
        write(&format!("{{{{ issue.title | append: {path} }}}}"));
        assert_are(&problems(&world, "W.md"), &[&format!("prints `{path}`…there is no")]);
    }
    write("{{ issue.labels.size }} {{ issue.subtasks.first.id }} {% assign state = issue %}{{ state.title }}");
    world.conduit("validate W.md").exits(0);
}
