//! OpenSSL's key object, on the ordinary heap.

use std::ffi::{CStr, c_int};
use std::io;
use std::ptr::{null, null_mut};

use super::library::{Library, Object, Owned, int, library, to_der};
use crate::Error;

/// A private or a public key, of any kind.
pub(crate) struct Pkey {
    c: &'static Library,
    key: Owned,
}

/// Asks once, however often OpenSSL does.
struct Passphrase<'a> {
    ask: &'a dyn Fn() -> io::Result<String>,
    answer: Option<io::Result<String>>,
}

extern "C" fn give_passphrase(to: *mut u8, room: c_int, _: c_int, passphrase: Object) -> c_int {
    // SAFETY: it is the `Passphrase` that `decode` passed, and waits for.
    let passphrase = unsafe { &mut *passphrase.cast::<Passphrase<'_>>() };
    match passphrase.answer.get_or_insert_with(passphrase.ask) {
        Ok(text) if int(text.len()) <= room => {
            // SAFETY: OpenSSL gives that much room.
            unsafe { to.copy_from_nonoverlapping(text.as_ptr(), text.len()) };
            int(text.len())
        }
        _ => -1,
    }
}

impl Pkey {
    /// # Safety
    /// `key` must be null, or an `EVP_PKEY` that is the caller's to free.
    pub(super) unsafe fn own(c: &'static Library, key: Object) -> Option<Self> {
        // SAFETY: the caller vouches for it.
        unsafe { Owned::new(key, c.EVP_PKEY_free) }.map(|key| Self { c, key })
    }

    /// The private key in PEM or DER, with PKCS#1, SEC1 or PKCS#8 inside, if `file` has one.
    pub(crate) fn read(
        file: &[u8],
        ask: &dyn Fn() -> io::Result<String>,
    ) -> Result<Option<Self>, Error> {
        // From some bundles OpenSSL makes a key of its older type, which tells few of its parameters.
        match Self::decode(file, ask)? {
            Some(key) if key.integer(c"bits").is_none() => {
                Self::decode(&key.to_pem().ok_or(Error::Damaged)?, ask)
            }
            key => Ok(key),
        }
    }

    fn decode(file: &[u8], ask: &dyn Fn() -> io::Result<String>) -> Result<Option<Self>, Error> {
        let (c, len) = (library()?, int(file.len()));
        let mut passphrase = Passphrase { ask, answer: None };
        // SAFETY: each call gets the file with its length, and makes an object or null.
        let key = unsafe {
            let passphrase = (&raw mut passphrase).cast();
            let read = |reader: unsafe extern "C" fn(_, _, _, _) -> _| {
                let source = Owned::new((c.BIO_new_mem_buf)(file.as_ptr(), len), c.BIO_free_all)?;
                let key = reader(source.0, null_mut(), give_passphrase as _, passphrase);
                Self::own(c, key)
            };
            let plain = (c.d2i_AutoPrivateKey)(null_mut(), &mut file.as_ptr(), len.into());
            let key = Self::own(c, plain)
                .or_else(|| read(c.d2i_PKCS8PrivateKey_bio))
                .or_else(|| read(c.PEM_read_bio_PrivateKey));
            (c.ERR_clear_error)();
            key
        };
        match (key, passphrase.answer) {
            (None, Some(Ok(_))) => Err(Error::WrongPassphrase),
            (None, Some(Err(cause))) => Err(Error::NoPassphrase(cause)),
            (key, _) => Ok(key),
        }
    }

    /// A new key of `algorithm`, with an option as `openssl genpkey -pkeyopt` takes it.
    pub(crate) fn generate(algorithm: &CStr, option: Option<[&CStr; 2]>) -> Result<Self, Error> {
        let (c, mut key) = (library()?, null_mut());
        // SAFETY: the names are strings, and the last call makes a key or leaves null.
        let key = unsafe {
            let context = (c.EVP_PKEY_CTX_new_from_name)(null_mut(), algorithm.as_ptr(), null());
            let context = Owned::new(context, c.EVP_PKEY_CTX_free).ok_or(Error::NotGenerated)?;
            let set = |[name, value]: [&CStr; 2]| {
                (c.EVP_PKEY_CTX_ctrl_str)(context.0, name.as_ptr(), value.as_ptr()) > 0
            };
            if (c.EVP_PKEY_keygen_init)(context.0) == 1 && option.is_none_or(set) {
                (c.EVP_PKEY_generate)(context.0, &mut key);
            }
            Self::own(c, key)
        };
        key.ok_or(Error::NotGenerated)
    }

    /// Such as `RSA` or `EC`.
    pub(crate) fn algorithm(&self) -> String {
        // SAFETY: the key lives, and its type's name is null or a string.
        let name = unsafe {
            let name = (self.c.EVP_PKEY_get0_type_name)(self.key.0);
            if name.is_null() {
                c"unknown"
            } else {
                CStr::from_ptr(name)
            }
        };
        name.to_string_lossy().into()
    }

    /// The parameter `name`, if it has one and that is text.
    pub(crate) fn text(&self, name: &CStr) -> Option<String> {
        let text = self.string(self.c.EVP_PKEY_get_utf8_string_param, name)?;
        String::from_utf8(text).ok()
    }

    /// The same for bytes.
    pub(crate) fn bytes(&self, name: &CStr) -> Option<Vec<u8>> {
        self.string(self.c.EVP_PKEY_get_octet_string_param, name)
    }

    fn string(&self, get: super::library::GetString, name: &CStr) -> Option<Vec<u8>> {
        let (mut bytes, mut len) = (vec![0; 256], 0);
        // SAFETY: the key lives, and `bytes` is as long as is said.
        let found = unsafe { get(self.key.0, name.as_ptr(), bytes.as_mut_ptr(), 256, &mut len) };
        bytes.truncate(len);
        (found == 1).then_some(bytes)
    }

    /// The same for a small number.
    pub(crate) fn integer(&self, name: &CStr) -> Option<i32> {
        let mut value = 0;
        // SAFETY: the key lives.
        let found =
            unsafe { (self.c.EVP_PKEY_get_int_param)(self.key.0, name.as_ptr(), &mut value) };
        (found == 1).then_some(value)
    }

    /// The same for a large one, big-endian in `len` bytes.
    pub(crate) fn number(&self, name: &CStr, len: usize) -> Option<Vec<u8>> {
        let mut number = null_mut();
        // SAFETY: the call makes a number or leaves null.
        let number = unsafe {
            (self.c.EVP_PKEY_get_bn_param)(self.key.0, name.as_ptr(), &mut number);
            Owned::new(number, self.c.BN_free)?
        };
        // SAFETY: it is a number.
        unsafe { big_endian(self.c, &number, len) }
    }

    /// Whether its numbers fit together. For RSA that can take a second.
    pub(crate) fn is_consistent(&self) -> bool {
        let c = self.c;
        // SAFETY: the key outlives the context.
        unsafe {
            let context = (c.EVP_PKEY_CTX_new)(self.key.0, null_mut());
            Owned::new(context, c.EVP_PKEY_CTX_free)
                .is_some_and(|context| (c.EVP_PKEY_pairwise_check)(context.0) == 1)
        }
    }

    /// The key as unencrypted PKCS#8, in PEM.
    pub(crate) fn to_pem(&self) -> Option<Vec<u8>> {
        let (c, mut text, none) = (self.c, vec![0; 16 << 10], null_mut());
        // SAFETY: with no cipher the other arguments may be null, and `text` is as long as is said.
        let len = unsafe {
            let sink = Owned::new((c.BIO_new)((c.BIO_s_mem)()), c.BIO_free_all)?;
            match (c.PEM_write_bio_PKCS8PrivateKey)(sink.0, self.key.0, none, none, 0, none, none) {
                1 => (c.BIO_read)(sink.0, text.as_mut_ptr(), int(text.len())),
                _ => -1,
            }
        };
        text.truncate(len.try_into().ok()?);
        Some(text)
    }

    /// An RSA key as PKCS#1, or an EC key as SEC1, in DER.
    pub(crate) fn to_der(&self) -> Option<Vec<u8>> {
        // SAFETY: the function is for a key.
        unsafe { to_der(self.c.i2d_PrivateKey, self.key.0) }
    }

    /// The public half as a `SubjectPublicKeyInfo`, in DER.
    pub(crate) fn key_info(&self) -> Option<Vec<u8>> {
        // SAFETY: the function is for a key.
        unsafe { to_der(self.c.i2d_PUBKEY, self.key.0) }
    }

    /// Signs a whole message, as an Ed25519 key does.
    pub(super) fn sign(&self, message: &[u8]) -> Option<Vec<u8>> {
        let (c, none) = (self.c, null_mut());
        let (mut signature, mut len) = (vec![0; 64], 64);
        // SAFETY: the key outlives the context, and both arrays are as long as is said.
        let is_made = unsafe {
            let context = Owned::new((c.EVP_MD_CTX_new)(), c.EVP_MD_CTX_free)?;
            let out = signature.as_mut_ptr();
            (c.EVP_DigestSignInit)(context.0, none, none, none, self.key.0) == 1
                && (c.EVP_DigestSign)(context.0, out, &mut len, message.as_ptr(), message.len())
                    == 1
        };
        is_made.then_some(signature)
    }
}

/// RSA's private exponent for one of its primes: `d` modulo `prime` - 1. All are big-endian.
pub(crate) fn crt_exponent(d: &[u8], prime: &[u8]) -> Option<Vec<u8>> {
    let c = library().ok()?;
    // SAFETY: each number is made from bytes with their length, and outlives its use.
    unsafe {
        let number = |bytes: &[u8]| {
            let number = (c.BN_bin2bn)(bytes.as_ptr(), int(bytes.len()), null_mut());
            Owned::new(number, c.BN_free)
        };
        let (d, modulus, rest) = (number(d)?, number(prime)?, number(&[0])?);
        let context = Owned::new((c.BN_CTX_new)(), c.BN_CTX_free)?;
        let is_done = (c.BN_sub_word)(modulus.0, 1) == 1
            && (c.BN_nnmod)(rest.0, d.0, modulus.0, context.0) == 1;
        big_endian(c, is_done.then_some(&rest)?, prime.len())
    }
}

/// # Safety
/// `number` must be a `BIGNUM`.
unsafe fn big_endian(c: &Library, number: &Owned, len: usize) -> Option<Vec<u8>> {
    let mut bytes = vec![0; len];
    // SAFETY: `bytes` is as long as is said.
    let written = unsafe { (c.BN_bn2binpad)(number.0, bytes.as_mut_ptr(), int(len)) };
    (written > 0).then_some(bytes)
}
