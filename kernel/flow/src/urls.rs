//! Where a secret may be sent.

use url::{Host, Url};

/// Whether a token that is sent to `url` stays between us: it is https or on this machine, and has no password of its own.
pub fn is_private_url(url: &str) -> bool {
    let Ok(url) = Url::parse(url) else { return false };
    let is_local = url.host().is_some_and(|host| match host {
        Host::Domain(name) => name == "localhost",
        Host::Ipv4(address) => address.is_loopback(),
        Host::Ipv6(address) => address.is_loopback(),
    });
    let is_safe = url.scheme() == "https" || (url.scheme() == "http" && is_local);
    is_safe && url.username().is_empty() && url.password().is_none()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_this_machine_is_spoken_to_in_the_clear() {
        let private = ["https://a.example/v3", "http://localhost:1", "http://127.0.0.1", "http://[::1]"];
        assert_eq!(private.map(is_private_url), [true; 4]);
        let others = ["http://a.example", "http://localhost@a.example", "https://a:b@a.example", "localhost"];
        assert_eq!(others.map(is_private_url), [false; 4]);
    }
}
