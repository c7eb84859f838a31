//! The C functions. Their callers vouch for every pointer, as PKCS#11 demands.
#![allow(unsafe_code)]

mod objects;
mod pointers;
mod session;
mod signing;
mod slot;

use cryptoki_sys::*;

use crate::Outcome;

const VERSION: CK_VERSION = CK_VERSION {
    major: 2,
    minor: 40,
};

static FUNCTIONS: CK_FUNCTION_LIST = CK_FUNCTION_LIST {
    version: VERSION,
    C_Initialize: Some(session::initialize),
    C_Finalize: Some(session::finalize),
    C_GetInfo: Some(slot::get_info),
    C_GetFunctionList: Some(C_GetFunctionList),
    C_GetSlotList: Some(slot::get_slot_list),
    C_GetSlotInfo: Some(slot::get_slot_info),
    C_GetTokenInfo: Some(slot::get_token_info),
    C_GetMechanismList: Some(slot::get_mechanism_list),
    C_GetMechanismInfo: Some(slot::get_mechanism_info),
    C_InitToken: Some(unsupported_4),
    C_InitPIN: Some(unsupported_3),
    C_SetPIN: Some(unsupported_5),
    C_OpenSession: Some(session::open),
    C_CloseSession: Some(session::close),
    C_CloseAllSessions: Some(session::close_all),
    C_GetSessionInfo: Some(session::get_info),
    C_GetOperationState: Some(unsupported_3),
    C_SetOperationState: Some(unsupported_5),
    C_Login: Some(session::log_in),
    C_Logout: Some(session::log_out),
    C_CreateObject: Some(unsupported_4),
    C_CopyObject: Some(unsupported_5),
    C_DestroyObject: Some(unsupported_2),
    C_GetObjectSize: Some(unsupported_3),
    C_GetAttributeValue: Some(objects::get_attribute_value),
    C_SetAttributeValue: Some(unsupported_4),
    C_FindObjectsInit: Some(objects::find_init),
    C_FindObjects: Some(objects::find),
    C_FindObjectsFinal: Some(objects::find_final),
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
    C_SignInit: Some(signing::init),
    C_Sign: Some(signing::sign),
    C_SignUpdate: Some(signing::update),
    C_SignFinal: Some(signing::finish),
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
    run(|| unsafe { pointers::put(list, (&raw const FUNCTIONS).cast_mut()) })
}

fn run(body: impl FnOnce() -> Outcome) -> CK_RV {
    body().err().unwrap_or(CKR_OK)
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
