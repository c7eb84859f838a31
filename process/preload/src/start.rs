//! Starts the pager, redirects libc, and hands over the memory that the program has so far.

use std::env::var_os;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::fs::File;
use std::io::Read;
use std::ops::Range;
use std::ptr::with_exposed_provenance;

use memory_backend::space::Source;
use process::launch::{self, LinkAddress, Settings};

use crate::hooks::{self, Hooks, environment::Ours};
use crate::mailbox::{Mailbox, Request};
use crate::objects::{Libc, LinkMap, object_at};
use crate::pager::{self, Layout, Start};
use crate::patch::Patch;
use crate::sys::{self, PAGE_SIZE, word};

pub type Constructor = unsafe extern "C" fn(c_int, *const *const c_char, *mut *mut c_char);

unsafe extern "C" {
    static mut environ: *mut *mut c_char;
    static __libc_stack_end: *const c_void;
}

/// # Safety
/// Only the loader may call it.
pub unsafe extern "C" fn start(
    _: c_int,
    arguments: *const *const c_char,
    variables: *mut *mut c_char,
) {
    let Some(library) = object_at(start as *const c_void) else {
        return;
    };
    if !library.is_in_first_namespace() {
        return;
    }
    // SAFETY: there is no other thread, and libc is about to store the same. An allocator that we
    // wake will want its settings.
    let first_argument = unsafe {
        environ = variables;
        arguments.read().addr()
    };
    if let Some(pages) = var_os(launch::PAGES)
        && let Err(cause) = take_over(library, &pages.to_string_lossy(), first_argument)
    {
        pager::report::die(cause);
    }
}

fn take_over(library: &LinkMap, pages: &str, first_argument: usize) -> Result<(), String> {
    // The wiper of the program that this process ran before, if there was one.
    // SAFETY: no status is asked for.
    unsafe { sys::call(libc::SYS_wait4, [usize::MAX, 0, word(libc::__WCLONE)]) };
    let clear_pages = (pages.parse()).map_err(|_| format!("{} is not a number", launch::PAGES))?;
    let libc = Libc::find()?;
    let start = Start {
        layout: Layout::of(libc)?,
        clear_pages,
        settings: var_os(launch::SETTINGS)
            .and_then(|text| Settings::from_text(&text))
            .ok_or_else(|| format!("{} is missing or damaged", launch::SETTINGS))?,
        link: var_os(launch::LINK).and_then(|text| LinkAddress::from_text(&text)),
    };
    let (start_pager, mut own_code) = load_again(library)?;
    let loader = object_at(libc.symbol(c"_dl_get_tls_static_info")?);
    let mut spared = [own_code.clone(), Vec::from_iter(loader.map(LinkMap::span))].concat();
    spared.sort_by_key(|range| range.start);
    own_code.push(library.span());
    // SAFETY: the loader keeps the name for good.
    let ours = Ours::new(unsafe { CStr::from_ptr(library.name) });
    let hooks = Hooks::find(libc, ours, start.settings.clone(), own_code)?;

    // From here on nothing may be allocated or freed, or the list would be out of date.
    let mut maps = Vec::with_capacity(1 << 20);
    (File::open("/proc/self/maps").and_then(|mut file| file.read_to_end(&mut maps)))
        .map_err(|error| format!("cannot read /proc/self/maps: {error}"))?;
    // SAFETY: this is the second copy's `pager::start`, and it is called once.
    let mailbox = unsafe { &*start_pager(&start) };
    hooks.install(mailbox)?;
    for line in maps.split(|&byte| byte == b'\n') {
        let Some((range, source)) = writable(line) else {
            continue;
        };
        if source == Source::Stack {
            adopt_stack(mailbox, range, first_argument);
        } else {
            adopt_but(mailbox, range, source, &spared);
        }
    }
    hooks::threads::watch_this_thread();
    hooks::shared::check_inherited();
    Ok(())
}

