//! How each sender proves that a delivery is its own, and where it names the delivery.

use std::borrow::Cow;
use std::collections::BTreeMap;

use base64::Engine;
use base64::prelude::{BASE64_STANDARD, BASE64_STANDARD_NO_PAD};
use conduit_flow::{Binding, Entry, Event, decode_text, json};
use hmac::{Hmac, KeyInit, Mac};
use reqwest::header::HeaderMap;
use secrecy::{ExposeSecret, SecretString};
use serde_json::value::{RawValue, to_raw_value};
use sha2::Sha256;
use subtle::ConstantTimeEq;

use super::{DELIVERY_HEADER, DELIVERY_HEADERS, SIGNATURE_HEADER, form_payload};

/// The values of `auth.type`.
pub const SCHEMES: &[&str] =
    &["github", "hmac", "gitlab", "gitea", "stripe", "linear", "jira", "shopify", "standard", "bearer"];

const SKEW_MS_MAX: u64 = 300_000;
const LINEAR_SKEW_MS_MAX: u64 = 60_000;
const LINEAR_TIME_FIELD: &str = "webhookTimestamp";
const KEY_PREFIX: &str = "whsec_";
const STANDARD_ID_HEADERS: &[&str] = &["webhook-id", "svix-id"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scheme {
    GitHub,
    GitLab,
    Gitea,
    Stripe,
    Linear,
    Jira,
    Shopify,
    Standard,
    Bearer,
}

/// A later variant got further, and so says more.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, thiserror::Error)]
pub enum Flaw {
    #[error("is missing")]
    Missing,
    #[error("does not match the secret and the body")]
    Mismatch,
    #[error("is genuine, but the time that it signs is missing or too far from this machine's clock")]
    Stale,
}

/// A delivery as its sender would make it.
pub struct Signed {
    pub headers: Vec<(&'static str, String)>,
    pub body: Vec<u8>,
}

impl Scheme {
    /// `None` for a binding that takes no webhooks.
    pub fn of(binding: &Binding) -> Option<Self> {
        match &binding.entry {
            Entry::Webhook { scheme, .. } => Self::named(scheme),
            Entry::Tracker(tracker) => Self::named(&tracker.wake.as_ref()?.scheme),
            Entry::Chat(_) | Entry::Schedule(_) | Entry::File(_) => None,
        }
    }

    fn named(name: &str) -> Option<Self> {
        Some(match name {
            "github" | "hmac" => Self::GitHub,
            "gitlab" => Self::GitLab,
            "gitea" => Self::Gitea,
            "stripe" => Self::Stripe,
            "linear" => Self::Linear,
            "jira" => Self::Jira,
            "shopify" => Self::Shopify,
            "standard" => Self::Standard,
            "bearer" => Self::Bearer,
            _ => return None,
        })
    }

    /// The headers that may hold the proof, the usual one first.
    pub fn proof_headers(self) -> &'static [&'static str] {
        match self {
            Self::GitHub => &["X-Hub-Signature-256"],
            Self::GitLab => &["X-Gitlab-Token", "Webhook-Signature"],
            Self::Gitea => &["X-Gitea-Signature", "X-Forgejo-Signature"],
            Self::Stripe => &["Stripe-Signature"],
            Self::Linear => &["Linear-Signature"],
            Self::Jira => &["X-Hub-Signature"],
            Self::Shopify => &["X-Shopify-Hmac-Sha256"],
            Self::Standard => &["Webhook-Signature", "Svix-Signature"],
            Self::Bearer => &["Authorization"],
        }
    }

    /// The headers that may name a delivery, in the order in which they are tried.
    pub fn id_headers(self) -> impl Iterator<Item = &'static str> {
        let own: &[&str] = match self {
            Self::GitLab | Self::Standard => STANDARD_ID_HEADERS,
            Self::Gitea => &["x-gitea-delivery", "x-forgejo-delivery"],
            Self::Linear => &["linear-delivery"],
            Self::Jira => &["x-atlassian-webhook-identifier"],
            Self::Shopify => &["x-shopify-webhook-id"],
            Self::GitHub | Self::Stripe | Self::Bearer => &[],
        };
        own.iter().chain(DELIVERY_HEADERS).copied()
    }

    /// A signed id comes before any other, so that a captured delivery cannot be given a new one.
    pub fn delivery_id<'a>(self, event: &'a Event) -> Option<Cow<'a, str>> {
        let in_body = (self == Self::Stripe).then(|| json::scalar(event.body.get(&["id".to_owned()])?)).flatten();
        let in_headers = self.id_headers().filter_map(|name| event.header(name)).map(Cow::Borrowed);
        in_body.into_iter().chain(in_headers).find(|id| !id.is_empty())
    }

    /// What the secret would have to be, if no delivery could ever match it.
    pub fn unmet_secret_rule(self, secret: &SecretString) -> Option<&'static str> {
        (self == Self::Standard && standard_key(secret).is_none()).then_some("`whsec_` followed by base64")
    }

    /// `body` is the bytes as they were received. Compares in constant time.
    pub fn verify(self, secret: &SecretString, headers: &HeaderMap, body: &[u8], now_ms: i64) -> Result<(), Flaw> {
        let proof = first(headers, self.proof_headers()).ok_or(Flaw::Missing)?;
        let key = secret.expose_secret().as_bytes();
        let is_hex_of = |digits: &str, parts: &[&[u8]]| hex::decode(digits).is_ok_and(|it| same(&it, &tag(key, parts)));
        match self {
            Self::GitHub | Self::Jira => genuine(super::verify(secret, proof.as_bytes(), body)),
            Self::GitLab if same(proof.as_bytes(), key) => Ok(()),
            Self::GitLab | Self::Standard => verify_standard(secret, headers, body, now_ms),
            Self::Gitea => {
                // Unlike GitHub, it signs a form's JSON rather than the form.
                let content_type = first(headers, &["content-type"]).filter(|_| body.starts_with(b"payload="));
                let decoded = || form_payload(content_type?, body);
                genuine(is_hex_of(proof, &[body]) || decoded().is_some_and(|it| is_hex_of(proof, &[it.as_bytes()])))
            }
            Self::Stripe => {
                let values = |name| proof.split(',').filter_map(move |item| item.trim().strip_prefix(name));
                let sent_at = values("t=").next().ok_or(Flaw::Mismatch)?;
                let expected = tag(key, &[sent_at.as_bytes(), b".", body]);
                genuine(values("v1=").any(|digits| hex::decode(digits).is_ok_and(|it| same(&it, &expected))))?;
                fresh(seconds_as_millis(sent_at), now_ms, SKEW_MS_MAX)
            }
            Self::Linear => {
                genuine(is_hex_of(proof, &[body]))?;
                let text = decode_text(body).unwrap_or_default();
                let sent_at = json::select(&text, &[LINEAR_TIME_FIELD.to_owned()]).and_then(|it| it.parse().ok());
                fresh(sent_at, now_ms, LINEAR_SKEW_MS_MAX)
            }
            Self::Shopify => genuine(BASE64_STANDARD.decode(proof).is_ok_and(|it| same(&it, &tag(key, &[body])))),
            Self::Bearer => {
                let (kind, token) = proof.split_once(' ').ok_or(Flaw::Mismatch)?;
                genuine(kind.eq_ignore_ascii_case("bearer") && same(token.trim_start().as_bytes(), key))
            }
        }
    }

    /// Stripe's id and Linear's time are fields of the body, which is changed to hold them.
    pub fn sign(self, secret: &SecretString, id: &str, body: Vec<u8>, now_ms: i64) -> Signed {
        let body = match self {
            Self::Stripe => with_field(&body, "id", id).unwrap_or(body),
            Self::Linear => with_field(&body, LINEAR_TIME_FIELD, now_ms).unwrap_or(body),
            _ => body,
        };
        let (token, sent_at) = (secret.expose_secret(), (now_ms / 1000).to_string());
        let key = standard_key(secret).filter(|_| self == Self::Standard || token.starts_with(KEY_PREFIX));
        let proof = |value| vec![(self.proof_headers()[0], value)];
        let mut headers = match (self, key) {
            (Self::GitLab | Self::Standard, Some(key)) => {
                let signature = format!("v1,{}", BASE64_STANDARD.encode(standard_tag(&key, id, &sent_at, &body)));
                vec![("webhook-signature", signature), ("webhook-timestamp", sent_at)]
            }
            (Self::Standard, None) => Vec::new(),
            (Self::GitLab, None) => proof(token.to_owned()),
            (Self::GitHub, _) => vec![(SIGNATURE_HEADER, super::sign(secret, &body))],
            (Self::Jira, _) => proof(super::sign(secret, &body)),
            (Self::Gitea | Self::Linear, _) => proof(hex::encode(tag(token.as_bytes(), &[&body]))),
            (Self::Stripe, _) => {
                let digits = hex::encode(tag(token.as_bytes(), &[sent_at.as_bytes(), b".", &body]));
                proof(format!("t={sent_at},v1={digits}"))
            }
            (Self::Shopify, _) => proof(BASE64_STANDARD.encode(tag(token.as_bytes(), &[&body]))),
            (Self::Bearer, _) => proof(format!("Bearer {token}")),
        };
        let id_header = if self == Self::GitHub { Some(DELIVERY_HEADER) } else { self.id_headers().next() };
        headers.extend(id_header.map(|name| (name, id.to_owned())));
        Signed { headers, body }
    }
}

