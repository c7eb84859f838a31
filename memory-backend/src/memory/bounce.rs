//! The frames set aside for I/O. They are part of Clear's budget, but never mapped for the guest.

use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut, Range};
use std::time::Duration;

use crate::policy::budget::BOUNCE_FRAMES;
use crate::sys::lender::{Lender, Lent};
use crate::sys::mapping::Mapping;
use crate::sys::slots::SlotSet;
use crate::sys::sync::{Condvar, Mutex};
use crate::{AccessError, PAGE_SIZE, SetupError};

/// How long a lock or a wipe lets I/O finish.
const GRACE: Duration = Duration::from_millis(500);

pub(crate) struct BounceReserve {
    pub(crate) frames: Lender,
    book: Mutex<Book>,
    returned: Condvar,
}

struct Book {
    free: SlotSet<1>,
    /// Each loan, at its first frame.
    loans: [Option<Entry>; BOUNCE_FRAMES],
    /// While there is one, nothing is lent.
    recall: Option<Recall>,
}

/// Why the loans are called in. A wipe is for good.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Recall {
    Lock,
    Wipe,
}

struct Entry {
    /// The bytes of the reserve that a recall wipes.
    secret: Range<usize>,
    is_recalled: bool,
}

impl BounceReserve {
    pub(crate) fn new() -> Result<Self, SetupError> {
        let frames = Mapping::for_plaintext(BOUNCE_FRAMES);
        Ok(Self {
            frames: Lender::new(frames.map_err(SetupError::during("map the bounce frames"))?),
            book: Mutex::new(Book {
                free: SlotSet::first(BOUNCE_FRAMES),
                loans: Default::default(),
                recall: None,
            }),
            returned: Condvar::default(),
        })
    }

    /// Waits for `count` contiguous frames. They come all at once, so borrowers cannot deadlock
    /// as long as each holds one loan at a time.
    pub(crate) fn borrow(&self, count: usize) -> Result<Loan<'_>, AccessError> {
        assert!((1..=BOUNCE_FRAMES).contains(&count));
        let mut book = self.book.lock();
        loop {
            match (self.lend(&mut book, count), book.recall) {
                (Some(loan), _) => return Ok(loan),
                (None, Some(Recall::Lock)) => return Err(AccessError::Locked),
                (None, Some(Recall::Wipe)) => return Err(AccessError::Wiped),
                (None, None) => self.returned.wait(&mut book),
            }
        }
    }

    pub(crate) fn try_borrow(&self, count: usize) -> Option<Loan<'_>> {
        self.lend(&mut self.book.lock(), count)
    }

    fn lend(&self, book: &mut Book, count: usize) -> Option<Loan<'_>> {
        let run = book.free.find(count);
        let run = run.filter(|run| run.len() == count && book.recall.is_none())?;
        book.free.remove(run.clone());
        book.loans[run.start] = Some(Entry {
            secret: run.start * PAGE_SIZE..run.end * PAGE_SIZE,
            is_recalled: false,
        });
        Some(Loan {
            reserve: self,
            bytes: self.frames.lend(run.clone()),
            used: count * PAGE_SIZE,
            last_is_used: false,
            run,
        })
    }

    /// Lends no more, waits a moment for the loans to come back, and wipes the rest under their
    /// holders.
    pub(crate) fn recall(&self, why: Recall) {
        let mut book = self.book.lock();
        book.recall = book.recall.max(Some(why));
        self.returned.notify_all();
        let any_is_out = |book: &mut Book| book.loans.iter().flatten().any(|e| !e.is_recalled);
        self.returned.wait_while_for(&mut book, any_is_out, GRACE);
        for entry in book.loans.iter_mut().flatten() {
            entry.is_recalled = true;
            self.wipe(entry);
        }
    }

    /// Wipes the recalled loans once more, for a slow disk may have filled one since. It does nothing
    /// after an unlock, when their holders may be using them to reach the memory.
    pub(crate) fn wipe_recalled(&self) {
        let book = self.book.lock();
        if book.recall.is_some() {
            let recalled = book.loans.iter().flatten().filter(|e| e.is_recalled);
            recalled.for_each(|entry| self.wipe(entry));
        }
    }

    /// As a recall does, when no thread is left, although their I/O may go on. It waits for no lock.
    pub(crate) fn wipe_after_death(&self) {
        // It is never unlocked, for that could wait for a dead thread's queue.
        let book = ManuallyDrop::new(self.book.try_lock());
        let loans = book.as_ref().map(|book| book.loans.iter().flatten());
        if loans.clone().is_none_or(|loans| loans.count() > 0) {
            std::thread::sleep(GRACE);
        }
        match loans {
            Some(loans) => loans.for_each(|entry| self.wipe(entry)),
            None => self.frames.wipe(self.frames.all()),
        }
    }

    /// Ends the recall of a lock. Call it before anybody can reach the memory again.
    pub(crate) fn lend_again(&self) {
        self.book.lock().recall.take_if(|why| *why == Recall::Lock);
    }

    fn wipe(&self, entry: &Entry) {
        self.frames
            .wipe_bytes(entry.secret.start, entry.secret.len());
    }
}

/// Zeroed, page-aligned frames that only the holder can reach. Dropping them wipes them.
pub(crate) struct Loan<'reserve> {
    reserve: &'reserve BounceReserve,
    run: Range<usize>,
    bytes: Lent<'reserve>,
    /// Only this many bytes from the start, and perhaps the last frame, need a wipe.
    pub(crate) used: usize,
    pub(crate) last_is_used: bool,
}

impl Loan<'_> {
    /// Spares all of it from a recall, unless one has wiped it already.
    pub(crate) fn spare(&self) -> Result<(), AccessError> {
        let mut book = self.reserve.book.lock();
        let entry = book.loans[self.run.start]
            .as_mut()
            .filter(|e| !e.is_recalled);
        entry.ok_or(AccessError::Locked)?.secret = 0..0;
        Ok(())
    }

    /// Undoes that.
    pub(crate) fn all_is_secret(&self) {
        if let Some(entry) = &mut self.reserve.book.lock().loans[self.run.start] {
            entry.secret = self.run.start * PAGE_SIZE..self.run.end * PAGE_SIZE;
        }
    }

    /// Fails if it has been recalled, and then wipes what its holder may have put in since.
    pub(crate) fn check(&self) -> Result<(), AccessError> {
        match &self.reserve.book.lock().loans[self.run.start] {
            Some(entry) if entry.is_recalled => {
                self.reserve.wipe(entry);
                Err(AccessError::Locked)
            }
            _ => Ok(()),
        }
    }

    /// Wipes what has been used.
    pub(crate) fn wipe(&mut self) {
        let frames = &self.reserve.frames;
        frames.wipe_bytes(self.run.start * PAGE_SIZE, std::mem::take(&mut self.used));
        self.wipe_last();
    }

    pub(crate) fn wipe_last(&mut self) {
        if std::mem::take(&mut self.last_is_used) {
            self.reserve.frames.wipe(self.run.end - 1..self.run.end);
        }
    }
}

impl Deref for Loan<'_> {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.bytes
    }
}

impl DerefMut for Loan<'_> {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.bytes
    }
}

impl Drop for Loan<'_> {
    fn drop(&mut self) {
        self.wipe();
        self.bytes.give_back();
        let mut book = self.reserve.book.lock();
        book.loans[self.run.start] = None;
        book.free.insert(self.run.clone());
        self.reserve.returned.notify_all();
    }
}
