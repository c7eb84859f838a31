//! One root in a TPM for all the keys of a process, since a TPM has room for only a few.

use std::mem::{forget, replace};
use std::path::{Path, PathBuf};

use super::Keys;
use super::root::{Root, SECRET_BYTES};
use super::tpm::Tpm;
use crate::crypt::key::Key;
use crate::sys::scrub::scrubbed;
use crate::{KeyRoot, Protection, SetupError};

pub(crate) struct SharedRoot {
    /// They have no page. They hold the authorisation secret, through a `fork` and a lock too.
    pub(crate) keys: Keys,
    path: PathBuf,
    /// For a child of `fork`, which needs a connection of its own.
    saved: Vec<u8>,
}

fn failure(path: &Path) -> impl Fn(std::io::Error) -> SetupError {
    |cause| SetupError::Tpm {
        path: path.into(),
        cause,
    }
}

impl SharedRoot {
    pub(crate) fn new(path: &Path) -> Result<Self, SetupError> {
        let keys = Keys::new(1, &Protection::with_root(KeyRoot::Tpm(path.into())), false)?;
        let saved = match &keys.root {
            Root::Tpm(tpm) => tpm.lock().save().map_err(failure(path))?,
            _ => Vec::new(),
        };
        Ok(Self {
            keys,
            path: path.into(),
            saved,
        })
    }

    /// Makes it the root of `keys`, which have sealed nothing. Their salts make them differ from all
    /// others under it.
    pub(crate) fn lend_to(&self, keys: &mut Keys) {
        if let Root::Tpm(tpm) = &self.keys.root {
            keys.root = Root::Tpm(tpm.clone());
            keys.vault.wipe_bytes(0, SECRET_BYTES);
            scrubbed(|stack| {
                keys.vault
                    .write(0, Key::read(stack, &self.keys.vault, 0).expose())
            });
        }
    }

    /// In a child of `fork`.
    pub(crate) fn reconnect(&self) -> Result<(), SetupError> {
        if let Root::Tpm(tpm) = &self.keys.root {
            let own = Tpm::load(&self.path, &self.saved).map_err(failure(&self.path))?;
            // The parent's descriptor is not here to be closed.
            forget(replace(&mut *tpm.lock(), own));
        }
        Ok(())
    }
}
