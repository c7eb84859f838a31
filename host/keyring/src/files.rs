//! The host's identity on its disk: two copies, and the recipients beside them.
//!
//! Each file is written whole under another name before any is replaced, so a full disk changes
//! nothing. The recipients are replaced last, so nothing is ever wrapped to a key that is not on the
//! disk. A copy that may hold a key is never overwritten, but put aside.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{PermissionsExt, chown};
use std::path::{Path, PathBuf};

use control::host::{HostRecipients, IDENTITY_FILES, RECIPIENTS_FILE, is_set_up};
use nix::unistd::{Group, geteuid};
use tempfile::NamedTempFile;

use crate::error::{Error, at};

/// Its members may run VMs, and so may open disks, and unlock their own with the passphrase.
const GROUP: &str = "kvm";
const LONGEST_FILE: u64 = 4 << 20;

pub(crate) struct Files {
    copies: [PathBuf; 2],
    recipients: PathBuf,
}

/// What is read of the two copies, and then of the identity from before a change that is unfinished.
pub(crate) type Copies = [Option<String>; 3];
pub(crate) const PREVIOUS: usize = 2;

/// Files that are whole, but do not have their names yet.
pub(crate) struct Drafts(Vec<(NamedTempFile, PathBuf)>);

impl Files {
    pub(crate) fn of_the_host() -> Self {
        let (copies, recipients) = (IDENTITY_FILES.map(Into::into), RECIPIENTS_FILE.into());
        Self { copies, recipients }
    }

    /// Keeps other writers out, until the result is dropped.
    pub(crate) fn claim(&self) -> Result<File, Error> {
        let folder = make_folder(&self.copies[0])?;
        let claim = File::open(folder).and_then(|it| it.lock().map(|()| it));
        claim.map_err(at(folder))
    }

    fn previous(&self) -> PathBuf {
        self.copies[0].with_extension("age.previous")
    }

    pub(crate) fn read(&self) -> Copies {
        let read = |path: &PathBuf| {
            let bytes = control::read_file(path, LONGEST_FILE).ok()?;
            Some(String::from_utf8_lossy(&bytes).into_owned())
        };
        [&self.copies[0], &self.copies[1], &self.previous()].map(read)
    }

    pub(crate) fn read_recipients(&self) -> Option<HostRecipients> {
        control::read_json_file(&self.recipients).ok()
    }

    /// Whether all are there and agree, as far as that shows with no key.
    pub(crate) fn look_whole(&self) -> bool {
        let [first, second, previous] = self.read();
        first.is_some() && first == second && previous.is_none() && self.read_recipients().is_some()
    }

    /// A new identity, which is `file`. The one that it replaces stays until [`Self::drop_previous`].
    pub(crate) fn draft(&self, file: &str, recipients: &HostRecipients) -> Result<Drafts, Error> {
        let mut drafts = Drafts(Vec::new());
        if let Some(previous) = self.read().into_iter().flatten().next() {
            drafts.add(self.previous(), &previous, 0o640)?;
        }
        self.copies
            .iter()
            .try_for_each(|copy| drafts.add(copy.clone(), file, 0o640))?;
        drafts.add_recipients(self, recipients).map(|()| drafts)
    }

    pub(crate) fn drop_previous(&self) -> Result<(), Error> {
        match fs::remove_file(self.previous()) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            removed => removed.map_err(at(self.previous())),
        }
    }

    /// Removes all, but keeps each different copy under another name.
    pub(crate) fn retire(&self) -> Result<Vec<PathBuf>, Error> {
        let (texts, mut kept) = (self.read(), Vec::new());
        let files = [
            &self.copies[0],
            &self.copies[1],
            &self.previous(),
            &self.recipients,
        ]
        .map(Clone::clone);
        for (place, file) in files.iter().enumerate().filter(|(_, file)| file.exists()) {
            if texts
                .get(place)
                .is_some_and(|text| text.is_none() || !texts[..place].contains(text))
            {
                kept.push(put_aside(file)?);
            }
            fs::remove_file(file).map_err(at(file))?;
        }
        Ok(kept)
    }

    /// Makes both copies the `good` one, which has these `recipients`. Returns a line on each change.
    pub(crate) fn repair(
        &self,
        good: &str,
        recipients: &HostRecipients,
    ) -> Result<Vec<String>, Error> {
        let (mut drafts, mut said) = (Drafts(Vec::new()), Vec::new());
        let differs = |(_, found): &(_, Option<String>)| found.as_deref() != Some(good);
        let others = Vec::from_iter(self.copies.iter().zip(self.read()).filter(differs));
        others
            .iter()
            .try_for_each(|&(copy, _)| drafts.add(copy.clone(), good, 0o640))?;
        if self.read_recipients().as_ref() != Some(recipients) {
            drafts.add_recipients(self, recipients)?;
            said.push(format!("{} was written again", self.recipients.display()));
        }
        for (copy, _) in others {
            let kept = copy.exists().then(|| put_aside(copy)).transpose()?;
            let kept = kept.map(|it| format!(". What it held is in {}", it.display()));
            said.push(format!(
                "{} was written again{}",
                copy.display(),
                kept.unwrap_or_default()
            ));
        }
        drafts.publish().map(|()| said)
    }
}

