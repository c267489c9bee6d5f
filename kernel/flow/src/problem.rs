//! Load errors: a stable code, a place and a fix.

use std::fmt;
use std::ops::Range;
use std::path::{Path, PathBuf};

use annotate_snippets::{AnnotationKind, Level, Renderer, Snippet};

/// Scripts match on these, so a code is never renamed. `docs/errors.md` explains each.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display, strum::EnumIter, serde::Serialize)]
#[strum(serialize_all = "SCREAMING_SNAKE_CASE")]
#[serde(rename_all = "SCREAMING_SNAKE_CASE")]
pub enum Code {
    UnreadableFile,
    InvalidYaml,
    DuplicateKey,
    UnknownKey,
    MissingKey,
    InvalidValue,
    ConflictingKeys,
    Unsupported,
    DuplicateStation,
    UnknownStation,
    StationCycle,
    UnreachableStation,
    InvalidRejectTarget,
    InvalidFanOut,
    PathOutOfBounds,
    OverlappingOutputs,
    CommandNotAllowed,
    InvalidTemplate,
    NoDeliveryChannel,
    UndeclaredPromptInput,
    InvalidSchema,
    UnknownProvider,
    UnpricedModel,
    NoApprovalGate,
    InvalidSubflow,
    InvalidState,
    InvalidEdge,
    InvalidPredicate,
    InvalidRegion,
    InvalidSkipWhen,
    SkipWhenWithoutNext,
    SkipWhenOutputsConsumed,
    SkipWhenOnReworkTarget,
    SkipWhenReadsSkippable,
}

#[derive(Clone, Debug, serde::Serialize)]
pub struct Problem {
    pub code: Code,
    pub file: PathBuf,
    pub line: usize,
    pub message: String,
    pub fix: String,
    #[serde(skip)]
    pub(crate) span: Range<usize>,
}

/// A file that did not load, with everything that is wrong with it.
#[derive(Clone, Debug)]
pub struct Rejected {
    pub path: PathBuf,
    pub problems: Vec<Problem>,
    texts: Vec<Text>,
}

/// One of the files that a flow is written in. Its problems' spans count from `start`.
#[derive(Clone, Debug)]
pub(crate) struct Text {
    pub path: PathBuf,
    pub start: usize,
    pub content: String,
}

/// Past this many, problems are printed without their source line.
const SNIPPETS_MAX: usize = 50;

impl Rejected {
    pub(crate) fn new(path: &Path, text: &str, problems: Vec<Problem>) -> Self {
        Self::among(path, vec![Text { path: path.to_owned(), start: 0, content: text.to_owned() }], problems)
    }

    /// `texts` are in order.
    pub(crate) fn among(path: &Path, texts: Vec<Text>, mut problems: Vec<Problem>) -> Self {
        problems.sort_by_key(|problem| problem.span.start);
        // An anchored block is checked once for each place that uses it.
        problems.dedup_by(|a, b| a.span == b.span && a.message == b.message);
        let mut left = &mut problems[..];
        for Text { path, start, content } in texts.iter().rev() {
            let line_ends: Vec<usize> = content.match_indices('\n').map(|(at, _)| at).collect();
            let (earlier, own) = left.split_at_mut(left.partition_point(|problem| problem.span.start < *start));
            for problem in own {
                (problem.file, problem.span) = (path.clone(), problem.span.start - start..problem.span.end - start);
                problem.line = line_ends.partition_point(|end| *end < problem.span.start) + 1;
            }
            left = earlier;
        }
        Self { path: path.to_owned(), problems, texts }
    }

    pub(crate) fn unreadable(path: &Path, cause: impl fmt::Display) -> Self {
        let problem =
            Problem::new(Code::UnreadableFile, 0..0, format!("cannot read the file: {cause}"), "check the path");
        Self::new(path, "", vec![problem])
    }

    fn one_line(&self, problem: &Problem) -> String {
        let Problem { code, file, line, message, fix, .. } = problem;
        format!("{}:{line}: error[{code}]: {message}; {fix}", file.display())
    }

    /// The first problem on one line, for a log or an alert.
    pub fn summary(&self) -> String {
        self.problems.first().map(|problem| self.one_line(problem)).unwrap_or_default()
    }
}

impl Problem {
    pub(crate) fn new(code: Code, span: Range<usize>, message: impl Into<String>, fix: impl Into<String>) -> Self {
        Self { code, file: PathBuf::new(), line: 0, message: message.into(), fix: fix.into(), span }
    }
}

impl fmt::Display for Rejected {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let path = self.path.to_string_lossy();
        for (index, problem) in self.problems.iter().enumerate() {
            let text = self.texts.iter().find(|text| text.path == problem.file).map_or("", |text| &text.content);
            if index >= SNIPPETS_MAX || text.get(problem.span.clone()).is_none() || text.is_empty() {
                writeln!(f, "{}", self.one_line(problem))?;
                continue;
            }
            let place = Snippet::source(text)
                .path(problem.file.to_string_lossy())
                .annotation(AnnotationKind::Primary.span(problem.span.clone()));
            let report = Level::ERROR
                .primary_title(&problem.message)
                .id(problem.code.to_string())
                .element(place)
                .element(Level::HELP.with_name("fix").message(&problem.fix));
            writeln!(f, "{}\n", Renderer::plain().render(&[report]))?;
        }
        let count = self.problems.len();
        write!(f, "{path}: {count} problem{}", if count == 1 { "" } else { "s" })
    }
}

impl std::error::Error for Rejected {}
