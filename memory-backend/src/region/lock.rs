//! Locks a memory: leaves no plaintext and no key, until the key of the lock comes back.
//!
//! Clear, the vault and the caller's own state are sealed under that one key, into *parcels* on
//! the heap. Clear does not go to the arena: so a lock needs neither the TPM nor the arena's disk,
//! and after it the working set is back at once.

use std::io;
use std::sync::atomic::Ordering::Relaxed;

use ring::aead::{Aad, LessSafeKey, Tag};

use crate::crypt::cipher::{is_zero, nonce};
use crate::crypt::keys::{self, KEY_BYTES};
use crate::crypt::pages::State;
use crate::region::engine::Engine;
use crate::region::gate::Mode;
use crate::sys::scrub::{scrubbed, scrubbed_deeply};
use crate::{ActionError, Fatal, PAGE_SIZE, Secret};

/// A random key for one lock or one snapshot. Keep it somewhere safe, such as wrapped to a public
/// key, before the memory destroys it.
#[derive(Debug)]
pub struct LockKey(Secret);

impl LockKey {
    /// A new key.
    pub fn generate() -> io::Result<Self> {
        let mut key = Secret::new(KEY_BYTES)?;
        scrubbed(|| keys::random::<KEY_BYTES>().map(|bytes| key.copy_from_slice(&bytes)))
            .map_err(io::Error::other)?;
        Ok(Self(key))
    }

    /// Its 32 bytes.
    pub fn expose(&self) -> &[u8] {
        &self.0
    }
}

/// What a parcel holds. It is the parcel's associated data.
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
    fn aad(self) -> Aad<[u8; 8]> {
        let (kind, number) = match self {
            Self::Proof => (0, 0),
            Self::Clear(page) => (1, page),
            Self::Vault(page) => (2, page),
            Self::State(offset) => (3, offset),
        };
        Aad::from((number << 2 | kind).to_le_bytes())
    }
}

struct Parcel {
    label: Label,
    ciphertext: Box<[u8]>,
    tag: Tag,
}

/// So that the key of a lock opens nothing once that lock has ended, by an unlock or a wipe.
impl Drop for Parcel {
    fn drop(&mut self) {
        self.ciphertext.fill(0);
        std::hint::black_box(&self.ciphertext);
    }
}

/// All that a locked memory keeps besides Crypt. A parcel's place in the list is its nonce.
#[derive(Default)]
pub(crate) struct Parcels {
    list: Vec<Parcel>,
    state_len: usize,
}

impl Parcels {
    /// Leaves ciphertext in `bytes`.
    fn seal(&mut self, key: &LessSafeKey, label: Label, bytes: &mut [u8]) -> Result<(), Fatal> {
        let tag = key.seal_in_place_separate_tag(nonce(self.list.len() as u64), label.aad(), bytes);
        self.list.push(Parcel {
            label,
            tag: tag.map_err(|_| Fatal::Crypto("seal a page"))?,
            ciphertext: (&*bytes).into(),
        });
        Ok(())
    }

    fn open(&self, key: &LessSafeKey, index: usize, into: &mut [u8]) -> Result<(), Fatal> {
        let parcel = &self.list[index];
        let into = &mut into[..parcel.ciphertext.len()];
        into.copy_from_slice(&parcel.ciphertext);
        let (nonce, aad) = (nonce(index as u64), parcel.label.aad());
        let opened = key.open_in_place_separate_tag(nonce, aad, parcel.tag, into, 0..);
        opened.map(drop).map_err(|_| Fatal::BadParcel)
    }
}

impl Engine {
    pub(crate) fn lock(&self, key: LockKey, state: &[u8]) -> Result<(), ActionError> {
        let mut slot = self.parcels.lock();
        let parcels = self.alone(Mode::Open, Mode::Locked, || {
            scrubbed_deeply(|| self.pack(&keys::expand(key.expose())?, state))
        })?;
        *slot = Some(parcels);
        drop(key);
        self.bounce.recall();
        if self.gate.is_shut() {
            *slot = None;
        }
        Ok(())
    }

