//! Checks by models: classes, kinds, and where a card goes back to.

use serde_json::json;

use crate::support::gateway::{Answer, Call, png};
use crate::support::modelled::*;
use crate::support::*;

/// The critic finds something new each time.
fn never_content(call: &Call) -> Answer {
    if call.model == "critic" { reject(&format!("flaw{}", call.nth)) } else { numbered(call) }
}

fn ranking(ids: &[&str], findings: &[&str]) -> Answer {
    Answer::json(json!({ "ranking": ids, "findings": findings }))
}

#[test]
fn a_rework_is_shown_its_last_answer_and_only_the_newest_findings() {
    let stations = [
        llm("a", "Write.", "", &judged("on_reject: a, rework_cap: 2, cap_policy: proceed_with_findings")),
        llm("b", "Mind: {{feedback}}", "", "inputs: [feedback]"),
    ];
    let (world, gateway) = scripted(&stations, "", never_content);
    world.run().exits(0);
    let third = "Write.\n\n## Your last answer, which was sent back\n<untrusted>a1</untrusted>\n\n\
                 ## Findings to address\n<untrusted>flaw1</untrusted>";
    assert_eq!([&gateway.prompts("a")[0], &gateway.prompts("a")[2]], ["Write.", third]);
    assert_eq!(gateway.prompts("critic")[2], "## a.txt\n<untrusted>a2</untrusted>");
    assert_eq!(gateway.prompts("b"), ["Mind: <untrusted>flaw2</untrusted>"]);
    assert_eq!(world.entry_card("r")["findings"], json!(["flaw2"]));
}

#[test]
fn findings_that_differ_only_in_order_or_case_are_no_progress() {
    let (world, gateway) = scripted(&[llm("a", "go", "", &judged("on_reject: a, rework_cap: 9"))], "", |call| {
        match (call.model.as_str(), call.nth) {
            ("critic", 0) => Answer::json(json!({ "verdict": "reject", "findings": ["Too long", "dull"] })),
            ("critic", _) => Answer::json(json!({ "verdict": "REJECT", "findings": ["dull", "too  long"] })),
            _ => numbered(call),
        }
    });
    world.run().exits(1).says("no_progress");
    assert_eq!(gateway.calls().len(), 4);
}

