//! The private operation.

use std::cell::Cell;
use std::ptr::null_mut;

use ring::digest::{self, digest};

use super::heap::{self, Blocks, Heap};
use super::library::{Library, Object, Owned, int, library};
use super::pkey::Pkey;
use crate::Error;
use crate::wire::{DigestRequest, Hash, KeyKind, PublicKey, Refusal, Request, Scheme};

const PKCS1_PADDING: i32 = 1;
const NO_PADDING: i32 = 3;

/// A request whose lengths suit its key, so that OpenSSL has no cause to fail.
pub(crate) struct Signing {
    scheme: Scheme,
    hashed_with: Option<Hash>,
    data: Vec<u8>,
    signature_len: usize,
}

impl Signing {
    pub(crate) fn check(request: &DigestRequest<'_>, key: &PublicKey) -> Result<Self, Refusal> {
        let algorithm = |hash| match hash {
            Hash::Sha256 => &digest::SHA256,
            Hash::Sha384 => &digest::SHA384,
            Hash::Sha512 => &digest::SHA512,
        };
        let data = match request.hash_first {
            Some(hash) => digest(algorithm(hash), request.data).as_ref().to_vec(),
            None => request.data.to_vec(),
        };
        let signature_len = key.signature_len();
        // RFC 8017, 9.2 and 9.1.1. A digest for ECDSA is cut to the curve's size.
        let fits = match (request.scheme, key.kind()) {
            (Scheme::Pkcs1, KeyKind::Rsa) => data.len() + 11 <= signature_len,
            (Scheme::Pss { hash, salt, .. }, KeyKind::Rsa) => {
                data.len() == algorithm(hash).output_len()
                    && data.len() + usize::from(salt) + 2 <= signature_len
            }
            (Scheme::Ecdsa, KeyKind::P256 | KeyKind::P384) => true,
            _ => return Err(Refusal::WrongKind),
        };
        let signing = (fits && !data.is_empty()).then_some(Self {
            scheme: request.scheme,
            hashed_with: request.hash_first,
            data,
            signature_len,
        });
        signing.ok_or(Refusal::Length)
    }

    /// # Safety
    /// `key` must be an `RSA` or `EC_KEY` of the public key that this was checked with.
    unsafe fn with(&self, c: &Library, key: Object) -> Option<Vec<u8>> {
        let (data, len) = (self.data.as_ptr(), int(self.data.len()));
        let mut signature = vec![0; self.signature_len];
        let (out, full) = (signature.as_mut_ptr(), int(self.signature_len));
        // SAFETY: `check` has seen to the lengths, and the caller to the key.
        let is_made = unsafe {
            let function = |hash| match hash {
                Hash::Sha256 => (c.EVP_sha256)(),
                Hash::Sha384 => (c.EVP_sha384)(),
                Hash::Sha512 => (c.EVP_sha512)(),
            };
            match (self.scheme, self.hashed_with) {
                (Scheme::Pkcs1, None) => {
                    (c.RSA_private_encrypt)(len, data, out, key, PKCS1_PADDING) == full
                }
                (Scheme::Pkcs1, Some(hash)) => {
                    let kind = (c.EVP_MD_get_type)(function(hash));
                    (c.RSA_sign)(kind, data, len.cast_unsigned(), out, &mut 0, key) == 1
                }
                (Scheme::Pss { hash, mask, salt }, _) => {
                    let mut padded = vec![0; self.signature_len];
                    let (to, hash, mask) = (padded.as_mut_ptr(), function(hash), function(mask));
                    let pad = || {
                        (c.RSA_padding_add_PKCS1_PSS_mgf1)(key, to, data, hash, mask, salt.into())
                    };
                    heap::on_ordinary_heap(pad) == 1
                        && (c.RSA_private_encrypt)(full, padded.as_ptr(), out, key, NO_PADDING)
                            == full
                }
                (Scheme::Ecdsa, _) => {
                    let pair = Owned::new((c.ECDSA_do_sign)(data, len, key), c.ECDSA_SIG_free)?;
                    let (mut r, mut s) = (null_mut(), null_mut());
                    (c.ECDSA_SIG_get0)(pair.0, &mut r, &mut s);
                    let (half, second) = (full / 2, out.add(self.signature_len / 2));
                    (c.BN_bn2binpad)(r, out, half) == half
                        && (c.BN_bn2binpad)(s, second, half) == half
                }
            }
        };
        is_made.then_some(signature)
    }
}

/// Makes an `RSA` or an `EC_KEY`, or null.
fn decode(c: &Library, der: &[u8], public: &PublicKey) -> Object {
    let read = if public.is_rsa() {
        c.d2i_RSAPrivateKey
    } else {
        c.d2i_ECPrivateKey
    };
    // SAFETY: it gets the bytes with their length.
    unsafe { read(null_mut(), &mut der.as_ptr(), int(der.len()).into()) }
}

