//! System calls that a dead disk can hold up for ever, made so that they leave no secret saved.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::sync::atomic::Ordering::SeqCst;

use super::{CLEAN, HAS_ONES, STATE, cpu};

/// Makes a system call that may hang where no signal reaches it. If it does, the thread's saved
/// registers hold no secret meanwhile, and it fails no lock.
///
/// # Safety
/// The call must be sound with these arguments.
pub unsafe fn call_that_may_hang(number: libc::c_long, arguments: [usize; 4]) -> io::Result<usize> {
    if STATE.with(|state| state.load(SeqCst)) == CLEAN {
        let [first, second, third, fourth] = arguments;
        // SAFETY: the caller vouches for it.
        let result = unsafe { libc::syscall(number, first, second, third, fourth) };
        return result.try_into().map_err(|_| io::Error::last_os_error());
    }
    // SAFETY: as above.
    let result = HAS_ONES.with(|flag| unsafe { cpu::call_with_ones(number, arguments, flag) });
    let error = |_| io::Error::from_raw_os_error((-result).try_into().unwrap_or(libc::EIO));
    result.try_into().map_err(error)
}

/// A file that is read and written by [`call_that_may_hang`].
#[derive(Clone, Copy, Debug)]
pub struct OnDisk<'file>(pub &'file File);

impl OnDisk<'_> {
    /// As [`File::sync_data`].
    pub fn sync_data(self) -> io::Result<()> {
        loop {
            // SAFETY: it touches no memory.
            match unsafe { call_that_may_hang(libc::SYS_fdatasync, [self.number(), 0, 0, 0]) } {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                outcome => return outcome.map(drop),
            }
        }
    }

    fn number(self) -> usize {
        self.0.as_raw_fd().cast_unsigned() as usize
    }

    fn arguments(self, bytes: *const [u8], offset: u64) -> [usize; 4] {
        let offset = usize::try_from(offset).expect("a 64-bit host");
        let start = bytes.expose_provenance();
        [self.number(), start, bytes.len(), offset]
    }
}

impl FileExt for OnDisk<'_> {
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        let arguments = self.arguments(&raw mut *buffer, offset);
        // SAFETY: it writes only to `buffer`.
        unsafe { call_that_may_hang(libc::SYS_pread64, arguments) }
    }

    fn write_at(&self, buffer: &[u8], offset: u64) -> io::Result<usize> {
        // SAFETY: it reads only `buffer`.
        unsafe { call_that_may_hang(libc::SYS_pwrite64, self.arguments(buffer, offset)) }
    }
}
