//! Brings a key from another process into a running signer.
//!
//! The kernel does not wipe a socket's buffers, so a key must not cross one in plaintext. It is
//! encrypted to an age identity that is made for that one key, and destroyed when the key is in.

use std::collections::VecDeque;

use control::Identity;
use memory_backend::scrubbed_deeply;
use parking_lot::Mutex;

use super::{Change, Signer};
use crate::{Error, key_file};

/// Past this many, the oldest is taken for abandoned.
const MOST_EXPECTED: usize = 32;

/// The identities that wait for their key, each with its recipient.
#[derive(Default)]
pub(super) struct Expected(Mutex<VecDeque<(String, Identity)>>);

impl Expected {
    fn take(&self, recipient: &str) -> Option<Identity> {
        let mut all = self.0.lock();
        let index = all.iter().position(|(own, _)| own == recipient)?;
        all.remove(index).map(|(_, identity)| identity)
    }
}

impl Signer {
    /// A new recipient, which is good for one [`Self::receive_key`].
    pub(crate) fn expect_key(&self) -> String {
        let (identity, recipient) = scrubbed_deeply(Identity::generate);
        let mut all = self.expected.0.lock();
        all.push_front((recipient.clone(), identity));
        all.truncate(MOST_EXPECTED);
        recipient
    }

    /// Takes in the key of a key `file` that was made for `recipient`.
    pub(crate) fn receive_key(
        &self,
        change: Change,
        label: &str,
        recipient: &str,
        file: &str,
    ) -> Result<(), Error> {
        let outcome = self.put(change, label, || {
            let identity = self.expected.take(recipient).ok_or(Error::NotExpected)?;
            let no_passphrase = || Err(std::io::ErrorKind::Unsupported.into());
            key_file::open(file.as_bytes(), Some(&identity), no_passphrase)
        });
        // A change can be refused before it opens the file.
        self.stop_expecting(recipient);
        outcome
    }

    pub(crate) fn stop_expecting(&self, recipient: &str) {
        drop(self.expected.take(recipient));
    }

    /// Keys that are on their way can then never be opened.
    pub(crate) fn forget_deliveries(&self) {
        self.expected.0.lock().clear();
    }
}
