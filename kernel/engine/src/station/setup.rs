//! Gets a run's directories ready for a pass, new or resumed.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::Path;
use std::sync::Arc;

use conduit_flow::{Cwd, Flow, Hook, Ticket, WorkspaceMode};
use conduit_sandbox::Job;
use conduit_store::{PassKey, Run, Tx};

use super::command::plain_job;
use super::variables::ticket_variables;
use super::{MARKER, Workshop, git, leftovers};
use crate::environment::Environment;
use crate::error::{Result, failed_to};
use crate::input::{pass_input, write_events};
use crate::services::Services;
use crate::site::Site;
use crate::workspace::Workspace;

const INHERITED: [&str; 4] = ["PATH", "HOME", "LANG", "TZ"];
const PATH_DEFAULT: &str = "/usr/local/bin:/usr/bin:/bin";

impl Workshop {
    pub fn new(run: &Run, flow: Arc<Flow>, site: Site, environment: Environment, services: Services) -> Result<Self> {
        let base_env = base_env(run, &flow, &site, &environment);
        if site.mode == WorkspaceMode::Git && !site.workspace.exists() {
            git::clone(&site, &base_env).map_err(failed_to("clone", &site.project_root))?;
        }
        let policy = site.prepare(&flow)?;
        let mut space = Workspace::new(&site).map_err(failed_to("open", &site.workspace))?;
        if flow.checks_out() {
            space.pin_inputs(&flow);
        }
        Ok(Self {
            has_agents: flow.stations.iter().any(|station| station.work.agent().is_some()),
            flow,
            run: run.clone(),
            site,
            space,
            policy,
            environment,
            base_env,
            previous_input: None,
            attachments: Vec::new(),
            services,
        })
    }

    /// Lets a clone catch up with the project.
    pub fn refresh(&self) {
        if self.site.mode == WorkspaceMode::Git && self.flow.has_law() {
            git::fast_forward_under_law(&self.site, &self.base_env, self.law_policy());
        } else if self.site.mode == WorkspaceMode::Git {
            git::fast_forward(&self.site, &self.base_env, self.policy.clone());
        }
    }

    /// Links the project in, and writes out what the pass is given.
    pub fn stock(&mut self, tx: &Tx) -> Result<()> {
        let (pass, inbox) = (self.run.latest_pass(), self.site.dir.inbox());
        let input = pass_input(tx, &self.run, pass)?;
        if self.run.origin.is_some() {
            self.attachments = tx.pass_chat_contexts(pass)?.into_iter().flat_map(|chat| chat.attachments).collect();
        }
        let mut cards = Vec::new();
        if self.flow.stations.iter().any(|station| station.fan_out.is_some()) {
            for number in 1..=pass.number {
                let mut found = tx.cards_of(PassKey { number, ..pass })?;
                // What an earlier pass's children made does not count in this one.
                found.iter_mut().filter(|_| number < pass.number).for_each(|card| card.records.clear());
                cards.append(&mut found);
            }
        }
        let has_begun = cards.iter().any(|card| !card.records.is_empty());
        let owned = cards.iter().flat_map(|card| &card.assignment.owned_paths).map(|path| path.as_path());
        let old = if has_begun { Vec::new() } else { leftovers(&self.flow, &cards) };
        self.lay_out(owned, input.as_deref())
            .and_then(|()| old.iter().try_for_each(|path| self.space.discard(path)))
            .map_err(failed_to("prepare", &self.site.workspace))?;

        fs::write(inbox.join("input"), input.unwrap_or_default()).map_err(failed_to("write to", &inbox))?;
        // The dealings take the pass's number before its first station, so a resume keeps what the pass has made.
        if self.flow.checks_out() && pass.number > 1 && tx.dealings(&self.run.id)?.pass != pass.number {
            self.forget_last_commit().map_err(failed_to("clear", self.site.dir.path()))?;
        }
        let mut events =
            BufWriter::new(File::create(inbox.join("events.jsonl")).map_err(failed_to("write to", &inbox))?);
        write_events(tx, pass, &mut events, |error| failed_to("write to", &inbox)(error))?;
        events.flush().map_err(failed_to("write to", &inbox))?;

        if self.flow.stations.iter().filter_map(|station| station.work.template()).any(|it| it.uses("previous"))
            && let Some(previous) = tx.pass_before(pass, true)?
        {
            self.previous_input = pass_input(tx, &self.run, previous)?;
        }
        Ok(())
    }

