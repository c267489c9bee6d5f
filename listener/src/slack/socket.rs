//! Socket Mode: one connection for each app token, replaced before it ends and whenever it falls silent.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use conduit_adapters::slack::socket::Socket;
use conduit_adapters::slack::{Slack, SlackError};
use conduit_store::{Millis, now};
use futures_util::{SinkExt, StreamExt};
use secrecy::{ExposeSecret, SecretString};
use serde_json::{Value, json};
use tokio::sync::oneshot;
use tokio::time::{Instant, interval, sleep, sleep_until, timeout};
use tokio_tungstenite::tungstenite::Message;

use super::{Inbound, credentials, take};
use crate::Shared;
use crate::writer::Writer;

const BACKOFF_FIRST: Duration = Duration::from_millis(250);
const BACKOFF_MAX: Duration = Duration::from_secs(60);
/// A connection that ends sooner has not shown that things are well again.
const STABLE_AFTER: Duration = Duration::from_secs(10);
/// Each refresh in quick succession waits this much longer than the last.
const HASTE_STEP: Duration = Duration::from_millis(20);
/// Slack may leave TCP open after the closing handshake.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(2);
const TOKEN_SWEEP_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Clone, Default, serde::Serialize)]
pub(crate) struct Health {
    pub connected: bool,
    /// Slack has refused its token, so there is no point in waiting for it.
    pub refused: bool,
    /// When Slack was last heard before the latest gap, and when that ended.
    gap_from: Option<Millis>,
    gap_until: Option<Millis>,
    #[serde(skip)]
    pub heard_at: Millis,
}

/// By token fingerprint.
#[derive(Default)]
pub(crate) struct Sockets(Mutex<HashMap<String, Health>>);

impl Sockets {
    pub fn lock(&self) -> MutexGuard<'_, HashMap<String, Health>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

struct Link {
    shared: Arc<Shared>,
    writer: Writer,
    token: SecretString,
    slack: Slack,
}

enum Ending {
    /// Slack is about to close it. It goes on serving until this is dropped.
    Refresh(oneshot::Sender<()>),
    Lost(String),
}

/// Connects each token that the flows name, now or after an edit.
pub(crate) async fn maintain(shared: Arc<Shared>, writer: Writer) {
    let mut started = HashSet::new();
    loop {
        for token in
            credentials(&shared, true).into_iter().filter(|token| started.insert(token.expose_secret().to_owned()))
        {
            let Ok(slack) = shared.channels.slack().map(|bot| bot.with_token(token.clone())) else { continue };
            tokio::spawn(
                Arc::new(Link { shared: Arc::clone(&shared), writer: writer.clone(), token, slack }).keep_up(),
            );
        }
        sleep(TOKEN_SWEEP_INTERVAL).await;
    }
}

impl Link {
    fn health<T>(&self, look: impl FnOnce(&mut Health) -> T) -> T {
        look(self.shared.sockets.lock().entry(self.slack.fingerprint()).or_default())
    }

    async fn keep_up(self: Arc<Self>) {
        let (mut failures, mut hasty, mut predecessor) = (0_u32, 0, None);
        self.health(|_| ());
        loop {
            let opened = Instant::now();
            let why = match self.open(predecessor.is_some()).await {
                Ok(socket) => {
                    self.note_connected();
                    predecessor = None;
                    let (ended, ending) = oneshot::channel();
                    tokio::spawn(Arc::clone(&self).converse(socket, ended));
                    match ending.await {
                        Ok(Ending::Refresh(keep_open)) => {
                            predecessor = Some(keep_open);
                            hasty = if opened.elapsed() < STABLE_AFTER { hasty + 1 } else { 0 };
                            sleep((HASTE_STEP * hasty).min(STABLE_AFTER / 2)).await;
                            continue;
                        }
                        Ok(Ending::Lost(why)) => why,
                        Err(_) => "it ended".to_owned(),
                    }
                }
                Err(SlackError::RateLimited(pause)) => {
                    self.note_gap();
                    sleep(pause.min(BACKOFF_MAX * 10)).await;
                    continue;
                }
                Err(error @ SlackError::Permanent(_)) => {
                    failures = u32::MAX;
                    self.health(|health| health.refused = true);
                    error.to_string()
                }
                Err(error) => error.to_string(),
            };
            failures =
                if opened.elapsed() > STABLE_AFTER + self.slack.timeout * 2 { 0 } else { failures.saturating_add(1) };
            // With jitter, so that many listeners do not come back at once.
            let wait = (BACKOFF_FIRST * (1 << failures.min(10))).min(BACKOFF_MAX).mul_f64(0.5 + fastrand::f64() / 2.0);
            tracing::warn!("the Slack socket is down, and will be opened again in {wait:.1?}: {why}");
            self.note_gap();
            sleep(wait).await;
        }
    }

    fn note_gap(&self) {
        self.health(|health| {
            if std::mem::take(&mut health.connected) {
                (health.gap_from, health.gap_until) = (Some(health.heard_at), None);
            }
        });
    }

