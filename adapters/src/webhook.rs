//! GitHub's webhook contract, which many other senders follow.

use std::borrow::Cow;

use hmac::{Hmac, KeyInit, Mac};
use secrecy::{ExposeSecret, SecretString};
use sha2::Sha256;

/// The values of `auth.type`. They mean the same.
pub const SCHEMES: &[&str] = &["github", "hmac"];

pub const SIGNATURE_HEADER: &str = "x-hub-signature-256";
pub const EVENT_HEADER: &str = "x-github-event";
pub const DELIVERY_HEADER: &str = "x-github-delivery";

/// Headers that name a delivery and stay the same when it is sent again, in the order in which they are tried.
pub const DELIVERY_HEADERS: &[&str] =
    &["x-conduit-delivery-id", "idempotency-key", DELIVERY_HEADER, "x-shopify-webhook-id"];

/// Proxies add this one afresh to each attempt, so it counts only where a binding insists on an id.
pub const REQUEST_HEADER: &str = "x-request-id";

const CREDENTIAL_WORDS: &[&str] =
    &["auth", "cookie", "signature", "token", "secret", "password", "credential", "api-key", "apikey", "jwt", "hmac"];

pub(crate) fn mac(secret: &SecretString, body: &[u8]) -> Option<Hmac<Sha256>> {
    Some(Hmac::new_from_slice(secret.expose_secret().as_bytes()).ok()?.chain_update(body))
}

/// The value of [`SIGNATURE_HEADER`].
pub fn sign(secret: &SecretString, body: &[u8]) -> String {
    format!("sha256={}", mac(secret, body).map(|mac| hex::encode(mac.finalize().into_bytes())).unwrap_or_default())
}

/// `body` is the bytes as they were received, before any decoding. Compares in constant time.
pub fn verify(secret: &SecretString, signature: &[u8], body: &[u8]) -> bool {
    let claimed = signature.strip_prefix(b"sha256=").and_then(|digits| hex::decode(digits).ok());
    claimed.is_some_and(|claimed| mac(secret, body).is_some_and(|mac| mac.verify_slice(&claimed).is_ok()))
}

/// The JSON in a form's `payload` field. `None` for any other body, such as JSON that curl has labelled a form.
pub fn form_payload<'a>(content_type: &str, body: &'a [u8]) -> Option<Cow<'a, str>> {
    let is_form = content_type.split(';').next()?.trim().eq_ignore_ascii_case("application/x-www-form-urlencoded");
    let fields = (is_form && body.starts_with(b"payload=")).then(|| form_urlencoded::parse(body));
    fields?.next().map(|(_, payload)| payload)
}

/// Sent once, when a hook is created.
pub fn is_ping(event_header: Option<&str>) -> bool {
    event_header == Some("ping")
}

/// `name` is in lower case.
pub fn is_credential(name: &str) -> bool {
    CREDENTIAL_WORDS.iter().any(|word| name.contains(word))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn agrees_with_the_example_in_githubs_documentation() {
        let secret = SecretString::from("It's a Secret to Everybody");
        let published = "sha256=757107ea0eb2509fc211221cce984b8a37570b6d7586c22c46f4379c8b043e17";
        assert_eq!(sign(&secret, b"Hello, World!"), published);
        assert!(verify(&secret, published.as_bytes(), b"Hello, World!"));
        assert!(!verify(&secret, published.as_bytes(), b"Hello, World!\n"));
        assert!(!verify(&secret, &published.as_bytes()[..15], b"Hello, World!"));
        assert!(!verify(&secret, b"sha256=", b"Hello, World!"));
    }
}
