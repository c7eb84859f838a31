//! AES-256-XTS over whole sectors (IEEE 1619), with dm-crypt's `plain64` tweaks.
//!
//! The `xts-mode` crate gives the cipher one block at a time, which is several times slower than a
//! disk. So the blocks are masked here and go to `aes` in bulk, and the tests compare the two.

use aes::Aes256;
use aes::cipher::{Array, BlockCipherDecrypt, BlockCipherEncrypt, KeyInit};

/// Two AES-256 keys: for the data, and for the tweaks.
pub const KEY_BYTES: usize = 64;

const BLOCK: usize = 16;
/// The largest sector. So much is masked at a time.
const PIECE: usize = 4096;
/// Tweaks count in these, whatever the size of a sector.
const UNIT: usize = 512;

/// An expanded key. It wipes nothing, so it belongs on stack that will be scrubbed.
pub struct Xts {
    data: Aes256,
    tweak: Aes256,
    sector: usize,
}

impl Xts {
    /// For sectors of `sector` bytes.
    ///
    /// # Panics
    /// If that is not 512, 1024, 2048 or 4096.
    pub fn new(key: &[u8; KEY_BYTES], sector: usize) -> Self {
        assert!(sector.is_power_of_two() && (UNIT..=PIECE).contains(&sector));
        let (halves, _) = key.as_chunks::<{ KEY_BYTES / 2 }>();
        Self {
            data: Aes256::new((&halves[0]).into()),
            tweak: Aes256::new((&halves[1]).into()),
            sector,
        }
    }

    /// Encrypts whole sectors in place. The first has the tweak `first`, in units of 512 bytes.
    ///
    /// # Panics
    /// If they are not whole.
    pub fn encrypt(&self, sectors: &mut [u8], first: u64) {
        self.masked(sectors, first, |blocks| self.data.encrypt_blocks(blocks));
    }

    /// Undoes [`Self::encrypt`].
    pub fn decrypt(&self, sectors: &mut [u8], first: u64) {
        self.masked(sectors, first, |blocks| self.data.decrypt_blocks(blocks));
    }

    fn masked(&self, sectors: &mut [u8], mut number: u64, cipher: impl Fn(&mut [aes::Block])) {
        assert!(sectors.len().is_multiple_of(self.sector));
        let mut masks = [[0; BLOCK]; PIECE / BLOCK];
        for piece in sectors.chunks_mut(PIECE) {
            let mut tweaks = [aes::Block::default(); PIECE / UNIT];
            for tweak in &mut tweaks[..piece.len() / self.sector] {
                tweak[..8].copy_from_slice(&number.to_le_bytes());
                number = number.wrapping_add((self.sector / UNIT) as u64);
            }
            self.tweak.encrypt_blocks(&mut tweaks);
            for (of_sector, tweak) in masks.chunks_mut(self.sector / BLOCK).zip(tweaks) {
                let mut mask = u128::from_le_bytes(tweak.into());
                for place in of_sector {
                    *place = mask.to_le_bytes();
                    // Times x in GF(2^128), with no branch on a secret.
                    mask = mask << 1 ^ (mask.cast_signed() >> 127).cast_unsigned() & 0x87;
                }
            }
            xor(piece, masks.as_flattened());
            cipher(Array::slice_as_chunks_mut(piece).0);
            xor(piece, masks.as_flattened());
        }
    }
}

pub(crate) fn xor(bytes: &mut [u8], mask: &[u8]) {
    (bytes.iter_mut().zip(mask)).for_each(|(byte, mask)| *byte ^= mask);
}
