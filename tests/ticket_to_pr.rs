//! `flows/ticket-to-pr`, from a labelled ticket to a merge, with real git and each tracker's fake.

use std::io;
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};

use rustix::process::{Pid, Signal, kill_process};

use crate::support::github::pulls::FakeForge;
use crate::support::listener::Listener;
use crate::support::programs::played;
use crate::support::slack::Slack;
use crate::support::trackers::{self, FakeTracker};
use crate::support::*;

/// What each does depends on its prompt and the workspace alone, so it can be cut short anywhere.
const AGENTS: &str = r#"
finish() { answer $'Done.\n```conductor-result\n'"$1"$'\n```'; }
commit() { rm -f .git/*.lock; git add -A; git diff --cached --quiet || git commit -qm "$1"; }
if [[ -z $resumed ]]; then echo "$prompt" >"$TMPDIR/prompt"; fi
asked() { grep -qF -- "$1" "$TMPDIR/prompt"; }
if env | grep -qE '^(GITHUB|LINEAR|JIRA|SLACK)_' || grep -qi 'authorization\|x-access-token' .git/config; then refuse "a token"; fi
case $CONDUIT_STATION in
plan) asked 'Greet the user' && finish '{"plan": "- Write *hello* to greeting.txt."}' ;;
implement)
    asked '- Write *hello* to greeting.txt.' || refuse "no plan"
    if asked 'Be polite'; then echo 'hello, please' >greeting.txt; elif [[ ! -e greeting.txt ]]; then echo hello >greeting.txt; fi
    commit Greet && finish '{}' ;;
review)
    if git diff origin/HEAD...HEAD | grep -q please; then finish '{"review_verdict": "pass", "reject_reasons": []}'
    else finish '{"review_verdict": "reject", "reject_reasons": ["Be polite."]}'; fi ;;
land) git merge -q -X ours origin/HEAD -m Merge >/dev/null && finish '{}' ;;
esac
"#;

struct Scene {
    world: Arc<World>,
    tracker: Box<dyn FakeTracker>,
    forge: FakeForge,
    slack: Slack,
    ticket: usize,
}

impl Scene {
    fn new(kind: &str, check: &str) -> Self {
        let mut world = played(&[], "", AGENTS);
        let (tracker, forge) = (trackers::start(kind, &mut world), FakeForge::start(&mut world));
        let slack = Slack::with_request_url(&mut world);
        forge.repository.commit("main", &[("scripts/check.sh", check)]);
        world.conduit("init --from ticket-to-pr").exits(0);
        tracker.add("Not for Conduit", "todo", &[]);
        let ticket = tracker.add("Greet the user", "todo", &["conduit"]);
        let scene = Self { world: Arc::new(world), tracker, forge, slack, ticket };
        let keys = scene.tracker.keys().replacen(", ", "\n  ", 1);
        scene.edit("kind: github\n  provider: { repo: example-org/shop }", &keys);
        scene.edit("forge: { kind: github, repo: example-org/shop }\n", &scene.forge.block(""));
        scene.edit("interval_ms: 30000", "interval_ms: 300");
        scene.edit("#tickets", "#builds");
        scene
    }

    fn edit(&self, old: &str, new: &str) {
        let text = read(&self.world.path("project/ticket-to-pr/WORKFLOW.md"));
        assert!(text.contains(old), "{old}");
        self.world.write("ticket-to-pr/WORKFLOW.md", &text.replace(old, new));
    }

    fn listen(&self) -> Listener {
        let listener = self.world.serve("listen --manifest conduit.yaml");
        self.slack.state().request_address = Some(listener.address.clone());
        listener
    }

    fn approve_plan(&self) {
        self.slack.click("UANN", "Approve", &self.slack.await_message("like this?"));
    }

    fn run(&self) -> String {
        let runs = self.world.runs();
        assert_eq!(runs.len(), 1, "{runs:?}");
        runs[0]["run_id"].as_str().unwrap().to_owned()
    }

    /// The nodes that its edges have led to.
    fn walk(&self) -> String {
        let journal = self.world.conduit(&format!("journal {} --json", self.run())).exits(0).objects();
        let edges = journal.iter().filter(|entry| entry["kind"] == "edge_taken");
        Vec::from_iter(edges.map(|it| it["detail"].as_str().unwrap().split(' ').nth(2).unwrap())).join(" ")
    }

    /// The kernel reads the ticket after each node's work, and before it stores the result. So a relay in front of the
    /// tracker sees every node at work, and kills the kernel there once. Returns where it has.
    fn kill_at_every_node(&self) -> Arc<Mutex<Vec<String>>> {
        let keys = self.tracker.keys();
        let upstream = keys.split_once("http://").unwrap().1.split(['/', '\'']).next().unwrap().to_owned();
        let relay = TcpListener::bind("127.0.0.1:0").unwrap();
        let text = read(&self.world.path("project/ticket-to-pr/WORKFLOW.md"));
        self.world
            .write("ticket-to-pr/WORKFLOW.md", &text.replace(&upstream, &relay.local_addr().unwrap().to_string()));
        let (world, killed) = (Arc::downgrade(&self.world), Arc::new(Mutex::new(Vec::new())));
        let lanes = Arc::clone(&killed);
        std::thread::spawn(move || {
            for client in relay.incoming().flatten() {
                let Some(world) = world.upgrade() else { return };
                let mut lanes = lanes.lock().unwrap();
                if let Some((pid, lane)) = at_new_node(&world, &lanes) {
                    lanes.extend(kill_process(pid, Signal::KILL).ok().map(|()| lane));
                }
                let server = TcpStream::connect(&upstream).unwrap();
                pipe(client.try_clone().unwrap(), server.try_clone().unwrap());
                pipe(server, client);
            }
        });
        killed
    }
}

fn at_new_node(world: &World, known: &[String]) -> Option<(Pid, String)> {
    let run = world.runs().first()?["run_id"].as_str()?.to_owned();
    let status = world.status(&run);
    let card = status["cards"].as_array()?.iter().find(|card| card["status"] == "working")?;
    let lane = card["lane"].as_str().map(str::to_owned).filter(|lane| !known.contains(lane))?;
    // A kill may cost the journal its tail, and the walk is read from there.
    let journal = || world.conduit(&format!("journal {run} --json")).objects();
    wait_until("the journal", || journal().iter().any(|it| it["kind"] == "started" && it["station"] == lane));
    Some((Pid::from_raw(status["pid"].as_i64()? as i32)?, lane))
}

fn pipe(mut from: TcpStream, mut to: TcpStream) {
    std::thread::spawn(move || io::copy(&mut from, &mut to).and_then(|_| to.shutdown(Shutdown::Write)));
}

fn survives_a_kill_at_every_node(kind: &str) {
    let scene = Scene::new(kind, "grep -q hello greeting.txt");
    let Scene { tracker, forge, slack, ticket, .. } = &scene;
    let killed = scene.kill_at_every_node();
    let listener = scene.listen();
    slack.await_message("like this?");
    drop(listener);
    let listener = scene.listen();
    scene.approve_plan();
    tracker.await_state(*ticket, "review");
    assert_eq!(forge.repository.file("main", "greeting.txt"), None);
    let workspace = scene.world.workspace(&scene.run());
    drop(listener);
    tracker.set_state(*ticket, "merging");
    let _listener = scene.listen();
    tracker.await_state(*ticket, "done");
    wait_until("the workspace to be removed", || !workspace.exists());

    let first = "checkout has_checks check_plan plan post_plan implement checks review implement checks review record_validation handoff";
    assert_eq!(scene.walk(), format!("{first} __end__ checkout merge_pr __end__"));
    let killed = killed.lock().unwrap().clone();
    for node in first.split(' ').chain(["merge_pr"]) {
        assert!(killed.iter().any(|lane| lane == node), "no kill at {node}");
    }
    assert_eq!(forge.repository.file("main", "greeting.txt").as_deref(), Some("hello, please"));
    assert_eq!((forge.pulls().len(), forge.calls("PUT /merge$").len()), (1, 1));
    assert_eq!(forge.repository.tip(&forge.pulls()[0].branch), None);
    let comments = tracker.comments(*ticket);
    let openings = ["Approved plan", "Validation (checks): PASSED", "Handed off"];
    assert!(
        comments.len() == 3 && comments.iter().zip(openings).all(|(it, start)| it.starts_with(start)),
        "{comments:#?}"
    );
    assert_eq!((slack.saying("like this?").len(), tracker.state(1)), (1, "todo".to_owned()));
}

#[test]
fn a_github_issue_is_merged_through_a_kill_at_every_node() {
    survives_a_kill_at_every_node("github");
}

#[test]
fn a_linear_issue_is_merged_through_a_kill_at_every_node() {
    survives_a_kill_at_every_node("linear");
}

#[test]
fn a_jira_issue_is_merged_through_a_kill_at_every_node() {
    survives_a_kill_at_every_node("jira");
}

#[test]
fn the_sample_is_built_and_nothing_is_pushed_or_written_on_a_ticket() {
    let scene = Scene::new("github", "true");
    let sample = read(&scene.world.path("project/ticket-to-pr/sample.json"));
    scene.world.write("ticket-to-pr/sample.json", &sample.replace("Retry card", "Greet the user, and retry card"));
    let listener = scene.world.serve("dev ticket-to-pr --sample");
    listener.await_output("like this?");
    let status = wait_for("the ask", || Some(scene.world.status(&scene.run())).filter(|it| it["asks"][0].is_object()));
    let ask = status["asks"][0]["correlation_id"].as_str().unwrap();
    scene.world.conduit(&format!("reply --correlation-id {ask} --selection approve")).exits(0);
    listener.await_output("pass 1: complete");
    assert!(scene.walk().ends_with("handoff __end__"));
    assert_eq!(scene.forge.repository.git(&["branch"]), "* main");
    assert!(scene.tracker.desk().calls.iter().all(|call| call.method == "GET"));
}

#[test]
fn the_sample_without_a_token_stops_before_any_agent() {
    let world = played(&[], "", AGENTS);
    world.conduit("init --from ticket-to-pr").exits(0);
    let listener = world.serve("dev ticket-to-pr --sample");
    listener.await_output("The checkout has no scripts/check.sh");
    assert!(!listener.output().contains("check_plan"), "{}", listener.output());
}

#[test]
fn a_conflict_is_resolved_and_goes_back_for_review_in_the_same_pull_request() {
    let scene = Scene::new("github", "true");
    let Scene { tracker, forge, ticket, .. } = &scene;
    let _listener = scene.listen();
    scene.approve_plan();
    tracker.await_state(*ticket, "review");
    forge.repository.commit("main", &[("greeting.txt", "theirs")]);
    tracker.set_state(*ticket, "merging");
    tracker.await_state(*ticket, "review");
    assert!(scene.walk().ends_with("checkout merge_pr land checks review record_validation handoff __end__"));
    tracker.set_state(*ticket, "merging");
    tracker.await_state(*ticket, "done");
    assert_eq!(forge.repository.file("main", "greeting.txt").as_deref(), Some("hello, please"));
    assert_eq!(forge.pulls().len(), 1);
}

#[test]
fn checks_that_stay_red_go_to_a_person_and_the_next_pass_reads_the_plan_from_the_ticket() {
    for kind in ["github", "linear", "jira"] {
        let scene = Scene::new(kind, "echo 2 tests failed; exit 1");
        let Scene { tracker, forge, ticket, .. } = &scene;
        scene.edit("marker: Approved plan", "marker: '## Workpad'");
        scene.edit("\"Approved plan", "\"## Workpad");
        let _listener = scene.listen();
        scene.approve_plan();
        tracker.await_state(*ticket, "needs human");
        let verdict = &tracker.await_comments(*ticket, 2)[1];
        assert!(verdict.contains("FAILED") && verdict.contains("2 tests failed"), "{verdict}");
        tracker.set_state(*ticket, "rework");
        tracker.await_comments(*ticket, 3);
        let walk = scene.walk();
        assert!(walk.contains("record_validation __end__ checkout has_checks check_plan implement checks"), "{walk}");
        assert!(forge.pulls().is_empty());
    }
}
