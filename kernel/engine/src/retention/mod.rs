//! Keeps a home's size bounded. A pass that has ended goes through the [`Stage`]s as it ages, each in a transaction
//! that checks again that nothing needs it.

mod files;

use std::time::{Duration, Instant};

use conduit_flow::Retention;
use conduit_store::{Aged, Home, Journal, Millis, Outcome, PassKey, Run, Stage, Store, Tx, millis, now};

use crate::error::Result;
use files::Files;

/// The settings that were last applied to the home. It reads as a [`Retention`], or whole as a [`LastRound`].
pub const SETTINGS_FACT: &str = "retention";

const COMPACT_AFTER: Duration = Duration::from_secs(3600);
/// An acknowledgement waits for the write lock no longer than about this.
const TURN: Duration = Duration::from_millis(5);
/// Between two turns, so that a writer that was waiting gets the lock.
const BREATH: Duration = Duration::from_millis(1);

#[derive(Default, serde::Serialize)]
pub struct Pruned {
    /// Passes that lost their files.
    pub cleared: u64,
    /// Passes that lost their records.
    pub emptied: u64,
    pub runs_forgotten: u64,
    /// What the home holds now.
    pub bytes: u64,
}

/// Removes all that `retention` no longer keeps.
pub fn prune(home: &Home, retention: &Retention) -> Result<Pruned> {
    let (store, journal) = (Store::open(home)?, Journal::open(home)?);
    let _alone = home.lock_upkeep()?;
    let mut pruner = Pruner { store, journal, files: Files::new(home), pruned: Pruned::default() };
    pruner.files.empty_trash();
    pruner.by_age(retention)?;
    pruner.by_size(retention)?;
    let round = LastRound { settings: *retention, at: now(), bytes: pruner.pruned.bytes };
    pruner.store.write(|tx| tx.fact_put(SETTINGS_FACT, &round))?;
    for database in [&mut pruner.store, pruner.journal.database()] {
        while database.write(|tx| tx.shrink())? {
            std::thread::sleep(BREATH);
        }
    }
    Ok(pruner.pruned)
}

#[derive(serde::Serialize, serde::Deserialize)]
pub struct LastRound {
    #[serde(flatten)]
    pub settings: Retention,
    pub at: Millis,
    /// What it left in the home.
    pub bytes: u64,
}

/// However large the home, a person gets this long to look at a pass that has ended, or to retry it.
const EARLY_AGE_MIN: Duration = Duration::from_secs(3600);

struct Pruner<'a> {
    store: Store,
    journal: Journal,
    files: Files<'a>,
    pruned: Pruned,
}

fn ago(age: Duration) -> Millis {
    now() - millis(age)
}

/// Nothing is under way, due or owed.
pub(crate) fn is_at_rest(tx: &Tx, run: &Run) -> Result<bool> {
    let is_active = run.pass_open || run.due_at.is_some() || run.lease_until.is_some();
    Ok(!is_active && !tx.events_are_waiting(run.seq)? && !tx.messages_are_owed(run.seq, None)?)
}

