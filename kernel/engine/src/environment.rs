use std::collections::BTreeMap;

/// The service's variables: this process's own, and the secrets that were handed to it instead of being inherited.
#[derive(Clone, Default, serde::Serialize, serde::Deserialize)]
pub struct Environment(pub BTreeMap<String, String>);

impl Environment {
    pub fn get(&self, name: &str) -> Option<String> {
        self.0.get(name).cloned().or_else(|| std::env::var(name).ok())
    }

    /// A blank secret counts as unset.
    pub fn secret(&self, name: &str) -> Option<String> {
        self.get(name).filter(|secret| !secret.trim().is_empty())
    }
}
