//! Retention's work on the file system. Under the write lock things are only renamed into the trash; deleting them, which
//! can take long, comes afterwards.

use std::fs::{self, Metadata};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use conduit_store::{Home, Millis, ProcessLock, RunId, Store, remove_tree};
use walkdir::WalkDir;

use crate::error::Result;

pub(super) struct Files<'a> {
    home: &'a Home,
    /// Of runs and caches when they were measured, less what has been deleted since.
    pub bytes: u64,
}

/// Follows no link.
fn walk(root: &Path) -> impl Iterator<Item = Metadata> {
    WalkDir::new(root).follow_root_links(false).into_iter().flatten().filter_map(|entry| entry.metadata().ok())
}

fn size(root: &Path) -> u64 {
    walk(root).map(|found| found.blocks() * 512).sum()
}

fn entries(dir: &Path) -> impl Iterator<Item = fs::DirEntry> + use<> {
    fs::read_dir(dir).into_iter().flatten().flatten()
}

impl<'a> Files<'a> {
    pub fn new(home: &'a Home) -> Self {
        // A failure is reported by the first thing that cannot be moved there.
        let _ = fs::create_dir(home.trash());
        Self { home, bytes: 0 }
    }

    pub fn measure(&mut self) {
        self.bytes = [self.home.runs(), self.home.caches(), self.home.mirrors()].iter().map(|dir| size(dir)).sum();
    }

    pub fn holds(&self, path: &Path) -> bool {
        path.starts_with(self.home.runs())
    }

    fn place_in_trash(&self) -> PathBuf {
        self.home.trash().join(uuid::Uuid::new_v4().to_string())
    }

    fn discard(&self, path: &Path) {
        if let Err(error) = fs::rename(path, self.place_in_trash()) {
            tracing::warn!("{} cannot be pruned: {error}", path.display());
        }
    }

    /// False if a process still has the run.
    pub fn drop_run(&self, id: &RunId) -> bool {
        let moved = ProcessLock::move_if_free(&self.home.run(id).driver_lock(), &self.place_in_trash());
        moved.inspect_err(|error| tracing::warn!(run = %id, "it cannot be pruned: {error}")).unwrap_or(false)
    }

    /// What a run that goes on has left behind by `until`. Only of one at rest is it known that the rest is not needed.
    pub fn drop_older(&self, id: &RunId, until: Millis, is_at_rest: bool) {
        let dir = self.home.run(id);
        let begun_at = |entry: &fs::DirEntry| entry.file_name().to_str()?.split('-').next()?.parse::<Millis>().ok();
        let dated = entries(&dir.logs()).chain(entries(&dir.displaced()));
        dated.filter(|it| begun_at(it).is_some_and(|at| at <= until)).for_each(|it| self.discard(&it.path()));
        if is_at_rest {
            let spare =
                [dir.outgoing(), dir.replies(), dir.tmp(), dir.scratch()].into_iter().flat_map(|dir| entries(&dir));
            let is_old = |entry: &fs::DirEntry| entry.metadata().is_ok_and(|it| it.mtime() < until / 1000);
            spare.filter(is_old).for_each(|it| self.discard(&it.path()));
        }
    }

    /// Those in which nothing has changed since `until`, and whose flow has no run under way. Mirrors count too.
    pub fn drop_caches(&mut self, store: &mut Store, until: Millis) -> Result<()> {
        for cache in entries(&self.home.caches()).filter(|it| walk(&it.path()).all(|it| it.mtime() * 1000 <= until)) {
            store.write(|tx| -> Result<()> {
                if !tx.runs_leased()?.iter().any(|run| cache.file_name() == run.flow.as_str()) {
                    self.discard(&cache.path());
                }
                Ok(())
            })?;
        }
        // Whoever uses a mirror locks its directory and sets its date.
        for mirror in entries(&self.home.mirrors()).map(|entry| entry.path()) {
            let held = fs::File::open(&mirror).ok().filter(|dir| dir.try_lock().is_ok());
            if held.as_ref().and_then(|dir| dir.metadata().ok()).is_some_and(|it| it.mtime() * 1000 <= until) {
                self.discard(&mirror);
            }
        }
        self.empty_trash();
        Ok(())
    }

    /// What cannot be deleted is tried again the next time.
    pub fn empty_trash(&mut self) {
        for entry in entries(&self.home.trash()) {
            let path = entry.path();
            let bytes = if self.bytes > 0 { size(&path) } else { 0 };
            let is_dir = entry.file_type().is_ok_and(|kind| kind.is_dir());
            match if is_dir { remove_tree(&path) } else { fs::remove_file(&path) } {
                Ok(()) => self.bytes = self.bytes.saturating_sub(bytes),
                Err(error) => tracing::warn!("{} cannot be deleted: {error}", path.display()),
            }
        }
    }
}
