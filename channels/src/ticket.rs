//! Moves a ticket, or comments on it.

use conduit_adapters::trackers;
use conduit_engine::ticketing::{self, Move};
use conduit_engine::tracker::TrackerClient;
use conduit_engine::{Bucket, Environment};
use conduit_flow::{TrackerAccess, fold, is_among, sha256_hex};
use conduit_store::{Message, StoreError, Tx, now};

use crate::errand::{Desk, Done, Fault};
use crate::route::Lack;

/// Within what GitHub allows for new content, which is the least of the three.
const WRITES_A_MINUTE: u32 = 60;
const BURST: u32 = 10;

/// Only the adapter knows which of its variables it can do without.
pub(crate) fn lack(access: &TrackerAccess, environment: &Environment) -> Option<Lack> {
    let why = trackers::open(access, environment).err()?.to_string();
    let is_named = |name: &&String| why.split(' ').any(|word| word == *name) && environment.secret(name).is_none();
    let unset = access.secrets.iter().find(is_named).map(|name| Lack::unset(name));
    Some(unset.unwrap_or_else(|| Lack::faulty("the tracker cannot be used:")(why)))
}

pub(crate) struct TicketDesk {
    client: Box<dyn TrackerClient>,
    lane: String,
    /// The states from which the move in hand may be made.
    expected: Vec<String>,
}

impl TicketDesk {
    pub fn open(access: &TrackerAccess, environment: &Environment) -> Result<Self, Fault> {
        // Limits are kept for each account.
        let account =
            sha256_hex(Vec::from_iter(access.secrets.iter().filter_map(|it| environment.secret(it))).concat());
        let lane = format!("tracker/{}/{}", access.kind, &account[..12]);
        Ok(Self { client: trackers::open(access, environment)?, lane, expected: Vec::new() })
    }

    fn transition(&mut self, id: &str, to: &str) -> Result<Done, Fault> {
        let Some(ticket) = self.client.get(id)? else { return Ok(Done::Dropped("the ticket is gone".to_owned())) };
        // One that is there already may have been left half moved.
        if fold(&ticket.state) != fold(to) && !is_among(&ticket.state, &self.expected) {
            return Ok(Done::Dropped(format!("{} has been moved to {} meanwhile", ticket.identifier, ticket.state)));
        }
        self.client.transition(id, to)?;
        Ok(Done::Made(String::new()))
    }
}

impl Desk for TicketDesk {
    fn lane(&self) -> Bucket {
        Bucket::new(&self.lane, WRITES_A_MINUTE, BURST)
    }

    fn consult(&mut self, tx: &Tx, message: &Message) -> Result<(), StoreError> {
        self.expected = ticketing::states_before(tx, message)?;
        Ok(())
    }

    fn is_repeatable(&self, message: &Message) -> bool {
        Move::of(message).is_some()
    }

    fn find(&mut self, message: &Message) -> Result<Option<String>, Fault> {
        Ok(self.client.has_comment(&message.to.target, &message.marker)?.then(String::new))
    }

    fn perform(&mut self, message: &Message) -> Result<Done, Fault> {
        let id = &message.to.target;
        match Move::of(message) {
            Some(Move { to, .. }) => self.transition(id, &to),
            None => {
                Ok(self.client.comment(id, &message.body.text, &message.marker).map(|()| Done::Made(String::new()))?)
            }
        }
    }

    fn refused(&self, tx: &Tx, message: &Message) -> Result<(), StoreError> {
        ticketing::explain_refusal(tx, message, now())
    }

    fn refusal(&self) -> &'static str {
        "tracker_write_refused"
    }
}