    fn note_connected(&self) {
        // First, so that nobody finds it connected and nothing owed.
        if !self.health(|health| health.connected) {
            self.shared.catch_up.incur();
        }
        let had_gap = self.health(|health| {
            (health.heard_at, health.refused) = (now(), false);
            health.gap_until = health.gap_until.or(health.gap_from.map(|_| now()));
            !std::mem::replace(&mut health.connected, true)
        });
        if had_gap {
            tracing::info!("connected to Slack");
        }
    }

    async fn open(self: &Arc<Self>, overlaps: bool) -> Result<Socket, SlackError> {
        let failed = |why: &str| SlackError::Transient(why.to_owned());
        let link = Arc::clone(self);
        let ticket = tokio::task::spawn_blocking(move || link.slack.ticket())
            .await
            .map_err(|_| failed("the listener is stopping"))??;
        let greeted = timeout(self.slack.timeout, async {
            let mut socket = ticket.connect().await?;
            loop {
                let frame =
                    socket.next().await.and_then(Result::ok).ok_or_else(|| failed("it closed before its greeting"))?;
                match parse(&frame) {
                    Some(hello) if hello["type"] == "hello" => return Ok((socket, hello)),
                    Some(other) if other["type"] == "disconnect" => {
                        return Err(failed(&format!("Slack said {}", other["reason"])));
                    }
                    _ => {}
                }
            }
        });
        let (socket, hello) = greeted.await.map_err(|_| failed("Slack did not greet it in time"))??;
        if hello["num_connections"].as_u64() > Some(1 + u64::from(overlaps)) {
            tracing::warn!(
                "the Slack app has {} connections; any other listener on it takes some of the events",
                hello["num_connections"]
            );
        }
        Ok(socket)
    }

    async fn converse(self: Arc<Self>, mut socket: Socket, ended: oneshot::Sender<Ending>) {
        let (keep_open, mut replaced) = oneshot::channel();
        let (mut pending, mut pings, mut heard) =
            (Some((ended, keep_open)), interval(self.slack.timeout / 2), Instant::now());
        let why = loop {
            // A half-open connection raises no error, so only silence shows it.
            let frame = tokio::select! {
                biased;
                frame = socket.next() => frame,
                _ = &mut replaced => break String::new(),
                () = sleep_until(heard + self.slack.timeout * 2) => break "Slack has fallen silent".to_owned(),
                _ = pings.tick() => match timeout(self.slack.timeout, socket.send(Message::Ping(Default::default()))).await {
                    Ok(Ok(())) => continue,
                    _ => None,
                },
            };
            let Some(Ok(frame)) = frame else { break "the connection was closed".to_owned() };
            self.health(|health| health.heard_at = now());
            match parse(&frame) {
                _ if frame.is_close() => break "Slack closed the connection".to_owned(),
                Some(notice) if notice["type"] == "disconnect" => match notice["reason"].as_str() {
                    Some("link_disabled" | "too_many_websockets") => break format!("Slack said {}", notice["reason"]),
                    _ => drop(pending.take().map(|(ended, keep_open)| ended.send(Ending::Refresh(keep_open)))),
                },
                Some(envelope) => self.answer(&mut socket, envelope).await,
                None => {}
            }
            heard = Instant::now();
        };
        match pending {
            Some((ended, _)) => drop(ended.send(Ending::Lost(why))),
            // It ended before its replacement was there.
            None if !why.is_empty() && matches!(replaced.try_recv(), Err(oneshot::error::TryRecvError::Empty)) => {
                self.note_gap()
            }
            None => {}
        }
        let _ = timeout(CLOSE_TIMEOUT, async {
            let _ = socket.close(None).await;
            // What was already on its way is stored, though it can no longer be acknowledged.
            while let Some(Ok(frame)) = socket.next().await {
                if let Some(envelope) = parse(&frame) {
                    self.answer(&mut socket, envelope).await;
                }
            }
        })
        .await;
    }

    /// An envelope that could not be stored is not acknowledged, so Slack sends it again.
    async fn answer(&self, socket: &mut Socket, mut envelope: Value) {
        let Some(id) = envelope["envelope_id"].as_str().map(str::to_owned) else { return };
        let is_late = envelope["retry_attempt"].as_u64() > Some(0);
        let inbound = Inbound { payload: envelope["payload"].take(), via: Some(&self.token), is_late };
        let Ok(answer) = take(&self.shared, &self.writer, inbound).await else {
            return;
        };
        let mut ack = json!({ "envelope_id": id });
        if let Some(answer) = answer.filter(|_| envelope["accepts_response_payload"] == true) {
            ack["payload"] = answer;
        }
        let _ = timeout(self.slack.timeout, socket.send(Message::text(ack.to_string()))).await;
    }
}

fn parse(frame: &Message) -> Option<Value> {
    if let Message::Text(text) = frame { serde_json::from_str(text).ok().filter(Value::is_object) } else { None }
}
