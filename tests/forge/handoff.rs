use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::sync::atomic::{AtomicI64, Ordering};

use serde_json::json;

use super::*;
use crate::support::github::{TOKEN, app};
use crate::support::trackers::{FakeTracker, Mishap, Reply};

const BRANCH: &str = "conduit/r";

fn handoff(options: &str) -> String {
    builtin("handoff", "publish_handoff", options)
}

fn publishing(script: &str, options: &str) -> Scene {
    let scene = Scene::new();
    scene.flow(&[checkout(), work(script), handoff(options)], "");
    scene
}

/// A flow for ticket 1, and that ticket's input.
fn for_ticket(script: &str) -> (Scene, Value) {
    let scene = Scene::new();
    scene.forge.github.add("Fix it", "todo", &[]);
    let ingress =
        format!("channels: {{ingress: {{type: tracker, {}, active_states: [todo]}}}}", scene.forge.github.keys());
    scene.flow(&[checkout(), work(script), handoff("")], &ingress);
    (scene, json!({"issue": {"id": "1", "identifier": "GH-1", "title": "Fix it", "state": "todo"}}))
}

/// Each push then leaves a mark once it has been taken, and is not answered until `push` is released.
fn stall_pushes(Scene { world, forge }: &Scene) {
    let (hook, out) = (forge.repository.dir.join("hooks/post-receive"), world.path("out").display().to_string());
    let script =
        format!("#!/bin/sh\necho pushed >> {out}/marks\nwhile [ -d {out} -a ! -e {out}/push ]; do sleep 0.01; done");
    fs::create_dir_all(hook.parent().unwrap()).and_then(|()| fs::write(&hook, script)).unwrap();
    fs::set_permissions(&hook, fs::Permissions::from_mode(0o755)).unwrap();
}

/// And itself.
fn descendants(pid: String) -> Vec<String> {
    let tasks = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    let children: String = tasks.filter_map(|task| fs::read_to_string(task.path().join("children")).ok()).collect();
    children.split_whitespace().flat_map(|child| descendants(child.to_owned())).chain([pid]).collect()
}

#[test]
fn work_becomes_one_pull_request_which_later_passes_leave_as_it_is() {
    let scene = publishing("commit $CONDUIT_PASS.txt x", "labels: [bot], draft: true, body: 'Pass {{ run.pass }}'");
    let Scene { world, forge } = &scene;
    // Neither of these is ours, though the second is listed under our branch's name.
    scene.pull_request(None);
    forge.open(BRANCH, Some("acme/fork"));
    world.run().exits(0);
    let ours = forge.pulls().pop().unwrap();
    assert_eq!((ours.number, &*ours.title, &*ours.body, ours.is_draft), (3, "Add 1.txt", "Pass 1", true));
    assert_eq!(forge.github.desk().issue(3).labels, ["bot"]);
    assert_eq!(scene.pr()["head_sha"], forge.repository.tip(BRANCH).unwrap());

    forge.github.unlabel(3, "bot");
    world.conduit("run flow.yaml --run-id r --append-pass").exits(0);
    assert_eq!(forge.repository.file(BRANCH, "2.txt").unwrap(), "x");
    assert_eq!((scene.pr()["number"].as_u64(), forge.calls("POST /pulls").len()), (Some(3), 1));
    assert!(forge.calls("PATCH").is_empty() && forge.github.desk().issue(3).labels.is_empty());
}

