//! AES-XTS over whole sectors (IEEE 1619), with dm-crypt's `plain64` tweaks.
//!
//! The `xts-mode` crate gives the cipher one block at a time, which is several times slower than a
//! disk. So the blocks are masked here and go to `aes` in bulk, and the tests compare the two.

use aes::cipher::{Array, BlockCipherDecrypt, BlockCipherEncrypt, KeyInit};
use aes::{Aes128, Aes256};

/// Two AES-256 keys: for the data, and for the tweaks. Another program's disk may have half as much.
pub const KEY_BYTES: usize = 64;

const BLOCK: usize = 16;
/// The largest sector. So much is masked at a time.
const PIECE: usize = 4096;
/// Tweaks count in these, whatever the size of a sector.
const UNIT: usize = 512;

/// An expanded key. It leaves copies behind, so it belongs on stack that will be scrubbed.
pub struct Xts {
    data: Aes,
    tweak: Aes,
    sector: usize,
}

#[allow(clippy::large_enum_variant, reason = "a key must not reach the heap")]
enum Aes {
    Long(Aes256),
    Short(Aes128),
}

impl Aes {
    fn new(key: &[u8]) -> Self {
        match key.try_into() {
            Ok(long) => Self::Long(Aes256::new(long)),
            Err(_) => Self::Short(Aes128::new_from_slice(key).expect("it has one of the sizes")),
        }
    }

    fn encrypt_blocks(&self, blocks: &mut [aes::Block]) {
        match self {
            Self::Long(aes) => aes.encrypt_blocks(blocks),
            Self::Short(aes) => aes.encrypt_blocks(blocks),
        }
    }

    fn decrypt_blocks(&self, blocks: &mut [aes::Block]) {
        match self {
            Self::Long(aes) => aes.decrypt_blocks(blocks),
            Self::Short(aes) => aes.decrypt_blocks(blocks),
        }
    }
}

impl Xts {
    /// For sectors of `sector` bytes.
    ///
    /// # Panics
    /// If that is not 512, 1024, 2048 or 4096, or the key has neither 32 nor 64 bytes.
    pub fn new(key: &[u8], sector: usize) -> Self {
        assert!(sector.is_power_of_two() && (UNIT..=PIECE).contains(&sector));
        let (data, tweak) = key.split_at(key.len() / 2);
        Self {
            data: Aes::new(data),
            tweak: Aes::new(tweak),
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

    /// The same, but a sector of zeros has never been written, and stays as it is.
    pub fn decrypt_written(&self, sectors: &mut [u8], first: u64) {
        for (at, run) in runs_of_data(sectors, self.sector) {
            self.decrypt(run, first.wrapping_add((at / UNIT) as u64));
        }
    }

    /// Puts those that have been written under the `other` key. Plaintext lies only on the stack.
    pub fn hand_over(&self, other: &Self, sectors: &mut [u8], first: u64) {
        let mut room = [0; PIECE];
        for (start, run) in runs_of_data(sectors, self.sector) {
            for (at, piece) in (start..).step_by(PIECE).zip(run.chunks_mut(PIECE)) {
                let (plain, tweak) = (
                    &mut room[..piece.len()],
                    first.wrapping_add((at / UNIT) as u64),
                );
                plain.copy_from_slice(piece);
                self.decrypt(plain, tweak);
                other.encrypt(plain, tweak);
                piece.copy_from_slice(plain);
            }
        }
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

/// Each run of those pieces of `size` bytes that are not all zeros, with its offset.
pub fn runs_of_data(mut bytes: &mut [u8], size: usize) -> impl Iterator<Item = (usize, &mut [u8])> {
    let is_zero = |piece: &[u8]| piece.chunks(UNIT).all(|it| *it == [0; UNIT][..it.len()]);
    let len_of = move |bytes: &[u8], zeros| {
        let alike = bytes.chunks(size).take_while(|it| is_zero(it) == zeros);
        alike.map(<[u8]>::len).sum::<usize>()
    };
    let mut end = 0;
    std::iter::from_fn(move || {
        let start = end + bytes.split_off_mut(..len_of(bytes, true))?.len();
        let run = bytes.split_off_mut(..len_of(bytes, false))?;
        end = start + run.len();
        (!run.is_empty()).then_some((start, run))
    })
}

pub(crate) fn xor(bytes: &mut [u8], mask: &[u8]) {
    (bytes.iter_mut().zip(mask)).for_each(|(byte, mask)| *byte ^= mask);
}
