//! Pausing, readiness, metrics and logs.

use std::io::Write;
use std::net::TcpStream;

use serde_json::{Value, json};

use crate::support::listener::{Listener, Reply, exchange};
use crate::support::*;

fn admin_address(listener: &Listener) -> String {
    listener.output().split_once("metrics are at http://").unwrap().1.split('/').next().unwrap().to_owned()
}

fn metrics(listener: &Listener) -> String {
    let mut stream = TcpStream::connect(admin_address(listener)).unwrap();
    stream.write_all(b"GET /metrics HTTP/1.0\r\n\r\n").unwrap();
    std::io::read_to_string(stream).unwrap()
}

fn readiness(address: &str) -> Reply {
    exchange(address, &["GET /readyz HTTP/1.1"], b"").unwrap()
}

#[test]
fn a_paused_flow_queues_its_events_across_restarts_and_lets_its_runs_finish() {
    let world = World::with_flow(&[sh("work", "mark started; await go", "")], &hook(""));
    let listener = world.listen();
    let first = listener.deliver("a", json!({})).is("accepted");
    world.await_marks(1);
    world.conduit("pause flwo").exits(2).says("there are: flow");
    world.conduit("pause flow").exits(0);
    let draining = world.spawn("pause --all --wait");
    let second = listener.deliver("b", json!({})).is("queued");
    world.conduit("events --id b").exits(0).says("has been paused since").says("conduit unpause flow");
    world.release("go");
    Ran::of(draining).exits(0).says("flow flow is already paused").says("no run is working");
    assert_eq!(world.status(&first)["outcome"], "complete");
    drop(listener);

    let listener = world.listen();
    listener.deliver("c", json!({})).is_acknowledged();
    world.conduit("pause flow --wait").exits(0);
    assert_eq!((world.marks().len(), &world.status(&second)["passes"]), (1, &json!(0)));
    world.conduit("unpause flow").exits(0);
    assert_eq!(world.await_all_complete().len(), 3);
}

#[test]
fn metrics_are_on_the_admin_port_alone() {
    let stations = [sh("work", "mark started; await go; exit 1", "effectful: true")];
    let world = World::with_flow(&stations, &hook("when: [{json_path: $.skip, present: false}]"));
    let listener = world.serve("listen --flows flow.yaml --admin-port 0 --max-concurrent-runs 1");
    listener.deliver("a", json!({})).is("accepted");
    listener.deliver("b", json!({})).is("queued");
    listener.deliver("c", json!({"skip": 1})).is("filtered");
    assert_eq!(listener.post("/hook", &[], b"{}").status, 401);
    world.await_marks(1);
    let text = metrics(&listener);
    for line in [
        r#"conduit_events_total{flow="flow",outcome="accepted"} 1"#,
        r#"conduit_events_total{flow="flow",outcome="filtered"} 1"#,
        r#"conduit_refusals_total{status="401"} 1"#,
        r#"conduit_runs{flow="flow",state="running"} 1.0"#,
        r#"conduit_runs{flow="flow",state="queued"} 1.0"#,
        r#"conduit_check_passing{check="store"} 1.0"#,
        "conduit_ack_seconds_count 3",
    ] {
        assert!(text.lines().any(|it| it == line), "{line} is not in:\n{text}");
    }
    world.release("go");
    wait_until("both to be held", || metrics(&listener).contains(r#"conduit_runs{flow="flow",state="held"} 2.0"#));
    assert_eq!(exchange(&listener.address, &["GET /metrics HTTP/1.1"], b"").unwrap().status, 404);
}

#[test]
fn an_old_backlog_makes_the_listener_unready_unless_its_flow_is_paused() {
    let world = World::with_flow(&[sh("work", "mark started; await go", "")], &hook(""));
    let listener = world.serve("listen --flows flow.yaml --admin-port 0 --max-concurrent-runs 1");
    listener.deliver("a", json!({})).is("accepted");
    world.await_marks(1);
    listener.deliver("b", json!({})).is("queued");
    assert_eq!(readiness(&listener.address).status, 200);

    let database = rusqlite::Connection::open(world.path("home/conduit.sqlite")).unwrap();
    database.execute("UPDATE runs SET due_at = due_at - 3600000", []).unwrap();
    let public = wait_for("unreadiness", || Some(readiness(&listener.address)).filter(|reply| reply.status == 503));
    let checks = json!({"backlog": false, "cost_budget": true, "pollers": true, "slack_socket": true, "store": true});
    assert_eq!(public.body, json!({"ready": false, "checks": checks}));
    let problems = &readiness(&admin_address(&listener)).body["problems"];
    assert!(problems[0].as_str().unwrap().contains("flow flow has waited 60 minutes"), "{problems}");
    world.conduit("pause flow").exits(0);
    wait_until("readiness", || readiness(&listener.address).status == 200);
}

#[test]
fn a_json_log_ties_each_event_to_its_run_and_holds_no_secret_or_body() {
    let world = World::with_flow(&[sh("work", "true", "")], &hook(""));
    let listener = world.serve("listen --flows flow.yaml --log-format json --log-level debug");
    let address = listener.address.trim_end_matches(['"', '}']);
    let body = br#"{"text": "for your eyes only"}"#;
    let headers = [&listener::signature(SECRET, body), "X-GitHub-Delivery: first"];
    let run = listener::try_post(address, "/hook", &headers, body).unwrap().is("accepted");
    listener.await_output(": complete");
    let log = listener.output();
    let lines: Vec<Value> = log.lines().map(|line| serde_json::from_str(line).expect(line)).collect();
    assert!(lines.iter().any(|line| line["event"] == "first" && line["run"] == run), "{log}");
    assert!(lines.iter().any(|line| line["pass"] == 1 && line["run"] == run), "{log}");
    assert!(!log.contains(SECRET) && !log.contains("your eyes"), "{log}");
}

#[test]
fn doctor_checks_the_served_flows_with_the_listeners_secrets() {
    let mut world = World::with_flow(&[sh("work", "exit 1", "effectful: true")], &hook(""));
    let listener = world.listen();
    world.await_outcome(&listener.deliver("a", json!({})).is("accepted"));
    world.set_env("HOOK_SECRET", "");
    world.conduit("pause flow").exits(0);
    let checkup = world.conduit("doctor").exits(0).says("ok    HOOK_SECRET is set").says("store check passes");
    checkup.says("has been paused since").says("1 held run").says("no backup yet");
    world.conduit("backup flow.yaml").exits(2).says("only a .tar file is replaced");
    world.conduit("backup ../out/").exits(0);
    world.conduit("doctor").exits(0).says("ok    backed up at");

    world.write("flow.yaml", "flow: flow\nstatoins: []");
    listener.await_output("Flow flow does not load");
    world.conduit("doctor").exits(1).says("FAIL  flow flow is served as its file has it");
    drop(listener);
    world.write_flow("flow.yaml", &[sh("work", "true", "")], &hook(""));
    world.conduit("doctor").exits(1).says("FAIL  HOOK_SECRET is set").says("no listener is running");
}
