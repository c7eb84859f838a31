//! The Crypt of a space. As in swap, a page takes any free *slot* when it is sealed, so ciphertext
//! stays where it is when a mapping moves.
//!
//! Slots come in shards, each with its own arena and keys. A child of `fork` puts no page into
//! the shards that it inherits, so it never meets a nonce of its parent's.

use std::io;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use arrayvec::ArrayVec;

use super::frames::Unmapped;
use super::pages::Spent;
use super::table::Slot;
use crate::crypt::cipher::Crypt;
use crate::crypt::keys::{Keys, shared_root::SharedRoot};
use crate::crypt::pages::PageTable;
use crate::units::is_zero;
use crate::units::{MAX_RUN, SECTION_PAGES};
use crate::{ActionError, Fatal, KeyRoot, PAGE_SIZE, Protection, SetupError, Stats};

/// The slots of the first shard: 16 MiB. Each further one doubles the store.
const FIRST_SHARD: usize = 1 << 12;
/// The slots of the largest: 128 MiB.
const SHARD: Slot = 1 << 15;
/// 1 TiB.
const SHARDS: usize = 1 << 13;
/// With more inherited shards than this, small ones are merged before a `fork`.
const FEW_SHARDS: usize = 4;

/// The slot of each frame of a batch. A zero page has none.
pub(super) type Slots = ArrayVec<Option<Slot>, MAX_RUN>;

struct Shard {
    crypt: Crypt,
    pages: PageTable,
    is_inherited: bool,
}

pub(super) struct Store {
    /// Never reallocated, so that a wipe can walk it after its thread has been killed.
    shards: Vec<Option<Box<Shard>>>,
    /// The latest is used first, while it is in the cache.
    free: Vec<Slot>,
    /// The slots that have never been used. The last are used first.
    fresh: Vec<Range<Slot>>,
    pub(super) protection: Protection,
    /// With the root in a TPM. Otherwise each shard has its own.
    root: Option<SharedRoot>,
    rekeys: u64,
}

pub(super) fn shard_of(slot: Slot) -> usize {
    (slot / SHARD) as usize
}

fn within(slot: Slot) -> usize {
    (slot % SHARD) as usize
}

impl Store {
    pub(super) fn new(protection: Protection) -> Self {
        Self {
            shards: Vec::with_capacity(SHARDS),
            free: Vec::new(),
            fresh: Vec::new(),
            protection,
            root: None,
            rekeys: 0,
        }
    }

    /// For the shards that are made from now on.
    pub(super) fn protect(&mut self, mut protection: Protection) -> Result<(), SetupError> {
        protection.key_root = protection.key_root.settle()?;
        if let KeyRoot::Tpm(path) = &protection.key_root {
            self.root = Some(SharedRoot::new(path)?);
            protection.warm_keys = protection.warm_limit().try_into().ok();
            protection.key_root = KeyRoot::Memory;
        }
        self.protection = protection;
        Ok(())
    }

    /// Each shard keeps to the bound on warm keys. This makes them keep to it together, when `next`
    /// is about to use a key.
    fn make_room_for_a_key(&self, next: &Shard) {
        let Some(limit) = self.protection.warm_keys else {
            return;
        };
        let mut warm: usize = self.all().map(|shard| shard.crypt.keys.exposure().0).sum();
        for other in self.all().filter(|&other| !std::ptr::eq(other, next)) {
            if warm >= limit.get() {
                warm -= other.crypt.keys.exposure().0;
                other.crypt.keys.drop_idle(Duration::ZERO);
            }
        }
    }

    /// Seals each of `frames`, and leaves no plaintext in them.
    pub(super) fn seal(&mut self, mut frames: impl Unmapped) -> Result<Slots, Fatal> {
        let frames = frames.bytes();
        let slots = (frames.chunks(PAGE_SIZE))
            .map(|frame| (!is_zero(frame)).then(|| self.allot()).transpose())
            .collect::<Result<Slots, _>>()?;
        self.for_each(&slots, frames, true).map(|()| slots)
    }

    /// Fills the zeroed `frames` from `slots`, which stay as they are.
    pub(super) fn open(&self, slots: &[Option<Slot>], frames: &mut [u8]) -> Result<(), Fatal> {
        self.for_each(slots, frames, false)
    }

