//! The device of the kernel module that keeps a master in the CPUs' debug registers.
//!
//! A process has one descriptor of it. Once all of its memories are locked it can *leave* the
//! module, which may then lose its master or be replaced. The next use comes back.

use std::fs::File;
use std::io;
use std::io::ErrorKind::{NotFound, PermissionDenied, ResourceBusy};
use std::ops::Range;
use std::os::fd::{AsRawFd, IntoRawFd, OwnedFd};
use std::path::Path;
use std::sync::Once;
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU32, AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use parking_lot::Mutex;

use super::key_requests::{self, HOLD_NOTHING, WrappedKey};
use super::pathless::Family;
use super::{own, wait_until};
use crate::error::{KEY_DEVICE, NoKeyDevice};

const NONE: i32 = -1;
static DESCRIPTOR: AtomicI32 = AtomicI32::new(NONE);
static IS_HANDED_IN: AtomicBool = AtomicBool::new(false);
static HAS_LEFT: AtomicBool = AtomicBool::new(false);
static EPOCH: AtomicU32 = AtomicU32::new(0);
/// The memories that are not locked, whatever their root.
pub(crate) static UNLOCKED: AtomicUsize = AtomicUsize::new(0);
static STATE: Mutex<State> = Mutex::new(State {
    opened: None,
    shares: 0,
    for_keys: Vec::new(),
});

struct State {
    /// The device, if it was not handed in.
    opened: Option<File>,
    shares: usize,
    /// The addresses that are held for as long as they are mapped.
    for_keys: Vec<(Range<usize>, KeyDevice)>,
}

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
    DESCRIPTOR.load(SeqCst) != NONE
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
/// system call but `ioctl` with [`KEY_DEVICE_IOCTL`](super::key_requests::KEY_DEVICE_IOCTL) and
/// [`HOLD_IOCTL`](super::key_requests::HOLD_IOCTL):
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
    IS_HANDED_IN.store(true, SeqCst);
    DESCRIPTOR.store(device.into_raw_fd(), SeqCst);
    begin_epoch();
}

/// After [`leave_key_module`]: returns the device that was handed in, so that it can be closed.
/// The unlock then needs another, from any user.
pub fn take_back_key_device() -> Option<OwnedFd> {
    let _state = STATE.lock();
    let may_go = IS_HANDED_IN.load(SeqCst) && HAS_LEFT.load(SeqCst);
    let descriptor = may_go.then(|| DESCRIPTOR.swap(NONE, SeqCst))?;
    // SAFETY: `use_key_device` has left it open, and nothing else has its number now.
    (descriptor != NONE).then(|| unsafe { own(descriptor) }.ok().map(OwnedFd::from))?
}

/// Tells the key module that this process has no secret left, unless one of its memories is not
/// locked. The host can then sleep, and the module can be replaced if the device can be opened again.
///
/// Call it only after a lock that has left nothing, and while no memory is being made.
pub fn leave_key_module() {
    let state = &mut *STATE.lock();
    if UNLOCKED.load(SeqCst) == 0 && DESCRIPTOR.load(SeqCst) != NONE {
        give_up();
        if state.opened.is_some() && !IS_HANDED_IN.load(SeqCst) && open_key_device().is_ok() {
            state.close();
        }
    }
}

/// If it fails, the module still lists this process, and refuses to sleep.
fn give_up() {
    HAS_LEFT.store(true, SeqCst);
    wait_until(Duration::from_secs(1), || {
        let outcome = key_requests::hold(DESCRIPTOR.load(SeqCst), 0..0, HOLD_NOTHING);
        !outcome.is_err_and(|error| error.kind() == ResourceBusy)
    });
}

/// Undoes [`leave_key_module`], but for the frames of each memory.
pub(crate) fn come_back() -> Result<(), NoKeyDevice> {
    if !HAS_LEFT.load(SeqCst) {
        return Ok(());
    }
    let state = &mut *STATE.lock();
    match state.shares {
        0 => Ok(()),
        _ => state.connect(),
    }
}

