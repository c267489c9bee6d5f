//! What the parts of the loader share: the flow-wide settings, and the only way to the disk.

use std::cell::RefCell;
use std::io;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use super::Vendors;
use super::check::CapPolicy;
use super::profiles::Profiles;
use crate::cursor::Cursor;
use crate::names::RelPath;
use crate::problem::Code;
use crate::source::{self, Source};
use crate::state::StateTable;

/// What the flow and its subflows add up to.
#[derive(Default)]
pub(super) struct Overall {
    pub stations: usize,
    pub tags_assets: bool,
    pub enforces_owned_paths: bool,
    pub prerequisites: Vec<String>,
    pub warnings: Vec<String>,
}

#[derive(Clone)]
pub(super) struct Context<'l> {
    pub source: &'l RefCell<Source>,
    /// `None` for a stored source, which was checked against the disk and the vendors when it was first loaded.
    pub vendors: Option<Vendors>,
    pub overall: &'l RefCell<Overall>,
    /// How many subflows deep this file is.
    pub depth: u32,
    /// Of this file, from that of the outermost flow.
    pub dir: PathBuf,
    pub project_root: PathBuf,
    /// `None` where nothing is said, which allows it except under the Law.
    pub network: Option<bool>,
    /// False beneath a caller that denies it.
    pub may_allow_network: bool,
    /// A command has to be in each.
    pub allowed_commands: Vec<Vec<String>>,
    /// `None` where nothing is said, which denies them only to an agent.
    pub denies_metachars: Option<bool>,
    pub cap_policy: CapPolicy,
    pub can_deliver: bool,
    pub can_ask: bool,
    pub has_tracker: bool,
    pub has_forge: bool,
    /// A subflow has none.
    pub state: Rc<StateTable>,
    pub attempts_max: u32,
    pub skill_bytes_max: usize,
    pub needs_prices: bool,
    /// This file's, and its callers'.
    pub profiles: Profiles,
    /// What predicates know as `config`, if the tree that is read is not the author's.
    pub settings_as_written: Option<serde_json::Value>,
}

impl Context<'_> {
    pub fn warn(&self, text: String) {
        let warnings = &mut self.overall.borrow_mut().warnings;
        warnings.extend(Some(text).filter(|text| !warnings.contains(text)));
    }

    pub fn allows(&self, program: &str) -> bool {
        let is_beneath = |dir: &str| dir.ends_with('/') && program.starts_with(dir) && !program.contains("..");
        self.allowed_commands.iter().all(|list| list.iter().any(|entry| entry == program || is_beneath(entry)))
    }

    fn stored_name(&self, path: &Path) -> String {
        self.dir.join(path).to_string_lossy().into_owned()
    }

    fn on_disk(&self, stored_name: &str) -> PathBuf {
        self.source.borrow().path.with_file_name(stored_name)
    }

    /// A text file, by its path from this file's directory. It is stored with the flow.
    pub fn file(&self, path: impl AsRef<Path>) -> io::Result<String> {
        let name = self.stored_name(path.as_ref());
        if self.vendors.is_some() && !self.source.borrow().files.contains_key(&name) {
            let text = source::read_text(&self.on_disk(&name))?;
            self.source.borrow_mut().files.insert(name.clone(), text);
        }
        self.source.borrow().files.get(&name).cloned().ok_or_else(|| io::ErrorKind::NotFound.into())
    }

    pub fn file_named_at(&self, at: Cursor) -> Option<String> {
        let name = at.text()?;
        let fix = "give the path from the flow file's directory";
        self.file(name)
            .map_or_else(|why| at.fail(Code::UnreadableFile, format!("cannot read `{name}`: {why}"), fix), Some)
    }

    /// Absolute.
    pub fn dir_named_at(&self, at: Cursor) -> Option<PathBuf> {
        let dir: PathBuf = self.on_disk(&self.stored_name(at.text()?.as_ref())).components().collect();
        if self.vendors.is_some() && !dir.is_dir() {
            return at.expected("a directory", format!("create {}, or correct the path", dir.display()));
        }
        Some(dir)
    }

    /// The names of the files in `dir`, in order, without hidden ones.
    pub fn list(&self, dir: &Path) -> Vec<String> {
        let prefix = self.stored_name(&dir.join(""));
        let mut names: Vec<String> = if self.vendors.is_some() {
            let files = std::fs::read_dir(self.on_disk(&prefix)).into_iter().flatten().flatten();
            files.filter(|entry| entry.path().is_file()).filter_map(|it| it.file_name().into_string().ok()).collect()
        } else {
            let files = &self.source.borrow().files;
            files.keys().filter_map(|name| name.strip_prefix(&prefix)).map(str::to_owned).collect()
        };
        names.retain(|name| !name.starts_with('.') && !name.contains('/'));
        names.sort();
        names
    }

    pub fn script_digest(&self, path: &RelPath) -> Option<String> {
        let scripts = &mut self.source.borrow_mut().scripts;
        if self.vendors.is_some() && !scripts.contains_key(path) {
            scripts.insert(path.clone(), source::script_digest(&self.project_root.join(path.as_path()))?);
        }
        scripts.get(path).cloned()
    }

    pub fn vendor(&self, at: Cursor, names: impl Fn(Vendors) -> &'static [&'static str]) -> Option<String> {
        let Some(vendors) = self.vendors else { return at.text().map(str::to_owned) };
        at.choice(&names(vendors).iter().map(|name| (*name, (*name).to_owned())).collect::<Vec<_>>())
    }
}
