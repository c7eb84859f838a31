//! Reads certificates, and the PKCS#12 files that hold them with their key.

use std::ffi::{CStr, CString};
use std::io;
use std::ptr::null_mut;

use super::library::{Library, Object, Owned, int, library, to_der};
use super::pkey::Pkey;
use crate::Error;
use crate::wire::Certificate;

/// A certificate, with what it takes to find its key and its issuer.
pub(crate) struct X509 {
    pub(crate) certificate: Certificate,
    pub(crate) key: Option<Pkey>,
    /// Hashes of the two names, which are equal however a name is encoded.
    pub(crate) subject: u64,
    pub(crate) issuer: u64,
}

/// What a PKCS#12 file holds.
pub(crate) struct Pkcs12 {
    /// In PEM.
    pub(crate) key: Option<Vec<u8>>,
    /// In DER.
    pub(crate) certificates: Vec<Vec<u8>>,
}

impl X509 {
    /// The certificate that `der` starts with, if it does.
    pub(crate) fn read(der: &[u8]) -> Option<Self> {
        let c = library().ok()?;
        // SAFETY: it gets the bytes with their length. The names, the number and the time are parts
        // of the certificate, which outlives their use. All zeros is a `tm`.
        unsafe {
            let x509 = (c.d2i_X509)(null_mut(), &mut der.as_ptr(), int(der.len()).into());
            let x509 = Owned::new(x509, c.X509_free)?;
            let mut time: libc::tm = std::mem::zeroed();
            if (c.ASN1_TIME_to_tm)((c.X509_get0_notAfter)(x509.0), &mut time) != 1 {
                return None;
            }
            Some(Self {
                certificate: Certificate {
                    der: to_der(c.i2d_X509, x509.0)?,
                    subject: to_der(c.i2d_X509_NAME, (c.X509_get_subject_name)(x509.0))?,
                    issuer: to_der(c.i2d_X509_NAME, (c.X509_get_issuer_name)(x509.0))?,
                    serial: to_der(c.i2d_ASN1_INTEGER, (c.X509_get0_serialNumber)(x509.0))?,
                    not_after: libc::timegm(&mut time).try_into().unwrap_or(0),
                },
                key: Pkey::own(c, (c.X509_get_pubkey)(x509.0)),
                subject: (c.X509_subject_name_hash)(x509.0),
                issuer: (c.X509_issuer_name_hash)(x509.0),
            })
        }
    }
}

impl Pkcs12 {
    /// Opens `file`, if it is PKCS#12. It calls `ask` unless the passphrase is empty.
    pub(crate) fn read(
        file: &[u8],
        ask: &dyn Fn() -> io::Result<String>,
    ) -> Result<Option<Self>, Error> {
        let c = library()?;
        // SAFETY: it gets the bytes with their length, and makes an object or null.
        let pkcs12 = unsafe {
            let pkcs12 = (c.d2i_PKCS12)(null_mut(), &mut file.as_ptr(), int(file.len()).into());
            Owned::new(pkcs12, c.PKCS12_free)
        };
        let Some(pkcs12) = pkcs12 else {
            return Ok(None);
        };
        let open = |passphrase: &CStr| {
            // SAFETY: it is a `PKCS12`.
            with_old_ciphers(c, || unsafe { Self::open(c, &pkcs12, passphrase) })
        };
        if let Some(opened) = open(c"") {
            return Ok(Some(opened));
        }
        let passphrase = CString::new(ask().map_err(Error::NoPassphrase)?).ok();
        let opened = passphrase.and_then(|passphrase| open(&passphrase));
        opened.map(Some).ok_or(Error::WrongPassphrase)
    }

    /// # Safety
    /// `pkcs12` must be a `PKCS12`.
    unsafe fn open(c: &'static Library, pkcs12: &Owned, passphrase: &CStr) -> Option<Self> {
        let (mut key, mut own, mut others) = (null_mut(), null_mut(), null_mut());
        // SAFETY: on success the call hands over a key, a certificate and a stack of more, any of
        // which may be null. A null stack pops as an empty one.
        unsafe {
            // With a passphrase, OpenSSL 3.0 refuses a file that has no MAC.
            if !passphrase.is_empty() && (c.PKCS12_mac_present)(pkcs12.0) == 0 {
                (c.PKCS12_set_mac)(
                    pkcs12.0,
                    passphrase.as_ptr(),
                    -1,
                    null_mut(),
                    0,
                    1,
                    null_mut(),
                );
            }
            if (c.PKCS12_parse)(
                pkcs12.0,
                passphrase.as_ptr(),
                &mut key,
                &mut own,
                &mut others,
            ) != 1
            {
                return None;
            }
            let _stack = Owned::new(others, c.OPENSSL_sk_free);
            let next = || Owned::new((c.OPENSSL_sk_pop)(others), c.X509_free);
            let all = Owned::new(own, c.X509_free)
                .into_iter()
                .chain(std::iter::from_fn(next));
            Some(Self {
                key: Pkey::own(c, key).and_then(|key| key.to_pem()),
                certificates: all.filter_map(|x509| to_der(c.i2d_X509, x509.0)).collect(),
            })
        }
    }
}

/// Runs `work`, which must keep no object, with RC2 and the like, as older tools use them.
///
/// They are loaded into a context of their own. A new provider would empty the caches of the usual
/// one, and the next signature would then fill those from a heap that is taken away.
fn with_old_ciphers<T>(c: &Library, work: impl FnOnce() -> Option<T>) -> Option<T> {
    struct Restore<'c>(&'c Library, [Object; 2], Object);
    impl Drop for Restore<'_> {
        fn drop(&mut self) {
            let Self(c, providers, usual) = *self;
            // SAFETY: the usual context lives for ever, and each provider is null or was loaded.
            unsafe {
                (c.ERR_clear_error)();
                (c.OSSL_LIB_CTX_set0_default)(usual);
                for provider in providers.into_iter().filter(|p| !p.is_null()) {
                    (c.OSSL_PROVIDER_unload)(provider);
                }
            }
        }
    }
    // SAFETY: the context is new.
    let context = unsafe { Owned::new((c.OSSL_LIB_CTX_new)(), c.OSSL_LIB_CTX_free) }?;
    // SAFETY: the names are strings, and the context outlives its time as this thread's default.
    let _restore = unsafe {
        let load = |name: &CStr| (c.OSSL_PROVIDER_load)(context.0, name.as_ptr());
        let providers = [c"default", c"legacy"].map(load);
        Restore(c, providers, (c.OSSL_LIB_CTX_set0_default)(context.0))
    };
    work()
}
