//! Builds the front of a snapshot's file: all that is sealed under the snapshot's own key.

use std::io;

use super::format::{Layout, PROOF, Record, STATE};
use crate::crypt::key::{ExpandedKey, Key, LockKey};
use crate::crypt::nonce::Nonces;
use crate::sys::scrub::Scrubbed;
use crate::{Fatal, Secret};

/// The file up to the end of its records. It holds no secret.
pub(crate) struct Front {
    pub(crate) layout: Layout,
    header: Vec<u8>,
    bytes: Vec<u8>,
    nonces: Nonces,
}

impl Front {
    pub(crate) fn new(pages: usize, wrapped_key: &[u8], state_len: usize) -> io::Result<Self> {
        let layout = Layout {
            pages,
            wrapped_len: wrapped_key.len(),
            state_len,
        };
        if !layout.is_possible() {
            return Err(io::Error::other("the state or the wrapped key is too long"));
        }
        let header = layout.header(wrapped_key);
        Ok(Self {
            layout,
            bytes: [&header, wrapped_key].concat(),
            header,
            nonces: Nonces::starting_at(0),
        })
    }

    /// Adds the proof and the `state`, which is left as ciphertext.
    pub(crate) fn add_state(
        &mut self,
        stack: Scrubbed<'_>,
        key: &LockKey,
        state: &mut Secret,
    ) -> Result<(), Fatal> {
        let cipher = ExpandedKey::new(stack, key.expose())?;
        for (nonce, bytes) in [(PROOF, &mut [][..]), (STATE, &mut state[..])] {
            let seal = cipher.seal(self.nonces.skip_to(nonce)?, &self.header, bytes)?;
            self.bytes.extend(bytes.iter().chain(&seal.tag));
        }
        Ok(())
    }

    pub(in crate::crypt) fn add_record(
        &mut self,
        cipher: &ExpandedKey<'_>,
        section: usize,
        present: u128,
        key: Key<'_>,
    ) -> Result<(), Fatal> {
        let record = Record::seal(cipher, &self.nonces, section, present, key)?;
        self.bytes.extend(record.0);
        Ok(())
    }

    pub(crate) fn bytes(&self) -> &[u8] {
        &self.bytes
    }
}