#[test]
fn a_ticket_hears_once_of_a_handoff_and_of_each_reason_against_one() {
    let (scene, ticket) = for_ticket("test $CONDUIT_PASS -lt 3 || test -e a || commit a a");
    scene.run_on(ticket.clone(), "").exits(1).says("nothing_to_push");
    scene.run_on(ticket.clone(), "--append-pass").exits(1);
    scene.run_on(ticket.clone(), "--append-pass").exits(0);
    scene.run_on(ticket, "--append-pass").exits(0);
    let (comments, pulls) = (scene.forge.github.await_comments(1, 2), scene.forge.pulls());
    assert!(comments[0].contains("nothing_to_push") && comments[1].contains("/pull/2"), "{comments:?}");
    assert_eq!(
        (comments.len(), pulls.len(), &*pulls[0].title, &*pulls[0].branch),
        (2, 1, "GH-1: Fix it", "conduit/gh-1")
    );
    assert_eq!(scene.pr()["proof_recorded"], true);
}

#[test]
fn a_tickets_branch_is_continued() {
    let (scene, ticket) = for_ticket("mark $(ls); commit $CONDUIT_PASS x");
    scene.forge.repository.commit("conduit/gh-1", &[("earlier", "")]);
    scene.run_on(ticket.clone(), "").exits(0);
    scene.forge.repository.commit("conduit/gh-1", &[("later", "")]);
    scene.run_on(ticket, "--append-pass").exits(0);
    assert_eq!(scene.world.marks(), ["README.md earlier", "1 README.md earlier later"]);
}

#[test]
fn what_must_not_be_pushed_is_refused_before_any_call() {
    for (script, code) in [
        ("git checkout -qb main; commit a a", "protected_branch"),
        ("git checkout -qb Release/2; commit a a", "protected_branch"),
        ("commit a a; git checkout -q --detach", "no_branch"),
        ("commit a a; echo b > b", "uncommitted_work: conduit/r lacks changes to b"),
        ("commit a a; mv .git $TMPDIR/git; ln -s $TMPDIR/git .git", "no_repository"),
    ] {
        let Scene { world, forge } = publishing(&format!("{script}; mark done; await go"), "");
        let child = world.spawn("run flow.yaml --run-id r");
        world.await_marks(1);
        forge.repository.requests.lock().unwrap().clear();
        world.release("go");
        Ran::of(child).exits(1).says(code);
        assert!(forge.repository.requests.lock().unwrap().is_empty() && forge.calls("").is_empty(), "{script}");
    }
    publishing("commit a a; echo b > b", "allow_uncommitted: true").world.run().exits(0);
}

#[test]
fn the_default_branch_is_protected_whatever_its_name() {
    let Scene { world, forge } = publishing("git checkout -qb live; commit a a", "");
    let tip = forge.repository.commit("live", &[]);
    forge.repository.git(&["symbolic-ref", "HEAD", "refs/heads/live"]);
    world.run().exits(1).says("protected_branch");
    assert_eq!(forge.repository.tip("live"), Some(tip));
}

#[test]
fn its_own_commits_may_be_rewritten_and_nobody_elses() {
    let script = "case $CONDUIT_PASS in 1) commit a a;; 2) git commit -q --amend -m Again;; \
                  3) commit b b;; *) git reset -q --hard origin/HEAD; commit c c;; esac";
    let Scene { world, forge } = publishing(script, "");
    let again = || world.conduit("run flow.yaml --run-id r --append-pass");
    world.run().exits(0);
    again().exits(0);
    assert_eq!(forge.repository.git(&["log", "--format=%s", BRANCH]), "Again\nChange");
    forge.repository.commit(BRANCH, &[("theirs", "kept")]);
    again().exits(0);
    // The tip is the run's own by now, and theirs is beneath it.
    again().exits(1).says("diverged");
    assert_eq!(forge.repository.file(BRANCH, "theirs").unwrap(), "kept");
}

