//! Keeps a reference to each frame that may get plaintext.
//!
//! The kernel migrates no frame that has one, so it leaves no copy behind. The key module also zeroes
//! the frame before it lets go, however the process ends. A frame is held from before its first use,
//! and wherever it is moved afterwards.

use std::io;
use std::ops::Range;
use std::time::Duration;

use parking_lot::Mutex;

use super::key_device::KeyDevice;
use super::key_requests::HOLD_OWN;
use super::mapping::Mapping;
use super::pipes::Pipes;
use super::wait_until;
use crate::SetupError;

const LONGEST_MIGRATION: Duration = Duration::from_secs(10);

/// Who keeps the references.
pub(crate) enum Holder {
    Module(KeyDevice),
    /// They only stop migration.
    Pipes(Mutex<Pipes>),
    Nobody,
}

impl Holder {
    pub(crate) fn module() -> Result<Self, SetupError> {
        let device = KeyDevice::open().map_err(SetupError::CpuRoot)?;
        Ok(Self::Module(device))
    }

    pub(crate) fn pipes() -> Self {
        Self::Pipes(Mutex::new(Pipes::new()))
    }

    /// Holds the frames that `pages` have.
    pub(crate) fn hold(&self, mapping: &Mapping, pages: Range<usize>) -> io::Result<()> {
        match self {
            Self::Module(device) => {
                let held = device.hold(mapping.addresses(pages), HOLD_OWN);
                return held.map(drop).map_err(name_the_limit);
            }
            Self::Pipes(pipes) => pipes.lock().take(mapping, pages),
            Self::Nobody => {}
        }
        Ok(())
    }

    /// In a [renewal](Self::renew): holds every frame of `mapping`, none of which may leave meanwhile.
    pub(crate) fn hold_present(&self, mapping: &Mapping) {
        self.hold_present_if(mapping, |_| true);
    }

    /// The same for the pages that are wanted.
    pub(crate) fn hold_present_if(&self, mapping: &Mapping, is_wanted: impl Fn(usize) -> bool) {
        if let Self::Pipes(pipes) = self {
            let mut pipes = pipes.lock();
            let listed = mapping.for_each_present(|page| {
                if is_wanted(page) {
                    pipes.take(mapping, page..page + 1);
                }
            });
            pipes.has_missed |= listed.is_err();
        }
    }

    /// After a lock, at which the module may have let go: holds every frame of `mapping` again.
    pub(crate) fn hold_again(&self, mapping: &Mapping) -> io::Result<()> {
        let mut held = Ok(());
        if self.is_the_module() {
            mapping.for_each_present(|page| {
                if held.is_ok() {
                    held = self.hold(mapping, page..page + 1);
                }
            })?;
        }
        held
    }

    /// Gives `pages` frames of zeros if they have none, and holds them.
    pub(crate) fn populate(&self, mapping: &Mapping, pages: Range<usize>) -> io::Result<()> {
        if !self.is_the_module() {
            mapping.populate(pages.clone())?;
        }
        self.hold(mapping, pages)
    }

    /// Holds the frame of a program's page, which need not be writable, and may have gone again.
    pub(crate) fn hold_foreign(&self, mapping: &Mapping, page: usize) -> io::Result<()> {
        let mut result = Ok(());
        wait_until(LONGEST_MIGRATION, || {
            result = match self {
                _ if !mapping.is_present(page).unwrap_or(false) => Ok(()),
                Self::Module(device) => device.hold(mapping.addresses(page..page + 1), 0).map(drop),
                _ => self.hold(mapping, page..page + 1),
            };
            // The kernel has unmapped it for a moment, to migrate it.
            !matches!(&result, Err(error) if error.raw_os_error() == Some(libc::EFAULT))
        });
        result.map_err(name_the_limit)
    }

    pub(crate) fn is_the_module(&self) -> bool {
        matches!(self, Self::Module(_))
    }

    /// Whether every frame so far has been held.
    pub(crate) fn has_held_all(&self) -> bool {
        match self {
            Self::Module(_) => true,
            Self::Pipes(pipes) => !pipes.lock().has_missed,
            Self::Nobody => false,
        }
    }

    /// The most frames that it can hold, if it knows.
    pub(crate) fn room(&self) -> Option<usize> {
        match self {
            Self::Module(device) => device.room().ok(),
            _ => None,
        }
    }

    /// Whether it keeps many more than the `frames` that are in use from being freed. The module
    /// lets go of those by itself.
    pub(crate) fn needs_renewal(&self, frames: usize) -> bool {
        const SLACK: usize = 512;
        matches!(self, Self::Pipes(pipes) if pipes.lock().taken > frames + frames / 2 + SLACK)
    }

    /// Lets go of all frames but those that `hold_again` holds.
    pub(crate) fn renew(&self, hold_again: impl FnOnce()) {
        if let Self::Pipes(pipes) = self {
            let _old = pipes.lock().start_again();
            hold_again();
        }
    }
}

fn name_the_limit(error: io::Error) -> io::Error {
    match error.raw_os_error() {
        Some(libc::EDQUOT) => io::Error::other(
            "the key module will hold no more for this user. Raise the memlock limit (ulimit -l)",
        ),
        _ => error,
    }
}
