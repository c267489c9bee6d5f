//! Drives runs, and holds the operations on them that every front end shares.
//!
//! The core is free of processes, files and clocks: [`planner`] decides, [`moves`] changes the [`board`], and [`pass`]
//! stores each step in one transaction. [`driver`] and what it calls connect that core to the machine.

mod admit;
mod announce;
pub mod asks;
mod asset;
mod attach;
mod board;
mod booking;
mod claiming;
mod consulting;
pub mod control;
pub mod cost_budget;
mod dealing;
pub mod dispatch;
mod driver;
mod environment;
mod error;
mod fitness;
mod flusher;
pub mod forge;
pub mod harness;
mod input;
mod lease;
mod ledger;
mod logs;
mod moves;
mod news;
mod pace;
mod pass;
mod planner;
pub mod plots;
mod provider;
mod reach;
mod regions;
mod releasing;
pub mod report;
pub mod restoring;
pub mod retention;
mod routing;
pub mod services;
mod setbacks;
mod sifting;
mod sighting;
#[cfg(test)]
mod simulation;
mod site;
mod slots;
mod station;
mod survivors;
pub mod ticketing;
pub mod tracker;
mod verify;
mod visit;
pub mod whereabouts;
mod workspace;

pub use admit::{Admission, Admitted, Arrival, Subject, admit, announce_queued};
pub use announce::LOG_CHANNEL;
pub use attach::{Launch, Start};
pub use driver::{Driven, Kernel, Progress};
pub use environment::{Environment, UnreadableSecret, own_secrets, secrets_passed_on};
pub use error::{EngineError, Refusal};
pub use fitness::{check_flow, missing_programs, search_path};
pub use pace::Bucket;
pub use services::Fetcher;
