//! Turns each file that is dropped in a directory into an event, once it is whole.

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use conduit_adapters::webhook::OWN_DELIVERY_HEADER;
use conduit_flow::json::Document;
use conduit_flow::{DropBox, Flow, decode_text, sha256_hex};
use conduit_store::{millis, now};
use serde_json::json;
use tokio::task::block_in_place;

use super::lookout::Lookout;
use super::tray::{Claim, Fate, Tray};
use super::{Complaint, RETRY_INTERVAL, Source, SourceError};
use crate::Settings;
use crate::reply::Refusal;

/// The backstop for changes that are not reported, as on a network file system.
const SWEEP_INTERVAL: Duration = Duration::from_secs(10);
/// A file that is being written changes all the time.
const LOOK_INTERVAL_MIN: Duration = Duration::from_millis(50);
/// How long a writer may be silent without closing its file. Some changes are never followed by a close.
const OPEN_FILE_PATIENCE: Duration = Duration::from_secs(600);
const TEXT_EXTENSIONS: [&str; 4] = ["csv", "tsv", "txt", "json"];
/// What programs call a file that they will rename when it is whole.
const UNFINISHED_ENDINGS: &[&str] = &[".tmp", ".part", ".partial", ".filepart", ".crdownload", "~"];

/// The directory's real path. The error says why it cannot be used.
pub(crate) fn directory(flow: &Flow, it: &DropBox, home: &Path, settings: &Settings) -> Result<PathBuf, String> {
    let environment = &settings.environment;
    let named = it.dir.resolve(&flow.project_root, environment.get("HOME").as_deref().map(Path::new));
    let unusable = |why: &str| format!("flow {} cannot take files from {}: {why}", flow.name, named.display());
    let dir = named.canonicalize().ok().filter(|dir| dir.is_dir()).ok_or_else(|| unusable("create that directory"))?;
    let flows = settings.flows.iter().map(|(_, path)| path.as_path());
    let mut own = [flow.dir(), &flow.project_root].into_iter().chain(flows).flat_map(locations);
    let secrets = environment.secret_places(flow).into_iter().chain(environment.other_files(flow));
    let mut kept = settings.manifest.as_deref().into_iter().flat_map(locations).chain(secrets);
    let in_the_way = own
        .find(|path| path.starts_with(&dir))
        .or_else(|| kept.find(|path| *path == dir || path.parent() == Some(&dir)))
        .or_else(|| dir.starts_with(home).then(|| home.to_owned()));
    match in_the_way {
        Some(path) => Err(unusable(&format!(
            "every file there would be moved away, and Conduit needs {}; give `path` a directory of its own",
            path.display()
        ))),
        None => Ok(dir),
    }
}

/// Where `path` is and where it leads, which differ if it is a link.
fn locations(path: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let entry = || Some(std::path::absolute(path).ok()?.parent()?.canonicalize().ok()?.join(path.file_name()?));
    entry().into_iter().chain(path.canonicalize())
}

/// What changes when a file does.
type Fingerprint = (u64, u64, i64, i64);

struct Porter {
    source: Source,
    dir: PathBuf,
    tray: Tray,
    settle: Duration,
    deletes: bool,
    lookout: Arc<Lookout>,
    /// Since when each file has been as it is.
    seen: HashMap<OsString, (Fingerprint, Instant)>,
}

pub(super) async fn keep(source: Source, dir: PathBuf, lookout: Arc<Lookout>) {
    let rules = || source.routes.iter().filter_map(|(served, index)| served.flow.ingress[*index].drop_box());
    let (settle, deletes) = (rules().map(|it| it.settle).max().unwrap_or_default(), rules().all(|it| it.deletes));
    let mut porter = Porter { tray: Tray::new(&dir), source, dir, settle, deletes, lookout, seen: HashMap::new() };
    let mut complaint = Complaint::new(&porter.source.shared);
    loop {
        // Again each time, because a directory that has been replaced is no longer watched.
        block_in_place(|| porter.lookout.watch(&porter.dir));
        let round = porter.round().await;
        match complaint.check(format!("files in {} are not being taken", porter.dir.display()), round) {
            Some(pause) => _ = tokio::time::timeout(pause, porter.lookout.changed()).await,
            None => tokio::time::sleep(RETRY_INTERVAL).await,
        }
        tokio::time::sleep(LOOK_INTERVAL_MIN).await;
    }
}

impl Porter {
    /// Returns how long it is until another file could be whole. A file that cannot be moved holds up no other.
    async fn round(&mut self) -> Result<Duration, SourceError> {
        let (whole, pause) = block_in_place(|| self.look())?;
        let claimed: Vec<_> = block_in_place(|| whole.iter().map(|name| self.tray.claim(name)).collect());
        for claim in block_in_place(|| self.tray.claims())? {
            self.take(&claim).await?;
        }
        let failure = claimed.into_iter().filter_map(Result::err).find(|error| error.kind() != io::ErrorKind::NotFound);
        failure.map_or(Ok(pause), |error| Err(error.into()))
    }

