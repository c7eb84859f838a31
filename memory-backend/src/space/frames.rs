//! The frames of a space, and their way into and out of the program's mappings.
//!
//! Free frames lie at the start of one mapping, as on a stack. Only an [`Incoming`], an
//! [`Outgoing`] or the [`Scratch`] lends bytes, and each wipes what it still has when it is dropped.
//!
//! `UFFDIO_MOVE` takes only pages that can be read and written and not executed. Any other enters
//! as a copy, and leaves through `mremap`. The kernel says which is which, so `mprotect` need not
//! be watched.

use std::io;
use std::ops::Range;
use std::time::Duration;

use libc::{
    EBUSY, EEXIST, EFAULT, EINVAL, ENOENT, ENOMEM, EPERM, PROT_EXEC, PROT_READ, PROT_WRITE,
};

use super::headroom::Headroom;
use crate::policy::runs_of;
use crate::sys::foreign::{Private, Program, pages_of};
use crate::sys::holder::Holder;
use crate::sys::mapping::Mapping;
use crate::sys::uffd::Uffd;
use crate::sys::wait_until;
use crate::units::{MAX_RUN, PinWatch};
use crate::{Fatal, KeyRoot, Paging, SetupError, host};

/// The most frames that lie free.
const MAX_FREE: usize = 3 * MAX_RUN;
/// The top of the stack, which never has a frame.
const EMPTY: usize = MAX_FREE + MAX_RUN;

/// What became of a page that was to leave its mapping.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Pulled {
    Taken,
    /// The program has dropped or replaced it by a system call of its own.
    Absent,
    /// For I/O. The page is writable.
    Pinned,
    /// With this error: the program has used `mseal` by a system call of its own, or has no
    /// mappings left.
    Refused(i32),
}

pub(super) struct Frames {
    program: Program,
    stack: Private,
    /// Never written: the source of new frames' contents.
    zeros: Mapping,
    /// Where `mremap` puts a frame on its way to the stack.
    transit: Mapping,
    /// One frame for the pager's own use, from Clear's reserve.
    scratch: Private,
    /// The pages of the stack below this have wiped frames.
    free: usize,
    needs_flush: bool,
    is_unswappable: bool,
    holder: Holder,
    pub(super) uffd: Uffd,
}

pub(super) fn is(error: &io::Error, codes: &[i32]) -> bool {
    error
        .raw_os_error()
        .is_some_and(|code| codes.contains(&code))
}

impl Frames {
    pub(super) fn new(program: Program) -> Result<Self, SetupError> {
        let uffd = Uffd::open(Some(Paging::Move))?;
        let is_unswappable = host::can_lock_any_size();
        if !is_unswappable && host::has_swap() {
            return Err(SetupError::MemlockLimited);
        }
        let map = || {
            let frames = Self {
                program,
                stack: Private::for_plaintext(EMPTY + 1)?,
                zeros: Mapping::anonymous(MAX_RUN)?,
                transit: Mapping::for_plaintext(1)?,
                scratch: Private::for_plaintext(1)?,
                free: 0,
                needs_flush: false,
                is_unswappable,
                holder: Holder::Nobody,
                uffd,
            };
            // A child of `fork` makes its own.
            frames
                .zeros
                .advise(frames.zeros.all(), libc::MADV_DONTFORK)?;
            frames.lock(&frames.stack)?;
            frames.lock(&frames.scratch)?;
            frames.uffd.register(&frames.stack).map(|()| frames)
        };
        map().map_err(SetupError::during("map the frames"))
    }

    /// From now on every frame is held: by the key module, if it has the `root`.
    pub(super) fn start_holding(&mut self, root: &KeyRoot) -> Result<(), SetupError> {
        self.holder = match root {
            KeyRoot::Cpu => Holder::module()?,
            _ => Holder::pipes(),
        };
        let held = self.holder.populate(&self.scratch, 0..1);
        held.map_err(SetupError::during("hold a frame"))
    }

