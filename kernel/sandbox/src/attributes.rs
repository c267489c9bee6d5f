//! Landlock does not govern a file's mode, owner or times. So the keeper changes them on a command's behalf, if the
//! command may write the file. It checks and changes through one descriptor, which leaves nothing to race.

use std::ffi::{CStr, OsStr};
use std::fs::{self, File};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::mpsc;

use libc::{AT_EMPTY_PATH, AT_FDCWD, AT_SYMLINK_NOFOLLOW, c_long, seccomp_notif};
use rustix::fs::{AtFlags, CWD, Mode, OFlags, ResolveFlags, Timespec, Timestamps, fstat, open, openat2, utimensat};
use rustix::io::Errno;
use rustix::thread::CapabilitySet;

use crate::filters::on_own_thread;
use crate::notify::Listener;
use crate::protocol::Policy;
use crate::spawn::forfeit;

/// The same on every architecture, though `libc` does not name it on all.
const SYS_FCHMODAT2: c_long = 452;

const SUPERVISED: &[c_long] = &[
    #[cfg(target_arch = "x86_64")]
    libc::SYS_chmod,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_chown,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_lchown,
    libc::SYS_fchmod,
    libc::SYS_fchmodat,
    SYS_FCHMODAT2,
    libc::SYS_fchown,
    libc::SYS_fchownat,
    libc::SYS_utimensat,
];

const HANDLE: OFlags = OFlags::PATH.union(OFlags::CLOEXEC);

/// Answers for the processes that `start` starts, on a thread that ends with the last of them.
pub(crate) fn supervise<T: Send>(policy: &Policy, start: impl FnOnce() -> io::Result<T> + Send) -> io::Result<T> {
    let (policy, (sender, receiver)) = (policy.clone(), mpsc::channel::<Listener>());
    std::thread::Builder::new().spawn(move || {
        // Without a listener, the calls fail.
        let (Ok(listener), Ok(())) = (receiver.recv(), forfeit(CapabilitySet::all())) else { return };
        while let Some(call) = listener.next() {
            listener.answer(&call, carry_out(&call, &listener, &policy));
        }
    })?;
    on_own_thread(move || {
        if let Some(listener) = Listener::install(SUPERVISED)? {
            let _ = sender.send(listener);
        }
        start()
    })
}

/// A file, named as the `*at` calls name it.
struct Target {
    dir: i32,
    /// An address in the caller's memory. Without one, `dir` is the file.
    path: Option<u64>,
    flags: i32,
}

enum Change {
    Mode(u64),
    Owner(u64, u64),
    /// An address, or 0 for now.
    Times(u64),
}

fn decode(call: &seccomp_notif) -> io::Result<(Target, Change)> {
    let [a, b, c, d, e, _] = call.data.args;
    let at = |flags: u64| Target { dir: a as i32, path: Some(b), flags: flags as i32 };
    let opened = Target { dir: a as i32, path: None, flags: 0 };
    #[cfg(target_arch = "x86_64")]
    let named = |flags| Target { dir: AT_FDCWD, path: Some(a), flags };
    Ok(match c_long::from(call.data.nr) {
        #[cfg(target_arch = "x86_64")]
        libc::SYS_chmod => (named(0), Change::Mode(b)),
        #[cfg(target_arch = "x86_64")]
        libc::SYS_chown => (named(0), Change::Owner(b, c)),
        #[cfg(target_arch = "x86_64")]
        libc::SYS_lchown => (named(AT_SYMLINK_NOFOLLOW), Change::Owner(b, c)),
        libc::SYS_fchmod => (opened, Change::Mode(b)),
        libc::SYS_fchmodat => (at(0), Change::Mode(c)),
        SYS_FCHMODAT2 => (at(d), Change::Mode(c)),
        libc::SYS_fchown => (opened, Change::Owner(b, c)),
        libc::SYS_fchownat => (at(e), Change::Owner(c, d)),
        libc::SYS_utimensat => (if b == 0 { opened } else { at(d) }, Change::Times(c)),
        _ => return Err(Errno::NOSYS.into()),
    })
}

