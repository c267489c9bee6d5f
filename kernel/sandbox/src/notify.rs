//! Seccomp's user notification: a filtered call sleeps until the keeper has answered for it.
#![expect(unsafe_code, reason = "no maintained crate wraps these calls without libseccomp")]

use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};

use libc::{c_long, seccomp_notif, seccomp_notif_resp};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::retry_on_intr;
use seccompiler::SeccompAction;

use crate::filters::{self, Calls, RECENT_CALLS};

pub(crate) struct Listener(OwnedFd);

impl Listener {
    /// Hears `calls` from this thread and all that it starts. Where a container's runtime has taken the one listener
    /// that a process can have, they are refused instead.
    pub fn install(calls: &[c_long]) -> io::Result<Option<Self>> {
        let compile = |action| Calls::default().always(calls).compile(action, RECENT_CALLS);
        // seccompiler lacks the action, so another holds its place.
        let mut filter = compile(SeccompAction::Trace(0))?;
        let places = filter.iter_mut().filter(|step| step.k == libc::SECCOMP_RET_TRACE);
        places.for_each(|step| step.k = libc::SECCOMP_RET_USER_NOTIF);
        let program = libc::sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr().cast() };
        let flags = libc::SECCOMP_FILTER_FLAG_NEW_LISTENER | libc::SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV;
        rustix::thread::set_no_new_privs(true)?;
        // SAFETY: the kernel only reads `program` and the instructions, which have C's layout and outlive the call.
        match unsafe { libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, flags, &raw const program) } {
            ..0 => filters::apply(&compile(filters::errno(libc::EPERM))?).map(|()| None),
            // SAFETY: the call has just opened it, close-on-exec, and nothing else owns it.
            descriptor => Ok(Some(Self(unsafe { OwnedFd::from_raw_fd(descriptor as RawFd) }))),
        }
    }

    /// `None` once no process is left that could call.
    pub fn next(&self) -> Option<seccomp_notif> {
        loop {
            let mut polled = [PollFd::new(&self.0, PollFlags::IN)];
            retry_on_intr(|| poll(&mut polled, None)).ok().filter(|_| polled[0].revents().contains(PollFlags::IN))?;
            let data = libc::seccomp_data { nr: 0, arch: 0, instruction_pointer: 0, args: [0; 6] };
            let mut call = seccomp_notif { id: 0, pid: 0, flags: 0, data };
            // SAFETY: the request writes one `seccomp_notif`. It fails if the caller has been interrupted meanwhile.
            if unsafe { libc::ioctl(self.0.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_RECV, &raw mut call) } == 0 {
                return Some(call);
            }
        }
    }

    /// If so, its process id has not passed to another.
    pub fn is_waiting(&self, call: &seccomp_notif) -> bool {
        // SAFETY: the request reads one `u64`.
        unsafe { libc::ioctl(self.0.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_ID_VALID, &raw const call.id) == 0 }
    }

    /// The kernel never carries out the call itself, since its arguments could have changed by then.
    pub fn answer(&self, call: &seccomp_notif, result: io::Result<()>) {
        let error = result.map_or_else(|error| -error.raw_os_error().unwrap_or(libc::EPERM), |()| 0);
        let mut answer = seccomp_notif_resp { id: call.id, val: 0, error, flags: 0 };
        // SAFETY: the request reads one `seccomp_notif_resp`. It fails only if the caller has died.
        unsafe { libc::ioctl(self.0.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_SEND, &raw mut answer) };
    }
}
