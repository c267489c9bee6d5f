//! A workflow's Markdown files. They are laid end to end, so that one number tells the file and the place in it.

use std::cell::RefCell;
use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use crate::problem::{Code, Problem, Text};
use crate::yaml::{self, Node, Value};

pub(super) struct Sheet {
    /// An empty mapping if the file has none, and `None` if it cannot be read.
    pub front_matter: Option<Node>,
    pub body: String,
    pub body_at: usize,
}

pub(super) struct Sheets<'s> {
    dir: &'s Path,
    open: &'s dyn Fn(&Path) -> io::Result<String>,
    pub problems: &'s RefCell<Vec<Problem>>,
    known: RefCell<Vec<(Text, Rc<Sheet>)>>,
}

fn shift(span: &mut Range<usize>, by: usize) {
    *span = span.start + by..span.end + by;
}

fn shift_tree(node: &mut Node, by: usize) {
    shift(&mut node.span, by);
    match &mut node.value {
        Value::Null | Value::Scalar(_) => {}
        Value::List(items) => items.iter_mut().for_each(|item| shift_tree(item, by)),
        Value::Map(entries) => entries.iter_mut().for_each(|entry| {
            shift(&mut entry.span, by);
            shift_tree(&mut entry.node, by);
        }),
    }
}

/// Where the front matter ends, and where the body begins.
fn split(text: &str) -> Result<(usize, usize), Problem> {
    let lines = text.split_inclusive('\n').scan(0, |at, line| Some((std::mem::replace(at, *at + line.len()), line)));
    let mut lines = lines.skip_while(|(_, line)| line.trim().is_empty());
    let Some((opening, _)) = lines.next().filter(|(_, line)| line.trim_end() == "---") else { return Ok((0, 0)) };
    let closing =
        lines.find(|(_, line)| matches!(line.trim_end(), "---" | "...")).map(|(at, line)| (at, at + line.len()));
    let unclosed = "this front matter is never closed";
    closing
        .ok_or_else(|| Problem::new(Code::InvalidYaml, opening..opening + 3, unclosed, "end it with a line of `---`"))
}

impl<'s> Sheets<'s> {
    pub fn new(
        workflow: &'s Path,
        open: &'s dyn Fn(&Path) -> io::Result<String>,
        problems: &'s RefCell<Vec<Problem>>,
    ) -> Self {
        Self { dir: workflow.parent().unwrap_or(Path::new("")), open, problems, known: RefCell::default() }
    }

    /// By its path from the workflow's directory.
    pub fn read(&self, path: &Path) -> io::Result<Rc<Sheet>> {
        let shown: PathBuf = self.dir.join(path).components().collect();
        let known = self.known.borrow().iter().find(|(text, _)| text.path == shown).map(|(_, sheet)| Rc::clone(sheet));
        known.map_or_else(|| Ok(self.add(&shown, (self.open)(path)?)), Ok)
    }

    pub fn add(&self, shown: &Path, content: String) -> Rc<Sheet> {
        let content = content.replace('\r', "\n");
        let start = self.known.borrow().last().map_or(0, |(text, _)| text.start + text.content.len() + 1);
        let (mut problems, bounds) = (Vec::new(), split(&content));
        let body_at = bounds.as_ref().map_or(content.len(), |(_, body_at)| *body_at);
        let parsed = bounds.and_then(|(end, _)| yaml::parse(&content[..end], &mut problems));
        let mut front_matter = parsed.map_err(|problem| problems.push(problem)).ok();
        if let Some(node) = &mut front_matter {
            shift_tree(node, start);
            if matches!(node.value, Value::Null) {
                node.value = Value::Map(Vec::new());
            }
        }
        problems.iter_mut().for_each(|problem| shift(&mut problem.span, start));
        self.problems.borrow_mut().extend(problems);
        let sheet = Rc::new(Sheet { front_matter, body: content[body_at..].to_owned(), body_at: start + body_at });
        self.known.borrow_mut().push((Text { path: shown.to_owned(), start, content }, Rc::clone(&sheet)));
        sheet
    }

    /// `range` is of the sheet's body.
    pub fn report<T>(&self, sheet: &Sheet, mut range: Range<usize>, code: Code, message: &str, fix: &str) -> Option<T> {
        shift(&mut range, sheet.body_at);
        self.problems.borrow_mut().push(Problem::new(code, range, message, fix));
        None
    }

    pub fn into_texts(self) -> Vec<Text> {
        self.known.take().into_iter().map(|(text, _)| text).collect()
    }
}
