//! Sizes files. Past the limit on their size the kernel sends SIGXFSZ, so that is checked first.

use std::fs::File;
use std::io;
use std::ops::Range;

use rustix::fs::{FallocateFlags, MemfdFlags, fallocate, memfd_create};
use rustix::io::{Errno, retry_on_intr};

use crate::PAGE_SIZE;

/// A file of `pages` pages in RAM, all of them holes.
pub(crate) fn memfd(pages: usize) -> io::Result<File> {
    let file = memfd_create(c"cryptvmm", MemfdFlags::CLOEXEC)?.into();
    set_len(&file, (pages * PAGE_SIZE) as u64).map(|()| file)
}

pub(crate) fn set_len(file: &File, len: u64) -> io::Result<()> {
    check_limit(len).and_then(|()| file.set_len(len))
}

/// Makes a file `len` bytes long, with its blocks allotted if the file system can do that.
pub(crate) fn reserve(file: &File, len: u64) -> io::Result<()> {
    check_limit(len)?;
    match retry_on_intr(|| fallocate(file, FallocateFlags::empty(), 0, len)) {
        Err(Errno::OPNOTSUPP) => file.set_len(len),
        result => Ok(result?),
    }
}

/// Frees `pages` of a file, as they are: wipe them first if they held plaintext.
pub(crate) fn punch_hole(file: &File, pages: Range<usize>) -> io::Result<()> {
    let mode = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
    let [offset, len] = [pages.start, pages.len()].map(|count| (count * PAGE_SIZE) as u64);
    Ok(retry_on_intr(|| fallocate(file, mode, offset, len))?)
}

/// Fails with `FileTooLarge` if this process may not make a file of `len` bytes.
pub(crate) fn check_limit(len: u64) -> io::Result<()> {
    let mut limit = libc::rlimit {
        rlim_cur: libc::RLIM_INFINITY,
        rlim_max: libc::RLIM_INFINITY,
    };
    // Not rustix's, which assumes that no sandbox refuses the call.
    // SAFETY: `limit` is valid for writing.
    unsafe { libc::getrlimit(libc::RLIMIT_FSIZE, &mut limit) };
    if len <= limit.rlim_cur {
        return Ok(());
    }
    let problem = format!(
        "{len} bytes are more than the limit on the size of files (ulimit -f, or the jailer's \
         fsize), which is {}",
        limit.rlim_cur
    );
    Err(io::Error::new(io::ErrorKind::FileTooLarge, problem))
}
