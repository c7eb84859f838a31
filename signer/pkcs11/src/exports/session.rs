//! The start and the end of the module's use, of sessions and of a login.

use std::ffi::c_void;

use cryptoki_sys::*;

use super::pointers::put;
use super::run;
use super::slot::{SLOT, check_slot, check_token};
use crate::Outcome;
use crate::token::{any_token, token};

/// A child of `fork` calls it again.
pub unsafe extern "C" fn initialize(arguments: *mut c_void) -> CK_RV {
    // SAFETY: the caller vouches for the pointer.
    let arguments = unsafe { arguments.cast::<CK_C_INITIALIZE_ARGS>().as_ref() };
    run(|| {
        arguments.map_or(Ok(()), check_locking)?;
        let (mut token, process) = (any_token(), std::process::id());
        if token.process.replace(process) == Some(process) {
            return Err(CKR_CRYPTOKI_ALREADY_INITIALIZED);
        }
        token.close_sessions(|_| true);
        Ok(())
    })
}

/// The module uses the system's locks even for a caller that offers only its own. PKCS#11 would have
/// it refuse that caller, but any threads that Linux has can share them.
fn check_locking(arguments: &CK_C_INITIALIZE_ARGS) -> Outcome {
    let given = [
        arguments.CreateMutex.is_some(),
        arguments.DestroyMutex.is_some(),
        arguments.LockMutex.is_some(),
        arguments.UnlockMutex.is_some(),
    ];
    match given {
        _ if !arguments.pReserved.is_null() => Err(CKR_ARGUMENTS_BAD),
        [true, true, true, true] | [false, false, false, false] => Ok(()),
        _ => Err(CKR_ARGUMENTS_BAD),
    }
}

pub extern "C" fn finalize(reserved: *mut c_void) -> CK_RV {
    run(|| {
        let mut token = token()?;
        reserved.is_null().then_some(()).ok_or(CKR_ARGUMENTS_BAD)?;
        token.process = None;
        crate::client::close_all();
        Ok(())
    })
}

pub unsafe extern "C" fn open(
    slot: CK_SLOT_ID,
    flags: CK_FLAGS,
    _: *mut c_void,
    _: CK_NOTIFY,
    to: *mut CK_SESSION_HANDLE,
) -> CK_RV {
    run(|| {
        check_token(slot)?;
        if flags & CKF_SERIAL_SESSION == 0 {
            return Err(CKR_SESSION_PARALLEL_NOT_SUPPORTED);
        } else if to.is_null() {
            return Err(CKR_ARGUMENTS_BAD);
        }
        // SAFETY: the caller vouches for the pointer.
        unsafe { put(to, token()?.open_session(flags)) }
    })
}

pub extern "C" fn close(session: CK_SESSION_HANDLE) -> CK_RV {
    run(|| {
        let mut token = token()?;
        token.session(session)?;
        token.close_sessions(|handle| handle == session);
        Ok(())
    })
}

pub extern "C" fn close_all(slot: CK_SLOT_ID) -> CK_RV {
    run(|| check_slot(slot).map(|()| any_token().close_sessions(|_| true)))
}

pub unsafe extern "C" fn get_info(session: CK_SESSION_HANDLE, to: *mut CK_SESSION_INFO) -> CK_RV {
    run(|| {
        let mut token = token()?;
        let flags = token.session(session)?.flags;
        let info = CK_SESSION_INFO {
            slotID: SLOT,
            state: match (flags & CKF_RW_SESSION != 0, token.is_logged_in) {
                (false, false) => CKS_RO_PUBLIC_SESSION,
                (false, true) => CKS_RO_USER_FUNCTIONS,
                (true, false) => CKS_RW_PUBLIC_SESSION,
                (true, true) => CKS_RW_USER_FUNCTIONS,
            },
            flags,
            ulDeviceError: 0,
        };
        // SAFETY: the caller vouches for the pointer.
        unsafe { put(to, info) }
    })
}

/// Whoever can reach the socket may sign, so any PIN will do.
pub extern "C" fn log_in(
    session: CK_SESSION_HANDLE,
    user: CK_USER_TYPE,
    _: *mut CK_UTF8CHAR,
    _: CK_ULONG,
) -> CK_RV {
    run(|| {
        let mut token = token()?;
        token.session(session)?;
        match user {
            CKU_USER if std::mem::replace(&mut token.is_logged_in, true) => {
                Err(CKR_USER_ALREADY_LOGGED_IN)
            }
            CKU_USER | CKU_CONTEXT_SPECIFIC => Ok(()),
            _ => Err(CKR_USER_TYPE_INVALID),
        }
    })
}

pub extern "C" fn log_out(session: CK_SESSION_HANDLE) -> CK_RV {
    run(|| {
        let mut token = token()?;
        token.session(session)?;
        let was_logged_in = std::mem::take(&mut token.is_logged_in);
        was_logged_in.then_some(()).ok_or(CKR_USER_NOT_LOGGED_IN)
    })
}
