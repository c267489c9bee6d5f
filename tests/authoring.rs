//! `validate` and `explain`.

use crate::support::*;

/// Each line that ends in `# CODE …` must be reported with those codes, and no other line at all.
#[track_caller]
fn check(text: &str) {
    let world = World::new();
    world.write("flow.yaml", text);
    let marked = text.lines().zip(1..).filter_map(|(line, number)| Some((line.split_once("# ")?.1, number)));
    let expected: Vec<String> =
        marked.flat_map(|(codes, line)| codes.split(' ').map(move |code| format!("{line} {code}"))).collect();
    let problems = world.conduit("validate flow.yaml --json").exits(if expected.is_empty() { 0 } else { 2 }).objects();
    let found = problems.iter().map(|problem| format!("{} {}", problem["line"], problem["code"].as_str().unwrap()));
    assert_eq!(sorted(found.collect()), sorted(expected), "{problems:#?}");

    let manual = read(concat!(env!("CARGO_MANIFEST_DIR"), "/docs/errors.md").as_ref());
    for problem in problems {
        assert!(manual.contains(problem["code"].as_str().unwrap()) && problem["fix"] != "", "{problem}");
    }
}

#[test]
fn every_mistake_is_reported_at_once_on_its_line() {
    check(
        "\
flow: a
flow: b # DUPLICATE_KEY
budgets:
  run: {wall_clock_minutes: soon} # INVALID_VALUE
  per_crad: {} # UNKNOWN_KEY
security: {bash: {allow: [ls]}}
stations:
  - id: one
    worker: {command: rm} # COMMAND_NOT_ALLOWED
    inputs: [../secret] # PATH_OUT_OF_BOUNDS
    outputs: [same]
    next: tow # UNKNOWN_STATION
  - id: two
    worker: {builtin: template, template: '{% if'} # INVALID_TEMPLATE
    outputs: [same] # OVERLAPPING_OUTPUTS
    deliver: {message: same} # NO_DELIVERY_CHANNEL
  - id: two # DUPLICATE_STATION
    worker: {harness: opencode} # UNSUPPORTED
  - id: three # MISSING_KEY
  - id: four
    worker: {builtin: template, template_file: gone.liquid} # UNREADABLE_FILE
    outputs: [four]
channels:
  ingress:
    type: webhook
    route: hook # INVALID_VALUE
    auth: {type: hmac, shared_secret: hunter2} # INVALID_VALUE
    max_passes: 3 # MISSING_KEY
    when: [{header: a, json_path: $.b, present: true}] # CONFLICTING_KEYS
",
    );
}

#[test]
fn the_shape_of_the_graph_is_checked() {
    let flow =
        |stations: &str| check(&format!("flow: f\nx-run: &run {{worker: {{command: ls}}}}\nstations:\n{stations}"));
    flow("- {<<: *run, id: a, next: b}\n- {<<: *run, id: b, next: a} # STATION_CYCLE");
    flow("- {<<: *run, id: a, next: done}\n- {<<: *run, id: b, next: done} # UNREACHABLE_STATION");
    flow(
        "- {<<: *run, id: a, check: {critic: {command: ls}, on_reject: b}} # INVALID_REJECT_TARGET\n- {<<: *run, id: b}",
    );
    flow("- {<<: *run, id: a, fan_in: all} # INVALID_FAN_OUT");
    flow("- {<<: *run, id: a}\n- id: b\n\tworker: x # INVALID_YAML");
}

