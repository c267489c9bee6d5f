//! What a provider's error means. Statuses are used too loosely to go by them alone.

use std::time::SystemTime;

use conduit_engine::services::{Ending, Fault, Reply};
use conduit_store::Usage;
use reqwest::StatusCode;
use reqwest::header::HeaderMap;
use serde_json::Value;

use super::wait;

/// Not "exceeded your current quota" by itself, which Gemini says of a limit for the minute.
const NO_CREDIT: &[&str] = &[
    "insufficient_quota",
    "billing_hard_limit",
    "billing_not_active",
    "openaiexception - you exceeded your current quota",
    "credit balance",
    "api usage limits",
    "spend_limit_reached",
    "budget_exceeded",
    "budget has been exceeded",
    "exceededbudget",
    "crossed budget",
    "key limit exceeded",
];
const NO_VISION: &[&str] = &[
    "image_url is only supported",
    "image_url is not supported",
    "unknown variant `image_url`",
    "image input is not supported",
    "image inputs are not supported",
    "images are not supported",
    "image input modality is not enabled",
    "required for image input",
    "support image input",
    "not support images",
    "not support vision",
    "not support multimodal",
    "not a multimodal model",
];
const NO_TOOLS: &[&str] = &[
    // Ollama
    "does not support tools",
    // vLLM
    "--enable-auto-tool-choice",
    "--tool-call-parser",
    // llama.cpp
    "tools param requires --jinja",
    "unsupported param: tools",
    // OpenRouter
    "no endpoints found that support tool use",
    // OpenAI, and those that imitate it
    "tools is not supported",
    "'tools' is not supported",
    "tools are not supported",
    "unsupported parameter: 'tools'",
    "unrecognized request argument supplied: tools",
    "function calling is not enabled",
    "function calling is not supported",
    "tool calling is not supported",
    "not support function calling",
    "not support tool use",
];
/// LiteLLM follows this with a list, such as `['tools']`.
const UNSUPPORTED_PARAMETERS: &str = "does not support parameters";
const MODERATED: &[&str] =
    &["moderation_blocked", "content_policy_violation", "contentpolicyviolation", "content_filter", "safety system"];
/// Gemini says this with a 400.
const BAD_KEY: &[&str] = &["pass a valid api key", "api key expired"];

/// Where the providers put their words, and their codes.
const WORDS: [&str; 3] = ["/message", "/detail", "/metadata/raw"];
const CODES: [&str; 3] = ["/code", "/type", "/details/error_code"];

pub(super) fn error_in(document: &Value) -> Option<&Value> {
    // Gemini wraps it in a list, and OpenRouter puts one that came late in the choice.
    let mut places = ["/error", "/0/error", "/choices/0/error"].into_iter().filter_map(|path| document.pointer(path));
    places.find(|error| error.is_object() || error.as_str().is_some_and(|words| !words.is_empty()))
}

/// What the request asked of the model besides text.
#[derive(Clone, Copy, Default)]
pub(super) struct Needs {
    pub vision: bool,
    pub tools: bool,
}

pub(super) struct Failure<'a> {
    status: u16,
    headers: &'a HeaderMap,
    error: &'a Value,
    words: String,
}

impl<'a> Failure<'a> {
    /// `document` is null if `body` is not JSON.
    pub fn new(status: StatusCode, headers: &'a HeaderMap, document: &'a Value, body: &str) -> Self {
        let error = error_in(document).unwrap_or(document);
        let words = match (error, strings(error, WORDS).join(": ")) {
            (Value::String(words), _) => words.clone(),
            (Value::Null, _) if body.trim_start().starts_with('<') => String::new(),
            (Value::Null, _) => body.trim().to_owned(),
            (_, words) if words.is_empty() => error.to_string(),
            (_, words) => words,
        };
        Self {
            status: if status.is_success() { implied_status(error) } else { status.as_u16() },
            headers,
            error,
            words,
        }
    }

