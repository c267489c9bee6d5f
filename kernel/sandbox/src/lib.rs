//! Runs a command confined, and leaves none of its processes behind.
//!
//! Each worker slot has a *keeper*: a small process that adopts whatever its commands orphan, and that kills it all when
//! the command ends or the kernel's end of its socket closes. Process groups and parent-death signals alone would miss
//! a grandchild that calls `setsid`.

mod attributes;
mod client;
mod confine;
mod filters;
mod host;
mod keeper;
mod notify;
mod output;
mod processes;
mod programs;
mod protocol;
mod reads;
mod spawn;
mod system;

pub use client::{Keeper, StopHandle};
pub use host::{Unconfinable, Unenforceable, can_scope_signals, check_host, check_law};
pub use keeper::serve;
pub use output::{LAST_WORDS_BYTES, STDOUT_BYTES_MAX};
pub use processes::{forbid_core_dumps, kill_marked};
pub use protocol::{Exit, Finished, Job, Law, Policy, Stdout, Tier};
pub use spawn::NOT_ON_PATH;

/// The argument on which the binary must call [`serve`].
pub const KEEPER_ARGUMENT: &str = "keeper";

/// This very program, even if the file that it was started from has since been replaced.
pub fn own_program() -> std::process::Command {
    let mut command = std::process::Command::new("/proc/self/exe");
    std::os::unix::process::CommandExt::arg0(&mut command, "conduit");
    command
}