    fn for_each(&self, slots: &[Option<Slot>], frames: &mut [u8], seal: bool) -> Result<(), Fatal> {
        let pairs = slots.iter().zip(frames.chunks_mut(PAGE_SIZE));
        let mut pairs: ArrayVec<_, MAX_RUN> =
            (pairs.filter_map(|(slot, frame)| Some(((*slot)?, frame)))).collect();
        pairs.sort_unstable_by_key(|(slot, _)| *slot);
        for group in pairs.chunk_by_mut(|(a, _), (b, _)| shard_of(*a) == shard_of(*b)) {
            let shard = self.shard(group[0].0);
            shard.crypt.with_cipher(|cipher| {
                group.iter_mut().try_for_each(|(slot, frame)| {
                    self.make_room_for_a_key(shard);
                    let mut page = shard.pages.lock_unmapped(within(*slot));
                    if seal {
                        cipher.seal(&mut page, frame)
                    } else {
                        cipher.open(&page, frame)
                    }
                })
            })?;
        }
        Ok(())
    }

    /// Makes a slot available. Its section's key goes with its last page.
    pub(super) fn free(&mut self, spent: Option<Spent>) {
        let Some(slot) = spent.as_ref().map(Spent::slot) else {
            return;
        };
        let shard = self.shard(slot);
        shard
            .crypt
            .forget(&mut shard.pages.lock_unmapped(within(slot)));
        if !shard.is_inherited {
            self.free.push(slot);
        } else if shard.crypt.pages.load(Relaxed) == 0 {
            shard.crypt.keys.destroy();
            drop(self.shards[shard_of(slot)].take());
        }
    }

    /// Frees the slots, and gives their ciphertext back to the kernel.
    pub(super) fn discard(&mut self, mut spent: Vec<Spent>) -> Result<(), Fatal> {
        spent.sort_unstable_by_key(Spent::slot);
        let slots = Vec::from_iter(spent.iter().map(Spent::slot));
        for run in slots.chunk_by(|&slot, &next| slot + 1 == next && within(next) != 0) {
            let (arena, first) = (&self.shard(run[0]).crypt.arena, within(run[0]));
            (arena.release(first..first + run.len()))
                .map_err(Fatal::during("release ciphertext"))?;
        }
        spent.into_iter().rev().for_each(|it| self.free(Some(it)));
        Ok(())
    }

    fn shard(&self, slot: Slot) -> &Shard {
        let shard = self.shards[shard_of(slot)].as_ref();
        shard.expect("a slot in use has a shard")
    }

    fn all(&self) -> impl Iterator<Item = &Shard> {
        self.shards.iter().flatten().map(|shard| &**shard)
    }

    fn allot(&mut self) -> Result<Slot, Fatal> {
        self.make_room(1).map_err(Fatal::Arena)?;
        let slot = self.free.pop().or_else(|| self.fresh.last_mut()?.next());
        self.fresh.pop_if(|slots| slots.start == slots.end);
        Ok(slot.expect("there is room"))
    }

    /// Sees to it that `count` more pages can be sealed, up to a batch.
    pub(super) fn make_room(&mut self, count: usize) -> Result<(), SetupError> {
        let fresh = self.fresh.iter().rev().take(2).map(Range::len);
        match self.free.len() + fresh.sum::<usize>() < count {
            true => self.grow(SECTION_PAGES),
            false => Ok(()),
        }
    }

    /// Maps the arena for `pages` in all. It takes no memory until it is used.
    pub(super) fn reserve(&mut self, pages: usize) -> Result<(), SetupError> {
        loop {
            match pages.saturating_sub(self.all().map(|shard| shard.pages.len()).sum()) {
                0 => return Ok(()),
                lacking => {
                    self.grow(lacking.next_multiple_of(SECTION_PAGES).min(SHARD as usize))?
                }
            }
        }
    }

