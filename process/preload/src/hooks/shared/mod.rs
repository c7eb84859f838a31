//! Shared memory cannot be sealed, so a program may hold no more of it than one Clear.
//!
//! That is anonymous shared memory, memfds, System V segments and huge pages, in all of the program's
//! processes together. Each object counts once and at its full size, for a page that is touched later
//! cannot be refused. There is no ledger to keep in step: a process that wants more looks at what all
//! hold now.
//!
//! These hooks may run inside an allocator or a signal's handler, so they never use the heap.

pub mod growth;
mod holdings;
mod survey;

use std::ffi::c_int;
use std::fmt::{self, Display};

use libc::{MAP_ANONYMOUS, MAP_FIXED, MAP_FIXED_NOREPLACE, MAP_HUGETLB, MAP_PRIVATE, MAP_TYPE};

use super::{complain, context, fork, memory};
use crate::mailbox::Request;
use crate::sys::{self, PAGE_SIZE, failure, int, word};
use holdings::{Holding, Holdings, Name};
pub use survey::{Kind, kind_of};

/// Why the holdings are looked at.
#[derive(Clone, Copy)]
enum Claim {
    /// The process has something new already, and gives it up if it is refused.
    Held,
    /// The same for an anonymous mapping, which is noted in case `/proc` is out of reach.
    Mapped(Holding),
    /// It is about to hold this object, at this size.
    Object(Holding),
    /// It is about to map so many bytes, from this address on, of whatever is mapped there.
    Remap(usize, usize),
}

fn is_limited() -> bool {
    !context().settings.allow_unprotected
}

/// Returns whether the program stays within its limit. If not, the user is told.
fn admit(claim: Claim) -> bool {
    if !is_limited() || holdings::with(|holdings| holdings.cover(claim)) {
        return true;
    }
    let clear = context().mailbox.ask(Request::ClearPages);
    let limit = clear.unwrap_or(0).cast_unsigned();
    let Err(total) = holdings::with(|holdings| weigh(holdings, claim, limit)) else {
        return true;
    };
    complain(format_args!(
        "will not let the program hold {} of shared memory, which stays plaintext: the limit is one \
         Clear, {}. Run it in a container, where all memory is encrypted; or share less, raise \
         --clear-pages, or lift the limit with --allow-unprotected",
        Size(total),
        Size(limit)
    ));
    false
}

/// The error is what the program would hold.
fn weigh(holdings: &mut Holdings, claim: Claim, limit: usize) -> Result<(), usize> {
    let mut wanted = match claim {
        Claim::Held => None,
        Claim::Mapped(object) | Claim::Object(object) => Some(object),
        Claim::Remap(address, len) => match survey::mapped_at(holdings, address, len) {
            None => return Ok(()),
            window => window,
        },
    };
    if survey::update(holdings) && matches!(claim, Claim::Mapped(_)) {
        // It has been found under its real name.
        wanted = None;
    }
    holdings.admit(wanted, limit)
}

struct Size(usize);

impl Display for Size {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0.saturating_mul(PAGE_SIZE >> 10) {
            kib @ ..10_240 => write!(out, "{kib} KiB"),
            kib => write!(out, "{} MiB", kib.div_ceil(1024)),
        }
    }
}

/// At the start of a program, for the descriptors that it has been given.
pub fn check_inherited() {
    if is_limited() && survey::has_any_descriptor() {
        growth::watch_writes();
        if !admit(Claim::Held) {
            fork::exit(1);
        }
    }
}

