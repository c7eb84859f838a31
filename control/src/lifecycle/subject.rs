//! What a VM, a program or a signer brings to its life cycle.

use std::sync::Arc;
use std::time::Duration;

use memory_backend::{Advice, ClearRange, EncryptedMemory, Secret};

use super::error::{Failure, LifecycleError};
use super::keys::Attempt;
use crate::types::Report;

/// Something that holds plaintext and keys. Its [`Lifecycle`](super::Lifecycle) runs one lock or
/// unlock at a time. Any other call may come at any moment.
///
/// One whose Clear is in this process gives [`Self::memory`], and needs none of the methods after it.
pub trait Subject: Send + Sync {
    /// What messages call it, such as "VM".
    fn name(&self) -> &'static str;

    /// Seals whatever is not locked yet, with [`Attempt::seal`]. It fails if anything is left, and is
    /// then called again by the next lock.
    fn lock(&self, attempt: &Attempt<'_>) -> Result<(), Failure>;

    /// Resumes, given the key of each seal, the oldest first. If it fails, the lock stays in force.
    fn unlock(&self, keys: &[Secret]) -> Result<(), Failure>;

    /// Returns once the keys and Clear are gone, or says what is left. The subject ends either way.
    /// It must wait for no lock.
    fn wipe(&self) -> Result<(), Failure>;

    /// Reports the failure of a lock that nobody waits for.
    fn complain(&self, line: String) {
        tracing::error!("{line}");
    }

    /// Its memory, if that is in this process. It must not wait.
    fn memory(&self) -> Result<Arc<EncryptedMemory>, Failure> {
        Err(LifecycleError::NoMemory(self.name()).into())
    }

    /// Reads the counters. It may wait only if there is no [`Self::memory`].
    fn report(&self) -> Result<Report, Failure> {
        Ok(Report::of(&*self.memory()?))
    }

    /// Returns once the new bound holds.
    fn resize(&self, pages: ClearRange) -> Result<(), Failure> {
        Ok(self.memory()?.resize(pages)?)
    }

    /// Empties Clear.
    fn seal(&self) -> Result<(), Failure> {
        Ok(self.memory()?.seal()?)
    }

    /// Replaces every section key.
    fn rekey(&self) -> Result<(), Failure> {
        Ok(self.memory()?.rekey()?)
    }

    /// Watches for `period`, and predicts what other sizes of Clear would cost.
    fn advise(&self, period: Duration) -> Result<Advice, Failure> {
        Ok(self.memory()?.advise(period)?)
    }
}
