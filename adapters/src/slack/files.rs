//! Uploads and downloads, both streamed.

use std::fs::File;
use std::io::{self, Read};
use std::time::Duration;

use conduit_store::{Attachment, OutgoingFile, Posted};
use reqwest::Url;
use reqwest::blocking::Response;
use reqwest::header::{CONTENT_TYPE, LOCATION};
use secrecy::ExposeSecret;
use serde_json::{Value, json};

use super::TOKEN_VARIABLE;
use super::api::{Result, Slack, SlackError, failure, field};
use super::messages::Post;
use super::render::fitted;

const TRANSFER_TIMEOUT: Duration = Duration::from_secs(900);
const REDIRECTS_MAX: usize = 3;

pub enum Share {
    Visible(Posted),
    NotYet,
    /// Slack knows no such file, as when an upload was never completed.
    NoSuchFile,
}

impl Slack {
    /// Gives Slack the bytes, and returns the file's id. Nobody sees anything yet, so this can be done twice.
    pub fn upload(&self, file: &OutgoingFile) -> Result<String> {
        const METHOD: &str = "files.getUploadURLExternal";
        let unreadable = |error| SlackError::Permanent(format!("cannot read {}: {error}", file.path.display()));
        let content = File::open(&file.path).map_err(unreadable)?;
        let length = content.metadata().map_err(unreadable)?.len().to_string();
        let reply = self.call(METHOD, &[("filename", &file.name), ("length", &length)])?;
        let request =
            self.client()?.post(field(&reply, METHOD, "upload_url")?).header(CONTENT_TYPE, "application/octet-stream");
        let sent = request.body(content).timeout(TRANSFER_TIMEOUT).send().and_then(Response::error_for_status);
        match sent {
            Ok(response) if response.status().is_success() => field(&reply, METHOD, "file_id"),
            Ok(response) => Err(SlackError::Permanent(format!("the upload was answered with {}", response.status()))),
            Err(error) => Err(failure("the upload", error)),
        }
    }

    /// Slack allows this once for each file, and shares it some time afterwards.
    pub fn share(&self, id: &str, file: &OutgoingFile, place: &Post, caption: &str, timeout: Duration) -> Result<()> {
        let (files, caption) = (json!([{ "id": id, "title": file.name }]).to_string(), fitted(caption));
        let mut form = vec![("files", files.as_str()), ("channel_id", place.channel)];
        form.extend(place.thread_ts.map(|ts| ("thread_ts", ts)));
        form.extend((!caption.is_empty()).then_some(("initial_comment", caption.as_str())));
        self.call_within("files.completeUploadExternal", &form, timeout).map(drop)
    }

    pub fn share_of(&self, id: &str, channel: &str) -> Result<Share> {
        let reply = match self.call("files.info", &[("file", id)]) {
            Err(error) if error.is("file_not_found") => return Ok(Share::NoSuchFile),
            reply => reply?,
        };
        let ts =
            ["public", "private"].into_iter().find_map(|kind| reply["file"]["shares"][kind][channel][0]["ts"].as_str());
        Ok(ts.map_or(Share::NotYet, |ts| Share::Visible(Posted { channel: channel.to_owned(), id: ts.to_owned() })))
    }

    pub fn find_file(&self, id: &str, place: &Post, oldest_secs: i64) -> Result<Option<Posted>> {
        let has_it = |message: &Value| {
            message["files"].as_array().is_some_and(|files| files.iter().any(|file| file["id"] == id))
        };
        self.find_where(place, oldest_secs, has_it)
    }

    pub fn download(&self, attachment: &Attachment) -> Result<impl Read + use<>> {
        let (url, size, mimetype) = match &attachment.url {
            Some(url) => (url.clone(), attachment.size, attachment.mimetype.clone()),
            // A file from another workspace arrives as a stub.
            None => {
                let file = self.call("files.info", &[("file", &attachment.id)])?["file"].take();
                (
                    field(&file, "files.info", "url_private_download")?,
                    file["size"].as_u64(),
                    file["mimetype"].as_str().map(str::to_owned),
                )
            }
        };
        let refused = |what: String| {
            SlackError::Permanent(format!(
                "Slack sent {what} instead of the file; check that {TOKEN_VARIABLE} is valid and has the scope files:read"
            ))
        };
        let response = self.follow(&url)?;
        let is_html =
            response.headers().get(CONTENT_TYPE).is_some_and(|kind| kind.as_bytes().starts_with(b"text/html"));
        let wrong_size = size.zip(response.content_length()).is_some_and(|(size, length)| size != length);
        match response.status() {
            status if status.is_server_error() || status.as_u16() == 429 => {
                Err(SlackError::Transient(format!("Slack answered {status}")))
            }
            status if !status.is_success() => Err(refused(status.to_string())),
            _ if is_html && (mimetype.as_deref() != Some("text/html") || wrong_size) => {
                Err(refused("a login page".to_owned()))
            }
            _ if wrong_size => Err(refused("something of another size".to_owned())),
            _ => Ok(Exact { response, left: size }),
        }
    }

    /// The token goes only to Slack's own hosts.
    fn follow(&self, url: &str) -> Result<Response> {
        let url = Url::parse(url).ok().filter(|url| self.trusts(url));
        let mut url = url.ok_or_else(|| SlackError::Permanent("the file is not kept by Slack".to_owned()))?;
        for _ in 0..=REDIRECTS_MAX {
            let request = self.client()?.get(url.clone()).timeout(TRANSFER_TIMEOUT);
            let request = if self.trusts(&url) { request.bearer_auth(self.token.expose_secret()) } else { request };
            let response = request.send().map_err(|error| failure("the download", error))?;
            let location = response.headers().get(LOCATION).filter(|_| response.status().is_redirection());
            match location.and_then(|location| url.join(location.to_str().ok()?).ok()) {
                Some(next) if next.scheme() == "https" || self.trusts(&next) => url = next,
                _ => return Ok(response),
            }
        }
        Err(SlackError::Permanent("the download was redirected too often".to_owned()))
    }
}

/// Fails unless exactly the announced number of bytes come.
struct Exact {
    response: Response,
    left: Option<u64>,
}

impl Read for Exact {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.response.read(buffer)?;
        match self.left.map(|left| left.checked_sub(count as u64)) {
            Some(None) => return Err(io::Error::other("more came than Slack had announced")),
            Some(Some(1..)) if count == 0 && !buffer.is_empty() => {
                return Err(io::Error::other("the download was cut short"));
            }
            left => self.left = left.flatten(),
        }
        Ok(count)
    }
}
