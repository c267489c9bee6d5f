//! The flow language: text in, a validated [`Flow`] or every [`Problem`] out.
//!
//! Nothing here runs anything, and nothing after the loader sees YAML.

mod binding;
mod conversation;
mod cursor;
pub mod explain;
pub mod json;
mod load;
mod manifest;
mod model;
mod names;
mod problem;
mod source;
mod template;
mod yaml;

pub use binding::*;
pub use conversation::*;
pub use load::{Vendors, load, restore};
pub use manifest::{Manifest, is_manifest};
pub use model::*;
pub use names::{BadName, FlowName, RelPath, StationId, sha256_hex};
pub use problem::{Code, Problem, Rejected};
pub use source::{Source, decode_text};
pub use template::Template;
