//! Stations at which a person decides. A card comes here twice: to put the question, and to take the answer.

use std::collections::HashSet;
use std::io;

use conduit_flow::{Ask, Audience, OnTimeout, Purpose, Station, decode_text};
use conduit_store::{Candidate, CardId, Checkpoint, Choice, Question, Resolution};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{Workshop, blocked, locate};
use crate::survivors::Survivors;
use crate::visit::{Setback, Verdict, Visit};

pub(super) const CANDIDATES_MAX: usize = 50;
const CANDIDATES_BYTES_MAX: usize = 1 << 20;
pub(crate) const NO_SELECTION: &str = "no selection made";

#[derive(Serialize, Deserialize)]
#[serde(untagged, expecting = "expected each to be a string, or an object with the strings `id` and `label`")]
pub(super) enum Listed {
    Plain(String),
    Labelled { id: String, label: Option<String> },
}

impl Listed {
    pub fn id(&self) -> &str {
        let (Listed::Plain(id) | Listed::Labelled { id, .. }) = self;
        id
    }
}

impl Workshop {
    pub(super) fn consult(
        &self,
        station: &Station,
        ask: &Ask,
        visit: &Visit,
        checkpoint: &mut Checkpoint,
    ) -> Result<Verdict, Setback> {
        if ask.guards_checkout && self.fork_question(visit)?.is_none() {
            return Ok(Verdict::PASS);
        }
        let stamp = checkpoint.stamp();
        let answered = visit.ask.as_ref().filter(|asked| asked.question.stamp == stamp);
        let can_ask = self.flow.egress_for(Purpose::Hitl).next().is_some() || ask.candidates.is_none();
        let (choice, why) = match answered
            .and_then(|asked| Some((asked.resolution.as_ref()?, asked.question.timeout.map(|it| it.action))))
        {
            Some((Resolution::Answered { choice, .. }, _)) => (Some(choice), ""),
            Some((Resolution::TimedOut, Some(OnTimeout::Proceed))) if !station.guards_risk => {
                (None, "nobody answered in time")
            }
            Some((Resolution::TimedOut, _)) => {
                return Err(Setback::Declined(format!("{NO_SELECTION}: nobody answered in time")));
            }
            _ if can_ask => return Err(self.question(station, ask, visit, stamp)?),
            _ if ask.proceeds_unasked => (None, "there is no channel to ask in"),
            _ => return Err(Setback::Declined(format!("{NO_SELECTION}: no entry of `channels.egress` takes `hitl`"))),
        };
        let (selection, label, verdict) = match choice {
            Some(Choice::Candidate(Candidate { id, label })) => {
                (Some(id.as_str()), Some(label.as_str()), Verdict::PASS)
            }
            Some(Choice::Other(text)) => (Some(text.as_str()), Some(text.as_str()), Verdict::PASS),
            Some(Choice::Approve) => (Some("approve"), None, Verdict::PASS),
            Some(Choice::Reject(_)) if ask.guards_checkout => {
                return Err(Setback::Declined("fork: its commit was not approved".to_owned()));
            }
            Some(Choice::Reject(note)) => {
                let note = note.clone().filter(|note| !note.is_empty()).unwrap_or("rejected without a note".to_owned());
                (Some("reject"), None, Verdict { rejects: true, findings: vec![note], ..Verdict::PASS })
            }
            None => (None, None, Verdict { findings: vec![format!("{NO_SELECTION}: {why}")], ..Verdict::PASS }),
        };
        let correlation_id = answered.map(|asked| &asked.correlation_id);
        let record = json!({ "selection": selection, "label": label.or(selection), "correlation_id": correlation_id });
        self.write_outputs(station, visit, format!("{record:#}\n").as_bytes())?;
        let offered = answered.and_then(|asked| asked.question.candidates.as_deref());
        checkpoint.kept = visit
            .survivors
            .as_ref()
            .zip(offered)
            .zip(selection)
            .and_then(|((all, offered), said)| picked(all, offered, said));
        Ok(verdict)
    }

    fn question(&self, station: &Station, ask: &Ask, visit: &Visit, stamp: String) -> Result<Setback, Setback> {
        let candidates = ask.candidates.as_ref().map(|file| {
            let path = locate(file, &visit.assignment);
            self.space
                .read(&path, CANDIDATES_BYTES_MAX)
                .and_then(|bytes| candidates(&bytes))
                .map_err(blocked("take candidates from", &path))
        });
        let candidates = candidates.transpose()?;
        let about = if visit.assignment.origin.is_some() { format!(" for {}", visit.card) } else { String::new() };
        let text = match (&ask.template, &candidates) {
            _ if ask.guards_checkout => self.fork_question(visit)?.unwrap_or_default(),
            (Some(template), _) => String::from_utf8_lossy(&self.fill(station, template, visit)?).into_owned(),
            (None, Some(_)) => format!("Which one would you like{about}?"),
            (None, None) => format!("Do you approve “{}”{about}?", station.id.as_written()),
        };
        let attachments = self.enclose(&ask.attachments, visit)?;
        let includes_outsiders =
            self.flow.ingress.iter().filter_map(|binding| binding.chat()).any(|chat| chat.allow_external);
        let audience = Audience { listed: ask.approvers.clone(), includes_outsiders };
        let timeout = self.flow.hold_timeout();
        Ok(Setback::Asks(
            Box::new(Question { text, candidates, audience, stamp, timeout, escalate_to: Vec::new() }),
            attachments,
        ))
    }
}

/// The children that an answer leaves, if the choice was among children. Free text keeps only those that it names.
fn picked(survivors: &Survivors, offered: &[Candidate], answer: &str) -> Option<Vec<CardId>> {
    let children: Vec<&CardId> = offered.iter().filter_map(|candidate| survivors.named(&candidate.id)).collect();
    let is_named = |child: &&CardId| {
        let mut names = answer.split(',').map(str::trim).chain([answer]);
        names.any(|name| name == child.as_str())
    };
    let takes_all = answer.eq_ignore_ascii_case("all") && !children.iter().any(is_named);
    (!children.is_empty()).then(|| children.into_iter().filter(|it| takes_all || is_named(it)).cloned().collect())
}

fn candidates(bytes: &[u8]) -> io::Result<Vec<Candidate>> {
    let candidate = |listed| match listed {
        Listed::Plain(id) => Candidate { label: id.clone(), id },
        Listed::Labelled { id, label } => Candidate { label: label.unwrap_or(id.clone()), id },
    };
    let all: Vec<Candidate> =
        serde_json::from_str::<Vec<Listed>>(&decode_text(bytes)?)?.into_iter().map(candidate).collect();
    let (mut ids, mut labels) = (HashSet::new(), HashSet::new());
    if !(1..=CANDIDATES_MAX).contains(&all.len()) {
        return Err(io::Error::other(format!("it lists {}, and 1 to {CANDIDATES_MAX} are needed", all.len())));
    }
    match all.iter().find(|it| it.label.trim().is_empty() || !ids.insert(&it.id) || !labels.insert(&it.label)) {
        Some(bad) => Err(io::Error::other(format!("{:?} is blank or listed twice", bad.label))),
        None => Ok(all),
    }
}