#[test]
fn nothing_planted_in_the_workspace_gets_the_token_or_redirects_the_push() {
    let scene = Scene::new();
    let decoy = crate::support::github::git::Repository::serve(&scene.world.path("decoy"), Default::default());
    let script = format!(
        r#"commit a real; real=$(git rev-parse HEAD); commit a fake; fake=$(git rev-parse HEAD); git reset -q --hard $real
        git replace $real $fake; mkdir .git/hooks; spy=$PWD/.git/spy
        printf '#!/bin/sh\necho "ran $*" >> @out/seen; env >> @out/seen; cat\n' > $spy; chmod +x $spy
        for hook in pre-push reference-transaction post-checkout; do cp $spy .git/hooks/$hook; done
        for key in credential.helper core.fsmonitor core.askPass filter.spy.clean; do git config $key $spy; done
        echo '* filter=spy' > .git/info/attributes; touch a
        git config http.proxy {decoy}; git config url.{decoy}.insteadOf {real}; git remote set-url origin {decoy}/acme/app.git"#,
        decoy = decoy.url,
        real = scene.forge.repository.url,
    );
    scene.flow(&[checkout(), work(&script), handoff("")], "");
    scene.world.run().exits(0);
    assert_eq!(scene.forge.repository.file(BRANCH, "a").unwrap(), "real");
    assert!(decoy.requests.lock().unwrap().is_empty());
    // The filter has to run, for `git status`.
    assert!(read(&scene.world.path("out/seen")).contains("ran"));
    let encoded = base64::Engine::encode(&base64::prelude::BASE64_STANDARD, format!("x-access-token:{TOKEN}"));
    let mut grep = std::process::Command::new("grep");
    grep.args(["-rlF", "-e", TOKEN, "-e", &encoded]).args(["home", "out"].map(|dir| scene.world.path(dir)));
    assert_eq!(String::from_utf8(grep.output().unwrap().stdout).unwrap(), "");
}

#[test]
fn an_app_gets_a_fresh_token_for_the_push() {
    let mut scene = Scene::new();
    scene.world.set_env("APP_KEY", &app::private_key(true));
    let block = scene.forge.block(&format!("app_id: {}, private_key: $APP_KEY", app::APP_ID));
    scene.flow(&[checkout(), work("commit a a; mark waiting; await go"), handoff("")], &block);
    let child = scene.world.spawn("run flow.yaml --run-id r");
    scene.world.await_marks(1);
    scene.forge.github.tokens.expire();
    scene.world.release("go");
    Ran::of(child).exits(0);
    assert!(scene.forge.repository.requests.lock().unwrap().iter().all(|(_, token)| token.starts_with("ghs_")));
    assert_eq!(scene.forge.pulls().len(), 1);
}

#[test]
fn work_survives_a_push_that_fails() {
    let Scene { world, forge } = publishing("mark worked; commit a a", "");
    *forge.repository.push_failures.lock().unwrap() = vec![403, 502];
    world.run().exits(1).says("forge_refused");
    world.conduit("retry --run r").exits(0);
    assert_eq!((forge.repository.file(BRANCH, "a").unwrap(), world.marks().len()), ("a".to_owned(), 1));
}

#[test]
fn a_pull_request_in_doubt_is_looked_for_and_labels_may_fail() {
    for mishap in [Mishap::LoseAnswer, Mishap::LoseRequest] {
        let scene = publishing("commit a a", "labels: [bot]");
        scene.forge.upset("POST /pulls$", mishap);
        scene.forge.upset("POST /labels$", Mishap::Answer(Reply::saying(403, "Forbidden")));
        scene.world.run().exits(0);
        assert_eq!((scene.forge.pulls().len(), &scene.pr()["labels_failed"]), (1, &json!(true)));
    }
    // The list lags, so the request for a second one is refused.
    let scene = publishing("commit a a", "");
    scene.forge.open(BRANCH, None);
    scene.forge.upset("GET /pulls$", Mishap::Answer(Reply::new(200, json!([]))));
    scene.world.run().exits(0);
    assert_eq!((scene.forge.calls("POST /pulls$")[0].status, scene.forge.pulls().len()), (422, 1));
}

