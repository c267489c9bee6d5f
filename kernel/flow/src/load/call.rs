//! A worker or a critic that is a model.

use std::io::ErrorKind;
use std::path::Path;
use std::time::Duration;

use super::worker::{self, Post};
use super::{Context, check, output_schema};
use crate::cursor::{Cursor, Fields, suggestion};
use crate::problem::Code;
use crate::providers::DEFAULT_PROVIDER;
use crate::source::without_front_matter;
use crate::template::Template;
use crate::work::{Form, ImageInput, ModelCall};

pub(super) const KEYS: &[&str] = &[
    "kind",
    "role",
    "model",
    "provider",
    "prompt",
    "prompt_file",
    "prompt_version",
    "uses",
    "params",
    "timeout_seconds",
];
pub(super) const MAKER_KEYS: &[&str] = &["output_schema", "output_format"];
const TIMEOUT_DEFAULT: Duration = Duration::from_secs(300);
const KERNELS_PARAMS: [&str; 5] = ["model", "messages", "system", "prompt", "n"];

pub(super) fn read(fields: Fields, post: &Post, context: &Context) -> Option<ModelCall> {
    let form = form(fields, post, context);
    let route = route(fields, matches!(form, Some(Form::Images)), context);
    assemble(fields, post, route, form, TIMEOUT_DEFAULT, context)
}

/// Reads all else, whether or not the route and the form could be read.
pub(super) fn assemble(
    fields: Fields,
    post: &Post,
    route: Option<(String, String)>,
    form: Option<Form>,
    timeout_default: Duration,
    context: &Context,
) -> Option<ModelCall> {
    let (role, draws) = (fields.text("role"), matches!(form, Some(Form::Images)));
    let prompt = prompt(fields, role.as_deref(), post, context);
    let params = fields.get("params").map(Cursor::entries).unwrap_or_default();
    for at in params.iter().filter(|at| KERNELS_PARAMS.contains(&at.name) && (draws || at.name != "n")) {
        at.report(Code::InvalidValue, format!("the kernel sets `{}` itself", at.name), "remove it from `params`");
    }
    let timeout = fields.get("timeout_seconds").and_then(|at| at.duration(Duration::from_secs(1)));
    let skills = skills(fields, context);
    let (provider, model) = route?;
    Some(ModelCall {
        provider,
        model,
        prompt_version: fields.text("prompt_version"),
        role,
        skills,
        params: params.iter().map(|at| (at.name.to_owned(), at.json())).collect(),
        images: post.station.list("image_inputs").into_iter().filter_map(|at| image_input(at, post)).collect(),
        judged: Vec::new(),
        exports: Vec::new(),
        timeout: timeout.unwrap_or(timeout_default),
        prompt: prompt?,
        form: form?,
    })
}

/// The provider's name and the model's, once it is known that the call can be made and paid for.
pub(super) fn route(fields: Fields, draws: bool, context: &Context) -> Option<(String, String)> {
    let (settings, named) = (&context.source.borrow().models, fields.get("provider"));
    let name = named.map_or(Some(DEFAULT_PROVIDER), Cursor::text)?;
    let at = fields.require("model")?;
    let model = at.text()?;
    let Some(provider) = settings.providers.get(name) else {
        let known: Vec<&str> = settings.providers.keys().map(String::as_str).collect();
        let message = format!("no provider is named `{name}`, here or under `providers` in conduit.yaml");
        return named.unwrap_or(at).fail(Code::UnknownProvider, message, suggestion(name, &known));
    };
    let mut protocols = context.vendors.iter().flat_map(|vendors| vendors.model_protocols);
    if draws && protocols.any(|protocol| protocol.name == provider.protocol && !protocol.makes_images) {
        named.unwrap_or(at).report(Code::InvalidValue, format!("`{name}` makes no images"), "choose another provider");
    }
    if context.needs_prices && !settings.can_price(name, model, draws) {
        let fix = "list it under `prices` in conduit.yaml, or set `reports_cost: true` on its provider there";
        at.report(Code::UnpricedModel, format!("a dollar budget applies, and `{model}` has no price"), fix);
    }
    Some((name.to_owned(), model.to_owned()))
}

pub(super) fn form(fields: Fields, post: &Post, context: &Context) -> Option<Form> {
    if post.judges {
        return Some(Form::Json(None));
    }
    let forms = [("text", Form::Text), ("json", Form::Json(None)), ("image", Form::Images)];
    let schema = fields.get("output_schema");
    let proposes = post.station.get("child_entry").is_some();
    let form = match (fields.get("output_format"), post.outputs.first().map(|output| &output.path)) {
        (Some(at), _) => at.choice(&forms)?,
        (_, Some(path)) if path.names_an_image() => Form::Images,
        (_, path) if schema.is_some() || proposes || path.is_some_and(|it| it.extension() == "json") => {
            Form::Json(None)
        }
        _ => Form::Text,
    };
    match (form, schema) {
        (Form::Json(_), Some(at)) => Some(Form::Json(Some(output_schema::read(at, context)?))),
        (Form::Json(_), None) if proposes => Some(Form::Json(output_schema::of_proposal())),
        (_, Some(at)) => at.fail(Code::ConflictingKeys, "this station's result is not JSON", "remove the schema"),
        (form, None) => {
            let draws = matches!(form, Form::Images);
            let odd = post.outputs.iter().find(|output| output.path.names_an_image() != draws);
            let Some(odd) = odd.filter(|_| fields.get("output_format").is_none()) else { return Some(form) };
            let message = format!("one call cannot make both images and text, as `{}` would need", odd.path);
            fields.at.fail(Code::ConflictingKeys, message, "give each a station of its own")
        }
    }
}

