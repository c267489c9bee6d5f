//! Finding and killing processes that nobody is waiting for.

use std::{fs, io};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::retry_on_intr;
use rustix::process::{
    Pid, PidfdFlags, Resource, Rlimit, Signal, WaitOptions, getpid, kill_process, pidfd_open, pidfd_send_signal,
    set_child_subreaper, setrlimit, waitpid,
};

pub(crate) fn adopt_orphans() -> io::Result<()> {
    Ok(set_child_subreaper(Some(getpid()))?)
}

/// A command could otherwise raise this process's limit, make it dump core, and read its secrets there.
pub fn forbid_core_dumps() {
    // Lowering a limit is always allowed.
    let _ = setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) });
}

fn all() -> impl Iterator<Item = Pid> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    entries.filter_map(|entry| Pid::from_raw(entry.file_name().to_str()?.parse().ok()?))
}

fn parent(pid: Pid) -> Option<Pid> {
    // The fields are `pid (name) state parent …`, and a name may hold any bytes.
    let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
    let after_name = stat.rsplit(|byte| *byte == b')').next()?;
    Pid::from_raw(str::from_utf8(after_name).ok()?.split_whitespace().nth(1)?.parse().ok()?)
}

/// Kills this process's children, then the orphans that it adopts as they die, until only `spared` are left.
pub(crate) fn kill_children(spared: &[Pid]) {
    loop {
        let children = all().filter(|pid| parent(*pid) == Some(getpid()) && !spared.contains(pid));
        let killed: Vec<Pid> = children.filter(|pid| kill_process(*pid, Signal::KILL).is_ok()).collect();
        if killed.is_empty() {
            return;
        }
        for pid in killed {
            let _ = retry_on_intr(|| waitpid(Some(pid), WaitOptions::empty()));
        }
    }
}

/// Kills every process whose environment holds `name=value`, and waits for them to end. For when a kernel and its
/// keeper died together.
pub fn kill_marked(name: &str, value: &str) {
    let marker = format!("{name}={value}");
    let is_marked = |pid: &Pid| {
        let environment = fs::read(format!("/proc/{pid}/environ")).unwrap_or_default();
        *pid != getpid() && environment.split(|byte| *byte == 0).any(|entry| entry == marker.as_bytes())
    };
    // Checking again once the descriptor is open rules out a reused pid.
    let kill = |pid: Pid| {
        let process = pidfd_open(pid, PidfdFlags::empty()).ok().filter(|_| is_marked(&pid))?;
        pidfd_send_signal(&process, Signal::KILL).ok().map(|()| process)
    };
    loop {
        let killed: Vec<_> = all().filter(is_marked).filter_map(kill).collect();
        if killed.is_empty() {
            return;
        }
        for process in killed {
            let _ = retry_on_intr(|| poll(&mut [PollFd::new(&process, PollFlags::IN)], None));
        }
    }
}
