//! The calls that lengthen a memfd.
//!
//! These hide libc's functions by name, and call them, since a thread can be cancelled in them.

use std::ffi::{CStr, c_long};
use std::os::fd::BorrowedFd;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use rustix::fs::{self, FileType, OFlags};

use super::{Claim, Kind, admit, is_limited, kind_of};
use crate::hooks::CONTEXT;
use crate::sys::{self, PAGE_SIZE, as_libc, failure, int};

/// As much as a pipe holds by default.
const PIPE_BYTES: usize = 64 << 10;

/// Until the process has met a memfd, a write costs nothing more.
static WATCHES_WRITES: AtomicBool = AtomicBool::new(false);

pub fn watch_writes() {
    WATCHES_WRITES.store(true, Relaxed);
}

/// Makes the system call `number` by `call`, unless that would lengthen a memfd past the limit. The
/// error is the refusal.
///
/// # Safety
/// The call's own conditions hold.
pub unsafe fn guard(
    number: c_long,
    arguments: [usize; 6],
    call: impl FnOnce() -> isize,
) -> Result<isize, isize> {
    let is_a_write = !matches!(number, libc::SYS_ftruncate | libc::SYS_fallocate);
    let descriptor = match number {
        libc::SYS_splice | libc::SYS_copy_file_range => int(arguments[2].cast_signed()),
        _ => int(arguments[0].cast_signed()),
    };
    if (is_a_write && !WATCHES_WRITES.load(Relaxed)) || CONTEXT.get().is_none() || !is_limited() {
        return Ok(call());
    }
    let Kind::Counted(mut object) = kind_of(descriptor) else {
        return Ok(call());
    };
    watch_writes();
    // SAFETY: the program's call keeps it open.
    let file = unsafe { BorrowedFd::borrow_raw(descriptor) };
    let size = fs::fstat(file).map_or(0, |about| about.st_size.cast_unsigned());
    // SAFETY: the caller vouches for the arguments.
    let end = unsafe { end_after(number, arguments, file, size) };
    let pages = end.unwrap_or(0).div_ceil(PAGE_SIZE);
    if pages <= object.pages {
        return Ok(call());
    }
    (object.pages, object.is_creeping) = (pages, is_a_write);
    if !admit(Claim::Object(object)) {
        return Err(failure(libc::ENOSPC));
    }
    let result = call();
    // Another process may have asked at the same moment.
    if !is_a_write && int(result) == 0 && !admit(Claim::Held) && fs::ftruncate(file, size).is_ok() {
        return Err(failure(libc::ENOSPC));
    }
    Ok(result)
}

