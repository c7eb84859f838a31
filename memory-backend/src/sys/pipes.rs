//! References to frames that need no privilege: a pipe keeps one to each page that `vmsplice` puts in.

use std::io;
use std::mem::replace;
use std::ops::Range;
use std::os::fd::{AsRawFd, OwnedFd};

use arrayvec::ArrayVec;
use rustix::pipe::{PipeFlags, fcntl_setpipe_size, pipe_with};
use rustix::process::{Resource, getrlimit};

use super::check;
use super::mapping::Mapping;
use crate::PAGE_SIZE;
use crate::units::MAX_RUN;

/// The pages of the largest pipe that any user may usually have, and of the largest that we ask for.
const SIZES: [usize; 2] = [256, 16384];
/// A user's pipes share an allowance. So many of the usual largest must still fit after ours.
const SPARE_PIPES: usize = 4;

/// They are never read. Closing them lets go of the frames.
pub(crate) struct Pipes {
    read_ends: Vec<OwnedFd>,
    /// The last pipe's, and the pages that it still has room for.
    write_end: Option<(OwnedFd, usize)>,
    /// Descriptors from this one on are left to the rest of the process.
    last_descriptor: u64,
    is_full: bool,
    /// The frames that it has been given.
    pub(super) taken: usize,
    /// Whether it has ever failed to hold one.
    pub(super) has_missed: bool,
}

impl Pipes {
    pub(super) fn new() -> Self {
        let limit = getrlimit(Resource::Nofile).current;
        Self::within(limit.map_or(u64::MAX, |limit| limit / 2), false)
    }

    fn within(last_descriptor: u64, has_missed: bool) -> Self {
        Self {
            read_ends: Vec::new(),
            write_end: None,
            last_descriptor,
            is_full: false,
            taken: 0,
            has_missed,
        }
    }

    /// Returns the pipes so far, which go on holding their frames until they are dropped.
    pub(super) fn start_again(&mut self) -> Self {
        replace(self, Self::within(self.last_descriptor, self.has_missed))
    }

    /// Holds as many as it can of the frames that `pages` have.
    pub(super) fn take(&mut self, mapping: &Mapping, mut pages: Range<usize>) {
        self.taken += pages.len();
        while !pages.is_empty() {
            if self.write_end.is_none() && !self.is_full {
                self.is_full = self.add_a_pipe().is_err();
            }
            let Some((pipe, room)) = &mut self.write_end else {
                break;
            };
            let Ok(count) = splice(
                pipe,
                mapping,
                pages.start..pages.end.min(pages.start + *room),
            ) else {
                break;
            };
            pages.start += count;
            *room -= count;
            self.write_end.take_if(|(_, room)| *room == 0);
        }
        self.has_missed |= !pages.is_empty();
    }

    fn add_a_pipe(&mut self) -> io::Result<()> {
        let wanted = (self.taken / 2).clamp(SIZES[0], SIZES[1]);
        let (read_end, write_end, room) = pipe_of(wanted).or_else(|_| pipe_of(SIZES[0]))?;
        if u64::from(write_end.as_raw_fd().cast_unsigned()) >= self.last_descriptor {
            return Err(io::ErrorKind::QuotaExceeded.into());
        }
        let spare = (0..SPARE_PIPES).map(|_| pipe_of(SIZES[0]));
        drop(spare.collect::<io::Result<Vec<_>>>()?);
        self.read_ends.push(read_end);
        self.write_end = Some((write_end, room));
        Ok(())
    }
}

/// The ends of a new pipe, and its size, which is at least `pages`.
fn pipe_of(pages: usize) -> io::Result<(OwnedFd, OwnedFd, usize)> {
    let (read_end, write_end) = pipe_with(PipeFlags::CLOEXEC)?;
    let bytes = fcntl_setpipe_size(&write_end, pages * PAGE_SIZE)?;
    Ok((read_end, write_end, bytes / PAGE_SIZE))
}

/// Puts in one byte of each of the first of `pages`, so that whoever inherits the pipe can read no
/// more than that. Returns how many there were.
fn splice(pipe: &OwnedFd, mapping: &Mapping, pages: Range<usize>) -> io::Result<usize> {
    let first_byte = |page| libc::iovec {
        iov_base: mapping.span(page..page + 1).0.cast(),
        iov_len: 1,
    };
    let bytes: ArrayVec<_, MAX_RUN> = pages.take(MAX_RUN).map(first_byte).collect();
    let (pipe, flags) = (pipe.as_raw_fd(), libc::SPLICE_F_NONBLOCK);
    // SAFETY: the bytes lie in the mapping, and the write end of a pipe only reads them.
    let count = unsafe { libc::vmsplice(pipe, bytes.as_ptr(), bytes.len(), flags) };
    usize::try_from(check(count as i64)?).map_err(io::Error::other)
}
