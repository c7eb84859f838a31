//! Finds a disk's header (2.1), of which there are two copies, and opens its key slots.

use std::io;

use memory_backend::{Secret, scrubbed_deeply};
use serde::Deserialize;
use serde_json::Value;

use crate::disk::{
    BINARY, CHECKSUM, HASH, MAGIC, MOST, OFFSET_AT, SEQUENCE_AT, SIZE_AT, SUBSYSTEM_AT, UUID_AT,
    sizes, start_of,
};
use crate::metadata::Metadata;
use crate::origin::{Origin, UNFINISHED, is_luks1};
use crate::slot::{self, Allowance, Slot};
use crate::{Error, Layout, ReadAt, Token};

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
    /// Whether the other copy lacks the latest change.
    pub is_half_changed: bool,
    /// The length of the disk that has the data, if that is another.
    pub detached_from: Option<u64>,
}

/// A key slot.
pub struct KeySlot {
    /// Its number.
    pub number: u8,
    /// The token of ours that names it. With none, it is for a passphrase or a key file.
    pub token: Option<Token>,
    /// False if it is not for the data, or its removal has begun.
    pub is_a_way_in: bool,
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
        let is_half_changed = needs_repair || whole[0].0 != whole[1].0;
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
            is_half_changed,
            detached_from: None,
        }))
    }

    /// Refuses a disk that no key would open.
    pub fn check(&self) -> Result<(), Error> {
        let metadata = Metadata::read(&self.json)?;
        self.layout()?;
        let wrapped: usize = self.tokens().iter().map(|it| it.wrapped.len()).sum();
        if metadata.keyslots.is_empty() {
            Err(Error::Erased)
        } else if wrapped > MOST_WRAPPED_BYTES {
            Err(Error::OverLimit("1 MiB of age tokens"))
        } else {
            Ok(())
        }
    }

    /// Where the data lies.
    pub fn layout(&self) -> Result<Layout, Error> {
        let own_size = self.detached_from.is_none().then_some(self.size);
        let len = self.detached_from.unwrap_or(self.disk.size());
        Metadata::read(&self.json)?.layout(own_size, len)
    }

    /// As `cryptsetup luksUUID` prints it.
    pub fn uuid(&self) -> String {
        String::from_utf8_lossy(before_nul(&self.newest[UUID_AT..SUBSYSTEM_AT])).into()
    }

    /// The size of the disk's key, as its slots give it.
    pub fn key_bytes(&self) -> Option<u64> {
        let metadata = Metadata::read(&self.json).ok()?;
        let slot = metadata.digest().ok()?.1.keyslots.first()?;
        self.json["keyslots"][slot]["key_size"].as_u64()
    }

    /// Its tokens of ours.
    pub fn tokens(&self) -> Vec<Token> {
        let read = |number: u8| Token::read(number, &self.json["tokens"][number.to_string()]);
        (0..MOST).filter_map(read).collect()
    }

    /// Its key slots.
    pub fn slots(&self) -> Result<Vec<KeySlot>, Error> {
        let (metadata, tokens) = (Metadata::read(&self.json)?, self.tokens());
        let of_data = &metadata.digest()?.1.keyslots;
        let read = |number: u8| {
            let slot = Slot::deserialize(metadata.keyslots.get(&number.to_string())?);
            let is_wiped = slot.is_ok_and(|it| it.is_wiped(self.disk).unwrap_or(false));
            Some(KeySlot {
                number,
                token: tokens.iter().find(|it| it.slots.contains(&number)).cloned(),
                is_a_way_in: of_data.contains(&number.to_string()) && !is_wiped,
            })
        };
        Ok((0..MOST).filter_map(read).collect())
    }

    /// Tries `passphrase` on a token's `slots` or, with none named, on all.
    /// Returns the layout and the disk's key. All calls together take about a minute at most.
    pub fn open(
        &mut self,
        passphrase: &[u8],
        slots: Option<&[u8]>,
    ) -> Result<(Layout, Secret), Error> {
        let metadata = Metadata::read(&self.json)?;
        let (layout, (_, digest)) = (self.layout()?, metadata.digest()?);
        let end_of_slots = self
            .detached_from
            .map_or(layout.offset, |_| self.disk.size());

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
                let work = slot.cost(end_of_slots)?;
                if slots.is_none() && slot.priority == Some(0) {
                    return Ok(None);
                } else if !(self.allowance).spend(work.saturating_add(digest.iterations.into())) {
                    return Err(Error::TooCostly(number));
                }
                let found = slot.open(passphrase, self.disk)?;
                let mut key = Secret::new(found.len())?;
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
