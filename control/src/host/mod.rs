//! What a VM, a container, a program or a signer needs to be part of its host: a socket where the
//! host's commands find it, the host's recipients, and the keyring that opens its disks.

mod enrolment;
mod keyring;
mod recipients;

pub use enrolment::{FOLDERS, Kind, enrol, read_socket_name};
pub use keyring::{Keyring, KeyringError, KeyringStatus, Unwrap, Unwrapped};
pub use recipients::{HostError, HostRecipients, IDENTITY_FILES, RECIPIENTS_FILE, is_set_up};

/// Where containers' volumes are, unless the operator names another folder.
pub const VOLUMES: &str = "/var/lib/cryptvmm/volumes";
