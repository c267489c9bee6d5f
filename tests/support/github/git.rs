//! The repository `acme/app`, served by the real `git http-backend` to whoever has a token.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::path::{Path, PathBuf};
use std::process::{Command, Output, Stdio};
use std::sync::{Arc, Mutex};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;

use super::app::Tokens;
use crate::support::http::{self, Request};

#[derive(Clone)]
pub struct Repository {
    /// Bare.
    pub dir: PathBuf,
    /// What `acme/app.git` is appended to.
    pub url: String,
    /// The path and the token of each.
    pub requests: Arc<Mutex<Vec<(String, String)>>>,
    /// The next pushes are answered with these statuses.
    pub push_failures: Arc<Mutex<Vec<u16>>>,
}

fn run(command: &mut Command, input: &[u8]) -> Output {
    command.env("GIT_CONFIG_GLOBAL", "/dev/null").stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = command.spawn().expect("git is installed");
    let mut stdin = child.stdin.take().unwrap();
    std::thread::scope(|scope| {
        scope.spawn(move || stdin.write_all(input));
        child.wait_with_output().unwrap()
    })
}

impl Repository {
    /// With a first commit on `main`, which has a `README.md`.
    pub fn serve(root: &Path, tokens: Tokens) -> Self {
        let dir = root.join("acme/app.git");
        std::fs::create_dir_all(&dir).unwrap();
        let mut repository = Self { dir, url: String::new(), requests: Arc::default(), push_failures: Arc::default() };
        repository.git(&["init", "--bare", "--initial-branch=main"]);
        repository.commit("main", &[("README.md", "An app.\n")]);
        let (served, root) = (repository.clone(), root.to_owned());
        repository.url = http::serve(move |stream| served.answer(stream, &root, &tokens));
        repository
    }

    fn try_git(&self, args: &[&str], input: &str) -> Option<String> {
        let mut command = Command::new("git");
        command.args(["-c", "user.name=Example", "-c", "user.email=example@example.com"]).args(args);
        let output = run(command.env("GIT_DIR", &self.dir), input.as_bytes());
        output.status.success().then(|| String::from_utf8(output.stdout).unwrap().trim_end().to_owned())
    }

    /// `None` if it fails.
    pub fn ask(&self, args: &[&str]) -> Option<String> {
        self.try_git(args, "")
    }

    #[track_caller]
    pub fn git(&self, args: &[&str]) -> String {
        self.ask(args).unwrap_or_else(|| panic!("git {args:?} failed"))
    }

    pub fn tip(&self, branch: &str) -> Option<String> {
        self.ask(&["rev-parse", "--verify", &format!("refs/heads/{branch}")])
    }

    pub fn file(&self, branch: &str, path: &str) -> Option<String> {
        self.ask(&["show", &format!("{branch}:{path}")])
    }

    /// As somebody else's push. A new branch starts from `main`. A text that starts with `#!` is executable, and one that
    /// starts with `-> ` is a link. `submodule SHA` is a submodule.
    pub fn commit(&self, branch: &str, files: &[(&str, &str)]) -> String {
        let parent = self.tip(branch).or(self.tip("main")).map(|sha| format!("from {sha}\n")).unwrap_or_default();
        let mut stream = format!(
            "commit refs/heads/{branch}\ncommitter Example <example@example.com> now\ndata 7\nChange\n{parent}"
        );
        for (path, text) in files {
            if let Some(sha) = text.strip_prefix("submodule ") {
                stream += &format!("M 160000 {sha} {path}\n");
                continue;
            }
            let file_mode = if text.starts_with("#!") { "755" } else { "644" };
            let (mode, text) = text.strip_prefix("-> ").map_or((file_mode, *text), |target| ("120000", target));
            stream += &format!("M {mode} inline {path}\ndata {}\n{text}\n", text.len());
        }
        self.try_git(&["fast-import", "--quiet", "--date-format=now"], &stream).unwrap();
        self.tip(branch).unwrap()
    }

    fn answer(&self, mut stream: TcpStream, root: &Path, tokens: &Tokens) -> Option<()> {
        let mut reader = BufReader::new(&stream);
        let mut request = Request::read(&mut reader)?;
        if request.header("transfer-encoding") == "chunked" {
            request.body = unchunk(&mut reader)?;
        }
        let login =
            request.header("authorization").strip_prefix("Basic ").and_then(|it| BASE64_STANDARD.decode(it).ok());
        let login = String::from_utf8(login.unwrap_or_default()).ok()?;
        let token = login.strip_prefix("x-access-token:").unwrap_or_default();
        self.requests.lock().unwrap().push((request.path.clone(), token.to_owned()));
        let is_push = request.method == "POST" && request.path.ends_with("/git-receive-pack");
        let reply = match is_push.then(|| self.push_failures.lock().unwrap().pop()).flatten() {
            _ if !tokens.admits(token) => b"Status: 401 X\r\nWWW-Authenticate: Basic realm=\"GitHub\"\r\n\r\n".to_vec(),
            Some(status) => format!("Status: {status} X\r\n\r\n").into_bytes(),
            None => backend(&request, root),
        };
        let reply =
            if reply.starts_with(b"Status: ") { reply[8..].to_vec() } else { [b"200 OK\r\n", &reply[..]].concat() };
        let (status, rest) = reply.split_at(reply.iter().position(|byte| *byte == b'\n')? + 1);
        stream.write_all(&[b"HTTP/1.1 ", status, b"Connection: close\r\n", rest].concat()).ok()
    }
}

fn backend(request: &Request, root: &Path) -> Vec<u8> {
    let (path, query) = request.path.split_once('?').unwrap_or((&request.path, ""));
    let mut command = Command::new("git");
    command.arg("http-backend").env("GIT_PROJECT_ROOT", root).envs([
        ("GIT_HTTP_EXPORT_ALL", "1"),
        ("REMOTE_USER", "x-access-token"),
        ("REQUEST_METHOD", &request.method),
        ("PATH_INFO", path),
        ("QUERY_STRING", query),
        ("CONTENT_TYPE", request.header("content-type")),
        ("HTTP_CONTENT_ENCODING", request.header("content-encoding")),
        ("HTTP_GIT_PROTOCOL", request.header("git-protocol")),
    ]);
    run(&mut command, &request.body).stdout
}

fn unchunk(reader: &mut BufReader<&TcpStream>) -> Option<Vec<u8>> {
    let mut body = Vec::new();
    loop {
        let size = usize::from_str_radix(&reader.lines().next()?.ok()?, 16).ok()?;
        let mut chunk = vec![0; size + 2];
        reader.read_exact(&mut chunk).ok()?;
        if size == 0 {
            return Some(body);
        }
        body.extend(&chunk[..size]);
    }
}