fn verify_standard(secret: &SecretString, headers: &HeaderMap, body: &[u8], now_ms: i64) -> Result<(), Flaw> {
    let needed = |names| first(headers, names).ok_or(Flaw::Mismatch);
    let (id, sent_at) = (needed(STANDARD_ID_HEADERS)?, needed(&["webhook-timestamp", "svix-timestamp"])?);
    let claims = needed(Scheme::Standard.proof_headers())?.split(' ');
    let mut claims = claims.filter_map(|claim| BASE64_STANDARD.decode(claim.strip_prefix("v1,")?).ok());
    let expected = standard_tag(&standard_key(secret).ok_or(Flaw::Mismatch)?, id, sent_at, body);
    genuine(claims.any(|claimed| same(&claimed, &expected)))?;
    fresh(seconds_as_millis(sent_at), now_ms, SKEW_MS_MAX)
}

fn standard_key(secret: &SecretString) -> Option<Vec<u8>> {
    let text = secret.expose_secret();
    let encoded = text.strip_prefix(KEY_PREFIX).unwrap_or(text).trim_end_matches('=');
    BASE64_STANDARD_NO_PAD.decode(encoded).ok().filter(|key| !key.is_empty())
}

fn standard_tag(key: &[u8], id: &str, sent_at: &str, body: &[u8]) -> [u8; 32] {
    tag(key, &[id.as_bytes(), b".", sent_at.as_bytes(), b".", body])
}

