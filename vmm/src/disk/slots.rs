//! Lets more open a disk, or fewer. Wherever either stops, the disk opens, and it can be run again.

use control::Recipients;
use control::recipient::canonical;
use luks::{Header, KeySlot, NewSlot, Token, Writes};

use super::create::TokenSecret;
use super::sealed::{InUse, Place, SealedKeys};
use super::target::Files;
use super::{CommandError, Target};

/// A slot with a token, and whom it is for.
struct Group {
    slot: u8,
    token: Token,
    is_a_way_in: bool,
    /// From its list, or else those of the caller's identity.
    known: Vec<String>,
    unknown: usize,
    is_listed: bool,
}

fn has(all: &[String], one: &str) -> bool {
    let one = canonical(one).ok();
    all.iter().any(|it| canonical(it).ok() == one)
}

fn without(all: &[String], others: &[String]) -> Vec<String> {
    all.iter().filter(|it| !has(others, it)).cloned().collect()
}

/// Those who can open the disk by one of the `groups`.
fn served_by<'a>(groups: impl IntoIterator<Item = &'a Group>) -> Vec<String> {
    let ways = groups.into_iter().filter(|it| it.is_a_way_in);
    ways.flat_map(|it| it.known.clone()).collect()
}

/// A disk with its key sealed. A lock waits for as long as it lasts, since it makes new secrets.
struct Opened<'a> {
    files: Files,
    in_use: InUse<'a>,
    key: Place,
    /// As they were before any change.
    slots: Vec<KeySlot>,
}

impl Opened<'_> {
    /// The key is unsealed to work out the writes, and not while they wait for the disk.
    fn amend(
        &self,
        change: impl FnOnce(&Header<'_>, &[u8]) -> Result<Writes, luks::Error>,
    ) -> Result<(), CommandError> {
        let header = self.files.header()?;
        let writes = self.in_use.with(&self.key, |key| change(&header, key))?;
        self.files.amend(writes)
    }

    fn add_group(&self, recipients: &[String]) -> Result<(), CommandError> {
        if recipients.is_empty() {
            return Ok(());
        }
        let token = TokenSecret::new(&Recipients::parse(recipients)?)?;
        self.amend(|header, key| header.with_slot(key, &token.slot()))
    }

    fn remove_slots(&self, numbers: &[u8]) -> Result<(), CommandError> {
        (self.files).amend(self.files.header()?.without_slots(numbers))
    }
}