    /// For an unlock, which needs the frames held that are there already.
    pub(super) fn hold_again(&self) -> io::Result<()> {
        self.holder.hold_again(&self.stack)?;
        self.holder.hold_again(&self.scratch)
    }

    /// Lets the kernel have the frames that have been given back, if the holder still keeps many.
    /// Of the program's pages, `clear` lists the `resident` ones.
    pub(super) fn renew_holds(&self, resident: usize, clear: impl FnOnce() -> Vec<usize>) {
        if self.holder.needs_renewal(resident + self.free) {
            self.holder.renew(|| {
                self.holder.hold_present(&self.stack);
                self.holder.hold_present(&self.scratch);
                for run in runs_of(&clear()) {
                    self.holder.hold_present(&self.program.at(run));
                }
            });
        }
    }

    pub(super) fn free(&self) -> usize {
        self.free
    }

    pub(super) fn needs_flush(&self) -> bool {
        self.needs_flush
    }

    /// Frames move only between mappings that are both locked or both not.
    pub(super) fn lock(&self, mapping: &Mapping) -> io::Result<()> {
        match self.is_unswappable {
            true => mapping.lock(),
            false => mapping.unlock(),
        }
    }

    pub(super) fn scratch(&mut self) -> Scratch<'_> {
        Scratch(&mut self.scratch)
    }

    /// Whether the program may write to `page`. A move needs the same protection at both ends, which
    /// the kernel checks before it finds that there is nothing to move.
    pub(super) fn is_writable(&self, page: usize) -> bool {
        let (target, empty) = (self.program.page(page), pages_of(&self.stack).end - 1);
        let protect = |access| {
            self.program
                .call_on(libc::SYS_mprotect, &(empty..empty + 1), PROT_WRITE | access)
        };
        let is_the_same = || {
            let result = self
                .uffd
                .move_frames((&self.stack, EMPTY..EMPTY + 1), (&target, 0));
            !result.is_err_and(|partial| is(&partial.error, &[EINVAL]))
        };
        if is_the_same() {
            return true;
        }
        let mut others = [0, PROT_EXEC, PROT_READ | PROT_EXEC].into_iter();
        let is_writable = others.any(|access| protect(access).is_ok() && is_the_same());
        // If this fails, only the next answer is wrong.
        let _ = protect(PROT_READ);
        is_writable
    }

    /// `count` frames of zeros, up to a batch.
    pub(super) fn incoming(&mut self, count: usize) -> Result<Incoming<'_>, Fatal> {
        if self.free < count {
            let copied = self
                .uffd
                .copy((&self.zeros, 0), (&self.stack, self.free..count));
            let held = copied.and_then(|()| self.holder.hold(&self.stack, self.free..count));
            held.map_err(Fatal::during("get frames from the kernel"))?;
            self.free = count;
        }
        self.free -= count;
        let held = self.free..self.free + count;
        Ok(Incoming { frames: self, held })
    }

    /// Room for up to a batch of the program's frames.
    pub(super) fn outgoing<'a>(&'a mut self, headroom: &'a Headroom) -> Outgoing<'a> {
        Outgoing {
            frames: self,
            headroom,
            count: 0,
        }
    }

    /// Keeps no more than `keep` free.
    pub(super) fn trim(&mut self, keep: usize) {
        let excess = keep.min(self.free)..self.free;
        if !excess.is_empty() {
            self.free = excess.start;
            self.stack.flush(excess.clone());
            // If this fails, so does the next use of the stack.
            let _ = self.stack.release(excess);
        }
    }

    /// Writes the wipes of the free frames to DRAM.
    pub(super) fn flush(&mut self) {
        if std::mem::take(&mut self.needs_flush) {
            self.stack.flush(0..self.free);
        }
    }

    fn destroy(&self, held: Range<usize>) {
        if !held.is_empty() {
            self.stack.wipe(held.clone());
            // As in `trim`.
            let _ = self.stack.release(held);
        }
    }

    /// Wipes and frees every frame outside the program's mappings, whatever the counts say.
    pub(super) fn sweep(&mut self) -> io::Result<()> {
        self.free = 0;
        self.program.make_writable(&pages_of(&self.transit))?;
        for mapping in [&self.stack, &self.transit, &self.scratch] {
            mapping.wipe_present()?;
            mapping.release(mapping.all())?;
        }
        Ok(())
    }
}

