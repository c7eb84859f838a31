//! The calls that lend pages to the kernel, which reads them later. By then a page may have been
//! sealed and its frame wiped, and the receiver would get zeros.

use std::ptr::{with_exposed_provenance, with_exposed_provenance_mut};

use crate::sys::{self, PAGE_SIZE, address, failure, int, word};

const SO_ZEROCOPY: libc::c_int = 60;
/// As much as a pipe holds by default.
const PIPE_BYTES: usize = 64 << 10;
const MOST_PARTS: usize = 1024;

/// Refuses `SO_ZEROCOPY` as an older kernel does. Without it, `MSG_ZEROCOPY` makes a copy.
pub fn refuse_option(level: usize, option: usize) -> Option<isize> {
    let option = [level, option].map(|number| int(number.cast_signed()));
    (option == [libc::SOL_SOCKET, SO_ZEROCOPY]).then_some(failure(libc::ENOPROTOOPT))
}

/// `vmsplice` into a pipe, which gets pages with a copy. Unlike `writev`, it returns when the pipe is
/// full, which programs rely on.
///
/// # Safety
/// The call's own conditions hold.
pub unsafe fn vmsplice([pipe, parts, count, flags, ..]: [usize; 6]) -> Option<isize> {
    // SAFETY: both only ask about the descriptor.
    let [mode, capacity] = [libc::F_GETFL, libc::F_GETPIPE_SZ]
        .map(|request| unsafe { sys::call(libc::SYS_fcntl, [pipe, word(request)]) });
    if mode < 0 || int(mode) & libc::O_ACCMODE == libc::O_RDONLY || count > MOST_PARTS {
        return None;
    }
    let room = usize::try_from(capacity).unwrap_or(PIPE_BYTES);
    let copy = sys::map(room);
    if sys::is_error(copy) {
        return Some(copy);
    }
    let copy = copy.cast_unsigned();
    // SAFETY: the mapping is ours and has that room. The pipe keeps the frames that it has taken.
    unsafe {
        let (len, is_whole) = gather(parts, count, copy, room);
        let part = [copy, len];
        let result = match (len, is_whole) {
            (0, false) => failure(libc::EFAULT),
            _ => sys::pass(libc::SYS_vmsplice, [pipe, address(&part), 1, flags, 0, 0]),
        };
        let taken = usize::try_from(result).unwrap_or(0);
        libc::explicit_bzero(with_exposed_provenance_mut(copy + taken), len - taken);
        sys::call(libc::SYS_munmap, [copy, room]);
        Some(result)
    }
}

/// Copies the program's `iovec`s, as far as there is `room`. Returns how many bytes, and false if it
/// has stopped at a bad address.
unsafe fn gather(parts: usize, count: usize, copy: usize, room: usize) -> (usize, bool) {
    let mut len = 0;
    for nth in 0..count {
        // SAFETY: any bytes are an address and a length.
        let Some([mut from, mut left]) =
            (unsafe { sys::read::<[usize; 2]>(parts.wrapping_add(16 * nth)) })
        else {
            return (len, false);
        };
        while let step @ 1.. = left.min(room - len).min(PAGE_SIZE - from % PAGE_SIZE) {
            if !sys::is_readable(from) {
                return (len, false);
            }
            let to = with_exposed_provenance_mut::<u8>(copy + len);
            // SAFETY: the page can be read, and the caller vouches for the room.
            unsafe { to.copy_from_nonoverlapping(with_exposed_provenance(from), step) };
            (from, left, len) = (from + step, left - step, len + step);
        }
    }
    (len, true)
}
