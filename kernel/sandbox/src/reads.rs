//! What a policy lets a command read. Landlock's rules and [`Policy::lets_read`] both come from here.

use std::path::{Path, PathBuf};

use crate::protocol::{Law, Policy, Tier};
use crate::system;

/// A file, or a directory with all that is beneath it, except for the holes.
pub(crate) struct Area<'a> {
    pub top: &'a Path,
    pub holes: Vec<&'a Path>,
}

impl Area<'_> {
    pub fn holds(&self, path: &Path) -> bool {
        path.starts_with(self.top) && !self.holes.iter().any(|hole| path.starts_with(hole))
    }
}

pub(crate) fn is_in<'a>(path: &Path, places: impl IntoIterator<Item = &'a PathBuf>) -> bool {
    places.into_iter().any(|place| path.starts_with(place))
}

impl Policy {
    /// Whether a command could read the file or list the directory that has this real path. It could also list what is
    /// hidden beneath a directory that it can list, and read a program that it may run.
    pub fn lets_read(&self, path: &Path) -> bool {
        self.lets_write(path)
            || system::DEVICES.iter().any(|device| path == Path::new(device))
            || self.open_areas().into_iter().chain(self.listed_areas()).any(|area| area.holds(path))
    }

    pub(crate) fn lets_write(&self, path: &Path) -> bool {
        is_in(path, self.written())
    }

    pub(crate) fn written(&self) -> impl Iterator<Item = &PathBuf> {
        self.writable.iter().chain(&self.owned)
    }

    pub(crate) fn executables(&self) -> Option<&[PathBuf]> {
        if let Tier::Law(Law { executables, .. }) = &self.tier { executables.as_deref() } else { None }
    }

    /// What the tier lets it read. Nothing hidden is part of that.
    pub(crate) fn open_areas(&self) -> Vec<Area<'_>> {
        let Tier::Law(law) = &self.tier else { return vec![self.area(Path::new("/"))] };
        // The loader runs any program that it can read.
        let programs = system::PROGRAM_DIRS.iter().filter(|_| law.executables.is_some());
        let tops = law.roots.iter().chain(&*system::READABLE_PATHS);
        let tops = tops.filter(|top| !is_in(top, self.hidden.iter().chain(programs.clone())));
        let mut areas: Vec<Area> = tops.map(|top| self.area(top)).collect();
        for area in &mut areas {
            area.holes.extend(programs.clone().filter(|dir| dir.starts_with(area.top)).map(PathBuf::as_path));
        }
        areas
    }

    /// These may lie within what is hidden.
    pub(crate) fn listed_areas(&self) -> impl Iterator<Item = Area<'_>> {
        self.readable.iter().map(|top| self.area(top))
    }

    pub(crate) fn area<'a>(&'a self, top: &'a Path) -> Area<'a> {
        Area { top, holes: self.hidden.iter().map(PathBuf::as_path).filter(|hole| hole.starts_with(top)).collect() }
    }
}
