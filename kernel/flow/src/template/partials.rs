//! Places in a template's text, for whoever puts one together from several files.

use std::ops::Range;

use super::tags::{outside_strings, tags};

/// An `include` or a `render`.
pub(crate) struct Inclusion {
    pub place: Range<usize>,
    /// The tag, and the white space that it trims.
    pub range: Range<usize>,
    /// The partial's name, and tags that assign its arguments. `None` for any other form.
    pub call: Option<(String, String)>,
}

pub(crate) fn inclusions(text: &str) -> Vec<Inclusion> {
    let mut found: Vec<Inclusion> = Vec::new();
    for tag in tags(text).into_iter().filter(|tag| !tag.prints) {
        let Some(("include" | "render", rest)) = tag.body.trim().split_once(char::is_whitespace) else { continue };
        let (before, after) = (&text[..tag.range.start], &text[tag.range.end..]);
        let before = before.strip_suffix("{%-").map(str::trim_end).or(before.strip_suffix("{%")).unwrap_or(before);
        let after = after.strip_prefix("-%}").map(str::trim_start).or(after.strip_prefix("%}")).unwrap_or(after);
        let start = before.len().max(found.last().map_or(0, |last| last.range.end));
        found.push(Inclusion { range: start..text.len() - after.len(), call: call(rest), place: tag.range });
    }
    found
}

fn call(text: &str) -> Option<(String, String)> {
    let commas = outside_strings(text).filter(|(_, c)| *c == ',').map(|(at, _)| at).chain([text.len()]);
    let mut parts = commas.scan(0, |from, to| Some(text[std::mem::replace(from, to + 1)..to].trim()));
    let name = parts.next()?.trim_matches(['\'', '"']);
    let assign = |part: &str| part.split_once(':').map(|(key, value)| format!("{{% assign {key} = {value} %}}"));
    Some((name.to_owned(), parts.map(assign).collect::<Option<_>>()?)).filter(|_| !name.contains(['\'', '"', '{']))
}

/// Of the first tag that prints it.
pub(crate) fn place_of_variable(text: &str, name: &str) -> Option<Range<usize>> {
    tags(text).into_iter().find(|tag| tag.prints && tag.names().contains(&name)).map(|tag| tag.range)
}

/// The start of the line that the library's message points at, if it does.
pub(crate) fn place_of_fault(text: &str, message: &str) -> usize {
    let line = || message.split_once("--> ")?.1.split(':').next()?.parse::<usize>().ok()?.checked_sub(1);
    text.split_inclusive('\n').take(line().unwrap_or(0)).map(str::len).sum()
}
