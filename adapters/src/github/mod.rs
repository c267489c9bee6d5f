//! GitHub's API.

mod client;
mod comments;
mod credentials;
mod deliveries;
mod pages;
mod wire;

pub use client::{API_URL_DEFAULT, GitHub, Repo};
pub(crate) use comments::comment_text;
pub use credentials::{App, Credentials};
pub use deliveries::{Attempt, Delivery, Hook, Page};