/// `mmap`, if it is refused, or makes new memory that is shared or in huge pages.
///
/// # Safety
/// The call's own conditions hold.
pub unsafe fn map(arguments: [usize; 6], file: &Kind) -> Option<isize> {
    let [address, len, protection, flags, descriptor, offset] = arguments;
    let flags = int(flags.cast_signed());
    let is_new = flags & MAP_ANONYMOUS != 0 || matches!(file, Kind::Zeros);
    if !is_limited() {
        return None;
    } else if let Kind::Counted(mut object) = *file {
        growth::watch_writes();
        if object.is_huge {
            // To map such a file lengthens it.
            object.pages = object
                .pages
                .max(offset.saturating_add(len).div_ceil(PAGE_SIZE));
        }
        return (!admit(Claim::Object(object))).then_some(failure(libc::ENOMEM));
    } else if !is_new || flags & (MAP_TYPE | MAP_HUGETLB) == MAP_PRIVATE {
        return None;
    }
    // It is made first, so that two processes which ask at once see each other's. Until it is
    // admitted, it replaces nothing and gets no frame.
    let replaces = flags & (MAP_FIXED | MAP_FIXED_NOREPLACE) == MAP_FIXED;
    let (hint, later) = match replaces {
        true => (0, libc::MAP_POPULATE | MAP_FIXED),
        false => (address, libc::MAP_POPULATE),
    };
    let first = [
        hint,
        len,
        protection,
        word(flags & !later),
        descriptor,
        offset,
    ];
    // SAFETY: it is the program's call, and nothing else knows of the mapping before it returns.
    unsafe {
        let mapped = sys::pass(libc::SYS_mmap, first);
        if sys::is_error(mapped) {
            return Some(mapped);
        }
        let start = mapped.cast_unsigned();
        let len = len.next_multiple_of(page_size(flags));
        let place = if replaces { address } else { start };
        let mapping = Holding::new(Name::At(place), len.div_ceil(PAGE_SIZE)).mapped_at(place);
        if !admit(Claim::Mapped(mapping)) {
            sys::call(libc::SYS_munmap, [start, len]);
            return Some(failure(libc::ENOMEM));
        } else if flags & libc::MAP_POPULATE != 0 {
            sys::call(
                libc::SYS_madvise,
                [start, len, word(libc::MADV_POPULATE_READ)],
            );
        }
        Some(match replaces {
            true => memory::put_in_place(mapped, len, address),
            false => mapped,
        })
    }
}

/// `munmap` takes only whole pages of a mapping with these flags.
fn page_size(flags: c_int) -> usize {
    match (
        flags & MAP_HUGETLB,
        flags >> libc::MAP_HUGE_SHIFT & libc::MAP_HUGE_MASK,
    ) {
        (0, _) => PAGE_SIZE,
        (_, 0) => 2 << 20,
        (_, logarithm) => 1 << logarithm,
    }
}

/// The refusal of an `mremap` that would reach further into shared memory than is allowed.
pub fn refuse_remap(address: usize, old: usize, new: usize) -> Option<isize> {
    (new > old && !admit(Claim::Remap(address, new))).then_some(failure(libc::ENOMEM))
}

/// The same for `shmat`.
pub fn refuse_segment(id: usize) -> Option<isize> {
    let segment = survey::segment(int(id.cast_signed()))?;
    (!admit(Claim::Object(segment))).then_some(failure(libc::ENOMEM))
}

/// `shmget`, if it may make a segment. That holds its pages whether or not it is attached.
pub fn get_segment(key: usize, len: usize, flags: usize) -> Option<isize> {
    // SAFETY: the call takes only numbers.
    let get = |len, flags| unsafe { sys::pass(libc::SYS_shmget, [key, len, flags, 0, 0, 0]) };
    let is_private = int(key.cast_signed()) == libc::IPC_PRIVATE;
    if !is_limited() || (!is_private && get(0, 0) != failure(libc::ENOENT)) {
        return None;
    }
    let id = get(len, flags);
    let Some(refusal) = usize::try_from(id).ok().and_then(refuse_segment) else {
        return Some(id);
    };
    // SAFETY: as above.
    unsafe { sys::call(libc::SYS_shmctl, [id.cast_unsigned(), word(libc::IPC_RMID)]) };
    Some(refusal)
}
