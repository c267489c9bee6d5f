//! A `provider` block: checked when the flow is loaded, and read when the tracker is opened.

use conduit_engine::Environment;
use conduit_engine::tracker::TrackerFault;
use conduit_flow::{Objection, TrackerAccess, is_private_url};
use serde_json::{Map, Value};

const URL_FIX: &str = "write it like `https://tracker.example.com`";

pub struct Settings<'a> {
    pub access: &'a TrackerAccess,
    pub environment: &'a Environment,
}

impl Settings<'_> {
    /// As it is written, or from its variable.
    pub fn optional(&self, key: &str) -> Option<String> {
        match self.access.variable(key) {
            Some(variable) => self.environment.secret(variable),
            None => Some(self.access.provider.get(key)?.as_str()?.trim().to_owned()),
        }
    }

    pub fn required(&self, key: &str) -> Result<String, TrackerFault> {
        let lack = || match self.access.variable(key) {
            Some(variable) => format!("{variable} is not set; the tracker's `{key}` comes from it"),
            None => format!("the tracker's `provider` has no `{key}`"),
        };
        self.optional(key).ok_or_else(|| TrackerFault::Misconfigured(lack()))
    }

    pub fn url(&self, key: &str, default: Option<&str>) -> Result<String, TrackerFault> {
        let url = match default {
            Some(default) if !self.access.provider.contains_key(key) => default.to_owned(),
            _ => self.required(key)?,
        };
        let unfit = || TrackerFault::Misconfigured(format!("the tracker's `{key}` is not an https URL; {URL_FIX}"));
        Some(url).filter(|url| is_private_url(url)).ok_or_else(unfit)
    }
}

pub fn objection(key: &'static str, problem: impl Into<String>, fix: &str) -> Objection {
    Objection { at: vec![key], problem: problem.into(), fix: fix.to_owned() }
}

pub fn written<'a>(provider: &'a Map<String, Value>, key: &str) -> Option<&'a str> {
    Some(provider.get(key)?.as_str()?.trim()).filter(|text| !text.is_empty())
}

/// One that comes from the environment is checked when it is read.
pub fn vet_url(provider: &Map<String, Value>, key: &'static str, may_be_variable: bool) -> Result<(), Objection> {
    match written(provider, key) {
        Some(url) if !(is_private_url(url) || (may_be_variable && url.starts_with('$'))) => {
            Err(objection(key, format!("`{key}` must be an https URL without a password"), URL_FIX))
        }
        _ => Ok(()),
    }
}
