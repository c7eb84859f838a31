//! The keys of a lock that takes more than one attempt, behind the one key that unlocks it.
//!
//! The first attempt's key must leave RAM at once, so a later attempt needs a key of its own. Each
//! later key is wrapped to a spare identity, which is kept only under the first key:
//!
//! ```text
//!   a --lock-to identity --opens--> the first key --opens--> the spare identity --opens--> later keys
//! ```

use std::io;

use memory_backend::{LockKey, scrubbed_deeply};

use crate::{Identity, Recipients, WrapError};

/// The least cost of scrypt. The passphrase is a random key, which needs no stretching.
const WORK: u8 = 1;

/// It holds no secret in the clear.
pub struct LockKeys {
    first: String,
    spare_identity: Vec<u8>,
    spare: Recipients,
    later: Vec<String>,
}

impl LockKeys {
    /// For a lock whose `first` key the `recipients` can unwrap.
    pub fn new(first: &LockKey, recipients: &Recipients) -> Result<Self, WrapError> {
        scrubbed_deeply(|| {
            let (identity, spare) = Identity::generate_file();
            let mut under_first = age::scrypt::Recipient::new(hex::encode(first.expose()).into());
            under_first.set_work_factor(WORK);
            Ok(Self {
                first: recipients.wrap(first.expose())?,
                spare_identity: age::encrypt(&under_first, identity.as_bytes())
                    .map_err(|error| WrapError::Encrypt(error.to_string()))?,
                spare: Recipients::parse(&[spare])?,
                later: Vec::new(),
            })
        })
    }

    /// The first key, as an armoured age file.
    pub fn wrapped(&self) -> &str {
        &self.first
    }

    /// Keeps the `key` of a later attempt. It needs no secret.
    pub fn add(&mut self, key: &[u8]) -> Result<(), WrapError> {
        self.later.push(self.spare.wrap(key)?);
        Ok(())
    }

    /// Every key, in the order of the attempts, or `None` if `first` is not the first.
    pub fn open(&self, first: &[u8]) -> Option<Vec<Vec<u8>>> {
        scrubbed_deeply(|| {
            let passphrase = || io::Result::Ok(hex::encode(first));
            let spare = Identity::parse(&self.spare_identity, passphrase).ok()?;
            let later = self.later.iter().map(|key| spare.unwrap(key).ok());
            [Some(first.to_vec())].into_iter().chain(later).collect()
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_key_opens_all_and_no_other_opens_any() {
        let (identity, recipient) = Identity::generate();
        let all = [(); 3].map(|()| LockKey::generate().unwrap());
        let mut keys = LockKeys::new(&all[0], &Recipients::parse(&[recipient]).unwrap()).unwrap();
        all[1..]
            .iter()
            .for_each(|key| keys.add(key.expose()).unwrap());
        let opened = keys.open(&identity.unwrap(keys.wrapped()).unwrap());
        assert!(opened.unwrap().iter().eq(all.iter().map(LockKey::expose)));
        assert_eq!(keys.open(all[1].expose()), None);
    }
}
