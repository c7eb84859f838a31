//! What a locked memory keeps besides Crypt: Clear, the vault and the caller's own state, sealed
//! under the key of the lock.
//!
//! Clear does not go to the arena. So a lock needs no section's key and no disk, and after it the
//! working set is back at once.

use super::key::{ExpandedKey, LockKey, Seal};
use super::keys::Keys;
use super::nonce::Nonces;
use super::pages::Unmapped;
use crate::sys::mapping::Mapping;
use crate::sys::scrub::Scrubbed;
use crate::units::is_zero;
use crate::{ActionError, Fatal, PAGE_SIZE};

/// What a part holds. It is the part's associated data.
#[derive(Clone, Copy)]
enum Label {
    /// Nothing: it tells a wrong key from damage.
    Proof,
    Clear(usize),
    Vault(usize),
    /// From this offset in the caller's state.
    State(usize),
}

impl Label {
    fn aad(self) -> [u8; 8] {
        let (kind, number) = match self {
            Self::Proof => (0, 0),
            Self::Clear(page) => (1, page),
            Self::Vault(page) => (2, page),
            Self::State(offset) => (3, offset),
        };
        (number << 2 | kind).to_le_bytes()
    }
}

/// Up to a page of ciphertext.
struct Part {
    label: Label,
    ciphertext: Box<[u8]>,
    seal: Seal,
}

impl Part {
    /// Fills the start of `into`.
    fn open(&self, key: &ExpandedKey<'_>, into: &mut [u8]) -> Result<(), Fatal> {
        let into = &mut into[..self.ciphertext.len()];
        into.copy_from_slice(&self.ciphertext);
        let is_sound = key.open(&self.seal, &self.label.aad(), into);
        is_sound.then_some(()).ok_or(Fatal::BadParcel)
    }
}

/// So that the key of a lock opens nothing once that lock has ended, by an unlock or a wipe.
impl Drop for Part {
    fn drop(&mut self) {
        self.ciphertext.fill(0);
        std::hint::black_box(&self.ciphertext);
    }
}

/// The pages that were in Clear. They may be many, so they lie in one mapping, of huge pages.
struct Shelf {
    ciphertext: Mapping,
    /// Their numbers, in the order of the mapping.
    pages: Vec<(usize, Seal)>,
}

impl Shelf {
    fn wipe(&self) {
        self.ciphertext.zero(0..self.pages.len());
    }
}

impl Default for Shelf {
    fn default() -> Self {
        let (ciphertext, pages) = (Mapping::empty(), Vec::new());
        Self { ciphertext, pages }
    }
}

/// As for a [`Part`].
impl Drop for Shelf {
    fn drop(&mut self) {
        self.wipe();
    }
}

#[derive(Default)]
pub(crate) struct Locked {
    clear: Shelf,
    /// The proof comes first.
    parts: Vec<Part>,
    pub(crate) state_len: usize,
    /// So many of the pages, the last to be sealed, were public.
    pub(crate) public_pages: usize,
}

impl Locked {
    /// The key of the lock, if `bytes` are that.
    pub(crate) fn key<'s>(&self, stack: Scrubbed<'s>, bytes: &[u8]) -> Option<ExpandedKey<'s>> {
        let key = ExpandedKey::new(stack, bytes).ok()?;
        self.parts.first()?.open(&key, &mut []).ok()?;
        Some(key)
    }

    /// Puts the vault back, with every key cold. The inner error leaves it locked, for want of a root.
    pub(crate) fn open_keys(
        &self,
        key: &ExpandedKey<'_>,
        keys: &Keys,
    ) -> Result<Result<(), ActionError>, Fatal> {
        keys.mark_all_cold();
        let mut scratch = [0; PAGE_SIZE];
        for part in &self.parts {
            if let Label::Vault(page) = part.label {
                part.open(key, &mut scratch)?;
                keys.vault.write(page * PAGE_SIZE, &scratch);
            }
        }
        Ok(keys.join_root(key.stack))
    }

    /// Fills `state`.
    pub(crate) fn open_state(&self, key: &ExpandedKey<'_>, state: &mut [u8]) -> Result<(), Fatal> {
        self.parts.iter().try_for_each(|part| match part.label {
            Label::State(offset) => part.open(key, &mut state[offset..]),
            _ => Ok(()),
        })
    }

    /// As a drop does, but it frees nothing.
    pub(crate) fn wipe(&mut self) {
        self.parts
            .iter_mut()
            .for_each(|part| part.ciphertext.fill(0));
        std::hint::black_box(&self.parts);
        self.clear.wipe();
    }

    /// The place and the number of each page that was in Clear, with the last to be sealed first.
    pub(crate) fn pages(&self) -> impl ExactSizeIterator<Item = (usize, usize)> {
        (self.clear.pages.iter().map(|page| page.0))
            .enumerate()
            .rev()
    }

    /// Fills `frame` with the page at one of those places.
    pub(crate) fn open_page(
        &self,
        key: &ExpandedKey<'_>,
        place: usize,
        frame: &mut [u8],
    ) -> Result<(), Fatal> {
        let (number, seal) = &self.clear.pages[place];
        self.clear.ciphertext.read(place * PAGE_SIZE, frame);
        let is_sound = key.open(seal, &Label::Clear(*number).aad(), frame);
        is_sound.then_some(()).ok_or(Fatal::BadParcel)
    }
}