    pub fn outcome(&self, needs: Needs) -> Result<Reply, Fault> {
        let clues = format!("{} {}", self.words, strings(self.error, CODES).join(" ")).to_lowercase();
        let says = |phrases: &[&str]| phrases.iter().any(|phrase| clues.contains(phrase));
        let (text, now, metadata) = (self.text(), SystemTime::now(), &self.error["metadata"]);
        let wait = wait::asked(self.headers, self.error, now);
        Err(match self.status {
            400 | 403 | 422 if says(MODERATED) || metadata["flagged_input"].is_string() => {
                let (usage, cost_usd) = (Some(Usage::default()), Some(0.0));
                return Ok(Reply { ending: Ending::Refused(text), usage, cost_usd, ..Reply::default() });
            }
            // Credit that other calls have reserved comes back when they end.
            402 if metadata["limit_source"] == "openrouter_in_flight_budget" && wait.is_some() => {
                Fault::RateLimited(text, wait)
            }
            402 => Fault::NoCredit(text),
            400..500 if says(NO_CREDIT) => Fault::NoCredit(text),
            401 | 403 => Fault::BadKey(text),
            400 if says(BAD_KEY) => Fault::BadKey(text),
            429 => Fault::RateLimited(text, wait.or_else(|| wait::until_reset(self.headers, now))),
            // llama.cpp and Ollama say so with a 500.
            _ if needs.vision && says(NO_VISION) => Fault::NoVision(text),
            _ if needs.tools && (says(NO_TOOLS) || (says(&[UNSUPPORTED_PARAMETERS]) && says(&["'tools'"]))) => {
                Fault::NoTools(text)
            }
            408 | 409 | 500.. => Fault::Transient(text, wait),
            _ => Fault::Invalid(text),
        })
    }

    fn text(&self) -> String {
        let reason = StatusCode::from_u16(self.status).ok().and_then(|status| status.canonical_reason());
        let status = reason.map_or_else(|| self.status.to_string(), |reason| format!("{} {reason}", self.status));
        match (self.status, &self.words) {
            (300..400, _) => format!("{status}; redirects are not followed, so give the provider's final base URL"),
            (404 | 405, _) if self.error.is_null() => format!("{status}; check the provider's base URL"),
            (404, words) if words.starts_with("Invalid URL") => {
                format!("{status}: {words}; check the provider's base URL")
            }
            (_, words) if words.is_empty() => status,
            (_, words) => format!("{status}: {words}"),
        }
    }
}

fn strings<'a>(error: &'a Value, paths: [&str; 3]) -> Vec<&'a str> {
    paths.into_iter().filter_map(|path| error.pointer(path)?.as_str()).collect()
}

