//! Where a provider is reached on this machine, and what its replies cost.

use conduit_flow::{Charge, Flow, ModelCall, Usd};
use conduit_store::Usage;

use crate::environment::Environment;
use crate::error::{EngineError, Result};
use crate::services::{Endpoint, ModelRequest, Reply, Turn};

const UNSET: &str = "is unset or blank";
/// Rough, and used only where a provider does not count.
const BYTES_PER_TOKEN: usize = 4;
const TOKENS_PER_IMAGE: usize = 1_500;

pub(crate) fn endpoint(flow: &Flow, call: &ModelCall, environment: &Environment) -> Result<Endpoint> {
    let provider = flow.source.models.providers.get(&call.provider).cloned().unwrap_or_default();
    let read = |variable: &String| environment.secret(variable).map(|value| value.trim().to_owned());
    let unset = |variable: Option<&String>, problem, holds| EngineError::ProviderUnset {
        variable: variable.cloned().unwrap_or_default(),
        problem,
        holds,
        provider: call.provider.clone(),
    };
    let base_url = provider.base_url_env.as_ref().and_then(read).or(provider.base_url);
    let base_url = match base_url {
        Some(url) if url.starts_with("https://") || url.starts_with("http://") => url,
        other => {
            let problem = if other.is_some() { "is no URL" } else { UNSET };
            return Err(unset(provider.base_url_env.as_ref(), problem, "the API's URL, such as https://…/v1,"));
        }
    };
    match provider.key_variables.iter().find_map(read) {
        None if provider.needs_key => Err(unset(provider.key_variables.first(), UNSET, "the key")),
        api_key => Ok(Endpoint { protocol: provider.protocol, base_url, api_key }),
    }
}

/// Some servers fill in zeros instead of counting.
pub(crate) fn usage(reply: &Reply) -> Option<Usage> {
    reply.usage.filter(|usage| {
        usage.total() > 0 || (reply.text.is_empty() && reply.tool_calls.is_empty() && reply.images.is_empty())
    })
}

fn by_table(flow: &Flow, call: &ModelCall, usage: Option<Usage>, images: usize) -> Option<Usd> {
    let price = flow.source.models.price(&call.provider, &call.model)?;
    let for_images = price.image.filter(|_| call.draws()).map(|each| f64::from(each) * images as f64);
    let Some(prices) = price.tokens else { return for_images.map(Usd::from) };
    let usage = usage?;
    let parts = [
        (usage.input_tokens, prices.input),
        (usage.cache_read_tokens, prices.cache_read),
        (usage.cache_write_tokens, prices.cache_write),
        (usage.output_tokens, prices.output),
    ];
    let for_tokens: f64 = parts.iter().map(|(count, a_million)| *count as f64 * f64::from(*a_million) / 1e6).sum();
    Some(Usd::from(for_tokens + for_images.unwrap_or_default()))
}

/// Gateways say 0 for a model that they cannot price, so that counts only where the table has nothing better.
pub(crate) fn cost(flow: &Flow, call: &ModelCall, reply: &Reply) -> Option<Usd> {
    let is_believed = flow.source.models.providers.get(&call.provider).is_some_and(|provider| provider.reports_cost);
    let is_free = is_believed || usage(reply) == Some(Usage::default());
    let reported = reply.cost_usd.filter(|cost| *cost > 0.0).map(Usd::from);
    reported
        .or_else(|| by_table(flow, call, usage(reply), reply.images.len()))
        .or(reply.cost_usd.filter(|_| is_free).map(Usd::from))
}

/// What the call counts for against budgets. Without a reply, it is taken to have been billed for what it sent.
pub(crate) fn charge(flow: &Flow, call: &ModelCall, request: &ModelRequest, reply: Option<&Reply>) -> Charge {
    let guess = |bytes: usize, images: usize| (bytes.div_ceil(BYTES_PER_TOKEN) + images * TOKENS_PER_IMAGE) as u64;
    let images = reply.map_or(usize::from(call.draws()), |reply| reply.images.len());
    let size = |reply: &Reply| reply.text.len() + reply.tool_calls.iter().map(|it| it.arguments.len()).sum::<usize>();
    let told = |turn: &Turn| turn.remark.len() + turn.results.iter().map(|it| it.text.len()).sum::<usize>();
    let said_since: usize = request.turns.iter().map(|turn| size(&turn.reply) + told(turn)).sum();
    let usage = reply.and_then(usage).unwrap_or(Usage {
        input_tokens: guess(request.system.len() + request.prompt.len() + said_since, request.images.len()),
        output_tokens: guess(reply.map_or(0, size), images),
        ..Usage::default()
    });
    let usd = reply.and_then(|reply| cost(flow, call, reply)).or_else(|| by_table(flow, call, Some(usage), images));
    Charge { tokens: weighed(flow, usage, [1.0; 2]), usd: usd.unwrap_or_default() }
}

/// `defaults` are the weights of a token read from the cache and of one written to it.
pub(crate) fn weighed(flow: &Flow, usage: Usage, defaults: [f64; 2]) -> u64 {
    let cached = usage.cache_read_tokens as f64 * flow.budgets.cache_read_weight.unwrap_or(defaults[0])
        + usage.cache_write_tokens as f64 * flow.budgets.cache_write_weight.unwrap_or(defaults[1]);
    usage.input_tokens + usage.output_tokens + cached.ceil() as u64
}
