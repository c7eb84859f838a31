//! What encrypted memory needs from the host, for tools that check it beforehand.

use crate::crypt::keys::vault_pages;
use crate::policy::budget::BOUNCE_FRAMES;
use crate::region::mover::SLOTS;
use crate::sys::key_device::KeyDevice;
pub use crate::sys::key_device::{KEY_DEVICE, KEY_DEVICE_IOCTL, use_key_device};
use crate::sys::mapping::Mapping;
use crate::sys::uffd::Uffd;
use crate::units::MAX_RUN;
use crate::{PAGE_SIZE, Paging, SetupError};

/// Room in the memlock limit for the parts of stacks on which the cipher runs, and for a
/// lock's [`Secret`](crate::Secret)s.
pub(crate) const LOCKED_STACK_BYTES: usize = 2 << 20;

/// Checks that this process may use userfaultfd, and returns the best way of paging that it has.
pub fn check_userfaultfd() -> Result<Paging, SetupError> {
    Uffd::open(None).map(|uffd| uffd.paging)
}

/// Checks that this process can keep a root in the CPU's registers.
pub fn check_cpu_root() -> Result<(), SetupError> {
    KeyDevice::open().map(drop).map_err(SetupError::CpuRoot)
}

/// Whether the host has swap. If so, an encrypted memory must be able to lock its frames.
pub fn has_swap() -> bool {
    crate::sys::has_swap()
}

/// Whether this process may lock as much memory as it likes.
pub fn can_lock_any_size() -> bool {
    crate::sys::can_lock_any_size()
}

/// Whether keys can be kept in `memfd_secret` memory.
pub fn has_secret_memory() -> bool {
    Mapping::secret(1).is_ok()
}

/// The memlock limit, in bytes, that a memory of `size` bytes needs. The kernel charges the whole
/// mapping, although only Clear ever has frames.
pub fn memlock_needed(size: usize) -> usize {
    let extra_pages = SLOTS + MAX_RUN + BOUNCE_FRAMES + vault_pages(size / PAGE_SIZE);
    size.saturating_add(extra_pages * PAGE_SIZE + LOCKED_STACK_BYTES)
}
