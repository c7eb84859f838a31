//! The calls that change mappings. Each has the contract of its namesake.

use std::ffi::{c_int, c_long};
use std::ptr::with_exposed_provenance_mut;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use libc::{MAP_ANONYMOUS, MAP_FIXED, MAP_FIXED_NOREPLACE, MAP_HUGETLB, MAP_PRIVATE, MAP_TYPE};

use super::calls::dispatch;
use super::shared::{self, Kind};
use super::{context, seccomp};
use crate::mailbox::Request;
use crate::sys::{self, PAGE_SIZE, address, as_libc, failure, int, word};

/// Until the program calls `mseal`, `mprotect` is no concern of the pager's.
static HAS_CALLED_MSEAL: AtomicBool = AtomicBool::new(false);

fn ask(request: Request) -> Option<isize> {
    context().mailbox.ask(request)
}

/// Makes the system call `number` if it involves paged memory.
///
/// # Safety
/// The call's own conditions hold.
pub unsafe fn change(number: c_long, arguments: [usize; 6]) -> Option<isize> {
    let [a, b, c, d, e, _] = arguments;
    // SAFETY: the program vouches for its call.
    unsafe {
        match number {
            libc::SYS_mmap => map(arguments),
            libc::SYS_munmap => ask(Request::Munmap(a, b)),
            libc::SYS_mremap => {
                ask(Request::Mremap([a, b, c, d, e])).or_else(|| shared::refuse_remap(a, b, c))
            }
            libc::SYS_madvise => ask(Request::Madvise(a, b, int(c.cast_signed()))),
            libc::SYS_brk => ask(Request::Brk(a)),
            libc::SYS_shmat => {
                shared::refuse_segment(a).or_else(|| attach(a, b, int(c.cast_signed())))
            }
            libc::SYS_mprotect | libc::SYS_pkey_mprotect => protect(number, arguments),
            // With no length, the kernel says only whether it would take the call.
            libc::SYS_mseal => match sys::pass(number, [a, 0, c, 0, 0, 0]) {
                0 => {
                    HAS_CALLED_MSEAL.store(true, SeqCst);
                    ask(Request::Mseal(a, b))
                }
                refusal => Some(refusal),
            },
            // Paged memory is kept from swap already, and must stay so.
            libc::SYS_mlock | libc::SYS_mlock2 | libc::SYS_munlock => ask(Request::Overlaps(a, b)),
            libc::SYS_munlockall => Some(0),
            // Locking must not give frames to a range before the pager has it.
            libc::SYS_mlockall if a != 0 => Some(sys::pass(
                number,
                [a | word(libc::MCL_ONFAULT), 0, 0, 0, 0, 0],
            )),
            _ => None,
        }
    }
}

unsafe fn map(arguments: [usize; 6]) -> Option<isize> {
    let [address, len, protection, flags, file, offset] = arguments;
    let mut flags = int(flags.cast_signed());
    let kind = match flags & MAP_ANONYMOUS {
        0 => shared::kind_of(int(file.cast_signed())),
        _ => Kind::Other,
    };
    if matches!(kind, Kind::Zeros) && flags & MAP_TYPE == MAP_PRIVATE {
        flags |= MAP_ANONYMOUS;
    }
    if !offset.is_multiple_of(PAGE_SIZE) {
        return None;
    }
    // SAFETY: it is the program's call.
    if let Some(result) = unsafe { shared::map(arguments, &kind) } {
        return Some(result);
    } else if flags & (MAP_TYPE | MAP_ANONYMOUS | MAP_HUGETLB) == MAP_PRIVATE | MAP_ANONYMOUS {
        if seccomp::has_filter() {
            // The pager's call would escape the filter, which may forbid executable memory.
            let empty = [address, 0, protection, word(flags), file, offset];
            // SAFETY: with no length it maps nothing.
            let verdict = unsafe { sys::pass(libc::SYS_mmap, empty) };
            if verdict != failure(libc::EINVAL) {
                return Some(verdict);
            }
        }
        return ask(Request::Mmap([address, len, protection, word(flags)]));
    } else if flags & (MAP_FIXED | MAP_FIXED_NOREPLACE) != MAP_FIXED {
        return None;
    }
    ask(Request::Overlaps(address, len))?;
    let elsewhere = [0, len, protection, word(flags & !MAP_FIXED), file, offset];
    // SAFETY: the kernel chooses the address, and the program has asked for the other to be replaced.
    Some(unsafe { put_in_place(sys::pass(libc::SYS_mmap, elsewhere), len, address) })
}

