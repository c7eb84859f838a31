//! The functions of libc that ours hide by name, and call, since a thread can be cancelled in them.

use std::ffi::CStr;

use nix::errno::Errno;

use super::raw::{as_libc, failure, int};

/// How a function gives its result.
#[derive(Clone, Copy)]
pub enum Returns {
    Size,
    Int,
    /// The error's number, or 0.
    Error,
}

impl Returns {
    /// Puts the kernel's `result` in this form.
    pub fn convert(self, result: isize) -> isize {
        match self {
            Self::Error => -result,
            _ => as_libc(result),
        }
    }
}

/// A call of such a function.
#[derive(Clone, Copy)]
pub struct Hidden {
    pub function: usize,
    pub arguments: [usize; 6],
    pub returns: Returns,
}

impl Hidden {
    /// Returns the result in the kernel's form.
    ///
    /// # Safety
    /// The function takes up to six words, and its conditions hold.
    pub unsafe fn call(self) -> isize {
        type Any = unsafe extern "C-unwind" fn(usize, usize, usize, usize, usize, usize) -> usize;
        let [a, b, c, d, e, f] = self.arguments;
        // SAFETY: the caller vouches for it.
        let result = unsafe { std::mem::transmute::<usize, Any>(self.function)(a, b, c, d, e, f) };
        let result = match self.returns {
            Returns::Size => result.cast_signed(),
            Returns::Int => int(result) as isize,
            Returns::Error => return failure(int(result)),
        };
        match result {
            -1 => failure(Errno::last_raw().max(1)),
            _ => result,
        }
    }
}

/// The address of the definition that ours hides, or 0. A look-up touches paged memory, waits for
/// any `dlopen`, and cannot be made in a signal's handler. So it is made once, early.
pub fn find(name: &CStr) -> usize {
    // SAFETY: the name is valid.
    unsafe { libc::dlsym(libc::RTLD_NEXT, name.as_ptr()) }.expose_provenance()
}
