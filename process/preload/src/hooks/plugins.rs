//! The writable data of libraries that `dlopen` brings.
//!
//! The loader maps them by system calls of its own, but calls an empty function before and after,
//! for debuggers to stop at. That becomes the hook.

use std::collections::BTreeSet;
use std::ffi::{c_int, c_void};
use std::ptr::with_exposed_provenance;
use std::sync::Mutex;

use libc::{PF_W, PF_X, PT_GNU_RELRO, PT_LOAD, dl_phdr_info};
use memory_backend::space::Source;

use super::context;
use crate::mailbox::Request;
use crate::objects::size;
use crate::patch::{BYTES, Patch};
use crate::sys::PAGE_SIZE;

const CONSISTENT: c_int = 0;
const DELETING: c_int = 2;

/// `struct r_debug`
#[repr(C)]
struct Debug {
    version: c_int,
    objects: *const c_void,
    breakpoint: *mut c_void,
    state: c_int,
}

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

/// What a walk of the loader's list has found.
#[derive(Default)]
struct Walk {
    skipped: usize,
    objects: usize,
    parts: BTreeSet<Part>,
}

pub fn patch(debug: usize) -> Result<Patch, String> {
    const END_BRANCH: [u8; 4] = [0xF3, 0x0F, 0x1E, 0xFA];
    /// All that the instructions for padding are made of.
    const PADDING: [u8; 11] = [
        0x00, 0x0F, 0x1F, 0x2E, 0x40, 0x44, 0x66, 0x80, 0x84, 0x90, 0xCC,
    ];
    // SAFETY: the address is the loader's structure, and that names code.
    let (function, code) = unsafe {
        let function = (*with_exposed_provenance::<Debug>(debug)).breakpoint;
        (function, function.cast::<[u8; BYTES]>().read())
    };
    let (mut known, walk) = (KNOWN.lock().map_err(|error| error.to_string())?, walk(0));
    (known.parts, known.objects) = (walk.parts, walk.objects);
    match code.strip_prefix(&END_BRANCH).unwrap_or(&code) {
        [0xC3, rest @ ..] if rest.iter().all(|byte| PADDING.contains(byte)) => Ok(Patch {
            function,
            hook: changed as _,
        }),
        _ => {
            Err("the loader's _dl_debug_state cannot be redirected. Is a debugger using it?".into())
        }
    }
}

extern "C" fn changed() {
    let context = context();
    // SAFETY: the address is the loader's structure, and its lock is held.
    let state = unsafe { (*with_exposed_provenance::<Debug>(context.internals.debug)).state };
    // A child of `fork` may find it held for ever.
    let Ok(mut known) = KNOWN.try_lock() else {
        return;
    };
    if state == DELETING {
        known.is_stale = true;
        context.mailbox.ask(Request::BeforeUnloading);
    } else if state == CONSISTENT {
        let is_stale = std::mem::take(&mut known.is_stale);
        let now = walk(if is_stale { 0 } else { known.objects });
        known.objects = now.objects;
        if is_stale {
            for gone in known.parts.difference(&now.parts) {
                context.mailbox.ask(Request::Unloaded(gone.start, gone.len));
            }
            known.parts.retain(|part| now.parts.contains(part));
        }
        for new in now.parts.into_iter().filter(|new| known.parts.insert(*new)) {
            let is_file = new.is_file;
            let request = Request::Adopt(new.start, new.len, Source::Plugin { is_file });
            context.mailbox.ask(request);
        }
    }
}

/// Counts the objects of the program's namespace, and finds the parts of all but the first few.
fn walk(skipped: usize) -> Walk {
    unsafe extern "C" fn visit(object: *mut dl_phdr_info, _: usize, walk: *mut c_void) -> c_int {
        // SAFETY: the loader describes an object, and passes on our pointer.
        let (base, headers, walk) = unsafe {
            let object = &*object;
            let headers = std::slice::from_raw_parts(object.dlpi_phdr, object.dlpi_phnum.into());
            (size(object.dlpi_addr), headers, &mut *walk.cast::<Walk>())
        };
        walk.objects += 1;
        if walk.objects <= walk.skipped {
            return 0;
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
                walk.parts.extend((len > 0).then_some(Part {
                    start,
                    len,
                    is_file,
                }));
            }
        }
        0
    }
    let mut walk = Walk {
        skipped,
        ..Walk::default()
    };
    // SAFETY: `visit` takes this type.
    unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut walk).cast()) };
    walk
}
