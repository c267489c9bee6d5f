//! The builtins that act on the forge.
//!
//! Git runs in two ways that never mix. In the workspace, whose settings and hooks are anybody's, it is confined and has no
//! token ([`inside`]). With the token it works only in the kernel's own [`mirror`]. Commits cross as bundles.

mod checkout;
mod handoff;
mod inside;
mod merge;
mod mirror;
mod status;

use std::path::PathBuf;
use std::sync::mpsc;

use conduit_flow::{ForgeSettings, Station, Template, Values, decode_text, json};
use conduit_store::{Dealings, Head};
use serde_json::Value;

use crate::dealing::Deed;
use crate::forge::{Forge, ForgeFault};
use crate::slots::Hands;
use crate::station::Workshop;
use crate::visit::{News, Setback, Visit};

/// One attempt at one of them.
pub(super) struct Task<'a> {
    shop: &'a Workshop,
    station: &'a Station,
    visit: &'a Visit,
    hands: &'a mut Hands,
    settings: &'a ForgeSettings,
    /// As they were when it began.
    dealings: &'a Dealings,
}

enum Halt {
    Setback(Setback),
    /// Trying again would not help. The code is for edges to read.
    Refused(&'static str, String),
}

impl From<Setback> for Halt {
    fn from(setback: Setback) -> Self {
        Halt::Setback(setback)
    }
}

impl From<Halt> for Setback {
    fn from(halt: Halt) -> Self {
        match halt {
            Halt::Setback(setback) => setback,
            Halt::Refused(code, why) => Setback::Broken(format!("{code}: {why}")),
        }
    }
}

/// Every builtin looks before it writes, so one whose write is in doubt can simply come again.
impl From<ForgeFault> for Halt {
    fn from(fault: ForgeFault) -> Self {
        let (reason, is_rate_limit) = (fault.to_string(), false);
        match fault {
            ForgeFault::RateLimited(_, wait) => Setback::PutOff { reason, wait: Some(wait), is_rate_limit }.into(),
            ForgeFault::Unavailable(_) | ForgeFault::Unsure(_) => {
                Setback::PutOff { reason, wait: None, is_rate_limit }.into()
            }
            ForgeFault::Refused(_) | ForgeFault::Misconfigured(_) => Halt::Refused("forge_refused", reason),
        }
    }
}

fn short(sha: &str) -> &str {
    &sha[..sha.floor_char_boundary(12)]
}

fn is_sha(text: &str) -> bool {
    text.len() == 40 && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

fn written(key: Option<&String>, value: Value) -> Values {
    key.map(|key| (key.clone(), value)).into_iter().collect()
}

impl Workshop {
    pub(super) fn forge_task<'a>(
        &'a self,
        station: &'a Station,
        visit: &'a Visit,
        hands: &'a mut Hands,
    ) -> Result<Task<'a>, Setback> {
        let known = self.flow.forge().zip(visit.dealings.as_deref());
        let (settings, dealings) = known.ok_or(Setback::Blocked("the flow has no `forge`".to_owned()))?;
        Ok(Task { shop: self, station, visit, hands, settings, dealings })
    }

    /// The commit that the pass's input names: a webhook's envelope, or its payload.
    pub fn event_head(&self) -> Option<Head> {
        let bytes = std::fs::read(self.site.dir.inbox().join("input")).ok()?;
        let input: Value = json::parse_tree(&decode_text(&bytes).ok()?).ok()?;
        let read = self.services.forges.read_event;
        read(&input["body"]).or_else(|| read(&input)).filter(|head| is_sha(&head.sha))
    }
}

impl<'a> Task<'a> {
    fn rehearses(&self) -> bool {
        self.shop.services.forges.rehearses
    }

    fn note(&self, kind: &'static str, detail: String) {
        self.hands.tell(self.visit, News::Note(kind, detail));
    }

    /// Returns once the deed is in the store.
    fn tell(&self, deed: Deed) -> Result<(), Setback> {
        let (answer, stored) = mpsc::channel();
        self.hands.tell(self.visit, News::Forge(deed, answer));
        stored.recv().map_err(|_| Setback::Interrupted)
    }

    fn record(&self, change: impl FnOnce(&mut Dealings) + Send + 'static) -> Result<(), Setback> {
        self.tell(Deed::Record(Box::new(change)))
    }

    fn event(&self) -> Result<Option<&'a Head>, Halt> {
        match &self.dealings.event {
            Some(head) if !self.settings.allows(&head.repo) => {
                Err(Halt::Refused("repo_not_allowed", format!("{:?} is not in `forge.repo`", head.repo)))
            }
            event => Ok(event.as_ref()),
        }
    }

    fn repo(&self) -> Result<&'a str, Halt> {
        let repo = self.event()?.map(|head| head.repo.as_str()).or(self.settings.only_repo());
        repo.ok_or(Halt::Refused("no_repository", "`forge.repo` allows several, and the input names none".to_owned()))
    }

    /// With a client of its own, and so with a fresh token.
    fn ask<T: Send + 'static>(
        &mut self,
        repo: &str,
        ask: impl FnOnce(&mut dyn Forge) -> Result<T, ForgeFault> + Send + 'static,
    ) -> Result<T, Halt> {
        let mut forge = (self.shop.services.forges.open)(&self.settings.access, repo, &self.shop.environment)?;
        Ok(self.hands.unless_stopped(move || ask(&mut *forge))?.ok_or(Setback::Interrupted)??)
    }

    fn fill(&self, template: Option<&Template>) -> Result<Option<String>, Setback> {
        let filled = template.map(|template| self.shop.fill(self.station, template, self.visit)).transpose()?;
        Ok(filled.map(|text| String::from_utf8_lossy(&text).trim().to_owned()).filter(|text| !text.is_empty()))
    }

    /// What the flow and the kernel put in the workspace, which is no part of the repository.
    fn own_paths(&self) -> Vec<PathBuf> {
        let flow = &self.shop.flow;
        let outputs = flow.stations.iter().flat_map(|station| &station.outputs).filter(|it| !it.in_card_dir);
        let given = flow.input_path().into_iter().chain(self.shop.attachments.iter().map(|it| &it.path));
        outputs.map(|it| &it.path).chain(given).map(|path| path.as_path().to_owned()).collect()
    }
}
