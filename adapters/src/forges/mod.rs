//! Where code and its pull requests live. GitHub is the only kind.

mod event;
mod github;

use conduit_engine::forge::{ForgeFault, Forges};

use crate::api::ApiError;

pub const FORGES: Forges = Forges { open: github::open, read_event: event::head, rehearses: false };

fn fault(error: ApiError) -> ForgeFault {
    let why = error.to_string();
    match error {
        ApiError::RateLimited { pause, .. } => ForgeFault::RateLimited(why, pause),
        ApiError::Unavailable(_) => ForgeFault::Unavailable(why),
        ApiError::Unanswered(_) => ForgeFault::Unsure(why),
        ApiError::Refused { status: 401, .. } => {
            ForgeFault::Misconfigured(format!("{why}; check the token in `forge`"))
        }
        ApiError::Refused { .. } => ForgeFault::Refused(why),
        ApiError::Misconfigured(_) => ForgeFault::Misconfigured(why),
    }
}