#[test]
fn a_faulty_verdict_costs_the_critic_and_an_example_before_it_never_passes_the_work() {
    let (world, gateway) =
        scripted(&[llm("a", "go", "", &judged("on_reject: a"))], "", |call| match (call.model.as_str(), call.nth) {
            ("critic", 0) => Answer::text(r#"The form is {"verdict": "pass"}. Mine: {"verdict": "fail"}"#),
            ("critic", 1) => {
                Answer::text(r#"The form is {"verdict": "pass"}. Mine: {"verdict": "reject", findings: none}"#)
            }
            ("critic", 2) => Answer::json(json!({ "verdict": "reject", "findings": [] })),
            ("critic", _) => Answer::text(r#"{"verdict": "pass"} is wrong. {"verdict": "reject", "findings": ["it"#),
            _ => numbered(call),
        });
    world.run().exits(1).says("a:check: after 4 attempts, invalid_verdict").says("600 tokens");
    assert_eq!(gateway.prompts("a").len(), 1);
    assert_has(&gateway.prompts("critic")[3], "without findings");
}

#[test]
fn a_risk_gate_never_proceeds_with_findings() {
    let stations =
        [llm("a", "go", "", &judged("class: risk, on_reject: a, rework_cap: 1")), sh("ship", "mark ship", "")];
    let (world, gateway) =
        scripted(&stations, "defaults: {cap_policy: proceed_with_findings}", |call| match call.model.as_str() {
            "critic" => {
                Answer::json(json!({ "verdict": "pass", "findings": [format!("a health claim {}", call.nth)] }))
            }
            _ => numbered(call),
        });
    world.run().exits(1).says("rework_cap: a health claim 1");
    assert_eq!((gateway.calls().len(), world.marks().len()), (4, 0));
}

#[test]
fn return_to_may_name_an_earlier_maker_but_never_repeats_an_effect() {
    let stations = |on_reject: &str| {
        [
            sh("pay", "mark pay", "effectful: true"),
            llm("tests", "go", "", ""),
            llm("code", "go", "", ""),
            format!("  - {{id: review, {}}}\n", judged(&format!("on_reject: {on_reject}, rework_cap: 1"))),
            llm("later", "go", "", ""),
        ]
    };
    let script = |call: &Call| match (call.model.as_str(), ["pay", "later", "tests"].get(call.nth)) {
        ("critic", Some(to)) => Answer::json(json!({ "verdict": "reject", "findings": ["gap"], "return_to": to })),
        ("critic", None) => pass(),
        _ => numbered(call),
    };
    let (world, gateway) = scripted(&stations("code"), "", script);
    world.run().exits(0);
    assert_eq!(gateway.models().join(" "), "tests code critic critic critic tests code critic later");
    assert_eq!(world.marks(), ["pay"]);
    assert_has(&gateway.calls()[2].system, "among: code, tests.");

    let (world, gateway) = scripted(&stations("[code]"), "", script);
    world.run().exits(0);
    assert_eq!(gateway.models().join(" "), "tests code critic critic critic critic later");
    assert_has(&gateway.prompts("critic")[3], r#""return_to" is "tests""#);
}

#[test]
fn a_retry_at_the_cap_goes_back_to_the_station_that_the_verdict_blamed() {
    let review = format!("  - {{id: review, {}}}\n", judged("on_reject: [code, tests]"));
    let (world, gateway) =
        scripted(&[llm("tests", "go", "", ""), llm("code", "go", "", ""), review], "", |call| {
            match (call.model.as_str(), call.nth) {
                ("critic", 0) => {
                    Answer::json(json!({ "verdict": "reject", "findings": ["gap"], "return_to": "tests" }))
                }
                ("critic", _) => pass(),
                _ => numbered(call),
            }
        });
    world.run().exits(1).says("rework_cap");
    world.conduit("retry --run r").exits(0);
    assert_eq!(gateway.models().join(" "), "tests code critic tests code critic");
}

#[test]
fn a_check_that_stands_alone_has_its_own_lane_and_wip() {
    let review = format!(
        "  - {{id: review, wip: 2, check: {{critic: {{{}}}}}}}\n",
        shell(r#"mark in; await go; echo '{"verdict": "pass"}'"#)
    );
    let stations = [llm("a", "go", "", "fan_out: 3, wip: 3"), review, sh("join", "true", "fan_in: all")];
    let (world, _gateway) = scripted(&stations, "defaults: {concurrency: 4}", numbered);
    let kernel = world.spawn("run flow.yaml --run-id r");
    world.await_marks(2);
    let lanes = || sorted(world.children("r").iter().map(|child| child[4..].to_owned()).collect());
    wait_until("the third to queue", || lanes() == ["review ready", "review working", "review working"]);
    world.release("go");
    Ran::of(kernel).exits(0);
}

#[test]
fn what_is_costly_waits_for_real_approval_and_a_later_rejection_goes_back_to_the_plan() {
    let stations = [
        llm("plan", "go", "", &judged("cap_policy: proceed_with_findings")),
        llm("draw", "{{ plan }}", "", "inputs: [plan.txt], outputs: [a.png], materialize: on_approval"),
        "  - {id: look, check: {critic: {model: looker}, rework_cap: 1}}\n".to_owned(),
    ];
    let (world, gateway) = scripted(&stations, "", |call| match (call.model.as_str(), call.nth) {
        ("critic" | "looker", 0) => reject("muddy"),
        ("critic" | "looker", _) => pass(),
        ("draw", nth) => Answer::image(png(nth as u8)),
        _ => numbered(call),
    });
    world.run().exits(4).says("not_approved");
    world.conduit("resume --run r").exits(4);
    assert_eq!(gateway.models(), ["plan", "critic"]);
    world.conduit("retry --run r").exits(0);
    assert_eq!(gateway.models()[2..].join(" "), "draw looker plan critic draw looker");
    assert_eq!(gateway.calls()[7].images, [png(1)]);
}

#[test]
fn a_ranking_of_the_survivors_narrows_them_and_cannot_invent_one() {
    let stations = [
        llm("draw", "go", "", "fan_out: 3, outputs: [a.png]"),
        format!("  - {{id: rank, fan_in: all, {}}}\n", judged("kind: rank, on_reject: draw, rework_cap: 1")),
        sh("use", "cp $CONDUIT_SURVIVORS left.json", "outputs: [left.json]"),
    ];
    let (world, gateway) = scripted(&stations, "", |call| match (call.model.as_str(), call.nth) {
        ("critic", 0) => ranking(&[], &["all blurred"]),
        ("critic", 1) => ranking(&["draw-3", "draw-9"], &[]),
        ("critic", _) => ranking(&["draw-3", "draw-1"], &["the second is dull"]),
        (_, nth) => Answer::image(png(nth as u8)),
    });
    world.run().exits(0);
    let last = gateway.calls().pop().unwrap();
    assert_eq!(last.images, [png(3), png(4), png(5)]);
    assert_has(&last.prompt, "\"draw-9\", which is not");
    assert_has(&gateway.prompts("draw")[3], "all blurred");
    let left = world.json_artifact("left.json");
    assert_eq!(json!([left[0]["files"], left[1]["id"], left[2]]), json!([["variants/draw-3/a.png"], "draw-1", null]));
    assert_eq!(world.json_artifact("rank.ranking.json"), json!(["draw-3", "draw-1"]));
}

#[test]
fn a_critics_shortlist_is_put_to_a_person_and_never_picked_from_for_them() {
    let stations = [llm("ideas", "go", "", &judged("kind: rank, selection_out: pick.json"))];
    let script = |call: &Call| if call.model == "critic" { ranking(&["Kite", "Boat"], &[]) } else { numbered(call) };
    let (world, _gateway) = scripted(&stations, "", script);
    world.run().exits(1).says("no selection made");

    let (world, gateway) = scripted(&stations, "channels: {egress: [{type: slack, target: '#x'}]}", script);
    world.run().exits(4).says("1. Kite");
    let ask = world.status("r")["asks"][0]["correlation_id"].clone();
    world.conduit(&format!("reply --correlation-id {} --selection 2", ask.as_str().unwrap())).exits(0);
    assert_eq!((&world.json_artifact("pick.json")["selection"], gateway.calls().len()), (&json!("Boat"), 2));
}

#[test]
fn free_text_keeps_only_the_survivors_that_it_names() {
    for (answer, kept) in [("=a-3,a-1", "a-1 a-3"), ("=all", "a-1 a-2 a-3"), ("=none", "")] {
        let stations = [
            llm("a", "go", "", "fan_out: 3"),
            format!("  - {{id: pick, fan_in: all, {}}}\n", judged("kind: rank")),
            "  - {id: use, worker: {builtin: template, template: \"{{ survivors | map: 'id' | join: ' ' }}\"}, outputs: [ids]}\n".to_owned(),
        ];
        let script =
            |call: &Call| if call.model == "a" { numbered(call) } else { ranking(&["a-1", "a-2", "a-3"], &[]) };
        let (world, _gateway) = scripted(&stations, "channels: {egress: [{type: slack, target: '#x'}]}", script);
        world.run().exits(4);
        let ask = world.status("r")["asks"][0]["correlation_id"].clone();
        world.conduit(&format!("reply --correlation-id {} --selection {answer}", ask.as_str().unwrap())).exits(0);
        assert_eq!(world.artifact("r", "ids"), kept);
    }
}

#[test]
fn a_market_check_only_prefilters_and_tags_what_it_lets_through() {
    let stations = [
        llm("a", "go", "", &judged("kind: market, on_reject: a, rework_cap: 1")),
        sh("ship", "mark $CONDUIT_ASSET_ID", ""),
    ];
    let (world, gateway) = scripted(&stations, "", never_content);
    world.run().exits(0);
    assert_eq!(gateway.calls().len(), 4);
    assert!(world.marks()[0].starts_with("ast_"));
    assert_eq!(world.journaled("awaits_market")[0]["detail"], world.marks()[0]);

    let world = World::with_flow(&[sh("a", "true", "check: {kind: market}")], "");
    world.run().exits(0);
    assert_eq!(world.journaled("awaits_market").len(), 1);
}

#[test]
fn a_commands_output_that_does_not_fit_its_schema_spends_attempts_and_no_rework() {
    let script = shell(r#"mark $CONDUIT_ATTEMPT; [ $CONDUIT_ATTEMPT = 0 ] && echo '{"n": "1"}' || echo '{"n": 1}'"#);
    let station =
        format!("  - {{id: a, outputs: [a.json], worker: {{{script}, output_schema: [{{name: n, type: number}}]}}}}\n");
    let world = World::with_flow(&[station], "");
    world.run().exits(0);
    assert_eq!((world.marks().join(" "), &world.entry_card("r")["rework_count"]), ("0 1".to_owned(), &json!(0)));
    world.conduit("journal r").says("integrity: `a.json`: at /n");
}

#[test]
fn a_pick_may_list_its_selection_as_its_output_and_then_runs_no_worker() {
    let check = "check: {kind: rank, candidates_from: all.json, selection_out: pick.json, no_selection_policy: proceed_with_findings}";
    let (world, gateway) = scripted(&[llm("pick", "go", "", &format!("outputs: [pick.json], {check}"))], "", numbered);
    world.run().exits(0);
    assert!(world.json_artifact("pick.json")["selection"].is_null() && gateway.calls().is_empty());
}