/// A key that stays on the ordinary heap, as any other program's does: the baseline for benchmarks.
pub struct Unprotected {
    library: &'static Library,
    key: UnprotectedKey,
    public: PublicKey,
}

enum UnprotectedKey {
    /// An `RSA` or an `EC_KEY`.
    ForDigests(Owned),
    Ed25519(Pkey),
}

impl Unprotected {
    /// `key` is the private half of `public`: in PEM for Ed25519, and otherwise in its stored form.
    pub(crate) fn new(public: PublicKey, key: &[u8]) -> Result<Self, Error> {
        let library = library()?;
        let copy = if public.kind() == KeyKind::Ed25519 {
            Pkey::read(key, &|| Ok(String::new()))?.map(UnprotectedKey::Ed25519)
        } else {
            let free = if public.is_rsa() {
                library.RSA_free
            } else {
                library.EC_KEY_free
            };
            let object = decode(library, key, &public);
            // SAFETY: the object is new, and of that type.
            unsafe { Owned::new(object, free) }.map(UnprotectedKey::ForDigests)
        };
        Ok(Self {
            library,
            key: copy.ok_or(Error::Damaged)?,
            public,
        })
    }

    /// Signs, whatever the request's ID.
    pub fn sign(&self, request: &Request<'_>) -> Result<Vec<u8>, Refusal> {
        let signature = match (&self.key, request) {
            (UnprotectedKey::ForDigests(key), Request::Digest(request)) => {
                let signing = Signing::check(request, &self.public)?;
                // SAFETY: the key is `public`'s.
                unsafe { signing.with(self.library, key.0) }
            }
            (UnprotectedKey::Ed25519(key), Request::Ed25519 { message, .. }) => key.sign(message),
            _ => return Err(Refusal::WrongKind),
        };
        signature.ok_or(Refusal::Failed)
    }

    /// The first use that [`KeyObject::sign`] needs.
    pub(crate) fn sign_once(&self) -> Result<(), Error> {
        let request = DigestRequest {
            id: &[],
            scheme: if self.public.is_rsa() {
                Scheme::Pkcs1
            } else {
                Scheme::Ecdsa
            },
            hash_first: None,
            data: &[1],
        };
        let signed = self.sign(&Request::Digest(request));
        signed.map(drop).map_err(|_| Error::Damaged)
    }
}

/// A key object in one [`Heap`], with all that OpenSSL has worked out for it so far.
#[derive(Default)]
pub(super) struct KeyObject {
    address: usize,
    /// Empty until its first use.
    pub(super) blocks: Blocks,
}

thread_local! {
    /// Whether OpenSSL has made the objects that it keeps for this thread.
    static IS_PREPARED: Cell<bool> = const { Cell::new(false) };
}

impl KeyObject {
    /// Signs with the key that the heap has: in `self.blocks` or, while there are none, in its
    /// stored form. A key of its kind must have signed before as [`Unprotected`], so that whatever
    /// OpenSSL makes at first use for the whole process is not made in the heap.
    ///
    /// # Safety
    /// The blocks must be as the last call left them, in this same heap, and `signing` must have
    /// been checked with `public`, which is this key's.
    pub(super) unsafe fn sign(
        &mut self,
        heap: &mut Heap,
        public: &PublicKey,
        signing: &Signing,
    ) -> Option<Vec<u8>> {
        let (c, is_new) = (library().ok()?, self.blocks.is_empty());
        if !IS_PREPARED.get() {
            // SAFETY: each call gets a byte to fill.
            IS_PREPARED.set(unsafe {
                (c.ERR_clear_error)();
                (c.RAND_bytes)(&mut 0, 1) == 1 && (c.RAND_priv_bytes)(&mut 0, 1) == 1
            });
        }
        IS_PREPARED.get().then_some(())?;
        heap.allocate_in(&mut self.blocks, |der| {
            if is_new {
                self.address = decode(c, der, public).expose_provenance();
            }
            let key: Object = std::ptr::with_exposed_provenance_mut(self.address);
            // SAFETY: the caller vouches that the object is back where it was.
            let signature = (!key.is_null()).then(|| unsafe { signing.with(c, key) });
            if !matches!(signature, Some(Some(_))) {
                // The thread's record of errors now points into the heap.
                // SAFETY: it frees only what OpenSSL makes again when it is needed.
                unsafe { (c.OPENSSL_thread_stop)() };
                IS_PREPARED.set(false);
            }
            signature.flatten()
        })
    }
}
