//! The flow language: text in, a validated [`Flow`] or every [`Problem`] out.
//!
//! Nothing here runs anything, and nothing after the loader sees YAML.

mod agent;
mod binding;
mod builtin;
mod cadence;
mod conversation;
mod cursor;
pub mod editor_schema;
pub mod explain;
mod harness;
pub mod json;
mod load;
mod manifest;
mod mermaid;
mod model;
mod money;
mod names;
mod predicate;
mod problem;
mod providers;
mod provision;
mod retention;
mod routing;
mod schema;
mod source;
mod state;
mod template;
mod ticket;
mod tracker;
mod work;
mod yaml;

pub use agent::*;
pub use binding::*;
pub use builtin::*;
pub use cadence::*;
pub use conversation::*;
pub use harness::*;
pub use load::{Vendors, load, load_under, restore};
pub use manifest::{Manifest, find_manifest};
pub use model::*;
pub use money::{Charge, Limit, Usd};
pub use names::{BadName, FlowName, RelPath, StationId, sha256_hex};
pub use predicate::{Holds, Predicate};
pub use problem::{Code, Problem, Rejected};
pub use providers::{DEFAULT_PROVIDER, ModelSettings, Price, Protocol, Provider, TokenPrices};
pub use provision::*;
pub use retention::*;
pub use routing::*;
pub use schema::Schema;
pub use source::{Source, decode_text, read_text, without_front_matter};
pub use state::*;
pub use template::{Template, UNTRUSTED_MARK, as_text, delimited, without_delimiters};
pub use ticket::*;
pub use tracker::*;
pub use work::*;
