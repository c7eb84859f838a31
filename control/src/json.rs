//! Reads JSON as people save it, and names what makes it no JSON.

use std::io;
use std::path::Path;

use serde::de::{self, DeserializeOwned};

use crate::input::read_file;

const MAX_FILE: u64 = 16 << 20;

/// Why a text is not JSON, where a parser would name another cause.
#[derive(Debug, thiserror::Error)]
pub enum NotJson {
    /// It has `//`, `/*` or `#` outside a string.
    #[error("line {0} has a comment, which JSON does not allow. Remove it.")]
    Comment(usize),
    /// Windows saves some files so.
    #[error("it is UTF-16. Save it as UTF-8.")]
    Utf16,
}

/// Why a JSON file cannot be used. Its messages follow the file's name.
#[derive(Debug, thiserror::Error)]
pub enum JsonFileError {
    /// It cannot be read, or is too large.
    #[error(transparent)]
    Read(#[from] io::Error),
    /// It is not JSON.
    #[error(transparent)]
    NotJson(#[from] NotJson),
    /// Its syntax or a field is wrong. The text says where.
    #[error("{0}")]
    Invalid(serde_json::Error),
}

/// Reads a JSON file of up to 16 MiB.
pub fn read_json_file<T: DeserializeOwned>(path: &Path) -> Result<T, JsonFileError> {
    let file = read_file(path, MAX_FILE)?;
    deserialize(json_text(&file)?).map_err(JsonFileError::Invalid)
}

/// What a JSON parser should get of `bytes`: all but a byte order mark.
pub fn json_text(bytes: &[u8]) -> Result<&[u8], NotJson> {
    if let [0xFF, 0xFE, ..] | [0xFE, 0xFF, ..] = bytes {
        return Err(NotJson::Utf16);
    }
    let text = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
    for (number, line) in (1..).zip(text.split(|&byte| byte == b'\n')) {
        if has_comment(line) {
            return Err(NotJson::Comment(number));
        }
    }
    Ok(text)
}

/// No string of JSON spans two lines.
fn has_comment(mut line: &[u8]) -> bool {
    let mut is_in_string = false;
    loop {
        line = match (line, is_in_string) {
            ([], _) => return false,
            ([b'#', ..] | [b'/', b'/' | b'*', ..], false) => return true,
            ([b'\\', _, rest @ ..], true) => rest,
            ([byte, rest @ ..], _) => {
                is_in_string ^= *byte == b'"';
                rest
            }
        };
    }
}

/// An error names the field.
pub(crate) fn deserialize<T: DeserializeOwned>(text: &[u8]) -> serde_json::Result<T> {
    let mut json = serde_json::Deserializer::from_slice(text);
    let value = serde_path_to_error::deserialize(&mut json).map_err(de::Error::custom)?;
    json.end()?;
    Ok(value)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn read(bytes: impl AsRef<[u8]>) -> Result<Value, JsonFileError> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, bytes).unwrap();
        read_json_file(file.path())
    }

    #[test]
    fn a_comment_is_named_with_its_line() {
        for (text, line) in [
            ("// mine\n{}", 1),
            ("\u{feff}{\r\n\"a\": 1 /* b */}", 2),
            ("{\"a\\\\\": 1,\n\n# b\n}", 3),
            ("{\"a\": \"\\\"\"} // b", 1),
        ] {
            let message = read(text).unwrap_err().to_string();
            assert!(
                message.starts_with(&format!("line {line} has a comment")),
                "{message}"
            );
        }
        assert!(matches!(
            read(b"\xFF\xFE{\0}\0"),
            Err(JsonFileError::NotJson(NotJson::Utf16))
        ));
    }

    #[test]
    fn nothing_in_a_string_is_a_comment() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..300 {
            let mut string = || -> String {
                let piece = |_| rng.choice(["/", "*", "#", "\\", "\"", "\n", "é"]).unwrap();
                (0..6).map(piece).collect()
            };
            let value = json!({string(): [string(), string()]});
            assert_eq!(read(format!("\u{feff}{value}\r\n")).unwrap(), value);
        }
    }
}
