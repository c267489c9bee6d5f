//! Whether this host can enforce a policy.

use std::io;

use landlock::{CompatLevel, Compatible, Ruleset, RulesetAttr, RulesetError, Scope};

use crate::confine::empty_ruleset;
use crate::filters;
use crate::protocol::{Law, Tier};

#[derive(Debug, thiserror::Error)]
#[error(
    "this host cannot confine commands: it needs Linux 6.2 or later with Landlock enabled. \
     To run them with all of Conduit's own rights instead, set `security.unconfined: true` in the flow"
)]
pub struct Unconfinable(#[from] RulesetError);

/// What a host lacks for [`Tier::Harness`] and [`Tier::Law`].
#[derive(Debug, thiserror::Error)]
pub enum Unenforceable {
    #[error(
        "this host cannot confine agents: it lacks Landlock level 3, which guards files. \
         That needs Linux 6.2 or later, `landlock` among the kernel's `lsm=`, and leave to make the `landlock_*` calls"
    )]
    Landlock,
    #[error(
        "this host cannot confine agents: it refuses seccomp filters ({0}), which guard the network and files' modes. \
         They need a kernel with CONFIG_SECCOMP_FILTER, and leave to make the `seccomp` call"
    )]
    Seccomp(io::Error),
}

pub fn check_host() -> Result<(), Unconfinable> {
    Ok(empty_ruleset(&Tier::Command).map(drop)?)
}

pub fn check_law() -> Result<(), Unenforceable> {
    empty_ruleset(&Tier::Law(Law { roots: Vec::new(), executables: None })).map_err(|_| Unenforceable::Landlock)?;
    filters::on_own_thread(|| filters::refusals(None, false)?.iter().try_for_each(|filter| filters::apply(filter)))
        .map_err(Unenforceable::Seccomp)
}

/// Whether an agent's programs can be kept from signalling other processes.
pub fn can_scope_signals() -> bool {
    Ruleset::default().set_compatibility(CompatLevel::HardRequirement).scope(Scope::Signal).is_ok()
}
