//! Another maker's program runs the loop. One invocation is one call: it is booked whatever comes of it, and its
//! session is resumed after anything but a failure.

use std::fs;
use std::io::Read;
use std::path::PathBuf;

use conduit_flow::{Charge, ModelCall, Profile, decode_text, without_delimiters};
use conduit_sandbox::{Exit, Finished, STDOUT_BYTES_MAX};
use conduit_store::{Call, CallResult, Millis, Usage, now};

use super::Shift;
use super::invocation::{Invoker, failure};
use super::memo::Memo;
use super::tool_loop::RESTARTED;
use crate::driver::boot_time;
use crate::harness::{Account, Trouble};
use crate::provider;
use crate::services::{Fault, ModelRequest, Reply};
use crate::station::model::setback;
use crate::station::{Header, blocked};
use crate::visit::{News, Setback, Verdict};
use crate::workspace::open_exactly;

const VERDICT_FILE: &str = "verdict.json";
const INTERRUPTED: &str = "You were interrupted. Check what is done already, and finish what you were last asked:";

struct Engagement<'s, 'a> {
    shift: &'s mut Shift<'a>,
    profile: &'a Profile,
    invoker: Invoker<'a>,
    memo: Memo,
}

impl<'a> Shift<'a> {
    pub(super) fn delegate(&mut self, profile: &'a Profile) -> Result<Verdict, Setback> {
        self.kept_at.set_extension("memo");
        let memo = Memo::find(&self.kept_at);
        let memo = memo.unwrap_or_else(|| Memo {
            since: self.began_at,
            verdict_at: self.place_for_verdict(),
            ..Memo::default()
        });
        if let Some(path) = &memo.verdict_at {
            let absolute = self.shop.site.workspace.join(path);
            self.bounds.env.insert("CONDUIT_VERDICT".to_owned(), absolute.to_string_lossy().into_owned());
        }
        Engagement { invoker: Invoker::new(self, profile, &memo)?, shift: self, profile, memo }.run()
    }

    /// The format has a critic write in the workspace, but there children would overwrite one another's.
    fn place_for_verdict(&self) -> Option<PathBuf> {
        let is_free =
            self.visit.assignment.origin.is_none() && matches!(self.shop.space.kind(VERDICT_FILE.as_ref()), Ok(None));
        self.station
            .work
            .has_critic()
            .then(|| if is_free { VERDICT_FILE.into() } else { self.bounds.scratch.join(VERDICT_FILE) })
    }
}

impl Engagement<'_, '_> {
    fn run(&mut self) -> Result<Verdict, Setback> {
        let has_recovered = self.recover()?;
        let answer = match self.memo.answer.clone() {
            Some(answer) => answer,
            None if has_recovered && !self.shift.hands.may_go_on(self.shift.visit) => return Err(Setback::Paused),
            None => self.invoke()?,
        };
        self.check_is_priced()?;
        let outcome = self.shift.conclude(&without_delimiters(&answer, &self.memo.prompt), self.memo.since);
        if let Err(Setback::Miss { problem, .. }) = &outcome {
            self.shift.log("not accepted", problem);
            self.memo.answer = None;
            self.memo.prompt = format!("That cannot be accepted: {problem}\nMend it, and finish again.");
            if self.shift.is_last_attempt() {
                // Whoever retries it may have changed what it was given.
                self.memo.end_session();
            }
            self.save()?;
        }
        outcome
    }

    fn save(&self) -> Result<(), Setback> {
        self.memo.save(&self.shift.kept_at).map_err(blocked("write", &self.shift.kept_at))
    }

