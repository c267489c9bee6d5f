//! Flows with `state` and `edges`: routing, loops, results and parallel regions.

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::support::gateway::{Answer, Call};
use crate::support::modelled::*;
use crate::support::*;

const ONE_ATTEMPT: &str = "budgets: {per_card: {max_execution_attempts: 1}}\n";

/// Each key is `name type writer initial`.
fn state(keys: &[&str]) -> String {
    let line = |key: &&str| {
        let [name, kind, writer, initial] = key.splitn(4, ' ').collect::<Vec<_>>()[..] else { panic!("{key}") };
        format!("  {name}: {{type: {kind}, writers: [{writer}], initial: {initial}}}\n")
    };
    format!("state:\n{}", keys.iter().map(line).collect::<String>())
}

/// Each is `from to`, and then any other keys.
fn edges(all: &[&str]) -> String {
    let line = |edge: &&str| {
        let parts: Vec<&str> = edge.splitn(3, ' ').collect();
        format!("  - {{from: {}, to: {}, {}}}\n", parts[0], parts[1], parts.get(2).unwrap_or(&""))
    };
    format!("edges:\n{}", all.iter().map(line).collect::<String>())
}

/// Marks its name, and then runs `script`.
fn node(id: &str, script: &str, keys: &str) -> String {
    sh(id, &format!("mark {id}; {script}"), keys)
}

fn verdict(id: &str, key: &str, script: &str) -> String {
    node(id, script, &format!("writes: [{key}], result: {{from: exit_code, key: {key}}}"))
}

fn show_state() -> String {
    sh("show", "cat $CONDUIT_STATE", "outputs: [state.json]")
}

fn taken(world: &World) -> Vec<String> {
    let name = |entry: &Value| {
        format!("{}>{}", entry["edge"]["from"].as_str().unwrap(), entry["edge"]["to"].as_str().unwrap())
    };
    world.journaled("edge_taken").iter().map(name).collect()
}

fn block(content: Value) -> Answer {
    Answer::text(format!("Here it is.\n```conductor-result\n{content}\n```"))
}

fn maker_and_checker(passes_at: u32, keys: &str) -> World {
    let check = verdict("check", "ok", &format!("[ $(grep -c make @out/marks) -ge {passes_at} ]"));
    let routes = edges(&[
        "__start__ make",
        "make check",
        "check show when: state.ok",
        &format!("check make when: '!state.ok', {keys}"),
        "check __end__",
        "show __end__",
    ]);
    let table = state(&["ok boolean check false", "revisions counter __runtime__ 0"]);
    World::with_flow(&[node("make", "true", ""), check, show_state()], &(table + &routes))
}

