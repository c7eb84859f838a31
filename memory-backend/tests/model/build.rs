//! Copies memory-backend's source, sends the system calls of `space` to the model, and plants the bugs.
//!
//! The build fails if a piece of text that it is to change is no longer there.

#[path = "src/bugs.rs"]
#[allow(dead_code)]
mod bugs;

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

const SOURCE: &str = "../../src";

/// A file, a piece of its text, and what takes the place of that.
#[rustfmt::skip]
const SEAMS: &[[&str; 3]] = &[
    ["sys/mapping.rs", "use std::ptr;", "use std::ptr; use crate::seams::libc;"],
    ["sys/mapping.rs", "ptr::copy(", "crate::seams::copy("],
    ["sys/mapping.rs", "std::slice::from_raw_parts_mut(", "crate::seams::borrow("],
    ["sys/mapping.rs", "numa::give_own_policy(self.base.addr(), self.len())", "Ok(())"],
    ["sys/foreign.rs", "libc::syscall(number, a, b, c, d, e, f)", "crate::seams::call(number, arguments)"],
    ["sys/uffd.rs", "handshake(0)", "crate::seams::handshake()"],
    ["sys/uffd.rs", "handshake(needed)", "crate::seams::handshake()"],
    ["sys/uffd.rs", "libc::ioctl(self.file.as_raw_fd(), request as _, argument)", "crate::seams::ioctl(request, argument.cast())"],
    ["sys/uffd.rs", "(&self.file).read(", "crate::seams::read_faults("],
    // The users' bytes then leave the hint as it is, as they may by chance.
    ["crypt/public.rs", "page.as_chunks().0.iter()", "page[16..].as_chunks().0.iter()"],
    ["space/frames.rs", "Holder::pipes()", "Holder::Nobody"],
    ["space/frames.rs", "Private::for_plaintext(", "crate::seams::in_the_model(Private::for_plaintext, "],
    ["space/frames.rs", "Mapping::for_plaintext(", "crate::seams::in_the_model(Mapping::for_plaintext, "],
    ["space/frames.rs", "Mapping::anonymous(", "crate::seams::anonymous("],
    ["space/headroom.rs", "Mapping::anonymous(", "crate::seams::anonymous("],
    ["space/pager.rs", "Mapping::anonymous(", "crate::seams::anonymous("],
    ["space/calls/pins.rs", "Mapping::anonymous(", "crate::seams::anonymous("],
    ["space/calls/remap.rs", "Mapping::anonymous(", "crate::seams::anonymous("],
    ["space/pager.rs", "wait_for(files", "crate::seams::wait_for(files"],
    ["space/pager.rs", "std::time::{Duration, Instant}", "{std::time::Duration, crate::seams::Instant}"],
    ["units.rs", "std::time::{Duration, Instant}", "{std::time::Duration, crate::seams::Instant}"],
    ["space/paging.rs", "std::thread::sleep", "crate::seams::sleep"],
    ["space/frames.rs", "crate::sys::wait_until", "crate::seams::wait_until"],
    ["space/pager.rs", "Budget::for_a_process(", "crate::seams::budget("],
    ["space/actions.rs", "Budget::for_a_process(", "crate::seams::budget("],
];

fn read_all(path: &Path, files: &mut BTreeMap<PathBuf, String>) {
    match fs::read_dir(path) {
        Ok(entries) => entries.for_each(|entry| read_all(&entry.unwrap().path(), files)),
        Err(_) => {
            let name = path.strip_prefix(SOURCE).unwrap();
            files.insert(name.into(), fs::read_to_string(path).unwrap());
        }
    }
}

fn main() {
    println!("cargo::rerun-if-changed={SOURCE}");
    println!("cargo::rustc-check-cfg=cfg(feature, values(\"test-hooks\"))");
    println!("cargo::rustc-cfg=feature=\"test-hooks\"");
    let mut files = BTreeMap::new();
    read_all(Path::new(SOURCE), &mut files);

    let mut change = |file: &str, old: &str, new: &str| {
        let text = files.get_mut(Path::new(file)).unwrap();
        assert!(text.contains(old), "{file} no longer has: {old}");
        *text = text.replace(old, new);
    };
    SEAMS
        .iter()
        .for_each(|[file, old, new]| change(file, old, new));
    for bug in bugs::REGION.iter().chain(bugs::SPACE) {
        let switch = format!("crate::check::is_planted({:?})", bug.name);
        change(
            bug.file,
            bug.sound,
            &bug.planted.replace("PLANTED", &switch),
        );
    }

    let out = PathBuf::from(std::env::var_os("OUT_DIR").unwrap());
    // It may have files that the source no longer has.
    fs::remove_dir_all(&out).unwrap();
    for (name, text) in files {
        // The unit tests run in their own crate. Those of the budget have one that the models use.
        let text = match text.split_once("#[cfg(test)]\nmod tests {") {
            Some((product, _)) if !name.ends_with("budget.rs") => product,
            _ => &text,
        };
        // `include!` takes no inner attribute.
        let text = text.replace("#[test]", "").replace("//!", "//");
        fs::create_dir_all(out.join(&name).parent().unwrap()).unwrap();
        fs::write(out.join(name), text).unwrap();
    }
}
