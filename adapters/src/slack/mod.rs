//! Slack: its Web API, its files, what it sends us, and the socket that it may send it on.

mod api;
mod files;
pub mod inbound;
mod messages;
mod render;
pub mod socket;

pub use api::{Identity, Slack, SlackError};
pub use files::Share;
pub use messages::{Post, is_channel_id};
pub use render::part_count;

pub const KIND: &str = "slack";
pub const TOKEN_VARIABLE: &str = "SLACK_BOT_TOKEN";
pub const TIMEOUT_VARIABLE: &str = "SLACK_FETCH_TIMEOUT_MS";
pub const BASE_URL_VARIABLE: &str = "SLACK_API_BASE_URL";
