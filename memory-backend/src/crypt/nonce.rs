//! Nonces that cannot repeat: only a counter makes one, and sealing uses it up.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::Fatal;

/// Leave to seal one message.
pub struct Nonce {
    number: u64,
}

impl Nonce {
    pub(super) fn number(&self) -> u64 {
        self.number
    }
}

/// The one counter of a key, or of a family of keys. At a billion nonces a second, it lasts five
/// centuries.
pub struct Nonces(AtomicU64);

impl Nonces {
    /// For a key that has just been made.
    pub(super) fn starting_at(first: u64) -> Self {
        Self(first.into())
    }

    /// One that it has never given before.
    pub fn next(&self) -> Nonce {
        let number = self.0.fetch_add(1, Relaxed);
        Nonce { number }
    }

    /// Skips ahead to the nonce that a stored format prescribes. It never goes back.
    pub(super) fn skip_to(&self, number: u64) -> Result<Nonce, Fatal> {
        let is_unused = self.0.fetch_max(number + 1, Relaxed) <= number;
        let nonce = is_unused.then_some(Nonce { number });
        nonce.ok_or(Fatal::Crypto("find an unused nonce"))
    }

    /// Every nonce so far is below this.
    pub(super) fn bound(&self) -> u64 {
        self.0.load(Relaxed)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_skip_never_reaches_a_nonce_that_may_have_been_used() {
        let nonces = Nonces::starting_at(0);
        assert_eq!(nonces.next().number(), 0);
        assert_eq!(nonces.skip_to(5).unwrap().number(), 5);
        assert!((0..=5).all(|number| nonces.skip_to(number).is_err()));
        assert_eq!(nonces.next().number(), 6);
    }
}
