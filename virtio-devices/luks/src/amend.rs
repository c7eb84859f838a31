//! Adds key slots to the header of a disk that exists, and removes them.
//!
//! Each change is a list of writes. If each is durable before the next begins, the disk opens whenever
//! they stop.

use std::ops::Range;

use memory_backend::scrubbed_deeply;
use serde_json::{Value, json};

use crate::create::{copy_of_header, salt};
use crate::disk::{BINARY, MOST, SEQUENCE_AT};
use crate::metadata::{Metadata, keep_slots};
use crate::origin::MARK_AT;
use crate::slot::{AREA_BYTES, Slot};
use crate::{Error, Header, NewSlot, TOKEN_TYPE, Token, token};

/// Bytes for the file that has the header, each with its offset.
pub type Writes = Vec<(u64, Vec<u8>)>;

fn area_of(slot: &Value) -> Result<Range<u64>, Error> {
    let number = |name: &str| slot["area"][name].as_str()?.parse::<u64>().ok();
    let span = || Some(number("offset")?..number("offset")?.checked_add(number("size")?)?);
    span().ok_or(Error::Malformed("a key slot has no place"))
}

impl Header<'_> {
    /// Adds `slot` for the disk's `key`.
    pub fn with_slot(&self, key: &[u8], slot: &NewSlot<'_>) -> Result<Writes, Error> {
        let (metadata, mut json) = (Metadata::read(&self.json)?, self.json.clone());
        let (number, offset) = (free_name(&json["keyslots"])?, self.free_area(&metadata)?);
        let ((added, area), token) = scrubbed_deeply(|| {
            let made = Slot::new(key, slot.with_kdf(salt()?), offset)?;
            Ok::<_, Error>((made, slot.token(&number, key)))
        })?;
        json["keyslots"][&number] = json!(added);
        let opened_by = json["digests"][metadata.digest()?.0]["keyslots"].as_array_mut();
        opened_by.expect("it has been read").push(json!(number));
        if let Some(token) = token {
            let name = free_name(&json["tokens"])?;
            json["tokens"][name] = token;
        }
        self.after(vec![(offset, area)], &json)
    }

    /// Records the `recipients` of a `token` that lists none.
    pub fn with_list(
        &self,
        key: &[u8],
        token: &Token,
        recipients: &[String],
    ) -> Result<Writes, Error> {
        let mut json = self.json.clone();
        scrubbed_deeply(|| {
            token::list(
                &mut json["tokens"][token.number.to_string()],
                recipients,
                key,
            )
        });
        self.after(Vec::new(), &json)
    }

    /// Destroys these slots, and removes our tokens for them. With none, it only makes both copies alike.
    pub fn without_slots(&self, numbers: &[u8]) -> Result<Writes, Error> {
        let (metadata, mut json) = (Metadata::read(&self.json)?, self.json.clone());
        let (names, mut wipes) = (
            Vec::from_iter(numbers.iter().map(u8::to_string)),
            Vec::new(),
        );
        for slot in names.iter().filter_map(|name| metadata.keyslots.get(name)) {
            let (area, room) = (area_of(slot)?, self.room_for_slots(&metadata)?);
            let len = usize::try_from(area.end - area.start).ok();
            let len = len.filter(|_| room.start <= area.start && area.end <= room.end);
            let len = len.ok_or(Error::Malformed("a key slot does not fit its place"))?;
            wipes.push((area.start, vec![0; len]));
        }
        let retain = |all: &mut Value, is_kept: &dyn Fn(&String, &Value) -> bool| {
            all.as_object_mut()
                .into_iter()
                .for_each(|it| it.retain(|name, it| is_kept(name, it)));
        };
        retain(&mut json["keyslots"], &|name, _| !names.contains(name));
        for users in ["digests", "tokens"] {
            keep_slots(&mut json[users], |name| names.iter().all(|it| name != it));
        }
        let is_idle = |it: &Value| it["keyslots"] == json!([]);
        retain(&mut json["tokens"], &|_, it| {
            !is_idle(it) || it["type"] != TOKEN_TYPE
        });
        retain(&mut json["digests"], &|_, it| {
            !is_idle(it) || it["segments"] != json!([])
        });
        self.after(wipes, &json)
    }

    /// Adds both copies of a header with this `json`.
    fn after(&self, mut writes: Writes, json: &Value) -> Result<Writes, Error> {
        let (mut binary, text) = (self.newest[..BINARY].to_vec(), json.to_string());
        let sequence = self.sequence.saturating_add(1).to_be_bytes();
        binary[SEQUENCE_AT..][..sequence.len()].copy_from_slice(&sequence);
        // The copy that was read may be the only whole one, so it is replaced last.
        for offset in [
            if self.newest_at == 0 { self.size } else { 0 },
            self.newest_at,
        ] {
            let copy = copy_of_header(&binary, text.as_bytes(), self.newest.len(), offset);
            writes.push((offset, copy.map_err(|_| Error::Full)?));
        }
        Ok(writes)
    }

    /// The format allows 128 MiB.
    fn room_for_slots(&self, metadata: &Metadata) -> Result<Range<u64>, Error> {
        let first = 2 * self.size;
        self.layout()?;
        Ok(first..first + metadata.config.keyslots_size.0.min(128 << 20))
    }

    /// The first place for a key slot that is clear of all others, whatever their kind.
    fn free_area(&self, metadata: &Metadata) -> Result<u64, Error> {
        let used: Vec<_> = metadata
            .keyslots
            .values()
            .map(area_of)
            .collect::<Result<_, _>>()?;
        let (Range { start: first, end }, len) =
            (self.room_for_slots(metadata)?, AREA_BYTES as u64);
        let is_free = |start: &u64| {
            used.iter()
                .all(|it| it.end <= *start || it.start >= start + len)
        };
        let mut starts = (first..end.min(MARK_AT as u64).saturating_sub(len)).step_by(BINARY);
        starts.find(is_free).ok_or(Error::Full)
    }
}

fn free_name(taken: &Value) -> Result<String, Error> {
    let mut names = (0..MOST).map(|number| number.to_string());
    names
        .find(|name| taken.get(name).is_none())
        .ok_or(Error::TooLarge)
}