/// Has the module, if there is one, hold the frames at `addresses` until [`forget_keys`]. Returns
/// whether it does.
pub(super) fn hold_keys(addresses: Range<usize>) -> bool {
    let device = KeyDevice::open().ok();
    let device = device.filter(|device| device.hold(addresses.clone(), 0).is_ok());
    let keep = |device| STATE.lock().for_keys.push((addresses, device));
    device.map(keep).is_some()
}

pub(super) fn forget_keys(start: usize) {
    let mut state = STATE.lock();
    let place = state.for_keys.iter().rposition(|it| it.0.start == start);
    let forgotten = place.map(|place| state.for_keys.swap_remove(place));
    // Its share takes the lock.
    drop(state);
    drop(forgotten);
}

impl State {
    fn connect(&mut self) -> Result<(), NoKeyDevice> {
        static FORKS: Once = Once::new();
        if DESCRIPTOR.load(SeqCst) == NONE {
            if IS_HANDED_IN.load(SeqCst) {
                return Err(NoKeyDevice::NotLoaded);
            }
            let device = open_key_device()?;
            key_requests::check_release(device.as_raw_fd())?;
            DESCRIPTOR.store(self.opened.insert(device).as_raw_fd(), SeqCst);
            begin_epoch();
            FORKS.call_once(|| {
                // SAFETY: the handler only adds to a counter.
                unsafe { libc::pthread_atfork(None, Some(begin_epoch), Some(begin_epoch)) };
            });
        } else if IS_HANDED_IN.load(SeqCst) {
            key_requests::check_release(DESCRIPTOR.load(SeqCst))?;
        }
        if HAS_LEFT.load(SeqCst) {
            for (addresses, _) in &self.for_keys {
                // After a `fork` some are no longer mapped.
                let _ = key_requests::hold(DESCRIPTOR.load(SeqCst), addresses.clone(), 0);
            }
            HAS_LEFT.store(false, SeqCst);
            begin_epoch();
        }
        Ok(())
    }

    fn close(&mut self) {
        if !IS_HANDED_IN.load(SeqCst) {
            DESCRIPTOR.store(NONE, SeqCst);
        }
        self.opened = None;
    }
}

/// A share in the process's one descriptor. With the last, the process leaves the module.
pub(crate) struct KeyDevice(());

impl KeyDevice {
    /// A device that has answered.
    pub(crate) fn open() -> Result<Self, NoKeyDevice> {
        let state = &mut *STATE.lock();
        state.connect()?;
        state.shares += 1;
        Ok(Self(()))
    }

    /// Has the module hold the frames behind these addresses, if this process is using it.
    pub(super) fn hold_if_in_use(addresses: Range<usize>, flags: u64) {
        let _state = STATE.lock();
        let descriptor = DESCRIPTOR.load(SeqCst);
        if descriptor != NONE && !HAS_LEFT.load(SeqCst) {
            let _ = key_requests::hold(descriptor, addresses, flags);
        }
    }

    fn descriptor(&self) -> io::Result<i32> {
        come_back().map_err(io::Error::other)?;
        Ok(DESCRIPTOR.load(SeqCst))
    }

    /// The most pages that the module would hold for this process.
    pub(super) fn room(&self) -> io::Result<usize> {
        self.hold(0..0, 0)
    }

    /// Has the module hold the frames behind these addresses, and returns the [room](Self::room).
    pub(super) fn hold(&self, addresses: Range<usize>, flags: u64) -> io::Result<usize> {
        key_requests::hold(self.descriptor()?, addresses, flags)
    }

    /// Wraps `key` if it names no master, and otherwise unwraps it. It leaves copies on the stack.
    pub(crate) fn apply_pad(&self, key: &mut WrappedKey) -> io::Result<()> {
        key_requests::apply_pad(self.descriptor()?, key)
    }

    /// A section's key. It leaves copies on the stack.
    pub(crate) fn derive(&self, key: &WrappedKey, salt: &[u8; 16]) -> io::Result<[u8; 32]> {
        key_requests::derive(self.descriptor()?, key, salt)
    }
}

impl Drop for KeyDevice {
    fn drop(&mut self) {
        let state = &mut *STATE.lock();
        state.shares -= 1;
        if state.shares == 0 && state.opened.is_some() {
            if !IS_HANDED_IN.load(SeqCst) {
                give_up();
            }
            state.close();
        }
    }
}
