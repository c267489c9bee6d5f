//! A blocking client for one repository. Only a request that was turned away for a stale token is sent again.

use std::fmt;
use std::str::FromStr;
use std::time::{Duration, Instant};

use reqwest::blocking::Client;
use reqwest::header::IF_NONE_MATCH;
use reqwest::{Method, StatusCode, Url};
use secrecy::{ExposeSecret, SecretString};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::credentials::Credentials;
use super::pages::Pages;
use super::wire::{self, PAGE_ROWS, SERVICE};
use crate::api::{Answer, ApiError, Effect, Line, PAGES_MAX};

pub const API_URL_DEFAULT: &str = "https://api.github.com";
/// An installation's token lasts an hour.
const TOKEN_USE_MAX: Duration = Duration::from_secs(50 * 60);

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Repo {
    pub owner: String,
    pub name: String,
}

impl FromStr for Repo {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let is_name = |part: &str| {
            !matches!(part, "" | "." | "..") && part.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c))
        };
        let parts = text.split_once('/').filter(|(owner, name)| is_name(owner) && is_name(name));
        let (owner, name) = parts.ok_or_else(|| format!("{text:?} is not a repository; write it as `owner/name`"))?;
        Ok(Self { owner: owner.to_owned(), name: name.to_owned() })
    }
}

impl fmt::Display for Repo {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}/{}", self.owner, self.name)
    }
}

struct Request<'a> {
    effect: Effect,
    method: Method,
    url: &'a Url,
    body: Option<&'a Value>,
    etag: Option<String>,
}

impl<'a> Request<'a> {
    fn get(url: &'a Url) -> Self {
        Self { effect: Effect::Reads, method: Method::GET, url, body: None, etag: None }
    }

    /// One that changes nothing that matters.
    fn post(url: &'a Url, body: &'a Value) -> Self {
        Self { method: Method::POST, body: Some(body), ..Self::get(url) }
    }
}

/// A `path` is the segments after `/repos/OWNER/NAME`. Each is escaped, a `/` in it too.
pub struct GitHub {
    line: Line,
    repo: Repo,
    credentials: Credentials,
    /// An App's, and when it was asked for.
    installation_token: Option<(SecretString, Instant)>,
    login: Option<String>,
    pages: Pages,
}

impl GitHub {
    /// Calls nobody.
    pub fn new(api_url: &str, repo: Repo, credentials: Credentials) -> Result<Self, ApiError> {
        let line = Line::new(SERVICE, api_url)?;
        Ok(Self { line, repo, credentials, installation_token: None, login: None, pages: Pages::default() })
    }

    pub fn repo(&self) -> &Repo {
        &self.repo
    }

    pub fn get<T: DeserializeOwned>(&mut self, path: &[&str], query: &[(&str, &str)]) -> Result<T, ApiError> {
        let url = self.url(path, query);
        let answer = self.fetch(&url)?;
        let found = answer.json()?;
        self.pages.keep(url, answer);
        Ok(found)
    }

    /// The rows of every page.
    pub fn list<T: DeserializeOwned>(&mut self, path: &[&str], query: &[(&str, &str)]) -> Result<Vec<T>, ApiError> {
        let size = PAGE_ROWS.to_string();
        let (mut url, mut rows) = (self.url(path, &[query, &[("per_page", &size)]].concat()), Vec::new());
        for _ in 0..PAGES_MAX {
            let answer = self.fetch(&url)?;
            let (page, next) = (answer.json::<Vec<T>>()?, wire::next_page(&answer, &url)?);
            // An ETag vouches for the rows alone, so it would hide a page that has come to follow a full one.
            if next.is_some() || page.len() < PAGE_ROWS {
                self.pages.keep(url, answer);
            }
            rows.extend(page);
            let Some(next) = next else { return Ok(rows) };
            url = next;
        }
        Err(ApiError::endless(SERVICE))
    }

    /// A `body` of `null` is not sent.
    pub fn write<T: DeserializeOwned>(&mut self, method: Method, path: &[&str], body: &Value) -> Result<T, ApiError> {
        let (url, body) = (self.url(path, &[]), Some(body).filter(|body| !body.is_null()));
        self.send(&Request { effect: Effect::Writes, method, url: &url, body, etag: None })?.json()
    }

