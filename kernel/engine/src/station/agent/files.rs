//! The Read, Write and Edit tools. A path is resolved and judged, and then opened through no link, so one that is swapped
//! in between makes the call fail.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read};
use std::path::{Component, Path, PathBuf};

use conduit_flow::decode_text;

use super::Shift;
use super::tools::RESULT_BYTES_MAX;
use crate::workspace::{open_exactly, path_of, replace_file};

const FILE_BYTES_MAX: u64 = 16 << 20;
const PATH_BYTES_MAX: usize = 4096;

pub(super) struct Change {
    pub old: String,
    pub new: String,
    pub everywhere: bool,
}

/// Where the absolute `path` really is, or would be.
pub(super) fn resolve(path: &Path) -> io::Result<PathBuf> {
    let (existing, real) =
        path.ancestors().find_map(|part| Some((part, part.canonicalize().ok()?))).ok_or(ErrorKind::NotFound)?;
    let rest = path.strip_prefix(existing).map_err(io::Error::other)?;
    match rest.components().all(|part| matches!(part, Component::Normal(_))) {
        true => Ok(real.components().chain(rest.components()).collect()),
        false => Err(io::Error::other("it has `..` after a directory that does not exist")),
    }
}

impl Shift<'_> {
    fn real(&self, path: &str) -> Result<PathBuf, String> {
        if path.len() > PATH_BYTES_MAX || path.contains('\0') {
            return Err("that is no path".to_owned());
        }
        let in_scratch = Path::new(path).strip_prefix("$TMPDIR").map(|rest| self.bounds.scratch.join(rest));
        resolve(&in_scratch.unwrap_or_else(|_| self.shop.site.workspace.join(path))).map_err(|error| error.to_string())
    }

    pub(super) fn may_read(&self, path: &str) -> Result<PathBuf, String> {
        let outside = "it is hidden, or outside the workspace, the project, the system and `security.readable`";
        Some(self.real(path)?).filter(|real| self.bounds.policy.lets_read(real)).ok_or(outside.to_owned())
    }

    pub(super) fn may_write(&self, path: &str) -> Result<PathBuf, String> {
        let (real, Shift { shop, bounds, .. }) = (self.real(path)?, self);
        let inside = real.strip_prefix(&shop.site.workspace).ok();
        let is_owned = bounds.policy.owned.iter().any(|owned| real.starts_with(owned));
        let owned: Vec<_> = bounds.owned.iter().map(|path| path.to_string_lossy()).collect();
        Err(match inside {
            _ if real.starts_with(&bounds.scratch) && real != bounds.scratch => return Ok(real),
            _ if real == shop.site.workspace => "it is the workspace itself".to_owned(),
            Some(inside) if self.is_script(inside) => "it is a script that a station runs".to_owned(),
            Some(_) if is_owned => return Ok(real),
            _ if owned.is_empty() => "this station may write only in $TMPDIR".to_owned(),
            _ if owned != [""] => format!("this card may write only {} and $TMPDIR", owned.join(", ")),
            _ if real.starts_with(&shop.site.project_root) => {
                "it is the project's, which a run can change only with `defaults.workspace: git`".to_owned()
            }
            _ => "it is outside the workspace".to_owned(),
        })
    }
}

fn content(file: File) -> io::Result<Vec<u8>> {
    let (found, mut bytes) = (file.metadata()?, Vec::new());
    if !found.is_file() || found.len() > FILE_BYTES_MAX {
        return Err(io::Error::other(format!("it is not a plain file of at most {} MiB", FILE_BYTES_MAX >> 20)));
    }
    file.take(FILE_BYTES_MAX).read_to_end(&mut bytes).map(|_| bytes)
}

fn listing(dir: &File) -> io::Result<String> {
    let name = |entry: fs::DirEntry| {
        format!("{}{}\n", entry.file_name().display(), if entry.path().is_dir() { "/" } else { "" })
    };
    let mut names = fs::read_dir(path_of(dir))?.map(|entry| entry.map(name)).collect::<io::Result<Vec<_>>>()?;
    names.sort();
    Ok(names.concat())
}

pub(super) fn read(path: &Path, offset: Option<usize>, limit: Option<usize>) -> io::Result<String> {
    let file = open_exactly(path)?;
    let text = if file.metadata()?.is_dir() { listing(&file)? } else { decode_text(&content(file)?)?.into_owned() };
    let (first, total) = (offset.unwrap_or(1).max(1), text.lines().count());
    let (mut shown, mut next) = (String::new(), first);
    for line in text.split_inclusive('\n').skip(first - 1).take(limit.filter(|it| *it > 0).unwrap_or(usize::MAX)) {
        if shown.len() + line.len() > RESULT_BYTES_MAX && next > first {
            break;
        }
        shown += &line[..line.floor_char_boundary(RESULT_BYTES_MAX)];
        shown += if line.len() > RESULT_BYTES_MAX { "[the rest of this line is left out]\n" } else { "" };
        next += 1;
    }
    Ok(match total {
        _ if shown.is_empty() => format!("[it has {total} lines]"),
        _ if next <= total => format!("{shown}[it has {total} lines; the next is at offset {next}]"),
        _ => shown,
    })
}

pub(super) fn write(path: &Path, content: &str) -> io::Result<String> {
    replace_file(path, content.as_bytes()).map(|()| format!("Wrote {} bytes.", content.len()))
}

pub(super) fn edit(path: &Path, Change { mut old, mut new, everywhere }: Change) -> io::Result<String> {
    // Not decoded, so that all else stays as it is, byte for byte.
    let text =
        String::from_utf8(content(open_exactly(path)?)?).map_err(|_| io::Error::other("it is not UTF-8 text"))?;
    if text.contains("\r\n") && !old.contains('\r') && !(old.contains('\n') && text.contains(&old)) {
        (old, new) = (old.replace('\n', "\r\n"), new.replace("\r\n", "\n").replace('\n', "\r\n"));
    }
    let problem = match text.matches(&old).count() {
        _ if old.is_empty() => "`old_string` is empty".to_owned(),
        0 => "`old_string` is not in the file".to_owned(),
        count @ 2.. if !everywhere => {
            format!("`old_string` occurs {count} times; give more of it, or set `replace_all`")
        }
        count if count.saturating_mul(new.len()) as u64 > FILE_BYTES_MAX => "the file would be too large".to_owned(),
        count => return replace_file(path, text.replace(&old, &new).as_bytes()).map(|()| format!("Replaced {count}.")),
    };
    Err(io::Error::other(problem))
}
