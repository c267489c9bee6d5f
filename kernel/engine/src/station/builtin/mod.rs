//! The kernel's own workers, which alone hold the tracker's and the forge's keys.

mod forge;
mod ticket;

use conduit_flow::{Builtin, Station, Values};

use super::Workshop;
use crate::slots::Hands;
use crate::visit::{Setback, Visit};

impl Workshop {
    pub(super) fn run_builtin(
        &self,
        station: &Station,
        builtin: &Builtin,
        visit: &Visit,
        hands: &mut Hands,
    ) -> Result<Values, Setback> {
        let mut writes = match builtin {
            Builtin::HasPlan { marker, authors, key, text_key } => {
                let plan = self.find_plan(marker, authors, visit, hands)?;
                let text = text_key.clone().zip(plan.clone().map(Into::into));
                text.into_iter().chain([(key.clone(), plan.is_some().into())]).collect()
            }
            Builtin::Comment(template) => self.comment(station, template, visit, hands)?,
            Builtin::RecordValidation(validation) => self.record_validation(validation, visit, hands),
            Builtin::Checkout(rule) => self.forge_task(station, visit, hands)?.checkout(rule)?,
            Builtin::PublishHandoff(rule) => self.forge_task(station, visit, hands)?.publish(rule)?,
            Builtin::MergePr(rule) => self.forge_task(station, visit, hands)?.merge(rule)?,
            Builtin::CommitStatus(rule) => self.forge_task(station, visit, hands)?.set_status(rule)?,
        };
        // It may have more to say than the station has asked for.
        writes.retain(|key, _| station.yields.writes.contains(key));
        self.checked(station, visit, writes)
    }
}