/// Frames that no thread of the program can reach. Only these are sealed, so no write races the cipher.
pub(super) trait Unmapped {
    fn bytes(&mut self) -> &mut [u8];
}

/// Proof that this page has its frame.
pub(super) struct Mapped(usize);

impl Mapped {
    pub(super) fn page(&self) -> usize {
        self.0
    }
}

/// The frame for the pager's own use.
pub(super) struct Scratch<'frames>(&'frames mut Private);

impl Unmapped for Scratch<'_> {
    fn bytes(&mut self) -> &mut [u8] {
        self.0.bytes(0..1)
    }
}

impl Drop for Scratch<'_> {
    fn drop(&mut self) {
        self.0.wipe(0..1);
    }
}

/// Frames on their way into the program.
pub(super) struct Incoming<'frames> {
    frames: &'frames mut Frames,
    /// Where those that are left lie on the stack.
    held: Range<usize>,
}

impl Incoming<'_> {
    pub(super) fn bytes(&mut self) -> &mut [u8] {
        self.frames.stack.bytes(self.held.clone())
    }

    /// Maps them from the page `first` on, and wakes whoever waits for them. Returns those that
    /// went in: it stops where the mapping ends, and at a page that needs a copy and is not `worth` one.
    pub(super) fn map<W: Fn(usize) -> bool>(
        mut self,
        first: usize,
        worth: W,
    ) -> Result<impl Iterator<Item = Mapped> + use<W>, Fatal> {
        const NOT_THERE: &[i32] = &[EINVAL, ENOENT, EEXIST, EFAULT];
        let frames = &*self.frames;
        let (stack, uffd) = (&frames.stack, &frames.uffd);
        let (count, mut step) = (self.held.len(), self.held.len());
        let target = frames.program.at(first..first + count);
        while !self.held.is_empty() {
            let done = count - self.held.len();
            let run = self.held.start..self.held.end.min(self.held.start + step);
            let result = match uffd.move_frames((stack, run.clone()), (&target, done)) {
                Ok(()) => Ok(run.len()),
                Err(partial) if step > 1 => {
                    step = 1;
                    Ok(partial.moved)
                }
                Err(partial) if is(&partial.error, &[EINVAL]) && worth(done) => {
                    let copied = uffd.copy((stack, run.start), (&target, done..done + 1));
                    if copied.is_ok() {
                        let held = frames.holder.hold_foreign(&target, done);
                        held.map_err(Fatal::during("hold a frame"))?;
                    }
                    copied.map(|()| frames.destroy(run)).map(|()| 1)
                }
                Err(partial) => Err(partial.error),
            };
            match result {
                Ok(moved) => self.held.start += moved,
                Err(error) if is(&error, NOT_THERE) => break,
                Err(error) => return Err(Fatal::during("map a page")(error)),
            }
        }
        Ok((first..first + count - self.held.len()).map(Mapped))
    }
}

impl Drop for Incoming<'_> {
    fn drop(&mut self) {
        self.frames.destroy(self.held.clone());
    }
}

/// Frames that have been taken from the program.
pub(super) struct Outgoing<'frames> {
    frames: &'frames mut Frames,
    headroom: &'frames Headroom,
    /// They lie just above the free ones.
    count: usize,
}

impl Unmapped for Outgoing<'_> {
    /// In the order in which they were taken.
    fn bytes(&mut self) -> &mut [u8] {
        let first = self.frames.free;
        self.frames.stack.bytes(first..first + self.count)
    }
}

