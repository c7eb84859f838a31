//! The shared memory that this process has last seen the program hold.
//!
//! It is kept from one survey to the next, and through `fork`, since the kernel tells only root how
//! large an object is that is partly mapped and no longer open.

use std::ffi::c_int;
use std::sync::{Mutex, PoisonError};

use arrayvec::ArrayVec;

use crate::hooks::context::context;

/// Any further objects count once for each process that holds them.
const MOST: usize = 2048;
/// A file that is written bit by bit causes a survey each time it has grown by so many pages.
const STRIDE: usize = 64;

/// Why the holdings are looked at.
#[derive(Clone, Copy)]
pub enum Claim {
    /// The process has something new already, and gives it up if it is refused.
    Held,
    /// The same for an anonymous mapping, which is noted in case `/proc` is out of reach.
    Mapped(Holding),
    /// It is about to hold this object, at this size.
    Object(Holding),
    /// It is about to map so many bytes, from this address on, of whatever is mapped there.
    Remap(usize, usize),
}

/// Tells one object from another.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Name {
    /// An anonymous mapping that has not been seen in `/proc`.
    At(usize),
    /// A device and an inode. Anonymous shared memory has them too.
    File(u64, u64),
    Segment(c_int),
}

#[derive(Clone, Copy)]
pub struct Holding {
    pub name: Name,
    pub pages: usize,
    /// Whether `pages` is the object's own size, and not only how far a mapping reaches into it.
    pub is_exact: bool,
    pub is_huge: bool,
    /// Whether it is being written bit by bit.
    pub is_creeping: bool,
    /// Where this process has had it.
    pub descriptor: Option<c_int>,
    pub address: Option<usize>,
    /// In the survey that is under way.
    pub is_seen: bool,
    is_admitted: bool,
}

impl Holding {
    pub fn new(name: Name, pages: usize) -> Self {
        Self {
            name,
            pages,
            is_exact: false,
            is_huge: false,
            is_creeping: false,
            descriptor: None,
            address: None,
            is_seen: false,
            is_admitted: false,
        }
    }

    pub fn exact(mut self) -> Self {
        self.is_exact = true;
        self
    }

    pub fn mapped_at(mut self, address: usize) -> Self {
        self.address = Some(address);
        self
    }

    /// The same object, after it has been seen as `now`.
    fn merged(self, now: Self) -> Self {
        let pages = match (self.is_exact, now.is_exact) {
            (_, true) => now.pages,
            (true, false) => self.pages,
            (false, false) => self.pages.max(now.pages),
        };
        Self {
            pages,
            is_exact: self.is_exact || now.is_exact,
            descriptor: now.descriptor.or(self.descriptor),
            address: now.address.or(self.address),
            is_admitted: self.is_admitted && pages <= self.pages,
            ..now
        }
    }
}

pub struct Holdings {
    pub table: ArrayVec<Holding, MOST>,
    /// The pages of the objects that the table had no room for.
    pub overflow: usize,
    /// That of the last survey.
    limit: usize,
}

static HOLDINGS: Mutex<Holdings> = Mutex::new(Holdings {
    table: ArrayVec::new_const(),
    overflow: 0,
    limit: 0,
});

/// `work` must ask nothing of the pager.
pub fn with<T>(work: impl FnOnce(&mut Holdings) -> T) -> T {
    // The turn keeps out other threads, handlers of signals and `fork`, so the lock is free.
    let _turn = context().mailbox.turn();
    let mut holdings = HOLDINGS.lock().unwrap_or_else(PoisonError::into_inner);
    work(&mut holdings)
}

impl Holdings {
    pub fn find(&self, name: Name) -> Option<Holding> {
        self.table.iter().find(|it| it.name == name).copied()
    }

    pub fn note(&mut self, mut now: Holding) {
        now.is_seen = true;
        if let Some(known) = self.table.iter_mut().find(|it| it.name == now.name) {
            *known = known.merged(now);
        } else if self.table.try_push(now).is_err() {
            self.overflow = self.overflow.saturating_add(now.pages);
        }
    }

    fn total_with(&self, wanted: Option<Holding>) -> usize {
        let known = wanted.and_then(|wanted| self.find(wanted.name));
        let wanted = wanted.map(|wanted| known.map_or(wanted, |known| known.merged(wanted)));
        let is_another = |it: &&Holding| wanted.is_none_or(|wanted| wanted.name != it.name);
        let all = self.table.iter().filter(is_another).chain(&wanted);
        all.fold(self.overflow, |sum, it| sum.saturating_add(it.pages))
    }

    /// Takes in what is `wanted`, unless the total, which is then the error, is over the `limit`.
    pub fn admit(&mut self, wanted: Option<Holding>, limit: usize) -> Result<(), usize> {
        self.limit = limit;
        let total = self.total_with(wanted);
        if total > limit {
            return Err(total);
        }
        wanted.into_iter().for_each(|wanted| self.note(wanted));
        self.table.iter_mut().for_each(|it| it.is_admitted = true);
        Ok(())
    }

    /// Whether `claim` needs no survey.
    pub(super) fn cover(&mut self, claim: Claim) -> bool {
        match claim {
            Claim::Held | Claim::Mapped(_) => false,
            Claim::Remap(..) => self.table.is_empty(),
            Claim::Object(wanted) => {
                let Some(known) = self.find(wanted.name).filter(|it| it.is_admitted) else {
                    return false;
                };
                let is_close = wanted.is_creeping && wanted.pages / STRIDE == known.pages / STRIDE;
                wanted.pages <= known.pages
                    || (is_close && self.admit(Some(wanted), self.limit).is_ok())
            }
        }
    }
}
