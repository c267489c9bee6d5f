//! Opening a Socket Mode connection.

use reqwest::{StatusCode, Upgraded, Url, header};
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::handshake::{client::generate_key, derive_accept_key};
use tokio_tungstenite::tungstenite::protocol::{Role, WebSocketConfig};

use super::api::{Result, Slack, SlackError, failure, field};

const FRAME_BYTES_MAX: usize = 4 << 20;

pub type Socket = WebSocketStream<Upgraded>;

/// Holds a ticket, so it is never shown.
pub struct Ticket(Url);

impl Slack {
    /// Needs an app token. Each ticket is good for one connection.
    pub fn ticket(&self) -> Result<Ticket> {
        const METHOD: &str = "apps.connections.open";
        let url = field(&self.call(METHOD, &[])?, METHOD, "url")?.replacen("ws", "http", 1);
        let url = Url::parse(&url).ok().filter(|url| self.trusts(url));
        url.map(Ticket).ok_or_else(|| SlackError::Permanent(format!("{METHOD} named a host that is not Slack's")))
    }
}

impl Ticket {
    /// The HTTP client makes the handshake, so that TLS and `HTTPS_PROXY` work as they do for every other call.
    pub async fn connect(self) -> Result<Socket> {
        let (key, failed) = (generate_key(), |error| failure("the socket's handshake", error));
        let request = crate::async_client(self.0.as_str()).map_err(failed)?.get(self.0);
        let request = request.header(header::CONNECTION, "Upgrade").header(header::UPGRADE, "websocket");
        let request = request.header(header::SEC_WEBSOCKET_VERSION, "13").header(header::SEC_WEBSOCKET_KEY, &key);
        let response = request.send().await.map_err(failed)?;
        let accepts = response
            .headers()
            .get(header::SEC_WEBSOCKET_ACCEPT)
            .is_some_and(|it| *it == derive_accept_key(key.as_bytes()));
        if response.status() != StatusCode::SWITCHING_PROTOCOLS || !accepts {
            return Err(SlackError::Transient(format!(
                "the socket's handshake was answered with {}",
                response.status()
            )));
        }
        let config = WebSocketConfig::default().max_message_size(Some(FRAME_BYTES_MAX));
        Ok(WebSocketStream::from_raw_socket(response.upgrade().await.map_err(failed)?, Role::Client, Some(config))
            .await)
    }
}
