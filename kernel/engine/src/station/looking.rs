//! What the kernel finds out for itself after each node, instead of taking an agent's word: the ticket and the branch.

use conduit_flow::{BRANCH_KEY, Station, Ticket};
use conduit_store::now;

use super::Workshop;
use crate::slots::Hands;
use crate::tracker::{TrackerClient, TrackerFault};
use crate::visit::{News, Report, Setback, Sight, Visit};

impl Workshop {
    fn tracker_client(&self) -> Result<Box<dyn TrackerClient>, String> {
        let tracker = self.flow.tracker().ok_or("the flow has no tracker")?;
        (self.services.trackers)(&tracker.access, &self.environment).map_err(|fault| fault.to_string())
    }

    /// About the card's ticket. The outer error is the driver's stopping it.
    pub(super) fn ask_tracker<T: Send + 'static>(
        &self,
        visit: &Visit,
        hands: &mut Hands,
        ask: fn(&mut dyn TrackerClient, &str) -> Result<T, TrackerFault>,
    ) -> Result<Result<T, String>, Setback> {
        let Some(id) = visit.ticket().map(|ticket| ticket.id.clone()) else {
            return Ok(Err("it has no ticket".into()));
        };
        let client = self.tracker_client();
        let answer = hands.unless_stopped(move || ask(&mut *client?, &id).map_err(|fault| fault.to_string()))?;
        answer.ok_or(Setback::Interrupted)
    }

    /// `None` if the tracker cannot say, which stops no work.
    pub fn ticket_now(&self, id: &str) -> Option<Ticket> {
        self.tracker_client().ok()?.get(id).ok().flatten()
    }

    pub(super) fn has_left_off(&self, visit: &Visit) -> bool {
        let ticket = visit.ticket().and_then(|ticket| self.ticket_now(&ticket.id));
        ticket.zip(self.flow.tracker()).is_some_and(|(ticket, tracker)| !tracker.is_active(&ticket.state))
    }

    /// `None` where no edge will be chosen by it.
    pub fn look(&self, station: &Station, visit: &Visit, report: &Report, hands: &mut Hands) -> Option<Sight> {
        let stays =
            matches!(report, Err(Setback::Interrupted | Setback::Paused | Setback::PutOff { .. } | Setback::Asks(..)));
        visit.walk.as_ref().filter(|_| !stays)?;
        let (at, mut ticket) = (now(), None);
        if visit.ticket().is_some() {
            match self.ask_tracker(visit, hands, |client, id| client.get(id)).ok()? {
                Ok(found) => ticket = found,
                Err(why) => hands.tell(visit, News::Note("tracker_failed", why)),
            }
        }
        let read = self.flow.state.is_kernels(BRANCH_KEY).then(|| self.branch(station, visit, hands));
        Some(Sight { at, ticket, branch: read })
    }

    /// `None` outside a repository, and on no branch.
    pub(super) fn branch(&self, station: &Station, visit: &Visit, hands: &mut Hands) -> Option<String> {
        const BRANCH_BYTES_MAX: usize = 255;
        self.space.is_own(".git".as_ref()).then_some(())?;
        let name = self.git(station, &["symbolic-ref", "--quiet", "HEAD"], visit, hands).ok()?;
        Some(String::from_utf8(name).ok()?.trim().strip_prefix("refs/heads/")?.to_owned())
            .filter(|it| it.len() <= BRANCH_BYTES_MAX)
    }
}
