//! Markdown that shows a text as it is: it mentions nobody, links nothing and loads no image.

use std::sync::LazyLock;

use regex::Regex;

/// What services bring to life after they have parsed the Markdown, so that no backslash stops it: mentions, addresses,
/// references to issues and commits, and emoji. They leave code alone.
static LIVELY: LazyLock<Regex> = LazyLock::new(|| {
    let pattern = r"(?i-u)@|://|www\.|\w\.[a-z]{2}|#\d|[a-z]\w*-\d|\b[0-9a-f]{7,40}\b|:[\w+-]+:";
    Regex::new(pattern).expect("the pattern is constant")
});
const CUT_NOTICE: &str = "\n… (cut to fit)";

pub fn literal(text: &str) -> String {
    lines(text).map(|line| literal_line(&line)).collect::<Vec<_>>().join("\n")
}

/// What [`literal`] was given, as near as its result tells. Other Markdown keeps all but its escapes.
pub fn plain(markdown: &str) -> String {
    static WRAPPED: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"\\([[:punct:]])|`([^`\s]+)`").expect("the pattern is constant"));
    let unwrap = |found: &regex::Captures| {
        let inner = found.get(1).or(found.get(2).filter(|word| LIVELY.is_match(word.as_str())));
        inner.map_or(&found[0], |it| it.as_str()).to_owned()
    };
    WRAPPED.replace_all(markdown, unwrap).replace('\u{a0}', " ")
}

/// However they end, and without the characters that no service stores.
pub(crate) fn lines(text: &str) -> impl Iterator<Item = String> {
    let shown = |c: char| if c.is_control() && c != '\t' { char::REPLACEMENT_CHARACTER } else { c };
    text.trim_end().lines().flat_map(|line| line.split('\r')).map(move |line| line.chars().map(shown).collect())
}

fn literal_line(line: &str) -> String {
    let line = line.trim_end().replace('\t', "    ");
    let words = line.trim_start_matches(' ');
    // Plain spaces would be dropped, or begin a block of code.
    let mut out = "\u{a0}".repeat(line.len() - words.len());
    for (index, word) in words.split(' ').enumerate() {
        if index > 0 {
            out.push(' ');
        }
        if LIVELY.is_match(word) { push_code(&mut out, word) } else { push_escaped(&mut out, word, index == 0) }
    }
    out
}

fn push_code(out: &mut String, word: &str) {
    let core = word.trim_end_matches(['.', ',', ';', '!', '?']);
    let core = if LIVELY.is_match(core) { core } else { word };
    let longest_run = core.split(|c| c != '`').map(str::len).max().unwrap_or(0);
    let (fence, pad) = ("`".repeat(longest_run + 1), if longest_run > 0 { " " } else { "" });
    out.extend([&fence, pad, core, pad, &fence, &word[core.len()..]]);
}

fn push_escaped(out: &mut String, word: &str, begins_line: bool) {
    let is_alphanumeric = |c: Option<char>| c.is_some_and(char::is_alphanumeric);
    let digits = word.bytes().take_while(u8::is_ascii_digit).count();
    for (at, c) in word.char_indices() {
        let is_markup = match c {
            '\\' | '`' | '*' | '[' | ']' | '<' | '>' | '~' | '|' | '$' | '&' => true,
            '_' => !(is_alphanumeric(word[..at].chars().next_back()) && is_alphanumeric(word[at + 1..].chars().next())),
            '#' | '-' | '+' | '=' | ':' => begins_line && at == 0,
            '.' | ')' => begins_line && at > 0 && at == digits && at + 1 == word.len(),
            _ => false,
        };
        out.extend(is_markup.then_some('\\').into_iter().chain([c]));
    }
}

/// `render` of `text`, or of as much of it as comes to `units_max` UTF-16 units. The text is cut and not the result,
/// which could lose the end of an escape.
pub fn fitted(text: &str, units_max: usize, render: impl Fn(&str) -> String) -> String {
    let (mut kept, mut rendered) = (text, render(text));
    loop {
        let units = rendered.encode_utf16().count();
        if units <= units_max || kept.is_empty() {
            return rendered;
        }
        let share = (kept.len().saturating_mul(units_max) / units).saturating_sub(CUT_NOTICE.len());
        kept = &kept[..kept.floor_char_boundary(share)];
        rendered = render(&format!("{kept}{CUT_NOTICE}"));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nothing_comes_alive_and_plain_words_are_left_alone() {
        for (text, markdown) in [
            ("Checks failed (exit 2): see max_turns, 1.5 s.", "Checks failed (exit 2): see max_turns, 1.5 s."),
            ("Привет, 世界", "Привет, 世界"),
            ("cc @ops/all, fixes #12 and ENG-4.", "cc `@ops/all`, fixes `#12` and `ENG-4`."),
            ("![x](http://a.example/p.png)", "`![x](http://a.example/p.png)`"),
            ("[a](/b) <img> **c** _d_ &#64;e", r"\[a\](/b) \<img\> \*\*c\*\* \_d\_ `&#64;e`"),
            ("` @a`` \\", "\\` ``` @a`` ``` \\\\"),
            ("# a\r\n- b\r1. c\n```\n===", "\\# a\n\\- b\n1\\. c\n\\`\\`\\`\n\\==="),
            ("a\n\n    b\u{0}", "a\n\n\u{a0}\u{a0}\u{a0}\u{a0}b\u{fffd}"),
            ("<!-- conduit:1 -->", r"\<!-- conduit:1 --\>"),
        ] {
            assert_eq!(literal(text), markdown);
        }
    }

    #[test]
    fn what_was_posted_can_be_read_back() {
        let text = "## Plan for ENG-4\n\n- Edit *src/a_.rs*, `b` and c\\d.\n  1. <e>";
        assert_eq!(plain(&literal(text)), text);
    }

    #[test]
    fn a_cut_leaves_no_escape_open() {
        for piece in ["@a ", "*", "😀", "@"] {
            let cut = fitted(&piece.repeat(5000), 1000, literal);
            assert!((900..=1000).contains(&cut.encode_utf16().count()), "{cut}");
            assert!(cut.ends_with(CUT_NOTICE) && cut.matches('`').count().is_multiple_of(2), "{cut}");
        }
    }
}
