//! The userfaultfd calls that the pager needs (Linux: `admin-guide/mm/userfaultfd`).
//!
//! The ioctls are issued directly, because the `userfaultfd` crate lacks `UFFDIO_MOVE` and needs
//! libclang to build. Linux from about 6.18 to 7.2 can move pages and yet report `EEXIST`, so
//! `mincore` then says what has moved.

use std::fs::File;
use std::io::{self, Read, Write};
use std::mem::offset_of;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

use arrayvec::ArrayVec;
use linux_raw_sys::general::{
    UFFD_FEATURE_MINOR_SHMEM, UFFD_FEATURE_MISSING_SHMEM, UFFD_FEATURE_MOVE,
    UFFD_FEATURE_PAGEFAULT_FLAG_WP, UFFD_FEATURE_WP_HUGETLBFS_SHMEM, UFFDIO_REGISTER_MODE_MINOR,
    UFFDIO_REGISTER_MODE_MISSING, UFFDIO_REGISTER_MODE_WP, uffd_msg, uffdio_api, uffdio_continue,
    uffdio_copy, uffdio_move, uffdio_range, uffdio_register, uffdio_writeprotect, uffdio_zeropage,
};
use linux_raw_sys::ioctl::{
    UFFDIO_API, UFFDIO_CONTINUE, UFFDIO_COPY, UFFDIO_REGISTER, UFFDIO_UNREGISTER, UFFDIO_WAKE,
    UFFDIO_WRITEPROTECT, UFFDIO_ZEROPAGE,
};
use rustix::event::{EventfdFlags, eventfd};

use super::mapping::Mapping;
use super::{check, own};
use crate::{PAGE_SIZE, SetupError};

const API_VERSION: u64 = 0xAA;
/// `_IOWR(0xAA, 0x05, struct uffdio_move)`
const UFFDIO_MOVE: u32 = 0xC028_AA05;
/// `_IO(0xAA, 0x00)`, on `/dev/userfaultfd`
const USERFAULTFD_IOC_NEW: libc::Ioctl = 0xAA00;
const UFFDIO_COPY_MODE_WP: u64 = 1 << 1;

/// How frames enter and leave the mapping.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Paging {
    /// With `UFFDIO_MOVE`, from Linux 6.8.
    Move,
    /// Through a memfd that is mapped twice, from Linux 5.14. It is slower and cannot see pins,
    /// so nothing may pin the memory's pages.
    Memfd,
}

/// A userfaultfd that also takes faults made by the kernel, as KVM's are.
pub(crate) struct Uffd {
    file: File,
    /// Readable once the pager threads are to end.
    stop: File,
    pub(crate) paging: Paging,
    pub(crate) can_write_protect: bool,
}

/// A move that ended early.
pub(crate) struct Partial {
    /// Pages moved before the one that failed.
    pub(crate) moved: usize,
    pub(crate) error: io::Error,
}

impl Uffd {
    /// For the `wanted` way of paging, or the best that the kernel has.
    pub(crate) fn open(wanted: Option<Paging>) -> Result<Self, SetupError> {
        // A userfaultfd can be asked for its features only once.
        let (_, offered) = handshake(0)?;
        let has = |features: u32| offered & u64::from(features) == u64::from(features);
        let best = if has(UFFD_FEATURE_MOVE) {
            Paging::Move
        } else {
            Paging::Memfd
        };
        let paging = wanted.unwrap_or(best);
        let (needed, write_protect, since) = match paging {
            Paging::Move => (UFFD_FEATURE_MOVE, UFFD_FEATURE_PAGEFAULT_FLAG_WP, "6.8"),
            Paging::Memfd => (
                UFFD_FEATURE_MISSING_SHMEM | UFFD_FEATURE_MINOR_SHMEM,
                UFFD_FEATURE_WP_HUGETLBFS_SHMEM,
                "5.14",
            ),
        };
        if !has(needed) {
            return Err(SetupError::KernelTooOld(since));
        }
        Ok(Self {
            file: handshake(needed)?.0,
            stop: eventfd(0, EventfdFlags::CLOEXEC)
                .map(File::from)
                .map_err(|error| SetupError::during("create an eventfd")(error.into()))?,
            paging,
            can_write_protect: has(write_protect),
        })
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
        let mut mode = UFFDIO_REGISTER_MODE_MISSING;
        if self.can_write_protect {
            mode |= UFFDIO_REGISTER_MODE_WP;
        }
        // Without it, a touch or a fault nearby would map a page that is being opened or sealed.
        if self.paging == Paging::Memfd {
            mode |= UFFDIO_REGISTER_MODE_MINOR;
        }
        let mut register = uffdio_register {
            range: range(mapping, mapping.all()),
            mode: mode.into(),
            ioctls: 0,
        };
        // SAFETY: the argument's type is the request's.
        unsafe { self.ioctl(UFFDIO_REGISTER, &mut register) }
    }

