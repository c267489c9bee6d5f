//! Starts a restricted process without copying the keeper's memory.
//!
//! `posix_spawn` cannot apply restrictions, and `fork` makes a short command about a third slower. So this does what
//! `posix_spawn` does: the child borrows the keeper's memory, and the keeper sleeps until it has called `exec`.
#![expect(unsafe_code, reason = "restrictions have to be applied between clone and exec")]

use std::cell::Cell;
use std::ffi::{CString, OsStr, c_char, c_int, c_void};
use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::{Access, access};
use rustix::process::{Pid, WaitOptions, chdir, setpgid, waitpid};
use rustix::stdio::{dup2_stderr, dup2_stdin, dup2_stdout};
use rustix::thread::{CapabilitySet, CapabilitySets, capabilities, set_capabilities, set_no_new_privs};
use seccompiler::BpfProgram;

use crate::filters;
use crate::protocol::{Job, Tier};

const STACK_BYTES: usize = 128 << 10;

/// With any of these, root could read what is hidden in spite of Landlock: from `/proc/<pid>/environ`, by a file's
/// handle, from a core dump, or from the kernel's memory.
const SNOOPING_CAPABILITIES: CapabilitySet = CapabilitySet::SYS_ADMIN
    .union(CapabilitySet::SYS_PTRACE)
    .union(CapabilitySet::PERFMON)
    .union(CapabilitySet::DAC_READ_SEARCH)
    .union(CapabilitySet::SYS_RESOURCE)
    .union(CapabilitySet::SYS_RAWIO)
    .union(CapabilitySet::SYS_MODULE)
    .union(CapabilitySet::SYS_BOOT)
    .union(CapabilitySet::BPF);

pub(crate) struct Setup<'a> {
    pub stdout: BorrowedFd<'a>,
    pub stderr: BorrowedFd<'a>,
    pub ruleset: Option<BorrowedFd<'a>>,
    pub filters: &'a [BpfProgram],
}

/// All that the child needs, made beforehand so that it has nothing to allocate.
struct Child<'a> {
    setup: Setup<'a>,
    forfeited: CapabilitySet,
    stdin: File,
    cwd: CString,
    program: CString,
    argv: Vec<*const c_char>,
    envp: Vec<*const c_char>,
    failure: Cell<Option<io::Error>>,
}

/// The process leads a group of its own.
pub(crate) fn spawn(job: &Job, setup: Setup) -> io::Result<Pid> {
    let args = std::iter::once(&job.program).chain(&job.args).map(c_string).collect::<io::Result<Vec<_>>>()?;
    let env =
        job.env.iter().map(|(name, value)| c_string(format!("{name}={value}"))).collect::<io::Result<Vec<_>>>()?;
    let pointers = |strings: &[CString]| strings.iter().map(|it| it.as_ptr()).chain([std::ptr::null()]).collect();
    let stdin = job.stdin.as_deref().unwrap_or(Path::new("/dev/null"));
    let is_trusted = job.policy.as_ref().is_none_or(|policy| policy.tier == Tier::Command);
    let child = Child {
        setup,
        forfeited: if is_trusted { SNOOPING_CAPABILITIES } else { CapabilitySet::all() },
        stdin: File::open(stdin)
            .map_err(|error| io::Error::other(format!("cannot read {}: {error}", stdin.display())))?,
        cwd: c_string(&job.cwd)?,
        program: c_string(locate(&job.program, job)?)?,
        argv: pointers(&args),
        envp: pointers(&env),
        failure: Cell::new(None),
    };
    // `execvpe` may copy the arguments' pointers to the stack. The element type gives the alignment that a stack needs.
    let mut stack = Box::<[u128]>::new_uninit_slice(STACK_BYTES / size_of::<u128>() + child.argv.len());
    let (top, flags) = (stack.as_mut_ptr_range().end, libc::CLONE_VM | libc::CLONE_VFORK | libc::SIGCHLD);
    // SAFETY: with CLONE_VFORK this thread sleeps until the child has exec'd or exited, so `child`, its strings and
    // `stack` outlive their use and nothing else touches them. The keeper's signal handlers only set a flag.
    let pid = unsafe { libc::clone(enter, top.cast(), flags, std::ptr::from_ref(&child).cast_mut().cast()) };
    let pid = Pid::from_raw(pid.max(0)).ok_or_else(io::Error::last_os_error)?;
    match child.failure.take() {
        Some(error) => waitpid(Some(pid), WaitOptions::empty()).map_err(Into::into).and(Err(error)),
        None => Ok(pid),
    }
}

fn c_string(text: impl AsRef<OsStr>) -> io::Result<CString> {
    Ok(CString::new(text.as_ref().as_bytes())?)
}

/// How the reason starts for which such a program was not started.
pub const NOT_ON_PATH: &str = "it is not on the PATH";

/// By the command's `PATH`, where `execvpe` would use the keeper's.
pub(crate) fn locate(program: &str, job: &Job) -> io::Result<PathBuf> {
    if program.contains('/') {
        return Ok(program.into());
    }
    let dirs = job.env.get("PATH").into_iter().flat_map(std::env::split_paths);
    let mut candidates = dirs.map(|dir| job.cwd.join(dir).join(program));
    candidates
        .find(|path| access(path, Access::EXEC_OK).is_ok() && path.is_file())
        .ok_or_else(|| io::Error::other(format!("{NOT_ON_PATH}; for a file in the project, write ./{program}")))
}

/// For the calling thread and all that it starts. Not even root gets them back at `exec`.
pub(crate) fn forfeit(these: CapabilitySet) -> io::Result<()> {
    let CapabilitySets { effective, permitted, inheritable } = capabilities(None)?;
    if permitted.intersects(these) {
        let [effective, permitted, inheritable] = [effective, permitted, inheritable].map(|set| set - these);
        set_capabilities(None, CapabilitySets { effective, permitted, inheritable })?;
    }
    Ok(set_no_new_privs(true)?)
}

/// Keeps from commands whatever Conduit's own parent left open.
pub(crate) fn withhold_descriptors() {
    // SAFETY: the call touches no memory, and with this flag closes nothing. Any kernel with Landlock has it.
    unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, libc::CLOSE_RANGE_CLOEXEC) };
}

extern "C" fn enter(child: *mut c_void) -> c_int {
    // SAFETY: `spawn` passes a `Child` that is alive and otherwise unused for as long as this runs.
    let child = unsafe { &*child.cast::<Child>() };
    child.failure.set(child.exec().err());
    127
}

impl Child<'_> {
    fn exec(&self) -> io::Result<()> {
        setpgid(None, None)?;
        dup2_stdin(&self.stdin)?;
        dup2_stdout(self.setup.stdout)?;
        dup2_stderr(self.setup.stderr)?;
        chdir(&*self.cwd)?;
        if let Some(ruleset) = self.setup.ruleset {
            forfeit(self.forfeited)?;
            // SAFETY: the call takes a descriptor and flags, and touches no memory.
            if unsafe { libc::syscall(libc::SYS_landlock_restrict_self, ruleset.as_raw_fd(), 0) } != 0 {
                return Err(io::Error::last_os_error());
            }
        }
        self.setup.filters.iter().try_for_each(|filter| filters::apply(filter))?;
        // SAFETY: the child has its own table of handlers, and both lists end in a null and point to live strings.
        unsafe {
            // Rust programs ignore it, and that would be inherited.
            libc::signal(libc::SIGPIPE, libc::SIG_DFL);
            libc::execvpe(self.program.as_ptr(), self.argv.as_ptr(), self.envp.as_ptr());
        }
        Err(io::Error::last_os_error())
    }
}
