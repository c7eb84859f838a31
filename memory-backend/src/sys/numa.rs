//! Keeps NUMA balancing away from plaintext.
//!
//! The balancer copies frames to other nodes, locked ones too, and frees the old ones unwiped. It
//! passes over a mapping that has a memory policy of its own.

use std::io;

use super::check;

const MPOL_F_ADDR: usize = 1 << 1;
/// The most nodes that a kernel can be built for.
const NODES: usize = 1024;

/// As `get_mempolicy` gives it, and `mbind` takes it.
#[derive(Default)]
struct Policy {
    mode: libc::c_int,
    nodes: [u64; NODES / 64],
}

impl Policy {
    /// That of the mapping at `address`, or with none, that of this thread.
    fn of(address: Option<usize>) -> io::Result<Self> {
        let mut policy = Self::default();
        let (mode, nodes) = (&raw mut policy.mode, policy.nodes.as_mut_ptr());
        let (address, flags) = address.map_or((0, 0), |address| (address, MPOL_F_ADDR));
        // SAFETY: `mode` and `nodes` have room for what the call writes.
        check(unsafe {
            libc::syscall(libc::SYS_get_mempolicy, mode, nodes, NODES, address, flags)
        })?;
        Ok(policy)
    }
}

/// Gives a range the policy that this thread's memory has anyway, unless it has one already.
pub(super) fn give_own_policy(start: usize, len: usize) -> io::Result<()> {
    let bind = || {
        if Policy::of(Some(start))?.mode != libc::MPOL_DEFAULT {
            return Ok(());
        }
        let policy = Policy::of(None)?;
        let mode = match policy.mode {
            libc::MPOL_DEFAULT => libc::MPOL_LOCAL,
            chosen => chosen & !libc::MPOL_F_NUMA_BALANCING,
        };
        let (mode, nodes) = (libc::c_long::from(mode), policy.nodes.as_ptr());
        // SAFETY: the call reads one bit fewer of `nodes` than it is told, and with no flags it
        // moves no page.
        check(unsafe { libc::syscall(libc::SYS_mbind, start, len, mode, nodes, NODES + 1, 0) })
            .map(drop)
    };
    match bind() {
        // The kernel has no NUMA, or a container's seccomp filter refuses these calls.
        Err(error) if matches!(error.raw_os_error(), Some(libc::ENOSYS | libc::EPERM)) => Ok(()),
        result => result,
    }
}
