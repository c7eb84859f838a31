//! A key slot (3.2): the disk's key, spread over stripes and encrypted under a passphrase.

use std::num::NonZero;

use argon2::{Algorithm, Argon2, Block, Params, Version};
use ring::rand::{SecureRandom, SystemRandom};
use ring::{digest, pbkdf2};
use serde::{Deserialize, Serialize};

use crate::metadata::{Bytes, CIPHER, Digest, Number, unsupported};
use crate::xts::xor;
use crate::{Error, KEY_BYTES, ReadAt, Xts};

/// The format allows no other number.
const STRIPES: usize = 4000;
pub(crate) const AREA_BYTES: usize = (STRIPES * KEY_BYTES).next_multiple_of(4096);
/// In KiB.
const MOST_MEMORY: u32 = 2 << 20;

/// The work that a disk may still ask for, in rounds of PBKDF2 or KiB of Argon2's passes. Either takes
/// about a microsecond.
pub(crate) struct Allowance(pub(crate) u64);

impl Allowance {
    pub(crate) const WHOLE: u64 = 64 << 20;

    pub(crate) fn spend(&mut self, work: u64) -> bool {
        let left = self.0.checked_sub(work);
        left.map(|left| self.0 = left).is_some()
    }
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Slot {
    #[serde(rename = "type")]
    kind: String,
    key_size: usize,
    af: Stripes,
    area: Area,
    kdf: Kdf,
    /// With 0, it is only for a token that names it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) priority: Option<u8>,
}

#[derive(Serialize, Deserialize)]
struct Stripes {
    #[serde(rename = "type")]
    kind: String,
    stripes: usize,
    hash: String,
}

#[derive(Serialize, Deserialize)]
struct Area {
    #[serde(rename = "type")]
    kind: String,
    offset: Number,
    size: Number,
    encryption: String,
    key_size: usize,
}

#[derive(Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "lowercase")]
pub(crate) enum Kdf {
    Pbkdf2 {
        hash: String,
        iterations: u32,
        salt: Bytes,
    },
    Argon2i(Argon2Cost),
    Argon2id(Argon2Cost),
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Argon2Cost {
    pub(crate) time: u32,
    pub(crate) memory: u32,
    pub(crate) cpus: u32,
    pub(crate) salt: Bytes,
}

impl Slot {
    /// A slot for `key` whose area is at `offset`, and what that holds.
    pub(crate) fn new(
        key: &[u8],
        (passphrase, kdf): (&[u8], Kdf),
        offset: u64,
    ) -> Result<(Self, Vec<u8>), Error> {
        let (len, mut area) = (key.len(), vec![0; AREA_BYTES]);
        fill_randomly(&mut area)?;
        let last = (STRIPES - 1) * len..STRIPES * len;
        area[last.clone()].copy_from_slice(key);
        // The merge ends by adding the last stripe, so its result is the stripe that gives the key.
        let stripe = merge(&area[..last.end], &digest::SHA256);
        area[last].copy_from_slice(&stripe);
        Xts::new(&kdf.derive(passphrase, KEY_BYTES)?, 512).encrypt(&mut area, 0);
        let slot = Self {
            kind: "luks2".into(),
            key_size: len,
            af: Stripes {
                kind: "luks1".into(),
                stripes: STRIPES,
                hash: "sha256".into(),
            },
            area: Area {
                kind: "raw".into(),
                offset: Number(offset),
                size: Number(AREA_BYTES as u64),
                encryption: CIPHER.into(),
                key_size: KEY_BYTES,
            },
            kdf,
            priority: None,
        };
        Ok((slot, area))
    }

    /// Refuses what is not supported, or lies past `end`. Returns the work of opening it.
    pub(crate) fn cost(&self, end: u64) -> Result<u64, Error> {
        let (area, key_sizes) = (&self.area, [self.key_size, self.area.key_size]);
        if [&self.kind, &self.af.kind, &area.kind] != ["luks2", "luks1", "raw"] {
            Err(unsupported("a key slot of type", &self.kind))
        } else if area.encryption != CIPHER {
            Err(unsupported("a key slot with the cipher", &area.encryption))
        } else if let Some(bytes) = key_sizes
            .iter()
            .find(|bytes| ![KEY_BYTES / 2, KEY_BYTES].contains(bytes))
        {
            let bits = bytes.saturating_mul(8);
            Err(Error::Unsupported(format!("a key of {bits} bits")))
        } else if self.af.stripes != STRIPES
            || area
                .offset
                .0
                .saturating_add((STRIPES * self.key_size) as u64)
                > end
        {
            Err(Error::Malformed("a key slot does not fit its place"))
        } else {
            // The stripes cost something too.
            Ok(self.kdf.cost().saturating_add(4 * STRIPES as u64))
        }
    }

    /// The key, if the passphrase is right, and otherwise noise.
    pub(crate) fn open(&self, passphrase: &[u8], disk: &dyn ReadAt) -> Result<Vec<u8>, Error> {
        let (hash, mut area) = (hash(&self.af.hash)?.0, vec![0; STRIPES * self.key_size]);
        disk.read_at(&mut area, self.area.offset.0)?;
        Xts::new(&self.kdf.derive(passphrase, self.area.key_size)?, 512).decrypt(&mut area, 0);
        Ok(merge(&area, hash))
    }

