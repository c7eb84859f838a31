//! Takes a space through `fork`. The child inherits Crypt, and no frame of Clear.
//!
//! The pager must answer no fault between [`Space::prepare_fork`] and the fork itself, and the
//! child must touch no paged memory before its own pager has called [`Space::take_over`].

use std::io;
use std::mem::{forget, replace};

use super::Space;
use super::frames::Frames;
use super::store::Slot;
use super::table::Entry;
use crate::{Fatal, SetupError, Stats};

impl Space {
    /// Seals everything. The inner error means that there must be no fork; call
    /// [`Self::end_fork`] all the same.
    pub fn prepare_fork(&mut self) -> Result<io::Result<()>, Fatal> {
        self.seal()?;
        for page in self.still_in_clear() {
            if self.has_frame(page) {
                let slot = self.seal_a_copy(page)?;
                self.table.set(
                    page,
                    Entry {
                        slot,
                        ..Entry::CLEAR
                    },
                );
            }
        }
        Ok(self.store.bequeath())
    }

    /// In the parent.
    pub fn end_fork(&mut self, has_child: bool) {
        self.store.end_fork(has_child);
        for page in self.still_in_clear() {
            let copy = self.table.get(page).slot;
            self.table.set(page, Entry::CLEAR);
            copy.into_iter().for_each(|slot| self.store.free(slot));
        }
    }

    /// In the child, on its new pager.
    pub fn take_over(&mut self) -> Result<(), Fatal> {
        self.store
            .take_over()
            .map_err(SetupError::during("inherit the keys"))?;
        // The parent's descriptors and frames are not here to be closed.
        forget(replace(&mut self.frames, Frames::new(self.program)?));
        self.stats = Stats::default();
        for page in self.still_in_clear() {
            let index = self.index(page);
            self.policy.lists.remove(index);
            self.table
                .set(page, Entry::sealed(self.table.get(page).slot));
        }
        let failed = Fatal::during("page the child's memory");
        self.frames.uffd.register(&self.bell).map_err(&failed)?;
        for (pages, traits) in self.regions.clone() {
            let mapping = self.program.at(pages.clone());
            let is_gone = || {
                mapping
                    .advise(mapping.all(), libc::MADV_WIPEONFORK)
                    .is_err()
            };
            // Another thread may have been unloading a plugin.
            if traits.dont_fork || (traits.is_plugin && is_gone()) {
                self.forget(pages)?;
                continue;
            } else if traits.wipe_on_fork {
                self.erase(pages)?;
            }
            self.frames.lock(&mapping).map_err(&failed)?;
            self.frames.uffd.register(&mapping).map_err(&failed)?;
        }
        self.kept.retain(|(_, thread)| thread.is_none());
        (self.kept.clone().into_iter())
            .try_for_each(|(page, _)| self.bring_in(page..page + 1, true))
    }

    fn still_in_clear(&self) -> Vec<usize> {
        let indices = self.policy.lists.pages().into_iter();
        indices.map(|index| self.table.page(index)).collect()
    }

    /// Seals what a readable `page` holds, and leaves the page as it is.
    pub(super) fn seal_a_copy(&mut self, page: usize) -> Result<Option<Slot>, Fatal> {
        let (mapping, store) = (self.program.at(page..page + 1), &mut self.store);
        self.frames.with_scratch(|scratch| {
            mapping.read(0, scratch);
            Ok(store.seal(scratch)?[0])
        })
    }
}
