//! Against the npm package `emulate`, which somebody else wrote. `.ci/emulator` installs it and runs these.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};

use conduit_adapters::forges::FORGES;
use conduit_engine::Environment;
use conduit_engine::forge::{Merging, NewPull};
use conduit_flow::{ForgeAccess, MergeMethod};

use super::*;
use crate::support::github::app;

/// It ends when its standard input is closed.
struct Emulator {
    url: String,
    _process: Child,
}

impl Emulator {
    fn start(service: &str, seed: Value) -> Self {
        let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/support/emulator.mjs");
        let mut command = Command::new("node");
        command.args([script, &std::env::var("EMULATOR").expect("run .ci/emulator"), service, &seed.to_string()]);
        let mut process = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let url = BufReader::new(process.stdout.take().unwrap()).lines().next().unwrap().unwrap();
        Self { url, _process: process }
    }

    /// A POST if there is a body.
    fn call(&self, path: &str, body: Option<Value>) -> Value {
        let (client, url) = (conduit_adapters::http_client(&self.url).unwrap(), format!("{}{path}", self.url));
        let request = if let Some(body) = body { client.post(url).json(&body) } else { client.get(url) };
        request.bearer_auth("token").send().unwrap().error_for_status().unwrap().json().unwrap()
    }
}

fn on_github(credentials: &str, gate: &str, author: &str) {
    let permissions = json!({"issues": "write", "metadata": "read"});
    let installation = json!({"installation_id": 7, "account": "acme", "repository_selection": "all"});
    let key = app::private_key(true);
    let app = json!({
        "app_id": 42, "slug": "robot", "name": "Robot", "private_key": key,
        "permissions": permissions, "installations": [installation],
    });
    let github = json!({"users": [{"login": "acme"}], "repos": [{"owner": "acme", "name": "app"}], "apps": [app]});
    let emulator = Emulator::start("github", json!({"tokens": {"token": {"login": "acme"}}, "github": github}));
    let file = |labels: Value| {
        let issue = json!({"title": "Fix it", "labels": labels, "assignees": ["acme"]});
        emulator.call("/repos/acme/app/issues", Some(issue));
    };
    (0..100).for_each(|_| file(json!(["conduit", "review"])));
    file(json!(["todo"]));
    file(json!(["conduit", "in progress", "P2"]));
    emulator.call("/repos/acme/app/issues/102/comments", Some(json!({"body": "## Plan"})));

    let mut world = World::new();
    world.set_env("GITHUB_TOKEN", "token");
    world.set_env("GITHUB_APP_PRIVATE_KEY", &key);
    let provider = format!("kind: github, provider: {{repo: acme/app, api_url: '{}', {credentials}}}", emulator.url);
    write_flow(&world, &format!("{provider}, {STATES}, required_labels: [conduit], assignee: {gate}"), "done", "make");
    let _listener = world.listen();
    wait_until("the issue to be moved", || {
        let issue = emulator.call("/repos/acme/app/issues/102", None);
        let labels = issue["labels"].as_array().unwrap().iter().map(|label| label["name"].as_str().unwrap().to_owned());
        issue["state"] == "closed" && sorted(labels.collect()) == ["P2", "conduit", "done"]
    });
    assert_eq!(world.marks(), ["GH-102"]);
    assert_eq!((&kept(&world, "GH-102")["priority"], &kept(&world, "state")["has_plan"]), (&json!(2), &json!(true)));
    let comments = emulator.call("/repos/acme/app/issues/102/comments", None);
    let [_, ours] = &comments.as_array().unwrap()[..] else { panic!("{comments}") };
    assert!(ours["body"].as_str().unwrap().contains("PASSED"));
    assert_eq!(ours["user"]["login"], author);
}

#[test]
#[ignore = "needs the emulator"]
fn github_with_a_token() {
    on_github("", "me", "acme");
}

#[test]
#[ignore = "needs the emulator"]
fn github_as_an_app() {
    on_github("app_id: '42'", "acme", "robot[bot]");
}

