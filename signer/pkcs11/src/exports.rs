//! The C functions. Their callers vouch for every pointer, as PKCS#11 demands; references stand for
//! those to one value, which may be null.
#![allow(unsafe_code)]

use crate::abi::*;
use crate::objects::{self, Family, MECHANISMS};
use crate::token::{Signing, any_token, is_present, refresh, token};

const SLOT: Word = 0;
const NAME: &str = "cryptvmm";

struct Table(FunctionList);
// SAFETY: it holds only the addresses of functions, and never changes.
unsafe impl Sync for Table {}

/// Each function at its place in `CK_FUNCTION_LIST`.
macro_rules! table {
    ($($place:literal $function:ident),*) => {{
        let mut functions = [unsupported as *const (); 68];
        $(functions[$place] = $function as *const ();)*
        Table(FunctionList { version: VERSION, functions })
    }};
}

static TABLE: Table = table!(
    0 initialize, 1 finalize, 2 get_info, 3 C_GetFunctionList, 4 get_slot_list, 5 get_slot_info,
    6 get_token_info, 7 get_mechanism_list, 8 get_mechanism_info, 12 open_session, 13 close_session,
    14 close_all_sessions, 15 get_session_info, 18 log_in_or_out, 19 log_in_or_out,
    24 get_attribute_value, 26 find_objects_init, 27 find_objects, 28 find_objects_final,
    42 sign_init, 43 sign, 44 sign_update, 45 sign_final
);

fn run(body: impl FnOnce() -> Outcome) -> Word {
    body().err().unwrap_or(0)
}

fn put<T>(place: Option<&mut T>, value: T) -> Outcome {
    place.map(|place| *place = value).ok_or(CKR_ARGUMENTS_BAD)
}

fn check_slot(slot: Word) -> Outcome {
    drop(token()?);
    (slot == SLOT).then_some(()).ok_or(CKR_SLOT_ID_INVALID)
}

/// # Safety
/// `start` must be null, or valid for `len` values.
unsafe fn array<'a, T>(start: *const T, len: Word) -> Outcome<&'a [T]> {
    match (len, start.is_null()) {
        (0, _) => Ok(&[]),
        (_, true) => Err(CKR_ARGUMENTS_BAD),
        // SAFETY: the caller vouches for it.
        _ => Ok(unsafe { std::slice::from_raw_parts(start, len) }),
    }
}

/// PKCS#11's way of returning a list (5.2): with no array, only the length is told.
///
/// # Safety
/// `to` must be null, or have room for `len` values.
unsafe fn give<T: Copy>(values: &[T], to: *mut T, len: Option<&mut Word>) -> Outcome {
    let room = std::mem::replace(len.ok_or(CKR_ARGUMENTS_BAD)?, values.len());
    if to.is_null() {
        return Ok(());
    } else if room < values.len() {
        return Err(CKR_BUFFER_TOO_SMALL);
    }
    // SAFETY: the caller vouches for the room.
    unsafe { to.copy_from(values.as_ptr(), values.len()) };
    Ok(())
}

/// The module's one symbol.
#[unsafe(no_mangle)]
extern "C" fn C_GetFunctionList(list: Option<&mut *const FunctionList>) -> Word {
    run(|| put(list, &raw const TABLE.0))
}

/// C lets a caller pass arguments that are not read.
extern "C" fn unsupported() -> Word {
    CKR_FUNCTION_NOT_SUPPORTED
}

/// A child of `fork` calls it again.
extern "C" fn initialize() -> Word {
    let (mut token, process) = (any_token(), std::process::id());
    if token.process.replace(process) == Some(process) {
        return CKR_CRYPTOKI_ALREADY_INITIALIZED;
    }
    token.sessions.clear();
    0
}

extern "C" fn finalize() -> Word {
    crate::client::close_all();
    run(|| token().map(|mut token| token.process = None))
}

extern "C" fn get_info(info: Option<&mut Info>) -> Word {
    let value = Info {
        cryptoki_version: VERSION,
        manufacturer: padded(NAME),
        flags: 0,
        description: padded("The client of cryptvmm signer"),
        version: [1, 0],
    };
    run(|| put(info, value))
}

