//! The one way out: takes messages from the outbox to their channels, each exactly once or not at all.

mod channel;
mod courier;
mod pace;
mod sender;
mod upload;

pub use channel::{Channels, EGRESS_KINDS, Mode, fetcher, printable};
pub use courier::Courier;
