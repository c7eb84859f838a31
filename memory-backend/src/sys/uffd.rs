//! The userfaultfd calls that the pager needs (Linux: `admin-guide/mm/userfaultfd`).

use std::fs::File;
use std::io::{self, Read, Write};
use std::mem::offset_of;
use std::ops::Range;
use std::os::fd::AsRawFd;

use linux_raw_sys::general::{
    UFFD_FEATURE_MOVE, UFFDIO_REGISTER_MODE_MISSING, UFFDIO_REGISTER_MODE_WP, uffd_msg, uffdio_api,
    uffdio_copy, uffdio_move, uffdio_range, uffdio_register, uffdio_writeprotect,
};
use linux_raw_sys::ioctl::{
    UFFDIO_API, UFFDIO_COPY, UFFDIO_REGISTER, UFFDIO_WAKE, UFFDIO_WRITEPROTECT,
};

use super::mapping::Mapping;
use super::{check, own};
use crate::{PAGE_SIZE, SetupError};

const API_VERSION: u64 = 0xAA;
/// `_IOWR(0xAA, 0x05, struct uffdio_move)`
const UFFDIO_MOVE: u32 = 0xC028_AA05;
/// `_IO(0xAA, 0x00)`, on `/dev/userfaultfd`
const USERFAULTFD_IOC_NEW: libc::Ioctl = 0xAA00;

/// A userfaultfd that also takes faults made by the kernel, as KVM's are.
pub(crate) struct Uffd {
    file: File,
    /// Readable once the pager threads are to end.
    stop: File,
}

/// A move that ended early.
pub(crate) struct Partial {
    /// Pages moved before the one that failed.
    pub(crate) moved: usize,
    pub(crate) error: io::Error,
}

impl Uffd {
    pub(crate) fn open() -> Result<Self, SetupError> {
        let file = create().map_err(SetupError::Userfaultfd)?;
        // SAFETY: the call takes only numbers and returns a new descriptor.
        let stop = unsafe { own(libc::eventfd(0, libc::EFD_CLOEXEC)) }
            .map_err(SetupError::during("create an eventfd"))?;
        let uffd = Self { file, stop };
        let mut api = uffdio_api {
            api: API_VERSION,
            features: UFFD_FEATURE_MOVE.into(),
            ioctls: 0,
        };
        // SAFETY: the argument's type is the request's.
        unsafe { uffd.ioctl(UFFDIO_API, &mut api) }.map_err(|_| SetupError::KernelTooOld)?;
        Ok(uffd)
    }

    /// # Safety
    /// `T` must be the type that `request` takes, and name only memory that may be changed.
    unsafe fn ioctl<T>(&self, request: u32, argument: &mut T) -> io::Result<()> {
        let argument = std::ptr::from_mut(argument);
        // SAFETY: the caller vouches for the argument.
        check(unsafe { libc::ioctl(self.file.as_raw_fd(), request as _, argument) }).map(drop)
    }

    /// From now on, touching a page of `mapping` that has no frame waits for the pager.
    pub(crate) fn register(&self, mapping: &Mapping) -> io::Result<()> {
        let mut register = uffdio_register {
            range: range(mapping, mapping.all()),
            mode: (UFFDIO_REGISTER_MODE_MISSING | UFFDIO_REGISTER_MODE_WP).into(),
            ioctls: 0,
        };
        // SAFETY: the argument's type is the request's.
        unsafe { self.ioctl(UFFDIO_REGISTER, &mut register) }
    }

    /// Waits for a fault and returns its address, or `None` after [`Self::stop`].
    pub(crate) fn next_fault(&self) -> io::Result<Option<usize>> {
        const ADDRESS: usize = offset_of!(uffd_msg, arg.pagefault.address);
        loop {
            let mut waits = [&self.file, &self.stop].map(|file| libc::pollfd {
                fd: file.as_raw_fd(),
                events: libc::POLLIN,
                revents: 0,
            });
            let mut message = [0; size_of::<uffd_msg>()];
            // SAFETY: `waits` has the two entries that the call is told of.
            let result = check(unsafe { libc::poll(waits.as_mut_ptr(), 2, -1) });
            if waits[1].revents != 0 {
                return Ok(None);
            }
            match result.and_then(|_| (&self.file).read(&mut message)) {
                // No other event was asked for, so every message is a fault.
                Ok(_) => {
                    let address = std::array::from_fn(|byte| message[ADDRESS + byte]);
                    return Ok(Some(usize::from_ne_bytes(address)));
                }
                Err(error) if is_transient(&error) => {}
                Err(error) => return Err(error),
            }
        }
    }

