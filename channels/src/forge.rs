//! Sets a commit's status, or keeps a pull request's comment up to date.

use conduit_engine::forge::{Forge, ForgeErrand, ForgeFault};
use conduit_engine::{Bucket, Environment};
use conduit_flow::{ForgeAccess, sha256_hex};
use conduit_store::Message;
use serde::Deserialize;

use crate::errand::{Desk, Done, Fault};

/// Within what GitHub allows for new content.
const WRITES_A_MINUTE: u32 = 60;
const BURST: u32 = 10;

pub(crate) struct ForgeDesk {
    pub access: ForgeAccess,
    pub environment: Environment,
}

impl From<ForgeFault> for Fault {
    fn from(fault: ForgeFault) -> Self {
        let why = fault.to_string();
        match fault {
            ForgeFault::RateLimited(_, wait) => Fault::RateLimited(why, wait),
            // A token can be replaced.
            ForgeFault::Unavailable(_) | ForgeFault::Misconfigured(_) => Fault::Unavailable(why),
            ForgeFault::Unsure(_) => Fault::Unsure(why),
            ForgeFault::Refused(_) => Fault::Refused(why),
        }
    }
}

fn errand(message: &Message) -> Result<ForgeErrand, Fault> {
    let details = message.body.details.as_ref().and_then(|details| ForgeErrand::deserialize(details).ok());
    details.ok_or_else(|| Fault::Refused("it does not say what to do".to_owned()))
}

impl ForgeDesk {
    fn client(&self, repo: &str) -> Result<Box<dyn Forge>, ForgeFault> {
        (conduit_adapters::forges::FORGES.open)(&self.access, repo, &self.environment)
    }
}

impl Desk for ForgeDesk {
    fn lane(&self) -> Bucket {
        // Limits are kept for each account.
        let account = sha256_hex(self.environment.secret(&self.access.secret).unwrap_or_default());
        Bucket::new(&format!("forge/{}/{}", self.access.kind, &account[..12]), WRITES_A_MINUTE, BURST)
    }

    /// An edit becomes a new comment if the old one has been deleted.
    fn is_repeatable(&self, message: &Message) -> bool {
        matches!(errand(message), Ok(ForgeErrand::Status { .. }))
    }

    fn find(&mut self, message: &Message) -> Result<Option<String>, Fault> {
        let ForgeErrand::Comment { repo, number } = errand(message)? else { return Ok(None) };
        Ok(self.client(&repo)?.find_comment(number, &message.marker)?)
    }

    fn perform(&mut self, message: &Message) -> Result<Done, Fault> {
        let Message { body, marker, posted, .. } = message;
        Ok(Done::Made(match errand(message)? {
            ForgeErrand::Status { repo, sha, context, state } => {
                self.client(&repo)?.set_status(&sha, &context, state, &body.text).map(|()| String::new())?
            }
            ForgeErrand::Comment { repo, number } => {
                let mut forge = self.client(&repo)?;
                match posted {
                    Some(at) if forge.edit_comment(&at.id, &body.text, marker)? => at.id.clone(),
                    _ => forge.comment(number, &body.text, marker)?,
                }
            }
        }))
    }
}
