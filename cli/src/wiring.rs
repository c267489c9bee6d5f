//! The adapters that this binary has, as the loader and the kernel are given them.

use std::sync::Arc;

use conduit_adapters::{agents, forges, formats, models, trackers, webhook};
use conduit_channels::{EGRESS_KINDS, Mode, check_address, fetcher};
use conduit_engine::services::Services;
use conduit_flow::Vendors;

pub const VENDORS: Vendors = Vendors {
    signature_schemes: webhook::SCHEMES,
    egress_kinds: EGRESS_KINDS,
    check_address,
    model_protocols: models::PROTOCOLS,
    harnesses: agents::KINDS,
    trackers: trackers::KINDS,
    formats: formats::FORMATS,
};

pub fn services() -> Services {
    Services {
        fetcher: fetcher(Mode::Live),
        models: Arc::new(models::HttpModels::default()),
        harnesses: agents::find,
        trackers: trackers::open,
        forges: forges::FORGES,
        formatter: formats::format,
    }
}
