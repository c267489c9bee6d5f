//! The kernel's end of a keeper.

use std::io::{self, BufReader};
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::{Child, Stdio};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use rustix::process::Pid;

use crate::processes::{adopt_orphans, kill_children};
use crate::protocol::{self, Exit, Finished, Job};
use crate::{KEEPER_ARGUMENT, own_program};

/// How long past a command's timeout its keeper may take to report.
const GRACE: std::time::Duration = std::time::Duration::from_secs(30);

/// Any other child of the kernel was orphaned by a keeper that died.
static KEEPERS: Mutex<Vec<Pid>> = Mutex::new(Vec::new());

pub struct Keeper {
    process: Child,
    socket: Arc<UnixStream>,
}

/// Ends a keeper's command and all that it started, from another thread. The keeper takes no more jobs.
pub struct StopHandle(Arc<UnixStream>);

impl StopHandle {
    pub fn stop(&self) {
        // It fails only if the keeper has already gone.
        let _ = self.0.shutdown(Shutdown::Write);
    }
}

impl Keeper {
    pub fn start() -> io::Result<Self> {
        adopt_orphans()?;
        let (ours, theirs) = UnixStream::pair()?;
        let mut keepers = KEEPERS.lock().unwrap_or_else(PoisonError::into_inner);
        let mut command = own_program();
        command
            .arg(KEEPER_ARGUMENT)
            .env_clear()
            .stdin(OwnedFd::from(theirs))
            .stdout(Stdio::null())
            .stderr(Stdio::null());
        let process = command.spawn()?;
        keepers.push(Pid::from_child(&process));
        Ok(Self { process, socket: Arc::new(ours) })
    }

    pub fn stop_handle(&self) -> StopHandle {
        StopHandle(Arc::clone(&self.socket))
    }

    pub fn is_alive(&mut self) -> bool {
        matches!(self.process.try_wait(), Ok(None))
    }

    /// Returns once the command and all its descendants have ended.
    pub fn run(&mut self, job: &Job) -> Finished {
        let sent =
            self.socket.set_read_timeout(Some(job.timeout + GRACE)).and_then(|()| protocol::send(&*self.socket, job));
        if let Err(error) = sent {
            return Finished::silent(Exit::NotStarted(error.to_string()));
        }
        protocol::receive(BufReader::new(&*self.socket)).ok().flatten().unwrap_or_else(|| {
            kill_children(&self.end());
            Finished::silent(Exit::Lost("the process that watched it was killed or hung".to_owned()))
        })
    }

    /// Returns the keepers that are left.
    fn end(&mut self) -> MutexGuard<'static, Vec<Pid>> {
        let _ = self.process.kill().and_then(|()| self.process.wait());
        let mut keepers = KEEPERS.lock().unwrap_or_else(PoisonError::into_inner);
        keepers.retain(|pid| *pid != Pid::from_child(&self.process));
        keepers
    }
}

impl Drop for Keeper {
    fn drop(&mut self) {
        drop(self.end());
    }
}
