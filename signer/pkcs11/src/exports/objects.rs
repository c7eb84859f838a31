//! Finds objects, and reads their attributes.

use cryptoki_sys::*;

use crate::Outcome;
use crate::sys::pointers::{Room, Template};
use crate::token::{refresh, token};

pub fn get_attribute_value(
    session: CK_SESSION_HANDLE,
    object: CK_OBJECT_HANDLE,
    template: Template,
) -> Outcome {
    let mut token = token()?;
    token.session(session)?;
    let object = token.object(object).ok_or(CKR_OBJECT_HANDLE_INVALID)?;
    template.fill(|kind| object.attribute(kind))
}

/// Each search asks the signer, so a program that has run for months finds today's keys.
pub fn find_init(session: CK_SESSION_HANDLE, template: Template) -> Outcome {
    if token()?.session(session)?.found.is_some() {
        return Err(CKR_OPERATION_ACTIVE);
    }
    refresh()?;
    let mut token = token()?;
    token.session(session)?.found = Some(token.find(&template.read()?));
    Ok(())
}

pub fn find(session: CK_SESSION_HANDLE, room: Room<'_, CK_OBJECT_HANDLE>) -> Outcome {
    let mut token = token()?;
    let left = token.session(session)?.found.as_mut();
    let left = left.ok_or(CKR_OPERATION_NOT_INITIALIZED)?;
    let most = room.capacity()?.ok_or(CKR_ARGUMENTS_BAD)?;
    room.give(left.drain(..most.min(left.len())).as_slice())
}

pub fn find_final(session: CK_SESSION_HANDLE) -> Outcome {
    let search = token()?.session(session)?.found.take();
    search.map(drop).ok_or(CKR_OPERATION_NOT_INITIALIZED)
}
