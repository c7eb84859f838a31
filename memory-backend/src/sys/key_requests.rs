//! The ioctls of the key module. `host/module/cryptvmm_key.h` describes them.

use std::io;
use std::ops::Range;
use std::os::fd::RawFd;

use super::check;
use crate::PAGE_SIZE;
use crate::error::NoKeyDevice;

/// The `ioctl` on the key module's device that derives a key, which a sandbox must allow.
pub const KEY_DEVICE_IOCTL: u32 = 0xC080_C701;
/// The only other one, which has the module hold frames. A sandbox must allow it too.
pub const HOLD_IOCTL: u32 = 0xC020_C702;
const KEY_PAD: u64 = 1;
/// The pages are given frames, and nobody needs them once this process has ended.
pub(super) const HOLD_OWN: u64 = 1;
/// The calling thread's saved registers are wiped once it has ended.
pub(super) const HOLD_THREAD: u64 = 2;
/// This process has no secret left, and needs no master.
pub(super) const HOLD_NOTHING: u64 = 4;

/// The key of one memory.
#[derive(Default)]
pub(crate) struct WrappedKey {
    /// With the master, it gives the pad.
    pub(crate) secret: [u8; 32],
    pub(crate) bytes: [u8; 32],
    /// The name of the master that has wrapped the bytes, or 0 while they are the key itself.
    pub(crate) master: u64,
}

/// `struct cryptvmm_key_request`
#[repr(C)]
struct KeyRequest {
    secret: [u8; 32],
    wrapped: [u8; 32],
    salt: [u8; 16],
    master: u64,
    flags: u64,
    key: [u8; 32],
}

/// `struct cryptvmm_hold_request`
#[repr(C)]
struct HoldRequest {
    address: usize,
    pages: usize,
    flags: u64,
    room: usize,
}

fn ask(device: RawFd, key: &WrappedKey, salt: &[u8; 16], flags: u64) -> io::Result<KeyRequest> {
    let mut request = KeyRequest {
        secret: key.secret,
        wrapped: key.bytes,
        salt: *salt,
        master: key.master,
        flags,
        key: [0; 32],
    };
    // SAFETY: the call reads and writes only the request, which has the module's layout.
    check(unsafe { libc::ioctl(device, KEY_DEVICE_IOCTL.into(), &raw mut request) })?;
    Ok(request)
}

/// Whether the module knows these requests. It does not make the caller a user.
pub(super) fn check_release(device: RawFd) -> Result<(), NoKeyDevice> {
    match derive(device, &WrappedKey::default(), &[0; 16]) {
        Err(cause) if cause.raw_os_error() == Some(libc::ENOTTY) => Err(NoKeyDevice::Outdated),
        Err(cause) if cause.raw_os_error() != Some(libc::EKEYREVOKED) => {
            Err(NoKeyDevice::Failed(cause))
        }
        _ => Ok(()),
    }
}

pub(super) fn derive(device: RawFd, key: &WrappedKey, salt: &[u8; 16]) -> io::Result<[u8; 32]> {
    Ok(ask(device, key, salt, 0)?.key)
}

pub(super) fn apply_pad(device: RawFd, key: &mut WrappedKey) -> io::Result<()> {
    let reply = ask(device, key, &[0; 16], KEY_PAD)?;
    (key.bytes.iter_mut().zip(reply.key)).for_each(|(byte, pad)| *byte ^= pad);
    key.master = if key.master == 0 { reply.master } else { 0 };
    Ok(())
}

/// Returns the most pages that the module would hold for this process.
pub(super) fn hold(device: RawFd, addresses: Range<usize>, flags: u64) -> io::Result<usize> {
    let first = addresses.start / PAGE_SIZE;
    let mut request = HoldRequest {
        address: first * PAGE_SIZE,
        pages: addresses.end.div_ceil(PAGE_SIZE) - first,
        flags,
        room: 0,
    };
    loop {
        // SAFETY: the request has the module's layout. No frame changes while it is in use.
        match check(unsafe { libc::ioctl(device, HOLD_IOCTL.into(), &raw mut request) }) {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            result => return result.map(|_| request.room),
        }
    }
}
