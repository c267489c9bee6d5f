//! Jira Cloud's REST API, for the project `OPS`. Its search lags: a change shows only in the search after the next.

use std::sync::{Arc, Mutex, MutexGuard};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::{Value, json};

use super::{Action, Call, Comment, Desk, FakeTracker, Issue, Reply, SELF, STATES, serve};
use crate::support::World;

const TOKEN: &str = "atlassian-token-for-tests";
const EMAIL: &str = "conduit-bot@example.com";
const PROJECT_ID: &str = "900";
const ID_BASE: usize = 10_000;
const COMMENT_CHARS_MAX: usize = 32_767;

pub struct Jira {
    pub url: String,
    desk: Arc<Mutex<Desk>>,
}

impl Jira {
    pub fn start(world: &mut World) -> Self {
        world.set_env("JIRA_API_TOKEN", TOKEN);
        world.set_env("JIRA_EMAIL", EMAIL);
        let index = Mutex::new(Index::default());
        let (url, desk) = serve(move |call, desk| {
            let login = format!("Basic {}", BASE64_STANDARD.encode(format!("{EMAIL}:{TOKEN}")));
            if call.header("authorization") != login {
                let nothing = Reply::new(200, json!({"issues": [], "isLast": true}));
                let reply = if call.is("/search/jql$") { nothing } else { not_found() };
                return reply.with("X-Seraph-LoginReason", "AUTHENTICATED_FAILED");
            }
            answer(call, desk, &mut index.lock().unwrap()).unwrap_or_else(not_found)
        });
        Self { url, desk }
    }
}

/// The issues as this search sees them, and as the next will.
#[derive(Default)]
struct Index {
    current: Vec<Issue>,
    next: Vec<Issue>,
}

fn refusal(status: u16, message: &str) -> Reply {
    Reply::new(status, json!({"errorMessages": [message], "errors": {}}))
}

fn not_found() -> Reply {
    refusal(404, "It does not exist or you do not have permission to see it.")
}

fn answer(call: &Call, desk: &mut Desk, index: &mut Index) -> Option<Reply> {
    if call.method == "POST" && call.header("content-type") != "application/json" {
        return Some(refusal(415, "Unsupported Media Type"));
    }
    let segments = call.segments("/rest/api/3")?;
    let ok = |body| Reply::new(200, body);
    Some(match (&*call.method, &Vec::from_iter(segments.iter().map(String::as_str))[..]) {
        ("GET", ["myself"]) => ok(user(SELF)),
        ("GET", ["project", "OPS"]) => ok(json!({"id": PROJECT_ID, "key": "OPS"})),
        ("POST", ["search", "jql"]) => search(call, desk, index).map_or_else(|why| refusal(400, &why), ok),
        ("POST", ["comment", "list"]) => {
            let ids = call.body["ids"].as_array().filter(|ids| !ids.is_empty())?;
            let all = desk.living().flat_map(|issue| &issue.comments);
            let asked = all.filter(|comment| ids.contains(&comment.id.parse::<u64>().unwrap().into()));
            let has_properties = call.param("expand") == Some("properties");
            ok(json!({"values": asked.map(|it| comment_row(it, has_properties)).collect::<Value>(), "isLast": true}))
        }
        (_, ["issue", id, rest @ ..]) => {
            let issue = desk.living().find(|issue| (ID_BASE + issue.number).to_string() == *id)?.clone();
            about_issue(call, desk, &issue, rest)?
        }
        _ => return None,
    })
}