    /// Whether its removal has begun. That overwrites it with zeros.
    pub(crate) fn is_wiped(&self, disk: &dyn ReadAt) -> Result<bool, Error> {
        self.cost(disk.size())?;
        let mut area = vec![0; STRIPES * self.key_size];
        disk.read_at(&mut area, self.area.offset.0)?;
        Ok(area.as_chunks().0.contains(&[0; 512]))
    }

    /// Its way to stretch a passphrase, with a new `salt`.
    pub(crate) fn into_kdf(mut self, new: Bytes) -> Kdf {
        let (Kdf::Pbkdf2 { salt, .. }
        | Kdf::Argon2i(Argon2Cost { salt, .. })
        | Kdf::Argon2id(Argon2Cost { salt, .. })) = &mut self.kdf;
        *salt = new;
        self.kdf
    }
}

impl Kdf {
    fn cost(&self) -> u64 {
        match self {
            Self::Pbkdf2 { iterations, .. } => (*iterations).into(),
            Self::Argon2i(cost) | Self::Argon2id(cost) if cost.memory > MOST_MEMORY => u64::MAX,
            Self::Argon2i(cost) | Self::Argon2id(cost) => {
                u64::from(cost.memory) * u64::from(cost.time)
            }
        }
    }

    fn derive(&self, passphrase: &[u8], len: usize) -> Result<Vec<u8>, Error> {
        let mut key = vec![0; len];
        let (variant, cost) = match self {
            Self::Pbkdf2 {
                hash,
                iterations,
                salt,
            } => return stretch(hash, *iterations, salt, passphrase, &mut key).map(|()| key),
            Self::Argon2i(cost) => (Algorithm::Argon2i, cost),
            Self::Argon2id(cost) => (Algorithm::Argon2id, cost),
        };
        let impossible = |_| Error::Malformed("Argon2's costs are impossible");
        // The crate multiplies the lanes before it checks them.
        let lanes = cost.cpus.min(Params::MAX_P_COST + 1);
        let params = Params::new(cost.memory, cost.time, lanes, None).map_err(impossible)?;
        let mut memory = Vec::new();
        (memory.try_reserve_exact(params.block_count())).map_err(std::io::Error::from)?;
        memory.resize(params.block_count(), Block::default());
        Argon2::new(variant, Version::V0x13, params)
            .hash_password_into_with_memory(passphrase, &cost.salt.0, &mut key, memory)
            .map_err(impossible)?;
        Ok(key)
    }
}

impl Digest {
    pub(crate) fn of(&self, key: &[u8]) -> Result<Vec<u8>, Error> {
        let mut digest = vec![0; self.digest.0.len()];
        if self.kind != "pbkdf2" {
            return Err(unsupported("a digest of type", &self.kind));
        }
        stretch(&self.hash, self.iterations, &self.salt, key, &mut digest).map(|()| digest)
    }
}

fn stretch(
    name: &str,
    rounds: u32,
    salt: &Bytes,
    secret: &[u8],
    out: &mut [u8],
) -> Result<(), Error> {
    let rounds = NonZero::new(rounds).ok_or(Error::Malformed("PBKDF2 has no rounds"))?;
    pbkdf2::derive(hash(name)?.1, rounds, &salt.0, secret, out);
    Ok(())
}

pub(crate) fn hash(name: &str) -> Result<(&'static digest::Algorithm, pbkdf2::Algorithm), Error> {
    match name {
        "sha1" => Ok((&digest::SHA1_FOR_LEGACY_USE_ONLY, pbkdf2::PBKDF2_HMAC_SHA1)),
        "sha256" => Ok((&digest::SHA256, pbkdf2::PBKDF2_HMAC_SHA256)),
        "sha384" => Ok((&digest::SHA384, pbkdf2::PBKDF2_HMAC_SHA384)),
        "sha512" => Ok((&digest::SHA512, pbkdf2::PBKDF2_HMAC_SHA512)),
        other => Err(unsupported("the hash", other)),
    }
}

/// LUKS1's AFmerge: adds up the stripes, and hashes the sum between each two.
fn merge(stripes: &[u8], hash: &'static digest::Algorithm) -> Vec<u8> {
    let mut sum = vec![0; stripes.len() / STRIPES];
    let (others, last) = stripes.split_at(stripes.len() - sum.len());
    for stripe in others.chunks(sum.len()) {
        xor(&mut sum, stripe);
        for (index, part) in (0_u32..).zip(sum.chunks_mut(hash.output_len())) {
            let mut context = digest::Context::new(hash);
            context.update(&index.to_be_bytes());
            context.update(part);
            let len = part.len();
            part.copy_from_slice(&context.finish().as_ref()[..len]);
        }
    }
    xor(&mut sum, last);
    sum
}

pub(crate) fn fill_randomly(bytes: &mut [u8]) -> Result<(), Error> {
    let failed = |_| std::io::Error::other("the kernel gives no random bytes").into();
    SystemRandom::new().fill(bytes).map_err(failed)
}
