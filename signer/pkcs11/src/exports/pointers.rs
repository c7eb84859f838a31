//! Reads and writes through a caller's pointers.

use cryptoki_sys::*;

use crate::Outcome;

/// # Safety
/// `to` must be null, or valid for a write.
pub unsafe fn put<T>(to: *mut T, value: T) -> Outcome {
    if to.is_null() {
        return Err(CKR_ARGUMENTS_BAD);
    }
    // SAFETY: the caller vouches for it.
    unsafe { to.write(value) };
    Ok(())
}

/// # Safety
/// `start` must be null, or valid for `len` values.
pub unsafe fn array<'a, T>(start: *const T, len: CK_ULONG) -> Outcome<&'a [T]> {
    match (size(len), start.is_null()) {
        (0, _) => Ok(&[]),
        (_, true) => Err(CKR_ARGUMENTS_BAD),
        // SAFETY: the caller vouches for it.
        (len, _) => Ok(unsafe { std::slice::from_raw_parts(start, len) }),
    }
}

/// PKCS#11's way of returning a list (5.2): with no array, only the length is told.
///
/// # Safety
/// `len` must be null or valid, and `to` null or with room for that many values.
pub unsafe fn give<T: Copy>(values: &[T], to: *mut T, len: *mut CK_ULONG) -> Outcome {
    // SAFETY: the caller vouches for both.
    unsafe {
        let is_too_small =
            !to.is_null() && len.as_ref().is_some_and(|&room| size(room) < values.len());
        put(len, values.len() as CK_ULONG)?;
        if is_too_small {
            return Err(CKR_BUFFER_TOO_SMALL);
        } else if !to.is_null() {
            to.copy_from(values.as_ptr(), values.len());
        }
    }
    Ok(())
}

pub fn size(len: CK_ULONG) -> usize {
    len.try_into().unwrap_or(usize::MAX)
}
