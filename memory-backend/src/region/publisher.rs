//! Makes pages public, and private again.
//!
//! ```text
//!   Unmapped --publish--> Public --withdraw--> Unmapped
//! ```
//!
//! A public page is mapped with write protection, in a frame that is outside the budget. Before anything
//! may write to it, it is withdrawn, and its bytes go into Crypt or into a frame of Clear. So a write
//! only ever lands in Clear.

use std::io;
use std::sync::Arc;

use super::clear::Clear;
use super::gate::Gated;
use super::pool::Frames;
use crate::Fatal;
use crate::crypt::cipher::Crypt;
use crate::crypt::pages::{Batch, Public, Unmapped};
use crate::crypt::public::{Catalogue, Origin, PublicBytes};
use crate::policy::runs_of;
use crate::sys::sync::{Mutex, sleep};
use crate::units::{BACK_OFF, MAX_RUN, PinWatch};

/// What becomes of a page that has been withdrawn, given its bytes.
pub(super) type PutAway<'a> = &'a mut dyn FnMut(&mut Unmapped<'_>, &mut [u8]) -> Result<(), Fatal>;

pub(super) struct Publisher {
    clear: Arc<Clear>,
    crypt: Arc<Crypt>,
    pub(super) catalogue: Mutex<Catalogue>,
}

impl Publisher {
    pub(super) fn new(clear: Arc<Clear>, crypt: Arc<Crypt>) -> Self {
        Self {
            clear,
            crypt,
            catalogue: Mutex::default(),
        }
    }

    /// Gives `page` these `bytes`, whatever it had.
    pub(super) fn publish(
        &self,
        gated: Gated<'_>,
        page: Unmapped<'_>,
        bytes: PublicBytes<'_>,
    ) -> Result<(), Fatal> {
        self.clear.pool.map_public(gated, &self.crypt, page, bytes)
    }

    /// Publishes the pages that the catalogue knows, and seals the others.
    pub(super) fn publish_or_seal(
        &self,
        gated: Gated<'_>,
        mut frames: Frames<'_>,
    ) -> Result<(), Fatal> {
        let mut known = Batch::new();
        self.crypt.with_cipher(|cipher| {
            frames.for_each(|page, frame| {
                let found = (self.catalogue.lock()).recognise(cipher.stack(), page.number(), frame);
                let outcome = match found {
                    Some(_) => Ok(()),
                    None => cipher.seal(page, frame),
                };
                known.push(found);
                outcome
            })
        })?;
        frames.publish(gated, &self.crypt, known)
    }

    /// Seals `page` into Crypt.
    // Its caller may hold a key, which must lie within the part of the stack that gets scrubbed.
    #[inline(never)]
    pub(super) fn retract<'a>(
        &'a self,
        gated: Gated<'a>,
        page: Public<'a>,
    ) -> Result<Unmapped<'a>, Fatal> {
        let gone = self.withdraw(gated, Batch::from_iter([page]), &mut self.sealing());
        Ok(gone?.remove(0))
    }

    fn sealing(&self) -> impl FnMut(&mut Unmapped<'_>, &mut [u8]) -> Result<(), Fatal> {
        |page, frame| self.crypt.with_cipher(|cipher| cipher.seal(page, frame))
    }

    /// Hands a run of `pages` to `put_away`, and returns them.
    pub(super) fn withdraw<'a>(
        &'a self,
        gated: Gated<'a>,
        mut pages: Batch<Public<'a>>,
        put_away: PutAway<'_>,
    ) -> Result<Batch<Unmapped<'a>>, Fatal> {
        let (pool, mut watch, mut all) = (&self.clear.pool, PinWatch::start(), Batch::new());
        while !pages.is_empty() {
            let vacancy = pool.vacancy(gated, pages.len());
            let gone = vacancy.map(|it| it.pass_through(&mut pages, &mut *put_away));
            match gone.transpose()?.filter(|gone| !gone.is_empty()) {
                Some(gone) => all.extend(gone),
                None if watch.is_for_good() => {
                    let pinned = io::Error::from_raw_os_error(libc::EBUSY);
                    return Err(Fatal::during("unmap a public page")(pinned));
                }
                None => {
                    pool.trim(gated)?;
                    sleep(BACK_OFF);
                }
            }
        }
        Ok(all)
    }

    /// The public pages that a kernel may have patched, in rising order.
    pub(super) fn of_the_kernel(&self) -> Vec<usize> {
        let mut pages = self.clear.pool.public_pages();
        let origin = |number| Some(self.clear.pages.lock(number).public()?.origin());
        pages.retain(|&number| origin(number) == Some(Origin::Kernel));
        pages
    }

    /// Withdraws those of the rising `pages` that are public, for a caller that is alone in the gate.
    pub(super) fn withdraw_these(
        &self,
        gated: Gated<'_>,
        pages: &[usize],
        put_away: PutAway<'_>,
    ) -> Result<(), Fatal> {
        for mut run in pages.chunks(MAX_RUN).flat_map(runs_of) {
            while !run.is_empty() {
                let lock = |number| self.clear.pages.try_lock(number)?.public();
                let public: Batch<_> = run.by_ref().map_while(lock).collect();
                if !public.is_empty() {
                    self.withdraw(gated, public, put_away)?;
                }
            }
        }
        Ok(())
    }

    /// The same, into Crypt.
    pub(super) fn retract_these(&self, gated: Gated<'_>, pages: &[usize]) -> Result<(), Fatal> {
        self.withdraw_these(gated, pages, &mut self.sealing())
    }
}
