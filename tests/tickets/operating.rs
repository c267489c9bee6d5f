//! What a flow with a tracker is refused or warned for, and what `doctor` says of it.

use super::*;

#[test]
fn mistakes_in_a_trackers_keys_are_reported_together() {
    let board = Board::working("true", "");
    let flow = |ingress: &str| {
        board.write_flow("flow.yaml", &[sh("work", "true", "")], &format!("channels:\n  ingress: {ingress}"))
    };
    flow("{type: tracker, kind: github, provider: {repo: a/b, token: ghp_literal}, debounce: {quiet_seconds: 1}}");
    let refused = board.conduit("validate flow.yaml").exits(2);
    refused.says("a secret does not belong").says("unknown key `debounce`").says("`active_states` names no state");

    let sound = "type: tracker, kind: github, provider: {repo: a/b}, active_states: [todo]";
    flow(&format!("{{{sound}, terminal_states: [Todo], max_concurrent_agents_by_state: {{tood: 1}}}}"));
    board.conduit("validate flow.yaml").exits(2).says("both active and terminal").says("did you mean `todo`");
    flow(&format!("[{{{sound}}}, {{{sound}}}]"));
    board.conduit("validate flow.yaml").exits(2).says("a flow has one tracker");
}

#[test]
fn an_agent_is_never_given_the_trackers_token() {
    let agent = "  - {id: build, worker: {harness: builder, prompt: work}}\n".to_owned();
    let board =
        Board::new(&[agent], BRISK, "agents: {builder: {provider: codex, env: ['GH_TOKEN=env:GITHUB_TOKEN']}}\n");
    board.conduit("validate flow.yaml").exits(2).says("`build` passes GITHUB_TOKEN on to an agent");
}

#[test]
fn a_command_that_runs_where_an_agent_writes_is_never_given_the_trackers_token() {
    let agent = "  - {id: build, worker: {harness: builder, prompt: work}}\n".to_owned();
    let command = "  - {id: check, worker: {command: make, env: [GITHUB_TOKEN]}}\n".to_owned();
    let board = Board::new(&[agent, command], BRISK, "agents: {builder: {provider: codex}}\n");
    board.conduit("validate flow.yaml").exits(2).says("`check` is given GITHUB_TOKEN");
}

#[test]
fn a_state_outside_the_vocabulary_is_a_warning_at_the_start_and_on_reload() {
    let edges = |state| format!("edges: [{{from: work, to: __end__, on_enter: {{tracker_status: {state}}}}}]\n");
    let stations = [sh("work", "true", "")];
    let board = Board::new(&stations, BRISK, &edges("reveiw"));
    let listener = board.listen();
    listener.await_output("`reveiw`, which is not among the tracker's states");
    board.rewrite(&stations, BRISK, &edges("rewiew"));
    listener.await_output("`rewiew`, which is not among");
}

#[test]
fn doctor_reads_the_tracker_and_a_listener_needs_its_token() {
    let mut board = Board::working("true", "");
    board.todo();
    board.conduit("doctor").says("ok    flow flow can read its tickets in github").says("pass its gates: 1");
    board.conduit("tickets").exits(0).says("no poll has found");
    board.conduit("tickets GH-1").exits(2).says("no poll has found \"GH-1\"");
    board.world.set_env("GITHUB_TOKEN", "revoked");
    board.conduit("doctor").exits(1).says("FAIL  flow flow can read its tickets").says("Bad credentials");
    board.world.set_env("GITHUB_TOKEN", "");
    assert_ne!(board.conduit("listen --flows flow.yaml --port 0").says("GITHUB_TOKEN is not set").code, Some(0));
}

#[test]
fn a_required_label_that_a_move_would_remove_is_refused() {
    let board = Board::working("true", "required_labels: [Todo]");
    board.conduit("validate flow.yaml").exits(2).says("`Todo` is both a required label and a state");
    board.rewrite(&[sh("work", "true", "")], BRISK, "");
    board.serve("listen --flows flow.yaml --label review").await_output("the required label `review` is a state");
}

#[test]
fn retention_forgets_a_ticket_with_its_run_unless_that_would_have_it_run_again() {
    let board = Board::working(MARK, "");
    let ([resting, away, finished], listener) = ([(); 3].map(|()| board.todo()), board.listen());
    [resting, away, finished].into_iter().for_each(|number| _ = board.await_standing(number, "unchanged"));
    board.hub.set_state(away, "review");
    board.hub.close(finished);
    board.await_standing(away, "inactive");
    board.await_standing(finished, "finished");
    board.await_outcomes();
    drop(listener);
    let days = ["workspace", "history", "dedup", "subject"].map(|kind| format!("{kind}_days: 0.000000001"));
    board.write("prune.yaml", &format!("retention: {{{}}}", days.join(", ")));
    board.conduit("prune --manifest prune.yaml").exits(0);
    assert!(board.runs().is_empty());
    let rows = board.conduit("tickets --all --json").objects();
    assert_eq!(Vec::from_iter(rows.iter().map(|row| &row["identifier"])), ["GH-1"]);

    let _listener = board.listen();
    assert_eq!(board.settled_marks().len(), 3);
    board.hub.edit(resting, "changed");
    assert_eq!(board.await_marks(4)[3], "1 todo");
}
