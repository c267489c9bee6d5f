//! A ticket's directory on the disk: two markers, and beneath them the workspace, which is all that commands can write.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use conduit_flow::{FlowName, sha256_hex};
use conduit_store::{RunId, now, remove_tree};
use serde::{Deserialize, Serialize};

use crate::error::{EngineError, Result, failed_to};
use crate::site::lock_root;

const OWNER_MARKER: &str = ".conductor-owner";
const PROVISIONED_MARKER: &str = ".conductor-provisioned";
const WORKSPACE: &str = "repo";
const NAME_BYTES_MAX: usize = 128;

#[derive(PartialEq, Serialize, Deserialize)]
pub(crate) struct Owner {
    pub flow: FlowName,
    /// Where its tickets come from. Flows of one name are common, since a name defaults to the file's.
    pub scope: Option<String>,
    pub run: RunId,
    /// Its id.
    pub ticket: Option<String>,
}

impl Owner {
    /// A ticket's directory passes from one of its runs to the next, and to nobody else.
    fn yields_to(&self, next: &Owner) -> bool {
        self.flow == next.flow && self.scope == next.scope && (self.ticket == next.ticket || self.run == next.run)
    }

    fn describe(&self) -> String {
        let ticket = self.ticket.as_ref().map(|id| format!(", for the ticket with id {id}")).unwrap_or_default();
        let scope = self.scope.as_ref().map(|scope| format!(" ({scope})")).unwrap_or_default();
        format!("flow {}{scope}{ticket}", self.flow)
    }
}

pub(crate) struct Plot(pub PathBuf);

/// Identifiers that differ give names that differ, and none leads out of the root.
pub(super) fn name_for(identifier: &str) -> String {
    let is_safe = |c: char| c.is_ascii_alphanumeric() || "._-".contains(c);
    let mut name: String = identifier.chars().take(NAME_BYTES_MAX).map(|c| if is_safe(c) { c } else { '_' }).collect();
    if name.starts_with('.') {
        name.replace_range(..1, "_");
    }
    if name == identifier && !name.is_empty() { name } else { format!("{name}--{}", &sha256_hex(identifier)[..16]) }
}

impl Plot {
    /// The one that `workspace` is in, if it is in one that has an owner.
    pub fn around(workspace: &Path) -> Option<Self> {
        let plot = Self(workspace.parent().filter(|_| workspace.ends_with(WORKSPACE))?.to_owned());
        plot.owner().map(|_| plot)
    }

    pub fn workspace(&self) -> PathBuf {
        self.0.join(WORKSPACE)
    }

    pub fn owner(&self) -> Option<Owner> {
        let text = fs::read(self.0.join(OWNER_MARKER)).ok().filter(|_| !self.0.is_symlink())?;
        serde_json::from_slice(&text).ok()
    }

    pub fn is_provisioned(&self) -> bool {
        self.0.join(PROVISIONED_MARKER).exists() && self.workspace().is_dir()
    }

    pub fn mark_provisioned(&self) -> Result<()> {
        fs::write(self.0.join(PROVISIONED_MARKER), "").map_err(failed_to("write in", &self.0))
    }

    /// Keeps out every other run, of any home, until the file is dropped.
    pub fn lock(&self) -> Result<File> {
        lock_root(&self.0)
    }

    /// Makes it `owner`'s. Unless it is then provisioned, its workspace is empty.
    pub fn claim(&self, owner: &Owner) -> Result<File> {
        let failed = || failed_to("prepare", &self.0);
        match self.owner() {
            Some(other) if !other.yields_to(owner) => {
                return Err(EngineError::WorkspaceOwned(self.0.clone(), other.describe()));
            }
            Some(_) => {}
            None if !self.0.is_symlink() && self.0.join(OWNER_MARKER).symlink_metadata().is_ok() => {
                let other = format!("whoever wrote its {OWNER_MARKER}, which Conduit cannot read");
                return Err(EngineError::WorkspaceOwned(self.0.clone(), other));
            }
            None => self.take_over().map_err(failed())?,
        }
        let lock = self.lock()?;
        if self.owner().as_ref() != Some(owner) {
            self.write_owner(owner).map_err(failed())?;
        }
        if !self.is_provisioned() {
            self.clear().and_then(|()| fs::create_dir(self.workspace())).map_err(failed())?;
        }
        Ok(lock)
    }

    /// By a rename, since a marker that cannot be read makes the directory somebody else's.
    fn write_owner(&self, owner: &Owner) -> io::Result<()> {
        let draft = self.0.join(OWNER_MARKER).with_extension("new");
        fs::write(&draft, serde_json::to_string(owner)? + "\n")?;
        fs::rename(draft, self.0.join(OWNER_MARKER))
    }

    /// Of a directory that has no owner, nothing is deleted: a checkout is kept, and anything else is moved aside.
    fn take_over(&self) -> io::Result<()> {
        let beside = |suffix: &str| PathBuf::from(format!("{}+{suffix}", self.0.display()));
        let (moving, is_checkout) = (beside("moving"), |dir: &Path| dir.join(".git").exists());
        let is_empty = || fs::read_dir(&self.0).is_ok_and(|mut entries| entries.next().is_none());
        if is_checkout(&self.0) && !self.0.is_symlink() {
            fs::rename(&self.0, &moving)?;
        } else if self.0.is_symlink() || (self.0.exists() && !is_empty() && !is_checkout(&self.workspace())) {
            let aside = beside(&now().to_string());
            tracing::warn!("{} is not Conduit's, and is moved to {}", self.0.display(), aside.display());
            fs::rename(&self.0, aside)?;
        }
        fs::create_dir_all(&self.0)?;
        if moving.exists() {
            fs::rename(moving, self.workspace())?;
        }
        if !is_checkout(&self.workspace()) {
            return Ok(());
        }
        tracing::warn!("the checkout in {} is adopted, and will be removed when its ticket ends", self.0.display());
        fs::write(self.0.join(PROVISIONED_MARKER), "")
    }

    /// The marker goes first, so that what a crash leaves is not taken for a workspace.
    fn clear(&self) -> io::Result<()> {
        match fs::remove_file(self.0.join(PROVISIONED_MARKER)) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error),
            _ => remove_tree(&self.workspace()),
        }
    }

    pub fn remove(&self) -> Result<()> {
        self.clear().and_then(|()| remove_tree(&self.0)).map_err(failed_to("remove", &self.0))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_is_one_safe_component_and_its_identifiers_own() {
        assert_eq!(name_for("ENG-12.a_b"), "ENG-12.a_b");
        let long = "x".repeat(300);
        let odd = ["", ".", "..", "../x", "a/b", "a#b", "a_b", "é", "ü", &long, &long[1..]];
        let names: std::collections::HashSet<String> = odd.map(name_for).into();
        assert_eq!(names.len(), odd.len());
        assert!(names.iter().all(|it| (1..200).contains(&it.len()) && !it.contains('/') && !it.starts_with('.')));
    }
}
