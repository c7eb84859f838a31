//! A stand-in for the kernel's side of paging, which checks what the pool asks of it.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard};

use super::public::is_public;
use crate::PAGE_SIZE;
use crate::region::mover::Mover;
use crate::sys::lender::{Lender, Lent};
use crate::sys::mapping::Mapping;
use crate::sys::sync::checked::switch;
use crate::sys::uffd::Partial;
use crate::units::is_zero;

/// The pool hands out the lowest slots first.
const SLOTS: usize = 128;
/// What a page with no frame holds, so that whoever reads it gets wrong data.
const POISON: u8 = 0xEE;

pub(super) struct Kernel {
    mapping: Mapping,
    slots: Lender,
    frames: Mutex<Frames>,
}

struct Frames {
    in_pages: Vec<bool>,
    in_slots: Vec<bool>,
    /// The frames that were made for public pages, in pages and in slots.
    public: [Vec<bool>; 2],
    is_protected: Vec<bool>,
    bound: usize,
}

impl Frames {
    fn count(&self) -> usize {
        let all = self.in_pages.iter().chain(&self.in_slots);
        let all = all.zip(self.public.iter().flatten());
        all.filter(|&(&has_frame, &is_public)| has_frame && !is_public)
            .count()
    }
}

impl Kernel {
    pub(super) fn new(pages: usize, bound: usize) -> Self {
        Self {
            mapping: Mapping::anonymous(pages).unwrap(),
            slots: Lender::new(Mapping::anonymous(SLOTS).unwrap()),
            frames: Mutex::new(Frames {
                in_pages: vec![false; pages],
                in_slots: vec![false; SLOTS],
                public: [vec![false; pages], vec![false; SLOTS]],
                is_protected: vec![false; pages],
                bound,
            }),
        }
    }

    /// Each call is one indivisible step, before which any thread may run.
    fn call(&self) -> MutexGuard<'_, Frames> {
        switch();
        self.frames.lock()
    }

    /// From now on, no more frames than this may exist.
    pub(super) fn set_bound(&self, bound: usize) {
        let mut frames = self.call();
        frames.bound = bound;
        assert!(frames.count() <= bound, "the bound is passed");
    }

    /// A vCPU's exchange of the byte at `offset`. It returns the address if it faults.
    pub(super) fn swap(&self, offset: usize, value: u8) -> Result<u8, usize> {
        let (frames, page) = (self.call(), offset / PAGE_SIZE);
        if !frames.in_pages[page] || frames.is_protected[page] {
            return Err(self.mapping.as_ptr().addr() + offset);
        }
        assert!(!frames.public[0][page], "a write lands in a public page");
        let mut found = [0];
        self.mapping.read(offset, &mut found);
        self.mapping.write(offset, &[value]);
        Ok(found[0])
    }

    /// Anything but the pages that `may_stay`.
    pub(super) fn holds_plaintext(&self, may_stay: impl Fn(&[u8]) -> bool) -> bool {
        let frames = self.call();
        let is_left = |page: usize| {
            let mut bytes = [0; PAGE_SIZE];
            self.mapping.read(page * PAGE_SIZE, &mut bytes);
            frames.in_pages[page] && !(frames.public[0][page] && may_stay(&bytes))
        };
        let is_used = |slot| frames.in_slots[slot] && !self.is_wiped(slot);
        self.mapping.all().any(is_left) || (0..SLOTS).any(is_used)
    }

    fn is_wiped(&self, slot: usize) -> bool {
        let mut bytes = [0; PAGE_SIZE];
        self.slots.read(slot * PAGE_SIZE, &mut bytes);
        is_zero(&bytes)
    }

    fn wipe_slots(&self, frames: &Frames) {
        let present = (0..SLOTS).filter(|&slot| frames.in_slots[slot]);
        present.for_each(|slot| self.slots.zero(slot..slot + 1));
    }
}

fn set(has_frame: &mut bool, wanted: bool) {
    assert!(*has_frame != wanted, "a frame is not where the pool thinks");
    *has_frame = wanted;
}

