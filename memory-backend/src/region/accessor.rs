//! Reads and writes pages for devices, without bringing them into Clear.
//!
//! A Clear page is locked, so that it stays mapped, and copied. Any other is opened in a bounce
//! frame and, after a write, sealed again.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use crate::crypt::cipher::Cipher;
use crate::crypt::pages::{Page, State};
use crate::memory::Backing;
use crate::memory::bounce::BounceReserve;
use crate::region::engine::Engine;
use crate::region::gate::IfLocked;
use crate::sys::mapping::Mapping;
use crate::sys::scrub::clear_vector_registers;
use crate::{AccessError, Fatal, PAGE_SIZE};

/// The part of an access that falls in one page.
struct Piece<'engine> {
    page: Page<'engine>,
    in_page: Range<usize>,
    in_data: Range<usize>,
}

impl Engine {
    /// Visits the pages of a range, locked one at a time: a Clear one with no cipher, and any other
    /// with one. An access to Clear alone, as most small ones are, thus has no stack to scrub.
    /// Returns whether any page was outside Clear.
    fn for_each_piece(
        &self,
        (offset, len): (usize, usize),
        mut visit: impl FnMut(Option<&mut Cipher<'_>>, Piece<'_>) -> Result<(), Fatal>,
    ) -> Result<bool, AccessError> {
        let mut done = 0;
        let mut pieces = std::iter::from_fn(|| {
            let start = (offset + done) % PAGE_SIZE;
            let count = (PAGE_SIZE - start).min(len - done);
            let piece = (count > 0).then(|| Piece {
                page: self.pages.lock((offset + done) / PAGE_SIZE),
                in_page: start..start + count,
                in_data: done..done + count,
            });
            done += count;
            piece
        });
        self.step(IfLocked::Fail, || {
            while let Some(piece) = pieces.next() {
                if piece.page.state == State::Clear {
                    visit(None, piece)?;
                    continue;
                }
                return self.crypt.with_cipher(|cipher| {
                    std::iter::once(piece).chain(pieces).try_for_each(|piece| {
                        let is_clear = piece.page.state == State::Clear;
                        self.counters.bounced.fetch_add((!is_clear).into(), Relaxed);
                        visit((!is_clear).then_some(cipher), piece)
                    })?;
                    Ok(true)
                });
            }
            clear_vector_registers();
            Ok(false)
        })
    }
}

impl Backing for Engine {
    fn mapping(&self) -> &Mapping {
        self.pool.mover.mapping()
    }

    fn bounce(&self) -> &BounceReserve {
        &self.bounce
    }

    fn read(&self, offset: usize, out: &mut [u8], scratch: &mut [u8]) -> Result<bool, AccessError> {
        self.for_each_piece((offset, out.len()), |cipher, piece| {
            let at = offset + piece.in_data.start;
            let out = &mut out[piece.in_data];
            match cipher {
                None => self.pool.mover.own_view().read(at, out),
                Some(_) if piece.page.state == State::Zero => out.fill(0),
                Some(cipher) => {
                    cipher.open(&piece.page, scratch)?;
                    out.copy_from_slice(&scratch[piece.in_page]);
                }
            }
            Ok(())
        })
    }

    fn write(&self, offset: usize, data: &[u8], scratch: &mut [u8]) -> Result<bool, AccessError> {
        self.for_each_piece((offset, data.len()), |cipher, mut piece| {
            let at = offset + piece.in_data.start;
            let data = &data[piece.in_data];
            let Some(cipher) = cipher else {
                self.pool.mover.own_view().write(at, data);
                return Ok(());
            };
            match piece.page.state {
                _ if data.len() == PAGE_SIZE => {}
                State::Crypt => cipher.open(&piece.page, scratch)?,
                _ => scratch.fill(0),
            }
            scratch[piece.in_page].copy_from_slice(data);
            cipher.seal(&mut piece.page, scratch)
        })
    }

    fn lent(&self, frames: usize) {
        self.pool.bounce_lent(frames);
    }

    fn returned(&self, frames: usize) {
        self.pool.bounce_returned(frames);
    }
}
