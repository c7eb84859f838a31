//! The program's threads and its I/O, and the shadow copy that says what each page must hold.

use std::collections::BTreeMap;

use fastrand::Rng;
use libc::{PROT_READ, PROT_WRITE};

use crate::kernel::{Frame, Kernel, set_word, word_of};

const MOST_PINS: usize = 2;

/// A page, as the program sees it.
#[derive(Clone, Copy, Default)]
pub struct Shadow {
    /// Its place in `values`, which I/O goes on using when the page has moved or gone.
    pub value: usize,
    pub wipe_on_fork: bool,
    pub dont_fork: bool,
}

#[derive(Default)]
pub struct Threads {
    pub shadow: BTreeMap<usize, Shadow>,
    values: Vec<u64>,
    /// Each thread's page, and whether it has yet to reach it.
    pub wanted: [(usize, bool); 3],
    /// The frames that I/O is using, each with its value.
    pins: Vec<(Frame, usize)>,
    /// The pages that a call is changing. A sound program leaves those alone.
    pub busy: Vec<usize>,
    /// They finish what they are doing, and start nothing.
    pub are_quiet: bool,
    /// I/O may end, but none starts, and none writes.
    pub is_forking: bool,
    /// I/O may end, and nothing else happens.
    pub are_dead: bool,
}

impl Threads {
    /// Makes `page` a new page of zeros.
    pub fn renew(&mut self, page: usize, like: Shadow) {
        let value = self.values.len();
        self.values.push(0);
        self.shadow.insert(page, Shadow { value, ..like });
    }

    pub fn write(&mut self, page: usize, value: u64) {
        self.values[self.shadow[&page].value] = value;
        set_word(page, value);
    }

    /// One indivisible step of a thread or a device.
    pub fn step(&mut self, kernel: &mut Kernel, rng: &mut Rng) {
        let page = rng.usize(kernel.programs());
        let is_active = !self.are_quiet && !self.are_dead;
        match rng.u8(..40) {
            0 => self.unpin(kernel, rng),
            1..=8 if is_active && !self.is_forking => self.pin(kernel, page),
            9 if is_active && self.may_use(page) => {
                let access = if rng.u8(..3) == 0 { 0 } else { PROT_WRITE };
                let flags = kernel.pages.get_mut(&page).unwrap();
                flags.protection = PROT_READ | access;
            }
            _ if !self.are_dead => self.access(kernel, rng),
            _ => {}
        }
    }

    fn may_use(&self, page: usize) -> bool {
        self.shadow.contains_key(&page) && !self.busy.contains(&page)
    }

    fn access(&mut self, kernel: &mut Kernel, rng: &mut Rng) {
        let thread = rng.usize(..self.wanted.len());
        let page = match self.wanted[thread] {
            (page, true) if kernel.faults.contains_key(&page) => return,
            (page, true) => page,
            _ if self.are_quiet => return,
            (page, _) if rng.u8(..3) > 0 && self.may_use(page + 1) => page + 1,
            _ => rng.usize(kernel.programs()),
        };
        self.wanted[thread] = (page, false);
        if !self.may_use(page) {
            return;
        }
        let flags = kernel.pages.get(&page).expect("a page has been unmapped");
        assert!(flags.is_watched, "a page is not watched");
        if !kernel.frames.contains_key(&page) {
            self.wanted[thread].1 = true;
            kernel.faults.entry(page).or_default();
            return;
        }
        assert!(flags.is_locked, "a frame could go to swap");
        assert_eq!(
            word_of(page),
            self.values[self.shadow[&page].value],
            "a write is lost, in page {page:#x}"
        );
        if flags.protection & PROT_WRITE != 0 && rng.bool() {
            self.write(page, if rng.u8(..8) == 0 { 0 } else { rng.u64(1..) });
        }
    }

    fn pin(&mut self, kernel: &mut Kernel, page: usize) {
        if let Some(&frame) = kernel.frames.get(&page)
            && self.may_use(page)
            && kernel.pages[&page].protection & PROT_WRITE != 0
            && self.pins.len() < MOST_PINS
        {
            self.pins.push((frame, self.shadow[&page].value));
            kernel.pinned.push(frame);
        }
    }

    /// The device reads its frame, wherever that is by now, and writes to it.
    pub fn unpin(&mut self, kernel: &mut Kernel, rng: &mut Rng) {
        let Some((frame, value)) = self.pins.pop() else {
            return;
        };
        kernel.pinned.pop();
        if self.are_dead {
            return;
        }
        let place = kernel.frames.iter().find(|(_, it)| **it == frame);
        let page = *place.expect("a pinned frame is freed").0;
        assert_eq!(word_of(page), self.values[value], "I/O is spoilt");
        if !self.is_forking {
            self.values[value] = rng.u64(1..);
            set_word(page, self.values[value]);
        }
    }

    /// Leaves what a child of `fork` has.
    pub fn become_child(&mut self) {
        self.shadow.retain(|_, page| !page.dont_fork);
        for page in self.shadow.values().filter(|page| page.wipe_on_fork) {
            self.values[page.value] = 0;
        }
        self.pins.clear();
        self.wanted = Default::default();
        self.busy = Vec::from_iter(self.shadow.keys().copied());
    }
}
