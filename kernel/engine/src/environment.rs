//! Variables, and the three places that a secret can come from.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use conduit_flow::{EnvValue, Flow, read_text};

/// Where systemd puts what the unit's `LoadCredential` names.
const CREDENTIALS_VARIABLE: &str = "CREDENTIALS_DIRECTORY";
/// What systemd puts before the name of each file in a directory that is loaded as the credential `secrets`.
const CREDENTIAL_PREFIX: &str = "secrets_";

/// The service's variables: this process's own, and the secrets that were handed to it instead of being inherited.
#[derive(Clone, Default, serde::Serialize, serde::Deserialize)]
pub struct Environment(pub BTreeMap<String, String>);

#[derive(Debug, thiserror::Error)]
#[error("the secret {name} cannot be read from {path}: {cause}")]
pub struct UnreadableSecret {
    name: String,
    path: PathBuf,
    cause: std::io::Error,
}

impl Environment {
    /// The secrets of these names that are set, read now.
    pub fn holding<'a>(&self, names: impl IntoIterator<Item = &'a str>) -> Self {
        let found = names.into_iter().filter_map(|name| Some((name.to_owned(), self.secret(name)?)));
        Self(found.chain(self.0.clone()).collect())
    }

    pub fn get(&self, name: &str) -> Option<String> {
        self.0.get(name).cloned().or_else(|| std::env::var(name).ok())
    }

    /// From the variable, or else the file that `NAME_FILE` names, or else a systemd credential. A blank one is unset.
    pub fn try_secret(&self, name: &str) -> Result<Option<String>, UnreadableSecret> {
        let trimmed = |text: String| Some(text.trim().to_owned()).filter(|secret| !secret.is_empty());
        if let Some(secret) = self.get(name).and_then(trimmed) {
            return Ok(Some(secret));
        }
        let Some(path) = self.named_file(name).or_else(|| self.credential(name)) else { return Ok(None) };
        let text = read_text(&path).map_err(|cause| UnreadableSecret { name: name.to_owned(), path, cause })?;
        Ok(trimmed(text))
    }

    pub fn secret(&self, name: &str) -> Option<String> {
        self.try_secret(name).inspect_err(|error| tracing::error!("{error}")).ok().flatten()
    }

    /// What `worker.env` passes on, which may be blank or padded.
    pub(crate) fn passed_on(&self, name: &str) -> Option<String> {
        let inherited = std::env::var(name).ok();
        inherited.clone().filter(|value| !value.is_empty()).or_else(|| self.secret(name)).or(inherited)
    }

    pub(crate) fn values_of(&self, variables: &BTreeMap<String, EnvValue>) -> impl Iterator<Item = (String, String)> {
        variables.iter().filter_map(|(name, value)| match value {
            EnvValue::Literal(text) => Some((name.clone(), text.clone())),
            EnvValue::From(source) => Some((name.clone(), self.passed_on(source)?)),
        })
    }

    /// The real paths of the files and directories that hold secrets, as far as `flow` and this environment name them.
    pub fn secret_places(&self, flow: &Flow) -> BTreeSet<PathBuf> {
        let names = own_secrets(flow).chain(secrets_passed_on(flow)).chain(self.0.keys().map(String::as_str));
        let places = names.filter_map(|name| self.named_file(name)).chain(self.path_in(CREDENTIALS_VARIABLE));
        places.filter_map(|path| path.canonicalize().ok()).collect()
    }

    /// The files that any `…_FILE` variable names, since one may be the secret of a flow that is not known here. Left out
    /// are certificates, and the variables that `flow` passes on.
    pub fn other_files(&self, flow: &Flow) -> impl Iterator<Item = PathBuf> {
        let is_open =
            move |name: &str| name.ends_with("CERT_FILE") || secrets_passed_on(flow).any(|passed| passed == name);
        let names = std::env::vars_os().filter_map(|(name, _)| name.into_string().ok());
        let names = names.filter(move |name| name.ends_with("_FILE") && !is_open(name));
        names.filter_map(|name| self.path_in(&name)?.canonicalize().ok()).filter(|path| path.is_file())
    }

    fn path_in(&self, variable: &str) -> Option<PathBuf> {
        self.get(variable).filter(|path| !path.is_empty()).map(PathBuf::from)
    }

    fn named_file(&self, name: &str) -> Option<PathBuf> {
        self.path_in(&format!("{name}_FILE"))
    }

    fn credential(&self, name: &str) -> Option<PathBuf> {
        let dir = self.path_in(CREDENTIALS_VARIABLE)?;
        [dir.join(name), dir.join(format!("{CREDENTIAL_PREFIX}{name}"))].into_iter().find(|path| path.exists())
    }
}

/// The names of the secrets that Conduit itself uses for a flow.
pub fn own_secrets(flow: &Flow) -> impl Iterator<Item = &str> {
    flow.own_secrets()
}

/// The names of the variables that the flow's commands are given.
pub fn secrets_passed_on(flow: &Flow) -> impl Iterator<Item = &str> {
    let all = flow.stations.iter().filter_map(|station| station.work.env()).chain([&flow.provision.env]);
    all.flat_map(BTreeMap::values).filter_map(|value| match value {
        EnvValue::From(name) => Some(name.as_str()),
        EnvValue::Literal(_) => None,
    })
}
