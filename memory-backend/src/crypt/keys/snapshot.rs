//! The keys that leave in a snapshot, and those that come from one.
//!
//! A restored memory has a second section for each of its own, which counts the pages that are
//! still the snapshot's. The key of that section cannot be derived from the root, so it rests
//! sealed under one that can. It turns warm and cold like any other, and goes with its last page.

use super::{Keys, SALT_BYTES, SECRET_BYTES, salt_at};
use crate::Fatal;
use crate::crypt::key::{ExpandedKey, KEY_BYTES, Key, LockKey, random};
use crate::crypt::nonce::Nonces;
use crate::crypt::snapshot::{Front, RECORD_BYTES, Record, Restore};
use crate::sys::scrub::Scrubbed;
use crate::units::SECTION_PAGES;

/// In the vault: the key of the snapshot that is being saved, then the salt of the key over the
/// inherited keys.
const SNAPSHOT_KEY_AT: usize = SECRET_BYTES;
const INHERITANCE_SALT_AT: usize = SNAPSHOT_KEY_AT + KEY_BYTES;
pub(super) const END: usize = INHERITANCE_SALT_AT + SALT_BYTES;

impl Keys {
    pub(crate) fn keep_snapshot_key(&self, _: Scrubbed<'_>, key: LockKey) {
        self.vault.write(SNAPSHOT_KEY_AT, key.expose());
    }

    pub(crate) fn forget_snapshot_key(&self) {
        self.vault.wipe_bytes(SNAPSHOT_KEY_AT, KEY_BYTES);
    }

    /// Adds a section's record to the snapshot that is being saved. Returns false if a lock has
    /// ended that.
    pub(crate) fn record(
        &self,
        stack: Scrubbed<'_>,
        front: &mut Front,
        (index, present): (usize, u128),
    ) -> Result<bool, Fatal> {
        let snapshot_key = Key::read(stack, &self.vault, SNAPSHOT_KEY_AT);
        if *snapshot_key.expose() == [0; KEY_BYTES] {
            return Ok(false);
        }
        let key = match present {
            0 => Key::zeros(stack),
            _ => self.current(stack, index, &self.sections[index].lock())?,
        };
        front.add_record(&snapshot_key.expand()?, index, present, key)?;
        Ok(true)
    }

    /// Takes in a snapshot's keys, and returns the number of its pages.
    pub(crate) fn inherit(&self, stack: Scrubbed<'_>, restore: &Restore) -> Result<usize, Fatal> {
        self.vault
            .write(INHERITANCE_SALT_AT, &random::<SALT_BYTES>()?);
        let theirs = ExpandedKey::new(stack, &restore.key)?;
        let (ours, nonces) = (self.inheritance_key(stack)?, Nonces::starting_at(0));
        let mut total = 0;
        for (index, record) in restore.records.iter().enumerate() {
            let pages = record.present().count_ones();
            if pages > 0 {
                let key = (record.open(&theirs, index)).ok_or(Fatal::Crypto("open a key"))?;
                let record = Record::seal(&ours, &nonces, index, 0, key)?;
                self.vault.write(self.record_at(index), &record.0);
                self.sections[self.own + index].lock().crypt_pages = pages.to_le_bytes()[0];
                total += pages as usize;
            }
        }
        Ok(total)
    }

    /// The number under which these keys count `page` for as long as it is inherited.
    pub(crate) fn as_inherited(&self, page: usize) -> usize {
        self.own * SECTION_PAGES + page
    }

    /// Whether any page of the memory's section `index` is inherited.
    pub(crate) fn inherits_in(&self, index: usize) -> bool {
        let inherited = self.sections.get(self.own + index);
        inherited.is_some_and(|section| section.lock().crypt_pages > 0)
    }

    /// The memory's section whose inherited pages the section `index` counts, if it is such a one.
    pub(crate) fn inherited_by(&self, index: usize) -> Option<usize> {
        index.checked_sub(self.own)
    }

    pub(super) fn inherited<'s>(&self, stack: Scrubbed<'s>, own: usize) -> Result<Key<'s>, Fatal> {
        let mut record = Record([0; RECORD_BYTES]);
        self.vault.read(self.record_at(own), &mut record.0);
        let key = record.open(&self.inheritance_key(stack)?, own);
        key.ok_or(Fatal::Crypto("open a key"))
    }

    pub(super) fn destroy_inherited(&self, own: usize) {
        self.vault.wipe_bytes(self.record_at(own), RECORD_BYTES);
    }

    fn inheritance_key<'s>(&self, stack: Scrubbed<'s>) -> Result<ExpandedKey<'s>, Fatal> {
        let mut salt = [0; SALT_BYTES];
        self.vault.read(INHERITANCE_SALT_AT, &mut salt);
        self.root.derive(stack, &self.vault, &salt)?.expand()
    }

    fn record_at(&self, own: usize) -> usize {
        salt_at(self.own) + own * RECORD_BYTES
    }
}
