//! Finds a disk's header (2.1), of which there are two copies, and opens its key slots.

use std::io;

use memory_backend::{Secret, scrubbed_deeply};
use serde::Deserialize;
use serde_json::Value;

use crate::disk::{
    BINARY, CHECKSUM, HASH, MAGIC, MOST, OFFSET_AT, SEQUENCE_AT, SIZE_AT, sizes, start_of,
};
use crate::metadata::Metadata;
use crate::origin::{Origin, UNFINISHED, is_luks1};
use crate::slot::{self, Allowance, Slot};
use crate::{Error, KEY_BYTES, Layout, ReadAt, TOKEN_TYPE};

/// A value takes a hundred times more memory than text. 32 slots and tokens have about a thousand.
const MOST_VALUES: usize = 10_000;
/// For all of our tokens together, each of which may cost age seconds.
const MOST_WRAPPED_BYTES: usize = 1 << 20;

/// A header whose checksum holds.
pub struct Header<'disk> {
    pub(crate) disk: &'disk dyn ReadAt,
    pub(crate) json: Value,
    pub(crate) size: u64,
    /// The copy that the JSON is from, its offset, and the count of changes that it has.
    pub(crate) newest: Vec<u8>,
    pub(crate) newest_at: u64,
    pub(crate) sequence: u64,
    pub(crate) allowance: Allowance,
    /// Whether the other copy is damaged. `cryptsetup repair` mends it.
    pub needs_repair: bool,
}

/// A token of ours.
pub struct Token {
    /// An armoured age file, which holds the passphrase of those slots.
    pub wrapped: String,
    /// The numbers of the key slots.
    pub slots: Vec<u8>,
}

/// One copy as it is on the disk.
struct Copy(Vec<u8>);

impl Copy {
    /// The copy at `offset`, if one starts there. One of an impossible size is cut short.
    fn read(disk: &dyn ReadAt, offset: usize) -> io::Result<Option<Self>> {
        let mut copy = Self(start_of(disk, offset, BINARY)?);
        if copy.0.len() < BINARY || !copy.0.starts_with(MAGIC[usize::from(offset > 0)]) {
            return Ok(None);
        }
        let size = sizes().find(|&size| size as u64 == copy.number(SIZE_AT));
        copy.0 = start_of(disk, offset, size.unwrap_or(4 * BINARY))?;
        Ok(Some(copy))
    }

    fn number(&self, at: usize) -> u64 {
        u64::from_be_bytes(std::array::from_fn(|byte| self.0[at + byte]))
    }

    /// `None` if it is damaged.
    fn json(&self, offset: usize) -> Result<Option<Value>, Error> {
        let is_whole = self.number(SIZE_AT) == self.0.len() as u64
            && self.number(OFFSET_AT) == offset as u64
            && checksum(&self.0).is_some_and(|sum| self.0[CHECKSUM] == sum);
        if !is_whole {
            return Ok(None);
        }
        let text = before_nul(&self.0[BINARY..]);
        if memchr::memchr3_iter(b'{', b'[', b',', text).count() > MOST_VALUES {
            return Err(Error::OverLimit("10000 JSON values"));
        }
        Ok(serde_json::from_slice(text).ok())
    }
}

fn before_nul(bytes: &[u8]) -> &[u8] {
    &bytes[..memchr::memchr(0, bytes).unwrap_or(bytes.len())]
}

fn checksum(copy: &[u8]) -> Option<[u8; 64]> {
    let (hash, _) = slot::hash(str::from_utf8(before_nul(&copy[HASH])).ok()?).ok()?;
    let (mut context, mut sum) = (ring::digest::Context::new(hash), [0; 64]);
    for part in [&copy[..CHECKSUM.start], &sum, &copy[CHECKSUM.end..]] {
        context.update(part);
    }
    sum[..hash.output_len()].copy_from_slice(context.finish().as_ref());
    Some(sum)
}

pub(crate) fn set_checksum(copy: &mut [u8]) {
    let sum = checksum(copy).expect("the hash is ours");
    copy[CHECKSUM].copy_from_slice(&sum);
}

