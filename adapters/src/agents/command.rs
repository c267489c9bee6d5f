//! Any agent program that a profile can describe: a prompt in, and JSON, JSON Lines or text out.

use conduit_engine::harness::{Account, Errand, Event, Harness, Launch, Reader, Trouble};
use conduit_flow::json::{self, Document, JsonPath};
use conduit_flow::{HarnessKind, Key, Objection, Shape, Traits};
use conduit_store::Usage;
use regex::Regex;
use serde_json::{Map, Value};

use super::{count, prompt_with_definition, texts};

const PROMPT: &str = "prompt";
const SESSION: &str = "session_id";
const CAPPED: &str = "capped_when";
const MODEL: &str = "model";
/// Linux's limit, less the byte that ends it.
const ARGUMENT_BYTES_MAX: usize = (128 << 10) - 1;
const ANSWER_BYTES_MAX: usize = 16 << 20;

const PARSE_KEYS: &[Key] = &[
    Key("format", Shape::Choice(&["text", "json", "jsonl"]), "What it prints; `text` by default"),
    Key("text", Shape::Text, "The path of its final answer"),
    Key(SESSION, Shape::Text, "The path of the id that resumes it"),
    Key("tokens_input", Shape::Text, "The path of the tokens that it sent"),
    Key("tokens_output", Shape::Text, "The path of the tokens that it received"),
    Key("cost_usd", Shape::Text, "The path of its cost"),
    Key("error_when", Shape::Text, "The path of a value that is there only if it failed"),
    Key(CAPPED, Shape::Text, "A regular expression that matches a failure which is a rate limit or a usage cap"),
];

/// The keys of `parse` that hold paths.
fn selectors() -> impl Iterator<Item = &'static str> {
    PARSE_KEYS.iter().map(|key| key.0).filter(|key| !["format", CAPPED].contains(key))
}

pub const KIND: HarnessKind = HarnessKind {
    name: "command",
    aliases: &[],
    keys: &[
        Key("prompt_via", Shape::Choice(&["argv", "stdin"]), "`argv` if `args` hold `{{ prompt }}`, and else `stdin`"),
        Key("args", Shape::Texts, "Exact arguments, with `{{ prompt }}` and `{{ model }}` filled in"),
        Key("resume_args", Shape::Texts, "Added to go on with `{{ session_id }}`"),
        Key("parse", Shape::Section(PARSE_KEYS), "How to read what it prints"),
    ],
    vet,
};

fn vet(settings: &Map<String, Value>) -> Result<Traits, Objection> {
    let settings = Value::from(settings.clone());
    let object = |at: &[&'static str], problem: &str, fix: &str| {
        Err(Objection { at: at.to_vec(), problem: problem.to_owned(), fix: fix.to_owned() })
    };
    for (key, known) in [("args", [PROMPT, MODEL]), ("resume_args", [SESSION, MODEL])] {
        if let Some(name) = placeholders(&settings[key]).iter().find(|name| !known.contains(&name.as_str())) {
            let fix = format!("use `{{{{ {} }}}}` or `{{{{ {} }}}}`", known[0], known[1]);
            return object(&[key], &format!("nothing fills `{{{{ {name} }}}}` here"), &fix);
        }
    }
    if settings["prompt_via"] == "stdin" && uses(&settings["args"], PROMPT) {
        return object(&["prompt_via"], "`args` hold the prompt too", "write `argv`, or take it out of `args`");
    }
    let parse = &settings["parse"];
    if let Some(Err(error)) = parse[CAPPED].as_str().map(Regex::new) {
        let why = error.to_string();
        let why = why.lines().last().unwrap_or_default().trim_start_matches("error: ");
        return object(&["parse", CAPPED], &format!("this is no regular expression: {why}"), "correct it");
    }
    for key in selectors().filter(|key| parse.get(key).is_some()) {
        if is_text(parse) {
            return object(&["parse", key], "plain text has no paths", "set `format` to `json` or `jsonl`");
        }
        if steps(&parse[key]).is_none() {
            return object(&["parse", key], "this is no path", "write keys and indexes with dots, as in `usage.0.in`");
        }
    }
    if settings.get("resume_args").is_some() && parse.get(SESSION).is_none() && uses(&settings["resume_args"], SESSION)
    {
        return object(&["resume_args"], "no session id is read from the program", "add `parse.session_id`");
    }
    let reports_usage = ["tokens_input", "tokens_output"].iter().any(|key| parse.get(key).is_some());
    let needs_model = ["args", "resume_args"].iter().any(|key| uses(&settings[key], MODEL));
    Ok(Traits { needs_model, reports_usage, reports_cost: parse.get("cost_usd").is_some(), ..Traits::default() })
}

