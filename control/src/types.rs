//! The bodies of requests and replies.

use memory_backend::Stats;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// The reply to `GET /clear`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ClearStatus {
    /// The size of Clear: the most frames that may hold plaintext.
    pub pages: usize,
    /// Frames that hold plaintext now.
    pub resident: usize,
    /// The highest `resident` since the start or the last resize.
    pub peak: usize,
    /// Pages that exist only as ciphertext.
    pub crypt: usize,
    /// Faults that brought a page into Clear.
    pub faults: u64,
    /// Pages taken out of Clear.
    pub evictions: u64,
    /// Pages brought in ahead of a fault.
    pub prefetched: u64,
    /// Reads and writes of a page outside Clear, by devices and the loader.
    pub bounced: u64,
    /// Uses of a page that KVM's dirty log reported.
    pub hits_seen: u64,
    /// The size of the tables, keys, nonces and tags.
    pub metadata_bytes: usize,
}

impl From<Stats> for ClearStatus {
    fn from(stats: Stats) -> Self {
        Self {
            pages: stats.pages,
            resident: stats.resident,
            peak: stats.peak,
            crypt: stats.crypt,
            faults: stats.faults,
            evictions: stats.evictions,
            prefetched: stats.prefetched,
            bounced: stats.bounced,
            hits_seen: stats.hits_seen,
            metadata_bytes: stats.metadata_bytes,
        }
    }
}

/// The body of `PATCH /clear`.
#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Resize {
    pub(crate) pages: usize,
}

/// The body of every error, as in Firecracker.
#[derive(Serialize, Deserialize)]
pub(crate) struct Fault {
    pub(crate) fault_message: String,
}

/// Reads a JSON object, with or without a byte order mark. An error names the field.
pub(crate) fn parse<T: DeserializeOwned>(body: &[u8]) -> Result<T, String> {
    let body = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body);
    // serde would also take an array for a struct.
    if !body.trim_ascii_start().starts_with(b"{") {
        return Err("the body must be a JSON object, in UTF-8".into());
    }
    let mut json = serde_json::Deserializer::from_slice(body);
    let value = serde_path_to_error::deserialize(&mut json).map_err(|error| {
        let text = format!("bad request body: {error}");
        text.replace(
            "expected usize",
            "expected a whole number from 0 to 2^64 - 1",
        )
    })?;
    json.end()
        .map_err(|error| format!("bad request body: {error}"))?;
    Ok(value)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_damaged_body_is_refused_or_read_as_json_reads_it() {
        let mut rng = fastrand::Rng::with_seed(9);
        let mut accepted = 0;
        for _ in 0..20_000 {
            let mut body = br#"{"pages": 1024}"#.to_vec();
            for _ in 0..rng.u8(1..3) {
                let byte = *rng.choice(b"{}[]\":,-.e09 \r\n\xff").unwrap();
                body.insert(rng.usize(..=body.len()), byte);
            }
            if let Ok(Resize { pages }) = parse(&body) {
                let value: serde_json::Value = serde_json::from_slice(&body).unwrap();
                assert_eq!(value, serde_json::json!({ "pages": pages }));
                accepted += 1;
            }
        }
        assert!(accepted > 100);
    }
}
