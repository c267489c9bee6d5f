//! Reads request bodies within limits of size, time and shared memory.

use std::time::Duration;

use axum::body::{Body, HttpBody};
use http_body_util::BodyExt;
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::time::timeout;

use crate::reply::Refusal;

pub(crate) const BODY_BYTES_MAX: usize = 25 << 20;
/// Bodies up to this size never wait for the budget, so large ones cannot hold up ordinary events.
pub(crate) const SMALL_BYTES_MAX: usize = 128 << 10;
const BUDGET_BYTES: usize = 100 << 20;
const BUDGET_WAIT: Duration = Duration::from_secs(8);
const STALL_TIMEOUT: Duration = Duration::from_secs(10);
const BODY_TIMEOUT: Duration = Duration::from_secs(30);

pub(crate) struct Budget(Semaphore);

impl Budget {
    pub fn new() -> Self {
        Self(Semaphore::new(BUDGET_BYTES))
    }

    /// The permit stands for the memory, so keep it for as long as anything made from the bytes.
    pub async fn read(&self, body: &mut Body) -> Result<(Vec<u8>, Option<SemaphorePermit<'_>>), Refusal> {
        timeout(BODY_TIMEOUT, self.collect(body)).await.map_err(|_| too_slow())?
    }

    async fn collect(&self, body: &mut Body) -> Result<(Vec<u8>, Option<SemaphorePermit<'_>>), Refusal> {
        let declared = body.size_hint().exact().map(|size| usize::try_from(size).unwrap_or(usize::MAX));
        if declared > Some(BODY_BYTES_MAX) {
            return Err(Refusal::TooLarge);
        }
        let (mut bytes, mut permit) = (Vec::with_capacity(declared.unwrap_or(0).min(SMALL_BYTES_MAX)), None);
        while let Some(frame) = timeout(STALL_TIMEOUT, body.frame()).await.map_err(|_| too_slow())? {
            let frame = frame.map_err(|error| Refusal::Malformed(format!("the body could not be read: {error}")))?;
            let chunk = frame.data_ref().map_or(&[][..], |chunk| chunk);
            let size = bytes.len() + chunk.len();
            if size > BODY_BYTES_MAX {
                return Err(Refusal::TooLarge);
            }
            // All at once: bodies that each held a part could wait for one another for ever.
            if size > SMALL_BYTES_MAX && permit.is_none() {
                let wanted = declared.unwrap_or(BODY_BYTES_MAX);
                let granted = timeout(BUDGET_WAIT, self.0.acquire_many(wanted as u32)).await;
                permit = Some(granted.ok().and_then(Result::ok).ok_or(Refusal::Overloaded)?);
                bytes.reserve_exact(wanted.saturating_sub(bytes.len()));
            }
            bytes.extend_from_slice(chunk);
        }
        Ok((bytes, permit))
    }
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
