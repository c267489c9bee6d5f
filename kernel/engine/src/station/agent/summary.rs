//! The Summary Hook: the checks of integrity between an agent's saying that it is done and its card's moving on.

use std::fs::{self, FileType};
use std::path::{Path, PathBuf};

use conduit_flow::{Form, RelPath};
use conduit_store::Millis;
use rustix::fs::{CWD, Mode, OFlags, ResolveFlags, openat2};
use rustix::io::Errno;

use super::Shift;
use super::files::resolve;
use crate::services::Reply;
use crate::station::{blocked, locate};
use crate::visit::{Setback, Verdict};
use crate::workspace::Flush;

const NAMED_MAX: usize = 10;

impl Shift<'_> {
    /// `since` is when the agent first had the card on this visit. A [`Setback::Miss`] is for the agent to mend.
    pub(super) fn conclude(&mut self, last_words: &str, since: Millis) -> Result<Verdict, Setback> {
        let Shift { shop, station, agent, visit, .. } = *self;
        let (verdict, touched) = if agent.read_only {
            let reply = Reply { text: self.mask(last_words), ..Reply::default() };
            (shop.take_reply(reply, station, &agent.call, visit, self.checkpoint)?, Vec::new())
        } else {
            let touched = self.check_touched(since)?;
            self.checkpoint.writes = shop.read_block(station, visit, &self.mask(last_words))?;
            self.check_outputs(since)?;
            shop.check_plan(station)?;
            let named: Vec<_> = touched.iter().take(NAMED_MAX).map(|path| path.to_string_lossy()).collect();
            self.note("touched", format!("{} file(s) {}", touched.len(), named.join(" ")).trim_end());
            (Verdict::PASS, touched)
        };
        self.settle(touched);
        Ok(verdict)
    }

    /// What should not be there is taken out of the workspace, whatever becomes of the card.
    pub(super) fn check_touched(&self, since: Millis) -> Result<Vec<PathBuf>, Setback> {
        let (mut touched, mut problems) = (Vec::new(), Vec::new());
        for (path, kind) in self.shop.space.touched_since(&self.bounds.owned, since) {
            match self.objection(&path, kind) {
                Some(why) => {
                    self.shop.space.expel(&path).map_err(blocked("set aside", &path))?;
                    problems.push(format!("`{}` {why}, and has been removed", path.display()));
                }
                None => touched.extend((!path.starts_with(".git")).then_some(path)),
            }
        }
        for (path, digest) in self.shop.scripts().filter(|(path, _)| touched.iter().any(|it| it == path.as_path())) {
            let found = self.shop.space.digest(path.as_path(), Flush::No).ok().flatten();
            if found.as_ref() != Some(digest) {
                self.shop.space.revert(path.as_path()).map_err(blocked("restore", path.as_path()))?;
                problems.push(format!("`{path}` is a script that a station runs, so the change has been taken out"));
            }
        }
        problems.truncate(NAMED_MAX);
        if problems.is_empty() { Ok(touched) } else { Err(Setback::miss("integrity", problems.join("; "))) }
    }

    fn objection(&self, path: &Path, kind: FileType) -> Option<&'static str> {
        let absolute = self.shop.site.workspace.join(path);
        // A later command may have more rights than the agent, and would follow the link with those.
        let leads_out = || {
            let target = fs::read_link(&absolute).map(|target| absolute.with_file_name(target));
            is_magic(&absolute)
                || !target.and_then(|it| resolve(&it)).is_ok_and(|real| self.shop.law_policy().lets_read(&real))
        };
        if self.shop.space.is_projects(path) {
            Some("took the place of the project's own, which this run cannot change")
        } else if kind.is_symlink() {
            leads_out().then_some("is a link that leads out of bounds")
        } else {
            (!kind.is_file()).then_some("is neither a file, a directory nor a link")
        }
    }

    fn check_outputs(&mut self, since: Millis) -> Result<(), Setback> {
        let (shop, call) = (self.shop, &self.agent.call);
        let miss = |path: &Path, why: &str| Setback::miss("integrity", format!("`{}`: {why}", path.display()));
        let paths: Vec<_> = self.station.outputs.iter().map(|it| locate(it, &self.visit.assignment)).collect();
        for path in &paths {
            match shop.space.kind(path).map_err(|error| miss(path, &error.to_string()))? {
                None => return Err(miss(path, "it has not been written")),
                Some(kind) if kind.is_symlink() => return Err(miss(path, "an output may not be a link")),
                Some(_) if !shop.space.has_changed_since(path, since) => {
                    return Err(miss(path, "it has not been written: what is there was there before this task"));
                }
                Some(_) => {}
            }
        }
        if let (Form::Json(Some(schema)), Some(path)) = (&call.form, paths.first()) {
            let value = shop.check_fit(path, schema).map_err(|why| miss(path, &why))?;
            self.checkpoint.fields = call.exported_from(&value).collect();
        }
        Ok(())
    }

    pub(super) fn is_script(&self, path: &Path) -> bool {
        self.shop.scripts().map(|(script, _)| script).map(RelPath::as_path).any(|script| script == path)
    }
}

/// Whether it leads through a link such as `/proc/self/cwd`, which means something else to each process.
fn is_magic(link: &Path) -> bool {
    let opened = openat2(CWD, link, OFlags::PATH | OFlags::CLOEXEC, Mode::empty(), ResolveFlags::NO_MAGICLINKS);
    matches!(opened, Err(Errno::LOOP))
}
