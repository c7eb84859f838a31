//! Derives a section's key from the memory's key and the section's salt.
//!
//! The memory's key rests where only the root can use it. A lock takes it out, so that it is sealed
//! with the vault, and an unlock gives it to whatever root there then is.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use parking_lot::Mutex;
use ring::aead::AES_256_GCM;
use ring::digest::{Context, SHA256};
use ring::hkdf::{HKDF_SHA256, Salt};

use super::tpm::Tpm;
use crate::crypt::key::{KEY_BYTES, Key, random};
use crate::sys::key_device::{self, KeyDevice};
use crate::sys::key_requests::WrappedKey;
use crate::sys::mapping::Mapping;
use crate::sys::scrub::Scrubbed;
use crate::{ActionError, Fatal, KeyRoot, SetupError};

/// The room, at the start of the vault, for the prekey. With another root it starts with the secret
/// that the TPM or the CPU wants to see.
pub(super) const SECRET_BYTES: usize = 16 << 10;
pub(super) const SALT_BYTES: usize = 16;
/// After that secret: the memory's key, and the name of the master that has wrapped it. With a TPM
/// the key is there only on its way into a lock and out of one.
const KEY_AT: usize = KEY_BYTES;
const MASTER_AT: usize = KEY_AT + KEY_BYTES;
const CHUNK: usize = 512;
const LABEL: &[u8] = b"cryptvmm section key";

pub(super) enum Root {
    /// The memory's key is the hash of the prekey, and exists only while a key is being derived.
    Shielded,
    Tpm(Arc<Mutex<Tpm>>),
    /// The key in a TPM of another memory's, which is locked and unlocked with this one.
    Borrowed(Arc<Mutex<Tpm>>),
    /// The master is shared by the whole host. The memory's key is unwrapped only in registers.
    Cpu(KeyDevice),
}

/// Counts a memory among those that keep the process from leaving the key module.
pub(super) struct Unlocked(AtomicBool);

impl Unlocked {
    pub(super) fn new() -> Self {
        let unlocked = Self(false.into());
        unlocked.set(true);
        unlocked
    }

    pub(super) fn set(&self, is_unlocked: bool) {
        match (self.0.swap(is_unlocked, SeqCst), is_unlocked) {
            (false, true) => _ = key_device::UNLOCKED.fetch_add(1, SeqCst),
            (true, false) => _ = key_device::UNLOCKED.fetch_sub(1, SeqCst),
            _ => {}
        }
    }
}

impl Drop for Unlocked {
    fn drop(&mut self) {
        self.set(false);
    }
}

impl Root {
    pub(super) fn new(
        stack: Scrubbed<'_>,
        place: &KeyRoot,
        vault: &Mapping,
    ) -> Result<Self, SetupError> {
        let failed = SetupError::during("make the root");
        let no_root = |fatal| failed(io::Error::other(fatal));
        match place {
            KeyRoot::OfTheHost => Self::new(stack, &place.settle()?, vault),
            KeyRoot::Memory => {
                for offset in (0..SECRET_BYTES).step_by(CHUNK) {
                    vault.write(offset, &random::<CHUNK>().map_err(no_root)?);
                }
                Ok(Self::Shielded)
            }
            KeyRoot::Tpm(path) => {
                let random = || Key::random(stack).map_err(no_root);
                let [auth, key] = [random()?, random()?];
                vault.write(0, auth.expose());
                let tpm = Tpm::with_key(path, &auth, &key);
                let path = path.clone();
                let tpm = tpm.map_err(|cause| SetupError::Tpm { path, cause })?;
                Ok(Self::Tpm(Arc::new(Mutex::new(tpm))))
            }
            KeyRoot::Cpu => {
                let device = KeyDevice::open().map_err(SetupError::CpuRoot)?;
                let key = Key::random(stack).map_err(no_root)?;
                wrap(&device, &key, vault).map_err(&failed)?;
                Ok(Self::Cpu(device))
            }
        }
    }

