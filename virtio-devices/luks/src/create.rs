//! Makes the header of a new disk.

use std::collections::BTreeMap;

use memory_backend::{Secret, scrubbed_deeply};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::disk::{self, BINARY, HASH, MAGIC, MOST, SALT};
use crate::header::set_checksum;
use crate::metadata::{Bytes, CIPHER, Config, Digest, Metadata, Number, Segment, keep_slots};
use crate::origin::{MARK, MARK_AT, SUBSYSTEM};
use crate::slot::{Argon2Cost, Kdf, Slot, fill_randomly};
use crate::{Error, Header, KEY_BYTES, Layout, TOKEN_TYPE, token};

/// Where the data of a new disk starts, as with `cryptsetup`.
pub const DATA_OFFSET: u64 = 16 << 20;
/// The fewest that `cryptsetup` accepts. What they stretch is random, and needs no more.
const ROUNDS: u32 = 1000;
/// Of each copy. There is then room for some 30 more post-quantum recipients.
const SPARE_JSON: usize = 96 << 10;

/// A key slot that is to be made.
pub enum NewSlot<'a> {
    /// One whose passphrase is random, and kept in a token.
    Token {
        /// The passphrase.
        secret: &'a [u8],
        /// The same, as an armoured age file.
        wrapped: &'a str,
        /// Those who can open that, if they are known.
        recipients: &'a [String],
    },
    /// One for a person's passphrase, with Argon2id at 1 GiB and four passes.
    Passphrase(&'a [u8]),
}

/// All of a new disk that precedes its data, its layout and its random key.
pub type Formatted = (Vec<u8>, Layout, Secret);

/// Makes a disk with these `slots`.
pub fn format(slots: &[NewSlot<'_>]) -> Result<Formatted, Error> {
    if slots.len() > MOST.into() {
        return Err(Error::TooLarge);
    }
    formatted(&Vec::from_iter((0..).zip(slots)), None)
}

impl Header<'_> {
    /// Makes a disk that is to take this one's place. It keeps the UUID, the label, the sectors, the
    /// flags and other programs' tokens. Each of the `slots` has the number and the cost of one here.
    pub fn successor(&self, slots: &[(u8, &NewSlot<'_>)]) -> Result<Formatted, Error> {
        formatted(slots, Some(self))
    }
}

fn formatted(slots: &[(u8, &NewSlot<'_>)], like: Option<&Header<'_>>) -> Result<Formatted, Error> {
    // As the guest's sectors, so that its partition table means the same under dm-crypt.
    let (mut sector, mut first_tweak) = (512, 0);
    if let Some(earlier) = like {
        Layout {
            sector,
            first_tweak,
            ..
        } = earlier.layout()?;
    }
    let layout = Layout {
        offset: DATA_OFFSET,
        len: None,
        sector,
        first_tweak,
    };
    let mut key = Secret::new(KEY_BYTES)?;
    let start = scrubbed_deeply(|| {
        fill_randomly(&mut key)?;
        start_of_disk((&key, layout), slots, like)
    })?;
    Ok((start, layout, key))
}

fn start_of_disk(
    (key, layout): (&[u8], Layout),
    slots: &[(u8, &NewSlot<'_>)],
    like: Option<&Header<'_>>,
) -> Result<Vec<u8>, Error> {
    let earlier = like.map_or(&Value::Null, |it| &it.json);
    let mut others = earlier["tokens"].clone();
    keep_slots(&mut others, |name| {
        slots
            .iter()
            .any(|(number, _)| name.as_str() == Some(&number.to_string()))
    });
    let others = others
        .as_object()
        .into_iter()
        .flat_map(|it| it.values().cloned());
    let ours = slots
        .iter()
        .filter_map(|(number, slot)| slot.token(&number.to_string(), key));
    let tokens = ours.chain(others.filter(|it| it["type"] != TOKEN_TYPE));
    let tokens = BTreeMap::from_iter((0..).map(|number: u8| number.to_string()).zip(tokens));
    let needed = BINARY + json!(tokens).to_string().len() + 512 * slots.len() + SPARE_JSON;
    let size = disk::sizes().find(|&size| size >= needed && tokens.len() <= MOST.into());
    let size = size.ok_or(Error::TooLarge)?;

    let (mut keyslots, mut areas) = (BTreeMap::new(), Vec::new());
    for (number, slot) in slots {
        let (name, offset) = (number.to_string(), 2 * size + areas.len());
        let (passphrase, usual) = slot.with_kdf(salt()?);
        let (priority, kdf) = match Slot::deserialize(&earlier["keyslots"][&name]) {
            Ok(earlier) => (earlier.priority, earlier.into_kdf(salt()?)),
            Err(_) => (None, usual),
        };
        let (mut slot, area) = Slot::new(key, (passphrase, kdf), offset as u64)?;
        slot.priority = priority;
        keyslots.insert(name, json!(slot));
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
        iv_tweak: Number(layout.first_tweak),
        encryption: CIPHER.into(),
        sector_size: layout.sector,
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
    let mut json = json!(metadata);
    if let Some(flags) = earlier["config"].get("flags") {
        json["config"]["flags"] = flags.clone();
    }
    let copies = both_copies(json.to_string().as_bytes(), size, like)?;
    let mut start = [copies, areas].concat();
    start.resize(MARK_AT, 0);
    start.extend(MARK);
    Ok(start)
}

impl NewSlot<'_> {
    /// Its token, if it is the slot with this `number` for `key`.
    pub(crate) fn token(&self, number: &str, key: &[u8]) -> Option<Value> {
        let Self::Token {
            wrapped,
            recipients,
            ..
        } = self
        else {
            return None;
        };
        Some(token::write(number, (wrapped, recipients), key))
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

pub(crate) fn both_copies(
    json: &[u8],
    size: usize,
    like: Option<&Header<'_>>,
) -> Result<Vec<u8>, Error> {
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
    if let Some(earlier) = like {
        for name in [disk::LABEL, disk::UUID_AT..disk::SUBSYSTEM_AT] {
            binary[name.clone()].copy_from_slice(&earlier.newest[name]);
        }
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
