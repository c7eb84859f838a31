//! The frames of public pages. The kernel makes one when a page is published, and gets it back wiped
//! when the page is withdrawn. None of them ever joins the pool.

use super::{Frames, Pool, Vacancy};
use crate::crypt::cipher::Crypt;
use crate::crypt::pages::{Batch, Public, Unmapped};
use crate::crypt::public::{PublicBytes, Recognised};
use crate::region::gate::Gated;
use crate::sys::registers::InUse;
use crate::{Fatal, PAGE_SIZE};

impl Pool {
    /// Makes `page` public, whatever it had.
    pub(crate) fn map_public(
        &self,
        _: Gated<'_>,
        crypt: &Crypt,
        mut page: Unmapped<'_>,
        bytes: PublicBytes<'_>,
    ) -> Result<(), Fatal> {
        crypt.discard(&mut page)?;
        let (_moving, page) = (self.begin_move()?, page.into_public(bytes));
        let mut protected = self.protected.lock();
        protected.set(page.number(), true);
        let mapped = self.mover.map_protected(page.number(), bytes.bytes());
        mapped.map_err(Fatal::during("map a public page"))
    }

    /// Copies from `offset` in a page, with no fault.
    pub(crate) fn read_public(
        &self,
        _: Gated<'_>,
        page: &Public<'_>,
        offset: usize,
        out: &mut [u8],
    ) -> Result<(), Fatal> {
        self.copy_out(page.number(), offset, out)
    }

    /// Makes KVM drop its mappings of the rising `pages`. The call that does so also lifts write
    /// protection, so it stops short of each public page.
    pub(crate) fn drop_secondary_mappings(
        &self,
        _: Gated<'_>,
        pages: &[usize],
    ) -> Result<(), Fatal> {
        let mut done = 0;
        for &page in pages {
            if page >= done {
                let protected = self.protected.lock();
                let gap = protected.gap_from(page);
                done = gap.end;
                if !gap.is_empty() {
                    let dropped = self.mover.unprotect(gap);
                    dropped.map_err(Fatal::during("reset the record of hits"))?;
                }
            }
        }
        Ok(())
    }

    /// In rising order.
    pub(crate) fn public_pages(&self) -> Vec<usize> {
        self.protected.lock().all()
    }

    pub(crate) fn count_public(&self) -> usize {
        self.protected.lock().count()
    }
}

impl Frames<'_> {
    /// Publishes each page that is `known`. The others must have been sealed.
    // Inlined, its page of stack would push a caller's key out of the part that gets scrubbed.
    #[inline(never)]
    pub(crate) fn publish(
        mut self,
        gated: Gated<'_>,
        crypt: &Crypt,
        known: Batch<Option<Recognised>>,
    ) -> Result<(), Fatal> {
        if known.iter().all(Option::is_none) {
            return Ok(());
        }
        let (pool, _registers, mut copy) = (self.pool, InUse::briefly(), [0; PAGE_SIZE]);
        let mut outcome = Ok(());
        let pages = std::mem::take(&mut self.pages).into_iter();
        for ((page, slot), known) in pages.zip(self.run.clone()).zip(known) {
            match known.filter(|_| outcome.is_ok()) {
                Some(known) => {
                    // With a memfd, the frame is in the way of the new one until it is recycled.
                    copy.copy_from_slice(&pool.mover.frame(slot));
                    pool.mover.recycle(slot..slot + 1);
                    outcome = pool.map_public(gated, crypt, page, known.of(&copy));
                }
                None => self.pages.push(page),
            }
        }
        copy.fill(0);
        std::hint::black_box(&copy);
        outcome
    }
}

impl<'a> Vacancy<'a> {
    /// Unmaps the first of a run of `pages`, up to one that is pinned, and takes them out of it. Each is
    /// handed to `put_away` with its frame, which is then wiped and freed.
    pub(crate) fn pass_through(
        self,
        pages: &mut Batch<Public<'a>>,
        mut put_away: impl FnMut(&mut Unmapped<'_>, &mut [u8]) -> Result<(), Fatal>,
    ) -> Result<Batch<Unmapped<'a>>, Fatal> {
        let (pool, first, wanted) = (self.pool, pages[0].number(), self.len().min(pages.len()));
        let moving = pool.begin_move()?;
        let count = match pool.mover.unmap(first..first + wanted, self.run.start) {
            Ok(()) => wanted,
            Err(partial) if partial.error.raw_os_error() == Some(libc::EBUSY) => partial.moved,
            Err(partial) => return Err(Fatal::during("unmap a public page")(partial.error)),
        };
        let mut protected = pool.protected.lock();
        (first..first + count).for_each(|page| protected.set(page, false));
        drop((protected, moving));

        let slots = self.run.start..self.run.start + count;
        let mut gone: Batch<_> = pages.drain(..count).map(Public::into_unmapped).collect();
        let mut pairs = gone.iter_mut().zip(slots.clone());
        let outcome =
            pairs.try_for_each(|(page, slot)| put_away(page, &mut pool.mover.frame(slot)));
        pool.mover.recycle(slots.clone());
        let _moving = pool.begin_move()?;
        pool.mover.flush(slots.clone());
        let released = pool.mover.release(slots);
        released.map_err(Fatal::during("give frames back to the kernel"))?;
        outcome.map(|()| gone)
    }
}
