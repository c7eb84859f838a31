//! The commands that fix a host.

use std::path::Path;

use memory_backend::SetupError;
use memory_backend::host::TPM;
use nix::unistd::{User, geteuid};
use vmm::kvm::KvmError;

/// The shortest way past an error of `cryptvmm run` that is the host's fault.
pub fn quick_fix(error: &vmm::Error) -> Option<String> {
    let own = |device| format!("sudo chown {} /dev/{device}", quoted_user());
    let command = match error {
        vmm::Error::Kvm(KvmError::NoHardware) => {
            return Some(
                "Turn on virtualisation in the firmware (or nesting, in a VM), or run this in the \
                 emulated host: cryptvmm lab -- cryptvmm run ..."
                    .into(),
            );
        }
        vmm::Error::Kvm(KvmError::NoDriver { module }) => format!("sudo modprobe {module}"),
        vmm::Error::Kvm(_) => own("kvm"),
        vmm::Error::Memory(SetupError::Userfaultfd(_)) => own("userfaultfd"),
        vmm::Error::Memory(SetupError::Tpm { path, cause })
            if cause.kind() == std::io::ErrorKind::PermissionDenied && path == Path::new(TPM) =>
        {
            own("tpmrm0")
        }
        vmm::Error::Memory(SetupError::Memlock { .. }) => {
            "sudo prlimit --pid $$ --memlock=unlimited".into()
        }
        _ => return None,
    };
    Some(format!(
        "Fix it for now: {command}\nFix it for good: sudo cryptvmm setup"
    ))
}

pub(super) fn user() -> String {
    let user = User::from_uid(geteuid()).ok().flatten();
    user.map_or_else(|| geteuid().to_string(), |user| user.name)
}

fn quoted_user() -> String {
    String::from_utf8_lossy(&images::shell_quote(user())).into_owned()
}

/// The command for root that mends, for this user, all that a check has found and that can be mended.
pub(super) fn setup(tap: &str) -> String {
    let program = std::env::current_exe().unwrap_or_else(|_| "cryptvmm".into());
    let program = String::from_utf8_lossy(&images::shell_quote(program)).into_owned();
    format!(
        "{program} setup --minimal --user={} --tap={tap}",
        quoted_user()
    )
}