impl Target {
    /// What has opened it is forgotten on return.
    fn open<'a>(&self, keys: &'a SealedKeys) -> Result<(Opened<'a>, Vec<Group>), CommandError> {
        let (files, in_use, _given) = (self.claim(false)?, keys.in_use()?, self.keys.for_now());
        let key = in_use.seal(0, files.key(&self.keys)?.bytes)?;
        let slots = files.at(files.header()?.slots())?;
        let groups = in_use.with(&key, |key| self.groups(&slots, key))?;
        Ok((
            Opened {
                files,
                in_use,
                key,
                slots,
            },
            groups,
        ))
    }

    fn groups(&self, slots: &[KeySlot], key: &[u8]) -> Vec<Group> {
        let read = |slot: &KeySlot| {
            let token = slot.token.clone()?;
            let is_listed = token.is_vouched_for(key);
            let (known, all) = match is_listed {
                true => (token.recipients.clone(), 0),
                false => (
                    self.keys.recipients_in(&token.wrapped),
                    Recipients::count_in(&token.wrapped),
                ),
            };
            Some(Group {
                slot: slot.number,
                is_a_way_in: slot.is_a_way_in,
                unknown: all.saturating_sub(known.len()),
                token,
                known,
                is_listed,
            })
        };
        slots.iter().filter_map(read).collect()
    }

    /// Gives it a key slot for those `recipients` that lack one, and one for a `passphrase`.
    /// Returns how many those are, and whether the passphrase is new.
    pub fn add_key(
        &self,
        keys: &SealedKeys,
        recipients: &[String],
        passphrase: Option<&[u8]>,
    ) -> Result<(usize, bool), CommandError> {
        let (disk, mut groups) = self.open(keys)?;
        groups.retain(|it| it.unknown == 0);
        // A later removal can then tell whom a slot of an earlier release is for.
        for Group { token, known, .. } in groups.iter().filter(|it| !it.is_listed) {
            disk.amend(|header, key| header.with_list(key, token, known))?;
        }
        let (new, mut header) = (
            without(recipients, &served_by(&groups)),
            disk.files.header()?,
        );
        let passphrase = passphrase.filter(|it| header.open(it, None).is_err());
        disk.add_group(&new)?;
        if let Some(passphrase) = passphrase {
            disk.amend(|header, key| header.with_slot(key, &NewSlot::Passphrase(passphrase)))?;
        }
        if disk.files.header()?.is_half_changed {
            disk.remove_slots(&[])?;
        }
        Ok((new.len(), passphrase.is_some()))
    }

    /// Takes away these `recipients`, and the slots with these `numbers`. Whoever shares a slot with
    /// one of the recipients gets a new one.
    pub fn remove_key(
        &self,
        keys: &SealedKeys,
        recipients: &[String],
        numbers: &[u8],
    ) -> Result<(), CommandError> {
        let (disk, mut groups) = self.open(keys)?;
        let slots = &disk.slots;
        let (all, is_finishing) = (
            Vec::from_iter(groups.iter().flat_map(|it| it.known.clone())),
            disk.files.header()?.is_half_changed,
        );
        groups.retain(|it| !numbers.contains(&it.slot));
        self.place(without(recipients, &all), &mut groups, is_finishing)?;
        let exists = |number: &&u8| is_finishing || slots.iter().any(|it| it.number == **number);
        if let Some(number) = numbers.iter().find(|it| !exists(it)) {
            return Err(self.refusal(format_args!("it has no slot {number}")));
        }

        let is_touched = |group: &Group| group.known.iter().any(|it| has(recipients, it));
        let (touched, kept): (Vec<_>, Vec<_>) = groups.into_iter().partition(is_touched);
        if let Some(group) = touched.iter().find(|it| it.unknown > 0) {
            return Err(self.unlisted(group.slot));
        }
        let doomed = Vec::from_iter(
            touched
                .iter()
                .map(|it| it.slot)
                .chain(numbers.iter().copied()),
        );
        let not_needed = [recipients, &served_by(&kept)].concat();
        let stay = Vec::from_iter(touched.iter().map(|it| without(&it.known, &not_needed)));
        if stay.iter().all(Vec::is_empty)
            && slots
                .iter()
                .all(|it| !it.is_a_way_in || doomed.contains(&it.number))
        {
            return Err(self.refusal(
                "that is its last way in. First give it another, with `cryptvmm disk add-key`.",
            ));
        }
        stay.iter().try_for_each(|it| disk.add_group(it))?;
        disk.remove_slots(&doomed)?;
        for Group { slot, .. } in kept
            .iter()
            .filter(|it| it.unknown > 0 && !recipients.is_empty())
        {
            tracing::warn!(
                "slot {slot} does not list its recipients, so it may be for them too. --slot {slot} removes it."
            );
        }
        Ok(())
    }

    /// Finds the group of those who are `missing` from all lists. Only their secret keys could prove
    /// that, so the caller's word is taken where it leaves no doubt about who stays.
    fn place(
        &self,
        missing: Vec<String>,
        groups: &mut [Group],
        is_finishing: bool,
    ) -> Result<(), CommandError> {
        match &mut Vec::from_iter(groups.iter_mut().filter(|it| it.unknown > 0))[..] {
            _ if missing.is_empty() => Ok(()),
            [only] if only.unknown == missing.len() && !only.known.is_empty() => {
                let (slot, count) = (only.slot, only.unknown);
                tracing::warn!(
                    "slot {slot} does not list its recipients. It has {count} beside you, taken to be what you have named."
                );
                only.known.extend(missing);
                only.unknown = 0;
                Ok(())
            }
            _ if is_finishing => Ok(()),
            [] => Err(self.refusal(format_args!(
                "{:.70} is none of its recipients. `cryptvmm disk info` lists them.",
                missing[0]
            ))),
            [first, ..] => Err(self.unlisted(first.slot)),
        }
    }

    fn unlisted(&self, slot: u8) -> CommandError {
        self.refusal(format_args!(
            "slot {slot} does not list its recipients, since an earlier release made it. Give those who are to stay \
             to `cryptvmm disk add-key`, and then run `cryptvmm disk remove-key --slot {slot}`."
        ))
    }
}
