//! Landlock's rules for files. They need no namespace, so they work under a hardened unit.

use std::collections::BTreeSet;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};

use landlock::{
    ABI, AccessFs, BitFlags, CompatLevel, Compatible, PathBeneath, Ruleset, RulesetAttr, RulesetCreated,
    RulesetCreatedAttr, RulesetError, Scope,
};
use rustix::fs::{CWD, FileType, Mode, OFlags, ResolveFlags, openat2};

use crate::host::Unconfinable;
use crate::protocol::{Job, Policy, Tier};
use crate::reads::{Area, is_in};
use crate::{programs, system};

/// The first level that governs truncation.
const LEVEL: ABI = ABI::V3;

type Access = BitFlags<AccessFs>;

pub(crate) fn empty_ruleset(tier: &Tier) -> Result<RulesetCreated, RulesetError> {
    let required = Ruleset::default().set_compatibility(CompatLevel::HardRequirement);
    let files = required.handle_access(AccessFs::from_write(LEVEL) | AccessFs::ReadFile)?;
    let scoped = |rules: Ruleset| {
        rules.set_compatibility(CompatLevel::BestEffort).scope(Scope::Signal | Scope::AbstractUnixSocket)
    };
    match tier {
        Tier::Command => files,
        Tier::Harness => scoped(files)?,
        Tier::Law(_) => scoped(files.handle_access(AccessFs::from_read(LEVEL))?)?.handle_access(AccessFs::IoctlDev)?,
    }
    .create()
}

pub(crate) fn ruleset(policy: &Policy, job: &Job) -> io::Result<OwnedFd> {
    let mut rules = Rules(empty_ruleset(&policy.tier).map_err(|error| io::Error::other(Unconfinable::from(error)))?);
    let is_law = matches!(policy.tier, Tier::Law(_));
    let read = match policy.executables() {
        Some(_) => AccessFs::ReadFile | AccessFs::ReadDir,
        None if is_law => AccessFs::from_read(LEVEL),
        None => AccessFs::ReadFile.into(),
    };
    let write = read | AccessFs::from_write(LEVEL) & !(AccessFs::MakeChar | AccessFs::MakeBlock);

    // Root owns the disks, and they hold all that is hidden.
    let disks = if !is_law && rustix::process::geteuid().is_root() { disks() } else { Vec::new() };
    for mut area in policy.open_areas() {
        area.holes.extend(disks.iter().map(PathBuf::as_path));
        // Hosts differ in what they have.
        let _ = rules.grant_area(&area, read, ResolveFlags::NO_SYMLINKS);
    }
    for device in system::DEVICES.iter().chain(system::TERMINALS.iter().filter(|_| !is_law)) {
        let mut access = AccessFs::ReadFile | AccessFs::WriteFile | AccessFs::Truncate;
        // Or `isatty` would fail with an error that programs do not expect.
        access.set(AccessFs::IoctlDev, is_law);
        let _ = rules.grant(Path::new(device), access, ResolveFlags::empty());
    }
    for program in policy.executables().iter().flat_map(|listed| programs::with_interpreters(listed, policy, job)) {
        if !is_in(&program, &policy.hidden) || policy.lets_read(&program) {
            // It may have yet to be built.
            let _ = rules.grant_area(&policy.area(&program), read | AccessFs::Execute, ResolveFlags::NO_SYMLINKS);
        }
    }

    // Outside what is hidden, another command could have swapped in a link since the path was checked.
    let links = |path| if is_in(path, &policy.hidden) { ResolveFlags::empty() } else { ResolveFlags::NO_SYMLINKS };
    let failed = |path: &Path, error| io::Error::other(format!("cannot grant access to {}: {error}", path.display()));
    for area in policy.listed_areas() {
        rules.grant_area(&area, read, links(area.top)).map_err(|error| failed(area.top, error))?;
    }
    let writable = policy.writable.iter().map(|path| (path, links(path)));
    for (path, links) in writable.chain(policy.owned.iter().map(|path| (path, ResolveFlags::NO_SYMLINKS))) {
        rules.grant(path, write, links).map_err(|error| failed(path, error))?;
    }
    Option::from(rules.0).ok_or_else(|| io::Error::other("Landlock made no ruleset"))
}

fn disks() -> Vec<PathBuf> {
    let devices = system::entries("/dev").filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_block_device()));
    devices.map(|entry| entry.path()).chain(["/dev/mapper".into()]).collect()
}

struct Rules(RulesetCreated);

impl Rules {
    /// Landlock cannot deny, so a hole is left by granting all that stands beside it and its ancestors.
    fn grant_area(&mut self, area: &Area, access: Access, links: ResolveFlags) -> io::Result<()> {
        if area.holes.is_empty() {
            return self.grant(area.top, access, links);
        }
        let leading_there: BTreeSet<&Path> = area.holes.iter().flat_map(|hole| hole.ancestors()).collect();
        for dir in leading_there.iter().filter(|dir| area.holds(dir)) {
            // A link may lead into a hole, and what else it may lead to is granted in its own right.
            for entry in system::entries(dir).filter(|entry| entry.file_type().is_ok_and(|kind| !kind.is_symlink())) {
                if !leading_there.contains(entry.path().as_path()) {
                    // It may have vanished meanwhile.
                    let _ = self.grant(&entry.path(), access, ResolveFlags::NO_SYMLINKS);
                }
            }
        }
        if access.contains(AccessFs::ReadDir) && area.holds(area.top) {
            self.grant(area.top, AccessFs::ReadDir.into(), links)?;
        }
        Ok(())
    }

    fn grant(&mut self, path: &Path, access: Access, links: ResolveFlags) -> io::Result<()> {
        let handle = openat2(CWD, path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty(), links)?;
        let is_dir = FileType::from_raw_mode(rustix::fs::fstat(&handle)?.st_mode).is_dir();
        let access = if is_dir { access } else { access & AccessFs::from_file(ABI::V5) };
        (&mut self.0).add_rule(PathBeneath::new(handle, access)).map(drop).map_err(io::Error::other)
    }
}
