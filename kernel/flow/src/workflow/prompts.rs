//! A node's prompt: the workflow's body and then the node's, with their partials written out.

use std::path::Path;
use std::rc::Rc;

use super::sheets::{Sheet, Sheets};
use super::tree::scalar;
use crate::problem::Code;
use crate::source::FILE_BYTES_MAX;
use crate::template::{Inclusion, Template, inclusions, place_of_fault, place_of_variable};
use crate::yaml::Node;

const DEPTH_MAX: usize = 8;
/// In one prompt.
const INCLUSIONS_MAX: usize = 200;

struct Expander<'e> {
    sheets: &'e Sheets<'e>,
    nodes_dir: &'e Path,
    partials: Vec<Rc<Sheet>>,
    bytes: usize,
}

/// After a mistake it is some other text, so that the loader has nothing more to say about it.
pub(super) fn prompt(sheets: &Sheets, nodes_dir: &Path, parts: &[&Sheet]) -> Node {
    let mut expander = Expander { sheets, nodes_dir, partials: Vec::new(), bytes: 0 };
    let texts: Vec<Option<String>> = parts.iter().map(|sheet| expander.expand(sheet, 0)).collect();
    let text = texts.into_iter().collect::<Option<Vec<_>>>().and_then(|texts| {
        let text = texts.iter().map(|text| text.trim()).collect::<Vec<_>>().join("\n\n").trim().to_owned();
        let Some(name) = Template::parse(&text, &[]).ok().and_then(|it| it.undeclared(&[])) else { return Some(text) };
        let mut all = parts.iter().copied().chain(expander.partials.iter().map(Rc::as_ref));
        let Some((sheet, range)) = all.find_map(|it| Some((it, place_of_variable(&it.body, &name)?))) else {
            return Some(text);
        };
        let fix = "a prompt has `issue`, `state`, `tracker`, `attempt` and `run`";
        sheets.report(sheet, range, Code::UndeclaredPromptInput, &format!("there is no variable `{name}`"), fix)
    });
    let at = parts.last().map_or(0, |sheet| sheet.body_at.saturating_sub(1));
    scalar(at..at, text.unwrap_or("invalid".to_owned()))
}

impl Expander<'_> {
    fn expand(&mut self, sheet: &Sheet, depth: usize) -> Option<String> {
        let (body, found) = (&sheet.body, inclusions(&sheet.body));
        let mut own = body.clone();
        for range in found.iter().map(|it| it.range.clone()) {
            let blank: String = body[range.clone()].bytes().map(|it| if it == b'\n' { '\n' } else { ' ' }).collect();
            own.replace_range(range, &blank);
        }
        let mut is_sound = true;
        if let Err(why) = Template::parse(&own, &[]) {
            let at = place_of_fault(&own, &why);
            is_sound =
                self.sheets.report(sheet, at..at, Code::InvalidTemplate, "this is not valid Liquid", &why) == Some(());
        }
        let (mut text, mut copied) = (String::new(), 0);
        for inclusion in &found {
            let inner = self.include(sheet, inclusion, depth);
            is_sound &= inner.is_some();
            text.extend([&body[copied..inclusion.range.start], &inner.unwrap_or_default()]);
            copied = inclusion.range.end;
        }
        is_sound.then(|| text + &body[copied..])
    }

    fn include(&mut self, sheet: &Sheet, inclusion: &Inclusion, depth: usize) -> Option<String> {
        let sheets = self.sheets;
        let fail = |code, message: &str, fix: &str| sheets.report(sheet, inclusion.place.clone(), code, message, fix);
        let Some((name, assignments)) = &inclusion.call else {
            let fix = "write `{% include '_name' %}`, with any arguments after it as `, key: value`";
            return fail(Code::InvalidTemplate, "this does not name a partial", fix);
        };
        if depth == DEPTH_MAX || self.partials.len() >= INCLUSIONS_MAX || self.bytes as u64 > FILE_BYTES_MAX {
            let message =
                format!("partials nest more than {DEPTH_MAX} deep, or come to over {INCLUSIONS_MAX} or 1 MiB");
            return fail(Code::InvalidTemplate, &message, "check that none includes itself");
        }
        let names = [name.clone(), format!("{name}.md"), format!("_{name}"), format!("_{name}.md")];
        let mut places =
            [self.nodes_dir, Path::new("")].into_iter().flat_map(|dir| names.iter().map(|it| dir.join(it)));
        let Some(partial) = places.find_map(|path| sheets.read(&path).ok()) else {
            let fix = format!("write it, as UTF-8, in {}", self.nodes_dir.display());
            return fail(Code::UnreadableFile, &format!("there is no partial `{name}`"), &fix);
        };
        self.partials.push(Rc::clone(&partial));
        self.bytes += partial.body.len();
        Some(format!("{assignments}{}", self.expand(&partial, depth + 1)?))
    }
}
