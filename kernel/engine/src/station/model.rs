//! Stations that call a model: one call for each attempt, and what comes of the reply.

use std::path::Path;
use std::sync::Arc;

use conduit_flow::{Form, ModelCall, Schema, Station, sha256_hex, without_delimiters};
use conduit_store::{Call, CallResult, Checkpoint, DailyCaps, Millis, now};
use serde_json::Value;

use super::prompt::media_type;
use super::receipt::{Header, Receipt};
use super::{Workshop, blocked, locate, reading};
use crate::ledger::run_limit;
use crate::provider;
use crate::services::{Ending, Fault, ModelRequest, Reply};
use crate::slots::Hands;
use crate::visit::{Bill, Setback, Verdict, Visit};

/// Of each of the prompt and the reply.
pub(super) const LOGGED_BYTES_MAX: usize = 64 << 10;
const INCOMPATIBLE: &str = "model-incompatible";

impl Workshop {
    pub(super) fn call_model(
        &self,
        station: &Station,
        call: &ModelCall,
        visit: &Visit,
        checkpoint: &mut Checkpoint,
        hands: &mut Hands,
    ) -> Result<Verdict, Setback> {
        let id = uuid::Uuid::now_v7().simple().to_string();
        let mut request = self.request(station, call, visit)?;
        if !station.effectful {
            // A provider that honours the key would answer a second try with the reply that was no good.
            request.idempotency_key = id.clone();
        }
        let name = sha256_hex(format!("{}/{}/{}", visit.idempotency_key, visit.attempt, checkpoint.stamp()));
        let (request, kept_at, started_at) = (Arc::new(request), self.site.dir.replies().join(name), now());
        let bill = |call| {
            let outputs = station.outputs.iter().map(|output| locate(output, &visit.assignment)).collect();
            Bill { call: Some(call), receipt: Some(kept_at.clone()), outputs }
        };
        let (billed, reply) = match Receipt::find(&kept_at) {
            // A rebind may have brought the price that it lacked.
            Some(Receipt { header: Header { call: old, .. }, reply }) => {
                (self.price(call, &request, Some(&reply), old.id, old.duration_ms), reply)
            }
            None => match self.send(call, &request, hands)? {
                Some(Ok(reply)) => {
                    let billed = self.price(call, &request, Some(&reply), id, now() - started_at);
                    self.keep(billed, reply, &request, visit, &kept_at)
                }
                failed => {
                    let may_be_billed = matches!(failed, None | Some(Err(Fault::Unanswered(_))));
                    hands.bill = may_be_billed.then(|| bill(self.price(call, &request, None, id, now() - started_at)));
                    return Err(failed
                        .and_then(Result::err)
                        .map_or(Setback::Interrupted, |it| setback(it, station, call)));
                }
            },
        };
        hands.bill = Some(bill(billed.clone()));
        self.check_is_priced(call, &billed)?;
        let text = without_delimiters(&reply.text, &request.prompt);
        self.take_reply(Reply { text, ..reply }, station, call, visit, checkpoint)
    }

    pub(super) fn price(
        &self,
        call: &ModelCall,
        request: &ModelRequest,
        reply: Option<&Reply>,
        id: String,
        duration_ms: Millis,
    ) -> Call {
        Call {
            id,
            provider: call.provider.clone(),
            model: call.model.clone(),
            result: reply.map_or(CallResult::Unanswered, |_| CallResult::Used),
            duration_ms,
            usage: reply.and_then(provider::usage),
            cost_usd: reply.and_then(|reply| provider::cost(&self.flow, call, reply)),
            charge: provider::charge(&self.flow, call, request, reply),
        }
    }

    fn keep(&self, call: Call, reply: Reply, request: &ModelRequest, visit: &Visit, path: &Path) -> (Call, Reply) {
        let receipt =
            Receipt { header: Header { call, card: visit.card.clone(), station: visit.station.clone() }, reply };
        if let Err(error) = receipt.save(path) {
            tracing::warn!("a crash now would cost a second call: {error}");
        }
        self.log(visit, request, &receipt.reply);
        (receipt.header.call, receipt.reply)
    }

    /// `None` if the driver stopped it.
    pub(super) fn send(
        &self,
        call: &ModelCall,
        request: &Arc<ModelRequest>,
        hands: &mut Hands,
    ) -> Result<Option<Result<Reply, Fault>>, Setback> {
        let endpoint = provider::endpoint(&self.flow, call, &self.environment);
        let endpoint = endpoint.map_err(|error| Setback::Blocked(error.to_string()))?;
        let (models, request) = (Arc::clone(&self.services.models), Arc::clone(request));
        hands.unless_stopped(move || models.call(&endpoint, &request))
    }

    /// A provider that was to report costs and does not would leave a dollar budget without effect.
    pub(super) fn check_is_priced(&self, call: &ModelCall, billed: &Call) -> Result<(), Setback> {
        let (budgets, daily) = (&self.flow.budgets, DailyCaps::of(&self.flow));
        let enclosing = self.flow.stations.iter().flat_map(|station| &station.enclosures).map(|(_, limit)| *limit);
        let mut limits = [run_limit(&self.run, &self.flow), budgets.wave, budgets.card].into_iter().chain(enclosing);
        let is_unpriced =
            billed.cost_usd.is_none() && !self.flow.source.models.lists(&call.provider, &call.model, call.draws());
        if is_unpriced && (daily != DailyCaps::default() || limits.any(|limit| limit.usd.is_some())) {
            return Err(Setback::Blocked(format!(
                "provider {} did not say what its reply cost, so the dollar budget cannot be kept; list {} under \
                 `prices`, and retry with --rebind, which uses this reply",
                call.provider, call.model
            )));
        }
        Ok(())
    }

