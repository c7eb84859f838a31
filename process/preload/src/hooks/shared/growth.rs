//! The calls that lengthen a memfd.

use std::os::fd::BorrowedFd;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use rustix::fs::{self, FileType, OFlags};

use super::admission::{admit, is_limited};
use super::holdings::Claim;
use super::survey::{Kind, kind_of};
use crate::hooks::lending::{MOST_PARTS, PIPE_BYTES};
use crate::sys::{self, Call, PAGE_SIZE, failure, int};

/// Until the process has met a memfd, a write costs nothing more.
static WATCHES_WRITES: AtomicBool = AtomicBool::new(false);

pub fn watch_writes() {
    WATCHES_WRITES.store(true, Relaxed);
}

/// Makes the `call`, unless that would lengthen a memfd past the limit.
pub fn guard(call: Call) -> isize {
    let (number, arguments) = (call.number(), call.arguments());
    let is_a_write = !matches!(number, libc::SYS_ftruncate | libc::SYS_fallocate);
    let descriptor = match number {
        libc::SYS_splice | libc::SYS_copy_file_range => int(arguments[2]),
        _ => int(arguments[0]),
    };
    if (is_a_write && !WATCHES_WRITES.load(Relaxed)) || !is_limited() {
        return call.pass();
    }
    let Kind::Counted(mut object) = kind_of(descriptor) else {
        return call.pass();
    };
    watch_writes();
    let about = sys::look_at(descriptor, |file| fs::fstat(file).ok());
    let size = about.map_or(0, |about| about.st_size.cast_unsigned());
    let end = sys::look_at(descriptor, |file| end_after(&call, file, sys::size(size)));
    let pages = end.unwrap_or(0).div_ceil(PAGE_SIZE);
    if pages <= object.pages {
        return call.pass();
    }
    (object.pages, object.is_creeping) = (pages, is_a_write);
    if !admit(Claim::Object(object)) {
        return failure(libc::ENOSPC);
    }
    let result = call.pass();
    let undo = || sys::look_at(descriptor, |file| fs::ftruncate(file, size).ok());
    // Another process may have asked at the same moment.
    if !is_a_write && result == 0 && !admit(Claim::Held) && undo().is_some() {
        return failure(libc::ENOSPC);
    }
    result
}

/// How far the call would reach into a `file` of this `size`. `None` if the kernel is going to refuse
/// it, or it cannot lengthen the file.
fn end_after(call: &Call, file: BorrowedFd<'_>, size: usize) -> Option<usize> {
    let [a, b, c, d, e, _] = call.arguments();
    let own_position = || usize::try_from(fs::tell(file).ok()?).ok();
    let read = |address| call.words(address).map(|[word]| word);
    let vectors = || {
        let count = Some(sys::word(int(c))).filter(|&count| count <= MOST_PARTS)?;
        (0..count).try_fold(0usize, |sum, nth| {
            sum.checked_add(read(b.checked_add(16 * nth + 8)?)?)
        })
    };
    let (position, len) = match call.number() {
        libc::SYS_ftruncate => return isize::try_from(b).ok().map(|_| b),
        libc::SYS_fallocate if int(b) & libc::FALLOC_FL_PUNCH_HOLE != 0 => {
            return None;
        }
        libc::SYS_fallocate => return c.checked_add(d),
        libc::SYS_write => (own_position()?, c),
        libc::SYS_pwrite64 => (d, c),
        libc::SYS_writev => (own_position()?, vectors()?),
        libc::SYS_pwritev2 if d == usize::MAX => (own_position()?, vectors()?),
        libc::SYS_pwritev | libc::SYS_pwritev2 => (d, vectors()?),
        libc::SYS_sendfile => (own_position()?, d.min(left_in(b, read(c))?)),
        _ => (read(d).or_else(own_position)?, e.min(left_in(a, read(b))?)),
    };
    let appends = fs::fcntl_getfl(file).ok()?.contains(OFlags::APPEND);
    let start = if appends { size } else { position };
    start.checked_add(len).filter(|_| len > 0)
}

/// How much one call may take from a `source`. Programs ask for far more than there is.
fn left_in(source: usize, position: Option<usize>) -> Option<usize> {
    sys::look_at(int(source), |source| {
        let about = fs::fstat(source).ok()?;
        if !FileType::from_raw_mode(about.st_mode).is_file() {
            return Some(PIPE_BYTES);
        }
        let position = position.or_else(|| fs::tell(source).ok()?.try_into().ok())?;
        usize::try_from(about.st_size).ok()?.checked_sub(position)
    })
}
