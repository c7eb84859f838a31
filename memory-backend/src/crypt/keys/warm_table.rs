//! Where the warm keys lie.

use std::collections::VecDeque;
use std::io;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crate::PAGE_SIZE;
use crate::crypt::key::{KEY_BYTES, Key};
use crate::sys::{mapping::Mapping, scrub::Scrubbed, sync::Mutex};

pub(super) struct Warm {
    /// A place for each section's key, and then one for the key that a rekey is retiring.
    pub(super) table: Mapping,
    sections: usize,
    pub(super) limit: usize,
    pub(super) count: AtomicUsize,
    /// Pages in Crypt under a warm key.
    pub(super) exposed: AtomicUsize,
    /// Each warm section, once, and some that have gone cold. The front is the next to go.
    pub(super) queue: Mutex<VecDeque<usize>>,
}

pub(super) fn pages(sections: usize) -> usize {
    ((sections + 1) * KEY_BYTES).div_ceil(PAGE_SIZE)
}

impl Warm {
    pub(super) fn new(sections: usize, limit: usize) -> io::Result<Self> {
        Ok(Self {
            table: Mapping::for_secret(pages(sections))?,
            sections,
            limit,
            count: AtomicUsize::new(0),
            exposed: AtomicUsize::new(0),
            queue: Mutex::new(VecDeque::with_capacity(sections)),
        })
    }

    pub(super) fn metadata_bytes(&self) -> usize {
        self.table.len() + self.sections * size_of::<usize>()
    }

    pub(super) fn get<'s>(&self, stack: Scrubbed<'s>, place: usize) -> Key<'s> {
        Key::read(stack, &self.table, place * KEY_BYTES)
    }

    pub(super) fn retiring<'s>(&self, stack: Scrubbed<'s>) -> Key<'s> {
        self.get(stack, self.sections)
    }

    pub(super) fn set_retiring(&self, key: &Key<'_>) {
        self.table.write(self.sections * KEY_BYTES, key.expose());
    }

    pub(super) fn wipe_retiring(&self) {
        self.table.wipe_bytes(self.sections * KEY_BYTES, KEY_BYTES);
    }

    pub(super) fn next_in_queue(&self) -> Option<usize> {
        self.queue.lock().pop_front()
    }

    pub(super) fn destroy(&self) {
        self.table.wipe(self.table.all());
        self.count.store(0, Relaxed);
        self.exposed.store(0, Relaxed);
    }
}