/// Loads this library into a new namespace. Returns its `pager::start`, and the ranges of that
/// namespace's objects.
fn load_again(library: &LinkMap) -> Result<(pager::Entry, Vec<Range<usize>>), String> {
    // SAFETY: the name is valid, and the copy's constructor does nothing.
    let handle = unsafe { libc::dlmopen(libc::LM_ID_NEWLM, library.name, libc::RTLD_NOW) };
    // SAFETY: a handle is a link map.
    let Some(copy) = (unsafe { handle.cast::<LinkMap>().as_ref() }) else {
        // SAFETY: there is a message after a failure.
        let cause = unsafe { CStr::from_ptr(libc::dlerror()) };
        return Err(format!(
            "cannot load the pager: {}",
            cause.to_string_lossy()
        ));
    };
    // SAFETY: the loader's list is whole, and there is no other thread to change it.
    let objects = std::iter::successors(Some(copy), |object| unsafe { object.next.as_ref() });
    // The loader is in every namespace, and is the program's too.
    let is_a_copy = |object: &&LinkMap| {
        object_at(with_exposed_provenance(object.base)).is_some_and(|o| !o.is_in_first_namespace())
    };
    let spans: Vec<_> = objects.filter(is_a_copy).map(LinkMap::span).collect();
    spans.iter().cloned().for_each(sys::mark_as_ours);
    let mmap = Libc::of(copy).symbol(c"mmap")?;
    let in_the_copy =
        |function: *const c_void| function.expose_provenance() - library.base + copy.base;
    let hook = with_exposed_provenance(in_the_copy(pager::zone::map as _));
    let patch = Patch::of_function(mmap, hook, c"mmap")?;
    // SAFETY: no thread runs in that namespace yet, and the hook has the function's type.
    unsafe { patch.apply() }
        .map_err(|error| format!("cannot redirect libc's functions: {error}"))?;
    let entry = in_the_copy(pager::start as _);
    // SAFETY: the copy has the same function at the same offset.
    Ok((
        unsafe { std::mem::transmute::<usize, pager::Entry>(entry) },
        spans,
    ))
}

/// A line of `/proc/self/maps`, if it is of private, writable memory.
fn writable(line: &[u8]) -> Option<(Range<usize>, Source)> {
    let mut fields = line
        .split(|&byte| byte == b' ')
        .filter(|field| !field.is_empty());
    let (start, end) = str::from_utf8(fields.next()?).ok()?.split_once('-')?;
    let [start, end] = [start, end].map(|hex| usize::from_str_radix(hex, 16).ok());
    let (permissions, inode, name) = (fields.next()?, fields.nth(2)?, fields.next());
    let source = match (permissions, inode, name) {
        ([b'r', b'w', _, b'p'], b"0", Some(b"[stack]")) => Source::Stack,
        ([b'r', b'w', _, b'p'], b"0", _) => Source::Anonymous,
        (b"rw-p", _, _) => Source::File,
        _ => return None,
    };
    Some((start?..end?, source))
}

fn adopt_but(mailbox: &Mailbox, mut range: Range<usize>, source: Source, spared: &[Range<usize>]) {
    for spared in spared.iter().chain([&(usize::MAX..usize::MAX)]) {
        let end = range.end.min(spared.start);
        if range.start < end {
            mailbox.ask(Request::Adopt(range.start, end - range.start, source));
        }
        range.start = range.start.max(spared.end);
    }
}

/// The kernel reads the arguments and the environment for `ps` without waiting for a pager, so they
/// stay plaintext. But libc takes the mapping that holds `__libc_stack_end` for the whole stack.
fn adopt_stack(mailbox: &Mailbox, range: Range<usize>, first_argument: usize) {
    // SAFETY: the loader has set it for good.
    let top = (unsafe { __libc_stack_end }.addr() + 1).next_multiple_of(PAGE_SIZE);
    // The kernel starts it 128 KiB long, far more than these calls need.
    mailbox.ask(Request::Adopt(
        range.start,
        top - range.start,
        Source::Stack,
    ));
    mailbox.ask(Request::Keep(first_argument, None));
}
