//! What a locked space has in place of its keys.

use crate::LockKey;
use crate::crypt::locked::Locked;

/// The keys of one shard, or one late page. All the processes of a program are locked with one key, so each shard's
/// are sealed under a key that is derived from that and a random salt.
pub(super) struct LockedKeys {
    pub(super) salt: [u8; 32],
    pub(super) sealed: Locked,
}

/// The pages that were pinned when the rest was locked. By the time that they can leave Clear, the
/// keys of Crypt are gone.
#[derive(Default)]
pub(super) struct Latecomers {
    pub(super) salt: [u8; 32],
    /// Derived from the key of the lock with that salt, and kept only while a pinned page is left.
    /// It opens nothing but these pages.
    pub(super) key: Option<LockKey>,
    /// Each with its number.
    pub(super) sealed: Vec<(usize, LockedKeys)>,
}

impl Latecomers {
    /// Those that a key in RAM opens.
    pub(super) fn exposed(&self) -> usize {
        self.key.as_ref().map_or(0, |_| self.sealed.len())
    }

    /// It frees nothing.
    pub(super) fn wipe(&mut self) {
        self.key.iter_mut().for_each(LockKey::wipe);
        (self.sealed.iter_mut()).for_each(|(_, page)| page.sealed.wipe());
    }
}
