//! Tells tests the real secrets, so that they can search a dump for them.

use super::Keys;
use super::root::{Root, read_wrapped, unshield};
use crate::crypt::masked::{Secrets, mask};
use crate::sys::scrub::scrubbed;

impl Keys {
    /// No key turns warm by this.
    pub(crate) fn secrets(&self) -> Secrets {
        scrubbed(|stack| {
            let mut start = [0; 32];
            self.vault.read(0, &mut start);
            let mut secrets = Secrets {
                root: match &self.root {
                    Root::Shielded => mask(unshield(&self.vault).as_ref()),
                    Root::Tpm(tpm) | Root::Borrowed(tpm) => tpm.lock().masked_key.clone(),
                    Root::Cpu(device) => {
                        let mut key = read_wrapped(stack, &self.vault);
                        device.apply_pad(&mut key).expect("the master");
                        mask(&key.bytes)
                    }
                },
                root_secret: mask(&start),
                ..Secrets::default()
            };
            for (index, section) in self.sections.iter().enumerate() {
                let section = section.lock();
                if section.crypt_pages > 0 {
                    let key = self.current(stack, index, &section).expect("a key");
                    if self.inherited_by(index).is_none() {
                        self.vault.read(super::salt_at(index), &mut start[..16]);
                        secrets.salts.push(mask(&start[..16]));
                    }
                    secrets.keys.push(mask(key.expose()));
                }
            }
            secrets
        })
    }

    pub(crate) fn stored(&self) -> Vec<u8> {
        let (vault, table) = (&self.vault, &self.warm.table);
        let mut bytes = vec![0; vault.len() + table.len()];
        vault.read(0, &mut bytes[..vault.len()]);
        table.read(0, &mut bytes[vault.len()..]);
        bytes
    }
}
