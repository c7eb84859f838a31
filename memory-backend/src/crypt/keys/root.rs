//! Derives a section's key from the root and the section's salt.

use std::sync::Arc;

use parking_lot::Mutex;
use ring::aead::AES_256_GCM;
use ring::digest::{Context, SHA256};
use ring::hkdf::{HKDF_SHA256, Salt};

use super::tpm::Tpm;
use crate::crypt::key::{Key, random};
use crate::sys::key_device::KeyDevice;
use crate::sys::mapping::Mapping;
use crate::sys::scrub::Scrubbed;
use crate::{Fatal, KeyRoot, SetupError};

/// The room, at the start of the vault, for the prekey, or for the secret that the TPM or the CPU
/// wants to see.
pub(super) const SECRET_BYTES: usize = 16 << 10;
pub(super) const SALT_BYTES: usize = 16;
const CHUNK: usize = 512;
const LABEL: &[u8] = b"cryptvmm section key";

pub(super) enum Root {
    /// The root is the hash of the prekey, and exists only while a key is being derived.
    Shielded,
    Tpm(Arc<Mutex<Tpm>>),
    /// The master is shared by the whole host. The secret makes the keys this memory's own, and
    /// lets a lock or a wipe put them out of reach.
    Cpu(KeyDevice),
}

impl Root {
    pub(super) fn new(
        stack: Scrubbed<'_>,
        place: &KeyRoot,
        vault: &Mapping,
    ) -> Result<Self, SetupError> {
        let no_root = |fatal| SetupError::during("make the root")(std::io::Error::other(fatal));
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
                let [auth, unique] = [random()?, random()?];
                vault.write(0, auth.expose());
                let tpm = Tpm::create_root(path, &auth, &unique);
                let path = path.clone();
                let tpm = tpm.map_err(|cause| SetupError::Tpm { path, cause })?;
                Ok(Self::Tpm(Arc::new(Mutex::new(tpm))))
            }
            KeyRoot::Cpu => {
                let device = KeyDevice::open().map_err(SetupError::CpuRoot)?;
                vault.write(0, Key::random(stack).map_err(no_root)?.expose());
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
            Self::Tpm(tpm) => {
                let auth = Key::read(stack, vault, 0);
                let digest = tpm.lock().hmac(&auth, &[LABEL, salt]);
                *key.expose_mut() = digest.map_err(Fatal::Tpm)?;
            }
            Self::Cpu(device) => {
                let derived = device.derive(Key::read(stack, vault, 0).expose(), salt);
                *key.expose_mut() = derived.map_err(Fatal::CpuRoot)?;
            }
        }
        Ok(key)
    }

    /// Unloads a TPM's root. With its authorisation secret gone it is of no use anyway.
    pub(super) fn unload(&self) {
        if let Self::Tpm(tpm) = self
            && let Some(mut tpm) = tpm.try_lock()
        {
            tpm.unload();
        }
    }
}

pub(super) fn unshield(vault: &Mapping) -> ring::digest::Digest {
    let (mut hash, mut chunk) = (Context::new(&SHA256), [0; CHUNK]);
    for offset in (0..SECRET_BYTES).step_by(CHUNK) {
        vault.read(offset, &mut chunk);
        hash.update(&chunk);
    }
    hash.finish()
}