fn tag(key: &[u8], parts: &[&[u8]]) -> [u8; 32] {
    let mac = Hmac::<Sha256>::new_from_slice(key).expect("HMAC takes a key of any length");
    parts.iter().fold(mac, Mac::chain_update).finalize().into_bytes().into()
}

/// The first of these headers that has a value. One that is not text hides the rest, as it does in the event.
fn first<'a>(headers: &'a HeaderMap, names: &[&str]) -> Option<&'a str> {
    let value = names.iter().filter_map(|name| headers.get(*name)).find(|value| !value.is_empty())?;
    str::from_utf8(value.as_bytes()).ok()
}

fn same(claimed: &[u8], expected: &[u8]) -> bool {
    claimed.ct_eq(expected).into()
}

fn genuine(matches: bool) -> Result<(), Flaw> {
    matches.then_some(()).ok_or(Flaw::Mismatch)
}

fn fresh(sent_at_ms: Option<i64>, now_ms: i64, skew_ms_max: u64) -> Result<(), Flaw> {
    sent_at_ms.filter(|sent_at| sent_at.abs_diff(now_ms) <= skew_ms_max).map(drop).ok_or(Flaw::Stale)
}

fn seconds_as_millis(text: &str) -> Option<i64> {
    text.parse::<i64>().ok()?.checked_mul(1000)
}

/// `None` unless the body is a JSON object.
fn with_field(body: &[u8], name: &str, value: impl serde::Serialize) -> Option<Vec<u8>> {
    let mut fields: BTreeMap<String, Box<RawValue>> = serde_json::from_str(&decode_text(body).ok()?).ok()?;
    fields.insert(name.to_owned(), to_raw_value(&value).ok()?);
    serde_json::to_vec(&fields).ok()
}
