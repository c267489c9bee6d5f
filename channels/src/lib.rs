//! The one way out: takes messages from the outbox to their channels, each exactly once or not at all.

mod channel;
mod courier;
mod errand;
mod forge;
mod notice;
mod offline;
mod one_way;
mod pace;
mod route;
mod sender;
mod ticket;
mod upload;

pub use channel::{Channels, EGRESS_KINDS, Mode, fetcher, printable};
pub use courier::Courier;
pub use offline::tracker_opener;
pub use route::{Lack, check_address};