/// `shmat`, which replaces mappings if it has `SHM_REMAP`.
unsafe fn attach(id: usize, mut at: usize, flags: c_int) -> Option<isize> {
    if flags & libc::SHM_RND != 0 {
        at -= at % PAGE_SIZE;
    }
    if flags & libc::SHM_REMAP == 0 || at == 0 {
        return None;
    }
    // SAFETY: zeros are a valid description, and the call fills it in.
    let len = unsafe {
        let mut about: libc::shmid_ds = std::mem::zeroed();
        sys::call(
            libc::SYS_shmctl,
            [id, word(libc::IPC_STAT), address(&raw mut about)],
        );
        about.shm_segsz
    };
    ask(Request::Overlaps(at, len))?;
    let elsewhere = [id, 0, word(flags & !libc::SHM_REMAP), 0, 0, 0];
    // SAFETY: as in `map`.
    Some(unsafe { put_in_place(sys::pass(libc::SYS_shmat, elsewhere), len, at) })
}

/// The pager lacks the program's descriptors and rights. So what is to replace paged memory is
/// `mapped` elsewhere, for the pager to move to its `place`.
pub(super) unsafe fn put_in_place(mapped: isize, len: usize, place: usize) -> isize {
    if sys::is_error(mapped) {
        return mapped;
    }
    let flags = word(libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED);
    let arguments = [mapped.cast_unsigned(), len, len, flags, place];
    // SAFETY: the caller vouches for the place.
    let placed = ask(Request::Mremap(arguments))
        .unwrap_or_else(|| unsafe { sys::call(libc::SYS_mremap, arguments) });
    if sys::is_error(placed) {
        // SAFETY: nothing else knows of it.
        unsafe { sys::call(libc::SYS_munmap, [mapped.cast_unsigned(), len]) };
    }
    placed
}

/// As the kernel does, it changes what lies before the first page that `mseal` protects.
unsafe fn protect(number: c_long, mut arguments: [usize; 6]) -> Option<isize> {
    let [start, len, ..] = arguments;
    if !HAS_CALLED_MSEAL.load(SeqCst) {
        return None;
    }
    arguments[1] = ask(Request::FirstImmutable(start, len))?.cast_unsigned() - start;
    // SAFETY: it is a part of the program's call.
    Some(match unsafe { sys::pass(number, arguments) } {
        0 => failure(libc::EPERM),
        refusal => refusal,
    })
}

pub unsafe extern "C" fn pkey_mprotect(at: usize, len: usize, access: c_int, key: c_int) -> isize {
    let number = match key {
        -1 => libc::SYS_mprotect,
        _ => libc::SYS_pkey_mprotect,
    };
    // SAFETY: the program vouches for its call.
    unsafe { dispatch(number, [at, len, word(access), word(key), 0, 0]) }
}

pub unsafe extern "C" fn mremap(
    from: usize,
    old: usize,
    new: usize,
    flags: c_int,
    to: usize,
) -> isize {
    let has_target = flags & (libc::MREMAP_FIXED | libc::MREMAP_DONTUNMAP) != 0;
    let to = if has_target { to } else { 0 };
    // SAFETY: the program vouches for its call.
    unsafe { dispatch(libc::SYS_mremap, [from, old, new, word(flags), to, 0]) }
}

pub unsafe extern "C" fn brk(wanted: usize) -> isize {
    // SAFETY: the program vouches for its call, and `sbrk` expects to find the break there.
    unsafe {
        let now = dispatch(libc::SYS_brk, [wanted, 0, 0, 0, 0, 0]).cast_unsigned();
        with_exposed_provenance_mut::<usize>(context().internals.current_break).write(now);
        as_libc(if now < wanted {
            failure(libc::ENOMEM)
        } else {
            0
        })
    }
}
