//! Turns the ticks of a schedule into events.

use std::time::Duration;

use conduit_adapters::webhook::OWN_DELIVERY_HEADER;
use conduit_engine::report::moment;
use conduit_flow::{Entry, Missed, Schedule, sha256_hex};
use conduit_store::{Millis, now, time_until};
use serde_json::json;

use super::{Complaint, RETRY_INTERVAL, Source, SourceError};
use crate::reply::Refusal;

/// A tick that is later than this has been missed.
const GRACE_MS: Millis = 60_000;
/// Progress that is further ahead of the clock than this was noted while the clock was wrong.
const LEAD_MAX_MS: Millis = 86_400_000;
/// A sleep follows neither a clock that is set nor a machine that is suspended.
const SLEEP_MAX: Duration = Duration::from_secs(30);

pub(super) async fn keep(source: Source) {
    let (served, index) = &source.routes[0];
    let Entry::Schedule(schedule) = &served.flow.ingress[*index].entry else { return };
    let (mut complaint, mut handled_until, mut due) = (Complaint::new(&source.shared), 0, 0);
    loop {
        if due > now() && handled_until <= now() + LEAD_MAX_MS {
            tokio::time::sleep(time_until(due).min(SLEEP_MAX)).await;
            continue;
        }
        let ticked = tick(&source, schedule).await;
        match complaint.check(format!("the schedule of flow {} is held up", served.name), ticked) {
            Some(until) => (handled_until, due) = (until, schedule.tick_after(until).unwrap_or(Millis::MAX)),
            None => tokio::time::sleep(RETRY_INTERVAL).await,
        }
    }
}

/// Stores the latest tick that is owed, if one is. Returns the moment up to which none is owed.
async fn tick(source: &Source, schedule: &Schedule) -> Result<Millis, SourceError> {
    let digest = &sha256_hex(schedule.to_string())[..8];
    let (fact, now) = (format!("schedule/{}/{digest}", source.routes[0].0.name), now());
    // A new schedule owes nothing for the past.
    let mut handled_until = source.recall(&fact)?.unwrap_or(now);
    if handled_until > now + LEAD_MAX_MS {
        let (flow, then) = (&source.routes[0].0.name, moment(handled_until));
        tracing::warn!(%flow, "the clock once showed {then}, over a day from now; the schedule goes on from now");
        handled_until = now;
    }
    if let Some(tick) = schedule.latest_tick(handled_until, now) {
        let (id, is_late) = (format!("tick-{}-{digest}", moment(tick)), now - tick > GRACE_MS);
        let body = json!({
            "scheduled_at": moment(tick),
            "local_time": schedule.local_time(tick),
            "cron": schedule.expression,
            "timezone": schedule.zone_name(),
            "late": is_late,
        });
        let body = body.to_string();
        if is_late && schedule.missed == Missed::Skip {
            source.dismiss(&id, "the tick was missed, and the binding says `missed: skip`");
        } else {
            match source.offer(&[(OWN_DELIVERY_HEADER, id.as_str().into())], &body, body.as_bytes()).await {
                Err(Refusal::Malformed(why)) => source.dismiss(&id, &why),
                stored => _ = stored?,
            }
        }
    }
    // A clock that is set back must not bring ticks round again.
    let handled_until = handled_until.max(now);
    source.remember(&fact, &handled_until)?;
    Ok(handled_until)
}
