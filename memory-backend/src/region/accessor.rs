//! Reads and writes pages for devices, without bringing them into Clear.
//!
//! A Clear page is locked, so that it stays mapped, and copied. Any other is opened in a bounce
//! frame and, after a write, sealed again. A public page is read where it is, and sealed before a write.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::clear::Clear;
use super::evictor::Evictor;
use super::gate::{Gated, IfLocked};
use super::pager::Pager;
use super::publisher::Publisher;
use super::steps::Steps;
use crate::crypt::cipher::{Cipher, Crypt};
use crate::crypt::pages::{Mapped, Page, Public, Unmapped};
use crate::crypt::public::{Catalogue, PublicBytes};
use crate::memory::bounce::BounceReserve;
use crate::memory::{Backing, PublicPages};
use crate::sys::mapping::Mapping;
use crate::sys::registers::InUse;
use crate::sys::sync::Mutex;
use crate::units::is_zero;
use crate::{AccessError, Fatal, PAGE_SIZE, Stats};

pub(super) struct Accessor {
    steps: Steps,
    clear: Arc<Clear>,
    crypt: Arc<Crypt>,
    bounce: Arc<BounceReserve>,
    pager: Arc<Pager>,
    evictor: Arc<Evictor>,
    publisher: Arc<Publisher>,
    pub(super) has_public_pages: bool,
    bounced: AtomicU64,
}

/// The part of an access that falls in one page.
struct Piece {
    in_page: Range<usize>,
    in_data: Range<usize>,
}

/// The locked page of a piece, and the means to reach it.
enum Reach<'a, 'stack> {
    Mapped(Gated<'a>, &'a Mapped<'a>),
    Unmapped(&'a mut Cipher<'stack>, Unmapped<'a>),
    Public(Gated<'a>, &'a mut Cipher<'stack>, Public<'a>),
}

impl Accessor {
    pub(super) fn new(
        steps: Steps,
        clear: Arc<Clear>,
        crypt: Arc<Crypt>,
        bounce: Arc<BounceReserve>,
        pager: Arc<Pager>,
        evictor: Arc<Evictor>,
        publisher: Arc<Publisher>,
    ) -> Self {
        Self {
            steps,
            clear,
            crypt,
            bounce,
            pager,
            evictor,
            publisher,
            has_public_pages: false,
            bounced: AtomicU64::new(0),
        }
    }

    /// Visits the pages of a range, locked one at a time. An access to Clear alone, as most small
    /// ones are, gets no cipher, and thus has no stack to scrub. Returns whether any page was
    /// outside Clear.
    fn for_each_piece(
        &self,
        (offset, len): (usize, usize),
        mut visit: impl FnMut(Reach<'_, '_>, Piece) -> Result<(), Fatal>,
    ) -> Result<bool, AccessError> {
        let mut done = 0;
        let mut pieces = std::iter::from_fn(|| {
            let (number, start) = ((offset + done) / PAGE_SIZE, (offset + done) % PAGE_SIZE);
            let count = (PAGE_SIZE - start).min(len - done);
            let piece = Piece {
                in_page: start..start + count,
                in_data: done..done + count,
            };
            done += count;
            (count > 0).then(|| (self.clear.pages.lock(number), piece))
        });
        self.steps.run(IfLocked::Fail, |gated| {
            let _registers = InUse::briefly();
            let first_outside = loop {
                match pieces.next() {
                    Some((Page::Mapped(page), piece)) => visit(Reach::Mapped(gated, &page), piece)?,
                    Some(outside) => break outside,
                    None => return Ok(false),
                }
            };
            self.crypt.with_cipher(|cipher| {
                for (page, piece) in std::iter::once(first_outside).chain(pieces) {
                    match page {
                        Page::Mapped(page) => visit(Reach::Mapped(gated, &page), piece)?,
                        Page::Unmapped(page) => {
                            self.bounced.fetch_add(1, Relaxed);
                            visit(Reach::Unmapped(cipher, page), piece)?;
                        }
                        Page::Public(page) => visit(Reach::Public(gated, cipher, page), piece)?,
                    }
                }
                Ok(true)
            })
        })
    }

    pub(super) fn count_into(&self, stats: &mut Stats) {
        stats.bounced = self.bounced.load(Relaxed);
    }
}

impl Backing for Accessor {
    fn mapping(&self) -> &Mapping {
        self.clear.pool.mapping()
    }

    fn bounce(&self) -> &BounceReserve {
        &self.bounce
    }

    fn read(&self, offset: usize, out: &mut [u8], scratch: &mut [u8]) -> Result<bool, AccessError> {
        self.for_each_piece((offset, out.len()), |reach, piece| {
            let (pool, out) = (&self.clear.pool, &mut out[piece.in_data]);
            match reach {
                Reach::Mapped(gated, page) => pool.read(gated, page, piece.in_page.start, out)?,
                Reach::Public(gated, _, page) => {
                    pool.read_public(gated, &page, piece.in_page.start, out)?;
                }
                Reach::Unmapped(_, page) if !page.is_sealed() => out.fill(0),
                Reach::Unmapped(cipher, page) => {
                    cipher.open(&page, scratch)?;
                    out.copy_from_slice(&scratch[piece.in_page]);
                }
            }
            Ok(())
        })
    }

    fn write(&self, offset: usize, data: &[u8], scratch: &mut [u8]) -> Result<bool, AccessError> {
        self.for_each_piece((offset, data.len()), |reach, piece| {
            let (pool, data) = (&self.clear.pool, &data[piece.in_data]);
            let (cipher, mut page) = match reach {
                Reach::Mapped(gated, page) => {
                    return pool.write(gated, page, piece.in_page.start, data);
                }
                Reach::Unmapped(cipher, page) => (cipher, page),
                Reach::Public(gated, cipher, page) => {
                    (cipher, self.publisher.retract(gated, page)?)
                }
            };
            match page.is_sealed() {
                _ if data.len() == PAGE_SIZE => {}
                true => cipher.open(&page, scratch)?,
                false => scratch.fill(0),
            }
            scratch[piece.in_page].copy_from_slice(data);
            cipher.seal(&mut page, scratch)
        })
    }

    fn public_pages(&self) -> Option<&dyn PublicPages> {
        self.has_public_pages.then_some(self)
    }

    fn prefetch(&self, page: usize) -> Result<(), AccessError> {
        self.pager.guess(page)
    }

    fn lent(&self, frames: usize) {
        self.clear.pool.bounce_lent(frames);
    }

    fn returned(&self, frames: usize) {
        self.clear.pool.bounce_returned(frames);
    }
}

impl PublicPages for Accessor {
    fn catalogue(&self) -> &Mutex<Catalogue> {
        &self.publisher.catalogue
    }

    fn publish(&self, page: usize, bytes: PublicBytes<'_>) -> Result<(), AccessError> {
        let unless_zeros = Some(bytes).filter(|it| !is_zero(it.bytes()));
        self.evictor.replace(page, unless_zeros)
    }
}
