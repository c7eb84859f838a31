//! The host's side of the entropy device.

use rustix::io::{Result, retry_on_intr};
use rustix::rand::{GetRandomFlags, getrandom};

/// The kernel writes straight to `bytes`. They seed the guest's keys, so no other copy may exist.
pub(super) fn fill(mut bytes: &mut [u8]) -> Result<()> {
    while !bytes.is_empty() {
        let count = retry_on_intr(|| getrandom(&mut *bytes, GetRandomFlags::empty()))?;
        bytes = &mut bytes[count..];
    }
    Ok(())
}