    /// Adds a shard, which has only the `least` slots if the program's limits allow no more.
    fn grow(&mut self, least: usize) -> Result<(), SetupError> {
        let vacant = self.shards.iter().position(Option::is_none);
        let place = vacant.unwrap_or(self.shards.len());
        let no_room = SetupError::during("map the arena");
        let full = || no_room(io::ErrorKind::OutOfMemory.into());
        let first = Slot::try_from(place).ok().filter(|_| place < SHARDS);
        let first = first.ok_or_else(full)? * SHARD;
        let own = self.all().filter(|shard| !shard.is_inherited);
        let own: usize = own.map(|shard| shard.pages.len()).sum();
        let mut size = own.clamp(FIRST_SHARD, SHARD as usize).max(least);
        let mut crypt = loop {
            match Crypt::new(size, &self.protection, None) {
                Err(_) if size > least => {
                    size = (size / 2).next_multiple_of(SECTION_PAGES).max(least)
                }
                result => break result?,
            }
        };
        self.root
            .iter()
            .for_each(|root| root.lend_to(&mut crypt.keys));
        let end = first + Slot::try_from(size).map_err(|_| full())?;
        crypt.arena.pass_to_children().map_err(no_room)?;
        if let Some(other) = self.all().next() {
            let now = other.crypt.keys.clock.load(Relaxed);
            crypt.keys.clock.store(now, Relaxed);
        }
        if place == self.shards.len() {
            self.shards.push(None);
        }
        self.shards[place] = Some(Box::new(Shard {
            crypt,
            pages: PageTable::new(size, |_| 0),
            is_inherited: false,
        }));
        self.fresh.insert(0, first..end);
        Ok(())
    }

    /// The inherited shards that are small enough to be worth emptying. Each generation of `fork`
    /// adds one, and must copy the keys of all. As they double in size, a page moves only a few times.
    pub(super) fn worth_merging(&self) -> Vec<usize> {
        let (mut inherited, mut merged) = (Vec::new(), SECTION_PAGES);
        for (place, shard) in self.shards.iter().enumerate() {
            if let Some(shard) = shard.as_ref().filter(|shard| shard.is_inherited) {
                inherited.push((shard.crypt.pages.load(Relaxed), place));
            }
        }
        if inherited.len() <= FEW_SHARDS {
            return Vec::new();
        }
        inherited.sort_unstable();
        let small = inherited.into_iter().take_while(|&(pages, _)| {
            let is_small = pages <= 2 * merged && pages < FIRST_SHARD;
            merged += pages;
            is_small
        });
        small.map(|(_, place)| place).collect()
    }

    /// Drops idle keys, and replaces up to `allowance` worn ones.
    pub(super) fn keep_house(
        &mut self,
        now: Duration,
        mut allowance: usize,
        scratch: &mut [u8],
    ) -> Result<(), Fatal> {
        for shard in self.shards.iter().flatten() {
            let keys = &shard.crypt.keys;
            shard.crypt.tick(now, &self.protection);
            let worn = (0..keys.sections()).filter(|&index| keys.is_worn(index, &self.protection));
            for section in worn.take(allowance) {
                self.make_room_for_a_key(shard);
                shard.crypt.rekey(&shard.pages, section, scratch)?;
                (self.rekeys, allowance) = (self.rekeys + 1, allowance - 1);
            }
        }
        Ok(())
    }

    /// Gives every section a new key.
    pub(super) fn rekey(&mut self, scratch: &mut [u8]) -> Result<(), Fatal> {
        for shard in self.shards.iter().flatten() {
            let keys = &shard.crypt.keys;
            for section in 0..keys.sections() {
                self.make_room_for_a_key(shard);
                self.rekeys += u64::from(shard.crypt.rekey(&shard.pages, section, scratch)?);
            }
        }
        Ok(())
    }

    /// Gets the memory for the next `count` pages ahead, as far as there is a shard for them. Memory that
    /// a hypervisor has yet to back would take most of a lock's time.
    pub(super) fn populate_ahead(&self, count: usize) {
        if let Some(fresh) = self.fresh.last() {
            let count = count
                .saturating_sub(self.free.len())
                .min(fresh.len())
                .min(FIRST_SHARD);
            let first = within(fresh.start);
            self.shard(fresh.start)
                .crypt
                .arena
                .populate(first..first + count);
        }
    }

    /// Leaves the keys where a child of `fork` will find them.
    pub(super) fn copy_keys_for_child(&mut self) -> io::Result<()> {
        self.keys_mut().try_for_each(Keys::copy_for_child)
    }

    /// In the parent. A child, if there is one, wipes the copies.
    pub(super) fn end_fork(&mut self, has_child: bool) {
        self.keys_mut().for_each(|keys| keys.end_fork(has_child));
    }

    fn keys_mut(&mut self) -> impl Iterator<Item = &mut Keys> {
        let shards = self.shards.iter_mut().flatten();
        let root = self.root.iter_mut().map(|root| &mut root.keys);
        shards.map(|shard| &mut shard.crypt.keys).chain(root)
    }

