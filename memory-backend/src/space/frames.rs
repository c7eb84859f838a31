//! The frames of a space, and their way into and out of the program's mappings.
//!
//! Free frames lie at the bottom of a row of slots, as on a stack. `UFFDIO_MOVE` takes only pages
//! that can be read and written and not executed. Any other enters as a copy, and leaves through
//! `mremap`. The kernel says which is which, so `mprotect` need not be watched.
#![allow(unsafe_code)]

use std::io;
use std::ops::Range;
use std::time::Duration;

use libc::{EBUSY, EEXIST, EFAULT, EINVAL, ENOENT};

use crate::sys::foreign::Program;
use crate::sys::mapping::Mapping;
use crate::sys::uffd::Uffd;
use crate::sys::wait_until;
use crate::units::MAX_RUN;
use crate::{Fatal, PAGE_SIZE, Paging, SetupError, host};

/// The most frames that lie free.
pub(super) const MAX_FREE: usize = 3 * MAX_RUN;
/// How long a pin may last before it counts as one for good.
pub(super) const PINNED_FOR_GOOD: Duration = Duration::from_secs(5);

/// What became of a page that was to leave its mapping.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Pulled {
    Taken,
    /// The program has dropped or replaced it by a system call of its own.
    Absent,
    Pinned,
}

pub(super) struct Frames {
    program: Program,
    slots: Mapping,
    /// Never written: the source of new frames' contents.
    zeros: Mapping,
    /// Where `mremap` puts a frame on its way to a slot.
    porch: Mapping,
    /// One frame for the pager's own use, from Clear's reserve.
    pub(super) scratch: Mapping,
    /// The slots below this have wiped frames.
    pub(super) free: usize,
    /// The next so many have frames that were pulled.
    pulled: usize,
    pub(super) needs_flush: bool,
    pub(super) is_unswappable: bool,
    pub(super) uffd: Uffd,
}

