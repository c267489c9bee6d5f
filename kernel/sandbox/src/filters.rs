//! The system calls that seccomp refuses, for what Landlock does not govern.

use std::io;

use libc::c_long;
use seccompiler::SeccompCmpOp::{self, Eq, MaskedEq, Ne};
use seccompiler::{
    BackendError, BpfProgram, BpfProgramRef, SeccompAction, SeccompCmpArgLen, SeccompCondition, SeccompFilter,
    SeccompRule, sock_filter,
};

use crate::protocol::{Policy, Tier};

/// On x86-64, every call can also be made under a number from here up.
const X32_CALLS: u32 = 0x4000_0000;
/// From `setxattrat` on. Programs do without them on older kernels, and what later ones add is unknown.
pub(crate) const RECENT_CALLS: u32 = 463;

/// They reach what the user's processes share, or into the kernel.
const SHARED_STATE: &[c_long] = &[
    libc::SYS_shmget,
    libc::SYS_shmat,
    libc::SYS_shmctl,
    libc::SYS_semget,
    libc::SYS_semop,
    libc::SYS_semtimedop,
    libc::SYS_semctl,
    libc::SYS_msgget,
    libc::SYS_msgsnd,
    libc::SYS_msgrcv,
    libc::SYS_msgctl,
    libc::SYS_mq_open,
    libc::SYS_mq_unlink,
    libc::SYS_add_key,
    libc::SYS_request_key,
    libc::SYS_keyctl,
    libc::SYS_bpf,
    libc::SYS_perf_event_open,
    libc::SYS_syslog,
];

/// Their first argument is a process, or 0 for the caller.
const ON_A_PROCESS: &[c_long] = &[
    libc::SYS_prlimit64,
    libc::SYS_sched_setaffinity,
    libc::SYS_sched_setattr,
    libc::SYS_sched_setparam,
    libc::SYS_sched_setscheduler,
];

/// Changes to a file's attributes that are too rare to be worth supervising.
const RARE_CHANGES: &[c_long] = &[
    libc::SYS_setxattr,
    libc::SYS_lsetxattr,
    libc::SYS_fsetxattr,
    libc::SYS_removexattr,
    libc::SYS_lremovexattr,
    libc::SYS_fremovexattr,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_utime,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_utimes,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_futimesat,
];

/// The second byte of the `ioctl` requests of file systems, many of which change a file that is open only for reading:
/// the common ones and ext4's, XFS and ZFS, FAT, NILFS, OCFS2, Btrfs, Ceph, bcachefs, CIFS and F2FS.
const FILE_SYSTEM_IOCTLS: &[u8] = &[b'f', b'v', b'X', 0x83, b'r', b'n', b'o', 0x94, 0x97, 0xbc, 0xcf, 0xf5];

/// An argument's position, and what it is compared with.
type Test = (u8, SeccompCmpOp, u64);

/// Each call is matched if all the tests of one of its cases hold, or if it has no cases.
#[derive(Default)]
pub(crate) struct Calls(Vec<(c_long, Vec<Vec<Test>>)>);

impl Calls {
    pub fn always(&mut self, calls: &[c_long]) -> &mut Self {
        self.0.extend(calls.iter().map(|call| (*call, Vec::new())));
        self
    }

    fn when(&mut self, call: c_long, cases: impl IntoIterator<Item = Vec<Test>>) -> &mut Self {
        self.0.push((call, cases.into_iter().collect()));
        self
    }

    /// Calls from `unknown` up are answered as if the kernel lacked them. A foreign architecture's are fatal.
    pub fn compile(&self, action: SeccompAction, unknown: u32) -> io::Result<BpfProgram> {
        let test =
            |(index, op, value): &Test| SeccompCondition::new(*index, SeccompCmpArgLen::Dword, op.clone(), *value);
        let case = |tests: &Vec<Test>| SeccompRule::new(tests.iter().map(test).collect::<Result<_, _>>()?);
        let build = || -> Result<BpfProgram, BackendError> {
            let rules =
                self.0.iter().map(|(call, cases)| Ok((*call, cases.iter().map(case).collect::<Result<_, _>>()?)));
            let rules = rules.collect::<Result<_, BackendError>>()?;
            SeccompFilter::new(rules, SeccompAction::Allow, action, std::env::consts::ARCH.try_into()?)?.try_into()
        };
        let step = |code: u32, k, jf| sock_filter { code: code as u16, jt: 0, jf, k };
        let mut program = vec![
            step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0),
            step(libc::BPF_JMP | libc::BPF_JGE | libc::BPF_K, unknown, 1),
            step(libc::BPF_RET | libc::BPF_K, errno(libc::ENOSYS).into(), 0),
        ];
        program.extend(build().map_err(io::Error::other)?);
        Ok(program)
    }
}

