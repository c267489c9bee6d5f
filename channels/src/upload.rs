//! Files. Giving Slack the bytes can be done twice; sharing them cannot, and shows only after a while.

use std::sync::mpsc::{self, RecvTimeoutError};

use conduit_adapters::slack::{Share, Slack, SlackError};
use conduit_store::{Message, Millis, OutgoingFile, Progress, SendState, millis, now};

use crate::sender::{Hitch, Place, SETTLING_MS, Sender, landed, oldest_secs, time_left};

const POLL_FIRST_MS: Millis = 200;
/// A share may take this many times a call's timeout to show.
const SHARE_PATIENCE: Millis = 6;

impl Sender {
    pub(crate) fn upload(&mut self, slack: &Slack, message: &mut Message, place: &Place) -> Result<(), Hitch> {
        if let Some(file) = message.body.file.clone().filter(|_| message.progress.upload_id.is_none()) {
            message.progress.upload_id = Some(self.transfer(slack, message, &file)?);
        }
        self.share(slack, message, place)
    }

    /// Keeps the claim for as long as the bytes take.
    fn transfer(&mut self, slack: &Slack, message: &mut Message, file: &OutgoingFile) -> Result<String, Hitch> {
        let (done, result) = mpsc::channel();
        std::thread::scope(|scope| {
            scope.spawn(move || done.send(slack.upload(file)));
            loop {
                match result.recv_timeout(slack.timeout / 3) {
                    Ok(uploaded) => return Ok(uploaded?),
                    Err(RecvTimeoutError::Timeout) => self.keep(slack, message)?,
                    Err(RecvTimeoutError::Disconnected) => return Err(Hitch::Yielded),
                }
            }
        })
    }

    fn keep(&mut self, slack: &Slack, message: &mut Message) -> Result<(), Hitch> {
        message.next_at = Some(now() + millis(slack.timeout));
        if self.store.write(|tx| tx.message_save(message, now()))? { Ok(()) } else { Err(Hitch::Yielded) }
    }

    fn share(&mut self, slack: &Slack, message: &mut Message, place: &Place) -> Result<(), Hitch> {
        (message.state, message.deadline) = (SendState::Unsure, now() + millis(slack.timeout));
        self.keep(slack, message)?;
        self.store.sync()?;
        if let Some((id, file)) = message.progress.upload_id.as_ref().zip(message.body.file.as_ref()) {
            slack.share(id, file, &place.post(), &message.body.text, time_left(message)?)?;
        }
        (message.progress.shared_at, message.next_at) = (Some(now()), Some(now()));
        Ok(())
    }

    pub(crate) fn reconcile_upload(
        &mut self,
        slack: &Slack,
        message: &mut Message,
        place: &Place,
    ) -> Result<(), Hitch> {
        let (id, asked_at) = (message.progress.upload_id.clone().unwrap_or_default(), now());
        let decides_at = match message.progress.shared_at {
            Some(shared_at) => shared_at + SHARE_PATIENCE * millis(slack.timeout),
            None => message.deadline + SETTLING_MS,
        };
        let share = slack.share_of(&id, &place.channel);
        let found = match &share {
            Ok(Share::Visible(at)) => Some(at.clone()),
            Ok(Share::NotYet) if asked_at < decides_at => None,
            Ok(_) | Err(SlackError::Permanent(_)) => slack.find_file(&id, &place.post(), oldest_secs(message))?,
            Err(_) => return Err(share.err().map_or(Hitch::Yielded, Hitch::Slack)),
        };
        match (found, message.progress.shared_at) {
            (Some(at), _) => landed(message, at),
            (None, since) if asked_at < decides_at => {
                let waited = since.map_or(SETTLING_MS / 3, |since| asked_at - since);
                message.next_at = Some((asked_at + waited.max(POLL_FIRST_MS)).min(decides_at));
            }
            (None, Some(_)) => {
                return Err(SlackError::Permanent("Slack took the file but has not shown it".to_owned()).into());
            }
            // Whether it was asked to share is unknown. It shares a file once, so asking again cannot double it.
            (None, None) => match self.share(slack, message, place) {
                Err(Hitch::Slack(SlackError::Permanent(_))) if matches!(share, Ok(Share::NoSuchFile)) => {
                    (message.progress, message.state, message.next_at) =
                        (Progress::default(), SendState::Pending, Some(now()));
                }
                Err(Hitch::Slack(SlackError::Permanent(_))) => {
                    (message.progress.shared_at, message.next_at) = (Some(now()), Some(now()))
                }
                other => other?,
            },
        }
        Ok(())
    }
}
