//! The shipped flow from message to file, with everything killed at every call to Slack.

use std::io::Write;
use std::process::Stdio;

use rustix::process::{Signal, kill_process};

use crate::support::listener::Listener;
use crate::support::slack::{BOT, Fault, Slack};
use crate::support::*;

/// More than a run takes: a download, a status and its edits, an ask and its edit, an upload and a look at it.
const CALLS_MAX: usize = 13;

fn copy_of_the_flow(transport: &str) -> World {
    let world = World::new();
    for file in std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/flows/slack-picker")).unwrap().flatten() {
        let text = read(&file.path()).replace("transport: socket", &format!("transport: {transport}"));
        world.write(file.file_name().to_str().unwrap(), &text);
    }
    world
}

struct Scene {
    world: World,
    slack: Slack,
    listener: Option<Listener>,
}

impl Scene {
    fn new(transport: &str) -> Self {
        let mut world = copy_of_the_flow(transport);
        let slack =
            if transport == "socket" { Slack::with_socket(&mut world) } else { Slack::with_request_url(&mut world) };
        Self { listener: Some(slack.listen(&world)), world, slack }
    }

    fn restart(&mut self) {
        self.listener = None;
        self.listener = Some(self.slack.listen(&self.world));
    }

    /// Waits, and kills every process that could be making a call as soon as one hangs.
    fn endure(&mut self, what: &str, holds: impl Fn(&Slack) -> bool) {
        wait_until(what, || {
            if !std::mem::take(&mut self.slack.state().hung).is_empty() {
                self.listener
                    .iter()
                    .flat_map(Listener::kernels)
                    .for_each(|kernel| _ = kill_process(kernel, Signal::KILL));
                self.restart();
            }
            holds(&self.slack)
        });
    }

    fn play(&mut self, in_the_middle: fn(&mut Self)) {
        let request = self.slack.write_with_file(
            "UANN",
            &format!("<@{BOT}> tidy"),
            "list.txt",
            "text/plain",
            "\u{feff}b\r\na\r\nb\r\n",
        );
        self.slack.announce(request.clone());
        self.endure("the ask", |slack| !slack.saying("Lines: 3. Different ones: 2.").is_empty());
        in_the_middle(self);
        self.slack.reply("UANN", "drop repeats", &request);
        let said = |slack: &Slack, text| slack.saying(text).len() == 1;
        self.endure("the end", |slack| said(slack, "Done.") && said(slack, "Settled") && said(slack, "Here you are."));
        let run = self.world.await_all_complete()[0]["run_id"].as_str().unwrap().to_owned();
        wait_until("the outbox to empty", || {
            self.endure("nothing", |_| true);
            self.world.status(&run)["messages"] == serde_json::json!([])
        });

        assert_eq!(self.slack.uploads(), [("result.txt".to_owned(), "b\na\n".to_owned())]);
        let threads: Vec<_> = self.slack.messages().into_iter().map(|message| message.thread_ts).collect();
        assert_eq!(threads, vec![Some(request.ts); 3]);
    }
}

#[test]
fn a_message_becomes_a_file_over_either_transport_with_a_restart_in_the_middle() {
    ["socket", "events"].into_iter().for_each(|transport| Scene::new(transport).play(Scene::restart));
}

fn kill_at_every_call(fault: Fault) {
    std::thread::scope(|scope| {
        for calls_before in 0..CALLS_MAX {
            scope.spawn(move || {
                let mut scene = Scene::new(if calls_before % 2 == 0 { "socket" } else { "events" });
                scene.slack.fail("*", &[vec![Fault::None; calls_before], vec![fault]].concat());
                scene.play(|_| ());
            });
        }
    });
}

#[test]
fn a_kill_before_any_call_loses_nothing() {
    kill_at_every_call(Fault::HangBefore);
}

#[test]
fn a_kill_after_any_call_repeats_nothing() {
    kill_at_every_call(Fault::HangAfter);
}

#[test]
fn under_dev_the_terminal_answers() {
    let world = copy_of_the_flow("socket");
    let mut dev = Listener::of(world.command("dev . --sample --port 0").stdin(Stdio::piped()).spawn().unwrap());
    dev.await_output("Lines: 5. Different ones: 3.");
    dev.process.stdin.as_ref().unwrap().write_all(b"9\n= PEAR\n").unwrap();
    dev.await_output("I could not tell what you chose");
    dev.await_output("Here you are.");
    let run = world.await_all_complete()[0]["run_id"].as_str().unwrap().to_owned();
    assert_eq!(world.artifact(&run, "result.txt"), "pears\npears\n");
    assert!(dev.process.try_wait().unwrap().is_none());
}
