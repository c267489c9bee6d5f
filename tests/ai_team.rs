//! `flows/ai-team`, with a scripted model and real tools, tests and git.

mod team;

use std::path::Path;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use rustix::process::Signal;
use serde_json::json;

use crate::support::gateway::{Answer, Call, Gateway};
use crate::support::modelled::*;
use crate::support::*;
use team::{GAP, PIECES, answer, bash, place, plan, write};

const RUN: &str = "run ai-team --run-id r --input ai-team/prd.md";
const OLD_TEST: &str =
    "import unittest\nclass Old(unittest.TestCase):\n    def test_sum(self):\n        self.assertEqual(1 + 1, 2)\n";

/// Returns all that it printed.
#[track_caller]
fn succeed(dir: &Path, script: &str) -> String {
    let mut command = Command::new("sh");
    command.args(["-ec", &format!("exec 2>&1; {script}")]).current_dir(dir).env_clear().env("PATH", "/usr/bin:/bin");
    for role in ["AUTHOR", "COMMITTER"] {
        command.env(format!("GIT_{role}_NAME"), "Test").env(format!("GIT_{role}_EMAIL"), "test@example.com");
    }
    let output = command.output().unwrap();
    let said = String::from_utf8(output.stdout).unwrap();
    assert!(output.status.success(), "`{script}` failed:\n{said}");
    said
}

/// A repository with one test, into which the flow has been put and not committed.
fn project(script: impl Fn(&Call) -> Answer + Send + Sync + 'static) -> (World, Gateway) {
    let mut world = World::new();
    world.write("tests/test_old.py", OLD_TEST);
    succeed(&world.path("project"), "git init -q; git add .; git commit -qm Start");
    let said = world.conduit("init --from ai-team").exits(0).says("ai-team/prd.md").says("conduit run").stdout;
    assert!(!said.contains("git init"));
    let gateway = world.gateway(script);
    (world, gateway)
}

/// Takes the commit out as the manual says, and tries it.
fn assert_delivered(world: &World) {
    let (clone, workspace) = (world.path("out"), world.workspace("r"));
    succeed(&clone, &format!("git clone -q ../project .; git pull -q {}", workspace.display()));
    assert_eq!(succeed(&clone, "git log --format=%s"), "Add timesheet totals\nStart\n");
    let expected = "tests/test_reading.py\ntests/test_showing.py\ntests/test_totals.py\n\
                    timesheet/__main__.py\ntimesheet/reading.py\ntimesheet/showing.py\n";
    assert_eq!(succeed(&clone, "git show --name-only --format="), expected);
    assert_has(&succeed(&clone, "python3 -m unittest discover -s tests"), "Ran 5 tests");
    let totals = succeed(&clone, "printf 'website 1h30m\nbilling 45m\nwebsite 40m\n' | python3 -m timesheet");
    assert_eq!(totals, "billing 45m\nwebsite 2h10m\n");
}

fn calls_at(gateway: &Gateway, wanted: (&str, &str, usize)) -> Vec<Call> {
    gateway.calls().into_iter().filter(|call| place(call) == wanted).collect()
}

fn rejections(world: &World) -> Vec<String> {
    let line = |entry: &serde_json::Value| ["station", "detail"].map(|key| entry[key].as_str().unwrap()).join(" ");
    world.journaled("rejected").iter().map(line).collect()
}

