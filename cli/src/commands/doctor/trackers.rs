//! Whether each flow's tracker lets us read its tickets.

use conduit_adapters::trackers;
use conduit_flow::{Flow, Gates, Manifest};

use super::Checkup;

impl Checkup {
    /// Writes nothing, so it cannot tell whether moves and comments will be allowed.
    pub(super) fn trackers(&mut self, flows: &[Flow], manifest: &Manifest) -> anyhow::Result<()> {
        for (flow, tracker) in flows.iter().filter_map(|flow| Some((flow, flow.tracker()?))) {
            let gates = manifest.gates.get(&flow.name).unwrap_or(&Gates::default()).over(&tracker.gates);
            let listed = trackers::open(&tracker.access, &self.environment)
                .and_then(|mut client| client.list(&tracker.active_states, gates.labels()));
            let what = format_args!("flow {} can read its tickets in {}", flow.name, tracker.access.kind);
            if let Some(tickets) = self.report(what, listed)? {
                let passing = tickets.iter().filter(|ticket| gates.objection(ticket).is_none()).count();
                self.out.line(format_args!("note  active tickets that pass its gates: {passing}"))?;
            }
        }
        Ok(())
    }
}
