//! What can go wrong. No error carries a key or a byte of the memory.

use std::io;
use std::path::PathBuf;

use thiserror::Error;

/// The device of the CPU root.
pub const KEY_DEVICE: &str = "/dev/cryptvmm-key";

/// Why a memory could not be made.
#[derive(Debug, Error)]
pub enum SetupError {
    /// The size is zero, too large or not whole pages.
    #[error("{0} bytes is not a usable size: give a whole number of 4 KiB pages, below 8 TiB")]
    Size(usize),
    /// The snapshot to restore is of a memory of this many bytes.
    #[error("the snapshot is of a memory of another size: {0} bytes")]
    SnapshotSize(usize),
    /// Clear is below the floor.
    #[error(transparent)]
    Clear(#[from] ResizeError),
    /// This process may not handle page faults.
    #[error("cannot use userfaultfd: /dev/userfaultfd: {0}")]
    Userfaultfd(io::Error),
    /// The kernel's userfaultfd lacks what the way of paging needs.
    #[error("this kernel's userfaultfd is too old: it needs Linux {0} or later")]
    KernelTooOld(&'static str),
    /// The TPM cannot hold the root.
    #[error("cannot use the TPM {}: {cause}", path.display())]
    Tpm {
        /// The device or socket.
        path: PathBuf,
        /// What went wrong.
        cause: io::Error,
    },
    /// The CPU root was asked for, and cannot be had.
    #[error("cannot keep the root in the CPU: {0}")]
    CpuRoot(NoKeyDevice),
    /// The same, and no root was chosen.
    #[error(
        "cannot keep the root of the keys in the CPU: {0}\n\
         Or choose a weaker root, with --key-root or CRYPTVMM_KEY_ROOT:\n  \
         tpm     a cold boot gives Clear and up to 32 MiB; DMA or a crash dump can give everything\n  \
         memory  a flawless image of RAM gives everything"
    )]
    NoRoot(NoKeyDevice),
    /// The choice of a root cannot be read.
    #[error("{place}: {problem}")]
    Choice {
        /// The variable or the file.
        place: String,
        /// What is wrong with it.
        problem: String,
    },
    /// The arena's file cannot be made.
    #[error("arena file {}: {cause}", path.display())]
    ArenaFile {
        /// The file.
        path: PathBuf,
        /// What went wrong.
        cause: io::Error,
    },
    /// Plaintext could reach swap.
    #[error(
        "cannot lock memory, so plaintext could reach this host's swap: \
         the memlock limit must be at least {needed_kib} KiB"
    )]
    Memlock {
        /// The limit that would do, as `ulimit -l` takes it.
        needed_kib: usize,
    },
    /// The same for a whole process, whose size is not known beforehand.
    #[error(
        "cannot lock memory, so plaintext could reach this host's swap: \
         the memlock limit must be unlimited (ulimit -l unlimited)"
    )]
    MemlockLimited,
    /// Some other system call failed.
    #[error("cannot {action}: {cause}")]
    System {
        /// What was being done.
        action: &'static str,
        /// The kernel's answer.
        cause: io::Error,
    },
}

/// Why the key module's device cannot be used.
#[derive(Debug, Error)]
pub enum NoKeyDevice {
    /// There is no module.
    #[error("the key module is not loaded. Run, as root: cryptvmm setup")]
    NotLoaded,
    /// There is one, but not for this process.
    #[error(
        "this process can open neither {KEY_DEVICE} nor /dev/kvm, and needs one of them. \
         `cryptvmm doctor` prints the fix."
    )]
    OutOfReach,
    /// The module cannot hold frames.
    #[error("the key module is of another release. Replace it, as root: cryptvmm setup")]
    Outdated,
    /// Anything else.
    #[error("{KEY_DEVICE}: {0}")]
    Failed(io::Error),
}

impl SetupError {
    pub(crate) fn during(action: &'static str) -> impl Fn(io::Error) -> Self {
        move |cause| Self::System { action, cause }
    }
}

/// Why Clear cannot have the size asked for. It keeps the size it had.
#[derive(Debug, Error, PartialEq, Eq)]
pub enum ResizeError {
    /// The size is below [`min_clear_pages`](crate::min_clear_pages).
    #[error(
        "a Clear of {pages} pages is too small: one instruction can need more pages than that. \
         Use at least {min}."
    )]
    TooSmall {
        /// The size asked for.
        pages: usize,
        /// The smallest size allowed.
        min: usize,
    },
    /// The key module would not hold so many frames for this user.
    #[error(
        "a Clear of {pages} pages is too large: the key module will hold only {most} more for this \
         user. Raise the memlock limit (ulimit -l)."
    )]
    TooLarge {
        /// The size asked for.
        pages: usize,
        /// The largest size allowed.
        most: usize,
    },
    /// The kernel holds too many pages in place.
    #[error("cannot shrink Clear now: the kernel has pinned too many of its pages")]
    Pinned,
    /// The memory was locked while Clear shrank.
    #[error("the memory is locked")]
    Locked,
    /// The memory has been wiped.
    #[error("the memory has been wiped")]
    Wiped,
}

