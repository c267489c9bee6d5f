//! Finds the tags in a template's text and the variables that they read, which the Liquid library does not tell.

use std::ops::Range;

pub(super) struct Tag<'t> {
    /// Of `body`, which leaves out the braces and any dash that trims white space.
    pub range: Range<usize>,
    pub body: &'t str,
    /// It is a `{{ … }}`.
    pub prints: bool,
    /// What it prints goes into a variable.
    pub is_captured: bool,
}

pub(super) fn tags(text: &str) -> Vec<Tag<'_>> {
    let (mut found, mut at, mut captures, mut skip_until) = (Vec::new(), 0, 0_usize, None);
    while let Some(open) = text[at..].find('{').map(|offset| at + offset) {
        at = open + 1;
        let close = match text.as_bytes().get(at) {
            Some(b'{') if skip_until.is_none() => "}}",
            Some(b'%') => "%}",
            _ => continue,
        };
        let mut unquoted = outside_strings(&text[open + 2..]).map(|(offset, _)| open + 2 + offset);
        let Some(end) = unquoted.find(|end| text[*end..].starts_with(close)) else { break };
        let inner = &text[open + 2..end];
        let start = open + 2 + usize::from(inner.starts_with('-'));
        let range = start..(end - usize::from(inner.ends_with('-'))).max(start);
        let (body, prints) = (&text[range.clone()], close == "}}");
        at = end + 2;
        match (body.split_whitespace().next().filter(|_| !prints), skip_until) {
            (word, Some(_)) => skip_until = skip_until.filter(|last| Some(*last) != word),
            (Some("raw"), _) => skip_until = Some("endraw"),
            (Some("comment"), _) => skip_until = Some("endcomment"),
            (word, None) => {
                captures = captures.saturating_sub((word == Some("endcapture")).into());
                found.push(Tag { range, body, prints, is_captured: captures > 0 });
                captures += usize::from(word == Some("capture"));
            }
        }
    }
    found
}

pub(super) fn outside_strings(text: &str) -> impl Iterator<Item = (usize, char)> {
    let mut quote = None;
    text.char_indices().filter(move |(_, c)| match quote {
        Some(open) => {
            quote = (open != *c).then_some(open);
            false
        }
        None => {
            quote = matches!(c, '"' | '\'').then_some(*c);
            true
        }
    })
}

impl<'t> Tag<'t> {
    /// The variables that it reads, without their members. For a tag that does not print, also its keywords.
    pub fn names(&self) -> Vec<&'t str> {
        self.paths().into_iter().filter_map(|path| path.split('.').next()).collect()
    }

    /// The same, each with the members that follow it after dots.
    pub fn paths(&self) -> Vec<&'t str> {
        let is_word = |c: char| c.is_ascii_alphanumeric() || c == '_' || c == '-';
        let body = self.body;
        let starts = outside_strings(body).filter(|(at, c)| is_word(*c) && !body[..*at].ends_with(is_word));
        let name = |(at, first): (usize, char)| {
            let word = body[at..].split(|c| !is_word(c)).next()?;
            let before = body[..at].trim_end();
            let is_member_or_filter = (before.ends_with('.') && !before.ends_with("..")) || before.ends_with('|');
            let is_literal = !(first.is_ascii_alphabetic() || first == '_')
                || ["true", "false", "nil", "null", "empty", "blank"].contains(&word);
            let is_label = body[at + word.len()..].trim_start().starts_with(':');
            let path = body[at..].split(|c| !is_word(c) && c != '.').next()?.split("..").next()?;
            (!is_member_or_filter && !is_literal && !is_label).then_some(path)
        };
        starts.filter_map(name).collect()
    }

    /// The variable that it sets.
    pub fn binds(&self) -> Option<&'t str> {
        let binders = ["assign", "capture", "for", "tablerow", "increment", "decrement"];
        match self.names()[..] {
            [keyword, name, ..] if !self.prints && binders.contains(&keyword) => Some(name),
            _ => None,
        }
    }
}