fn is(error: &io::Error, codes: &[i32]) -> bool {
    (error.raw_os_error()).is_some_and(|code| codes.contains(&code))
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
                slots: Mapping::for_plaintext(MAX_FREE + MAX_RUN)?,
                zeros: Mapping::anonymous(MAX_RUN)?,
                porch: Mapping::for_plaintext(1)?,
                scratch: Mapping::for_plaintext(1)?,
                free: 0,
                pulled: 0,
                needs_flush: false,
                is_unswappable,
                uffd,
            };
            frames.lock(&frames.slots)?;
            frames.lock(&frames.scratch)?;
            frames.uffd.register(&frames.slots).map(|()| frames)
        };
        map().map_err(SetupError::during("map the frames"))
    }

    /// Frames move only between mappings that are both locked or both not.
    pub(super) fn lock(&self, mapping: &Mapping) -> io::Result<()> {
        if self.is_unswappable {
            mapping.lock()
        } else {
            mapping.unlock()
        }
    }

    /// Lends the scratch frame, and wipes it afterwards.
    pub(super) fn with_scratch<T>(&mut self, work: impl FnOnce(&mut [u8]) -> T) -> T {
        // SAFETY: `self` is borrowed mutably, and nothing else reaches the mapping.
        let result = work(unsafe { self.scratch.borrow(0..1) });
        self.scratch.wipe(0..1);
        result
    }

    /// Makes sure that `count` frames are free, and lends their zeros to be filled for
    /// [`Self::push`].
    pub(super) fn top(&mut self, count: usize) -> Result<&mut [u8], Fatal> {
        if self.free < count {
            (self.uffd)
                .copy((&self.zeros, 0), (&self.slots, self.free..count))
                .map_err(Fatal::during("get frames from the kernel"))?;
            self.free = count;
        }
        // SAFETY: `self` is borrowed mutably, and these slots have frames that are mapped nowhere else.
        Ok(unsafe { self.slots.borrow(self.free - count..self.free) })
    }

    /// Maps the top frames at `pages`, and wakes whoever waits for them. Returns how many went in:
    /// it stops where the mapping ends, and at a page that needs a copy and is not `worth` one.
    pub(super) fn push(
        &mut self,
        pages: Range<usize>,
        worth: impl Fn(usize) -> bool,
    ) -> Result<usize, Fatal> {
        const NOT_THERE: &[i32] = &[EINVAL, ENOENT, EEXIST, EFAULT];
        let (target, count) = (self.program.at(pages.clone()), pages.len());
        self.free -= count;
        let (mut done, mut step) = (0, count);
        let result = loop {
            if done == count {
                return Ok(done);
            }
            let slot = self.free + done;
            let run = slot..slot + step.min(count - done);
            match (self.uffd).move_frames((&self.slots, run.clone()), (&target, done)) {
                Ok(()) => done += run.len(),
                Err(partial) if step > 1 => (done, step) = (done + partial.moved, 1),
                Err(partial) if is(&partial.error, &[EINVAL]) && worth(done) => {
                    let copied = (self.uffd).copy((&self.slots, slot), (&target, done..done + 1));
                    match copied.and_then(|()| self.destroy(run)) {
                        Ok(()) => done += 1,
                        Err(error) => break error,
                    }
                }
                Err(partial) => break partial.error,
            }
        };
        let failed = Fatal::during("map a page");
        (self.destroy(self.free + done..self.free + count)).map_err(&failed)?;
        is(&result, NOT_THERE)
            .then_some(done)
            .ok_or_else(|| failed(result))
    }

    /// Takes the frames of `pages` from the program, each in one step, and tells `report` how each
    /// page fared. No more than [`MAX_RUN`] may be pulled before [`Self::recycle`].
    pub(super) fn pull(
        &mut self,
        pages: Range<usize>,
        mut report: impl FnMut(usize, Pulled),
    ) -> Result<(), Fatal> {
        let failed = Fatal::during("unmap a page");
        let (mut page, mut step) = (pages.start, pages.len());
        while page < pages.end {
            let run = page..pages.end.min(page + step);
            let result = self.move_in(&self.program.at(run.clone()));
            let moved = result
                .as_ref()
                .map_or_else(|(moved, _)| *moved, |()| run.len());
            (page..page + moved).for_each(|page| report(page, Pulled::Taken));
            page += moved;
            let outcome = match result {
                Ok(()) => continue,
                Err((_, error)) if is(&error, &[EBUSY]) => Pulled::Pinned,
                Err(_) if step > 1 => {
                    step = 1;
                    continue;
                }
                Err((_, error)) if is(&error, &[ENOENT, EFAULT]) => Pulled::Absent,
                Err((_, error)) if is(&error, &[EINVAL]) => {
                    self.pull_protected(page).map_err(&failed)?
                }
                Err((_, error)) => return Err(failed(error)),
            };
            report(page, outcome);
            page += 1;
        }
        Ok(())
    }

    fn move_in(&mut self, source: &Mapping) -> Result<(), (usize, io::Error)> {
        let place = (&self.slots, self.free + self.pulled);
        let result = self.uffd.move_frames((source, source.all()), place);
        self.pulled += result
            .as_ref()
            .map_or_else(|p| p.moved, |()| source.all().len());
        result.map_err(|partial| (partial.moved, partial.error))
    }

    fn pull_protected(&mut self, page: usize) -> io::Result<Pulled> {
        let source = self.program.at(page..page + 1);
        // Only private, anonymous memory takes this advice.
        if source.advise(0..1, libc::MADV_WIPEONFORK).is_err() {
            return Ok(Pulled::Absent);
        }
        // `mremap` unlocks the whole of the mapping that it takes from, so split this page off.
        source.advise(0..1, libc::MADV_RANDOM)?;
        self.program.detach(page, &self.porch)?;
        // The program's `mlockall` may also be why the page could not move.
        for mapping in [&source, &self.porch, &self.slots] {
            self.lock(mapping)?;
        }
        source.advise(0..1, libc::MADV_NORMAL)?;

        let porch = self.porch.as_ptr().addr() / PAGE_SIZE;
        let mut result = Ok(());
        // The page is gone from its mapping already, so a pin has to be waited out.
        wait_until(PINNED_FOR_GOOD, || {
            result = (self.move_in(&self.program.at(porch..porch + 1))).map_err(|(_, error)| error);
            !result.as_ref().is_err_and(|error| is(error, &[EBUSY]))
        });
        match result {
            Err(error) if is(&error, &[ENOENT]) => Ok(Pulled::Absent),
            result => result.map(|()| Pulled::Taken),
        }
    }

    /// The frames that were pulled, in order.
    pub(super) fn pulled(&mut self) -> &mut [u8] {
        // SAFETY: `self` is borrowed mutably, and these slots have frames that are mapped nowhere else.
        unsafe { self.slots.borrow(self.free..self.free + self.pulled) }
    }

    /// Wipes the frames that were pulled, and keeps no more than `keep` free.
    pub(super) fn recycle(&mut self, keep: usize) -> Result<(), Fatal> {
        self.slots.zero(self.free..self.free + self.pulled);
        self.needs_flush |= self.pulled > 0;
        self.free += std::mem::take(&mut self.pulled);
        let excess = keep.min(MAX_FREE).min(self.free)..self.free;
        if !excess.is_empty() {
            self.free = excess.start;
            self.slots.flush(excess.clone());
            (self.slots.release(excess))
                .map_err(Fatal::during("give frames back to the kernel"))?;
        }
        Ok(())
    }

    /// Writes the wipes of the free frames to DRAM.
    pub(super) fn flush(&mut self) {
        if std::mem::take(&mut self.needs_flush) {
            self.slots.flush(0..self.free);
        }
    }

    fn destroy(&self, slots: Range<usize>) -> io::Result<()> {
        self.slots.wipe(slots.clone());
        self.slots.release(slots)
    }

    /// Wipes and frees every frame outside the program's mappings, whatever the counts say.
    pub(super) fn sweep(&mut self) -> io::Result<()> {
        (self.free, self.pulled) = (0, 0);
        self.program.make_writable(&self.porch)?;
        for mapping in [&self.slots, &self.porch, &self.scratch] {
            mapping.for_each_present(|page| mapping.wipe(page..page + 1))?;
            mapping.release(mapping.all())?;
        }
        Ok(())
    }
}
