//! One module for each outside protocol. None of them knows about SQL or about cards.

pub mod agents;
pub mod api;
pub mod callback;
pub mod email;
pub mod forges;
pub mod formats;
pub mod github;
pub mod markdown;
pub mod models;
pub mod notice;
pub mod otlp;
pub mod slack;
pub mod trackers;
pub mod webhook;

/// A client for requests under `url`. For TLS it reads the system's certificates, so build it only when it is needed.
pub fn http_client(url: &str) -> reqwest::Result<reqwest::blocking::Client> {
    reqwest::blocking::ClientBuilder::from(builder(url)).build()
}

fn async_client(url: &str) -> reqwest::Result<reqwest::Client> {
    builder(url).build()
}

fn builder(url: &str) -> reqwest::ClientBuilder {
    #[allow(deprecated, reason = "the post-quantum provider is a large C library, and slow to build")]
    let provider = rustls::crypto::ring::default_provider();
    // Fails only if it has been installed already.
    let _ = provider.install_default();
    // Neither following a redirect nor retrying is safe for a request that must take effect once.
    let builder = reqwest::Client::builder().redirect(reqwest::redirect::Policy::none()).retry(reqwest::retry::never());
    let builder = builder.user_agent(concat!("conduit/", env!("CARGO_PKG_VERSION")));
    // Many servers close an idle connection after 5 s, and a request that meets the close has an unknown outcome.
    let builder = builder.pool_idle_timeout(std::time::Duration::from_secs(4));
    // Plain HTTP is for this machine or its network, which needs no certificates and is not behind the proxy.
    if url.starts_with("http://") { builder.no_proxy().tls_certs_only([]) } else { builder }
}

/// An error with its causes, which reqwest does not print by itself.
pub fn with_causes(error: &(dyn std::error::Error + 'static)) -> String {
    std::iter::successors(Some(error), |error| error.source()).map(ToString::to_string).collect::<Vec<_>>().join(": ")
}
