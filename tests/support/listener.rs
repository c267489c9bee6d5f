//! A running listener, and a sender that speaks HTTP to it byte for byte.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::process::Child;
use std::sync::{Arc, Mutex};

use hmac::{Hmac, KeyInit, Mac};
use rustix::process::Pid;
use serde_json::Value;
use sha2::Sha256;

use super::{SECRET, World, wait_for, wait_until};

pub struct Listener {
    pub process: Child,
    pub address: String,
    output: Arc<Mutex<String>>,
}

#[derive(Debug)]
pub struct Reply {
    pub status: u16,
    pub body: Value,
}

impl Reply {
    /// Returns the run's id.
    #[track_caller]
    pub fn is_acknowledged(&self) -> String {
        assert_eq!(self.status, 200, "{}", self.body);
        self.body["run_id"].as_str().unwrap().to_owned()
    }

    /// Returns the run's id, if the reply names one.
    #[track_caller]
    pub fn is(&self, outcome: &str) -> String {
        assert_eq!((self.status, self.body["outcome"].as_str()), (200, Some(outcome)), "{}", self.body);
        self.body["run_id"].as_str().unwrap_or_default().to_owned()
    }
}

pub fn signature(secret: &str, body: &[u8]) -> String {
    let mac = Hmac::<Sha256>::new_from_slice(secret.as_bytes()).unwrap().chain_update(body);
    format!("X-Hub-Signature-256: sha256={}", hex::encode(mac.finalize().into_bytes()))
}

/// `head` is the request line and the headers.
pub fn exchange(address: &str, head: &[&str], body: &[u8]) -> io::Result<Reply> {
    let mut stream = TcpStream::connect(address)?;
    stream.write_all(format!("{}\r\nHost: test\r\nConnection: close\r\n\r\n", head.join("\r\n")).as_bytes())?;
    stream.write_all(body)?;
    let reply = io::read_to_string(stream)?;
    let (head, body) = reply.split_once("\r\n\r\n").ok_or(io::ErrorKind::UnexpectedEof)?;
    Ok(Reply {
        status: head[9..12].parse().unwrap(),
        body: if body.is_empty() { Value::Null } else { serde_json::from_str(body)? },
    })
}

pub fn try_post(address: &str, path: &str, headers: &[&str], body: &[u8]) -> io::Result<Reply> {
    let (line, length) = (format!("POST {path} HTTP/1.1"), format!("Content-Length: {}", body.len()));
    exchange(address, &[&[line.as_str(), &length], headers].concat(), body)
}

impl World {
    /// Serves `flow.yaml`.
    pub fn listen(&self) -> Listener {
        self.serve("listen --flows flow.yaml")
    }

    pub fn serve(&self, line: &str) -> Listener {
        Listener::of(self.spawn(&format!("{line} --port 0")))
    }
}

impl Listener {
    pub fn of(mut process: Child) -> Self {
        let output = Arc::new(Mutex::new(String::new()));
        let streams: [Box<dyn Read + Send>; 2] =
            [Box::new(process.stdout.take().unwrap()), Box::new(process.stderr.take().unwrap())];
        for stream in streams {
            let output = Arc::clone(&output);
            let lines = BufReader::new(stream).lines().map_while(Result::ok);
            std::thread::spawn(move || lines.for_each(|line| output.lock().unwrap().push_str(&(line + "\n"))));
        }
        let mut listener = Listener { process, address: String::new(), output };
        listener.address = wait_for("the listener", || {
            assert!(listener.process.try_wait().unwrap().is_none(), "the listener ended");
            Some(listener.output().split_once("listening on http://")?.1.lines().next()?.to_owned())
        });
        listener
    }

    pub fn kernels(&self) -> Vec<Pid> {
        let tasks = std::fs::read_dir(format!("/proc/{}/task", self.pid())).unwrap().flatten();
        let children: String =
            tasks.filter_map(|task| std::fs::read_to_string(task.path().join("children")).ok()).collect();
        children.split_whitespace().filter_map(|pid| Pid::from_raw(pid.parse().ok()?)).collect()
    }

    pub fn post(&self, path: &str, headers: &[&str], body: &[u8]) -> Reply {
        try_post(&self.address, path, headers, body).unwrap()
    }

    /// A signed delivery to `/hook`.
    pub fn deliver_with(&self, headers: &[&str], body: &[u8]) -> Reply {
        self.post("/hook", &[&[signature(SECRET, body).as_str()], headers].concat(), body)
    }

    pub fn deliver(&self, id: &str, body: Value) -> Reply {
        let headers = [&format!("X-GitHub-Delivery: {id}"), "Content-Type: application/json"];
        self.deliver_with(&headers, body.to_string().as_bytes())
    }

    pub fn output(&self) -> String {
        self.output.lock().unwrap().clone()
    }

    #[track_caller]
    pub fn await_output(&self, text: &str) {
        wait_until(text, || self.output().contains(text));
    }

    pub fn pid(&self) -> i64 {
        self.process.id().into()
    }
}

/// As `kill -9`.
impl Drop for Listener {
    fn drop(&mut self) {
        let _ = self.process.kill().and_then(|()| self.process.wait());
        if std::thread::panicking() {
            eprintln!("the listener said:\n{}", self.output());
        }
    }
}
