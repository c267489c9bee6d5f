//! Everything that a flow was compiled from, in a form that can be stored and compiled again.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use crate::harness::Vetted;
use crate::names::{RelPath, sha256_hex};
use crate::providers::ModelSettings;
use crate::tracker::VettedTracker;

pub(crate) const FILE_BYTES_MAX: u64 = 1 << 20;

#[derive(Clone, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Source {
    /// The flow file, absolute.
    pub path: PathBuf,
    pub text: String,
    /// Templates, prompts, skills, schemas and subflows, by their paths from the flow's directory.
    pub files: BTreeMap<String, String>,
    /// Digests of the project's files that commands name, so that a stamp notices an edited script.
    pub scripts: BTreeMap<RelPath, String>,
    /// The extension of each output format that it uses.
    pub formats: BTreeMap<String, String>,
    /// What the providers made of its agent profiles.
    pub harnesses: BTreeMap<String, Vetted>,
    pub tracker: Option<VettedTracker>,
    /// The manifest that `models` came from, if there was one.
    pub manifest: Option<PathBuf>,
    /// The flow's own, or else the manifest's.
    pub forge: Option<crate::forge::ForgeSettings>,
    /// Empty for a flow that calls no model.
    pub models: ModelSettings,
}

/// Text as editors save it: UTF-8, or whatever a byte-order mark announces.
pub fn decode_text(bytes: &[u8]) -> io::Result<Cow<'_, str>> {
    match encoding_rs::UTF_8.decode(bytes) {
        (text, _, false) => Ok(text),
        (_, _, true) => Err(io::Error::new(io::ErrorKind::InvalidData, "it is not UTF-8 text; save it as UTF-8")),
    }
}

fn read_bounded(path: &Path) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(path)?.take(FILE_BYTES_MAX + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > FILE_BYTES_MAX {
        return Err(io::Error::new(io::ErrorKind::FileTooLarge, "it is larger than the limit of 1 MiB"));
    }
    Ok(bytes)
}

/// A small text file, with its line ends as on Unix.
pub fn read_text(path: &Path) -> io::Result<String> {
    decode_text(&read_bounded(path)?).map(|text| text.replace("\r\n", "\n"))
}

/// What follows a Markdown file's front matter, or all of it.
pub fn without_front_matter(text: &str) -> String {
    let mut lines = text.trim().lines();
    let is_rule = |line: &str| line.trim_end() == "---";
    let has_front_matter = lines.next().is_some_and(is_rule) && lines.any(is_rule);
    if has_front_matter { lines.collect::<Vec<_>>().join("\n") } else { text.to_owned() }
}

/// `None` for anything but a small regular file: large data belongs in `inputs`.
pub(crate) fn script_digest(path: &Path) -> Option<String> {
    path.is_file().then(|| read_bounded(path).ok().map(sha256_hex))?
}
