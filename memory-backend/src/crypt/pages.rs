//! The state of each page, and the lock that covers its changes.
//!
//! A thread waits for a page only while it holds none; any further page it takes with
//! [`PageTable::try_lock`]. So page locks cannot deadlock.

use std::sync::atomic::{AtomicU8, Ordering};

use parking_lot::{Condvar, Mutex};

use crate::units::SECTION_PAGES;

const STATE: u8 = 0b0011;
const LOCKED: u8 = 0b0100;
const WAITED_FOR: u8 = 0b1000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum State {
    Zero = 0,
    Clear = 1,
    Crypt = 2,
}

pub(crate) struct PageTable {
    states: Box<[AtomicU8]>,
    /// Used only when two threads want one page.
    contention: (Mutex<()>, Condvar),
}

impl PageTable {
    /// `sealed` has a bit for each page of a section. The others start as zero pages. A restore waits
    /// for this, so it goes eight pages at a time.
    pub(crate) fn new(pages: usize, sealed: impl Fn(usize) -> u128) -> Self {
        let spread: [[u8; 8]; 256] = std::array::from_fn(|bits| {
            std::array::from_fn(|bit| [State::Zero, State::Crypt][bits >> bit & 1] as u8)
        });
        let mut states = Vec::with_capacity(pages.next_multiple_of(SECTION_PAGES));
        for section in 0..pages.div_ceil(SECTION_PAGES) {
            for bits in sealed(section).to_le_bytes() {
                states.extend(spread[usize::from(bits)].map(AtomicU8::new));
            }
        }
        states.truncate(pages);
        Self {
            states: states.into(),
            contention: Default::default(),
        }
    }

    pub(crate) fn len(&self) -> usize {
        self.states.len()
    }

    /// Locks `number` unless it is busy or past the end.
    pub(crate) fn try_lock(&self, number: usize) -> Option<Page<'_>> {
        let before = self.states.get(number)?.fetch_or(LOCKED, Ordering::Acquire);
        (before & LOCKED == 0).then(|| Page {
            table: self,
            number,
            state: [State::Zero, State::Clear, State::Crypt][usize::from(before & STATE)],
        })
    }

    pub(crate) fn lock(&self, number: usize) -> Page<'_> {
        loop {
            if let Some(page) = self.try_lock(number) {
                return page;
            }
            let mut guard = self.contention.0.lock();
            if self.states[number].fetch_or(WAITED_FOR, Ordering::AcqRel) & LOCKED != 0 {
                self.contention.1.wait(&mut guard);
            }
        }
    }
}

/// A locked page. While it is held, a Clear page stays mapped and any other stays unmapped.
pub(crate) struct Page<'table> {
    table: &'table PageTable,
    number: usize,
    /// Published when the lock is dropped.
    pub(crate) state: State,
}

impl Page<'_> {
    pub(crate) fn number(&self) -> usize {
        self.number
    }
}

impl Drop for Page<'_> {
    fn drop(&mut self) {
        let before = self.table.states[self.number].swap(self.state as u8, Ordering::AcqRel);
        if before & WAITED_FOR != 0 {
            let _guard = self.table.contention.0.lock();
            self.table.contention.1.notify_all();
        }
    }
}

/// The locked pages of one fault or eviction, on the stack.
pub(crate) type Batch<'table> = arrayvec::ArrayVec<Page<'table>, { crate::units::MAX_RUN }>;
