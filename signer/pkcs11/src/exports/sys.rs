//! The table of C functions. Each turns its caller's pointers into safe types.
#![allow(unsafe_code)]

use std::ffi::c_void;

use cryptoki_sys::*;

use super::{objects, session, signing, slot};
use crate::sys::pointers::{Array, Out, Room, Template, mechanism};

/// A C function with these arguments, which makes `call`.
macro_rules! export {
    (|$($name:tt: $type:ty),*| $call:expr) => {{
        #[allow(unused_unsafe, reason = "not every call has pointers")]
        unsafe extern "C" fn exported($($name: $type),*) -> CK_RV {
            // SAFETY: PKCS#11 has the caller vouch for every pointer, until the call returns.
            unsafe { $call }.err().unwrap_or(CKR_OK)
        }
        Some(exported)
    }};
}

type Session = CK_SESSION_HANDLE;
type Count = CK_ULONG;

static FUNCTIONS: CK_FUNCTION_LIST = CK_FUNCTION_LIST {
    version: slot::VERSION,
    C_Initialize: export!(|arguments: *mut c_void| {
        session::initialize(arguments.cast::<CK_C_INITIALIZE_ARGS>().as_ref())
    }),
    C_Finalize: export!(|reserved: *mut c_void| session::finalize(reserved.is_null())),
    C_GetInfo: export!(|to: *mut CK_INFO| slot::get_info(Out::new(to))),
    C_GetFunctionList: Some(C_GetFunctionList),
    C_GetSlotList: export!(
        |with_token: CK_BBOOL, to: *mut CK_SLOT_ID, len: *mut Count| {
            slot::get_slot_list(with_token, Room::new(to, len))
        }
    ),
    C_GetSlotInfo: export!(|id: CK_SLOT_ID, to: *mut CK_SLOT_INFO| {
        slot::get_slot_info(id, Out::new(to))
    }),
    C_GetTokenInfo: export!(|id: CK_SLOT_ID, to: *mut CK_TOKEN_INFO| {
        slot::get_token_info(id, Out::new(to))
    }),
    C_GetMechanismList: export!(
        |id: CK_SLOT_ID, to: *mut CK_MECHANISM_TYPE, len: *mut Count| {
            slot::get_mechanism_list(id, Room::new(to, len))
        }
    ),
    C_GetMechanismInfo: export!(|id: CK_SLOT_ID,
                                 number: CK_MECHANISM_TYPE,
                                 to: *mut CK_MECHANISM_INFO| {
        slot::get_mechanism_info(id, number, Out::new(to))
    }),
    C_InitToken: Some(unsupported_4),
    C_InitPIN: Some(unsupported_3),
    C_SetPIN: Some(unsupported_5),
    C_OpenSession: export!(|id: CK_SLOT_ID,
                            flags: CK_FLAGS,
                            _data: *mut c_void,
                            _notify: CK_NOTIFY,
                            to: *mut Session| {
        session::open(id, flags, Out::new(to))
    }),
    C_CloseSession: export!(|id: Session| session::close(id)),
    C_CloseAllSessions: export!(|id: CK_SLOT_ID| session::close_all(id)),
    C_GetSessionInfo: export!(|id: Session, to: *mut CK_SESSION_INFO| {
        session::get_info(id, Out::new(to))
    }),
    C_GetOperationState: Some(unsupported_3),
    C_SetOperationState: Some(unsupported_5),
    C_Login: export!(
        |id: Session, user: CK_USER_TYPE, _pin: *mut u8, _len: Count| session::log_in(id, user)
    ),
    C_Logout: export!(|id: Session| session::log_out(id)),
    C_CreateObject: Some(unsupported_4),
    C_CopyObject: Some(unsupported_5),
    C_DestroyObject: Some(unsupported_2),
    C_GetObjectSize: Some(unsupported_3),
    C_GetAttributeValue: export!(|id: Session,
                                  object: CK_OBJECT_HANDLE,
                                  all: *mut CK_ATTRIBUTE,
                                  count: Count| {
        objects::get_attribute_value(id, object, Template::new(all, count))
    }),
    C_SetAttributeValue: Some(unsupported_4),
    C_FindObjectsInit: export!(|id: Session, all: *mut CK_ATTRIBUTE, count: Count| {
        objects::find_init(id, Template::new(all, count))
    }),
    C_FindObjects: export!(|id: Session,
                            to: *mut CK_OBJECT_HANDLE,
                            most: Count,
                            len: *mut Count| {
        objects::find(id, Room::of(to, most, len))
    }),
    C_FindObjectsFinal: export!(|id: Session| objects::find_final(id)),
    C_EncryptInit: Some(unsupported_3),
    C_Encrypt: Some(unsupported_5),
    C_EncryptUpdate: Some(unsupported_5),
    C_EncryptFinal: Some(unsupported_3),
    C_DecryptInit: Some(unsupported_3),
    C_Decrypt: Some(unsupported_5),
    C_DecryptUpdate: Some(unsupported_5),
    C_DecryptFinal: Some(unsupported_3),
    C_DigestInit: Some(unsupported_2),
    C_Digest: Some(unsupported_5),
    C_DigestUpdate: Some(unsupported_3),
    C_DigestKey: Some(unsupported_2),
    C_DigestFinal: Some(unsupported_3),
    C_SignInit: export!(
        |id: Session, how: *mut CK_MECHANISM, key: CK_OBJECT_HANDLE| {
            signing::init(id, mechanism(how), key)
        }
    ),
    C_Sign: export!(
        |id: Session, data: *mut u8, count: Count, to: *mut u8, len: *mut Count| {
            signing::sign(id, Array::new(data, count), Room::new(to, len))
        }
    ),
    C_SignUpdate: export!(|id: Session, data: *mut u8, count: Count| {
        signing::update(id, Array::new(data, count))
    }),
    C_SignFinal: export!(|id: Session, to: *mut u8, len: *mut Count| {
        signing::finish(id, Room::new(to, len))
    }),
    C_SignRecoverInit: Some(unsupported_3),
    C_SignRecover: Some(unsupported_5),
    C_VerifyInit: Some(unsupported_3),
    C_Verify: Some(unsupported_5),
    C_VerifyUpdate: Some(unsupported_3),
    C_VerifyFinal: Some(unsupported_3),
    C_VerifyRecoverInit: Some(unsupported_3),
    C_VerifyRecover: Some(unsupported_5),
    C_DigestEncryptUpdate: Some(unsupported_5),
    C_DecryptDigestUpdate: Some(unsupported_5),
    C_SignEncryptUpdate: Some(unsupported_5),
    C_DecryptVerifyUpdate: Some(unsupported_5),
    C_GenerateKey: Some(unsupported_5),
    C_GenerateKeyPair: Some(unsupported_8),
    C_WrapKey: Some(unsupported_6),
    C_UnwrapKey: Some(unsupported_8),
    C_DeriveKey: Some(unsupported_6),
    C_SeedRandom: Some(no_random),
    C_GenerateRandom: Some(no_random),
    C_GetFunctionStatus: Some(not_parallel),
    C_CancelFunction: Some(not_parallel),
    C_WaitForSlotEvent: Some(unsupported_3),
};

