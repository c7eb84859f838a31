//! Signs, at once or in parts. Any error but a buffer that is too small ends the operation.

use std::sync::Arc;

use cryptoki_sys::*;

use crate::Outcome;
use crate::mechanisms::Signing;
use crate::objects::Part;
use crate::sys::pointers::{Array, Parameter, Room};
use crate::token::{refresh, token};

pub fn init(
    session: CK_SESSION_HANDLE,
    mechanism: Outcome<(CK_MECHANISM_TYPE, Parameter)>,
    key: CK_OBJECT_HANDLE,
) -> Outcome {
    if token()?.session(session)?.signing.is_some() {
        return Err(CKR_OPERATION_ACTIVE);
    }
    let (number, parameter) = mechanism?;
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
}

pub fn sign(session: CK_SESSION_HANDLE, data: Array<u8>, room: Room<'_, u8>) -> Outcome {
    let signing = take(session)?;
    if signing.is_in_parts {
        return Err(CKR_OPERATION_ACTIVE);
    }
    data.read()?;
    conclude(session, signing, room, |signing| signing.add(data.read()?))
}

pub fn update(session: CK_SESSION_HANDLE, data: Array<u8>) -> Outcome {
    put_back(session, take(session)?.add(data.read()?)?)
}

pub fn finish(session: CK_SESSION_HANDLE, room: Room<'_, u8>) -> Outcome {
    conclude(session, take(session)?, room, Ok)
}

/// A call that only learns the length leaves the operation as it is.
fn conclude(
    session: CK_SESSION_HANDLE,
    signing: Signing,
    room: Room<'_, u8>,
    add_the_rest: impl FnOnce(Signing) -> Outcome<Signing>,
) -> Outcome {
    let needed = signing.signature_len();
    if room.capacity()?.is_none_or(|capacity| capacity < needed) {
        put_back(session, signing)?;
        return room.give(&vec![0; needed]);
    }
    room.give(&add_the_rest(signing)?.finish()?)
}

fn take(session: CK_SESSION_HANDLE) -> Outcome<Signing> {
    let signing = token()?.session(session)?.signing.take();
    signing.ok_or(CKR_OPERATION_NOT_INITIALIZED)
}

fn put_back(session: CK_SESSION_HANDLE, signing: Signing) -> Outcome {
    token()?.session(session)?.signing = Some(signing);
    Ok(())
}
