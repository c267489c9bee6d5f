//! The paths that an agent is given to write: making them safe to grant, and finding out what it did there.

use std::collections::HashMap;
use std::fs::{self, File, Metadata};
use std::io::{self, ErrorKind, Read};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use conduit_store::Millis;
use rustix::fs::{AtFlags, CWD, Timespec, Timestamps, UTIME_NOW, utimensat};
use walkdir::WalkDir;

use super::Workspace;
use super::beneath::Beneath;

/// The coarsest file systems count in steps of two seconds.
const TICK_MS_MAX: usize = 2_000;

fn changed_at(found: &Metadata) -> Millis {
    found.ctime() * 1000 + found.ctime_nsec() / 1_000_000
}

fn is_stand_in(found: &Metadata) -> bool {
    found.mtime() == 0 && (found.is_dir() || (found.is_file() && found.len() == 0))
}

/// Puts a new file at the absolute `path`, through no link. What was there keeps its content under its other names.
pub(crate) fn replace_file(path: &Path, mut content: impl Read) -> io::Result<()> {
    let root = Beneath::without_links(Path::new("/"))?;
    let entry = root.entry(path.strip_prefix("/").map_err(io::Error::other)?)?;
    let old = fs::symlink_metadata(&entry.path).ok();
    if old.as_ref().is_some_and(Metadata::is_dir) {
        fs::remove_dir(&entry.path).map_err(|_| ErrorKind::IsADirectory)?;
    }
    let staged = entry
        .path
        .with_file_name(format!(".{}.new", &conduit_flow::sha256_hex(path.as_os_str().as_encoded_bytes())[..16]));
    let _ = fs::remove_file(&staged);
    let mut file = File::create_new(&staged)?;
    let filled = io::copy(&mut content, &mut file).and_then(|_| match old.filter(Metadata::is_file) {
        Some(old) => file.set_permissions(old.permissions()),
        None => Ok(()),
    });
    filled.and_then(|()| fs::rename(&staged, &entry.path)).inspect_err(|_| _ = fs::remove_file(&staged))
}

/// Opens the absolute `path` through no link.
pub(crate) fn open_exactly(path: &Path) -> io::Result<File> {
    Beneath::without_links(Path::new("/"))?.open(path.strip_prefix("/").map_err(io::Error::other)?)
}

impl Workspace {
    /// Landlock can grant only what exists. This makes something that [`Workspace::withdraw`] can tell from real work.
    pub fn stand_in(&self, path: &Path) -> io::Result<()> {
        let exact = Beneath::without_links(&self.own.path)?;
        let entry = exact.entry(path)?;
        let made = match entry.kind() {
            Some(kind) if kind.is_symlink() => return Err(io::Error::other("it is a link")),
            Some(_) => return Ok(()),
            None if path.extension().is_some() => File::create_new(&entry.path)?,
            None => exact.make_dirs(path)?,
        };
        made.set_modified(SystemTime::UNIX_EPOCH)
    }

    /// Fails if a link stands in for one of the directories that lead to `path`.
    pub fn check_is_direct(&self, path: &Path) -> io::Result<()> {
        let is_link = |dir: &&Path| self.own.path.join(dir).is_symlink();
        match path.ancestors().skip(1).filter(|dir| !dir.as_os_str().is_empty()).find(is_link) {
            Some(link) => Err(io::Error::other(format!("`{}` is a link", link.display()))),
            None => Ok(()),
        }
    }

    pub fn withdraw(&self, path: &Path) {
        let entry = self.own.entry(path).ok();
        if let Some(entry) = entry.filter(|it| fs::symlink_metadata(&it.path).is_ok_and(|it| is_stand_in(&it))) {
            let _ = fs::remove_file(&entry.path).or_else(|_| fs::remove_dir(&entry.path));
        }
    }

    /// All at and beneath `paths`, by absolute path, without following links.
    fn walk<'a>(&'a self, paths: &'a [PathBuf]) -> impl Iterator<Item = (PathBuf, Metadata)> + 'a {
        let entries = paths.iter().flat_map(|path| WalkDir::new(self.own.path.join(path)).follow_root_links(false));
        entries.flatten().filter_map(|entry| Some((entry.path().to_owned(), entry.metadata().ok()?)))
    }

    /// Copies each file among `paths` that also has a name elsewhere, where a write would otherwise show.
    pub fn unshare(&self, paths: &[PathBuf]) -> io::Result<()> {
        let mut names = HashMap::<_, Vec<PathBuf>>::new();
        for (path, found) in self.walk(paths).filter(|(_, found)| found.is_file() && found.nlink() > 1) {
            names.entry((found.dev(), found.ino(), found.nlink())).or_default().push(path);
        }
        let shared = names.iter().filter(|((_, _, links), inside)| (inside.len() as u64) < *links);
        shared.flat_map(|(_, inside)| inside).try_for_each(|path| replace_file(path, open_exactly(path)?))
    }

    /// A moment after every change so far and no later than any to come. It is read from the file system's own
    /// clock, which lags the system's and moves in ticks.
    pub fn next_tick(&self) -> io::Result<Millis> {
        let now = Timespec { tv_sec: 0, tv_nsec: UTIME_NOW };
        let read_clock = || {
            utimensat(CWD, &self.own.path, &Timestamps { last_access: now, last_modification: now }, AtFlags::empty())?;
            self.own.path.metadata().map(|found| changed_at(&found))
        };
        let first = read_clock()?;
        for _ in 0..TICK_MS_MAX {
            std::thread::sleep(Duration::from_millis(1));
            if read_clock()? != first {
                break;
            }
        }
        read_clock()
    }

    /// Whether `path`, or anything beneath it, has been made or changed.
    pub fn has_changed_since(&self, path: &Path, since: Millis) -> bool {
        self.walk(&[path.to_owned()]).any(|(_, found)| changed_at(&found) >= since)
    }

    /// What has been made or changed among `paths`, but for directories and the project's links.
    pub fn touched_since(&self, paths: &[PathBuf], since: Millis) -> Vec<(PathBuf, fs::FileType)> {
        let changed = self.walk(paths).filter(|(_, found)| !found.is_dir() && changed_at(found) >= since);
        changed
            .filter_map(|(path, found)| Some((path.strip_prefix(&self.own.path).ok()?.to_owned(), found.file_type())))
            .filter(|(path, kind)| !(kind.is_symlink() && self.links_to_project(path)))
            .collect()
    }

    /// Puts back the project's version of a file. In place there is none, so what has taken its place is set aside.
    pub fn revert(&self, path: &Path) -> io::Result<()> {
        self.expel(path)?;
        let Ok(original) = self.project.open(path) else { return Ok(()) };
        fs::copy(super::path_of(&original), &self.own.entry(path)?.path).map(drop)
    }

    /// Whether `path` is at or beneath one of the project's entries, which no run can change.
    pub fn is_projects(&self, path: &Path) -> bool {
        let mut found = false;
        let _ = self.with_links(|links| {
            found = path.ancestors().any(|part| links.has(part));
            Ok(())
        });
        found
    }
}
