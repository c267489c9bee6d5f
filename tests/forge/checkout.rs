use serde_json::json;

use super::*;

const SLACK: &str = "channels: {egress: {type: slack, target: '#builds'}}";

#[test]
fn each_pass_gets_its_events_commit_and_nothing_that_the_last_one_left() {
    let scene = Scene::new();
    let (_, first) = scene.pull_request(None);
    let script = "mark $(git rev-parse HEAD) $(git diff --name-only origin/HEAD...) / $(ls -A) $(git config core.left || :)
        ! ls @home/mirrors/*/HEAD 2>/dev/null | xargs -r cat 2>/dev/null | grep -q .; mkdir left; git config core.left x";
    scene.flow(&[checkout(), work(script)], "");
    let event = scene.forge.event(1, "opened");
    let second = scene.forge.repository.commit("feature", &[("more.txt", "")]);
    scene.run_on(event, "").exits(0);
    let push = json!({"ref": "refs/heads/feature", "after": second, "repository": {"full_name": "acme/app"}});
    scene.run_on(json!({"body": push}), "--append-pass").exits(0);
    let expected = [
        format!("{first} feature.txt / .git README.md feature.txt"),
        format!("{second} feature.txt more.txt / .git README.md feature.txt more.txt"),
    ];
    assert_eq!(scene.world.marks(), expected);
}

#[test]
fn a_pull_request_cannot_replace_the_flows_files() {
    let scene = Scene::new();
    let files = [("check.sh", "echo theirs"), ("guide.md", "theirs"), ("event.json", "{}"), ("made", "-> /etc")];
    scene.forge.repository.commit("feature", &files);
    scene.forge.open("feature", None);
    scene.world.write("check.sh", "echo ours >> @out/marks");
    scene.world.write("guide.md", "ours");
    let stations = [
        "  - {id: checkout, worker: {builtin: checkout}, inputs: [event.json]}\n",
        "  - {id: check, worker: {command: sh, args: [check.sh]}}\n",
        "  - {id: show, worker: {builtin: template, template: '{{ guide }} {{ event.number }}'},
             inputs: [guide.md, event.json], outputs: [made/shown.txt]}\n",
    ];
    scene.flow(&stations.map(String::from), "");
    scene.run_on(scene.forge.event(1, "opened"), "").exits(0);
    assert_eq!(
        (scene.world.marks(), &*scene.world.artifact("r", "made/shown.txt")),
        (vec!["ours".to_owned()], "ours 1")
    );
}

#[test]
fn an_event_cannot_name_another_repository_or_no_commit() {
    let scene = Scene::new();
    scene.pull_request(None);
    scene.flow(&[checkout()], &hook(""));
    let mut event = scene.forge.event(1, "opened");
    event["repository"]["full_name"] = json!("acme/secrets");
    event["pull_request"]["head"]["repo"]["full_name"] = json!("acme/secrets");
    scene.run_on(event, "").exits(1).says("repo_not_allowed");
    let mut event = scene.forge.event(1, "opened");
    event["pull_request"]["head"]["sha"] = json!("--upload-pack=x");
    scene.run_on(event, "--append-pass").exits(1).says("no_commit");
    assert!(scene.forge.repository.requests.lock().unwrap().is_empty());
    scene.world.conduit("run flow.yaml --project-root .").exits(4).says("would replace the project's files");
}

#[test]
fn a_forks_code_runs_only_once_that_commit_is_approved() {
    let scene = Scene::new();
    let (_, first) = scene.pull_request(Some("stranger/app"));
    scene.flow(&[checkout(), work("mark $(git rev-parse HEAD)")], SLACK);
    let answer = |selection: &str| {
        let id = scene.world.status("r")["asks"][0]["correlation_id"].as_str().unwrap().to_owned();
        scene.world.conduit(&format!("reply --correlation-id {id} --selection {selection}")).exits(0);
        scene.world.conduit("resume --run r")
    };
    scene.run_on(scene.forge.event(1, "opened"), "").exits(4).says("stranger/app").says(&first);
    // It moves on while the question is open.
    scene.forge.repository.commit("feature", &[("more.txt", "")]);
    answer("approve").exits(0);
    scene.run_on(scene.forge.event(1, "synchronize"), "--append-pass").exits(4);
    answer("reject").exits(1).says("not approved");
    assert_eq!(scene.world.marks(), [first]);
}

#[test]
fn with_nobody_to_ask_a_fork_runs_only_if_the_flow_says_so() {
    for (options, rest, code) in [("", "", 1), ("forks: never", SLACK, 1), ("forks: allow", "", 0)] {
        let scene = Scene::new();
        scene.pull_request(Some("stranger/app"));
        scene.flow(&[builtin("checkout", "checkout", options), work("mark ran")], rest);
        scene.run_on(scene.forge.event(1, "opened"), "").exits(code);
        assert_eq!(scene.world.marks().len(), usize::from(code == 0));
    }
}

#[test]
fn runs_share_a_mirror_which_outlives_a_killed_git_and_is_pruned() {
    let scene = Scene::new();
    let Scene { world, forge } = &scene;
    scene.flow(&[checkout(), work("test -e README.md")], "");
    let children = ["a", "b", "c"].map(|id| world.spawn(&format!("run flow.yaml --run-id {id}")));
    children.into_iter().for_each(|child| _ = Ran::of(child).exits(0));
    let mirrors =
        || Vec::from_iter(std::fs::read_dir(world.path("home/mirrors")).unwrap().map(|it| it.unwrap().path()));
    let [mirror] = &mirrors()[..] else { panic!("{:?}", mirrors()) };
    let kept = std::fs::read_dir(mirror.join("refs/kept")).unwrap().next().unwrap().unwrap().path();
    std::fs::write(kept.with_extension("lock"), "").unwrap();
    forge.repository.commit("main", &[("new", "")]);
    world.run().exits(0);

    world.conduit("prune").exits(0);
    assert_eq!(mirrors().len(), 1);
    std::fs::File::open(mirror).unwrap().set_modified(std::time::UNIX_EPOCH).unwrap();
    world.conduit("prune").exits(0);
    assert!(mirrors().is_empty());
}

#[test]
fn outputs_and_scratch_files_last_for_their_pass_only() {
    let scene = Scene::new();
    scene.pull_request(None);
    let look = "mark $CONDUIT_PASS $(cat early.txt late.txt $TMPDIR/t $XDG_CACHE_HOME/c 2>/dev/null || :)";
    let stations = [
        sh("early", "echo early > early.txt", "outputs: [early.txt]"),
        checkout(),
        work(&format!("{look}; test $CONDUIT_PASS = 1 -o -e @out/go")),
        sh("late", "echo late | tee late.txt $TMPDIR/t $XDG_CACHE_HOME/c", "outputs: [late.txt]"),
    ];
    scene.flow(&stations, "budgets: {per_card: {max_execution_attempts: 1}}");
    scene.run_on(scene.forge.event(1, "opened"), "").exits(0);
    scene.forge.repository.commit("feature", &[("more.txt", "")]);
    scene.run_on(scene.forge.event(1, "synchronize"), "--append-pass").exits(1);
    scene.world.release("go");
    scene.world.conduit("retry --run r").exits(0);
    assert_eq!(scene.world.marks(), ["1 early", "2 early", "2 early"]);
}

#[test]
fn a_repository_that_a_hook_has_made_is_put_on_the_runs_branch_unless_it_has_changes() {
    let commit = "git -c user.name=Example -c user.email=example@example.com commit -q --allow-empty -m Begin";
    for (more, branch, files) in [
        (":".to_owned(), "conduit/r", "README.md"),
        (commit.to_owned(), "conduit/r", "README.md"),
        (format!("{commit}; touch unsaved"), "main", "unsaved"),
    ] {
        let scene = Scene::new();
        let station = "  - {id: checkout, worker: {builtin: checkout, writes_key: pr}, writes: [pr]}\n".to_owned();
        let state = STATE.replace("handoff, merge", "checkout");
        let rest = format!("{state}hooks: {{after_create: 'git init -q -b main .; {more}'}}");
        scene.flow(&[station, work("mark $(git branch --show-current) $(ls)")], &rest);
        scene.world.run().exits(0);
        assert_eq!((scene.world.marks(), &scene.pr()["branch"]), (vec![format!("{branch} {files}")], &json!(branch)));
    }
}