/// Why a read or write did not happen.
#[derive(Debug, Error, PartialEq, Eq)]
pub enum AccessError {
    /// The range is not inside the memory.
    #[error("{len} bytes at offset {offset:#x} lie outside the memory")]
    OutOfRange {
        /// The start of the range.
        offset: usize,
        /// Its length.
        len: usize,
    },
    /// The buffer would be longer than [`MAX_BUFFER`](crate::MAX_BUFFER).
    #[error("a buffer of {0} bytes is larger than the bounce reserve allows")]
    BufferTooLarge(usize),
    /// The memory is locked, or was while the buffer was out. Try again with a new buffer.
    #[error("the memory is locked")]
    Locked,
    /// The memory has been wiped.
    #[error("the memory has been wiped")]
    Wiped,
}

/// Why a seal, rekey, lock or unlock did not happen, in which case nothing is lost; or why a wipe
/// was not whole.
#[derive(Clone, Copy, Debug, Error, PartialEq, Eq)]
pub enum ActionError {
    /// The memory is locked.
    #[error("the memory is locked")]
    Locked,
    /// There is nothing to unlock.
    #[error("the memory is not locked")]
    NotLocked,
    /// The key is not this lock's.
    #[error("that is not the key of this lock")]
    WrongKey,
    /// The kernel holds pages in place.
    #[error("cannot empty Clear now: the kernel has pinned some of its pages")]
    Pinned,
    /// The kernel refused a small mapping.
    #[error("the host is out of memory")]
    NoMemory,
    /// An unlock has found no master for the memory's key.
    #[error(
        "the key module is not loaded, or this process cannot use it. `cryptvmm doctor` prints the \
         fix. Then unlock again."
    )]
    NoKeyModule,
    /// An unlock has found no TPM for it.
    #[error("the TPM does not take the memory's key. Unlock again once it works.")]
    NoTpm,
    /// A wipe has destroyed all that it could reach.
    #[error(
        "the wipe missed a thread that is stuck on a disk or a TPM, and may have a key on its stack"
    )]
    Stuck,
    /// A lock is in force, but has not reached one thread.
    #[error(
        "all is locked but a thread that does not answer, whose saved registers may hold a key until \
         it comes back"
    )]
    SavedRegisters,
    /// The memory has been wiped.
    #[error("the memory has been wiped")]
    Wiped,
}

impl From<AccessError> for ActionError {
    fn from(error: AccessError) -> Self {
        match error {
            AccessError::Locked => Self::Locked,
            _ => Self::Wiped,
        }
    }
}

/// Why the memory cannot go on. It is wiped and the process ends.
#[derive(Debug, Error)]
pub enum Fatal {
    /// A sealed page is not what was sealed.
    #[error("page {0:#x} failed authentication: its ciphertext was damaged, moved or replayed")]
    BadTag(usize),
    /// A page of a snapshot is not what was saved.
    #[error("page {0:#x} failed authentication: the snapshot's memory file is damaged")]
    BadSnapshot(usize),
    /// The file of a snapshot has been cut, or its disk is broken.
    #[error("cannot read a page from the snapshot's memory file: {0}")]
    SnapshotFile(io::Error),
    /// What a lock sealed is not what was sealed.
    #[error("the locked state failed authentication: it was damaged")]
    BadParcel,
    /// A cold key cannot be derived.
    #[error("the TPM no longer gives keys, perhaps because it was reset: {0}")]
    Tpm(io::Error),
    /// The same with the root in the CPU.
    #[error(
        "the CPU root no longer gives keys, perhaps because another hypervisor's guest \
         overwrote every CPU's debug registers: {0}"
    )]
    CpuRoot(io::Error),
    /// The disk under the arena is full or broken.
    #[error("the arena file's disk failed: {0}")]
    ArenaFile(io::Error),
    /// Code that serves the memory panicked.
    #[error("the pager panicked")]
    Panic,
    /// No frame can be freed for a fault.
    #[error("all of Clear is pinned for I/O, so no page can come in: use a larger Clear")]
    Pinned,
    /// A program's arena cannot grow.
    #[error("no room for more ciphertext: {0}. Raise the limit on address space, data or mappings")]
    Arena(SetupError),
    /// Two threads of a program raced.
    #[error("a thread read {0:#x} while another moved a mapping there, and may have seen zeros")]
    Race(usize),
    /// Keys or frames that were needed along the way could not be made.
    #[error(transparent)]
    Setup(#[from] SetupError),
    /// Something touched a slot of the pool that has no frame.
    #[error("a page fault at {0:#x} lies outside the encrypted memory")]
    StrayFault(usize),
    /// The cipher or the random number generator refused.
    #[error("the cryptographic library could not {0}")]
    Crypto(&'static str),
    /// A system call failed.
    #[error("the pager cannot {action}: {cause}")]
    System {
        /// What was being done.
        action: &'static str,
        /// The kernel's answer.
        cause: io::Error,
    },
}

impl Fatal {
    pub(crate) fn during(action: &'static str) -> impl Fn(io::Error) -> Self {
        move |cause| Self::System { action, cause }
    }
}