fn carry_out(call: &seccomp_notif, listener: &Listener, policy: &Policy) -> io::Result<()> {
    let (target, change) = decode(call)?;
    let process = PathBuf::from(format!("/proc/{}", call.pid));
    let caller = Caller { memory: File::open(process.join("mem"))?, process };
    let file = caller.find(&target)?;
    // It leads to the very file, even if that is a symbolic link.
    let handle = PathBuf::from(format!("/proc/self/fd/{}", file.as_raw_fd()));
    if !listener.is_waiting(call) || !is_writable(&file, &fs::read_link(&handle)?, policy)? {
        return Err(Errno::ACCESS.into());
    }
    match change {
        Change::Mode(mode) => Ok(rustix::fs::chmod(handle, Mode::from_bits_truncate(mode as u32))?),
        Change::Owner(user, group) => std::os::unix::fs::chown(handle, Some(user as u32), Some(group as u32)),
        Change::Times(address) => Ok(utimensat(CWD, handle, &caller.times(address)?, AtFlags::empty())?),
    }
}

fn is_writable(file: &OwnedFd, path: &Path, policy: &Policy) -> io::Result<bool> {
    let found = fstat(file)?;
    // A mount that the caller made in a namespace of its own could report any path.
    let named = openat2(CWD, path, HANDLE | OFlags::NOFOLLOW, Mode::empty(), ResolveFlags::NO_SYMLINKS).and_then(fstat);
    let is_there = named.is_ok_and(|named| (named.st_dev, named.st_ino) == (found.st_dev, found.st_ino));
    Ok(policy.lets_write(path) && (is_there || found.st_nlink == 0))
}

struct Caller {
    /// Its directory in `/proc`.
    process: PathBuf,
    memory: File,
}

impl Caller {
    fn find(&self, target: &Target) -> io::Result<OwnedFd> {
        let Some(address) = target.path else { return self.descriptor(target.dir) };
        let mut bytes = [0; libc::PATH_MAX as usize];
        let count = self.memory.read_at(&mut bytes, address).map_err(|_| Errno::FAULT)?;
        let path = CStr::from_bytes_until_nul(&bytes[..count]).map_err(|_| Errno::NAMETOOLONG)?;
        let path = Path::new(OsStr::from_bytes(path.to_bytes()));
        if path.as_os_str().is_empty() && target.flags & AT_EMPTY_PATH != 0 {
            return self.descriptor(target.dir);
        }
        // This is how the C library changes the mode of a file without following a link.
        if let Some(number) = path.strip_prefix("/proc/self/fd").ok().and_then(|name| name.to_str()?.parse().ok()) {
            return self.descriptor(number);
        }
        let dir = self.descriptor(if path.is_absolute() { AT_FDCWD } else { target.dir })?;
        let flags = if target.flags & AT_SYMLINK_NOFOLLOW == 0 { HANDLE } else { HANDLE | OFlags::NOFOLLOW };
        Ok(openat2(dir, path, flags, Mode::empty(), ResolveFlags::NO_MAGICLINKS)?)
    }

    fn descriptor(&self, number: i32) -> io::Result<OwnedFd> {
        let name = if number == AT_FDCWD { "cwd".to_owned() } else { format!("fd/{number}") };
        Ok(open(self.process.join(name), HANDLE, Mode::empty()).map_err(|_| Errno::BADF)?)
    }

    fn times(&self, address: u64) -> io::Result<Timestamps> {
        let mut words = [0, libc::UTIME_NOW, 0, libc::UTIME_NOW].map(i64::to_ne_bytes);
        if address != 0 {
            self.memory.read_exact_at(words.as_flattened_mut(), address).map_err(|_| Errno::FAULT)?;
        }
        let [last_access, last_modification] = [0, 2]
            .map(|at| Timespec { tv_sec: i64::from_ne_bytes(words[at]), tv_nsec: i64::from_ne_bytes(words[at + 1]) });
        Ok(Timestamps { last_access, last_modification })
    }
}