/// For an error that came after a 200 had been sent.
fn implied_status(error: &Value) -> u16 {
    let named = |name: &str| match name {
        "invalid_request_error" => Some(400),
        "authentication_error" | "invalid_api_key" => Some(401),
        "billing_error" | "insufficient_quota" => Some(402),
        "permission_error" => Some(403),
        "not_found_error" => Some(404),
        "request_too_large" => Some(413),
        "rate_limit_error" | "rate_limit_exceeded" => Some(429),
        "overloaded_error" => Some(529),
        _ if MODERATED.contains(&name) => Some(400),
        number => number.parse().ok().filter(|status| (400..600).contains(status)),
    };
    let numbered = named(&error["code"].to_string());
    numbered.or_else(|| strings(error, CODES).into_iter().find_map(named)).unwrap_or(500)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::models::headers;

    fn outcome(status: u16, headers: &HeaderMap, body: &str, needs: Needs) -> String {
        let document = serde_json::from_str(body).unwrap_or_default();
        match Failure::new(StatusCode::from_u16(status).unwrap(), headers, &document, body).outcome(needs) {
            Ok(reply) => format!("{:?}", reply.ending),
            Err(fault) => format!("{fault:?}"),
        }
    }

    #[test]
    fn errors_are_sorted_by_what_can_be_done() {
        let quota = "You exceeded your current quota, please check your plan and billing details.";
        for (status, error, kind) in [
            (401, json!({"code": "invalid_api_key"}), "BadKey"),
            (403, json!({"type": "permission_error"}), "BadKey"),
            (400, json!({"message": "API key not valid. Please pass a valid API key."}), "BadKey"),
            (402, json!({"code": 402}), "NoCredit"),
            (429, json!({"message": quota, "code": "insufficient_quota"}), "NoCredit"),
            (400, json!({"message": "Your credit balance is too low to access the Anthropic API."}), "NoCredit"),
            (400, json!({"message": "You have reached your specified API usage limits."}), "NoCredit"),
            (429, json!({"type": "budget_exceeded", "code": "429"}), "NoCredit"),
            (429, json!({"message": quota, "status": "RESOURCE_EXHAUSTED"}), "RateLimited"),
            (408, json!({}), "Transient"),
            (409, json!({}), "Transient"),
            (529, json!({"type": "overloaded_error"}), "Transient"),
            (400, json!({"message": "image_url is only supported by certain models."}), "NoVision"),
            (404, json!({"message": "No endpoints found that support image input"}), "NoVision"),
            (500, json!({"message": "image input is not supported - hint: provide the mmproj"}), "NoVision"),
            (400, json!("this model does not support image input"), "NoVision"),
            (400, json!({"message": "Invalid image data"}), "Invalid"),
            (400, json!({"message": "registry.ollama.ai/library/gemma2:2b does not support tools"}), "NoTools"),
            (400, json!({"message": "\"auto\" tool choice requires --enable-auto-tool-choice"}), "NoTools"),
            (500, json!({"message": "tools param requires --jinja flag"}), "NoTools"),
            (404, json!({"message": "No endpoints found that support tool use."}), "NoTools"),
            (400, json!({"message": "ollama does not support parameters: ['tools'], for model=a"}), "NoTools"),
            (400, json!({"message": "ollama does not support parameters: ['seed'], for model=a"}), "Invalid"),
            (400, json!({"message": "Invalid schema for function 'Read'", "param": "tools"}), "Invalid"),
            (413, json!({}), "Invalid"),
            (307, json!({}), "Invalid"),
            (400, json!({"code": "moderation_blocked"}), "Refused"),
            (403, json!({"code": 403, "metadata": {"flagged_input": "…"}}), "Refused"),
            (200, json!({"code": 429}), "RateLimited"),
            (200, json!({"code": "400"}), "Invalid"),
            (200, json!({"type": "authentication_error"}), "BadKey"),
            (200, json!({"code": 99999}), "Transient"),
        ] {
            let outcome = outcome(
                status,
                &HeaderMap::new(),
                &json!({"error": error}).to_string(),
                Needs { vision: true, tools: true },
            );
            assert!(outcome.starts_with(kind), "{status} {error} gave {outcome}");
        }
    }

    #[test]
    fn a_fault_has_the_status_the_providers_words_and_the_wait() {
        let headers = headers(&[("x-ratelimit-reset-tokens", "2s")]);
        for (status, body, expected) in [
            (429, r#"[{"error": {"message": "slow"}}]"#, r#"RateLimited("429 Too Many Requests: slow", Some(2s))"#),
            (529, r#"{"error": {"message": "a", "metadata": {"raw": "b"}}}"#, r#"Transient("529: a: b", None)"#),
            (502, "<html>nginx</html>", r#"Transient("502 Bad Gateway", None)"#),
            (503, "loading\n", r#"Transient("503 Service Unavailable: loading", None)"#),
            (400, r#"{"detail": "cannot support images"}"#, r#"Invalid("400 Bad Request: cannot support images")"#),
            (
                400,
                r#"{"error": "a does not support tools"}"#,
                r#"Invalid("400 Bad Request: a does not support tools")"#,
            ),
            (404, "404 page not found", r#"Invalid("404 Not Found; check the provider's base URL")"#),
        ] {
            assert_eq!(outcome(status, &headers, body, Needs::default()), expected);
        }
    }
}