    pub(super) fn derive<'s>(
        &self,
        stack: Scrubbed<'s>,
        vault: &Mapping,
        salt: &[u8; SALT_BYTES],
    ) -> Result<Key<'s>, Fatal> {
        let mut key = Key::zeros(stack);
        match self {
            Self::Shielded => Salt::new(HKDF_SHA256, salt)
                .extract(unshield(vault).as_ref())
                .expand(&[LABEL], &AES_256_GCM)
                .and_then(|output| output.fill(key.expose_mut()))
                .map_err(|_| Fatal::Crypto("derive a key"))?,
            Self::Tpm(tpm) | Self::Borrowed(tpm) => {
                let auth = Key::read(stack, vault, 0);
                let digest = tpm.lock().hmac(&auth, &[LABEL, salt]);
                *key.expose_mut() = digest.map_err(Fatal::Tpm)?;
            }
            Self::Cpu(device) => {
                let derived = device.derive(&read_wrapped(stack, vault), salt);
                *key.expose_mut() = derived.map_err(Fatal::CpuRoot)?;
            }
        }
        Ok(key)
    }

    /// Puts the memory's key itself into the vault, which is about to be sealed. A root that fails
    /// keeps it: the lock goes on, and the unlock then needs that same root.
    pub(super) fn take_key(&self, stack: Scrubbed<'_>, vault: &Mapping) {
        match self {
            Self::Shielded | Self::Borrowed(_) => {}
            Self::Tpm(tpm) => {
                if let Ok(key) = tpm.lock().take_key(&Key::read(stack, vault, 0)) {
                    vault.write(KEY_AT, &key);
                }
            }
            Self::Cpu(device) => {
                let mut key = read_wrapped(stack, vault);
                if device.apply_pad(&mut key).is_ok() {
                    write_wrapped(&key, vault);
                }
            }
        }
    }

    /// Undoes [`Self::take_key`], in a vault that has just been opened.
    pub(super) fn give_key(&self, stack: Scrubbed<'_>, vault: &Mapping) -> Result<(), ActionError> {
        let key = Key::read(stack, vault, KEY_AT);
        match self {
            Self::Tpm(tpm) if *key.expose() != [0; KEY_BYTES] => {
                vault.wipe_bytes(KEY_AT, KEY_BYTES);
                let given = tpm.lock().give_key(&Key::read(stack, vault, 0), &key);
                given.map_err(|_| ActionError::NoTpm)
            }
            Self::Cpu(device) if read_wrapped(stack, vault).master == 0 => {
                vault.wipe_bytes(KEY_AT, KEY_BYTES);
                wrap(device, &key, vault).map_err(|_| ActionError::NoKeyModule)
            }
            _ => Ok(()),
        }
    }

    /// Unloads the key in a TPM. With its authorisation secret gone it is of no use anyway.
    pub(super) fn unload(&self) {
        if let Self::Tpm(tpm) | Self::Borrowed(tpm) = self
            && let Some(mut tpm) = tpm.try_lock()
        {
            tpm.unload();
        }
    }
}

/// A new secret gives a new pad.
fn wrap(device: &KeyDevice, key: &Key<'_>, vault: &Mapping) -> io::Result<()> {
    let mut wrapped = WrappedKey {
        secret: random().map_err(io::Error::other)?,
        bytes: *key.expose(),
        master: 0,
    };
    device.apply_pad(&mut wrapped)?;
    write_wrapped(&wrapped, vault);
    Ok(())
}

pub(super) fn read_wrapped(_: Scrubbed<'_>, vault: &Mapping) -> WrappedKey {
    let (mut key, mut master) = (WrappedKey::default(), [0; 8]);
    vault.read(0, &mut key.secret);
    vault.read(KEY_AT, &mut key.bytes);
    vault.read(MASTER_AT, &mut master);
    key.master = u64::from_ne_bytes(master);
    key
}

fn write_wrapped(key: &WrappedKey, vault: &Mapping) {
    vault.write(0, &key.secret);
    vault.write(KEY_AT, &key.bytes);
    vault.write(MASTER_AT, &key.master.to_ne_bytes());
}

pub(super) fn unshield(vault: &Mapping) -> ring::digest::Digest {
    let (mut hash, mut chunk) = (Context::new(&SHA256), [0; CHUNK]);
    for offset in (0..SECRET_BYTES).step_by(CHUNK) {
        vault.read(offset, &mut chunk);
        hash.update(&chunk);
    }
    hash.finish()
}
