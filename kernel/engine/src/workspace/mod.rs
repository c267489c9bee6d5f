//! The directory that a run works in, and the only code through which the kernel touches it.

mod beneath;
mod checkout;
mod digest;
mod links;
mod owned;

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};

use conduit_flow::WorkspaceMode;
use conduit_store::now;

use crate::site::Site;
use beneath::{Beneath, Entry, copy_tree};
pub(crate) use beneath::{escapes, path_of};
pub(crate) use digest::Flush;
use links::Links;
pub(crate) use owned::{open_exactly, replace_file};

pub(crate) struct Workspace {
    mode: WorkspaceMode,
    own: Beneath,
    project: Beneath,
    home: PathBuf,
    displaced: PathBuf,
    displaced_count: AtomicU32,
    /// Absent unless the mode is `Linked`.
    links: Option<Mutex<Links>>,
    /// Read from the project, whatever the workspace has there.
    pinned: Vec<PathBuf>,
}

impl Workspace {
    pub fn new(site: &Site) -> io::Result<Self> {
        let space = Self {
            mode: site.mode,
            own: Beneath::new(&site.workspace)?,
            project: Beneath::new(&site.project_root)?,
            home: site.home.path().to_owned(),
            displaced: site.dir.displaced(),
            displaced_count: AtomicU32::new(0),
            pinned: Vec::new(),
            links: (site.mode == WorkspaceMode::Linked).then(Mutex::default),
        };
        space.with_links(|links| links.open(&space, Path::new("")))?;
        Ok(space)
    }

    fn with_links(&self, work: impl FnOnce(&mut MutexGuard<Links>) -> io::Result<()>) -> io::Result<()> {
        self.links.as_ref().map_or(Ok(()), |links| work(&mut links.lock().unwrap_or_else(PoisonError::into_inner)))
    }

    /// Declares that the run will write `path`, so that it is not linked to the project.
    pub fn declare(&self, path: &Path) -> io::Result<()> {
        self.with_links(|links| links.release(self, path))
    }

    /// Declares that commands will start in `dir`, so that they can write there.
    pub fn declare_dir(&self, dir: &Path) -> io::Result<()> {
        self.with_links(|links| links.open(self, dir))
    }

    pub fn restore_links(&self) -> io::Result<()> {
        self.with_links(|links| links.restore(self))
    }

    pub fn prune_links(&self) -> io::Result<()> {
        self.with_links(|links| links.prune(self))
    }

    fn links_to_project(&self, path: &Path) -> bool {
        let target = || fs::read_link(self.own.path.join(path));
        self.links.is_some() && target().is_ok_and(|target| target == self.project.path.join(path))
    }

    /// Opens what a command would find at `path`, unless that is outside both the workspace and the project.
    pub fn open(&self, path: &Path) -> io::Result<File> {
        if self.pinned.iter().any(|pinned| path.starts_with(pinned)) {
            return self.project.open(path);
        }
        match self.own.open(path) {
            Err(error) if escapes(&error) && path.ancestors().any(|part| self.links_to_project(part)) => {
                self.project.open(path)
            }
            opened => opened,
        }
    }

