//! The plaintext of the host's identity, which is an ordinary age identity file:
//!
//! ```text
//! # The identity of a cryptvmm host, version 1.
//! # {"operators": […], "for_locks": "age1…", "for_storage": "age1…"}
//! AGE-SECRET-KEY-…     the key for locks
//! AGE-SECRET-KEY-…     the key for storage
//! AGE-SECRET-KEY-…     earlier keys for storage, one for each change of the recipients
//! ```

use control::Identity;
use control::host::HostRecipients;
use zeroize::Zeroizing;

use crate::error::Error;

const FIRST_LINE: &str = "# The identity of a cryptvmm host, version 1.";
/// The most bytes of the keys for storage.
pub(crate) const LONGEST: usize = 64 << 10;

/// Handle it on scrubbed stack.
pub(crate) struct HostIdentity {
    pub(crate) recipients: HostRecipients,
    pub(crate) for_locks: Zeroizing<String>,
    /// A line for each.
    pub(crate) for_storage: Zeroizing<String>,
}

impl HostIdentity {
    /// New keys, so that an earlier operator opens nothing that is made from now on. The `earlier`
    /// keys for storage are kept.
    pub(crate) fn new(operators: Vec<String>, earlier: &str) -> Result<Self, Error> {
        let [for_locks, for_storage] = [(); 2].map(|()| Identity::generate_file_beside(&operators));
        let identity = Self {
            for_locks: for_locks.0.into(),
            for_storage: format!("{}\n{earlier}", for_storage.0).into(),
            recipients: HostRecipients {
                operators,
                for_locks: for_locks.1,
                for_storage: for_storage.1,
            },
        };
        (identity.for_storage.len() <= LONGEST)
            .then_some(identity)
            .ok_or(Error::TooLarge)
    }

    pub(crate) fn to_text(&self) -> Zeroizing<String> {
        let recipients = serde_json::json!(self.recipients);
        format!(
            "{FIRST_LINE}\n# {recipients}\n{}\n{}",
            *self.for_locks, *self.for_storage
        )
        .into()
    }

    pub(crate) fn parse(text: &[u8]) -> Option<Self> {
        let rest = str::from_utf8(text).ok()?.strip_prefix(FIRST_LINE)?;
        let (recipients, keys) = rest.strip_prefix("\n# ")?.split_once('\n')?;
        let (for_locks, for_storage) = keys.split_once('\n')?;
        Some(Self {
            recipients: serde_json::from_str(recipients).ok()?,
            for_locks: for_locks.to_owned().into(),
            for_storage: for_storage.to_owned().into(),
        })
    }
}
