//! The pager and the wiper keep their privileges when the program drops its own, and the program
//! can write to their memory. So, if they have any, seccomp leaves them nothing to use them for.
//!
//! Others get no filter, since it would stop the program from applying one to all its threads.

use std::collections::BTreeMap;
use std::io;
use std::sync::OnceLock;

use libc::c_long;
use nix::unistd::{ROOT, ResUid, getresuid};
use seccompiler::SeccompCmpArgLen::{Dword, Qword};
use seccompiler::SeccompCmpOp::{self, Eq, Le, MaskedEq};
use seccompiler::{
    BackendError, BpfProgram, SeccompAction, SeccompCondition, SeccompFilter, SeccompRule,
    TargetArch,
};

const ALLOWED: &[c_long] = &[
    libc::SYS_brk,
    libc::SYS_clock_gettime,
    libc::SYS_clock_nanosleep,
    libc::SYS_close,
    libc::SYS_exit,
    libc::SYS_exit_group,
    libc::SYS_fstat,
    libc::SYS_ftruncate,
    libc::SYS_futex,
    libc::SYS_getpid,
    libc::SYS_getrandom,
    libc::SYS_getrusage,
    libc::SYS_get_mempolicy,
    libc::SYS_gettid,
    libc::SYS_mbind,
    libc::SYS_memfd_secret,
    libc::SYS_mincore,
    libc::SYS_mlock,
    libc::SYS_mlock2,
    libc::SYS_mmap,
    libc::SYS_mprotect,
    libc::SYS_mremap,
    libc::SYS_mseal,
    libc::SYS_msync,
    libc::SYS_munlock,
    libc::SYS_munmap,
    libc::SYS_pidfd_getfd,
    libc::SYS_pipe2,
    libc::SYS_pkey_mprotect,
    libc::SYS_pread64,
    libc::SYS_pselect6,
    libc::SYS_read,
    libc::SYS_recvmsg,
    libc::SYS_restart_syscall,
    libc::SYS_rt_sigprocmask,
    libc::SYS_sysinfo,
    libc::SYS_vmsplice,
    libc::SYS_wait4,
    libc::SYS_write,
];

static FILTER: OnceLock<BpfProgram> = OnceLock::new();

/// Makes the filter, and returns true, if this thread needs it.
pub fn prepare() -> io::Result<bool> {
    if FILTER.get().is_none() && is_privileged() {
        let filter = filter().map_err(io::Error::other)?;
        FILTER.get_or_init(|| filter);
    }
    Ok(FILTER.get().is_some())
}

/// Confines the calling task, if there is a filter.
pub fn enter() -> io::Result<()> {
    (FILTER.get()).map_or(Ok(()), |filter| {
        seccompiler::apply_filter(filter).map_err(io::Error::other)
    })
}

fn is_privileged() -> bool {
    let has_root = |ids: ResUid| [ids.real, ids.effective, ids.saved].contains(&ROOT);
    rustix::thread::capabilities(None).is_ok_and(|sets| !sets.permitted.is_empty())
        || getresuid().map_or(true, has_root)
}

/// Allows the calls for paging, and fails the others with `EPERM`.
pub fn filter() -> Result<BpfProgram, BackendError> {
    const MADV_HWPOISON: u64 = 100;
    let only_if = |argument, comparison: SeccompCmpOp, value| {
        SeccompRule::new(vec![SeccompCondition::new(
            argument, Dword, comparison, value,
        )?])
        .map(|rule| vec![rule])
    };
    let mut rules: BTreeMap<_, _> = ALLOWED.iter().map(|&call| (call, Vec::new())).collect();
    // Only the requests of userfaultfd and the CPU root, only the test for a thread, and no advice that needs privilege.
    let derive = only_if(1, Eq, memory_backend::host::KEY_DEVICE_IOCTL.into())?;
    let hold = only_if(1, Eq, memory_backend::host::HOLD_IOCTL.into())?;
    let userfaultfd = only_if(1, MaskedEq(0xFF00), 0xAA00)?;
    rules.insert(libc::SYS_ioctl, [userfaultfd, derive, hold].concat());
    rules.insert(libc::SYS_tgkill, only_if(2, Eq, 0)?);
    rules.insert(libc::SYS_madvise, only_if(2, Le, MADV_HWPOISON - 1)?);
    let resize_pipe = only_if(1, Eq, libc::F_SETPIPE_SZ as u64)?;
    let read_flags = only_if(1, Eq, libc::F_GETFL as u64)?;
    rules.insert(libc::SYS_fcntl, [read_flags, resize_pipe].concat());
    // Only to read this process's limits.
    let is_zero = |argument| SeccompCondition::new(argument, Qword, Eq, 0);
    rules.insert(
        libc::SYS_prlimit64,
        vec![SeccompRule::new(vec![is_zero(0)?, is_zero(2)?])?],
    );
    let refuse = SeccompAction::Errno(libc::EPERM.cast_unsigned());
    SeccompFilter::new(rules, refuse, SeccompAction::Allow, TargetArch::x86_64)?.try_into()
}
