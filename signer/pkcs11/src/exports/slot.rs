//! Tells of the module, its one slot and the token in it.

use cryptoki_sys::*;

use crate::sys::pointers::{Out, Room};
use crate::token::{is_present, refresh, token};
use crate::{Outcome, mechanisms};

pub const VERSION: CK_VERSION = CK_VERSION {
    major: 2,
    minor: 40,
};
pub const SLOT: CK_SLOT_ID = 0;
const NAME: &str = "cryptvmm";
const OWN_VERSION: CK_VERSION = CK_VERSION { major: 1, minor: 1 };

pub fn check_slot(slot: CK_SLOT_ID) -> Outcome {
    drop(token()?);
    (slot == SLOT).then_some(()).ok_or(CKR_SLOT_ID_INVALID)
}

pub fn check_token(slot: CK_SLOT_ID) -> Outcome {
    check_slot(slot)?;
    is_present()?.then_some(()).ok_or(CKR_TOKEN_NOT_PRESENT)
}

pub fn get_info(to: Out<'_, CK_INFO>) -> Outcome {
    drop(token()?);
    let info = CK_INFO {
        cryptokiVersion: VERSION,
        manufacturerID: padded(NAME),
        flags: 0,
        libraryDescription: padded("The client of cryptvmm signer"),
        libraryVersion: OWN_VERSION,
    };
    to.put(|| Ok(info))
}

pub fn get_slot_list(with_token: CK_BBOOL, room: Room<'_, CK_SLOT_ID>) -> Outcome {
    let is_listed = refresh()? || with_token == CK_FALSE;
    room.give(&[SLOT][..is_listed.into()])
}

pub fn get_slot_info(slot: CK_SLOT_ID, to: Out<'_, CK_SLOT_INFO>) -> Outcome {
    check_slot(slot)?;
    let present = if is_present()? { CKF_TOKEN_PRESENT } else { 0 };
    let info = CK_SLOT_INFO {
        slotDescription: padded("cryptvmm signer"),
        manufacturerID: padded(NAME),
        flags: CKF_REMOVABLE_DEVICE | present,
        hardwareVersion: OWN_VERSION,
        firmwareVersion: OWN_VERSION,
    };
    to.put(|| Ok(info))
}

pub fn get_token_info(slot: CK_SLOT_ID, to: Out<'_, CK_TOKEN_INFO>) -> Outcome {
    check_token(slot)?;
    let token = token()?;
    let info = CK_TOKEN_INFO {
        label: padded(NAME),
        manufacturerID: padded(NAME),
        model: padded("signer"),
        serialNumber: padded("1"),
        // A write-protected token would have to refuse the read-write sessions in which many
        // clients sign.
        flags: CKF_TOKEN_INITIALIZED | CKF_USER_PIN_INITIALIZED,
        ulMaxSessionCount: CK_EFFECTIVELY_INFINITE,
        ulSessionCount: token.count_sessions(0),
        ulMaxRwSessionCount: CK_EFFECTIVELY_INFINITE,
        ulRwSessionCount: token.count_sessions(CKF_RW_SESSION),
        ulMaxPinLen: 255,
        ulMinPinLen: 0,
        ulTotalPublicMemory: CK_UNAVAILABLE_INFORMATION,
        ulFreePublicMemory: CK_UNAVAILABLE_INFORMATION,
        ulTotalPrivateMemory: CK_UNAVAILABLE_INFORMATION,
        ulFreePrivateMemory: CK_UNAVAILABLE_INFORMATION,
        hardwareVersion: OWN_VERSION,
        firmwareVersion: OWN_VERSION,
        utcTime: padded(""),
    };
    to.put(|| Ok(info))
}

pub fn get_mechanism_list(slot: CK_SLOT_ID, room: Room<'_, CK_MECHANISM_TYPE>) -> Outcome {
    check_slot(slot)?;
    room.give(&Vec::from_iter(mechanisms::all()))
}

pub fn get_mechanism_info(
    slot: CK_SLOT_ID,
    number: CK_MECHANISM_TYPE,
    to: Out<'_, CK_MECHANISM_INFO>,
) -> Outcome {
    check_slot(slot)?;
    let info = mechanisms::info(number)?;
    to.put(|| Ok(info))
}

/// Text as the structures have it: filled up with spaces.
fn padded<const N: usize>(text: &str) -> [u8; N] {
    std::array::from_fn(|index| *text.as_bytes().get(index).unwrap_or(&b' '))
}
