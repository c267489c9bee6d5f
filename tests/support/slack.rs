//! A Slack with one channel, which refuses what Slack refuses and can be told to fail.

use std::collections::{HashMap, VecDeque};
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex, MutexGuard};

use serde_json::{Value, json};

use super::{World, wait_for};

const TOKEN: &str = "xoxb-for-tests";
const CHANNEL_ID: &str = "C0123";
const CHANNEL_NAME: &str = "builds";
/// Slack may return fewer than were asked for.
const PAGE_SIZE: usize = 2;

pub const EGRESS: &str = "  egress: [{type: slack, target: '#builds'}]\n";

#[derive(Clone, Copy)]
pub enum Fault {
    /// Lets one call through, to aim the next fault at a later one.
    None,
    Answer(&'static str),
    Throttle,
    DropBefore,
    /// Carries the call out, lets others talk before and after it, and never answers.
    DropAfter,
    /// Carries the call out, and leaves the caller waiting.
    HangAfter,
}

#[derive(Clone, Debug)]
pub struct Message {
    pub ts: String,
    pub thread_ts: Option<String>,
    pub text: String,
    metadata: Value,
}

#[derive(Default)]
pub struct State {
    messages: Vec<Message>,
    pub calls: Vec<String>,
    faults: HashMap<String, VecDeque<Fault>>,
    hung: Vec<TcpStream>,
}

#[derive(Clone, Default)]
pub struct Slack(Arc<Mutex<State>>);

type Form = HashMap<String, String>;

impl Slack {
    pub fn start(world: &mut World) -> Self {
        let socket = TcpListener::bind("127.0.0.1:0").unwrap();
        world.set_env("SLACK_API_BASE_URL", &format!("http://{}", socket.local_addr().unwrap()));
        world.set_env("SLACK_BOT_TOKEN", TOKEN);
        world.set_env("SLACK_FETCH_TIMEOUT_MS", "1000");
        let slack = Self::default();
        let served = slack.clone();
        std::thread::spawn(move || socket.incoming().flatten().for_each(|stream| _ = served.answer(stream)));
        slack
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap()
    }

    pub fn fail(&self, method: &str, faults: &[Fault]) {
        self.state().faults.entry(method.to_owned()).or_default().extend(faults);
    }

    /// Those that Conduit has posted.
    pub fn messages(&self) -> Vec<Message> {
        self.state().messages.iter().filter(|message| !message.metadata.is_null()).cloned().collect()
    }

    pub fn saying(&self, text: &str) -> Vec<Message> {
        self.messages().into_iter().filter(|message| message.text.contains(text)).collect()
    }

    #[track_caller]
    pub fn await_message(&self, text: &str) -> Message {
        wait_for(text, || self.saying(text).pop())
    }

    fn answer(&self, mut stream: TcpStream) -> Option<()> {
        let mut reader = BufReader::new(&stream);
        let head: Vec<String> =
            reader.by_ref().lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
        let header = |name: &str| head.iter().find_map(|line| line.strip_prefix(name)).unwrap_or_default();
        let mut body = vec![0; header("content-length: ").parse().ok()?];
        reader.read_exact(&mut body).ok()?;
        let method = head[0].strip_prefix("POST /api/")?.split(' ').next()?;

        let mut state = self.state();
        state.calls.push(method.to_owned());
        let fault = state.faults.get_mut(method).and_then(VecDeque::pop_front).unwrap_or(Fault::None);
        let form: Form = form_urlencoded::parse(&body).into_owned().collect();
        let result = match fault {
            _ if header("authorization: Bearer ") != TOKEN => Err("invalid_auth"),
            _ if header("content-type: ") != "application/x-www-form-urlencoded" => Err("invalid_arguments"),
            Fault::None => state.call(method, &form),
            Fault::Answer(error) => Err(error),
            Fault::Throttle => Err("ratelimited"),
            Fault::DropBefore => return None,
            Fault::DropAfter => {
                state.chatter(&form);
                state.call(method, &form).unwrap();
                state.chatter(&form);
                return None;
            }
            Fault::HangAfter => {
                state.call(method, &form).unwrap();
                state.hung.push(stream);
                return None;
            }
        };
        let status = if result == Err("ratelimited") { "429 Too Many Requests\r\nRetry-After: 1" } else { "200 OK" };
        let mut reply = result.clone().unwrap_or_else(|error| json!({ "error": error }));
        reply["ok"] = result.is_ok().into();
        write!(stream, "HTTP/1.1 {status}\r\nContent-Type: application/json\r\nConnection: close\r\n\r\n{reply}").ok()
    }
}

impl State {
    fn add(&mut self, form: &Form, text: &str, metadata: Value) -> String {
        let ts = format!("{}.{:06}", std::time::UNIX_EPOCH.elapsed().unwrap().as_secs(), self.messages.len());
        self.messages.push(Message {
            ts: ts.clone(),
            thread_ts: form.get("thread_ts").cloned(),
            text: text.into(),
            metadata,
        });
        ts
    }

