//! Finds a disk's header (2.1), of which there are two copies, and opens its key slots.

use std::io;
use std::ops::Range;

use memory_backend::{Secret, scrubbed_deeply};
use serde::Deserialize;
use serde_json::Value;

use crate::metadata::Metadata;
use crate::origin::{Origin, UNFINISHED, is_luks1};
use crate::slot::{self, Allowance, Slot};
use crate::{Error, KEY_BYTES, Layout};

/// The type of the tokens that hold a key slot's passphrase, wrapped with age.
pub const TOKEN_TYPE: &str = "cryptvmm-age";

pub(crate) const MAGIC: [&[u8; 8]; 2] = [b"LUKS\xba\xbe\0\x02", b"SKUL\xba\xbe\0\x02"];
/// The JSON follows this many bytes of binary fields.
pub(crate) const BINARY: usize = 4096;
pub(crate) const SIZE_AT: usize = 8;
pub(crate) const SEQUENCE_AT: usize = 16;
pub(crate) const HASH: Range<usize> = 72..104;
pub(crate) const SALT: Range<usize> = 104..168;
pub(crate) const UUID_AT: usize = 168;
pub(crate) const SUBSYSTEM_AT: usize = 208;
pub(crate) const OFFSET_AT: usize = 256;
const CHECKSUM: Range<usize> = 448..512;
/// The most key slots, and the most tokens.
pub(crate) const MOST: u8 = 32;
/// A value takes a hundred times more memory than text. 32 slots and tokens have about a thousand.
const MOST_VALUES: usize = 10_000;
/// For all of our tokens together, each of which may cost age seconds.
const MOST_WRAPPED_BYTES: usize = 1 << 20;

/// The sizes that a copy may have. The second starts where the first ends.
pub(crate) fn sizes() -> impl Iterator<Item = usize> {
    (14..=22).map(|bits| 1 << bits)
}

/// A disk.
pub trait ReadAt {
    /// Its length in bytes.
    fn size(&self) -> u64;

    /// Fills `buffer`, which lies inside it.
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()>;
}

impl ReadAt for Vec<u8> {
    fn size(&self) -> u64 {
        self.len() as u64
    }

    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        let rest = usize::try_from(offset).ok().and_then(|at| self.get(at..));
        io::Read::read_exact(&mut rest.unwrap_or_default(), buffer)
    }
}

/// A header whose checksum holds.
pub struct Header<'disk> {
    disk: &'disk dyn ReadAt,
    json: Value,
    size: u64,
    allowance: Allowance,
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

pub(crate) fn start_of(disk: &dyn ReadAt, offset: usize, most: usize) -> io::Result<Vec<u8>> {
    let left = disk.size().saturating_sub(offset as u64);
    let mut bytes = vec![0; usize::try_from(left).unwrap_or(most).min(most)];
    if !bytes.is_empty() {
        disk.read_at(&mut bytes, offset as u64)?;
    }
    Ok(bytes)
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
                let (age, size) = (copy.number(SEQUENCE_AT), copy.number(SIZE_AT));
                whole.extend(copy.json(offset)?.map(|json| (age, size, json)));
                if offset > 0 {
                    break;
                }
            }
        }
        let needs_repair = whole.len() < 2;
        let newest = whole.into_iter().rev().max_by_key(|(age, ..)| *age);
        let (_, size, json) = newest.ok_or(Error::Damaged)?;
        if !has_first {
            // A file system may have been made over it, which a write as LUKS would destroy.
            return Err(Error::OnlySecondHeader);
        }
        Ok(Some(Self {
            disk,
            json,
            size,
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

/// Reads `disk` as it is, and then with `json` in a header whose checksum holds.
#[cfg(any(test, feature = "fuzzing"))]
pub fn fuzz_header(mut disk: Vec<u8>, json: &[u8]) -> bool {
    drop(Header::find(&disk));
    let Ok(copies) = crate::create::both_copies(json, 4 * BINARY) else {
        return false;
    };
    disk.resize(disk.len().max(copies.len()), 0);
    disk[..copies.len()].copy_from_slice(&copies);
    let Ok(Some(mut header)) = Header::find(&disk) else {
        return false;
    };
    drop(header.check());
    header.allowance = Allowance(50_000);
    let slots = header.tokens().pop().map(|token| token.slots);
    let opened = header.open(b"fuzz", slots.as_deref());
    opened.is_ok_and(|(layout, _)| {
        assert!(layout.offset >= copies.len() as u64);
        assert!(layout.offset + layout.len.unwrap_or(0) <= disk.size());
        true
    })
}
