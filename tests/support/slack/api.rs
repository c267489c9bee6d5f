//! The Web API, uploads and downloads.

use std::collections::{HashMap, HashSet};
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use super::{APP_TOKEN, BOT, BOT_TOKEN, BUILDS, DIRECT, File, Message, OPS, State, TEAM};

/// Slack may return fewer than were asked for.
const PAGE_SIZE: usize = 2;
const CHANNELS: [(&str, &str); 4] = [("general", "C0GENERAL"), ("ops", OPS), ("builds", BUILDS), ("conduit", BUILDS)];
/// Slack allows about one post a second in a channel, and short bursts.
const POSTS_IN_A_WINDOW: (usize, Duration) = (7, Duration::from_secs(3));

type Reply = (&'static str, &'static str, Vec<u8>);
type Outcome = Result<Value, &'static str>;

pub struct Request<'a> {
    pub method: &'a str,
    /// The last part of the path.
    pub name: &'a str,
    pub token: &'a str,
    pub content_type: &'a str,
    pub body: Vec<u8>,
}

struct Form(HashMap<String, String>);

impl Form {
    fn of(request: &Request) -> Self {
        Self(form_urlencoded::parse(&request.body).into_owned().collect())
    }

    fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str).filter(|value| !value.is_empty())
    }

    fn need(&self, name: &str) -> Result<&str, &'static str> {
        self.get(name).ok_or("invalid_arguments")
    }

    fn json(&self, name: &str) -> Outcome {
        serde_json::from_str(self.get(name).unwrap_or("null")).map_err(|_| "invalid_arguments")
    }

    /// Only posting takes a name.
    fn channel(&self, key: &str, by_name: bool) -> Result<String, &'static str> {
        let given = self.need(key)?;
        let known =
            CHANNELS.iter().find(|(name, id)| *id == given || (by_name && given.strip_prefix('#') == Some(name)));
        match known.map(|(_, id)| *id).or((given == DIRECT).then_some(DIRECT)).ok_or("channel_not_found")? {
            "C0GENERAL" => Err("not_in_channel"),
            id => Ok(id.to_owned()),
        }
    }
}

pub fn refusal(error: &str) -> Reply {
    let status = if error == "ratelimited" { "429 Too Many Requests\r\nRetry-After: 1" } else { "200 OK" };
    (status, "application/json", json!({ "ok": false, "error": error }).to_string().into())
}

impl State {
    pub(super) fn serve(&mut self, request: &Request) -> Reply {
        let token = if request.method == "apps.connections.open" { APP_TOKEN } else { BOT_TOKEN };
        match (request.method, self.files.get_mut(request.name)) {
            ("upload", Some(file)) if file.length == request.body.len() => {
                file.bytes = request.body.clone();
                ("200 OK", "text/plain", b"OK".into())
            }
            ("download", Some(file)) if request.token == token && !self.lacks_files_read => {
                ("200 OK", "text/plain", file.bytes.clone())
            }
            ("download", _) => ("200 OK", "text/html; charset=utf-8", b"<html>Sign in</html>".into()),
            ("upload", _) => ("400 Bad Request", "text/plain", Vec::new()),
            _ if request.token != token => refusal("invalid_auth"),
            _ if request.content_type != "application/x-www-form-urlencoded" => refusal("invalid_arguments"),
            _ => self.call(request.method, &Form::of(request)).map_or_else(refusal, |mut reply| {
                reply["ok"] = json!(true);
                ("200 OK", "application/json", reply.to_string().into())
            }),
        }
    }

    pub(super) fn chatter(&mut self, request: &Request) {
        let thread_ts = Form::of(request).get("thread_ts").map(str::to_owned);
        let message = Message {
            channel: BUILDS.into(),
            thread_ts,
            user: "UCHATTY".into(),
            text: "chatter".into(),
            ..Default::default()
        };
        (0..PAGE_SIZE).for_each(|_| _ = self.add(message.clone()));
    }

    fn call(&mut self, method: &str, form: &Form) -> Outcome {
        match method {
            "auth.test" => Ok(json!({ "user_id": BOT, "team_id": TEAM, "bot_id": "B0BOT" })),
            "apps.connections.open" => {
                Ok(json!({ "url": format!("{}/link/?ticket={}", self.socket_url, self.calls.len()) }))
            }
            "chat.postMessage" => self.post(form),
            "chat.update" => {
                let (channel, blocks) = (form.channel("channel", false)?, checked(form.json("blocks")?)?);
                let text = form.get("text").filter(|text| text.chars().count() <= 4000).ok_or("msg_too_long")?;
                let message =
                    self.messages.iter_mut().find(|it| it.channel == channel && Some(it.ts.as_str()) == form.get("ts"));
                let message = message.ok_or("message_not_found")?;
                (message.text, message.blocks) = (text.to_owned(), blocks);
                Ok(json!({}))
            }
            "chat.postEphemeral" => {
                form.channel("channel", false)?;
                self.whispers.push(format!("{}: {}", form.need("user")?, form.need("text")?));
                Ok(json!({}))
            }
            "conversations.list" => {
                Ok(page("channels", CHANNELS.map(|(name, id)| json!({ "name": name, "id": id })).into(), form))
            }
            "conversations.info" => Ok(
                json!({ "channel": { "is_member": form.channel("channel", false).is_ok(), "is_ext_shared": false } }),
            ),
            "conversations.history" | "conversations.replies" => self.history(form, method == "conversations.replies"),
            "files.getUploadURLExternal" => {
                let length =
                    form.need("length")?.parse().ok().filter(|length| *length > 0).ok_or("invalid_arguments")?;
                let id = format!("F{}", self.files.len());
                self.files
                    .insert(id.clone(), File { name: form.need("filename")?.into(), length, ..Default::default() });
                Ok(json!({ "upload_url": format!("{}/upload/{id}", self.base_url), "file_id": id }))
            }
            "files.completeUploadExternal" => self.complete(form),
            "files.info" => self.file_info(form.need("file")?),
            _ => Err("unknown_method"),
        }
    }