unsafe extern "C" fn get_slot_list(with_token: u8, to: *mut Word, len: Option<&mut Word>) -> Word {
    run(|| {
        let is_listed = refresh()? || with_token == 0;
        // SAFETY: as for all of this file.
        unsafe { give(&[SLOT][..is_listed.into()], to, len) }
    })
}

extern "C" fn get_slot_info(slot: Word, info: Option<&mut SlotInfo>) -> Word {
    const REMOVABLE: Word = 2;
    run(|| {
        check_slot(slot)?;
        let value = SlotInfo {
            description: padded("cryptvmm signer"),
            manufacturer: padded(NAME),
            flags: REMOVABLE | Word::from(is_present()?),
            versions: [1, 0, 1, 0],
        };
        put(info, value)
    })
}

extern "C" fn get_token_info(slot: Word, info: Option<&mut TokenInfo>) -> Word {
    const WRITE_PROTECTED_AND_INITIALIZED: Word = 0x402;
    let mut counts = [UNAVAILABLE; 10];
    // No limit to sessions, and no PIN.
    [0, 2, 4, 5].into_iter().for_each(|index| counts[index] = 0);
    let value = TokenInfo {
        label: padded(NAME),
        manufacturer: padded(NAME),
        model: padded("signer"),
        serial: padded("1"),
        flags: WRITE_PROTECTED_AND_INITIALIZED,
        counts,
        versions: [1, 0, 1, 0],
        time: padded(""),
    };
    run(|| {
        check_slot(slot)?;
        is_present()?.then_some(()).ok_or(CKR_TOKEN_NOT_PRESENT)?;
        put(info, value)
    })
}

unsafe extern "C" fn get_mechanism_list(slot: Word, to: *mut Word, len: Option<&mut Word>) -> Word {
    // SAFETY: as for all of this file.
    run(|| check_slot(slot).and_then(|()| unsafe { give(&MECHANISMS.map(|m| m.0), to, len) }))
}

extern "C" fn get_mechanism_info(slot: Word, number: Word, info: Option<&mut [Word; 3]>) -> Word {
    const HARDWARE_AND_SIGN: Word = 0x801;
    const PRIME_NAMED_UNCOMPRESSED: Word = 0x190_0000;
    run(|| {
        check_slot(slot)?;
        match objects::mechanism(number)?.0 {
            Family::Ecdsa => put(
                info,
                [256, 256, HARDWARE_AND_SIGN | PRIME_NAMED_UNCOMPRESSED],
            ),
            _ => put(info, [2048, 4096, HARDWARE_AND_SIGN]),
        }
    })
}

extern "C" fn open_session(
    slot: Word,
    flags: Word,
    _: Word,
    _: Word,
    to: Option<&mut Word>,
) -> Word {
    run(|| {
        check_slot(slot)?;
        is_present()?.then_some(()).ok_or(CKR_TOKEN_NOT_PRESENT)?;
        put(to, token()?.open_session(flags))
    })
}

extern "C" fn close_session(session: Word) -> Word {
    run(|| (token()?.sessions.remove(&session).map(drop)).ok_or(CKR_SESSION_HANDLE_INVALID))
}

extern "C" fn close_all_sessions(slot: Word) -> Word {
    run(|| check_slot(slot).map(|()| any_token().sessions.clear()))
}

extern "C" fn get_session_info(session: Word, info: Option<&mut [Word; 4]>) -> Word {
    const READ_WRITE: Word = 2;
    run(|| {
        let flags = token()?.session(session)?.flags;
        // The state is that of a user who has logged in.
        put(info, [SLOT, 1 | flags & READ_WRITE, flags, 0])
    })
}

/// Whoever can reach the socket may sign, so any PIN will do.
extern "C" fn log_in_or_out(session: Word) -> Word {
    run(|| token()?.session(session).map(drop))
}

unsafe extern "C" fn get_attribute_value(
    session: Word,
    object: Word,
    all: *mut Tagged,
    count: Word,
) -> Word {
    run(|| {
        let (mut token, mut outcome) = (token()?, Ok(()));
        token.session(session)?;
        let (key, is_private) = token.object(object).ok_or(CKR_OBJECT_HANDLE_INVALID)?;
        for index in 0..count {
            // SAFETY: as for all of this file.
            unsafe {
                let wanted = all
                    .as_mut()
                    .map(|_| &mut *all.add(index))
                    .ok_or(CKR_ARGUMENTS_BAD)?;
                let value = objects::attribute(key, is_private, wanted.kind);
                if let Err(code) = value.and_then(|v| give(&v, wanted.value, Some(&mut wanted.len)))
                {
                    (wanted.len, outcome) = (UNAVAILABLE, Err(code));
                }
            }
        }
        outcome
    })
}

