//! Strict Liquid: naming a variable that does not exist is an error, not an empty string.

use std::io::Write;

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
    pub(crate) fn parse(text: &str) -> Result<Self, String> {
        compile(text).map(|_| Self(text.to_owned())).map_err(describe)
    }

    pub fn mentions(&self, word: &str) -> bool {
        self.0.contains(word)
    }

    pub fn render(&self, variables: &serde_json::Value, out: &mut dyn Write) -> Result<(), String> {
        let variables = liquid::to_object(variables).map_err(describe)?;
        compile(&self.0).and_then(|template| template.render_to(out, &variables)).map_err(describe)
    }
}
