//! A run as people and scripts see it.

use std::collections::HashSet;
use std::path::PathBuf;

use conduit_flow::{FlowName, StationId, Usd};
use conduit_store::{
    Ask, Call, Card, CardId, Home, Millis, Outcome, PassKey, ProcessLock, Run, RunId, SendState, Spend, Stage, State,
    Store, StoreError, Tx, Usage,
};
use serde::Serialize;

#[derive(Serialize)]
pub struct Summary {
    pub run_id: RunId,
    pub flow: FlowName,
    /// `None` while it is queued or being driven.
    pub outcome: Option<Outcome>,
    pub reason: Option<String>,
    pub passes: u32,
    pub run_key: Option<Vec<String>>,
    pub workspace: Option<PathBuf>,
    pub created_at: Millis,
    /// Of its kernel.
    pub pid: Option<i32>,
    /// When it can go on, if it is parked.
    pub release_at: Option<Millis>,
    /// Of its model calls. Commands do not report what they spend.
    pub tokens: Option<u64>,
    pub cost_usd: Option<Usd>,
    #[serde(skip)]
    pub spend: Spend,
}

#[derive(Serialize)]
pub struct Detail {
    #[serde(flatten)]
    pub summary: Summary,
    pub cards: Vec<CardView>,
    /// Those that are open.
    pub asks: Vec<AskView>,
    /// Those that have not been delivered.
    pub messages: Vec<MessageView>,
}

#[derive(Serialize)]
pub struct CardView {
    pub id: CardId,
    pub pass: u32,
    pub lane: String,
    pub status: String,
    pub station: StationId,
    pub attempt: u32,
    pub rework_count: u32,
    /// Set while it may not start.
    pub release_at: Option<Millis>,
    pub reason: Option<String>,
    pub findings: Vec<String>,
    /// In a flow that has any.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub state: Option<conduit_flow::Values>,
}

#[derive(Serialize)]
pub struct AskView {
    pub correlation_id: String,
    pub question: String,
    pub options: Vec<String>,
    pub expires_at: Option<Millis>,
}

#[derive(Serialize)]
pub struct MessageView {
    pub purpose: String,
    pub target: String,
    pub state: SendState,
    pub error: Option<String>,
}

/// `run` may be older than the look at its lock, so a driver that has gone is believed dead only on a fresh read.
pub fn summary(tx: &Tx, home: &Home, run: Run) -> Result<Summary, StoreError> {
    let driver = run.lease_until.and_then(|_| ProcessLock::holder(&home.run(&run.id).driver_lock()));
    let (fence, vanished) = (run.fence, run.lease_until.is_some() && driver.is_none() && !run.managed);
    let run = if vanished { Store::open(home)?.read(|tx| tx.run_get(run.seq))? } else { run };
    let (outcome, reason) = if vanished && run.fence == fence && run.lease_until.is_some() {
        (Some(Outcome::Halted), Some("its kernel ended before the pass did".to_owned()))
    } else if run.pass_open && run.outcome == Some(Outcome::Complete) && run.due_at.is_none() {
        (Some(Outcome::Held), Some("a result was not delivered".to_owned()))
    } else {
        (
            run.outcome.filter(|_| (run.due_at.is_none() || run.due_at == run.release_at) && run.lease_until.is_none()),
            run.reason,
        )
    };
    let spend = tx.spend(Some(run.seq))?;
    Ok(Summary {
        run_id: run.id,
        flow: run.flow,
        outcome,
        reason,
        passes: run.passes,
        run_key: run.run_key,
        workspace: run.workspace,
        created_at: run.created_at,
        pid: driver.map(|pid| pid.as_raw_pid()),
        release_at: run.release_at,
        tokens: spend.usage.map(Usage::total),
        cost_usd: spend.cost_usd,
        spend,
    })
}