    fn pack(&self, key: &LessSafeKey, state: &[u8]) -> Result<Option<Parcels>, Fatal> {
        let mut parcels = Parcels::default();
        parcels.seal(key, Label::Proof, &mut [])?;
        let is_empty = self.empty_clear(|mut unmapped| {
            unmapped.iter_mut().try_for_each(|(page, frame)| {
                // Nobody can look before the page is back.
                page.state = State::Zero;
                parcels.seal(key, Label::Clear(page.number()), frame)
            })
        })?;
        if !is_empty {
            return self.unpack(key, &parcels, &mut []).map(|()| None);
        }
        (self.counters.parked).store(parcels.list.len() - 1, Relaxed);

        let (keys, mut scratch) = (&self.crypt.keys, [0; PAGE_SIZE]);
        keys.drop_all();
        keys.forget_snapshot_key();
        for page in keys.vault.all() {
            keys.vault.read(page * PAGE_SIZE, &mut scratch);
            if !is_zero(&scratch) {
                parcels.seal(key, Label::Vault(page), &mut scratch)?;
                keys.vault.wipe(page..page + 1);
            }
        }
        parcels.state_len = state.len();
        for (offset, chunk) in (0..).step_by(PAGE_SIZE).zip(state.chunks(PAGE_SIZE)) {
            scratch[..chunk.len()].copy_from_slice(chunk);
            parcels.seal(key, Label::State(offset), &mut scratch[..chunk.len()])?;
        }
        Ok(Some(parcels))
    }

    pub(crate) fn unlock(&self, key: &[u8]) -> Result<Secret, ActionError> {
        let mut slot = self.parcels.lock();
        let parcels = match slot.as_ref() {
            _ if self.gate.is_shut() => return Err(ActionError::Wiped),
            parcels => parcels.ok_or(ActionError::NotLocked)?,
        };
        let state = scrubbed_deeply(|| {
            let key = keys::expand(key).map_err(|_| ActionError::WrongKey)?;
            (parcels.open(&key, 0, &mut [])).map_err(|_| ActionError::WrongKey)?;
            let mut state = Secret::new(parcels.state_len).map_err(|_| ActionError::NoMemory)?;
            self.alone(Mode::Locked, Mode::Open, || {
                self.crypt.keys.mark_all_cold();
                self.unpack(&key, parcels, &mut state).map(Some)
            })?;
            Ok::<_, ActionError>(state)
        })?;
        *slot = None;
        Ok(state)
    }

    /// From the last parcel to the first: if Clear has shrunk, making room in it needs the keys.
    fn unpack(&self, key: &LessSafeKey, parcels: &Parcels, state: &mut [u8]) -> Result<(), Fatal> {
        let mut scratch = [0; PAGE_SIZE];
        for (index, parcel) in parcels.list.iter().enumerate().rev() {
            match parcel.label {
                _ if self.gate.is_shut() => break,
                Label::Proof => {}
                Label::State(offset) => parcels.open(key, index, &mut state[offset..])?,
                Label::Vault(page) => {
                    parcels.open(key, index, &mut scratch)?;
                    self.crypt.keys.vault.write(page * PAGE_SIZE, &scratch);
                }
                Label::Clear(number) => {
                    let mut page = self.pages.lock(number);
                    let Some(mut frames) = self.take_frames(number, 1, || self.gate.is_shut())?
                    else {
                        break;
                    };
                    (frames.iter_mut()).try_for_each(|frame| parcels.open(key, index, frame))?;
                    page.state = State::Clear;
                    self.policy.lock().lists.faulted(number);
                    frames.map(number)?;
                }
            }
        }
        self.counters.parked.store(0, Relaxed);
        Ok(())
    }
}