    pub fn read(&self, path: &Path, bytes_max: usize) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.open(path)?.take(bytes_max as u64 + 1).read_to_end(&mut bytes)?;
        if bytes.len() > bytes_max {
            return Err(io::Error::other(format!("it is larger than the limit of {} KiB", bytes_max >> 10)));
        }
        Ok(bytes)
    }

    /// Of the entry itself, not of what it may link to.
    pub fn kind(&self, path: &Path) -> io::Result<Option<fs::FileType>> {
        Ok(self.own.entry(path)?.kind())
    }

    /// Makes the directories that lead to `path`, and leaves alone what is there.
    pub fn make_room(&self, path: &Path) -> io::Result<()> {
        self.own.entry(path).map(drop)
    }

    /// Makes way for a new `path`. In place, what was there may be somebody's only copy, so it is kept.
    pub fn clear(&self, path: &Path) -> io::Result<()> {
        let entry = self.own.entry(path)?;
        if self.mode == WorkspaceMode::InPlace { self.vacate(path, &entry) } else { entry.remove() }
    }

    /// Whether there is something at `path` that is not the project's.
    pub fn is_own(&self, path: &Path) -> bool {
        self.own.open(path).is_ok()
    }

    /// Clears `path` if the run has made something there.
    pub fn discard(&self, path: &Path) -> io::Result<()> {
        if self.is_own(path) { self.clear(path) } else { Ok(()) }
    }

    /// Takes what the run has made at `path` out of the workspace, without destroying it.
    pub fn set_aside(&self, path: &Path) -> io::Result<()> {
        if self.is_own(path) { self.vacate(path, &self.own.entry(path)?) } else { Ok(()) }
    }

    /// Like `set_aside`, whatever `path` may link to.
    pub fn expel(&self, path: &Path) -> io::Result<()> {
        self.vacate(path, &self.own.entry(path)?)
    }

    fn vacate(&self, path: &Path, entry: &Entry) -> io::Result<()> {
        if entry.kind().is_none() || self.links_to_project(path) {
            return entry.remove();
        }
        let count = self.displaced_count.fetch_add(1, Ordering::Relaxed);
        entry.move_to(&self.displaced.join(format!("{}-{count}", now())).join(path))
    }

    pub fn write(&self, path: &Path, mut content: impl Read) -> io::Result<()> {
        self.clear(path)?;
        io::copy(&mut content, &mut File::create_new(&self.own.entry(path)?.path)?).map(drop)
    }

    pub fn copy(&self, from: &Path, to: &Path) -> io::Result<()> {
        let original = self.open(from)?;
        self.clear(to)?;
        copy_tree(&path_of(&original).canonicalize()?, &self.own.entry(to)?.path)
    }

    /// Links the workspace's top entries into `dir`, where it has nothing of that name. Returns the links.
    pub fn lend(&self, dir: &Path, is_wanted: impl Fn(&Path) -> bool) -> io::Result<Vec<PathBuf>> {
        let mut links = Vec::new();
        for entry in fs::read_dir(&self.own.path)? {
            let name = PathBuf::from(entry?.file_name());
            if name == Path::new(".git") || !is_wanted(&name) {
                continue;
            }
            let (link, target) = (self.own.entry(&dir.join(&name))?, self.own.path.join(&name));
            if link.kind().is_none() {
                std::os::unix::fs::symlink(&target, &link.path)?;
            }
            links.push(dir.join(name));
        }
        Ok(links)
    }

    /// Removes such a link, unless something else has taken its place.
    pub fn unlend(&self, link: &Path) {
        let target = self.own.path.join(link.file_name().unwrap_or_default());
        if let Some(entry) = self.own.entry(link).ok().filter(|it| fs::read_link(&it.path).is_ok_and(|to| to == target))
        {
            let _ = entry.remove();
        }
    }

    /// The files beneath a directory, in order and without hidden ones. `None` if `path` is no directory.
    pub fn files_in(&self, path: &Path) -> io::Result<Option<Vec<PathBuf>>> {
        let Some(dir) = self.open(path).ok().filter(|it| it.metadata().is_ok_and(|it| it.is_dir())) else {
            return Ok(None);
        };
        let mut files = Vec::new();
        for entry in fs::read_dir(path_of(&dir))? {
            let entry = entry?;
            let (inner, kind) = (path.join(entry.file_name()), entry.file_type()?);
            match entry.file_name().as_encoded_bytes() {
                [b'.', ..] => {}
                _ if kind.is_file() => files.push(inner),
                // Following any other link could loop.
                _ if kind.is_dir() || self.stands_for_project_content(&inner) => {
                    files.extend(self.files_in(&inner)?.unwrap_or(vec![inner]));
                }
                _ => {}
            }
        }
        files.sort();
        Ok(Some(files))
    }

    /// Leaves a file alone if it already holds `content`.
    pub fn ensure_content(&self, path: &Path, content: &[u8]) -> io::Result<()> {
        let is_file = self.kind(path)?.is_some_and(|kind| kind.is_file());
        let same = is_file && self.read(path, content.len()).is_ok_and(|found| found == content);
        if same { Ok(()) } else { self.write(path, content) }
    }

    pub fn make_dirs(&self, path: &Path) -> io::Result<()> {
        self.own.make_dirs(path).map(drop)
    }

    /// Makes sure that there is something at `path` to grant: a file if its name has an extension, else a directory.
    /// Returns where that really is.
    pub fn establish(&self, path: &Path) -> io::Result<PathBuf> {
        match self.kind(path)? {
            Some(kind) if kind.is_symlink() => return Err(io::Error::other("it is a link")),
            Some(_) => {}
            None if path.extension().is_some() => self.write(path, io::empty())?,
            None => self.make_dirs(path)?,
        }
        path_of(&self.own.open(path)?).canonicalize()
    }

    pub fn sync_name(&self, path: &Path) -> io::Result<()> {
        self.own.entry(path)?.sync_name()
    }

    /// Refuses a path that a child could not be given.
    pub fn check_ownable(&self, path: &Path) -> io::Result<()> {
        for opened in [self.project.open(path), self.open(path)] {
            match opened {
                Err(error) if error.kind() != ErrorKind::NotFound => return Err(error),
                _ => {}
            }
        }
        let real = self.project.path.join(path).canonicalize();
        if real.is_ok_and(|real| real.starts_with(&self.home) || self.home.starts_with(real)) {
            return Err(io::Error::other("Conduit's home is there"));
        }
        Ok(())
    }

    /// Gives the run its own copy of a declared path, if the project has one and the run does not yet.
    pub fn take_over(&self, path: &Path) -> io::Result<()> {
        self.check_ownable(path)?;
        let entry = self.own.entry(path)?;
        let wanted = self.links.is_some() && (entry.kind().is_none() || self.links_to_project(path));
        let Some(original) = self.project.open(path).ok().filter(|_| wanted) else { return Ok(()) };
        // Copied beside the workspace and then renamed, so that a crash leaves no half of it.
        let count = self.displaced_count.fetch_add(1, Ordering::Relaxed);
        let staged = self.displaced.with_file_name(format!("copy-{}-{count}", now()));
        copy_tree(&path_of(&original).canonicalize()?, &staged)?;
        entry.remove()?;
        fs::rename(staged, &entry.path)
    }
}
