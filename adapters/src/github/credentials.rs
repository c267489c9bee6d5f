//! Who we are to GitHub: the holder of a token, or an App.

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use ring::rand::SystemRandom;
use ring::signature::{RSA_PKCS1_SHA256, RsaKeyPair};
use rustls::pki_types::PrivateKeyDer;
use rustls::pki_types::pem::PemObject;
use secrecy::SecretString;
use serde_json::{Value, json};

use crate::api::ApiError;

/// GitHub refuses a JWT that is from the future or good for over ten minutes, and clocks differ.
const CLOCK_SLACK_SECS: i64 = 60;
const JWT_LIFE_SECS: i64 = 600;

pub enum Credentials {
    Token(SecretString),
    App(Box<App>),
}

pub struct App {
    id: String,
    key: RsaKeyPair,
}

impl Credentials {
    /// `id` is the App's id or its client id. `private_key` is PEM, in PKCS#1 as GitHub issues it or in PKCS#8.
    pub fn app(id: &str, private_key: &str) -> Result<Self, ApiError> {
        // A variable is often given the key on one line.
        let key = match PrivateKeyDer::from_pem_slice(private_key.replace("\\n", "\n").as_bytes()) {
            Ok(PrivateKeyDer::Pkcs1(key)) => RsaKeyPair::from_der(key.secret_pkcs1_der()).ok(),
            Ok(PrivateKeyDer::Pkcs8(key)) => RsaKeyPair::from_pkcs8(key.secret_pkcs8_der()).ok(),
            _ => None,
        };
        let unfit = "the GitHub App's private key must be the whole of its .pem file: RSA, without a passphrase";
        let key = key.ok_or_else(|| ApiError::Misconfigured(unfit.to_owned()))?;
        Ok(Self::App(Box::new(App { id: id.trim().to_owned(), key })))
    }
}

impl App {
    pub(super) fn jwt(&self) -> Result<SecretString, ApiError> {
        let encode = |part: Value| BASE64_URL_SAFE_NO_PAD.encode(part.to_string());
        let issued_at = conduit_store::now() / 1000 - CLOCK_SLACK_SECS;
        let issuer = self.id.parse::<u64>().map_or_else(|_| json!(self.id), Value::from);
        let claims = json!({"iat": issued_at, "exp": issued_at + JWT_LIFE_SECS, "iss": issuer});
        let signed = format!("{}.{}", encode(json!({"alg": "RS256", "typ": "JWT"})), encode(claims));
        let mut signature = vec![0; self.key.public().modulus_len()];
        (self.key.sign(&RSA_PKCS1_SHA256, &SystemRandom::new(), signed.as_bytes(), &mut signature))
            .map_err(|_| ApiError::Misconfigured("the GitHub App's private key cannot sign".to_owned()))?;
        Ok(format!("{signed}.{}", BASE64_URL_SAFE_NO_PAD.encode(signature)).into())
    }
}
