//! The kernel's own loop: ask the model, run what it calls, and ask again.

use std::sync::Arc;
use std::time::{Duration, Instant};

use conduit_flow::{ToolCalling, ToolLoop, without_delimiters};
use conduit_store::now;

use super::tools::{Toolbox, specs};
use super::transcript::{Line, Transcript};
use super::{Shift, prompted};
use crate::driver::boot_time;
use crate::services::{Ending, Fault, ModelRequest, Reply, ToolCall, ToolResult, Turn};
use crate::station::model::setback;
use crate::station::{Header, blocked};
use crate::visit::{News, Setback, Verdict};

const CALL_TIMEOUT: Duration = Duration::from_secs(600);
const CALLS_A_TURN_MAX: usize = 32;
const CUT_OFF: &str =
    "Your reply ran past the limit on its length, and nothing in it was done. Go on in smaller steps.";
pub(super) const RESTARTED: &str =
    "The machine has restarted, and the last changes to files may be lost. Check them, and go on.";

struct Conversation<'s, 'a> {
    shift: &'s mut Shift<'a>,
    terms: &'a ToolLoop,
    toolbox: Toolbox<'a>,
    transcript: Transcript,
    deadline: Instant,
    /// The claim was leave for one call.
    has_leave: bool,
}

impl<'a> Shift<'a> {
    pub(super) fn converse(&mut self, terms: &'a ToolLoop) -> Result<Verdict, Setback> {
        let (call, path) = (&self.agent.call, self.kept_at.clone());
        let saved_at = path.metadata().map_or(now(), |it| std::os::unix::fs::MetadataExt::mtime(&it) * 1000);
        let resumes = Transcript::has_started(&path);
        let request = if resumes { self.shop.blank_request(self.station, call, self.visit)? } else { self.begin()? };
        let (system, prompt, stable_bytes) = (request.system.clone(), request.prompt.clone(), request.stable_bytes);
        let request = ModelRequest { tools: specs(terms), timeout: call.timeout.min(CALL_TIMEOUT), ..request };
        let transcript = Transcript::open(&path, request, self.began_at).map_err(blocked("open", &path))?;
        let left = call.timeout.saturating_sub(Duration::from_millis(transcript.worked_ms.max(0).unsigned_abs()));
        let (toolbox, deadline) = (Toolbox::new(self, terms), Instant::now() + left);
        let mut conversation = Conversation { shift: self, terms, toolbox, transcript, deadline, has_leave: true };
        if resumes {
            conversation.book()?;
            if saved_at < boot_time() && !conversation.shift.agent.read_only {
                conversation.record(Line::Remark(RESTARTED.to_owned()))?;
            }
        } else {
            conversation.shift.log("system", &system);
            conversation.shift.log("prompt", &prompt);
            conversation.record(Line::Opening {
                system,
                prompt,
                stable_bytes,
                since: conversation.transcript.since,
            })?;
        }
        conversation.run()
    }
}

impl Conversation<'_, '_> {
    fn run(&mut self) -> Result<Verdict, Setback> {
        loop {
            self.answer_calls()?;
            match self.transcript.last_turn() {
                Some(Turn { reply, remark, .. }) if reply.tool_calls.is_empty() && remark.is_empty() => {
                    match &reply.ending {
                        Ending::Complete => {
                            return self.conclude(&without_delimiters(&reply.text, &self.transcript.request.prompt));
                        }
                        Ending::Truncated => self.record(Line::Remark(CUT_OFF.to_owned()))?,
                        Ending::Refused(why) => {
                            return Err(self.give_up("model-refused", format!("it was refused: {why}")));
                        }
                    }
                }
                _ => {
                    self.check_limits()?;
                    self.ask()?;
                }
            }
        }
    }

    fn record(&mut self, line: Line) -> Result<(), Setback> {
        self.transcript.add(line).map_err(blocked("write", &self.shift.kept_at))
    }

    /// The next attempt starts a new conversation, among the files that this one has left.
    fn give_up(&mut self, code: &'static str, problem: String) -> Setback {
        let erased = self.transcript.erase().map_err(blocked("write", &self.shift.kept_at));
        erased.err().unwrap_or(Setback::miss(code, problem))
    }

    fn conclude(&mut self, last_words: &str) -> Result<Verdict, Setback> {
        let outcome = self.shift.conclude(last_words, self.transcript.since);
        if let Err(Setback::Miss { problem, .. }) = &outcome {
            self.shift.log("not accepted", problem);
            if self.shift.is_last_attempt() {
                // Whoever retries it may have changed what it was given.
                self.transcript.erase().map_err(blocked("write", &self.shift.kept_at))?;
            } else {
                self.record(Line::Complaint(format!(
                    "That cannot be accepted: {problem}\nMend it, and finish again."
                )))?;
            }
        }
        outcome
    }