/// `Some(None)` for a worker that has none.
fn prompt(fields: Fields, role: Option<&str>, post: &Post, context: &Context) -> Option<Option<Template>> {
    let (at, text) = if ["prompt", "prompt_file"].iter().any(|key| fields.get(key).is_some() || fields.is_blank(key)) {
        let at = fields.one_of(&["prompt", "prompt_file"])?;
        (at, if at.name == "prompt" { at.text()?.to_owned() } else { context.file_named_at(at)? })
    } else {
        let Some(name) = role.map(|role| format!("prompts/{role}.md")) else { return Some(None) };
        match context.file(&name) {
            Ok(text) => (fields.get("role")?, text),
            Err(error) if error.kind() == ErrorKind::NotFound => return Some(None),
            Err(error) => {
                return fields.at.fail(Code::UnreadableFile, format!("cannot read `{name}`"), error.to_string());
            }
        }
    };
    if text.trim().is_empty() {
        return at.fail(Code::InvalidValue, "the prompt is empty", "write it, or remove the key");
    }
    if at.name == "prompt" && !text.contains(char::is_whitespace) && text.contains('.') && context.file(&text).is_ok() {
        return at.fail(Code::InvalidValue, "this would send the file's name, not its text", "write `prompt_file`");
    }
    let template = worker::parse_template(at, &text, post.shown)?;
    if let Some(name) = template.undeclared(post.shown) {
        let message = format!("the prompt prints `{name}`, which is not one of the station's files");
        return at.fail(Code::UndeclaredPromptInput, message, "list the file in `inputs`, or correct the name");
    }
    for steps in template.printed_paths(&["issue", "tracker", "state"], post.shown) {
        if let Err(why) = super::roots::check_printed(&steps, context) {
            return at.fail(Code::InvalidTemplate, format!("the prompt prints `{}`", steps.join(".")), why);
        }
    }
    if template.prints_unfiltered() {
        return at.fail(Code::InvalidTemplate, "`cycle` would print a variable undelimited", "print it with `{{ }}`");
    }
    Some(Some(template))
}

fn skills(fields: Fields, context: &Context) -> Vec<String> {
    let skills: Vec<String> = fields.list("uses").into_iter().filter_map(|at| skill(at, context)).collect();
    let (size, max) = (skills.iter().map(String::len).sum::<usize>(), context.skill_bytes_max);
    if let Some(at) = fields.get("uses").filter(|_| size > max) {
        let message = format!("these skills come to {size} bytes, and the limit is {max}");
        at.report(Code::InvalidValue, message, "use fewer, or raise `defaults.skill_content_max_bytes`");
    }
    skills
}

/// Its `SKILL.md` without the front matter, and then its references.
fn skill(at: Cursor, context: &Context) -> Option<String> {
    let name = at.path()?;
    let places = [Path::new(""), &context.project_root].map(|base| base.join("skills").join(name.as_path()));
    let dir = places.iter().find(|dir| context.file(dir.join("SKILL.md")).is_ok()).unwrap_or(&places[0]);
    let read = |path: &Path| {
        let unreadable = |why| format!("cannot read `skills/{name}/{}`: {why}", path.display());
        let fix = "keep each skill's text files in `skills/NAME`, beside the flow";
        context.file(dir.join(path)).map_or_else(|why| at.fail(Code::UnreadableFile, unreadable(why), fix), Some)
    };
    let body = without_front_matter(&read(Path::new("SKILL.md"))?);
    if body.trim().is_empty() {
        return at.fail(Code::InvalidValue, format!("`skills/{name}/SKILL.md` is empty"), "write it, or do without");
    }
    let mut text = format!("# Skill: {name}\n\n{}", body.trim());
    for file in context.list(&dir.join("references")) {
        text += &format!("\n\n## references/{file}\n\n{}", read(&Path::new("references").join(&file))?.trim());
    }
    Some(text)
}

fn image_input(at: Cursor, post: &Post) -> Option<ImageInput> {
    let at = if at.is_map() { at.fields(&["path", "from"], &[])?.one_of(&["path", "from"])? } else { at };
    match at.name {
        "from" => at.choice(&[("attachments", ImageInput::Attachments)]),
        _ => check::named(at, post.shown).map(ImageInput::File),
    }
}
