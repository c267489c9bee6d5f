//! A command line without a shell. What a shell would act on is refused, since passing it on as text would do something
//! that the model did not mean.

const UNQUOTED: &[char] = &['|', '&', ';', '<', '>', '(', ')', '\n', '`', '$'];
/// The one variable that is expanded, since the model knows its scratch directory by no other name.
const SCRATCH: &str = "$TMPDIR";
/// Stands for that while the line is split. No argument can hold it.
const SCRATCH_MARK: char = '\0';

pub(super) fn split(line: &str, scratch: &str) -> Result<Vec<String>, String> {
    let line = mark_scratch(line.trim()).map_err(|found| {
        format!("there is no shell to act on {found:?}; run one program at a time, and put text in single quotes")
    })?;
    let words = shlex::split(&line).filter(|words| !words.is_empty()).ok_or("it is empty, or a quote is not closed")?;
    Ok(words.iter().map(|word| word.replace(SCRATCH_MARK, scratch)).collect())
}

/// Fails with the first metacharacter.
fn mark_scratch(line: &str) -> Result<String, char> {
    if line.contains(SCRATCH_MARK) {
        return Err(SCRATCH_MARK);
    }
    let (mut quote, mut chars, mut marked) = (None, line.chars(), String::new());
    let expands = |next: char| next.is_alphanumeric() || "_({".contains(next);
    loop {
        let after_scratch = chars.as_str().strip_prefix(SCRATCH).filter(|rest| !rest.starts_with(expands));
        if let Some(rest) = after_scratch.filter(|_| quote != Some('\'')) {
            marked.push(SCRATCH_MARK);
            chars = rest.chars();
            continue;
        }
        let Some(c) = chars.next() else { return Ok(marked) };
        marked.push(c);
        match (quote, c) {
            (None, '\'' | '"') => quote = Some(c),
            (Some(open), _) if c == open => quote = None,
            (Some('\''), _) => {}
            (_, '\\') => marked.extend(chars.next()),
            (Some(_), '$') if !chars.as_str().starts_with(expands) => {}
            (Some(_), '$' | '`') => return Err(c),
            (None, _) if UNQUOTED.contains(&c) => return Err(c),
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_a_shell_would_act_on_is_refused() {
        let lines = ["a | b", "a;b", "a && b", "a &", "a > f", "a < f", "a `b`", "a $(b)", "a $B", "a\nb", "(a)"];
        let quoted =
            [r#"a "$(b)""#, r#"a "`b`""#, r#"a "${B}""#, r#"a '\'; b"#, r#"a "'"; b"#, r"a \\; b", "a 'b", " "];
        lines.into_iter().chain(quoted).for_each(|line| assert!(split(line, "/t").is_err(), "{line}"));
    }

    #[test]
    fn quoted_text_stays_text() {
        let words = split("grep -e 'a|$(b)' \"c; (d)$\" e\\;f *.py\n", "/t");
        assert_eq!(words.unwrap(), ["grep", "-e", "a|$(b)", "c; (d)$", "e;f", "*.py"]);
    }

    #[test]
    fn the_scratch_directory_is_expanded_where_a_shell_would_and_stays_one_word() {
        let words = split(r#"a $TMPDIR/b "--c=$TMPDIR" '$TMPDIR' \$TMPDIR"#, "/it's $(d)");
        assert_eq!(words.unwrap(), ["a", "/it's $(d)/b", "--c=/it's $(d)", "$TMPDIR", "$TMPDIR"]);
        assert!(["a $TMPDIRS", "a $TMPDIR;b", "a \0"].iter().all(|line| split(line, "/t").is_err()));
    }
}
