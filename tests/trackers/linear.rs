use super::*;
use crate::support::trackers::linear::{Linear, OAUTH_TOKEN};

#[test]
fn a_team_serves_as_a_project_does_and_one_that_does_not_exist_is_reported() {
    let mut world = World::new();
    let linear = Linear::start(&mut world);
    world.set_env("LINEAR_API_KEY", OAUTH_TOKEN);
    let number = linear.add("T", "todo", &[]);
    let serve = |scope: &str| {
        let keys = format!("kind: linear, provider: {{{scope}, endpoint: '{}/graphql'}}", linear.url);
        write_flow(&world, &keys, "done", "make");
        world.listen()
    };
    serve("project_slug: misspelt").await_output("no such project");
    serve("team: ops").await_output("no such team");
    let _listener = serve("team: eng");
    linear.await_state(number, "done");
    assert_eq!(kept(&world, "ENG-1")["branch_name"], "eng-1");
}

#[test]
fn a_state_that_the_team_lacks_is_refused_with_those_that_it_has() {
    let (world, linear) = tracked("linear", "");
    write_flow(&world, &linear.keys(), "shipped", "make");
    let number = linear.add("T", "todo", &[]);
    let _listener = world.listen();
    assert!(linear.await_comments(number, 2)[1].contains("no state named shipped, only Backlog, Todo"));
}

#[test]
fn a_condition_on_subtasks_is_judged_by_the_whole_ticket_since_the_list_has_none() {
    let (world, linear) = tracked("linear", "when: [{json_path: $.issue.subtask_progress.total, not_in: [0]}]");
    let (_childless, parent) = (linear.add("T", "todo", &[]), linear.add("T", "todo", &[]));
    linear.file(Issue { parent: Some(parent), ..issue("Part") }, "done");
    let _listener = world.listen();
    linear.await_state(parent, "done");
    assert_eq!(world.marks(), ["ENG-2"]);
}