/// A lock in the making.
pub(crate) struct Locking<'s> {
    key: ExpandedKey<'s>,
    nonces: Nonces,
    locked: Locked,
}

impl<'s> Locking<'s> {
    /// It uses the key up, so that no second counter ever runs under it.
    pub(crate) fn new(stack: Scrubbed<'s>, key: LockKey) -> Result<Self, Fatal> {
        let mut locking = Self {
            key: ExpandedKey::new(stack, key.expose())?,
            nonces: Nonces::starting_at(0),
            locked: Locked::default(),
        };
        locking.seal(Label::Proof, &mut []).map(|()| locking)
    }

    /// Call it once, before [`Self::seal_page`].
    pub(crate) fn make_room(&mut self, pages: usize) -> Result<(), Fatal> {
        let failed = Fatal::during("make room for a lock");
        let shelf = &mut self.locked.clear;
        shelf.ciphertext = Mapping::anonymous(pages.max(1)).map_err(&failed)?;
        shelf.pages.reserve(pages);
        (shelf.ciphertext.prefer(libc::MADV_HUGEPAGE)).map_err(failed)
    }

    /// Leaves ciphertext in `frame`. The page counts as zeros, and nobody can look before it is back.
    pub(crate) fn seal_page(
        &mut self,
        page: &mut Unmapped<'_>,
        frame: &mut [u8],
    ) -> Result<(), Fatal> {
        let (shelf, aad) = (&mut self.locked.clear, Label::Clear(page.number()).aad());
        let seal = self.key.seal(self.nonces.next(), &aad, frame)?;
        shelf.ciphertext.write(shelf.pages.len() * PAGE_SIZE, frame);
        shelf.pages.push((page.number(), seal));
        page.set_zero();
        Ok(())
    }

    /// Seals the vault and the caller's `state`, and destroys every key in `keys`.
    pub(crate) fn seal_keys_and_state(&mut self, keys: &Keys, state: &[u8]) -> Result<(), Fatal> {
        keys.drop_all();
        keys.forget_snapshot_key();
        keys.leave_root(self.key.stack);
        let mut scratch = [0; PAGE_SIZE];
        for page in keys.vault.all() {
            keys.vault.read(page * PAGE_SIZE, &mut scratch);
            if !is_zero(&scratch) {
                self.seal(Label::Vault(page), &mut scratch)?;
                keys.vault.wipe(page..page + 1);
            }
        }
        self.seal_state(state)
    }

    /// Seals only the caller's `state`.
    pub(crate) fn seal_state(&mut self, state: &[u8]) -> Result<(), Fatal> {
        let mut scratch = [0; PAGE_SIZE];
        self.locked.state_len = state.len();
        for (offset, chunk) in (0..).step_by(PAGE_SIZE).zip(state.chunks(PAGE_SIZE)) {
            scratch[..chunk.len()].copy_from_slice(chunk);
            self.seal(Label::State(offset), &mut scratch[..chunk.len()])?;
        }
        Ok(())
    }

    /// The key is for undoing a lock that could not be completed.
    pub(crate) fn finish(self) -> (Locked, ExpandedKey<'s>) {
        (self.locked, self.key)
    }

    fn seal(&mut self, label: Label, bytes: &mut [u8]) -> Result<(), Fatal> {
        let seal = self.key.seal(self.nonces.next(), &label.aad(), bytes)?;
        let ciphertext = (&*bytes).into();
        self.locked.parts.push(Part {
            label,
            ciphertext,
            seal,
        });
        Ok(())
    }
}
