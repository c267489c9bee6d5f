//! An endpoint with its secrets read: the adapter that reaches it.

use std::fmt;

use conduit_adapters::callback::{self, Callback, Keys};
use conduit_adapters::email::{Mailer, Parties, Server, Submission};
use conduit_adapters::notice::{Notice, SendError};
use conduit_engine::Environment;
use conduit_flow::{Address, Endpoint, Transport, sha256_hex};

/// A setting without which a channel cannot send.
#[derive(Debug)]
pub struct Lack {
    setting: String,
    /// What is wrong with its value, if it has one.
    fault: Option<String>,
}

impl Lack {
    pub(crate) fn unset(variable: &str) -> Self {
        Self { setting: variable.to_owned(), fault: None }
    }

    pub(crate) fn faulty(setting: &str) -> impl Fn(String) -> Self {
        move |fault| Self { setting: setting.to_owned(), fault: Some(fault) }
    }

    pub fn is_unset(&self) -> bool {
        self.fault.is_none()
    }
}

impl fmt::Display for Lack {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.setting, self.fault.as_deref().unwrap_or("is not set"))
    }
}

impl From<Lack> for SendError {
    /// Another sender may have what this one lacks.
    fn from(lack: Lack) -> Self {
        if lack.is_unset() { SendError::Transient(lack.to_string()) } else { SendError::Permanent(lack.to_string()) }
    }
}

/// Checks what a flow itself says about an endpoint, and says what to correct.
pub fn check_address(to: &Address) -> Result<(), String> {
    match to.endpoint.as_ref().map(|endpoint| &endpoint.transport) {
        Some(Transport::Webhook { url_env: None, .. }) => match callback::parse_url(&to.target) {
            Ok(url) if url.username().is_empty() && url.password().is_none() => Ok(()),
            Ok(_) => Err("a URL with credentials is a secret: put it in a variable, and name that in `url_env`".into()),
            Err(fault) => Err(format!("`target` {fault}")),
        },
        Some(Transport::Email { from, .. }) => Parties::parse(from, &to.target).map(drop),
        _ => Ok(()),
    }
}

pub(crate) enum Route {
    Webhook(Callback),
    Email(Mailer),
}

/// All has been done that can be done twice.
pub(crate) enum Prepared<'a> {
    Webhook(callback::Request<'a>),
    Email(Submission),
}

impl Route {
    pub fn new(to: &Address, endpoint: &Endpoint, environment: &Environment) -> Result<Self, Lack> {
        let secret = |variable: &str| {
            let text = environment.secret(variable).ok_or_else(|| Lack::unset(variable))?;
            Ok(text.trim_start_matches('\u{feff}').trim().to_owned())
        };
        let timeout = endpoint.timeout;
        Ok(match &endpoint.transport {
            Transport::Webhook { url_env, secret_env, .. } => {
                let url = match url_env {
                    Some(variable) => callback::parse_url(&secret(variable)?).map_err(Lack::faulty(variable))?,
                    None => callback::parse_url(&to.target).map_err(Lack::faulty("`target`"))?,
                };
                let keys = Keys::parse(&secret(secret_env)?).map_err(Lack::faulty(secret_env))?;
                Route::Webhook(Callback { url, keys, timeout })
            }
            Transport::Email { from, url_env, password_env } => {
                let (url, password) = (secret(url_env)?, password_env.as_deref().map(secret).transpose()?);
                let server = Server::parse(&url, password).map_err(Lack::faulty(url_env))?;
                let parties = Parties::parse(from, &to.target).map_err(Lack::faulty("the flow is wrong:"))?;
                Route::Email(Mailer { server, parties, timeout })
            }
            Transport::Api(_) => return Err(Lack::faulty(&to.kind)("takes only errands".to_owned())),
        })
    }

    /// The fact that holds until when a receiver counts as gone. A new URL in the same variable is another receiver.
    pub fn gone_fact(&self) -> Option<String> {
        let Route::Webhook(callback) = self else { return None };
        Some(format!("gone/{}", &sha256_hex(callback.url.as_str())[..12]))
    }

    pub fn probe(&self) -> Result<(), SendError> {
        match self {
            // Any request could have an effect.
            Route::Webhook(_) => Ok(()),
            Route::Email(mailer) => mailer.probe(),
        }
    }

    pub fn prepare(&self, notice: &Notice) -> Result<Prepared<'_>, SendError> {
        match self {
            Route::Webhook(callback) => callback.prepare(notice).map(Prepared::Webhook),
            Route::Email(mailer) => mailer.prepare(notice).map(Prepared::Email),
        }
    }
}

impl Prepared<'_> {
    pub fn send(self) -> Result<(), SendError> {
        match self {
            Prepared::Webhook(request) => request.send(),
            Prepared::Email(submission) => submission.send(),
        }
    }
}
