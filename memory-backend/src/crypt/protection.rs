//! The settings for keys and sealed pages.

use std::num::NonZero;
use std::path::PathBuf;
use std::time::Duration;

use crate::{KeyRoot, Paging};

/// With a TPM, this many keys expose at most 32 MiB.
const WARM_KEYS_WITH_A_TPM: usize = 64;

/// How keys and pages are kept.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Protection {
    /// Where the root is.
    pub key_root: KeyRoot,
    /// The most section keys in RAM. By default there is no bound with the root in memory, and one
    /// of 64 with a TPM. With the root in the CPU none is kept: each is derived for one use.
    pub warm_keys: Option<NonZero<usize>>,
    /// A key unused for this long is dropped, and derived again when it is needed.
    pub drop_keys_after: Duration,
    /// A section gets a new key when its key is this old.
    pub rekey_after: Duration,
    /// A section gets a new key when its key has sealed this many pages.
    pub rekey_after_seals: NonZero<u32>,
    /// A page unused for this long is sealed even when Clear has room. By default, a minute.
    pub seal_idle_after: Option<Duration>,
    /// Keeps Crypt in this file, and not in anonymous memory.
    pub arena_file: Option<PathBuf>,
    /// How frames enter and leave the mapping; by default, the best way that the kernel has.
    pub paging: Option<Paging>,
}

impl Default for Protection {
    fn default() -> Self {
        Self::with_root(KeyRoot::default())
    }
}

impl Protection {
    /// The defaults for `key_root`.
    pub fn with_root(key_root: KeyRoot) -> Self {
        Self {
            key_root,
            warm_keys: None,
            drop_keys_after: Duration::from_secs(5),
            rekey_after: Duration::from_secs(3600),
            rekey_after_seals: const { NonZero::new(1 << 20).unwrap() },
            seal_idle_after: Some(Duration::from_secs(60)),
            arena_file: None,
            paging: None,
        }
    }

    /// The most keys that stay warm: [`Self::warm_keys`], or its default for this root.
    pub fn warm_limit(&self) -> usize {
        match (self.warm_keys, &self.key_root) {
            (Some(limit), _) => limit.get(),
            (None, KeyRoot::Memory) => usize::MAX,
            (None, KeyRoot::Tpm(_)) => WARM_KEYS_WITH_A_TPM,
            (None, KeyRoot::Cpu | KeyRoot::OfTheHost) => 0,
        }
    }
}
