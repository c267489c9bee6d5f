//! Fills a workspace with a repository's files, none of which may take the place of the run's own.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use conduit_flow::Flow;
use conduit_store::remove_tree;

use super::Workspace;
use super::beneath::copy_tree;

const GIT_DIR: &str = ".git";

impl Workspace {
    /// Keeps a repository from replacing those of the flow's inputs that the project has, such as a prompt's guidelines.
    pub fn pin_inputs(&mut self, flow: &Flow) {
        let written = flow.stations.iter().flat_map(|station| &station.outputs).map(|output| &output.path);
        let written = Vec::from_iter(written.chain(flow.input_path()));
        let inputs = flow.stations.iter().flat_map(|station| &station.inputs).filter(|input| !input.in_card_dir);
        let given =
            inputs.map(|it| &it.path).filter(|path| !written.iter().any(|it| it.covers(path) || path.covers(it)));
        self.pinned = given.map(|it| it.as_path().to_owned()).filter(|it| self.project.open(it).is_ok()).collect();
    }

    /// Makes the workspace what `staged` is, except at the `kept` paths. It can be cut short and done again, and a
    /// workspace that has its `.git` is whole. No command may be running.
    pub fn replace_with(&self, staged: &Path, kept: &[PathBuf]) -> io::Result<()> {
        let top = &self.own.path;
        remove(&top.join(GIT_DIR))?;
        empty(top, Path::new(""), kept)?;
        move_in(staged, top, Path::new(""), kept)?;
        let incoming = top.join(".git-incoming");
        remove(&incoming)?;
        shift(&staged.join(GIT_DIR), &incoming)?;
        fs::rename(incoming, top.join(GIT_DIR))
    }
}

/// A `workspace.root` may be on another file system.
fn shift(from: &Path, to: &Path) -> io::Result<()> {
    match fs::rename(from, to) {
        Err(error) if error.kind() == io::ErrorKind::CrossesDevices => copy_tree(from, to),
        moved => moved,
    }
}

fn is_dir(path: &Path) -> bool {
    path.symlink_metadata().is_ok_and(|found| found.is_dir())
}

fn remove(path: &Path) -> io::Result<()> {
    match path.symlink_metadata() {
        Ok(found) if found.is_dir() => remove_tree(path),
        Ok(_) => fs::remove_file(path),
        Err(_) => Ok(()),
    }
}

/// Those in `dir` that are not kept, each with whether it leads to one that is.
fn entries(top: &Path, dir: &Path, kept: &[PathBuf]) -> io::Result<Vec<(PathBuf, bool)>> {
    let paths = fs::read_dir(top.join(dir))?.map(|entry| Ok(dir.join(entry?.file_name())));
    let others = paths.collect::<io::Result<Vec<_>>>()?.into_iter().filter(|it| !kept.contains(it) && it != GIT_DIR);
    Ok(others.map(|path| (path.clone(), kept.iter().any(|it| it.starts_with(&path)))).collect())
}

fn empty(top: &Path, dir: &Path, kept: &[PathBuf]) -> io::Result<()> {
    entries(top, dir, kept)?.into_iter().try_for_each(|(path, leads_on)| match top.join(&path) {
        found if leads_on && is_dir(&found) => empty(top, &path, kept),
        found => remove(&found),
    })
}

fn move_in(staged: &Path, top: &Path, dir: &Path, kept: &[PathBuf]) -> io::Result<()> {
    for (path, leads_on) in entries(staged, dir, kept)? {
        if !leads_on {
            shift(&staged.join(&path), &top.join(&path))?;
        } else if is_dir(&staged.join(&path)) {
            fs::create_dir_all(top.join(&path))?;
            move_in(staged, top, &path, kept)?;
        }
    }
    Ok(())
}
