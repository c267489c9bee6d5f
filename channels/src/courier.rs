//! A thread that keeps the outbox drained, so that no run waits for a channel.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread::JoinHandle;
use std::time::Duration;

use conduit_store::{Home, Millis, RunId, Store, millis, now, time_until};

use crate::channel::Channels;
use crate::sender::Sender;

/// The backstop for a lost wake-up, and the wait after the store has failed.
const SWEEP_INTERVAL: Duration = Duration::from_secs(5);

enum Word {
    Look,
    /// Stop once nothing falls due before then.
    FinishBy(Millis),
    /// Stop now, and say so by dropping this.
    Halt {
        _done: mpsc::Sender<()>,
    },
}

pub struct Courier {
    words: mpsc::Sender<Word>,
    thread: JoinHandle<()>,
    is_halted: Arc<AtomicBool>,
}

impl Courier {
    /// Sends the messages of one run, or of all. `on_due` is called when a failed one has left its run needing a driver.
    pub fn start(home: Home, channels: Channels, run: Option<RunId>, on_due: impl Fn() + Send + 'static) -> Self {
        let (words, heard) = mpsc::channel();
        let is_halted = Arc::<AtomicBool>::default();
        let halted = Arc::clone(&is_halted);
        let thread = std::thread::spawn(move || match Store::open(&home) {
            Ok(store) => serve(
                Sender { home, store, run, on_due: Box::new(on_due), is_halted: halted, desks: Vec::new() },
                &channels,
                &heard,
            ),
            Err(error) => complain(error),
        });
        Self { words, thread, is_halted }
    }

    pub fn wake(&self) {
        let _ = self.words.send(Word::Look);
    }

    /// Starts no other send, and waits up to `patience` for the one that is under way.
    pub fn halt(&self, patience: Duration) {
        let (done, is_done) = mpsc::channel();
        self.is_halted.store(true, Ordering::Relaxed);
        let _ = self.words.send(Word::Halt { _done: done });
        let _ = is_done.recv_timeout(patience);
    }

    /// Sends what is due now or falls due within `patience`. The rest stays in the outbox.
    pub fn finish(self, patience: Duration) {
        let _ = self.words.send(Word::FinishBy(now() + millis(patience)));
        let _ = self.thread.join();
    }
}

fn complain(error: impl std::fmt::Display) {
    tracing::error!("messages cannot be sent: {error}");
}

fn serve(mut sender: Sender, channels: &Channels, heard: &Receiver<Word>) {
    let mut finish_by = None;
    loop {
        let next = sender.drain(channels).map_err(complain).ok().flatten();
        if finish_by.is_some() && (next.is_none() || next > finish_by) {
            return;
        }
        let first = match heard.recv_timeout(next.map_or(SWEEP_INTERVAL, time_until).min(SWEEP_INTERVAL)) {
            Err(RecvTimeoutError::Disconnected) => return,
            word => word.ok(),
        };
        for word in first.into_iter().chain(heard.try_iter()) {
            match word {
                Word::Look => {}
                Word::FinishBy(moment) => finish_by = Some(moment),
                Word::Halt { .. } => return,
            }
        }
    }
}
