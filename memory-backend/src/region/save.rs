//! Writes a snapshot, a section at a time. No lock or wipe ever waits for its disk.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};

use super::clear::Clear;
use super::evictor::Evictor;
use super::gate::{IfLocked, Mode};
use super::rekey::Rekeyer;
use super::steps::Steps;
use crate::crypt::cipher::Crypt;
use crate::crypt::key::SEAL_BYTES;
use crate::crypt::pages::Page;
use crate::crypt::snapshot::Front;
use crate::sys::registers::{self, disk::OnDisk};
use crate::sys::scrub::{Scrubbed, scrubbed};
use crate::units::SECTION_PAGES;
use crate::{ActionError, LockKey, PAGE_SIZE, Secret, SnapshotError, sys};

pub(super) struct Saver {
    steps: Steps,
    clear: Arc<Clear>,
    crypt: Arc<Crypt>,
    evictor: Arc<Evictor>,
    rekeyer: Arc<Rekeyer>,
    is_saving: AtomicBool,
    pages_done: AtomicUsize,
}

/// A snapshot whose state has been sealed, and whose pages are still to be written.
///
/// It holds no secret: its key is with the memory's own, where a lock or a wipe finds it.
pub struct Saving<'memory> {
    saver: &'memory Saver,
    front: Front,
}

/// The ciphertext of one section.
struct Copied {
    seals: Vec<u8>,
    pages: Vec<u8>,
}

impl Saver {
    pub(super) fn new(
        steps: Steps,
        clear: Arc<Clear>,
        crypt: Arc<Crypt>,
        evictor: Arc<Evictor>,
        rekeyer: Arc<Rekeyer>,
    ) -> Self {
        Self {
            steps,
            clear,
            crypt,
            evictor,
            rekeyer,
            is_saving: false.into(),
            pages_done: 0.into(),
        }
    }

    pub(super) fn progress(&self) -> Option<usize> {
        (self.is_saving.load(SeqCst)).then(|| self.pages_done.load(SeqCst))
    }

    /// Of the first so many `pages`.
    pub(super) fn begin(
        &self,
        pages: usize,
        key: LockKey,
        wrapped_key: &[u8],
        state: &[u8],
    ) -> Result<Saving<'_>, SnapshotError> {
        let front = Front::new(pages, wrapped_key, state.len())?;
        let mut copy = Secret::new(state.len())?;
        if self.is_saving.swap(true, SeqCst) {
            return Err(SnapshotError::Busy);
        }
        let mut saving = Saving { saver: self, front };
        let sealed = self.steps.run(IfLocked::Fail, |_| {
            Scrubbed::deeply(|stack| {
                copy.copy_from_slice(state);
                saving.front.add_state(stack, &key, &mut copy)?;
                self.crypt.keys.keep_snapshot_key(stack, key);
                Ok(())
            })
        });
        sealed.map_err(ActionError::from)?;
        Ok(saving)
    }
}

impl Saving<'_> {
    /// Replaces the contents of `file`, and does not sync it. Pages of zeros become holes.
    ///
    /// Whoever uses the memory must stand still until this returns. Every page is then in Crypt. A lock ends
    /// it with an error, and the file is then no snapshot.
    pub fn write_to(mut self, file: &File) -> Result<(), SnapshotError> {
        let layout = self.front.layout;
        registers::overwrite_own();
        file.set_len(0)?;
        sys::file::set_len(file, layout.len())?;
        let file = OnDisk(file);
        let mut copied = Copied {
            seals: vec![0; SECTION_PAGES * SEAL_BYTES],
            pages: vec![0; SECTION_PAGES * PAGE_SIZE],
        };
        for section in 0..layout.sections() {
            let (first, mut present) = (section * SECTION_PAGES, self.copy(section, &mut copied)?);
            if present != 0 {
                let len = (layout.pages - first).min(SECTION_PAGES) * SEAL_BYTES;
                file.write_all_at(&copied.seals[..len], layout.seal_at(first))?;
            }
            while present != 0 {
                let start = present.trailing_zeros() as usize;
                let end = start + (present >> start).trailing_ones() as usize;
                let run = &copied.pages[start * PAGE_SIZE..end * PAGE_SIZE];
                file.write_all_at(run, layout.page_at(first + start))?;
                present &= !(u128::MAX >> (SECTION_PAGES - end));
            }
            self.saver.pages_done.store(first + SECTION_PAGES, SeqCst);
        }
        Ok(file.write_all_at(self.front.bytes(), 0)?)
    }

    /// Copies a section, adds its record, and returns a bit for each page that it has. Every other
    /// thread is kept out, so that no rekey comes between the pages and their key.
    fn copy(&mut self, section: usize, copied: &mut Copied) -> Result<u128, ActionError> {
        let (saver, front) = (self.saver, &mut self.front);
        let (crypt, pages) = (&saver.crypt, &saver.clear.pages);
        // So that one key opens the whole section.
        saver.rekeyer.adopt(section)?;
        let present = saver.steps.run_alone(Mode::Open, Mode::Open, |gated| {
            let is_mapped = |&number: &usize| pages.lock(number).unmapped().is_none();
            let mapped: Vec<_> = pages.section(section).filter(is_mapped).collect();
            saver.evictor.seal_these(gated, &mapped)?;

            let mut present = 0;
            copied.seals.fill(0);
            for (index, number) in pages.section(section).enumerate() {
                let Page::Unmapped(page) = pages.lock(number) else {
                    return Ok(None);
                };
                if page.is_sealed() {
                    let bytes = &mut copied.pages[index * PAGE_SIZE..][..PAGE_SIZE];
                    let seal = crypt.arena.load(&page, bytes)?.to_bytes();
                    copied.seals[index * SEAL_BYTES..][..SEAL_BYTES].copy_from_slice(&seal);
                    present |= 1 << index;
                }
            }
            let is_recorded =
                scrubbed(|stack| crypt.keys.record(stack, front, (section, present)))?;
            Ok(Some(is_recorded.then_some(present)))
        })?;
        present.ok_or(ActionError::Locked)
    }
}

impl Drop for Saving<'_> {
    fn drop(&mut self) {
        self.saver.crypt.keys.forget_snapshot_key();
        self.saver.pages_done.store(0, SeqCst);
        self.saver.is_saving.store(false, SeqCst);
    }
}
