//! The start and the end of the module's use, of sessions and of a login.

use cryptoki_sys::*;

use super::slot::{SLOT, check_slot, check_token};
use crate::Outcome;
use crate::sys::pointers::Out;
use crate::token::{any_token, token};

/// A child of `fork` calls it again.
pub fn initialize(arguments: Option<&CK_C_INITIALIZE_ARGS>) -> Outcome {
    arguments.map_or(Ok(()), check_locking)?;
    let (mut token, process) = (any_token(), std::process::id());
    if token.process.replace(process) == Some(process) {
        return Err(CKR_CRYPTOKI_ALREADY_INITIALIZED);
    }
    token.close_sessions(|_| true);
    Ok(())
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

pub fn finalize(is_reserved_null: bool) -> Outcome {
    let mut token = token()?;
    is_reserved_null.then_some(()).ok_or(CKR_ARGUMENTS_BAD)?;
    token.process = None;
    crate::client::close_all();
    Ok(())
}

pub fn open(slot: CK_SLOT_ID, flags: CK_FLAGS, to: Out<'_, CK_SESSION_HANDLE>) -> Outcome {
    check_token(slot)?;
    if flags & CKF_SERIAL_SESSION == 0 {
        return Err(CKR_SESSION_PARALLEL_NOT_SUPPORTED);
    }
    to.put(|| Ok(token()?.open_session(flags)))
}

pub fn close(session: CK_SESSION_HANDLE) -> Outcome {
    let mut token = token()?;
    token.session(session)?;
    token.close_sessions(|handle| handle == session);
    Ok(())
}

pub fn close_all(slot: CK_SLOT_ID) -> Outcome {
    check_slot(slot).map(|()| any_token().close_sessions(|_| true))
}

pub fn get_info(session: CK_SESSION_HANDLE, to: Out<'_, CK_SESSION_INFO>) -> Outcome {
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
    to.put(|| Ok(info))
}

/// Whoever can reach the socket may sign, so any PIN will do.
pub fn log_in(session: CK_SESSION_HANDLE, user: CK_USER_TYPE) -> Outcome {
    let mut token = token()?;
    token.session(session)?;
    match user {
        CKU_USER if std::mem::replace(&mut token.is_logged_in, true) => {
            Err(CKR_USER_ALREADY_LOGGED_IN)
        }
        CKU_USER | CKU_CONTEXT_SPECIFIC => Ok(()),
        _ => Err(CKR_USER_TYPE_INVALID),
    }
}

pub fn log_out(session: CK_SESSION_HANDLE) -> Outcome {
    let mut token = token()?;
    token.session(session)?;
    let was_logged_in = std::mem::take(&mut token.is_logged_in);
    was_logged_in.then_some(()).ok_or(CKR_USER_NOT_LOGGED_IN)
}
