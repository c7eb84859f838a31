//! Reads the body of a request.

use serde::de::DeserializeOwned;

const HOW_TO_UNLOCK: &str =
    "Decrypt the wrapped_key of GET /clear/lock with age, and send the result as \"key\".";

/// Why a body is refused.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum BodyError {
    /// It does not start with a brace.
    #[error("the body must be a JSON object, in UTF-8")]
    NotAnObject,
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
    let body = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body);
    // serde would also take an array for a struct.
    if !body.trim_ascii_start().starts_with(b"{") {
        return Err(BodyError::NotAnObject);
    }
    let mut json = serde_json::Deserializer::from_slice(body);
    let value = serde_path_to_error::deserialize(&mut json).map_err(invalid)?;
    json.end().map_err(invalid)?;
    Ok(value)
}

/// [`read_body`], with the error as text.
pub fn parse_body<T: DeserializeOwned>(body: &[u8]) -> Result<T, String> {
    read_body(body).map_err(|error| error.to_string())
}

fn invalid(error: impl ToString) -> BodyError {
    let number = "expected a whole number from 0 to 2^64 - 1";
    BodyError::Invalid(error.to_string().replace("expected usize", number))
}
