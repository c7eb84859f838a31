//! Calls the module's functions, and compares each answer with what PKCS#11 prescribes.
#![allow(unsafe_code)]

use std::ptr::null_mut;

use cryptoki_sys::*;
use integration::signer::{ED25519, P256, RSA};
use signer::Certificates;

use crate::support::{in_a_child, new_key, read, serve};

/// Calls a function of the module in the current folder.
macro_rules! call {
    ($name:ident($($argument:expr),*)) => {{
        let function = functions().$name.unwrap();
        #[allow(clippy::macro_metavars_in_unsafe)]
        // SAFETY: each test passes pointers that are null, or valid for what it says of them.
        let code = unsafe { function($($argument),*) };
        code
    }};
}

fn functions() -> &'static CK_FUNCTION_LIST {
    type Get = unsafe extern "C" fn(*mut *mut CK_FUNCTION_LIST) -> CK_RV;
    let mut list = null_mut();
    // SAFETY: it is our module, the symbol has that type, and the module is never unloaded.
    unsafe {
        let module = std::mem::ManuallyDrop::new(libloading::Library::new("./module.so").unwrap());
        assert_eq!(
            module.get::<Get>(b"C_GetFunctionList").unwrap()(&mut list),
            CKR_OK
        );
        &*list
    }
}

fn open() -> CK_SESSION_HANDLE {
    let mut session = 0;
    assert_eq!(
        call!(C_OpenSession(
            0,
            CKF_SERIAL_SESSION,
            null_mut(),
            None,
            &mut session
        )),
        CKR_OK
    );
    session
}

fn attribute(type_: CK_ATTRIBUTE_TYPE, value: &mut [u8]) -> CK_ATTRIBUTE {
    CK_ATTRIBUTE {
        type_,
        pValue: value.as_mut_ptr().cast(),
        ulValueLen: value.len() as CK_ULONG,
    }
}

/// One handle at a time.
fn find(class: CK_OBJECT_CLASS, kind: CK_ATTRIBUTE_TYPE, value: &[u8]) -> Vec<CK_OBJECT_HANDLE> {
    let (session, mut class, mut value) = (open(), class.to_ne_bytes(), value.to_vec());
    let mut template = [
        attribute(CKA_CLASS, &mut class),
        attribute(kind, &mut value),
    ];
    assert_eq!(
        call!(C_FindObjectsInit(session, template.as_mut_ptr(), 2)),
        CKR_OK
    );
    let next = || {
        let (mut handle, mut count) = (0, 7);
        assert_eq!(
            call!(C_FindObjects(session, &mut handle, 1, &mut count)),
            CKR_OK
        );
        (count == 1).then_some(handle)
    };
    std::iter::from_fn(next).collect()
}

fn private_key(label: &str) -> CK_OBJECT_HANDLE {
    let [handle] = find(CKO_PRIVATE_KEY, CKA_LABEL, label.as_bytes())[..] else {
        panic!("not one key {label}");
    };
    handle
}

fn value(object: CK_OBJECT_HANDLE, kind: CK_ATTRIBUTE_TYPE) -> Result<Vec<u8>, CK_RV> {
    let mut bytes = vec![0; 2000];
    let mut wanted = attribute(kind, &mut bytes);
    match call!(C_GetAttributeValue(open(), object, &mut wanted, 1)) {
        CKR_OK => Ok(bytes[..wanted.ulValueLen.try_into().unwrap()].into()),
        code => Err(code),
    }
}

fn start<P>(
    session: CK_SESSION_HANDLE,
    key: CK_OBJECT_HANDLE,
    mechanism: CK_MECHANISM_TYPE,
    mut parameter: P,
) -> CK_RV {
    let mut mechanism = CK_MECHANISM {
        mechanism,
        pParameter: (&raw mut parameter).cast(),
        ulParameterLen: size_of::<P>() as CK_ULONG,
    };
    call!(C_SignInit(session, &mut mechanism, key))
}