    /// The files that are whole, in the order in which they were finished.
    fn look(&mut self) -> io::Result<(Vec<OsString>, Duration)> {
        let (before, mut whole, mut pause) = (std::mem::take(&mut self.seen), Vec::new(), SWEEP_INTERVAL);
        for entry in std::fs::read_dir(&self.dir)? {
            let entry = entry?;
            let name = entry.file_name();
            let Some(file) = entry.metadata().ok().filter(|it| it.is_file() && !is_unfinished(&name)) else { continue };
            let fingerprint = (file.ino(), file.len(), file.ctime(), file.ctime_nsec());
            let since = before.get(&name).filter(|(old, _)| *old == fingerprint).map_or(Instant::now(), |it| it.1);
            let is_old = now() - file.ctime() * 1000 > millis(OPEN_FILE_PATIENCE);
            let is_open = !is_old && self.lookout.is_open(&self.dir, &name, file.len());
            let needed = if is_open { self.settle.max(OPEN_FILE_PATIENCE) } else { self.settle };
            match needed.checked_sub(since.elapsed()) {
                Some(left) => pause = pause.min(left),
                None => whole.push((file.ctime(), file.ctime_nsec(), name.clone())),
            }
            self.seen.insert(name, (fingerprint, since));
        }
        whole.sort();
        Ok((whole.into_iter().map(|(.., name)| name).collect(), pause))
    }

    /// Whether a binding's `substrate` names this field of the body.
    fn is_asked_for(&self, field: &str) -> bool {
        let substrates = self.source.routes.iter().flat_map(|(served, index)| &served.flow.ingress[*index].substrate);
        substrates.flatten().any(|(_, path)| path.0 == ["body", field])
    }

    async fn take(&self, claim: &Claim) -> Result<(), SourceError> {
        let read = block_in_place(|| {
            let bytes = self.tray.read(claim)?;
            event_body(&claim.name, &bytes, |field| self.is_asked_for(field)).map(|body| (body, bytes))
        });
        let offered = match read {
            Ok((body, bytes)) => {
                self.source.offer(&[(OWN_DELIVERY_HEADER, claim.id.as_str().into())], &body, &bytes).await
            }
            Err(error) => Err(Refusal::Malformed(error.to_string())),
        };
        match offered {
            Ok(true) if self.deletes => self.tray.delete(claim)?,
            Ok(is_taken) => _ = self.tray.put_away(claim, if is_taken { Fate::Taken } else { Fate::Filtered })?,
            Err(Refusal::Malformed(why)) => {
                let folder = self.tray.put_away(claim, Fate::Refused)?;
                self.source.dismiss(&claim.id, &format!("{:?} was moved to {}: {why}", claim.name, folder.display()));
            }
            Err(refusal) => return Err(refusal.into()),
        }
        Ok(())
    }
}

fn is_unfinished(name: &OsStr) -> bool {
    let name = name.to_string_lossy().to_lowercase();
    name.starts_with('.') || name.starts_with("~$") || UNFINISHED_ENDINGS.iter().any(|ending| name.ends_with(ending))
}

/// A file that is not what its name says is refused, unless the flow has asked for the form that it does have.
fn event_body(name: &str, bytes: &[u8], is_asked_for: impl Fn(&str) -> bool) -> io::Result<String> {
    let extension = name.rsplit_once('.').map(|(_, extension)| extension.to_lowercase());
    let text = decode_text(bytes).ok().filter(|text| !text.contains('\0'));
    let should_be_text = extension.as_deref().is_some_and(|extension| TEXT_EXTENSIONS.contains(&extension));
    if text.is_none() && should_be_text && !is_asked_for("base64") {
        return Err(io::Error::other("it is not UTF-8 text; save it as UTF-8, or take `$.body.base64` in `substrate`"));
    }
    let document = match text.as_deref().filter(|_| extension.as_deref() == Some("json")).map(Document::parse) {
        Some(Ok(document)) => document.text(),
        Some(Err(error)) if !is_asked_for("text") => {
            return Err(io::Error::other(format!("{error}; correct it, or take `$.body.text` in `substrate`")));
        }
        _ => "null",
    };
    let base64 = text.is_none().then(|| BASE64_STANDARD.encode(bytes));
    let about = json!({
        "name": name, "extension": extension, "size": bytes.len(), "sha256": sha256_hex(bytes), "text": text, "base64": base64,
    });
    // Spliced in as text, so that its numbers keep their digits.
    let mut body = about.to_string();
    body.pop();
    body.extend([r#","json":"#, document, "}"]);
    Ok(body)
}