    fn chatter(&mut self, form: &Form) {
        (0..PAGE_SIZE).for_each(|_| _ = self.add(form, "chatter", Value::Null));
    }

    fn call(&mut self, method: &str, form: &Form) -> Result<Value, &'static str> {
        let field = |name: &str| form.get(name).map(String::as_str).filter(|value| !value.is_empty());
        let by_name = method == "chat.postMessage" && field("channel") == Some(&format!("#{CHANNEL_NAME}"));
        if method != "conversations.list" && field("channel") != Some(CHANNEL_ID) && !by_name {
            return Err("channel_not_found");
        }
        match method {
            "chat.postMessage" => {
                let metadata =
                    serde_json::from_str(field("metadata").unwrap_or("{}")).map_err(|_| "invalid_metadata_format")?;
                Ok(json!({ "channel": CHANNEL_ID, "ts": self.add(form, field("text").ok_or("no_text")?, metadata) }))
            }
            "chat.update" => {
                let text = field("text").filter(|text| text.chars().count() <= 4000).ok_or("msg_too_long")?;
                let message = self.messages.iter_mut().find(|message| Some(message.ts.as_str()) == field("ts"));
                message.ok_or("message_not_found")?.text = text.to_owned();
                Ok(json!({}))
            }
            "conversations.list" => {
                let channels = ["general", "random", CHANNEL_NAME]
                    .map(|name| json!({ "name": name, "id": if name == CHANNEL_NAME { CHANNEL_ID } else { "C0999" } }));
                Ok(page("channels", channels.into(), field("cursor")))
            }
            "conversations.history" | "conversations.replies" => {
                let thread = if method == "conversations.replies" {
                    Some(field("ts").ok_or("invalid_arguments")?)
                } else {
                    None
                };
                let oldest: f64 = field("oldest").unwrap_or("0").parse().map_err(|_| "invalid_ts_oldest")?;
                let show = |message: &Message| {
                    let metadata = field("include_all_metadata").map(|_| &message.metadata);
                    json!({ "ts": message.ts, "text": message.text, "metadata": metadata })
                };
                let listed =
                    |it: &&Message| it.thread_ts.as_deref() == thread && it.ts.parse::<f64>().unwrap() > oldest;
                let mut found: Vec<Value> = self.messages.iter().filter(listed).map(show).collect();
                if thread.is_none() {
                    found.reverse();
                }
                Ok(page("messages", found, field("cursor")))
            }
            _ => Err("unknown_method"),
        }
    }
}

fn page(list: &str, items: Vec<Value>, cursor: Option<&str>) -> Value {
    let start: usize = cursor.map_or(0, |cursor| cursor.parse().unwrap());
    let end = items.len().min(start + PAGE_SIZE);
    let next_cursor = if end < items.len() { end.to_string() } else { String::new() };
    json!({ list: items[start..end], "response_metadata": { "next_cursor": next_cursor } })
}
