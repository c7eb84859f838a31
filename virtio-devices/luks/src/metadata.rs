//! The JSON of a header (3), and the checks of where the data lies.

use std::collections::BTreeMap;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::Error;

pub(crate) const CIPHER: &str = "aes-xts-plain64";

/// Where a disk's data lies, and how it is cut into sectors.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Layout {
    /// The start on the disk: a multiple of 4096 bytes.
    pub offset: u64,
    /// The length, unless the data goes on to the disk's end.
    pub len: Option<u64>,
    /// From 512 to 4096 bytes.
    pub sector: usize,
    /// The tweak of the first sector.
    pub first_tweak: u64,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Metadata {
    /// Each is read when it is needed, so that one of an unknown kind is in nobody's way.
    pub(crate) keyslots: BTreeMap<String, Value>,
    pub(crate) tokens: BTreeMap<String, Value>,
    pub(crate) segments: BTreeMap<String, Segment>,
    pub(crate) digests: BTreeMap<String, Digest>,
    pub(crate) config: Config,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Segment {
    #[serde(rename = "type")]
    pub(crate) kind: String,
    pub(crate) offset: Number,
    pub(crate) size: String,
    pub(crate) iv_tweak: Number,
    pub(crate) encryption: String,
    pub(crate) sector_size: usize,
    #[serde(default, skip_serializing)]
    pub(crate) integrity: Option<Value>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Digest {
    #[serde(rename = "type")]
    pub(crate) kind: String,
    pub(crate) keyslots: Vec<String>,
    pub(crate) segments: Vec<String>,
    pub(crate) hash: String,
    pub(crate) iterations: u32,
    pub(crate) salt: Bytes,
    pub(crate) digest: Bytes,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Config {
    pub(crate) json_size: Number,
    pub(crate) keyslots_size: Number,
}

/// A 64-bit number, which the format writes as a string.
#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub(crate) struct Number(pub(crate) u64);

impl TryFrom<String> for Number {
    type Error = std::num::ParseIntError;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse().map(Self)
    }
}

impl From<Number> for String {
    fn from(number: Number) -> Self {
        number.0.to_string()
    }
}

/// A salt or a digest, in Base64.
#[derive(Clone, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub(crate) struct Bytes(pub(crate) Vec<u8>);

impl TryFrom<String> for Bytes {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let bytes = BASE64_STANDARD.decode(text).ok();
        let bytes = bytes.filter(|bytes| (16..=64).contains(&bytes.len()));
        bytes.map(Self).ok_or("not 16 to 64 bytes")
    }
}

impl From<Bytes> for String {
    fn from(bytes: Bytes) -> Self {
        BASE64_STANDARD.encode(bytes.0)
    }
}

/// Takes the slots that are not `kept` out of each digest or token among `all`.
pub(crate) fn keep_slots(all: &mut Value, is_kept: impl Fn(&Value) -> bool) {
    let all = all.as_object_mut().into_iter().flatten();
    let lists = all.filter_map(|(_, it)| it.get_mut("keyslots")?.as_array_mut());
    lists.for_each(|list| list.retain(&is_kept));
}

/// Names a word of the header, which may be of any length and hold anything.
pub(crate) fn unsupported(what: &str, word: &str) -> Error {
    let word: String = word.chars().take(40).collect();
    Error::Unsupported(format!("{what} {word:?}"))
}

impl Metadata {
    /// The name of the digest of the data's key, and that digest.
    pub(crate) fn digest(&self) -> Result<(&String, &Digest), Error> {
        let is_of_data = |(_, it): &(_, &Digest)| it.segments.iter().eq(self.segments.keys());
        let found = self.digests.iter().find(is_of_data);
        found.ok_or(Error::Malformed("the key has no digest"))
    }

    pub(crate) fn read(json: &Value) -> Result<Self, Error> {
        if let Some(needed) = json["config"]["requirements"]["mandatory"][0].as_str() {
            return Err(match needed.contains("line-reencrypt") {
                true => Error::Reencrypting,
                false => unsupported("the requirement", needed),
            });
        }
        Self::deserialize(json).map_err(|_| Error::Malformed("a field is missing or wrong"))
    }

    /// The layout of the one segment on a disk of `len` bytes. That starts with a header
    /// of `header_size`, unless the header is detached.
    pub(crate) fn layout(&self, header_size: Option<u64>, len: u64) -> Result<Layout, Error> {
        let (1, Some(segment)) = (self.segments.len(), self.segments.values().next()) else {
            return Err(Error::Unsupported("other than one segment".into()));
        };
        let (offset, sector) = (segment.offset.0, segment.sector_size);
        let size = (segment.size != "dynamic").then(|| segment.size.parse::<u64>());
        let size = (size.transpose()).map_err(|_| Error::Malformed("the data has no size"))?;
        if segment.kind != "crypt" {
            Err(unsupported("a segment of type", &segment.kind))
        } else if segment.encryption != CIPHER {
            Err(unsupported("the cipher", &segment.encryption))
        } else if segment.integrity.is_some() {
            Err(Error::Unsupported("dm-integrity".into()))
        } else if ![512, 1024, 2048, 4096].contains(&sector) {
            Err(Error::Malformed("the size of a sector is impossible"))
        } else if header_size.is_some_and(|size| {
            offset < self.config.keyslots_size.0.saturating_add(2 * size) || offset == len
        }) {
            Err(Error::Detached)
        } else if !offset.is_multiple_of(4096) {
            Err(Error::Unsupported(
                "data that is not aligned to 4 KiB".into(),
            ))
        } else if offset.saturating_add(size.unwrap_or(0)) > len {
            Err(Error::Cut)
        } else {
            let layout = Layout {
                offset,
                len: size,
                sector,
                first_tweak: segment.iv_tweak.0,
            };
            Ok(layout)
        }
    }
}
