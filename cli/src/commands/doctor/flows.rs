//! Whether each flow loads, can run, and has its secrets.

use std::collections::BTreeSet;
use std::path::Path;

use conduit_channels::{Channels, Mode};
use conduit_flow::{Flow, Manifest};

use super::Checkup;

impl Checkup {
    /// The flows that load. One that does not is reported, and keeps no other from being checked.
    pub(super) fn load(&mut self, manifest: &Manifest) -> anyhow::Result<Vec<Flow>> {
        let mut flows = Vec::new();
        for (name, path) in &manifest.flows {
            let loaded = conduit_flow::load_under(path, crate::VENDORS, Some(manifest));
            flows.extend(self.report(format_args!("flow {name} loads"), loaded)?);
        }
        Ok(flows)
    }

    pub(super) fn flows(&mut self, flows: &[Flow], home: &Path) -> anyhow::Result<()> {
        for flow in flows {
            let fits = conduit_engine::check_flow(flow, home, &self.environment);
            self.report(format_args!("flow {} can run on this host", flow.name), fits)?;
            self.allowed_programs(flow, home)?;
            self.harnesses(flow)?;
            self.harness_variables(flow)?;
            let mut agents = flow.stations.iter().filter_map(|station| station.work.agent());
            if agents.any(|agent| agent.runs_programs()) && !conduit_sandbox::can_scope_signals() {
                self.out.line(format_args!(
                    "note  the agents of flow {} can signal this user's other processes; \
                     preventing that needs Landlock level 6 (Linux 6.12)",
                    flow.name
                ))?;
            }
        }
        let variables: BTreeSet<&str> = flows
            .iter()
            .flat_map(|flow| &flow.ingress)
            .flat_map(|binding| binding.required_secret_variables())
            .chain(flows.iter().filter(|flow| flow.uses_forge()).filter_map(|flow| Some(&*flow.forge()?.access.secret)))
            .collect();
        for variable in variables {
            self.report(format_args!("{variable} is set"), self.secret(variable).ok_or("it is unset or blank"))?;
        }
        let channels = Channels::new(Mode::Live, &self.environment);
        for to in flows.iter().flat_map(|flow| &flow.egress).map(|egress| &egress.address) {
            if let Some(probed) = channels.probe(to) {
                self.report(format_args!("{} to {} is set up", to.kind, to.target), probed)?;
            }
        }
        Ok(())
    }
}
