//! Puts a disk under a new master key. It writes a new file, which one rename puts in the old one's place.

use std::os::unix::fs::MetadataExt;

use control::Recipients;
use luks::{Header, KeySlot, NewSlot};
use memory_backend::scrubbed_deeply;

use super::create::{TokenSecret, record_length};
use super::draft::Draft;
use super::pump::{Pump, Sink};
use super::sealed::SealedKeys;
use super::{CommandError, Target};

/// What a slot is made of again.
enum Kept {
    Token(TokenSecret),
    Passphrase(Vec<u8>),
}

impl Target {
    /// Keeps every way in. A slot for a passphrase needs that among the keys. `progress` gets the bytes so far, and all.
    pub fn rekey(
        &self,
        keys: &SealedKeys,
        mut progress: impl FnMut(u64, u64) + Send,
    ) -> Result<(), CommandError> {
        let files = self.claim(false)?;
        let path = self
            .path
            .canonicalize()
            .map_err(|error| self.refusal(error))?;
        let about = path.metadata().map_err(|error| self.refusal(error))?;
        let mut header = files.header()?;
        let old = files.at(header.layout())?;
        if !about.is_file() || self.header.is_some() || old.len.is_some() {
            return Err(self.refusal("only a whole file that starts with its header can be replaced in one step. Use `cryptsetup reencrypt`."));
        } else if about.nlink() > 1 {
            return Err(self.refusal(
                "it has other hard links, which would keep the old key. Remove those first.",
            ));
        }

        let (in_use, given) = (keys.in_use()?, self.keys.for_now());
        let key = files.key(&self.keys)?;
        let (grows, old_key) = (key.grows, in_use.seal(0, key.bytes)?);
        let mut kept = Vec::new();
        for slot in files.at(header.slots())?.iter().filter(|it| it.is_a_way_in) {
            let is_listed = in_use.with(&old_key, |key| {
                slot.token.as_ref().is_some_and(|it| it.is_vouched_for(key))
            })?;
            kept.push((slot.number, self.keep(slot, is_listed, &mut header)?));
        }
        let slots = Vec::from_iter(kept.iter().map(|(_, kept)| match kept {
            Kept::Token(token) => token.slot(),
            Kept::Passphrase(passphrase) => NewSlot::Passphrase(passphrase),
        }));
        let numbered = Vec::from_iter(kept.iter().map(|(number, _)| *number).zip(&slots));
        let (mut start, new, key) = files.at(header.successor(&numbered))?;
        let new_key = in_use.seal(1, key)?;
        drop((kept, given, in_use));

        let (len, draft) = (files.len(old), Draft::new(&path, &keys.canceller)?);
        let cipher = |bytes: &mut [u8], offset| {
            let in_use = keys.in_use()?;
            in_use.with_cipher((&old_key, old), offset, |old, tweak| {
                in_use.with_cipher((&new_key, new), offset, |new, _| {
                    old.hand_over(new, bytes, tweak)
                })
            })?
        };
        let pump = Pump {
            from: (&files.data, old.offset),
            len,
            cipher: &cipher,
            keeps_holes: true,
            to: Sink::Disk((&draft.as_disk(new.offset + len)?, new.offset)),
            canceller: &keys.canceller,
        };
        pump.run(&mut progress)?;
        record_length(&mut start, new.offset + len, grows);
        draft.replace(files.data.file().expect("it is a file"), &start)
    }

    fn keep(
        &self,
        slot: &KeySlot,
        is_listed: bool,
        header: &mut Header<'_>,
    ) -> Result<Kept, CommandError> {
        let number = slot.number;
        let mut opens = |passphrase: &[u8]| header.open(passphrase, Some(&[number])).is_ok();
        let needed = match &slot.token {
            Some(token) if is_listed => {
                let recipients = Recipients::parse(&token.recipients);
                let recipients =
                    recipients.map_err(|why| self.refusal(format_args!("slot {number}: {why}")))?;
                return TokenSecret::new(&recipients).map(Kept::Token);
            }
            // Whoever has known its secret is still one of its recipients.
            Some(token) => {
                let secret = self
                    .keys
                    .unwrap(&token.wrapped)
                    .map(|it| scrubbed_deeply(|| hex::encode(&*it)));
                if let Some(secret) = secret.ok().filter(|it| opens(it.as_bytes())) {
                    return Ok(Kept::Token(TokenSecret::unlisted(
                        secret,
                        token.wrapped.clone(),
                    )));
                }
                "the --identity of one of its recipients, since it has no true list of them"
            }
            None => {
                let all = self
                    .keys
                    .disk_passphrases()
                    .map_err(|error| self.refusal(error))?;
                if let Some((_, passphrase)) = all.into_iter().find(|(_, it)| opens(it)) {
                    return Ok(Kept::Passphrase(passphrase));
                }
                "its passphrase, in --disk-passphrase-file or --disk-key-file. Nothing that was given opens it"
            }
        };
        Err(self.refusal(format_args!(
            "to keep slot {number}, give {needed}. To do without it, first run `cryptvmm disk remove-key --slot {number}`."
        )))
    }
}