    /// From now on, and for those who wait, the pages of `mapping` with no frame are zeros.
    pub(crate) fn unregister(&self, mapping: &Mapping) -> io::Result<()> {
        // SAFETY: the argument's type is the request's.
        unsafe { self.ioctl(UFFDIO_UNREGISTER, &mut range(mapping, mapping.all())) }?;
        // SAFETY: as above.
        unsafe { self.ioctl(UFFDIO_WAKE, &mut range(mapping, mapping.all())) }
    }

    /// Waits for a fault and returns its address, or `None` after [`Self::stop`].
    pub(crate) fn next_fault(&self) -> io::Result<Option<usize>> {
        loop {
            let mut waits = [&self.file, &self.stop].map(|file| libc::pollfd {
                fd: file.as_raw_fd(),
                events: libc::POLLIN,
                revents: 0,
            });
            // SAFETY: `waits` has the two entries that the call is told of.
            match check(unsafe { libc::poll(waits.as_mut_ptr(), 2, -1) }) {
                Err(error) if !is_transient(&error) => return Err(error),
                _ if waits[1].revents != 0 => return Ok(None),
                _ => {}
            }
            if let Some(address) = self.read_fault()? {
                return Ok(Some(address));
            }
        }
    }

    /// Readable while a fault has not been read.
    pub(crate) fn faults(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }

    /// The address of a fault, if one is waiting.
    pub(crate) fn read_fault(&self) -> io::Result<Option<usize>> {
        Ok(self.read_faults::<1>()?.pop())
    }

    /// The same for up to `N`, the oldest first.
    pub(crate) fn read_faults<const N: usize>(&self) -> io::Result<ArrayVec<usize, N>> {
        const ADDRESS: usize = offset_of!(uffd_msg, arg.pagefault.address);
        let mut messages = [[0; size_of::<uffd_msg>()]; N];
        let count = match (&self.file).read(messages.as_flattened_mut()) {
            Ok(len) => len / size_of::<uffd_msg>(),
            Err(error) if is_transient(&error) => 0,
            Err(error) => return Err(error),
        };
        // No other event was asked for, so every message is a fault.
        let address = |message: &[u8; size_of::<uffd_msg>()]| {
            usize::from_ne_bytes(std::array::from_fn(|byte| message[ADDRESS + byte]))
        };
        Ok(messages[..count].iter().map(address).collect())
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
        let count = pages.len();
        in_parts(count, |done| {
            let (source, target) = (pages.start + done..pages.end, first + done..first + count);
            let mut request = uffdio_move {
                dst: range(to, target.clone()).start,
                src: range(from, source.clone()).start,
                len: (source.len() * PAGE_SIZE) as u64,
                mode: 0,
                move_: 0,
            };
            // SAFETY: the argument's type is the request's, and both ranges are ours.
            match unsafe { self.ioctl(UFFDIO_MOVE, &mut request) } {
                Err(error) if error.raw_os_error() == Some(libc::EEXIST) => {
                    match self.recount((from, source), (to, target.start)) {
                        Ok(0) => (Err(error), 0),
                        Ok(moved) => (Ok(()), i64::try_from(moved * PAGE_SIZE).unwrap_or(0)),
                        Err(error) => (Err(error), 0),
                    }
                }
                result => (result, request.move_),
            }
        })
    }

    /// Counts the pages that a move has moved without saying so, and wakes whoever waits for them.
    ///
    /// When a page's entry changes under a move, Linux tries again. From about 6.18 to 7.2 it takes
    /// a second try that worked for one that failed, makes a third, and reports that its own page
    /// is in the way.
    fn recount(
        &self,
        (from, pages): (&Mapping, Range<usize>),
        (to, first): (&Mapping, usize),
    ) -> io::Result<usize> {
        let has_moved = |&(source, target): &(usize, usize)| {
            let frames = (from.is_present(source), to.is_present(target));
            matches!(frames, (Ok(false), Ok(true)))
        };
        let moved = pages.zip(first..).take_while(has_moved).count();
        if moved > 0 {
            // SAFETY: the argument's type is the request's.
            unsafe { self.ioctl(UFFDIO_WAKE, &mut range(to, first..first + moved)) }?;
        }
        Ok(moved)
    }

