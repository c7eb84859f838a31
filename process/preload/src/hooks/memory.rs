//! The calls that change mappings. Each has the contract of its namesake.

use std::ffi::{c_int, c_long, c_uint};
use std::ptr::with_exposed_provenance_mut;

use libc::{MAP_ANONYMOUS, MAP_FIXED, MAP_FIXED_NOREPLACE, MAP_HUGETLB, MAP_PRIVATE, MAP_TYPE};

use super::{context, exec, fork};
use crate::mailbox::Request;
use crate::sys::{self, PAGE_SIZE, as_libc, int, word};

fn ask(request: Request) -> Option<isize> {
    context().mailbox.ask(request)
}

/// Makes the system call `number`, through the pager if it involves paged memory.
unsafe fn dispatch(number: c_long, arguments: [usize; 6]) -> isize {
    let [a, b, c, d, e, _] = arguments;
    let answer = match number {
        // SAFETY: the program vouches for its call.
        libc::SYS_mmap => unsafe { map(arguments) },
        libc::SYS_munmap => ask(Request::Munmap(a, b)),
        libc::SYS_mremap => ask(Request::Mremap([a, b, c, word(int(d.cast_signed())), e])),
        libc::SYS_madvise => ask(Request::Madvise(a, b, int(c.cast_signed()))),
        libc::SYS_brk => ask(Request::Brk(a)),
        // Paged memory is kept from swap already, and must stay so.
        libc::SYS_mlock | libc::SYS_mlock2 | libc::SYS_munlock => ask(Request::Overlaps(a, b)),
        libc::SYS_munlockall => Some(0),
        libc::SYS_mlockall if a != 0 => {
            // SAFETY: as above. Locking must not give frames to a range before the pager has it.
            Some(unsafe { sys::call(number, [a | word(libc::MCL_ONFAULT)]) })
        }
        // SAFETY: as above.
        libc::SYS_execve => Some(unsafe { exec::run(libc::AT_FDCWD, a as _, b as _, c as _, 0) }),
        // SAFETY: as above.
        libc::SYS_execveat => Some(unsafe {
            exec::run(
                int(a.cast_signed()),
                b as _,
                c as _,
                d as _,
                int(e.cast_signed()),
            )
        }),
        libc::SYS_exit_group => fork::exit(int(a.cast_signed())),
        _ => None,
    };
    // SAFETY: as above.
    as_libc(answer.unwrap_or_else(|| unsafe { sys::call(number, arguments) }))
}

unsafe fn map(arguments: [usize; 6]) -> Option<isize> {
    let [address, len, protection, flags, file, offset] = arguments;
    let flags = int(flags.cast_signed());
    if !offset.is_multiple_of(PAGE_SIZE) {
        return None;
    } else if flags & (MAP_TYPE | MAP_ANONYMOUS | MAP_HUGETLB) == MAP_PRIVATE | MAP_ANONYMOUS {
        return ask(Request::Mmap([address, len, protection, word(flags)]));
    } else if flags & (MAP_FIXED | MAP_FIXED_NOREPLACE) != MAP_FIXED {
        return None;
    }
    ask(Request::Overlaps(address, len))?;
    // The pager lacks the descriptor. So map it elsewhere, for the pager to put in its place.
    // SAFETY: the kernel chooses the address.
    let mapped = unsafe {
        sys::call(
            libc::SYS_mmap,
            [0, len, protection, word(flags & !MAP_FIXED), file, offset],
        )
    };
    if sys::is_error(mapped) {
        return Some(mapped);
    }
    let flags = word(libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED);
    let arguments = [mapped.cast_unsigned(), len, len, flags, address];
    // SAFETY: the program has asked for what is at the address to be replaced.
    let placed = ask(Request::Mremap(arguments))
        .unwrap_or_else(|| unsafe { sys::call(libc::SYS_mremap, arguments) });
    if sys::is_error(placed) {
        // SAFETY: nothing else knows of it.
        unsafe { sys::call(libc::SYS_munmap, [mapped.cast_unsigned(), len]) };
    }
    Some(placed)
}

/// Defines hooks whose arguments are those of a system call. The kernel ignores the high half of
/// one that is an `int`.
macro_rules! system_calls {
    ($($name:ident($($argument:ident),*) = $number:ident;)*) => {$(
        pub unsafe extern "C" fn $name($($argument: usize),*) -> isize {
            let given: &[usize] = &[$($argument),*];
            let arguments = std::array::from_fn(|index| given.get(index).copied().unwrap_or(0));
            // SAFETY: the program vouches for its call.
            unsafe { dispatch(libc::$number, arguments) }
        }
    )*};
}

system_calls! {
    munmap(address, len) = SYS_munmap;
    madvise(address, len, advice) = SYS_madvise;
    mlock(address, len) = SYS_mlock;
    munlock(address, len) = SYS_munlock;
    munlockall() = SYS_munlockall;
}

pub unsafe extern "C" fn mmap(
    address: usize,
    len: usize,
    protection: c_int,
    flags: c_int,
    file: c_int,
    offset: usize,
) -> isize {
    // SAFETY: the program vouches for its call.
    unsafe {
        dispatch(
            libc::SYS_mmap,
            [
                address,
                len,
                word(protection),
                word(flags),
                word(file),
                offset,
            ],
        )
    }
}

pub unsafe extern "C" fn mremap(
    from: usize,
    old: usize,
    new: usize,
    flags: c_int,
    to: usize,
) -> isize {
    let has_target = flags & (libc::MREMAP_FIXED | libc::MREMAP_DONTUNMAP) != 0;
    // SAFETY: the program vouches for its call.
    unsafe {
        dispatch(
            libc::SYS_mremap,
            [
                from,
                old,
                new,
                word(flags),
                if has_target { to } else { 0 },
                0,
            ],
        )
    }
}

pub unsafe extern "C" fn mlock2(address: usize, len: usize, flags: c_uint) -> isize {
    // SAFETY: the program vouches for its call.
    unsafe { dispatch(libc::SYS_mlock2, [address, len, flags as usize, 0, 0, 0]) }
}

pub unsafe extern "C" fn mlockall(flags: c_int) -> isize {
    // SAFETY: the program vouches for its call.
    unsafe { dispatch(libc::SYS_mlockall, [word(flags), 0, 0, 0, 0, 0]) }
}

pub unsafe extern "C" fn brk(wanted: usize) -> isize {
    // SAFETY: the program vouches for its call, and `sbrk` expects to find the break there.
    unsafe {
        let now = dispatch(libc::SYS_brk, [wanted, 0, 0, 0, 0, 0]).cast_unsigned();
        with_exposed_provenance_mut::<usize>(context().internals.current_break).write(now);
        as_libc(if now < wanted {
            -(libc::ENOMEM as isize)
        } else {
            0
        })
    }
}

/// As libc's does, it reads six arguments however many were passed.
pub unsafe extern "C" fn syscall(
    number: c_long,
    a: usize,
    b: usize,
    c: usize,
    d: usize,
    e: usize,
    f: usize,
) -> isize {
    // SAFETY: the program vouches for its call.
    unsafe { dispatch(number, [a, b, c, d, e, f]) }
}
