//! Our tokens. Each holds the passphrase of a key slot as an age file, and lists that file's recipients.
//!
//! An age file does not say whom it is for, and a later key must be wrapped to them again. Anyone who
//! can write to the disk could add to the list, so it has an HMAC under the disk's key.

use base64::prelude::{BASE64_STANDARD, Engine};
use ring::hmac;
use serde_json::{Value, json};

use crate::TOKEN_TYPE;

/// A token of ours.
#[derive(Clone)]
pub struct Token {
    /// Its number among the header's tokens.
    pub number: u8,
    /// An armoured age file, which holds the passphrase of those slots.
    pub wrapped: String,
    /// The numbers of the key slots.
    pub slots: Vec<u8>,
    /// Those whom it claims to be for. One of an earlier release has none.
    pub recipients: Vec<String>,
    hmac: Vec<u8>,
}

fn signed(recipients: &[String]) -> Vec<u8> {
    json!([TOKEN_TYPE, recipients]).to_string().into()
}

impl Token {
    pub(crate) fn read(number: u8, token: &Value) -> Option<Self> {
        let texts = |name: &str| {
            token[name]
                .as_array()
                .into_iter()
                .flatten()
                .filter_map(Value::as_str)
        };
        let hmac = BASE64_STANDARD.decode(token["hmac"].as_str().unwrap_or_default());
        (token["type"] == TOKEN_TYPE).then(|| Self {
            number,
            wrapped: token["wrapped"].as_str().unwrap_or_default().into(),
            slots: texts("keyslots").filter_map(|it| it.parse().ok()).collect(),
            recipients: texts("recipients").map(Into::into).collect(),
            hmac: hmac.unwrap_or_default(),
        })
    }

    /// Whether someone who had the disk's `key` has listed its recipients. Call it on scrubbed stack.
    pub fn is_vouched_for(&self, key: &[u8]) -> bool {
        let key = hmac::Key::new(hmac::HMAC_SHA256, key);
        hmac::verify(&key, &signed(&self.recipients), &self.hmac).is_ok()
    }
}

pub(crate) fn write(slot: &str, (wrapped, recipients): (&str, &[String]), key: &[u8]) -> Value {
    let mut token = json!({"type": TOKEN_TYPE, "keyslots": [slot], "wrapped": wrapped});
    if !recipients.is_empty() {
        list(&mut token, recipients, key);
    }
    token
}

pub(crate) fn list(token: &mut Value, recipients: &[String], key: &[u8]) {
    let hmac = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, key), &signed(recipients));
    token["recipients"] = json!(recipients);
    token["hmac"] = BASE64_STANDARD.encode(hmac).into();
}
