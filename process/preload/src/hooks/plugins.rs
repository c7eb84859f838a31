//! The writable data of libraries that `dlopen` brings.
//!
//! The loader maps them by system calls of its own, but calls an empty function before and after,
//! for debuggers to stop at. That becomes the hook.

use std::collections::BTreeSet;
use std::ffi::c_int;
use std::sync::Mutex;

use libc::{PF_W, PF_X, PT_GNU_RELRO, PT_LOAD};
use memory_backend::space::Source;

use super::context::ask;
use crate::mailbox::Request;
use crate::sys::{self, PAGE_SIZE, size};

const CONSISTENT: c_int = 0;
const DELETING: c_int = 2;

/// Addresses that stay writable.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Part {
    start: usize,
    len: usize,
    is_file: bool,
}

struct Known {
    parts: BTreeSet<Part>,
    /// The loader lists new objects after these.
    objects: usize,
    /// Some of them are being unloaded.
    is_stale: bool,
}

/// The objects as last seen. The loader's own lock is held around the hook.
static KNOWN: Mutex<Known> = Mutex::new(Known {
    parts: BTreeSet::new(),
    objects: 0,
    is_stale: false,
});

pub fn prepare() {
    if let Ok(mut known) = KNOWN.lock() {
        (known.objects, known.parts) = walk(0);
    }
}

pub fn changed(state: c_int) {
    // A child of `fork` may find it held for ever.
    let Ok(mut known) = KNOWN.try_lock() else {
        return;
    };
    if state == DELETING {
        known.is_stale = true;
        ask(Request::BeforeUnloading);
    } else if state == CONSISTENT {
        let is_stale = std::mem::take(&mut known.is_stale);
        let (objects, now) = walk(if is_stale { 0 } else { known.objects });
        known.objects = objects;
        if is_stale {
            for gone in known.parts.difference(&now) {
                ask(Request::Unloaded(gone.start, gone.len));
            }
            known.parts.retain(|part| now.contains(part));
        }
        for new in now.into_iter().filter(|new| known.parts.insert(*new)) {
            let is_file = new.is_file;
            let request = Request::Adopt(new.start, new.len, Source::Plugin { is_file });
            ask(request);
        }
    }
}

/// Counts the objects of the program's namespace, and finds the parts of all but the first few.
fn walk(skipped: usize) -> (usize, BTreeSet<Part>) {
    let (mut objects, mut parts) = (0, BTreeSet::new());
    sys::for_each_object(|base, headers| {
        objects += 1;
        if objects <= skipped {
            return;
        }
        let down = |offset| (base + size(offset)) / PAGE_SIZE * PAGE_SIZE;
        let up = |offset| (base + size(offset)).next_multiple_of(PAGE_SIZE);
        let fixed = headers.iter().find(|header| header.p_type == PT_GNU_RELRO);
        let fixed = fixed.map_or(0..0, |header| {
            down(header.p_vaddr)..down(header.p_vaddr + header.p_memsz)
        });
        for header in headers
            .iter()
            .filter(|h| h.p_type == PT_LOAD && h.p_flags & (PF_W | PF_X) == PF_W)
        {
            let start = Some(down(header.p_vaddr))
                .filter(|start| !fixed.contains(start))
                .unwrap_or(fixed.end);
            let [file_end, end] =
                [header.p_filesz, header.p_memsz].map(|len| up(header.p_vaddr + len).max(start));
            for (start, end, is_file) in [(start, file_end, true), (file_end, end, false)] {
                let len = end.saturating_sub(start);
                parts.extend((len > 0).then_some(Part {
                    start,
                    len,
                    is_file,
                }));
            }
        }
    });
    (objects, parts)
}