#[test]
fn mistakes_about_models_are_found_before_any_is_paid() {
    check(
        "\
flow: a
budgets: {token_weights: {cache_read: 2}} # INVALID_VALUE
stations:
  - {id: a, worker: {model: m, prompt: '{{ idea }} {{ breif }}'}, inputs: [idea.txt]} # UNDECLARED_PROMPT_INPUT
  - {id: b, worker: {model: m, prompt: x, provider: antropic}} # UNKNOWN_PROVIDER
  - {id: c, worker: {model: m, prompt: x, output_schema: {title: string}}} # INVALID_SCHEMA
  - {id: d, worker: {model: m, prompt: x, output_schema: {type: strng}}} # INVALID_SCHEMA
  - {id: e, worker: {model: m, prompt: x, uses: [gone]}} # UNREADABLE_FILE
  - {id: f, worker: {model: m, prompt: x, provider: anthropic}, outputs: [f.png]} # INVALID_VALUE
  - {id: g, worker: {model: m, prompt: x, params: {model: other}}} # INVALID_VALUE
  - {id: h, worker: {model: m, prompt: x}, materialize: on_approval} # NO_APPROVAL_GATE
  - {id: i, check: {critic: {model: m}, class: risk, cap_policy: proceed_with_findings}} # CONFLICTING_KEYS
  - {id: j, worker: {command: ls}, image_inputs: [a.png]} # CONFLICTING_KEYS
  - {id: m, worker: {model: m, prompt: x, output_schema: {type: object, requierd: [a]}}} # INVALID_SCHEMA
  - {id: n, worker: {model: m, prompt: flow.yaml}} # INVALID_VALUE
  - {id: k, adapter: meta-csv} # INVALID_VALUE
  - {id: l, worker: {model: m, prompt: x}, inputs: [feedback], input_scope: {owned_dir: [feedback]}} # INVALID_VALUE
",
    );
    check("flow: a\nstations:\n- {id: a, worker: {model: m}} # MISSING_KEY");
    check("flow: a\nstations:\n- {id: a, worker: {model: m, prompt: x}, fan_out: 2} # INVALID_FAN_OUT");
    check(
        "flow: a\nbudgets: {per_card: {max_cost_usd: 1}}\nstations:\n- {id: a, worker: {model: m, prompt: x}} # UNPRICED_MODEL",
    );
}

#[test]
fn a_timeout_needs_an_action() {
    let channels = "channels: {egress: [{type: slack, target: x, hold_timeout_minutes: 1}]} # MISSING_KEY";
    check(&format!("flow: a\nstations: [{{id: a, worker: {{command: ls}}}}]\n{channels}"));
}

#[test]
fn skip_when_is_checked() {
    check(
        "\
flow: a
x-run: &run {worker: {command: ls}}
x-ask: &ask {worker: {model: m, prompt: x, output_schema: [{name: f, type: boolean}]}}
stations:
  - {<<: *ask, id: a, next: b}
  - {<<: *run, id: b, next: c, skip_when: always} # INVALID_SKIP_WHEN
  - {<<: *run, id: c, next: d, skip_when: {source: event, field: f, equals: 1}} # INVALID_SKIP_WHEN
  - {<<: *run, id: d, next: e, skip_when: {source: seed, field: '', equals: 1}} # INVALID_SKIP_WHEN
  - {<<: *run, id: e, next: f, skip_when: {source: seed, field: f, equals: [1]}} # INVALID_SKIP_WHEN
  - {<<: *run, id: f, next: g, skip_when: {source: seed, station: a, field: f, equals: 1}} # INVALID_SKIP_WHEN
  - {<<: *run, id: g, next: h, skip_when: {source: output, station: a, field: g, equals: 1}} # INVALID_SKIP_WHEN
  - {<<: *run, id: h, next: i, skip_when: {source: output, station: m, field: f, equals: 1}} # INVALID_SKIP_WHEN
  - {<<: *ask, id: i, next: j, skip_when: {source: seed, field: f, equals: 1}} # SKIP_WHEN_OUTPUTS_CONSUMED
  - {<<: *run, id: j, next: k, skip_when: {source: output, station: i, field: f, equals: 1}} # SKIP_WHEN_READS_SKIPPABLE
  - {<<: *run, id: k, next: l, skip_when: {source: seed, field: f, equals: 1}} # SKIP_WHEN_ON_REWORK_TARGET
  - {id: l, next: m, inputs: [i.json], check: {critic: {command: ls}, on_reject: k}}
  - {<<: *ask, id: m, next: n}
  - {<<: *run, id: n, skip_when: {source: output, station: a, field: f, equals: true}} # SKIP_WHEN_WITHOUT_NEXT
",
    );
}

