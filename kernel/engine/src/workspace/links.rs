//! The project as a linked workspace shows it: a link for each entry, and real directories on the way to what the run
//! writes.

use std::collections::{BTreeSet, HashSet};
use std::fs;
use std::io;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use super::Workspace;
use super::beneath::path_of;

#[derive(Default)]
pub(super) struct Links {
    /// The project's directories that are real in the workspace, parents first.
    opened: BTreeSet<PathBuf>,
    /// What is checked before each command.
    linked: BTreeSet<PathBuf>,
    /// The run's own paths.
    released: HashSet<PathBuf>,
}

impl Links {
    /// Makes `dir` and its parents real. Their entries are linked by the next [`Links::restore`].
    pub fn open(&mut self, space: &Workspace, dir: &Path) -> io::Result<()> {
        for dir in dir.ancestors().collect::<Vec<_>>().into_iter().rev() {
            if self.released.contains(dir) {
                break;
            }
            if self.opened.contains(dir) {
                continue;
            }
            let Ok(entries) = space.project.open(dir).and_then(|found| fs::read_dir(path_of(&found))) else { break };
            self.linked.remove(dir);
            self.opened.insert(dir.to_owned());
            for entry in entries {
                let path = dir.join(entry?.file_name());
                if path != Path::new(".git") && !self.released.contains(&path) {
                    self.linked.insert(path);
                }
            }
        }
        Ok(())
    }

    pub fn has(&self, path: &Path) -> bool {
        self.linked.contains(path)
    }

    /// Lets the run put something of its own at `path`.
    pub fn release(&mut self, space: &Workspace, path: &Path) -> io::Result<()> {
        self.open(space, path.parent().unwrap_or(Path::new("")))?;
        self.released.insert(path.to_owned());
        for known in [&mut self.linked, &mut self.opened] {
            let beneath = known.range(path.to_owned()..).take_while(|known| known.starts_with(path));
            beneath.cloned().collect::<Vec<_>>().iter().for_each(|gone| _ = known.remove(gone));
        }
        Ok(())
    }

    /// Puts back whatever a command has removed or replaced, so that none can swap a script that a later one runs.
    pub fn restore(&self, space: &Workspace) -> io::Result<()> {
        for dir in self.opened.iter().skip(1) {
            let entry = space.own.entry(dir)?;
            if !entry.kind().is_some_and(|kind| kind.is_dir()) {
                space.vacate(dir, &entry)?;
                fs::create_dir(&entry.path)?;
            }
        }
        for path in self.linked.iter().filter(|path| !space.links_to_project(path)) {
            let entry = space.own.entry(path)?;
            space.vacate(path, &entry)?;
            symlink(space.project.path.join(path), &entry.path)?;
        }
        Ok(())
    }

    /// Removes the links to entries that the project has lost since an earlier pass.
    pub fn prune(&self, space: &Workspace) -> io::Result<()> {
        for dir in &self.opened {
            let listed = space.own.open(dir)?;
            for entry in fs::read_dir(path_of(&listed))? {
                let entry = entry?;
                let path = dir.join(entry.file_name());
                if !self.linked.contains(&path) && space.links_to_project(&path) {
                    fs::remove_file(entry.path())?;
                }
            }
        }
        Ok(())
    }
}