pub(crate) fn errno(code: i32) -> SeccompAction {
    SeccompAction::Errno(code as u32)
}

pub(crate) fn refusals(policy: Option<&Policy>, network: bool) -> io::Result<Vec<BpfProgram>> {
    let Some(policy) = policy.filter(|policy| policy.tier != Tier::Command) else {
        return (!network).then(|| sockets(false).compile(errno(libc::EACCES), X32_CALLS)).into_iter().collect();
    };
    let mut denied = sockets(network);
    denied.always(SHARED_STATE);
    ON_A_PROCESS.iter().for_each(|call| _ = denied.when(*call, [vec![(0, Ne, 0)]]));
    // These take a kind of target, and then 0 for the caller's own.
    for (call, one_process) in [(libc::SYS_setpriority, 0), (libc::SYS_ioprio_set, 1)] {
        denied.when(call, [vec![(0, Ne, one_process)], vec![(1, Ne, 0)]]);
    }
    // A listener of its own could let through what the keeper's is asked about.
    let listens = libc::SECCOMP_FILTER_FLAG_NEW_LISTENER;
    denied.when(libc::SYS_seccomp, [vec![(1, MaskedEq(listens), listens)]]);
    denied.when(libc::SYS_ioctl, [libc::TIOCSTI, libc::TIOCLINUX].map(|request| vec![(1, Eq, request as _)]));
    if policy.executables().is_some() {
        // Landlock does not govern a file in memory.
        let sealed = libc::MFD_NOEXEC_SEAL.into();
        denied.when(libc::SYS_memfd_create, [vec![(1, MaskedEq(sealed), 0)]]);
    }
    // Told this, programs that copy files carry on as they do on a file system without such things.
    let mut unsupported = Calls::default();
    let families = FILE_SYSTEM_IOCTLS.iter().map(|family| vec![(1, MaskedEq(0xff00), u64::from(*family) << 8)]);
    unsupported.always(RARE_CHANGES).when(libc::SYS_ioctl, families);
    Ok(vec![
        denied.compile(errno(libc::EACCES), RECENT_CALLS)?,
        unsupported.compile(errno(libc::EOPNOTSUPP), RECENT_CALLS)?,
    ])
}

/// Leaves connected pairs, and with `internet` also IP and the netlink protocol that lists the host's addresses.
fn sockets(internet: bool) -> Calls {
    let [unix, v4, v6, netlink] = [libc::AF_UNIX, libc::AF_INET, libc::AF_INET6, libc::AF_NETLINK].map(|it| it as u64);
    let mut calls = Calls::default();
    if internet {
        let other_netlink = vec![(0, Eq, netlink), (2, Ne, libc::NETLINK_ROUTE as u64)];
        calls.when(libc::SYS_socket, [vec![(0, Ne, v4), (0, Ne, v6), (0, Ne, netlink)], other_netlink]);
    } else {
        calls.always(&[libc::SYS_socket]);
    }
    // One of a pair of datagram sockets can still send to any address. A raw Unix socket is the same thing.
    let [datagram, raw] = [libc::SOCK_DGRAM, libc::SOCK_RAW].map(|kind| vec![(1, MaskedEq(0xf), kind as u64)]);
    calls.when(libc::SYS_socketpair, [vec![(0, Ne, unix)], datagram, raw]);
    // What a ring does passes no filter.
    calls.always(&[libc::SYS_io_uring_setup]);
    calls
}

/// To the calling thread and all that it starts, for good. Allocates nothing.
pub(crate) fn apply(filter: BpfProgramRef) -> io::Result<()> {
    seccompiler::apply_filter(filter).map_err(|_| io::Error::last_os_error())
}

/// So that the filters which `work` applies do not bind the caller.
pub(crate) fn on_own_thread<T: Send>(work: impl FnOnce() -> io::Result<T> + Send) -> io::Result<T> {
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().spawn_scoped(scope, work)?;
        thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}
