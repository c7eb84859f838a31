//! The state of each page, and the lock that covers its changes.
//!
//! ```text
//!             Crypt::enter_clear
//!   Unmapped --------------------> Mapped
//!   (zero or Crypt) <------------- (Clear)
//!                     unmap_all
//! ```
//!
//! Only an [`Unmapped`] page can be sealed, so no write can race the cipher. One that is no secret can
//! also become [`Public`], and nothing can write to it until it is unmapped again.
//!
//! A thread waits for a page only while it holds none; any further page it takes with
//! [`PageTable::try_lock`]. So page locks cannot deadlock.

use std::io;
use std::ops::Range;
use std::sync::atomic::Ordering;

use super::public::{Origin, PublicBytes};
use crate::sys::sync::{AtomicU8, Condvar, Mutex};
use crate::sys::uffd::Partial;
use crate::units::{MAX_RUN, SECTION_PAGES};

const STATE: u8 = 0b0_0111;
const LOCKED: u8 = 0b0_1000;
const WAITED_FOR: u8 = 0b1_0000;

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Zero = 0,
    Clear = 1,
    Crypt = 2,
    PublicFile = 3,
    PublicKernel = 4,
}

const STATES: [State; 5] = [
    State::Zero,
    State::Clear,
    State::Crypt,
    State::PublicFile,
    State::PublicKernel,
];

pub(crate) struct PageTable {
    states: Box<[AtomicU8]>,
    /// Used only when two threads want one page.
    contention: Mutex<()>,
    unlocked: Condvar,
}

/// A locked page.
pub(crate) enum Page<'table> {
    Mapped(Mapped<'table>),
    Unmapped(Unmapped<'table>),
    Public(Public<'table>),
}

/// A locked page in Clear. It stays mapped while this is held, and its users may be writing to it.
pub struct Mapped<'table>(PageLock<'table>);

/// A locked page that no thread or vCPU can reach.
pub struct Unmapped<'table>(PageLock<'table>);

/// A locked page that is mapped outside Clear. Its users can only read it.
pub struct Public<'table>(PageLock<'table>);

/// The locked pages of one fault or eviction, on the stack.
pub(crate) type Batch<P> = arrayvec::ArrayVec<P, MAX_RUN>;

struct PageLock<'table> {
    table: &'table PageTable,
    number: usize,
    /// Published when the lock is dropped. A page that has been unmapped counts as Clear until it
    /// is sealed, so if that fails, nobody takes it for a zero page.
    state: State,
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
                states.extend(spread[usize::from(bits)].map(AtomicU8::from));
            }
        }
        states.truncate(pages);
        Self {
            states: states.into(),
            contention: Mutex::default(),
            unlocked: Condvar::default(),
        }
    }

    pub(crate) fn len(&self) -> usize {
        self.states.len()
    }

    /// The pages that share the key of `section`.
    pub(crate) fn section(&self, section: usize) -> Range<usize> {
        section * SECTION_PAGES..self.len().min((section + 1) * SECTION_PAGES)
    }

    /// Locks `number` unless it is busy or past the end.
    pub(crate) fn try_lock(&self, number: usize) -> Option<Page<'_>> {
        let before = self.states.get(number)?.fetch_or(LOCKED, Ordering::Acquire);
        if before & LOCKED != 0 {
            return None;
        }
        let lock = PageLock {
            table: self,
            number,
            state: STATES[usize::from(before & STATE)],
        };
        Some(match lock.state {
            State::Clear => Page::Mapped(Mapped(lock)),
            State::Zero | State::Crypt => Page::Unmapped(Unmapped(lock)),
            State::PublicFile | State::PublicKernel => Page::Public(Public(lock)),
        })
    }

    pub(crate) fn lock(&self, number: usize) -> Page<'_> {
        loop {
            if let Some(page) = self.try_lock(number) {
                return page;
            }
            let mut guard = self.contention.lock();
            let now = self.states[number].fetch_or(WAITED_FOR, Ordering::AcqRel);
            if now & LOCKED != 0 {
                self.unlocked.wait(&mut guard);
            }
        }
    }

    /// # Panics
    /// If the page is in Clear.
    pub(crate) fn lock_unmapped(&self, number: usize) -> Unmapped<'_> {
        let page = self.lock(number).unmapped();
        page.expect("the page is outside Clear")
    }
}

