//! A kernel process as the listener sees it. It starts without a run, so that one can be kept ready.

use std::collections::VecDeque;
use std::io::{self, BufRead, BufReader, Write};
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::process::{Child, ChildStderr, ChildStdin, Stdio};
use std::sync::{Arc, OnceLock};

use conduit_adapters::slack;
use conduit_channels::Mode;
use conduit_engine::Environment;
use conduit_store::RunId;
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};

use crate::Shared;
use crate::supervisor::Notice;

/// On these, the binary reads an [`Order`] from standard input and drives that run.
pub const KERNEL_ARGUMENTS: [&str; 2] = ["run", "--from-listener"];
/// A kernel prints this on standard error once it has let go, which frees its slot while it sends its last messages.
pub const RELEASED_LINE: &str = "\0released";
/// Another process has the run or its project root.
pub const BUSY_EXIT_CODE: u8 = 75;

const STDERR_LINES_KEPT: usize = 12;

#[derive(serde::Serialize, serde::Deserialize)]
pub struct Order {
    pub run_id: RunId,
    pub secrets: Environment,
    pub mode: Mode,
}

pub(crate) struct Standby {
    orders: ChildStdin,
    /// Set once: by an assignment, or to `None` by its follower if it ends first.
    run: Arc<OnceLock<Option<RunId>>>,
    handle: KillHandle,
}

pub(crate) struct KillHandle(pub OwnedFd);

impl KillHandle {
    pub fn kill(&self) {
        // It may have ended already.
        let _ = pidfd_send_signal(&self.0, Signal::KILL);
    }
}

fn secret_names(shared: &Shared) -> Vec<String> {
    let flows = shared.catalog.flows();
    let bindings = flows.values().flat_map(|served| &served.flow.ingress);
    bindings.map(|binding| binding.secret_env.clone()).chain([slack::TOKEN_VARIABLE.to_owned()]).collect()
}

impl Standby {
    pub fn start(shared: &Arc<Shared>) -> io::Result<Self> {
        let mut command = conduit_sandbox::own_program();
        command.args(KERNEL_ARGUMENTS).arg("--home").arg(shared.home.path());
        // In a group of its own, it outlives a Ctrl-C that was meant for the listener.
        command.process_group(0).stdin(Stdio::piped()).stderr(Stdio::piped());
        command.stdout(if shared.settings.mode == Mode::Local { Stdio::inherit() } else { Stdio::null() });
        secret_names(shared).iter().for_each(|name| _ = command.env_remove(name));
        let mut child = command.spawn()?;
        let handle = pidfd_open(Pid::from_child(&child), PidfdFlags::empty());
        let (orders, stderr) = child.stdin.take().zip(child.stderr.take()).ok_or(io::ErrorKind::BrokenPipe)?;
        let (run, shared) = (Arc::new(OnceLock::new()), Arc::clone(shared));
        let assigned = Arc::clone(&run);
        std::thread::Builder::new().spawn(move || follow(child, stderr, &assigned, &shared))?;
        Ok(Self { orders, run, handle: KillHandle(handle?) })
    }

    /// After this succeeds, the supervisor hears either that the run was released or that the kernel exited.
    pub fn assign(mut self, shared: &Shared, run_id: &RunId) -> io::Result<KillHandle> {
        let Environment(given) = &shared.settings.environment;
        let inherited =
            secret_names(shared).into_iter().filter_map(|name| Some((name.clone(), std::env::var(name).ok()?)));
        let secrets = Environment(inherited.chain(given.clone()).collect());
        let order = serde_json::to_vec(&Order { run_id: run_id.clone(), secrets, mode: shared.settings.mode })?;
        self.run.set(Some(run_id.clone())).map_err(|_| io::Error::other("it ended before it was given a run"))?;
        // If it dies now, its follower reports that.
        let _ = self.orders.write_all(&order);
        Ok(self.handle)
    }
}

fn follow(mut child: Child, stderr: ChildStderr, run: &OnceLock<Option<RunId>>, shared: &Shared) {
    let (mut last_lines, mut released) = (VecDeque::new(), false);
    for line in BufReader::new(stderr).split(b'\n').map_while(Result::ok) {
        let line = String::from_utf8_lossy(&line).into_owned();
        if let Some(Some(run)) = run.get().filter(|_| line == RELEASED_LINE) {
            released = true;
            shared.tell(Notice::Released(run.clone()));
            continue;
        }
        let _ = writeln!(io::stderr(), "{line}");
        last_lines.push_back(line);
        last_lines.drain(..last_lines.len().saturating_sub(STDERR_LINES_KEPT));
    }
    let status = child.wait();
    if let Some(run) = run.get_or_init(|| None).as_ref().filter(|_| !released) {
        let busy = status.as_ref().is_ok_and(|status| status.code() == Some(BUSY_EXIT_CODE.into()));
        let ending = status.map_or_else(|error| error.to_string(), |status| status.to_string());
        last_lines.push_front(format!("its kernel ended with {ending}"));
        shared.tell(if busy {
            Notice::Busy(run.clone())
        } else {
            Notice::Died(run.clone(), Vec::from(last_lines).join("\n"))
        });
    }
    shared.courier.wake();
}
