//! `cryptvmm exec` and the C library. They need no KVM, so they run natively where they can.

mod advice;
mod behaviour;
mod differential;
mod dumps;
mod figures;
mod hoard;
mod keys;
mod library;
mod locks;
mod pattern;
mod programs;
mod qemu;
mod saved_registers;
mod servers;
mod sharing;

use std::path::Path;

use integration::{role, run_in_lab};
use memory_backend::{Paging, host};

const SMALLEST: &[&str] = &["--clear-pages=128"];

/// Runs `body` with an empty folder: here, or in the lab if this host cannot page a program.
fn on_a_fit_host(body: impl FnOnce(&Path)) {
    let can_lock = host::can_lock_any_size() || !host::has_swap();
    if role().is_some() || (can_lock && matches!(host::check_userfaultfd(), Ok(Paging::Move))) {
        body(tempfile::tempdir().unwrap().path());
    } else {
        lab::nginx().unwrap();
        run_in_lab("lab", |_| {});
    }
}

/// Any busy program gets that warning on a slow enough machine.
fn is_about_thrashing(line: &str) -> bool {
    line.contains("it is thrashing")
}
