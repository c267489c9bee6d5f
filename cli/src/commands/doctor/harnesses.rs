//! Whether the programs that a flow's agents start are there, and their variables.

use std::collections::BTreeSet;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use conduit_flow::{EnvValue, Flow};

use super::Checkup;

impl Checkup {
    pub(super) fn allowed_programs(&mut self, flow: &Flow, home: &Path) -> anyhow::Result<()> {
        // That the flow cannot run at all has been reported.
        for program in conduit_engine::missing_programs(flow, home, &self.environment).unwrap_or_default() {
            let fix = "install it; if it is in your home or in /opt, list its directory in `security.readable`";
            let what = format_args!("`{program}` is found where the agents of flow {} can read it", flow.name);
            self.report(what, Err::<(), _>(fix))?;
        }
        Ok(())
    }

    /// A provider's own variables are alternatives to one another, so only those that the flow names count.
    pub(super) fn harness_variables(&mut self, flow: &Flow) -> anyhow::Result<()> {
        let mut unset = BTreeSet::new();
        for agent in flow.stations.iter().filter_map(|station| station.work.agent()) {
            let Some(profile) = agent.profile() else { continue };
            for value in agent.env.values() {
                if let EnvValue::From(name) = value
                    && !profile.vetted.traits.variables.contains(name)
                    && self.secret(name).is_none()
                {
                    unset.insert((name, &profile.name));
                }
            }
        }
        unset.into_iter().try_for_each(|(name, harness)| {
            self.unsure(format_args!("{name} is unset, so the harness {harness} of flow {} goes without it", flow.name))
        })
    }

    pub(super) fn harnesses(&mut self, flow: &Flow) -> anyhow::Result<()> {
        let agents = flow.stations.iter().filter_map(|station| station.work.agent());
        let wanted: BTreeSet<_> = agents
            .filter_map(|agent| {
                let search_path = conduit_engine::search_path(agent, &self.environment);
                Some((&agent.profile()?.name, agent.profile()?.command.first()?, search_path))
            })
            .collect();
        for (name, program, search_path) in wanted {
            let dirs = if program.contains('/') {
                vec![PathBuf::new()]
            } else {
                std::env::split_paths(&search_path).collect()
            };
            let mut candidates =
                dirs.iter().filter_map(|dir| flow.project_root.join(dir).join(program).metadata().ok());
            let found = candidates.find(|it| it.is_file() && it.permissions().mode() & 0o111 != 0);
            let found = found.ok_or("install it, or give its whole path as the profile's `command`");
            self.report(format_args!("`{program}` is found, for the harness {name} of flow {}", flow.name), found)?;
        }
        Ok(())
    }
}
