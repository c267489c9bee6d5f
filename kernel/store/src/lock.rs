//! A lock that ends with its process and tells others who holds it.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::{AtFlags, CWD, FlockOperation, Timespec, Timestamps, fcntl_lock, utimensat};
use rustix::io::{Errno, retry_on_intr};
use rustix::process::{
    Flock, FlockType, Pid, PidfdFlags, Signal, fcntl_getlk, kill_process, pidfd_open, pidfd_send_signal,
};

use crate::database::{StoreError, at};
use crate::{Millis, now};

const FIRST_PROMISE_MS: Millis = 10_000;

/// A POSIX record lock: children do not inherit it, and the holder loses it by closing any descriptor of the file.
/// So a holder never probes its own lock.
pub struct ProcessLock(File);

impl ProcessLock {
    /// A holder installs its handler for this before it takes the lock.
    pub const WAKE: Signal = Signal::USR1;

    /// `None` while another process holds it.
    pub fn try_acquire(path: &Path) -> Result<Option<Self>, StoreError> {
        let file = open_lock_file(path)?;
        match fcntl_lock(&file, FlockOperation::NonBlockingLockExclusive) {
            Ok(()) => {
                Self::promise(path, now() + FIRST_PROMISE_MS);
                Ok(Some(Self(file)))
            }
            Err(Errno::AGAIN | Errno::ACCESS) => Ok(None),
            Err(error) => Err(at(path)(error.into())),
        }
    }

    /// Says, as the file's date, by when the holder will show another sign of life. Opens no descriptor.
    pub fn promise(path: &Path, until: Millis) {
        let date = Timespec { tv_sec: until / 1000, tv_nsec: until % 1000 * 1_000_000 };
        // If this fails, the lease in the store still speaks for the holder.
        let _ = utimensat(CWD, path, &Timestamps { last_access: date, last_modification: date }, AtFlags::empty());
    }

    pub fn is_overdue(path: &Path) -> bool {
        !path.metadata().is_ok_and(|file| file.mtime() * 1000 + file.mtime_nsec() / 1_000_000 >= now())
    }

    pub fn holder(path: &Path) -> Option<Pid> {
        let file = File::open(path).ok()?;
        fcntl_getlk(&file, &Flock::from(FlockType::WriteLock)).ok()??.pid
    }

    /// Tells the holder to look at the store again; false if there is none.
    pub fn wake(path: &Path) -> bool {
        Self::holder(path).is_some_and(|pid| kill_process(pid, Self::WAKE).is_ok())
    }

    /// A descriptor that becomes readable when the holder ends.
    pub fn watch(path: &Path) -> Option<OwnedFd> {
        let pid = Self::holder(path)?;
        // Asking again once the descriptor is open rules out a reused pid.
        pidfd_open(pid, PidfdFlags::empty()).ok().filter(|_| Self::holder(path) == Some(pid))
    }

    /// Kills the holder, and waits for it to end.
    pub fn evict(path: &Path) {
        if let Some(holder) = Self::watch(path).filter(|holder| pidfd_send_signal(holder, Signal::KILL).is_ok()) {
            Self::wait_for_end(&holder);
        }
    }

    pub fn wait_for_end(holder: &OwnedFd) {
        let _ = retry_on_intr(|| poll(&mut [PollFd::new(holder, PollFlags::IN)], None));
    }

    /// Waits until no process holds a `flock` on the same file, which is a lock of a separate kind.
    pub fn wait_for_sharers(&self) -> io::Result<()> {
        self.0.lock().and_then(|()| self.0.unlock())
    }
}

pub(crate) fn open_lock_file(path: &Path) -> Result<File, StoreError> {
    File::options().read(true).write(true).create(true).truncate(false).open(path).map_err(at(path))
}
