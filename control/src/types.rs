//! The bodies of requests and replies.

use memory_backend::{Custody, EncryptedMemory, KeyRoot, Stats};
use serde::{Deserialize, Serialize};
use zeroize::Zeroizing;

use crate::body::{BodyError, read_body};
use crate::program::ProgramStatus;

/// The whole reply to `GET /clear`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Report {
    /// The counters that every memory has.
    #[serde(flatten)]
    pub clear: ClearStatus,
    /// Only a program has these.
    #[serde(flatten)]
    pub program: Option<ProgramStatus>,
}

/// The counters that every memory has.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ClearStatus {
    /// The size of Clear: the most frames that may hold plaintext.
    pub pages: usize,
    /// Frames that hold plaintext now.
    pub resident: usize,
    /// The highest `resident` since the start or the last resize.
    pub peak: usize,
    /// The smallest size that Clear may take by itself.
    #[serde(default)]
    pub least_pages: usize,
    /// The largest, which is the bound on plaintext. Both are `pages` if the size is fixed.
    #[serde(default)]
    pub most_pages: usize,
    /// Pages that exist only as ciphertext.
    pub crypt: usize,
    /// Pages of public files, which are plaintext outside Clear.
    #[serde(default)]
    pub public: usize,
    /// Faults that brought a page into Clear.
    pub faults: u64,
    /// Pages taken out of Clear.
    pub evictions: u64,
    /// Pages brought in ahead of a fault.
    pub prefetched: u64,
    /// Those of them that KVM's dirty log then showed in use.
    pub prefetch_hits: u64,
    /// The time that the pager has spent on faults.
    pub fault_nanoseconds: u64,
    /// Reads and writes of a page outside Clear, by devices and the loader.
    pub bounced: u64,
    /// Uses of a page that KVM's dirty log reported.
    pub hits_seen: u64,
    /// The size of the tables, keys, nonces and tags.
    pub metadata_bytes: usize,
    /// Where the root is. In memory, a flawless image gives every key and not just the warm ones.
    pub key_root: KeyRoot,
    /// What a kill, or the kernel's compaction, would leave of Clear.
    pub custody: Custody,
    /// Section keys that are in RAM.
    pub warm_keys: usize,
    /// Pages in Crypt that the warm keys open.
    pub exposed: usize,
    /// The keys of encrypted disks. Each is sealed in a section of its own.
    pub disk_keys: usize,
    /// Those of them that the warm keys open.
    pub exposed_disk_keys: usize,
    /// Whether the identity or passphrase file that opened those disks is still on the host.
    pub disk_key_file: bool,
    /// The shared folders and files of the host that the guest can write to, in plaintext.
    #[serde(default)]
    pub plaintext_folders: Vec<String>,
    /// Section keys that have been replaced.
    pub rekeys: u64,
    /// Whether a lock would be accepted.
    pub can_lock: bool,
    /// Whether it is locked now.
    pub locked: bool,
    /// Whether that lock has missed a thread, whose saved registers may hold a key.
    pub stuck_thread: bool,
}

impl Report {
    /// That of a memory in this process.
    pub fn of(memory: &EncryptedMemory) -> Self {
        let key_root = memory.protection().key_root.clone();
        Self::new(memory.stats(), key_root, memory.custody())
    }

    /// One with no program. Only its life cycle knows whether it can be locked.
    pub fn new(stats: Stats, key_root: KeyRoot, custody: Custody) -> Self {
        let clear = ClearStatus {
            pages: stats.pages,
            resident: stats.resident,
            peak: stats.peak,
            least_pages: stats.least_pages,
            most_pages: stats.most_pages,
            crypt: stats.crypt,
            public: stats.public,
            faults: stats.faults,
            evictions: stats.evictions,
            prefetched: stats.prefetched,
            prefetch_hits: stats.prefetch_hits,
            fault_nanoseconds: stats.fault_nanoseconds,
            bounced: stats.bounced,
            hits_seen: stats.hits_seen,
            metadata_bytes: stats.metadata_bytes,
            key_root,
            custody,
            warm_keys: stats.warm_keys,
            exposed: stats.exposed,
            disk_keys: stats.kept_keys,
            exposed_disk_keys: stats.exposed_keys,
            disk_key_file: false,
            plaintext_folders: Vec::new(),
            rekeys: stats.rekeys,
            can_lock: false,
            locked: stats.is_locked,
            stuck_thread: stats.has_stuck_thread,
        };
        let program = None;
        Self { clear, program }
    }
}

/// The body of `PATCH /clear`.
#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Resize {
    pub(crate) pages: usize,
    /// With this, Clear follows the work, and `pages` is its least.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) most_pages: Option<usize>,
}

/// The body of `PUT /clear/actions`.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Action {
    pub(crate) action_type: ActionType,
    /// For `Unlock`: the key of the lock, in hexadecimal.
    key: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum ActionType {
    Seal,
    Rekey,
    Lock,
    Unlock,
    Ping,
    Wipe,
}

impl Action {
    pub(crate) fn parse(body: &[u8]) -> Result<Self, BodyError> {
        // Before the parser, whose errors quote values.
        if (body.windows(14)).any(|word| word.eq_ignore_ascii_case(b"AGE-SECRET-KEY")) {
            return Err(BodyError::Identity);
        }
        let action: Self = read_body(body)?;
        if action.key.is_some() && action.action_type != ActionType::Unlock {
            return Err(BodyError::NeedlessKey);
        }
        Ok(action)
    }

    pub(crate) fn key(&self) -> Result<Zeroizing<Vec<u8>>, BodyError> {
        let (text, mut key) = (self.key.as_deref(), Zeroizing::new(vec![0; 32]));
        hex::decode_to_slice(text.unwrap_or_default().trim(), &mut key)
            .map_err(|_| BodyError::Key)?;
        Ok(key)
    }
}

/// The reply to `GET /clear/lock`.
#[derive(Serialize, Deserialize)]
pub(crate) struct Lock {
    pub(crate) wrapped_key: String,
}

/// The body of every error, as in Firecracker.
#[derive(Serialize, Deserialize)]
pub(crate) struct Fault {
    pub(crate) fault_message: String,
}

/// Reads `body` as each route would, and checks what is accepted against a plain JSON parser.
#[cfg(feature = "fuzzing")]
pub fn fuzz_body(body: &[u8]) {
    let plain = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body);
    let plain = || serde_json::from_slice::<serde_json::Value>(plain).expect("it is JSON");
    if let Ok(resize) = read_body::<Resize>(body) {
        assert_eq!(plain()["pages"], resize.pages);
        assert_eq!(plain()["most_pages"], serde_json::json!(resize.most_pages));
    }
    if let Ok(action) = Action::parse(body) {
        assert_eq!(
            plain()["action_type"],
            serde_json::json!(action.action_type)
        );
        assert!(action.key().ok().is_none_or(|key| key.len() == 32));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_damaged_body_is_refused_or_read_as_json_reads_it() {
        let mut rng = fastrand::Rng::with_seed(9);
        let mut accepted = 0;
        for _ in 0..20_000 {
            let mut body = br#"{"pages": 1024}"#.to_vec();
            for _ in 0..rng.u8(1..3) {
                let byte = *rng.choice(b"{}[]\":,-.e09 \r\n\xff").unwrap();
                body.insert(rng.usize(..=body.len()), byte);
            }
            if let Ok(Resize { pages, .. }) = read_body(&body) {
                let value: serde_json::Value = serde_json::from_slice(&body).unwrap();
                assert_eq!(value, serde_json::json!({ "pages": pages }));
                accepted += 1;
            }
        }
        assert!(accepted > 100);
    }
}