    fn placed(&self, form: &Form, channel: String) -> Result<Message, &'static str> {
        let thread_ts = form.get("thread_ts").map(str::to_owned);
        let is_root =
            |it: &Message| it.channel == channel && Some(&it.ts) == thread_ts.as_ref() && it.thread_ts.is_none();
        if thread_ts.is_some() && !self.messages.iter().any(is_root) {
            return Err("thread_not_found");
        }
        Ok(Message { channel, thread_ts, user: BOT.into(), ..Default::default() })
    }

    fn post(&mut self, form: &Form) -> Outcome {
        let placed = self.placed(form, form.channel("channel", true)?)?;
        let recent = self.post_times.entry(placed.channel.clone()).or_default();
        recent.retain(|at| at.elapsed() < POSTS_IN_A_WINDOW.1);
        if recent.len() >= POSTS_IN_A_WINDOW.0 {
            self.throttled += 1;
            return Err("ratelimited");
        }
        recent.push(Instant::now());
        let metadata = if self.drops_metadata { Value::Null } else { form.json("metadata")? };
        let posted = self.add(Message {
            text: form.need("text")?.into(),
            blocks: checked(form.json("blocks")?)?,
            metadata,
            ..placed
        });
        Ok(json!({ "channel": posted.channel, "ts": posted.ts }))
    }

    fn history(&self, form: &Form, of_thread: bool) -> Outcome {
        let (channel, root) = (form.channel("channel", false)?, of_thread.then(|| form.need("ts")).transpose()?);
        let oldest: f64 = form.get("oldest").unwrap_or("0").parse().map_err(|_| "invalid_ts_oldest")?;
        let listed = |it: &&Message| {
            let is_new = it.thread_ts.as_deref() == root && it.ts.parse::<f64>().unwrap() > oldest;
            it.channel == channel && (is_new || Some(it.ts.as_str()) == root)
        };
        let show = |message: &Message| {
            let mut shown = message.json();
            shown["reply_count"] =
                json!(self.messages.iter().filter(|it| it.thread_ts.as_ref() == Some(&message.ts)).count());
            shown["metadata"] = json!(form.get("include_all_metadata").map(|_| &message.metadata));
            shown
        };
        let mut found: Vec<Value> = self.messages.iter().filter(listed).map(show).collect();
        if !of_thread {
            found.reverse();
        }
        Ok(page("messages", found, form))
    }

    fn complete(&mut self, form: &Form) -> Outcome {
        let (placed, id) =
            (self.placed(form, form.channel("channel_id", false)?)?, form.json("files")?[0]["id"].take());
        let file = self
            .files
            .get_mut(id.as_str().unwrap_or_default())
            .filter(|file| !file.bytes.is_empty())
            .ok_or("file_not_found")?;
        if std::mem::replace(&mut file.completed, true) {
            return Err("file_update_failed");
        }
        let text = form.get("initial_comment").unwrap_or_default().into();
        file.unshared = Some((Message { text, files: vec![json!({ "id": id })], ..placed }, self.share_lag));
        self.file_info(id.as_str().unwrap()).map(|_| json!({ "files": [{ "id": id }] }))
    }

    fn file_info(&mut self, id: &str) -> Outcome {
        let file = self.files.get_mut(id).filter(|file| file.completed).ok_or("file_not_found")?;
        let mut info = json!({ "id": id, "size": file.length, "url_private_download": format!("{}/download/{id}", self.base_url) });
        match file.unshared.take() {
            Some((message, 0)) => _ = self.add(message),
            Some((message, looks)) => file.unshared = Some((message, looks - 1)),
            None => {}
        }
        if let Some(shown) = self.messages.iter().find(|message| message.files.iter().any(|file| file["id"] == id)) {
            info["shares"]["public"][&shown.channel] = json!([{ "ts": shown.ts }]);
        }
        Ok(json!({ "file": info }))
    }
}

fn checked(blocks: Value) -> Outcome {
    let within = |text: &Value, max| text.as_str().is_some_and(|text| (1..=max).contains(&text.chars().count()));
    let is_valid = |block: &Value| {
        let elements = block["elements"].as_array().cloned().unwrap_or_default();
        let is_button =
            |it: &Value| within(&it["text"]["text"], 75) && within(&it["value"], 2000) && within(&it["action_id"], 255);
        let distinct = elements.iter().map(|it| it["action_id"].to_string()).collect::<HashSet<_>>().len();
        match block["type"].as_str() {
            Some("section") => within(&block["text"]["text"], 3000),
            Some("context") => {
                (1..=10).contains(&elements.len()) && elements.iter().all(|it| within(&it["text"], 3000))
            }
            Some("actions") => {
                (1..=25).contains(&elements.len()) && distinct == elements.len() && elements.iter().all(is_button)
            }
            _ => false,
        }
    };
    match blocks.as_array() {
        _ if blocks.to_string().chars().count() > 13_200 => Err("msg_blocks_too_long"),
        Some(all) if all.len() > 50 || !all.iter().all(is_valid) => Err("invalid_blocks"),
        _ => Ok(blocks),
    }
}

fn page(list: &str, items: Vec<Value>, form: &Form) -> Value {
    let start: usize = form.get("cursor").map_or(0, |cursor| cursor.parse().unwrap());
    let end = items.len().min(start + PAGE_SIZE);
    let next_cursor = if end < items.len() { end.to_string() } else { String::new() };
    json!({ list: items[start..end], "response_metadata": { "next_cursor": next_cursor } })
}