    /// Takes up what an earlier driver left. Returns whether that has cost something new.
    fn recover(&mut self) -> Result<bool, Setback> {
        let saved_at =
            self.shift.kept_at.metadata().map_or(now(), |it| std::os::unix::fs::MetadataExt::mtime(&it) * 1000);
        let was_running = self.memo.running.is_some();
        if was_running {
            let account = self.invoker.reread(self.shift);
            self.enter(account, true)?;
        } else if let Some(Header { call, .. }) = self.memo.last.take_if(|it| it.call.result != CallResult::Unanswered)
        {
            // A rebind may have brought the price that it lacked.
            let reply = Reply { usage: call.usage, cost_usd: call.cost_usd.map(f64::from), ..Reply::default() };
            let priced = self.price(Some(call.model.clone()), Some(&reply), call.id.clone(), call.duration_ms)?;
            self.book(if call.cost_usd.is_none() && priced.cost_usd.is_some() { priced } else { call });
        }
        if saved_at < boot_time() && !self.shift.agent.read_only && self.memo.answer.take().is_some() {
            self.memo.prompt = RESTARTED.to_owned();
        }
        Ok(was_running)
    }

    fn invoke(&mut self) -> Result<String, Setback> {
        self.shift.shop.check_scripts(&self.profile.scripts)?;
        if self.memo.session.is_none() {
            self.memo.verdict = None;
            let ModelRequest { system, prompt, .. } = self.shift.begin()?;
            self.memo.prompt = format!("{system}\n\n{prompt}").trim_start().to_owned();
            if let Some(path) = &self.memo.verdict_at {
                self.memo.prompt +=
                    &format!("\nGive your verdict as your final answer, or write it to {}.", path.display());
            }
        }
        let job = self.invoker.prepare(self.shift, &self.memo)?;
        let id = uuid::Uuid::now_v7().simple().to_string();
        let blank = Call { charge: Charge::default(), ..self.price(None, None, id.clone(), 0)? };
        (self.memo.running, self.memo.last) = (Some((id, now())), Some(self.header(blank)));
        self.save()?;
        let (finished, account) = self.invoker.run(self.shift, job, &self.memo)?;
        let may_be_billed = !matches!(finished.exit, Exit::NotStarted(_));
        match self.enter(account, may_be_billed)? {
            Some(Ok(answer)) => Ok(answer),
            Some(Err(trouble)) => Err(self.fail(Some(trouble), &finished)),
            None => Err(self.fail(None, &finished)),
        }
    }

    /// Keeps and books the invocation that has ended, and returns how it did.
    fn enter(&mut self, account: Account, may_be_billed: bool) -> Result<Option<Result<String, Trouble>>, Setback> {
        let (id, started_at) = self.memo.running.take().unwrap_or_default();
        let counted = if account.is_cumulative { self.memo.counted } else { Usage::default() };
        let usage = account.usage.map(|usage| usage.since(counted));
        let cost_usd = account.cost_usd.filter(|_| self.profile.vetted.traits.reports_cost);
        let written = self.take_written_verdict().or(self.memo.verdict.take());
        if !matches!(account.ending, Some(Ok(_))) {
            self.memo.verdict = written.as_deref().map(|text| self.shift.mask(text));
        }
        let ending = account.ending.map(|it| it.map(|answer| self.shift.mask(&written.unwrap_or(answer))));
        self.memo.answer = ending.as_ref().and_then(|it| it.as_ref().ok()).cloned();

        let reply = Reply { text: self.memo.answer.clone().unwrap_or_default(), usage, cost_usd, ..Reply::default() };
        let has_spent = usage.is_some_and(|it| it.total() > 0) || cost_usd.is_some_and(|it| it > 0.0);
        let is_counted = has_spent || self.memo.answer.is_some();
        let was_refused = matches!(ending, Some(Err(ref it)) if !matches!(it, Trouble::Failed(_)));
        self.memo.last = None;
        if is_counted || (may_be_billed && !was_refused) {
            let model = self.profile.model.clone().or(account.model);
            let call = self.price(model, Some(&reply).filter(|_| is_counted), id, now() - started_at)?;
            self.memo.last = Some(self.header(call));
        }
        self.memo.counted = self.memo.counted + usage.unwrap_or_default();
        // A session in which nothing has happened may not have been saved.
        if is_counted {
            self.memo.session = account.session.or(self.memo.session.take());
        }
        if self.memo.answer.is_none() && !self.memo.prompt.starts_with(INTERRUPTED) {
            self.memo.prompt = format!("{INTERRUPTED}\n\n{}", self.memo.prompt);
        }
        let saved = self.save();
        if let Some(Header { call, .. }) = self.memo.last.take() {
            self.book(call);
        }
        saved.map(|()| self.invoker.discard_printed()).map(|()| ending)
    }

