//! Makes the header of a new disk.

use std::collections::BTreeMap;

use memory_backend::{Secret, scrubbed_deeply};
use serde_json::{Value, json};

use crate::disk::{self, BINARY, HASH, MAGIC, MOST, SALT};
use crate::header::set_checksum;
use crate::metadata::{Bytes, CIPHER, Config, Digest, Metadata, Number, Segment};
use crate::origin::{MARK, MARK_AT, SUBSYSTEM};
use crate::slot::{AREA_BYTES, Argon2Cost, Kdf, Key, Slot, fill_randomly};
use crate::{Error, KEY_BYTES, Layout, TOKEN_TYPE};

/// Where the data of a new disk starts, as with `cryptsetup`.
pub const DATA_OFFSET: u64 = 16 << 20;
/// The fewest that `cryptsetup` accepts. What they stretch is random, and needs no more.
const ROUNDS: u32 = 1000;
/// Left in the header for what `cryptsetup` may add.
const SPARE_JSON: usize = 8 << 10;

/// A key slot of a new disk.
pub enum NewSlot<'a> {
    /// One whose passphrase is random, and kept in a token.
    Token {
        /// The passphrase.
        secret: &'a [u8],
        /// The same, as an armoured age file.
        wrapped: &'a str,
    },
    /// One for a person's passphrase, with Argon2id at 1 GiB and four passes.
    Passphrase(&'a [u8]),
}

/// Returns all of a new disk that precedes its data, its layout and its random key.
pub fn format(slots: &[NewSlot<'_>]) -> Result<(Vec<u8>, Layout, Secret), Error> {
    let mut key = Secret::new(KEY_BYTES)?;
    let start = scrubbed_deeply(|| {
        fill_randomly(&mut key)?;
        start_of_disk((&key[..]).try_into().expect("it has the size"), slots)
    })?;
    let layout = Layout {
        offset: DATA_OFFSET,
        len: None,
        sector: 512,
        first_tweak: 0,
    };
    Ok((start, layout, key))
}

fn start_of_disk(key: &Key, slots: &[NewSlot<'_>]) -> Result<Vec<u8>, Error> {
    let mut tokens = BTreeMap::new();
    for (number, slot) in slots.iter().enumerate() {
        if let Some(token) = slot.token(&number.to_string()) {
            tokens.insert(tokens.len().to_string(), token);
        }
    }
    let needed = BINARY + json!(tokens).to_string().len() + 512 * slots.len() + SPARE_JSON;
    let size = disk::sizes().find(|&size| size >= needed && slots.len() <= MOST.into());
    let size = size.ok_or(Error::TooLarge)?;

    let (mut keyslots, mut areas) = (BTreeMap::new(), Vec::new());
    for (number, slot) in slots.iter().enumerate() {
        let offset = 2 * size + number * AREA_BYTES;
        let (slot, area) = Slot::new(key, slot.with_kdf(salt()?), offset as u64)?;
        keyslots.insert(number.to_string(), json!(slot));
        areas.extend(area);
    }
    let mut digest = Digest {
        kind: "pbkdf2".into(),
        keyslots: keyslots.keys().cloned().collect(),
        segments: vec!["0".into()],
        hash: "sha256".into(),
        iterations: ROUNDS,
        salt: salt()?,
        digest: Bytes(vec![0; 32]),
    };
    digest.digest.0 = digest.of(key)?;
    let segment = Segment {
        kind: "crypt".into(),
        offset: Number(DATA_OFFSET),
        size: "dynamic".into(),
        iv_tweak: Number(0),
        encryption: CIPHER.into(),
        // As the guest's, so that its partition table means the same under dm-crypt.
        sector_size: 512,
        integrity: None,
    };
    let metadata = Metadata {
        keyslots,
        tokens,
        segments: [("0".into(), segment)].into(),
        digests: [("0".into(), digest)].into(),
        config: Config {
            json_size: Number((size - BINARY) as u64),
            keyslots_size: Number(DATA_OFFSET - 2 * size as u64),
        },
    };
    let copies = both_copies(json!(metadata).to_string().as_bytes(), size)?;
    let mut start = [copies, areas].concat();
    start.resize(MARK_AT, 0);
    start.extend(MARK);
    Ok(start)
}

impl NewSlot<'_> {
    /// Its token, if it is the slot with this `number`.
    pub(crate) fn token(&self, number: &str) -> Option<Value> {
        let Self::Token { wrapped, .. } = self else {
            return None;
        };
        Some(json!({"type": TOKEN_TYPE, "keyslots": [number], "wrapped": wrapped}))
    }

    pub(crate) fn with_kdf(&self, salt: Bytes) -> (&[u8], Kdf) {
        match self {
            Self::Token { secret, .. } => {
                let (hash, iterations) = ("sha256".into(), ROUNDS);
                let kdf = Kdf::Pbkdf2 {
                    hash,
                    iterations,
                    salt,
                };
                (secret, kdf)
            }
            Self::Passphrase(passphrase) => {
                let cost = Argon2Cost {
                    time: 4,
                    memory: 1 << 20,
                    cpus: 4,
                    salt,
                };
                (passphrase, Kdf::Argon2id(cost))
            }
        }
    }
}

pub(crate) fn salt() -> Result<Bytes, Error> {
    let mut salt = vec![0; 32];
    fill_randomly(&mut salt).map(|()| Bytes(salt))
}

pub(crate) fn both_copies(json: &[u8], size: usize) -> Result<Vec<u8>, Error> {
    let (mut binary, mut random) = (vec![0; BINARY], [0; 16]);
    fill_randomly(&mut random)?;
    let uuid = uuid::Builder::from_random_bytes(random).into_uuid();
    for (at, bytes) in [
        (disk::SIZE_AT, &size.to_be_bytes()[..]),
        (disk::SEQUENCE_AT, &1_u64.to_be_bytes()),
        (HASH.start, b"sha256"),
        (disk::UUID_AT, uuid.to_string().as_bytes()),
        (disk::SUBSYSTEM_AT, SUBSYSTEM),
    ] {
        binary[at..][..bytes.len()].copy_from_slice(bytes);
    }
    let copy = |offset| copy_of_header(&binary, json, size, offset);
    Ok([copy(0)?, copy(size as u64)?].concat())
}

/// The copy of `size` bytes that belongs at `offset`. `binary` has the fields that both copies share.
pub(crate) fn copy_of_header(
    binary: &[u8],
    json: &[u8],
    size: usize,
    offset: u64,
) -> Result<Vec<u8>, Error> {
    let mut copy = [binary, json].concat();
    if copy.len() >= size {
        return Err(Error::TooLarge);
    }
    copy.resize(size, 0);
    let magic = MAGIC[usize::from(offset > 0)];
    copy[..magic.len()].copy_from_slice(magic);
    copy[disk::OFFSET_AT..][..8].copy_from_slice(&offset.to_be_bytes());
    fill_randomly(&mut copy[SALT])?;
    set_checksum(&mut copy);
    Ok(copy)
}