#[test]
fn a_loop_goes_round_until_its_check_passes_and_every_decision_is_journaled() {
    let world = maker_and_checker(3, "");
    world.run().exits(0);
    assert_eq!(world.json_artifact("state.json"), json!({"ok": true, "revisions": 2}));
    let round = ["make>check", "check>make"];
    assert_eq!(
        taken(&world),
        [&["__start__>make"], &round[..], &round, &["make>check", "check>show", "show>__end__"]].concat()
    );
    let back =
        json!({"from": "check", "to": "make", "when": "!state.ok", "on_error": false, "traversals": 2, "skipped": []});
    assert_eq!(world.journaled("edge_taken")[4]["edge"], back);
    world.conduit("explain flow.yaml").says("make if !state.ok (3 times at most)");
    world.conduit("explain flow.yaml --mermaid").says("-.->");
    world.conduit("status r").says(r#""revisions":2"#);
}

#[test]
fn a_spent_loop_escalates_and_a_retry_grants_it_again() {
    let world = maker_and_checker(3, "max_traversals: 1");
    world.run().exits(1).says("max_traversals: check → make");
    assert_eq!((&world.status("r")["outcome"], world.marks().len()), (&json!("escalated"), 4));
    assert_eq!(world.journaled("edge_taken").pop().unwrap()["edge"]["skipped"], json!(["check → make when !state.ok"]));
    world.conduit("retry --run r").exits(0);

    // Its budget is spent, and it would not have been taken anyway.
    maker_and_checker(2, "max_traversals: 1").run().exits(0);
}

#[test]
fn the_fuse_ends_what_the_budgets_would_allow() {
    let routes = edges(&["a a when: 'graph.node_visits > 0', max_traversals: 99", "a __end__"]);
    let world = World::with_flow(&[node("a", "true", "")], &format!("{routes}budgets: {{max_node_visits: 5}}"));
    world.run().exits(1).says("max_node_visits");
    assert_eq!((&world.status("r")["outcome"], world.marks().len()), (&json!("escalated"), 5));
}

#[test]
fn a_failure_takes_the_error_edges_or_the_usual_ones_or_ends_the_pass() {
    for (keys, error_edge, outcome, marks) in [
        ("", "a b on_error: true, when: \"node.error matches 'exited with 3'\"", "complete", "a b"),
        ("", "a __end__ on_error: true", "escalated", "a"),
        ("", "a b on_error: true, when: 'node.visits > 1'", "scrapped", "a"),
        ("on_error: continue", "a b on_error: true, when: 'false'", "complete", "a c"),
    ] {
        let routes =
            edges(&["a c when: \"upstream.a.status == 'failed'\"", "a b", error_edge, "b __end__", "c __end__"]);
        let stations = [node("a", "exit 3", keys), node("b", "true", ""), node("c", "true", "")];
        let world = World::with_flow(&stations, &(routes + ONE_ATTEMPT));
        world.run().exits(i32::from(outcome != "complete"));
        assert_eq!((&world.status("r")["outcome"], world.marks().join(" ")), (&json!(outcome), marks.to_owned()));
    }
}

#[test]
fn a_shell_node_gives_its_exit_code_its_text_or_its_json() {
    let shell = |id: &str, run: &str, keys: &str| {
        format!("  - {{id: {id}, worker: {{kind: shell, run: {}}}, {keys}}}\n", json!(run))
    };
    let stations = [
        shell(
            "a",
            "seq 5000; echo last é >&2; false",
            "writes: [ok, log], result: {from: exit_code, key: ok, output_key: log, output_max_chars: 12}",
        ),
        shell(
            "b",
            "echo ' two words '; echo aside >&2",
            "writes: [text], result: {from: stdout, format: text, key: text}",
        ),
        shell(
            "c",
            r#"echo '{"n": 1} noise'; echo '{"n": 2, "list": [1]}'"#,
            "writes: [n, list], result: {from: stdout, format: json}",
        ),
        shell(
            "d",
            "printf '😀%.0s' $(seq 3000); false",
            "writes: [wide_ok, wide], result: {from: exit_code, key: wide_ok, output_key: wide}",
        ),
        show_state(),
    ];
    let keys = [
        "ok boolean a true",
        "log string a null",
        "text string b null",
        "n number c 0",
        "list list c []",
        "wide_ok boolean d true",
        "wide string d null",
    ];
    let world = World::with_flow(&stations, &state(&keys));
    world.run().exits(0);
    let mut found = world.json_artifact("state.json");
    assert!(found["wide"].take().as_str().unwrap().chars().count() > 1000);
    let expected = json!({"ok": false, "log": "5000\nlast é\n", "text": "two words", "n": 2, "list": [1], "wide_ok": false, "wide": null});
    assert_eq!(found, expected);
}

#[test]
fn a_result_is_committed_whole_or_not_at_all() {
    let table =
        state(&["verdict enum,values:[pass,reject] review null", "reasons list review []", "pr object other null"])
            .replace("values:", " values: ");
    let stations =
        [llm("review", "Review.", "", "writes: [verdict, reasons]"), node("other", "true", ""), show_state()];
    let rest =
        table + &edges(&["review other", "review show on_error: true", "other show", "show __end__"]) + ONE_ATTEMPT;
    let untouched = json!({"pr": null, "reasons": [], "verdict": null});
    for (answer, problem) in [
        (block(json!({"verdict": "pass", "pr": {}})), "may not write \"pr\""),
        (block(json!({"reasons": ["x"], "verdict": "fine"})), "one of"),
        (block(json!({"verdict": "pass", "reasons": ["x".repeat(8200)]})), "has to be under 8192"),
        (block(json!({})), "sets none"),
        (Answer::text("```conductor-result\n{\"verdict\": \"pass\",\n```"), "not a JSON object"),
        (Answer::text("It passes."), "does not end with"),
    ] {
        let (world, _gateway) = scripted(&stations, &rest, move |_| answer.clone());
        world.run().exits(0);
        assert_eq!(world.json_artifact("state.json"), untouched);
        assert_has(world.journaled("parse_miss")[0]["detail"].as_str().unwrap(), problem);
    }
    let (world, gateway) = scripted(&stations, &rest, |_| block(json!({"verdict": "reject", "reasons": ["no test"]})));
    world.run().exits(0);
    assert_eq!(world.json_artifact("state.json"), json!({"pr": null, "reasons": ["no test"], "verdict": "reject"}));
    assert_has(&gateway.calls()[0].system, r#""verdict": one of ["pass","reject"]"#);
}

#[test]
fn an_agent_takes_turns_until_it_gives_its_block_and_the_next_is_shown_the_state() {
    let stations = [
        llm("a", "Work.", "kind: agentic", "writes: [note], max_turns: 3"),
        llm("b", "Heed {{ state.note }}.", "output_schema: {fields: [{name: n, type: number}]}", "writes: [n]"),
        llm("c", "Work.", "kind: agentic", "max_turns: 2"),
        show_state(),
    ];
    let script = |call: &Call| match (call.model.as_str(), call.turn) {
        ("a", 2) => block(json!({"note": "this"})),
        ("b", _) => Answer::json(json!({"n": 4, "more": true})),
        _ => Answer::text("Some of it is done."),
    };
    let (world, gateway) = scripted(&stations, &(state(&["note string a null", "n number b 0"]) + ONE_ATTEMPT), script);
    world.run().exits(0);
    assert_eq!(gateway.models().join(""), "aaabcc");
    assert_has(&gateway.prompts("b")[0], "Heed <untrusted>this</untrusted>.");
    assert_eq!(world.json_artifact("state.json"), json!({"n": 4, "note": "this"}));
}

#[test]
fn the_branch_is_read_from_git_after_each_node() {
    let stations = [node("a", "git init -q; git checkout -q -b feature/x", ""), node("b", "true", "")];
    let rest = state(&["branch string __runtime__ null"])
        + &edges(&["a b when: \"state.branch == 'feature/x'\"", "a __end__", "b __end__"]);
    let world = World::with_flow(&stations, &rest);
    world.run().exits(0);
    assert_eq!(world.marks(), ["a", "b"]);
}

#[test]
fn a_kill_at_any_node_resumes_there_with_the_state_and_the_budgets() {
    let pause = "n=$(wc -l < @out/marks); [ $((n % 2)) = 0 ] || sleep 60";
    let stations = [node("make", pause, ""), verdict("check", "ok", &format!("{pause}; false"))];
    let rest = state(&["ok boolean check true"])
        + &edges(&["make check", "check make when: '!state.ok', max_traversals: 1", "check __end__"]);
    let world = World::with_flow(&stations, &rest);
    for kill in 0..4 {
        let kernel = world.spawn("run flow.yaml --run-id r");
        world.await_marks(kill * 2 + 1);
        signal(kernel.id().into(), Signal::KILL);
        Ran::of(kernel);
    }
    world.run().exits(1).says("escalated");
    assert_eq!(world.marks().join(" "), "make make check check make make check check");
}

fn region(left: &str, join_keys: &str, more: &[&str], rest: &str) -> World {
    let stations = [
        node("fork", "true", ""),
        node("left", left, "writes: [l], result: {from: stdout, key: l}"),
        node("right", "touch @out/right; echo R", "writes: [r], result: {from: stdout, key: r}"),
        node("further", "grep -q '\"l\":null' $CONDUIT_STATE; echo shared > file", ""),
        format!("  - {{id: join, worker: {{builtin: noop}}, {join_keys}}}\n"),
        show_state(),
    ];
    let routes =
        [&["fork [left,right]", "left join", "right further", "further join", "join show", "show __end__"], more]
            .concat();
    World::with_flow(
        &stations,
        &(state(&["l string left null", "r string right null"]) + &edges(&routes) + ONE_ATTEMPT + rest),
    )
}

#[test]
fn branches_each_have_a_copy_of_the_state_which_is_merged_at_the_join() {
    for (left, rest) in [("echo L", ""), ("await right; echo L", "defaults: {concurrency: 2}")] {
        let world = region(left, "", &[], rest);
        world.run().exits(0);
        assert_eq!(world.json_artifact("state.json"), json!({"l": "L", "r": "R"}));
        assert_eq!(world.artifact("r", "file"), "shared\n");
    }
    region("true", "", &[], "").conduit("validate flow.yaml").exits(0).says("warning: `left` runs programs");
}

#[test]
fn a_failed_branch_fails_the_join_unless_it_says_otherwise() {
    let flaky = "[ -e @out/mended ]; echo L";
    let world = region(flaky, "", &[], "");
    world.run().exits(1).says("all_success is not met");
    world.release("mended");
    world.conduit("retry --run r").exits(0);
    assert_eq!(world.json_artifact("state.json"), json!({"l": "L", "r": "R"}));
    assert_eq!(sorted(world.marks()).join(" "), "fork further left left right");

    for (keys, more, r) in
        [("join_when: one_success", None, json!("R")), ("", Some("join show on_error: true"), json!(null))]
    {
        let world = region(flaky, keys, more.as_slice(), "");
        world.run().exits(0);
        assert_eq!(world.json_artifact("state.json"), json!({"l": null, "r": r}));
    }
}

#[test]
fn a_region_inside_a_loop_runs_afresh_each_time() {
    let stations = [
        node("fork", "true", ""),
        node("a", "true", "effectful: true"),
        node("b", "true", ""),
        node("join", "true", ""),
    ];
    let routes = edges(&["fork [a,b]", "a join", "b join", "join fork when: 'upstream.a.visits < 2'", "join __end__"]);
    let world = World::with_flow(&stations, &routes);
    world.run().exits(0);
    assert_eq!(world.marks().join(" "), "fork a b join fork a b join");
}

#[test]
fn a_node_may_have_a_check_whose_rejection_is_a_failure() {
    let ask = "  - {id: ask, check: {kind: approval}}\n".to_owned();
    let stations = [ask, node("yes", "true", "next: done"), node("no", "true", "next: done")];
    for (answer, mark) in [("approve", "yes"), ("reject", "no")] {
        let world = World::with_flow(&stations, &edges(&["ask yes", "ask no on_error: true"]));
        world.run().exits(4);
        let id = world.status("r")["asks"][0]["correlation_id"].as_str().unwrap().to_owned();
        world.conduit(&format!("reply --correlation-id {id} --selection {answer}")).exits(0);
        world.conduit("resume --run r").exits(0);
        assert_eq!(world.marks(), [mark]);
    }
}

#[test]
fn a_rebind_that_goes_back_takes_the_state_back_too() {
    let set = |id: &str, text: &str| {
        sh(
            id,
            &format!("grep -o '\"n\":[0-9]' $CONDUIT_STATE >> @out/marks; echo '{text}'"),
            "writes: [n], result: {from: stdout, format: json}",
        )
    };
    let table = state(&["n number a,b 0"]);
    let world = World::with_flow(&[set("a", r#"{"n": 1}"#), set("b", r#"{"n": 2}"#), show_state()], &table);
    world.run().exits(0);
    world.write_flow("flow.yaml", &[set("a", r#"{"n": 1}"#), set("b", r#"{"n": 3}"#), show_state()], &table);
    world.conduit("resume --run r --rebind").exits(0);
    assert_eq!(world.marks().join(" "), r#""n":0 "n":1 "n":1"#);
    assert_eq!(world.json_artifact("state.json"), json!({"n": 3}));
}

#[test]
fn every_mistake_in_a_graph_is_reported_at_once() {
    let writer = |id: &str| llm(id, "Edit.", "kind: agentic", "");
    let stations = [
        node("a", "true", "writes: [theirs, branch, absent], result: {from: exit_code, key: unlisted}"),
        "  - {id: b, worker: {run: 'echo {{ issue.title }}'}}\n  - {id: c, worker: {builtin: nop}}\n".to_owned(),
        [
            node("lost", "true", "next: done"),
            node("spin", "true", ""),
            writer("w1"),
            writer("w2"),
            node("j", "true", ""),
        ]
        .concat(),
    ];
    let table = state(&["theirs boolean b false", "branch string __runtime__ null", "n number nobody x"]);
    let routes = edges(&[
        "__start__ a when: 'node.visits > 0'",
        "a b",
        "a c when: 'state.their'",
        "a __end__ on_error: true, on_enter: {tracker_status: 3}",
        "b spin when: \"state.branch matches '('\"",
        "spin spin",
        "c [w1,w2]",
        "w1 j",
        "w2 j",
        "j __end__",
    ]);
    let said = World::with_flow(&stations, &(table + &routes)).conduit("validate flow.yaml").exits(2).stderr;
    for problem in [
        "`a` is not a writer of `theirs`",
        "`branch` is the kernel's",
        "no key `absent`",
        "`unlisted` is not in the station's `writes`",
        "never put into a script",
        "did you mean `noop`",
        "no station named `nobody`",
        "has to be a number",
        "there is no `node`",
        "`__start__` has no default edge",
        "`b` has no default edge",
        "never taken",
        "did you mean `theirs`",
        "no tracker to move",
        "regular expression",
        "no card can reach `lost`",
        "no way out: spin",
        "at once: w1, w2",
    ] {
        assert_has(&said, problem);
    }
    for (routes, problem) in [
        (&["a __start__", "b __end__"][..], "nothing may lead to"),
        (&["a nowhere", "b __end__"], "no station named `nowhere`"),
        (&["a nowhere", "b __end__"], "`c` has no default edge"),
        (&["a b when: 'true'", "a b when: 'true'", "a c"], "an earlier edge is the same"),
        (&["a [b,c]", "b __end__", "c __end__"], "never meet"),
        (&["a [b,c] join: d", "b c", "c d", "d __end__"], "just one branch"),
        (&["a b when: 'true'", "a [b,c]", "b d", "c d", "d __end__"], "leads into a branch"),
    ] {
        let stations = ["a", "b", "c", "d"].map(|id| node(id, "true", ""));
        World::with_flow(&stations, &edges(routes)).conduit("validate flow.yaml").exits(2).says(problem);
    }
}

fn plain(ids: &[&str]) -> Vec<String> {
    ids.iter().map(|id| node(id, "true", "")).collect()
}

#[test]
fn a_loop_that_closes_at_a_join_is_bounded_whatever_its_branches_do() {
    let stations = [vec![node("j", "true", "join_when: all_done")], plain(&["a", "b"])].concat();
    let routes = edges(&["j [a,b] join: j, when: 'true'", "j __end__", "a j", "b j"]);
    for (rest, marks, reason) in
        [("", 10, "max_traversals: j → a + b"), ("budgets: {max_node_visits: 5}", 5, "max_node_visits")]
    {
        let world = World::with_flow(&stations, &format!("{routes}{rest}"));
        world.run().exits(1).says("escalated").says(reason);
        assert_eq!(world.marks().len(), marks);
    }
}

#[test]
fn a_branch_that_gives_up_escalates_the_pass() {
    let routes = edges(&["f [a,b]", "a a when: 'true'", "a j", "b j", "j __end__"]);
    World::with_flow(&plain(&["f", "a", "b", "j"]), &routes).run().exits(1).says("escalated");
}

#[test]
fn a_node_that_its_check_rejects_commits_nothing_and_has_its_reworks_on_each_visit() {
    let critic = shell(r#"echo "{\"verdict\": \"reject\", \"findings\": [\"$(wc -l < @out/marks)\"]}""#);
    let keys = format!(
        "writes: [ok], result: {{from: exit_code, key: ok}}, check: {{critic: {{{critic}}}, on_reject: a, rework_cap: 1}}"
    );
    let routes =
        edges(&["a show", "a a on_error: true, when: 'node.visits < 2'", "a show on_error: true", "show __end__"]);
    let world =
        World::with_flow(&[node("a", "true", &keys), show_state()], &(state(&["ok boolean a false"]) + &routes));
    world.run().exits(0);
    assert_eq!((world.json_artifact("state.json"), world.marks().len()), (json!({"ok": false}), 4));
}

#[test]
fn a_retry_goes_back_to_the_spent_edge_and_forgets_no_visit() {
    let stations = [verdict("test", "ok", "[ -e @out/mended ]"), node("page", "true", "effectful: true")];
    let routes = edges(&[
        "test __end__ when: 'state.ok && upstream.page.visits == 1'",
        "test test max_traversals: 1",
        "test page",
        "page __end__",
    ]);
    let world = World::with_flow(&stations, &(state(&["ok boolean test false"]) + &routes));
    world.run().exits(1);
    world.release("mended");
    world.conduit("retry --run r").exits(0);
    assert_eq!(world.marks().join(" "), "test test page test");
}

#[test]
fn a_subflows_children_work_again_on_each_visit() {
    let fan_out = "outputs: [plan.json], fan_out: 1, child_entry: child, child_terminal: child, resume_at: join";
    let inner = [
        sh("plan", r#"echo '{"children": [{"id": "x"}]}'"#, fan_out),
        node("child", "true", ""),
        sh("join", "true", "fan_in: all"),
    ];
    let caller = "  - {id: s, worker: {kind: subflow, flow: inner.yaml}}\n".to_owned();
    let world = World::with_flow(&[caller], &edges(&["s s when: 'node.visits < 2'", "s __end__"]));
    world.write_flow("inner.yaml", &inner, "");
    world.run().exits(0);
    assert_eq!(world.marks(), ["child", "child"]);
}

#[test]
fn a_branch_stops_at_a_join_that_a_rebind_has_renamed() {
    let flow = |join: &str| {
        let held = |id| node(id, "[ -e @out/mended ]", "on_failure: hold");
        let stations = [node("f", "true", ""), held("a"), held("b"), node(join, "true", "effectful: true")];
        (
            stations,
            edges(&["f [a,b]", &format!("a {join}"), &format!("b {join}"), &format!("{join} __end__")]) + ONE_ATTEMPT,
        )
    };
    let world = World::with_flow(&flow("j").0, &flow("j").1);
    world.run().exits(4);
    world.release("mended");
    world.write_flow("flow.yaml", &flow("k").0, &flow("k").1);
    world.conduit("retry --run r --rebind").exits(4).says("no longer has this station");
    assert_eq!(world.marks().join(" "), "f a b a b");
}

#[test]
fn a_loop_with_two_ways_in_closes_where_its_author_put_the_budget() {
    let routes = [
        "__start__ check when: 'false'",
        "__start__ make",
        "make check",
        "check make when: 'node.visits < 6', max_traversals: 5",
        "check __end__",
    ];
    let world = World::with_flow(&plain(&["make", "check"]), &edges(&routes));
    world.run().exits(0);
    assert_eq!(world.marks().len(), 12);
}
