//! Runs real guests on this host, and reports in words that are safe to publish.

mod facts;
mod guests;
mod machine;
mod trial;

use std::fmt;
use std::path::Path;

use images::Image;
use serde::Serialize;

use crate::Verdict;
use guests::{Guest, Linux, Pattern};
use trial::Trial;

type Outcome<T = ()> = Result<T, Box<dyn std::error::Error>>;

/// Which Linux a self-test boots, after its own small guest.
pub enum LinuxGuest {
    /// The demo guest, which is built from Debian's packages unless the cache has it.
    Demo,
    /// One that `cryptvmm image` has made.
    Given(Image),
    /// None.
    Without,
}

/// One line of the report. It names no user, host, address or path.
#[derive(Clone, Debug, Serialize)]
pub struct Finding {
    /// `host`, or the guest that it is about.
    pub subject: &'static str,
    /// What was tried.
    pub name: &'static str,
    /// How it came out.
    pub status: Verdict,
    /// What was found.
    pub detail: String,
}

impl fmt::Display for Finding {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (status, subject, name) = (self.status.word(), self.subject, self.name);
        write!(out, "{status:<4} {subject:<7} {name:<10} {}", self.detail)
    }
}

/// Tests this host, and returns whether it passed. Each finding goes to `report` at once, so that
/// those before a hang or a crash are not lost. With no hardware KVM, `/dev/kvm` is never opened.
pub fn self_test(linux: LinuxGuest, mut report: impl FnMut(Finding)) -> bool {
    let mut has_passed = true;
    let mut say = |subject, name, status, detail: String| {
        has_passed &= status != Verdict::Fail;
        report(Finding {
            subject,
            name,
            status,
            detail,
        });
    };
    for (name, detail) in facts::of_this_host() {
        say("host", name, Verdict::Ok, detail);
    }
    if let Err(error) = vmm::kvm::check() {
        let detail = format!("{error}. No guest was run.");
        say("host", "kvm", Verdict::Fail, detail);
        return false;
    }
    if let Ok((_, Some(_))) = crate::root_for_a_trial() {
        let detail = "no usable key module, so these guests get --key-root memory";
        say("host", "key root", Verdict::Warn, detail.into());
    }
    let mut try_guest = |subject, guest: &mut dyn Guest, private: &Path| {
        Trial::run(guest, &mut |name, status, detail| {
            say(subject, name, status, without_paths(&detail, private));
        });
    };
    try_guest("small", &mut Pattern, Path::new(""));
    let image = match linux {
        LinuxGuest::Demo => images::demo_guest(false).ok(),
        LinuxGuest::Given(image) => Some(image),
        LinuxGuest::Without => return has_passed,
    };
    match image {
        Some(image) => try_guest("linux", &mut Linux::new(&image), image.folder()),
        None => {
            let detail = "not tested: `cryptvmm image` cannot build one here. Give --image DIR.";
            say("linux", "boot", Verdict::Warn, detail.into());
        }
    }
    has_passed
}

/// An error may name a file of ours, whose folder may name the user.
fn without_paths(text: &str, folder: &Path) -> String {
    let folders = [folder, &std::env::temp_dir()].map(|it| it.display().to_string());
    let folders = folders.iter().filter(|folder| folder.len() > 1);
    folders.fold(text.into(), |text, folder| text.replace(folder, "…"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_error_loses_the_folders_that_it_names() {
        let text = format!("/home/a b/initrd, {}/disk", std::env::temp_dir().display());
        let cleaned = without_paths(&text, Path::new("/home/a b"));
        assert_eq!(cleaned.replace("//", "/"), "…/initrd, …/disk");
        assert_eq!(without_paths("a/b", Path::new("")), "a/b");
    }
}