unsafe extern "C" fn find_objects_init(
    session: Word,
    template: *const Tagged,
    count: Word,
) -> Word {
    run(|| {
        // SAFETY: as for all of this file.
        let template = unsafe {
            let pair = |one: &Tagged| Ok((one.kind, array(one.value, one.len)?));
            (array(template, count)?.iter().map(pair)).collect::<Outcome<Vec<_>>>()?
        };
        let mut token = token()?;
        let found = token.find(&template);
        match &mut token.session(session)?.found {
            Some(_) => Err(CKR_OPERATION_ACTIVE),
            none => put(Some(none), Some(found)),
        }
    })
}

unsafe extern "C" fn find_objects(
    session: Word,
    to: *mut Word,
    room: Word,
    len: Option<&mut Word>,
) -> Word {
    run(|| {
        let mut token = token()?;
        let left = (token.session(session)?.found.as_mut()).ok_or(CKR_OPERATION_NOT_INITIALIZED)?;
        let len = len.filter(|_| !to.is_null()).ok_or(CKR_ARGUMENTS_BAD)?;
        let next: Vec<_> = left.drain(..room.min(left.len())).collect();
        *len = room;
        // SAFETY: as for all of this file.
        unsafe { give(&next, to, Some(len)) }
    })
}

extern "C" fn find_objects_final(session: Word) -> Word {
    run(|| (token()?.session(session)?.found.take().map(drop)).ok_or(CKR_OPERATION_NOT_INITIALIZED))
}

unsafe extern "C" fn sign_init(session: Word, mechanism: Option<&Tagged>, key: Word) -> Word {
    run(|| {
        let (mut token, mechanism) = (token()?, mechanism.ok_or(CKR_ARGUMENTS_BAD)?);
        let key = token.object(key).filter(|&(_, is_private)| is_private);
        // SAFETY: as for all of this file.
        let parameters = unsafe { array(mechanism.value, mechanism.len) }?;
        let signing = Signing::new(
            key.ok_or(CKR_KEY_HANDLE_INVALID)?.0,
            mechanism.kind,
            parameters,
        )?;
        match &mut token.session(session)?.signing {
            Some(_) => Err(CKR_OPERATION_ACTIVE),
            none => put(Some(none), Some(signing)),
        }
    })
}

fn take_signing(session: Word) -> Outcome<Signing> {
    (token()?.session(session)?.signing.take()).ok_or(CKR_OPERATION_NOT_INITIALIZED)
}

fn put_back(session: Word, signing: Signing) -> Outcome {
    put(Some(&mut token()?.session(session)?.signing), Some(signing))
}

unsafe extern "C" fn sign(
    session: Word,
    data: *const u8,
    count: Word,
    to: *mut u8,
    len: Option<&mut Word>,
) -> Word {
    run(|| {
        let (signing, len) = (take_signing(session)?, len.ok_or(CKR_ARGUMENTS_BAD)?);
        let needed = signing.key.signature_len();
        // SAFETY: as for all of this file.
        unsafe {
            // A call that only learns the length leaves the operation as it is.
            if to.is_null() || *len < needed {
                put_back(session, signing)?;
                return give(&vec![0; needed], to, Some(len));
            }
            give(&signing.add(array(data, count)?)?.finish()?, to, Some(len))
        }
    })
}

unsafe extern "C" fn sign_update(session: Word, data: *const u8, count: Word) -> Word {
    // SAFETY: as for all of this file.
    let data = unsafe { array(data, count) };
    run(|| put_back(session, take_signing(session)?.add(data?)?))
}

unsafe extern "C" fn sign_final(session: Word, to: *mut u8, len: Option<&mut Word>) -> Word {
    // SAFETY: as for all of this file.
    unsafe { sign(session, std::ptr::null(), 0, to, len) }
}