#[test]
fn both_spellings_of_a_binding_load() {
    check(
        "\
flow: f
flow_version: 1_000
terminal_lanes: [done, scrap, hold]
stations: [{id: a, worker: {kind: deterministic, role: lister, command: ls}, next: done}]
channels:
  ingress:
    - {type: webhook, route: /a, auth: {type: hmac, shared_secret: 'env:A'}}
    - {type: webhook, route: /b, auth: {type: github, secret_env: B}, event_id: {from: require}}
    - {type: cli}
",
    );
}

#[test]
fn a_problem_shows_its_place_and_its_fix_and_nothing_runs() {
    let world = World::with_flow(&[sh("a", "mark ran", "efectful: true")], &hook(""));
    for line in ["validate .", "run .", "explain .", "listen --flows x=flow.yaml --port 0", "dev ."] {
        world.conduit(line).exits(2).says("error[UNKNOWN_KEY]").says("flow.yaml:3:").says("did you mean `effectful`?");
    }
    world.write("conduit.yaml", "flows: {a: flow.yaml, b: missing.yaml}");
    world.conduit("validate conduit.yaml").exits(2).says("UNKNOWN_KEY").says("missing.yaml:1: error[UNREADABLE_FILE]");
    world.conduit("listen --manifest conduit.yaml --port 0").exits(2).says("no flows to serve");
    assert_eq!(world.marks(), [] as [&str; 0]);
}

#[test]
fn a_flow_means_the_same_however_an_editor_saves_it() {
    let text = "flow: café\nstations:\n  - id: a\n    worker:\n      command: sh\n      args:\n        - -c\n        - |\n          echo é\n          echo 2\n    outputs: [o]\n";
    let crlf = text.replace('\n', "\r\n");
    let utf16 = format!("\u{feff}{crlf}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    for bytes in [format!("\u{feff}{text}").into_bytes(), crlf.into_bytes(), utf16] {
        let world = World::new();
        std::fs::write(world.path("project/flow.yaml"), bytes).unwrap();
        world.run().exits(0);
        assert_eq!(world.artifact("r", "o"), "é\n2\n");
    }
}

#[test]
fn files_past_a_limit_are_refused() {
    let world = World::new();
    let doubling: String = (1..40).map(|n| format!("x-{n}: &a{n} [*a{0}, *a{0}]\n", n - 1)).collect();
    let cases = [
        ("# padding\n".repeat(110_000), "1 MiB"),
        (format!("x-0: &a0 [text]\n{doubling}"), "INVALID_YAML"),
        (format!("flow: {}", "[".repeat(500_000)), "INVALID_YAML"),
    ];
    for (text, word) in cases {
        world.write("flow.yaml", &text);
        assert!(world.conduit("validate flow.yaml").exits(2).says(word).stderr.len() < 10_000);
    }
}

#[test]
fn explain_shows_the_routes_as_text_and_as_mermaid() {
    let gate = "outputs: [o], check: {critic: {command: judge}, on_reject: draft, rework_cap: 2}";
    let world =
        World::with_flow(&[sh("draft", "true", gate), sh("'ship \"it\"'", "true", "effectful: true")], &hook(""));
    world.conduit("explain .").exits(0).says("station draft:check").says("rejected, up to 2× → draft");
    let diagram = world.conduit("explain . --mermaid").exits(0).stdout;
    let expected = r#"flowchart TD
    in0[/"/hook"/] --> s0
    s0["draft"]
    s0 --> s1
    s1{"draft:check"}
    s1 --> s2
    s1 -.->|"rejected, up to 2×"| s0
    s1 -.->|"rejected"| scrap([scrap])
    s2[["ship #34;it#34;"]]
    s2 --> done([done])
"#;
    assert_eq!(diagram, expected);
}
