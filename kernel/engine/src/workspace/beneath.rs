//! File operations that cannot leave a directory, whatever links a command has planted in it.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, OFlags, ResolveFlags, mkdirat, openat2};
use rustix::io::Errno;

pub(super) struct Beneath {
    pub path: PathBuf,
    dir: OwnedFd,
    links: ResolveFlags,
}

/// A name in a directory that is held open, so that only its last part can still be swapped.
pub(super) struct Entry {
    pub path: PathBuf,
    parent: File,
}

pub(crate) fn escapes(error: &io::Error) -> bool {
    error.kind() == ErrorKind::CrossesDevices
}

pub(crate) fn path_of(file: &impl AsRawFd) -> PathBuf {
    PathBuf::from(format!("/proc/self/fd/{}", file.as_raw_fd()))
}

impl Beneath {
    pub fn new(path: &Path) -> io::Result<Self> {
        Ok(Self { dir: File::open(path)?.into(), path: path.to_owned(), links: ResolveFlags::empty() })
    }

    /// Follows no link, even one that stays inside.
    pub fn without_links(path: &Path) -> io::Result<Self> {
        Ok(Self { links: ResolveFlags::NO_SYMLINKS, ..Self::new(path)? })
    }

    /// Does not block on a named pipe.
    pub fn open(&self, path: &Path) -> io::Result<File> {
        let path = if path.as_os_str().is_empty() { Path::new(".") } else { path };
        let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC;
        match openat2(&self.dir, path, flags, Mode::empty(), ResolveFlags::BENEATH | self.links) {
            Err(Errno::XDEV) => Err(io::Error::new(ErrorKind::CrossesDevices, "a link leads out of the project")),
            opened => Ok(opened?.into()),
        }
    }

    pub fn make_dirs(&self, path: &Path) -> io::Result<File> {
        match (self.open(path), path.parent().zip(path.file_name())) {
            (Err(error), Some((parent, name))) if error.kind() == ErrorKind::NotFound => {
                match mkdirat(self.make_dirs(parent)?, name, Mode::from_raw_mode(0o777)) {
                    Ok(()) | Err(Errno::EXIST) => self.open(path),
                    Err(error) => Err(error.into()),
                }
            }
            (opened, _) => opened,
        }
    }

    /// Makes the directories that lead to `path`.
    pub fn entry(&self, path: &Path) -> io::Result<Entry> {
        let parent = self.make_dirs(path.parent().unwrap_or(Path::new("")))?;
        Ok(Entry { path: path_of(&parent).join(path.file_name().unwrap_or_default()), parent })
    }
}

impl Entry {
    /// Of the entry itself, not of what it may link to.
    pub fn kind(&self) -> Option<fs::FileType> {
        fs::symlink_metadata(&self.path).ok().map(|found| found.file_type())
    }

    pub fn remove(&self) -> io::Result<()> {
        match self.kind() {
            Some(kind) if kind.is_dir() => fs::remove_dir_all(&self.path),
            Some(_) => fs::remove_file(&self.path),
            None => Ok(()),
        }
    }

    pub fn move_to(&self, destination: &Path) -> io::Result<()> {
        destination.parent().map_or(Ok(()), fs::create_dir_all)?;
        match fs::rename(&self.path, destination) {
            Err(error) if error.kind() == ErrorKind::CrossesDevices => {
                copy_tree(&self.path, destination).and_then(|()| self.remove())
            }
            moved => moved,
        }
    }

    pub fn sync_name(&self) -> io::Result<()> {
        self.parent.sync_all()
    }
}

/// Links are copied as links, and sockets and the like are left out.
pub(super) fn copy_tree(from: &Path, to: &Path) -> io::Result<()> {
    let kind = fs::symlink_metadata(from)?.file_type();
    if kind.is_symlink() {
        std::os::unix::fs::symlink(fs::read_link(from)?, to)?;
    } else if kind.is_file() {
        fs::copy(from, to)?;
    } else if kind.is_dir() {
        fs::create_dir(to)?;
        for entry in fs::read_dir(from)? {
            let name = entry?.file_name();
            copy_tree(&from.join(&name), &to.join(&name))?;
        }
    }
    Ok(())
}