pub fn detail(tx: &Tx, run: &Run, summary: Summary) -> Result<Detail, StoreError> {
    let open = tx.asks_open(run.seq)?;
    let escalated: HashSet<(u32, u32)> =
        open.iter().filter(|it| it.is_escalated).map(|it| (it.pass.number, it.card)).collect();
    let view = |pass, card: Card| CardView {
        pass,
        lane: if escalated.contains(&(pass, card.position)) { "hold" } else { card.lane() }.to_owned(),
        status: match card.status() {
            State::Working if summary.pid.is_none() => "interrupted".to_owned(),
            status => status.to_string(),
        },
        state: card.walk.map(|walk| walk.state).filter(|state| !state.is_empty()),
        id: card.id,
        station: card.station,
        attempt: card.attempt,
        rework_count: card.rework_count,
        release_at: Some(card.release_at).filter(|at| *at > 0 && card.state == State::Ready),
        reason: card.reason,
        findings: card.records.into_values().flat_map(|record| record.findings).collect(),
    };
    let mut cards = Vec::new();
    for number in tx.passes_short_of(run.seq, Stage::Emptied)? {
        cards.extend(tx.cards_of(PassKey { run: run.seq, number })?.into_iter().map(|card| view(number, card)));
    }
    let unsent = tx.messages_of(run.seq)?.into_iter().filter(|message| message.state != SendState::Sent);
    let messages = unsent
        .map(|it| MessageView {
            purpose: it.purpose.to_string(),
            target: it.to.target,
            state: it.state,
            error: it.error,
        })
        .collect();
    let ask = |ask: Ask| AskView {
        options: crate::asks::options(&ask),
        correlation_id: ask.correlation_id,
        question: ask.question.text,
        expires_at: ask.expires_at,
    };
    Ok(Detail { summary, cards, asks: open.into_iter().map(ask).collect(), messages })
}

/// Says how many of the run's passes have reached `stage`, and so lost `what`.
pub fn pruned(tx: &Tx, run: &Run, stage: Stage, what: &str) -> Result<Option<String>, StoreError> {
    let whose = match (run.passes as usize).saturating_sub(tx.passes_short_of(run.seq, stage)?.len()) {
        0 => return Ok(None),
        count if count == run.passes as usize => format!("run {}", run.id),
        count => format!("{count} of the {} passes of run {}", run.passes, run.id),
    };
    Ok(Some(format!("retention has pruned {what} of {whose}")))
}

/// To the second.
pub fn moment(at: Millis) -> String {
    jiff::Timestamp::from_millisecond(at).map(|at| format!("{at:.0}")).unwrap_or_default()
}

fn describe_figures(usage: Option<Usage>, estimate: u64, cost: Option<Usd>) -> String {
    let tokens = usage.map_or(format!("an estimated {estimate}"), |usage| usage.total().to_string());
    format!("{tokens} tokens, {}", cost.map_or("cost unknown".to_owned(), |cost| cost.to_string()))
}

pub fn describe_spend(spend: &Spend) -> String {
    let unanswered =
        Some(spend.unanswered).filter(|count| *count > 0).map(|count| format!(", besides {count} unanswered"));
    let calls = match spend.calls - spend.unanswered {
        0 => "no model calls".to_owned(),
        1 => format!("1 model call ({})", describe_figures(spend.usage, spend.charged_tokens, spend.cost_usd)),
        count => {
            format!("{count} model calls ({})", describe_figures(spend.usage, spend.charged_tokens, spend.cost_usd))
        }
    };
    calls + &unanswered.unwrap_or_default()
}

pub(crate) fn describe_call(call: &Call) -> String {
    let figures = describe_figures(call.usage, call.charge.tokens, call.cost_usd);
    format!("{} at {}: {figures}, {:.1} s", call.model, call.provider, call.duration_ms as f64 / 1000.0)
}

/// With the flag that a spent budget calls for.
pub fn resume_command(run: &Run) -> String {
    let flags = [("`budgets.run.max_tokens`", " --budget-tokens N"), ("`budgets.run.max_cost_usd`", " --budget-usd N")];
    let flag = flags.iter().find(|(key, _)| run.reason.as_ref().is_some_and(|reason| reason.contains(key)));
    format!("`conduit resume --run {}{}`", run.id, flag.map_or("", |(_, flag)| flag))
}

/// As one word of a command that a person will paste into a shell.
pub fn shell_quoted(text: &str) -> String {
    format!("'{}'", text.replace('\'', r"'\''"))
}