    /// The `data` of a GraphQL query, which must change nothing.
    pub fn query(&mut self, query: &str, variables: Value) -> Result<Value, ApiError> {
        // Enterprise Server has REST at /api/v3 and GraphQL at /api/graphql.
        let mut url = self.line.base.clone();
        url.set_path(&format!("{}/graphql", self.line.base.path().trim_end_matches('/').trim_end_matches("/v3")));
        let answer = self.send(&Request::post(&url, &json!({"query": query, "variables": variables})))?;
        let mut body: Value = answer.json()?;
        match &body["errors"][0] {
            Value::Null => Ok(body.get_mut("data").map(Value::take).unwrap_or_default()),
            error if error["type"] == "RATE_LIMITED" => Err(ApiError::rate_limited(SERVICE, wire::pause(&answer))),
            error => Err(answer.failure(error["message"].as_str().unwrap_or_default())),
        }
    }

    /// The author of what we write.
    pub fn login(&mut self) -> Result<&str, ApiError> {
        let login = self.login.take().map_or_else(|| self.ask_login(), Ok)?;
        Ok(self.login.insert(login))
    }

    fn ask_login(&mut self) -> Result<String, ApiError> {
        let login = if let Credentials::App(app) = &self.credentials {
            let (jwt, url) = (app.jwt()?, self.line.url(&["app"], &[]));
            self.send_as(&jwt, &Request::get(&url))?.json::<Value>()?["slug"].as_str().map(|it| format!("{it}[bot]"))
        } else {
            let user = match self.send(&Request::get(&self.line.url(&["user"], &[]))) {
                // An installation's token, such as that of GitHub Actions, is no user's.
                Err(error) if error.status() == Some(403) => {
                    self.query("{viewer{login}}", json!({}))?["viewer"].clone()
                }
                other => other?.json()?,
            };
            user["login"].as_str().map(str::to_owned)
        };
        login.ok_or_else(|| Effect::Reads.lost("GitHub did not say whose the token is".to_owned()))
    }

    /// For git, with the user name `x-access-token`. An App's is new, is good for an hour in this repository alone, and
    /// serves the calls that follow.
    pub fn fresh_token(&mut self) -> Result<SecretString, ApiError> {
        #[derive(Deserialize)]
        struct Installation {
            id: u64,
        }
        #[derive(Deserialize)]
        struct Grant {
            token: String,
        }
        let (jwt, asked_at) = match &self.credentials {
            Credentials::Token(token) => return Ok(token.clone()),
            Credentials::App(app) => (app.jwt()?, Instant::now()),
        };
        let (repo, only) = (self.repo.clone(), json!({"repositories": [self.repo.name]}));
        let explain = |error: ApiError| match error.status() {
            None => error,
            Some(401) => ApiError::Misconfigured(format!("{error}; check the App's id, its key and the clock")),
            Some(_) => ApiError::Misconfigured(format!("{error}; check that the App is installed on {repo}")),
        };
        let found = self.send_as(&jwt, &Request::get(&self.url(&["installation"], &[]))).map_err(explain)?;
        let id = found.json::<Installation>()?.id.to_string();
        let url = self.line.url(&["app", "installations", &id, "access_tokens"], &[]);
        let grant: Grant = self.send_as(&jwt, &Request::post(&url, &only)).map_err(explain)?.json()?;
        Ok(self.installation_token.insert((grant.token.into(), asked_at)).0.clone())
    }

    fn url(&self, path: &[&str], query: &[(&str, &str)]) -> Url {
        self.line.url(&[&["repos", &self.repo.owner, &self.repo.name], path].concat(), query)
    }

    /// What was kept for `url` is taken out, and returned if it still holds.
    fn fetch(&mut self, url: &Url) -> Result<Answer, ApiError> {
        let answer = self.send(&Request { etag: self.pages.etag(url), ..Request::get(url) })?;
        Ok(self.pages.take(url).filter(|_| answer.status == StatusCode::NOT_MODIFIED).unwrap_or(answer))
    }

    fn send(&mut self, request: &Request) -> Result<Answer, ApiError> {
        if let Some((token, _)) = self.installation_token.clone().filter(|(_, at)| at.elapsed() < TOKEN_USE_MAX) {
            match self.send_as(&token, request) {
                // It was revoked, or the machine has slept.
                Err(error) if error.status() == Some(401) => {}
                outcome => return outcome,
            }
        }
        let token = self.fresh_token()?;
        self.send_as(&token, request)
    }

    fn send_as(&mut self, token: &SecretString, request: &Request) -> Result<Answer, ApiError> {
        let build = |client: &Client| {
            let mut built = client.request(request.method.clone(), request.url.clone());
            if let Some(etag) = &request.etag {
                built = built.header(IF_NONE_MATCH, etag);
            }
            if let Some(body) = request.body {
                built = built.json(body);
            }
            built.headers(wire::headers()).bearer_auth(token.expose_secret())
        };
        self.line.call(request.effect, build, wire::judge)
    }
}
