//! Finds objects, and reads their attributes.

use cryptoki_sys::*;

use super::pointers::{array, give, put, size};
use super::run;
use crate::Outcome;
use crate::token::{refresh, token};

pub unsafe extern "C" fn get_attribute_value(
    session: CK_SESSION_HANDLE,
    object: CK_OBJECT_HANDLE,
    template: *mut CK_ATTRIBUTE,
    count: CK_ULONG,
) -> CK_RV {
    run(|| {
        let (mut token, mut outcome) = (token()?, Ok(()));
        token.session(session)?;
        let object = token.object(object).ok_or(CKR_OBJECT_HANDLE_INVALID)?;
        for index in 0..size(count) {
            // SAFETY: the caller vouches for the template, and for the room that it points to.
            unsafe {
                template.as_ref().ok_or(CKR_ARGUMENTS_BAD)?;
                let wanted = &mut *template.add(index);
                let (to, len) = (wanted.pValue.cast(), &raw mut wanted.ulValueLen);
                if let Err(code) = object
                    .attribute(wanted.type_)
                    .and_then(|value| give(&value, to, len))
                {
                    (wanted.ulValueLen, outcome) = (CK_UNAVAILABLE_INFORMATION, Err(code));
                }
            }
        }
        outcome
    })
}

/// Each search asks the signer, so a program that has run for months finds today's keys.
pub unsafe extern "C" fn find_init(
    session: CK_SESSION_HANDLE,
    template: *mut CK_ATTRIBUTE,
    count: CK_ULONG,
) -> CK_RV {
    run(|| {
        if token()?.session(session)?.found.is_some() {
            return Err(CKR_OPERATION_ACTIVE);
        }
        // SAFETY: the caller vouches for the template, and for the values that it points to.
        let template: Outcome<Vec<_>> = unsafe {
            let pair =
                |one: &CK_ATTRIBUTE| Ok((one.type_, array(one.pValue.cast(), one.ulValueLen)?));
            array(template, count)?.iter().map(pair).collect()
        };
        refresh()?;
        let mut token = token()?;
        token.session(session)?.found = Some(token.find(&template?));
        Ok(())
    })
}

pub unsafe extern "C" fn find(
    session: CK_SESSION_HANDLE,
    to: *mut CK_OBJECT_HANDLE,
    room: CK_ULONG,
    len: *mut CK_ULONG,
) -> CK_RV {
    run(|| {
        let mut token = token()?;
        let left = token.session(session)?.found.as_mut();
        let left = left.ok_or(CKR_OPERATION_NOT_INITIALIZED)?;
        if to.is_null() {
            return Err(CKR_ARGUMENTS_BAD);
        }
        // SAFETY: the caller vouches for the pointers.
        unsafe {
            put(len, room)?;
            let next = Vec::from_iter(left.drain(..size(room).min(left.len())));
            give(&next, to, len)
        }
    })
}

pub extern "C" fn find_final(session: CK_SESSION_HANDLE) -> CK_RV {
    run(|| {
        let search = token()?.session(session)?.found.take();
        search.map(drop).ok_or(CKR_OPERATION_NOT_INITIALIZED)
    })
}
