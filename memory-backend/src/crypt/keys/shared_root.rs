//! One root in a TPM for all the keys of a process, since a TPM has room for only a few.

use std::path::Path;

use super::Keys;
use super::root::{Root, SECRET_BYTES};
use crate::crypt::key::Key;
use crate::sys::scrub::scrubbed;
use crate::{ActionError, KeyRoot, Protection, SetupError};

pub(crate) struct SharedRoot {
    /// They have no page. They hold the authorisation secret, through a `fork` and a lock too.
    pub(crate) keys: Keys,
}

impl SharedRoot {
    pub(crate) fn new(path: &Path) -> Result<Self, SetupError> {
        let keys = Keys::new(1, &Protection::with_root(KeyRoot::Tpm(path.into())), false)?;
        Ok(Self { keys })
    }

    /// Makes it the root of `keys`, which have sealed nothing. Their salts make them differ from all
    /// others under it.
    pub(crate) fn lend_to(&self, keys: &mut Keys) {
        if let Root::Tpm(tpm) = &self.keys.root {
            keys.root = Root::Borrowed(tpm.clone());
            keys.vault.wipe_bytes(0, SECRET_BYTES);
            scrubbed(|stack| {
                keys.vault
                    .write(0, Key::read(stack, &self.keys.vault, 0).expose())
            });
        }
    }

    /// Puts a new key into the TPM, which may have been reset. Nothing may have been sealed yet.
    pub(crate) fn renew(&self) -> Result<(), ActionError> {
        let Root::Tpm(tpm) = &self.keys.root else {
            return Ok(());
        };
        let given = scrubbed(|stack| {
            let (auth, key) = (
                Key::read(stack, &self.keys.vault, 0),
                Key::random(stack).ok()?,
            );
            tpm.lock().give_key(&auth, &key).ok()
        });
        given.ok_or(ActionError::NoTpm)
    }

    /// In a child of `fork`.
    pub(crate) fn reconnect(&self) -> Result<(), SetupError> {
        if let Root::Tpm(tpm) = &self.keys.root {
            let mut tpm = tpm.lock();
            let path = tpm.path.clone();
            (tpm.connect_after_fork()).map_err(|cause| SetupError::Tpm { path, cause })?;
        }
        Ok(())
    }
}
