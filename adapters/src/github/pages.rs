//! The answers that are kept so that they can be asked for by their ETags, which spends no quota.

use std::collections::VecDeque;

use reqwest::Url;

use crate::api::Answer;

const KEPT_BYTES_MAX: usize = 16 << 20;
const KEPT_PAGES_MAX: usize = 1024;

/// The longest unused comes first.
#[derive(Default)]
pub struct Pages(VecDeque<(Url, Answer)>);

impl Pages {
    pub fn etag(&self, url: &Url) -> Option<String> {
        self.0.iter().find(|(known, _)| known == url)?.1.header("etag").map(str::to_owned)
    }

    pub fn take(&mut self, url: &Url) -> Option<Answer> {
        let position = self.0.iter().position(|(known, _)| known == url)?;
        self.0.remove(position).map(|(_, answer)| answer)
    }

    pub fn keep(&mut self, url: Url, answer: Answer) {
        self.0.push_back((url, answer));
        let mut bytes: usize = self.0.iter().map(|(_, answer)| answer.body.len()).sum();
        while (bytes > KEPT_BYTES_MAX || self.0.len() > KEPT_PAGES_MAX)
            && let Some((_, oldest)) = self.0.pop_front()
        {
            bytes -= oldest.body.len();
        }
    }
}
