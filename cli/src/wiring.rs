//! The adapters that this binary has, as the loader and the kernel are given them.

use std::sync::Arc;

use conduit_adapters::{agents, formats, models, webhook};
use conduit_channels::{EGRESS_KINDS, Mode, check_address, fetcher};
use conduit_engine::services::Services;
use conduit_flow::Vendors;

pub const VENDORS: Vendors = Vendors {
    signature_schemes: webhook::SCHEMES,
    egress_kinds: EGRESS_KINDS,
    check_address,
    model_protocols: models::PROTOCOLS,
    harnesses: agents::KINDS,
    trackers: &[],
    formats: formats::FORMATS,
};

pub fn services() -> Services {
    Services {
        fetcher: fetcher(Mode::Live),
        models: Arc::new(models::HttpModels::default()),
        harnesses: agents::find,
        trackers: |access, _| Err(conduit_engine::tracker::TrackerFault::Misconfigured(format!("no {}", access.kind))),
        formatter: formats::format,
    }
}
