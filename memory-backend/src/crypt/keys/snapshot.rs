//! The keys that leave in a snapshot, and those that come from one.
//!
//! A restored memory has a second section for each of its own, which counts the pages that are
//! still the snapshot's. The key of that section cannot be derived from the root, so it rests
//! sealed under one that can. It turns warm and cold like any other, and goes with its last page.

use super::{KEY_BYTES, Key, Keys, SALT_BYTES, SECRET_BYTES, expand, random, salt_at};
use crate::Fatal;
use crate::crypt::snapshot::{RECORD_BYTES, Record, Restore};

/// In the vault: the key of the snapshot that is being saved, then the salt of the key over the
/// inherited keys.
const SNAPSHOT_KEY_AT: usize = SECRET_BYTES;
const INHERITANCE_SALT_AT: usize = SNAPSHOT_KEY_AT + KEY_BYTES;
pub(super) const END: usize = INHERITANCE_SALT_AT + SALT_BYTES;

impl Keys {
    pub(crate) fn keep_snapshot_key(&self, key: &[u8]) {
        self.vault.write(SNAPSHOT_KEY_AT, key);
    }

    pub(crate) fn forget_snapshot_key(&self) {
        self.vault.wipe_bytes(SNAPSHOT_KEY_AT, KEY_BYTES);
    }

    /// The section's record for the snapshot that is being saved, unless a lock has ended that.
    pub(crate) fn record(&self, index: usize, present: u128) -> Result<Option<Record>, Fatal> {
        let mut snapshot_key = Key::default();
        self.vault.read(SNAPSHOT_KEY_AT, &mut snapshot_key);
        if snapshot_key == Key::default() {
            return Ok(None);
        }
        let key = match present {
            0 => Key::default(),
            _ => self.current(index, &self.sections[index].lock())?,
        };
        Record::seal(&expand(&snapshot_key)?, index, present, key).map(Some)
    }

    /// Takes in a snapshot's keys, and returns the number of its pages.
    pub(crate) fn inherit(&self, restore: &Restore) -> Result<usize, Fatal> {
        (self.vault).write(INHERITANCE_SALT_AT, &random::<SALT_BYTES>()?);
        let (theirs, ours) = (expand(&restore.key)?, expand(&self.inheritance_key()?)?);
        let mut total = 0;
        for (index, record) in restore.records.iter().enumerate() {
            let pages = record.present().count_ones();
            if pages > 0 {
                let key = (record.open(&theirs, index)).ok_or(Fatal::Crypto("open a key"))?;
                let record = Record::seal(&ours, index, 0, key)?;
                self.vault.write(self.record_at(index), &record.0);
                self.sections[self.own + index].lock().crypt_pages = pages.to_le_bytes()[0];
                total += pages as usize;
            }
        }
        Ok(total)
    }

    /// The number under which these keys count `page` for as long as it is inherited.
    pub(crate) fn as_inherited(&self, page: usize) -> usize {
        self.own * super::SECTION_PAGES + page
    }

    /// Whether any page of the memory's section `index` is inherited.
    pub(crate) fn inherits_in(&self, index: usize) -> bool {
        (self.sections.get(self.own + index)).is_some_and(|section| section.lock().crypt_pages > 0)
    }

    /// The memory's section whose inherited pages the section `index` counts, if it is such a one.
    pub(crate) fn heir_of(&self, index: usize) -> Option<usize> {
        index.checked_sub(self.own)
    }

    pub(super) fn inherited(&self, heir: usize) -> Result<Key, Fatal> {
        let mut record = Record([0; RECORD_BYTES]);
        self.vault.read(self.record_at(heir), &mut record.0);
        (record.open(&expand(&self.inheritance_key()?)?, heir)).ok_or(Fatal::Crypto("open a key"))
    }

    pub(super) fn destroy_inherited(&self, heir: usize) {
        self.vault.wipe_bytes(self.record_at(heir), RECORD_BYTES);
    }

    fn inheritance_key(&self) -> Result<Key, Fatal> {
        let mut salt = [0; SALT_BYTES];
        self.vault.read(INHERITANCE_SALT_AT, &mut salt);
        self.root.derive(&self.vault, &salt)
    }

    fn record_at(&self, heir: usize) -> usize {
        salt_at(self.own) + heir * RECORD_BYTES
    }
}