#[test]
fn a_handoff_that_is_killed_is_finished_once() {
    for fatal in ["in the push", "GET /pulls$", "POST /pulls$", "POST /labels$"] {
        let (mut world, pid) = (World::new(), std::sync::Arc::new(AtomicI64::new(0)));
        let (github, victim) = (github::GitHub::start(&mut world), pid.clone());
        let kill = move || signal(victim.load(Ordering::SeqCst), rustix::process::Signal::KILL);
        let (at_call, mut due) = (kill.clone(), Some(fatal));
        github.extend(move |call, _| due.take_if(|pattern| call.is(pattern)).map(|_| at_call()).and(None));
        let scene = Scene { forge: FakeForge::beside(&world, github), world };
        let Scene { world, forge } = &scene;
        scene.flow(&[checkout(), work("commit a a; await go"), handoff("labels: [bot]")], "");
        if fatal == "in the push" {
            stall_pushes(&scene);
        }
        let child = world.spawn("run flow.yaml --run-id r");
        pid.store(child.id().into(), Ordering::SeqCst);
        world.release("go");
        if fatal == "in the push" {
            world.await_marks(1);
            kill();
            world.release("push");
        }
        assert_eq!(Ran::of(child).code, None, "{fatal}");
        world.conduit("resume --run r").exits(0);
        assert_eq!((forge.calls("POST /pulls$").len(), forge.pulls().len()), (1, 1), "{fatal}");
        assert_eq!(forge.github.desk().issue(1).labels, ["bot"], "{fatal}");
    }
}

#[test]
fn another_runs_command_cannot_read_the_token_from_a_push_under_way() {
    let scene = publishing("commit a a", "");
    stall_pushes(&scene);
    let (world, child) = (&scene.world, scene.world.spawn("run flow.yaml --run-id r"));
    world.await_marks(1);
    let pids = descendants(child.id().to_string());
    let holds_it = |pid: &String| {
        fs::read(format!("/proc/{pid}/environ")).is_ok_and(|it| String::from_utf8_lossy(&it).contains("Basic "))
    };
    assert!(pids.iter().any(holds_it));
    let script =
        format!("for pid in {}; do cat /proc/$pid/environ /proc/$pid/cmdline >> @out/seen || :; done", pids.join(" "));
    world.write_flow("other.yaml", &[sh("look", &script, "")], "");
    world.conduit("run other.yaml").exits(0);
    world.release("push");
    Ran::of(child).exits(0);
    let seen = read(&world.path("out/seen"));
    assert!(seen.contains("--force-with-lease") && !seen.contains("Basic ") && !seen.contains(TOKEN), "{seen}");
}

#[test]
fn a_commit_whose_pull_request_has_ended_gets_no_second_one() {
    let scene = Scene::new();
    let merge = builtin("merge", "merge_pr", "delete_branch: true");
    scene.flow(&[checkout(), work("test -e a || commit a a"), handoff(""), merge], "");
    scene.world.run().exits(0);
    scene.world.conduit("run flow.yaml --run-id r --append-pass").exits(0);
    assert_eq!((scene.forge.pulls().len(), scene.forge.repository.tip(BRANCH)), (1, None));

    let Scene { world, forge } = publishing("test -e a || commit a a", "");
    world.run().exits(0);
    forge.change(1, |pull| pull.is_closed = true);
    world.conduit("run flow.yaml --run-id r --append-pass").exits(1).says("was closed");
    assert_eq!(forge.pulls().len(), 1);
}

#[test]
fn a_tracked_file_that_is_also_an_output_is_pushed_as_it_was() {
    let scene = Scene::new();
    let output = sh("notes", "echo new > README.md", "outputs: [README.md]");
    let commit_all = |id| sh(id, &format!("touch {id}; git add -A; git commit -qm All"), "");
    scene.flow(&[checkout(), commit_all("before"), output, commit_all("after"), handoff("")], "");
    scene.world.run().exits(0);
    assert_eq!(scene.forge.repository.git(&["diff", "--name-only", "main", BRANCH]), "after\nbefore");
}