/// Signs `data`, into `room` bytes. Returns the code, and the length that is told.
fn sign(session: CK_SESSION_HANDLE, data: &[u8], mut room: CK_ULONG) -> (CK_RV, CK_ULONG) {
    let (start, len, mut out) = (data.as_ptr().cast_mut(), data.len() as CK_ULONG, [0; 512]);
    let to = if room == 0 {
        null_mut()
    } else {
        out.as_mut_ptr()
    };
    (call!(C_Sign(session, start, len, to, &mut room)), room)
}

#[test]
fn initialisation_sessions_and_logins() {
    in_a_child(|keyring| {
        extern "C" fn create(_: *mut CK_VOID_PTR) -> CK_RV {
            CKR_OK
        }
        extern "C" fn other(_: CK_VOID_PTR) -> CK_RV {
            CKR_OK
        }
        let mut slots = 0;
        assert_eq!(
            call!(C_GetInfo(&mut CK_INFO::default())),
            CKR_CRYPTOKI_NOT_INITIALIZED
        );
        assert_eq!(call!(C_Finalize(null_mut())), CKR_CRYPTOKI_NOT_INITIALIZED);
        let initialize =
            |mut arguments: CK_C_INITIALIZE_ARGS| call!(C_Initialize((&raw mut arguments).cast()));
        let some = CK_C_INITIALIZE_ARGS {
            CreateMutex: Some(create),
            ..Default::default()
        };
        let all = CK_C_INITIALIZE_ARGS {
            DestroyMutex: Some(other),
            LockMutex: Some(other),
            UnlockMutex: Some(other),
            ..some
        };
        let either = CK_C_INITIALIZE_ARGS {
            flags: CKF_OS_LOCKING_OK,
            ..all
        };
        let reserved = CK_C_INITIALIZE_ARGS {
            pReserved: (&raw mut slots).cast(),
            ..either
        };
        assert_eq!(
            [some, reserved, all, either].map(initialize),
            [
                CKR_ARGUMENTS_BAD,
                CKR_ARGUMENTS_BAD,
                CKR_OK,
                CKR_CRYPTOKI_ALREADY_INITIALIZED
            ]
        );

        let mut token = CK_TOKEN_INFO::default();
        assert_eq!(call!(C_GetTokenInfo(0, &mut token)), CKR_TOKEN_NOT_PRESENT);
        assert_eq!(
            (call!(C_GetSlotList(CK_TRUE, null_mut(), &mut slots)), slots),
            (CKR_OK, 0)
        );
        serve(&keyring, &[]);
        assert_eq!(
            (call!(C_GetSlotList(CK_TRUE, &mut 0, &mut slots)), slots),
            (CKR_BUFFER_TOO_SMALL, 1)
        );
        assert_eq!(call!(C_GetTokenInfo(1, &mut token)), CKR_SLOT_ID_INVALID);
        assert_eq!(call!(C_GetTokenInfo(0, null_mut())), CKR_ARGUMENTS_BAD);
        assert_eq!(
            call!(C_OpenSession(0, 0, null_mut(), None, &mut 0)),
            CKR_SESSION_PARALLEL_NOT_SUPPORTED
        );

        let state = |session| {
            let mut info = CK_SESSION_INFO::default();
            (call!(C_GetSessionInfo(session, &mut info)) == CKR_OK).then_some(info.state)
        };
        let [first, second] = [open(), open()];
        assert_eq!(
            (call!(C_GetTokenInfo(0, &mut token)), token.ulSessionCount),
            (CKR_OK, 2)
        );
        assert_eq!(call!(C_Logout(first)), CKR_USER_NOT_LOGGED_IN);
        assert_eq!(
            [first, second].map(|session| call!(C_Login(session, CKU_USER, null_mut(), 0))),
            [CKR_OK, CKR_USER_ALREADY_LOGGED_IN]
        );
        assert_eq!(call!(C_CloseSession(first)), CKR_OK);
        assert_eq!(
            [first, second].map(state),
            [None, Some(CKS_RO_USER_FUNCTIONS)]
        );
        assert_eq!(call!(C_CloseAllSessions(0)), CKR_OK);
        let third = open();
        assert_eq!(
            [second, third].map(state),
            [None, Some(CKS_RO_PUBLIC_SESSION)]
        );

        assert_eq!(call!(C_DestroyObject(third, 1)), CKR_FUNCTION_NOT_SUPPORTED);
        assert_eq!(call!(C_GenerateRandom(third, &mut 0, 1)), CKR_RANDOM_NO_RNG);
        assert_eq!(call!(C_CancelFunction(third)), CKR_FUNCTION_NOT_PARALLEL);
        assert_eq!(
            call!(C_Finalize((&raw mut slots).cast())),
            CKR_ARGUMENTS_BAD
        );
        assert_eq!(call!(C_Finalize(null_mut())), CKR_OK);
        assert_eq!(call!(C_CloseSession(third)), CKR_CRYPTOKI_NOT_INITIALIZED);
    });
}