    fn lay_out<'a>(&'a self, owned: impl Iterator<Item = &'a Path>, input: Option<&[u8]>) -> io::Result<()> {
        let input = self.flow.input_path().map(|path| path.as_path()).zip(input);
        let outputs = self.flow.stations.iter().flat_map(|station| &station.outputs);
        let outputs = outputs.filter(|output| !output.in_card_dir).map(|output| output.path.as_path());
        let attached = self.attachments.iter().map(|attachment| attachment.path.as_path());
        for path in outputs.chain(owned).chain(attached).chain(input.map(|(path, _)| path)) {
            self.space.declare(path)?;
        }
        for command in self.flow.stations.iter().filter_map(|station| station.work.command()) {
            if let Some(Cwd::Inside(dir)) = &command.cwd {
                self.space.declare_dir(dir.as_path())?;
            }
        }
        self.space.restore_links()?;
        if self.run.passes > 1 {
            self.space.prune_links()?;
        }
        input.map_or(Ok(()), |(path, content)| self.space.ensure_content(path, content))
    }
}

pub(crate) fn hook_job(
    hook: Hook,
    script: &str,
    run: &Run,
    flow: &Flow,
    site: &Site,
    ticket: Option<&Ticket>,
    environment: &Environment,
) -> Result<Job> {
    let (policy, mut env) = (site.prepare(flow)?, base_env(run, flow, site, environment));
    // Those files are written once the workspace is ready.
    env.retain(|name, _| !["CONDUIT_INPUT", "CONDUIT_EVENTS"].contains(&name.as_str()));
    env.extend(environment.values_of(&flow.provision.env));
    if let Some(ticket) = ticket {
        let path = site.dir.inbox().join("issue");
        fs::write(&path, format!("{}\n", serde_json::json!(ticket))).map_err(failed_to("write", &path))?;
        env.extend(ticket_variables(ticket).chain([("CONDUIT_ISSUE".to_owned(), path.to_string_lossy().into_owned())]));
    }
    Ok(Job {
        program: "bash".to_owned(),
        args: vec!["-lc".to_owned(), script.to_owned()],
        env,
        timeout: flow.provision.timeout,
        network: flow.provision.network,
        policy,
        ..plain_job(site, site.workspace.clone(), format!("pass {}, hook {hook}", run.passes))
    })
}

fn base_env(run: &Run, flow: &Flow, site: &Site, environment: &Environment) -> BTreeMap<String, String> {
    let text = |path: &Path| path.to_string_lossy().into_owned();
    let own = [
        ("TMPDIR", text(&site.dir.tmp())),
        ("XDG_CACHE_HOME", text(&site.dir.cache())),
        ("CONDUIT_RUN_ID", run.id.to_string()),
        ("CONDUIT_PASS", run.passes.to_string()),
        ("CONDUIT_FLOW_DIR", text(flow.dir())),
        ("CONDUIT_INPUT", text(&site.dir.inbox().join("input"))),
        ("CONDUIT_EVENTS", text(&site.dir.inbox().join("events.jsonl"))),
        (MARKER, text(site.dir.path())),
    ];
    // systemd gives a service no HOME unless its unit names a user.
    let fallbacks = [("PATH", PATH_DEFAULT.to_owned()), ("HOME", text(&site.dir.cache()))];
    let inherited = INHERITED.into_iter().filter_map(|name| Some((name, environment.get(name)?)));
    let caches = site.caches.iter().map(|(name, dir)| (name.as_str(), text(dir)));
    fallbacks
        .into_iter()
        .chain(inherited)
        .chain(own)
        .chain(caches)
        .map(|(name, value)| (name.to_owned(), value))
        .collect()
}
