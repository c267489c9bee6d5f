//! What a person meant. When in doubt, nothing: a wrong guess would be acted on.

use conduit_store::{Candidate, Choice, Question};

const APPROVALS: &[&str] = &["approve", "approved", "yes", "lgtm"];
const REJECTIONS: &[&str] = &["reject", "rejected", "no"];
/// Too vague to act on, but worth a hint.
const LEANINGS: &[&str] = &["yes", "yep", "yeah", "ok", "okay", "sure", "nope", "looks good", "go ahead", "ship it"];
const ORDINALS: &[&str] = &["first", "second", "third", "fourth", "fifth", "last"];
const APPROVING_EMOJI: &[&str] = &["+1", "thumbsup", "white_check_mark", "heavy_check_mark"];
const REJECTING_EMOJI: &[&str] = &["-1", "thumbsdown", "x"];
const NUMBER_EMOJI: &[&str] = &["one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "keycap_ten"];
/// A reply longer than this that merely contains an option is conversation.
const ATTEMPT_WORDS_MAX: usize = 3;
const SIMILARITY_MIN: f64 = 0.75;

#[derive(Debug, PartialEq)]
pub(super) enum Reading {
    Choice(Choice),
    /// It looks like an attempt to answer.
    Unclear,
    Chat,
}

/// Counting from 1.
pub(super) fn numbered(question: &Question, number: usize) -> Option<Choice> {
    match &question.candidates {
        Some(candidates) => candidates.get(number.checked_sub(1)?).cloned().map(Choice::Candidate),
        None => [Choice::Approve, Choice::Reject(None)].into_iter().nth(number.checked_sub(1)?),
    }
}

pub(super) fn emoji(question: &Question, name: &str) -> Option<Choice> {
    let name = name.split("::").next()?;
    match question.candidates {
        Some(_) => numbered(question, NUMBER_EMOJI.iter().position(|known| *known == name)? + 1),
        None if APPROVING_EMOJI.contains(&name) => Some(Choice::Approve),
        None => REJECTING_EMOJI.contains(&name).then_some(Choice::Reject(None)),
    }
}

/// Without case, and without the marks that people put around a word.
fn bare(text: &str) -> String {
    let text = text.trim_matches(|c: char| c.is_whitespace() || "*_`\"'“”‘’#.!)".contains(c));
    text.split_whitespace().collect::<Vec<_>>().join(" ").to_lowercase()
}

pub(super) fn text(question: &Question, text: &str) -> Reading {
    let text = text.trim();
    if let Some(own) = text.strip_prefix('=').map(str::trim) {
        return match question.candidates {
            _ if own.is_empty() => Reading::Unclear,
            Some(_) => Reading::Choice(Choice::Other(own.to_owned())),
            None => Reading::Choice(Choice::Reject(Some(own.to_owned()))),
        };
    }
    if let Some(choice) = text.strip_prefix(':').and_then(|rest| emoji(question, rest.strip_suffix(':')?)) {
        return Reading::Choice(choice);
    }
    match &question.candidates {
        Some(candidates) => pick(question, candidates, text),
        None => verdict(question, text),
    }
}

fn pick(question: &Question, candidates: &[Candidate], text: &str) -> Reading {
    let said = bare(text);
    let by_number = said.parse().ok().and_then(|number| numbered(question, number));
    let matching = |is_it: &dyn Fn(&Candidate) -> bool| {
        Some(candidates.iter().filter(|it| is_it(it)).cloned().map(Choice::Candidate).collect::<Vec<_>>())
            .filter(|all| !all.is_empty())
    };
    let by_name = matching(&|it| it.label == text)
        .or_else(|| matching(&|it| !said.is_empty() && bare(&it.label) == said))
        .or_else(|| matching(&|it| by_number.is_none() && it.id.eq_ignore_ascii_case(text)));
    let mut meanings: Vec<Choice> = by_name.into_iter().flatten().chain(by_number).collect();
    meanings.dedup();
    let resembles = |candidate: &Candidate| {
        let label = bare(&candidate.label);
        let is_short = said.split(' ').count() <= ATTEMPT_WORDS_MAX.max(label.split(' ').count() + 1);
        let shares = (said.chars().count() >= 3 && label.starts_with(&said))
            || format!(" {said} ").contains(&format!(" {label} "));
        is_short && (shares || strsim::normalized_damerau_levenshtein(&said, &label) >= SIMILARITY_MIN)
    };
    match <[Choice; 1]>::try_from(meanings) {
        Ok([choice]) => Reading::Choice(choice),
        Err(several) if !several.is_empty() || mentions_a_number(&said) || candidates.iter().any(resembles) => {
            Reading::Unclear
        }
        Err(_) => Reading::Chat,
    }
}

fn mentions_a_number(said: &str) -> bool {
    let is_number =
        |word: &str| ORDINALS.contains(&word) || bare(word.trim_end_matches([',', '?'])).parse::<u64>().is_ok();
    said.split(' ').count() <= ATTEMPT_WORDS_MAX && said.split(' ').any(is_number)
}

fn verdict(question: &Question, text: &str) -> Reading {
    let said = bare(text);
    let (first, rest) = text.split_once(|c: char| c.is_whitespace() || ":,".contains(c)).unwrap_or((text, ""));
    let (first, note) = (bare(first), rest.trim_start_matches(|c: char| c.is_whitespace() || ":,-–—".contains(c)));
    let resembles =
        |word: &&str| word.len() > 4 && strsim::normalized_damerau_levenshtein(&first, word) >= SIMILARITY_MIN;
    let opens_with =
        |words: &&str| said.strip_prefix(words).is_some_and(|rest| !rest.starts_with(char::is_alphanumeric));
    match said.parse().ok().and_then(|number| numbered(question, number)) {
        Some(choice) => Reading::Choice(choice),
        None if APPROVALS.contains(&said.as_str()) => Reading::Choice(Choice::Approve),
        None if REJECTIONS.contains(&said.as_str()) => Reading::Choice(Choice::Reject(None)),
        // "no idea" is conversation, so only the word itself takes a note.
        None if first == "reject" || first == "rejected" => Reading::Choice(Choice::Reject(Some(note.to_owned()))),
        None if said.parse::<u64>().is_ok() || APPROVALS.iter().chain(REJECTIONS).any(resembles) => Reading::Unclear,
        None if LEANINGS.iter().chain(&["no,", "no:"]).any(opens_with) => Reading::Unclear,
        None => Reading::Chat,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(labels: Option<&[&str]>, reply: &str) -> String {
        let candidate = |label: &&str| Candidate { id: format!("id-{label}"), label: (*label).to_owned() };
        let question = Question {
            text: String::new(),
            candidates: labels.map(|labels| labels.iter().map(candidate).collect()),
            audience: Default::default(),
            stamp: String::new(),
            timeout: None,
            escalate_to: Vec::new(),
        };
        match text(&question, reply) {
            Reading::Choice(Choice::Candidate(candidate)) => candidate.label,
            Reading::Choice(choice) => format!("{choice:?}"),
            other => format!("{other:?}"),
        }
    }

    #[test]
    fn a_pick_is_taken_only_when_it_has_one_meaning() {
        let cases = [
            (" 2. ", "Édition deux"),
            ("*WARM*", "Warm"),
            ("édition  DEUX!", "Édition deux"),
            ("id-Warm", "Warm"),
            (":two:", "Édition deux"),
            ("= Something else", "Other(\"Something else\")"),
            ("1", "Unclear"),
            ("9", "Unclear"),
            ("0", "Unclear"),
            ("2 or 3", "Unclear"),
            ("=", "Unclear"),
            ("wram", "Unclear"),
            ("the second one", "Unclear"),
            ("not warm", "Unclear"),
            ("thanks!", "Chat"),
            ("I was away for 2 days and missed this", "Chat"),
            ("", "Chat"),
        ];
        for (reply, meaning) in cases {
            assert_eq!(read(Some(&["Warm", "Édition deux", "1"]), reply), meaning, "{reply:?}");
        }
    }

    #[test]
    fn an_approval_is_never_read_into_a_sentence() {
        let cases = [
            ("Approve.", "Approve"),
            (":+1::skin-tone-3:", "Approve"),
            ("no", "Reject(None)"),
            ("Reject: too dark, sorry", "Reject(Some(\"too dark, sorry\"))"),
            ("approve if legal agrees", "Unclear"),
            ("aprove", "Unclear"),
            ("no idea", "Chat"),
            ("yes but why", "Unclear"),
            ("no, make it shorter", "Unclear"),
            ("yesterday's was better", "Chat"),
        ];
        for (reply, meaning) in cases {
            assert_eq!(read(None, reply), meaning, "{reply:?}");
        }
    }
}
