//! The device of the kernel module that keeps a master in the CPUs' debug registers.

use std::fs::File;
use std::io;
use std::io::ErrorKind::{NotFound, PermissionDenied};
use std::ops::Range;
use std::os::fd::{AsRawFd, IntoRawFd, OwnedFd};
use std::path::Path;
use std::sync::atomic::{AtomicI32, AtomicU32, Ordering::SeqCst};
use std::sync::{Arc, Once, Weak};

use parking_lot::Mutex;

use super::check;
use super::pathless::Family;
use crate::PAGE_SIZE;
use crate::error::{KEY_DEVICE, NoKeyDevice};

/// The `ioctl` on [`KEY_DEVICE`] that derives a key, which a sandbox must allow.
pub const KEY_DEVICE_IOCTL: u32 = 0xC050_C701;
/// The only other one, which has the module hold frames. A sandbox must allow it too.
pub const HOLD_IOCTL: u32 = 0xC020_C702;
/// The pages are given frames, and nobody needs them once this process has ended.
pub(super) const HOLD_OWN: u64 = 1;
/// The calling thread's saved registers are wiped once it has ended.
pub(super) const HOLD_THREAD: u64 = 2;

const NONE: i32 = -1;
static HANDED_IN: AtomicI32 = AtomicI32::new(NONE);
static OPENED: Mutex<Weak<File>> = Mutex::new(Weak::new());
static EPOCH: AtomicU32 = AtomicU32::new(0);

/// It changes when the module may no longer hold a thread's stack: the device is new, or a `fork`
/// has made the next write take another frame.
pub(super) fn epoch() -> u32 {
    EPOCH.load(SeqCst)
}

extern "C" fn begin_epoch() {
    EPOCH.fetch_add(1, SeqCst);
}

/// Whether the key module is loaded, and so whether this host's debug registers hold a master.
fn has_key_module() -> bool {
    // A jail has no /sys. Elsewhere that spares the kernel a search for a module of the family's name.
    let modules = Path::new("/sys/module");
    HANDED_IN.load(SeqCst) != NONE
        || OPENED.lock().strong_count() > 0
        || modules.join("cryptvmm_key").exists()
        || (!modules.exists() && Family::find().is_ok())
}

/// Opens [`KEY_DEVICE`]: by that path, or else as a process that may use `/dev/kvm`.
pub fn open_key_device() -> Result<File, NoKeyDevice> {
    File::open(KEY_DEVICE).or_else(|refusal| match refusal.kind() {
        NotFound if !has_key_module() => Err(NoKeyDevice::NotLoaded),
        NotFound | PermissionDenied => Family::find()
            .and_then(|family| family.open_device())
            .map_err(|_| NoKeyDevice::OutOfReach),
        _ => Err(NoKeyDevice::Failed(refusal)),
    })
}

/// Makes every CPU root of this process use `device`, an open [`KEY_DEVICE`], and never open it.
///
/// Without this, the thread that makes a memory opens the device, and the memory's threads must
/// share that thread's descriptors. With it, the CPU root needs no path and no privilege, and no
/// system call but `ioctl` with [`KEY_DEVICE_IOCTL`] and [`HOLD_IOCTL`]:
///
/// 1. Call [`open_key_device`], before any `chroot`, sandbox or change of user.
/// 2. Call this before the first memory or space is made. Only the descriptor's number is kept, so
///    it must be valid in the table of every thread that then makes, seals or opens anything.
/// 3. After a `fork`, if the child's pager has the device under another number, call this again
///    before that pager starts. Inherited roots then use the new descriptor. Keys depend on the
///    user who opened it, so pass on a copy (`SCM_RIGHTS`, `pidfd_getfd`), or have the same user
///    open another. With another user's, inherited pages fail authentication.
///
/// It takes no lock and makes no system call: neither `device` nor an earlier one is ever closed.
pub fn use_key_device(device: OwnedFd) {
    HANDED_IN.store(device.into_raw_fd(), SeqCst);
    begin_epoch();
}

/// `struct cryptvmm_key_request`
#[repr(C)]
#[derive(Default)]
struct Request {
    secret: [u8; 32],
    salt: [u8; 16],
    key: [u8; 32],
}

/// `struct cryptvmm_hold_request`
#[repr(C)]
struct HoldRequest {
    address: usize,
    pages: usize,
    flags: u64,
    room: usize,
}

/// A share in the process's one descriptor, which is closed with the last.
pub(crate) struct KeyDevice(Option<Arc<File>>);

impl KeyDevice {
    /// A device that has just answered.
    pub(crate) fn open() -> Result<Self, NoKeyDevice> {
        static FORKS: Once = Once::new();
        let tried = |device: Self| match device.derive(&[0; 32], &[0; 16]).and(device.room()) {
            Ok(_) => Ok(device),
            Err(cause) if cause.raw_os_error() == Some(libc::ENOTTY) => Err(NoKeyDevice::Outdated),
            Err(cause) => Err(NoKeyDevice::Failed(cause)),
        };
        if HANDED_IN.load(SeqCst) != NONE {
            return tried(Self(None));
        }
        // One whose master is lost stays so, but a new one gets a new master.
        let opened = OPENED.lock().upgrade();
        if let Some(Ok(device)) = opened.map(|file| tried(Self(Some(file)))) {
            return Ok(device);
        }
        let file = Arc::new(open_key_device()?);
        *OPENED.lock() = Arc::downgrade(&file);
        begin_epoch();
        FORKS.call_once(|| {
            // SAFETY: the handler only adds to a counter.
            unsafe { libc::pthread_atfork(None, Some(begin_epoch), Some(begin_epoch)) };
        });
        tried(Self(Some(file)))
    }

    /// The device that this process has already, if any.
    pub(super) fn current() -> Option<Self> {
        match HANDED_IN.load(SeqCst) {
            NONE => OPENED.lock().upgrade().map(|file| Self(Some(file))),
            _ => Some(Self(None)),
        }
    }

    fn descriptor(&self) -> i32 {
        match (HANDED_IN.load(SeqCst), &self.0) {
            (NONE, Some(file)) => file.as_raw_fd(),
            (handed_in, _) => handed_in,
        }
    }

    /// The most pages that the module would hold for this process.
    pub(super) fn room(&self) -> io::Result<usize> {
        self.hold(0..0, 0)
    }

    /// Has the module hold the frames behind these addresses, and returns the [room](Self::room).
    pub(super) fn hold(&self, addresses: Range<usize>, flags: u64) -> io::Result<usize> {
        let first = addresses.start / PAGE_SIZE;
        let mut request = HoldRequest {
            address: first * PAGE_SIZE,
            pages: addresses.end.div_ceil(PAGE_SIZE) - first,
            flags,
            room: 0,
        };
        loop {
            // SAFETY: the request has the module's layout. No frame changes while it is in use.
            let result =
                unsafe { libc::ioctl(self.descriptor(), HOLD_IOCTL.into(), &raw mut request) };
            match check(result) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                result => return result.map(|_| request.room),
            }
        }
    }

    /// It leaves the secret and the key on the stack.
    pub(crate) fn derive(&self, secret: &[u8; 32], salt: &[u8; 16]) -> io::Result<[u8; 32]> {
        let fd = self.descriptor();
        let mut request = Request::default();
        (request.secret, request.salt) = (*secret, *salt);
        // SAFETY: the call reads and writes only the request, which has the module's layout.
        check(unsafe { libc::ioctl(fd, KEY_DEVICE_IOCTL.into(), &raw mut request) })?;
        Ok(request.key)
    }
}
