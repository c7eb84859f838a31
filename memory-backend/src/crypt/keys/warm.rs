//! The keys that are in RAM: bounded in number, and dropped when they are idle.
//!
//! A section's lock is taken before the queue's, and never with another section's.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::{Keys, Section};
use crate::Fatal;
use crate::crypt::key::{KEY_BYTES, Key};
use crate::sys::{scrub::Scrubbed, sync::MutexGuard};

impl Keys {
    /// The number of warm keys, and of the pages in Crypt that they open.
    pub(crate) fn exposure(&self) -> (usize, usize) {
        let warm = &self.warm;
        (warm.count.load(Relaxed), warm.exposed.load(Relaxed))
    }

    /// Makes a section's key warm, at the cost of another if the bound requires it. With a
    /// bound of none it stays cold.
    pub(super) fn warm_up<'s>(
        &self,
        stack: Scrubbed<'s>,
        index: usize,
    ) -> Result<(Key<'s>, MutexGuard<'_, Section>), Fatal> {
        let warm = &self.warm;
        let one_more = |count| (count < warm.limit).then_some(count + 1);
        loop {
            let mut section = self.sections[index].lock();
            if section.is_warm || warm.limit == 0 {
                return Ok((self.current(stack, index, &section)?, section));
            } else if warm.count.fetch_update(Relaxed, Relaxed, one_more).is_ok() {
                let key = self.current(stack, index, &section)?;
                warm.table.write(index * KEY_BYTES, key.expose());
                section.is_warm = true;
                warm.exposed.fetch_add(section.crypt_pages.into(), Relaxed);
                if !std::mem::replace(&mut section.is_queued, true) {
                    warm.queue.lock().push_back(index);
                }
                return Ok((key, section));
            }
            drop(section);
            if !self.next_turn(|section| std::mem::take(&mut section.is_recent)) {
                // Every place is promised to a key that is being derived.
                std::thread::sleep(Duration::from_micros(100));
            }
        }
    }

    /// Drops every key in one pass, for a lock. Call [`Self::mark_all_cold`] before the next use:
    /// that takes longer, and so is left to the unlock.
    pub(crate) fn drop_all(&self) {
        self.warm.destroy();
    }

    pub(crate) fn mark_all_cold(&self) {
        while let Some(index) = self.warm.next_in_queue() {
            let mut section = self.sections[index].lock();
            (section.is_warm, section.is_queued) = (false, false);
        }
    }

    /// Drops the keys that have not been used for `period`.
    pub(crate) fn drop_idle(&self, period: Duration) {
        let now = self.clock.load(Relaxed);
        let is_in_use = |section: &mut Section| {
            u128::from(now.saturating_sub(section.used_at)) < period.as_millis()
        };
        let queued = self.warm.queue.lock().len();
        for _ in 0..queued {
            self.next_turn(is_in_use);
        }
    }

    /// Sends the front of the queue to its back if `stays`, and otherwise drops its key. Returns
    /// false if the queue is empty.
    fn next_turn(&self, stays: impl Fn(&mut Section) -> bool) -> bool {
        let Some(index) = self.warm.next_in_queue() else {
            return false;
        };
        let mut section = self.sections[index].lock();
        section.is_queued = section.is_warm && stays(&mut section);
        if section.is_queued {
            self.warm.queue.lock().push_back(index);
        } else {
            self.cool(index, &mut section);
        }
        true
    }

    pub(super) fn cool(&self, index: usize, section: &mut Section) {
        if std::mem::take(&mut section.is_warm) {
            let warm = &self.warm;
            warm.table.wipe_bytes(index * KEY_BYTES, KEY_BYTES);
            warm.exposed.fetch_sub(section.crypt_pages.into(), Relaxed);
            warm.count.fetch_sub(1, Relaxed);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::{BTreeMap, BTreeSet};

    use super::*;
    use crate::Protection;
    use crate::sys::scrub::scrubbed;

    #[test]
    fn the_bound_holds_the_exposure_is_exact_and_a_cold_key_comes_back_the_same() {
        [0, 3].into_iter().for_each(follow_a_model);
    }

    fn follow_a_model(limit: usize) {
        let mut keys = Keys::new(
            8 * 128,
            &Protection::with_root(crate::KeyRoot::Memory),
            false,
        )
        .unwrap();
        keys.warm.limit = limit;
        let mut rng = fastrand::Rng::with_seed(21);
        let (mut crypt, mut known) = (BTreeSet::new(), BTreeMap::new());
        for _ in 0..10_000 {
            let (section, within) = (rng.usize(..8), rng.usize(..3));
            let page = section * 128 + within;
            match rng.u8(..20) {
                0..6 if crypt.insert(page) => keys.retain(page).unwrap(),
                6..9 if crypt.remove(&page) => keys.release(page),
                9..18 if crypt.contains(&page) => {
                    let key = keys.revealed(keys.for_sealing(page).0).unwrap();
                    assert_eq!(*known.entry(section).or_insert(key), key);
                }
                18 if keys.rekey(section, || Ok(())).unwrap() => drop(known.remove(&section)),
                19 => keys.drop_idle(Duration::from_millis(rng.u64(..30))),
                0 => {
                    keys.drop_all();
                    keys.mark_all_cold();
                }
                _ => drop(keys.clock.fetch_add(1, Relaxed)),
            }
            known.retain(|section, _| crypt.iter().any(|page| page / 128 == *section));
            let in_ram = |section: &usize| {
                scrubbed(|stack| keys.warm.get(stack, *section).expose() != &[0; 32])
            };
            let warm = (0..8).filter(in_ram).count();
            let exposed = crypt.iter().filter(|&page| in_ram(&(page / 128))).count();
            assert!(warm <= limit && keys.exposure() == (warm, exposed));
        }
    }
}