    pub(crate) fn stop(&self) -> io::Result<()> {
        (&self.stop).write_all(&1u64.to_ne_bytes())
    }

    /// Moves the frames of `pages` to the empty pages of `to` from `first` on, and wakes any
    /// thread that waits for those.
    pub(crate) fn move_frames(
        &self,
        (from, pages): (&Mapping, Range<usize>),
        (to, first): (&Mapping, usize),
    ) -> Result<(), Partial> {
        resume(pages.len(), |done| {
            let source = range(from, pages.start + done..pages.end);
            let mut request = uffdio_move {
                dst: range(to, first + done..first + pages.len()).start,
                src: source.start,
                len: source.len,
                mode: 0,
                move_: 0,
            };
            // SAFETY: the argument's type is the request's, and both ranges are ours.
            let result = unsafe { self.ioctl(UFFDIO_MOVE, &mut request) };
            (result, request.move_)
        })
    }

    /// Gives the empty `pages` of `to` new frames, filled from the start of `from`.
    pub(crate) fn copy(&self, from: &Mapping, to: &Mapping, pages: Range<usize>) -> io::Result<()> {
        resume(pages.len(), |done| {
            let source = range(from, done..pages.len());
            let mut request = uffdio_copy {
                dst: range(to, pages.start + done..pages.end).start,
                src: source.start,
                len: source.len,
                mode: 0,
                copy: 0,
            };
            // SAFETY: the argument's type is the request's, and both ranges are ours.
            let result = unsafe { self.ioctl(UFFDIO_COPY, &mut request) };
            (result, request.copy)
        })
        .map_err(|partial| partial.error)
    }

    pub(crate) fn wake(&self, mapping: &Mapping, page: usize) -> io::Result<()> {
        // SAFETY: the argument's type is the request's.
        unsafe { self.ioctl(UFFDIO_WAKE, &mut range(mapping, page..page + 1)) }
    }

    /// Makes KVM drop its own mappings of `mapping` and leaves the host's. Lifting a write
    /// protection that was never set does that and nothing else.
    pub(crate) fn drop_secondary_mappings(&self, mapping: &Mapping) -> io::Result<()> {
        let mut request = uffdio_writeprotect {
            range: range(mapping, mapping.all()),
            mode: 0,
        };
        // SAFETY: the argument's type is the request's.
        unsafe { self.ioctl(UFFDIO_WRITEPROTECT, &mut request) }
    }
}

/// The system call is for the privileged; the device is for whoever may open it.
fn create() -> io::Result<File> {
    let flags = libc::O_CLOEXEC | libc::O_NONBLOCK;
    // SAFETY: the call takes only flags and returns a new descriptor.
    unsafe { own(libc::syscall(libc::SYS_userfaultfd, flags)) }.or_else(|_| {
        let device = File::options()
            .read(true)
            .write(true)
            .open("/dev/userfaultfd")?;
        // SAFETY: the request takes only flags and returns a new descriptor.
        unsafe { own(libc::ioctl(device.as_raw_fd(), USERFAULTFD_IOC_NEW, flags)) }
    })
}

/// Repeats a call that may stop short. It then fails with EAGAIN and reports the bytes it did;
/// only the next call tells the real error.
fn resume(
    pages: usize,
    mut call: impl FnMut(usize) -> (io::Result<()>, i64),
) -> Result<(), Partial> {
    let mut moved = 0;
    while moved < pages {
        let (result, bytes) = call(moved);
        moved += usize::try_from(bytes).unwrap_or(0) / PAGE_SIZE;
        match result {
            Err(error) if !is_transient(&error) => return Err(Partial { moved, error }),
            _ => {}
        }
    }
    Ok(())
}

fn is_transient(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::EAGAIN | libc::EINTR))
}

fn range(mapping: &Mapping, pages: Range<usize>) -> uffdio_range {
    let (start, len) = mapping.span(pages);
    uffdio_range {
        start: start.addr() as u64,
        len: len as u64,
    }
}
