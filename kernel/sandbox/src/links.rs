//! Landlock stops a command from linking to a file that it may not write, but not from writing through such a link that
//! is already there. So before an agent's command starts, these become copies.

use std::collections::HashMap;
use std::fs::{File, FileTimes};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, Mode, OFlags, ResolveFlags, openat, openat2, renameat, unlinkat};
use walkdir::WalkDir;

use crate::protocol::Policy;

pub(crate) fn sever(policy: &Policy) -> io::Result<()> {
    let failed = |path: &Path, error: io::Error| {
        io::Error::other(format!("cannot make sure that {} has no hard link to elsewhere: {error}", path.display()))
    };
    let mut tops: Vec<&PathBuf> = policy.written().collect();
    tops.sort();
    tops.dedup_by(|inner, outer| inner.starts_with(outer));
    let mut shared: HashMap<_, (u64, Vec<PathBuf>)> = HashMap::new();
    for top in tops {
        for entry in WalkDir::new(top).follow_root_links(false) {
            match entry.and_then(|entry| Ok((entry.metadata()?, entry.into_path()))) {
                Ok((file, path)) if file.is_file() && file.nlink() > 1 => {
                    shared.entry((file.dev(), file.ino())).or_insert((file.nlink(), Vec::new())).1.push(path);
                }
                Err(error) if !is_out_of_reach(&error) => return Err(failed(top, error.into())),
                _ => {}
            }
        }
    }
    let leading_out = shared.into_values().filter(|(count, names)| *count > names.len() as u64);
    leading_out.flat_map(|(_, names)| names).try_for_each(|path| copy_over(&path).map_err(|error| failed(&path, error)))
}

/// Gone, or another user's directory that cannot be entered, such as `lost+found`.
fn is_out_of_reach(error: &walkdir::Error) -> bool {
    let is_barred = |dir: &Path| {
        dir.metadata().is_ok_and(|it| it.uid() != rustix::process::geteuid().as_raw()) && !dir.join(".").exists()
    };
    error.io_error().is_some_and(|error| error.kind() == io::ErrorKind::NotFound) || error.path().is_some_and(is_barred)
}

/// Follows no symbolic link, since another command may be at work there.
fn copy_over(path: &Path) -> io::Result<()> {
    let (parent, name) = path.parent().zip(path.file_name()).ok_or(io::ErrorKind::InvalidInput)?;
    let dir = openat2(CWD, parent, OFlags::PATH | OFlags::CLOEXEC, Mode::empty(), ResolveFlags::NO_SYMLINKS)?;
    let open = |name, flags| {
        openat(&dir, name, flags | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC, Mode::RUSR).map(File::from)
    };
    let staged = format!(".conduit-copy-{}", std::process::id());
    let mut original = open(name, OFlags::RDONLY)?;
    let mut copy = open(staged.as_ref(), OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL)?;
    let mut replace = || {
        let before = original.metadata()?;
        io::copy(&mut original, &mut copy)?;
        rustix::fs::fchmod(&copy, Mode::from_bits_truncate(before.mode() & 0o777))?;
        copy.set_times(FileTimes::new().set_modified(before.modified()?))?;
        copy.sync_data()?;
        Ok(renameat(&dir, &staged, &dir, name)?)
    };
    replace().inspect_err(|_| _ = unlinkat(&dir, &staged, AtFlags::empty()))
}