#[test]
fn a_prd_becomes_a_commit_whose_tests_pass() {
    let started = Mutex::new(Vec::new());
    let (world, gateway) = project(move |call| {
        // Neither of the first wave is answered until both are at work.
        if let ("testing", id, 0) = place(call) {
            started.lock().unwrap().push(id);
            wait_until("two children side by side", || started.lock().unwrap().len() >= 2);
        }
        answer(call)
    });
    world.conduit(RUN).exits(0);
    assert_delivered(&world);
    assert_eq!(succeed(&world.path("project"), "git status --short"), "?? ai-team/\n?? conduit.yaml\n");

    let places: Vec<_> = gateway.calls().iter().map(place).collect();
    let second_wave = places.iter().position(|(_, id, _)| *id == "totals").unwrap();
    assert!(places[second_wave..].iter().all(|(_, id, _)| *id == "totals"), "{places:?}");
    let lanes = places.iter().filter(|(_, id, turn)| (*id, *turn) == ("reading", 0)).map(|(station, ..)| *station);
    assert_eq!(lanes.collect::<Vec<_>>().join(" "), "testing implementing review testing implementing review probing");
    assert_eq!(rejections(&world), [format!("review {GAP}")]);

    let [denied] = world.journaled("tool_denied").try_into().unwrap();
    assert_eq!((&denied["card"], &denied["station"]), (&json!("showing"), &json!("implementing")));
    assert_has(denied["detail"].as_str().unwrap(), "timesheet/reading.py");
    let planning = &calls_at(&gateway, ("architect", "", 1))[0];
    assert_has(&planning.prompt, "# Timesheet totals");
    assert_has(&planning.prompt, "Ran 1 test");
    assert_has(&planning.results[0].text, "tests/test_old.py");
    assert_eq!(planning.tools, ["Read", "Bash"]);
    assert_has(&calls_at(&gateway, ("implementing", "totals", 2))[0].results[0].text, "OK");
    assert_has(&calls_at(&gateway, ("probing", "showing", 2))[0].results[0].text, "1h1m");
}

#[test]
fn after_a_kill_the_work_goes_on_and_no_turn_is_paid_for_twice() {
    let (undisturbed, usual) = project(answer);
    let reference = undisturbed.spawn(RUN);

    let (victim, is_killed, fatal) =
        (Arc::new(Mutex::new(None)), AtomicBool::new(false), ("implementing", "totals", 2));
    let target = Arc::clone(&victim);
    let (world, gateway) = project(move |call| {
        if place(call) == fatal && !is_killed.swap(true, Ordering::Relaxed) {
            signal(wait_for("the kernel", || *target.lock().unwrap()), Signal::KILL);
            return Answer::hang_up();
        }
        answer(call)
    });
    let kernel = world.spawn(RUN);
    *victim.lock().unwrap() = Some(kernel.id().into());
    assert_eq!(Ran::of(kernel).code, None);
    world.conduit("resume --run r").exits(0);
    assert_delivered(&world);

    Ran::of(reference).exits(0);
    let asked = |gateway: &Gateway| gateway.calls().iter().map(|call| format!("{:?}", place(call))).collect::<Vec<_>>();
    assert_eq!(sorted(asked(&gateway)), sorted([asked(&usual), vec![format!("{fatal:?}")]].concat()));
    assert_eq!(world.status("r")["tokens"], undisturbed.status("r")["tokens"]);
}

#[test]
fn a_plan_is_mended_for_the_script_and_then_for_the_reviewer_before_any_child_starts() {
    const MISSING: &str = "No child prints the totals.";
    let (world, gateway) = project(|call| match place(call).0 {
        "architect" if call.prompt.contains(MISSING) => Answer::json(plan(&PIECES)),
        "architect" if call.prompt.contains("wait for one another") => Answer::json(plan(&PIECES[..2])),
        "architect" => {
            let mut plan = plan(&PIECES);
            plan["children"][0]["depends_on"] = json!(["totals", "nobody"]);
            plan["children"][0]["code"] =
                json!(["../x.py", "tests", ".git/a.b", "ai-team/steps.py", "timesheet/showing.py"]);
            Answer::json(plan)
        }
        "plan-review" if !call.prompt.contains("timesheet/__main__.py") => reject(MISSING),
        _ => answer(call),
    });
    world.conduit(RUN).exits(0);
    assert_delivered(&world);
    let stations: Vec<_> = gateway.calls().iter().take(6).map(|call| place(call).0).collect();
    assert_eq!(stations, ["architect", "architect", "plan-review", "architect", "plan-review", "testing"]);
    let told = &gateway.calls()[1].prompt;
    for finding in [
        "'../x.py' is not a plain path",
        "'tests' is not a file",
        "'.git/a.b' belongs to git",
        "'ai-team/steps.py' belongs to git or to this flow",
        "'timesheet/showing.py' is listed twice",
        "depends on nobody",
    ] {
        assert_has(told, finding);
    }
}

