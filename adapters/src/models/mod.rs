//! Model providers that speak OpenAI's API or Anthropic's.

mod anthropic;
mod anthropic_turns;
mod calls;
mod chat;
mod chat_turns;
mod exchange;
mod failure;
mod images;
mod received;
mod sse;
mod usage;
pub(crate) mod wait;
mod wording;

use conduit_engine::services::{Ending, Endpoint, Fault, ModelRequest, Models, Reply, Wanted};
use conduit_flow::Protocol;
use serde_json::Value;

use exchange::{Clients, Exchange};

const OPENAI: &str = "openai";
const ANTHROPIC: &str = "anthropic";

/// The variables are those that the makers' own libraries read.
pub const PROTOCOLS: &[Protocol] = &[
    Protocol {
        name: OPENAI,
        base_url: "https://api.openai.com/v1",
        base_url_env: "OPENAI_BASE_URL",
        api_key_env: "OPENAI_API_KEY",
        makes_images: true,
    },
    Protocol {
        name: ANTHROPIC,
        base_url: "https://api.anthropic.com",
        base_url_env: "ANTHROPIC_BASE_URL",
        api_key_env: "ANTHROPIC_API_KEY",
        makes_images: false,
    },
];

#[derive(Default)]
pub struct HttpModels {
    clients: Clients,
}

impl Models for HttpModels {
    fn call(&self, endpoint: &Endpoint, request: &ModelRequest) -> Result<Reply, Fault> {
        let mut outcome = self.ask(endpoint, request);
        match &mut outcome {
            Ok(Reply { ending: Ending::Refused(text), .. })
            | Err(
                Fault::RateLimited(text, _)
                | Fault::Unreachable(text)
                | Fault::Transient(text, _)
                | Fault::Unanswered(text)
                | Fault::BadKey(text)
                | Fault::NoCredit(text)
                | Fault::NoVision(text)
                | Fault::NoTools(text)
                | Fault::Invalid(text),
            ) => *text = wording::one_line(text, endpoint.api_key.as_deref()),
            Ok(_) => {}
        }
        if let Ok(reply) = &mut outcome {
            calls::make_ids_unique(&mut reply.tool_calls, &request.turns);
            if !calls::is_conversation(request) {
                reply.echo = Value::Null;
            }
        }
        outcome
    }
}

impl HttpModels {
    fn ask(&self, endpoint: &Endpoint, request: &ModelRequest) -> Result<Reply, Fault> {
        let exchange = Exchange::new(&self.clients, endpoint, request)?;
        match (endpoint.protocol.as_str(), &request.wanted) {
            (OPENAI, Wanted::Images { count, extension }) => images::call(&exchange, *count, extension),
            (OPENAI, _) => chat::call(&exchange),
            (ANTHROPIC, Wanted::Images { .. }) => Err(Fault::Invalid(format!(
                "Anthropic's API makes no images; use a provider with the protocol `{OPENAI}`"
            ))),
            (ANTHROPIC, _) => anthropic::call(&exchange),
            (other, _) => {
                Err(Fault::Invalid(format!("there is no protocol `{other}`; use `{OPENAI}` or `{ANTHROPIC}`")))
            }
        }
    }
}

fn with_params(mut defaults: Value, request: &ModelRequest) -> Value {
    request.params.iter().for_each(|(name, value)| defaults[name] = value.clone());
    defaults
}

/// Of a string, or of a list of parts, of which those that are not text are left out.
fn text_of(content: &Value) -> String {
    match content {
        Value::String(text) => text.clone(),
        Value::Array(parts) => {
            parts.iter().filter(|part| part["type"] == "text").filter_map(|part| part["text"].as_str()).collect()
        }
        _ => String::new(),
    }
}

#[cfg(test)]
fn headers(pairs: &[(&'static str, &str)]) -> reqwest::header::HeaderMap {
    pairs.iter().map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap())).collect()
}
