//! The one way out: takes messages from the outbox to their channels, each exactly once or not at all.

mod channel;
mod courier;
mod sender;

pub use channel::{Channels, EGRESS_KINDS, Mode, printable};
pub use courier::Courier;
