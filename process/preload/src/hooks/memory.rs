//! The calls that change mappings. Each has the contract of its namesake.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use libc::{MAP_ANONYMOUS, MAP_HUGETLB, MAP_PRIVATE, MAP_TYPE};

use super::context::{ask, put_in_place};
use super::seccomp;
use super::shared::{self, Kind};
use crate::mailbox::Request;
use crate::sys::{self, Call, PAGE_SIZE, failure, int, word};

/// Until the program calls `mseal`, `mprotect` is no concern of the pager's.
static HAS_CALLED_MSEAL: AtomicBool = AtomicBool::new(false);

/// Makes the `call` if it involves paged memory.
pub fn change(call: &Call) -> Option<isize> {
    let (number, [a, b, c, d, e, _]) = (call.number(), call.arguments());
    match number {
        libc::SYS_mmap => map(call),
        libc::SYS_munmap => ask(Request::Munmap(a, b)),
        libc::SYS_mremap => {
            ask(Request::Mremap([a, b, c, d, e])).or_else(|| shared::refuse_remap(a, b, c))
        }
        libc::SYS_madvise => ask(Request::Madvise(a, b, int(c))),
        libc::SYS_brk => ask(Request::Brk(a)),
        libc::SYS_shmat => shared::refuse_segment(a).or_else(|| replace(call)),
        libc::SYS_mprotect | libc::SYS_pkey_mprotect => protect(call),
        // With no length, the kernel says only whether it would take the call.
        libc::SYS_mseal => match sys::pass(number, [a, 0, c]) {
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
        libc::SYS_mlockall if a != 0 => Some(sys::pass(number, [a | word(libc::MCL_ONFAULT)])),
        _ => None,
    }
}

fn map(call: &Call) -> Option<isize> {
    let [address, len, protection, flags, file, offset] = call.arguments();
    let mut flags = int(flags);
    let kind = match flags & MAP_ANONYMOUS {
        0 => shared::kind_of(int(file)),
        _ => Kind::Other,
    };
    if matches!(kind, Kind::Zeros) && flags & MAP_TYPE == MAP_PRIVATE {
        flags |= MAP_ANONYMOUS;
    }
    if !offset.is_multiple_of(PAGE_SIZE) {
        return None;
    }
    if let Some(result) = shared::map(call, &kind) {
        return Some(result);
    } else if flags & (MAP_TYPE | MAP_ANONYMOUS | MAP_HUGETLB) == MAP_PRIVATE | MAP_ANONYMOUS {
        if seccomp::has_filter() {
            // The pager's call would escape the filter, which may forbid executable memory.
            let empty = [address, 0, protection, word(flags), file, offset];
            let verdict = sys::pass(libc::SYS_mmap, empty);
            if verdict != failure(libc::EINVAL) {
                return Some(verdict);
            }
        }
        return ask(Request::Mmap([address, len, protection, word(flags)]));
    }
    replace(call)
}

/// `mmap` or `shmat`, if it replaces paged memory.
fn replace(call: &Call) -> Option<isize> {
    let (place, len) = call.replaced()?;
    ask(Request::Overlaps(place, len))?;
    Some(call.aside(0).map_or_else(|refusal| refusal, put_in_place))
}

/// As the kernel does, it changes what lies before the first page that `mseal` protects.
fn protect(call: &Call) -> Option<isize> {
    let [start, len, ..] = call.arguments();
    if !HAS_CALLED_MSEAL.load(SeqCst) {
        return None;
    }
    let end = ask(Request::FirstImmutable(start, len))?.cast_unsigned();
    Some(match call.protect_only(end - start) {
        0 => failure(libc::EPERM),
        refusal => refusal,
    })
}
