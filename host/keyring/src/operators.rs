//! Makes the host's identity, and changes those who can open it.

use std::path::PathBuf;
use std::time::Duration;

use control::Recipients;
use control::host::HostRecipients;
use memory_backend::scrubbed_deeply;

use crate::error::Error;
use crate::everything::on_each;
use crate::files::{Drafts, Files};
use crate::handle;
use crate::identity::HostIdentity;
use crate::members::{Member, members};

const PATIENCE: Duration = Duration::from_secs(30);

/// Those who can unlock the host.
pub enum Operators {
    /// The holders of these age recipients' identities.
    Recipients(Vec<String>),
    /// Whoever knows this.
    Passphrase(String),
}

/// A new identity with the `earlier` keys for storage, and its files.
pub(crate) fn draft(
    files: &Files,
    operators: Operators,
    earlier: &str,
) -> Result<(HostIdentity, Drafts), Error> {
    let (who, operators) = match operators {
        Operators::Recipients(all) => (Recipients::parse(&all)?, all),
        Operators::Passphrase(text) => (Recipients::passphrase(text), Vec::new()),
    };
    let identity = HostIdentity::new(operators, earlier)?;
    // With the host's own they may be one too many.
    Recipients::parse(&identity.recipients.of_storage())?;
    let file = who.encrypt(identity.to_text().as_bytes())?;
    let drafts = files.draft(&file, &identity.recipients)?;
    Ok((identity, drafts))
}

/// An identity for another host, such as the lab: its file, its recipients, and its key for storage.
pub fn identity_for_a_trial(operator: String) -> Result<(String, HostRecipients, String), Error> {
    let identity = HostIdentity::new(vec![operator], "")?;
    let file = Recipients::parse(&identity.recipients.operators)?
        .encrypt(identity.to_text().as_bytes())?;
    Ok((
        file,
        identity.recipients,
        identity.for_storage.trim().into(),
    ))
}

/// Gives a host that has none an identity, and leaves it unlocked.
pub fn create_identity(operators: Operators) -> Result<(), Error> {
    let files = Files::of_the_host();
    let _claim = files.claim()?;
    if control::host::is_set_up() {
        return Err(Error::NotReady(
            "another command has just set this host up".into(),
        ));
    }
    scrubbed_deeply(|| {
        let (identity, drafts) = draft(&files, operators, "")?;
        drafts.publish()?;
        handle::unlock(&identity.for_storage)
    })
}

/// Gives the host a new identity, which keeps the keys for storage. The host and all its members must
/// be unlocked, since the earlier key for locks is not kept.
pub fn change_operators(operators: Operators) -> Result<(), Error> {
    let files = Files::of_the_host();
    let claim = files.claim()?;
    scrubbed_deeply(|| {
        let earlier = handle::export()?;
        // This finishes any earlier change, and shows that each member answers and is not locked.
        tell().map_err(Error::NotReady)?;
        let (identity, drafts) = draft(&files, operators, &earlier)?;
        handle::unlock(&identity.for_storage)?;
        drafts.publish()
    })?;
    drop(claim);
    tell_members()
}

/// Leaves the host with no identity and no keyring. Returns where the identity is kept.
pub fn retire_identity() -> Result<Vec<PathBuf>, Error> {
    if !control::host::is_set_up() {
        return Ok(Vec::new());
    }
    let files = Files::of_the_host();
    let _claim = files.claim()?;
    handle::stop()?;
    files.retire()
}

/// Has every member take the host's recipients. Then nothing needs the identity from before a change.
pub fn tell_members() -> Result<(), Error> {
    let files = Files::of_the_host();
    let _claim = files.claim()?;
    let is_unfinished = files.read()[crate::files::PREVIOUS].is_some();
    match tell() {
        Ok(()) => files.drop_previous(),
        Err(missed) if is_unfinished => Err(Error::NotTold(missed)),
        // It has had these since its start, or gets them at the first lock of the host.
        Err(_) => Ok(()),
    }
}

/// The error names those that were missed.
fn tell() -> Result<(), String> {
    let recipients = HostRecipients::read().map_err(|error| error.to_string())?;
    let work = move |member: &Member| {
        Ok(member
            .client()
            .set_recipients(&recipients)
            .map(|()| "told")?)
    };
    let mut missed = Vec::new();
    on_each(members(), PATIENCE, work, |_, outcome| {
        missed.extend(
            outcome
                .result
                .err()
                .map(|why| format!("{}: {why}", outcome.name)),
        );
    });
    missed
        .is_empty()
        .then_some(())
        .ok_or_else(|| missed.join("; "))
}
