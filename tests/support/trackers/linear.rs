//! Linear's GraphQL API, for the team `ENG` and one project. It refuses a field or a filter that it does not know.

use std::sync::{Arc, Mutex, MutexGuard};

use serde_json::{Map, Value, json};

use super::graphql::{self, Field};
use super::{Action, Call, Comment, Desk, FakeTracker, Issue, Reply, SELF, STATES, serve, shown_markdown};
use crate::support::World;

pub const KEY: &str = "lin_api_for_tests";
pub const OAUTH_TOKEN: &str = "lin_oauth_for_tests";
const SLUG: &str = "0c79b11b75ea";
const ID_PREFIX: &str = "5f0c2a9e-1b7d-4c3a-9e55-";
const COMPLEXITY_MAX: u64 = 10_000;

pub struct Linear {
    pub url: String,
    desk: Arc<Mutex<Desk>>,
}

impl Linear {
    pub fn start(world: &mut World) -> Self {
        world.set_env("LINEAR_API_KEY", KEY);
        let (url, desk) = serve(|call, desk| answer(call, desk).unwrap_or_else(|reply| reply));
        Self { url, desk }
    }
}

fn error(status: u16, code: &str, message: &str) -> Reply {
    Reply::new(status, json!({"errors": [{"message": message, "extensions": {"code": code}}]}))
}

fn invalid(message: String) -> Reply {
    error(400, "GRAPHQL_VALIDATION_FAILED", &message)
}

fn id_of(number: usize) -> String {
    format!("{ID_PREFIX}{number:012}")
}

fn find(desk: &Desk, id: &Value) -> Result<usize, Reply> {
    let found = desk.issues.iter().find(|issue| *id == id_of(issue.number));
    found.map(|issue| issue.number).ok_or_else(|| error(200, "INPUT_ERROR", "Entity not found: Issue"))
}

fn answer(call: &Call, desk: &mut Desk) -> Result<Reply, Reply> {
    if (&*call.method, &*call.path, call.header("content-type")) != ("POST", "/graphql", "application/json") {
        return Err(Reply::saying(404, "Not Found"));
    }
    if ![KEY, &format!("Bearer {OAUTH_TOKEN}")].contains(&call.header("authorization")) {
        return Err(error(400, "AUTHENTICATION_ERROR", "Authentication required, not authenticated"));
    }
    let operation = graphql::parse(call.body["query"].as_str().unwrap(), &call.body["variables"]).map_err(invalid)?;
    if graphql::complexity(&operation.selection) > COMPLEXITY_MAX {
        return Err(error(400, "INPUT_ERROR", "Query too complex"));
    }
    let root = &operation.selection[0];
    let argument = |name: &str| root.arguments.get(name).unwrap_or(&Value::Null);
    let value = match (operation.is_mutation, root.name.as_str()) {
        (false, "issue") => node(desk.issue(find(desk, argument("id"))?), desk),
        (false, "issues") => desk.living().map(|issue| node(issue, desk)).collect(),
        (false, "projects") => json!([{"id": "project", "slugId": SLUG}]),
        (false, "teams") => json!([{"id": "team", "key": "ENG"}]),
        (true, "commentCreate") => create_comment(desk, argument("input"))?,
        (true, "issueUpdate") => update(desk, argument("id"), argument("input"))?,
        (_, other) => return Err(invalid(format!("Cannot query field \"{other}\"."))),
    };
    let data = select(&json!({&root.name: value}), &operation.selection, desk).map_err(invalid)?;
    Ok(Reply::new(200, json!({"data": data})))
}

fn create_comment(desk: &mut Desk, input: &Value) -> Result<Value, Reply> {
    let number = find(desk, &input["issueId"])?;
    let id = input["id"].as_str().map_or_else(|| uuid::Uuid::new_v4().to_string(), str::to_owned);
    if !id.parse().is_ok_and(|id: uuid::Uuid| id.get_version_num() == 4) || !input["body"].is_string() {
        return Err(error(200, "INVALID_INPUT", "Argument Validation Error"));
    }
    if desk.issues.iter().flat_map(|issue| &issue.comments).any(|comment| comment.id == id) {
        return Err(error(200, "INPUT_ERROR", "conflict on insert of Comment"));
    }
    desk.change(number).comments.push(Comment { id, author: SELF.to_owned(), body: input["body"].clone() });
    Ok(json!({"success": true}))
}

fn update(desk: &mut Desk, id: &Value, input: &Value) -> Result<Value, Reply> {
    let number = find(desk, id)?;
    let name = STATES.into_iter().find(|name| *input == json!({"stateId": state(name)["id"]}) && !desk.is_barred(name));
    desk.change(number).state = name.ok_or_else(|| error(200, "INPUT_ERROR", "invalid state"))?.to_owned();
    Ok(json!({"success": true}))
}

fn state(name: &str) -> Value {
    let kind = match name {
        "Backlog" => "backlog",
        "Todo" => "unstarted",
        "Done" => "completed",
        _ => "started",
    };
    json!({"id": format!("state-{}", hex::encode(name)), "name": name, "type": kind})
}

fn user(login: &str) -> Value {
    let (id, email) = (format!("user-{login}"), format!("{login}@example.com"));
    json!({"id": id, "email": email, "displayName": login, "isMe": login == SELF})
}

