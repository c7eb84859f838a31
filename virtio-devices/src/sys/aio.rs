//! Several reads and writes of one file in flight at once, by Linux's AIO.
//!
//! io_uring would do the same, but seccomp cannot see what it is asked, and many hosts turn it off.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::ptr::null_mut;

use memory_backend::host::call_that_may_hang;

/// The most transfers at once.
pub(crate) const DEPTH: usize = 32;
/// The most in one call. The kernel holds a longer list back until it has prepared all of it, and the
/// disk idles meanwhile.
const GROUP: usize = 2;

pub(crate) struct Transfer<'a> {
    pub(crate) bytes: &'a mut [u8],
    pub(crate) offset: u64,
    pub(crate) is_write: bool,
    /// Whether all of its bytes have been moved.
    pub(crate) is_done: bool,
}

/// The kernel's `struct io_event`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Event {
    data: u64,
    request: u64,
    result: i64,
    more: i64,
}

pub(crate) struct Aio(usize);

impl Aio {
    pub(crate) fn new() -> io::Result<Self> {
        let mut context = 0;
        // SAFETY: the kernel writes one number to `context`.
        match unsafe { libc::syscall(libc::SYS_io_setup, DEPTH, &raw mut context) } {
            0 => Ok(Self(context)),
            _ => Err(io::Error::last_os_error()),
        }
    }

    /// Starts those of `transfers` that the kernel takes, and waits for all of those.
    pub(crate) fn run(&mut self, file: &File, transfers: &mut [Transfer<'_>]) {
        let describe = |(index, transfer): (u64, &mut Transfer<'_>)| {
            // SAFETY: it is a struct of integers.
            let mut request: libc::iocb = unsafe { std::mem::zeroed() };
            (request.aio_data, request.aio_lio_opcode) = (index, transfer.is_write.into());
            request.aio_fildes = file.as_raw_fd().cast_unsigned();
            request.aio_buf = transfer.bytes.as_mut_ptr().expose_provenance() as u64;
            request.aio_nbytes = transfer.bytes.len() as u64;
            request.aio_offset = transfer.offset.cast_signed();
            request
        };
        let requests: Vec<_> = (0..)
            .zip(&mut *transfers)
            .take(DEPTH)
            .map(describe)
            .collect();
        let list: Vec<_> = requests.iter().map(std::ptr::from_ref).collect();
        let (mut left, mut events) = (0, [Event::default(); DEPTH]);
        for group in list.chunks(GROUP) {
            let arguments = [self.0, group.len(), group.as_ptr().expose_provenance(), 0];
            // SAFETY: each request names bytes that stay borrowed until this function has seen it end.
            let started = unsafe { call_that_may_hang(libc::SYS_io_submit, arguments) };
            left += started.unwrap_or(0);
        }
        while left > 0 {
            let (room, for_ever) = (events.as_mut_ptr(), null_mut::<libc::timespec>());
            // SAFETY: there is room for the `left` events that can come.
            let count = unsafe {
                libc::syscall(libc::SYS_io_getevents, self.0, left, left, room, for_ever)
            };
            // It fails only for a signal. Nothing could make it safe to return before the end.
            let count = count.try_into().unwrap_or(0);
            left -= count;
            for event in events.iter().take(count) {
                let transfer = &mut transfers[usize::try_from(event.data).expect("an index")];
                transfer.is_done = usize::try_from(event.result) == Ok(transfer.bytes.len());
            }
        }
    }
}

impl Drop for Aio {
    fn drop(&mut self) {
        // SAFETY: the context is this value's own, and nothing is in flight.
        unsafe { libc::syscall(libc::SYS_io_destroy, self.0) };
    }
}
