//! Fake trackers behind one trait, so that one scenario can run on each. A ticket is known by its number, from 1.

mod desk;
mod graphql;
pub mod jira;
pub mod linear;

use std::sync::MutexGuard;

pub use desk::{Call, Comment, Desk, Issue, Mishap, Reply, SELF, serve};
use serde_json::Value;

use super::github::GitHub;
use super::{World, wait_for, wait_until};

/// What every fake has. GitHub's are labels, and `Done` also closes an issue.
pub const STATES: [&str; 8] = ["Backlog", "Todo", "In Progress", "Review", "Rework", "Merging", "Needs Human", "Done"];

/// Its secrets are put in the world's environment.
pub fn start(kind: &str, world: &mut World) -> Box<dyn FakeTracker> {
    match kind {
        "github" => Box::new(GitHub::start(world)),
        "linear" => Box::new(linear::Linear::start(world)),
        "jira" => Box::new(jira::Jira::start(world)),
        _ => panic!("there is no fake of {kind}"),
    }
}

/// As the service spells it.
pub fn spelt(state: &str) -> String {
    STATES.into_iter().find(|known| known.eq_ignore_ascii_case(state)).unwrap_or(state).to_owned()
}

#[derive(Clone, Copy)]
pub enum Action {
    List,
    Comment,
    Move,
}

pub trait FakeTracker: Send + Sync {
    fn desk(&self) -> MutexGuard<'_, Desk>;

    /// The keys `kind` and `provider`, for a YAML map in braces.
    fn keys(&self) -> String;

    /// `issue.id`.
    fn id(&self, number: usize) -> String;

    /// `issue.identifier`.
    fn identifier(&self, number: usize) -> String;

    /// For [`Call::is`].
    fn pattern(&self, action: Action) -> &'static str;

    /// How the service says to wait.
    fn throttling(&self, seconds: u64) -> Reply;

    /// How it stores what a person writes.
    fn written(&self, text: &str) -> Value {
        text.into()
    }

    /// What a reader sees of a comment.
    fn shown(&self, body: &Value) -> String {
        shown_markdown(body.as_str().unwrap())
    }

    fn put_in_state(&self, issue: &mut Issue, state: &str) {
        issue.state = spelt(state);
    }

    /// In lower case.
    fn state(&self, number: usize) -> String {
        self.desk().issue(number).state.to_lowercase()
    }

    fn add(&self, title: &str, state: &str, labels: &[&str]) -> usize {
        let labels = labels.iter().map(|label| label.to_string()).collect();
        self.file(Issue { title: title.to_owned(), labels, ..Issue::default() }, state)
    }

    /// All at once, so that no poll sees a part of it.
    fn file(&self, mut issue: Issue, state: &str) -> usize {
        self.put_in_state(&mut issue, state);
        self.desk().add(issue)
    }

    fn edit(&self, number: usize, description: &str) {
        self.desk().change(number).description = description.to_owned();
    }

    fn set_state(&self, number: usize, state: &str) {
        self.put_in_state(self.desk().change(number), state);
    }

    fn close(&self, number: usize) {
        self.set_state(number, "done");
    }

    fn label(&self, number: usize, label: &str) {
        self.desk().change(number).labels.push(label.to_owned());
    }

    fn unlabel(&self, number: usize, label: &str) {
        self.desk().change(number).labels.retain(|known| !known.eq_ignore_ascii_case(label));
    }

    /// [`SELF`] is `me`.
    fn assign(&self, number: usize, login: &str) {
        self.desk().change(number).assignee = Some(login.to_owned());
    }

    fn block(&self, number: usize, blocker: usize) {
        self.desk().change(number).blockers.push(blocker);
    }

    fn say(&self, number: usize, author: &str, text: &str) {
        let mut desk = self.desk();
        let comments = &mut desk.change(number).comments;
        let id = format!("{number}{:04}", comments.len());
        comments.push(Comment { id, author: author.to_owned(), body: self.written(text) });
    }

    /// As a reader sees them.
    fn comments(&self, number: usize) -> Vec<String> {
        self.desk().issue(number).comments.iter().map(|comment| self.shown(&comment.body)).collect()
    }

    fn calls(&self, action: Action) -> Vec<Call> {
        self.desk().calls.iter().filter(|call| call.is(self.pattern(action))).cloned().collect()
    }

    /// Every call gets a 503 meanwhile.
    fn set_down(&self, is_down: bool) {
        self.desk().is_down = is_down;
    }

    /// Once, at the next such call.
    fn upset(&self, action: Action, mishap: Mishap) {
        self.desk().mishaps.push((self.pattern(action).to_owned(), mishap));
    }

    fn throttle(&self, action: Action, seconds: u64) {
        self.upset(action, Mishap::Answer(self.throttling(seconds)));
    }

    /// Every move to it is refused from now on.
    fn bar(&self, state: &str) {
        self.desk().barred_states.push(state.to_owned());
    }

    #[track_caller]
    fn await_state(&self, number: usize, state: &str) {
        wait_until(&format!("ticket {number} to be in {state}"), || self.state(number) == state.to_lowercase());
    }

    #[track_caller]
    fn await_comments(&self, number: usize, count: usize) -> Vec<String> {
        wait_for("comments on the ticket", || Some(self.comments(number)).filter(|all| all.len() >= count))
    }

    /// Waits for this many more pages to be asked for. With one page of tickets, two make a whole poll.
    #[track_caller]
    fn await_lists(&self, count: usize) {
        let before = self.calls(Action::List).len();
        wait_until("the tracker to be polled", || self.calls(Action::List).len() >= before + count);
    }
}

/// Without escapes, the backticks of code spans, and what hides a marker.
pub fn shown_markdown(markdown: &str) -> String {
    let mut rest = markdown.rsplit_once("\n\n<!--").map_or(markdown, |(text, _)| text);
    let mut shown = String::new();
    while let Some(c) = rest.chars().next() {
        let fence = &rest[..rest.len() - rest.trim_start_matches('`').len()];
        if let Some((code, after)) = rest[fence.len()..].split_once(fence).filter(|_| c == '`') {
            shown += code.trim();
            rest = after;
        } else {
            let is_escape = c == '\\' && rest[1..].starts_with(|next: char| next.is_ascii_punctuation());
            let (piece, after) = rest[usize::from(is_escape)..].split_at(c.len_utf8());
            shown += piece;
            rest = after;
        }
    }
    shown.replace('\u{a0}', " ")
}
