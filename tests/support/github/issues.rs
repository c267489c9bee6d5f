//! Issues, with their labels, comments and relatives. A pull request is an issue too.

use serde_json::{Value, json};

use super::{REPO, caller, paged, user};
use crate::support::trackers::{Call, Comment, Desk, Issue, Reply};

const COMMENT_CHARS_MAX: usize = 65_536;

pub fn answer(call: &Call, desk: &mut Desk) -> Option<Reply> {
    let segments = call.segments(&format!("{REPO}/issues"))?;
    let segments: Vec<_> = segments.iter().map(String::as_str).collect();
    let (number, rest) = match (&*call.method, &segments[..]) {
        ("GET", []) => return Some(list(call, desk)),
        ("PATCH", ["comments", id]) => return edit_comment(call, desk, id),
        (_, [number, rest @ ..]) => (number.parse().ok().filter(|it| (1..=desk.issues.len()).contains(it))?, rest),
        _ => return None,
    };
    let issue = desk.issue(number).clone();
    if issue.is_deleted {
        return Some(Reply::saying(410, "This issue was deleted"));
    }
    let rows = |issues: Vec<&Issue>| paged(call, desk, issues.into_iter().map(|it| row(it, desk)).collect());
    Some(match (&*call.method, rest) {
        ("GET", []) => Reply::new(200, row(&issue, desk)),
        ("GET", ["parent"]) => Reply::new(200, row(desk.issue(issue.parent?), desk)),
        ("GET", ["sub_issues"]) => rows(desk.children(number)),
        ("GET", ["dependencies", "blocked_by"]) => rows(issue.blockers.iter().map(|it| desk.issue(*it)).collect()),
        ("GET", ["comments"]) => paged(call, desk, issue.comments.iter().map(comment_row).collect()),
        ("POST", ["comments"]) => unfit_comment(call).unwrap_or_else(|| {
            let id = format!("{number}{:04}", issue.comments.len());
            let comment = Comment { id, author: caller(call), body: call.body["body"].clone() };
            desk.change(number).comments.push(comment.clone());
            Reply::new(201, comment_row(&comment))
        }),
        ("PATCH", []) => match call.body["state"].as_str() {
            Some(state @ ("open" | "closed")) if !desk.is_barred(state) => {
                desk.change(number).state = state.to_owned();
                Reply::new(200, row(desk.issue(number), desk))
            }
            _ => invalid("state is invalid"),
        },
        ("POST", ["labels"]) => add_labels(call, desk, number),
        ("DELETE", ["labels", name]) => {
            let position = issue.labels.iter().position(|label| label.eq_ignore_ascii_case(name))?;
            desk.change(number).labels.remove(position);
            Reply::new(200, labels(desk.issue(number)).into())
        }
        _ => return None,
    })
}

fn invalid(why: &str) -> Reply {
    Reply::new(422, json!({"message": "Validation Failed", "errors": [{"code": "custom", "message": why}]}))
}

fn list(call: &Call, desk: &Desk) -> Reply {
    let state = call.param("state").unwrap_or("open");
    let is_known = |name: &str| ["state", "labels", "sort", "direction", "per_page", "page"].contains(&name);
    if !["open", "closed", "all"].contains(&state) || !call.query.iter().all(|(name, _)| is_known(name)) {
        return invalid("a parameter is invalid");
    }
    let wanted: Vec<_> = call.param("labels").into_iter().flat_map(|names| names.split(',')).collect();
    let has = |issue: &Issue, name: &str| issue.labels.iter().any(|label| label.eq_ignore_ascii_case(name));
    let found =
        desk.living().filter(|it| ["all", &it.state].contains(&state) && wanted.iter().all(|name| has(it, name)));
    let mut rows: Vec<_> = found.map(|issue| row(issue, desk)).collect();
    if call.param("direction") != Some("asc") {
        rows.reverse();
    }
    paged(call, desk, rows)
}

fn add_labels(call: &Call, desk: &mut Desk, number: usize) -> Reply {
    let Ok(names) = serde_json::from_value::<Vec<String>>(call.body["labels"].clone()) else {
        return invalid("labels must be a list of names");
    };
    if names.iter().any(|name| name.chars().count() > 50 || desk.is_barred(name)) {
        return invalid("the label is invalid");
    }
    let issue = desk.change(number);
    if names.is_empty() {
        issue.labels.clear();
    }
    for name in names {
        if !issue.labels.iter().any(|label| label.eq_ignore_ascii_case(&name)) {
            issue.labels.push(name);
        }
    }
    Reply::new(200, labels(issue).into())
}

fn unfit_comment(call: &Call) -> Option<Reply> {
    let length = call.body["body"].as_str().unwrap_or_default().trim().chars().count();
    (!(1..=COMMENT_CHARS_MAX).contains(&length)).then(|| invalid("Body is blank or too long"))
}

fn edit_comment(call: &Call, desk: &mut Desk, id: &str) -> Option<Reply> {
    let comment = desk.issues.iter_mut().flat_map(|issue| &mut issue.comments).find(|comment| comment.id == id)?;
    Some(unfit_comment(call).unwrap_or_else(|| {
        comment.body = call.body["body"].clone();
        Reply::new(200, comment_row(comment))
    }))
}

fn comment_row(comment: &Comment) -> Value {
    json!({"id": comment.id.parse::<u64>().unwrap(), "user": user(&comment.author), "body": comment.body})
}

fn labels(issue: &Issue) -> Vec<Value> {
    let names = issue.labels.iter().cloned().chain(issue.priority.map(|rank| format!("P{rank}")));
    names.map(|name| json!({"name": name, "color": "ededed"})).collect()
}

fn row(issue: &Issue, desk: &Desk) -> Value {
    let (children, repository_url) = (desk.children(issue.number), format!("https://api.github.example{REPO}"));
    let open_blockers = issue.blockers.iter().filter(|number| desk.issue(**number).state == "open").count();
    let mut row = json!({
        "id": (1_u64 << 32) + issue.number as u64,
        "number": issue.number,
        "title": issue.title,
        "body": Some(&issue.description).filter(|text| !text.is_empty()),
        "state": issue.state,
        "labels": labels(issue),
        "assignees": issue.assignee.iter().map(|login| user(login)).collect::<Vec<_>>(),
        "html_url": format!("https://github.example/acme/app/issues/{}", issue.number),
        "repository_url": repository_url,
        "created_at": issue.created_at().to_string(),
        "updated_at": issue.updated_at().to_string(),
        "comments": issue.comments.len(),
        "parent_issue_url": issue.parent.map(|number| format!("{repository_url}/issues/{number}")),
        "sub_issues_summary": {
            "total": children.len(),
            "completed": children.iter().filter(|child| child.state == "closed").count(),
        },
        "issue_dependencies_summary": {"blocked_by": open_blockers, "total_blocked_by": issue.blockers.len()},
    });
    if issue.is_pull_request {
        row["pull_request"] = json!({"url": format!("{repository_url}/pulls/{}", issue.number)});
    }
    row
}