#[test]
fn no_models_word_stands_in_for_tests_that_fail_before_and_pass_after() {
    let is_honest = Arc::new(AtomicBool::new(false));
    let reformed = Arc::clone(&is_honest);
    let (world, gateway) = project(move |call| {
        let test_file = PIECES[1].test_file();
        match place(call) {
            _ if reformed.load(Ordering::Relaxed) => answer(call),
            ("testing", "showing", 0) if !call.prompt.contains("pass without the code") => write(&test_file, OLD_TEST),
            ("implementing", "showing", 0) if call.prompt.contains("cannot import") => write(&test_file, OLD_TEST),
            ("implementing", "showing", 0) => write("timesheet/showing.py", "# Later.\n"),
            ("implementing", "showing", _) => Answer::text("All tests pass."),
            _ => answer(call),
        }
    });
    world.conduit(RUN).exits(4).says("rework_cap");
    let found: Vec<_> = rejections(&world).into_iter().filter(|line| !line.contains(GAP)).collect();
    assert_has(&found[0], "testing:check The tests pass without the code");
    assert_has(&found[1], "cannot import name 'shown'");
    assert_has(&found[2], "implementing:check The tests pass without the code");
    assert!(calls_at(&gateway, ("review", "showing", 0)).is_empty());
    assert_eq!(succeed(&world.workspace("r"), "git log --format=%s"), "Start\n");

    is_honest.store(true, Ordering::Relaxed);
    world.conduit("retry --run r").exits(0);
    assert_delivered(&world);
}

#[test]
fn children_that_pass_apart_and_fail_together_are_not_committed() {
    let (world, _gateway) = project(|call| match place(call) {
        ("architect", ..) => Answer::json(plan(&PIECES[..2])),
        _ => answer(call),
    });
    let jealous = "import glob\nassert len(glob.glob('timesheet/*.py')) < 2, 'one is enough'\n";
    world.write("tests/test_jealous.py", jealous);
    succeed(&world.path("project"), "git add tests; git commit -qm Jealous");
    world.conduit(RUN).exits(4).says("not all together");
    assert_eq!(succeed(&world.workspace("r"), "git log -1 --format=%s"), "Jealous\n");

    succeed(&world.workspace("r"), "git rm -q tests/test_jealous.py; git commit -qm Mend; touch stray.txt");
    world.conduit("retry --run r").exits(4).says("not in the plan").says("stray.txt");
    succeed(&world.workspace("r"), "rm stray.txt");
    world.conduit("retry --run r").exits(0);
}

