//! The calls that lend pages to the kernel, which reads them later. By then a page may have been
//! sealed and its frame wiped, and the receiver would get zeros.

use std::ffi::c_int;

use crate::sys::{self, Call, Mapping, PAGE_SIZE, failure, int, word};

const SO_ZEROCOPY: c_int = 60;
/// As much as a pipe holds by default.
pub const PIPE_BYTES: usize = 64 << 10;
/// Of one call's `iovec`s.
pub const MOST_PARTS: usize = 1024;

/// Refuses `SO_ZEROCOPY` as an older kernel does. Without it, `MSG_ZEROCOPY` makes a copy.
pub fn refuse_option(level: c_int, option: c_int) -> Option<isize> {
    (level == libc::SOL_SOCKET && option == SO_ZEROCOPY).then_some(failure(libc::ENOPROTOOPT))
}

/// `vmsplice` into a pipe, which gets pages with a copy. Unlike `writev`, it returns when the pipe is
/// full, which programs rely on.
pub fn vmsplice(call: &Call) -> Option<isize> {
    let [pipe, parts, count, flags, ..] = call.arguments();
    let [mode, capacity] = [libc::F_GETFL, libc::F_GETPIPE_SZ]
        .map(|request| sys::call(libc::SYS_fcntl, [pipe, word(request)]));
    let is_writable = mode >= 0 && int(mode.cast_unsigned()) & libc::O_ACCMODE != libc::O_RDONLY;
    if !is_writable || count > MOST_PARTS {
        return None;
    }
    Some(
        match Mapping::new(capacity.try_into().unwrap_or(PIPE_BYTES)) {
            Ok(mut copy) => match gather(call, parts, count, copy.bytes()) {
                (0, false) => failure(libc::EFAULT),
                (len, _) => copy.splice(pipe, len, flags),
            },
            Err(refusal) => refusal,
        },
    )
}

/// Copies the program's `iovec`s, as far as there is `room`. Returns how many bytes, and false if it
/// has stopped at a bad address.
fn gather(call: &Call, parts: usize, count: usize, room: &mut [u8]) -> (usize, bool) {
    let mut len = 0;
    for nth in 0..count {
        let Some([mut from, mut left]) = call.words(parts.wrapping_add(16 * nth)) else {
            return (len, false);
        };
        while let step @ 1.. = left.min(room.len() - len).min(PAGE_SIZE - from % PAGE_SIZE) {
            if call.read(from, &mut room[len..len + step]).is_none() {
                return (len, false);
            }
            (from, left, len) = (from + step, left - step, len + step);
        }
    }
    (len, true)
}
