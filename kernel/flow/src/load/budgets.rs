//! `budgets` and `cost_budget`.

use std::time::Duration;

use super::Context;
use crate::cursor::{Cursor, Fields};
use crate::model::{Budgets, CostBudget};
use crate::money::Limit;
use crate::problem::Code;
use crate::providers::daily_cap;
use crate::work::Work;

const MINUTE: Duration = Duration::from_secs(60);
const WALL_CLOCK_DEFAULT: Duration = Duration::from_secs(600);
const NO_PROGRESS_DEFAULT: Duration = Duration::from_secs(180);
const ATTEMPTS_DEFAULT: u32 = 4;
const SPEND_KEYS: [&str; 2] = ["max_tokens", "max_cost_usd"];

pub(super) struct Stated {
    pub budgets: Budgets,
    sets_wall_clock: bool,
}

pub(super) fn read(top: Fields, is_subflow: bool) -> Stated {
    let all = top.section(
        "budgets",
        &["run", "per_wave", "per_card", "daily", "liveness", "token_weights", "max_node_visits"],
        &[],
    );
    let spending = |name, other| all.section(name, &[SPEND_KEYS[0], SPEND_KEYS[1], other], &[]);
    let run = spending("run", "wall_clock_minutes");
    let (wave, card) = (spending("per_wave", "max_dispatches"), spending("per_card", "max_execution_attempts"));
    let liveness = all.section("liveness", &["no_progress_minutes"], &[]);
    let weights = all.section("token_weights", &["cache_read", "cache_creation"], &[]);
    let callers_own = [all.get("per_wave"), all.get("daily"), card.get(SPEND_KEYS[0]), card.get(SPEND_KEYS[1])];
    for at in callers_own.into_iter().flatten().filter(|_| is_subflow) {
        at.report(Code::InvalidSubflow, format!("a subflow cannot set `{}`", at.name), "set it in the calling flow");
    }

    let wall_clock = run.get("wall_clock_minutes").and_then(|at| at.duration(MINUTE));
    let no_progress = liveness.get("no_progress_minutes").and_then(|at| at.duration(MINUTE));
    let weight = |key, max| weights.get(key).and_then(|at| at.fraction(0.0..=max));
    let budgets = Budgets {
        wall_clock: wall_clock.unwrap_or(WALL_CLOCK_DEFAULT),
        attempts_max: card.get("max_execution_attempts").and_then(Cursor::count).unwrap_or(ATTEMPTS_DEFAULT),
        no_progress: no_progress.unwrap_or(NO_PROGRESS_DEFAULT),
        run: limit(run),
        wave: limit(wave),
        wave_dispatches: wave.get("max_dispatches").and_then(Cursor::count),
        card: limit(card),
        daily: daily_cap(all),
        cache_read_weight: weight("cache_read", 1.0),
        cache_write_weight: weight("cache_creation", 2.0),
    };
    Stated { budgets, sets_wall_clock: wall_clock.is_some() }
}

pub(super) fn cost<'w>(top: Fields, works: impl Iterator<Item = &'w Work>, context: &Context) -> CostBudget {
    const KEYS: [&str; 3] = ["per_node_usd", "per_run_usd", "per_process_usd"];
    let fields = top.section("cost_budget", &[&KEYS[..], &["enabled"]].concat(), &[]);
    if let Some(at) = top.get("cost_budget").filter(|_| context.depth > 0) {
        at.report(Code::InvalidSubflow, "a subflow cannot have `cost_budget`", "move it to the calling flow");
    } else if let Some(at) = fields.get(KEYS[2]).filter(|_| !context.has_tracker) {
        let fix = "add an ingress of `type: tracker`, or use `budgets.daily`";
        at.report(Code::ConflictingKeys, "this stops the dispatch of tickets, and the flow has none", fix);
    }
    let [visit, pass, process] = KEYS.map(|key| fields.get(key).and_then(Cursor::parsed));
    if fields.get("enabled").and_then(Cursor::flag) == Some(false) || visit.or(pass).or(process).is_none() {
        return CostBudget::default();
    }
    for (work, call) in works.filter_map(|work| Some((work, work.unpriced(&context.source.borrow().models)?))) {
        let name = work.profile().map_or(&call.model, |profile| &profile.name);
        context
            .warn(format!("`{name}` reports no cost and has no price, so `cost_budget` cannot count what it spends"));
    }
    CostBudget { visit, pass, process }
}

pub(super) fn visits_max(top: Fields<'_>) -> Option<Cursor<'_>> {
    top.get("budgets").filter(|at| at.is_map())?.mapping()?.get("max_node_visits")
}

fn limit(fields: Fields) -> Limit {
    Limit {
        tokens: fields.get("max_tokens").and_then(Cursor::count).map(u64::from),
        usd: fields.get("max_cost_usd").and_then(Cursor::parsed),
    }
}

impl Stated {
    /// A station that was given longer than the default budget must not be what spends it.
    pub fn allowing_for(self, timeouts: impl Iterator<Item = Duration>) -> Budgets {
        let long = timeouts.filter(|timeout| !self.sets_wall_clock && *timeout > WALL_CLOCK_DEFAULT);
        Budgets { wall_clock: self.budgets.wall_clock + long.sum::<Duration>(), ..self.budgets }
    }
}
