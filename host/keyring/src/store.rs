//! Keeps the host's identities for storage in an encrypted memory, and opens them for each use.
//!
//! The memory is only read and written through its accessor, so its Clear stays empty.

use control::host::KeyringError;
use control::{ClearStatus, Identity, Recipients, Report};
use memory_backend::host::{leave_key_module, overwrite_saved_registers};
use memory_backend::{Config, EncryptedMemory, Memory, Secret, scrubbed_deeply};
use parking_lot::{Mutex, RwLock};

use crate::error::Error;
use crate::identity::LONGEST;

/// It starts locked, which is to say empty.
#[derive(Default)]
pub(crate) struct Store {
    /// With the length of its text. Each use reads it, so that a lock waits them out.
    memory: RwLock<Option<(EncryptedMemory, usize)>>,
    /// It opens the next delivery, and nothing else.
    expected: Mutex<Option<Identity>>,
}

impl Store {
    /// The recipient of the next [`Self::unlock`].
    pub(crate) fn expect(&self) -> String {
        scrubbed_deeply(|| {
            let (identity, recipient) = Identity::generate();
            *self.expected.lock() = Some(identity);
            recipient
        })
    }

    /// Takes in the age `file` of the identities.
    pub(crate) fn unlock(&self, file: &str) -> Result<(), Error> {
        let mut place = self.memory.write();
        // A lock since the request for the recipient wins.
        let expected = self.expected.lock().take().ok_or(KeyringError::Locked)?;
        let memory = EncryptedMemory::new(Config::new(LONGEST))?;
        let len = scrubbed_deeply(|| {
            let text = expected.open(file)?;
            drop(expected);
            memory.write(0, &text)?;
            Ok::<_, Error>(text.len())
        })?;
        *place = Some((memory, len));
        Ok(overwrite_saved_registers()?)
    }

    pub(crate) fn lock(&self) -> Result<(), Error> {
        let mut place = self.memory.write();
        *self.expected.lock() = None;
        let wiped = place.take().map_or(Ok(()), |(memory, _)| memory.wipe());
        wiped.and(overwrite_saved_registers())?;
        leave_key_module();
        Ok(())
    }

    /// `None` while it is locked.
    pub(crate) fn status(&self) -> Option<ClearStatus> {
        Some(Report::of(&self.memory.read().as_ref()?.0).clear)
    }

    /// Wraps to `recipient` the key that is `wrapped` to the host.
    pub(crate) fn unwrap(&self, wrapped: &str, recipient: String) -> Result<String, Error> {
        let recipient = Recipients::of_a_peer(&recipient)?;
        self.with_text(|text| {
            let identity = Identity::parse(text, || Err(std::io::ErrorKind::InvalidData.into()))?;
            let key = identity.unwrap(wrapped).map_err(|error| match error {
                control::WrapError::WrongIdentity => {
                    KeyringError::Other("it was not made for this host".into()).into()
                }
                other => Error::from(other),
            })?;
            Ok(recipient.wrap(&key)?)
        })
    }

    /// The identities, as an age file for `recipient`.
    pub(crate) fn export(&self, recipient: String) -> Result<String, Error> {
        let recipient = Recipients::of_a_peer(&recipient)?;
        self.with_text(|text| Ok(recipient.encrypt(text)?))
    }

    fn with_text<T>(&self, work: impl FnOnce(&[u8]) -> Result<T, Error>) -> Result<T, Error> {
        let place = self.memory.read();
        let (memory, len) = place.as_ref().ok_or(KeyringError::Locked)?;
        scrubbed_deeply(|| {
            let mut text = Secret::new(*len)?;
            memory.read(0, &mut text)?;
            work(&text)
        })
    }
}
