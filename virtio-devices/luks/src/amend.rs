//! Adds a key slot to the header of a disk that exists.

use memory_backend::scrubbed_deeply;
use serde_json::{Value, json};

use crate::create::{copy_of_header, salt};
use crate::disk::{BINARY, MOST, SEQUENCE_AT};
use crate::metadata::Metadata;
use crate::origin::MARK_AT;
use crate::slot::{AREA_BYTES, Slot};
use crate::{Error, Header, NewSlot};

impl Header<'_> {
    /// The writes that add `slot` for the disk's `key`, each with its offset. If each is durable before
    /// the next begins, the disk opens whenever they stop.
    pub fn with_slot(&self, key: &[u8], slot: &NewSlot<'_>) -> Result<[(u64, Vec<u8>); 3], Error> {
        let (metadata, mut json) = (Metadata::read(&self.json)?, self.json.clone());
        let (segment, _) = metadata.layout(self.size, self.disk.size())?;
        let mut digests = metadata.digests.iter();
        let digest = digests.find(|(_, digest)| digest.segments == [segment]);
        let (digest, _) = digest.ok_or(Error::Malformed("the key has no digest"))?;

        let (number, offset) = (free_name(&json["keyslots"])?, self.free_area(&metadata)?);
        let key = key.try_into().expect("it has the size");
        let (added, area) = scrubbed_deeply(|| Slot::new(key, slot.with_kdf(salt()?), offset))?;
        json["keyslots"][&number] = json!(added);
        let opened_by = json["digests"][digest]["keyslots"].as_array_mut();
        opened_by.expect("it has been read").push(json!(number));
        if let Some(token) = slot.token(&number) {
            let name = free_name(&json["tokens"])?;
            json["tokens"][name] = token;
        }

        let (mut binary, text) = (self.newest[..BINARY].to_vec(), json.to_string());
        let sequence = self.sequence.saturating_add(1).to_be_bytes();
        binary[SEQUENCE_AT..][..sequence.len()].copy_from_slice(&sequence);
        let copy = |offset: u64| {
            copy_of_header(&binary, text.as_bytes(), self.newest.len(), offset)
                .map(|it| (offset, it))
        };
        // The copy that was read may be the only whole one, so it is replaced last.
        let other = if self.newest_at == 0 { self.size } else { 0 };
        Ok([(offset, area), copy(other)?, copy(self.newest_at)?])
    }

    /// The first place for a key slot that is clear of all others, whatever their kind.
    fn free_area(&self, metadata: &Metadata) -> Result<u64, Error> {
        let span = |slot: &Value| {
            let number = |name: &str| slot["area"][name].as_str()?.parse::<u64>().ok();
            Some(number("offset")?..number("offset")?.checked_add(number("size")?)?)
        };
        let used: Option<Vec<_>> = metadata.keyslots.values().map(span).collect();
        let used = used.ok_or(Error::Malformed("a key slot has no place"))?;
        let (first, len) = (2 * self.size, AREA_BYTES as u64);
        let end = first.saturating_add(metadata.config.keyslots_size.0);
        let is_free = |start: &u64| {
            used.iter()
                .all(|it| it.end <= *start || it.start >= start + len)
        };
        let mut starts = (first..end.min(MARK_AT as u64).saturating_sub(len)).step_by(BINARY);
        starts.find(is_free).ok_or(Error::TooLarge)
    }
}

fn free_name(taken: &Value) -> Result<String, Error> {
    let mut names = (0..MOST).map(|number| number.to_string());
    names
        .find(|name| taken.get(name).is_none())
        .ok_or(Error::TooLarge)
}