#[test]
#[ignore = "needs the emulator"]
fn linear() {
    let issue = |title: String, assignee: &str| json!({"team": "APP", "title": title, "state": "Todo", "labels": ["conduit"], "assignee": assignee, "priority": 2});
    let others = (0..60).map(|n| issue(format!("Other {n}"), "dev@example.com"));
    let linear = json!({
        "users": [{"email": "bot@example.com"}, {"email": "dev@example.com"}],
        "tokens": [{"token": "token", "user": "bot@example.com"}],
        "teams": [{"key": "APP", "name": "App"}],
        "labels": [{"name": "conduit", "team": "APP"}],
        "issues": others.chain([issue("Fix it".to_owned(), "bot@example.com")]).collect::<Value>(),
        "comments": [{"issue": "APP-61", "user": "dev@example.com", "body": "## Plan"}],
    });
    let emulator = Emulator::start("linear", json!({"linear": linear}));
    let mut world = World::new();
    world.set_env("LINEAR_API_KEY", "token");
    let provider = format!("kind: linear, provider: {{team: APP, endpoint: '{}/graphql'}}", emulator.url);
    write_flow(&world, &format!("{provider}, required_labels: [conduit], assignee: me"), "done", "make");
    let _listener = world.listen();
    let query =
        json!({"query": r#"{ issue(id: "APP-61") { state { name } comments { nodes { body user { email } } } } }"#});
    let issue = wait_for("the issue to be moved", || {
        let issue = emulator.call("/graphql", Some(query.clone()))["data"]["issue"].take();
        Some(issue).filter(|issue| issue["state"]["name"] == "Done")
    });
    assert_eq!(world.marks(), ["APP-61"]);
    assert_eq!((&kept(&world, "APP-61")["priority"], &kept(&world, "state")["has_plan"]), (&json!(2), &json!(true)));
    let [_, ours] = &issue["comments"]["nodes"].as_array().unwrap()[..] else { panic!("{issue}") };
    assert!(ours["body"].as_str().unwrap().contains("PASSED"));
    assert_eq!(ours["user"]["email"], "bot@example.com");
}

/// Not through the binary, which would push first: the emulator serves no git.
#[test]
#[ignore = "needs the emulator"]
fn githubs_pull_requests() {
    let github = json!({"users": [{"login": "acme"}], "repos": [{"owner": "acme", "name": "app", "auto_init": true}]});
    let emulator = Emulator::start("github", json!({"tokens": {"token": {"login": "acme"}}, "github": github}));
    let git = |path: &str, body| emulator.call(&format!("/repos/acme/app/git/{path}"), body);
    let base = git("ref/heads/main", None)["object"]["sha"].take();
    let tree = git("trees", Some(json!({"tree": [{"path": "a", "mode": "100644", "type": "blob", "content": "a"}]})));
    let commit = git("commits", Some(json!({"message": "Fix it", "tree": tree["sha"], "parents": [base]})));
    let (sha, branch) = (commit["sha"].as_str().unwrap(), "fix/it");
    git("refs", Some(json!({"ref": format!("refs/heads/{branch}"), "sha": sha})));

    let (kind, secret, api_url) = ("github".to_owned(), "TOKEN".to_owned(), Some(emulator.url.clone()));
    let environment = Environment([(secret.clone(), "token".to_owned())].into());
    let access = ForgeAccess { kind, api_url, git_url: None, app_id: None, secret };
    let mut forge = (FORGES.open)(&access, "acme/app", &environment).unwrap();
    assert!(forge.find_pull(branch, "main").unwrap().is_none());
    let [branch, base, title, body] = [branch, "main", "Fix it", "Why"].map(str::to_owned);
    let number =
        forge.open_pull(&NewPull { branch: branch.clone(), base, title, body, is_draft: false }).unwrap().number;
    assert_eq!(
        forge.find_pull(&branch, "main").unwrap().map(|it| (it.number, it.head_sha)),
        Some((number, sha.to_owned()))
    );
    forge.label(number, &["conduit".to_owned()]).unwrap();
    let comment = forge.comment(number, "Checking", "marker").unwrap();
    assert!(forge.edit_comment(&comment, "Checked", "marker").unwrap());
    assert_eq!(forge.find_comment(number, "marker").unwrap(), Some(comment));
    assert!(!matches!(forge.merge(number, &"0".repeat(40), MergeMethod::Squash).unwrap(), Merging::Merged(_)));
    let Merging::Merged(merge_sha) = forge.merge(number, sha, MergeMethod::Squash).unwrap() else { panic!("refused") };
    assert_eq!(forge.pull(number).unwrap().merge_sha, Some(merge_sha));
    forge.delete_branch(&branch, sha).unwrap();
    assert_eq!(emulator.call("/repos/acme/app/branches", None).as_array().unwrap().len(), 1);
}
