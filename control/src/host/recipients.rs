//! The public halves of the host's keys.

use std::io::ErrorKind;
use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::input::read_file;
use crate::json::json_text;
use crate::recipient::needs_plugin;
use crate::wrap::{Recipients, WrapError};

/// Where they are.
pub const RECIPIENTS_FILE: &str = "/etc/cryptvmm/recipients.json";
/// The two copies of the host's identity, which is encrypted to the operators or has a passphrase.
pub const IDENTITY_FILES: [&str; 2] = [
    "/var/lib/cryptvmm/identity.age",
    "/etc/cryptvmm/identity.age",
];
const LONGEST_FILE: u64 = 1 << 20;

/// The recipients of a host that is set up cannot be read.
#[derive(Debug, thiserror::Error)]
#[error("{RECIPIENTS_FILE}: {0}. `cryptvmm unlock`, as root, writes it again.")]
pub struct HostError(String);

/// Those who can open what is made on this host, unless a flag names others.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct HostRecipients {
    /// Those of `cryptvmm setup --to`. There is none if the host's identity has a passphrase.
    pub operators: Vec<String>,
    /// The host's own for locks. Its secret half exists only during an unlock.
    pub for_locks: String,
    /// The host's own for disks and snapshots. The keyring has its secret half while it is unlocked.
    pub for_storage: String,
}

/// Whether `cryptvmm setup` has given this host an identity.
pub fn is_set_up() -> bool {
    let mut files = IDENTITY_FILES.iter().chain([&RECIPIENTS_FILE]);
    files.any(|file| Path::new(file).exists())
}

impl HostRecipients {
    /// `None` on a host that is not set up.
    pub fn read() -> Result<Option<Self>, HostError> {
        let damaged = |cause: &dyn std::fmt::Display| HostError(cause.to_string());
        let file = match read_file(RECIPIENTS_FILE.as_ref(), LONGEST_FILE) {
            Err(error) if error.kind() == ErrorKind::NotFound && !is_set_up() => return Ok(None),
            file => file.map_err(|error| damaged(&error))?,
        };
        let text = json_text(&file).map_err(|error| damaged(&error))?;
        let all: Self = serde_json::from_slice(text).map_err(|error| damaged(&error))?;
        all.parse().map_err(|error| damaged(&error))?;
        Ok(Some(all))
    }

    /// Those of a new disk or snapshot.
    pub fn of_storage(&self) -> Vec<String> {
        self.with(&self.for_storage)
    }

    /// Those of a lock, and those of a snapshot.
    pub(crate) fn parse(&self) -> Result<[Recipients; 2], WrapError> {
        let parse = |own| Recipients::parse(&self.with(own));
        Ok([parse(&self.for_locks)?, parse(&self.for_storage)?])
    }

    /// A plugin would leave each key in its freed memory. Such an operator has the host's identity.
    fn with(&self, own: &String) -> Vec<String> {
        let native = self.operators.iter().filter(|it| !needs_plugin(it));
        [own].into_iter().chain(native).cloned().collect()
    }
}
