//! The keys of a lock that takes more than one attempt, behind the one key that unlocks it.
//!
//! The first attempt's key must leave RAM at once, so a later attempt needs a key of its own. Each
//! later key is wrapped to a spare identity, which is derived from the first key:
//!
//! ```text
//!   a --lock-to identity --opens--> the first key --gives--> the spare identity --opens--> later keys
//! ```

use memory_backend::{LockKey, Secret, scrubbed_deeply};
use parking_lot::Mutex;

use super::error::{Failure, LifecycleError};
use crate::recipient::needs_plugin;
use crate::wrap::{Identity, Recipients, WrapError};

/// One try at a lock.
pub struct Attempt<'lock> {
    pub(super) recipients: &'lock Recipients,
    pub(super) keys: &'lock Mutex<Option<LockKeys>>,
    /// A first key that has been wrapped beforehand.
    pub(super) prepared: Option<LockKeys>,
}

impl Attempt<'_> {
    /// Whether nothing has been sealed since the last unlock that reached everything.
    pub fn is_first(&self) -> bool {
        self.keys.lock().is_none()
    }

    /// Gives `work` a new key, which the unlock will bring back. The key is wrapped first, so all that
    /// can be refused comes before the subject is disturbed.
    ///
    /// `work` may fail only if it has left nothing under the key, which is then forgotten.
    pub fn seal<T>(&self, work: impl FnOnce(LockKey) -> Result<T, Failure>) -> Result<T, Failure> {
        let key = LockKey::generate().map_err(LifecycleError::Key)?;
        let earlier = self.keys.lock().clone();
        let keys = match earlier.or(self.prepared.clone()) {
            Some(keys) => keys.with(key.expose())?,
            None => LockKeys::new(&key, self.recipients)?,
        };
        let sealed = work(key)?;
        *self.keys.lock() = Some(keys);
        Ok(sealed)
    }
}

/// It holds no secret in the clear.
#[derive(Clone)]
pub(super) struct LockKeys {
    /// The first key, as an armoured age file.
    pub(super) first: String,
    /// If not, it only opens the others.
    first_has_sealed: bool,
    spare_recipient: String,
    later: Vec<String>,
}

impl LockKeys {
    fn new(first: &LockKey, recipients: &Recipients) -> Result<Self, WrapError> {
        scrubbed_deeply(|| {
            let (_, spare_recipient) = Identity::derived_from(first.expose())?;
            Ok(Self {
                first: recipients.wrap_lock(first.expose())?,
                first_has_sealed: true,
                spare_recipient,
                later: Vec::new(),
            })
        })
    }

    /// The same `keys` behind a new first one.
    pub(super) fn renew(keys: &[Secret], recipients: &Recipients) -> Result<Self, LifecycleError> {
        let first = LockKey::generate().map_err(LifecycleError::Key)?;
        let mut renewed = Self::new(&first, recipients)?;
        renewed.first_has_sealed = false;
        Ok(keys.iter().try_fold(renewed, |all, key| all.with(key))?)
    }

    /// For recipients that need a plugin. That may be slow, and leaves its key in the memory that it
    /// frees. So it runs long before the lock.
    pub(super) fn prepare(recipients: &Recipients) -> Option<Self> {
        let has_plugin = recipients.texts().iter().any(|it| needs_plugin(it));
        has_plugin.then(|| Self::renew(&[], recipients).ok())?
    }

    /// Keeps the `key` of a later attempt. It needs no secret.
    fn with(mut self, key: &[u8]) -> Result<Self, WrapError> {
        let spare = Recipients::parse(std::slice::from_ref(&self.spare_recipient))?;
        self.later.push(spare.wrap(key)?);
        Ok(self)
    }

    /// The key of each seal, the oldest first, or `None` if `first` is not the first.
    pub(super) fn open(&self, first: &[u8]) -> Option<Vec<Secret>> {
        scrubbed_deeply(|| {
            let spare = Identity::derived_from(first).ok();
            let (spare, _) = spare.filter(|(_, recipient)| *recipient == self.spare_recipient)?;
            let mut copy = Secret::new(first.len()).ok()?;
            copy.copy_from_slice(first);
            let later = self.later.iter().map(|key| spare.unwrap(key).ok());
            let first = self.first_has_sealed.then_some(Some(copy));
            first.into_iter().chain(later).collect()
        })
    }
}
