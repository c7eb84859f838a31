//! The document as text, and how a patch changes it.

use std::sync::Arc;

use memory_backend::{Secret, scrubbed_deeply};
use serde_json::{Map, Value};

use crate::Error;

/// A document that waits for its VM's memory. It is kept from swap and core dumps, and wiped with
/// its last clone, but it is not sealed.
#[derive(Clone, Debug)]
pub struct Document(Arc<Secret>);

impl Document {
    /// Reads any JSON value that takes at most `limit` bytes without its white space.
    pub fn parse(json: &[u8], limit: usize) -> Result<Self, Error> {
        scrubbed_deeply(|| Self::holding(&compact(&parse(json)?, limit)?))
    }

    /// A copy, changed by a JSON merge patch.
    pub fn patched(&self, patch: &[u8], limit: usize) -> Result<Self, Error> {
        scrubbed_deeply(|| Self::holding(&patched(&self.0, patch, limit)?))
    }

    /// Its value.
    pub fn get(&self) -> Result<Value, Error> {
        scrubbed_deeply(|| parse(&self.0))
    }

    /// Its text.
    pub fn expose(&self) -> &[u8] {
        &self.0
    }

    fn holding(text: &[u8]) -> Result<Self, Error> {
        let mut secret = Secret::new(text.len())?;
        secret.copy_from_slice(text);
        Ok(Self(Arc::new(secret)))
    }
}

pub(crate) fn parse(json: &[u8]) -> Result<Value, Error> {
    let json = json.strip_prefix("\u{feff}".as_bytes()).unwrap_or(json);
    Ok(serde_json::from_slice(json)?)
}

pub(crate) fn compact(value: &Value, limit: usize) -> Result<Vec<u8>, Error> {
    let text = serde_json::to_vec(value)?;
    match text.len() {
        len if len > limit => Err(Error::TooLarge { len, limit }),
        _ => Ok(text),
    }
}

pub(crate) fn patched(text: &[u8], patch: &[u8], limit: usize) -> Result<Vec<u8>, Error> {
    compact(&merge(parse(text)?, parse(patch)?), limit)
}

/// RFC 7396: objects merge, a null removes a member, and anything else replaces.
fn merge(target: Value, patch: Value) -> Value {
    let Value::Object(changes) = patch else {
        return patch;
    };
    let mut members = match target {
        Value::Object(members) => members,
        _ => Map::new(),
    };
    for (name, change) in changes {
        let old = members.remove(&name).unwrap_or_default();
        if !change.is_null() {
            members.insert(name, merge(old, change));
        }
    }
    members.into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_patch_merges_objects_removes_by_null_and_replaces_the_rest() {
        for (before, patch, after) in [
            (
                r#"{"a":{"b":1,"c":2}}"#,
                r#"{"a":{"b":null,"d":3}}"#,
                r#"{"a":{"c":2,"d":3}}"#,
            ),
            (
                r#"{"a":[1,2],"z":null}"#,
                r#"{"a":[null]}"#,
                r#"{"a":[null],"z":null}"#,
            ),
            (
                r#"{"a":"x"}"#,
                r#"{"a":{"b":{"c":null}}}"#,
                r#"{"a":{"b":{}}}"#,
            ),
            (r#"{"a":1}"#, "\u{feff} \"é\"\r\n", r#""é""#),
        ] {
            let document = Document::parse(before.as_bytes(), 100).unwrap();
            let document = document.patched(patch.as_bytes(), 100).unwrap();
            assert_eq!(document.expose(), after.as_bytes());
        }
    }

    #[test]
    fn white_space_does_not_count_and_neither_errors_nor_debug_quote_the_data() {
        let document = Document::parse(br#"{ "a": "hunter2" }"#, 15).unwrap();
        let mut texts = vec![format!("{document:?}")];
        for json in [
            r#"{"ab":"hunter2"}"#,
            r#"{"a": hunter2}"#,
            &"[".repeat(9999),
        ] {
            texts.push(
                Document::parse(json.as_bytes(), 15)
                    .unwrap_err()
                    .to_string(),
            );
        }
        assert!(texts[1].contains("16 bytes") && texts[2].contains("not JSON"));
        assert!(!texts.concat().contains("hunter2"));
    }
}
