//! Several reads and writes of one file in flight at once, by Linux's AIO.
//!
//! io_uring would do the same, but seccomp cannot see what it is asked, and many hosts turn it off.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::ptr::null_mut;

/// The most transfers at once.
pub(crate) const DEPTH: usize = 32;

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

pub(crate) struct Aio(libc::c_ulong);

impl Aio {
    pub(crate) fn new() -> io::Result<Self> {
        let mut context: libc::c_ulong = 0;
        // SAFETY: the kernel writes one number to `context`.
        match unsafe { libc::syscall(libc::SYS_io_setup, DEPTH, &raw mut context) } {
            0 => Ok(Self(context)),
            _ => Err(io::Error::last_os_error()),
        }
    }

    /// Starts as many of `transfers` as the kernel takes, and waits for all of those.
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
        // SAFETY: each request names bytes that stay borrowed until this function has seen it end.
        let started =
            unsafe { libc::syscall(libc::SYS_io_submit, self.0, list.len(), list.as_ptr()) };
        let (mut left, mut events) = (started.max(0), [Event::default(); DEPTH]);
        while left > 0 {
            let (room, for_ever) = (events.as_mut_ptr(), null_mut::<libc::timespec>());
            // SAFETY: there is room for the `left` events that can come.
            let count = unsafe {
                libc::syscall(libc::SYS_io_getevents, self.0, left, left, room, for_ever)
            };
            // It fails only for a signal. Nothing could make it safe to return before the end.
            left -= count.max(0);
            for event in events.iter().take(count.try_into().unwrap_or(0)) {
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
