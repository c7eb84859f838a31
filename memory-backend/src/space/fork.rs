//! Takes a space through `fork`. The child inherits Crypt, and no frame of Clear.
//!
//! The pager must answer no fault between [`Space::prepare_fork`] and the fork itself, and the
//! child must touch no paged memory before its own pager has called [`Space::take_over`].

use std::io;
use std::mem::{forget, replace};

use super::frames::{Frames, Pulled, Unmapped};
use super::pager::Space;
use super::store::shard_of;
use super::table::Slot;
use super::waiting::Waiting;
use crate::{Fatal, Stats};

impl Space {
    /// Seals everything. The inner error means that there must be no fork; call
    /// [`Self::end_fork`] all the same.
    pub fn prepare_fork(&mut self) -> Result<io::Result<()>, Fatal> {
        let stuck = self.seal_unless_kept(self.pages.clear())?;
        if stuck.iter().any(|(_, why)| *why != Pulled::Pinned) {
            let cause = "some pages cannot be sealed, for a raw mseal or a lack of mappings";
            return Ok(Err(io::Error::other(cause)));
        }
        for page in self.pages.clear() {
            if self.has_frame(page) {
                let copy = self.seal_a_copy(page)?;
                self.store.free(self.pages.replace_copy(page, copy));
            }
        }
        self.merge_shards()?;
        Ok(self.store.copy_keys_for_child())
    }

    fn merge_shards(&mut self) -> Result<(), Fatal> {
        let shards = self.store.worth_merging();
        if shards.is_empty() {
            return Ok(());
        }
        for (page, entry) in self.pages.table.in_use(0..usize::MAX) {
            let Some(old) = entry.slot.filter(|&slot| shards.contains(&shard_of(slot))) else {
                continue;
            };
            let mut scratch = self.frames.scratch();
            self.store.open(&[Some(old)], scratch.bytes())?;
            let new = self.store.seal(scratch)?[0];
            self.store.free(self.pages.replace_copy(page, new));
        }
        Ok(())
    }

    /// In the parent.
    pub fn end_fork(&mut self, has_child: bool) {
        self.store.end_fork(has_child);
        for page in self.pages.clear() {
            self.store.free(self.pages.replace_copy(page, None));
        }
    }

    /// In the child, on its new pager.
    pub fn take_over(&mut self) -> Result<(), Fatal> {
        let frames = self.store.take_over();
        let frames = frames.and_then(|()| self.headroom.lend(|| Frames::new(self.program)));
        // On a failure the child ends, and it has no wiper yet.
        let frames = frames.inspect_err(|_| self.store.destroy_keys())?;
        // The parent's descriptors and frames are not here to be closed.
        forget(replace(&mut self.frames, frames));
        self.stats = Stats::default();
        self.waiting = Waiting::default();
        self.forget_watch();
        self.set_aside.clear();
        for page in self.pages.clear() {
            self.pages.set_sealed(page, self.pages.table.get(page).slot);
        }
        let held = self.frames.start_holding(&self.store.protection.key_root);
        let paged = held
            .map_err(Fatal::from)
            .and_then(|()| self.page_inherited());
        paged.inspect_err(|_| self.wipe())
    }

    /// In a child that cannot take over: wipes the copy of the keys that the parent has left.
    pub fn abandon(&mut self) {
        self.store.forget_parents_mappings();
        self.store.destroy_keys();
    }

    fn page_inherited(&mut self) -> Result<(), Fatal> {
        let failed = Fatal::during("page the child's memory");
        (self.frames.uffd.register(&self.request_page)).map_err(&failed)?;
        for (pages, traits) in Vec::from_iter(self.regions.parts(&(0..usize::MAX))) {
            if traits.dont_fork {
                self.forget(pages)?;
                continue;
            } else if traits.wipe_on_fork {
                self.erase(pages.clone())?;
            }
            // Another thread may have been unloading a plugin, and the program may have unmapped a
            // range by a system call of its own.
            if traits.is_plugin || self.watch(&pages).is_err() {
                self.forget_vanished(&pages)?;
                let mut left = self.regions.parts(&pages);
                left.try_for_each(|(part, _)| self.watch(&part))
                    .map_err(&failed)?;
            }
        }
        self.kept.forget_threads();
        self.bring_back_kept()
    }

    /// Seals what a readable `page` holds, and leaves the page as it is.
    pub(super) fn seal_a_copy(&mut self, page: usize) -> Result<Option<Slot>, Fatal> {
        let mut scratch = self.frames.scratch();
        self.program.page(page).read(0, scratch.bytes());
        Ok(self.store.seal(scratch)?[0])
    }
}
