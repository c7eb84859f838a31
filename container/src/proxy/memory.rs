//! Tells the engine that the guest's kernel has killed the container for want of memory.
//!
//! Every engine learns of that from the events of the host's cgroup. So the proxy leaves itself no
//! memory there, and the host's kernel kills it in turn.

use std::fs::File;
use std::io::Write;

use crate::cgroup::Cgroup;

/// The cgroup's limits on swap and on RAM, as far as the host has them.
pub(super) struct Limits(Vec<File>);

impl Limits {
    pub(super) fn open(cgroup: Option<&Cgroup>) -> Self {
        let open = |name| cgroup?.open(name).ok();
        Self(Vec::from_iter(
            ["memory.swap.max", "memory.max"]
                .into_iter()
                .filter_map(open),
        ))
    }

    /// Call it once the VM is gone. It returns only where the host cannot or will not kill.
    pub(super) fn starve(self) {
        self.0.iter().for_each(|mut it| _ = it.write_all(b"0"));
    }
}
