//! Socket Mode, on a real WebSocket.

use std::collections::VecDeque;
use std::io::ErrorKind;
use std::net::{TcpListener, TcpStream};
use std::time::Duration;

use serde_json::{Value, json};
use tungstenite::{Error, Message};

use super::{APP_TOKEN, Slack};
use crate::support::{World, wait_until};

#[derive(Default)]
pub struct Sockets {
    /// Frames for the newest connection.
    pub(super) queue: VecDeque<Value>,
    /// Sent again on the next connection, if theirs ends.
    pub unacknowledged: usize,
    pub acks: Vec<Value>,
    pub opened: usize,
    pub open: usize,
    /// Connections up to this number stay open but say nothing, and answer no ping.
    pub silent_up_to: usize,
}

impl Slack {
    pub fn with_socket(world: &mut World) -> Self {
        let (slack, port) = (Self::start(world), TcpListener::bind("127.0.0.1:0").unwrap());
        world.set_env("SLACK_APP_TOKEN", APP_TOKEN);
        slack.state().socket_url = format!("ws://{}", port.local_addr().unwrap());
        let served = slack.clone();
        std::thread::spawn(move || {
            for (stream, slack) in port.incoming().flatten().zip(std::iter::repeat(served)) {
                std::thread::spawn(move || slack.hold(stream));
            }
        });
        slack
    }

    pub fn ask_for_refresh(&self) {
        let opened = self.state().sockets.opened;
        self.state().sockets.queue.push_back(json!({ "type": "disconnect", "reason": "refresh_requested" }));
        wait_until("a new connection", || self.state().sockets.opened > opened);
    }

    fn hold(&self, stream: TcpStream) -> Option<()> {
        let mut socket = tungstenite::accept(stream).ok()?;
        socket.get_ref().set_read_timeout(Some(Duration::from_millis(5))).ok()?;
        let (number, open) = {
            let sockets = &mut self.state().sockets;
            (sockets.opened, sockets.open) = (sockets.opened + 1, sockets.open + 1);
            (sockets.opened, sockets.open)
        };
        let (mut next, mut owed) = (Some(json!({ "type": "hello", "num_connections": open })), Vec::<Value>::new());
        loop {
            if let Some(frame) = next.take() {
                let _ = socket.send(Message::text(frame.to_string()));
                owed.extend(Some(frame).filter(|frame| !frame["envelope_id"].is_null()));
            }
            if self.state().sockets.silent_up_to >= number {
                socket.get_ref().set_read_timeout(None).ok()?;
                let _ = std::io::copy(socket.get_mut(), &mut std::io::sink());
                break;
            }
            match socket.read() {
                Ok(Message::Text(ack)) => {
                    let (ack, sockets): (Value, _) = (serde_json::from_str(&ack).unwrap(), &mut self.state().sockets);
                    owed.retain(|envelope| envelope["envelope_id"] != ack["envelope_id"]);
                    sockets.unacknowledged -= 1;
                    sockets.acks.push(ack);
                }
                Err(Error::Io(error)) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {}
                Err(_) => break,
                Ok(_) => {}
            }
            let sockets = &mut self.state().sockets;
            next = (sockets.opened == number && sockets.silent_up_to < number)
                .then(|| sockets.queue.pop_front())
                .flatten();
        }
        let sockets = &mut self.state().sockets;
        sockets.open -= 1;
        owed.iter_mut().for_each(|envelope| envelope["retry_attempt"] = json!(1));
        owed.into_iter().rev().for_each(|envelope| sockets.queue.push_front(envelope));
        Some(())
    }
}