    /// It is taken out of the way, whatever it holds.
    fn take_written_verdict(&self) -> Option<String> {
        let path = self.shift.shop.site.workspace.join(self.memo.verdict_at.as_ref()?);
        let mut bytes = Vec::new();
        let read = open_exactly(&path).and_then(|file| file.take(STDOUT_BYTES_MAX as u64).read_to_end(&mut bytes));
        fs::remove_file(path).and(read).ok()?;
        Some(decode_text(&bytes).ok()?.into_owned()).filter(|text| !text.trim().is_empty())
    }

    fn price(
        &self,
        model: Option<String>,
        reply: Option<&Reply>,
        id: String,
        duration_ms: Millis,
    ) -> Result<Call, Setback> {
        let Shift { shop, station, agent, visit, .. } = *self.shift;
        let call = ModelCall { model: model.unwrap_or(agent.call.model.clone()), ..agent.call.clone() };
        let request = ModelRequest { prompt: self.memo.prompt.clone(), ..shop.blank_request(station, &call, visit)? };
        let mut priced = shop.price(&call, &request, reply, id, duration_ms);
        if let Some((usage, percents)) = priced.usage.zip(self.profile.vetted.traits.cache_percents) {
            priced.charge.tokens = provider::weighed(&shop.flow, usage, percents.map(|it| f64::from(it) / 100.0));
        }
        Ok(priced)
    }

    fn header(&self, call: Call) -> Header {
        Header { call, card: self.shift.visit.card.clone(), station: self.shift.visit.station.clone() }
    }

    fn book(&mut self, call: Call) {
        self.shift.hands.tell(self.shift.visit, News::Paid(call.clone()));
        self.memo.last = Some(self.header(call));
    }

    fn check_is_priced(&self) -> Result<(), Setback> {
        let Some(Header { call, .. }) = self.memo.last.as_ref().filter(|it| it.call.result != CallResult::Unanswered)
        else {
            return Ok(());
        };
        self.shift.shop.check_is_priced(&ModelCall { model: call.model.clone(), ..self.shift.agent.call.clone() }, call)
    }

    fn fail(&mut self, trouble: Option<Trouble>, finished: &Finished) -> Setback {
        let Shift { station, agent, visit, .. } = *self.shift;
        let of_fault = |fault| setback(fault, station, &agent.call);
        let words = |why: String| self.shift.brief(&why);
        let until =
            |reset: Millis| u64::try_from(reset.saturating_sub(now())).ok().map(std::time::Duration::from_millis);
        let spent = self.memo.last.as_ref().map(|it| it.call.charge.usd);
        let setback = match trouble {
            _ if finished.exit == Exit::Stopped => return Setback::Interrupted,
            Some(Trouble::Capped(why, reset)) => {
                return of_fault(Fault::RateLimited(words(why), reset.and_then(until)));
            }
            Some(Trouble::Unavailable(why)) => return of_fault(Fault::Transient(words(why), None)),
            Some(Trouble::BadKey(why)) => return of_fault(Fault::BadKey(words(why))),
            Some(Trouble::NoCredit(why)) => return of_fault(Fault::NoCredit(words(why))),
            // It has stopped at the budget that it was given, and goes on if that is raised.
            Some(Trouble::Failed(_))
                if visit.usd_left.is_some_and(|left| spent >= Some(left)) && !station.effectful =>
            {
                return Setback::Paused;
            }
            Some(Trouble::Invalid(why)) => of_fault(Fault::Invalid(words(why))),
            Some(Trouble::Failed(why)) => Setback::Unknown(format!("`{}` failed: {}", self.profile.name, words(why))),
            None => failure(self.shift, self.profile, finished),
        };
        self.memo.end_session();
        match (self.save().and_then(|()| self.check_is_priced()), setback) {
            (Err(Setback::Blocked(more)), Setback::Unknown(why)) => Setback::Blocked(format!("{why}\n{more}")),
            (_, setback) => setback,
        }
    }
}