    /// It allocates nothing.
    pub(super) fn keys(&self) -> impl Iterator<Item = &Keys> {
        let root = self.root.iter().map(|root| &root.keys);
        self.all().map(|shard| &shard.crypt.keys).chain(root)
    }

    /// See [`SharedRoot::renew`]. It does nothing once there is a shard.
    pub(super) fn renew_unused_root(&self) -> Result<(), ActionError> {
        let unused = self.root.as_ref().filter(|_| self.all().next().is_none());
        unused.map_or(Ok(()), SharedRoot::renew)
    }

    /// In the child, first of all.
    pub(super) fn forget_parents_mappings(&mut self) {
        self.keys_mut().for_each(Keys::forget_parents_mappings);
    }

    /// In the child.
    pub(super) fn take_over(&mut self) -> Result<(), SetupError> {
        self.forget_parents_mappings();
        (self.free, self.fresh) = (Vec::new(), Vec::new());
        let taken = self.keys_mut().try_for_each(Keys::take_over);
        taken.map_err(SetupError::during("inherit the keys"))?;
        self.root.iter().try_for_each(SharedRoot::reconnect)?;
        for place in &mut self.shards {
            place.iter_mut().for_each(|it| it.is_inherited = true);
            if let Some(empty) = place.take_if(|shard| shard.crypt.pages.load(Relaxed) == 0) {
                empty.crypt.keys.destroy();
            }
        }
        Ok(())
    }

    /// Takes no lock and allocates nothing.
    pub(super) fn destroy_keys(&self) {
        self.keys().for_each(Keys::destroy);
    }

    pub(super) fn count_into(&self, stats: &mut Stats) {
        stats.rekeys = self.rekeys;
        for Shard { crypt, pages, .. } in self.all() {
            crypt.count_into(stats);
            stats.metadata_bytes += pages.len();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::space::pages::tests::spent;

    impl Unmapped for [u8; PAGE_SIZE] {
        fn bytes(&mut self) -> &mut [u8] {
            self
        }
    }

    fn key_of(store: &Store, slot: Slot) -> [u8; 32] {
        let keys = &store.shard(slot).crypt.keys;
        keys.revealed(keys.for_opening(within(slot), u64::MAX))
            .unwrap()
    }

    fn sealed(store: &mut Store, byte: u8) -> Slot {
        store.seal([byte; PAGE_SIZE]).unwrap()[0].unwrap()
    }

    fn opened(store: &Store, slot: Slot) -> u8 {
        let mut frame = [0; PAGE_SIZE];
        store.open(&[Some(slot)], &mut frame).unwrap();
        assert!(frame.iter().all(|&byte| byte == frame[0]));
        frame[0]
    }

    #[test]
    fn a_child_opens_its_parents_pages_and_seals_under_a_root_of_its_own() {
        let mut store = Store::new(Protection::with_root(KeyRoot::Memory));
        let (kept, freed) = (sealed(&mut store, 1), sealed(&mut store, 2));
        let parents = key_of(&store, kept);
        // The control: the parent itself goes on with that key.
        store.free(spent(freed));
        let again = sealed(&mut store, 3);
        assert_eq!(key_of(&store, again), parents);

        store.copy_keys_for_child().unwrap();
        store.take_over().unwrap();
        store.free(spent(again));
        let own = sealed(&mut store, 4);
        assert_ne!(shard_of(own), shard_of(kept));
        assert_ne!(key_of(&store, own), parents);
        assert_eq!([opened(&store, kept), opened(&store, own)], [1, 4]);
        store.free(spent(kept));
        assert_eq!(
            store.all().count(),
            1,
            "the parent's root goes with its last page"
        );
    }

    #[test]
    fn time_drops_idle_keys_and_replaces_old_ones() {
        let mut store = Store::new(Protection::with_root(KeyRoot::Memory));
        let slot = sealed(&mut store, 7);
        let first = key_of(&store, slot);
        let after = |store: &mut Store, seconds| {
            (store.keep_house(Duration::from_secs(seconds), 8, &mut [0; PAGE_SIZE])).unwrap();
            store.keys().map(|keys| keys.exposure().0).sum::<usize>()
        };
        assert_eq!(after(&mut store, 1), 1);
        assert_eq!(after(&mut store, 6), 0);
        assert_eq!(key_of(&store, slot), first);
        after(&mut store, 3600);
        assert_ne!(key_of(&store, slot), first);
        assert_eq!((opened(&store, slot), store.rekeys), (7, 1));
    }
}
