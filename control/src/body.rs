//! Reads the body of a request.

use serde::de::DeserializeOwned;

use crate::json::{self, NotJson};

const HOW_TO_UNLOCK: &str =
    "Decrypt the wrapped_key of GET /clear/lock with age, and send the result as \"key\".";

/// Why a body is refused.
#[derive(Debug, thiserror::Error)]
pub enum BodyError {
    /// It does not start with a brace.
    #[error("the body must be a JSON object, in UTF-8")]
    NotAnObject,
    /// It has a comment, or another encoding.
    #[error("bad request body: {0}")]
    NotJson(#[from] NotJson),
    /// It is no JSON, or not what the route takes. The text names the field.
    #[error("bad request body: {0}")]
    Invalid(String),
    /// It holds a secret that the VMM must never have.
    #[error("never send an identity: a copy here would open later locks. {HOW_TO_UNLOCK}")]
    Identity,
    /// An action has a key, and no use for one.
    #[error("key: only Unlock takes one")]
    NeedlessKey,
    /// The key is missing, or is not one.
    #[error("key: it must be 64 hexadecimal digits. {HOW_TO_UNLOCK}")]
    Key,
    /// The time to watch is out of range.
    #[error("milliseconds: the time to watch is from 10 ms to 10 minutes")]
    Period,
}

/// Reads a JSON object, with or without a byte order mark.
pub fn read_body<T: DeserializeOwned>(body: &[u8]) -> Result<T, BodyError> {
    let body = json::json_text(body)?;
    // serde would also take an array for a struct.
    if !body.trim_ascii_start().starts_with(b"{") {
        return Err(BodyError::NotAnObject);
    }
    json::deserialize(body).map_err(invalid)
}

fn invalid(error: serde_json::Error) -> BodyError {
    let number = "expected a whole number from 0 to 2^64 - 1";
    BodyError::Invalid(error.to_string().replace("expected usize", number))
}