    pub(super) fn take_reply(
        &self,
        reply: Reply,
        station: &Station,
        call: &ModelCall,
        visit: &Visit,
        checkpoint: &mut Checkpoint,
    ) -> Result<Verdict, Setback> {
        let miss = |why: String| Setback::miss(INCOMPATIBLE, why);
        let contents = match (reply.ending, &call.form) {
            (Ending::Truncated, _) => {
                return Err(Setback::miss(
                    "output-truncated",
                    "it ran past the limit on its length (`params.max_tokens`), and has to be briefer".into(),
                ));
            }
            (Ending::Refused(why), _) => return Err(Setback::miss("model-refused", format!("it was refused: {why}"))),
            _ if station.work.has_critic() => return self.take_verdict(&reply.text, station, visit, checkpoint),
            (_, Form::Images) => {
                let count = reply.images.iter().take_while(|image| media_type(image).is_some()).count();
                if count < station.outputs.len() {
                    return Err(miss(format!("it holds {count} of {} images", station.outputs.len())));
                }
                reply.images
            }
            (_, Form::Text) => match reading::without_reasoning(&reply.text) {
                text if text.trim().is_empty() => return Err(miss("it is empty".to_owned())),
                text => {
                    checkpoint.writes = self.read_block(station, visit, text)?;
                    vec![text.into()]
                }
            },
            (_, Form::Json(schema)) => {
                let value = reading::last_valid(&reply.text, |value| fit(value, schema.as_ref())).map_err(miss)?;
                checkpoint.fields = call.exported_from(&value).collect();
                // A schema says what the answer holds, and those of its fields that the station may write are written.
                let own = station.yields.writes.iter().filter_map(|key| Some((key.clone(), value.get(key)?.clone())));
                checkpoint.writes = self.checked_whole(station, visit, own.collect())?;
                vec![format!("{value:#}\n").into()]
            }
        };
        for (output, content) in station.outputs.iter().zip(contents.iter().cycle()) {
            let path = locate(output, &visit.assignment);
            self.space.write(&path, content.as_slice()).map_err(blocked("write", &path))?;
        }
        self.check_plan(station).map(|()| Verdict::PASS)
    }

    /// An Architect can mend its own plan, and should before a reviewer is paid to read it.
    pub(super) fn check_plan(&self, station: &Station) -> Result<(), Setback> {
        let mut stages = self.flow.chain(&station.id).take_while(|it| it.id.as_written() == station.id.as_written());
        if let Some(fan_out) = stages.find_map(|stage| stage.fan_out.as_ref())
            && let Some(Err(problem)) = fan_out.proposal.as_ref().map(|file| self.check_proposal(file, fan_out))
        {
            return Err(Setback::Miss { code: "invalid_proposal", problem, holds: true });
        }
        Ok(())
    }

    /// For `conduit logs`. Nothing depends on it.
    fn log(&self, visit: &Visit, request: &ModelRequest, reply: &Reply) {
        let images = |count| if count > 0 { format!("\n[{count} image(s)]") } else { String::new() };
        let (shown, made) = (images(request.images.len()), images(reply.images.len()));
        let [system, prompt, said] = [&request.system, &request.prompt, &reply.text].map(|text| logged(text));
        let title = self.log_title(visit);
        let text = format!(
            "==> {title}\n--- system\n{system}\n--- prompt\n{prompt}{shown}\n--- {}\n{said}{made}\n",
            request.model
        );
        let _ = self.site.logs.append(&text);
    }
}

pub(super) fn logged(text: &str) -> String {
    match &text[..text.floor_char_boundary(LOGGED_BYTES_MAX)] {
        kept if kept.len() < text.len() => format!("{kept}\n[{} more bytes]", text.len() - kept.len()),
        all => all.trim_end().to_owned(),
    }
}

fn fit(value: Value, schema: Option<&Schema>) -> Result<Value, String> {
    match schema {
        Some(schema) => schema.conform(value),
        None if value.is_object() || value.is_array() => Ok(value),
        None => Err("it is not a JSON object or list".to_owned()),
    }
}

pub(super) fn setback(fault: Fault, station: &Station, call: &ModelCall) -> Setback {
    let said = |what: &str, why: String| format!("provider {} {what} ({}): {why}", call.provider, call.model);
    let put_off = |reason, wait, is_rate_limit| match station.effectful {
        // Its answer says only how the call ended, not that nothing happened first.
        true => Setback::Unknown(reason),
        false => Setback::PutOff { reason, wait, is_rate_limit },
    };
    match fault {
        Fault::RateLimited(why, wait) => put_off(said("is limiting the rate", why), wait, true),
        Fault::Transient(why, wait) => put_off(said("failed", why), wait, false),
        Fault::Unreachable(why) => {
            Setback::PutOff { reason: said("cannot be reached", why), wait: None, is_rate_limit: false }
        }
        Fault::Unanswered(why) => Setback::Unknown(said("gave no whole answer", why)),
        Fault::BadKey(why) => Setback::Blocked(said("refused the key", why)),
        Fault::NoCredit(why) => Setback::Blocked(said("says that the account has no credit", why)),
        Fault::NoVision(why) => Setback::Declined(format!("vision-unsupported: {}", said("cannot take images", why))),
        Fault::NoTools(why) | Fault::Invalid(why) => Setback::Blocked(said("refused the request", why)),
    }
}
