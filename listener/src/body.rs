//! Reads request bodies within limits of size, time and shared memory.
//!
//! A large body goes to a file until it is whole. Nobody has been authenticated by then, so a sender that is slow must
//! not be able to hold memory that others need.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, Bytes, HttpBody};
use http_body_util::BodyExt;
use tokio::io::{AsyncReadExt, AsyncSeekExt, AsyncWriteExt};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::timeout;

use crate::reply::Refusal;

pub(crate) const BODY_BYTES_MAX: usize = 25 << 20;
const SMALL_BYTES_MAX: usize = 128 << 10;
const MEMORY_BYTES: usize = 50 << 20;
const DISK_BYTES: usize = 1 << 30;
const STALL_TIMEOUT: Duration = Duration::from_secs(10);
const BODY_TIMEOUT: Duration = Duration::from_secs(30);

pub(crate) struct Budget {
    memory: Arc<Semaphore>,
    disk: Semaphore,
    dir: PathBuf,
}

/// A large body's share of the memory, to keep for as long as anything made from it.
pub(crate) type Share = Option<OwnedSemaphorePermit>;

impl Budget {
    pub fn new(dir: PathBuf) -> Self {
        Self { memory: Arc::new(Semaphore::new(MEMORY_BYTES)), disk: Semaphore::new(DISK_BYTES), dir }
    }

    pub async fn read(&self, body: &mut Body) -> Result<(Vec<u8>, Share), Refusal> {
        timeout(BODY_TIMEOUT, self.collect(body)).await.map_err(|_| too_slow())?
    }

    async fn collect(&self, body: &mut Body) -> Result<(Vec<u8>, Share), Refusal> {
        let declared = body.size_hint().lower();
        if declared > BODY_BYTES_MAX as u64 {
            return Err(Refusal::TooLarge);
        }
        let mut bytes = Vec::with_capacity(SMALL_BYTES_MAX.min(declared as usize));
        while let Some(chunk) = next_chunk(body).await? {
            bytes.extend_from_slice(&chunk);
            if bytes.len() > SMALL_BYTES_MAX {
                return self.spool(bytes.into(), body).await;
            }
        }
        Ok((bytes, None))
    }

    async fn spool(&self, start: Bytes, body: &mut Body) -> Result<(Vec<u8>, Share), Refusal> {
        let unstored = |error| {
            tracing::error!("a large delivery could not be kept in {}: {error}", self.dir.display());
            Refusal::Unstored
        };
        let reserve = |bytes: usize| self.disk.try_acquire_many(bytes as u32).map_err(|_| Refusal::Overloaded);
        let mut file = tokio::fs::File::from_std(tempfile::tempfile_in(&self.dir).map_err(unstored)?);
        let (mut space, mut next) = (reserve(0)?, Some(start));
        while let Some(chunk) = next {
            if space.num_permits() + chunk.len() > BODY_BYTES_MAX {
                return Err(Refusal::TooLarge);
            }
            space.merge(reserve(chunk.len())?);
            file.write_all(&chunk).await.map_err(unstored)?;
            next = next_chunk(body).await?;
        }
        file.flush().await.map_err(unstored)?;
        let share = Arc::clone(&self.memory).acquire_many_owned(space.num_permits() as u32).await;
        let mut bytes = vec![0; space.num_permits()];
        file.rewind().await.map_err(unstored)?;
        file.read_exact(&mut bytes).await.map_err(unstored)?;
        Ok((bytes, share.ok()))
    }
}

async fn next_chunk(body: &mut Body) -> Result<Option<Bytes>, Refusal> {
    let frame = timeout(STALL_TIMEOUT, body.frame()).await.map_err(|_| too_slow())?.transpose();
    let frame = frame.map_err(|error| Refusal::Malformed(format!("the body could not be read: {error}")))?;
    Ok(frame.map(|frame| frame.into_data().unwrap_or_default()))
}

fn too_slow() -> Refusal {
    Refusal::Malformed("the body arrived too slowly".to_owned())
}

/// Closing on a sender that is still writing resets the connection, and it would never see why it was refused.
pub(crate) fn discard(mut body: Body) {
    if !body.is_end_stream() {
        tokio::spawn(timeout(Duration::from_secs(5), async move { while let Some(Ok(_)) = body.frame().await {} }));
    }
}
