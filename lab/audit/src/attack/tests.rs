//! Images that are made up, with their frames in random order. The lab's tests attack real ones.

use std::io::Cursor;

use ring::aead::{AES_256_GCM, Aad, LessSafeKey, Nonce, UnboundKey};
use ring::digest::{SHA256, digest};

use super::*;

const FRAMES: usize = 1024;
const PATTERN: &[u8] = b"0123456789abcdef";

struct Ram {
    bytes: Vec<u8>,
    free: Vec<usize>,
    rng: fastrand::Rng,
    /// Added to a frame's number in a page table.
    shift: usize,
}

impl Ram {
    fn new() -> Self {
        let (mut rng, mut free) = (fastrand::Rng::with_seed(13), Vec::from_iter(1..FRAMES));
        rng.shuffle(&mut free);
        Self {
            bytes: vec![0; FRAMES * PAGE_SIZE],
            free,
            rng,
            shift: 0,
        }
    }

    fn random(&mut self, len: usize) -> Vec<u8> {
        (0..len).map(|_| self.rng.u8(..)).collect()
    }

    fn scatter(&mut self, bytes: &[u8]) -> Vec<usize> {
        let store = |page: &[u8]| {
            let frame = self.free.pop().unwrap();
            self.bytes[frame * PAGE_SIZE..][..page.len()].copy_from_slice(page);
            frame
        };
        bytes.chunks(PAGE_SIZE).map(store).collect()
    }

    /// Maps `bytes` from the last entry of a last table, so that they straddle on two levels.
    fn map(&mut self, bytes: &[u8]) {
        let mut frames = self.scatter(bytes);
        for _ in 0..3 {
            let entry = |frame: &usize| ((frame + self.shift) << 12 | 0x67).to_le_bytes();
            let mut tables = vec![0; PAGE_SIZE - 8];
            tables.extend(frames.iter().flat_map(entry));
            frames = self.scatter(&tables);
        }
        let entry = |frame: &usize| ((frame + self.shift) << 12 | 0x67).to_le_bytes();
        let root: Vec<_> = frames.iter().flat_map(entry).collect();
        self.scatter(&root);
    }

    /// Seals `pages` pages of `pattern` under each key, stores the seals, and returns the rest.
    fn seal(&mut self, keys: &[u8], pages: usize, pattern: &[u8]) -> Vec<u8> {
        let (mut arena, mut seals) = (Vec::new(), Vec::new());
        for key in keys.chunks(32).flat_map(|key| [key].repeat(pages)) {
            let key = LessSafeKey::new(UnboundKey::new(&AES_256_GCM, key).unwrap());
            let endless = pattern.iter().copied().cycle().skip(self.rng.usize(..99));
            let mut page: Vec<_> = endless.take(PAGE_SIZE).collect();
            let nonce = [&self.rng.u64(1..1 << 40).to_le_bytes()[..], &[0; 4]].concat();
            let wide = Nonce::try_assume_unique_for_key(&nonce).unwrap();
            let tag = key.seal_in_place_separate_tag(wide, Aad::empty(), &mut page);
            seals.extend([&nonce[..8], tag.unwrap().as_ref()].concat());
            arena.extend(page);
        }
        self.scatter(&seals);
        arena
    }

    /// Returns a vault, whose keys have sealed `pages` pages each.
    fn with_vault(&mut self, sections: usize, pages: usize, pattern: &[u8]) -> Vec<u8> {
        let (prekey, salts) = (self.random(16 << 10), self.random(16 * sections));
        let root = digest(&SHA256, &prekey);
        let derive = |salt| keys::derive(&root, salt);
        let keys: Vec<_> = salts.chunks(16).flat_map(derive).collect();
        let arena = self.seal(&keys, pages, pattern);
        self.scatter(&arena);
        [prekey, vec![0; 48], salts].concat()
    }

    fn attack(&self) -> Attack<Cursor<Vec<u8>>> {
        Attack::on(Cursor::new(self.bytes.clone())).unwrap()
    }

    fn decrypted(&self) -> usize {
        self.attack().decrypt(PATTERN).unwrap()
    }
}

#[test]
fn a_prekey_opens_everything_unless_one_bit_has_decayed() {
    for (damage, expected) in [(0, 600), (1, 0)] {
        let mut ram = Ram::new();
        let mut vault = ram.with_vault(600, 1, PATTERN);
        vault[5000] ^= damage;
        ram.map(&vault);
        assert_eq!(ram.decrypted(), expected);
    }
}

#[test]
fn a_pattern_of_any_length_is_found_at_any_alignment_and_no_other_is() {
    for len in [1, 3, 16, 700] {
        let mut ram = Ram::new();
        let pattern = ram.random(len);
        let vault = ram.with_vault(2, 100, &pattern);
        ram.map(&vault);
        assert_eq!(ram.attack().decrypt(&pattern).unwrap(), 200, "{len}");
        assert_eq!(ram.decrypted(), 0, "{len}");
    }
}

#[test]
fn tables_are_followed_across_a_hole_that_the_image_leaves_out() {
    let mut ram = Ram::new();
    ram.shift = tables::FRAME_AT_4_GIB - 1;
    let vault = ram.with_vault(2, 2, PATTERN);
    ram.map(&vault);
    let attack = ram.attack().with_hole_from(PAGE_SIZE);
    assert_eq!((attack.decrypt(PATTERN).unwrap(), ram.decrypted()), (4, 0));
}

#[test]
fn warm_keys_open_their_own_sections_however_full_their_table_is() {
    for warm in [0, 3, 128, 256, 260] {
        let mut ram = Ram::new();
        let mut keys = ram.random(32 * 300);
        let arena = ram.seal(&keys, 2, PATTERN);
        ram.scatter(&arena);
        keys[32 * warm..].fill(0);
        ram.map(&keys);
        assert_eq!(ram.decrypted(), 2 * warm);
    }
}

#[test]
fn a_key_in_use_opens_its_section_in_an_arena_file() {
    // FIPS 197, A.3: a key, and the two round keys after it.
    const SCHEDULE: [u128; 4] = [
        0x603d_eb10_15ca_71be_2b73_aef0_857d_7781,
        0x1f35_2c07_3b61_08d7_2d98_10a3_0914_dff4,
        0x9ba3_5411_8e69_25af_a51a_8b5f_2067_fcde,
        0xa8b0_9c1a_93d1_94cd_be49_846e_b75d_5b9a,
    ];
    let (mut ram, schedule) = (Ram::new(), SCHEDULE.map(u128::to_be_bytes).concat());
    let keys = [&ram.random(64), &schedule[..32]].concat();
    let arena = ram.seal(&keys, 128, PATTERN);
    ram.scatter(&[&[1; 100], &schedule[..]].concat());
    let attack = ram.attack().with_arena_file(Cursor::new(arena)).unwrap();
    assert_eq!(
        (attack.decrypt(PATTERN).unwrap(), ram.decrypted()),
        (128, 0)
    );
}