#[test]
fn attributes_and_signing() {
    in_a_child(|keyring| {
        serve(&keyring, &[("rsa", RSA), ("ed", ED25519)]);
        assert_eq!(call!(C_Initialize(null_mut())), CKR_OK);
        let (session, rsa, ed) = (open(), private_key("rsa"), private_key("ed"));
        assert_eq!(
            call!(C_FindObjectsFinal(session)),
            CKR_OPERATION_NOT_INITIALIZED
        );
        assert_eq!(
            [(); 2].map(|()| call!(C_FindObjectsInit(session, null_mut(), 0))),
            [CKR_OK, CKR_OPERATION_ACTIVE]
        );

        // Every attribute of a template is answered, whichever of them fail.
        let kinds = [CKA_PRIME_1, CKA_EC_POINT, CKA_MODULUS, CKA_LABEL];
        let mut room = [[0; 8]; 4];
        let mut template = Vec::from_iter(
            kinds
                .into_iter()
                .zip(&mut room)
                .map(|(kind, room)| attribute(kind, room)),
        );
        assert_ne!(
            call!(C_GetAttributeValue(session, rsa, template.as_mut_ptr(), 4)),
            CKR_OK
        );
        let lengths = Vec::from_iter(template.iter().map(|one| one.ulValueLen));
        assert_eq!(
            lengths,
            [
                CK_UNAVAILABLE_INFORMATION,
                CK_UNAVAILABLE_INFORMATION,
                CK_UNAVAILABLE_INFORMATION,
                3
            ]
        );
        assert_eq!(value(rsa, CKA_PRIME_1), Err(CKR_ATTRIBUTE_SENSITIVE));
        assert_eq!(value(ed, CKA_VALUE), Err(CKR_ATTRIBUTE_SENSITIVE));
        assert_eq!(value(ed, CKA_MODULUS), Err(CKR_ATTRIBUTE_TYPE_INVALID));
        assert_eq!(value(99, CKA_LABEL), Err(CKR_OBJECT_HANDLE_INVALID));
        assert_eq!(
            value(ed, CKA_ALLOWED_MECHANISMS).unwrap(),
            CKM_EDDSA.to_ne_bytes()
        );
        keyring.sh("openssl pkey -in ed.pem -pubout -outform DER -out info");
        let info = read(&keyring, "info");
        assert_eq!(
            value(ed, CKA_EC_POINT).unwrap(),
            [&[4, 32], &info[12..]].concat()
        );
        assert_eq!(value(ed, CKA_PUBLIC_KEY_INFO).unwrap(), info);

        let public = find(CKO_PUBLIC_KEY, CKA_LABEL, b"rsa")[0];
        let pss = CK_RSA_PKCS_PSS_PARAMS {
            hashAlg: CKM_SHA384,
            mgf: CKG_MGF1_SHA384,
            sLen: 48,
        };
        let prehashed = CK_EDDSA_PARAMS {
            phFlag: CK_TRUE,
            ..Default::default()
        };
        assert_eq!(
            start(session, public, CKM_RSA_PKCS, ()),
            CKR_KEY_FUNCTION_NOT_PERMITTED
        );
        assert_eq!(start(session, 99, CKM_RSA_PKCS, ()), CKR_KEY_HANDLE_INVALID);
        assert_eq!(
            start(session, rsa, CKM_RSA_X_509, ()),
            CKR_MECHANISM_INVALID
        );
        assert_eq!(start(session, ed, CKM_ECDSA, ()), CKR_KEY_TYPE_INCONSISTENT);
        assert_eq!(
            start(session, rsa, CKM_RSA_PKCS_PSS, ()),
            CKR_MECHANISM_PARAM_INVALID
        );
        assert_eq!(
            start(session, rsa, CKM_SHA256_RSA_PKCS_PSS, pss),
            CKR_MECHANISM_PARAM_INVALID
        );
        assert_eq!(
            start(session, ed, CKM_EDDSA, prehashed),
            CKR_MECHANISM_PARAM_INVALID
        );

        assert_eq!(
            [(); 2].map(|()| start(session, rsa, CKM_SHA384_RSA_PKCS_PSS, pss)),
            [CKR_OK, CKR_OPERATION_ACTIVE]
        );
        assert_eq!(
            [0, 255, 512, 512].map(|room| sign(session, b"data", room)),
            [
                (CKR_OK, 256),
                (CKR_BUFFER_TOO_SMALL, 256),
                (CKR_OK, 256),
                (CKR_OPERATION_NOT_INITIALIZED, 512)
            ]
        );
        assert_eq!(start(session, rsa, CKM_RSA_PKCS, ()), CKR_OK);
        assert_eq!(sign(session, &[1; 246], 512).0, CKR_DATA_LEN_RANGE);
        assert_eq!(start(session, ed, CKM_EDDSA, ()), CKR_OK);
        assert_eq!(sign(session, b"", 512), (CKR_OK, 64));

        let in_parts = || {
            assert_eq!(start(session, ed, CKM_EDDSA, ()), CKR_OK);
            for mut byte in *b"ab" {
                assert_eq!(call!(C_SignUpdate(session, &mut byte, 1)), CKR_OK);
            }
        };
        in_parts();
        assert_eq!(sign(session, b"c", 512).0, CKR_OPERATION_ACTIVE);
        in_parts();
        let mut signature = [0; 64];
        assert_eq!(
            call!(C_SignFinal(session, signature.as_mut_ptr(), &mut 64)),
            CKR_OK
        );
        keyring.sh(
            "printf ab >data; openssl pkeyutl -sign -inkey ed.pem -rawin -in data -out expected",
        );
        assert_eq!(read(&keyring, "expected"), signature);
    });
}

