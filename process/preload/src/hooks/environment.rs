//! The environment of the next program: the one that it is given, with our variables put back.
//!
//! This may be a child of `vfork` on a small stack, so it never uses the heap.

use std::cell::Cell;
use std::env::var_os;
use std::ffi::{CStr, CString, c_char};
use std::os::unix::ffi::OsStrExt;
use std::ptr::{null, with_exposed_provenance, with_exposed_provenance_mut};
use std::slice;

use process::launch;

use super::context;
use crate::mailbox::Request;
use crate::sys::{self, PAGE_SIZE, address, word};

const PRELOAD: &[u8] = b"LD_PRELOAD=";
/// The words of stack for a new environment. A larger one gets a mapping.
const ON_STACK: usize = 512;

thread_local! {
    /// The address and length of that mapping. A child of `vfork` leaves it to the thread that
    /// started it, which uses it again.
    static ROOM: Cell<(usize, usize)> = const { Cell::new((0, 0)) };
}

/// What this process was started with.
pub struct Ours {
    pub library: &'static CStr,
    /// As `NAME=value`.
    variables: Vec<CString>,
}

impl Ours {
    pub fn new(library: &'static CStr) -> Self {
        let entry = |name: &str| {
            CString::new([name.as_bytes(), b"=", var_os(name)?.as_bytes()].concat()).ok()
        };
        let names = [launch::PAGES, launch::LINK, launch::SETTINGS];
        let variables = names.into_iter().filter_map(entry).collect();
        Self { library, variables }
    }
}

/// Reads the program's strings as the kernel would: a bad pointer is an error, and no crash.
#[derive(Clone, Default)]
pub struct Reader {
    /// Pages that were readable a moment ago: a list's, and a string's.
    pages: [usize; 2],
}

impl Reader {
    fn can_read(&mut self, which: usize, address: usize) -> Option<()> {
        let page = address / PAGE_SIZE + 1;
        let is_readable = self.pages[which] == page || sys::is_readable(address);
        is_readable.then(|| self.pages[which] = page)
    }

    /// # Safety
    /// The string, if there is one, does not change while it is used.
    pub unsafe fn string<'a>(&mut self, start: usize) -> Option<&'a CStr> {
        for at in start.. {
            self.can_read(1, at)?;
            // SAFETY: the byte can be read, and so can all before it.
            unsafe {
                if with_exposed_provenance::<u8>(at).read() == 0 {
                    return Some(CStr::from_ptr(with_exposed_provenance(start)));
                }
            }
        }
        None
    }

    /// The strings of a list that ends with null, or is null. A bad one is `None`.
    ///
    /// # Safety
    /// They do not change while they are used.
    pub unsafe fn list<'a>(
        mut self,
        list: usize,
    ) -> impl Iterator<Item = Option<&'a CStr>> + Clone {
        (list..)
            .step_by(8)
            .take_while(move |_| list != 0)
            .map_while(move |at| {
                if self
                    .can_read(0, at)
                    .and_then(|()| self.can_read(0, at + 7))
                    .is_none()
                {
                    return Some(None);
                }
                // SAFETY: the word can be read, and the caller vouches for the string.
                unsafe {
                    let start = with_exposed_provenance::<usize>(at).read_unaligned();
                    (start != 0).then(|| self.string(start))
                }
            })
    }
}

/// Calls `execute` with the address of the new environment, which has our library if it is `wanted`.
pub fn with_ours<'a>(
    given: impl Iterator<Item = &'a CStr> + Clone,
    wanted: bool,
    execute: impl FnOnce(usize) -> isize,
) -> isize {
    let ours = &context().ours;
    let given = given.filter(|entry| !would_weaken_the_root(entry));
    let theirs = given
        .clone()
        .filter_map(|entry| entry.to_bytes().strip_prefix(PRELOAD));
    let theirs = theirs.last().unwrap_or_default();
    let line = PRELOAD.len() + theirs.len() + ours.library.count_bytes() + 2;
    let pointers = given.clone().count() + ours.variables.len() + 2;
    let words = pointers + line.div_ceil(8);

    let mut on_stack = [null::<c_char>(); ON_STACK];
    let room = match words {
        ..=ON_STACK => on_stack.as_mut_ptr(),
        _ => match mapped_room(8 * words) {
            Ok(start) => with_exposed_provenance_mut(start),
            Err(refusal) => return refusal,
        },
    };
    // SAFETY: the room has that many words, and is this call's alone.
    let (pointers, line) = unsafe {
        room.write_bytes(0, words);
        let line = slice::from_raw_parts_mut(room.add(pointers).cast(), line);
        (slice::from_raw_parts_mut(room, pointers), line)
    };
    let preloads = write_preloads(line, theirs, wanted).then_some(line.as_ptr().cast());

    fn name(entry: &CStr) -> Option<&[u8]> {
        entry.to_bytes().split(|&byte| byte == b'=').next()
    }
    let lacking = ours.variables.iter().map(CString::as_c_str);
    let lacking = lacking.filter(|ours| given.clone().all(|entry| name(entry) != name(ours)));
    let kept = given
        .clone()
        .filter(|entry| !entry.to_bytes().starts_with(PRELOAD));
    let all = kept
        .map(CStr::as_ptr)
        .chain(lacking.map(CStr::as_ptr))
        .chain(preloads);
    pointers
        .iter_mut()
        .zip(all)
        .for_each(|(to, entry)| *to = entry);
    execute(address(room))
}

fn would_weaken_the_root(entry: &CStr) -> bool {
    match entry.to_bytes().strip_prefix(launch::SETTINGS.as_bytes()) {
        Some([b'=', text @ ..]) => !context().settings.allow_for_a_child(text),
        _ => false,
    }
}

/// Fills the zeroed `line` with the variable. Returns false if that names no library.
fn write_preloads(line: &mut [u8], theirs: &[u8], with_ours: bool) -> bool {
    let ours = context().ours.library.to_bytes();
    let theirs = theirs.split(|byte| b": ".contains(byte));
    let is_lacking = with_ours && theirs.clone().all(|name| name != ours);
    let names = theirs.filter(|&name| !name.is_empty() && (with_ours || name != ours));
    let names = names.chain(is_lacking.then_some(ours));
    let list = names.flat_map(|name| b":".iter().chain(name)).skip(1);
    let written = line.iter_mut().zip(PRELOAD.iter().chain(list));
    written.map(|(to, byte)| *to = *byte).count() > PRELOAD.len()
}

fn mapped_room(len: usize) -> Result<usize, isize> {
    if ROOM.get().1 < len {
        release();
        let access = word(libc::PROT_READ | libc::PROT_WRITE);
        let flags = word(libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
        let start = context()
            .mailbox
            .ask(Request::Mmap([0, len, access, flags]));
        let start = start.unwrap_or(sys::failure(libc::ENOMEM));
        if sys::is_error(start) {
            return Err(start);
        }
        ROOM.set((start.cast_unsigned(), len));
    }
    Ok(ROOM.get().0)
}

/// Unmaps the calling thread's room, if it has one.
pub fn release() {
    if let (start, len @ 1..) = ROOM.take() {
        context().mailbox.ask(Request::Munmap(start, len));
    }
}
