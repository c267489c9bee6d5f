//! The layout of the directory that holds all state.

use std::fs::{DirBuilder, File};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use conduit_flow::FlowName;

use crate::database::{StoreError, at};
use crate::ids::RunId;
use crate::lock::open_lock_file;

#[derive(Clone, Debug)]
pub struct Home(PathBuf);

impl Home {
    pub fn create(path: &Path) -> Result<Self, StoreError> {
        DirBuilder::new().recursive(true).mode(0o700).create(path.join("runs")).map_err(at(path))?;
        path.canonicalize().map(Self).map_err(at(path))
    }

    /// `None` where nothing has been stored yet.
    pub fn find(path: &Path) -> Result<Option<Self>, StoreError> {
        let used = Self(path.to_owned()).state_file().try_exists().map_err(at(path))?;
        used.then(|| path.canonicalize().map(Self).map_err(at(path))).transpose()
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    pub(crate) fn state_file(&self) -> PathBuf {
        self.0.join("conduit.sqlite")
    }

    pub(crate) fn journal_file(&self) -> PathBuf {
        self.0.join("journal.sqlite")
    }

    pub fn listener_lock(&self) -> PathBuf {
        self.0.join("listener.lock")
    }

    /// How to reach the listener.
    pub fn listener_card(&self) -> PathBuf {
        self.0.join("listener.json")
    }

    pub fn cache(&self, flow: &FlowName, variable: &str) -> PathBuf {
        self.caches().join(flow.as_str()).join(variable)
    }

    /// Has a directory for each flow.
    pub fn caches(&self) -> PathBuf {
        self.0.join("caches")
    }

    /// Has a bare repository for each that has been fetched from a forge.
    pub fn mirrors(&self) -> PathBuf {
        self.0.join("mirrors")
    }

    pub fn runs(&self) -> PathBuf {
        self.0.join("runs")
    }

    /// What retention has taken out of use, and has yet to delete.
    pub fn trash(&self) -> PathBuf {
        self.0.join("trash")
    }

    /// Waits until nothing else is pruning or backing up, and keeps it so until the file is dropped.
    pub fn lock_upkeep(&self) -> Result<File, StoreError> {
        let path = self.0.join("upkeep.lock");
        let file = open_lock_file(&path)?;
        file.lock().map(|()| file).map_err(at(&path))
    }

    pub fn run(&self, id: &RunId) -> RunDir {
        RunDir(self.runs().join(id.as_str()))
    }
}

#[derive(Clone, Debug)]
pub struct RunDir(PathBuf);

impl RunDir {
    pub fn path(&self) -> &Path {
        &self.0
    }

    pub fn driver_lock(&self) -> PathBuf {
        self.0.join("driver.lock")
    }

    pub fn workspace(&self) -> PathBuf {
        self.0.join("work")
    }

    pub fn tmp(&self) -> PathBuf {
        self.0.join("tmp")
    }

    /// Has a directory for each agent, in place of `tmp` and `cache`.
    pub fn scratch(&self) -> PathBuf {
        self.0.join("scratch")
    }

    pub fn cache(&self) -> PathBuf {
        self.0.join("cache")
    }

    /// Files that the kernel hands to commands, which they cannot change.
    pub fn inbox(&self) -> PathBuf {
        self.0.join("inbox")
    }

    /// Copies of the files that are owed to a channel.
    pub fn outgoing(&self) -> PathBuf {
        self.0.join("outgoing")
    }

    /// Models' replies, from when they arrive until what came of them has been stored.
    pub fn replies(&self) -> PathBuf {
        self.0.join("replies")
    }

    pub fn logs(&self) -> PathBuf {
        self.0.join("logs")
    }

    /// Where something that took the place of a project entry is put, so that restoring the link destroys nothing.
    pub fn displaced(&self) -> PathBuf {
        self.0.join("displaced")
    }
}