impl<'disk> Header<'disk> {
    /// The newer of the copies that are whole, or `None` for a disk that has no [`Origin`].
    pub fn find(disk: &'disk dyn ReadAt) -> Result<Option<Self>, Error> {
        let start = start_of(disk, 0, BINARY)?;
        if Origin::of(disk)?.is_none() {
            return Ok(None);
        } else if start.starts_with(UNFINISHED) {
            return Err(Error::Unfinished);
        } else if is_luks1(&start) {
            return Err(Error::Luks1);
        }
        let (mut has_first, mut whole) = (false, Vec::new());
        for offset in [0].into_iter().chain(sizes()) {
            if let Some(copy) = Copy::read(disk, offset)? {
                has_first |= offset == 0;
                let sequence = copy.number(SEQUENCE_AT);
                whole.extend(copy.json(offset)?.map(|json| (sequence, copy, json)));
                if offset > 0 {
                    break;
                }
            }
        }
        let needs_repair = whole.len() < 2;
        let newest = whole.into_iter().rev().max_by_key(|(age, ..)| *age);
        let (sequence, copy, json) = newest.ok_or(Error::Damaged)?;
        if !has_first {
            // A file system may have been made over it, which a write as LUKS would destroy.
            return Err(Error::OnlySecondHeader);
        }
        Ok(Some(Self {
            disk,
            json,
            size: copy.number(SIZE_AT),
            newest_at: copy.number(OFFSET_AT),
            newest: copy.0,
            sequence,
            allowance: Allowance(Allowance::WHOLE),
            needs_repair,
        }))
    }

    /// Refuses a disk that no key would open.
    pub fn check(&self) -> Result<(), Error> {
        let metadata = Metadata::read(&self.json)?;
        metadata.layout(self.size, self.disk.size())?;
        let wrapped: usize = self.tokens().iter().map(|it| it.wrapped.len()).sum();
        if metadata.keyslots.is_empty() {
            Err(Error::Erased)
        } else if wrapped > MOST_WRAPPED_BYTES {
            Err(Error::OverLimit("1 MiB of age tokens"))
        } else {
            Ok(())
        }
    }

    /// Its tokens of ours.
    pub fn tokens(&self) -> Vec<Token> {
        let read = |number: u8| {
            let token = &self.json["tokens"][number.to_string()];
            (token["type"] == TOKEN_TYPE).then(|| {
                let slots = token["keyslots"].as_array().into_iter().flatten();
                Token {
                    wrapped: token["wrapped"].as_str().unwrap_or_default().into(),
                    slots: slots.filter_map(|it| it.as_str()?.parse().ok()).collect(),
                }
            })
        };
        (0..MOST).filter_map(read).collect()
    }

    /// Tries `passphrase` on a token's `slots` or, with none named, on all.
    /// Returns the layout and the disk's key. All calls together take about a minute at most.
    pub fn open(
        &mut self,
        passphrase: &[u8],
        slots: Option<&[u8]>,
    ) -> Result<(Layout, Secret), Error> {
        let metadata = Metadata::read(&self.json)?;
        let (segment, layout) = metadata.layout(self.size, self.disk.size())?;
        let is_of_data = |digest: &&crate::metadata::Digest| digest.segments == [segment];
        let digest = metadata.digests.values().find(is_of_data);
        let digest = digest.ok_or(Error::Malformed("the key has no digest"))?;

        let exists = |number: &u8| metadata.keyslots.contains_key(&number.to_string());
        let mut refusal = match slots {
            None => Error::WrongPassphrase,
            Some(named) if named.iter().any(exists) => Error::StaleToken,
            Some(_) => Error::Revoked,
        };
        for number in (0..MOST).filter(|number| slots.is_none_or(|named| named.contains(number))) {
            let name = number.to_string();
            let slot = metadata.keyslots.get(&name);
            let Some(slot) = slot.filter(|_| digest.keyslots.contains(&name)) else {
                continue;
            };
            let mut attempt = || {
                let slot = Slot::deserialize(slot);
                let slot = slot.map_err(|_| Error::Malformed("a key slot is of no known kind"))?;
                let work = slot.cost(layout.offset)?;
                if slots.is_none() && slot.priority == Some(0) {
                    return Ok(None);
                } else if !(self.allowance).spend(work.saturating_add(digest.iterations.into())) {
                    return Err(Error::TooCostly(number));
                }
                let mut key = Secret::new(KEY_BYTES)?;
                let found = slot.open(passphrase, self.disk)?;
                key.copy_from_slice(&found);
                Ok((digest.of(&found)? == digest.digest.0).then_some(key))
            };
            match scrubbed_deeply(&mut attempt) {
                Ok(Some(key)) => return Ok((layout, key)),
                Ok(None) => {}
                Err(error) => refusal = error,
            }
        }
        Err(refusal)
    }
}
