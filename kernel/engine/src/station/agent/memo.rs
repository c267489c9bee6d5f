//! What is kept of a harness's work on one visit, until its result has been stored.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use conduit_store::{Millis, Usage};
use serde::{Deserialize, Serialize};

use crate::station::Header;

/// The first line of its file is `last`, as in a receipt, so that a new driver books that call.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Memo {
    /// While an invocation is running, a blank that stands for it in the ledger should it never be taken up again.
    #[serde(skip)]
    pub last: Option<Header>,
    /// When the agent first had the card.
    pub since: Millis,
    /// Where a critic may write its verdict.
    pub verdict_at: Option<PathBuf>,
    /// What a critic wrote there in an invocation that was cut short.
    pub verdict: Option<String>,
    pub session: Option<String>,
    /// All that has been booked for the session.
    pub counted: Usage,
    /// What it was last told, or is to be told when its session is resumed.
    pub prompt: String,
    /// An invocation that has not been booked: the id of its call, and when it began.
    pub running: Option<(String, Millis)>,
    /// A final answer that has not been refused.
    pub answer: Option<String>,
}

impl Memo {
    pub fn find(path: &Path) -> Option<Self> {
        let text = fs::read_to_string(path).ok()?;
        let (last, rest) = text.split_once('\n')?;
        Some(Self { last: serde_json::from_str(last).ok()?, ..serde_json::from_str(rest).ok()? })
    }

    pub fn save(&self, path: &Path) -> io::Result<()> {
        let draft = path.with_extension("new");
        let mut file = File::create(&draft)?;
        file.write_all([serde_json::to_string(&self.last)?, serde_json::to_string(self)?].join("\n").as_bytes())?;
        file.sync_data()?;
        fs::rename(draft, path)
    }

    /// The next invocation starts afresh.
    pub fn end_session(&mut self) {
        (self.session, self.verdict, self.counted) = (None, None, Usage::default());
    }
}
