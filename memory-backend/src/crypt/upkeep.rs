//! The upkeep of keys, for both pagers: drops idle ones, and seals a section again under a new one.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::cipher::Crypt;
use super::pages::{PageTable, Unmapped};
use crate::{Fatal, Protection};

impl Crypt {
    /// Sets the keys' clock to `now`, the memory's age, and drops those that are idle.
    pub(crate) fn tick(&self, now: Duration, protection: &Protection) {
        let now = now.as_millis().try_into().unwrap_or(u64::MAX);
        self.keys.clock.store(now, Relaxed);
        self.keys.drop_idle(protection.drop_keys_after);
    }

    /// Moves the pages under one of the keys' sections to another key, through the `scratch` frame.
    /// Returns whether there were any.
    ///
    /// A new key has a new random salt, so it is this process's alone even under a parent's root.
    pub(crate) fn rekey(
        &self,
        pages: &PageTable,
        section: usize,
        scratch: &mut [u8],
    ) -> Result<bool, Fatal> {
        match self.keys.inherited_by(section) {
            Some(own) => self.adopt(pages, own, scratch),
            None => {
                let reseal = || self.reseal(pages, section, |page| page.is_sealed(), scratch);
                self.keys.rekey(section, reseal)
            }
        }
    }

    /// Seals the pages of `section` that are still a snapshot's under the memory's own key. Returns
    /// whether there were any.
    pub(crate) fn adopt(
        &self,
        pages: &PageTable,
        section: usize,
        scratch: &mut [u8],
    ) -> Result<bool, Fatal> {
        let had_any = self.keys.inherits_in(section);
        let is_inherited = |page: &Unmapped<'_>| self.snapshot_of(page).is_some();
        self.reseal(pages, section, is_inherited, scratch)?;
        Ok(had_any)
    }

    fn reseal(
        &self,
        pages: &PageTable,
        section: usize,
        is_wanted: impl Fn(&Unmapped<'_>) -> bool,
        scratch: &mut [u8],
    ) -> Result<(), Fatal> {
        self.with_cipher(|cipher| {
            for number in pages.section(section) {
                if let Some(mut page) = pages.lock(number).unmapped().filter(&is_wanted) {
                    cipher.open(&page, scratch)?;
                    cipher.seal(&mut page, scratch)?;
                }
            }
            Ok(())
        })
    }
}