/// Whether the host is set up, and both copies of its identity are gone.
pub fn is_identity_lost() -> bool {
    let is_gone = |copy: &&str| Path::new(copy).try_exists().is_ok_and(|exists| !exists);
    is_set_up() && IDENTITY_FILES.iter().all(is_gone)
}

impl Drafts {
    fn add(&mut self, path: PathBuf, text: &str, mode: u32) -> Result<(), Error> {
        let write = |folder| {
            let mut draft = NamedTempFile::new_in(folder)?;
            draft.write_all(text.as_bytes())?;
            share_with_group(draft.path())?;
            draft
                .as_file()
                .set_permissions(PermissionsExt::from_mode(mode))?;
            draft.as_file().sync_all().map(|()| draft)
        };
        let draft = write(make_folder(&path)?).map_err(at(&path))?;
        self.0.push((draft, path));
        Ok(())
    }

    fn add_recipients(&mut self, files: &Files, recipients: &HostRecipients) -> Result<(), Error> {
        let text = format!("{:#}\n", serde_json::json!(recipients));
        self.add(files.recipients.clone(), &text, 0o644)
    }

    /// Gives them their names, one after the other.
    pub(crate) fn publish(self) -> Result<(), Error> {
        self.0.into_iter().try_for_each(|(draft, path)| {
            draft
                .persist(&path)
                .map_err(|failed| at(&path)(failed.error))?;
            let folder = File::open(path.parent().unwrap_or(&path));
            folder.and_then(|it| it.sync_all()).map_err(at(&path))
        })
    }
}

/// Gives `file` a second name that is free, and returns that.
fn put_aside(file: &Path) -> Result<PathBuf, Error> {
    let mut names = (1..).map(|number| PathBuf::from(format!("{}.{number}", file.display())));
    let aside = names
        .find(|it| it.symlink_metadata().is_err())
        .unwrap_or_default();
    fs::hard_link(file, &aside).map_err(at(&aside))?;
    Ok(aside)
}

/// The folder of `file`, which all may enter whatever the umask.
pub(crate) fn make_folder(file: &Path) -> Result<&Path, Error> {
    let folder = file.parent().unwrap_or(file);
    if !folder.exists() {
        let open = || fs::set_permissions(folder, PermissionsExt::from_mode(0o755));
        fs::create_dir_all(folder)
            .and_then(|()| open())
            .map_err(at(folder))?;
    }
    Ok(folder)
}

pub(crate) fn share_with_group(path: &Path) -> io::Result<()> {
    let group = Group::from_name(GROUP)
        .ok()
        .flatten()
        .filter(|_| geteuid().is_root());
    chown(path, None, group.map(|it| it.gid.as_raw()))
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;

    impl Files {
        pub(crate) fn under(folder: &Path) -> Self {
            let copies = ["var/identity.age", "etc/identity.age"].map(|it| folder.join(it));
            let recipients = folder.join("etc/recipients.json");
            Self { copies, recipients }
        }

        pub(crate) fn paths(&self) -> [&PathBuf; 3] {
            [&self.copies[0], &self.copies[1], &self.recipients]
        }
    }

    impl Drafts {
        /// As if the process were killed after so many.
        pub(crate) fn publish_only(mut self, count: usize) {
            self.0.truncate(count);
            self.publish().unwrap();
        }
    }
}
