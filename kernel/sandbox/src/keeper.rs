//! The keeper process.

use std::fs::File;
use std::io::{self, BufReader, PipeReader, Read};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{Errno, retry_on_intr};
use rustix::process::{
    Pid, PidfdFlags, Signal, WaitOptions, kill_process_group, pidfd_open, set_parent_process_death_signal, setsid, wait,
};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

use crate::output::{Output, Stream};
use crate::processes::{adopt_orphans, kill_children};
use crate::protocol::{self, Exit, Finished, Job, Policy, Tier};
use crate::spawn::{Setup, spawn, withhold_descriptors};
use crate::{attributes, confine, filters};

/// How long an orphan that has ended may stay a zombie.
const REAP_INTERVAL: Duration = Duration::from_millis(250);

/// Runs the jobs that arrive on standard input, which is a socket, until it closes.
pub fn serve() -> io::Result<()> {
    adopt_orphans()?;
    withhold_descriptors();
    // Without a terminal, no command can prompt on it or type into it.
    setsid()?;
    // Even a keeper that has been stopped has to clean up after its kernel.
    set_parent_process_death_signal(Some(Signal::CONT))?;
    for signal in [SIGHUP, SIGINT, SIGTERM] {
        // The keeper has to outlive its kernel. A handler, unlike ignoring, is not inherited by commands.
        signal_hook::flag::register(signal, Arc::default())?;
    }
    let kernel = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let mut keeper = Keeper { kernel: &kernel, rules: None, buffer: vec![0; 64 << 10] };
    while let Some(job) = protocol::receive(BufReader::new(&kernel))? {
        let finished = keeper.run(&job).unwrap_or_else(|error| Finished::silent(Exit::NotStarted(error.to_string())));
        protocol::send(&kernel, &finished)?;
    }
    Ok(())
}

struct Keeper<'a> {
    kernel: &'a UnixStream,
    /// Building a ruleset lists several directories, and a run's commands share one.
    rules: Option<(Policy, OwnedFd)>,
    buffer: Vec<u8>,
}

type Pipes = Vec<(Stream, PipeReader)>;

impl Keeper<'_> {
    /// An error means that the command never started.
    fn run(&mut self, job: &Job) -> io::Result<Finished> {
        let tree_lock = File::open(&job.tree_lock)?;
        tree_lock.lock_shared()?;
        // If the kernel is still there now, its successor will wait for the lock.
        if ready(&[self.kernel.as_fd()], Duration::ZERO)?[0] {
            return Ok(Finished::silent(Exit::Stopped));
        }
        let (leader, mut pipes) = self.spawn(job)?;
        let mut output = Output::new(job);
        let exit = self.watch(leader, job, &mut pipes, &mut output);

        if !matches!(wait(WaitOptions::NOHANG), Err(Errno::CHILD)) {
            // The group goes at one stroke, so a process that keeps forking cannot outrun the search for the rest.
            let _ = kill_process_group(leader, Signal::KILL);
            kill_children(&[]);
        }
        while let Ok(readable) = ready(&pipes.iter().map(|(_, pipe)| pipe.as_fd()).collect::<Vec<_>>(), Duration::ZERO)
            && readable.contains(&true)
        {
            self.read(&mut pipes, &readable, &mut output);
        }
        Ok(output.finish(exit.unwrap_or_else(|error| Exit::Lost(error.to_string()))))
    }

    fn spawn(&mut self, job: &Job) -> io::Result<(Pid, Pipes)> {
        let ((out, out_writer), (err, err_writer)) = (io::pipe()?, io::pipe()?);
        // A rule holds an inode. Owned paths and listed programs get new ones, and so do an agent's files.
        let is_stable = |policy: &&Policy| policy.tier == Tier::Command && policy.owned.is_empty();
        self.rules.take_if(|(built, _)| job.policy.as_ref().filter(is_stable) != Some(built));
        if self.rules.is_none() {
            let build = |policy: &Policy| confine::ruleset(policy, job).map(|ruleset| (policy.clone(), ruleset));
            self.rules = job.policy.as_ref().map(build).transpose()?;
        }
        let filters = filters::refusals(job.policy.as_ref(), job.network)?;
        let setup = Setup {
            stdout: out_writer.as_fd(),
            stderr: err_writer.as_fd(),
            ruleset: self.rules.as_ref().map(|(_, ruleset)| ruleset.as_fd()),
            filters: &filters,
        };
        let leader = match job.policy.as_ref().filter(|policy| policy.tier != Tier::Command) {
            Some(policy) => attributes::supervise(policy, || spawn(job, setup)),
            None => spawn(job, setup),
        };
        Ok((leader?, vec![(Stream::Out, out), (Stream::Err, err)]))
    }

    fn watch(&mut self, leader: Pid, job: &Job, pipes: &mut Pipes, output: &mut Output) -> io::Result<Exit> {
        let (started, process) = (Instant::now(), pidfd_open(leader, PidfdFlags::empty())?);
        let (mut heard, silence_max) = (started, job.silence_max.unwrap_or(Duration::MAX));
        loop {
            let mut watched = vec![self.kernel.as_fd(), process.as_fd()];
            watched.extend(pipes.iter().map(|(_, pipe)| pipe.as_fd()));
            let left = job.timeout.saturating_sub(started.elapsed()).min(silence_max.saturating_sub(heard.elapsed()));
            let readable = ready(&watched, left.min(REAP_INTERVAL))?;
            if readable[2..].contains(&true) {
                heard = Instant::now();
            }
            self.read(pipes, &readable[2..], output);
            while let Some((pid, status)) = wait(WaitOptions::NOHANG)? {
                if pid == leader {
                    let signal = || Exit::Signal(status.terminating_signal().unwrap_or_default());
                    return Ok(status.exit_status().map_or_else(signal, Exit::Code));
                }
            }
            if readable[0] {
                return Ok(Exit::Stopped);
            }
            if started.elapsed() >= job.timeout {
                return Ok(Exit::TimedOut);
            }
            if heard.elapsed() >= silence_max {
                return Ok(Exit::Stalled);
            }
        }
    }

    /// Reads once from each pipe that is `readable`, and drops those that have ended.
    fn read(&mut self, pipes: &mut Pipes, readable: &[bool], output: &mut Output) {
        let mut readable = readable.iter();
        pipes.retain_mut(|(stream, pipe)| {
            if readable.next() != Some(&true) {
                return true;
            }
            let count = pipe.read(&mut self.buffer).unwrap_or(0);
            if count > 0 {
                output.take(*stream, &self.buffer[..count]);
            }
            count > 0
        });
    }
}

/// Which of `sources` can be read, or have closed, within `patience`.
fn ready(sources: &[impl AsFd], patience: Duration) -> io::Result<Vec<bool>> {
    let patience = Timespec::try_from(patience).map_err(io::Error::other)?;
    let mut polled: Vec<PollFd> = sources.iter().map(|source| PollFd::new(source, PollFlags::IN)).collect();
    retry_on_intr(|| poll(&mut polled, Some(&patience)))?;
    Ok(polled.iter().map(|source| !source.revents().is_empty()).collect())
}
