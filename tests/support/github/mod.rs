//! GitHub's REST API for the repository `acme/app`. Issues are built in, and [`GitHub::extend`] adds other routes.

pub mod app;
mod deliveries;
pub mod git;
mod issues;
pub mod pulls;

use std::sync::{Arc, Mutex, MutexGuard};

use app::Tokens;
pub use deliveries::Deliveries;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::World;
use super::trackers::{Action, Call, Desk, FakeTracker, Issue, Reply, SELF, STATES, serve};

pub const TOKEN: &str = "github_pat_for_tests";
/// What the paths of the repository begin with.
pub const REPO: &str = "/repos/acme/app";

type Route = Box<dyn FnMut(&Call, &mut Desk) -> Option<Reply> + Send>;

#[derive(Clone)]
pub struct GitHub {
    pub url: String,
    /// Those that the App has been given.
    pub tokens: Tokens,
    desk: Arc<Mutex<Desk>>,
    routes: Arc<Mutex<Vec<Route>>>,
}

impl GitHub {
    /// Sets `GITHUB_TOKEN`. To be the App, give Conduit [`app::APP_ID`] and [`app::private_key`].
    pub fn start(world: &mut World) -> Self {
        world.set_env("GITHUB_TOKEN", TOKEN);
        let (tokens, routes) = (Tokens::default(), Arc::new(Mutex::new(Vec::new())));
        let shared = (tokens.clone(), Arc::clone(&routes));
        let (url, desk) = serve(move |call, desk| answer(call, desk, &shared.0, &mut shared.1.lock().unwrap()));
        Self { url, tokens, desk, routes }
    }

    /// `route` is offered each call that has good credentials, before the built-in ones. A pull request gets its number,
    /// labels and comments from being added to the desk.
    pub fn extend(&self, route: impl FnMut(&Call, &mut Desk) -> Option<Reply> + Send + 'static) {
        self.routes.lock().unwrap().push(Box::new(route));
    }
}

/// The login that goes with a call's token.
pub fn caller(call: &Call) -> String {
    if call.header("authorization").ends_with(TOKEN) { SELF.to_owned() } else { format!("{}[bot]", app::SLUG) }
}

pub fn user(login: &str) -> Value {
    json!({"login": login, "id": login.bytes().map(u64::from).sum::<u64>()})
}

/// The page of `rows` that the call asks for.
pub fn paged(call: &Call, desk: &Desk, rows: Vec<Value>) -> Reply {
    let number = |name: &str, default: usize| call.param(name).map_or(default, |text| text.parse().unwrap());
    let (page, size) = (number("page", 1), number("per_page", 30).min(desk.page_rows.unwrap_or(100)));
    let (rows, next) = desk.page(rows, (page - 1) * size, size);
    let link = |page: usize, relation: &str| {
        let mut query = form_urlencoded::Serializer::new(String::new());
        query.extend_pairs(call.query.iter().filter(|(name, _)| name != "page")).append_pair("page", &page.to_string());
        format!("<http://{}{}?{}>; rel=\"{relation}\"", call.header("host"), call.path, query.finish())
    };
    let links = [(page > 1).then(|| link(page - 1, "prev")), next.map(|_| link(page + 1, "next"))];
    let (links, reply) = (links.into_iter().flatten().collect::<Vec<_>>(), Reply::new(200, rows.into()));
    if links.is_empty() { reply } else { reply.with("Link", links.join(", ")) }
}

fn answer(call: &Call, desk: &mut Desk, tokens: &Tokens, routes: &mut [Route]) -> Reply {
    if call.header("user-agent").is_empty() {
        return Reply::saying(403, "A User-Agent header is required");
    }
    if call.header("x-github-api-version") != "2022-11-28" || call.header("accept") != "application/vnd.github+json" {
        return Reply::saying(400, "This fake speaks one version and one media type");
    }
    let token = call.header("authorization").strip_prefix("Bearer ").unwrap_or_default();
    if let Some(reply) = app::answer(call, token, tokens) {
        return reply;
    }
    if !tokens.admits(token) {
        return Reply::saying(401, "Bad credentials");
    }
    let reply = routes.iter_mut().find_map(|route| route(call, desk)).or_else(|| match (&*call.method, &*call.path) {
        ("GET", "/user") if token == TOKEN => Some(Reply::new(200, user(SELF))),
        ("GET", "/user") => Some(Reply::saying(403, "Resource not accessible by integration")),
        ("POST", "/graphql") if call.is("viewer") => {
            Some(Reply::new(200, json!({"data": {"viewer": {"login": caller(call)}}})))
        }
        ("GET", REPO) => Some(Reply::new(200, json!({"full_name": "acme/app", "default_branch": "main"}))),
        _ => issues::answer(call, desk),
    });
    let reply = reply.unwrap_or_else(|| Reply::saying(404, "Not Found"));
    if call.method != "GET" || reply.status != 200 {
        return reply;
    }
    let etag = format!("W/\"{}\"", hex::encode(Sha256::digest(format!("{token}{}", reply.body))));
    if call.header("if-none-match") == etag { Reply::new(304, Value::Null) } else { reply }.with("ETag", etag)
}

fn is_state(label: &str) -> bool {
    STATES.iter().any(|state| state.eq_ignore_ascii_case(label))
}

impl FakeTracker for GitHub {
    fn desk(&self) -> MutexGuard<'_, Desk> {
        self.desk.lock().unwrap()
    }

    fn keys(&self) -> String {
        format!("kind: github, provider: {{repo: acme/app, token: $GITHUB_TOKEN, api_url: '{}'}}", self.url)
    }

    fn id(&self, number: usize) -> String {
        number.to_string()
    }

    fn identifier(&self, number: usize) -> String {
        format!("GH-{number}")
    }

    fn pattern(&self, action: Action) -> &'static str {
        match action {
            Action::List => "GET /issues$",
            Action::Comment => "POST /comments$",
            Action::Move => "POST /labels$",
        }
    }

    fn throttling(&self, seconds: u64) -> Reply {
        Reply::saying(403, "You have exceeded a secondary rate limit.").with("Retry-After", seconds)
    }

    fn put_in_state(&self, issue: &mut Issue, state: &str) {
        let state = state.to_lowercase();
        issue.state = if matches!(&*state, "done" | "closed") { "closed" } else { "open" }.to_owned();
        issue.labels.retain(|label| !is_state(label));
        issue.labels.extend(Some(state).filter(|state| !matches!(&**state, "open" | "closed")));
    }

    /// Halfway through a move, that is two labels joined by `+`.
    fn state(&self, number: usize) -> String {
        let issue = self.desk().issue(number).clone();
        let labels = issue.labels.iter().filter(|label| is_state(label)).map(|label| label.to_lowercase());
        match (&*issue.state, &*labels.collect::<Vec<_>>().join("+")) {
            ("open", "") => "open".to_owned(),
            ("open", "done") => "open+done".to_owned(),
            ("open", labels) | (_, labels @ "done") => labels.to_owned(),
            _ => "closed".to_owned(),
        }
    }
}