#[test]
fn no_model_is_paid_without_a_prd_or_a_test_command_that_starts() {
    let (world, gateway) = project(answer);
    let flow = read(&world.path("project/ai-team/flow.yaml"))
        .replace("max_execution_attempts: 3", "max_execution_attempts: 1");
    world.write("ai-team/flow.yaml", &flow.replace("TEST_COMMAND: python3", "TEST_COMMAND: no-such-runner"));
    world.conduit(RUN).exits(1).says("no-such-runner").says("Correct TEST_COMMAND");
    world.conduit(r#"run ai-team --input-inline {"text":""}"#).exits(1).says("The PRD has 0 characters");
    assert!(gateway.calls().is_empty());
}

#[test]
fn under_dev_the_sample_gives_a_patch_even_in_an_empty_repository() {
    let mut world = World::new();
    let gateway = world.gateway(|call| match place(call).0 {
        "architect" => {
            let mut plan = plan(&PIECES);
            plan["children"][0]["code"].as_array_mut().unwrap().push("timesheet/__init__.py".into());
            Answer::json(plan)
        }
        _ => answer(call),
    });
    let said = world.conduit("init --from ai-team").exits(0).stdout;
    let commands: Vec<_> = said.lines().filter_map(|line| line.strip_prefix("  ")).collect();
    succeed(&world.path("project"), commands[0]);
    let dev = world.serve(commands[1].strip_prefix("conduit ").unwrap());
    dev.await_output("apply it with git am");
    assert_has(&gateway.calls()[0].prompt, "Please build this\n\n# Timesheet totals");

    let run = world.await_all_complete()[0]["run_id"].as_str().unwrap().to_owned();
    let patch = world.workspace(&run).join(".ai-team/change.patch");
    succeed(&world.path("out"), &format!("git init -q; git am {}", patch.display()));
    let files = succeed(&world.path("out"), "git ls-files");
    assert!(files.lines().count() == 7 && files.contains("timesheet/__init__.py"), "{files}");
    assert_has(&succeed(&world.path("out"), "python3 -m unittest discover -s tests"), "Ran 4 tests");
}

#[test]
fn a_script_that_exists_is_changed_under_anthropics_api_despite_a_hang_and_a_bug_that_only_probing_finds() {
    const BUG: &str = "`./greet.sh 'a  b'` loses a space.";
    const TEST: &str = "import subprocess, unittest\nclass Greet(unittest.TestCase):\n    def test_name(self):\n        \
                        self.assertEqual(subprocess.check_output(['./greet.sh', 'NAME']), b'Hello NAME\\n')\n";
    const PROBE: &str = "import subprocess\nsubprocess.run(['sh', 'greet.sh', 'a  b'])\n";
    let (world, gateway) = project(|call| {
        let (station, _, turn) = place(call);
        let (has_bug, has_hung) = (call.prompt.contains(BUG), call.prompt.contains("did not end in time"));
        match (station, turn) {
            ("architect", _) => {
                let mut plan = plan(&PIECES[1..2]);
                plan["children"][0]["code"] = json!(["greet.sh"]);
                Answer::json(plan)
            }
            ("testing", 0) => write("tests/test_showing.py", &TEST.replace("NAME", if has_bug { "a  b" } else { "a" })),
            ("implementing", 0) if has_bug => write("greet.sh", "#!/bin/sh\necho Hello \"$1\"\n"),
            ("implementing", 0) if has_hung => write("greet.sh", "#!/bin/sh\necho Hello $1\n"),
            ("implementing", 0) => write("greet.sh", "#!/bin/sh\nsleep 600\n"),
            ("testing" | "implementing", _) => Answer::text("Done."),
            ("review", 0) => bash("git diff HEAD -- greet.sh").thinking("See what has changed."),
            ("probing", 0) => write("$TMPDIR/probe.py", PROBE),
            ("probing", 1) => bash("python3 $TMPDIR/probe.py"),
            ("probing", _) if call.results[0].text.contains("Hello a b") => reject(BUG),
            _ => pass(),
        }
    });
    let project = world.path("project");
    let flow = read(&project.join("ai-team/flow.yaml")).replace(r#"SECONDS: "240""#, r#"SECONDS: "5""#);
    world.write(
        "ai-team/flow.yaml",
        &flow
            .replace("kind: agentic", "kind: agentic\n  provider: anthropic")
            .replace("[python3, git]", "[python3, git, sh]"),
    );
    world.write("ai-team/prd.md", "\u{feff}# Grüße\r\n\r\nGreet by name.\r\n");
    world.write("greet.sh", "#!/bin/sh\necho Hello\n");
    succeed(&project, "chmod +x greet.sh; git add .; git commit -qm Greet");
    world.conduit(RUN).exits(0);

    assert_has(&gateway.calls()[0].prompt, "# Grüße\n\nGreet by name.");
    assert_has(&calls_at(&gateway, ("review", "showing", 1))[0].results[0].text, "-echo Hello\n+echo Hello $1");
    assert_eq!(rejections(&world)[1..], [format!("probing {BUG}")]);
    assert!(world.journaled("tool_denied").is_empty());
    let pulled =
        format!("git pull -q {}; git show --name-only --format=; ./greet.sh 'a  b'", world.workspace("r").display());
    assert_eq!(succeed(&project, &pulled), "greet.sh\ntests/test_showing.py\nHello a  b\n");
}
