//! Shared memory cannot be sealed, so a program may hold no more of it than one Clear.
//!
//! That is anonymous shared memory, memfds, System V segments and huge pages, in all of the program's
//! processes together. Each object counts once and at its full size, for a page that is touched later
//! cannot be refused. There is no ledger to keep in step: a process that wants more looks at what all
//! hold now.
//!
//! These hooks may run inside an allocator or a signal's handler, so they never use the heap.

mod admission;
pub mod growth;
mod holdings;
mod survey;

use libc::{MAP_ANONYMOUS, MAP_HUGETLB, MAP_POPULATE, MAP_PRIVATE, MAP_TYPE};

use super::context::{exit, put_in_place};
use crate::sys::{self, Call, PAGE_SIZE, failure, int, word};
use admission::{admit, is_limited};
use holdings::{Claim, Holding, Name};
pub use survey::{Kind, kind_of};

/// At the start of a program, for the descriptors that it has been given.
pub fn check_inherited() {
    if is_limited() && survey::has_any_descriptor() {
        growth::watch_writes();
        if !admit(Claim::Held) {
            exit(1);
        }
    }
}

/// `mmap`, if it is refused, or makes new memory that is shared or in huge pages.
pub fn map(call: &Call, file: &Kind) -> Option<isize> {
    let [_, len, _, flags, _, offset] = call.arguments();
    let flags = int(flags);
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
    let aside = match call.aside(MAP_POPULATE) {
        Ok(aside) => aside,
        Err(refusal) => return Some(refusal),
    };
    let (start, len) = (aside.addresses().start, aside.addresses().len());
    let place = call.replaced().map_or(start, |(place, _)| place);
    let mapping = Holding::new(Name::At(place), len.div_ceil(PAGE_SIZE)).mapped_at(place);
    if !admit(Claim::Mapped(mapping)) {
        return Some(failure(libc::ENOMEM));
    } else if flags & MAP_POPULATE != 0 {
        let populate = [start, len, word(libc::MADV_POPULATE_READ)];
        sys::call(libc::SYS_madvise, populate);
    }
    Some(put_in_place(aside))
}

/// The refusal of an `mremap` that would reach further into shared memory than is allowed.
pub fn refuse_remap(address: usize, old: usize, new: usize) -> Option<isize> {
    (new > old && !admit(Claim::Remap(address, new))).then_some(failure(libc::ENOMEM))
}

/// The same for `shmat`.
pub fn refuse_segment(id: usize) -> Option<isize> {
    let segment = survey::segment(int(id))?;
    (!admit(Claim::Object(segment))).then_some(failure(libc::ENOMEM))
}

/// `shmget`, if it may make a segment. That holds its pages whether or not it is attached.
pub fn get_segment(key: usize, len: usize, flags: usize) -> Option<isize> {
    let get = |len, flags| sys::pass(libc::SYS_shmget, [key, len, flags]);
    let is_private = int(key) == libc::IPC_PRIVATE;
    if !is_limited() || (!is_private && get(0, 0) != failure(libc::ENOENT)) {
        return None;
    }
    let id = get(len, flags);
    let Some(refusal) = usize::try_from(id).ok().and_then(refuse_segment) else {
        return Some(id);
    };
    sys::call(libc::SYS_shmctl, [id.cast_unsigned(), word(libc::IPC_RMID)]);
    Some(refusal)
}
