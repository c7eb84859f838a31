//! The tokens of version 2: the time of expiry and its HMAC-SHA-256, in hexadecimal. None is stored,
//! so a guest can have any number.

use std::time::Duration;

use ring::hmac::{self, HMAC_SHA256, Key};
use rustix::time::{ClockId, clock_gettime};

/// It runs on while the host sleeps.
pub(crate) fn now() -> Duration {
    Duration::try_from(clock_gettime(ClockId::Boottime)).unwrap_or_default()
}

pub(crate) fn issue(key: &[u8], expiry: Duration) -> String {
    let expiry = u64::try_from(expiry.as_millis()).unwrap_or(0).to_be_bytes();
    let tag = hmac::sign(&Key::new(HMAC_SHA256, key), &expiry);
    hex::encode([&expiry, tag.as_ref()].concat())
}

pub(crate) fn is_valid(key: &[u8], token: &[u8], now: Duration) -> bool {
    let bytes = hex::decode(token).unwrap_or_default();
    bytes.split_first_chunk().is_some_and(|(expiry, tag)| {
        hmac::verify(&Key::new(HMAC_SHA256, key), expiry, tag).is_ok()
            && now < Duration::from_millis(u64::from_be_bytes(*expiry))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_token_holds_only_unchanged_under_its_key_and_until_it_expires() {
        let at = Duration::from_secs;
        let token = issue(&[1; 32], at(100)).into_bytes();
        assert!(is_valid(&[1; 32], &token, at(99)));
        assert!(!is_valid(&[1; 32], &token, at(100)));
        assert!(!is_valid(&[2; 32], &token, at(99)));
        for place in 0..token.len() {
            let mut changed = token.clone();
            changed[place] = if token[place] == b'f' { b'e' } else { b'f' };
            assert!(!is_valid(&[1; 32], &changed, at(0)));
            assert!(!is_valid(&[1; 32], &token[..place], at(0)));
        }
    }
}