fn is_text(parse: &Value) -> bool {
    parse.get("format").is_none_or(|format| format == "text")
}

fn steps(path: &Value) -> Option<Vec<String>> {
    let path = path.as_str()?;
    format!("$.{}", path.strip_prefix("$.").unwrap_or(path)).parse().ok().map(|JsonPath(steps)| steps)
}

/// In one pass, so that nothing in a value is taken for a placeholder.
fn fill(mut template: &str, mut value: impl FnMut(&str) -> String) -> String {
    let mut filled = String::new();
    while let Some((before, (name, rest))) =
        template.split_once("{{").and_then(|(it, rest)| Some((it, rest.split_once("}}")?)))
    {
        filled = filled + before + &value(name.trim());
        template = rest;
    }
    filled + template
}

fn placeholders(args: &Value) -> Vec<String> {
    let mut names = Vec::new();
    for arg in texts(args) {
        fill(&arg, |name| names.push_mut(name.to_owned()).clone());
    }
    names
}

fn uses(args: &Value, name: &str) -> bool {
    placeholders(args).iter().any(|used| used == name)
}

pub struct Adapter;

impl Harness for Adapter {
    fn launch(&self, errand: &Errand) -> Result<Launch, String> {
        let (settings, prompt) = (Value::from(errand.profile.vetted.settings.clone()), prompt_with_definition(errand));
        let mut templates = texts(&settings["args"]);
        templates.extend(errand.session.into_iter().flat_map(|_| texts(&settings["resume_args"])));
        let is_placed = uses(&settings["args"], PROMPT);
        if settings["prompt_via"] == "argv" && !is_placed {
            templates.push(format!("{{{{{PROMPT}}}}}"));
        }
        // A space keeps it from being read as an option. No argument can hold a NUL.
        let in_argv = format!("{}{}", if prompt.starts_with('-') { " " } else { "" }, prompt.replace('\0', "\u{fffd}"));
        let value = |name: &str| match name {
            PROMPT => in_argv.clone(),
            SESSION => errand.session.unwrap_or_default().to_owned(),
            _ => errand.profile.model.clone().unwrap_or_default(),
        };
        let args: Vec<String> = templates.iter().map(|template| fill(template, value)).collect();
        if let Some(size) = args.iter().map(String::len).find(|size| *size > ARGUMENT_BYTES_MAX) {
            return Err(format!(
                "its prompt makes an argument of {size} bytes, and Linux allows {ARGUMENT_BYTES_MAX}; \
                 use `prompt_via: stdin`, or name large inputs instead of printing them"
            ));
        }
        let stdin = (!is_placed && settings["prompt_via"] != "argv").then_some(prompt);
        Ok(Launch { args, stdin, ..Launch::default() })
    }

    fn reader(&self, errand: &Errand) -> Box<dyn Reader> {
        let settings = &errand.profile.vetted.settings;
        let parse = settings.get("parse").cloned().unwrap_or_default();
        Box::new(Printed { parse, resumes: settings.contains_key("resume_args"), ..Printed::default() })
    }
}

#[derive(Default)]
struct Printed {
    parse: Value,
    resumes: bool,
    /// All of it, or for JSON Lines the last record.
    whole: String,
    is_too_long: bool,
    last_words: String,
    /// The last value at each of the paths, by its key in `parse`.
    found: Map<String, Value>,
}

impl Printed {
    fn select_from(&mut self, record: &Document) {
        for key in selectors() {
            let value = steps(&self.parse[key]).and_then(|steps| json::parse_tree(record.get(&steps)?).ok());
            match value {
                // It has recovered.
                Some(Value::Null) if key == "error_when" => drop(self.found.remove(key)),
                Some(Value::Null) | None => {}
                Some(value) => drop(self.found.insert(key.to_owned(), value)),
            }
        }
    }

    fn text(&self, key: &str) -> Option<String> {
        self.found.get(key).map(|value| value.as_str().map_or_else(|| value.to_string(), str::to_owned))
    }

    fn number(&self, key: &str) -> Option<f64> {
        self.text(key)?.parse().ok().filter(|number: &f64| number.is_finite() && *number >= 0.0)
    }

    /// Programs print notices before their JSON, which then starts on a line of its own.
    fn read_document(&mut self) -> bool {
        /// Bounds the work, since each try may read all that follows it.
        const BYTES_TRIED_MAX: usize = 16 * ANSWER_BYTES_MAX;
        let whole = std::mem::take(&mut self.whole);
        let starts = whole.rmatch_indices('\n').map(|(at, _)| &whole[at + 1..]).filter(|it| it.starts_with(['{', '[']));
        let mut tried = 0;
        let starts = starts.take_while(|it| {
            tried += it.len();
            tried <= BYTES_TRIED_MAX
        });
        let Some(document) = [&*whole].into_iter().chain(starts).find_map(|it| Document::parse(it).ok()) else {
            return false;
        };
        self.select_from(&document);
        self.whole = document.text().to_owned();
        true
    }

