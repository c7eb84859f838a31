//! What encrypted memory needs from the host, and from the process that it is in.

use std::path::Path;
use std::time::Duration;

pub use crate::crypt::choice::{HOST_FILE, HostFile, KEY_ROOT_VARIABLE, TPM};
use crate::crypt::keys::Keys;
pub use crate::error::KEY_DEVICE;
pub use crate::region::mover::setup::memlock_needed;
pub use crate::sys::key_device::{
    leave_key_module, open_key_device, take_back_key_device, use_key_device,
};
pub use crate::sys::key_requests::{HOLD_IOCTL, KEY_DEVICE_IOCTL};
use crate::sys::mapping::Mapping;
pub use crate::sys::pathless::keep_way_to_key_module;
use crate::sys::registers;
pub use crate::sys::registers::disk::{OnDisk, call_that_may_hang};
pub use crate::sys::registers::reach_every_thread;
use crate::sys::uffd::Uffd;
pub use crate::sys::{has_swap, mapping::can_lock_any_size};
use crate::{ActionError, KeyRoot, Paging, Protection, SetupError};

/// Checks that this process may use userfaultfd, and returns the best way of paging that it has.
pub fn check_userfaultfd() -> Result<Paging, SetupError> {
    Uffd::open(None).map(|uffd| uffd.paging)
}

/// Checks that the TPM at `path` can hold a root, by making one and dropping it.
pub fn check_tpm(path: &Path) -> Result<(), SetupError> {
    let keys = Keys::new(1, &Protection::with_root(KeyRoot::Tpm(path.into())), false)?;
    keys.destroy();
    keys.unload_root();
    Ok(())
}

/// Whether keys can be kept in `memfd_secret` memory.
pub fn has_secret_memory() -> bool {
    Mapping::secret(1).is_ok()
}

/// Returns once no key or plaintext is left in the registers that the kernel has saved for this
/// process's threads: all of them after [`reach_every_thread`], and else the caller's. Call it after
/// a lock. It fails if a thread has not answered in five seconds, which then acts as soon as it can.
pub fn overwrite_saved_registers() -> Result<(), ActionError> {
    let is_whole = registers::overwrite_all(Duration::from_secs(5));
    is_whole.then_some(()).ok_or(ActionError::SavedRegisters)
}
