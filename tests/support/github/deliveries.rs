//! GitHub's record of one webhook's deliveries.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard};

use jiff::Timestamp;
use serde_json::{Value, json};

use super::GitHub;
use crate::support::trackers::{Call, Reply};
use crate::support::{World, wait_until};

const DELIVERIES: &str = "/repos/acme/web/hooks/7/deliveries";
/// Real ids no longer fit in 32 bits.
const FIRST_ID: usize = 1 << 40;

#[derive(Default)]
pub struct State {
    /// Oldest first.
    attempts: Vec<Value>,
    /// The status and extra headers of the next replies.
    pub faults: VecDeque<(u16, String)>,
    /// The guids whose payloads have been asked for.
    pub fetched: Vec<String>,
    /// The guid whose payload cannot be had for now.
    pub broken: Option<&'static str>,
    pub scans: usize,
}

pub struct Deliveries {
    pub url: String,
    state: Arc<Mutex<State>>,
}

impl Deliveries {
    pub fn start(world: &mut World) -> Self {
        let (github, state) = (GitHub::start(world), Arc::new(Mutex::new(State::default())));
        let shared = Arc::clone(&state);
        github.extend(move |call, _| shared.lock().unwrap().answer(call));
        Self { url: github.url.clone(), state }
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    /// An attempt at a `push` delivery, to which the listener answered `status_code`.
    pub fn record(&self, guid: &str, status_code: u16, age_secs: i64, payload: Value) {
        let mut state = self.state();
        let delivered_at = Timestamp::from_second(Timestamp::now().as_second() - age_secs).unwrap();
        let headers = json!({"X-GitHub-Delivery": guid, "X-GitHub-Event": "push", "X-Hub-Signature-256": "sha256=00"});
        let attempt = json!({
            "id": FIRST_ID + state.attempts.len(),
            "guid": guid,
            "delivered_at": delivered_at.to_string(),
            "redelivery": state.attempts.iter().any(|earlier| earlier["guid"] == guid),
            "status": if status_code == 200 { "OK" } else { "failed to connect to host" },
            "status_code": status_code,
            "event": "push",
            "action": null,
            "request": {"headers": headers, "payload": payload},
        });
        state.attempts.push(attempt);
    }

    /// Waits until a scan has both begun and ended.
    pub fn await_scan(&self) {
        let before = self.state().scans;
        wait_until("a whole scan", || self.state().scans >= before + 2);
    }
}

impl State {
    fn answer(&mut self, call: &Call) -> Option<Reply> {
        let rest = call.path.strip_prefix(DELIVERIES).filter(|_| call.method == "GET")?;
        if let Some((status, headers)) = self.faults.pop_front() {
            return Some(Reply { headers, ..Reply::saying(status, "Not now") });
        }
        let (headers, body) = if rest.is_empty() { self.page(call) } else { self.detail(rest) }?;
        if self.broken.is_some_and(|guid| body["guid"] == guid) {
            return Some(Reply::saying(500, "Server Error"));
        }
        Some(Reply { status: 200, headers, body })
    }

    fn page(&mut self, call: &Call) -> Option<(String, Value)> {
        let (mut size, mut end) = (30, self.attempts.len());
        for (name, value) in &call.query {
            match name.as_str() {
                "per_page" => size = value.parse::<usize>().ok()?.min(100),
                "cursor" => end = value.strip_prefix("v1_")?.parse().ok()?,
                _ => return None,
            }
        }
        self.scans += usize::from(call.param("cursor").is_none());
        let host = call.header("host");
        let start = end.saturating_sub(size);
        let mut rows: Vec<Value> = self.attempts[start..end].iter().rev().cloned().collect();
        rows.iter_mut().for_each(|row| _ = row.as_object_mut().unwrap().remove("request"));
        let link = format!("Link: <http://{host}{DELIVERIES}?per_page={size}&cursor=v1_{start}>; rel=\"next\"\r\n");
        Some((if start > 0 { link } else { String::new() }, rows.into()))
    }

    fn detail(&mut self, path: &str) -> Option<(String, Value)> {
        let attempt = self.attempts.get(path.strip_prefix('/')?.parse::<usize>().ok()?.checked_sub(FIRST_ID)?)?;
        self.fetched.push(attempt["guid"].as_str()?.to_owned());
        Some((String::new(), attempt.clone()))
    }
}
