//! What is particular to a signer in a lock, an unlock and a wipe.

use std::sync::Arc;

use control::{Attempt, Failure, Lifecycle, LockSettings, Subject};
use memory_backend::{ActionError, EncryptedMemory, Secret};

use crate::store::Signer;

struct Keys<OnWipe> {
    signer: Arc<Signer>,
    on_wipe: OnWipe,
}

/// The life cycle of `signer`. `on_wipe` is told how a wipe has come out.
pub fn lifecycle(
    signer: &Arc<Signer>,
    settings: LockSettings,
    on_wipe: impl Fn(Result<(), ActionError>) + Send + Sync + 'static,
) -> Lifecycle {
    let signer = Arc::clone(signer);
    Lifecycle::new(Arc::new(Keys { signer, on_wipe }), settings)
}

impl<OnWipe: Fn(Result<(), ActionError>) + Send + Sync> Subject for Keys<OnWipe> {
    fn name(&self) -> &'static str {
        "signer"
    }

    /// It waits for the signatures in hand.
    fn lock(&self, attempt: &Attempt<'_>) -> Result<(), Failure> {
        if !attempt.is_first() {
            return Ok(());
        }
        attempt.seal(|key| {
            let _paused = self.signer.pause();
            self.signer.forget_deliveries();
            Ok(self.signer.memory().lock(key, &[])?)
        })
    }

    fn unlock(&self, keys: &[Secret]) -> Result<(), Failure> {
        Ok(self.signer.memory().unlock(&keys[0]).map(drop)?)
    }

    fn wipe(&self) -> Result<(), Failure> {
        let outcome = self.signer.wipe();
        (self.on_wipe)(outcome);
        Ok(outcome?)
    }

    fn memory(&self) -> Result<Arc<EncryptedMemory>, Failure> {
        Ok(Arc::clone(self.signer.memory()))
    }
}