fn node(issue: &Issue, desk: &Desk) -> Value {
    let brief = |it: &Issue| json!({"id": id_of(it.number), "identifier": format!("ENG-{}", it.number), "state": state(&it.state)});
    let relation = |kind: &str, other: &Issue| json!({"type": kind, "issue": brief(other)});
    // Not every relation blocks.
    let related = relation("related", issue);
    let blocks = issue.blockers.iter().map(|number| relation("blocks", desk.issue(*number)));
    let comment = |it: &Comment| json!({"id": it.id, "body": it.body, "user": user(&it.author)});
    json!({
        "id": id_of(issue.number),
        "identifier": format!("ENG-{}", issue.number),
        "title": issue.title,
        "description": Some(&issue.description).filter(|text| !text.is_empty()),
        "priority": issue.priority.unwrap_or(0),
        "branchName": format!("eng-{}", issue.number),
        "url": format!("https://linear.example/acme/issue/ENG-{}", issue.number),
        "createdAt": format!("{:.3}", issue.created_at()),
        "updatedAt": format!("{:.3}", issue.updated_at()),
        "archivedAt": issue.is_deleted.then(|| issue.updated_at().to_string()),
        "state": state(&issue.state),
        "assignee": issue.assignee.as_deref().map(user),
        "project": {"slugId": SLUG},
        "team": {"key": "ENG", "states": STATES.map(state)},
        "labels": issue.labels.iter().map(|name| json!({"name": name})).collect::<Value>(),
        "parent": issue.parent.map(|number| brief(desk.issue(number))),
        "children": desk.children(issue.number).into_iter().map(brief).collect::<Value>(),
        "inverseRelations": std::iter::once(related).chain(blocks).collect::<Value>(),
        "comments": issue.comments.iter().map(comment).collect::<Value>(),
    })
}

fn admits(value: &Value, filter: &Value) -> Result<bool, String> {
    let each = |filters: &Value| -> Result<Vec<bool>, String> {
        filters.as_array().ok_or("expected a list")?.iter().map(|filter| admits(value, filter)).collect()
    };
    let mut holds = true;
    for (key, inner) in filter.as_object().ok_or("expected a filter")? {
        holds &= match (key.as_str(), value) {
            ("and", Value::Object(_)) => !each(inner)?.contains(&false),
            ("or", Value::Object(_)) => each(inner)?.contains(&true),
            ("some", Value::Array(rows)) => rows.iter().any(|row| admits(row, inner).unwrap()),
            ("eq", Value::String(_)) => value == inner,
            ("eqIgnoreCase", Value::String(text)) => text.to_lowercase() == inner.as_str().unwrap().to_lowercase(),
            _ => admits(value.get(key).ok_or(format!("Field \"{key}\" is not defined by the filter."))?, inner)?,
        };
    }
    Ok(holds)
}

fn connection(rows: &[Value], arguments: &Map<String, Value>, desk: &Desk) -> Result<Value, String> {
    let mut kept = Vec::new();
    for row in rows {
        if arguments.get("filter").map_or(Ok(true), |filter| admits(row, filter))? {
            kept.push(row);
        }
    }
    let first =
        arguments.get("first").and_then(Value::as_u64).filter(|it| *it <= 250).ok_or("first is out of range")?;
    let after = arguments.get("after").and_then(Value::as_str).map(|cursor| cursor.strip_prefix("at-").unwrap());
    let start = after.map_or(0, |start| start.parse().unwrap());
    let (nodes, next) = desk.page(kept, start, first as usize);
    let info = json!({"hasNextPage": next.is_some(), "endCursor": format!("at-{}", start + nodes.len())});
    Ok(json!({"nodes": nodes, "pageInfo": info}))
}

fn select(value: &Value, selection: &[Field], desk: &Desk) -> Result<Value, String> {
    let field = |field: &Field| {
        let found = match value.get(&field.name).ok_or(format!("Cannot query field \"{}\".", field.name))? {
            Value::Array(rows) if field.name != "nodes" => &connection(rows, &field.arguments, desk)?,
            other => other,
        };
        Ok((field.key.clone(), select(found, &field.selection, desk)?))
    };
    match value {
        Value::Array(rows) => rows.iter().map(|row| select(row, selection, desk)).collect(),
        Value::Object(_) if !selection.is_empty() => selection.iter().map(field).collect(),
        _ if value.is_null() || (selection.is_empty() && !value.is_object()) => Ok(value.clone()),
        _ => Err("An object must have a selection, and a scalar must not.".to_owned()),
    }
}

impl FakeTracker for Linear {
    fn desk(&self) -> MutexGuard<'_, Desk> {
        self.desk.lock().unwrap()
    }

    fn keys(&self) -> String {
        format!("kind: linear, provider: {{project_slug: the-app-{SLUG}, endpoint: '{}/graphql'}}", self.url)
    }

    fn id(&self, number: usize) -> String {
        id_of(number)
    }

    fn identifier(&self, number: usize) -> String {
        format!("ENG-{number}")
    }

    fn pattern(&self, action: Action) -> &'static str {
        match action {
            Action::List => "issues(filter:",
            Action::Comment => "commentCreate(",
            Action::Move => "issueUpdate(",
        }
    }

    /// `seconds` count from now, so await the next call at once.
    fn throttling(&self, seconds: u64) -> Reply {
        let reset = jiff::Timestamp::now().as_millisecond() + seconds as i64 * 1000;
        (error(400, "RATELIMITED", "Rate limit exceeded"))
            .with("X-RateLimit-Requests-Remaining", 0)
            .with("X-RateLimit-Requests-Reset", reset)
            .with("X-RateLimit-Complexity-Remaining", 9000)
            .with("X-RateLimit-Complexity-Reset", reset + 3_600_000)
    }

    fn shown(&self, body: &Value) -> String {
        shown_markdown(&body.as_str().unwrap().replace("  \n", "\n"))
    }
}
