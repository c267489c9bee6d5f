//! Whether the programs that a flow's harnesses start are there.

use std::collections::BTreeSet;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use conduit_flow::{EnvValue, Flow};

use super::Checkup;

impl Checkup {
    pub(super) fn harnesses(&mut self, flow: &Flow) -> anyhow::Result<()> {
        let agents = flow.stations.iter().filter_map(|station| station.work.agent());
        let wanted: BTreeSet<_> = agents
            .filter_map(|agent| {
                let search_path = match agent.env.get("PATH") {
                    Some(EnvValue::Literal(path)) => Some(path.clone()),
                    Some(EnvValue::From(name)) => self.environment.get(name),
                    None => self.environment.get("PATH"),
                };
                Some((&agent.profile()?.name, agent.profile()?.command.first()?, search_path.unwrap_or_default()))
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
