//! A GitHub App that is installed on the repository. `openssl` makes its key.

use std::io::Write;
use std::process::{Command, Stdio};
use std::sync::{Arc, LazyLock, Mutex};

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use ring::signature::{RSA_PKCS1_2048_8192_SHA256, UnparsedPublicKey};
use serde_json::{Value, json};

use super::TOKEN;
use crate::support::trackers::{Call, Reply};

pub const APP_ID: u64 = 4242;
pub const SLUG: &str = "acme-conduit";

static PKCS8: LazyLock<Vec<u8>> = LazyLock::new(|| openssl("genpkey -algorithm RSA", b""));
static PUBLIC: LazyLock<Vec<u8>> = LazyLock::new(|| openssl("rsa -RSAPublicKey_out -outform DER", &PKCS8));

fn openssl(line: &str, input: &[u8]) -> Vec<u8> {
    let mut command = Command::new("openssl");
    command.args(line.split(' ')).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());
    let mut child = command.spawn().expect("openssl is installed");
    child.stdin.take().unwrap().write_all(input).unwrap();
    child.wait_with_output().unwrap().stdout
}

/// PEM: in PKCS#1, as GitHub issues it, or else in PKCS#8.
pub fn private_key(is_pkcs1: bool) -> String {
    String::from_utf8(if is_pkcs1 { openssl("rsa -traditional", &PKCS8) } else { PKCS8.clone() }).unwrap()
}

/// Each installation token, and whether it still works.
#[derive(Clone, Default)]
pub struct Tokens(Arc<Mutex<Vec<(String, bool)>>>);

impl Tokens {
    /// The user's token too.
    pub fn admits(&self, token: &str) -> bool {
        token == TOKEN || self.0.lock().unwrap().contains(&(token.to_owned(), true))
    }

    pub fn issued(&self) -> Vec<String> {
        self.0.lock().unwrap().iter().map(|(token, _)| token.clone()).collect()
    }

    /// As after an hour.
    pub fn expire(&self) {
        self.0.lock().unwrap().iter_mut().for_each(|(_, works)| *works = false);
    }

    pub fn issue(&self) -> String {
        let mut tokens = self.0.lock().unwrap();
        let token = format!("ghs_installation{}", tokens.len());
        tokens.push((token.clone(), true));
        token
    }
}

fn verify(jwt: &str) -> Option<()> {
    let decode = |part: &str| BASE64_URL_SAFE_NO_PAD.decode(part).ok();
    let parse = |part: &str| serde_json::from_slice::<Value>(&decode(part)?).ok();
    let (signed, signature) = jwt.rsplit_once('.')?;
    let key = UnparsedPublicKey::new(&RSA_PKCS1_2048_8192_SHA256, &*PUBLIC);
    key.verify(signed.as_bytes(), &decode(signature)?).ok()?;
    let (header, claims) = signed.split_once('.')?;
    let (claims, now) = (parse(claims)?, jiff::Timestamp::now().as_second());
    let is_current = claims["iat"].as_i64()? <= now && (now + 1..=now + 600).contains(&claims["exp"].as_i64()?);
    (parse(header)?["alg"] == "RS256" && claims["iss"] == APP_ID && is_current).then_some(())
}

/// The routes that take the App's own JWT.
pub fn answer(call: &Call, jwt: &str, tokens: &Tokens) -> Option<Reply> {
    (call.path.starts_with("/app") || call.path.ends_with("/installation")).then_some(())?;
    if verify(jwt).is_none() {
        return Some(Reply::saying(401, "A JSON web token could not be decoded"));
    }
    Some(match (&*call.method, &*call.path) {
        ("GET", "/app") => Reply::new(200, json!({"id": APP_ID, "slug": SLUG})),
        ("GET", "/repos/acme/app/installation") => Reply::new(200, json!({"id": 77})),
        ("POST", "/app/installations/77/access_tokens") if call.body["repositories"] == json!(["app"]) => {
            let expires_at = jiff::Timestamp::now() + jiff::SignedDuration::from_hours(1);
            Reply::new(201, json!({"token": tokens.issue(), "expires_at": expires_at.to_string()}))
        }
        _ => Reply::saying(404, "Not Found"),
    })
}
