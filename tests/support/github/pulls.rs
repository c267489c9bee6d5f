//! Pull requests, checks and statuses, over a real repository.

use std::sync::{Arc, Mutex, MutexGuard};

use serde_json::{Value, json};

use super::git::Repository;
use super::{GitHub, REPO, paged};
use crate::support::World;
use crate::support::trackers::{Call, Desk, FakeTracker, Issue, Mishap, Reply};

#[derive(Clone, Debug, Default)]
pub struct Pull {
    pub number: usize,
    pub title: String,
    pub body: String,
    /// A fork's is in the same repository here, as its commits are on GitHub.
    pub branch: String,
    pub base: String,
    pub fork: Option<String>,
    pub is_draft: bool,
    pub is_closed: bool,
    /// The head, the method and the new commit.
    pub merged: Option<(String, String, String)>,
    /// As GraphQL names it.
    pub review: Option<&'static str>,
    /// For so many more readings, `mergeable` is null.
    pub computing: u32,
}

#[derive(Default)]
pub struct Ledger {
    pub pulls: Vec<Pull>,
    /// Each with its commit, oldest first.
    pub statuses: Vec<(String, Value)>,
    /// The name and the conclusion of each, which every commit has. `None` is in progress.
    pub check_runs: Vec<(&'static str, Option<&'static str>)>,
    /// The conclusion of each suite that has no check run. `None` is queued.
    pub check_suites: Vec<Option<&'static str>>,
    /// Somebody pushes to the branch just before the next merge is tried.
    pub races_merge: bool,
}

#[derive(Clone)]
pub struct FakeForge {
    pub github: GitHub,
    pub repository: Repository,
    ledger: Arc<Mutex<Ledger>>,
}

fn invalid(why: &str) -> Reply {
    Reply::new(422, json!({"message": "Validation Failed", "errors": [{"code": "custom", "message": why}]}))
}

impl FakeForge {
    pub fn start(world: &mut World) -> Self {
        let github = GitHub::start(world);
        Self::beside(world, github)
    }

    /// For a GitHub that is the tracker too.
    pub fn beside(world: &World, github: GitHub) -> Self {
        let repository = Repository::serve(&world.path("forge"), github.tokens.clone());
        let forge = Self { github, repository, ledger: Arc::default() };
        let served = forge.clone();
        forge.github.extend(move |call, desk| served.answer(call, desk));
        forge
    }

    /// A top-level `forge` block, with more `keys`.
    pub fn block(&self, keys: &str) -> String {
        let (api, git) = (&self.github.url, &self.repository.url);
        format!("forge: {{kind: github, repo: acme/app, api_url: '{api}', git_url: '{git}', {keys}}}\n")
    }

