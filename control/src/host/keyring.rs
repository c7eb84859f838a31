//! Asks the host's keyring for the key of a disk or a snapshot.

use std::io::ErrorKind::{ConnectionRefused, NotFound, PermissionDenied};
use std::time::Duration;

use memory_backend::{Secret, scrubbed_deeply};
use serde::{Deserialize, Serialize};

use crate::client::{Client, ClientError};
use crate::types::ClearStatus;
use crate::wrap::Identity;

const PATIENCE: Duration = Duration::from_secs(60);

/// The keyring's socket for those who may open disks: root, and the group `kvm`.
pub struct Keyring;

/// The reply to `GET /keyring`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct KeyringStatus {
    /// The memory that has its key, unless it is locked.
    pub memory: Option<ClearStatus>,
    /// The seconds until the dead man's lock, if the host has one.
    pub locks_in_seconds: Option<u64>,
}

/// The body of `POST /keyring/unwrap`.
#[derive(Serialize, Deserialize)]
pub struct Unwrap {
    /// A key, as an armoured age file.
    pub wrapped: String,
    /// The caller's, for this one reply. The kernel does not wipe a socket's buffers.
    pub recipient: String,
}

/// Its reply.
#[derive(Serialize, Deserialize)]
pub struct Unwrapped {
    /// The same key, wrapped to that recipient.
    pub wrapped: String,
}

/// Why the keyring gave nothing.
#[derive(Debug, thiserror::Error)]
pub enum KeyringError {
    /// It has no key, or is not running.
    #[error("this host is locked until `cryptvmm unlock`")]
    Locked,
    /// Its socket is not for this user.
    #[error("only root and the group kvm may use the host's keyring")]
    Forbidden,
    /// It has refused, or does not work.
    #[error("{0}")]
    Other(String),
}

impl From<ClientError> for KeyringError {
    fn from(error: ClientError) -> Self {
        match error {
            ClientError::Unreachable { cause, .. } => match cause.kind() {
                NotFound | ConnectionRefused => Self::Locked,
                PermissionDenied => Self::Forbidden,
                _ => Self::Other(format!("the host's keyring does not answer: {cause}")),
            },
            other => Self::Other(other.to_string()),
        }
    }
}

impl Keyring {
    /// Its path.
    pub const SOCKET: &str = "/run/cryptvmm-keyring/disks";

    /// It fails with [`KeyringError::Locked`] only if the keyring is not running.
    pub fn status() -> Result<KeyringStatus, KeyringError> {
        Ok(Client::new(Self::SOCKET).get("/keyring")?)
    }

    /// Fails on a host that is set up and locked.
    pub fn check_unlocked() -> Result<(), KeyringError> {
        match super::recipients::is_set_up() {
            true => Self::status()?.memory.map(drop).ok_or(KeyringError::Locked),
            false => Ok(()),
        }
    }

    /// Decrypts a key that is wrapped to the host.
    pub fn unwrap(wrapped: &str) -> Result<Secret, KeyringError> {
        scrubbed_deeply(|| {
            let (identity, recipient) = Identity::generate();
            let wrapped = wrapped.into();
            let body = serde_json::json!(Unwrap { wrapped, recipient }).to_string();
            let keyring = Client::new(Self::SOCKET);
            let reply = keyring.call_within("POST", "/keyring/unwrap", &body, Some(PATIENCE))?;
            let reply = serde_json::from_str::<Unwrapped>(&reply).ok();
            let key = reply.and_then(|reply| identity.unwrap(&reply.wrapped).ok());
            Ok(key.ok_or(ClientError::BadReply)?)
        })
    }
}
