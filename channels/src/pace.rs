//! Keeps calls within each channel's limits.

use conduit_engine::Bucket;
use conduit_flow::Transport;

pub(crate) fn one_way_bucket(transport: &Transport, target: &str) -> Bucket {
    match transport {
        Transport::Webhook { .. } | Transport::Api(_) => Bucket::new(&format!("webhook/{target}"), 6_000, 100),
        Transport::Email { .. } => Bucket::new(&format!("email/{target}"), 60, 10),
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Call {
    Post,
    Upload,
    Edit,
    Lookup,
}

impl Call {
    /// Posts are limited in each channel, and everything else over the whole workspace.
    pub fn bucket(self, channel: &str) -> Bucket {
        match self {
            Call::Post => Bucket::new(&format!("post/{channel}"), 60, 3),
            Call::Upload => Bucket::new("upload", 60, 5),
            Call::Edit => Bucket::new("edit", 45, 5),
            Call::Lookup => Bucket::new("lookup", 45, 10),
        }
    }
}
