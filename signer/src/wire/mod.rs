//! What the module and the signer say to each other. Modules live on in guests, so no message ever
//! changes: there are only new ones, which an older signer answers as [`Refusal::Malformed`].
//!
//! A message is a byte, and a *field*: a 32-bit little-endian length and that many bytes. In a request
//! the byte is one of the constants below. In a reply it is zero or a [`Refusal`].

mod listing;

use std::io::{self, Read, Write};

pub use listing::{Certificate, Entry};

/// Asks for the [`PublicKey`]s that the first module can use: RSA and P-256, and not retired.
pub const LIST: u8 = 1;
/// Asks for a signature, with a [`DigestRequest`].
pub const SIGN: u8 = 2;
/// Asks for an [`Entry`] for every key.
pub const LIST_ALL: u8 = 3;
/// Asks for an Ed25519 signature, with the key's ID and the message as fields.
pub const SIGN_ED25519: u8 = 4;
/// The most data in one request.
pub const LONGEST_DATA: usize = 1 << 20;
/// The longest reply, which only [`LIST_ALL`] comes near.
pub const LONGEST_REPLY: usize = 64 << 20;

/// Why there is no signature.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    /// The request makes no sense.
    Malformed = 1,
    /// No key has that ID.
    NoSuchKey = 2,
    /// The key does not sign in that way.
    WrongKind = 3,
    /// The data or the salt has a length that the scheme does not allow.
    Length = 4,
    /// The signer is locked or wiped.
    Locked = 5,
    /// The library failed.
    Failed = 6,
    /// The request came over a forwarded connection to the agent. The module never gets this.
    Forwarded = 7,
}

/// A hash function.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Hash {
    Sha256 = 1,
    Sha384 = 2,
    Sha512 = 3,
}

/// A way to sign a digest.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scheme {
    /// RSASSA-PKCS1-v1_5. Unless the signer hashes, the data is a whole `DigestInfo`.
    Pkcs1,
    /// RSASSA-PSS.
    Pss {
        /// What made the digest.
        hash: Hash,
        /// MGF1's.
        mask: Hash,
        /// The salt's length in bytes.
        salt: u16,
    },
    /// ECDSA. The signature is r and then s, each of the curve's size.
    Ecdsa,
}

/// What to sign, and how.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DigestRequest<'a> {
    /// The key's [`PublicKey::id`].
    pub id: &'a [u8],
    /// How.
    pub scheme: Scheme,
    /// What the signer first hashes the data with, if it is not a digest already.
    pub hash_first: Option<Hash>,
    /// What.
    pub data: &'a [u8],
}

/// A request for any kind of signature.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Request<'a> {
    /// For RSA or ECDSA.
    Digest(DigestRequest<'a>),
    /// For Ed25519, which takes no digest.
    Ed25519 {
        /// The key's [`PublicKey::id`].
        id: &'a [u8],
        /// What to sign.
        message: &'a [u8],
    },
}

/// A key's algorithm.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum KeyKind {
    Rsa = 1,
    P256 = 2,
    P384 = 3,
    Ed25519 = 4,
}

impl KeyKind {
    const ALL: [Self; 4] = [Self::Rsa, Self::P256, Self::P384, Self::Ed25519];
}

/// The public half of a key.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PublicKey {
    /// For people.
    pub label: String,
    /// A hash of the value.
    pub id: Vec<u8>,
    /// RSA's modulus, a NIST curve's point in the uncompressed form, or Ed25519's 32 bytes.
    pub value: Vec<u8>,
    /// RSA's exponent; empty for the others.
    pub exponent: Vec<u8>,
}

impl PublicKey {
    /// Whether it is RSA.
    pub fn is_rsa(&self) -> bool {
        !self.exponent.is_empty()
    }

    /// Its algorithm.
    pub fn kind(&self) -> KeyKind {
        match self.value.len() {
            _ if self.is_rsa() => KeyKind::Rsa,
            32 => KeyKind::Ed25519,
            97 => KeyKind::P384,
            _ => KeyKind::P256,
        }
    }

    /// The length of its signatures.
    pub fn signature_len(&self) -> usize {
        match self.kind() {
            KeyKind::Rsa => self.value.len(),
            KeyKind::P256 | KeyKind::Ed25519 => 64,
            KeyKind::P384 => 96,
        }
    }

    /// Four fields.
    pub fn encode(&self) -> Vec<u8> {
        let parts = [self.label.as_bytes(), &self.id, &self.value, &self.exponent];
        parts.map(field).concat()
    }

