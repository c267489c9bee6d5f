//! What a run by hand shows in a terminal: a line for each thing that happens, and under those, what is at work.

use std::time::Duration;

use conduit_channels::printable;
use conduit_engine::Progress;
use conduit_flow::Usd;
use conduit_store::{CardId, Entry};
use indicatif::{ProgressBar, ProgressStyle};

use crate::out;

const TICK: Duration = Duration::from_millis(120);
const NAMED_MAX: usize = 4;
/// With more children than this, only their setbacks get a line.
const FOLLOWED_CHILDREN_MAX: usize = 50;

pub struct Display {
    spinner: ProgressBar,
    tokens: u64,
    /// `None` once a call has cost an unknown amount.
    cost: Option<Usd>,
}

impl Display {
    /// `None` unless standard error is a terminal that can redraw a line.
    pub fn start() -> Option<Self> {
        let spinner = Some(ProgressBar::new_spinner()).filter(|spinner| !spinner.is_hidden())?;
        spinner.set_style(ProgressStyle::with_template("{spinner} {elapsed} {wide_msg}").ok()?);
        Some(Self { spinner, tokens: 0, cost: Some(Usd(0)) })
    }

    pub fn show(&mut self, progress: Progress) {
        for call in progress.news.iter().filter_map(|entry| entry.call.as_ref()) {
            self.tokens += call.usage.map_or(0, |usage| usage.total());
            self.cost = self.cost.zip(call.cost_usd).map(|(before, more)| before + more);
        }
        for line in progress.news.iter().filter_map(|entry| line(entry, progress.children > FOLLOWED_CHILDREN_MAX)) {
            self.spinner.suspend(|| out::note(line));
        }
        if progress.has_ended {
            return self.spinner.finish_and_clear();
        }
        let named = progress.working.iter().take(NAMED_MAX).map(|card| place(card.station.as_str(), &card.id));
        let others = progress.working.len().checked_sub(NAMED_MAX + 1).map(|more| format!("{} more", more + 1));
        let at_work = Some(named.chain(others).collect::<Vec<_>>().join(", ")).filter(|text| !text.is_empty());
        let parts = [
            (progress.children > 0)
                .then(|| format!("{} of {} children", progress.children_finished, progress.children)),
            (self.tokens > 0).then(|| format!("{} tokens", self.tokens)),
            self.cost.filter(|cost| cost.0 > 0).map(|cost| cost.to_string()),
            at_work.or(Some("waiting".to_owned())),
        ];
        self.spinner.set_message(printable(&parts.into_iter().flatten().collect::<Vec<_>>().join(" · ")));
        if self.spinner.position() == 0 {
            self.spinner.set_position(1);
            self.spinner.enable_steady_tick(TICK);
        }
    }
}

fn place(station: &str, card: &CardId) -> String {
    if card.is_entry() { station.to_owned() } else { format!("{station} ({card})") }
}

fn line(entry: &Entry, is_crowded: bool) -> Option<String> {
    let (station, card) = entry.station.as_ref().zip(entry.card.as_ref())?;
    let detail = match entry.kind.as_str() {
        "started" | "state_written" | "model_call" | "tool_call" | "tool_failed" | "touched" | "paused" | "tagged"
        | "awaits_market" => {
            return None;
        }
        "passed" | "reused" | "skipped" if is_crowded && !card.is_entry() => return None,
        "passed" | "reused" => String::new(),
        _ => out::first_line(Some(&entry.detail)),
    };
    Some(format!("{:11} {}  {detail}", entry.kind, place(station.as_str(), card)).trim_end().to_owned())
}
