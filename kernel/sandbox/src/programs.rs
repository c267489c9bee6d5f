//! What has to be executable for the listed programs to start.

use std::ffi::OsStr;
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use crate::protocol::{Job, Policy};
use crate::reads::is_in;
use crate::spawn::locate;
use crate::system::PROGRAM_DIRS;

/// As much of a `#!` line as Linux reads.
const HEAD_BYTES: usize = 256;

/// The real paths of `listed` and of their interpreters.
pub(crate) fn with_interpreters(listed: &[PathBuf], policy: &Policy, job: &Job) -> Vec<PathBuf> {
    // A file that an agent may have written must not choose what else it can run and read.
    let is_fixed = |path: &Path| !is_in(path, policy.written().chain(&policy.hidden));
    let is_open = |path: &Path| policy.lets_read(path) || is_in(path, &*PROGRAM_DIRS);
    let mut programs = listed.to_vec();
    // The programs in a listed directory most likely share the shell's loader.
    programs.extend(loader(Path::new("/bin/sh")).and_then(|path| path.canonicalize().ok()));
    let mut next = 0;
    while let Some(program) = programs.get(next) {
        let needed = if is_fixed(program) && program.is_file() { needs(program, job) } else { Vec::new() };
        for path in needed.iter().filter(|path| path.is_absolute() && is_fixed(path)) {
            let real = path.canonicalize().ok().filter(|real| real.is_file() && is_fixed(real) && is_open(real));
            programs.extend(real.filter(|real| !programs.contains(real)));
        }
        next += 1;
    }
    programs
}

fn needs(program: &Path, job: &Job) -> Vec<PathBuf> {
    // Even to commit, git runs a second copy of itself.
    let twins = ["../lib/git-core/git", "../libexec/git-core/git"].into_iter().filter(|_| program.ends_with("bin/git"));
    twins.map(|twin| program.with_file_name(twin)).chain(interpreters(program, job)).collect()
}

fn interpreters(program: &Path, job: &Job) -> Vec<PathBuf> {
    let mut head = [0; HEAD_BYTES];
    let count = File::open(program).and_then(|file| file.read_at(&mut head, 0)).unwrap_or(0);
    let Some(script) = head[..count].strip_prefix(b"#!") else { return loader(program).into_iter().collect() };
    let text = String::from_utf8_lossy(script);
    let mut words = text.lines().next().unwrap_or_default().split_whitespace();
    let Some(first) = words.next().map(PathBuf::from) else { return Vec::new() };
    let named = words.find(|word| !word.starts_with('-') && !word.contains('=')).filter(|_| first.ends_with("env"));
    [first].into_iter().chain(named.and_then(|name| locate(name, job).ok())).collect()
}

/// The `PT_INTERP` segment of a 64-bit ELF file.
fn loader(program: &Path) -> Option<PathBuf> {
    fn at<const N: usize>(file: &File, offset: u64) -> Option<[u8; N]> {
        let mut bytes = [0; N];
        file.read_exact_at(&mut bytes, offset).ok().map(|()| bytes)
    }
    let file = File::open(program).ok().filter(|file| at(file, 0) == Some(*b"\x7fELF\x02"))?;
    let table = u64::from_ne_bytes(at(&file, 32)?);
    let (size, count) = (u16::from_ne_bytes(at(&file, 54)?), u16::from_ne_bytes(at(&file, 56)?));
    let mut segments = (0..count).filter_map(|index| table.checked_add(u64::from(index) * u64::from(size)));
    let segment = segments.find(|segment| at(&file, *segment).map(u32::from_ne_bytes) == Some(libc::PT_INTERP))?;
    let mut name = [0; HEAD_BYTES];
    file.read_at(&mut name, u64::from_ne_bytes(at(&file, segment + 8)?)).ok()?;
    Some(OsStr::from_bytes(name.split(|byte| *byte == 0).next()?).into())
}