#[test]
fn a_client_that_goes_on_running_sees_each_change_and_keeps_its_handles() {
    in_a_child(|keyring| {
        let signer = serve(&keyring, &[("web", P256)]);
        assert_eq!(call!(C_Initialize(null_mut())), CKR_OK);
        let (session, old) = (open(), private_key("web"));
        let id = value(old, CKA_ID).unwrap();
        let signs = |key| {
            start(session, key, CKM_ECDSA, ()) == CKR_OK && sign(session, b"digest", 64).0 == CKR_OK
        };
        for _renewal in 0..2 {
            keyring.certify("web");
            keyring.sh("openssl x509 -in web.crt -outform DER -out der");
            let chain = Certificates::parse(&read(&keyring, "web.chain")).unwrap();
            signer.set_certificates(&chain).unwrap();
            let [own] = find(CKO_CERTIFICATE, CKA_ID, &id)[..] else {
                panic!("not one certificate")
            };
            assert_eq!(value(own, CKA_VALUE).unwrap(), read(&keyring, "der"));
            assert_eq!(value(own, CKA_SUBJECT), value(old, CKA_SUBJECT));
            assert_eq!(
                find(
                    CKO_CERTIFICATE,
                    CKA_SUBJECT,
                    &value(own, CKA_ISSUER).unwrap()
                )
                .len(),
                1
            );
        }

        signer
            .replace("web", new_key(&keyring, "next", P256))
            .unwrap();
        let new = private_key("web");
        assert!(new != old && signs(new) && signs(old));
        assert_eq!(find(CKO_PRIVATE_KEY, CKA_ID, &id), [old]);
        assert!(find(CKO_CERTIFICATE, CKA_LABEL, b"web").is_empty());

        signer.remove("web", true).unwrap();
        assert!(signs(new) && !signs(old));
        assert!(find(CKO_PRIVATE_KEY, CKA_ID, &id).is_empty());
        signer
            .add(
                "back",
                crate::support::parse(&keyring, "cat web.pem").unwrap(),
            )
            .unwrap();
        assert!(signs(old));
    });
}