fn about_issue(call: &Call, desk: &mut Desk, issue: &Issue, rest: &[&str]) -> Option<Reply> {
    // No transition leads from a status to itself, and none is named after where it leads.
    let steps = STATES.into_iter().zip(11..).filter(|(to, _)| *to != issue.state && !desk.is_barred(to));
    let steps: Vec<_> = steps.map(|(to, id)| json!({"id": format!("{id}"), "name": "Go", "to": status(to)})).collect();
    Some(match (&*call.method, rest) {
        ("GET", []) => Reply::new(200, row(issue, desk, &Vec::from_iter(call.param("fields")?.split(',')))),
        ("GET", ["transitions"]) => Reply::new(200, json!({"transitions": steps})),
        ("POST", ["transitions"]) => match steps.iter().find(|step| step["id"] == call.body["transition"]["id"]) {
            Some(step) => {
                desk.change(issue.number).state = step["to"]["name"].as_str()?.to_owned();
                Reply::new(204, Value::Null)
            }
            None => refusal(400, "The transition id is not valid for this issue."),
        },
        ("GET", ["comment"]) => {
            let number = |name: &str| call.param(name)?.parse::<usize>().ok();
            let rows = issue.comments.iter().map(|comment| comment_row(comment, false)).collect();
            let (rows, _) = desk.page(rows, number("startAt")?, number("maxResults")?.min(100));
            Reply::new(200, json!({"comments": rows, "total": issue.comments.len()}))
        }
        ("POST", ["comment"]) => {
            let document = &call.body["body"];
            if document.to_string().encode_utf16().count() > COMMENT_CHARS_MAX {
                return Some(refusal(400, "CONTENT_LIMIT_EXCEEDED"));
            }
            if document["version"] != 1 || plain_text(document, "").is_none_or(|text| text.trim().is_empty()) {
                return Some(refusal(400, "INVALID_INPUT"));
            }
            let id = format!("{}{:04}", issue.number, issue.comments.len());
            let comment = Comment { id, author: SELF.to_owned(), body: call.body.clone() };
            desk.change(issue.number).comments.push(comment.clone());
            Reply::new(201, comment_row(&comment, false))
        }
        _ => return None,
    })
}

/// `None` unless the node is valid within `parent`, and is text without marks.
fn plain_text(node: &Value, parent: &str) -> Option<String> {
    let kind = node["type"].as_str()?;
    let children = || node["content"].as_array()?.iter().map(|it| plain_text(it, kind)).collect::<Option<Vec<_>>>();
    match (parent, kind) {
        ("", "doc") => Some(children()?.join("\n\n")),
        ("doc", "paragraph") => Some(children()?.concat()),
        ("paragraph", "hardBreak") => Some("\n".to_owned()),
        ("paragraph", "text") if node["marks"].is_null() => {
            node["text"].as_str().filter(|it| !it.is_empty()).map(Into::into)
        }
        _ => None,
    }
}

/// Each term's field and values, from `field = "value"` and `field IN ("value", …)` joined by `AND`.
fn terms(jql: &str) -> Option<Vec<(&str, Vec<String>)>> {
    let (mut rest, mut terms) = (jql.strip_suffix(" ORDER BY created ASC")?, Vec::new());
    loop {
        let (field, after) = rest.split_once(' ')?;
        let (is_list, mut values) = (after.starts_with("IN ("), Vec::new());
        let mut next = after.strip_prefix("IN (").or(after.strip_prefix("= "));
        while let Some(text) = next {
            let mut strings = serde_json::Deserializer::from_str(text).into_iter::<String>();
            values.push(strings.next()?.ok()?);
            rest = &text[strings.byte_offset()..];
            next = rest.strip_prefix(", ").filter(|_| is_list);
        }
        terms.push((field, Some(values).filter(|values| !values.is_empty())?));
        rest = if is_list { rest.strip_prefix(')')? } else { rest };
        if rest.is_empty() {
            return Some(terms);
        }
        rest = rest.strip_prefix(" AND ")?;
    }
}

fn search(call: &Call, desk: &Desk, index: &mut Index) -> Result<Value, String> {
    let terms = call.body["jql"].as_str().and_then(terms).ok_or("Error in the JQL Query")?;
    let start = call.body["nextPageToken"].as_str().map_or(0, |token| token["at-".len()..].parse().unwrap());
    if start == 0 {
        index.current = std::mem::replace(&mut index.next, desk.issues.clone());
    }
    let fresh: Vec<usize> = serde_json::from_value(call.body["reconcileIssues"].clone()).unwrap_or_default();
    if fresh.len() > 50 {
        return Err("At most 50 issues can be reconciled.".to_owned());
    }
    let seen = |it: &Issue| if fresh.contains(&(ID_BASE + it.number)) { desk.issue(it.number) } else { it }.clone();
    let mut found: Vec<_> = index.current.iter().map(seen).filter(|issue| !issue.is_deleted).collect();
    for (field, values) in terms {
        let is_asked = |name: &String| values.iter().any(|value| value.to_lowercase() == name.to_lowercase());
        match field {
            "project" => found.retain(|_| values == ["OPS"]),
            "status" => found.retain(|issue| is_asked(&issue.state)),
            "labels" if !values.concat().contains(' ') => found.retain(|issue| issue.labels.iter().any(is_asked)),
            _ => return Err(format!("The value is not valid for the field '{field}'.")),
        }
    }
    let fields: Vec<_> = call.body["fields"].as_array().into_iter().flatten().filter_map(Value::as_str).collect();
    let (issues, next) = desk.page(found, start, call.body["maxResults"].as_u64().unwrap_or(50).min(100) as usize);
    let mut page =
        json!({"issues": issues.iter().map(|it| row(it, desk, &fields)).collect::<Value>(), "isLast": next.is_none()});
    if let Some(next) = next {
        page["nextPageToken"] = format!("at-{next}").into();
    }
    Ok(page)
}

