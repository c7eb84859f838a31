//! All that threads use to wait for each other. The unit tests have twins of these, through which
//! the model checker decides who runs next.

#[cfg(test)]
pub(crate) mod checked;

#[cfg(test)]
pub(crate) use checked::{
    AtomicBool, AtomicU8, AtomicUsize, Condvar, Mutex, MutexGuard, sleep, wait_until,
};
#[cfg(not(test))]
pub(crate) use {
    super::wait_until,
    parking_lot::{Condvar, Mutex, MutexGuard},
    std::sync::atomic::{AtomicBool, AtomicU8, AtomicUsize},
    std::thread::sleep,
};
