//! The host as a whole: its identity, the keyring that holds that, and the actions that reach every
//! VM, container, program and signer at once. Those four are the host's *members*.
//!
//! ```text
//!   an operator's identity, or the passphrase
//!     '--opens--> the host's identity, on disk
//!                   |--its key for locks----> the key of each member's lock, during an unlock only
//!                   '--its keys for storage-> the keyring --> the keys of disks and snapshots
//! ```
//!
//! The keyring never has the key for locks, so no image of it opens a member that is locked.
#![forbid(unsafe_code)]

mod daemon;
mod error;
mod everything;
mod files;
mod handle;
mod identity;
mod members;
mod operators;
mod status;
mod store;
mod unlock;

pub use daemon::serve;
pub use error::Error;
pub use everything::{Outcome, lock, wipe};
pub use files::is_identity_lost;
pub use handle::{ping, reload};
pub use members::{Member, members};
pub use operators::{
    Operators, change_operators, create_identity, identity_for_a_trial, retire_identity,
    tell_members,
};
pub use status::{HostStatus, KeyringState, MemberStatus, status};
pub use unlock::{Challenge, Unlocking};
