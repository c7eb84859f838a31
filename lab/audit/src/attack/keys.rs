//! Finds section keys where cryptvmm keeps them, or derives them as it does.

use std::io::{self, Read, Seek};

use ring::aead::AES_256_GCM;
use ring::digest::{Context, Digest, SHA256};
use ring::hkdf::{HKDF_SHA256, Salt};

use super::open::Opener;
use super::survey::{BLOCK, Look};
use super::tables::{Direction, PageTables, Place};
use super::{Image, Key, Page};

const PREKEY_PAGES: usize = 4;
const LABEL: &[u8] = b"cryptvmm section key";

/// A vault is four pages of prekey, then the key of a snapshot, which is zeros unless one is being
/// saved, and then the salts.
pub(super) fn from_prekeys<F: Read + Seek>(
    ram: &Image<F>,
    tables: &PageTables,
    opener: &mut Opener<'_, F>,
) -> io::Result<()> {
    for first in ram.survey.frames_that_look(Look::Sparse) {
        for place in tables.places_of(first) {
            let Some(root) = root_below(ram, tables, place)? else {
                continue;
            };
            let salts = std::iter::once(first).chain(tables.walk(place, Direction::Up));
            let keys_in = |page: &Page| in_use::<BLOCK>(page).map(|s| derive(&root, s)).collect();
            follow_table(ram, salts, keys_in, opener)?;
        }
    }
    Ok(())
}

/// A table of warm keys ends in a place that is empty but during a rekey. Its full pages look like
/// ciphertext, and are known only by coming before that.
pub(super) fn from_warm_tables<F: Read + Seek>(
    ram: &Image<F>,
    tables: &PageTables,
    opener: &mut Opener<'_, F>,
) -> io::Result<()> {
    let keys_in = |page: &Page| in_use(page).copied().collect();
    let survey = &ram.survey;
    for frame in survey.frames_that_look(Look::Sparse) {
        follow_table(ram, [frame], keys_in, opener)?;
    }
    let ends = [Look::Sparse, Look::Zeros].map(|look| survey.frames_that_look(look));
    for place in ends.into_iter().flatten().flat_map(|f| tables.places_of(f)) {
        let below = tables.walk(place, Direction::Down);
        let full = below.take_while(|&frame| survey.look(frame) == Look::Random);
        follow_table(ram, full, keys_in, opener)?;
    }
    Ok(())
}

/// Tries the keys of each of `frames`, until the table seems to have ended.
fn follow_table<F: Read + Seek>(
    ram: &Image<F>,
    frames: impl IntoIterator<Item = usize>,
    keys_in: impl Fn(&Page) -> Vec<Key>,
    opener: &mut Opener<'_, F>,
) -> io::Result<()> {
    for frame in frames {
        let look = ram.survey.look(frame);
        if look == Look::Other {
            break;
        }
        let has_a_key = opener.try_keys(&keys_in(&ram.read(frame)?))?;
        if look == Look::Random && !has_a_key {
            break;
        }
    }
    Ok(())
}

fn in_use<const BYTES: usize>(page: &Page) -> impl Iterator<Item = &[u8; BYTES]> {
    let (places, _) = page.as_chunks();
    places.iter().filter(|place| **place != [0; BYTES])
}

/// The hash of the pages below `place`, if they could be a prekey.
fn root_below<F: Read + Seek>(
    ram: &Image<F>,
    tables: &PageTables,
    place: Place,
) -> io::Result<Option<Digest>> {
    let below = tables.walk(place, Direction::Down).take(PREKEY_PAGES);
    let frames: Vec<_> = below
        .take_while(|&frame| ram.survey.look(frame) == Look::Random)
        .collect();
    let mut hash = Context::new(&SHA256);
    for &frame in frames.iter().rev() {
        hash.update(&ram.read(frame)?);
    }
    Ok((frames.len() == PREKEY_PAGES).then(|| hash.finish()))
}

pub(super) fn derive(root: &Digest, salt: &[u8]) -> Key {
    let (secret, mut key) = (Salt::new(HKDF_SHA256, salt).extract(root.as_ref()), [0; 32]);
    (secret.expand(&[LABEL], &AES_256_GCM))
        .and_then(|output| output.fill(&mut key))
        .expect("32 bytes is within HKDF's limit");
    key
}