    /// Gives the empty `pages` of `to` new frames, filled from the page `first` of `from` on.
    pub(crate) fn copy(
        &self,
        (from, first): (&Mapping, usize),
        (to, pages): (&Mapping, Range<usize>),
    ) -> io::Result<()> {
        let source = range(from, first..first + pages.len());
        self.copy_from(source.start, (to, pages), 0)
    }

    /// Gives the empty `page` of `to` a new frame with these `bytes`. A write to it waits for the pager.
    pub(crate) fn copy_protected(&self, bytes: &[u8], to: &Mapping, page: usize) -> io::Result<()> {
        assert_eq!(bytes.len(), PAGE_SIZE);
        let source = bytes.as_ptr().expose_provenance() as u64;
        self.copy_from(source, (to, page..page + 1), UFFDIO_COPY_MODE_WP)
    }

    fn copy_from(
        &self,
        source: u64,
        (to, pages): (&Mapping, Range<usize>),
        mode: u64,
    ) -> io::Result<()> {
        in_parts(pages.len(), |done| {
            let target = range(to, pages.start + done..pages.end);
            let mut request = uffdio_copy {
                dst: target.start,
                src: source + (done * PAGE_SIZE) as u64,
                len: target.len,
                mode,
                copy: 0,
            };
            // SAFETY: the argument's type is the request's, the target is ours, and the source is only read.
            let result = unsafe { self.ioctl(UFFDIO_COPY, &mut request) };
            (result, request.copy)
        })
        .map_err(|partial| partial.error)
    }

    /// Maps `pages` of a shared mapping, whose file has them, and wakes whoever waits for them.
    pub(crate) fn resume(&self, mapping: &Mapping, pages: Range<usize>) -> Result<(), Partial> {
        in_parts(pages.len(), |done| {
            let mut request = uffdio_continue {
                range: range(mapping, pages.start + done..pages.end),
                mode: 0,
                mapped: 0,
            };
            // SAFETY: the argument's type is the request's, and the range is ours.
            let result = unsafe { self.ioctl(UFFDIO_CONTINUE, &mut request) };
            (result, request.mapped)
        })
    }

    /// Maps the kernel's page of zeros. Never for plaintext: a write would get a frame from
    /// outside the pool.
    pub(crate) fn map_zeros(&self, mapping: &Mapping) -> io::Result<()> {
        in_parts(mapping.all().len(), |done| {
            let mut request = uffdio_zeropage {
                range: range(mapping, done..mapping.all().end),
                mode: 0,
                zeropage: 0,
            };
            // SAFETY: the argument's type is the request's, and the range is ours.
            let result = unsafe { self.ioctl(UFFDIO_ZEROPAGE, &mut request) };
            (result, request.zeropage)
        })
        .map_err(|partial| partial.error)
    }

    pub(crate) fn wake(&self, mapping: &Mapping, page: usize) -> io::Result<()> {
        // SAFETY: the argument's type is the request's.
        unsafe { self.ioctl(UFFDIO_WAKE, &mut range(mapping, page..page + 1)) }
    }

    /// Lifts the write protection of `pages`. Where they have none, that still makes KVM drop its own
    /// mappings of them, and leaves the host's.
    pub(crate) fn unprotect(&self, mapping: &Mapping, pages: Range<usize>) -> io::Result<()> {
        if !self.can_write_protect {
            return Ok(());
        }
        let mut request = uffdio_writeprotect {
            range: range(mapping, pages),
            mode: 0,
        };
        // SAFETY: the argument's type is the request's.
        unsafe { self.ioctl(UFFDIO_WRITEPROTECT, &mut request) }
    }
}

/// A new userfaultfd with `features`, and all the features that the kernel offers.
fn handshake(features: u32) -> Result<(File, u64), SetupError> {
    let file = create().map_err(SetupError::Userfaultfd)?;
    let mut api = uffdio_api {
        api: API_VERSION,
        features: features.into(),
        ioctls: 0,
    };
    // SAFETY: the argument's type is the request's.
    check(unsafe { libc::ioctl(file.as_raw_fd(), UFFDIO_API as _, &raw mut api) })
        .map_err(SetupError::during("set up userfaultfd"))?;
    Ok((file, api.features))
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
fn in_parts(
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
