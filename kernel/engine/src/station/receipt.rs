//! A reply, kept from the moment that it arrives. If the kernel dies or the card is held before the result is stored,
//! the next try reads this instead of paying again.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::path::{Path, PathBuf};

use conduit_flow::StationId;
use conduit_store::{Call, CardId};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::agent::transcript;
use crate::services::Reply;

/// A line of JSON for the header, one for the reply and the sizes of its images, and then the images.
pub(super) struct Receipt {
    pub header: Header,
    pub reply: Reply,
}

/// Enough to book the call.
#[derive(Serialize, Deserialize)]
pub(crate) struct Header {
    pub call: Call,
    pub card: CardId,
    pub station: StationId,
}

fn next_line<T: DeserializeOwned>(file: &mut impl BufRead) -> Option<T> {
    serde_json::from_str(&file.lines().next()?.ok()?).ok()
}

impl Header {
    pub fn all_in(dir: &Path) -> Vec<Self> {
        let in_file = |path: PathBuf| -> Vec<Self> {
            if path.extension().is_some_and(|extension| extension == transcript::EXTENSION) {
                return transcript::calls(&path).collect();
            }
            File::open(path).ok().and_then(|file| next_line(&mut BufReader::new(file))).into_iter().collect()
        };
        fs::read_dir(dir).into_iter().flatten().flatten().flat_map(|entry| in_file(entry.path())).collect()
    }
}

impl Receipt {
    pub fn save(&self, path: &Path) -> io::Result<()> {
        let sizes: Vec<usize> = self.reply.images.iter().map(Vec::len).collect();
        let lines =
            [serde_json::to_string(&self.header)?, serde_json::to_string(&(&self.reply, sizes))?, String::new()];
        let mut file = File::create(path).or_else(|_| {
            fs::create_dir_all(path.parent().unwrap_or(path))?;
            File::create(path)
        })?;
        file.write_all(lines.join("\n").as_bytes())?;
        self.reply.images.iter().try_for_each(|image| file.write_all(image))
    }

    /// `None` unless all of it is there.
    pub fn find(path: &Path) -> Option<Self> {
        let mut file = BufReader::new(File::open(path).ok()?);
        let (header, (mut reply, sizes)): (_, (Reply, Vec<usize>)) = (next_line(&mut file)?, next_line(&mut file)?);
        for size in sizes {
            file.read_exact(reply.images.push_mut(vec![0; size])).ok()?;
        }
        Some(Self { header, reply })
    }
}
