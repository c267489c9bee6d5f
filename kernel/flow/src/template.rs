//! Strict Liquid: naming a variable that does not exist is an error, not an empty string.

use std::io::Write;

use crate::model::Artifact;
use crate::names::RelPath;

/// Text that is known to parse.
#[derive(Debug, serde::Serialize)]
pub struct Template(String);

fn compile(text: &str) -> Result<liquid::Template, liquid::Error> {
    liquid::ParserBuilder::with_stdlib().build()?.parse(text)
}

fn describe(error: impl ToString) -> String {
    error.to_string().trim().trim_start_matches("liquid:").trim_start().to_owned()
}

impl Template {
    /// `{{ work/notes.txt }}` is no Liquid, so where it names one of `inputs` it becomes a lookup in `files`.
    pub(crate) fn parse(text: &str, inputs: &[Artifact]) -> Result<Self, String> {
        let lookup = |piece: &str| {
            let (name, rest) = piece.split_once("}}").filter(|(name, _)| name.contains(['.', '/']))?;
            let input = inputs.iter().find(|input| input.path.as_path().ends_with(name.trim()))?;
            Some(format!(" {} }}}}{rest}", Self::file_lookup(&input.path)))
        };
        let pieces = text.split("{{").enumerate();
        let pieces: Vec<String> =
            pieces.map(|(index, piece)| lookup(piece).filter(|_| index > 0).unwrap_or(piece.to_owned())).collect();
        let text = pieces.join("{{");
        compile(&text).map(|_| Self(text)).map_err(describe)
    }

    pub fn file_lookup(path: &RelPath) -> String {
        format!("files[\"{path}\"]")
    }

    pub fn mentions(&self, word: &str) -> bool {
        self.0.contains(word)
    }

    pub fn render(&self, variables: &serde_json::Value, out: &mut dyn Write) -> Result<(), String> {
        let variables = liquid::to_object(variables).map_err(describe)?;
        compile(&self.0).and_then(|template| template.render_to(out, &variables)).map_err(describe)
    }
}
