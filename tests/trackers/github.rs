use super::*;
use crate::support::github::{GitHub, app};
use crate::support::trackers::Reply;

/// `provider` are more keys of the provider.
fn on_github(provider: &str, states: &str, to: &str) -> (World, GitHub) {
    let mut world = World::new();
    let github = GitHub::start(&mut world);
    let keys = format!("kind: github, provider: {{repo: acme/app, api_url: '{}', {provider}}}", github.url);
    write_flow(&world, &format!("{keys}, {states}"), to, "make");
    (world, github)
}

fn befall(github: &GitHub, pattern: &str, reply: Reply) {
    github.desk().mishaps.push((pattern.to_owned(), Mishap::Answer(reply)));
}

#[test]
fn an_idle_poll_spends_no_quota_and_a_page_that_follows_a_full_one_is_found() {
    let (world, github) = on_github("", STATES, "done");
    (0..150).for_each(|_| _ = github.add("Idle", "review", &[]));
    let _listener = world.listen();
    github.await_lists(6);
    let statuses: Vec<_> = github.calls(Action::List).iter().map(|call| call.status).collect();
    assert_eq!(statuses[..6], [200, 200, 304, 304, 304, 304]);
    (0..50).for_each(|_| _ = github.add("Idle", "review", &[]));
    github.await_lists(4);
    let number = github.add("On the third page", "todo", &[]);
    github.await_state(number, "done");
}

#[test]
fn states_are_labels_and_pull_requests_are_no_tickets() {
    let (world, github) = on_github("", "active_states: [open, todo], other_states: [in / review]", "in / review");
    github.file(Issue { is_pull_request: true, ..issue("A pull request") }, "todo");
    github.add("Closed, with its label left on", "closed", &[]);
    github.label(2, "todo");
    github.add("Has two states", "todo", &["In / Review"]);
    let [plain, labelled] = [github.add("Plain", "open", &["bug"]), github.add("Labelled", "todo", &["bug"])];
    let listener = world.listen();
    let is_moved = |number| github.desk().issue(number).labels == ["bug", "in / review"];
    wait_until("both to be moved", || is_moved(plain) && is_moved(labelled));
    assert_eq!(sorted(world.marks()), ["GH-4", "GH-5"]);
    assert_eq!([kept(&world, "GH-4")["state"].clone(), kept(&world, "GH-5")["state"].clone()], ["open", "todo"]);
    drop(listener);

    // A run by hand takes any ticket, and its move reopens a closed one.
    world.write("ticket.json", r#"{"issue": {"id": "2", "identifier": "GH-2", "state": "closed"}}"#);
    world.conduit("run flow.yaml --input ticket.json").exits(0);
    let reopened = github.desk().issue(2).clone();
    assert_eq!((reopened.state.as_str(), reopened.labels), ("open", vec!["in / review".to_owned()]));
}

#[test]
fn an_app_signs_in_with_either_kind_of_key_and_outlives_its_token() {
    for key in [app::private_key(true).replace('\n', "\r\n"), app::private_key(false).replace('\n', "\\n")] {
        let (mut world, github) = on_github(&format!("app_id: '{}'", app::APP_ID), STATES, "done");
        world.set_env("GITHUB_TOKEN", "");
        world.set_env("GITHUB_APP_PRIVATE_KEY", &key);
        let listener = world.listen();
        github.await_lists(3);
        assert_eq!(github.tokens.issued().len(), 1);
        github.tokens.expire();
        github.upset(Action::Comment, Mishap::LoseAnswer);
        let number = github.add("T", "todo", &[]);
        github.await_state(number, "done");
        assert_eq!(github.comments(number).len(), 1);
        assert!(!listener.output().contains("cannot poll"));
    }
}

#[test]
fn an_installation_token_knows_its_own_comments() {
    let (mut world, github) = on_github("", STATES, "done");
    world.set_env("GITHUB_TOKEN", &github.tokens.issue());
    github.upset(Action::Comment, Mishap::LoseAnswer);
    let number = github.add("T", "todo", &[]);
    let _listener = world.listen();
    github.await_state(number, "done");
    assert_eq!(github.comments(number).len(), 1);
}

#[test]
fn a_lack_of_permission_is_no_rate_limit_and_no_other_host_gets_the_token() {
    let (mut world, github) = on_github("", STATES, "done");
    let elsewhere = GitHub::start(&mut world);
    let denial = Reply::saying(403, "Resource not accessible by personal access token");
    befall(&github, "/issues$", denial.with("X-RateLimit-Remaining", 4999).with("X-RateLimit-Reset", u32::MAX));
    let link = format!("<{}/repos/acme/app/issues?page=2>; rel=\"next\"", elsewhere.url);
    befall(&github, "/issues$", Reply::new(200, json!([])).with("Link", link));
    befall(&github, "/issues$", Reply::saying(301, "Moved Permanently").with("Location", &elsewhere.url));
    let listener = world.listen();
    ["may read its issues", "on another host", "has moved"].iter().for_each(|text| listener.await_output(text));
    assert!(elsewhere.desk().calls.is_empty());
}

#[test]
fn an_issue_is_not_gone_because_its_repository_is_hidden() {
    let (world, github) = on_github("", STATES, "done");
    let number = github.add("T", "todo", &[]);
    ["/issues/1$", "/app$"].iter().for_each(|pattern| befall(&github, pattern, Reply::saying(404, "Not Found")));
    let listener = world.listen();
    listener.await_output("check that acme/app exists");
    github.await_state(number, "done");
}