impl Pruner<'_> {
    fn by_age(&mut self, retention: &Retention) -> Result<()> {
        let keys = retention.dedup.max(retention.history);
        self.clear(retention.workspaces)?;
        self.empty(retention.history)?;
        self.advance(Stage::KeysOnly, Stage::Forgotten, ago(keys))?;
        self.sweep(
            |tx, after| Ok(tx.events_aged(after, ago(keys))?),
            |_, _| Ok(()),
            |tx, _, event| {
                // What a halted run has refused is to be replayed once it goes on.
                let is_owed = tx.run_get(event.run)?.outcome == Some(Outcome::Halted);
                Ok(!is_owed && tx.event_forget(event).map(|()| true)?)
            },
        )?;
        for (one_offs, age) in [(true, keys), (false, keys.max(retention.subjects))] {
            self.pruned.runs_forgotten +=
                self.sweep(|tx, after| Ok(tx.runs_aged(one_offs, after, ago(age))?), |_, _| Ok(()), forget_run)?;
        }
        while self.store.write(|tx| tx.replies_forget(ago(retention.dedup)))? {
            std::thread::sleep(BREATH);
        }
        if !self.store.read(|tx| tx.sources_unused())?.is_empty() {
            self.store.write(|tx| tx.sources_forget_unused())?;
        }
        self.store.write(|tx| {
            tx.messages_forget_runless(ago(retention.history))?;
            tx.days_forget(ago(retention.history))
        })?;
        self.files.drop_caches(&mut self.store, ago(retention.history))
    }

    /// While the home is too large, halves the age at which things go: workspaces first, then caches, then history.
    fn by_size(&mut self, retention: &Retention) -> Result<()> {
        let halves = |age: Duration| {
            std::iter::successors(Some(age / 2), |age| Some(*age / 2)).take_while(|age| *age >= EARLY_AGE_MIN)
        };
        self.files.measure();
        for age in halves(retention.workspaces) {
            if self.weigh()? > retention.bytes_max {
                self.clear(age)?;
            }
        }
        if self.weigh()? > retention.bytes_max {
            self.files.drop_caches(&mut self.store, now())?;
        }
        for age in halves(retention.history) {
            // If the files that have to stay are too large by themselves, giving up history would not help.
            if self.weigh()? > retention.bytes_max && self.files.bytes < retention.bytes_max {
                self.empty(age)?;
            }
        }
        self.weigh().map(drop)
    }

    fn weigh(&mut self) -> Result<u64> {
        let records =
            self.store.read(|tx| tx.bytes_in_use())? + self.journal.database().read(|tx| tx.bytes_in_use())?;
        self.pruned.bytes = records + self.files.bytes;
        Ok(self.pruned.bytes)
    }

    fn clear(&mut self, age: Duration) -> Result<()> {
        self.advance(Stage::Whole, Stage::Compacted, ago(age.min(COMPACT_AFTER)))?;
        self.pruned.cleared += self.advance(Stage::Compacted, Stage::Cleared, ago(age))?;
        Ok(())
    }

    fn empty(&mut self, age: Duration) -> Result<()> {
        self.pruned.emptied += self.advance(Stage::Cleared, Stage::Emptied, ago(age))?;
        self.advance(Stage::Emptied, Stage::KeysOnly, Millis::MAX).map(drop)
    }

    /// The journal is another file, so it is changed first, in ways that are safe whether or not the pass then advances.
    fn advance(&mut self, from: Stage, to: Stage, until: Millis) -> Result<u64> {
        self.sweep(
            |tx, after| Ok(tx.passes_aged(from, after, until)?),
            |journal, page| {
                let passes: Vec<PassKey> = page.iter().map(Aged::pass).collect();
                match to {
                    Stage::Compacted => Ok(journal.compact(&passes)?),
                    Stage::KeysOnly => Ok(journal.forget(&passes)?),
                    _ => Ok(()),
                }
            },
            |tx, files, aged| {
                let may = tx.pass_is_as_listed(aged)?
                    && match to {
                        Stage::Cleared => clear_pass(tx, files, aged)?,
                        Stage::Emptied => may_empty(tx, aged.pass())?,
                        _ => true,
                    };
                Ok(may && tx.pass_advance(aged, to).map(|()| true)?)
            },
        )
    }

    /// Acts on everything in a listing, in short turns at the write lock. Returns how often `act` said that it had.
    fn sweep(
        &mut self,
        list: impl Fn(&Tx, Aged) -> Result<Vec<Aged>>,
        prepare: impl Fn(&mut Journal, &[Aged]) -> Result<()>,
        act: impl Fn(&Tx, &Files, &Aged) -> Result<bool>,
    ) -> Result<u64> {
        let (mut after, mut count, started_at) = (Aged::START, 0, now());
        loop {
            let page = self.store.read(|tx| list(tx, after))?;
            // Under a steady load more keeps ageing, and the other stages must have their turn.
            let Some(last) = page.last().filter(|_| after.since < started_at) else { return Ok(count) };
            after = *last;
            prepare(&mut self.journal, &page)?;
            let mut left = page.iter();
            while left.len() > 0 {
                self.store.write(|tx| -> Result<()> {
                    let began = Instant::now();
                    while let Some(aged) = (began.elapsed() < TURN).then(|| left.next()).flatten() {
                        count += u64::from(act(tx, &self.files, aged)?);
                    }
                    Ok(())
                })?;
                std::thread::sleep(BREATH);
            }
            self.files.empty_trash();
        }
    }
}

/// The workspace goes with the run's latest pass. A driver attaches in a transaction too, so none can come in between.
fn clear_pass(tx: &Tx, files: &Files, aged: &Aged) -> Result<bool> {
    let mut run = tx.run_get(aged.run)?;
    let rests = is_at_rest(tx, &run)?;
    if aged.pass().number < run.passes {
        files.drop_older(&run.id, aged.since, rests);
        return Ok(true);
    }
    if !rests || !files.drop_run(&run.id) {
        return Ok(false);
    }
    run.workspace.take_if(|workspace| files.holds(workspace));
    let note = "pruned: retention has removed its files";
    run.reason = Some(run.reason.map_or(note.to_owned(), |reason| format!("{reason}\n{note}")));
    tx.run_save(&run)?;
    Ok(true)
}

/// An open pass may be showing its models the input of the last complete one.
fn may_empty(tx: &Tx, pass: PassKey) -> Result<bool> {
    let run = tx.run_get(pass.run)?;
    let is_previous =
        run.pass_open && tx.pass_before(run.latest_pass(), true)?.is_some_and(|it| it.number == pass.number);
    Ok(!is_previous && !tx.messages_are_owed(pass.run, Some(pass.number))?)
}

fn forget_run(tx: &Tx, files: &Files, aged: &Aged) -> Result<bool> {
    let run = tx.run_get(aged.run)?;
    // Only the run knows where a workspace outside the home is.
    let keeps_plot = crate::plots::recorded(&run).is_some_and(|plot| !files.holds(&plot.0));
    let may = !keeps_plot && !tx.run_has_remains(run.seq)? && is_at_rest(tx, &run)? && files.drop_run(&run.id);
    Ok(may && tx.run_forget(&run).map(|()| true)?)
}