    /// Reads the reply to [`LIST`].
    pub fn decode_all(mut bytes: &[u8]) -> Option<Vec<Self>> {
        let mut keys = Vec::new();
        while !bytes.is_empty() {
            keys.push(Self {
                label: String::from_utf8_lossy(next_field(&mut bytes)?).into(),
                id: next_field(&mut bytes)?.into(),
                value: next_field(&mut bytes)?.into(),
                exponent: next_field(&mut bytes)?.into(),
            });
        }
        Some(keys)
    }
}

impl<'a> DigestRequest<'a> {
    /// A byte each for the scheme, `hash_first` and PSS's two hashes, two for its salt, and then the
    /// ID and the data as fields.
    pub fn encode(&self) -> Vec<u8> {
        let (scheme, hash, mask, salt) = match self.scheme {
            Scheme::Pkcs1 => (1, 0, 0, 0),
            Scheme::Pss { hash, mask, salt } => (2, hash as u8, mask as u8, salt),
            Scheme::Ecdsa => (3, 0, 0, 0),
        };
        let (first, [low, high]) = (self.hash_first.map_or(0, |h| h as u8), salt.to_le_bytes());
        let head = vec![scheme, first, hash, mask, low, high];
        [head, field(self.id), field(self.data)].concat()
    }

    /// Undoes [`Self::encode`].
    pub fn decode(bytes: &'a [u8]) -> Option<Self> {
        let all = [Hash::Sha256, Hash::Sha384, Hash::Sha512];
        let named = |code: u8| all.into_iter().find(|&hash| hash as u8 == code);
        let (&[scheme, first, hash, mask, low, high], mut rest) = bytes.split_first_chunk()?;
        let request = Self {
            scheme: match [scheme, hash, mask, low, high] {
                [1, 0, 0, 0, 0] => Scheme::Pkcs1,
                [2, ..] => Scheme::Pss {
                    hash: named(hash)?,
                    mask: named(mask)?,
                    salt: u16::from_le_bytes([low, high]),
                },
                [3, 0, 0, 0, 0] => Scheme::Ecdsa,
                _ => return None,
            },
            hash_first: if first == 0 {
                None
            } else {
                Some(named(first)?)
            },
            id: next_field(&mut rest)?,
            data: next_field(&mut rest)?,
        };
        rest.is_empty().then_some(request)
    }
}

impl<'a> Request<'a> {
    /// The key's [`PublicKey::id`].
    pub fn id(&self) -> &'a [u8] {
        match *self {
            Self::Digest(DigestRequest { id, .. }) | Self::Ed25519 { id, .. } => id,
        }
    }

    /// The byte and the body of its message.
    pub fn encode(&self) -> (u8, Vec<u8>) {
        match *self {
            Self::Digest(request) => (SIGN, request.encode()),
            Self::Ed25519 { id, message } => (SIGN_ED25519, [id, message].map(field).concat()),
        }
    }

    /// Undoes [`Self::encode`].
    pub fn decode(kind: u8, mut body: &'a [u8]) -> Option<Self> {
        match kind {
            SIGN => DigestRequest::decode(body).map(Self::Digest),
            SIGN_ED25519 => {
                let (id, message) = (next_field(&mut body)?, next_field(&mut body)?);
                body.is_empty().then_some(Self::Ed25519 { id, message })
            }
            _ => None,
        }
    }
}

/// One message, as it is sent.
pub fn message(kind: u8, body: &[u8]) -> Vec<u8> {
    [vec![kind], field(body)].concat()
}

/// Writes one message.
pub fn send(mut to: impl Write, kind: u8, body: &[u8]) -> io::Result<()> {
    to.write_all(&message(kind, body))
}

/// Reads one message, of no more than a request's length. It takes memory only as the bytes arrive.
pub fn receive(from: impl Read) -> io::Result<(u8, Vec<u8>)> {
    receive_up_to(from, LONGEST_DATA + 1024)
}

/// The same for a body of up to `longest` bytes.
pub fn receive_up_to(mut from: impl Read, longest: usize) -> io::Result<(u8, Vec<u8>)> {
    let mut head = [0; 5];
    from.read_exact(&mut head)?;
    let [kind, len @ ..] = head;
    let len = u32::from_le_bytes(len) as usize;
    if len > longest {
        return Err(io::ErrorKind::InvalidData.into());
    }
    let mut body = Vec::with_capacity(len.min(4096));
    if from.take(len as u64).read_to_end(&mut body)? < len {
        return Err(io::ErrorKind::UnexpectedEof.into());
    }
    Ok((kind, body))
}

fn field(bytes: &[u8]) -> Vec<u8> {
    [&bytes.len().to_le_bytes()[..4], bytes].concat()
}

fn next_field<'a>(bytes: &mut &'a [u8]) -> Option<&'a [u8]> {
    let (len, rest) = bytes.split_first_chunk()?;
    let (field, rest) = rest.split_at_checked(u32::from_le_bytes(*len) as usize)?;
    *bytes = rest;
    Some(field)
}
