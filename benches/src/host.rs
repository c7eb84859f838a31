//! Finds a benchmark a host for its vCPUs.

use std::env::current_exe;
use std::process::Command;

use integration::{built, cryptvmm};

use crate::result_path;

/// Runs this program again on hardware KVM if this user has that, and otherwise in the lab. Its
/// [`integration::role`] there says which, in words for a table's method.
pub fn relaunch_on_kvm() {
    let is_native = vmm::kvm::check().is_ok() && memory_backend::host::check_userfaultfd().is_ok();
    let (mut host, place) = match is_native {
        true => (Command::new("env"), "on hardware KVM"),
        false => (
            cryptvmm(&["lab", "--clock=instructions", "--memory=6G", "--"]),
            "in the lab: EMULATED, on the instruction clock",
        ),
    };
    // The lab can write only to its current folder.
    host.current_dir(result_path(""))
        .env("RESULTS", result_path(""));
    host.arg(current_exe().expect("own path"))
        .envs(built().environment(place));
    assert!(host.status().expect("it starts").success());
}