    pub fn ledger(&self) -> MutexGuard<'_, Ledger> {
        self.ledger.lock().unwrap()
    }

    pub fn pulls(&self) -> Vec<Pull> {
        self.ledger().pulls.clone()
    }

    pub fn change(&self, number: usize, change: impl FnOnce(&mut Pull)) {
        change(self.ledger().pulls.iter_mut().find(|pull| pull.number == number).unwrap());
    }

    /// As somebody else would, into `main`. Returns its number.
    pub fn open(&self, branch: &str, fork: Option<&str>) -> usize {
        let (branch, fork) = (branch.to_owned(), fork.map(str::to_owned));
        self.add(
            &mut self.github.desk(),
            Pull { title: "Theirs".into(), branch, fork, base: "main".into(), ..Pull::default() },
        )
    }

    /// The payload of a `pull_request` webhook.
    pub fn event(&self, number: usize, action: &str) -> Value {
        let pull = self.pulls().into_iter().find(|pull| pull.number == number).unwrap();
        json!({"action": action, "number": number, "pull_request": self.row(&pull), "repository": {"full_name": "acme/app"}})
    }

    /// `context state`, oldest first.
    pub fn statuses(&self, sha: &str) -> Vec<String> {
        let line = |status: &Value| ["context", "state"].map(|key| status[key].as_str().unwrap()).join(" ");
        self.ledger().statuses.iter().filter(|(of, _)| of == sha).map(|(_, status)| line(status)).collect()
    }

    /// Those that [`Call::is`] the pattern.
    pub fn calls(&self, pattern: &str) -> Vec<Call> {
        self.github.desk().calls.iter().filter(|call| call.is(pattern)).cloned().collect()
    }

    /// Once, at the next such call.
    pub fn upset(&self, pattern: &str, mishap: Mishap) {
        self.github.desk().mishaps.push((pattern.to_owned(), mishap));
    }

    fn add(&self, desk: &mut Desk, pull: Pull) -> usize {
        let number = desk.add(Issue { state: "open".into(), is_pull_request: true, ..Issue::default() });
        self.ledger().pulls.push(Pull { number, ..pull });
        number
    }

    fn head(&self, pull: &Pull) -> String {
        pull.merged.as_ref().map(|it| it.0.clone()).or_else(|| self.repository.tip(&pull.branch)).unwrap_or_default()
    }

    fn merged_tree(&self, pull: &Pull) -> Option<String> {
        self.repository.ask(&["merge-tree", "--write-tree", &pull.base, &self.head(pull)])
    }

    fn row(&self, pull: &Pull) -> Value {
        let side = |name, sha, repo: &str| json!({"ref": name, "sha": sha, "repo": {"full_name": repo, "default_branch": "main"}});
        json!({
            "number": pull.number, "html_url": format!("https://github.example/acme/app/pull/{}", pull.number),
            "state": if pull.is_closed { "closed" } else { "open" }, "draft": pull.is_draft, "title": pull.title,
            "body": pull.body, "merge_commit_sha": pull.merged.as_ref().map_or("f".repeat(40), |it| it.2.clone()),
            "head": side(&pull.branch, self.head(pull), pull.fork.as_deref().unwrap_or("acme/app")),
            "base": side(&pull.base, self.repository.tip(&pull.base).unwrap(), "acme/app"),
        })
    }

    fn answer(&self, call: &Call, desk: &mut Desk) -> Option<Reply> {
        let find = |number: &str| self.pulls().into_iter().find(|pull| pull.number.to_string() == number);
        if call.path == "/graphql" && call.is("reviewDecision") {
            let variables = &call.body["variables"];
            let pull = find(&variables["number"].to_string())
                .filter(|_| variables["owner"] == "acme" && variables["name"] == "app")?;
            return Some(Reply::new(
                200,
                json!({"data": {"repository": {"pullRequest": {"reviewDecision": pull.review}}}}),
            ));
        }
        let segments = call.segments(REPO)?;
        Some(match (&*call.method, &Vec::from_iter(segments.iter().map(String::as_str))[..]) {
            ("GET", ["pulls"]) => {
                // Like GitHub, it drops a filter that names no owner. A fork may have the same owner.
                let wanted = call.param("head").and_then(|head| head.strip_prefix("acme:"));
                let is_listed = |pull: &&Pull| !pull.is_closed && wanted.is_none_or(|branch| pull.branch == branch);
                paged(call, desk, self.pulls().iter().filter(is_listed).map(|pull| self.row(pull)).collect())
            }
            ("POST", ["pulls"]) => self.create(call, desk),
            ("GET", ["pulls", number]) => {
                let pull = find(number)?;
                self.change(pull.number, |pull| pull.computing = pull.computing.saturating_sub(1));
                let mut row = self.row(&pull);
                row["merged"] = pull.merged.is_some().into();
                row["mergeable"] =
                    (pull.computing == 0 && !pull.is_closed).then(|| self.merged_tree(&pull).is_some()).into();
                Reply::new(200, row)
            }
            ("PUT", ["pulls", number, "merge"]) => self.merge(&find(number)?, call, desk),
            ("GET", ["commits", _, "check-runs"]) => {
                let row = |(name, conclusion): &(&str, Option<&str>)| json!({"name": name, "status": conclusion.map_or("in_progress", |_| "completed"), "conclusion": conclusion});
                wrapped(call, desk, "check_runs", self.ledger().check_runs.iter().map(row).collect())
            }
            ("GET", ["commits", _, "check-suites"]) => {
                let row = |conclusion: &Option<&str>| json!({"app": {"name": "CI"}, "status": conclusion.map_or("queued", |_| "completed"), "conclusion": conclusion});
                wrapped(call, desk, "check_suites", self.ledger().check_suites.iter().map(row).collect())
            }
            ("GET", ["commits", sha, "status"]) => {
                let mut latest: Vec<Value> = Vec::new();
                for (_, status) in self.ledger().statuses.iter().filter(|(of, _)| of == sha) {
                    latest.retain(|known| known["context"] != status["context"]);
                    latest.push(status.clone());
                }
                let is_green = !latest.is_empty() && latest.iter().all(|status| status["state"] == "success");
                let mut reply = wrapped(call, desk, "statuses", latest);
                reply.body["state"] = if is_green { "success" } else { "pending" }.into();
                reply
            }
            ("POST", ["statuses", sha]) => self.set_status(sha, &call.body),
            ("GET", ["git", "ref", "heads", name @ ..]) => {
                Reply::new(200, json!({"object": {"sha": self.repository.tip(&name.join("/"))?}}))
            }
            ("DELETE", ["git", "refs", "heads", name @ ..]) => {
                let deleted = self.repository.ask(&["branch", "-D", &name.join("/")]);
                deleted.map_or(invalid("Reference does not exist"), |_| Reply::new(204, Value::Null))
            }
            _ => return None,
        })
    }

    fn create(&self, call: &Call, desk: &mut Desk) -> Reply {
        let [title, body, branch, base] =
            ["title", "body", "head", "base"].map(|key| call.body[key].as_str().unwrap_or_default().to_owned());
        let is_same =
            |pull: &Pull| !pull.is_closed && pull.fork.is_none() && pull.branch == branch && pull.base == base;
        let ahead = self.repository.ask(&["rev-list", "--count", &format!("refs/heads/{base}..refs/heads/{branch}")]);
        if !(1..=256).contains(&title.chars().count()) || ahead.is_none() {
            return invalid("a field is invalid");
        } else if ahead.as_deref() == Some("0") {
            return invalid(&format!("No commits between {base} and {branch}"));
        } else if self.pulls().iter().any(is_same) {
            return invalid(&format!("A pull request already exists for acme:{branch}."));
        }
        let pull = Pull { title, body, branch, base, is_draft: call.body["draft"] == true, ..Pull::default() };
        Reply::new(201, self.row(&Pull { number: self.add(desk, pull.clone()), ..pull }))
    }

    fn merge(&self, pull: &Pull, call: &Call, desk: &mut Desk) -> Reply {
        if std::mem::take(&mut self.ledger().races_merge) {
            self.repository.commit(&pull.branch, &[("late.txt", "unverified")]);
        }
        let (head, method) = (self.head(pull), call.body["merge_method"].as_str().unwrap_or("merge"));
        let Some(tree) = self.merged_tree(pull).filter(|_| !pull.is_closed && !pull.is_draft) else {
            return Reply::saying(405, "Pull Request is not mergeable");
        };
        if !["merge", "squash", "rebase"].contains(&method) {
            return invalid("merge_method is invalid");
        } else if call.body["sha"].as_str().is_some_and(|sha| sha != head) {
            return Reply::saying(409, "Head branch was modified. Review and try the merge again.");
        }
        let mut args = vec!["commit-tree", &tree, "-m", &pull.title, "-p", &pull.base];
        args.extend(["-p", &head].into_iter().filter(|_| method == "merge"));
        let commit = self.repository.git(&args);
        self.repository.git(&["update-ref", &format!("refs/heads/{}", pull.base), &commit]);
        self.change(pull.number, |pull| {
            (pull.is_closed, pull.merged) = (true, Some((head, method.into(), commit.clone())))
        });
        desk.change(pull.number).state = "closed".to_owned();
        Reply::new(200, json!({"merged": true, "sha": commit, "message": "Pull Request successfully merged"}))
    }

    fn set_status(&self, sha: &str, status: &Value) -> Reply {
        let text = status["description"].as_str().unwrap_or_default();
        let is_fit = ["pending", "success", "failure", "error"].iter().any(|state| status["state"] == *state)
            && text.chars().count() <= 140
            && text.chars().all(|c| c.len_utf8() < 4);
        if !is_fit || self.repository.ask(&["cat-file", "-e", sha]).is_none() {
            return invalid("a field is invalid");
        }
        self.ledger().statuses.push((sha.to_owned(), status.clone()));
        Reply::new(201, status.clone())
    }
}

fn wrapped(call: &Call, desk: &Desk, field: &str, rows: Vec<Value>) -> Reply {
    let (total, page) = (rows.len(), paged(call, desk, rows));
    Reply { body: json!({"total_count": total, field: page.body}), ..page }
}
