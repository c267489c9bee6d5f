//! What came back, before it is read as any one API's reply.

use conduit_engine::services::{Fault, Reply};
use reqwest::StatusCode;
use reqwest::header::HeaderMap;
use serde_json::Value;

use super::failure::{Failure, Needs, error_in};
use super::{sse, usage};

pub(super) struct Received {
    pub status: StatusCode,
    pub headers: HeaderMap,
    pub body: Vec<u8>,
}

/// Gathers one API's reply, which comes as a single document or as a stream of them.
pub(super) trait Gather {
    /// Says whether the document is this API's.
    fn whole(&mut self, document: &Value) -> bool;
    /// Says whether the reply would be complete if the stream ended here.
    fn event(&mut self, event: &Value) -> bool;
    /// With the provider's `usage` object.
    fn finish(self) -> Result<(Reply, Value), Fault>;
}

impl Received {
    pub fn reply(&self, needs: Needs, mut gather: impl Gather) -> Result<Reply, Fault> {
        let text = String::from_utf8_lossy(&self.body);
        let failed = |document: &Value| Failure::new(self.status, &self.headers, document, &text).outcome(needs);
        // The body tells whether it is a stream: some servers ignore `stream`, and some mislabel what they send.
        let parsed = serde_json::from_str::<Value>(&text);
        let is_stream = parsed.is_err() && sse::is_stream(&text);
        match parsed {
            parsed if !self.status.is_success() => return failed(&parsed.unwrap_or_default()),
            Ok(document) if error_in(&document).is_some() => return failed(&document),
            Ok(document) if gather.whole(&document) => {}
            _ if is_stream => {
                let mut is_complete = false;
                for event in sse::events(&text) {
                    if error_in(&event).is_some() {
                        return failed(&event);
                    }
                    is_complete |= gather.event(&event);
                }
                if !is_complete {
                    return Err(Fault::Unanswered("the provider's stream ended before the reply did".to_owned()));
                }
            }
            Err(error) if error.is_eof() => {
                return Err(Fault::Unanswered("the provider's reply was cut short".to_owned()));
            }
            _ => {
                let advice = "check the provider's protocol and base URL, which for OpenAI's usually ends in /v1";
                return Err(Fault::Invalid(format!("{}, but not with a model's reply; {advice}", self.status)));
            }
        }
        let (reply, usage) = gather.finish()?;
        Ok(Reply { cost_usd: usage::cost_usd(&self.headers, &usage, is_stream), ..reply })
    }
}

pub(super) fn header<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    Some(headers.get(name)?.to_str().ok()?.trim())
}

/// What a table in a test expects: the ending and text of a reply, or the fault.
#[cfg(test)]
pub(super) fn summary(body: &str, gather: impl Gather) -> String {
    let received = Received { status: StatusCode::OK, headers: HeaderMap::new(), body: body.into() };
    match received.reply(Needs::default(), gather) {
        Ok(reply) => {
            let tokens = reply.usage.map(|usage| (usage.input_tokens, usage.output_tokens));
            format!("{:?} {:?} {tokens:?}", reply.ending, reply.text)
        }
        Err(fault) => format!("{fault:?}"),
    }
}