/// How far the call would reach into a `file` of this `size`. `None` if the kernel is going to refuse
/// it, or it cannot lengthen the file.
unsafe fn end_after(
    number: c_long,
    [a, b, c, d, e, _]: [usize; 6],
    file: BorrowedFd<'_>,
    size: u64,
) -> Option<usize> {
    let own_position = || usize::try_from(fs::tell(file).ok()?).ok();
    // SAFETY: any bytes are a number.
    let read = |address| unsafe { sys::read::<usize>(address) };
    let vectors = || {
        let count = usize::try_from(int(c.cast_signed()))
            .ok()
            .filter(|&count| count <= 1024)?;
        (0..count).try_fold(0usize, |sum, nth| {
            sum.checked_add(read(b.checked_add(16 * nth + 8)?)?)
        })
    };
    let (position, len) = match number {
        libc::SYS_ftruncate => return isize::try_from(b).ok().map(|_| b),
        libc::SYS_fallocate if int(b.cast_signed()) & libc::FALLOC_FL_PUNCH_HOLE != 0 => {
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
    let start = if appends {
        size.try_into().ok()?
    } else {
        position
    };
    start.checked_add(len).filter(|_| len > 0)
}

/// How much one call may take from a `source`. Programs ask for far more than there is.
fn left_in(source: usize, position: Option<usize>) -> Option<usize> {
    let source = Some(int(source.cast_signed())).filter(|&source| source >= 0)?;
    // SAFETY: the descriptor is only looked at, and the calls fail if it is not open.
    let source = unsafe { BorrowedFd::borrow_raw(source) };
    let about = fs::fstat(source).ok()?;
    if !FileType::from_raw_mode(about.st_mode).is_file() {
        return Some(PIPE_BYTES);
    }
    let position = position.or_else(|| fs::tell(source).ok()?.try_into().ok())?;
    usize::try_from(about.st_size).ok()?.checked_sub(position)
}

/// The definitions that ours hide, in the order of [`NAMES`]. The pager's copy of the library has
/// none, for a look-up would touch paged memory. It makes the system calls itself.
static NEXT: OnceLock<[usize; NAMES.len()]> = OnceLock::new();

pub fn prepare() {
    // SAFETY: the names are valid.
    let find =
        |name: &CStr| unsafe { libc::dlsym(libc::RTLD_NEXT, name.as_ptr()) }.expose_provenance();
    NEXT.get_or_init(|| NAMES.map(find));
}

/// Runs the function that `Function` stands for, whose `own` arguments are `arguments` to the kernel.
unsafe fn pass_on(function: Function, own: &[usize], number: c_long, arguments: &[usize]) -> isize {
    type Next = unsafe extern "C-unwind" fn(usize, usize, usize, usize, usize, usize) -> isize;
    let six = |some: &[usize]| std::array::from_fn(|nth| some.get(nth).copied().unwrap_or(0));
    let ([a, b, c, d, e, f], arguments) = (six(own), six(arguments));
    let as_returned = |result: isize| match function {
        Function::posix_fallocate | Function::posix_fallocate64 => -result,
        _ => as_libc(result),
    };
    // SAFETY: it takes up to six words, and the program vouches for them.
    unsafe {
        let call = || match NEXT.get().map(|next| next[function as usize]) {
            Some(next @ 1..) => std::mem::transmute::<usize, Next>(next)(a, b, c, d, e, f),
            _ => as_returned(sys::call(number, arguments)),
        };
        guard(number, arguments, call).unwrap_or_else(as_returned)
    }
}

macro_rules! functions {
    ($($name:ident($($own:ident),*) = $number:ident($($given:expr),*);)*) => {
        #[derive(Clone, Copy)]
        #[allow(non_camel_case_types)]
        enum Function { $($name),* }

        const NAMES: [&CStr; [$(Function::$name),*].len()] = [$(
            match CStr::from_bytes_with_nul(concat!(stringify!($name), "\0").as_bytes()) {
                Ok(name) => name,
                Err(_) => unreachable!(),
            }
        ),*];

        $(
            #[unsafe(no_mangle)]
            #[inline(never)]
            unsafe extern "C-unwind" fn $name($($own: usize),*) -> isize {
                // SAFETY: the program vouches for its call.
                unsafe { pass_on(Function::$name, &[$($own),*], libc::$number, &[$($given),*]) }
            }
        )*
    };
}

functions! {
    write(file, bytes, len) = SYS_write(file, bytes, len);
    pwrite(file, bytes, len, at) = SYS_pwrite64(file, bytes, len, at);
    pwrite64(file, bytes, len, at) = SYS_pwrite64(file, bytes, len, at);
    writev(file, parts, count) = SYS_writev(file, parts, count);
    pwritev(file, parts, count, at) = SYS_pwritev(file, parts, count, at);
    pwritev64(file, parts, count, at) = SYS_pwritev(file, parts, count, at);
    pwritev2(file, parts, count, at, flags) = SYS_pwritev2(file, parts, count, at, 0, flags);
    pwritev64v2(file, parts, count, at, flags) = SYS_pwritev2(file, parts, count, at, 0, flags);
    sendfile(file, source, from, len) = SYS_sendfile(file, source, from, len);
    sendfile64(file, source, from, len) = SYS_sendfile(file, source, from, len);
    splice(source, from, file, at, len, flags) = SYS_splice(source, from, file, at, len, flags);
    copy_file_range(source, from, file, at, len, flags) =
        SYS_copy_file_range(source, from, file, at, len, flags);
    ftruncate(file, len) = SYS_ftruncate(file, len);
    ftruncate64(file, len) = SYS_ftruncate(file, len);
    fallocate(file, mode, at, len) = SYS_fallocate(file, mode, at, len);
    fallocate64(file, mode, at, len) = SYS_fallocate(file, mode, at, len);
    posix_fallocate(file, at, len) = SYS_fallocate(file, 0, at, len);
    posix_fallocate64(file, at, len) = SYS_fallocate(file, 0, at, len);
}
