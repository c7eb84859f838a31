//! Counts each key's signatures.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use crate::wire::{Entry, KeyKind};

/// What a key is, and how it has been used. Times are in seconds since 1970.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct KeyStatus {
    /// Its label, or the one that it had.
    pub label: String,
    /// Its `CKA_ID`, in hexadecimal.
    pub id: String,
    /// Such as `rsa2048`, `rsa-pss2048`, `p256` or `ed25519`.
    #[serde(rename = "type")]
    pub kind: String,
    /// Whether its label has passed to another key.
    pub retired: bool,
    /// How many it has, its issuers' included.
    pub certificates: usize,
    /// When its own certificate expires.
    pub expires: Option<u64>,
    /// How many it has made.
    pub signatures: u64,
    /// How many it was asked for and did not make.
    pub refusals: u64,
    /// When it last signed.
    pub last_signed: Option<u64>,
}

#[derive(Default)]
pub(super) struct Usage {
    signatures: AtomicU64,
    refusals: AtomicU64,
    last_signed: AtomicU64,
}

impl Usage {
    pub(super) fn count(&self, has_signed: bool) {
        if has_signed {
            let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
            self.last_signed.store(now.as_secs(), Relaxed);
            self.signatures.fetch_add(1, Relaxed);
        } else {
            self.refusals.fetch_add(1, Relaxed);
        }
    }
}

impl KeyStatus {
    pub(super) fn new(entry: &Entry, usage: &Usage) -> Self {
        let bits = 8 * entry.key.value.len();
        Self {
            label: entry.key.label.clone(),
            id: hex::encode(&entry.key.id),
            kind: match entry.key.kind() {
                KeyKind::Rsa if entry.is_pss_only => format!("rsa-pss{bits}"),
                KeyKind::Rsa => format!("rsa{bits}"),
                KeyKind::P256 => "p256".into(),
                KeyKind::P384 => "p384".into(),
                KeyKind::Ed25519 => "ed25519".into(),
            },
            retired: entry.is_retired,
            certificates: entry.certificates.len(),
            expires: entry.certificates.first().map(|own| own.not_after),
            signatures: usage.signatures.load(Relaxed),
            refusals: usage.refusals.load(Relaxed),
            last_signed: Some(usage.last_signed.load(Relaxed)).filter(|&time| time > 0),
        }
    }
}
