//! The commands that act on the whole host.

pub mod metrics;
pub mod setup;
pub mod status;
pub mod taint;
pub mod unlock;

use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, ensure};
use control::host::Kind;
use keyring::Outcome;
use memory_backend::host::can_lock_any_size;
use nix::sys::mman::{MlockAllFlags, mlockall};

use crate::forbid_core_dumps;
use crate::messages::print_line;

#[derive(clap::Args)]
pub struct Patience {
    /// Count one that has not answered by then as missed
    #[arg(long, value_name = "DURATION", default_value = "30s", value_parser = crate::settings::duration)]
    timeout: Duration,
}

/// Prints outcomes as they come, and counts those that were missed.
#[derive(Default)]
struct Tally {
    all: usize,
    missed: usize,
}

impl Tally {
    fn add(&mut self, Outcome { name, result }: Outcome) {
        self.all += 1;
        match result {
            // A failure to print must not end the command before all have been reached.
            Ok(what) => drop(print_line(format!("{name}: {what}"))),
            Err(error) => {
                self.missed += 1;
                match name.starts_with(Kind::Container.word()) {
                    true => tracing::error!("{name}: {}", container::in_annotations(error)),
                    false => tracing::error!("{name}: {error}"),
                }
            }
        }
    }

    /// `nothing` is said if there was no outcome at all.
    fn finish(self, nothing: &str) -> Result<ExitCode> {
        let Self { all, missed } = self;
        if all == 0 {
            tracing::info!("{nothing}");
        }
        ensure!(missed == 0, "{missed} of {all} were missed");
        Ok(ExitCode::SUCCESS)
    }
}

fn is_paged() -> bool {
    std::env::var_os(process::launch::LINK).is_some()
}

pub fn lock(args: &Patience) -> Result<ExitCode> {
    let mut tally = Tally::default();
    keyring::lock(args.timeout, is_paged(), |outcome| tally.add(outcome));
    if !nix::unistd::geteuid().is_root() {
        tracing::info!(
            "this reaches only what is yours. `sudo cryptvmm lock` locks the whole host."
        );
    }
    tally.finish("there is nothing to lock")
}

pub fn wipe(args: &Patience) -> Result<ExitCode> {
    let mut tally = Tally::default();
    keyring::wipe(args.timeout, is_paged(), |outcome| tally.add(outcome));
    tally.finish("there is nothing of this user's to wipe")
}

pub fn ping() -> Result<ExitCode> {
    need_root("ping the host")?;
    keyring::ping()?;
    Ok(ExitCode::SUCCESS)
}

pub fn serve_keyring() -> Result<ExitCode> {
    need_root("run the keyring")?;
    protect_own_memory()?;
    // This fails under a shell's job control, which is then what the user wants.
    let _ = rustix::process::setsid();
    keyring::serve()?;
    Ok(ExitCode::SUCCESS)
}

fn need_root(action: &str) -> Result<()> {
    ensure!(
        nix::unistd::geteuid().is_root(),
        "only root can {action}. Use sudo."
    );
    Ok(())
}

/// For commands that have an identity on their heap.
pub fn protect_own_memory() -> Result<()> {
    if can_lock_any_size() {
        mlockall(
            MlockAllFlags::MCL_CURRENT
                | MlockAllFlags::MCL_FUTURE
                | MlockAllFlags::from_bits_retain(libc::MCL_ONFAULT),
        )?;
    }
    forbid_core_dumps()
}