    fn check_limits(&mut self) -> Result<(), Setback> {
        let ToolLoop { turns_max, tokens_max, .. } = *self.terms;
        let (code, limit) = match &self.transcript {
            Transcript { turns, .. } if *turns >= turns_max => {
                ("turn-limit", format!("{turns_max} turns (`max_turns`)"))
            }
            Transcript { tokens, .. } if *tokens >= tokens_max => {
                ("token-limit", format!("{tokens_max} tokens (`max_tokens`)"))
            }
            _ if Instant::now() >= self.deadline => {
                ("time-limit", format!("{:?} (`timeout_seconds`)", self.shift.agent.call.timeout))
            }
            _ if std::mem::take(&mut self.has_leave) || self.shift.hands.may_go_on(self.shift.visit) => return Ok(()),
            _ => return Err(Setback::Paused),
        };
        Err(self.give_up(code, format!("the work was not finished within {limit}")))
    }

    fn ask(&mut self) -> Result<(), Setback> {
        let Shift { shop, station, agent, visit, .. } = *self.shift;
        let (id, started_at) = (uuid::Uuid::now_v7().simple().to_string(), now());
        Arc::make_mut(&mut self.transcript.request).idempotency_key = id.clone();
        let is_prompted = self.terms.calling == ToolCalling::Prompted || self.transcript.is_prompted;
        let request = &self.transcript.request;
        let request = if is_prompted { Arc::new(prompted::flatten(request)) } else { Arc::clone(request) };
        let answer = shop.send(&agent.call, &request, self.shift.hands)?;
        let price = |reply: Option<&Reply>| shop.price(&agent.call, &request, reply, id, now() - started_at);
        let mut reply = match answer {
            Some(Ok(reply)) => reply,
            Some(Err(Fault::NoTools(why))) if self.terms.calling == ToolCalling::Auto && !is_prompted => {
                self.shift.note("prompted_tools", &why);
                self.has_leave = true;
                return self.record(Line::Prompted);
            }
            // It has outgrown the model's context, most likely, and would be refused for ever.
            Some(Err(Fault::Invalid(why))) if !request.turns.is_empty() => {
                return Err(self.give_up("conversation-refused", why));
            }
            failed => {
                if matches!(failed, None | Some(Err(Fault::Unanswered(_)))) {
                    self.shift.hands.tell(visit, News::Paid(price(None)));
                }
                let fault = failed.and_then(Result::err);
                return Err(fault.map_or(Setback::Interrupted, |fault| setback(fault, station, &agent.call)));
            }
        };
        let header = Header { call: price(Some(&reply)), card: visit.card.clone(), station: visit.station.clone() };
        // While this shares the transcript's request, adding to that would copy it.
        drop(request);
        if reply.ending != Ending::Complete {
            (reply.tool_calls, reply.echo) = Default::default();
        } else if is_prompted {
            prompted::read_calls(&mut reply);
        }
        if !reply.text.trim().is_empty() {
            self.shift.log(&agent.call.model, &reply.text);
        }
        let call = header.call.clone();
        let recorded = self.record(Line::Reply(header, Box::new(reply)));
        self.shift.hands.tell(visit, News::Paid(call.clone()));
        recorded.and_then(|()| shop.check_is_priced(&agent.call, &call))
    }

    /// Books the last call again, which a rebind may have brought the price of.
    fn book(&mut self) -> Result<(), Setback> {
        let (Shift { shop, agent, visit, .. }, transcript) = (&*self.shift, &self.transcript);
        let Some((old, turn)) = transcript.last_call.as_ref().zip(transcript.last_turn()) else { return Ok(()) };
        let call = shop.price(&agent.call, &transcript.request, Some(&turn.reply), old.id.clone(), old.duration_ms);
        self.shift.hands.tell(visit, News::Paid(call.clone()));
        shop.check_is_priced(&agent.call, &call)
    }

    fn answer_calls(&mut self) -> Result<(), Setback> {
        while let Some((call, number)) = self.next_call() {
            let (refusal, started_at) = (|text: String| ToolResult { text, is_error: true }, now());
            let mut result = if self.transcript.has_begun {
                self.shift.note("tool_failed", &format!("{}: it was interrupted", call.name));
                refusal(
                    "This was interrupted, and may or may not have had its effect. Check before you repeat it.".into(),
                )
            } else if number > CALLS_A_TURN_MAX {
                refusal("Denied too.".to_owned())
            } else if number == CALLS_A_TURN_MAX {
                self.shift.deny(&call.name, format!("a reply may make {CALLS_A_TURN_MAX} calls at most"))
            } else {
                let (transcript, path) = (&mut self.transcript, self.shift.kept_at.clone());
                let began = || transcript.add(Line::Began).map_err(blocked("write", &path));
                self.toolbox.call(self.shift, &call, self.deadline, began)?
            };
            result.text = self.shift.mask(&result.text);
            self.record(Line::Result(result, now() - started_at))?;
        }
        Ok(())
    }

    fn next_call(&self) -> Option<(ToolCall, usize)> {
        let Turn { reply, results, .. } = self.transcript.last_turn()?;
        Some((reply.tool_calls.get(results.len())?.clone(), results.len()))
    }
}