impl Outgoing<'_> {
    /// Takes the frames of `pages` from the program, each in one step, and tells `report` how each
    /// page fared.
    pub(super) fn pull(
        &mut self,
        pages: Range<usize>,
        mut report: impl FnMut(usize, Pulled),
    ) -> Result<(), Fatal> {
        let failed = Fatal::during("unmap a page");
        let (mut page, mut step) = (pages.start, pages.len());
        while page < pages.end {
            let before = self.count;
            let result = self.move_in(page..pages.end.min(page + step));
            for _ in before..self.count {
                report(page, Pulled::Taken);
                page += 1;
            }
            let outcome = match result {
                Ok(()) => continue,
                Err(error) if is(&error, &[EBUSY]) => Pulled::Pinned,
                Err(_) if step > 1 => {
                    step = 1;
                    continue;
                }
                Err(error) if is(&error, &[ENOENT, EFAULT]) => Pulled::Absent,
                Err(error) if is(&error, &[EINVAL]) => self.pull_protected(page)?,
                Err(error) => return Err(failed(error)),
            };
            report(page, outcome);
            page += 1;
        }
        Ok(())
    }

    fn move_in(&mut self, pages: Range<usize>) -> io::Result<()> {
        let (frames, count) = (&*self.frames, pages.len());
        let (source, top) = (frames.program.at(pages), frames.free + self.count);
        let result = (frames.uffd).move_frames((&source, 0..count), (&frames.stack, top));
        self.count += result.as_ref().map_or_else(|it| it.moved, |()| count);
        result.map_err(|partial| partial.error)
    }

    fn pull_protected(&mut self, page: usize) -> Result<Pulled, Fatal> {
        let (frames, source) = (&*self.frames, page..page + 1);
        let (program, transit) = (frames.program, pages_of(&frames.transit));
        // Only private, anonymous memory takes this advice.
        match program.advise(&source, libc::MADV_WIPEONFORK) {
            Ok(()) => {}
            Err(error) if is(&error, &[EPERM]) => return Ok(Pulled::Refused(EPERM)),
            Err(_) => return Ok(Pulled::Absent),
        }
        // `mremap` unlocks the whole of the mapping that it takes from, so split this page off.
        let detached = self.headroom.lend(|| {
            program.advise(&source, libc::MADV_SEQUENTIAL)?;
            let detached = program.detach(&source, transit.start);
            let locked = frames.lock(&program.at(source.clone()));
            let joined = program.advise(&source, libc::MADV_NORMAL);
            detached.map(|()| locked.and(joined))
        });
        let failed = Fatal::during("unmap a page");
        match detached {
            Ok(restored) => restored.map_err(&failed)?,
            Err(error) if is(&error, &[EPERM]) => return Ok(Pulled::Refused(EPERM)),
            Err(_) => return Ok(Pulled::Refused(ENOMEM)),
        }
        program.make_writable(&transit).map_err(&failed)?;
        // It is the pager's again. The program's `mlockall` may also be why the page could not move.
        for advice in [libc::MADV_RANDOM, libc::MADV_DONTFORK] {
            program.advise(&transit, advice).map_err(&failed)?;
        }
        let locked = frames.lock(&frames.transit).and(frames.lock(&frames.stack));
        locked.map_err(&failed)?;

        let (mut result, mut watch) = (Ok(()), PinWatch::start());
        // The page is gone from its mapping already, so a pin has to be waited out.
        wait_until(Duration::MAX, || {
            result = self.move_in(transit.clone());
            !result.as_ref().is_err_and(|error| is(error, &[EBUSY])) || watch.is_for_good()
        });
        let failed = Fatal::during("seal a pinned page that is not writable");
        match result {
            Ok(()) => Ok(Pulled::Taken),
            Err(error) if is(&error, &[ENOENT]) => Ok(Pulled::Absent),
            Err(error) => Err(failed(error)),
        }
    }
}

impl Drop for Outgoing<'_> {
    fn drop(&mut self) {
        let frames = &mut *self.frames;
        frames.stack.zero(frames.free..frames.free + self.count);
        frames.needs_flush |= self.count > 0;
        frames.free += self.count;
        frames.trim(MAX_FREE);
    }
}