/// The module's one symbol.
#[unsafe(no_mangle)]
unsafe extern "C" fn C_GetFunctionList(list: *mut *mut CK_FUNCTION_LIST) -> CK_RV {
    // SAFETY: the caller vouches for the pointer, and may not write to the list.
    let list = unsafe { Out::new(list) };
    let put = list.put(|| Ok((&raw const FUNCTIONS).cast_mut()));
    put.err().unwrap_or(CKR_OK)
}

/// One for each number of arguments.
macro_rules! unsupported {
    ($($name:ident($($argument:ident),*);)*) => {$(
        extern "C" fn $name<$($argument),*>($(_: $argument),*) -> CK_RV {
            CKR_FUNCTION_NOT_SUPPORTED
        }
    )*};
}

unsupported! {
    unsupported_2(A, B);
    unsupported_3(A, B, C);
    unsupported_4(A, B, C, D);
    unsupported_5(A, B, C, D, E);
    unsupported_6(A, B, C, D, E, F);
    unsupported_8(A, B, C, D, E, F, G, H);
}

extern "C" fn no_random(_: CK_SESSION_HANDLE, _: *mut CK_BYTE, _: CK_ULONG) -> CK_RV {
    CKR_RANDOM_NO_RNG
}

extern "C" fn not_parallel(_: CK_SESSION_HANDLE) -> CK_RV {
    CKR_FUNCTION_NOT_PARALLEL
}
