//! The environment of the next program: the one that it is given, with our variables put back.
//!
//! This may be a child of `vfork` on a small stack, so it never uses the heap.

use std::env::var_os;
use std::ffi::{CStr, CString};
use std::os::unix::ffi::OsStrExt;

use process::launch;

use super::context::context;
use crate::sys::{address, room};

const PRELOAD: &[u8] = b"LD_PRELOAD=";
/// The bytes of stack for a new environment. A larger one gets a mapping.
const ON_STACK: usize = 4096;

/// Those that this process was started with, as `NAME=value`.
pub fn our_variables() -> Vec<CString> {
    let entry =
        |name: &str| CString::new([name.as_bytes(), b"=", var_os(name)?.as_bytes()].concat()).ok();
    let names = [launch::PAGES, launch::LINK, launch::SETTINGS];
    names.into_iter().filter_map(entry).collect()
}

/// Calls `execute` with the address of the new environment, which has our library if it is `wanted`.
pub fn with_ours<'a>(
    given: impl Iterator<Item = &'a CStr> + Clone,
    wanted: bool,
    execute: impl FnOnce(usize) -> isize,
) -> isize {
    let ours = context();
    let given = given.filter(|entry| !would_weaken_the_root(entry));
    let theirs = given
        .clone()
        .filter_map(|entry| entry.to_bytes().strip_prefix(PRELOAD));
    let theirs = theirs.last().unwrap_or_default();
    let line = PRELOAD.len() + theirs.len() + ours.library.count_bytes() + 2;
    let pointers = 8 * (given.clone().count() + ours.variables.len() + 2);

    fn name(entry: &CStr) -> Option<&[u8]> {
        entry.to_bytes().split(|&byte| byte == b'=').next()
    }
    let lacking = ours.variables.iter().map(CString::as_c_str);
    let lacking = lacking.filter(|ours| given.clone().all(|entry| name(entry) != name(ours)));
    let kept = given
        .clone()
        .filter(|entry| !entry.to_bytes().starts_with(PRELOAD));
    let entries = kept
        .map(|entry| address(entry))
        .chain(lacking.map(|entry| address(entry)));
    let fill_and_execute = |zeros: &mut [u8]| {
        let (list, line) = zeros.split_at_mut(pointers);
        let preloads = write_preloads(line, theirs, wanted).then(|| address(line));
        for (to, entry) in list
            .as_chunks_mut()
            .0
            .iter_mut()
            .zip(entries.chain(preloads))
        {
            *to = entry.to_ne_bytes();
        }
        execute(address(list))
    };
    match pointers + line {
        len @ ..=ON_STACK => fill_and_execute(&mut [0; ON_STACK][..len]),
        len => room::with(context().mailbox, len, fill_and_execute),
    }
}

fn would_weaken_the_root(entry: &CStr) -> bool {
    match entry.to_bytes().strip_prefix(launch::SETTINGS.as_bytes()) {
        Some([b'=', text @ ..]) => !context().settings.allow_for_a_child(text),
        _ => false,
    }
}

/// Fills the zeroed `line` with the variable. Returns false if that names no library.
fn write_preloads(line: &mut [u8], theirs: &[u8], with_ours: bool) -> bool {
    let ours = context().library.to_bytes();
    let theirs = theirs.split(|byte| b": ".contains(byte));
    let is_lacking = with_ours && theirs.clone().all(|name| name != ours);
    let names = theirs.filter(|&name| !name.is_empty() && (with_ours || name != ours));
    let names = names.chain(is_lacking.then_some(ours));
    let list = names.flat_map(|name| b":".iter().chain(name)).skip(1);
    let written = line.iter_mut().zip(PRELOAD.iter().chain(list));
    written.map(|(to, byte)| *to = *byte).count() > PRELOAD.len()
}
