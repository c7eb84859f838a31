//! The frames set aside for I/O. They are part of Clear's budget, but never mapped for the guest.
#![allow(unsafe_code)]

use std::ops::{Deref, DerefMut, Range};
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

use crate::policy::budget::BOUNCE_FRAMES;
use crate::sys::mapping::Mapping;
use crate::sys::slots::SlotSet;
use crate::{PAGE_SIZE, SetupError};

/// How long a lock or a wipe lets I/O finish, so that what is on its way to a disk gets there
/// unchanged.
const GRACE: Duration = Duration::from_millis(500);

pub(crate) struct BounceReserve {
    pub(crate) frames: Mapping,
    book: Mutex<Book>,
    returned: Condvar,
}

struct Book {
    free: SlotSet<1>,
    /// Each loan, at its first frame.
    loans: [Option<Entry>; BOUNCE_FRAMES],
}

struct Entry {
    /// The bytes of the reserve that a recall wipes.
    secret: [Range<usize>; 2],
    is_recalled: bool,
}

impl BounceReserve {
    pub(crate) fn new() -> Result<Self, SetupError> {
        Ok(Self {
            frames: Mapping::for_plaintext(BOUNCE_FRAMES)
                .map_err(SetupError::during("map the bounce frames"))?,
            book: Mutex::new(Book {
                free: SlotSet::first(BOUNCE_FRAMES),
                loans: Default::default(),
            }),
            returned: Condvar::new(),
        })
    }

    /// Waits for `count` contiguous frames. They come all at once, so borrowers cannot deadlock
    /// as long as each holds one loan at a time.
    pub(crate) fn borrow(&self, count: usize) -> Loan<'_> {
        assert!((1..=BOUNCE_FRAMES).contains(&count));
        let mut book = self.book.lock();
        loop {
            if let Some(loan) = self.lend(&mut book, count) {
                return loan;
            }
            self.returned.wait(&mut book);
        }
    }

    pub(crate) fn try_borrow(&self, count: usize) -> Option<Loan<'_>> {
        self.lend(&mut self.book.lock(), count)
    }

    fn lend(&self, book: &mut Book, count: usize) -> Option<Loan<'_>> {
        let run = book.free.find(count).filter(|run| run.len() == count)?;
        book.free.remove(run.clone());
        book.loans[run.start] = Some(Entry {
            secret: [run.start * PAGE_SIZE..run.end * PAGE_SIZE, 0..0],
            is_recalled: false,
        });
        Some(Loan {
            reserve: self,
            used: count * PAGE_SIZE,
            last_is_used: false,
            run,
        })
    }

    /// Waits a moment for the loans to come back, and wipes the rest under their holders.
    pub(crate) fn recall(&self) {
        let mut book = self.book.lock();
        let any_is_out = |book: &mut Book| book.loans.iter().flatten().any(|e| !e.is_recalled);
        self.returned.wait_while_for(&mut book, any_is_out, GRACE);
        for entry in book.loans.iter_mut().flatten() {
            entry.is_recalled = true;
            for bytes in &entry.secret {
                self.frames.wipe_bytes(bytes.start, bytes.len());
            }
        }
    }
}

/// Zeroed, page-aligned frames that only the holder can reach. Dropping them wipes them.
pub(crate) struct Loan<'reserve> {
    reserve: &'reserve BounceReserve,
    run: Range<usize>,
    /// Only this many bytes from the start, and perhaps the last frame, need a wipe.
    pub(crate) used: usize,
    pub(crate) last_is_used: bool,
}

impl Loan<'_> {
    /// Spares all but these `parts` of the loan from a recall.
    pub(crate) fn limit_secret(&self, parts: [Range<usize>; 2]) {
        let start = self.run.start * PAGE_SIZE;
        if let Some(entry) = &mut self.reserve.book.lock().loans[self.run.start] {
            entry.secret = parts.map(|part| start + part.start..start + part.end);
        }
    }

    pub(crate) fn is_recalled(&self) -> bool {
        let entry = &self.reserve.book.lock().loans[self.run.start];
        entry.as_ref().is_some_and(|entry| entry.is_recalled)
    }
}

impl Deref for Loan<'_> {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: a frame is in one loan at a time, which cannot change it while this lives. A
        // recall does write zeros under it, and the holder then discards what it has read.
        unsafe { self.reserve.frames.view(self.run.clone()) }
    }
}

impl DerefMut for Loan<'_> {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: a frame is in one loan at a time, which is borrowed mutably while this lives. A
        // recall is as above.
        unsafe { self.reserve.frames.borrow(self.run.clone()) }
    }
}

impl Drop for Loan<'_> {
    fn drop(&mut self) {
        let frames = &self.reserve.frames;
        frames.wipe_bytes(self.run.start * PAGE_SIZE, self.used);
        if self.last_is_used {
            frames.wipe(self.run.end - 1..self.run.end);
        }
        let mut book = self.reserve.book.lock();
        book.loans[self.run.start] = None;
        book.free.insert(self.run.clone());
        self.reserve.returned.notify_all();
    }
}
