//! A caller's pointers. Whoever makes one of these types vouches for them, so its use is safe.

use std::mem::MaybeUninit;

use cryptoki_sys::*;

use crate::Outcome;

/// A place for one result, which is an error only once there is a result to put there.
#[repr(transparent)]
pub struct Out<'call, T>(Option<&'call mut MaybeUninit<T>>);

impl<T> Out<'_, T> {
    /// # Safety
    /// `to` must be null, or valid for a write.
    pub unsafe fn new(to: *mut T) -> Self {
        // SAFETY: the caller vouches for it.
        Self(unsafe { to.cast::<MaybeUninit<T>>().as_mut() })
    }

    /// Calls `make` only if there is a place.
    pub fn put(self, make: impl FnOnce() -> Outcome<T>) -> Outcome {
        self.0.ok_or(CKR_ARGUMENTS_BAD)?.write(make()?);
        Ok(())
    }
}

/// A caller's values. It is no slice yet, since a result may be written over them.
pub struct Array<T>(*const T, usize);

impl<T> Array<T> {
    /// # Safety
    /// `start` must be null, or valid for `len` values.
    pub unsafe fn new(start: *const T, len: CK_ULONG) -> Self {
        Self(start, size(len))
    }

    pub fn read(&self) -> Outcome<&[T]> {
        match *self {
            Self(_, 0) => Ok(&[]),
            Self(start, _) if start.is_null() => Err(CKR_ARGUMENTS_BAD),
            // SAFETY: `new`'s caller vouched for it.
            Self(start, len) => Ok(unsafe { std::slice::from_raw_parts(start, len) }),
        }
    }
}

/// PKCS#11's way of returning a list (5.2): with no array, only the length is told.
pub struct Room<'call, T> {
    to: *mut T,
    capacity: usize,
    len: Out<'call, CK_ULONG>,
}

impl<T: Copy> Room<'_, T> {
    /// # Safety
    /// `len` must be null or valid, and `to` null or with room for that many values.
    pub unsafe fn new(to: *mut T, len: *mut CK_ULONG) -> Self {
        // SAFETY: the caller vouches for both. With no array, the length may not have been set.
        unsafe {
            let is_given = !to.is_null() && !len.is_null();
            Self::of(to, if is_given { *len } else { 0 }, len)
        }
    }

    /// # Safety
    /// `len` must be null or valid, and `to` null or with room for `capacity` values.
    pub unsafe fn of(to: *mut T, capacity: CK_ULONG, len: *mut CK_ULONG) -> Self {
        // SAFETY: the caller vouches for it.
        let (capacity, len) = (size(capacity), unsafe { Out::new(len) });
        Self { to, capacity, len }
    }

    /// How many values fit, if there is an array.
    pub fn capacity(&self) -> Outcome<Option<usize>> {
        self.len.0.as_ref().ok_or(CKR_ARGUMENTS_BAD)?;
        Ok((!self.to.is_null()).then_some(self.capacity))
    }

    pub fn give(self, values: &[T]) -> Outcome {
        let capacity = self.capacity()?;
        self.len.put(|| Ok(values.len() as CK_ULONG))?;
        match capacity {
            Some(capacity) if capacity < values.len() => return Err(CKR_BUFFER_TOO_SMALL),
            // SAFETY: it has room for them.
            Some(_) => unsafe { self.to.copy_from(values.as_ptr(), values.len()) },
            None => {}
        }
        Ok(())
    }
}

/// A list of attributes, each of which points to its value, or to room for one.
pub struct Template(Array<CK_ATTRIBUTE>);

impl Template {
    /// # Safety
    /// `start` must be null or have `count` attributes, each with a null value or one of its length.
    pub unsafe fn new(start: *mut CK_ATTRIBUTE, count: CK_ULONG) -> Self {
        Self(Array(start, size(count)))
    }

    pub fn read(&self) -> Outcome<Vec<(CK_ATTRIBUTE_TYPE, Vec<u8>)>> {
        let pair = |one: &CK_ATTRIBUTE| {
            let value = Array(one.pValue.cast::<u8>(), size(one.ulValueLen));
            Ok((one.type_, value.read()?.to_vec()))
        };
        self.0.read()?.iter().map(pair).collect()
    }

    /// Gives each attribute its value. One that fails is marked, and the others are still filled.
    pub fn fill(self, value_of: impl Fn(CK_ATTRIBUTE_TYPE) -> Outcome<Vec<u8>>) -> Outcome {
        let mut outcome = Ok(());
        for index in 0..self.0.read()?.len() {
            // SAFETY: `new`'s caller vouched for the attributes, and for the room that they point to.
            let (wanted, room) = unsafe {
                let wanted = self.0.0.cast_mut().add(index);
                let len = &raw mut (*wanted).ulValueLen;
                (wanted, Room::new((*wanted).pValue.cast(), len))
            };
            // SAFETY: the same.
            let kind = unsafe { (*wanted).type_ };
            if let Err(code) = value_of(kind).and_then(|value| room.give(&value)) {
                // SAFETY: the same.
                unsafe { (*wanted).ulValueLen = CK_UNAVAILABLE_INFORMATION };
                outcome = Err(code);
            }
        }
        outcome
    }
}

/// What comes with a mechanism's number.
pub enum Parameter {
    None,
    Pss(CK_RSA_PKCS_PSS_PARAMS),
    Eddsa(CK_EDDSA_PARAMS),
    Other,
}

/// # Safety
/// `mechanism` must be null or valid, and its parameter null or as long as is said.
pub unsafe fn mechanism(mechanism: *mut CK_MECHANISM) -> Outcome<(CK_MECHANISM_TYPE, Parameter)> {
    // SAFETY: the caller vouches for both, and any bytes make either structure.
    unsafe {
        let mechanism = mechanism.as_ref().ok_or(CKR_ARGUMENTS_BAD)?;
        let (start, len) = (mechanism.pParameter, size(mechanism.ulParameterLen));
        let parameter = match mechanism.mechanism {
            _ if start.is_null() || len == 0 => Parameter::None,
            CKM_EDDSA if len == size_of::<CK_EDDSA_PARAMS>() => {
                Parameter::Eddsa(start.cast::<CK_EDDSA_PARAMS>().read_unaligned())
            }
            _ if len == size_of::<CK_RSA_PKCS_PSS_PARAMS>() => {
                Parameter::Pss(start.cast::<CK_RSA_PKCS_PSS_PARAMS>().read_unaligned())
            }
            _ => Parameter::Other,
        };
        Ok((mechanism.mechanism, parameter))
    }
}

fn size(len: CK_ULONG) -> usize {
    len.try_into().unwrap_or(usize::MAX)
}
