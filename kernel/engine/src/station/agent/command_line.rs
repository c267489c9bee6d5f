//! A command line without a shell. What a shell would act on is refused, since passing it on as text would do something
//! that the model did not mean.

const UNQUOTED: &[char] = &['|', '&', ';', '<', '>', '(', ')', '\n', '`', '$'];

pub(super) fn split(line: &str) -> Result<Vec<String>, String> {
    let line = line.trim();
    if let Some(found) = first_metacharacter(line) {
        return Err(format!(
            "there is no shell to act on {found:?}; run one program at a time, and put text in single quotes"
        ));
    }
    shlex::split(line).filter(|words| !words.is_empty()).ok_or("it is empty, or a quote is not closed".to_owned())
}

fn first_metacharacter(line: &str) -> Option<char> {
    let (mut quote, mut chars) = (None, line.chars().peekable());
    while let Some(c) = chars.next() {
        let expands = |next: &char| next.is_alphanumeric() || "_({".contains(*next);
        match (quote, c) {
            (None, '\'' | '"') => quote = Some(c),
            (Some(open), _) if c == open => quote = None,
            (Some('\''), _) => {}
            (_, '\\') => _ = chars.next(),
            (Some(_), '$') if !chars.peek().is_some_and(expands) => {}
            (Some(_), '$' | '`') => return Some(c),
            (None, _) if UNQUOTED.contains(&c) => return Some(c),
            _ => {}
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_a_shell_would_act_on_is_refused() {
        let lines = ["a | b", "a;b", "a && b", "a &", "a > f", "a < f", "a `b`", "a $(b)", "a $B", "a\nb", "(a)"];
        let quoted =
            [r#"a "$(b)""#, r#"a "`b`""#, r#"a "${B}""#, r#"a '\'; b"#, r#"a "'"; b"#, r"a \\; b", "a 'b", " "];
        lines.into_iter().chain(quoted).for_each(|line| assert!(split(line).is_err(), "{line}"));
    }

    #[test]
    fn quoted_text_stays_text() {
        let words = split("grep -e 'a|$(b)' \"c; (d)$\" e\\;f *.py\n");
        assert_eq!(words.unwrap(), ["grep", "-e", "a|$(b)", "c; (d)$", "e;f", "*.py"]);
    }
}