impl Mover for Arc<Kernel> {
    fn mapping(&self) -> &Mapping {
        &self.mapping
    }

    fn own_view(&self) -> &Mapping {
        switch();
        &self.mapping
    }

    fn mappings(&self) -> Vec<&Mapping> {
        vec![&self.slots, &self.mapping]
    }

    fn stock(&self, slots: Range<usize>) -> io::Result<()> {
        let mut frames = self.call();
        self.slots.zero(slots.clone());
        slots.for_each(|slot| set(&mut frames.in_slots[slot], true));
        assert!(frames.count() <= frames.bound, "the bound is passed");
        Ok(())
    }

    fn assign(&self, mut slots: Range<usize>, _: usize) -> io::Result<()> {
        assert!(slots.all(|slot| self.is_wiped(slot)), "a frame is unwiped");
        Ok(())
    }

    fn frame(&self, slot: usize) -> Lent<'_> {
        assert!(self.call().in_slots[slot], "a touch waits for ever");
        self.slots.lend(slot..slot + 1)
    }

    fn map(&self, slots: Range<usize>, first: usize) -> Result<(), Partial> {
        let mut frames = self.call();
        for (slot, page) in slots.zip(first..) {
            set(&mut frames.in_slots[slot], false);
            set(&mut frames.in_pages[page], true);
            assert!(!frames.public[1][slot], "a public page's frame is in Clear");
            let bytes = self.slots.lend(slot..slot + 1);
            self.mapping.write(page * PAGE_SIZE, &bytes);
        }
        Ok(())
    }

    fn map_protected(&self, page: usize, bytes: &[u8]) -> io::Result<()> {
        let mut frames = self.call();
        set(&mut frames.in_pages[page], true);
        (frames.public[0][page], frames.is_protected[page]) = (true, true);
        assert!(is_public(page, bytes), "a private byte is published");
        self.mapping.write(page * PAGE_SIZE, bytes);
        Ok(())
    }

    fn unprotect(&self, pages: Range<usize>) -> io::Result<()> {
        self.call().is_protected[pages].fill(false);
        Ok(())
    }

    fn map_again(&self, page: usize) -> io::Result<()> {
        assert!(self.call().in_pages[page], "a Clear page has no frame");
        Ok(())
    }

    fn unmap(&self, pages: Range<usize>, first_slot: usize) -> Result<(), Partial> {
        let mut frames = self.call();
        for (page, slot) in pages.zip(first_slot..) {
            set(&mut frames.in_pages[page], false);
            set(&mut frames.in_slots[slot], true);
            frames.public[1][slot] = std::mem::take(&mut frames.public[0][page]);
            frames.is_protected[page] = false;
            let mut bytes = self.slots.lend(slot..slot + 1);
            self.mapping.read(page * PAGE_SIZE, &mut bytes);
            self.mapping.write(page * PAGE_SIZE, &[POISON; PAGE_SIZE]);
        }
        Ok(())
    }

    fn recycle(&self, slots: Range<usize>) {
        let has_frames = !self.call().in_slots[slots.clone()].contains(&false);
        assert!(has_frames, "a touch waits for ever");
        self.slots.zero(slots);
    }

    fn flush(&self, _: Range<usize>) {}

    fn release(&self, slots: Range<usize>) -> io::Result<()> {
        let mut frames = self.call();
        for slot in slots {
            assert!(self.is_wiped(slot), "a frame is unwiped");
            set(&mut frames.in_slots[slot], false);
            frames.public[1][slot] = false;
        }
        Ok(())
    }

    fn wipe(&self, clear: &[usize]) -> io::Result<()> {
        let mut frames = self.call();
        frames.in_slots.fill(false);
        for &page in clear {
            frames.in_pages[page] = false;
        }
        Ok(())
    }

    fn sweep(&self) -> io::Result<()> {
        self.wipe_slots(&self.call());
        self.call().in_pages.fill(false);
        Ok(())
    }
}