    /// A path that finds nothing must not pass for a count of 0.
    fn usage(&self) -> Option<Usage> {
        let tokens = |key| match self.parse.get(key) {
            Some(_) => self.number(key).map(|it| Some(count(&(it as u64).into()))),
            None => Some(None),
        };
        let (input, output) = (tokens("tokens_input")?, tokens("tokens_output")?);
        let (input_tokens, output_tokens) = (input.unwrap_or_default(), output.unwrap_or_default());
        input.or(output).map(|_| Usage { input_tokens, output_tokens, ..Usage::default() })
    }

    fn lack_of_text(&self, path: &str) -> String {
        let record: Value = json::parse_tree(&self.whole).unwrap_or_default();
        let keys: Vec<&str> = record.as_object().into_iter().flat_map(Map::keys).map(String::as_str).collect();
        let keys = if keys.is_empty() { "none".to_owned() } else { keys.join(", ") };
        format!("it printed nothing at `{path}` (`parse.text`); the keys that it printed last are: {keys}")
    }

    /// Of all that a program which has failed says about that, what `capped_when` matches.
    fn cap(&self, error: Option<&str>) -> Option<Trouble> {
        let pattern = Regex::new(self.parse[CAPPED].as_str()?).ok()?;
        let printed =
            if self.parse["format"] == "json" { Some(&*self.whole) } else { self.whole.trim_end().lines().last() };
        let said = [error, Some(&self.last_words), printed].into_iter().flatten().map(str::trim);
        said.filter(|text| !text.is_empty())
            .find(|text| pattern.is_match(text))
            .map(|text| Trouble::Capped(text.to_owned(), None))
    }

    fn ending(&self, is_readable: bool, exit_code: Option<i32>) -> Option<Result<String, Trouble>> {
        let failed = |why: &str| Some(Err(Trouble::Failed(why.to_owned())));
        let reported = |why: &str| self.cap(Some(why)).map(Err).or_else(|| failed(why));
        let is_set = |error: &String| !["false", "", "0", "[]", "{}"].contains(&error.as_str());
        match (self.text("error_when").filter(is_set), self.parse["text"].as_str()) {
            _ if exit_code.is_none() => None,
            (Some(error), _) if error == "true" => {
                reported(&self.text("text").unwrap_or("it gave no reason".to_owned()))
            }
            (Some(error), _) => reported(&error),
            _ if exit_code != Some(0) => self.cap(None).map(Err),
            _ if self.is_too_long => failed(&format!("it printed more than {} MiB", ANSWER_BYTES_MAX >> 20)),
            _ if !is_readable => failed("it printed no JSON"),
            (_, Some(path)) => self.text("text").map(Ok).or_else(|| failed(&self.lack_of_text(path))),
            (_, None) => Some(Ok(self.whole.clone())),
        }
    }
}

impl Reader for Printed {
    fn take(&mut self, line: &str) -> Vec<Event> {
        if self.parse["format"] != "jsonl" {
            self.is_too_long |= self.whole.len() + line.len() >= ANSWER_BYTES_MAX;
            self.whole.extend([line, "\n"].into_iter().filter(|_| !self.is_too_long));
        } else if let Ok(record) = Document::parse(line) {
            self.select_from(&record);
            line.clone_into(&mut self.whole);
        }
        vec![Event::Said(line.to_owned())]
    }

    fn take_last_words(&mut self, text: &str) {
        text.clone_into(&mut self.last_words);
    }

    fn finish(mut self: Box<Self>, exit_code: Option<i32>) -> Account {
        let is_readable = match self.parse["format"].as_str() {
            Some("json") => self.read_document(),
            Some("jsonl") => !self.whole.is_empty(),
            _ => true,
        };
        // Without an id, `resume_args` such as `--continue` find the session themselves.
        let session = if self.parse.get(SESSION).is_some() { self.text(SESSION) } else { Some(String::new()) };
        Account {
            // The agent may have chosen it, and it must not pass for an option.
            session: session.filter(|id| self.resumes && !id.starts_with('-') && !id.contains('\0')),
            usage: self.usage(),
            cost_usd: self.number("cost_usd"),
            ending: self.ending(is_readable, exit_code),
            ..Account::default()
        }
    }
}
