//! Signs, at once or in parts. Any error but a buffer that is too small ends the operation.

use std::sync::Arc;

use cryptoki_sys::*;

use super::pointers::{array, give, size};
use super::run;
use crate::Outcome;
use crate::mechanisms::{Parameter, Signing};
use crate::objects::Part;
use crate::token::{refresh, token};

pub unsafe extern "C" fn init(
    session: CK_SESSION_HANDLE,
    mechanism: *mut CK_MECHANISM,
    key: CK_OBJECT_HANDLE,
) -> CK_RV {
    run(|| {
        if token()?.session(session)?.signing.is_some() {
            return Err(CKR_OPERATION_ACTIVE);
        }
        // SAFETY: the caller vouches for the mechanism, and for its parameter.
        let (number, parameter) = unsafe {
            let mechanism = mechanism.as_ref().ok_or(CKR_ARGUMENTS_BAD)?;
            (mechanism.mechanism, parameter_of(mechanism))
        };
        let is_gone = token()?.object(key).is_none();
        if is_gone {
            refresh()?;
        }
        let mut token = token()?;
        let key = token.object(key).ok_or(CKR_KEY_HANDLE_INVALID)?;
        let signing = match key.part {
            Part::PrivateKey => Signing::new(Arc::clone(&key.entry), number, &parameter)?,
            Part::PublicKey => return Err(CKR_KEY_FUNCTION_NOT_PERMITTED),
            Part::Certificate(_) => return Err(CKR_KEY_HANDLE_INVALID),
        };
        token.session(session)?.signing = Some(signing);
        Ok(())
    })
}

/// # Safety
/// The parameter must be null, or as long as is said.
unsafe fn parameter_of(mechanism: &CK_MECHANISM) -> Parameter {
    let (start, len) = (mechanism.pParameter, size(mechanism.ulParameterLen));
    // SAFETY: the caller vouches for the length, and any bytes make either structure.
    unsafe {
        match mechanism.mechanism {
            _ if start.is_null() || len == 0 => Parameter::None,
            CKM_EDDSA if len == size_of::<CK_EDDSA_PARAMS>() => {
                Parameter::Eddsa(start.cast::<CK_EDDSA_PARAMS>().read_unaligned())
            }
            _ if len == size_of::<CK_RSA_PKCS_PSS_PARAMS>() => {
                Parameter::Pss(start.cast::<CK_RSA_PKCS_PSS_PARAMS>().read_unaligned())
            }
            _ => Parameter::Other,
        }
    }
}

pub unsafe extern "C" fn sign(
    session: CK_SESSION_HANDLE,
    data: *mut CK_BYTE,
    count: CK_ULONG,
    to: *mut CK_BYTE,
    len: *mut CK_ULONG,
) -> CK_RV {
    run(|| {
        let signing = take(session)?;
        if signing.is_in_parts {
            return Err(CKR_OPERATION_ACTIVE);
        }
        // SAFETY: the caller vouches for the pointers.
        unsafe { conclude(session, signing, array(data, count)?, to, len) }
    })
}

pub unsafe extern "C" fn update(
    session: CK_SESSION_HANDLE,
    data: *mut CK_BYTE,
    count: CK_ULONG,
) -> CK_RV {
    // SAFETY: the caller vouches for the pointer.
    let data = unsafe { array(data, count) };
    run(|| put_back(session, take(session)?.add(data?)?))
}

pub unsafe extern "C" fn finish(
    session: CK_SESSION_HANDLE,
    to: *mut CK_BYTE,
    len: *mut CK_ULONG,
) -> CK_RV {
    // SAFETY: the caller vouches for the pointers.
    run(|| unsafe { conclude(session, take(session)?, &[], to, len) })
}

/// A call that only learns the length leaves the operation as it is.
///
/// # Safety
/// As for [`give`].
unsafe fn conclude(
    session: CK_SESSION_HANDLE,
    signing: Signing,
    data: &[u8],
    to: *mut CK_BYTE,
    len: *mut CK_ULONG,
) -> Outcome {
    let needed = signing.signature_len();
    // SAFETY: the caller vouches for the pointers.
    unsafe {
        len.as_ref().ok_or(CKR_ARGUMENTS_BAD)?;
        if to.is_null() || size(*len) < needed {
            put_back(session, signing)?;
            return give(&vec![0; needed], to, len);
        }
        give(&signing.add(data)?.finish()?, to, len)
    }
}

fn take(session: CK_SESSION_HANDLE) -> Outcome<Signing> {
    let signing = token()?.session(session)?.signing.take();
    signing.ok_or(CKR_OPERATION_NOT_INITIALIZED)
}

fn put_back(session: CK_SESSION_HANDLE, signing: Signing) -> Outcome {
    token()?.session(session)?.signing = Some(signing);
    Ok(())
}