impl<'table> Page<'table> {
    pub(crate) fn mapped(self) -> Option<Mapped<'table>> {
        match self {
            Self::Mapped(page) => Some(page),
            _ => None,
        }
    }

    pub(crate) fn unmapped(self) -> Option<Unmapped<'table>> {
        match self {
            Self::Unmapped(page) => Some(page),
            _ => None,
        }
    }

    pub(crate) fn public(self) -> Option<Public<'table>> {
        match self {
            Self::Public(page) => Some(page),
            _ => None,
        }
    }
}

impl<'table> Public<'table> {
    pub(crate) fn number(&self) -> usize {
        self.0.number
    }

    pub(crate) fn origin(&self) -> Origin {
        match self.0.state {
            State::PublicKernel => Origin::Kernel,
            _ => Origin::File,
        }
    }

    /// Once its frame has left the mapping. It counts as public until it is sealed or discarded.
    pub(crate) fn into_unmapped(self) -> Unmapped<'table> {
        Unmapped(self.0)
    }
}

impl Mapped<'_> {
    pub(crate) fn number(&self) -> usize {
        self.0.number
    }
}

impl<'table> Unmapped<'table> {
    pub(crate) fn number(&self) -> usize {
        self.0.number
    }

    /// Whether it is in Crypt.
    pub(crate) fn is_sealed(&self) -> bool {
        self.0.state == State::Crypt
    }

    pub(super) fn set_sealed(&mut self) {
        self.0.state = State::Crypt;
    }

    pub(super) fn set_zero(&mut self) {
        self.0.state = State::Zero;
    }

    /// For a page that is about to be mapped with these `bytes`, and is not in Crypt.
    pub(crate) fn into_public(mut self, bytes: PublicBytes<'_>) -> Public<'table> {
        self.0.state = match bytes.origin() {
            Origin::File => State::PublicFile,
            Origin::Kernel => State::PublicKernel,
        };
        Public(self.0)
    }

    pub(super) fn into_mapped(mut self) -> Mapped<'table> {
        self.0.state = State::Clear;
        Mapped(self.0)
    }
}

/// The one way out of Clear. Calls `unmap` for each run of `pages`, and adds those that it took to
/// `taken`, in rising order. Those that the kernel has pinned go to `pinned`.
pub(crate) fn unmap_all<'table>(
    mut pages: Batch<Mapped<'table>>,
    taken: &mut Batch<Unmapped<'table>>,
    mut unmap: impl FnMut(Range<usize>) -> Result<(), Partial>,
    mut pinned: impl FnMut(Mapped<'table>),
) -> io::Result<()> {
    pages.sort_unstable_by_key(|page| std::cmp::Reverse(page.number()));
    while let Some(first) = pages.last().map(Mapped::number) {
        let run = pages.iter().rev().zip(first..);
        let len = run.take_while(|(page, n)| page.number() == *n).count();
        let outcome = unmap(first..first + len);
        let moved = outcome.as_ref().map_or_else(|p| p.moved, |()| len);
        let gone = pages.drain(pages.len() - moved..).rev();
        taken.extend(gone.map(|page| Unmapped(page.0)));
        match outcome.map_err(|partial| partial.error) {
            Err(error) if error.raw_os_error() == Some(libc::EBUSY) => {
                pages.pop().into_iter().for_each(&mut pinned);
            }
            outcome => outcome?,
        }
    }
    Ok(())
}

impl Drop for PageLock<'_> {
    fn drop(&mut self) {
        let before = self.table.states[self.number].swap(self.state as u8, Ordering::AcqRel);
        if before & WAITED_FOR != 0 {
            let _guard = self.table.contention.lock();
            self.table.unlocked.notify_all();
        }
    }
}
