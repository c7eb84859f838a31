//! All of the library's `unsafe` code.
#![allow(unsafe_code)]

use std::ptr::{from_ref, null_mut};
use std::sync::atomic::{AtomicPtr, Ordering::SeqCst};

/// Gives safe functions their names in C, and has the loader call one at the exit.
macro_rules! export {
    (at exit: $end:ident; $($name:ident($($own:ident: $kind:ty),*) -> $result:ty = $safe:ident;)*) => {
        #[allow(unsafe_code)]
        const _: () = {
            #[used]
            #[unsafe(link_section = ".fini_array")]
            static AT_EXIT: extern "C" fn() = $end;
            $(#[unsafe(no_mangle)]
            extern "C" fn $name($($own: $kind),*) -> $result {
                $safe($($own),*)
            })*
        };
    };
}
pub(crate) use export;

/// A value that is replaced without a lock, and never freed.
pub struct Leaked<T>(AtomicPtr<T>);

impl<T: Sync> Leaked<T> {
    pub const fn new() -> Self {
        Self(AtomicPtr::new(null_mut()))
    }

    pub fn get(&self) -> Option<&T> {
        // SAFETY: it is null, or was leaked.
        unsafe { self.0.load(SeqCst).as_ref() }
    }

    /// Drops `new` instead if the value is no longer the one from `before`.
    pub fn replace(&self, before: Option<&T>, new: T) -> Option<&T> {
        let before = before.map_or(null_mut(), |before| from_ref(before).cast_mut());
        let new = Box::into_raw(Box::new(new));
        if self.0.compare_exchange(before, new, SeqCst, SeqCst).is_ok() {
            return self.get();
        }
        // SAFETY: no other thread has seen it.
        drop(unsafe { Box::from_raw(new) });
        None
    }
}

pub fn flush_streams() {
    // SAFETY: null means every stream.
    unsafe { libc::fflush(null_mut()) };
}
