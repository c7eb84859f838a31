//! Reads a private key in any of the usual forms.

use std::ffi::{CStr, c_int};
use std::io;
use std::ptr::null_mut;

use ring::digest::{SHA256, digest};

use super::library::{Library, Object, Owned, int, library};
use crate::Error;
use crate::wire::PublicKey;

/// A key of a kind that the signer takes, on the ordinary heap. Use it only on scrubbed stack, in a
/// program whose allocator wipes what is freed.
pub struct PrivateKey {
    library: &'static Library,
    key: Owned,
    is_rsa: bool,
}

/// Asks once, however often OpenSSL does.
struct Passphrase<'a> {
    ask: &'a dyn Fn() -> io::Result<String>,
    answer: Option<io::Result<String>>,
}

extern "C" fn give_passphrase(to: *mut u8, room: c_int, _: c_int, asked: Object) -> c_int {
    // SAFETY: it is the `Passphrase` that `parse` passed, and waits for.
    let asked = unsafe { &mut *asked.cast::<Passphrase<'_>>() };
    match asked.answer.get_or_insert_with(asked.ask) {
        Ok(text) if int(text.len()) <= room => {
            // SAFETY: OpenSSL gives that much room.
            unsafe { to.copy_from_nonoverlapping(text.as_ptr(), text.len()) };
            int(text.len())
        }
        _ => -1,
    }
}

impl PrivateKey {
    /// Reads PEM or DER, with PKCS#1, SEC1 or PKCS#8 inside. If it is encrypted, it calls `passphrase`.
    pub fn parse(file: &[u8], passphrase: &dyn Fn() -> io::Result<String>) -> Result<Self, Error> {
        let (c, len) = (library()?, int(file.len()));
        let mut asked = Passphrase {
            ask: passphrase,
            answer: None,
        };
        // SAFETY: each call gets the file with its length, and makes an object or null.
        let key = unsafe {
            let with_passphrase = (&raw mut asked).cast();
            let read = |reader: unsafe extern "C" fn(_, _, _, _) -> _| {
                let source = Owned::new((c.BIO_new_mem_buf)(file.as_ptr(), len), c.BIO_free_all)?;
                let key = reader(source.0, null_mut(), give_passphrase as _, with_passphrase);
                Owned::new(key, c.EVP_PKEY_free)
            };
            let plain = (c.d2i_AutoPrivateKey)(null_mut(), &mut file.as_ptr(), len.into());
            let key = Owned::new(plain, c.EVP_PKEY_free)
                .or_else(|| read(c.d2i_PKCS8PrivateKey_bio))
                .or_else(|| read(c.PEM_read_bio_PrivateKey));
            (c.ERR_clear_error)();
            key
        };
        let key = key.ok_or_else(|| match asked.answer {
            Some(Ok(_)) => Error::WrongPassphrase,
            Some(Err(cause)) => Error::NoPassphrase(cause),
            None => Error::NotAKey(what_else(file)),
        })?;

        let (mut curve, mut len) = ([0; 64], 0);
        // SAFETY: the key lives, its type's name is a string, and `curve` is as long as it is said to be.
        let (kind, bits) = unsafe {
            (c.EVP_PKEY_get_group_name)(key.0, curve.as_mut_ptr(), curve.len(), &mut len);
            let kind = (c.EVP_PKEY_get0_type_name)(key.0).as_ref();
            let kind = kind.map_or(c"unknown", |kind| CStr::from_ptr(kind));
            (
                kind.to_string_lossy().into_owned(),
                (c.EVP_PKEY_get_bits)(key.0),
            )
        };
        let is_rsa = match (&*kind, bits, &*String::from_utf8_lossy(&curve[..len])) {
            ("RSA", 2048 | 3072 | 4096, _) => true,
            ("EC", _, "prime256v1") => false,
            (_, _, "") => return Err(Error::Unsupported(format!("{kind} of {bits} bits"))),
            (_, _, curve) => return Err(Error::Unsupported(format!("{kind} on {curve}"))),
        };
        Ok(Self {
            library: c,
            key,
            is_rsa,
        })
    }

    /// Checks that its numbers fit together. For RSA that can take a second.
    pub fn check(&self) -> Result<(), Error> {
        let c = self.library;
        // SAFETY: the key outlives the context.
        let is_sound = unsafe {
            Owned::new(
                (c.EVP_PKEY_CTX_new)(self.key.0, null_mut()),
                c.EVP_PKEY_CTX_free,
            )
            .is_some_and(|context| (c.EVP_PKEY_pairwise_check)(context.0) == 1)
        };
        is_sound.then_some(()).ok_or(Error::Damaged)
    }

    /// The key as unencrypted PKCS#8, in PEM.
    pub fn to_pem(&self) -> Result<Vec<u8>, Error> {
        let (c, mut text, none) = (self.library, vec![0; 16 << 10], null_mut());
        // SAFETY: with no cipher the other arguments may be null, and `text` is as long as is said.
        let len = unsafe {
            let sink =
                Owned::new((c.BIO_new)((c.BIO_s_mem)()), c.BIO_free_all).ok_or(Error::Damaged)?;
            match (c.PEM_write_bio_PKCS8PrivateKey)(sink.0, self.key.0, none, none, 0, none, none) {
                1 => (c.BIO_read)(sink.0, text.as_mut_ptr(), int(text.len())),
                _ => -1,
            }
        };
        text.truncate(len.try_into().map_err(|_| Error::Damaged)?);
        Ok(text)
    }

    /// Its public half.
    pub fn public(&self, label: &str) -> Result<PublicKey, Error> {
        let trimmed = |bytes: Vec<u8>| bytes.into_iter().skip_while(|&byte| byte == 0).collect();
        let (value, exponent): (Vec<_>, Vec<_>) = if self.is_rsa {
            (
                trimmed(self.number(c"n", 512)?),
                trimmed(self.number(c"e", 512)?),
            )
        } else {
            let point = [vec![4], self.number(c"qx", 32)?, self.number(c"qy", 32)?];
            (point.concat(), Vec::new())
        };
        Ok(PublicKey {
            label: label.into(),
            id: digest(&SHA256, &value).as_ref()[..20].into(),
            value,
            exponent,
        })
    }

    /// The key as PKCS#1 or SEC1, in DER.
    pub(crate) fn to_der(&self) -> Result<Vec<u8>, Error> {
        // SAFETY: with null it only tells the length.
        let len = unsafe { (self.library.i2d_PrivateKey)(self.key.0, null_mut()) };
        let mut der = vec![0; len.try_into().map_err(|_| Error::Damaged)?];
        // SAFETY: `der` has that length.
        let written = unsafe { (self.library.i2d_PrivateKey)(self.key.0, &mut der.as_mut_ptr()) };
        (written == len).then_some(der).ok_or(Error::Damaged)
    }

    fn number(&self, name: &CStr, len: usize) -> Result<Vec<u8>, Error> {
        let (c, mut number, mut bytes) = (self.library, null_mut(), vec![0; len]);
        // SAFETY: the first call makes a number or leaves null, and `bytes` is as long as is said.
        let is_written = unsafe {
            (c.EVP_PKEY_get_bn_param)(self.key.0, name.as_ptr(), &mut number);
            Owned::new(number, c.BN_free)
                .is_some_and(|number| (c.BN_bn2binpad)(number.0, bytes.as_mut_ptr(), int(len)) > 0)
        };
        is_written.then_some(bytes).ok_or(Error::Damaged)
    }
}

fn what_else(file: &[u8]) -> &'static str {
    let text = String::from_utf8_lossy(file);
    let kinds = [
        (
            "OPENSSH PRIVATE",
            "in OpenSSH's own format. Convert a copy: ssh-keygen -p -m PKCS8 -f COPY",
        ),
        (
            "PRIVATE KEY-----",
            "a private key that is damaged or cut short",
        ),
        ("PUBLIC KEY", "a public key, and no private one"),
        ("CERTIFICATE", "a certificate, with no private key"),
        (
            "AGE ENCRYPTED FILE",
            "a key file already, or some other age file",
        ),
    ];
    match kinds.iter().find(|(marker, _)| text.contains(marker)) {
        Some((_, kind)) => kind,
        None if file.is_empty() => "empty",
        None => "not a private key in PEM or DER",
    }
}
