use super::*;

#[test]
fn a_search_that_lags_dispatches_nothing_stale() {
    let (world, jira) = tracked("jira", "");
    let withdrawn = jira.add("T", "todo", &[]);
    // The first search teaches the index of it, and the second, which finds it, is held back until it has been moved.
    jira.upset(Action::List, Mishap::LoseAnswer);
    (0..500).for_each(|_| jira.upset(Action::List, Mishap::LoseRequest));
    let _listener = world.listen();
    jira.await_lists(1);
    jira.set_state(withdrawn, "backlog");
    jira.desk().mishaps.clear();
    jira.await_lists(3);
    assert!(world.runs().is_empty());
    assert_eq!(jira.calls(Action::List).pop().unwrap().body["reconcileIssues"], json!([10_001]));
}

#[test]
fn a_state_stays_a_value_and_a_project_that_does_not_exist_is_reported() {
    let (world, jira) = tracked("jira", "");
    let odd = r#"a") OR status IN ("todo"#;
    let [plain, named] = ["todo", odd].map(|state| jira.add("T", state, &[]));
    let states = format!("active_states: ['{odd}'], terminal_states: [done]");
    write_flow(&world, &format!("{}, {states}", jira.keys().replace("OPS", "WEB")), "done", "make");
    world.listen().await_output("may browse the project WEB");
    write_flow(&world, &format!("{}, {states}", jira.keys()), "done", "make");
    let _listener = world.listen();
    jira.await_state(named, "done");
    assert_eq!(jira.state(plain), "todo");
}