fn status(name: &str) -> Value {
    let category = match name {
        "Backlog" | "Todo" => "new",
        "Done" => "done",
        _ => "indeterminate",
    };
    json!({"name": name, "statusCategory": {"key": category}})
}

fn user(login: &str) -> Value {
    json!({"accountId": format!("712020:{login}"), "emailAddress": format!("{login}@example.com"), "displayName": login})
}

fn document(text: &str) -> Value {
    json!({"type": "doc", "version": 1, "content": [{"type": "paragraph", "content": [{"type": "text", "text": text}]}]})
}

fn comment_row(comment: &Comment, has_properties: bool) -> Value {
    let mut row = json!({"id": comment.id, "author": user(&comment.author), "body": comment.body["body"]});
    if has_properties {
        row["properties"] = comment.body.get("properties").cloned().unwrap_or(json!([]));
    }
    row
}

fn row(issue: &Issue, desk: &Desk, asked: &[&str]) -> Value {
    let brief = |it: &Issue| {
        let (id, key) = ((ID_BASE + it.number).to_string(), format!("OPS-{}", it.number));
        json!({"id": id, "key": key, "fields": {"status": status(&it.state)}})
    };
    let link = |side: &str, other: &Issue| json!({"type": {"name": "Blocks"}, side: brief(other)});
    let blocked =
        desk.living().filter(|other| other.blockers.contains(&issue.number)).map(|it| link("outwardIssue", it));
    let blockers = issue.blockers.iter().map(|number| link("inwardIssue", desk.issue(*number)));
    let local = |at: jiff::Timestamp| (at + jiff::SignedDuration::from_hours(2)).strftime("%FT%T.000+0200").to_string();
    let priority = issue.priority.map(|rank| ["Highest", "High", "Medium", "Low"][rank as usize - 1]);
    let mut row = brief(issue);
    row["fields"] = json!({
        "summary": issue.title,
        "description": Some(&issue.description).filter(|text| !text.is_empty()).map(|text| document(text)),
        "status": status(&issue.state),
        "labels": issue.labels,
        "priority": priority.map(|name| json!({"name": name})),
        "assignee": issue.assignee.as_deref().map(user),
        "created": local(issue.created_at()),
        "updated": local(issue.updated_at()),
        "issuelinks": blocked.chain(blockers).collect::<Value>(),
        "parent": issue.parent.map(|number| brief(desk.issue(number))),
        "subtasks": desk.children(issue.number).into_iter().map(brief).collect::<Value>(),
        "project": {"id": PROJECT_ID, "key": "OPS"},
    });
    row["fields"].as_object_mut().unwrap().retain(|name, _| asked.contains(&name.as_str()));
    row
}

impl FakeTracker for Jira {
    fn desk(&self) -> MutexGuard<'_, Desk> {
        self.desk.lock().unwrap()
    }

    fn keys(&self) -> String {
        format!("kind: jira, provider: {{project_key: OPS, base_url: '{}'}}", self.url)
    }

    fn id(&self, number: usize) -> String {
        (ID_BASE + number).to_string()
    }

    fn identifier(&self, number: usize) -> String {
        format!("OPS-{number}")
    }

    fn pattern(&self, action: Action) -> &'static str {
        match action {
            Action::List => "POST /search/jql$",
            Action::Comment => "POST /comment$",
            Action::Move => "POST /transitions$",
        }
    }

    fn throttling(&self, seconds: u64) -> Reply {
        refusal(429, "Rate limit exceeded.").with("Retry-After", seconds).with("RateLimit-Reason", "jira-burst-based")
    }

    fn written(&self, text: &str) -> Value {
        json!({"body": document(text)})
    }

    fn shown(&self, body: &Value) -> String {
        plain_text(&body["body"], "").unwrap()
    }
}
