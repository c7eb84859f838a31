//! The counters of an encrypted memory.

use serde::{Deserialize, Serialize};

/// A reading of the counters. The first four are taken at one instant.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Stats {
    /// The size of Clear: the most frames that may hold plaintext.
    pub pages: usize,
    /// Frames that hold plaintext now: mapped, in transit or lent as buffers.
    pub resident: usize,
    /// The highest `resident` since the start or the last resize.
    pub peak: usize,
    /// Frames that the memory owns, wiped or not, the whole bounce reserve included.
    pub frames: usize,
    /// The smallest size that Clear may take by itself.
    pub least_pages: usize,
    /// The largest. Both are `pages` if the size is fixed.
    pub most_pages: usize,
    /// Pages that exist only as ciphertext.
    pub crypt: usize,
    /// Pages of public files, which are plaintext outside Clear.
    pub public: usize,
    /// Section keys that are in RAM.
    pub warm_keys: usize,
    /// Pages in Crypt that the warm keys open.
    pub exposed: usize,
    /// Pages in Crypt in the [sections for keys](crate::Config::key_sections).
    pub kept_keys: usize,
    /// Those of them that the warm keys open.
    pub exposed_keys: usize,
    /// Faults that brought a page into Clear.
    pub faults: u64,
    /// Pages brought in ahead of a fault.
    pub prefetched: u64,
    /// Those of them that the [`Recency`](crate::Recency) source then reported as used.
    pub prefetch_hits: u64,
    /// The time that the pager has spent on faults.
    pub fault_nanoseconds: u64,
    /// Pages taken out of Clear.
    pub evictions: u64,
    /// Reads and writes of a page outside Clear, through a bounce frame.
    pub bounced: u64,
    /// Uses of a page that the [`Recency`](crate::Recency) source reported.
    pub hits_seen: u64,
    /// Section keys that have been replaced.
    pub rekeys: u64,
    /// The size of all tables, keys, nonces and tags when every page is in use.
    pub metadata_bytes: usize,
    /// The memory was locked throughout this reading. Then `resident` counts only the buffers that
    /// stuck I/O has yet to return.
    pub is_locked: bool,
    /// Whether that lock has missed a thread, whose saved registers may hold a key.
    pub has_stuck_thread: bool,
}

/// What becomes of Clear's frames when the process cannot wipe them itself.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Custody {
    /// Who wipes them if it is killed.
    pub wiped_by: WipedBy,
    /// Whether the kernel has been kept from migrating any, which leaves a copy behind.
    pub held_in_place: bool,
}

/// Who wipes Clear after a SIGKILL.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum WipedBy {
    /// The key module, whatever else is killed. It wipes any key in use too.
    Module,
    /// A process of its own, which the OOM killer or a kill of the cgroup takes too.
    Wiper,
    /// Only a kernel that has `init_on_free=1`.
    #[default]
    Nobody,
}
